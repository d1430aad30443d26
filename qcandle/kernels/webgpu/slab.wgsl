{# Expands packed weights, which lie as formats.py says. #}

# macro helpers()
alias Run = array<vec4<f32>, 8>;

// Replaces each byte by its entry in a table of 16 signed bytes.
fn look_up(codes: u32, table: vec4<u32>) -> vec4<f32> {
    let i = unpack4xU8(codes);
    let odd = (i & vec4(4u)) != vec4(0u);
    let words = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), i >= vec4(8u));
    return vec4<f32>(bitcast<vec4<i32>>(words << ((~i & vec4(3u)) * 8u)) >> vec4(24u));
}

// Unsigned E4M3 scales in units of 2^-9. As in ggml, the sign bit is ignored, and NaN is 0.
fn e4m3(stored: vec2<u32>) -> vec2<f32> {
    let bits = select(stored & vec2(0x7fu), vec2(0u), stored == vec2(0x7fu));
    return vec2<f32>(select((((bits & vec2(7u)) | vec2(8u)) << (bits >> vec2(3u))) >> vec2(1u), bits, bits < vec2(8u)));
}
# endmacro

# macro expand(pointer, F)
// The 32 values of one run of one row's slab, in {{ F.format.name }}.
fn expand_{{ pointer }}(slab: u32, lane: u32, run: u32) -> Run {
    let first = slab * {{ F.words }}u * STRIP;
#   for v in range(F.vectors)
    let v{{ v }} = load_{{ pointer }}(first / 4u + (run * {{ F.vectors }}u + {{ v }}u) * STRIP + lane);
#     for i in range(4)
    let w{{ 4 * v + i }} = v{{ v }}[{{ i }}];
#     endfor
#   endfor
#   for i in range(F.singles)
    let w{{ 4 * F.vectors + i }} = word_{{ pointer }}(
        first + ({{ F.first_single + i }}u + run * {{ F.singles }}u) * STRIP + lane);
#   endfor
#   if F.floats
    return Run(
#     for i in range(8)
#       set low, high = "w" ~ 2 * i, "w" ~ (2 * i + 1)
#       if F.format.size == 4
        bitcast<vec4<f32>>(v{{ i }}),
#       elif F.fits_half
        vec4(unpack2x16float({{ low }}), unpack2x16float({{ high }})),
#       else
        bitcast<vec4<f32>>((vec2({{ low }}, {{ high }}).xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u)),
#       endif
#     endfor
    );
#   else
{{ scales(pointer, F) }}
    return Run(
#     for codes in F.quads()
#       if F.format.table
#         set levels = "look_up(" ~ codes ~ ", " ~ F.table() ~ ")"
#       else
#         set levels = "vec4<f32>(unpack4x" ~ ("I8" if F.format.codes.signed else "U8") ~ codes ~ ")"
#       endif
        fma({{ levels }}, vec4(steps[{{ loop.index0 // 4 }}]), vec4(offsets[{{ loop.index0 // 4 }}])),
#     endfor
    );
#   endif
}
# endmacro

{# Defines `steps` and `offsets` for the two halves of the run: a value is step * code + offset. #}
# macro scales(pointer, F)
    let own_block = run / {{ F.block_runs }}u;
    var steps = vec2(f32({{ F.format.unit | float }}));
    var offsets = vec2(0.0);
#   if F.head
    let byte = own_block * {{ F.head }}u;
    let head = word_{{ pointer }}(first + ({{ F.first_head }}u + byte / 4u) * STRIP + lane) >> (8u * (byte % 4u));
#   endif
#   if F.head == 1
    let power = head & 255u;
    steps *= bitcast<f32>(select((power - 1u) << 23u, (power + 1u) << 21u, power < 2u));
#   elif F.head
    steps *= unpack2x16float(head).x;
#   endif
#   if F.head == 4
    offsets = unpack2x16float(head).yy;
#   endif
#   set field = F.format.scales
#   if field
#     for i in range(F.scale_words)
    let s{{ i }} = word_{{ pointer }}(
        first + ({{ F.first_scale + i }}u + own_block * {{ F.scale_words }}u) * STRIP + lane);
#     endfor
    var stored = {{ F.stored_scales(0) }};
#     for run in range(1, F.block_runs)
    if (run % {{ F.block_runs }}u == {{ run }}u) { stored = {{ F.stored_scales(run) }}; }
#     endfor
#     if field.e4m3
    steps *= e4m3(stored.xy);
#     else
    steps *= vec2<f32>(stored.xy ^ vec2({{ field.zero if field.signed else 0 }}u)) - {{ field.zero }}.0;
#     endif
#     if F.format.mins
    offsets *= -vec2<f32>(stored.zw);
#     endif
#   endif
#   if F.format.codes.zero and not F.format.codes.signed
    offsets -= steps * {{ F.format.codes.zero }}.0;
#   endif
# endmacro
