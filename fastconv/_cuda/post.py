"""Post-ops for the forward kernel: their codes are compiled in, and their numbers are an argument."""

from collections.abc import Sequence
from struct import Struct
from typing import Any

from fastconv._core.dtypes import type_name
from fastconv._core.problem import AXES
from fastconv._core.sizes import fixed
from fastconv._cuda.arrays import uploaded
from fastconv._cuda.kernels import by_value
from fastconv._graph.post import OPCODES, Post, on_axes
from fastconv._graph.values import Value

#: `Step` in post.cuh. A kernel's arguments may take 4 KiB.
_STEP, MOST_STEPS = Struct("Q5q2d"), 56
NO_STEPS = by_value(bytes(_STEP.size))
_NAMES = {code: name for name, code in OPCODES.items()}


class Epilogue:
    """The post-ops of a result whose dimensions are `axes`.

    `values` has each one's alpha, beta and operand. An operand on the host is a number, which stands in
    beta's place, or else a layer's values per channel.
    """

    def __init__(self, post: Post, axes: bytes) -> None:
        self.values: list[Value] = []
        codes, self._strides, self._on_host = [], [], []
        for step, placed in zip(post, on_axes(post, axes), strict=True):
            operand, strides, dtype = step.operand, [0] * AXES, "none"
            is_on_host = operand is not None and operand.spec.device is None
            if operand is None or (is_on_host and not operand.shape):
                self.values += [step.alpha, operand or step.beta, step.beta]
            else:
                self.values += [step.alpha, step.beta, operand]
                assert placed.operand is not None
                spec, dtype = fixed(placed.operand.spec), type_name(operand.dtype)
                strides = [stride // spec.dtype.itemsize for stride in spec.strides]
                if is_on_host:  # its copy is dense
                    strides = [int(size > 1) for size in spec.shape]
            codes.append((_NAMES[step.code], dtype))
            self._strides.append(strides)
            self._on_host.append(is_on_host)
        self.codes = tuple(codes)

    def argument(self, given: Sequence[Any]) -> tuple[Any, list[Any]]:
        """From this call's `values`. Also the operands, which must live until the kernel is queued."""
        words, operands = [], []
        for i, (_, dtype) in enumerate(self.codes):
            alpha, beta, operand = given[3 * i : 3 * i + 3]
            address = 0
            if dtype != "none":
                operands.append(uploaded(operand) if self._on_host[i] else operand)
                address = operands[-1].data.ptr
            words.append(_STEP.pack(address, *self._strides[i], float(alpha), float(beta)))
        return by_value(b"".join(words)) if words else NO_STEPS, operands
