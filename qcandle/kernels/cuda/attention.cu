// Attention over a paged cache, with an online softmax.
//
// A warp takes one position at a time, its lanes spread over the head. A block serves SHARE query heads of one KV
// head, and a long context is split among blocks; the last of those to finish merges their partial results.

#include "paged.cuh"

constexpr int UNROLL = 4, ROUND = WARPS * UNROLL;  // positions that a block takes at once

struct Partial {
    float values[WIDE], peak, total;
};

// One dimension of `count` partial results, `spacing` apart, on the scale of their highest peak.
INLINE void merge(const volatile Partial* parts, int count, int spacing, int i, float& value, float& peak,
                  float& total) {
    value = 0, peak = EMPTY, total = 0;
    for (int p = 0; p < count; p++) peak = fmaxf(peak, parts[p * spacing].peak);
    for (int p = 0; p < count; p++) {
        const float factor = __expf(parts[p * spacing].peak - peak);
        value += factor * parts[p * spacing].values[i], total += factor * parts[p * spacing].total;
    }
}

// The grid is (query heads / SHARE, tokens, splits).
KERNEL(attend, 32 * WARPS) {
    __shared__ float queries[SHARE][KEY_WIDE];
    __shared__ Partial of_warps[WARPS][SHARE];
    __shared__ bool last;
    const Token token(a, blockIdx.y);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, head = blockIdx.x * SHARE,
              kv_head = head / (int)a.group;
    const int end = token.end, oldest = max(0, token.position + 1 - (int)a.window);
    const int share = max(2, (end - oldest + ROUND * (int)gridDim.z - 1) / (ROUND * (int)gridDim.z)) * ROUND;
    const int splits = (end - oldest + share - 1) / share, start = oldest + blockIdx.z * share,
              stop = min(end, start + share);
    const Int row = (Int)token.row * padded(gridDim.x * SHARE * SIZE) + head * SIZE;
    const float* query = a.q + (Int)token.row * padded(gridDim.x * SHARE * KEY_SIZE) + head * KEY_SIZE;
    const float scale = a.scale, cap = a.cap;
    const auto sink = [&](int h, float peak) { return a.sinks ? __expf(a.sinks[head + h] - peak) : 0.f; };
    for (int at = start + threadIdx.x / 4; at < min(stop, start + 2 * ROUND); at += blockDim.x / 4) {
        const Head& cached = token.cached(at, kv_head);
        const int slot = at % PAGE, half = threadIdx.x / 2 % 2 * 16;
        prefetch(threadIdx.x % 2 ? (const void*)&cached.values.lanes[slot][half] : &cached.keys.lanes[slot][half]);
    }
    await_inputs();
    if (start >= end) return;

    for (int i = threadIdx.x; i < SHARE * KEY_WIDE; i += blockDim.x)
        queries[i / KEY_WIDE][i % KEY_WIDE] = token.rotated(query + i / KEY_WIDE * KEY_SIZE, i % KEY_WIDE) * scale;
    if (a.appends && stop == end)  // blocks that share the KV head all write the same bytes
        for (int job = WARPS - 1 - warp; job < Token::JOBS; job += WARPS) token.append(kv_head, job, lane);
    __syncthreads();

    float q[SHARE][KEY_PER_LANE], sums[SHARE][PER_LANE] = {}, peaks[SHARE], totals[SHARE] = {};
    for (int h = 0; h < SHARE; h++) {
        peaks[h] = EMPTY;
        for (int i = 0; i < KEY_PER_LANE; i++) q[h][i] = queries[h][lane * KEY_PER_LANE + i];
    }
    for (int first = start + warp * UNROLL; first < stop; first += ROUND) {
        float k[UNROLL][KEY_PER_LANE], v[UNROLL][PER_LANE];
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
            const int at = min(first + u, stop - 1);
            const Head& cached = token.cached(at, kv_head);
            cached.keys.read(at % PAGE, lane, k[u]), cached.values.read(at % PAGE, lane, v[u]);
        }
#pragma unroll
        for (int h = 0; h < SHARE; h++) {
            float scores[UNROLL] = {}, peak = peaks[h];
            for (int u = 0; u < UNROLL; u++) {
                for (int i = 0; i < KEY_PER_LANE; i++) scores[u] += q[h][i] * k[u][i];
                scores[u] = warp_sum(scores[u]);
            }
            for (int u = 0; u < UNROLL; u++) {
                scores[u] = soft_cap(scores[u], cap);
                if (a.bias) scores[u] += token.bias(head + h, min(first + u, stop - 1));
                peak = fmaxf(peak, scores[u]);
            }
            const float fade = __expf(peaks[h] - peak);
            peaks[h] = peak, totals[h] *= fade;
            for (int i = 0; i < PER_LANE; i++) sums[h][i] *= fade;
            for (int u = 0; u < UNROLL; u++) {
                const float weight = first + u < stop ? __expf(scores[u] - peak) : 0.f;
                totals[h] += weight;
                for (int i = 0; i < PER_LANE; i++) sums[h][i] += weight * v[u][i];
            }
        }
    }
    for (int h = 0; h < SHARE; h++) {
        for (int i = 0; i < PER_LANE; i++) of_warps[warp][h].values[lane * PER_LANE + i] = sums[h][i];
        if (lane == 0) of_warps[warp][h].peak = peaks[h], of_warps[warp][h].total = totals[h];
    }
    __syncthreads();

    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    Partial* of_splits = (Partial*)a.partials + (Int)block * gridDim.z * SHARE;
    float value, peak, total;
    for (int i = threadIdx.x; i < SHARE * SIZE; i += blockDim.x) {
        merge(&of_warps[0][i / SIZE], WARPS, SHARE, SKIPPED + i % SIZE, value, peak, total);
        Partial& mine = of_splits[blockIdx.z * SHARE + i / SIZE];
        if (splits == 1) a.out[row + i] = value / (total + sink(i / SIZE, peak));
        else mine.values[i % SIZE] = value, mine.peak = peak, mine.total = total;
    }
    if (splits == 1) return;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        last = atomicAdd(a.arrivals + block, 1) == splits - 1;
        if (last) a.arrivals[block] = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; last && i < SHARE * SIZE; i += blockDim.x) {
        merge(of_splits + i / SIZE, splits, SHARE, i % SIZE, value, peak, total);
        a.out[row + i] = value / (total + sink(i / SIZE, peak));
    }
}
