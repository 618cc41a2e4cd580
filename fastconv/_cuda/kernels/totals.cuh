// Takes a thread's float32 sums over before their chains of additions grow long enough to lose accuracy.
#pragma once
#include "numbers.cuh"

// Unless IS_LONG, it does nothing. A sum gets at most STEP terms between two calls of `step`.
template <int COUNT, bool IS_LONG, int64 STEP> struct Totals {
    static constexpr int64 LONGEST_CHAIN = 1536;
    static constexpr bool NEEDED = same<SUM, float32> && IS_LONG;
    static constexpr int STEPS = STEP < LONGEST_CHAIN ? LONGEST_CHAIN / STEP : 1;
    // They are rarely touched: `volatile` leaves the registers to the tile.
    volatile float64 totals[NEEDED ? COUNT : 1];
    int steps = 0;

    INLINE Totals() {
        if constexpr (NEEDED) {
            UNROLLED for (int i = 0; i < COUNT; i++) totals[i] = 0;
        }
    }
    INLINE void step(SUM* sums) {
        if constexpr (NEEDED) {
            if (++steps < STEPS) return;
            steps = 0;
            UNROLLED for (int i = 0; i < COUNT; i++) {
                totals[i] = totals[i] + sums[i];
                sums[i] = 0;
            }
        }
    }
    INLINE void finish(SUM* sums) {
        if constexpr (NEEDED) {
            UNROLLED for (int i = 0; i < COUNT; i++) sums[i] = SUM(totals[i] + sums[i]);
        }
    }
};
