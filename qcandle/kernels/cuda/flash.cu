// Attention on tensor cores, after Dao, "FlashAttention-2", 2023. Queries and softmax weights are rounded to float16.
//
// A block has 64 queries: SHARE heads of one KV head, for consecutive tokens of one sequence. Each warp has 16 of them.
// It takes STEP positions at a time through shared memory, and copies values while it multiplies keys, and the next
// keys while it multiplies values. The cache must already hold this step's tokens, and may not be latent.

#include "paged.cuh"

constexpr int QUERIES = 64, TOKENS = QUERIES / SHARE, STEP = KEY_WIDE + WIDE > 256 ? 32 : 64;

typedef attend_arguments flash_arguments;

// Float16, with rows padded so that eight of them lie in different banks.
template <int ROWS, int COLUMNS>
struct Halves {
    alignas(16) unsigned short x[ROWS][COLUMNS + 8];

    // Positions from `first` on. One that is not before `stop` may hold anything, so the last good one stands in.
    template <class Of>
    INLINE void fetch(int first, int stop, Of cached) {
#if Q8
        for (int row = threadIdx.x / 32; row < ROWS; row += blockDim.x / 32) {
            float values[COLUMNS / 32];
            const int at = min(first + row, stop - 1), lane = threadIdx.x % 32;
            cached(at).read(at % PAGE, lane, values);
            for (int i = 0; i < COLUMNS / 32; i++) x[row][lane * (COLUMNS / 32) + i] = to_half(values[i]);
        }
#else
        EACH(i, ROWS * COLUMNS / 8) {
            const int row = i / (COLUMNS / 8), column = i % (COLUMNS / 8), at = min(first + row, stop - 1);
            start_copy((uint4*)x[row] + column, (const uint4*)cached(at).lanes[at % PAGE] + column);
        }
#endif
    }

    // Sixteen rows and columns, as four matrices: upper left, lower left, upper right, lower right.
    template <bool TRANSPOSED = false>
    INLINE void load(unsigned (&m)[4], int row, int column) const {
        load_matrices<TRANSPOSED>(m, &x[row + threadIdx.x % 16][column + threadIdx.x % 32 / 16 * 8]);
    }
};

union Shared {
    Halves<QUERIES, KEY_WIDE> queries;
    struct {
        Halves<STEP, KEY_WIDE> keys;
        Halves<STEP, WIDE> values;
    } step;
};

// Over the four lanes that share a row of `mma`'s result.
template <class Combine>
INLINE float across_row(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(WARP, x, 1));
    return combine(x, __shfl_xor_sync(WARP, x, 2));
}

