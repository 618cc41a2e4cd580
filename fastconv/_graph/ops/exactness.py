"""Refuses integers in and integers out where float64, in which they are summed, could round them."""

from collections.abc import Sequence
from math import isfinite

import numpy as np
from numpy.typing import DTypeLike

from fastconv._core.dtypes import Array, DType
from fastconv._graph.post import OPCODES, Instruction

#: float64 holds every whole number below this.
WHOLE = 2.0**53
PostOnArrays = Sequence[Instruction[Array]]


def could_round(x_type: DType, result: DType) -> bool:
    """Whether a call needs `check_exact`. Narrower integers saturate long before float64 rounds them."""
    return result.kind in "iu" and x_type.kind in "iub" and (result.itemsize == 8 or x_type.itemsize >= 4)


def largest(array: Array | None) -> float:
    """The greatest magnitude."""
    if array is None or not array.size:
        return 0.0
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    with np.errstate(all="ignore"):
        return max(float(distinct.max()), -float(distinct.min()))


def _gain(w: Array, transposed: bool, result: DType) -> float:
    """How many times the greatest input a sum can be. Float weights ask for exact sums only in 64 bits."""
    if w.dtype.kind not in "iub" and result.itemsize < 8:
        return 1.0
    with np.errstate(all="ignore"):
        return largest(abs(w.astype(np.float64)).sum(axis=(int(not transposed), *range(2, w.ndim))))


def _after(step: Instruction[Array], bound: float) -> float:
    """A bound on a step's results. Those of the steps not named are no larger, or are not whole."""
    alpha, beta = float(step.alpha), float(step.beta)
    operand = abs(beta) if step.operand is None else largest(step.operand)
    if step.code == OPCODES["ADD"]:
        return bound + abs(alpha) * operand
    if step.code in (OPCODES["MUL"], OPCODES["PRELU"]):
        return bound * operand
    if step.code == OPCODES["LEAKY_RELU"]:
        return bound * max(1, abs(alpha))
    if step.code == OPCODES["SQUARE"]:
        return bound * bound
    if step.code == OPCODES["POW"] and alpha > 1 and bound > 1:
        return float(bound ** min(alpha, 54 / np.log2(bound)))
    if step.code == OPCODES["CLIP"]:
        return max(bound, alpha, -beta)
    if step.code in (OPCODES["MINIMUM"], OPCODES["MAXIMUM"]) and isfinite(operand):
        return max(bound, operand)
    return bound


def check_exact(
    x: Array, dtype: DTypeLike, gain: float = 1.0, bias: float = 0.0, post: PostOnArrays = ()
) -> None:
    """Raise unless ``x * gain + bias``, and all that `post` makes of it, stays below 2**53."""
    result = np.dtype(dtype)
    if not could_round(x.dtype, result) or (post and post[-1].code == OPCODES["QUANTIZE"]):
        return
    bounds = [largest(x)]
    bounds.append(bounds[0] * gain)
    if result.itemsize == 8:
        bounds.append(bounds[-1] + bias)
        for step in post:
            bounds.append(_after(step, bounds[-1]))
    if beyond := [bound for bound in bounds if bound >= WHOLE]:
        raise ValueError(
            f"the {result} result might not be exact: values could reach {max(beyond):.3g}, but they are "
            "computed in float64, which rounds from 2**53; subtract an offset, or ask for a float result"
        )


def check_sums(
    result: DType, transposed: bool, repeats: int, x: Array, w: Array, bias: Array | None, post: PostOnArrays
) -> None:
    """`check_exact` for a convolution in which one weight adds to one output at most `repeats` times."""
    check_exact(x, result, _gain(w, transposed, result) * repeats, largest(bias), post)


def check_weight_sums(result: DType, channels: int, x: Array, dy: Array) -> None:
    """`check_exact` for the gradients of the weights and the bias of so many output channels."""
    total = largest(dy) * (dy.size // channels)
    check_exact(x, result, total, total)
