// Causal convolution with SIZE taps, linear attention with keys of SIZE, and a decaying average. The layouts are those
// of cpu/recurrent.py. BY_KEY, REMOVAL, DELAYED and BONUS switch on those parts of ops.LinearAttention.
//
// The grid's y is the tokens. The blocks of a span's first token scan the whole span with the state in registers, and
// the others leave at once. A state is stored only where the next token would not write over it.

struct Scan {
    const Int* entry;
    Int stride, layer;
    int row, stop;

    INLINE Scan(const Int* table, Int stride, Int layer)
        : entry(table + blockIdx.y * stride), stride(stride), layer(layer), row(blockIdx.y) {
        stop = entry[POSITION] == entry[SPAN_START] ? row + entry[SPAN_END] - entry[SPAN_START] : row;
    }
    INLINE bool going() const { return row < stop; }
    INLINE void next() { row++, entry += stride; }
    INLINE const float* source() const { return entry[SOURCE] ? (const float*)(entry[SOURCE] + layer) : nullptr; }
    INLINE float* target() const {
        return row + 1 == stop || entry[stride + TARGET] != entry[TARGET] ? (float*)(entry[TARGET] + layer) : nullptr;
    }
};

struct convolution_arguments {
    const Int* table;
    const float* x;
    const float* weight;
    float* out;
    Int table_stride;
    Int layer;
    Int channels;
};

// The grid is (runs of 256 channels, tokens).
KERNEL(convolution, 256) {
    Scan scan(a.table, a.table_stride, a.layer);
    await_inputs();
    const int channel = blockIdx.x * blockDim.x + threadIdx.x, stride = (a.channels + 31) / 32 * 32;
    if (channel >= a.channels || !scan.going()) return;
    float inputs[SIZE];
    for (int tap = 1; tap < SIZE; tap++) inputs[tap] = scan.source() ? scan.source()[(tap - 1) * stride + channel] : 0.f;
    for (; scan.going(); scan.next()) {
        const Int place = (Int)scan.row * padded(a.channels) + channel;
        float total = 0;
        for (int tap = 0; tap < SIZE; tap++) {
            inputs[tap] = tap + 1 < SIZE ? inputs[tap + 1] : a.x[place];
            total += inputs[tap] * a.weight[tap * stride + channel];
        }
        a.out[place] = total;
        if (float* target = scan.target())
            for (int tap = 1; tap < SIZE; tap++) target[(tap - 1) * stride + channel] = inputs[tap];
    }
}

struct decaying_average_arguments {
    const Int* table;
    const float* k;
    const float* v;
    const float* decay;
    const float* bonus;
    float* out;
    Int table_stride;
    Int layer;
    Int channels;
};

struct Average {
    float total, weight, unit;

    INLINE Average joined(float fall, float k, float v) const {
        const float before = weight == 0 ? -1e38f : unit - fall, peak = fmaxf(before, k);
        const float old = expf(before - peak), added = expf(k - peak);
        return {old * total + added * v, old * weight + added, peak};
    }
};

// The grid is that of the convolution.
KERNEL(decaying_average, 256) {
    Scan scan(a.table, a.table_stride, a.layer);
    await_inputs();
    const int channel = blockIdx.x * blockDim.x + threadIdx.x, stride = (a.channels + 31) / 32 * 32;
    if (channel >= a.channels || !scan.going()) return;
    Average state = {};
    if (const float* source = scan.source()) state = {source[channel], source[stride + channel], source[2 * stride + channel]};
    for (; scan.going(); scan.next()) {
        const Int place = (Int)scan.row * padded(a.channels) + channel;
        const Average now = state.joined(0, a.k[place] + a.bonus[channel], a.v[place]);
        a.out[place] = now.total / now.weight;
        state = state.joined(a.decay[channel], a.k[place], a.v[place]);
        if (float* target = scan.target())
            target[channel] = state.total, target[stride + channel] = state.weight, target[2 * stride + channel] = state.unit;
    }
}

