// An expression (E0) of rows: on its own, or as the epilogue of a cuBLAS product. A thread makes one value, and the
// grid is (rows, runs of 256 columns).

struct elementwise_arguments {
    Operand operands[8];
    float* out;
    Int width;
};

KERNEL(elementwise, 256) {
    await_inputs();
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    float v[E0::OPERANDS];
    for (int i = 0; i < E0::OPERANDS; i++) v[i] = a.operands[i].repeated(blockIdx.x, column);
    a.out[(Int)blockIdx.x * padded(a.width) + column] = E0::of(v);
}

struct finish_arguments {
    Operand operands[8];  // a null one stands for the product
    const float* sums;
    const float* scales;
    const float* bias;
    const float* row_scales;
    float* out;
    Int first;
    Int rows;
    Int width;
};

// Columns [first, first + rows) of the output.
KERNEL(finish, 256) {
    await_inputs();
    const int i = blockIdx.y * blockDim.x + threadIdx.x, column = a.first + i;
    if (i >= a.rows) return;
    const float scale = a.scales[blockIdx.x] * (a.row_scales ? a.row_scales[column] : 1.f);
    const float y = a.sums[blockIdx.x * a.rows + i] * scale + (a.bias ? a.bias[column] : 0.f);
    float v[E0::OPERANDS];
    for (int n = 0; n < E0::OPERANDS; n++) v[n] = a.operands[n].x ? a.operands[n].at(blockIdx.x, column) : y;
    a.out[(Int)blockIdx.x * padded(a.width) + column] = E0::of(v);
}
