"""Post-ops for the forward kernel: their codes are compiled in, and their numbers are an argument."""

from struct import Struct
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array, type_name
from fastconv._api.post import Program
from fastconv._core.problem import CHANNEL
from fastconv._cuda.arrays import DeviceArray, as_device, stand_in
from fastconv._cuda.kernels import by_value
from fastconv._cuda.solvers.forward import NO_STEPS
from fastconv._kernels.primitives.opcodes import Opcode

#: `Step` in post.cuh. A kernel's arguments may take 4 KiB.
_STEP, MOST_STEPS = Struct("Q5q2d"), 56
_NAMES = {int(code): name for name, code in Opcode.__members__.items()}


class Steps:
    """A program whose operands broadcast against a result with these `axes`."""

    __slots__ = ("argument", "codes", "operands")

    def __init__(self, program: Program, axes: bytes, ordinal: int) -> None:
        if len(program) > MOST_STEPS:
            raise ValueError(f"post may have at most {MOST_STEPS} steps on a CUDA device, got {len(program)}")
        codes, words = [], []
        #: Each with whether it is indexed as the result is.
        self.operands: list[tuple[DeviceArray, bool]] = []
        for code, alpha, beta, given, per_channel, _ in program:
            address, steps, operand_type = 0, [0] * 5, "none"
            if isinstance(given, np.ndarray) and not given.ndim:
                beta = float(given)
            elif given is not None:
                operand = as_device("an operand in post", given, ordinal)
                if operand.dtype.kind == "c":
                    as_array("an operand in post", stand_in(operand))
                address, operand_type = operand.data.ptr, type_name(operand.dtype)
                along = [CHANNEL] if per_channel else axes[::-1]
                for axis, size, stride in zip(
                    along, operand.shape[::-1], operand.strides[::-1], strict=False
                ):
                    steps[axis] = stride // operand.itemsize * (size > 1)
                self.operands.append((operand, not per_channel))
            codes.append((_NAMES[code], operand_type))
            words.append(_STEP.pack(address, *steps, alpha, beta))
        self.codes = tuple(codes)
        self.argument: Any = by_value(b"".join(words)) if words else NO_STEPS
