// The PTX that the CUDA kernels need. The tests have a version of this file for a CPU.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;

__device__ inline u8* shared_memory() {
    extern __shared__ __align__(128) u8 bytes[];
    return bytes;
}

__device__ inline void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void prefetch(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }
__device__ inline void end_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING> __device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void copy_or_clear(u8* target, const u8* source, bool copies) {
    u32 place = __cvta_generic_to_shared(target);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(source), "r"(copies ? 16 : 0)
                 : "memory");
}

// Two of the four bytes, each extended by its sign to 16 bits.
template <int FIRST> __device__ inline u32 spread(u32 bytes) {
    u32 pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(0x9180 + 0x1111 * FIRST));
    return pair;
}

// In one instruction. With two constants the compiler would use two.
__device__ inline u32 masked_or(u32 bits, u32 mask, u32 added) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(added));
    return bits;
}

// Pairs are of bfloat16, or of float16 if HALF.
template <bool HALF = false> __device__ inline u32 times(u32 pair, u32 factors) {
    if constexpr (HALF) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
}

template <bool HALF> __device__ inline u32 plus(u32 pair, u32 terms) {
    if constexpr (HALF) asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(terms));
    else asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(terms));
    return pair;
}

template <bool HALF> __device__ inline u32 rounded(float low, float high) {
    u32 pair;
    if constexpr (HALF) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <bool HALF> __device__ inline float widened(u16 bits) {
    float value = __uint_as_float(bits << 16);
    if constexpr (HALF) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

#define MMA(TYPES)                                                                                          \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                        \
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(inputs[0]), "r"(inputs[1]))

template <bool HALF>
__device__ inline void multiply_add(float (&sums)[4], const u32* upper, const u32* lower, const u32* inputs) {
    if constexpr (HALF) MMA("f16.f16");
    else MMA("bf16.bf16");
}
