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
