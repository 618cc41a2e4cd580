# How a filter walks its box: row by row, through lines in scratch.
#
# x and y have the axes below. A row is the cells of a box's columns, side by side, and vectors run along it.
# A *line* holds one row in scratch, with room on both sides for what lies beyond the array's edges.

from libc.string cimport memcpy

from fastconv._kernels.filters.cells cimport Strided, bytes_of, copy_cells, is_packed, packed
from fastconv._kernels.runtime.kernel cimport Kernel
from fastconv._kernels.runtime.tensor cimport TYPE_BITS, Tensor

cdef enum:
    OUTER, PLANE, ROW, COLUMN, ELEMENT

cdef enum:
    # As `_heuristics.filters.problem.MODES` lists them.
    NEAREST, WRAP, REFLECT, MIRROR, CONSTANT

cdef enum:
    # The first args of a step. FILL is one element of a line.
    X, Y, FILL, OWN_ARGS

cdef struct Reach:
    Py_ssize_t taps, before
    int mode

cdef struct Lines:
    # `_heuristics.filters.rows.Lines`
    Py_ssize_t item, margin, pitch, table_bytes, slots, levels, group

cdef struct Grid:
    Py_ssize_t size[5]   # of x
    Py_ssize_t outputs[4]
    Py_ssize_t parts[4]  # if the columns are cut, each part has at least as many as the window
    Reach reach[4]
    Lines lines

cdef struct Walk:
    const Grid* grid
    const Tensor* args
    Py_ssize_t start[4]
    Py_ssize_t count[4]
    Py_ssize_t outer      # the present index along OUTER
    Py_ssize_t outputs    # elements in a row of y
    Py_ssize_t span       # elements that a line takes from x. Its address is that of the first
    Py_ssize_t lead       # bytes from the first cell of the first window to there
    Py_ssize_t cell       # bytes of a line's cell
    int segments          # of x's columns: several where a cut row wraps around
    Py_ssize_t first[3]
    Py_ssize_t columns[3]
    Py_ssize_t copies     # elements beyond the edges
    Py_ssize_t* copied    # for each, its offset in a line and that of its source
    char* filled          # `levels` lines of FILL
    char* raw             # a spare line
    char* free_table
    char* free_line

