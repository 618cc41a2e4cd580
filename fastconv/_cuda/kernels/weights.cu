// The weight and bias gradients of a share of the batch, as one partial sum in the workspace.
//
// A block brings boxes of dy, and the cells of x under them, into shared memory. A thread keeps one tile of dw
// (OUTPUTS x INPUTS channels by some taps) in registers; the LANES threads that have the same tile share out the
// box's runs of pixels. At the end they are added in a fixed order, so every run gives the same bits.
#include "stage.cuh"
#include "totals.cuh"

// A block has TAP_TILES tiles of taps and BOX outputs. Its box of x starts BEFORE the first output's place.
#define AXIS(A)                                                                           \
    struct A {                                                                            \
        WINDOW(A);                                                                        \
        static constexpr uint32 TAP_TILES = A##_TAP_TILES, BOX = Y_BOX_##A, RUNS = BOX / RUN; \
        static constexpr uint32 TAP_BLOCKS = ceil_div(KERNEL, TAPS * TAP_TILES);          \
        static constexpr int64 BEFORE = A##_BEFORE;                                       \
        static constexpr bool RAGGED = A##_RAGGED;                                        \
    }
AXIS(D);
AXIS(H);
AXIS(W);
struct X { STAGED(X); };
struct Y { STAGED(Y); };

constexpr int64 IN_CHANNELS = int64(GROUPS) * GROUP_INPUTS, OUT_CHANNELS = int64(GROUPS) * GROUP_OUTPUTS;
constexpr int64 WEIGHTS = OUT_CHANNELS * GROUP_INPUTS * D::KERNEL * H::KERNEL * W::KERNEL;
constexpr uint32 TILES = BLOCK_GROUPS * OUTPUT_TILES * INPUT_TILES * D::TAP_TILES * H::TAP_TILES * W::TAP_TILES;
constexpr uint32 LANES = THREADS / TILES;
// A thread's sums: [output][input][tap], and then dbias.
constexpr int TILE_WEIGHTS = OUTPUTS * INPUTS * D::TAPS * H::TAPS * W::TAPS, SUMS = TILE_WEIGHTS + OUTPUTS;

// Where a tile or a block starts in dw.
struct Filter {
    offset group, output, input, depth, row, column;

    static INLINE Filter of_tile(uint32 tile) {
        Filter f;
        f.input = split<uint32>(tile, INPUT_TILES) * INPUTS;
        f.output = split<uint32>(tile, OUTPUT_TILES) * OUTPUTS;
        f.group = split<uint32>(tile, BLOCK_GROUPS);
        f.column = split<uint32>(tile, W::TAP_TILES) * W::TAPS;
        f.row = split<uint32>(tile, H::TAP_TILES) * H::TAPS;
        f.depth = tile % D::TAP_TILES * D::TAPS;
        return f;
    }
    // Leaves the number of the partial in `block`.
    static INLINE Filter of_block(uint32& block) {
        Filter f;
        f.column = split<uint32>(block, W::TAP_BLOCKS) * (W::TAPS * W::TAP_TILES);
        f.row = split<uint32>(block, H::TAP_BLOCKS) * (H::TAPS * H::TAP_TILES);
        f.depth = split<uint32>(block, D::TAP_BLOCKS) * (D::TAPS * D::TAP_TILES);
        f.input = split<uint32>(block, ceil_div(GROUP_INPUTS, INPUTS * INPUT_TILES)) * (INPUTS * INPUT_TILES);
        f.output = split<uint32>(block, ceil_div(GROUP_OUTPUTS, OUTPUTS * OUTPUT_TILES)) * (OUTPUTS * OUTPUT_TILES);
        f.group = split<uint32>(block, ceil_div(GROUPS, BLOCK_GROUPS)) * BLOCK_GROUPS;
        return f;
    }
};

// How much of dy lies at or after some place.
struct Left { offset images, depth, rows, columns; };

template <class Axis> INLINE bool is_real(int output, offset left) {
    return !Axis::RAGGED || output == 0 || output < left;
}

