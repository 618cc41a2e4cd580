# variants: float32 float64
"""The recurrent layers' work outside the time loop: packing weights, and the large products of backward."""

from fastconv._kernels.primitives.gemm cimport START_C, START_ZERO, Product, clear_product
from fastconv._kernels.primitives.table cimport Primitives, primitives_of
from fastconv._kernels.runtime.arrays cimport address_of, read_tensor
from fastconv._kernels.runtime.team cimport Team, borrow_scratch, read_team, return_scratch, spread
from fastconv._kernels.runtime.tensor cimport Tensor, ceil_div, round_up
from fastconv._kernels.simd cimport (
    LANES, REAL_BYTES, lane_sum, load, load_some, real, splat, store, transpose, vec,
)

cdef Primitives primitives = primitives_of(__name__)

cdef enum:
    MAX_PIECES = 10  # two directions of two stages with a bias each, and the peepholes
    FEW_ROWS = 8     # too few to repay packing the right side of a product

cdef struct Matrix:
    # Its columns lie side by side. Row i is at places[i], or if that is NULL, at i * row_step.
    real* data
    const Py_ssize_t* places
    Py_ssize_t row_step

cdef struct Piece:
    # See `_solvers.rnn_packs.Piece`. A source with NULL data stands for zeros.
    Matrix source
    Py_ssize_t rows, columns, gates, panel, at

cdef struct Packing:
    Piece pieces[MAX_PIECES]
    Py_ssize_t count, shares
    real* target

cdef struct Multiplication:
    Matrix a, b, c
    bint transposed, accumulate
    real* sums
    Py_ssize_t rows, columns, first, last
    Py_ssize_t row_block, column_block, depth_block, panel


cdef inline real* row_of(const Matrix* matrix, Py_ssize_t row) noexcept nogil:
    return matrix.data + (matrix.places[row] if matrix.places != NULL else row * matrix.row_step)


cdef inline void turn_square(const real* source, Py_ssize_t source_step, real* target,
                             Py_ssize_t target_step) noexcept nogil:
    cdef vec square[16]
    cdef int i
    for i in range(LANES):
        square[i] = load(source + i * source_step)
    transpose(square)
    for i in range(LANES):
        store(target + i * target_step, square[i])


cdef void turn_band(const real* source, Py_ssize_t source_step, Py_ssize_t rows, Py_ssize_t columns,
                    real* target, Py_ssize_t target_step) noexcept nogil:
    """Write each column of at most LANES rows as one vector, filled up with zeros."""
    cdef Py_ssize_t row, column = 0
    while rows == LANES and column + LANES <= columns:
        turn_square(source + column, source_step, target + column * target_step, target_step)
        column += LANES
    while column < columns:
        store(target + column * target_step, splat(0))
        for row in range(rows):
            target[column * target_step + row] = source[row * source_step + column]
        column += 1


cdef void copy_panels(const Matrix* matrix, Py_ssize_t first_row, Py_ssize_t rows, Py_ssize_t first_column,
                      Py_ssize_t columns, real* target, Py_ssize_t panel,
                      Py_ssize_t panel_step) noexcept nogil:
    """Cut rows into panels. The last vector of each row is filled up with zeros."""
    cdef Py_ssize_t row, column, inside
    cdef const real* source
    cdef real* place
    for row in range(rows):
        source, place = row_of(matrix, first_row + row) + first_column, target + row * panel
        column = inside = 0
        while column < columns:
            store(place + inside, load_some(source + column, columns - column))
            column += LANES
            inside += LANES
            if inside == panel:
                place += panel_step
                inside = 0


cdef void pack_turned(const Piece* piece, Py_ssize_t first, Py_ssize_t last, real* target) noexcept nogil:
    """Some panels of the transposed matrix, with the gates of each vector of units side by side."""
    cdef Py_ssize_t width = piece.rows // piece.gates, vectors = piece.panel // LANES
    cdef Py_ssize_t vector, unit
    for vector in range(first * vectors, min(last * vectors, piece.gates * ceil_div(width, LANES))):
        unit = vector // piece.gates * LANES
        turn_band(row_of(&piece.source, vector % piece.gates * width + unit), piece.source.row_step,
                  0 if piece.source.data == NULL else min(<Py_ssize_t>LANES, width - unit), piece.columns,
                  target + vector // vectors * piece.panel * piece.columns + vector % vectors * LANES,
                  piece.panel)


