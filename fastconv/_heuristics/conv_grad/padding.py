"""Bands of the padded dx, for the input gradient under padding that repeats the input."""

from math import prod
from typing import Any, NamedTuple

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.problem import ConvProblem, Order, triple
from fastconv._heuristics.long_sums import SPARE_ADDITIONS
from fastconv._heuristics.threads import CACHE_LINE, even_block, useful_threads


class PaddedBands(NamedTuple):
    """A buffer holds one band: some whole images, or else some rows of one with all rows of its border."""

    #: The pass with zero padding that computes the first band.
    problem: ConvProblem
    #: Axes whose stride or dilation skips most cells. Only a cell for each tap of each window is computed.
    sparse: list[bool]
    axis: int | None  #: along which images are cut
    dtype: str  #: of the buffer
    machine: Machine  #: with the workspace that the buffer leaves
    buffer_bytes: int

    def workers(self, machine: Machine) -> int:
        """For folding: a task takes one image, and about a cycle for each of its cache lines."""
        return min(self.problem.batch, useful_threads(self.buffer_bytes / CACHE_LINE, machine))


def padded_problem(problem: ConvProblem, sparse: list[bool]) -> ConvProblem:
    """The pass with zero padding that computes the whole padded dx."""
    axes: list[Any] = list(zip(problem.padded_output(), problem.stride, problem.dilation, strict=True))
    for i, (size, taps) in enumerate(zip(problem.size, problem.kernel, strict=True)):
        if sparse[i]:
            axes[i] = size * taps, taps if size > 1 else 1, 1
    output, stride, dilation = zip(*axes, strict=True)
    return problem._replace(output=output, stride=stride, dilation=dilation, pad=(0, 0, 0), mode="zeros")


def padded_bands(problem: ConvProblem, machine: Machine) -> PaddedBands:
    axes = list(zip(problem.padded_output(), problem.size, problem.kernel, problem.output, strict=True))
    sparse = [padded > 4 * (size * taps + own) for padded, size, taps, own in axes]
    # Half of the spare additions, since a smaller member of the size class has more copies of each cell.
    copies = sum(padded - own if problem.mode == "replicate" else padded // own for padded, _, _, own in axes)
    dtype, itemsize = ("float64", 8) if copies > SPARE_ADDITIONS // 2 else (problem.dtype, problem.itemsize)
    whole, budget = padded_problem(problem, sparse), min(8 * machine.l2, machine.workspace_limit // 4)
    cells = [whole.output[i] + sparse[i] * problem.output[i] for i in range(3)]
    image, output, axis = prod(cells) * problem.out_channels * itemsize, list(whole.output), None
    if image > budget and not any(sparse):
        axis = next((axis for axis in range(2) if problem.output[axis] > 1), 2)
        output[axis] = even_block(problem.output[axis], max(1, budget * cells[axis] // image))
        cells[axis] += output[axis] - problem.output[axis]
    batch = even_block(problem.batch, max(1, budget // image))
    order = Order(problem.y_order.channels_inner, dtype == problem.dtype)
    band = whole._replace(batch=batch, output=triple(output), y_order=order)
    size = band.batch * prod(cells) * problem.out_channels * itemsize
    if machine.workspace_limit != NO_LIMIT:
        machine = machine._replace(workspace_limit=max(0, machine.workspace_limit - size))
    return PaddedBands(band, sparse, axis, dtype, machine, size)
