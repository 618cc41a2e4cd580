"""Finds the cells that each output of a resize reads. It is built once, so ties fall alike on every CPU."""

from libc.math cimport ceil, floor

from fastconv._kernels.runtime.kernel cimport Kernel, new_kernel
from fastconv._kernels.runtime.step cimport Worker
from fastconv._kernels.runtime.tensor cimport Tensor

cdef enum:
    HALF_PIXEL, HALF_PIXEL_SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, TF_HALF_PIXEL_FOR_NN, TORCH_NEAREST

cdef enum:
    LINEAR, ROUND_PREFER_FLOOR, ROUND_PREFER_CEIL, FLOOR, CEIL

cdef enum:
    LONGEST_SINGLE = 1 << 23  # float32 cannot hold the centres of more cells

# Within 1e-6 of the middle between two cells is a tie, as in ONNX Runtime 1.32.
cdef double HALF_WAY = 0.5 + 1e-6

COORDINATES = {
    "half_pixel": HALF_PIXEL, "half_pixel_symmetric": HALF_PIXEL_SYMMETRIC, "pytorch_half_pixel": PYTORCH_HALF_PIXEL,
    "align_corners": ALIGN_CORNERS, "asymmetric": ASYMMETRIC, "tf_half_pixel_for_nn": TF_HALF_PIXEL_FOR_NN,
    "torch_nearest": TORCH_NEAREST,
}
ROUNDINGS = {
    "round_prefer_floor": ROUND_PREFER_FLOOR, "round_prefer_ceil": ROUND_PREFER_CEIL, "floor": FLOOR, "ceil": CEIL,
}
TAP_BYTES = sizeof(Tap)

cdef struct ResizedAxis:
    Py_ssize_t size, outputs
    double scale  # 0: the ratio of the sizes
    int rounding

cdef struct Mapping:
    ResizedAxis lines[3]
    Py_ssize_t tasks
    int coordinates
    bint is_single


cdef inline double held(double value, bint is_single) noexcept nogil:
    """Rounding each double result gives what float32 arithmetic gives, and leaves nothing to fuse."""
    return <float>value if is_single else value


cdef inline double position(int coordinates, const ResizedAxis* line, double i, bint single) noexcept nogil:
    """Where output i lies in the input. The operations have the order that decides ties in ONNX Runtime."""
    cdef double size = line.size, outputs = line.outputs, offset
    cdef double scale = held(line.scale or outputs / size, single)
    if coordinates == TORCH_NEAREST:
        return held(i * held(1 / line.scale if line.scale else size / outputs, single), single)
    if coordinates == ASYMMETRIC:
        return held(i / scale, single)
    if outputs == 1 and (coordinates == ALIGN_CORNERS or coordinates == PYTORCH_HALF_PIXEL):
        return 0
    if coordinates == ALIGN_CORNERS:
        return held(held(i * (size - 1), single) / (outputs - 1), single)
    if coordinates == HALF_PIXEL_SYMMETRIC:
        offset = held(size / 2 * held(1 - held(outputs / held(scale * size, single), single), single), single)
        return held(offset + (i + 0.5) / scale - 0.5, single)
    return held(held((i + 0.5) / scale, single) - (0 if coordinates == TF_HALF_PIXEL_FOR_NN else 0.5), single)


cdef void map_task(const void* params, const Tensor* args, Py_ssize_t task, const Worker* worker) noexcept nogil:
    cdef Mapping job = (<const Mapping*>params)[0]
    cdef const ResizedAxis* line
    cdef Tap* tap
    cdef Py_ssize_t axis, i, share
    cdef double at
    cdef bint single
    for axis in range(3):
        line = &job.lines[axis]
        share = (line.outputs + job.tasks - 1) // job.tasks
        single = job.is_single and max(line.size, line.outputs) <= LONGEST_SINGLE
        for i in range(task * share, min(line.outputs, (task + 1) * share)):
            at = min(max(position(job.coordinates, line, i, single), 0), line.size - 1)
            if line.rounding == ROUND_PREFER_FLOOR or line.rounding == CEIL:
                at = ceil(at if line.rounding == CEIL else at - HALF_WAY)
            elif line.rounding != LINEAR:
                at = floor(at if line.rounding == FLOOR else at + HALF_WAY)
            tap = <Tap*>args[axis].data + i
            tap.low = <Py_ssize_t>at
            tap.weight = at - tap.low
            tap.high = tap.low + (tap.weight > 0)


def mapper(lines, tasks, str coordinates, bint is_single):
    """Its args are the taps of up to three `lines`, each a (size, outputs, scale or None, rounding or None)."""
    cdef Kernel kernel = new_kernel(map_task, NULL, sizeof(Mapping))
    cdef Mapping* job = <Mapping*>kernel.data
    cdef Py_ssize_t i
    for i, (size, outputs, scale, rounding) in enumerate(lines):
        kernel.put(&job.lines[i].size, size)
        kernel.put(&job.lines[i].outputs, outputs)
        job.lines[i].scale, job.lines[i].rounding = scale or 0, ROUNDINGS[rounding] if rounding else LINEAR
    kernel.put(&job.tasks, tasks)
    job.coordinates, job.is_single = COORDINATES[coordinates], is_single
    return kernel
