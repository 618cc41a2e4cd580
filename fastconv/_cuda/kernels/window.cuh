// Dense arrays in either memory order, their borders, and the cells that a thread's outputs read.
#pragma once
#include "numbers.cuh"

enum Mode { ZEROS, REFLECT, REPLICATE, CIRCULAR, SYMMETRIC };

// Sizes are arguments, so that one compiled kernel serves images and batches of many sizes.
struct Sizes { int64 batch, x[3], y[3]; };

// The sizes along depth, height and width. Idle leading axes are known to have one cell.
struct Extent {
    offset d, h, w;
    INLINE Extent(const int64* sizes) : d(RANK > 2 ? sizes[0] : 1), h(RANK > 1 ? sizes[1] : 1), w(sizes[2]) {}
};

template <bool INNER, int64 CHANNELS> struct Dense : Extent {
    static constexpr offset PIXEL_STEP = INNER ? CHANNELS : 1;
    INLINE Dense(const int64* sizes) : Extent(sizes) {}
    INLINE offset channel_step() const { return INNER ? 1 : d * h * w; }
    INLINE offset row_step() const { return w * PIXEL_STEP; }
    INLINE int64 rows_on(int64 planes, int64 rows) const { return planes * (h * row_step()) + rows * row_step(); }
    INLINE offset at(offset image, offset channel, offset depth, offset row, offset column) const {
        return image * (d * h * w * offset(CHANNELS)) + channel * channel_step()
               + (depth * h + row) * row_step() + column * PIXEL_STEP;
    }
};

INLINE bool inside(offset cell, offset size) { return count(cell) < count(size); }

// The cell whose value a padded one has. With zeros it stays outside.
template <int BORDER> INLINE offset source(offset cell, offset size) {
    if (BORDER == ZEROS || inside(cell, size)) return cell;
    if (BORDER == REPLICATE || size == 1) return cell < 0 ? 0 : size - 1;
    const offset period = BORDER == CIRCULAR ? size : BORDER == REFLECT ? 2 * size - 2 : 2 * size;
    const offset phase = (cell % period + period) % period;
    return phase < size ? phase : period - phase - (BORDER == SYMMETRIC);
}

// One axis of a thread's tile: RUN outputs, SPACING apart, and TAPS taps read CELLS cells of x. Those are
// UNIT apart, and start FIRST after the first output's own place in x.
#define WINDOW(A)                                                                                       \
    static constexpr int RUN = A##_RUN, TAPS = A##_TAPS, CELLS = A##_CELLS, KERNEL = A##_KERNEL;        \
    static constexpr int64 STRIDE = A##_STRIDE, DILATION = A##_DILATION, PAD = A##_PAD;                 \
    static constexpr int64 SPACING = A##_SPACING, FIRST = A##_FIRST, UNIT = A##_UNIT

// Which output of the run meets `cell` through `tap`; -1 for none. It folds to a constant.
template <class Axis, bool ADJOINT> INLINE constexpr int output_of(int cell, int tap) {
    const int64 place = Axis::FIRST + cell * Axis::UNIT, reach = tap * Axis::DILATION - Axis::PAD;
    const int64 distance = ADJOINT ? place * Axis::STRIDE + reach : place - reach;
    const int64 step = ADJOINT ? Axis::SPACING : Axis::SPACING * Axis::STRIDE;
    return distance >= 0 && distance % step == 0 && distance / step < Axis::RUN ? int(distance / step) : -1;
}

// Takes the lowest digit off an index.
template <class T> INLINE T split(T& index, T base) {
    const T rest = index / base, digit = index - rest * base;
    index = rest;
    return digit;
}
