# variants: float32 float64
"""Depthwise and small-group forward convolution with any kernel and stride. Lanes run along channels."""

from libc.stdint cimport uint32_t

from fastconv._kernels.conv.slide cimport SlideLine, slide
from fastconv._kernels.conv.vectors cimport Vectors, cells_inside, first_tap, tiles_in
from fastconv._kernels.primitives.copy cimport elements, row_of
from fastconv._kernels.runtime.tensor cimport BATCH, DEPTH, HEIGHT, WIDTH, Tensor, ceil_div
from fastconv._kernels.runtime.window cimport Axis, Window, count_taps
from fastconv._kernels.simd cimport LANES, lane_index

ctypedef void (*slide_t)(const SlideLine* line) noexcept nogil


cdef void slide_7(const SlideLine* line) noexcept nogil:
    slide(7, False, line)


cdef void slide_8(const SlideLine* line) noexcept nogil:
    slide(8, False, line)


cdef void list_masks(const SlideLine* line, const Axis* axis, int tile, Py_ssize_t at, Py_ssize_t size,
                     uint32_t* masks) noexcept nogil:
    """For a line whose first tap is at `at`, in a row of `size` cells. Padding is left out, not multiplied."""
    cdef Py_ssize_t i, piece, tap, outputs, cells, first, end
    cdef bint single
    for i in range(ceil_div(line.outputs, tile)):
        outputs = min(<Py_ssize_t>tile, line.outputs - i * tile)
        masks[0], tap = outputs < tile, 0
        for piece in range(line.chunks + line.singles):
            single = piece >= line.chunks
            cells = outputs if single else (outputs - 1) * axis.stride + line.chunk
            cells_inside(at + tap * axis.dilation, axis.stride if single else 1, cells, size, &first, &end)
            masks[0] |= end - first < cells
            masks[1 + piece] = (<uint32_t>1 << end) - (<uint32_t>1 << first)
            tap += 1 if single else line.chunk
        masks += 1 + line.chunks + line.singles
        at += tile * axis.stride


cdef Py_ssize_t list_rows(const Window* window, const Py_ssize_t* inside, Py_ssize_t inputs, Py_ssize_t* x_rows,
                          Py_ssize_t* w_rows) noexcept nogil:
    """The kernel rows in `inside` (first and end along the depth, then the height), for each group input."""
    cdef Py_ssize_t d, h, j, rows = 0
    for d in range(inside[0], inside[1]):
        for h in range(inside[2], inside[3]):
            for j in range(inputs):
                x_rows[rows] = (d * window.axis[0].dilation * window.axis[0].step
                                + h * window.axis[1].dilation * window.axis[1].step + j * LANES)
                w_rows[rows] = LANES * (j * count_taps(window)
                                        + (d * window.axis[1].kernel + h) * window.axis[2].kernel)
                rows += 1
    return rows


cdef void slide_rows(const Vectors* v, SlideLine* line) noexcept nogil:
    cdef slide_t run = slide_7 if v.tile == 7 else slide_8
    cdef const Window* window = &v.window
    cdef const Tensor* addend = &v.epilogue.addend
    cdef Py_ssize_t inside[4]
    cdef Py_ssize_t n, d, h, at_depth, at_height, first, end
    for n in range(v.outputs.count[BATCH]):
        for d in range(v.outputs.count[DEPTH]):
            at_depth = first_tap(v, 0) + d * window.axis[0].stride
            cells_inside(at_depth, window.axis[0].dilation, window.axis[0].kernel, v.region.count[DEPTH],
                         &inside[0], &inside[1])
            for h in range(v.outputs.count[HEIGHT]):
                at_height = first_tap(v, 1) + h * window.axis[1].stride
                cells_inside(at_height, window.axis[1].dilation, window.axis[1].kernel, v.region.count[HEIGHT],
                             &first, &end)
                if h == 0 or first != inside[2] or end != inside[3]:
                    inside[2], inside[3] = first, end
                    line.rows = list_rows(window, inside, v.inputs, <Py_ssize_t*>line.x_rows, <Py_ssize_t*>line.w_rows)
                line.x = (v.x + n * window.batch_step + at_depth * window.axis[0].step
                          + at_height * window.axis[1].step + first_tap(v, 2) * window.axis[2].step)
                line.y = row_of(&v.sums, n, d, h)
                if addend.data != NULL:
                    line.addend, line.addend_step = row_of(addend, n, d, h), elements(addend, WIDTH)
                run(line)


cdef void slide_box(const Vectors* v, Py_ssize_t* tables) noexcept nogil:
    cdef const Axis* along = &v.window.axis[2]
    cdef Py_ssize_t i
    cdef SlideLine line
    line.outputs = v.outputs.count[WIDTH]
    line.addend = NULL
    line.epilogue = &v.epilogue
    line.x_step, line.x_output_step, line.y_step = along.step, along.step * along.stride, elements(&v.sums, WIDTH)
    line.chunk, line.stride = v.chunk, along.stride
    line.chunks = along.kernel // v.chunk if v.chunk > 1 else 0
    line.singles = along.kernel - line.chunks * v.chunk
    for i in range(line.chunks + line.singles):
        tables[i] = (i + min(i, line.chunks) * (v.chunk - 1)) * along.dilation * along.step
    line.x_pieces, line.x_rows = tables, tables + along.kernel
    line.w_rows = line.x_rows + v.inputs * v.window.axis[0].kernel * v.window.axis[1].kernel
    line.masks = <uint32_t*>(line.w_rows + (line.w_rows - line.x_rows))
    list_masks(&line, along, v.tile, first_tap(v, 2), v.region.count[WIDTH], <uint32_t*>line.masks)
    line.turns, line.w_turn_step = v.turns, count_taps(&v.window) * LANES
    line.rotation = <lane_index*>v.rotation
    line.vectors, line.x_vector_step, line.w_vector_step = v.count, v.inputs * LANES, v.w_step
    line.x_back, line.y_back = v.x_back, v.y_back
    line.w = v.w
    line.bias = v.bias
    slide_rows(v, &line)


def fill(capsule):
    tiles_in(capsule).slide = slide_box
