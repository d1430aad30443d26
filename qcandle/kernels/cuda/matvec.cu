// The fused product for decoding: up to three matrices (formats F0 to F2, epilogues E0 to E2) by TOKENS tokens.
//
// A block makes one strip, each lane a row, and its warps take the slabs in turn. A warp quantizes the inputs of its
// own slab, and an RMS norm's factor is applied to the finished sums, so warps meet only once, at the end.

constexpr int MAX_WARPS = TOKENS == 1 ? 16 : 8;

struct matvec_arguments {
    Part parts[3];  // if GATED, two matrices with one epilogue and output
    const float* x;
    const float* norm;
    const float* experts;  // if given, output row `i` comes from the expert in slot `i` and input row i / copies
    Int used;              // slots in a row of `experts`
    Int copies;
    Int tokens;
    Int columns;
    Real eps;
};

struct alignas(16) Quantized {
    int quads[SLAB / 4];
    int sums[SLAB / 16];
    float scales[SLAB / 32];
};

// This lane's eight inputs of a slab.
struct Inputs {
    float x[8];

    INLINE void load(const float* row, const float* norm, int first, int columns, float& squares) {
        for (int half = 0; half < 2; half++) {
            const float4 v = *(const float4*)(row + first + 4 * half);
            const float4 w = norm ? *(const float4*)(norm + first + 4 * half) : float4{1, 1, 1, 1};
            const float values[] = {v.x, v.y, v.z, v.w}, weights[] = {w.x, w.y, w.z, w.w};
            for (int i = 0; i < 4; i++) {
                const float value = first + 4 * half + i < columns ? values[i] : 0.f;
                squares += value * value;
                x[4 * half + i] = value * weights[i];
            }
        }
    }

    INLINE void quantize(Quantized& out, int lane) const {
        int bits = 0, sum = 0;
        for (int i = 0; i < 8; i++) bits = max(bits, magnitude(x[i]));
        const float peak = warp_peak(bits, 4), inverse = __fdividef(127.f, fmaxf(peak, 1e-30f));
        for (int half = 0; half < 2; half++) {
            int q[4];  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
            for (int i = 0; i < 4; i++) q[i] = __float_as_int(fmaf(x[4 * half + i], inverse, 12582912.f));
            const int quad = __byte_perm(__byte_perm(q[0], q[1], 0x40), __byte_perm(q[2], q[3], 0x40), 0x5410);
            out.quads[2 * lane + half] = quad;
            sum = __dp4a(quad, 0x01010101, sum);
        }
        sum += __shfl_xor_sync(WARP, sum, 1);
        if (lane % 2 == 0) out.sums[lane / 2] = sum;
        if (lane % 4 == 0) out.scales[lane / 4] = peak * (1.f / 127);
    }
};

// A warp's view of one strip of a matrix.
template <class F>
struct Strip {
    const unsigned* first;
    int lane;
    unsigned w[F::FLOAT ? F::HEAD / 4 : F::WORDS];
    float sums[TOKENS] = {};

    INLINE Strip(const Part& part, Int index, int slabs, int lane)
        : first(part.weights + index * slabs * F::WORDS * STRIP), lane(lane) {}

    INLINE const unsigned* at(int slab) const { return first + slab * F::WORDS * STRIP; }

    INLINE void load(int slab) {
        if constexpr (!F::FLOAT) load_words<F>(w, at(slab), lane);
    }

    INLINE void multiply(int slab, const Inputs* inputs, const Quantized* quantized) {
        if constexpr (F::FLOAT) {
#pragma unroll 2
            for (int block = 0; block < SLAB / 32; block++) {
                load_words<F>(w, at(slab), lane, block * F::HEAD / 4);
#pragma unroll
                for (int i = 0; i < 32; i++)
                    for (int t = 0; t < TOKENS; t++)
                        sums[t] += float_at<F>(w, i) * __shfl_sync(WARP, inputs[t].x[i % 8], 4 * block + i / 8);
            }
        } else {
#pragma unroll
            for (int index = 0; index < SLAB / F::GROUP; index++) {
                if constexpr (TOKENS > 1) __syncwarp();  // keeps the compiler from loading every input at once
                const Group<F> group(w, index);
#pragma unroll
                for (int t = 0; t < TOKENS; t++) {
                    const Quantized& x = quantized[t];
                    const int sum = F::GROUP == 16 ? x.sums[index] : x.sums[2 * index] + x.sums[2 * index + 1];
                    int dot = -F::ZERO * sum;
#pragma unroll
                    for (int quad = 0; quad < F::GROUP / 4; quad++)
                        dot = __dp4a(group.codes(quad), x.quads[index * F::GROUP / 4 + quad], dot);
                    const float value = F::HEAD == 4 ? group.step * dot + group.offset * sum : group.step * dot;
                    sums[t] += value * x.scales[index * F::GROUP / 32];
                }
            }
        }
    }
};

