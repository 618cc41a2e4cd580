"""Finds the elementwise steps that have a kernel of their own in int8/elementwise.pyx."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from fastconv._core.dtypes import BYTE, FLOAT32
from fastconv._graph.post import OPCODE_NAMES, Post
from fastconv._graph.values import Value
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.builder import Builder

#: The instructions that may come before the rounding, in their order, by their names in the kernel.
_PLACES = {
    "ADD": "zero",
    "MUL": "scale",
    "ADD_DEQUANTIZED": "other",
    "MUL_DEQUANTIZED": "other",
    "CLIP": "clip",
}


def _is_bytes(value: Value) -> bool:
    return value.dtype.kind in "iu" and value.dtype.itemsize == 1


def _has_rows(values: Sequence[Value]) -> bool:
    return all(own.spec.strides[-1] == own.dtype.itemsize and own.spec.aligned for own in values)


def _is_whole(number: Value, most: int) -> bool:
    return number.is_constant and float(number.array).is_integer() and abs(float(number.array)) <= most


def _requantizing(x: Value, post: Post) -> dict[str, int] | None:
    """The kernel's parameters, if the post-ops are those that it stands for."""
    names = [OPCODE_NAMES[step.code] for step in post]
    if names[-2:] != ["DIV", "QUANTIZE"] or post[-2].operand or any(step.gradient for step in post):
        return None
    job, later = dict.fromkeys(_PLACES.values(), -1), iter(_PLACES)
    for i, (name, step) in enumerate(zip(names[:-2], post, strict=False)):
        if name not in later or job[_PLACES[name]] >= 0 or not (_is_bytes(x) or name == "CLIP"):
            return None
        if step.operand and not (_PLACES[name] == "other" and _has_rows([step.operand])):
            return None
        if name == "ADD" and not (
            step.alpha.is_constant and step.alpha.array == 1 and _is_whole(step.beta, 255)
        ):
            return None
        job[_PLACES[name]] = i
    return job | {"multiplies": "MUL_DEQUANTIZED" in names}


def byte_kernel(
    program: Builder, x: Value, y: Value, post: Post, sweep: Callable[..., None]
) -> tuple[BoxKernel, Value | None] | None:
    """The kernel and its weights, for float32 arithmetic. `sweep` runs the post-ops in the usual way."""
    if not (post and _is_bytes(y) and (_is_bytes(x) or x.dtype == FLOAT32) and _has_rows([x, y])):
        return None
    module = program.module("int8/elementwise", "float32")
    if job := _requantizing(x, post):
        return cast(BoxKernel, module.requantize(job)), None
    numbers = [number for step in post for number in (step.alpha, step.beta)]
    if not _is_bytes(x) or any(step.operand for step in post) or not all(own.is_constant for own in numbers):
        return None

    def fill(program: Builder, table: Value) -> None:
        every = Value.of(np.arange(256, dtype=BYTE).view(x.dtype).astype(np.int16))
        sweep(program, every, table.view([256], [1], dtype=y.dtype), "float32", post)

    key = "lookup", x.dtype, y.dtype, *((step.code, step.gradient) for step in post)
    return cast(BoxKernel, module.lookup()), program.packed(key, numbers, 256, fill)
