// Boxes of an array in shared memory. They keep its element type and its memory order.
#pragma once
#include "copy.cuh"
#include "window.cuh"

// COPY elements come from global memory at a time, and READ from shared memory. Steps are in elements.
#define STAGED(A)                                                                                            \
    typedef A##_TYPE Type;                                                                                   \
    static constexpr bool INNER = A##_INNER;                                                                 \
    static constexpr int COPY = A##_COPY, READ = A##_READ;                                                   \
    static constexpr int CHANNELS = A##_BOX_C, DEPTH = A##_BOX_D, ROWS = A##_BOX_H, COLUMNS = A##_BOX_W;     \
    static constexpr int IMAGE_STEP = A##_STEP_N, CHANNEL_STEP = A##_STEP_C, DEPTH_STEP = A##_STEP_D;        \
    static constexpr int ROW_STEP = A##_STEP_H, COLUMN_STEP = A##_STEP_W

template <class Box> INLINE int box_offset(int image, int channel, int depth, int row, int column) {
    return image * Box::IMAGE_STEP + channel * Box::CHANNEL_STEP + depth * Box::DEPTH_STEP + row * Box::ROW_STEP
           + column * Box::COLUMN_STEP;
}

// Starts to copy the box at `corner`. A thread works out its place once, and then walks down the rows.
template <class Box, int BORDER, int64 ALL_CHANNELS>
INLINE void stage(typename Box::Type* box, const typename Box::Type* array,
                  const Dense<Box::INNER, ALL_CHANNELS>& dense, offset batch, const Place& corner) {
    typedef Pack<typename Box::Type, Box::COPY> Copied;
    constexpr uint32 CHANNELS = Box::CHANNELS / (Box::INNER ? Box::COPY : 1);
    constexpr uint32 COLUMNS = Box::COLUMNS / (Box::INNER ? 1 : Box::COPY);
    constexpr uint32 WALKS = IMAGES * CHANNELS * Box::DEPTH * COLUMNS;
    // Rows are shared out if there are threads to spare, or if a row is too short to fill a warp's request.
    constexpr uint32 ROW_PACKS = Box::INNER ? CHANNELS * COLUMNS : COLUMNS;
    constexpr uint32 TEAMS = least(Box::ROWS, most(THREADS / WALKS, ceil_div(16, ROW_PACKS)));
    ROLLED for (uint32 walk = threadIdx.x; walk < WALKS * TEAMS; walk += THREADS) {
        uint32 rest = walk, c = Box::INNER ? split(rest, CHANNELS) * Box::COPY : 0;
        const uint32 w = split(rest, COLUMNS) * (Box::INNER ? 1 : Box::COPY);
        const uint32 team = split(rest, TEAMS), d = split<uint32>(rest, Box::DEPTH);
        if (!Box::INNER) c = split(rest, CHANNELS);
        const offset image = corner.image + rest, channel = corner.channel + c;
        const offset depth = source<BORDER>(corner.depth + d, dense.d);
        const offset column = source<BORDER>(corner.column + w, dense.w);
        const bool is_inside =
            image < batch && channel < ALL_CHANNELS && inside(depth, dense.d) && inside(column, dense.w);
        const offset top = dense.at(image, channel, depth, 0, column);
        typename Box::Type* target = box + box_offset<Box>(rest, c, d, team, w);
        UNROLLED_BY(8) for (uint32 h = 0; h < Box::ROWS; h += TEAMS) {
            if (Box::ROWS % TEAMS && h + team >= Box::ROWS) break;
            const offset row = source<BORDER>(corner.row + offset(team + h), dense.h);
            const bool is_real = is_inside && inside(row, dense.h);
            start_copy(reinterpret_cast<Copied*>(target + h * Box::ROW_STEP),
                       reinterpret_cast<const Copied*>(array + (is_real ? top + row * dense.row_step() : 0)), is_real);
        }
    }
}

// Reads CELLS cells of a row, UNIT apart, in CHANNELS channels.
template <class Box, int UNIT, int CELLS, int CHANNELS>
INLINE void read_row(SUM (&row)[CELLS][CHANNELS], const typename Box::Type* first) {
    UNROLLED for (int j = 0; j < CELLS; j += Box::INNER ? 1 : Box::READ)
    UNROLLED for (int c = 0; c < CHANNELS; c += Box::INNER ? Box::READ : 1) {
        const auto pack = *reinterpret_cast<const Loaded<typename Box::Type, Box::READ>*>(
            first + box_offset<Box>(0, c, 0, 0, j * UNIT));
        UNROLLED for (int i = 0; i < Box::READ; i++)
            row[Box::INNER ? j : j + i][Box::INNER ? c + i : c] = pack.template get<SUM>(i);
    }
}