cdef void pack_share(const void* context, Py_ssize_t share, char* scratch) noexcept nogil:
    """The same share of every piece, so that a thread packs the units that it will multiply by."""
    cdef const Packing* job = <const Packing*>context
    cdef const Piece* piece
    cdef Py_ssize_t i, columns, panels, first, last
    for i in range(job.count):
        piece = job.pieces + i
        columns = piece.gates * round_up(piece.rows // piece.gates, LANES) if piece.gates else piece.columns
        panels = ceil_div(columns, piece.panel)
        first, last = panels * share // job.shares, panels * (share + 1) // job.shares
        if piece.gates:
            pack_turned(piece, first, last, job.target + piece.at)
        elif first < last:
            first, last = first * piece.panel, min(last * piece.panel, columns)
            copy_panels(&piece.source, 0, piece.rows, first, last - first,
                        job.target + piece.at + first * piece.rows, piece.panel, piece.panel * piece.rows)


cdef void add_rows(const real* rows, Py_ssize_t step, Py_ssize_t count, Py_ssize_t length, real* sums,
                   bint accumulate) noexcept nogil:
    """Sum each of `count` rows, which are filled up with zeros to whole vectors."""
    cdef Py_ssize_t row, i
    cdef vec total
    for row in range(count):
        total = splat(0)
        for i in range(ceil_div(length, LANES)):
            total += load(rows + row * step + i * LANES)
        sums[row] = lane_sum(total) + (sums[row] if accumulate else 0)


cdef void multiply_block(const void* context, Py_ssize_t task, char* scratch) noexcept nogil:
    """One block of c, over the depth from `first` to `last`. Both operands are packed as they are needed."""
    cdef const Multiplication* job = <const Multiplication*>context
    cdef Py_ssize_t column_blocks = ceil_div(job.columns, job.column_block)
    cdef Py_ssize_t row = task // column_blocks * job.row_block
    cdef Py_ssize_t column = task % column_blocks * job.column_block
    cdef Py_ssize_t turned_step = round_up(job.depth_block, 32) + 16
    cdef Py_ssize_t i, done = job.first
    cdef real* turned = <real*>scratch
    cdef real* panels = turned + (job.row_block * turned_step if job.transposed else 0)
    cdef Product p
    clear_product(&p)
    p.rows = min(job.row_block, job.rows - row)
    p.columns = min(job.column_block, job.columns - column)
    p.a, p.a_row_step, p.a_step = turned, turned_step, 1
    p.b, p.b_step, p.panel, p.b_panel_step = panels, job.panel, job.panel, job.panel * job.depth_block + 16
    if job.c.places == NULL:
        p.c, p.c_row_step = row_of(&job.c, row) + column, job.c.row_step
    else:
        p.c, p.c_rows = job.c.data + column, job.c.places + row
    cdef bint in_place = job.b.places == NULL and p.rows <= FEW_ROWS and p.columns % LANES == 0
    while done < job.last:
        p.depth = min(job.depth_block, job.last - done)
        if job.transposed:
            for i in range(ceil_div(p.depth, LANES)):
                turn_band(row_of(&job.a, done + i * LANES) + row, job.a.row_step,
                          min(<Py_ssize_t>LANES, p.depth - i * LANES), p.rows, turned + i * LANES,
                          turned_step)
            if job.sums != NULL and column == 0:
                add_rows(turned, turned_step, p.rows, p.depth, job.sums + row, done > 0 or job.accumulate)
        else:
            p.a, p.a_row_step = row_of(&job.a, row) + done, job.a.row_step
        if in_place:
            p.b, p.b_step, p.b_panel_step = row_of(&job.b, done) + column, job.b.row_step, job.panel
        else:
            copy_panels(&job.b, done, p.depth, column, p.columns, panels, job.panel, p.b_panel_step)
        p.start_kind = START_C if done > 0 or job.accumulate else START_ZERO
        primitives.gemm(&p)
        done += p.depth


cdef int read_matrix(object array, Py_ssize_t first_row, Matrix* matrix) except -1:
    """Describe a matrix, or a vector as a column, from one of its rows on."""
    cdef Tensor tensor
    read_tensor(array, b"\0\1" if array.ndim == 2 else b"\0", &tensor)
    matrix.data = <real*>(tensor.data + first_row * tensor.step[0])
    matrix.places, matrix.row_step = NULL, tensor.step[0] // <Py_ssize_t>REAL_BYTES
    return 0


cdef int read_scattered(object array, Py_ssize_t field, object places, Matrix* matrix) except -1:
    matrix.data, matrix.places = <real*>address_of(array) + field, <const Py_ssize_t*>address_of(places)
    return 0


cdef int read_crew(object target, int workers, Py_ssize_t burst, Py_ssize_t scratch, Team* team) except -1:
    read_team(target, team)
    team.active, team.burst, team.scratch_bytes = workers, burst, scratch
    if workers == 1:
        team.size = 1
    return 0


cdef class Packer:
    """Writes one pack. `pack` is a `_solvers.rnn_packs.Pack`."""

    cdef Packing job
    cdef Team team
    cdef tuple pieces

    def __init__(self, pack, target):
        cdef Piece* piece = self.job.pieces
        self.pieces = pack.pieces
        self.job.count, self.job.shares = len(pack.pieces), pack.shares
        for given in pack.pieces:
            piece.rows, piece.columns, piece.gates = given.rows, given.columns, given.gates
            piece.panel, piece.at = given.panel, given.at
            piece += 1
        read_crew(target, pack.workers, pack.burst, 0, &self.team)

    def run(self, slots, memory):
        """Pack weights of type `real`, whose columns lie side by side."""
        cdef Packing job = self.job
        cdef Piece* piece = job.pieces
        job.target = <real*>address_of(memory)
        for given in self.pieces:
            array = slots[given.slot].get(given.kind)
            if array is not None:
                read_matrix(array, given.first_row, &piece.source)
            piece += 1
        spread(pack_share, &job, job.shares, &self.team)


cdef class Matmul:
    """A large product with a field of the gradient records. `blocks` is a `MatmulBlocks`.

    The rows of `operand` and `dx` start at `places`, in elements. There must be at least one record.
    """

    cdef Multiplication job
    cdef Team team
    cdef Py_ssize_t depth_slice, row_blocks

    def __init__(self, Py_ssize_t rows, Py_ssize_t columns, blocks, target):
        self.job.rows, self.job.columns = rows, columns
        self.job.row_block, self.job.column_block = blocks.rows, blocks.columns
        self.job.depth_block, self.job.panel = blocks.depth, blocks.panel
        self.depth_slice, self.row_blocks = blocks.depth_slice, ceil_div(rows, self.job.row_block)
        read_crew(target, blocks.workers, blocks.burst, blocks.scratch_bytes, &self.team)

    def weight_gradient(self, gradients, Py_ssize_t field, operand, Py_ssize_t operand_field, places, dw,
                        dbias, Py_ssize_t first_row, bint accumulate):
        """From `first_row` on, set or add to ``dw = field.T @ operand`` and any ``dbias = field.sum(0)``."""
        cdef Multiplication job = self.job
        job.transposed, job.accumulate = True, accumulate
        read_matrix(gradients, 0, &job.a)
        job.a.data += field
        read_scattered(operand, operand_field, places, &job.b)
        read_matrix(dw, first_row, &job.c)
        if dbias is not None:
            job.sums = <real*>address_of(dbias) + first_row
        self.run(&job, len(gradients))

    def input_gradient(self, gradients, w, dx, places, bint accumulate):
        """Set or add to ``dx = gradients[:, :len(w)] @ w``. With few records, the blocks shrink."""
        cdef Multiplication job = self.job
        job.rows, job.accumulate = len(gradients), accumulate
        job.row_block = ceil_div(job.rows, self.row_blocks)
        read_matrix(gradients, 0, &job.a)
        read_matrix(w, 0, &job.b)
        read_scattered(dx, 0, places, &job.c)
        self.run(&job, len(w))

    cdef int run(self, Multiplication* job, Py_ssize_t depth) except -1:
        cdef Py_ssize_t tasks = ceil_div(job.rows, job.row_block) * ceil_div(job.columns, job.column_block)
        while job.last < depth:
            job.first = job.last
            job.last = min(depth, job.first + self.depth_slice)
            spread(multiply_block, job, tasks, &self.team)
        return 0


cdef class Loan:
    """A ``with`` block that has bytes of the thread's scratch. Fresh memory would cost a fault per page."""

    cdef Py_ssize_t size
    cdef object owner

    def __init__(self, Py_ssize_t size):
        self.size = size

    def __enter__(self):
        cdef char* data
        self.owner = borrow_scratch(self.size, &data)
        return self.owner

    def __exit__(self, *error):
        return_scratch(self.owner)