# Makes the line of a row, and returns it or else where the same elements already lie.
ctypedef const char* (*stage_fn)(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil

cdef struct Ring:
    # The lines under a window that moves down one plane.
    char* lines
    Py_ssize_t* held     # the row in each slot
    const char** kept    # and what staging it returned
    const char** rows    # from the top of the box's first window
    Py_ssize_t plane, ready


cdef inline int set_grid(Kernel kernel, Grid* grid, dict given) except -1:
    cdef int axis
    for axis in range(5):
        kernel.put(&grid.size[axis], given["size"][axis])
    for axis in range(4):
        kernel.put(&grid.outputs[axis], given["outputs"][axis])
        grid.parts[axis] = given["parts"][axis]
        grid.reach[axis].taps, grid.reach[axis].before, grid.reach[axis].mode = given["reaches"][axis]
    grid.lines = given["lines"]
    return 0


cdef inline Py_ssize_t source_index(const Grid* grid, int axis, Py_ssize_t i) noexcept nogil:
    """The index that stands for one beyond the edges; -1 for the fill value."""
    cdef Py_ssize_t period, size = grid.size[axis]
    cdef int mode = grid.reach[axis].mode
    if 0 <= i < size:
        return i
    if mode == CONSTANT:
        return -1
    if mode == NEAREST or size == 1:
        return 0 if i < 0 else size - 1
    period = size if mode == WRAP else 2 * size if mode == REFLECT else 2 * size - 2
    i %= period
    if i < 0:
        i += period
    return i if i < size else period - i - (mode == REFLECT)


cdef inline void* take_table(Walk* walk, Py_ssize_t entries) noexcept nogil:
    walk.free_table += entries * sizeof(Py_ssize_t)
    return walk.free_table - entries * sizeof(Py_ssize_t)


cdef inline char* take_lines(Walk* walk, Py_ssize_t count) noexcept nogil:
    walk.free_line += count * walk.grid.lines.pitch
    return walk.free_line - count * walk.grid.lines.pitch


cdef inline void add_segment(Walk* walk, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    if first < stop:
        walk.first[walk.segments], walk.columns[walk.segments] = first, stop - first
        walk.segments += 1
        walk.span += (stop - first) * walk.grid.size[<int>ELEMENT]


cdef inline void find_columns(Walk* walk) noexcept nogil:
    cdef const Grid* grid = walk.grid
    cdef const Reach* reach = &grid.reach[<int>COLUMN]
    cdef Py_ssize_t channel, source, size = grid.size[<int>COLUMN], item = grid.lines.item
    cdef Py_ssize_t column = walk.start[<int>COLUMN] - reach.before
    cdef Py_ssize_t stop = column + walk.count[<int>COLUMN] + reach.taps - 1
    cdef Py_ssize_t low = max(column, 0), high = min(stop, size)
    walk.segments = walk.span = walk.lead = walk.copies = 0
    if reach.mode == WRAP and grid.parts[<int>COLUMN] > 1:
        add_segment(walk, size + column, size)
        add_segment(walk, low, high)
        add_segment(walk, 0, stop - size)
        return
    add_segment(walk, low, high)
    walk.lead = (low - column) * walk.cell
    walk.copied = <Py_ssize_t*>take_table(walk, 2 * (stop - column - high + low) * grid.size[<int>ELEMENT])
    while column < stop:
        if column == low:
            column = high
            continue
        source = source_index(grid, COLUMN, column)
        for channel in range(grid.size[<int>ELEMENT]):
            walk.copied[2 * walk.copies] = (column - low) * walk.cell + channel * item
            walk.copied[2 * walk.copies + 1] = 0 if source < 0 else (source - low) * walk.cell + channel * item
            walk.copies += 1
        column += 1


cdef inline bint start_walk(Walk* walk, const Grid* grid, const Tensor* args, Py_ssize_t task,
                            char* scratch) noexcept nogil:
    """False if the task's box is empty."""
    cdef const Lines* lines = &grid.lines
    cdef Py_ssize_t part
    cdef bint is_filled = False
    cdef Strided value
    cdef int axis
    for axis in range(COLUMN, -1, -1):
        part, task = task % grid.parts[axis], task // grid.parts[axis]
        walk.start[axis] = grid.outputs[axis] * part // grid.parts[axis]
        walk.count[axis] = grid.outputs[axis] * (part + 1) // grid.parts[axis] - walk.start[axis]
        if walk.count[axis] == 0:
            return False
        is_filled |= grid.reach[axis].mode == CONSTANT
    walk.grid, walk.args = grid, args
    walk.free_table, walk.free_line = scratch, scratch + lines.table_bytes + lines.margin
    walk.cell = lines.item * grid.size[<int>ELEMENT]
    walk.outputs = walk.count[<int>COLUMN] * grid.size[<int>ELEMENT]
    walk.filled = take_lines(walk, lines.levels)
    walk.raw = take_lines(walk, 1)
    find_columns(walk)
    if is_filled:
        value.data, value.column_step, value.channel_step = args[<int>FILL].data, 0, 0
        copy_cells(lines.item, value, packed(walk.filled - lines.margin, lines.item, 1),
                   lines.levels * lines.pitch // lines.item, 1)
    return True


cdef inline Strided cells_at(const Walk* walk, int arg, Py_ssize_t plane, Py_ssize_t row,
                             Py_ssize_t column) noexcept nogil:
    cdef const Py_ssize_t* step = &walk.args[arg].step[0]
    cdef Strided place
    place.column_step, place.channel_step = step[<int>COLUMN], step[<int>ELEMENT]
    place.data = (walk.args[arg].data + walk.outer * step[<int>OUTER] + plane * step[<int>PLANE]
                  + row * step[<int>ROW] + column * place.column_step)
    return place


cdef inline Strided target_of(const Walk* walk, Py_ssize_t plane, Py_ssize_t row) noexcept nogil:
    return cells_at(walk, Y, plane, row, walk.start[<int>COLUMN])


cdef inline bint is_plain(const Walk* walk, int arg) noexcept nogil:
    """Whether an array's rows can be used where they lie."""
    cdef const Tensor* tensor = &walk.args[arg]
    cdef Strided place
    place.column_step, place.channel_step = tensor.step[<int>COLUMN], tensor.step[<int>ELEMENT]
    return tensor.kind <= TYPE_BITS and is_packed(place, bytes_of(tensor.kind), walk.grid.size[<int>ELEMENT])


cdef inline void extend_sized(Py_ssize_t item, const Walk* walk, char* line) noexcept nogil:
    cdef const char* source = walk.filled if walk.grid.reach[<int>COLUMN].mode == CONSTANT else line
    cdef const Py_ssize_t* copied = walk.copied
    cdef Py_ssize_t i
    for i in range(walk.copies):
        memcpy(line + copied[2 * i], source + copied[2 * i + 1], item)


cdef inline void extend(const Walk* walk, Py_ssize_t item, char* line) noexcept nogil:
    """Add the cells beyond the edges."""
    if item == 1:
        extend_sized(1, walk, line)
    elif item == 2:
        extend_sized(2, walk, line)
    elif item == 4:
        extend_sized(4, walk, line)
    else:
        extend_sized(8, walk, line)


cdef inline void take_ring(Walk* walk, Ring* ring) noexcept nogil:
    cdef const Lines* lines = &walk.grid.lines
    ring.lines = take_lines(walk, lines.slots * lines.levels)
    ring.held = <Py_ssize_t*>take_table(walk, lines.slots)
    ring.kept = <const char**>take_table(walk, lines.slots)
    ring.rows = <const char**>take_table(walk, walk.count[<int>ROW] + walk.grid.reach[<int>ROW].taps)


cdef inline void enter_plane(const Walk* walk, Ring* ring, Py_ssize_t plane) noexcept nogil:
    """A plane of -1 is all fill."""
    cdef Py_ssize_t slot
    ring.plane, ring.ready = plane, 0
    for slot in range(walk.grid.lines.slots):
        ring.held[slot] = -1


cdef inline void advance(Walk* walk, Ring* ring, stage_fn stage, Py_ssize_t outputs) noexcept nogil:
    """Make ready the rows that the box's first so many outputs read. Those of the last `group` stay valid.

    A row that the edges repeat is staged once: the rows under a window are neighbours, unless it wraps.
    """
    cdef const Grid* grid = walk.grid
    cdef const Reach* reach = &grid.reach[<int>ROW]
    cdef Py_ssize_t row, slot, slots = grid.lines.slots
    cdef bint by_position = reach.mode == WRAP and grid.size[<int>ROW] > slots
    while ring.ready < outputs + reach.taps - 1:
        row = source_index(grid, ROW, walk.start[<int>ROW] - reach.before + ring.ready)
        if row < 0 or ring.plane < 0:
            ring.rows[ring.ready] = walk.filled
        else:
            slot = (ring.ready if by_position else row) % slots
            if ring.held[slot] != row:
                ring.held[slot] = row
                ring.kept[slot] = stage(walk, ring.plane, row, ring.lines + slot * grid.lines.levels * grid.lines.pitch)
            ring.rows[ring.ready] = ring.kept[slot]
        ring.ready += 1
