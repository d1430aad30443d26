// Each kernel takes one struct whose fields are all eight bytes; Python fills them by name. Rows of floats are padded
// to whole slabs, and the padding is never trusted.

typedef long long Int;
typedef double Real;
typedef unsigned char Byte;

constexpr int STRIP = 32, SLAB = 256, PAGE = 64;
constexpr unsigned WARP = 0xffffffff;

// What the table of a batch holds for each token, before the address of its pages for each group.
enum { TOKEN, POSITION, OUTPUT_ROW, HORIZON, TIME, ROW, COLUMN, SPAN_START, SPAN_END, ENCODED, SOURCE, TARGET };

#define EACH(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

INLINE int padded(int width) { return (width + SLAB - 1) / SLAB * SLAB; }

INLINE float warp_sum(float x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(WARP, x, step);
    return x;
}

// The largest magnitude among `lanes` neighbours. Compared as integers, NaN is the largest, so it is not lost.
INLINE int magnitude(float x) { return __float_as_int(x) & 0x7fffffff; }
INLINE float warp_peak(int bits, int lanes = 32) {
    for (int step = lanes / 2; step; step /= 2) bits = max(bits, __shfl_xor_sync(WARP, bits, step));
    return __int_as_float(bits);
}

// Combines one value from each warp of the block.
template <class Combine>
INLINE float across_warps(float x, Combine combine) {
    __shared__ float parts[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
    __syncthreads();
    float total = parts[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) total = combine(total, parts[warp]);
    return total;
}

INLINE float block_sum(float x) {
    return across_warps(warp_sum(x), [](float p, float q) { return p + q; });
}

// An overflow of the squares gives NaN, not a row of zeros.
INLINE float inverse_rms(float squares, int count, float eps) { return rsqrtf(squares / count + eps) + squares * 0.f; }

INLINE float soft_cap(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

// Of an expression. A vector that all rows share has a stride of 0.
struct Operand {
    const float* x;
    Int stride;
    Int repeat;  // columns that each value serves

    INLINE float at(Int row, int column) const { return x[row * stride + column]; }
    INLINE float repeated(Int row, int column) const { return at(row, column / (int)repeat); }
};

// One matrix of a product, and where its results go.
struct Part {
    const unsigned* weights;
    const float* bias;
    const float* scale;
    float* out;
    Int strips;
    Operand operands[2];  // of the epilogue, after the products

    INLINE float finish(float sum, Int row) const { return (scale ? sum * scale[row] : sum) + (bias ? bias[row] : 0.f); }
};

// Up to a tile's worth of the slots that chose one expert: `count` of them, from `first` on in their sorted list.
struct Tile {
    int expert, first, count;
};
