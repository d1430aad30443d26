// What matvec and matmul share. There are up to three matrices with an epilogue and an output each or, if GATED, two
// with one. Strips count over all the experts, and a dispatch serves those in [first, stop), where its pointers start.
# import "slab.wgsl" as slab
{{ slab.helpers() }}

fn is_bound(strip: u32) -> bool { return strip >= a.first && strip < a.stop; }

# for F in formats
#   set m = loop.index0
{{ slab.expand("weights" ~ m, F) }}

fn biased{{ m }}(sum: f32, row: u32) -> f32 {
    var y = sum;
    if (a.scale{{ m }} != 0u) { y *= load_scale{{ m }}(row); }
    if (a.bias{{ m }} != 0u) { y += load_bias{{ m }}(row); }
    return y;
}
# endfor

// Applies the epilogue to the sums of a row of an expert, and stores the result.
# for E in expressions
#   set m = loop.index0
fn finish{{ m }}(sums: vec2<f32>, token: u32, expert: u32, row: u32) {
    let own = expert * a.strips{{ m }} * STRIP + row;
    store_out{{ m }}(token * padded(a.strips{{ m }} * STRIP) + row, E{{ m }}(array(
        biased{{ m }}(sums.x, own),
#   if GATED
        biased1(sums.y, own),
#   endif
#   for i in range(2 * m, 2 * m + E.operands - 1 - GATED)
        load_operand{{ i }}(token * a.stride{{ i }} + row),
#   endfor
    )));
}
# endfor
