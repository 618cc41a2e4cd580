// Convolution, its transpose and its input gradient.
//
// A thread sums a tile of OUTPUTS channels by D_RUN x H_RUN x W_RUN pixels in registers. Along an axis that
// slides, all taps are unrolled and each cell of x is loaded once for every tap that needs it; along the
// others a loop walks the taps. A transposed pass visits only the taps that meet a cell: no zeros are inserted.
#include "copy.cuh"
#include "output.cuh"
#include "totals.cuh"
#include "window.cuh"

#define AXIS(A)                                         \
    struct A {                                          \
        WINDOW(A);                                      \
        static constexpr bool SLIDES = A##_SLIDES;      \
        static constexpr int64 TAP_STEP = A##_TAP_STEP; \
    }
AXIS(D);
AXIS(H);
AXIS(W);

constexpr int64 IN_CHANNELS = int64(GROUPS) * GROUP_INPUTS, OUT_CHANNELS = int64(GROUPS) * GROUP_OUTPUTS;
constexpr offset ALL_TAPS = offset(D::KERNEL) * H::KERNEL * W::KERNEL;
constexpr int PIXEL_THREADS = THREADS / CHANNEL_THREADS, BLOCK_OUTPUTS = CHANNEL_THREADS * OUTPUTS;
// A tile's channels lie within one group, or are whole groups.
constexpr int LOADED = INPUTS * ceil_div(OUTPUTS, GROUP_OUTPUTS);
// An input gradient folds the padding back onto its result. It reads zeros beyond dy.
constexpr int X_BORDER = TRANSPOSED ? ZEROS : MODE;
constexpr bool FOLDS = TRANSPOSED && MODE != ZEROS;

// Each tap that a run of outputs meets along one axis, and the place in x that its window counts from.
template <class Axis> struct Walk {
    offset output, y_size, end, alias, tap;

    INLINE Walk(offset first, offset x_size, offset y_size) : output(first), y_size(y_size), alias(first), tap(0) {
        if constexpr (FOLDS) {
            end = (x_size - 1) * offset(Axis::STRIDE) + offset((Axis::KERNEL - 1) * Axis::DILATION + 1 - Axis::PAD);
            alias = offset(-Axis::PAD) - 1;
            next_alias();
        } else if constexpr (TRANSPOSED && !Axis::SLIDES) {
            first_tap();
        }
    }
    INLINE bool more() const { return tap < (Axis::SLIDES ? 1 : Axis::KERNEL); }
    INLINE void next() {
        tap += Axis::SLIDES ? 1 : offset(Axis::TAP_STEP);
        if (FOLDS && !more()) next_alias();
    }
    INLINE offset place() const {
        if (!TRANSPOSED) return output * offset(Axis::STRIDE) + tap * offset(Axis::DILATION) + offset(Axis::FIRST);
        if (Axis::SLIDES) return offset(count(output) / count(Axis::STRIDE)) + offset(Axis::FIRST);
        return (alias + offset(Axis::PAD) - tap * offset(Axis::DILATION)) / offset(Axis::STRIDE);
    }
    INLINE void first_tap() {
        const offset phase = count(alias + offset(Axis::PAD)) % count(Axis::STRIDE);
        tap = Axis::DILATION == 1 ? phase : 0;
        while (Axis::DILATION > 1 && more() && tap * offset(Axis::DILATION) % offset(Axis::STRIDE) != phase) tap++;
    }
    // On to the next cell of the padded result that is a copy of this output, and that a tap meets.
    INLINE void next_alias() {
        for (tap = Axis::KERNEL; !more() && ++alias < end;) {
            if (inside(alias, y_size)) alias = alias <= output ? output : y_size;
            if (alias < end && source<MODE>(alias, y_size) == output) first_tap();
        }
    }
    static INLINE constexpr int meets(int cell, int tap) {
        return TRANSPOSED && !Axis::SLIDES ? cell : output_of<Axis, TRANSPOSED>(cell, tap);
    }
};

