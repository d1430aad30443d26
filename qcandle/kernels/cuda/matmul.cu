// The product of up to three quantized matrices (format F0, epilogues E0 to E2) with float16 inputs, on tensor cores.
// Weights are read once, packed, and become float16 only in registers. Sums are float32.
//
// A warp multiplies one strip by TOKENS tokens, a STAGE of columns at a time. Each lane unpacks its own row to bytes in
// shared memory. Lane 4g + t then takes columns [16t, 16t + 16) of rows g, g + 8, g + 16 and g + 24, and the same
// columns of token g. That is not the order of columns that `mma` names, but both sides have it, so the sums are right.
//
//     up to 32 tokens   A block has one strip, or a GATED pair. Its warps take the slabs in turn, and load their own
//                       inputs. This keeps a card busy with few rows, and is limited by memory bandwidth.
//     more (WIDE)       A block has four strips, whose warps share inputs that are copied a stage ahead.

constexpr bool WIDE = TOKENS > 32;
constexpr int STAGE = 64, TILES = TOKENS / 8, MAX_WARPS = WIDE ? 4 : 8;
constexpr int BUNDLE = WIDE ? 4 : 1 + GATED;  // warps with different strips. If GATED, odd ones have the second matrix
constexpr int OUTPUT_STRIPS = BUNDLE / (1 + GATED);
constexpr int PASS = WIDE ? 64 : TOKENS < 16 ? TOKENS : 16;  // tokens whose sums are finished together

struct matmul_arguments {
    Part parts[3];        // if GATED, two matrices with one epilogue and output
    const uint4* x;       // from `stage`
    const float* scales;  // of its rows
    const Tile* tiles;    // for experts, from `group`; a slot is an output row, and reads input row slot / copies
    const int* slots;
    Int copies;
    Int tokens;
    Int slabs;
};

// Rows are padded so that neither the stores nor the loads have bank conflicts.
struct Unpacked {
    uint4 codes[STAGE / 16][STRIP + 2];       // each plus 128
    unsigned factors[STAGE / 16][STRIP + 8];  // a step and an offset, in float16

    template <int INDEX>
    INLINE void store(const unsigned* w, int lane) {
#pragma unroll
        for (int run = 0; run < STAGE / 16; run++) {
            const int column = INDEX * STAGE + 16 * run, quad = column % F0::GROUP / 4;
            const Group<F0> group(w, column / F0::GROUP);
            const auto biased = [&](int i) { return group.codes(quad + i) ^ 0x80808080u; };
            codes[run][lane] = uint4{biased(0), biased(1), biased(2), biased(3)};
            factors[run][lane] = to_halves(group.step, group.offset);
        }
    }
};

// Sixteen weights of one row.
struct Run {
    uint4 codes;
    unsigned steps, offsets;

    INLINE void load(const Unpacked& from, int row, int t) {
        const unsigned both = from.factors[t][row];
        codes = from.codes[t][row], steps = __byte_perm(both, 0, 0x1010), offsets = __byte_perm(both, 0, 0x3232);
    }

    // Weights 2i and 2i + 1. The float16 with the bytes 0x64 and b is 1024 + b.
    INLINE unsigned pair(int i) const {
        constexpr unsigned ZEROS = (0x6480 + F0::ZERO) * 0x10001u;
        const unsigned quad = i < 2 ? codes.x : i < 4 ? codes.y : i < 6 ? codes.z : codes.w;
        return fma_halves(subtract_halves(__byte_perm(quad, 0x64, i % 2 ? 0x4342 : 0x4140), ZEROS), steps, offsets);
    }
};

// `inputs(tile, half)` gives eight of this lane's sixteen columns, for its token of that tile.
template <class Inputs>
INLINE void multiply(float (&sums)[TILES][2][4], const Unpacked& unpacked, int count, Inputs inputs) {
    Run runs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) runs[i].load(unpacked, threadIdx.x % 32 / 4 + 8 * i, threadIdx.x % 4);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned weights[2][2][4];  // [four columns][sixteen rows]
#pragma unroll
        for (int i = 0; i < 16; i++)
            weights[i / 8][i / 4 % 2][i % 4] = runs[i / 4 % 2 * 2 + i % 2].pair(4 * half + i / 8 * 2 + i % 4 / 2);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if (!WIDE && tile && 8 * tile >= count) continue;
            const uint4 x = inputs(tile, half);
            mma(sums[tile][0], weights[0][0], x.x, x.y), mma(sums[tile][1], weights[0][1], x.x, x.y);
            mma(sums[tile][0], weights[1][0], x.z, x.w), mma(sums[tile][1], weights[1][1], x.z, x.w);
        }
    }
}

union Shared {
    struct {
        Unpacked unpacked[MAX_WARPS];
        uint4 inputs[2][WIDE ? TOKENS : 1][STAGE / 8];  // odd tokens swap each two neighbours, for the banks
    } stages;
    float sums[MAX_WARPS][PASS][STRIP + 4];
};

template <class Epilogue>
INLINE float finished(const Part& part, float first, float second, Int token, int row) {
    float y[Epilogue::OPERANDS] = {first};
    if constexpr (GATED) y[GATED] = second;
    for (int i = 1 + GATED; i < Epilogue::OPERANDS; i++) y[i] = part.operands[i - 1 - GATED].at(token, row);
    return Epilogue::of(y);
}

