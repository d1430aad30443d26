// The fused product for decoding, of packed weights by TOKENS (1 or 4) rows of float32.
//
// A workgroup makes one strip. Its 256 threads are 32 rows by the 8 runs of a slab, so together they read a slab as one
// contiguous piece. The inputs pass through workgroup memory, and an RMS norm's factor is applied to the finished sums.
//
// The grid is (strips of all the outputs, tiles of tokens, heads).
# include "product.wgsl"

const QUADS = 512u / TOKENS;  // of one token, that are staged at once
var<workgroup> staged: array<vec4<f32>, 512>;  // [token][quad] of the inputs; then [matrix][thread] of the sums
var<workgroup> chosen: u32;

// Returns this thread's share of each token's sum of squares.
fn stage(first_column: u32, token: u32, head: u32) -> vec4<f32> {
    var squares = vec4(0.0);
    for (var i = thread; i < 512u; i += THREADS) {
        let column = first_column + 4u * (i % QUADS);
        if (column >= padded(a.columns)) { continue; }
        let row = head * a.tokens + min(token + i / QUADS, a.tokens - 1u) / a.copies;
        var x = quad_x(row * padded(a.columns), column, a.columns);
        if (a.norm != 0u) {
            squares += select(vec4(0.0), vec4(dot(x, x)), vec4(0u, 1u, 2u, 3u) == vec4(i / QUADS));
            x *= quad_norm(0u, column, a.columns);
        }
        staged[i] = x;
    }
    return squares;
}

fn matvec(block: vec3<u32>) {
    let lane = thread % STRIP;
    let run = thread / STRIP;
    let token = block.y * TOKENS;
    var expert = block.z;
    if (a.experts != 0u) {
        if (thread == 0u) { chosen = u32(load_experts(token / a.used * padded(a.used) + token % a.used)); }
        expert = workgroupUniformLoad(&chosen);
    }
    var part = 0u;
    var strip = block.x;
# for m in range(expressions | length - 1)
    if (part == {{ m }}u && strip >= a.strips{{ m }}) { strip -= a.strips{{ m }}; part++; }
# endfor
    let index = expert * a.strips0 + strip;
    if (!is_bound(index)) { return; }

    let slabs = padded(a.columns) / SLAB;
    var squares = vec4(0.0);
    var sums = vec4(0.0);  // for each token
    var up_sums = vec4(0.0);
    for (var first = 0u; first < slabs; first += QUADS / 64u) {
        squares += stage(first * SLAB, token, block.z);
        workgroupBarrier();
        for (var slab = first; slab < min(first + QUADS / 64u, slabs) && slab * SLAB + run * 32u < a.columns; slab++) {
            let own = (index - a.first) * slabs + slab;
            var w: Run;
# for m in range(expressions | length)
            if (part == {{ m }}u) { w = expand_weights{{ m }}(own, lane, run); }
# endfor
# if GATED
            let up = expand_weights1(own, lane, run);
# endif
            for (var t = 0u; t < TOKENS; t++) {
                let at = t * QUADS + (slab - first) * 64u + run * 8u;
                var dots = vec2(0.0);
# for i in range(8)
                let x{{ i }} = staged[at + {{ i }}u];
                dots += vec2(dot(w[{{ i }}], x{{ i }}), {{ "dot(up[%d], x%d)" % (i, i) if GATED else "0.0" }});
# endfor
                let is_token = vec4(0u, 1u, 2u, 3u) == vec4(t);
                sums += select(vec4(0.0), dots.xxxx, is_token);
                up_sums += select(vec4(0.0), dots.yyyy, is_token);
            }
        }
        workgroupBarrier();
    }

    staged[thread] = sums;
# if GATED
    staged[THREADS + thread] = up_sums;
# endif
    squares = workgroup_sum(squares);
    let t = run;
    if (t >= TOKENS || token + t >= a.tokens) { return; }
    var total = vec2(0.0);
    for (var i = lane; i < THREADS; i += STRIP) {
        total += vec2(staged[i][t], {{ "staged[THREADS + i][t]" if GATED else "0.0" }});
    }
    if (a.norm != 0u) { total *= inverse_rms(squares[t], a.columns, a.eps); }
# for m in range(expressions | length)
    if (part == {{ m }}u) { finish{{ m }}(total, block.z * a.tokens + token + t, expert, strip * STRIP + lane); }
# endfor
}