// The first output of the next run along an axis. Runs of spaced outputs interleave.
template <class Axis> INLINE offset split_run(count& tile, offset size) {
    constexpr count SPACING = Axis::SPACING, STRETCH = SPACING * Axis::RUN;
    const count run = split(tile, (count(size) + STRETCH - 1) / STRETCH * SPACING);
    return run / SPACING * STRETCH + run % SPACING;
}

// The weights of one output channel are a filter's taps for each input of its group.
INLINE offset weight_offset(offset channel, count term) {
    if (!TRANSPOSED) return channel * (GROUP_INPUTS * ALL_TAPS) + term;
    const offset group = count(channel) / GROUP_OUTPUTS, output = count(channel) % GROUP_OUTPUTS;
    return ((group * GROUP_INPUTS + term / ALL_TAPS) * GROUP_OUTPUTS + output) * ALL_TAPS + term % ALL_TAPS;
}

INLINE SUM weight(const W_TYPE* w, const Quantization& quantization, offset channel, count term) {
    const SUM value = widen<SUM>(w[weight_offset(channel, term)]);
    return QUANTIZED ? value - quantization.w_zero.of(channel) : value;
}

// Starts to copy the block's weights, as [input][tap][channel].
INLINE void stage_weights(SUM* staged, const W_TYPE* w, const Quantization& quantization, offset first) {
    constexpr uint32 TERMS = GROUP_INPUTS * ALL_TAPS;
    UNROLLED_BY(8) for (uint32 i = threadIdx.x; i < BLOCK_OUTPUTS * TERMS; i += THREADS) {
        const uint32 channel = i / TERMS, term = i % TERMS;
        if (OUT_CHANNELS % BLOCK_OUTPUTS && first + channel >= OUT_CHANNELS) break;
        SUM* target = staged + term * WEIGHT_PITCH + channel;
        if (same<W_TYPE, SUM>)
            start_copy(target, reinterpret_cast<const SUM*>(w) + weight_offset(first + channel, term), true);
        else
            *target = weight(w, quantization, first + channel, term);
    }
}

typedef Dense<X_INNER, IN_CHANNELS> Input;
typedef Dense<Y_INNER, OUT_CHANNELS> Output;
typedef SUM Tile[D::RUN][H::RUN][W::RUN][OUTPUTS];
typedef SUM Filters[D::TAPS][H::TAPS][W::TAPS][INPUTS][OUTPUTS];
typedef SUM Row[W::CELLS][LOADED];

// `x` points at `column`, in a row that may lie outside. A pack is wholly inside the row or wholly outside.
INLINE void load_row(Row& row, const X_TYPE* x, const Input& input, SUM zero, bool is_inside, offset column) {
    UNROLLED for (int j = 0; j < W::CELLS; j += X_INNER ? 1 : READ) {
        const offset cell = source<X_BORDER>(column + offset(j * W::UNIT), input.w);
        const offset along = X_BORDER == ZEROS ? offset(j * W::UNIT) : cell - column;
        const bool is_real = is_inside && inside(cell, input.w);
        UNROLLED for (int c = 0; c < LOADED; c += X_INNER ? READ : 1) {
            Loaded<X_TYPE, READ> pack = {};
            if (is_real)
                pack = *reinterpret_cast<const Loaded<X_TYPE, READ>*>(
                    x + along * Input::PIXEL_STEP + c * input.channel_step());
            UNROLLED for (int i = 0; i < READ; i++) {
                const SUM value = pack.template get<SUM>(i);
                row[X_INNER ? j : j + i][X_INNER ? c + i : c] = COMPENSATED && is_real ? value - zero : value;
            }
        }
    }
}

INLINE void slide(SUM (&sums)[W::RUN][OUTPUTS], const Row& row, const SUM (&filters)[W::TAPS][INPUTS][OUTPUTS]) {
    UNROLLED for (int c = 0; c < INPUTS; c++)
    UNROLLED for (int tap = 0; tap < W::TAPS; tap++)
    UNROLLED for (int j = 0; j < W::CELLS; j++) {
        const int column = Walk<W>::meets(j, tap);
        if (column < 0) continue;
        UNROLLED for (int k = 0; k < OUTPUTS; k++)
            sums[column][k] += row[j][k / GROUP_OUTPUTS * INPUTS + c] * filters[tap][c][k];
    }
}

