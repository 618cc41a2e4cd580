// Boxes in shared memory as tensor cores read them: whatever the array's order, each pixel has BLOCK_GROUPS groups, and
// each group CHUNKS chunks of channels.
#pragma once
#include "copy.cuh"
#include "mma.cuh"
#include "window.cuh"

// A group has CHANNELS in all. With channels inner, COPY come from global memory at a time. Steps are in chunks.
#define PIXELS(A, channels)                                                                                 \
    typedef A##_TYPE Type;                                                                                  \
    typedef Dense<A##_INNER, int64(GROUPS) * channels> Array;                                               \
    static constexpr bool INNER = A##_INNER;                                                                \
    static constexpr int COPY = A##_COPY, CHANNELS = channels, CHUNKS = A##_BOX_C;                          \
    static constexpr uint32 DEPTH = A##_BOX_D, ROWS = A##_BOX_H, COLUMNS = A##_BOX_W;                       \
    static constexpr int IMAGE_STEP = A##_STEP_N, DEPTH_STEP = A##_STEP_D, ROW_STEP = A##_STEP_H;           \
    static constexpr int COLUMN_STEP = A##_STEP_W, SIZE = IMAGES * IMAGE_STEP

constexpr uint32 BOX_PIXELS = IMAGES * D_BOX * H_BOX * W_BOX;

template <class Box> INLINE int chunk_offset(int image, int depth, int row, int column) {
    return image * Box::IMAGE_STEP + depth * Box::DEPTH_STEP + row * Box::ROW_STEP + column * Box::COLUMN_STEP;
}

// The first pixel of a box, if boxes cover so many planes, rows and columns.
INLINE Place box_corner(count box, count planes, count rows, count columns) {
    Place corner = {};
    corner.column = split(box, (columns + W_BOX - 1) / W_BOX) * W_BOX;
    corner.row = split(box, (rows + H_BOX - 1) / H_BOX) * H_BOX;
    corner.depth = split(box, (planes + D_BOX - 1) / D_BOX) * D_BOX;
    corner.image = box * IMAGES;
    return corner;
}

// The place of a pixel within its box.
INLINE Place box_pixel(uint32 pixel) {
    Place place = {};
    place.column = split<uint32>(pixel, W_BOX);
    place.row = split<uint32>(pixel, H_BOX);
    place.depth = split<uint32>(pixel, D_BOX);
    place.image = pixel;
    return place;
}

// Starts to copy the box at `corner`, whose channel counts within each group. What the array lacks becomes `zero`,
// which only bytes may have other than 0. A thread works out its place once, and then walks down the rows.
template <class Box, int BORDER>
INLINE void stage_pixels(Chunk* box, const typename Box::Type* __restrict__ array, const typename Box::Array& dense,
                         offset batch, offset first_group, const Place& corner, typename Box::Type zero = {}) {
    typedef typename Box::Type Type;
    constexpr uint32 PIECE = Box::INNER ? Box::COPY : PER_CHUNK<Type>, PIECES = Box::CHUNKS * PER_CHUNK<Type> / PIECE;
    constexpr uint32 ACROSS = BLOCK_GROUPS * PIECES, WALKS = IMAGES * Box::DEPTH * Box::COLUMNS * ACROSS;
    constexpr uint32 TEAMS = least(Box::ROWS, most(THREADS / WALKS, Box::INNER ? 1 : ceil_div(32, Box::COLUMNS)));
    constexpr bool IS_RAGGED = Box::CHANNELS % (PIECES * PIECE);
    typedef Pack<Type, PIECE> Piece;
    Piece zeros;
    UNROLLED for (int i = 0; i < PIECE; i++) zeros.at[i] = zero;
    ROLLED for (uint32 walk = threadIdx.x; walk < WALKS * TEAMS; walk += THREADS) {
        uint32 rest = walk, piece = Box::INNER ? split(rest, ACROSS) : 0;
        const uint32 w = split(rest, Box::COLUMNS), team = split(rest, TEAMS);
        if (!Box::INNER) piece = split(rest, ACROSS);
        const uint32 d = split(rest, Box::DEPTH);
        const offset image = corner.image + rest, group = first_group + piece / PIECES;
        const offset channel = corner.channel + piece % PIECES * PIECE;
        const offset depth = source<BORDER>(corner.depth + d, dense.d);
        const offset column = source<BORDER>(corner.column + w, dense.w);
        const bool is_inside = image < batch && group < GROUPS && (!IS_RAGGED || channel < Box::CHANNELS)
                               && inside(depth, dense.d) && inside(column, dense.w);
        const offset top = dense.at(image, group * Box::CHANNELS + channel, depth, 0, column);
        Piece* first = reinterpret_cast<Piece*>(box + chunk_offset<Box>(rest, d, team, w)) + piece;
        UNROLLED_BY(6) for (uint32 h = 0; h < Box::ROWS; h += TEAMS) {
            if (Box::ROWS % TEAMS && h + team >= Box::ROWS) break;
            const offset row = source<BORDER>(corner.row + offset(team + h), dense.h);
            const bool is_real = is_inside && inside(row, dense.h);
            const Type* from = array + (is_real ? top + row * dense.row_step() : 0);
            Piece* target = first + h * (Box::ROW_STEP * sizeof(Chunk) / sizeof(Piece));
            if constexpr (!Box::INNER) {
                Piece gathered = zeros;
                UNROLLED for (int i = 0; i < PIECE; i++)
                    if (is_real && (!IS_RAGGED || channel + i < Box::CHANNELS))
                        gathered.at[i] = from[i * dense.channel_step()];
                *target = gathered;
            } else if (sizeof(Type) == 1 && !is_real) {
                *target = zeros;
            } else {
                start_copy(target, reinterpret_cast<const Piece*>(from), is_real);
            }
        }
    }
}

// Rounds a box that has arrived, once for all of its taps.
template <class Box> INLINE void round_to_tf32(Chunk* box) {
    UNROLLED_BY(4) for (uint32 i = threadIdx.x; i < Box::SIZE; i += THREADS) {
        Chunk chunk = box[i];
        UNROLLED for (int j = 0; j < 4; j++) chunk.at[j] = to_tf32(chunk.at[j]);
        box[i] = chunk;
    }
    __syncthreads();
}
