"""Post-ops as users hold them, and how a ``post`` argument becomes instructions."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from fastconv._core import checks
from fastconv._core.device import on_device
from fastconv._core.dtypes import Array, DType, as_dtype
from fastconv._core.quantized import Quantized
from fastconv._graph.post import OPCODES, Instruction

#: With floats and arrays.
Instructions = tuple[Instruction[Any], ...]
#: The instructions of several ops, and the `template` of the last.
Joined = tuple[Instructions, Quantized | None]


class PostOp:
    """One post-op with its arguments. The functions of `fastconv.ops` make them."""

    __slots__ = ("args", "instructions", "name")
    #: The function that makes each op, by name. `fastconv.ops` fills it.
    makers: ClassVar[dict[str, Callable[..., "PostOp"]]] = {}
    #: Whether `vjp` gives no gradient for any argument of it, by default.
    is_activation: ClassVar[bool] = False
    #: Of an op that quantizes: the scale, the zero point and the type of its result.
    template: Quantized | None = None

    def __init__(self, name: str, args: tuple[Any, ...], instructions: Instructions) -> None:
        self.name, self.args, self.instructions = name, args, instructions

    def __repr__(self) -> str:
        args = (
            f"<array {a.shape}>" if isinstance(a, np.ndarray) or on_device(a) else repr(a) for a in self.args
        )
        return f"ops.{self.name}({', '.join(args)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.makers[self.name], self.args


PostItem = PostOp | str | Callable[[], PostOp]
Post = PostItem | Sequence[PostItem] | None

_named: dict[str, PostOp] = {}


def _by_name(name: str) -> PostOp:
    if name not in PostOp.makers:
        raise ValueError(f"post has the unknown op {name!r}; the ops are {', '.join(PostOp.makers)}")
    try:
        _named[name] = op = PostOp.makers[name]()
    except TypeError:
        raise ValueError(f"post-op {name!r} needs an argument; pass fc.ops.{name}(...)") from None
    return op


def _one_op(item: Any) -> PostOp:
    if isinstance(item, PostOp):
        return item
    if isinstance(item, str):
        return _named.get(item) or _by_name(item)
    name = getattr(item, "__name__", None)
    if name in PostOp.makers and PostOp.makers[name] is item:
        return _by_name(name)
    raise TypeError(
        f"post must be an op of fc.ops, an op's name, or a list of these; got {checks.shown(item)}"
    )


def as_ops(post: Post) -> list[PostOp]:
    if post is None:
        return []
    return [_one_op(item) for item in post] if isinstance(post, (list, tuple)) else [_one_op(post)]


def joined(ops: Sequence[PostOp]) -> Joined:
    instructions: Instructions = ()
    template = None
    for op in ops:
        if template is not None:
            raise ValueError(f"ops.quantize must be the last post-op, but {ops[-1]!r} comes after it")
        instructions, template = instructions + op.instructions, op.template
    return instructions, template


def followed_by(ops: list[PostOp], own: Joined, post: Post) -> Joined:
    """``joined(ops + as_ops(post))``, where `own` is ``joined(ops)``."""
    if isinstance(post, PostOp) and own[1] is None:
        return own[0] + post.instructions, post.template
    return joined(ops + as_ops(post))


def quantized_type(template: Quantized, dtype: Any, out: Array | None) -> DType:
    """The type that ``ops.quantize`` gives, which a call's other arguments must not contradict."""
    own = template.dtype
    if dtype is not None and as_dtype(dtype) != own:
        raise TypeError(f"dtype is {as_dtype(dtype)} but ops.quantize gives {own}; leave dtype out")
    if out is not None and out.dtype != own:
        raise TypeError(f"out has type {out.dtype} but ops.quantize gives {own}; pass an array of that type")
    return own


def instruction(
    name: str, code: str, alpha: float = 0.0, operand: Array | float = 0.0, per_channel: bool = False
) -> Instruction[Any]:
    """A number as `operand` becomes `beta`."""
    if type(operand) is float:
        return tuple.__new__(Instruction, (name, OPCODES[code], alpha, operand, None, False, False))
    return tuple.__new__(Instruction, (name, OPCODES[code], alpha, 0.0, operand, per_channel, False))


def check_differentiable(ops: Sequence[PostOp]) -> None:
    for op in ops:
        if op.template is not None or any(isinstance(arg, Quantized) for arg in op.args):
            raise ValueError(
                f"vjp takes only ops on real numbers, got {op!r}; there are no gradients of integers"
            )
