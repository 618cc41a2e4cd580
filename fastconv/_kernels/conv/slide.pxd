# The depthwise tile: a few outputs in a line, one vector each, with the kernel sliding along them.
#
# With lanes along channels the line runs along the width. With lanes along the width it runs down
# the height, and each weight is broadcast.

from libc.stdint cimport uint32_t

from fastconv._kernels.primitives.epilogue cimport Epilogue
from fastconv._kernels.primitives.long_sums cimport LONGEST_CHAIN
from fastconv._kernels.simd cimport (
    LANES, at_least, at_most, lane_index, load, load_indices, permute, pinned, real, splat, store, vec,
)

cdef enum:
    MAX_TILE = 8
    MAX_CHUNK = 7
    # Long sums are made in blocks of terms, and those are added up in runs.
    BLOCK_TAPS = 224
    RUN_BLOCKS = 512
    LONG_PLANE = 512  # with lanes along the width, blocks cost next to nothing from this many taps on

cdef struct SlideLine:
    # One line of outputs. All steps are in elements.
    Py_ssize_t outputs
    const real* x  # the first output's first tap
    const real* w
    const real* bias  # or NULL
    const real* addend  # or NULL
    real* y
    Py_ssize_t x_step, w_step, y_step, addend_step  # along the line: per input cell, tap, output, output
    const Epilogue* epilogue

    # The taps along the line are `chunks` runs of `chunk`, each sliding over its input at `stride`,
    # then `singles` taps that are loaded for each output. `x_pieces` says where each of these starts.
    int chunk, stride
    Py_ssize_t chunks, singles, x_output_step
    const Py_ssize_t* x_pieces
    # Per tile: 0 if it reads every cell, else 1; then per piece a bit for each cell that it reads.
    const uint32_t* masks

    # The taps across the line.
    Py_ssize_t rows
    const Py_ssize_t* x_rows
    const Py_ssize_t* w_rows

    # Groups with as many outputs as inputs stay in their lanes. The taps are added in `turns`, each with
    # weights of its own, and after each the sums move on by one lane within their group.
    Py_ssize_t turns, w_turn_step
    const lane_index* rotation

    # Each tile is repeated for `vectors` vectors. The last is moved back, to overlap its neighbour.
    Py_ssize_t vectors, x_vector_step, w_vector_step, x_back, y_back


cdef inline vec weight(bint broadcast, const real* w) noexcept nogil:
    if broadcast:
        return splat(w[0])
    return load(w)


