// The few things that need PTX. The tests replace this file to run the kernels on the host.

#define KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads, 1) name(const name##_arguments a)
#define INLINE __device__ __forceinline__

INLINE float from_half(unsigned bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
    return x;
}

INLINE unsigned short to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// Weights are read once per step, so they should not push anything out of L1.
INLINE uint4 load_once(const uint4* address) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// From Hopper on, a kernel starts while the one before it still runs. Until it calls this it may read only what no
// kernel writes: weights, and the batch's table. Every kernel must call it, since the next relies on it having waited.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Two float16 values in a word, the first in its low half.
INLINE unsigned to_halves(float first, float second) {
    unsigned pair;
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
    return pair;
}

INLINE unsigned subtract_halves(unsigned a, unsigned b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// A whole warp adds A [16][16] times B [16][8] to C [16][8], on tensor cores. A and B are float16. Lane 4g + t holds:
//
//     a[i]   A[g + 8 * (i % 2)][2t + 8 * (i / 2)], and the next column
//     b0     B[2t][g], and the next row; b1 is 8 rows further down
//     c[i]   C[g + 8 * (i / 2)][2t + i % 2]
INLINE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

INLINE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// A whole warp loads four 8 by 8 matrices of float16 from shared memory. Lane 8i + r points to row r of matrix i. In
// m[i], lane 4g + t gets columns 2t and 2t + 1 of row g, of the matrix or of its transpose.
template <bool TRANSPOSED>
INLINE void load_matrices(unsigned (&m)[4], const void* row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(shared_address(row))
                     : "memory");
}

// From global to shared memory. The bytes are there once this thread has called `await_copies`.
INLINE void start_copy(uint4* target, const uint4* source) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
#else
    *target = *source;
#endif
}

INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
