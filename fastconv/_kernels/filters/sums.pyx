# variants: float64
"""Correlations with the bits of `scipy.ndimage`: up to three separable passes at once, or one of any window.

Between passes the sums are rounded to the type of y, since SciPy keeps them there.
The convolutions of `scipy.signal` share the walk of a window, but have sums of their own.
"""

from libc.string cimport memcpy

from fastconv._kernels.filters.cells cimport Strided, bytes_of, load_doubles, store_doubles, type_of
from fastconv._kernels.filters.doubles cimport (
    Wrap, is_wide, read_doubles, rounded, stored_as, wide_bits, wide_value, wrap_of, write_doubles,
)
from fastconv._kernels.filters.products cimport weigh_compensated, weigh_plainly
from fastconv._kernels.filters.rows cimport (
    COLUMN, ELEMENT, OUTER, OWN_ARGS, PLANE, ROW, X, Y, Grid, Ring, Walk, advance, cells_at, enter_plane, extend,
    is_plain, set_grid, source_index, start_walk, take_lines, take_ring, take_table, target_of,
)
from fastconv._kernels.filters.weigh cimport FROM_ZERO, TAIL, Sink, Weights, is_weighable, weigh_rows
from fastconv._kernels.filters.windows cimport TAPS, walk_windows
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport FLOAT64, Tensor, ceil_div
from fastconv._kernels.simd cimport LANES, settled, square_root, vec

cdef enum:
    # When the pass along the columns comes.
    BEFORE_PLANES, BEFORE_ROWS, LAST

cdef enum:
    ADDED_TAPS = 3  # the most, in a pass that is added to others

cdef struct Blend:
    # What is done with the last pass's result, in the arithmetic of y's type: a float, or at most 16 bits.
    bint squares, adds, roots

cdef struct Params:
    Grid grid
    Weights weights[4]  # by axis; no taps if there is no pass. Those of a whole window are first
    int turn
    Blend blend
    int added[4]        # unless the first is 0: the axes whose passes each start from x, and are added in this order
    Py_ssize_t chain    # of a convolution's sums; 0 for those of ndimage
    bint is_complex     # if so, elements are pairs, and the weights' imaginary parts follow their real ones

cdef struct Job:
    Walk walk
    const Params* params
    Weights weights[4]
    bint reads_plainly, writes_plainly, blends
    const char** planes
    const char** shifted
    char* staged   # a line for each tap along the planes
    char* spare
    char* results  # `group` lines
    char* earlier  # what y held


cdef void read(Job* job, int arg, Strided source, Py_ssize_t columns, char* line) noexcept nogil:
    read_doubles(job.walk.args[arg].kind, source, columns, job.walk.grid.size[<int>ELEMENT], job.walk.raw, line)


cdef void deliver(Job* job, char* line, Strided target) noexcept nogil:
    cdef Walk* walk = &job.walk
    write_doubles(walk.args[<int>Y].kind, line, walk.count[<int>COLUMN], walk.grid.size[<int>ELEMENT], walk.raw, target)


