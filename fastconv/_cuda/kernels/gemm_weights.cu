// The weight and bias gradients of a share of the batch on tensor cores, as one partial sum in the workspace.
//
// For each group, dw is the product of x's transpose and dy, summed over pixels. A row of it is a tap and an input
// channel, and a column an output channel. A block brings boxes of dy, and the cells of x under them, into shared
// memory; a warp keeps ROW_TILES * 16 rows by COLUMN_TILES * 8 columns in registers.
#include "pixels.cuh"
#include "totals.cuh"

struct X { PIXELS(X, GROUP_INPUTS); };
struct Y { PIXELS(Y, GROUP_OUTPUTS); };

constexpr bool IS_TF32 = same<X_TYPE, float32>;
constexpr uint32 PER = PER_CHUNK<X_TYPE>, STEP_PIXELS = 2 * PER, STEPS = ceil_div(BOX_PIXELS, STEP_PIXELS);
constexpr uint32 TAPS = D_KERNEL * H_KERNEL * W_KERNEL, SLICE = X::CHUNKS * PER, ROWS = TAPS * SLICE;
constexpr uint32 WARP_ROWS = 16 * ROW_TILES, WARP_COLUMNS = 8 * COLUMN_TILES;
constexpr int64 OUT_CHANNELS = int64(GROUPS) * GROUP_OUTPUTS, WEIGHTS = OUT_CHANNELS * GROUP_INPUTS * TAPS;
constexpr int32 NO_PIXEL = -1;

// For each pixel of the box, where its cells of x start, in chunks. Both factors of one beyond dy are read as zeros,
// since a NaN of x must not meet them.
struct Buffer {
    int32 cells[ceil_div(STEPS * STEP_PIXELS, 4) * 4];
    Chunk x[X::SIZE], y[Y::SIZE];
};

struct Sums {
    SUM dw[ROW_TILES][COLUMN_TILES][4], dbias[COLUMN_TILES];
};

// Where a row's element lies after the first of a pixel's cells.
INLINE uint32 row_offset(uint32 row) {
    uint32 tap = least(row, ROWS - SLICE + row % SLICE) / SLICE;  // the rows beyond the last are never written
    const uint32 column = split<uint32>(tap, W_KERNEL), line = split<uint32>(tap, H_KERNEL);
    return chunk_offset<X>(0, tap * D_DILATION, line * H_DILATION, column * W_DILATION) * PER + row % SLICE;
}

// Of a lane, in elements after a pixel's first: the rows that it loads of each tile, and its first column.
struct Offsets { uint32 rows[ROW_TILES], column; };

// The row of a tile that a lane's first or second sums have. In TF32 they are neighbours, which one load brings.
INLINE uint32 lane_row(int half) { return IS_TF32 ? threadIdx.x % 32 / 4 * 2 + half : threadIdx.x % 32 / 4 + 8 * half; }

