// Copies from global to shared memory.
#pragma once
#include "numbers.cuh"

// Copies a pack or writes zeros. From Ampere on, the thread does not wait for it.
template <class P> INLINE void start_copy(P* target, const P* from, bool is_real) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(P) >= 4) {
        const uint32 address = __cvta_generic_to_shared(target), bytes = is_real ? sizeof(P) : 0;
        if constexpr (sizeof(P) == 16)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                         ::"r"(address), "l"(from), "n"(sizeof(P)), "r"(bytes));
        return;
    }
#endif
    P pack = {};
    if (is_real) pack = *from;
    *target = pack;
}

// Returns once the copies of every thread in the block have arrived.
INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}
