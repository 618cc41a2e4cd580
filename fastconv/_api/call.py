"""One checked and planned forward or transposed call, ready to run on any arrays of the same description."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.dispatch import Request
from fastconv._api.exactness import ExactRoutine, gain_of, largest
from fastconv._api.inputs import (
    HALVES,
    Array,
    DType,
    apart,
    arithmetic_type,
    as_array,
    as_dtype,
    checked_out,
    common_type,
    is_float,
    overlaps,
    type_name,
)
from fastconv._api.post import Instruction, Program
from fastconv._core import settings
from fastconv._core.problem import ConvProblem, Order
from fastconv._graph.ops.geometry import Geometry
from fastconv._kernels.runtime.arrays import Allocator
from fastconv._kernels.runtime.program import PostList
from fastconv._planner import plan_for
from fastconv._solvers.conv_grad.padding import repeats_of
from fastconv._solvers.routine import Routine

#: A result of more elements is allocated before it is planned, so that one that cannot be fails at once.
VAST = 1 << 32


def checked_bias(bias: Any, channels: int) -> Array | None:
    if bias is None:
        return None
    array = as_array("bias", bias)
    if array.shape != (channels,):
        raise ValueError(
            f"bias has shape {array.shape} but w has {channels} output channels; pass ({channels},)"
        )
    return array


def result_type(dtype: Any, out: Array | None, *inputs: DType) -> DType:
    if dtype is None:
        return common_type(*inputs) if out is None else out.dtype
    wanted = as_dtype(dtype)
    if out is not None and type_name(out.dtype) != type_name(wanted):
        raise TypeError(f"dtype is {wanted} but out has type {out.dtype}; pass only one of them")
    return wanted


def allows_bfloat16(arithmetic: str, x_type: DType, w_type: DType) -> bool:
    """Whether products may be made in bfloat16."""
    current = settings.current()
    if arithmetic != "float32":
        return False
    names = {type_name(x_type), type_name(w_type)}
    return names == {"bfloat16"} or (current.float32_math == "bfloat16" and names <= {"bfloat16", "float32"})


def flat(array: Array, dtype: DType) -> Array:
    """The elements in C order, dense, aligned and of type `dtype`. A copy only if need be."""
    if array.dtype is dtype and array.flags.aligned:
        return array.ravel()
    with np.errstate(all="ignore"):
        return array.astype(dtype, order="C").ravel()


class Described(NamedTuple):
    """A call's checked arguments."""

    geometry: Geometry
    dtype: DType  #: of the result
    request: Request
    problem: ConvProblem
    has_out: bool = False

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        x: Array,
        w_type: DType,
        dtype: Any,
        out: Array | None,
        method: object,
        workers: object,
        prepared: bool = False,
    ) -> "Described":
        frame = geometry.frame
        if out is not None:
            checked_out(out, frame.shape(geometry.y))
        result = result_type(dtype, out, x.dtype, w_type)
        arithmetic = arithmetic_type(result, x.dtype, w_type, is_chosen=dtype is not None)
        x_order = frame.order(x, arithmetic)
        if out is None:
            name = type_name(result) if result.isnative else None
            y_order = Order(x_order.channels_inner, name == arithmetic, name not in HALVES)
        else:
            y_order = frame.order(out, arithmetic)
        bfloat16 = allows_bfloat16(arithmetic, x.dtype, w_type)
        problem = ConvProblem(
            *geometry.problem[:12], arithmetic, x_order, y_order, prepared, not is_float(x.dtype), bfloat16
        )
        return cls(geometry, result, Request(problem, method, workers), problem, out is not None)

    def allocator(self) -> Allocator:
        """Of the result. With `out`, such as a file larger than memory, it is never called."""
        frame, _, y, _ = self.geometry
        allocate = frame.allocator(y, self.dtype, self.problem.y_order.channels_inner)
        if not self.has_out and prod(allocate.shape) > VAST:
            allocate()
        return allocate


class _BiasAlone:
    """The routine of a call that has no product to sum."""

    pack_key, writes_once = "bias", True

    def __init__(self, described: Described) -> None:
        problem = described.problem._replace(kind="bias")
        self._program = plan_for(problem, workers=described.request.workers)._routine

    def pack(self, w: Array, bias: Array | None) -> Any:
        return None, bias

    def run(self, x: Array, y: Array, axes: bytes, packed: Any, post: PostList | None) -> None:
        if y.size:
            self._program.run(y, y, axes, packed, post)


class Call:
    """It keeps no array."""

    __slots__ = ("allocate", "axes", "channels", "described", "plan", "real", "routine", "shape")

    def __init__(self, described: Described) -> None:
        geometry, problem = described.geometry, described.problem
        self.described, self.axes, self.channels = described, geometry.frame.axes, geometry.y.channels
        self.allocate = described.allocator()
        self.shape, self.real = self.allocate.shape, np.dtype(problem.dtype)
        self.plan = described.request.plan()
        self.routine: Routine = _BiasAlone(described) if geometry.is_empty else self.plan._routine
        if problem.exact and described.dtype.kind in "iu":
            self.routine = ExactRoutine(self.routine, described.dtype, repeats_of(problem))

    def pack(self, w: Array, bias: Array | None) -> Any:
        packed = self.routine.pack(flat(w, self.real), None if bias is None else flat(bias, self.real))
        if not isinstance(self.routine, ExactRoutine):
            return packed
        transposed = self.described.problem.kind == "transposed"
        return packed, gain_of(w, transposed, self.described.dtype), largest(bias)

    def run(self, x: Array, packed: Any, post: Program, out: Array | None) -> Array:
        if out is None:
            out = self.allocate()
        else:
            if not out.flags.writeable:
                checked_out(out, self.shape)
            x = apart(x, out)
            if post:
                post = tuple([apart_from(out, instruction, self.routine.writes_once) for instruction in post])
        self.routine.run(x, out, self.axes, packed, PostList(post, self.axes) if post else None)
        return out


def apart_from(out: Array, instruction: Instruction, may_be_out: bool = True) -> Instruction:
    """The instruction, with a copy of its operand if writing `out` would change that before it is read."""
    operand, in_place = instruction.operand, may_be_out and not instruction.per_channel
    if operand is None or (in_place and operand is out) or not overlaps(operand, out):
        return instruction
    if in_place and operand.__array_interface__ == out.__array_interface__:
        return instruction
    return instruction.reading(apart(operand, out), instruction.per_channel)