cdef inline void slide_row(int tile, int taps, int stride, bint broadcast, bint guarded, uint32_t mask,
                           const real* x, Py_ssize_t x_step, const real* w, Py_ssize_t w_step,
                           vec* sums) noexcept nogil:
    """Add `taps` taps to `tile` neighbouring outputs, loading each input once.

    Call with the first five literal: the loops unroll and `sums` stays in registers.
    """
    cdef vec weights[MAX_CHUNK]
    cdef vec value
    cdef int cell, tap
    for tap in range(taps):
        weights[tap] = weight(broadcast, w + tap * w_step)
    for cell in range((tile - 1) * stride + taps):
        if not guarded or mask >> cell & 1:
            value = load(x)
            if taps > 1:
                value = pinned(value)
            for tap in range(taps):
                if tap <= cell and (cell - tap) % stride == 0 and (cell - tap) // stride < tile:
                    sums[(cell - tap) // stride] += value * weights[tap]
        x += x_step


cdef inline void slide_pieces(int tile, int taps, int stride, bint broadcast, bint guarded, const SlideLine* line,
                              const uint32_t* masks, const real* x, const real* w, vec* sums) noexcept nogil:
    """Add every chunk; or, if `taps` is 1, every single tap."""
    cdef Py_ssize_t first = line.chunks if taps == 1 else 0, piece, row
    cdef Py_ssize_t x_step = line.x_output_step if taps == 1 else line.x_step
    cdef Py_ssize_t w_step = line.w_step if broadcast else LANES
    cdef uint32_t mask = 0
    w += first * line.chunk * w_step
    for piece in range(first, first + (line.singles if taps == 1 else line.chunks)):
        if guarded:
            mask = masks[piece]
        if mask or not guarded:
            for row in range(line.rows):
                slide_row(tile, taps, stride, broadcast, guarded, mask, x + line.x_pieces[piece] + line.x_rows[row],
                          x_step, w + line.w_rows[row], w_step, sums)
        w += taps * w_step


cdef inline void slide_blocks(int tile, int taps, int stride, bint broadcast, const SlideLine* line,
                              const uint32_t* masks, const real* x, const real* w, vec* sums) noexcept nogil:
    """`slide_pieces` in short chains. Padding counts towards a block, so that no sum depends on its tile."""
    cdef volatile vec run[MAX_TILE]  # in memory, which leaves the registers to the tile
    cdef volatile vec total[MAX_TILE]
    cdef Py_ssize_t first = line.chunks if taps == 1 else 0, left = BLOCK_TAPS // taps, blocks = 0, piece, row, end
    cdef Py_ssize_t x_step = line.x_output_step if taps == 1 else line.x_step
    cdef Py_ssize_t w_step = line.w_step if broadcast else LANES
    cdef const real* cells
    cdef uint32_t mask
    cdef int i
    for i in range(tile):
        total[i] = sums[i]
        run[i] = sums[i] = splat(0)
    w += first * line.chunk * w_step
    for piece in range(first, first + (line.singles if taps == 1 else line.chunks)):
        row, mask, cells = 0, 1 if broadcast else masks[piece], x + line.x_pieces[piece]
        while row < line.rows:
            end = min(line.rows, row + left)
            left -= end - row
            for row in range(row, end if mask else row):
                slide_row(tile, taps, stride, broadcast, not broadcast, mask, cells + line.x_rows[row], x_step,
                          w + line.w_rows[row], w_step, sums)
            row = end
            if not left:
                for i in range(tile):
                    run[i] += sums[i]
                    sums[i] = splat(0)
                left, blocks = BLOCK_TAPS // taps, blocks + 1
                if blocks % RUN_BLOCKS == 0:
                    for i in range(tile):
                        total[i] += run[i]
                        run[i] = splat(0)
        w += taps * w_step
    for i in range(tile):
        sums[i] = total[i] + (run[i] + sums[i])


cdef inline void slide_tile(int tile, int chunk, int stride, bint broadcast, bint guarded, bint is_long,
                            const SlideLine* line, const uint32_t* masks, Py_ssize_t first) noexcept nogil:
    """Compute the outputs from `first` on, for every vector."""
    cdef vec sums[MAX_TILE]
    cdef vec start
    cdef Py_ssize_t count = line.outputs - first, vector, x_offset, y_offset, _
    cdef const real* w
    cdef real* y
    cdef const real* addend
    cdef int i
    for vector in range(line.vectors):
        x_offset, y_offset = first * line.x_output_step + vector * line.x_vector_step, vector * LANES
        start = splat(0)
        if line.bias != NULL:
            start = weight(broadcast, line.bias + (0 if broadcast else y_offset))
        if vector == line.vectors - 1:
            x_offset -= line.x_back
            y_offset -= line.y_back
        for i in range(tile):
            sums[i] = start
        w = line.w + vector * line.w_vector_step
        for _ in range(1 if broadcast else line.turns):
            if chunk > 1 and is_long:
                slide_blocks(tile, chunk, stride, broadcast, line, masks, line.x + x_offset, w, sums)
            elif chunk > 1:
                slide_pieces(tile, chunk, stride, broadcast, guarded, line, masks, line.x + x_offset, w, sums)
            if line.singles and is_long:
                slide_blocks(tile, 1, 1, broadcast, line, masks, line.x + x_offset, w, sums)
            elif line.singles:
                slide_pieces(tile, 1, 1, broadcast, guarded, line, masks, line.x + x_offset, w, sums)
            if broadcast or line.turns == 1:
                break
            for i in range(tile):
                sums[i] = permute(sums[i], load_indices(line.rotation))
            w += line.w_turn_step
        if line.addend != NULL:
            addend = line.addend + first * line.addend_step + y_offset
            for i in range(tile):
                if i < count or not (guarded or broadcast):
                    sums[i] += load(addend)
                addend += line.addend_step
        if line.epilogue.clamp:
            for i in range(tile):
                sums[i] = at_most(at_least(sums[i], splat(line.epilogue.low)), splat(line.epilogue.high))
        y = line.y + first * line.y_step + y_offset
        for i in range(tile):
            if i < count or not (guarded or broadcast):
                store(y, sums[i])
            y += line.y_step


cdef inline uint32_t middle_cells(int tile, int chunk, int stride) noexcept nogil:
    """The mask of a tile's cells, less those that "same" padding takes at the ends of a row."""
    return (<uint32_t>1 << (tile - 1) * stride + chunk - chunk // 2) - (<uint32_t>1 << chunk // 2)


cdef inline void slide_plain_tile(int tile, int chunk, int stride, const SlideLine* shared, uint32_t mask,
                                  Py_ssize_t first) noexcept nogil:
    """`slide_tile` for one piece, one turn and all the middle cells, with none of the others' bookkeeping."""
    cdef SlideLine line = shared[0]
    cdef Epilogue epilogue = line.epilogue[0]
    cdef vec sums[MAX_TILE]
    cdef vec start
    cdef const real* x = line.x + first * line.x_output_step
    cdef const real* w = line.w
    cdef const real* addend
    cdef real* y
    cdef Py_ssize_t at = 0, last = (line.vectors - 1) * LANES, row
    cdef int i
    cdef Py_ssize_t x_step = line.x_output_step if chunk == 1 else line.x_step
    mask |= middle_cells(tile, chunk, stride)
    while at <= last:
        start = splat(0) if line.bias == NULL else load(line.bias + at)
        if at == last:
            x, at, last = x - line.x_back, at - line.y_back, -1
        for i in range(tile):
            sums[i] = start
        for row in range(line.rows):
            slide_row(tile, chunk, stride, False, True, mask, x + line.x_rows[row], x_step, w + line.w_rows[row], LANES,
                      sums)
        if line.addend != NULL:
            addend = line.addend + first * line.addend_step + at
            for i in range(tile):
                sums[i] += load(addend)
                addend += line.addend_step
        if epilogue.clamp:
            for i in range(tile):
                sums[i] = at_most(at_least(sums[i], splat(epilogue.low)), splat(epilogue.high))
        y = line.y + first * line.y_step + at
        for i in range(tile):
            store(y, sums[i])
            y += line.y_step
        x, w, at = x + line.x_vector_step, w + line.w_vector_step, at + LANES


cdef inline void slide_line(int tile, int chunk, int stride, bint broadcast, const SlideLine* line) noexcept nogil:
    cdef const uint32_t* masks = line.masks
    cdef Py_ssize_t first = 0
    cdef uint32_t middle = middle_cells(tile, chunk, stride)
    cdef bint plain = not broadcast and chunk < 7 and line.chunks + line.singles == line.turns == 1
    cdef Py_ssize_t terms = line.rows * (line.chunks * chunk + line.singles)
    cdef bint is_long = terms > LONG_PLANE if broadcast else terms * line.turns > LONGEST_CHAIN
    while first < line.outputs:
        if is_long:
            slide_tile(tile, chunk, stride, broadcast, not broadcast, True, line, masks + 1, first)
        elif plain and first + tile <= line.outputs and masks[1] & middle == middle:
            slide_plain_tile(tile, chunk, stride, line, masks[1], first)
        elif not broadcast and masks[0]:
            slide_tile(tile, chunk, stride, False, True, False, line, masks + 1, first)
        else:
            slide_tile(tile, chunk, stride, broadcast, False, False, line, NULL, first)
        first += tile
        if not broadcast:
            masks += 1 + line.chunks + line.singles


cdef inline void slide(int tile, bint broadcast, const SlideLine* line) noexcept nogil:
    """Compute a line with the tile for its chunk. `_heuristics.depthwise.CHUNKS` lists them."""
    if line.chunks == 0:
        slide_line(tile, 1, 1, broadcast, line)
    elif line.stride == 2:
        if line.chunk == 3:
            slide_line(tile, 3, 2, broadcast, line)
        elif line.chunk == 5:
            slide_line(tile, 5, 2, broadcast, line)
        else:
            slide_line(tile, 7, 2, broadcast, line)
    elif line.chunk == 2:
        slide_line(tile, 2, 1, broadcast, line)
    elif line.chunk == 3:
        slide_line(tile, 3, 1, broadcast, line)
    elif line.chunk == 4:
        slide_line(tile, 4, 1, broadcast, line)
    elif line.chunk == 5:
        slide_line(tile, 5, 1, broadcast, line)
    else:
        slide_line(tile, 7, 1, broadcast, line)
