/* Shims for OpenMP, atomics, the floating-point mode and CPUID. */
#ifndef FASTCONV_PLATFORM_H
#define FASTCONV_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#define FC_INLINE static inline __attribute__((always_inline))

/* ---- Threads ---- */

#ifdef _OPENMP
#include <omp.h>
#define FC_OPENMP 1
#define fc_max_threads omp_get_max_threads
#else
#define FC_OPENMP 0
#define fc_max_threads() 1
#endif

/* libgomp's idle threads do not survive a fork, and a child would wait for them for ever. */
FC_INLINE void fc_stop_idle_threads(void) {
#if defined(_OPENMP) && !defined(__clang__)
    omp_pause_resource_all(omp_pause_soft);
#endif
}

#define fc_fetch_add(p, n) __atomic_fetch_add(p, n, __ATOMIC_ACQ_REL)
#define fc_swap_if(p, expected, v) __sync_bool_compare_and_swap(p, expected, v)
#define fc_load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define fc_store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define fc_prefetch(p) __builtin_prefetch(p, 0, 2) /* into L2; any address is allowed */

/* ---- The floating-point mode, and CPUID ----
 * fc_enter_fp_mode rounds to nearest, masks traps, flushes denormals or not, and returns the old mode. */

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#define fc_spin_pause _mm_pause
FC_INLINE void fc_restore_fp_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
FC_INLINE uint64_t fc_enter_fp_mode(int flush) {
    uint64_t mode = _mm_getcsr();
    _mm_setcsr(flush ? 0x9FC0 : 0x1F80);
    return mode;
}
FC_INLINE void fc_cpuid(unsigned leaf, unsigned subleaf, unsigned* r) {
    r[0] = r[1] = r[2] = r[3] = 0;
    __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3);
}
FC_INLINE unsigned fc_xgetbv(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#else
#if defined(__aarch64__)
#define fc_spin_pause() __asm__ volatile("yield")
FC_INLINE void fc_restore_fp_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
FC_INLINE uint64_t fc_enter_fp_mode(int flush) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    fc_restore_fp_mode(flush ? 1u << 24 : 0);
    return mode;
}
#else
#define fc_spin_pause() ((void)0)
#define fc_restore_fp_mode(mode) ((void)(mode))
#define fc_enter_fp_mode(flush) 0
#endif
FC_INLINE void fc_cpuid(unsigned leaf, unsigned subleaf, unsigned* r) { r[0] = r[1] = r[2] = r[3] = 0; }
#define fc_xgetbv() 0
#endif

#endif
