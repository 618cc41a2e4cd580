# variants: float32 float64
"""Packs one recurrent layer's weights for the time loop."""

from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t

from fastconv._kernels.rnn.panels cimport RowMatrix, copy_panels, matrix_of, pair_rows, row_of, turn_band
from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport INT8, Tensor, ceil_div, round_up
from fastconv._kernels.simd cimport LANES, real

cdef struct PackedRows:
    # See `_solvers.rnn.packs.PackedRows`.
    Py_ssize_t first_arg, rows, columns, gates, panel, terms, scales_at, sums_at, at
    bint is_bfloat16

cdef struct RnnPackParams:
    # It is followed by `count` of the above.
    Py_ssize_t count, shares


cdef void pack_turned(const PackedRows* block, const RowMatrix* source, Py_ssize_t first, Py_ssize_t last,
                      real* target) noexcept nogil:
    """Some panels of the transposed matrix, with the gates of each vector of units side by side."""
    cdef Py_ssize_t width = block.rows // block.gates, vectors = block.panel // LANES
    cdef Py_ssize_t vector, unit
    for vector in range(first * vectors, min(last * vectors, block.gates * ceil_div(width, LANES))):
        unit = vector // block.gates * LANES
        turn_band(row_of(source, vector % block.gates * width + unit), source.row_step,
                  0 if source.data == NULL else min(<Py_ssize_t>LANES, width - unit), block.columns,
                  target + vector // vectors * block.panel * block.columns + vector % vectors * LANES, block.panel)


cdef inline int32_t pack_lane(int terms, const PackedRows* block, const Tensor* w, Py_ssize_t row, int zero,
                              real* target) noexcept nogil:
    """Write a row, less its zero point, as words of a literal number of `terms`. Returns its sum."""
    cdef const uint8_t* values = <const uint8_t*>w.data + row * w.step[0]
    cdef int i, term, flip = 128 if w.kind == INT8 else 0
    cdef Py_ssize_t word, step = w.step[1], columns = block.columns, panel = block.panel
    cdef int32_t total = 0
    for word in range(ceil_div(columns, terms)):
        for i in range(terms):
            term = (values[(word * terms + i) * step] ^ flip) - flip - zero if word * terms + i < columns else 0
            total += term
            if terms == 4:
                (<int8_t*>target)[i] = <int8_t>term
            else:
                (<int16_t*>target)[i] = <int16_t>term
        target += panel
    return total


cdef void pack_integers(const PackedRows* block, const Tensor* w, Py_ssize_t first, Py_ssize_t last,
                        real* pack) noexcept nogil:
    """As `pack_turned`, for `PackedMatrix` of int8/rnn.pxd. After `w` come its rows' scales and zero points."""
    cdef Py_ssize_t width = block.rows // block.gates, words = ceil_div(block.columns, block.terms)
    cdef Py_ssize_t lane, unit, row, word
    cdef real* target
    cdef int zero
    cdef int32_t total
    for lane in range(first * block.panel, min(last * block.panel, block.gates * round_up(width, LANES))):
        unit = lane // LANES // block.gates * LANES + lane % LANES
        row = lane // LANES % block.gates * width + unit
        target = pack + block.at + lane // block.panel * block.panel * words + lane % block.panel
        if unit >= width:
            pack[block.scales_at + lane] = pack[block.sums_at + lane] = 0
            for word in range(words):
                target[word * block.panel] = 0
            continue
        zero = <int>(<const real*>(w[2].data + row * w[2].step[0]))[0]
        if block.terms == 4:
            total = pack_lane(4, block, w, row, zero, target)
        else:
            total = pack_lane(2, block, w, row, zero, target)
        pack[block.scales_at + lane] = (<const real*>(w[1].data + row * w[1].step[0]))[0]
        (<int32_t*>(pack + block.sums_at + lane))[0] = total


cdef void pack_share(const void* params, const Tensor* args, Py_ssize_t share, const Worker* worker) noexcept nogil:
    """The same share of every matrix, so that a thread packs the units that it will multiply by."""
    cdef const RnnPackParams* packing = <const RnnPackParams*>params
    cdef const PackedRows* block
    cdef real* pack = <real*>args[0].data
    cdef Py_ssize_t i, columns, panels, first, last, depth, panel
    cdef RowMatrix source
    for i in range(packing.count):
        block = <const PackedRows*>(packing + 1) + i
        source = matrix_of(args + block.first_arg)
        columns = block.gates * round_up(block.rows // block.gates, LANES) if block.gates else block.columns
        panels = ceil_div(columns, block.panel)
        first, last = panels * share // packing.shares, panels * (share + 1) // packing.shares
        if block.terms > 1:
            pack_integers(block, args + block.first_arg, first, last, pack)
        elif block.gates:
            pack_turned(block, &source, first, last, pack + block.at)
        elif first < last:
            copy_panels(&source, 0, block.rows, first * block.panel,
                        min(last * block.panel, columns) - first * block.panel,
                        pack + block.at + first * block.panel * block.rows, block.panel, block.panel * block.rows)
        depth = block.columns if block.gates else block.rows
        for panel in range(first, last if block.is_bfloat16 else 0):
            pair_rows(pack + block.at + panel * block.panel * depth, depth, block.panel,
                      min(block.panel, columns - panel * block.panel))


def pack(list blocks, Py_ssize_t shares):
    """A task for each share. The first arg is the pack. Rows are `real` and dense, or integers; None is zeros."""
    cdef Kernel kernel = new_kernel(pack_share, NULL, sizeof(RnnPackParams) + len(blocks) * sizeof(PackedRows))
    cdef RnnPackParams* packing = <RnnPackParams*>kernel.data
    cdef PackedRows* block = <PackedRows*>(packing + 1)
    packing[0] = RnnPackParams(len(blocks), shares)
    for given in blocks:
        block[0] = given._asdict()
        block += 1
    return kernel
