// Stands in for platform.cuh and for CUDA itself, so that the kernels compile as ordinary C++.

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern "C" void synchronize(bool whole_block);
extern "C" const unsigned (*gather(const unsigned* mine, int words))[8];
extern "C" int count_votes(bool vote);

#define __shared__ static  // blocks run one after another
#define INLINE inline
#define KERNEL(name, threads)                                                                 \
    static void name##_body(const name##_arguments& a);                                       \
    extern "C" {                                                                              \
    int name##_threads = threads, name##_size = sizeof(name##_arguments);                     \
    }                                                                                         \
    extern "C" void name##_entry(const void* a) { name##_body(*(const name##_arguments*)a); } \
    static void name##_body(const name##_arguments& a)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <class To, class From>
INLINE To bits_as(From x) {
    return __builtin_bit_cast(To, x);
}
INLINE int __float_as_int(float x) { return bits_as<int>(x); }
INLINE float __int_as_float(int x) { return bits_as<float>(x); }
INLINE float __uint_as_float(unsigned x) { return bits_as<float>(x); }
INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }

extern "C" float logf(float), expf(float), tanhf(float), sinf(float), cosf(float), sqrtf(float), rintf(float), ldexpf(float, int);
extern "C" float fabsf(float), fmaxf(float, float), fmaf(float, float, float);
#define __expf expf
#define sincosf(x, sine, cosine) (*(sine) = sinf(x), *(cosine) = cosf(x))
INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
INLINE float __fdividef(float a, float b) { return a / b; }
INLINE int __float2int_rn(float x) { return x == x ? (int)rintf(x) : 0; }

INLINE float from_half(unsigned bits) { return bits_as<_Float16>((unsigned short)bits); }
INLINE unsigned short to_half(float x) { return bits_as<unsigned short>((_Float16)x); }
INLINE uint4 load_once(const uint4* address) { return *address; }
INLINE void prefetch(const void* address) { (void)*(const volatile char*)address; }
INLINE void await_inputs() {}

INLINE void __syncthreads() { synchronize(true); }
INLINE int __syncthreads_count(int vote) { return count_votes(vote); }
INLINE void __syncwarp() { synchronize(false); }
INLINE void __threadfence() {}
INLINE int atomicAdd(int* address, int amount) { return (*address += amount) - amount; }
template <class T>
INLINE T __shfl_sync(unsigned, T x, int lane) {
    const unsigned mine = bits_as<unsigned>(x);
    return bits_as<T>(gather(&mine, 1)[lane][0]);
}
template <class T>
INLINE T __shfl_xor_sync(unsigned, T x, int mask) {
    return __shfl_sync(0, x, threadIdx.x % 32 ^ mask);
}

INLINE int __dp4a(int a, int b, int total) {
    for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
    return total;
}

INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (((unsigned long long)high << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// From tensor_cores.cpp.
extern "C" unsigned to_halves(float, float), subtract_halves(unsigned, unsigned);
extern "C" unsigned fma_halves(unsigned, unsigned, unsigned);
extern "C" void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
extern "C" void distribute(unsigned (&m)[4], uint4 row, bool transposed), defer_copy(uint4* target, uint4 bytes);
extern "C" void await_copies();

// The memory is touched here, where the sanitizers see it.
template <bool TRANSPOSED>
INLINE void load_matrices(unsigned (&m)[4], const void* row) {
    distribute(m, *(const uint4*)row, TRANSPOSED);
}

// Until the copy is awaited, its target holds NaN.
INLINE void start_copy(uint4* target, const uint4* source) {
    *target = {~0u, ~0u, ~0u, ~0u};
    defer_copy(target, *source);
}
