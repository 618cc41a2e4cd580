"""Refuses integers in and integers out where float64, in which they are summed, could round them."""

from math import isfinite
from typing import Any

import numpy as np

from fastconv._api.inputs import Array, DType
from fastconv._api.post import OPCODES, Instruction, Program
from fastconv._kernels.runtime.program import PostList
from fastconv._solvers.routine import Routine

#: float64 holds every whole number below this.
WHOLE = 2.0**53


def could_round(x_type: DType, result: DType) -> bool:
    """Whether a call needs `check_exact`. Narrower integers saturate long before float64 rounds them."""
    return result.kind in "iu" and x_type.kind in "iub" and (result.itemsize == 8 or x_type.itemsize >= 4)


def largest(array: Array | None) -> float:
    """The greatest magnitude."""
    if array is None or not array.size:
        return 0.0
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    with np.errstate(all="ignore"):
        return max(float(distinct.max()), -float(distinct.min()))


def gain_of(w: Array, transposed: bool, result: DType) -> float:
    """How many times the greatest input a sum can be. Float weights ask for exact sums only in 64 bits."""
    if w.dtype.kind not in "iub" and result.itemsize < 8:
        return 1.0
    with np.errstate(all="ignore"):
        return largest(np.abs(w.astype(np.float64)).sum(axis=(int(not transposed), *range(2, w.ndim))))


def _after(step: Instruction, bound: float) -> float:
    """A bound on a step's results. Those of the steps not named are no larger, or are not whole."""
    operand = abs(step.beta) if step.operand is None else largest(step.operand)
    if step.code == OPCODES["ADD"]:
        return bound + abs(step.alpha) * operand
    if step.code in (OPCODES["MUL"], OPCODES["PRELU"]):
        return bound * operand
    if step.code == OPCODES["LEAKY_RELU"]:
        return bound * max(1, abs(step.alpha))
    if step.code == OPCODES["SQUARE"]:
        return bound * bound
    if step.code == OPCODES["POW"] and step.alpha > 1 and bound > 1:
        return float(bound ** min(step.alpha, 54 / np.log2(bound)))
    if step.code == OPCODES["CLIP"]:
        return max(bound, step.alpha, -step.beta)
    if step.code in (OPCODES["MINIMUM"], OPCODES["MAXIMUM"]) and isfinite(operand):
        return max(bound, operand)
    return bound


def check_exact(x: Array, result: DType, gain: float = 1.0, bias: float = 0.0, post: Program = ()) -> None:
    """Raise unless ``x * gain + bias``, and all that `post` makes of it, stays below 2**53."""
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


class ExactRoutine:
    """A convolution's routine that checks each input first. Its pack is that of `routine`, gain and bias."""

    def __init__(self, routine: Routine, result: DType, repeats: int) -> None:
        self._routine, self.pack, self._repeats = routine, routine.pack, repeats
        self.pack_key, self.writes_once = (routine.pack_key, result), routine.writes_once

    def run(self, x: Array, y: Array, axes: bytes, packed: Any, post: PostList | None) -> None:
        own, gain, bias = packed
        check_exact(x, y.dtype, gain * self._repeats, bias, () if post is None else post.instructions)
        self._routine.run(x, y, axes, own, post)
