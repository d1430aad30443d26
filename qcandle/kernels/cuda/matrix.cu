// Kernels that handle one format's weights without multiplying: repacking, and expanding them to floats.

INLINE unsigned unaligned(const Byte* p) { return p[0] | p[1] << 8 | p[2] << 16 | (unsigned)p[3] << 24; }

struct repack_arguments {
    const Byte* source;
    unsigned* target;
    Int rows;
    Int blocks;
};

// A warp per (strip, slab), into zeroed memory.
KERNEL(repack, 32) {
    await_inputs();
    constexpr int BLOCKS = SLAB / F0::BLOCK;
    const int lane = threadIdx.x, row = blockIdx.x * STRIP + lane, first = blockIdx.y * BLOCKS;
    unsigned* slab = a.target + ((Int)blockIdx.x * gridDim.y + blockIdx.y) * F0::WORDS * STRIP;
    for (int block = 0; row < a.rows && block < BLOCKS && first + block < a.blocks; block++) {
        const Byte* source = a.source + (row * a.blocks + first + block) * F0::FILE_SIZE;
        const auto load = [=](int offset) { return unaligned(source + offset); };
        F0::repack(load,
                   [=](int word, unsigned bits) { slab[word_index<F0>(block * F0::BLOCK_WORDS + word, lane)] = bits; });
        for (int i = 0; i < F0::HEAD; i++) {
            const int byte = BLOCKS * F0::BLOCK_WORDS * 4 + block * F0::HEAD + i;
            ((Byte*)(slab + word_index<F0>(byte / 4, lane)))[byte % 4] = source[F0::scalar_offset(i)];
        }
    }
}

struct embed_arguments {
    const unsigned* weights;
    const Int* indices;
    float* out;
    Int index_stride;
    Int first;  // of the rows that `weights` holds
    Int rows;
    Real scale;
};

template <class F>
INLINE float value_at(const unsigned* w, int column) {
    if constexpr (F::FLOAT) return float_at<F>(w, column);
    else return Group<F>(w, column / F::GROUP).value(column % F::GROUP);
}

// A block per (token, slab), a thread per column.
KERNEL(embed, SLAB) {
    __shared__ unsigned w[F0::WORDS];
    const Int row = a.indices[blockIdx.x * a.index_stride] - a.first;
    if (row < 0 || row >= a.rows) return await_inputs();  // the host or another launch writes this one
    const unsigned* slab = a.weights + (row / STRIP * gridDim.y + blockIdx.y) * F0::WORDS * STRIP;
    if (threadIdx.x < F0::WORDS) w[threadIdx.x] = slab[word_index<F0>(threadIdx.x, row % STRIP)];
    __syncthreads();
    const float x = value_at<F0>(w, threadIdx.x) * (float)a.scale;
    await_inputs();
    a.out[((Int)blockIdx.x * gridDim.y + blockIdx.y) * SLAB + threadIdx.x] = x;
}

// Calls emit(value) for each column of one row's slab, in order.
template <class F, class Emit>
INLINE void expand(const unsigned* slab, int lane, Emit emit) {
    if constexpr (F::FLOAT) {
#pragma unroll 1
        for (int block = 0; block < SLAB / 32; block++) {
            unsigned w[F::HEAD / 4];
            load_words<F>(w, slab, lane, block * F::HEAD / 4);
#pragma unroll
            for (int i = 0; i < 32; i++) emit(float_at<F>(w, i));
        }
    } else {
        __shared__ int quads[SLAB / 4][STRIP];  // unrolling all 256 columns would take seconds to compile
        __shared__ float steps[SLAB / F::GROUP][STRIP], offsets[SLAB / F::GROUP][STRIP];
        unsigned w[F::WORDS];
        load_words<F>(w, slab, lane);
#pragma unroll
        for (int index = 0; index < SLAB / F::GROUP; index++) {
            const Group<F> group(w, index);
            steps[index][lane] = group.step, offsets[index][lane] = group.offset;
#pragma unroll
            for (int quad = 0; quad < F::GROUP / 4; quad++)
                quads[index * F::GROUP / 4 + quad][lane] = group.codes(quad);
        }
#pragma unroll 4
        for (int quad = 0; quad < SLAB / 4; quad++)
            for (int i = 0; i < 4; i++)
                emit(steps[4 * quad / F::GROUP][lane] * level<F>(quads[quad][lane], i) +
                     offsets[4 * quad / F::GROUP][lane]);
    }
}

struct dequantize_arguments {
    const unsigned* weights;
    void* out;
};

// A warp per (strip, slab), to [column][row] for cuBLAS.
KERNEL(dequantize, 32) {
    await_inputs();
    const Int rows = gridDim.x * STRIP;
    Int place = blockIdx.y * SLAB * rows + blockIdx.x * STRIP + threadIdx.x;
    const unsigned* slab = a.weights + ((Int)blockIdx.x * gridDim.y + blockIdx.y) * F0::WORDS * STRIP;
    expand<F0>(slab, threadIdx.x, [&](float x) {
        if constexpr (F0::EXPONENT_BITS == 8) ((float*)a.out)[place] = x;
        else ((unsigned short*)a.out)[place] = to_half(x);
        place += rows;
    });
}
