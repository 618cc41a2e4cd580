// Convolution, its transpose and its input gradient, as an implicit GEMM for each group.
//
// A block brings the cells of x under a box of outputs into shared memory. A warp multiplies ROW_TILES * 16 of the
// box's pixels by one panel of packed weights, which it reads through L1. A tap only moves the place where pixels are
// read. With TENSOR the products are the tensor cores'; without, the same lanes make the same sums in float32.
#include "output.cuh"
#include "pixels.cuh"
#include "terms.cuh"
#include "totals.cuh"

struct X { PIXELS(X, GROUP_INPUTS); };
typedef Dense<Y_INNER, int64(GROUPS) * GROUP_OUTPUTS> Output;
constexpr uint32 BLOCK_PIXELS = ROW_WARPS * ROW_TILES * 16, NO_TERM = ~0u;
// Each lane loads the rows that it names to the tensor cores, or else its own two of each tile.
constexpr int LANE_ROWS = TENSOR ? 1 : 2;

// Where a pixel's outputs start in y, and a bit for each phase in which it has one.
struct alignas(2 * sizeof(offset)) Target { offset start; uint32 phases; };

// What a block works out once for all of its warps. Places in the box are in chunks.
struct Tables {
    Chunk zeros;
    Target targets[BLOCK_PIXELS];
    uint32 cells[BLOCK_PIXELS], terms[PHASES][SLICE_STEPS * STEP_CHUNKS], steps[PHASES];
};
static_assert(sizeof(Tables) <= TABLE_CHUNKS * sizeof(Chunk));

INLINE Place place_of(const Place& corner, uint32 pixel, uint32 phase) {
    const Place own = box_pixel(pixel);
    const offset column = split(phase, W::PHASES), row = split(phase, H::PHASES);
    return {corner.image + own.image, 0, offset((corner.depth + own.depth) * D::PHASES + phase),
            offset((corner.row + own.row) * H::PHASES + row),
            offset((corner.column + own.column) * W::PHASES + column)};
}

INLINE void fill_tables(Tables& tables, const Place& corner, const Output& output, offset batch) {
    if (threadIdx.x == 0) tables.zeros = {};
    ROLLED for (uint32 pixel = threadIdx.x; pixel < BLOCK_PIXELS; pixel += THREADS) {
        const Place own = box_pixel(pixel < BOX_PIXELS ? pixel : 0);
        tables.cells[pixel] =
            chunk_offset<X>(own.image, own.depth * D::X_STRIDE, own.row * H::X_STRIDE, own.column * W::X_STRIDE);
        const Place first = place_of(corner, pixel, 0);
        Target target = {output.at(first.image, 0, first.depth, first.row, first.column), 0};
        UNROLLED for (uint32 phase = 0; phase < PHASES; phase++) {
            const Place at = place_of(corner, pixel, phase);
            if (pixel < BOX_PIXELS && at.image < batch && at.depth < output.d && at.row < output.h
                && at.column < output.w)
                target.phases |= 1u << phase;
        }
        tables.targets[pixel] = target;
    }
    ROLLED for (uint32 i = threadIdx.x; i < PHASES * SLICE_STEPS * STEP_CHUNKS; i += THREADS) {
        const uint32 number = i / (SLICE_STEPS * STEP_CHUNKS), place = i % (SLICE_STEPS * STEP_CHUNKS);
        const Phase phase(number);
        uint32 start = NO_TERM;
        if (place < phase.terms()) {
            const Term term = phase.term(place);
            start = chunk_offset<X>(0, phase.d.reach(term.depth) - D_FIRST, phase.h.reach(term.row) - H_FIRST,
                                    phase.w.reach(term.column) - W_FIRST) + term.chunk;
        }
        tables.terms[number][place] = start;
        if (place == 0) tables.steps[number] = ceil_div(phase.terms(), STEP_CHUNKS);
    }
}

typedef SUM Tile[ROW_TILES][COLUMN_TILES][4];

// A lane's part of one step of a panel.
struct Weights {
    typedef Pack<uint32, TENSOR ? 2 : 4> Words;
    Words at[COLUMN_TILES][LANE_ROWS];

