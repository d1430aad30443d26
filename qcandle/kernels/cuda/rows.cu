// Kernels on rows of floats, a block per row: norms, copies, the input of a cuBLAS product, and the experts' sum.

struct normalize_arguments {
    const float* x;
    const float* weight;
    const float* bias;
    float* out;
    Int width;
    Int run;
    Int center;
    Real eps;
};

// The grid is (rows, runs within a row).
KERNEL(normalize, 256) {
    await_inputs();
    const Int start = (Int)blockIdx.x * padded(a.width) + blockIdx.y * a.run;
    float sum = 0, squares = 0;
    if (a.center) EACH(i, a.run) sum += a.x[start + i];
    const float mean = a.center ? block_sum(sum) / a.run : 0.f;
    EACH(i, a.run) squares += (a.x[start + i] - mean) * (a.x[start + i] - mean);
    const float factor = inverse_rms(block_sum(squares), a.run, a.eps);
    EACH(i, a.run) a.out[start + i] = (a.x[start + i] - mean) * factor * a.weight[i] + (a.bias ? a.bias[i] : 0.f);
}

struct slice_arguments {
    const float* x;
    float* out;
    Int width;
    Int start;
    Int count;
    Int period;
};

KERNEL(slice, 256) {
    await_inputs();
    const int count = a.count, kept = a.width / a.period * count;
    const float* x = a.x + (Int)blockIdx.x * padded(a.width) + a.start;
    EACH(i, kept) a.out[(Int)blockIdx.x * padded(kept) + i] = x[i / count * a.period + i % count];
}

struct concatenate_arguments {
    const float* a;
    const float* b;
    float* out;
    Int first;  // values of each head that come from `a`
    Int second;
    Int heads;
};

KERNEL(concatenate, 256) {
    await_inputs();
    const int first = a.first, second = a.second, size = first + second;
    const Int row = blockIdx.x;
    EACH(i, a.heads * size) {
        const int head = i / size, at = i % size;
        a.out[row * padded(a.heads * size) + i] = at < first ? a.a[row * padded(a.heads * first) + head * first + at]
                                                             : a.b[row * padded(a.heads * second) + head * second + at - first];
    }
}

struct regroup_arguments {
    float* by_token;
    float* by_head;  // rows are [head][token]
    Int size;
    Int joins;  // `by_head` is the source
};

// The grid is (tokens, heads).
KERNEL(regroup, 128) {
    await_inputs();
    float* joined = a.by_token + (Int)blockIdx.x * padded(gridDim.y * a.size) + blockIdx.y * a.size;
    float* own = a.by_head + ((Int)blockIdx.y * gridDim.x + blockIdx.x) * padded(a.size);
    EACH(i, a.size) (a.joins ? joined : own)[i] = (a.joins ? own : joined)[i];
}

struct select_rows_arguments {
    const float* x;
    const Int* table;
    float* out;
    Int table_stride;
    Int width;
};

KERNEL(select_rows, 256) {
    await_inputs();
    const Int row = a.table[blockIdx.x * a.table_stride + OUTPUT_ROW], stride = padded(a.width);
    EACH(i, a.width) a.out[blockIdx.x * stride + i] = a.x[row * stride + i];
}

struct stage_arguments {
    const float* x;
    void* out;
    float* scales;
    Int width;
    Int half;
};

// The input of a cuBLAS product. For float16, each row is scaled so that no value can overflow.
KERNEL(stage, 1024) {
    await_inputs();
    const Int start = (Int)blockIdx.x * padded(a.width);
    int bits = 0;
    EACH(i, a.width) bits = max(bits, magnitude(a.x[start + i]));
    const float peak =
        across_warps(warp_peak(bits), [](float p, float q) { return magnitude(p) > magnitude(q) ? p : q; });
    const float scale = a.half ? __int_as_float(max(__float_as_int(peak) & 0x7f800000, 20 << 23)) / 16384 : 1.f;
    const float inverse = 1 / scale;
    if (threadIdx.x == 0) a.scales[blockIdx.x] = scale;
    EACH(i, padded(a.width)) {
        const float x = i < a.width ? a.x[start + i] * inverse : 0.f;
        if (a.half) ((unsigned short*)a.out)[start + i] = to_half(x);
        else ((float*)a.out)[start + i] = x;
    }
}

struct mix_experts_arguments {
    const float* x;
    const float* weights;
    float* out;
    Int width;
    Int used;
};

KERNEL(mix_experts, 256) {
    await_inputs();
    const Int stride = padded(a.width);
    EACH(i, a.width) {
        float total = 0;
        for (int rank = 0; rank < a.used; rank++)
            total += a.weights[(Int)blockIdx.x * padded(a.used) + rank] * a.x[(blockIdx.x * a.used + rank) * stride + i];
        a.out[blockIdx.x * stride + i] = total;
    }
}