// The grid is (tiles of tokens, runs of OUTPUT_STRIPS strips of each part). Warps are a multiple of BUNDLE.
KERNEL(matmul, 32 * MAX_WARPS) {
    __shared__ Shared shared;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, slabs = a.slabs;
    const int splits = WIDE ? 1 : warps / BUNDLE, first_slab = WIDE ? 0 : warp / BUNDLE;
    int which = 0, first_strip = blockIdx.y * OUTPUT_STRIPS;
    for (; !GATED && first_strip >= a.parts[which].strips; which++)
        first_strip -= ((int)a.parts[which].strips + OUTPUT_STRIPS - 1) / OUTPUT_STRIPS * OUTPUT_STRIPS;
    const Part& part = a.parts[which];
    const int strips = part.strips, strip = min(first_strip + warp % BUNDLE / (1 + GATED), strips - 1);

    Tile tile = {0, (int)blockIdx.x * TOKENS, min(TOKENS, (int)a.tokens - (int)blockIdx.x * TOKENS)};
    if (a.tiles) await_inputs(), tile = a.tiles[blockIdx.x];
    if (!tile.count) return;
    const auto slot = [&](int token) {
        const int place = tile.first + min(token, tile.count - 1);
        return a.tiles ? a.slots[place] : place;
    };
    const unsigned* weights =
        a.parts[GATED ? warp % 2 : which].weights + ((Int)tile.expert * strips + strip) * slabs * F0::WORDS * STRIP;
    unsigned w[F0::WORDS];
    load_words<F0>(w, weights + first_slab * F0::WORDS * STRIP, lane);
    if (!a.tiles) await_inputs();

    constexpr int LOADED = WIDE ? TOKENS / 16 : TILES;  // tokens that this thread loads inputs of
    unsigned starts[LOADED];
#pragma unroll
    for (int i = 0; i < LOADED; i++) {
        const int row = slot(WIDE ? 16 * i + threadIdx.x / 8 : 8 * i + lane / 4) / (int)a.copies;
        starts[i] = row * slabs * (SLAB / 8) + (WIDE ? lane % 8 : lane % 4 * 2);
    }
    const auto copy_inputs = [&](int stage) {
#pragma unroll
        for (int i = 0; i < LOADED; i++)
            start_copy(&shared.stages.inputs[stage % 2][16 * i + threadIdx.x / 8][lane % 8 ^ lane / 8 % 2],
                       a.x + starts[i] + stage * (STAGE / 8));
    };
    if constexpr (WIDE) copy_inputs(0);

    float sums[TILES][2][4] = {};
    Unpacked& unpacked = shared.stages.unpacked[warp];
    for (int slab = first_slab; slab < slabs; slab += splits) {
        const unsigned* next = slab + splits < slabs ? weights + (slab + splits) * F0::WORDS * STRIP : nullptr;
        for (int line = lane; next && line < F0::WORDS; line += 32) prefetch(next + line * STRIP);
#pragma unroll 1
        for (int stage = 4 * slab; stage < 4 * slab + 4; stage++) {
            uint4 own[WIDE ? 1 : TILES][2];
            if constexpr (!WIDE) {
#pragma unroll
                for (int i = 0; i < 2 * TILES; i++)
                    own[i / 2][i % 2] = a.x[starts[i / 2] + stage * (STAGE / 8) + i % 2];
            }
            __syncwarp();
            if (stage % 4 == 0) unpacked.store<0>(w, lane);
            else if (stage % 4 == 1) unpacked.store<1>(w, lane);
            else if (stage % 4 == 2) unpacked.store<2>(w, lane);
            else {
                unpacked.store<3>(w, lane);
                if (next) load_words<F0>(w, next, lane);
            }
            if constexpr (WIDE) {
                await_copies();
                __syncthreads();
                if (stage + 1 < 4 * slabs) copy_inputs(stage + 1);
                multiply(sums, unpacked, TOKENS, [&](int i, int half) {
                    return shared.stages.inputs[stage % 2][8 * i + lane / 4][lane % 4 * 2 + (half ^ lane / 4 % 2)];
                });
            } else {
                __syncwarp();
                multiply(sums, unpacked, tile.count, [&](int i, int half) { return own[i][half]; });
            }
        }
    }

#pragma unroll
    for (int first = 0; first < TOKENS; first += PASS) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PASS; i++) {  // eight sums for each eight tokens
            const int token = i / 8 * 8 + lane % 4 * 2 + i % 2, row = i % 8 / 2 * 8 + lane / 4;
            shared.sums[warp][token][row] = sums[(first + i) / 8][i / 4 % 2][i % 4];
        }
        __syncthreads();
        const int own = warp % OUTPUT_STRIPS, row = (first_strip + own) * STRIP + lane;
        const int stop = first_strip + own < strips ? min(PASS, tile.count - first) : 0;
        const Int of_all = (Int)tile.expert * strips * STRIP + row;
        for (int token = warp / OUTPUT_STRIPS; token < stop; token += warps / OUTPUT_STRIPS) {
            const int place = slot(first + token);
            const float scale = a.scales[place / (int)a.copies];
            float y = 0, up = 0;
            for (int from = own * (1 + GATED); from < warps; from += BUNDLE)
                y += shared.sums[from][token][lane], up += shared.sums[from + GATED][token][lane];
            y = part.finish(y * scale, of_all), up = GATED ? a.parts[1].finish(up * scale, of_all) : 0.f;
            part.out[(Int)place * padded(strips * STRIP) + row] = which == 0   ? finished<E0>(part, y, up, place, row)
                                                                  : which == 1 ? finished<E1>(part, y, up, place, row)
                                                                               : finished<E2>(part, y, up, place, row);
        }
    }
}
