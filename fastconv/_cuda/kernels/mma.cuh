// The tensor cores' instructions, from Ampere on. All 32 lanes of a warp run each together.
//
// In every type, a product takes two chunks of each of A's 16 rows and of B's 8 columns. Lane 4 * r + t holds word t of
// each chunk of rows r and r + 8, and of column r; its sums are columns 2t and 2t + 1 of rows r and r + 8.
#pragma once
#include "numbers.cuh"

typedef Pack<uint32, 4> Chunk;
template <class T> constexpr int PER_CHUNK = sizeof(Chunk) / sizeof(T);

#ifdef __CUDA_ARCH__
// Lane 8 * i + r names row r of matrix i, in shared memory. TURNED transposes each matrix's 16-bit elements.
template <bool TURNED> INLINE void load_matrices(uint32 (&to)[4], const Chunk* row) {
#define LOAD(turn)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                \
                 : "r"(uint32(__cvta_generic_to_shared(row))))
    if constexpr (TURNED) LOAD(".trans");
    else LOAD("");
}

// T is the type of A. B has the same, but is always signed. float32 stands for TF32.
template <class T, class Sum> INLINE void multiply_add(Sum (&sums)[4], const uint32 (&a)[4], uint32 b0, uint32 b1) {
#define MMA(form, sum)                                                                                       \
    asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (same<T, float16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    else if constexpr (same<T, bfloat16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    else if constexpr (same<T, float32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    else if constexpr (same<T, int8>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    else MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
}
#endif

// Tensor cores drop a float32's last 13 bits, which would make every product a little too small. So it is rounded
// first. A NaN becomes one that is still a NaN without those bits.
INLINE uint32 to_tf32(uint32 word) {
    const float value = __uint_as_float(word);
    return value != value ? 0x7fffffff : word + 0x1000;
}
