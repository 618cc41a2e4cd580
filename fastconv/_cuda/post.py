"""Post-ops for the kernels: their codes are compiled in, and their numbers are an argument."""

from collections.abc import Sequence
from struct import Struct
from typing import Any

from fastconv._core.dtypes import type_name
from fastconv._core.problem import AXES, CHANNEL
from fastconv._core.sizes import fixed
from fastconv._cuda.arrays import uploaded
from fastconv._cuda.kernels import by_value
from fastconv._graph.post import OPCODES, Post
from fastconv._graph.values import TensorSpec, Value

#: `Step` in post.cuh. A kernel's arguments may take 4 KiB.
_STEP, MOST_STEPS = Struct("Q5q2d"), 56
NO_STEPS = by_value(bytes(_STEP.size))
_NAMES = {code: name for name, code in OPCODES.items()}


def element_strides(value: Value, axes: bytes) -> list[int]:
    """Along the five axes. Those of a value on the host are those of its `uploaded` copy."""
    if value.spec.device is None:
        value = Value.new(TensorSpec.dense(value.shape, value.dtype))
    return [stride // value.dtype.itemsize for stride in fixed(value.on_axes(axes).spec.strides)]


def post_macros(codes: Sequence[tuple[str, str]]) -> dict[str, int | str]:
    """From each post-op's code, and the type of its operand."""
    steps = "".join(f"STEP({code})OF({operand})" for code, operand in codes)
    return {"POST_STEPS": len(codes), "POST": steps or "{}"}


class DeviceEpilogue:
    """The post-ops of a result whose dimensions are `axes`.

    `values` has each one's alpha, beta and operand. An operand on the host is a number, which stands in
    beta's place, or else a few values per channel, which are uploaded.
    """

    def __init__(self, post: Post, axes: bytes) -> None:
        self.values: list[Value] = []
        codes, self._strides, self._on_host = [], [], []
        for step in post:
            operand, strides, dtype = step.operand, [0] * AXES, "none"
            is_on_host = operand is not None and operand.spec.device is None
            if operand is None or (is_on_host and not operand.shape):
                self.values += [step.alpha, operand or step.beta, step.beta]
            else:
                self.values += [step.alpha, step.beta, operand]
                strides = element_strides(operand, bytes([CHANNEL]) if step.per_channel else axes)
                dtype = type_name(operand.dtype)
            codes.append((_NAMES[step.code], dtype))
            self._strides.append(strides)
            self._on_host.append(is_on_host)
        self.codes = tuple(codes)

    def argument(self, given: Sequence[Any]) -> tuple[Any, list[Any]]:
        """From this call's `values`. Also the operands, which must live until the kernel is queued."""
        if not self.codes:
            return NO_STEPS, []
        words, operands = [], []
        for i, (_, dtype) in enumerate(self.codes):
            alpha, beta, operand = given[3 * i : 3 * i + 3]
            address = 0
            if dtype != "none":
                operands.append(uploaded(operand) if self._on_host[i] else operand)
                address = operands[-1].data.ptr
            words.append(_STEP.pack(address, *self._strides[i], float(alpha), float(beta)))
        return by_value(b"".join(words)), operands
