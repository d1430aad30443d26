// The paged cache that attention reads, for keys of KEY_SIZE and values of SIZE. Q8 chooses its type.
//
//     a page   [KV head](keys, values)[position][lane][dimension], and in Q8 a scale for every 32 dimensions
//
// A LATENT cache has only keys. Whole keys are summed as values, and the first SKIPPED dimensions are dropped.

constexpr int KEY_PER_LANE = (KEY_SIZE + 31) / 32, KEY_WIDE = 32 * KEY_PER_LANE;
constexpr int SKIPPED = LATENT ? KEY_SIZE - SIZE : 0;
constexpr int PER_LANE = (SKIPPED + SIZE + 31) / 32, WIDE = 32 * PER_LANE;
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

typedef attend_arguments append_arguments;

// The grid is (tokens, KV heads).
KERNEL(append, 64) {
    const Token token(a, blockIdx.x);
    await_inputs();
    for (int job = threadIdx.x / 32; job < Token::JOBS; job += 2) token.append(blockIdx.y, job, threadIdx.x % 32);
}
