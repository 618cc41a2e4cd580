// The order of an implicit GEMM's terms, and so of its packed weights.
//
// A panel has the COLUMNS output channels that one warp sums. For each stride phase it has SLICES slices of a group's
// inputs, each of SLICE_CHUNKS chunks. A slice's terms are its chunks by the phase's taps, and a step takes
// STEP_CHUNKS terms. After the panels come one spare step and, for integers, each column's sum in each phase.
#pragma once
#include "mma.cuh"
#include "window.cuh"

#define AXIS(A)                                                                                                  \
    struct A {                                                                                                   \
        static constexpr int KERNEL = A##_KERNEL, TAP_STEP = A##_TAP_STEP;                                       \
        static constexpr offset STRIDE = A##_STRIDE, DILATION = A##_DILATION, PAD = A##_PAD;                     \
        static constexpr uint32 PHASES = TRANSPOSED ? STRIDE : 1;                                                \
        static constexpr offset X_STRIDE = TRANSPOSED ? 1 : STRIDE;                                              \
    }
AXIS(D);
AXIS(H);
AXIS(W);

constexpr uint32 PHASES = D::PHASES * H::PHASES * W::PHASES, COLUMNS = 8 * COLUMN_TILES, STEP_CHUNKS = TENSOR ? 2 : 1;
constexpr uint32 GROUP_PANELS = ceil_div(GROUP_OUTPUTS, COLUMNS), STEP_SIZE = COLUMNS * STEP_CHUNKS;
constexpr int64 PANEL_CHUNKS = (int64(GROUPS) * GROUP_PANELS * PHASES * SLICES * SLICE_STEPS + 1) * STEP_SIZE;

// The taps that meet the outputs of one phase along an axis.
template <class Axis> struct Taps {
    int phase, first = 0;
    uint32 number;

    INLINE Taps(int phase) : phase(phase) {
        while (TRANSPOSED && first < Axis::KERNEL && (phase + Axis::PAD - first * Axis::DILATION) % Axis::STRIDE)
            first++;
        number = ceil_div(Axis::KERNEL - first, Axis::TAP_STEP);
    }
    INLINE int take(uint32& term) const { return first + split(term, number) * Axis::TAP_STEP; }
    // From an output's own place in x to the cell that meets `tap`.
    INLINE offset reach(int tap) const {
        const offset distance = tap * Axis::DILATION - Axis::PAD;
        return TRANSPOSED ? (phase - distance) / Axis::STRIDE : distance;
    }
};

struct Term { int chunk, depth, row, column; };

struct Phase {
    Taps<D> d;
    Taps<H> h;
    Taps<W> w;

    INLINE Phase(uint32 i) : d(i / W::PHASES / H::PHASES % D::PHASES), h(i / W::PHASES % H::PHASES), w(i % W::PHASES) {}
    INLINE uint32 terms() const { return SLICE_CHUNKS * d.number * h.number * w.number; }
    INLINE Term term(uint32 i) const {
        const int column = w.take(i), row = h.take(i), depth = d.take(i);
        return {int(i), depth, row, column};
    }
};

// The channel, within its panel, of sum `i` of the lane whose sums are columns 2t and 2t + 1 of each tile. A lane's
// sums are runs of WRITE channels, and the runs of the four lanes of a row adjoin.
INLINE uint32 panel_channel(uint32 t, uint32 i) { return (i / WRITE * 4 + t) * WRITE + i % WRITE; }
