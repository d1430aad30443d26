// Attention over a paged cache, for keys of KEY_SIZE and values of SIZE, with an online softmax. Q8 chooses its type.
//
//     a page   [KV head](keys, values)[position][lane][dimension], and in Q8 a scale for every 32 dimensions
//
// A warp takes one position at a time, its lanes spread over the head. A block serves SHARE query heads of one KV
// head, and a long context is split among blocks; the last of those to finish merges their partial results.
//
// A LATENT cache has only keys. Whole keys are summed as values, and the first SKIPPED dimensions are dropped.

constexpr int KEY_PER_LANE = (KEY_SIZE + 31) / 32, KEY_WIDE = 32 * KEY_PER_LANE;
constexpr int SKIPPED = LATENT ? KEY_SIZE - SIZE : 0;
constexpr int PER_LANE = (SKIPPED + SIZE + 31) / 32, WIDE = 32 * PER_LANE, UNROLL = 4;
constexpr int ROUND = WARPS * UNROLL;  // positions that a block takes at once
constexpr float EMPTY = -1e30f;

template <int EACH_LANE>
struct Cached {  // one KV head's keys, or values, in one page
    static constexpr int ALIGNMENT = EACH_LANE & -EACH_LANE;
#if Q8
    struct alignas(ALIGNMENT) Lane {
        signed char x[EACH_LANE];
    } lanes[PAGE][32];
    unsigned short scales[PAGE][EACH_LANE];
#else
    struct alignas(2 * ALIGNMENT) Lane {
        unsigned short x[EACH_LANE];
    } lanes[PAGE][32];
#endif

    INLINE void read(int slot, int lane, float (&out)[EACH_LANE]) const {
        const Lane stored = lanes[slot][lane];
        for (int i = 0; i < EACH_LANE; i++)
#if Q8
            out[i] = stored.x[i] * from_half(scales[slot][(lane * EACH_LANE + (32 % EACH_LANE ? i : 0)) / 32]);
#else
            out[i] = from_half(stored.x[i]);
#endif
    }

    // A whole warp writes dimensions [32 * run, 32 * run + 32). Overflow becomes NaN, which reaches the logits.
    INLINE void write(int slot, int run, int lane, float x) {
        const auto checked = [](float y) { return to_half(fabsf(y) < 65520.f ? y : __int_as_float(0x7fc00000)); };
        const int dimension = 32 * run + lane;
        auto& place = lanes[slot][dimension / EACH_LANE].x[dimension % EACH_LANE];
#if Q8
        const float step = warp_peak(magnitude(x)) / 127;
        place = __float2int_rn(x / fmaxf(step, 1e-30f));
        if (lane == 0) scales[slot][run] = checked(step);
#else
        place = checked(x);
#endif
    }
};

#if LATENT
union Head {
#else
struct Head {
#endif
    Cached<KEY_PER_LANE> keys;
    Cached<PER_LANE> values;
};

struct attend_arguments {
    const float* q;
    const float* k;  // null if an earlier layer has filled the cache
    const float* v;
    const float* sinks;
    const float* bias;  // [query head][bias_stride], by the key's position less the query's, within bias_reach
    const float* frequencies;
    const float* axes;  // which coordinate turns each pair; null for the first
    const Int* table;
    float* partials;
    int* arrivals;
    float* out;
    Int table_stride;
    Int pages_column;
    Int layer;  // offset within a page
    Int kv_heads;
    Int group;
    Int pairs;
    Int interleaved;
    Int window;
    Int causal;
    Int fixed;  // the cache holds the encoder's positions
    Int lookahead;
    Int bias_reach;
    Int bias_stride;
    Int selected;  // the rows are those of the tokens that want an output
    Int appends;  // every token is of another sequence, so `attend` can do the work of `append`
    Real magnitude;
    Real scale;
    Real cap;
};
typedef attend_arguments append_arguments;

struct Token {
    const attend_arguments& a;
    int row, position, end;  // it sees the positions before `end`
    Byte* const* pages;
    const Int* coordinates;

    INLINE Token(const attend_arguments& a, int row) : a(a), row(row) {
        const Int* entry = a.table + row * a.table_stride;
        if (a.selected) entry = a.table + entry[OUTPUT_ROW] * a.table_stride;
        position = entry[POSITION], pages = (Byte* const*)entry[a.pages_column];
        end = a.causal ? entry[a.lookahead ? HORIZON : POSITION] + 1 : entry[a.fixed ? ENCODED : SPAN_END];
        coordinates = entry + TIME;
    }

    INLINE Head& cached(int at, int kv_head) const { return ((Head*)(pages[at / PAGE] + a.layer))[kv_head]; }

    INLINE float bias(int head, int at) const {
        const int reach = a.bias_reach;
        return a.bias[head * a.bias_stride + reach + max(-reach, min(at - position, reach))];
    }

    INLINE float rotated(const float* head, int i) const {
        const int pairs = a.pairs;
        if (i >= 2 * pairs) return i < KEY_SIZE ? head[i] : 0.f;
        const int pair = a.interleaved ? i / 2 : i % pairs, other = a.interleaved ? i ^ 1 : (i + pairs) % (2 * pairs);
        float sine, cosine;
        sincosf((int)coordinates[a.axes ? (int)a.axes[pair] : 0] * a.frequencies[pair], &sine, &cosine);
        return (head[i] * cosine + head[other] * (i < other ? -sine : sine)) * (float)a.magnitude;
    }

    // The work of warp `job`, of JOBS.
    static constexpr int JOBS = KEY_PER_LANE + (LATENT ? 0 : PER_LANE);
    INLINE void append(int kv_head, int job, int lane) const {
        const int run = job < KEY_PER_LANE ? job : job - KEY_PER_LANE, i = 32 * run + lane, slot = position % PAGE;
        const float* k = a.k + (Int)row * padded(a.kv_heads * KEY_SIZE) + kv_head * KEY_SIZE;
        const float* v = a.v + (Int)row * padded(a.kv_heads * SIZE) + kv_head * SIZE;
        if (job < KEY_PER_LANE) cached(position, kv_head).keys.write(slot, run, lane, rotated(k, i));
        else cached(position, kv_head).values.write(slot, run, lane, i < SIZE ? v[i] : 0.f);
    }
};

// The grid is (tokens, KV heads).
KERNEL(append, 64) {
    const Token token(a, blockIdx.x);
    await_inputs();
    for (int job = threadIdx.x / 32; job < Token::JOBS; job += 2) token.append(blockIdx.y, job, threadIdx.x % 32);
}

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