struct Shared {
    Quantized quantized[MAX_WARPS][TOKENS];
    float sums[1 + GATED][TOKENS][MAX_WARPS][STRIP];
    float squares[TOKENS][MAX_WARPS];
};

template <class F, class Up, class Epilogue>
INLINE void make_strip(const matvec_arguments& a, const Part& part, int strip, Shared& shared) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int columns = a.columns, slabs = padded(columns) / SLAB, token = blockIdx.y * TOKENS;
    if (a.experts) await_inputs();
    const int used = a.used, head = blockIdx.z;
    const int expert = a.experts ? (int)a.experts[token / used * padded(used) + token % used] : head;
    const Int index = expert * part.strips + strip;
    Strip<F> weights(part, index, slabs, lane);
    Strip<Up> up(a.parts[1], GATED ? index : 0, slabs, lane);
    weights.load(warp);
    if (!a.experts) await_inputs();

    float squares[TOKENS] = {};
    for (int slab = warp; slab < slabs; slab += warps) {
        Inputs inputs[TOKENS];
        for (int t = 0; t < TOKENS; t++) {
            const Int row = head * a.tokens + min(token + t, (int)a.tokens - 1) / (int)a.copies;
            inputs[t].load(a.x + row * slabs * SLAB, a.norm, slab * SLAB + 8 * lane, columns, squares[t]);
        }
        if constexpr (!F::FLOAT || !Up::FLOAT) {
            __syncwarp();
            for (int t = 0; t < TOKENS; t++) inputs[t].quantize(shared.quantized[warp][t], lane);
            __syncwarp();
        }
        weights.multiply(slab, inputs, shared.quantized[warp]);
        if constexpr (GATED) {
            up.load(slab);
            up.multiply(slab, inputs, shared.quantized[warp]);
        }
        if (slab + warps < slabs) weights.load(slab + warps);
    }

    for (int t = 0; t < TOKENS; t++) {
        shared.sums[0][t][warp][lane] = weights.sums[t];
        if constexpr (GATED) shared.sums[GATED][t][warp][lane] = up.sums[t];
        const float total = a.norm ? warp_sum(squares[t]) : 0.f;
        if (lane == 0) shared.squares[t][warp] = total;
    }
    __syncthreads();
    for (int t = warp; t < TOKENS && token + t < a.tokens; t += warps) {
        const int row = strip * STRIP + lane;
        const Int place = (head * a.tokens + token + t) * padded(part.strips * STRIP) + row;
        float y[Epilogue::OPERANDS] = {}, total = 0;
        for (int i = 1 + GATED; i < Epilogue::OPERANDS; i++) y[i] = part.operands[i - 1 - GATED].at(token + t, row);
        for (int w = 0; w < warps; w++) {
            for (int i = 0; i <= GATED; i++) y[i] += shared.sums[i][t][w][lane];
            total += shared.squares[t][w];
        }
        const float factor = a.norm ? inverse_rms(total, columns, a.eps) : 1.f;
        y[0] = part.finish(y[0] * factor, index * STRIP + lane);
        if constexpr (GATED) y[GATED] = a.parts[1].finish(y[GATED] * factor, index * STRIP + lane);
        part.out[place] = Epilogue::of(y);
    }
}

// The grid is (strips of all the parts, tiles of tokens, heads), with at most as many warps as there are slabs.
// With several heads, each has its own matrix, and rows are [head][token].
KERNEL(matvec, 32 * MAX_WARPS) {
    __shared__ Shared shared;
    const int strip = blockIdx.x, second = a.parts[0].strips, third = second + a.parts[1].strips;
    if constexpr (GATED) make_strip<F0, F1, E0>(a, a.parts[0], strip, shared);
    else if (PARTS == 1 || strip < second) make_strip<F0, F0, E0>(a, a.parts[0], strip, shared);
    else if constexpr (PARTS > 1) {
        if (PARTS == 2 || strip < third) make_strip<F1, F1, E1>(a, a.parts[1], strip - second, shared);
        else if constexpr (PARTS > 2) make_strip<F2, F2, E2>(a, a.parts[2], strip - third, shared);
    }
}
