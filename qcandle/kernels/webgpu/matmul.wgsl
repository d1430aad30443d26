// The tiled product for prompts. A workgroup makes two strips for 64 tokens; if GATED, one of each matrix.
//
// For each run of 32 columns, weights are expanded into workgroup memory once, as float16 where the adapter has it.
// A thread then takes 4 rows by 4 tokens, 16 apart. Inputs and sums are float32.
//
// The grid is (pairs of strips, tiles of tokens, experts). With experts, `slots` is what `group_slots` has made.
# include "product.wgsl"

alias Weight = {{ "f16" if half and formats | rejectattr("fits_half") | list == [] else "f32" }};
var<workgroup> weights: array<vec4<Weight>, 8 * 64>;  // [quad][row]
var<workgroup> inputs: array<vec4<f32>, 64 * 8>;      // [token][quad]
var<workgroup> listed: u32;

// The output row of an expert's token `i`.
fn slot(expert: u32, i: u32) -> u32 {
    if (a.slots == 0u) { return i; }
    return u32(load_slots(expert * (a.tokens + 1u) + 1u + i));
}

// Which of the expert's strips holds a row of the tile.
fn strip_of(block: vec3<u32>, row: u32) -> u32 { return {{ "block.x" if GATED else "2u * block.x + row / STRIP" }}; }

fn is_made(expert: u32, strip: u32) -> bool { return strip < a.strips0 && is_bound(expert * a.strips0 + strip); }

fn matmul(block: vec3<u32>) {
    let expert = block.z;
    var tokens = a.tokens;
    if (a.slots != 0u) {
        if (thread == 0u) { listed = u32(load_slots(expert * (a.tokens + 1u))); }
        tokens = workgroupUniformLoad(&listed);
    }
    let first_token = 64u * block.y;
    if (first_token >= tokens || !(is_made(expert, strip_of(block, 0u)) || is_made(expert, strip_of(block, STRIP)))) {
        return;
    }
    let count = min(tokens - first_token, 64u);
    let stride = padded(a.columns);
    let expands = thread < 64u && is_made(expert, strip_of(block, thread));
    let first_slab = (expert * a.strips0 + strip_of(block, thread) - a.first) * (stride / SLAB);
# for n in range(2)
    let input{{ n }} = slot(expert, first_token + min(thread / 8u + {{ 32 * n }}u, count - 1u)) / a.copies;
# endfor
    let row = thread % 16u;
    let token = thread / 16u;

    var sums = mat4x4<f32>();  // [token][row]
    for (var run = 0u; run * 32u < a.columns; run++) {
        if (expands) {
            var w: Run;
# if GATED
            if (thread >= STRIP) { w = expand_weights1(first_slab + run / 8u, thread % STRIP, run % 8u); } else
# endif
            { w = expand_weights0(first_slab + run / 8u, thread % STRIP, run % 8u); }
# for i in range(8)
            weights[{{ 64 * i }}u + thread] = vec4<Weight>(w[{{ i }}]);
# endfor
        }
        let column = run * 32u + thread % 8u * 4u;
        inputs[thread] = quad_x(input0 * stride, column, a.columns);
        if (count > 32u) { inputs[THREADS + thread] = quad_x(input1 * stride, column, a.columns); }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let at = quad * 64u + row;
            let w = mat4x4({% for i in range(4) %}vec4<f32>(weights[at + {{ 16 * i }}u]), {% endfor %});
# for j in range(4)
            if (count > {{ 16 * j }}u) { sums[{{ j }}] += inputs[(token + {{ 16 * j }}u) * 8u + quad] * w; }
# endfor
        }
        workgroupBarrier();
    }

    var finished = sums;  // a copy, so that indexing by a variable does not keep `sums` out of registers
    for (var j = 0u; token + 16u * j < count; j++) {
        let out = slot(expert, first_token + token + 16u * j);
        for (var i = 0u; i < {{ 2 if GATED else 4 }}u; i++) {
            let strip = strip_of(block, 16u * i);
            let pair = vec2(finished[j][i], finished[j][(i + 2u) % 4u]);
            if (is_made(expert, strip)) { finish0(pair, out, expert, strip * STRIP + (row + 16u * i) % STRIP); }
        }
    }
}
