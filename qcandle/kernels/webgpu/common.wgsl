// What surrounds every kernel. Rows of floats are padded to whole slabs, and the padding is never trusted.
# if half
enable f16;
# endif

const STRIP = 32u;
const SLAB = 256u;
const PAGE = 64u;
# for name, value in constants.items()
const {{ name }} = {{ value }}u;
# endfor

struct Arguments {
# for argument in shader.arguments
    {{ argument.name }}: {{ argument.type }},
# endfor
}
// Not a uniform: lavapipe would compile the kernel again for the values of each dispatch.
@group(0) @binding(0) var<storage, read> arguments: Arguments;
var<private> a: Arguments;
# for binding in shader.bindings
@group(0) @binding({{ loop.index }})
var<storage, {{ "read_write" if binding.writable else "read" }}> buffer{{ loop.index0 }}: array<{{ binding.element }}>;
# endfor

# for name, _, indices in shader.arguments if indices and ("_" ~ name ~ "(") in body
#   set binding = shader.bindings[indices[0]]
#   set buffer = "buffer" ~ indices[0]
#   if binding == STATE
// Element `i` of a slot, which counts from 1. The argument is the number of slots in a segment.
fn place_in_segment(slot: u32) -> u32 { return (slot - 1u) % a.{{ name }} * (a.slot_bytes / STATE_BYTES); }
fn load_{{ name }}(slot: u32, i: u32) -> State {
    let place = place_in_segment(slot) + i;
#     for index in indices[:-1]
    if (slot <= {{ loop.index }}u * a.{{ name }}) { return buffer{{ index }}[place]; }
#     endfor
    return buffer{{ indices[-1] }}[place];
}
fn store_{{ name }}(slot: u32, i: u32, value: State) {
    let place = place_in_segment(slot) + i;
#     for index in indices[:-1]
    if (slot <= {{ loop.index }}u * a.{{ name }}) { buffer{{ index }}[place] = value; return; }
#     endfor
    buffer{{ indices[-1] }}[place] = value;
}
#   elif binding == TABLE
fn load_{{ name }}(i: u32) -> u32 { return u32({{ buffer }}[a.{{ name }} + i].x); }  // an address's offset
#   else
fn load_{{ name }}(i: u32) -> {{ binding.element }} { return {{ buffer }}[a.{{ name }} + i]; }
#     if binding.writable
fn store_{{ name }}(i: u32, value: {{ binding.element }}) { {{ buffer }}[a.{{ name }} + i] = value; }
#     endif
#     if ("word_" ~ name ~ "(") in body
fn word_{{ name }}(i: u32) -> u32 { return {{ buffer }}[a.{{ name }} + i / 4u][i % 4u]; }
#     endif
#     if ("quad_" ~ name ~ "(") in body
// Four values of a row, which are 0 from its `width` on.
fn quad_{{ name }}(row: u32, column: u32, width: u32) -> vec4<f32> {
    let i = row + column;
    let values = vec4(load_{{ name }}(i), load_{{ name }}(i + 1u), load_{{ name }}(i + 2u), load_{{ name }}(i + 3u));
    return select(vec4(0.0), values, column + vec4(0u, 1u, 2u, 3u) < vec4(width));
}
#     endif
#   endif
# endfor

# for operands, lines in functions
fn E{{ loop.index0 }}(v: array<f32, {{ operands }}>) -> f32 {
    {{ lines | join("\n    ") }}
}
# endfor

fn padded(width: u32) -> u32 { return (width + SLAB - 1u) / SLAB * SLAB; }

// An overflow of the squares gives NaN, not a row of zeros. Drivers may assume finite numbers, so it tests the bits.
fn inverse_rms(squares: f32, count: u32, eps: f32) -> f32 {
    let bits = bitcast<u32>(squares);
    return select(inverseSqrt(squares / f32(count) + eps), bitcast<f32>(bits | 0x400000u), bits >= 0x7f800000u);
}

var<private> thread: u32;

// Reductions over the workgroup, which all of its threads must call. Each is also a barrier.
# set reduces = "workgroup_sum(" in body or "workgroup_max(" in body
# if reduces
var<private> subgroup: vec2<u32>;  // this thread's, and how many there are
var<workgroup> reduced: array<vec4<f32>, {{ "THREADS / 4u" if subgroups else "THREADS" }}>;
#   for name, builtin, combine in [("sum", "subgroupAdd", "{} + {}"), ("max", "subgroupMax", "max({}, {})")]
fn workgroup_{{ name }}(x: vec4<f32>) -> vec4<f32> {
    workgroupBarrier();
#     if subgroups
    reduced[subgroup.x] = {{ builtin }}(x);
    workgroupBarrier();
    var total = reduced[0];
    for (var i = 1u; i < subgroup.y; i++) { total = {{ combine.format("total", "reduced[i]") }}; }
    return total;
#     else
    reduced[thread] = x;
    workgroupBarrier();
    for (var step = 1u << firstLeadingBit(THREADS - 1u); step > 0u; step /= 2u) {
        if (thread < step && thread + step < THREADS) {
            reduced[thread] = {{ combine.format("reduced[thread]", "reduced[thread + step]") }};
        }
        workgroupBarrier();
    }
    return reduced[0];
#     endif
}
#   endfor
# endif

{{ body }}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) block: vec3<u32>, @builtin(local_invocation_index) index: u32,
# if reduces and subgroups
    @builtin(subgroup_id) own: u32, @builtin(num_subgroups) count: u32,
# endif
) {
    a = arguments;
    thread = index;
# if reduces and subgroups
    subgroup = vec2(own, count);
# endif
    {{ kernel }}(block);
}