// Adds the products of COUNT rows of the window whose first cell is `first`, at `corner`. It recurs because the
// compiler leaves a loop this long rolled, which would move the tile out of the registers.
template <int START, int COUNT>
INLINE void add_rows(Tile& sums, const Filters& filters, const X_TYPE* first, const Input& input, SUM zero,
                     const Place& corner) {
    if constexpr (COUNT > 1) {
        add_rows<START, COUNT / 2>(sums, filters, first, input, zero, corner);
        add_rows<START + COUNT / 2, COUNT - COUNT / 2>(sums, filters, first, input, zero, corner);
    } else {
        constexpr int jd = START / H::CELLS, jh = START % H::CELLS;
        const offset d = source<X_BORDER>(corner.depth + offset(jd * D::UNIT), input.d);
        const offset h = source<X_BORDER>(corner.row + offset(jh * H::UNIT), input.h);
        const int64 below = X_BORDER == ZEROS ? input.rows_on(jd * D::UNIT, jh * H::UNIT)
                                              : input.rows_on(d - corner.depth, h - corner.row);
        Row row;
        load_row(row, first + below, input, zero, inside(d, input.d) && inside(h, input.h), corner.column);
        UNROLLED for (int td = 0; td < D::TAPS; td++)
        UNROLLED for (int th = 0; th < H::TAPS; th++) {
            const int depth = Walk<D>::meets(jd, td), line = Walk<H>::meets(jh, th);
            if (depth >= 0 && line >= 0) slide(sums[depth][line], row, filters[td][th]);
        }
    }
}

// `staged` points at the thread's first channel.
INLINE void load_filters(Filters& filters, const SUM* staged, const W_TYPE* w, const Quantization& quantization,
                         offset channel, offset input, offset first_tap) {
    UNROLLED for (int c = 0; c < INPUTS; c++)
    UNROLLED for (int td = 0; td < D::TAPS; td++)
    UNROLLED for (int th = 0; th < H::TAPS; th++)
    UNROLLED for (int tw = 0; tw < W::TAPS; tw++)
    UNROLLED for (int k = 0; k < OUTPUTS; k += WEIGHT_READ) {
        const offset term = (input + c) * ALL_TAPS + first_tap + (offset(td) * H::KERNEL + th) * W::KERNEL + tw;
        Pack<SUM, WEIGHT_READ> pack;
        if (WEIGHT_PITCH)
            pack = *reinterpret_cast<const Pack<SUM, WEIGHT_READ>*>(staged + term * WEIGHT_PITCH + k);
        UNROLLED for (int i = 0; i < WEIGHT_READ; i++)
            filters[td][th][tw][c][k + i] = WEIGHT_PITCH ? pack.at[i] : weight(w, quantization, channel + k + i, term);
    }
}