// Adds one run of outputs. Those beyond dy are skipped: their zeros must not meet a NaN of x.
INLINE void add_run(SUM (&sums)[SUMS], const X_TYPE* x, const Y_TYPE* y, const Left& left) {
    SUM dy[D::RUN][H::RUN][W::RUN][OUTPUTS];
    UNROLLED for (int d = 0; d < D::RUN; d++)
    UNROLLED for (int h = 0; h < H::RUN; h++) {
        read_row<Y, 1>(dy[d][h], y + box_offset<Y>(0, 0, d, h, 0));
        UNROLLED for (int j = 0; j < W::RUN; j++)
        UNROLLED for (int k = 0; k < OUTPUTS; k++) sums[TILE_WEIGHTS + k] += dy[d][h][j][k];
    }
    UNROLLED for (int jd = 0; jd < D::CELLS; jd++)
    UNROLLED for (int jh = 0; jh < H::CELLS; jh++) {
        SUM row[W::CELLS][INPUTS];
        read_row<X, int(W::UNIT)>(row, x + box_offset<X>(0, 0, jd * D::UNIT, jh * H::UNIT, W::FIRST));
        UNROLLED for (int td = 0; td < D::TAPS; td++)
        UNROLLED for (int th = 0; th < H::TAPS; th++) {
            const int d = output_of<D, false>(jd, td), h = output_of<H, false>(jh, th);
            if (d < 0 || h < 0 || !is_real<D>(d, left.depth) || !is_real<H>(h, left.rows)) continue;
            UNROLLED for (int j = 0; j < W::RUN; j++) {
                if (!is_real<W>(j, left.columns)) continue;
                UNROLLED for (int tw = 0; tw < W::TAPS; tw++)
                UNROLLED for (int k = 0; k < OUTPUTS; k++)
                UNROLLED for (int c = 0; c < INPUTS; c++)
                    sums[(((k * INPUTS + c) * D::TAPS + td) * H::TAPS + th) * W::TAPS + tw] +=
                        dy[d][h][j][k] * row[(j * W::STRIDE + tw * W::DILATION - W::PAD - W::FIRST) / W::UNIT][c];
            }
        }
    }
}

typedef Totals<SUMS, LONG_SUMS, D::RUN * H::RUN * W::RUN> Earlier;

INLINE void add_box(SUM (&sums)[SUMS], Earlier& earlier, const X_TYPE* x, const Y_TYPE* y, uint32 lane,
                    const Left& left) {
    ROLLED for (uint32 run = lane; run < IMAGES * D::RUNS * H::RUNS * W::RUNS; run += LANES) {
        uint32 image = run;
        const int w = split<uint32>(image, W::RUNS) * W::RUN, h = split<uint32>(image, H::RUNS) * H::RUN;
        const int d = split<uint32>(image, D::RUNS) * D::RUN;
        if (offset(image) < left.images && d < left.depth && h < left.rows && w < left.columns)
            add_run(sums, x + box_offset<X>(image, 0, d * D::STRIDE, h * H::STRIDE, w * W::STRIDE),
                    y + box_offset<Y>(image, 0, d, h, w), {1, left.depth - d, left.rows - h, left.columns - w});
        earlier.step(sums);
    }
}

// Where one of a tile's sums goes in a partial, which is dw and then dbias; -1 if it overhangs dw.
INLINE int64 destination(const Filter& block, uint32 tile, uint32 sum) {
    const Filter own = Filter::of_tile(tile);
    const bool is_bias = sum >= TILE_WEIGHTS;
    uint32 rest = is_bias ? (sum - TILE_WEIGHTS) * (TILE_WEIGHTS / OUTPUTS) : sum;
    const offset column = block.column + own.column + split<uint32>(rest, W::TAPS);
    const offset row = block.row + own.row + split<uint32>(rest, H::TAPS);
    const offset depth = block.depth + own.depth + split<uint32>(rest, D::TAPS);
    const offset input = block.input + own.input + split<uint32>(rest, INPUTS);
    const offset output = block.output + own.output + rest, group = block.group + own.group;
    if (column >= W::KERNEL || row >= H::KERNEL || depth >= D::KERNEL || input >= GROUP_INPUTS
        || output >= GROUP_OUTPUTS || group >= GROUPS)
        return -1;
    const offset channel = group * GROUP_OUTPUTS + output;
    if (is_bias) return column || row || depth || input ? -1 : WEIGHTS + channel;
    return (((channel * GROUP_INPUTS + input) * D::KERNEL + depth) * H::KERNEL + row) * W::KERNEL + column;
}

