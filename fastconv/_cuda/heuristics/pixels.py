"""What both implicit GEMMs share: the problems that they take, and their boxes of pixels in shared memory."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from fastconv._core.problem import Order, Triple
from fastconv._cuda.heuristics import costs
from fastconv._cuda.heuristics.launch import PACK, SECTOR, WARP, pack_size
from fastconv._cuda.problem import DeviceProblem, size_of
from fastconv._heuristics.threads import ceil_div, even_block, round_up

#: The rows and the columns of one product of the tensor cores.
TILE_ROWS, TILE_COLUMNS = 16, 8
FEWEST_CHANNELS = 4
#: The first compute capability that has the instructions of mma.cuh.
AMPERE = 80


class PixelBox(NamedTuple):
    """As `PIXELS` in pixels.cuh takes it. A chunk has `PACK` bytes."""

    inner: bool
    itemsize: int
    copy: int  #: the elements that one load brings
    extent: tuple[int, ...]  #: a group's chunks, planes, rows, columns
    steps: tuple[int, ...]  #: in chunks: image, plane, row, column
    groups: int
    images: int

    @property
    def chunks(self) -> int:
        return self.images * self.steps[0]

    def staging(self, channels: int, threads: int) -> tuple[float, float, float, float]:
        """A warp's instructions, transactions and waits, and the bytes from L2. A group has `channels`."""
        chunks, _, rows, columns = self.extent
        pixels, per_chunk = self.images * prod(self.extent[1:]), PACK // self.itemsize
        width = self.groups * min(channels, chunks * per_chunk) * self.itemsize
        pieces = pixels * self.groups * chunks * (per_chunk // self.copy if self.inner else 1) / threads
        loads = pieces * (1 if self.inner else min(channels, per_chunk))
        piece_bytes = self.copy * self.itemsize
        waited = 0 if self.inner and piece_bytes >= 4 else loads
        instructions = costs.GEMM_WALK * max(1, pieces / rows) + costs.GEMM_COPY * pieces
        lines = (
            max(piece_bytes / 4, WARP * piece_bytes / width) if self.inner else WARP / min(WARP, columns) + 1
        )
        return (
            instructions + costs.GEMM_GATHER * waited,
            costs.GEMM_COPY_LINE * loads * lines,
            costs.GEMM_GATHER_WAIT * waited,
            pixels * (round_up(width, SECTOR) if self.inner else width),
        )


def pixel_box(
    order: Order, itemsize: int, channels: int, extent: Sequence[int], groups: int, images: int, pitch: int
) -> PixelBox:
    """A dense box, but that pixels are `pitch` chunks apart. A group has so many `channels` in all."""
    _, planes, rows, columns = extent
    copy = pack_size(itemsize, channels) if order[:2] == (True, True) else 1
    steps = planes * rows * columns * pitch, rows * columns * pitch, columns * pitch, pitch
    return PixelBox(order.channels_inner, itemsize, copy, tuple(extent), steps, groups, images)


def with_even_rows(box: PixelBox, outputs: int, stride: Triple) -> PixelBox:
    """Rows padded so that a run of outputs goes on through the banks where a row of so many ends."""
    (_, planes, rows, _), (*_, row, pitch) = box.extent, box.steps
    wanted = outputs * stride[2] * pitch
    row += next((pad for pad in range(8) if ((row + pad) * stride[1] - wanted) % 8 == 0), 0) * (rows > 1)
    return box._replace(steps=(planes * rows * row, rows * row, row, pitch))


def _cut(size: int, most: int) -> int:
    """Long axes take round lengths, so that many sizes share a kernel."""
    most = max(1, most)
    if size > 8 * most:
        return most
    return even_block(size, most, TILE_ROWS if min(size, most) > 64 else 1)


def box_shapes(batch: int, sizes: Sequence[int], pixels: int) -> list[tuple[int, Triple]]:
    """Images, and their planes, rows and columns, within so many pixels: from the widest to a square."""
    shapes = []
    limits = [(pixels, pixels), (32, pixels), (16, pixels), (8, 8)][: 4 if sizes[1] > 1 else 1]
    for widest, tallest in limits:
        width = _cut(sizes[2], min(pixels, widest))
        height = _cut(sizes[1], min(pixels // width, tallest))
        depth = _cut(sizes[0], pixels // (width * height))
        shapes.append((_cut(batch, pixels // (width * height * depth)), (depth, height, width)))
    return list(dict.fromkeys(shapes))


def box_count(batch: int, sizes: Sequence[int], images: int, box: Triple) -> int:
    return ceil_div(batch, images) * prod(map(ceil_div, sizes, box))


def on_tensor_cores(problem: DeviceProblem) -> bool:
    return problem.device.capability >= AMPERE and (problem.x_type != "float32" or problem.tf32)


def step_terms(problem: DeviceProblem) -> int:
    """What one step adds to a chain of additions. Tensor cores round a sum towards zero, so theirs drifts as
    far as the four terms of a step without. That counts only if the result and the factors could show it.
    """
    result = problem.w_type if problem.kind == "weights" else problem.y_type
    return 1 if on_tensor_cores(problem) and (problem.tf32 or size_of(result) <= 2) else 4


def why_no_gemm(problem: DeviceProblem) -> str | None:
    """In the user's words; None if an implicit GEMM has its channels and types."""
    conv = problem.conv
    other = problem.y_type if conv.kind == "weights" else problem.w_type
    if min(conv.group_inputs, conv.group_outputs) < FEWEST_CHANNELS:
        got = f"{conv.group_inputs} and {conv.group_outputs}"
        return f"needs at least {FEWEST_CHANNELS} inputs and outputs in a group, got {got}"
    if problem.quantized and not problem.centred:
        return "needs weights whose zero point is 0 in int8, or 128 in uint8"
    is_float = problem.x_type == other and other in ("float16", "bfloat16", "float32")
    if not problem.quantized and not (is_float and conv.dtype == "float32"):
        got = f"{problem.x_type} and {other}, summed in {conv.dtype}"
        return f"needs factors of one float type, summed in float32, got {got}"
    if not on_tensor_cores(problem) and (problem.x_type != "float32" or conv.kind == "weights"):
        if problem.device.capability < AMPERE:
            name, capability, *_ = problem.device
            return f"needs compute capability 8.0, but {name} has {capability / 10}"
        return 'needs 16-bit floats, or float32_math="tf32"'
    return None