template <class T>
INLINE void add_step(Sums& sums, const Buffer& buffer, const Chunk* zeros, uint32 first_pixel, const Offsets& own,
                     bool sums_bias) {
    const uint32 lane = threadIdx.x % 32;
    uint32 b[COLUMN_TILES + 1][2];
    if constexpr (same<T, float32>) {
        typedef Pack<uint32, 2> Pair;
        const Pair* x[2];
        uint32 is_real[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            const uint32 pixel = first_pixel + lane % 4 + 4 * half;
            is_real[half] = buffer.cells[pixel] != NO_PIXEL;
            x[half] = reinterpret_cast<const Pair*>(is_real[half] ? buffer.x + buffer.cells[pixel] : zeros);
            const uint32* y = reinterpret_cast<const uint32*>(buffer.y) + pixel * (Y::COLUMN_STEP * 4) + own.column;
            UNROLLED for (int n = 0; n < COLUMN_TILES; n++) {
                const uint32 word = is_real[half] ? y[8 * n] : 0;
                sums.dbias[n] += __uint_as_float(word);
                b[n][half] = to_tf32(word);
            }
        }
        UNROLLED for (int m = 0; m < ROW_TILES; m++) {
            const Pair near = x[0][own.rows[m] / 2 * is_real[0]], far = x[1][own.rows[m] / 2 * is_real[1]];
            const uint32 a[4] = {near.at[0], near.at[1], far.at[0], far.at[1]};
            UNROLLED for (int n = 0; n < COLUMN_TILES; n++) multiply_add<T>(sums.dw[m][n], a, b[n][0], b[n][1]);
        }
    } else {
        const uint32 pixel = first_pixel + lane % 8 + lane / 16 * 8;
        const int32 cell = buffer.cells[pixel];
        UNROLLED for (int n = 0; n < COLUMN_TILES; n += 2) {
            const uint32 tile = n + (n + 1 < COLUMN_TILES ? lane / 8 % 2 : 0);
            const uint32 chunk = pixel * Y::COLUMN_STEP + own.column / PER + tile;
            uint32 pair[4];
            load_matrices<true>(pair, cell == NO_PIXEL ? zeros : buffer.y + chunk);
            UNROLLED for (int i = 0; i < 4; i++) b[n + i % 2][i / 2] = pair[i];
        }
        UNROLLED for (int m = 0; m < ROW_TILES; m++) {
            uint32 a[4];
            load_matrices<true>(a, cell == NO_PIXEL ? zeros : buffer.x + cell + own.rows[m] / PER);
            UNROLLED for (int n = 0; n < COLUMN_TILES; n++) multiply_add<T>(sums.dw[m][n], a, b[n][0], b[n][1]);
        }
        if (!sums_bias) return;
        UNROLLED for (int n = 0; n < COLUMN_TILES; n++)
        UNROLLED for (int i = 0; i < 4; i++) sums.dbias[n] += widen<SUM>(T{uint16(b[n][i / 2] >> i % 2 * 16)});
    }
}

