// Runs several kernels on rows as one. A block takes its row through them all, with a barrier after each.
//
// fusion.py puts the kernels of rows.cu and elementwise.cu before this as functions, and the calls after it. Two of
// them spread a row over several blocks, so here are their forms for one block.

// A warp per run.
INLINE void normalize_runs(const normalize_arguments& a) {
    const int run = a.run, lane = threadIdx.x % 32;
    for (int first = threadIdx.x / 32 * run; first < a.width; first += blockDim.x / 32 * run) {
        const Int start = (Int)blockIdx.x * padded(a.width) + first;
        float sum = 0, squares = 0;
        for (int i = lane; a.center && i < run; i += 32) sum += a.x[start + i];
        const float mean = a.center ? warp_sum(sum) / run : 0.f;
        for (int i = lane; i < run; i += 32) squares += (a.x[start + i] - mean) * (a.x[start + i] - mean);
        const float factor = inverse_rms(warp_sum(squares), run, a.eps);
        for (int i = lane; i < run; i += 32)
            a.out[start + i] = (a.x[start + i] - mean) * factor * a.weight[i] + (a.bias ? a.bias[i] : 0.f);
    }
}

template <class Expression>
INLINE void elementwise_row(const elementwise_arguments& a) {
    EACH(column, a.width) {
        float v[Expression::OPERANDS];
        for (int i = 0; i < Expression::OPERANDS; i++) v[i] = a.operands[i].repeated(blockIdx.x, column);
        a.out[(Int)blockIdx.x * padded(a.width) + column] = Expression::of(v);
    }
}