    INLINE Weights(const Chunk* __restrict__ step) {
        const Words* own = reinterpret_cast<const Words*>(step) + (TENSOR ? threadIdx.x % 32 : threadIdx.x % 4 * 2);
        UNROLLED for (int n = 0; n < COLUMN_TILES; n++)
        UNROLLED for (int j = 0; j < LANE_ROWS; j++) at[n][j] = own[n * (TENSOR ? 32 : 8) + j];
    }
};

// A step's second term may be missing. Zeros then meet its zero weights, which a NaN of x must not.
template <bool ON_TENSOR_CORES>
INLINE void add_step(Tile& sums, const Chunk* const (&rows)[ROW_TILES][LANE_ROWS], uint32 term, const Chunk* zeros,
                     const Weights& weights) {
    UNROLLED for (int m = 0; m < ROW_TILES; m++) {
        if constexpr (ON_TENSOR_CORES) {
            uint32 a[4];
            load_matrices<false>(a, HAS_ODD_TERMS && term == NO_TERM ? zeros : rows[m][0] + term);
            UNROLLED for (int n = 0; n < COLUMN_TILES; n++)
                multiply_add<X_TYPE>(sums[m][n], a, weights.at[n][0].at[0], weights.at[n][0].at[1]);
        } else {
            UNROLLED for (int half = 0; half < 2; half++) {
                const Chunk cells = rows[m][half][term];
                UNROLLED for (int c = 0; c < 4; c++)
                UNROLLED for (int n = 0; n < COLUMN_TILES; n++)
                UNROLLED for (int j = 0; j < 2; j++)
                    sums[m][n][2 * half + j] += __uint_as_float(cells.at[c]) * __uint_as_float(weights.at[n][j].at[c]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
gemm(const X_TYPE* __restrict__ x, const Chunk* __restrict__ packed, const BIAS_TYPE* __restrict__ bias, Y_TYPE* y,
     const Sizes sizes, const Steps steps, const Quantization quantization) {
    extern __shared__ Pack<char, 16> shared[];
    Tables& tables = *reinterpret_cast<Tables*>(shared);
    Chunk* box = reinterpret_cast<Chunk*>(shared) + TABLE_CHUNKS;
    const X::Array input(sizes.x);
    const Output output(sizes.y);

    uint32 block = blockIdx.x, warp = threadIdx.x / 32;
    const uint32 lane = threadIdx.x % 32, first_pixel = split<uint32>(warp, ROW_WARPS) * (ROW_TILES * 16);
    const uint32 panel =
        split<uint32>(block, ceil_div(GROUP_PANELS, PANEL_WARPS)) * PANEL_WARPS + split<uint32>(warp, PANEL_WARPS);
    const uint32 first_group = split<uint32>(block, ceil_div(GROUPS, BLOCK_GROUPS)) * BLOCK_GROUPS;
    const uint32 group = first_group + warp;
    const bool is_idle =
        (GROUPS % BLOCK_GROUPS && group >= GROUPS) || (GROUP_PANELS % PANEL_WARPS && panel >= GROUP_PANELS);
    const Place corner = box_corner(block, (count(output.d) + D::PHASES - 1) / D::PHASES,
                                     (count(output.h) + H::PHASES - 1) / H::PHASES,
                                     (count(output.w) + W::PHASES - 1) / W::PHASES);
    const auto fetch = [&](uint32 slice) {
        X_TYPE zero = {};
        if constexpr (COMPENSATED) zero = narrow<X_TYPE>(float32(quantization.x_zero));
        stage_pixels<X, TRANSPOSED ? ZEROS : MODE>(
            box, x, input, sizes.batch, first_group,
            {corner.image, offset(slice * SLICE_CHUNKS * PER_CHUNK<X_TYPE>),
             offset(corner.depth * D::X_STRIDE + D_FIRST), offset(corner.row * H::X_STRIDE + H_FIRST),
             offset(corner.column * W::X_STRIDE + W_FIRST)}, zero);
    };
    fetch(0);
    fill_tables(tables, corner, output, sizes.batch);

    ROLLED for (uint32 phase = 0; phase < PHASES; phase++) {
        const int64 part = is_idle ? 0 : (int64(group) * GROUP_PANELS + panel) * PHASES + phase;
        Tile sums = {};
        Totals<sizeof(Tile) / sizeof(SUM), LONG_SUMS, STEP_TERMS> totals;
        ROLLED for (uint32 slice = 0; slice < SLICES; slice++) {
            const Chunk* step = packed + (part * SLICES + slice) * (SLICE_STEPS * STEP_SIZE);
            Weights next(step);
            if (SLICES > 1 && phase + slice) {
                __syncthreads();
                fetch(slice);
            }
            if (SLICES > 1 || phase == 0) {
                finish_copies();
                if constexpr (TENSOR && same<X_TYPE, float32>) round_to_tf32<X>(box);
            }
            if (is_idle) continue;
            const Chunk* rows[ROW_TILES][LANE_ROWS];
            UNROLLED for (int m = 0; m < ROW_TILES; m++)
            UNROLLED for (int half = 0; half < LANE_ROWS; half++)
                rows[m][half] = box + warp * SLICE_CHUNKS
                                + tables.cells[first_pixel + 16 * m + (TENSOR ? lane % 16 : 8 * half + lane / 4)];
            const uint32* terms = tables.terms[phase] + (TENSOR ? lane / 16 : 0);
            const uint32 step_count = PHASES == 1 ? SLICE_STEPS : tables.steps[phase];
            UNROLLED_BY(UNROLL) for (uint32 i = 0; i < step_count; i++) {
                const Weights weights = next;
                next = Weights(step + (i + 1) * STEP_SIZE);
                add_step<TENSOR>(sums, rows, terms[i * STEP_CHUNKS], &tables.zeros, weights);
                totals.step(reinterpret_cast<SUM*>(sums));
            }
        }
        if (is_idle) continue;
        totals.finish(reinterpret_cast<SUM*>(sums));

        // An operand may be y itself, since each output is read and written by one thread, in that order.
        const Place shift = place_of({}, 0, phase);
        UNROLLED for (int first = 0; first < 2 * COLUMN_TILES; first += WRITE) {
            const uint32 own = panel * COLUMNS + panel_channel(lane % 4, first);
            if (GROUP_OUTPUTS % COLUMNS && own >= GROUP_OUTPUTS) continue;
            const offset channel = group * GROUP_OUTPUTS + own;
            Finish finishes[WRITE];
            uint32 excess[WRITE] = {};  // what x's zero point has added. It may wrap, but the whole sum fits
            UNROLLED for (int i = 0; i < WRITE; i++) {
                finishes[i].load(bias, quantization, channel + i);
                const uint32 column = (first + i) / 2 * 8 + lane % 4 * 2 + (first + i) % 2;
                if constexpr (COMPENSATED)
                    excess[i] = uint32(quantization.x_zero)
                                * reinterpret_cast<const uint32*>(packed + PANEL_CHUNKS)[part * COLUMNS + column];
            }
            Y_TYPE* start = y + output.at(0, channel, shift.depth, shift.row, shift.column);
            UNROLLED for (int row = 0; row < 2 * ROW_TILES; row++) {
                const uint32 pixel = first_pixel + 8 * row + lane / 4;
                const Target target = tables.targets[pixel];
                if (!(target.phases >> phase & 1)) continue;
                Place at = place_of(corner, pixel, phase);
                Pack<Y_TYPE, WRITE> pack;
                UNROLLED for (int i = 0; i < WRITE; i++) {
                    SUM sum = sums[row / 2][(first + i) / 2][row % 2 * 2 + (first + i) % 2];
                    if constexpr (COMPENSATED) sum = SUM(uint32(sum) - excess[i]);
                    at.channel = channel + i;
                    pack.at[i] = finishes[i](sum, steps, at);
                }
                *reinterpret_cast<Pack<Y_TYPE, WRITE>*>(start + target.start) = pack;
            }
        }
    }
}