// Adds the lanes of each tile: neighbours in a warp by shuffles, the others through shared memory,
// ROUND sums at a time.
INLINE void write_partial(SUM* partial, SUM (&sums)[SUMS], SUM* scratch, const Filter& block, uint32 tile,
                          uint32 lane) {
    constexpr uint32 TERMS = LANES / SHUFFLED, PITCH = ROUND | 1;
    UNROLLED for (int distance = 1; distance < SHUFFLED; distance *= 2)
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    UNROLLED for (int first = 0; first < SUMS; first += ROUND) {
        const uint32 sums_now = least(ROUND, SUMS - first);
        __syncthreads();
        if (tile < TILES && lane < LANES && lane % SHUFFLED == 0) {
            UNROLLED for (int i = 0; i < ROUND; i++)
                if (first + i < SUMS) scratch[(lane / SHUFFLED * TILES + tile) * PITCH + i] = sums[first + i];
        }
        __syncthreads();
        ROLLED for (uint32 item = threadIdx.x; item < TILES * sums_now; item += THREADS) {
            const uint32 owner = item / sums_now, i = item % sums_now;
            SUM total = 0;
            UNROLLED_BY(8) for (uint32 term = 0; term < TERMS; term++)
                total += scratch[(term * TILES + owner) * PITCH + i];
            const int64 place = destination(block, owner, first + i);
            if (place >= 0) partial[place] = total;
        }
    }
}

// Partial p sums the boxes from p * share on. With two BUFFERS, the next box arrives while one is summed.
extern "C" __global__ void __launch_bounds__(THREADS)
weights(const X_TYPE* __restrict__ x, const Y_TYPE* __restrict__ dy, SUM* __restrict__ partials, const Sizes sizes,
        const int64 boxes, const int64 share) {
    extern __shared__ Pack<char, 16> shared[];
    const Dense<X_INNER, IN_CHANNELS> input(sizes.x);
    const Dense<Y_INNER, OUT_CHANNELS> output(sizes.y);
    const offset batch = sizes.batch;
    uint32 partial = blockIdx.x;
    const Filter block = Filter::of_block(partial);
    const uint32 tile = X_INNER ? threadIdx.x % TILES : threadIdx.x / LANES;
    const uint32 lane = X_INNER ? threadIdx.x / TILES : threadIdx.x % LANES;
    const Filter own = Filter::of_tile(tile);
    const int x_start = box_offset<X>(0, own.group * GROUP_INPUTS + own.input, own.depth * D::DILATION,
                                      own.row * H::DILATION, own.column * W::DILATION);
    const int y_start = box_offset<Y>(0, own.group * GROUP_OUTPUTS + own.output, 0, 0, 0);

    const auto x_box = [&](count box) {
        return reinterpret_cast<X_TYPE*>(shared + box % BUFFERS * ((X_BYTES + Y_BYTES) / 16));
    };
    const auto y_box = [&](count box) { return reinterpret_cast<Y_TYPE*>(x_box(box) + X_BYTES / sizeof(X_TYPE)); };
    const auto fetch = [&](count box) {
        count image = box;
        const offset w = split(image, count(output.w + W::BOX - 1) / W::BOX) * W::BOX;
        const offset h = split(image, count(output.h + H::BOX - 1) / H::BOX) * H::BOX;
        const offset d = split(image, count(output.d + D::BOX - 1) / D::BOX) * D::BOX;
        const offset n = image * IMAGES;
        stage<X, MODE>(x_box(box), x, input, batch,
                       {n, block.group * GROUP_INPUTS + block.input,
                        offset(d * D::STRIDE + block.depth * D::DILATION - D::BEFORE),
                        offset(h * H::STRIDE + block.row * H::DILATION - H::BEFORE),
                        offset(w * W::STRIDE + block.column * W::DILATION - W::BEFORE)});
        stage<Y, ZEROS>(y_box(box), dy, output, batch, {n, block.group * GROUP_OUTPUTS + block.output, d, h, w});
        return Left{batch - n, output.d - d, output.h - h, output.w - w};
    };

    SUM sums[SUMS] = {};
    Earlier earlier;
    const count first = partial * share, end = first + share < boxes ? first + share : boxes;
    Left next = {};
    ROLLED for (count box = first; box < end + BUFFERS - 1; box++) {
        Left left = next;
        if (box > first) finish_copies();  // and no thread still reads the buffer that is filled next
        if (box < end) next = fetch(box);
        if (BUFFERS == 1) {
            finish_copies();
            left = next;
        }
        const count ready = box - (BUFFERS - 1);
        if ((BUFFERS == 1 || box > first) && tile < TILES && lane < LANES)
            add_box(sums, earlier, x_box(ready) + x_start, y_box(ready) + y_start, lane, left);
    }
    earlier.finish(sums);
    SUM* scratch = reinterpret_cast<SUM*>(shared);
    write_partial(partials + partial * (WEIGHTS + OUT_CHANNELS), sums, scratch, block, tile, lane);
}
