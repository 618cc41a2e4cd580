// Adds the partial sums of a weight gradient in a fixed order, and rounds them once.
#include "numbers.cuh"

constexpr int TEAMS = THREADS / 32;

// A block takes 32 sums. Each of its warps adds every TEAMS-th partial.
extern "C" __global__ void __launch_bounds__(THREADS)
reduce(const SUM* __restrict__ partials, RESULT_TYPE* dw, RESULT_TYPE* dbias, const int64 weights, const int64 sums,
       const int64 partial_count) {
    extern __shared__ Pack<char, 16> shared[];
    SUM* totals = reinterpret_cast<SUM*>(shared);
    const int lane = threadIdx.x % 32, team = threadIdx.x / 32;
    const int64 i = int64(blockIdx.x) * 32 + lane;
    SUM total = 0;
    if (i < sums) {
        _Pragma("unroll 4")
        for (int partial = team; partial < partial_count; partial += TEAMS) total += partials[partial * sums + i];
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    if (team || i >= sums) return;
    UNROLLED for (int other = 1; other < TEAMS; other++) total += totals[other * 32 + lane];
    (i < weights ? dw[i] : dbias[i - weights]) = narrow<RESULT_TYPE>(total);
}