cdef void fetch(Job* job, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    cdef Walk* walk = &job.walk
    cdef int i
    for i in range(walk.segments):
        read(job, X, cells_at(walk, X, plane, row, walk.first[i]), walk.columns[i], line)
        line += walk.columns[i] * walk.cell


cdef void weigh(int kind, const Weights* weights, const char** rows, Py_ssize_t group, Py_ssize_t count,
                const Sink* sink) noexcept nogil:
    weigh_rows(kind, weights[0], rows, group, count, sink[0])


cdef void into_lines(Job* job, int axis, int kind, const char** rows, Py_ssize_t group, Py_ssize_t count,
                     char* lines) noexcept nogil:
    """A pass that another follows."""
    cdef int result = type_of(job.walk.args[<int>Y].kind)
    cdef Sink sink
    cdef double* line
    cdef Py_ssize_t r, i
    sink.data, sink.step, sink.rounds, sink.wrap = lines, job.walk.grid.lines.pitch, True, wrap_of(result)
    sink.kind, sink.addend = FLOAT64 if is_wide(result) else result, NULL
    weigh(kind, &job.weights[axis], rows, group, count, &sink)
    for r in range(group if is_wide(result) else 0):
        line = <double*>(lines + r * sink.step)
        for i in range(count):
            line[i] = wide_value(result, wide_bits(result, line[i]))


cdef void blend_line(Job* job, char* line, Strided target) noexcept nogil:
    cdef Blend blend = job.params.blend
    cdef int kind = type_of(job.walk.args[<int>Y].kind)
    cdef Wrap wrap = wrap_of(kind), signed_wrap = wrap
    cdef const char* earlier = job.earlier
    cdef Py_ssize_t i
    cdef vec v
    signed_wrap.sign = (wrap.mask + 1) // 2  # the same bits, with a square that int32 holds
    if blend.adds:
        read(job, Y, target, job.walk.count[<int>COLUMN], job.earlier)
    for i in range(ceil_div(job.walk.outputs, LANES)):
        v = rounded(kind, signed_wrap, load_doubles(line + 8 * LANES * i))
        if blend.squares:
            v = rounded(kind, wrap, settled(v * v))
        if blend.adds:
            v = v + load_doubles(earlier + 8 * LANES * i)
        if blend.roots:
            v = square_root(rounded(kind, wrap, v))
        store_doubles(line + 8 * LANES * i, v)


cdef void into_y(Job* job, int axis, int kind, const char** rows, Py_ssize_t group, Strided target) noexcept nogil:
    """The last pass."""
    cdef Walk* walk = &job.walk
    cdef const Tensor* y = &walk.args[<int>Y]
    cdef Sink sink
    cdef Py_ssize_t r
    sink.rounds, sink.addend = False, NULL
    if job.writes_plainly:
        sink.data, sink.step, sink.kind = target.data, y.step[<int>ROW], stored_as(type_of(y.kind))
        if job.blends:  # a copy, since the last tile overlaps its neighbour
            sink.addend = <char*>memcpy(job.earlier, target.data, walk.outputs * bytes_of(y.kind))
    else:
        sink.data, sink.step, sink.kind = job.results, walk.grid.lines.pitch, FLOAT64
    weigh(kind, &job.weights[axis], rows, group, walk.outputs, &sink)
    for r in range(0 if job.writes_plainly else group):
        if job.blends:
            blend_line(job, sink.data + r * sink.step, target)
        deliver(job, sink.data + r * sink.step, target)
        target.data += y.step[<int>ROW]


cdef const char** shifts_of(Job* job, char* line) noexcept nogil:
    """The inputs of the pass along a line, which must have been extended."""
    cdef Py_ssize_t tap
    for tap in range(job.weights[<int>COLUMN].taps):
        job.shifted[tap] = line - job.walk.lead + tap * job.walk.cell
    return job.shifted


cdef int list_inputs(Job* job, int axis, Py_ssize_t plane, Py_ssize_t row) noexcept nogil:
    """Set `planes` to the inputs of a pass along the planes or the rows that needs no ring, and return their type."""
    cdef Walk* walk = &job.walk
    cdef Py_ssize_t tap, source, taps = job.weights[axis].taps
    cdef Py_ssize_t first = (plane if axis == PLANE else row) - walk.grid.reach[axis].before
    cdef bint in_place = (job.reads_plainly and source_index(walk.grid, axis, first) >= 0
                          and source_index(walk.grid, axis, first + taps - 1) >= 0)
    cdef const char* corner = cells_at(walk, X, plane * (axis != PLANE), row * (axis != ROW), walk.first[0]).data
    cdef char* line
    if in_place:
        for tap in range(taps):
            job.planes[tap] = corner + source_index(walk.grid, axis, first + tap) * walk.args[<int>X].step[axis]
        return type_of(walk.args[<int>X].kind)
    for tap in range(taps):
        source, line = source_index(walk.grid, axis, first + tap), job.staged + tap * walk.grid.lines.pitch
        job.planes[tap] = walk.filled if source < 0 else line
        if source >= 0 and job.params.turn == BEFORE_PLANES:
            fetch(job, source, row, job.spare)
            extend(walk, 8, job.spare)
            into_lines(job, COLUMN, FLOAT64, shifts_of(job, job.spare), 1, walk.outputs, line)
        elif source >= 0:
            fetch(job, source if axis == PLANE else plane, source if axis == ROW else row, line)
    return FLOAT64


cdef const char* stage_passes(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    """All that comes before the pass along the rows."""
    cdef Job* job = <Job*>walk
    cdef int kind, turn = job.params.turn
    cdef char* first = job.spare if turn == BEFORE_ROWS else line
    if job.weights[<int>PLANE].taps:
        kind = list_inputs(job, PLANE, plane, row)
        into_lines(job, PLANE, kind, job.planes, 1, walk.outputs if turn == BEFORE_PLANES else walk.span, first)
    else:
        fetch(job, plane, row, first)
    if turn == BEFORE_ROWS:
        extend(walk, 8, first)
        into_lines(job, COLUMN, FLOAT64, shifts_of(job, first), 1, walk.outputs, line)
    return line


cdef void add_passes(Job* job, Py_ssize_t plane, Py_ssize_t row) noexcept nogil:
    cdef Walk* walk = &job.walk
    cdef Strided target = target_of(walk, plane, row)
    cdef Py_ssize_t tap, skipped = (walk.grid.reach[<int>COLUMN].before * walk.cell - walk.lead) // 8
    cdef int kind, axis, i = 0
    while job.params.added[i]:
        axis, job.blends = job.params.added[i], i > 0
        if axis == COLUMN:
            fetch(job, plane, row, job.spare)
            extend(walk, 8, job.spare)
            into_y(job, COLUMN, FLOAT64, shifts_of(job, job.spare), 1, target)
        else:
            kind = list_inputs(job, axis, plane, row)
            for tap in range(job.weights[axis].taps):
                job.planes[tap] += skipped * bytes_of(kind)
            into_y(job, axis, kind, job.planes, 1, target)
        i += 1


cdef void filter_plane(Job* job, Ring* ring, char* between, Py_ssize_t plane) noexcept nogil:
    cdef Walk* walk = &job.walk
    cdef Py_ssize_t r, group, done = 0, top = walk.start[<int>ROW], rows = walk.count[<int>ROW]
    cdef bint ends_along = job.weights[<int>COLUMN].taps and job.params.turn == LAST and not job.params.added[0]
    cdef int kind
    enter_plane(walk, ring, plane)
    while done < rows:
        group = 1
        if job.params.added[0]:
            add_passes(job, plane, top + done)
        elif job.weights[<int>ROW].taps:
            group = min(walk.grid.lines.group, rows - done)
            advance(walk, ring, stage_passes, done + group)
            if ends_along:
                into_lines(job, ROW, FLOAT64, ring.rows + done, group, walk.span, between)
            else:
                into_y(job, ROW, FLOAT64, ring.rows + done, group, target_of(walk, plane, top + done))
        elif ends_along:
            group = min(walk.grid.lines.group, rows - done)
            for r in range(group):
                stage_passes(walk, plane, top + done + r, between + r * walk.grid.lines.pitch)
        else:
            kind = list_inputs(job, PLANE, plane, top + done)
            into_y(job, PLANE, kind, job.planes, 1, target_of(walk, plane, top + done))
        for r in range(group if ends_along else 0):  # early, since a vector cannot be forwarded from single stores
            extend(walk, 8, between + r * walk.grid.lines.pitch)
        for r in range(group if ends_along else 0):
            into_y(job, COLUMN, FLOAT64, shifts_of(job, between + r * walk.grid.lines.pitch), 1,
                   target_of(walk, plane, top + done + r))
        done += group


cdef bint start_job(Job* job, const Params* params, const Tensor* args, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef Walk* walk = &job.walk
    cdef int axis
    if not start_walk(walk, &params.grid, args, task, scratch):
        return False
    job.params = params
    for axis in range(ELEMENT):
        job.weights[axis] = params.weights[axis]
    job.blends = params.blend.squares or params.blend.adds
    job.writes_plainly = (is_plain(walk, Y) and walk.outputs >= TAIL * LANES and not params.blend.squares
                          and not is_wide(type_of(args[<int>Y].kind)))
    if params.blend.adds:  # the tile can add one row of y
        job.writes_plainly &= is_weighable(stored_as(type_of(args[<int>Y].kind))) and (
            params.grid.lines.group == 1 or params.weights[<int>COLUMN].taps > 0 and params.turn == LAST)
    job.results = take_lines(walk, params.grid.lines.group)
    job.earlier = take_lines(walk, 1)
    return True


cdef void separable_task(const void* given, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """The step's own args are the weights along the planes, the rows and the columns."""
    cdef const Params* params = <const Params*>given
    cdef Job job
    cdef Walk* walk = &job.walk
    cdef Ring ring
    cdef Py_ssize_t plane, inputs = max(params.grid.reach[<int>PLANE].taps, <Py_ssize_t>ADDED_TAPS)
    cdef int axis
    if not start_job(&job, params, args, task, worker.scratch):
        return
    for axis in range(PLANE, ELEMENT):
        job.weights[axis].w = <const double*>args[OWN_ARGS + axis - PLANE].data
    job.reads_plainly = (is_plain(walk, X) and is_weighable(type_of(args[<int>X].kind)) and walk.segments == 1
                         and walk.outputs >= TAIL * LANES and params.turn != BEFORE_PLANES)
    job.planes = <const char**>take_table(walk, inputs)
    job.shifted = <const char**>take_table(walk, params.grid.reach[<int>COLUMN].taps)
    job.staged = take_lines(walk, inputs)
    job.spare = take_lines(walk, 1)
    cdef char* between = take_lines(walk, params.grid.lines.group)
    take_ring(walk, &ring)
    for walk.outer in range(walk.start[<int>OUTER], walk.start[<int>OUTER] + walk.count[<int>OUTER]):
        for plane in range(walk.start[<int>PLANE], walk.start[<int>PLANE] + walk.count[<int>PLANE]):
            filter_plane(&job, &ring, between, plane)


cdef const char* stage_row(Walk* walk, Py_ssize_t plane, Py_ssize_t row, char* line) noexcept nogil:
    fetch(<Job*>walk, plane, row, line)
    extend(walk, 8, line)
    return line


cdef void sum_windows(Walk* walk, const char** taps, Strided target) noexcept nogil:
    into_y(<Job*>walk, 0, FLOAT64, taps, 1, target)


cdef void convolve_windows(Walk* walk, const char** taps, Strided target) noexcept nogil:
    cdef Job* job = <Job*>walk
    cdef const double** rows = <const double**>taps
    cdef const double* w = job.weights[0].w
    cdef double* sums = <double*>job.results
    cdef double* turned = <double*>job.earlier  # the sums with the weights' imaginary parts
    cdef Py_ssize_t i, count = job.weights[0].taps
    if count > job.params.chain:
        for i in range(1 + job.params.is_complex):
            weigh_compensated(rows, w + i * count, count, job.params.chain, walk.outputs, turned if i else sums)
    elif job.params.is_complex:
        weigh_plainly(2, rows, w, count, walk.outputs, sums, turned - sums)
    else:
        weigh_plainly(1, rows, w, count, walk.outputs, sums, 0)
    for i in range(walk.outputs // 2 if job.params.is_complex else 0):
        sums[2 * i], sums[2 * i + 1] = sums[2 * i] - turned[2 * i + 1], sums[2 * i + 1] + turned[2 * i]
    deliver(job, job.results, target)


cdef void window_task(const void* given, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    """The weights follow the taps."""
    cdef Job job
    if start_job(&job, <const Params*>given, args, task, worker.scratch):
        job.weights[0].w = <const double*>args[TAPS + 1].data
        walk_windows(&job.walk, job.weights[0].taps, stage_row, convolve_windows if job.params.chain else sum_windows)


def separable(dict grid, dict passes, int turn, blend, bint is_sum):
    """`passes` has the form and the divisor for each axis that is filtered, in their order."""
    cdef Kernel kernel = new_kernel(separable_task, NULL, sizeof(Params))
    cdef Params* params = <Params*>kernel.data
    cdef int i, axis
    set_grid(kernel, &params.grid, grid)
    for i, axis in enumerate(passes):
        params.added[i] = axis if is_sum else 0
        params.weights[axis].taps = params.grid.reach[axis].taps
        params.weights[axis].form, params.weights[axis].divisor = passes[axis]
    params.turn = turn
    params.blend.squares, params.blend.adds, params.blend.roots = blend
    return kernel


def window(dict grid, Py_ssize_t taps, Py_ssize_t chain=0, bint is_complex=False):
    cdef Kernel kernel = new_kernel(window_task, NULL, sizeof(Params))
    cdef Params* params = <Params*>kernel.data
    set_grid(kernel, &params.grid, grid)
    params.weights[0].taps, params.weights[0].form = taps, FROM_ZERO
    params.chain, params.is_complex = chain, is_complex
    return kernel
