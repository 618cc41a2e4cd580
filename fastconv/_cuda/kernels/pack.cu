// Packs the weights of an implicit GEMM, as terms.cuh describes. A warp takes one column of one phase.
#include "terms.cuh"

constexpr int PER = PER_CHUNK<W_TYPE>;
constexpr int64 ALL_TAPS = int64(D::KERNEL) * H::KERNEL * W::KERNEL;

extern "C" __global__ void __launch_bounds__(THREADS) pack(const W_TYPE* __restrict__ w, Chunk* __restrict__ packed) {
    const uint32 warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint32 column = warp % COLUMNS, panel = warp / COLUMNS / PHASES;
    const Phase phase(warp / COLUMNS % PHASES);
    const int64 group = panel / GROUP_PANELS;
    const uint32 output = panel % GROUP_PANELS * COLUMNS + panel_channel(column % 8 / 2, column / 8 * 2 + column % 2);
    int32 total = 0;
    ROLLED for (uint32 step = lane; step < SLICES * SLICE_STEPS; step += 32) {
        Pack<uint32, 4 * STEP_CHUNKS> words = {};
        UNROLLED for (int half = 0; half < STEP_CHUNKS; half++) {
            const uint32 place = step % SLICE_STEPS * STEP_CHUNKS + half;
            if (place >= phase.terms() || output >= GROUP_OUTPUTS) continue;
            const Term term = phase.term(place);
            UNROLLED for (int i = 0; i < PER; i++) {
                const uint32 input = (step / SLICE_STEPS * SLICE_CHUNKS + term.chunk) * PER + i;
                if (input >= GROUP_INPUTS) continue;
                const int64 filter = TRANSPOSED ? (group * GROUP_INPUTS + input) * GROUP_OUTPUTS + output
                                                : (group * GROUP_OUTPUTS + output) * GROUP_INPUTS + input;
                const int tap = (term.depth * H::KERNEL + term.row) * W::KERNEL + term.column;
                const W_TYPE value = w[filter * ALL_TAPS + tap];
                uint32 bits;
                if constexpr (PER == 16) {
                    const int32 centred = widen<int32>(value) - (same<W_TYPE, uint8> ? 128 : 0);
                    total += centred;
                    bits = uint8(centred);
                } else if constexpr (PER == 8) {
                    bits = reinterpret_cast<const float16&>(value).bits;
                } else {
                    bits = __float_as_uint(widen<float32>(value));
                    if (TENSOR) bits = to_tf32(bits);
                }
                words.at[i / (PER / 4) * STEP_CHUNKS + half] |= bits << i % (PER / 4) * 8 * sizeof(W_TYPE);
            }
        }
        const int64 steps_before = int64(warp / COLUMNS) * (SLICES * SLICE_STEPS) + step;
        Chunk* target = packed + steps_before * STEP_SIZE + column * STEP_CHUNKS;
        *reinterpret_cast<decltype(words)*>(target) = words;
    }
    if constexpr (PER == 16) {
        UNROLLED for (int distance = 1; distance < 32; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
        if (lane == 0) reinterpret_cast<int32*>(packed + PANEL_CHUNKS)[warp] = total;
    }
}