// An operand may be y itself, since each output is read and written by one thread, in that order.
INLINE void store_tile(Y_TYPE* y, const Tile& sums, const BIAS_TYPE* __restrict__ bias, const Steps& steps,
                       const Quantization& quantization, const Output& output, const Place& first) {
    y += output.at(first.image, first.channel, first.depth, first.row, first.column);
    Finish finishes[OUTPUTS];
    UNROLLED for (int k = 0; k < OUTPUTS; k++) finishes[k].load(bias, quantization, first.channel + k);
    UNROLLED for (int d = 0; d < D::RUN; d++)
    UNROLLED for (int h = 0; h < H::RUN; h++) {
        const offset depth = first.depth + offset(d * D::SPACING), row = first.row + offset(h * H::SPACING);
        if (depth >= output.d || row >= output.h) continue;
        Y_TYPE* line = y + output.rows_on(d * D::SPACING, h * H::SPACING);
        UNROLLED for (int j = 0; j < W::RUN; j += Y_INNER ? 1 : WRITE) {
            const offset along = offset(j * W::SPACING);
            if (first.column + along >= output.w) continue;
            UNROLLED for (int k = 0; k < OUTPUTS; k += Y_INNER ? WRITE : 1) {
                Pack<Y_TYPE, WRITE> pack;
                UNROLLED for (int i = 0; i < WRITE; i++) {
                    const int across = Y_INNER ? 0 : i, channel = Y_INNER ? k + i : k;
                    const Place at = {first.image, first.channel + channel, depth, row, first.column + along + across};
                    pack.at[i] = finishes[channel](sums[d][h][j + across][channel], steps, at);
                }
                Y_TYPE* target = line + along * Output::PIXEL_STEP + k * output.channel_step();
                *reinterpret_cast<Pack<Y_TYPE, WRITE>*>(target) = pack;
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
forward(const X_TYPE* __restrict__ x, const W_TYPE* __restrict__ w, const BIAS_TYPE* __restrict__ bias, Y_TYPE* y,
        const Sizes sizes, const Steps steps, const Quantization quantization) {
    extern __shared__ Pack<char, 16> shared[];
    SUM* staged = reinterpret_cast<SUM*>(shared);
    const Input input(sizes.x);
    const Output output(sizes.y);

    uint32 block = blockIdx.x;
    constexpr uint32 CHANNEL_BLOCKS = (OUT_CHANNELS + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS;
    const offset first_channel = offset(split<uint32>(block, CHANNEL_BLOCKS)) * BLOCK_OUTPUTS;
    if constexpr (WEIGHT_PITCH > 0) stage_weights(staged, w, quantization, first_channel);

    // Neighbouring threads read neighbouring memory.
    const uint32 slot = X_INNER ? threadIdx.x % CHANNEL_THREADS : threadIdx.x / PIXEL_THREADS;
    const uint32 lane = X_INNER ? threadIdx.x / CHANNEL_THREADS : threadIdx.x % PIXEL_THREADS;
    count tile = count(block) * PIXEL_THREADS + lane;
    Place first;
    first.channel = first_channel + slot * OUTPUTS;
    first.column = split_run<W>(tile, output.w);
    first.row = split_run<H>(tile, output.h);
    first.depth = split_run<D>(tile, output.d);
    first.image = tile;
    if constexpr (WEIGHT_PITCH > 0) finish_copies();
    if (slot >= CHANNEL_THREADS || lane >= PIXEL_THREADS) return;
    if (first.channel >= OUT_CHANNELS || first.image >= offset(sizes.batch)) return;

    Tile sums = {};
    Totals<sizeof(Tile) / sizeof(SUM), LONG_SUMS, INPUTS * D::TAPS * H::TAPS * W::TAPS> totals;
    const offset first_input = count(first.channel) / GROUP_OUTPUTS * GROUP_INPUTS;
    ROLLED for (Walk<D> d(first.depth, input.d, output.d); d.more(); d.next())
    ROLLED for (Walk<H> h(first.row, input.h, output.h); h.more(); h.next())
    ROLLED for (Walk<W> v(first.column, input.w, output.w); v.more(); v.next())
    ROLLED for (offset c = 0; c < GROUP_INPUTS; c += INPUTS) {
        Filters filters;
        load_filters(filters, staged + slot * OUTPUTS, w, quantization, first.channel, c,
                     (d.tap * H::KERNEL + h.tap) * W::KERNEL + v.tap);
        const Place corner = {first.image, first_input + c, d.place(), h.place(), v.place()};
        const X_TYPE* cell = x + input.at(corner.image, corner.channel, corner.depth, corner.row, corner.column);
        add_rows<0, D::CELLS * H::CELLS>(sums, filters, cell, input, SUM(quantization.x_zero), corner);
        totals.step(reinterpret_cast<SUM*>(sums));
    }
    totals.finish(reinterpret_cast<SUM*>(sums));
    store_tile(y, sums, bias, steps, quantization, output, first);
}