// The grid is (query heads / SHARE, tokens). The blocks of every TOKENS-th token of a span work, and the others leave.
KERNEL(flash, 2 * QUERIES) {
    __shared__ Shared shared;
    const int first_row = gridDim.y - 1 - blockIdx.y;  // the longest contexts start first
    const Int* entry = a.table + first_row * a.table_stride;
    const int tokens = min(TOKENS, (int)(entry[SPAN_END] - entry[POSITION])), first_head = blockIdx.x * SHARE;
    const bool works = (int)(entry[POSITION] - entry[SPAN_START]) % TOKENS == 0;
    await_inputs();
    if (!works) return;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, kv_head = first_head / (int)a.group, window = a.window;
    const auto token_of = [&](int query) { return Token(a, first_row + min(query / SHARE, tokens - 1)); };
    const Token leader = token_of(0);
    const int start = max(0, leader.position + 1 - window), stop = token_of(QUERIES).end;
    const bool busy = 16 * warp < tokens * SHARE;
    const float scale = a.scale, cap = a.cap;

    for (int query = warp; query < QUERIES; query += blockDim.x / 32) {
        const Token token = token_of(query);
        const int head = first_head + query % SHARE;
        const float* q = a.q + (Int)token.row * padded(gridDim.x * SHARE * KEY_SIZE) + head * KEY_SIZE;
#pragma unroll 1
        for (int i = lane; i < KEY_WIDE; i += 32)
            shared.queries.x[query][i] = to_half(query < tokens * SHARE ? token.rotated(q, i) * scale : 0.f);
    }
    __syncthreads();
    unsigned q[KEY_WIDE / 16][4];
#pragma unroll
    for (int i = 0; i < KEY_WIDE / 16; i++) shared.queries.load(q[i], 16 * warp, 16 * i);
    __syncthreads();

    const auto keys = [&](int at) -> const Cached<KEY_PER_LANE>& { return leader.cached(at, kv_head).keys; };
    const auto values = [&](int at) -> const Cached<PER_LANE>& { return leader.cached(at, kv_head).values; };
    const int queries[] = {16 * warp + lane / 4, 16 * warp + lane / 4 + 8};
    const Token own[] = {token_of(queries[0]), token_of(queries[1])};
    float sums[WIDE / 8][4] = {}, peaks[] = {EMPTY, EMPTY}, totals[2] = {};
    shared.step.keys.fetch(start, stop, keys);
    for (int first = start; first < stop; first += STEP) {
        await_copies();
        __syncthreads();
        shared.step.values.fetch(first, stop, values);
        unsigned weights[STEP / 16][4];
        if (busy) {
            float scores[STEP / 8][4] = {};
#pragma unroll
            for (int i = 0; i < KEY_WIDE / 16; i++)
#pragma unroll
                for (int run = 0; run < STEP / 16; run++) {
                    unsigned k[4];
                    shared.step.keys.load(k, 16 * run, 16 * i);
                    mma(scores[2 * run], q[i], k[0], k[2]), mma(scores[2 * run + 1], q[i], k[1], k[3]);
                }
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const auto score = [&](int i) -> float& { return scores[i / 2][2 * r + i % 2]; };
                const auto position = [&](int i) { return first + i / 2 * 8 + lane % 4 * 2 + i % 2; };
                if (cap) {
#pragma unroll
                    for (int i = 0; i < STEP / 4; i++) score(i) = soft_cap(score(i), cap);
                }
                if (a.bias) {
#pragma unroll
                    for (int i = 0; i < STEP / 4; i++)
                        score(i) += own[r].bias(first_head + queries[r] % SHARE, position(i));
                }
                float peak = peaks[r];
#pragma unroll
                for (int i = 0; i < STEP / 4; i++) {
                    const bool seen = position(i) < own[r].end && position(i) > own[r].position - window;
                    score(i) = seen ? score(i) : 2 * EMPTY;  // which weighs nothing, even before any is seen
                    peak = fmaxf(peak, score(i));
                }
                peak = across_row(peak, [](float x, float y) { return fmaxf(x, y); });
                const float fade = __expf(peaks[r] - peak);
                peaks[r] = peak, totals[r] *= fade;
#pragma unroll
                for (int i = 0; i < WIDE / 4; i++) sums[i / 2][2 * r + i % 2] *= fade;
#pragma unroll
                for (int i = 0; i < STEP / 8; i++) {
                    const float even = __expf(score(2 * i) - peak), odd = __expf(score(2 * i + 1) - peak);
                    totals[r] += even + odd, weights[i / 2][i % 2 * 2 + r] = to_halves(even, odd);
                }
            }
        }
        await_copies();
        __syncthreads();
        if (first + STEP < stop) shared.step.keys.fetch(first + STEP, stop, keys);
        if (!busy) continue;
#pragma unroll
        for (int run = 0; run < STEP / 16; run++)
#pragma unroll
            for (int i = 0; i < WIDE / 16; i++) {
                unsigned v[4];
                shared.step.values.load<true>(v, 16 * run, 16 * i);
                mma(sums[2 * i], weights[run], v[0], v[1]), mma(sums[2 * i + 1], weights[run], v[2], v[3]);
            }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int head = first_head + queries[r] % SHARE;
        const float total = across_row(totals[r], [](float x, float y) { return x + y; });
        const float inverse = 1 / (total + (a.sinks ? __expf(a.sinks[head] - peaks[r]) : 0.f));
        float* out = a.out + (Int)own[r].row * padded(gridDim.x * SHARE * SIZE) + head * SIZE;
#pragma unroll
        for (int i = 0; i < WIDE / 4; i++) {
            const int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
            if (queries[r] < tokens * SHARE && column < SIZE) out[column] = sums[i / 2][2 * r + i % 2] * inverse;
        }
    }
}
