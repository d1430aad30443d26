// Chooses each token's experts among EXPERTS, in GROUPS. A block per token.
//
// A rank is the number of keys that come before one in a total order, so even NaN scores fill every slot once.

constexpr int SIZE = EXPERTS / GROUPS, EXCLUDED = -0x7fffffff - 1;

struct route_arguments {
    const float* scores;
    const float* bias;
    const float* scales;
    float* chosen;
    float* weights;
    Int used;
    Int sigmoid;
    Int normalize;
    Int groups_used;
    Int group_top;
};

// Turns the bits of floats into integers of the same order, and those back.
INLINE int ordered(int bits) { return max(bits < 0 ? bits ^ 0x7fffffff : bits, EXCLUDED + 1); }

INLINE int rank_of(const int* keys, int count, int i) {
    int rank = 0;
    for (int other = 0; other < count; other++) rank += keys[other] > keys[i] || (keys[other] == keys[i] && other < i);
    return rank;
}

KERNEL(route, 256) {
    __shared__ float shares[EXPERTS];
    __shared__ int keys[EXPERTS], group_keys[GROUPS];
    await_inputs();
    const float* scores = a.scores + (Int)blockIdx.x * padded(EXPERTS);
    float *chosen = a.chosen + (Int)blockIdx.x * padded(a.used), *weights = a.weights + (Int)blockIdx.x * padded(a.used);
    float peak = scores[0], total = 0;
    for (int e = 1; e < EXPERTS && !a.sigmoid; e++) peak = fmaxf(peak, scores[e]);
    EACH(e, EXPERTS) total += shares[e] = a.sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - peak);
    total = a.sigmoid ? 1.f : block_sum(total);
    EACH(e, EXPERTS) keys[e] = ordered(__float_as_int(a.bias ? shares[e] / total + a.bias[e] : shares[e]));
    __syncthreads();
    if constexpr (GROUPS > 1) {
        EACH(group, GROUPS) {
            const int* own = keys + group * SIZE;
            float sum = 0;
            for (int e = 0; e < SIZE; e++) sum += rank_of(own, SIZE, e) < a.group_top ? __int_as_float(ordered(own[e])) : 0.f;
            group_keys[group] = ordered(__float_as_int(sum));
        }
        __syncthreads();
        EACH(e, EXPERTS) if (rank_of(group_keys, GROUPS, e / SIZE) >= a.groups_used) keys[e] = EXCLUDED;
        __syncthreads();
    }
    float kept = 0;
    EACH(e, EXPERTS) {
        const int rank = rank_of(keys, EXPERTS, e);
        if (rank < a.used) chosen[rank] = e, weights[rank] = shares[e] * (a.scales ? a.scales[e] : 1.f), kept += shares[e];
    }
    kept = block_sum(kept);  // which is also a barrier
    EACH(rank, a.used) weights[rank] /= a.normalize ? kept + 1e-20f : total;
}
