// Adds the partial sums of a weight gradient in a fixed order, and rounds them once.
#include "numbers.cuh"

constexpr int BLOCK_SUMS = THREADS / TEAMS;

// A partial has dw as [group][TAPS][INPUTS][OUTPUTS]. If all three are 1, that is the order of dw itself.
INLINE int64 destination(uint64 i) {
    const uint64 output = i % OUTPUTS, input = i / OUTPUTS % INPUTS, rest = i / OUTPUTS / INPUTS;
    return ((rest / TAPS * OUTPUTS + output) * INPUTS + input) * TAPS + rest % TAPS;
}

// Each team of a block's threads adds every TEAMS-th partial.
extern "C" __global__ void __launch_bounds__(THREADS)
reduce(const SUM* __restrict__ partials, RESULT_TYPE* dw, RESULT_TYPE* dbias, const int64 weights, const int64 sums,
       const int64 partial_count) {
    extern __shared__ Pack<char, 16> shared[];
    SUM* totals = reinterpret_cast<SUM*>(shared);
    const int lane = threadIdx.x % BLOCK_SUMS, team = threadIdx.x / BLOCK_SUMS;
    const int64 i = int64(blockIdx.x) * BLOCK_SUMS + lane;
    SUM total = 0;
    if (i < sums) {
        UNROLLED_BY(4) for (int partial = team; partial < partial_count; partial += TEAMS)
            total += partials[partial * sums + i];
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    if (team || i >= sums) return;
    UNROLLED for (int other = 1; other < TEAMS; other++) total += totals[other * BLOCK_SUMS + lane];
    (i < weights ? dw[destination(i)] : dbias[i - weights]) = narrow<RESULT_TYPE>(total);
}
