"""Post-ops for the kernels: their codes are compiled in, and their numbers are an argument."""

from collections.abc import Sequence

from fastconv._core.dtypes import type_name
from fastconv._core.problem import AXES, CHANNEL
from fastconv._core.sizes import fixed
from fastconv._cuda.builder import Word
from fastconv._graph.post import OPCODES, Post
from fastconv._graph.values import TensorSpec, Value

#: A `Step` of post.cuh has eight words, and a kernel's arguments may take 4 KiB.
MOST_STEPS = 56
_NAMES = {code: name for name, code in OPCODES.items()}


def element_strides(value: Value, axes: bytes) -> list[int]:
    """Along the five axes. Those of a value on the host are those of its uploaded copy."""
    if value.spec.device is None:
        value = Value.new(TensorSpec.dense(value.shape, value.dtype))
    return [stride // value.dtype.itemsize for stride in fixed(value.on_axes(axes).spec.strides)]


def post_macros(codes: Sequence[tuple[str, str]]) -> dict[str, int | str]:
    """From each post-op's code, and the type of its operand."""
    steps = "".join(f"STEP({code})OF({operand})" for code, operand in codes)
    return {"POST_STEPS": len(codes), "POST": steps or "{}"}


def post_argument(post: Post, axes: bytes) -> tuple[tuple[tuple[str, str], ...], list[Word]]:
    """For a result whose dimensions are `axes`: what `post_macros` takes, and the words of `Steps`.

    An operand on the host is a number, which stands in beta's place, or else a few values per channel.
    """
    codes = []
    words: list[Word] = []
    for step in post:
        operand, dtype = step.operand, "none"
        if operand is None or (operand.spec.device is None and not operand.shape):
            words += [0, *[0] * AXES, step.alpha, operand or step.beta]
        else:
            strides = element_strides(operand, bytes([CHANNEL]) if step.per_channel else axes)
            words, dtype = [*words, operand, *strides, step.alpha, step.beta], type_name(operand.dtype)
        codes.append(("GRADIENT+" * step.gradient + _NAMES[step.code], dtype))
    return tuple(codes), words or [0] * (AXES + 3)
