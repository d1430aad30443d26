// Kernels on rows of floats, a block per row: norms, sums, the two ends of a cuBLAS product, and expert routing.

#define EACH(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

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

struct add_arguments {
    const float* x;
    const float* y;
    float* out;
    Int width;
};

KERNEL(add, 256) {
    await_inputs();
    const Int start = (Int)blockIdx.x * padded(a.width);
    EACH(i, a.width) a.out[start + i] = a.x[start + i] + a.y[start + i];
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

struct finish_arguments {
    const float* sums;
    const float* scales;
    const float* bias;
    const float* residual;
    float* out;
    Int first;
    Int rows;
    Int width;
    Int activation;
    Int gate;  // `out` holds the activated gate, which this multiplies
    Real cap;
};

// Columns [first, first + rows) of the output, from a cuBLAS product. The grid is (tokens, runs of 256).
KERNEL(finish, 256) {
    await_inputs();
    const Int i = blockIdx.y * blockDim.x + threadIdx.x, place = (Int)blockIdx.x * padded(a.width) + a.first + i;
    if (i >= a.rows) return;
    const float y = a.sums[blockIdx.x * a.rows + i] * a.scales[blockIdx.x] + (a.bias ? a.bias[a.first + i] : 0.f);
    a.out[place] =
        soft_cap(a.gate ? a.out[place] * y : activate(y, a.activation), a.cap) + (a.residual ? a.residual[place] : 0.f);
}

struct route_arguments {
    const float* scores;
    int* chosen;
    float* weights;
    Int experts;
    Int used;
    Int normalize;
};

// An expert's rank is the number of experts before it in a total order, so even NaN scores fill every slot once.
KERNEL(route, 256) {
    await_inputs();
    const float* scores = a.scores + (Int)blockIdx.x * padded(a.experts);
    const auto key = [](float x) { return __float_as_int(x) < 0 ? -magnitude(x) : magnitude(x); };
    float total = 0;
    EACH(e, a.experts) {
        int rank = 0;
        for (int other = 0; other < a.experts; other++)
            rank += key(scores[other]) > key(scores[e]) || (key(scores[other]) == key(scores[e]) && other < e);
        if (rank < a.used) a.chosen[blockIdx.x * a.used + rank] = e;
    }
    __syncthreads();
    const int* chosen = a.chosen + blockIdx.x * a.used;
    const float peak = scores[chosen[0]];
    EACH(i, a.normalize ? a.used : a.experts) total += expf(scores[a.normalize ? chosen[i] : i] - peak);
    total = block_sum(total);
    EACH(rank, a.used) a.weights[blockIdx.x * a.used + rank] = expf(scores[chosen[rank]] - peak) / total;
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
        for (Int slot = blockIdx.x * a.used; slot < (blockIdx.x + 1) * a.used; slot++)
            total += a.weights[slot] * a.x[slot * stride + i];
        a.out[blockIdx.x * stride + i] = total;
    }
}