// Partial p sums the boxes from p * share on. With two BUFFERS, the next box arrives while one is summed.
// A partial has dw as [group][tap][input][output], and then dbias.
extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
gemm_weights(const X_TYPE* __restrict__ x, const Y_TYPE* __restrict__ dy, SUM* __restrict__ partials, const Sizes sizes,
             const int64 boxes, const int64 share) {
    extern __shared__ Pack<char, 16> shared[];
    Chunk* zeros = reinterpret_cast<Chunk*>(shared);
    Buffer* buffers = reinterpret_cast<Buffer*>(zeros + 1);
    const X::Array input(sizes.x);
    const Y::Array output(sizes.y);
    const offset batch = sizes.batch;

    uint32 partial = blockIdx.x, warp = threadIdx.x / 32;
    const uint32 lane = threadIdx.x % 32;
    const uint32 row_block = split<uint32>(partial, ceil_div(ROWS, ROW_WARPS * WARP_ROWS));
    const uint32 first_row = (row_block * ROW_WARPS + split<uint32>(warp, ROW_WARPS)) * WARP_ROWS;
    const uint32 block_column = split<uint32>(partial, ceil_div(GROUP_OUTPUTS, Y::CHUNKS * PER)) * (Y::CHUNKS * PER);
    const uint32 warp_column = split<uint32>(warp, PANEL_WARPS) * WARP_COLUMNS;
    const uint32 first_column = block_column + warp_column;
    const uint32 first_input = split<uint32>(partial, ceil_div(GROUP_INPUTS, SLICE)) * SLICE;
    const uint32 first_group = split<uint32>(partial, ceil_div(GROUPS, BLOCK_GROUPS)) * BLOCK_GROUPS;
    const uint32 group = first_group + warp;
    const bool is_idle = group >= GROUPS || first_row >= ROWS || first_column >= GROUP_OUTPUTS;
    const bool sums_bias = first_row == 0 && first_input == 0;

    const auto fetch = [&](count box) {
        Buffer& buffer = buffers[box % BUFFERS];
        const Place corner = box_corner(box, output.d, output.h, output.w);
        stage_pixels<X, MODE>(buffer.x, x, input, batch, first_group,
                              {corner.image, offset(first_input), offset(corner.depth * D_STRIDE - D_PAD),
                               offset(corner.row * H_STRIDE - H_PAD), offset(corner.column * W_STRIDE - W_PAD)});
        stage_pixels<Y, ZEROS>(buffer.y, dy, output, batch, first_group,
                               {corner.image, offset(block_column), corner.depth, corner.row, corner.column});
        ROLLED for (uint32 pixel = threadIdx.x; pixel < STEPS * STEP_PIXELS; pixel += THREADS) {
            const Place own = box_pixel(pixel);
            const bool is_real = pixel < BOX_PIXELS && corner.image + own.image < batch
                                 && corner.depth + own.depth < output.d && corner.row + own.row < output.h
                                 && corner.column + own.column < output.w;
            buffer.cells[pixel] =
                is_real ? chunk_offset<X>(own.image, own.depth * D_STRIDE, own.row * H_STRIDE, own.column * W_STRIDE)
                        : NO_PIXEL;
        }
    };

    if (threadIdx.x == 0) *zeros = {};
    Offsets own;
    own.column = warp * (Y::CHUNKS * PER) + warp_column + (IS_TF32 ? lane / 4 : 0);
    UNROLLED for (int m = 0; m < ROW_TILES; m++)
        own.rows[m] = warp * SLICE + row_offset(first_row + 16 * m + (IS_TF32 ? lane_row(0) : lane & 8));

    Sums sums = {};
    Totals<sizeof(Sums) / sizeof(SUM), LONG_SUMS, STEP_TERMS * STEPS> totals;
    const count first = partial * share, end = first + share < boxes ? first + share : boxes;
    ROLLED for (count box = first; box < end + BUFFERS - 1; box++) {
        if (box > first) finish_copies();  // and no thread still reads the buffer that is filled next
        if (box < end) fetch(box);
        if (BUFFERS == 1) finish_copies();
        if (BUFFERS > 1 && box == first) continue;
        Buffer& ready = buffers[(box - (BUFFERS - 1)) % BUFFERS];
        if constexpr (IS_TF32) round_to_tf32<X>(ready.x);
        if (is_idle) continue;
        UNROLLED_BY(2) for (uint32 step = 0; step < STEPS; step++)
            add_step<X_TYPE>(sums, ready, zeros, step * STEP_PIXELS, own, sums_bias);
        totals.step(reinterpret_cast<SUM*>(&sums));
    }
    if (is_idle) return;
    totals.finish(reinterpret_cast<SUM*>(&sums));

    SUM* target = partials + partial * (WEIGHTS + OUT_CHANNELS);
    constexpr int WRITE = GROUP_OUTPUTS % 2 ? 1 : 2;
    UNROLLED for (int i = 0; i < 2 * ROW_TILES; i++) {
        const uint32 row = first_row + i / 2 * 16 + lane_row(i % 2), channel = first_input + row % SLICE;
        if (row >= ROWS || channel >= GROUP_INPUTS) continue;
        SUM* line = target + ((offset(group) * TAPS + row / SLICE) * GROUP_INPUTS + channel) * GROUP_OUTPUTS;
        UNROLLED for (int j = 0; j < 2 * COLUMN_TILES; j += WRITE) {
            const uint32 column = first_column + j / 2 * 8 + lane % 4 * 2 + j % 2;
            Pack<SUM, WRITE> pack;
            UNROLLED for (int k = 0; k < WRITE; k++) pack.at[k] = sums.dw[i / 2][j / 2][i % 2 * 2 + j % 2 + k];
            if (column < GROUP_OUTPUTS) *reinterpret_cast<Pack<SUM, WRITE>*>(line + column) = pack;
        }
    }
    if (!sums_bias) return;
    UNROLLED for (int n = 0; n < COLUMN_TILES; n++) {
        SUM total = sums.dbias[n] + __shfl_xor_sync(~0u, sums.dbias[n], 1);
        total += __shfl_xor_sync(~0u, total, 2);
        const uint32 column = first_column + 8 * n + lane / 4;
        if (lane % 4 == 0 && column < GROUP_OUTPUTS) target[WEIGHTS + offset(group) * GROUP_OUTPUTS + column] = total;
    }
}
