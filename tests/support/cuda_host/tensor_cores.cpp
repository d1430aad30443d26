// The warp-wide matrix instructions, pairs of float16, and asynchronous copies. This follows threads.cpp in one unit.
//
// Fragments are as the PTX ISA gives them for mma.m16n8k16 and ldmatrix, where a lane's groupID is lane / 4 and its
// threadID_in_group is lane % 4.

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

namespace {
unsigned short element(const unsigned* words, int i) { return words[i / 2] >> 16 * (i % 2); }
float value(const unsigned* words, int i) { return __builtin_bit_cast(_Float16, element(words, i)); }

struct Copies {
    uint4 *targets[32], bytes[32];
    int count;
} copies[THREADS];
}  // namespace

extern "C" unsigned to_halves(float first, float second) {
    const auto bits = [](float x) -> unsigned { return __builtin_bit_cast(unsigned short, (_Float16)x); };
    return bits(first) | bits(second) << 16;
}

extern "C" unsigned subtract_halves(unsigned a, unsigned b) {
    return to_halves(value(&a, 0) - value(&b, 0), value(&a, 1) - value(&b, 1));
}

extern "C" unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
    return to_halves(value(&a, 0) * value(&b, 0) + value(&c, 0), value(&a, 1) * value(&b, 1) + value(&c, 1));
}

extern "C" void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    static float left[THREADS / 32][2][16][16], right[THREADS / 32][2][16][8];
    const unsigned b[] = {b0, b1}, turn = threads[threadIdx.x].turn % 2, warp = threadIdx.x / 32;
    const int group = threadIdx.x % 32 / 4, thread = threadIdx.x % 4;
    auto &A = left[warp][turn];
    auto &B = right[warp][turn];
    for (int i = 0; i < 8; i++)
        A[i < 2 || (4 <= i && i < 6) ? group : group + 8][thread * 2 + (i & 1) + (i < 4 ? 0 : 8)] = value(a, i);
    for (int i = 0; i < 4; i++) B[thread * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = value(b, i);
    gather(nullptr, 0);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++) c[i] += A[i < 2 ? group : group + 8][k] * B[k][thread * 2 + (i & 1)];
}

// ldmatrix.x4, once each lane has read the row that it points to.
extern "C" void distribute(unsigned (&m)[4], uint4 row, bool transposed) {
    const unsigned words[] = {row.x, row.y, row.z, row.w}, group = threadIdx.x % 32 / 4, thread = threadIdx.x % 4;
    const auto* rows = gather(words, 4);
    for (int i = 0; i < 4; i++) {
        const auto at = [&](int r, int c) { return element(rows[8 * i + (transposed ? c : r)], transposed ? r : c); };
        m[i] = at(group, 2 * thread) | (unsigned)at(group, 2 * thread + 1) << 16;
    }
}

extern "C" void defer_copy(uint4* target, uint4 bytes) {
    Copies& own = copies[threadIdx.x];
    if (own.count == 32) fputs("too many copies are under way\n", stderr), abort();
    own.targets[own.count] = target, own.bytes[own.count++] = bytes;
}

extern "C" void await_copies() {
    for (Copies& own = copies[threadIdx.x]; own.count; own.count--)
        *own.targets[own.count - 1] = own.bytes[own.count - 1];
}