struct linear_attention_arguments {
    const Int* table;
    const float* q;
    const float* k;
    const float* v;
    const float* decay;
    const float* beta;
    const float* removal_a;
    const float* removal_b;
    const float* bonus;
    float* out;
    float* bonuses;
    Int table_stride;
    Int layer;
    Int heads;
    Int key_heads;
    Int value_size;
    Int tiled;
    Int decay_stride;
};

constexpr int WARPS = 8, ROWS = (SIZE + WARPS - 1) / WARPS;

// The sum of one value from each warp, for each lane.
INLINE float column_sum(float x) {
    __shared__ float parts[WARPS][32];
    __syncthreads();
    parts[threadIdx.x / 32][threadIdx.x % 32] = x;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < WARPS; warp++) total += parts[warp][threadIdx.x % 32];
    return total;
}

INLINE float weighted(const float* factors, const float (&state)[ROWS], int rows) {
    float total = 0;
    for (int i = 0; i < ROWS; i++)
        if (i < rows) total += factors[i] * state[i];
    return total;
}

// The grid is (stripes of all the heads, tokens). A lane has a column of the stripe, and a warp some of its rows.
KERNEL(linear_attention, 32 * WARPS) {
    Scan scan(a.table, a.table_stride, a.layer);
    await_inputs();
    if (!scan.going()) return;
    const int stripes = gridDim.x / a.heads, head = blockIdx.x / stripes, lane = threadIdx.x % 32;
    const int column = blockIdx.x % stripes * 32 + lane, first = threadIdx.x / 32 * ROWS, rows = min(ROWS, SIZE - first);
    const int key_head = a.tiled ? head % a.key_heads : head / (a.heads / a.key_heads);
    const Int own = ((Int)blockIdx.x * SIZE + first) * 32 + lane;
    float state[ROWS];
    for (int i = 0; i < ROWS; i++) state[i] = i < rows && scan.source() ? scan.source()[own + 32 * i] : 0.f;
    for (; scan.going(); scan.next()) {
        const Int keys = (Int)scan.row * padded(a.key_heads * SIZE) + key_head * SIZE + first;
        const Int place = (Int)scan.row * padded(a.heads * a.value_size) + head * a.value_size + column;
        const Int gate = (Int)scan.row * padded(a.heads) + head;
        const float* decay = a.decay + scan.row * a.decay_stride + (BY_KEY ? head * SIZE + first : head);
        float k[ROWS], value = column < a.value_size ? a.v[place] : 0.f, recalled = 0, result = 0;
        if (BONUS) {
            float sum = 0;
            for (int i = 0; i < rows; i++) sum += a.q[keys + i] * a.bonus[key_head * SIZE + first + i] * a.k[keys + i];
            sum = column_sum(sum);
            if (threadIdx.x == 0 && column == 0) a.bonuses[gate] = sum;
        }
        const float removed = REMOVAL ? column_sum(weighted(a.removal_a + keys, state, rows)) : 0.f;
        if (DELAYED) result = weighted(a.q + keys, state, rows);
        for (int i = 0; i < ROWS; i++) {
            k[i] = i < rows ? a.k[keys + i] : 0.f;
            state[i] *= !BY_KEY ? *decay : i < rows ? decay[i] : 0.f;
            recalled += k[i] * state[i];
        }
        if (a.beta) value = (value - column_sum(recalled)) * a.beta[gate];
        float* target = scan.target();
        for (int i = 0; i < ROWS; i++)
            if (i < rows) {
                state[i] += k[i] * value;
                if (REMOVAL) state[i] -= a.removal_b[keys + i] * removed;
                if (!DELAYED) result += a.q[keys + i] * state[i];
                if (target) target[own + 32 * i] = state[i];
            }
        result = column_sum(result);
        if (threadIdx.x < 32 && column < a.value_size) a.out[place] = result;
    }
}
