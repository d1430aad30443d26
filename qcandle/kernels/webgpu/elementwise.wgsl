// An expression of rows. A thread makes one value, and the grid is (rows, runs of 256 columns).

fn elementwise(block: vec3<u32>) {
    let column = block.y * THREADS + thread;
    if (column >= a.width) { return; }
    store_out(block.x * padded(a.width) + column, E0(array(
# for i in range(expressions[0].operands)
        load_operand{{ i }}(block.x * a.stride{{ i }} + column / a.repeat{{ i }}),
# endfor
    )));
}
