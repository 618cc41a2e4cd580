"""The CPU's refusal of integer results that float64 could round. These checks wait for the device."""

import numpy as np

from fastconv._api.exactness import check_exact, could_round, gain_of, largest
from fastconv._api.inputs import Array, DType
from fastconv._api.post import Program
from fastconv._core.device import on_device
from fastconv._core.problem import ConvProblem
from fastconv._cuda.arrays import DeviceArray
from fastconv._solvers.conv_grad.padding import repeats_of


def _extremes(array: DeviceArray) -> Array:
    """The least and the greatest element, on the host."""
    return np.array([array.min().get(), array.max().get()] if array.size else [], array.dtype)


def check_sums(
    conv: ConvProblem, x: DeviceArray, w: DeviceArray, bias: DeviceArray | None, post: Program, result: DType
) -> None:
    """Raise if a forward or transposed pass could reach 2**53."""
    if could_round(x.dtype, result):
        gain = gain_of(w.get(), conv.kind == "transposed", result) * repeats_of(conv)
        post = tuple(
            step.reading(_extremes(step.operand)) if on_device(step.operand) else step for step in post
        )
        check_exact(_extremes(x), result, gain, 0.0 if bias is None else largest(bias.get()), post)


def check_weight_sums(x: DeviceArray, dy: DeviceArray, channels: int, result: DType) -> None:
    """Raise if a weight or bias gradient could reach 2**53."""
    if dy.size and could_round(x.dtype, result) and (dy.dtype.kind in "iub" or result.itemsize == 8):
        total = largest(_extremes(dy)) * (dy.size // channels)
        check_exact(_extremes(x), result, total, total)
