"""Post-op records, and how they become the instructions that kernels run."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastconv._api.inputs import Array
from fastconv._core import checks
from fastconv._core.device import misplaced, on_device
from fastconv._kernels.primitives.opcodes import Opcode

OPCODES = {name: int(code) for name, code in Opcode.__members__.items()}


class Instruction(NamedTuple):
    """One step of an op, as `PostOp` in program.pxd holds it."""

    code: int
    alpha: float
    beta: float
    operand: Array | None = None  #: None: `beta` stands for it
    per_channel: bool = False  #: whether the operand has one value per channel
    gradient: bool = False  #: whether the op's gradient is meant

    def reading(self, operand: Array, per_channel: bool = False) -> "Instruction":
        """The same step with another operand."""
        return Instruction(self.code, self.alpha, self.beta, operand, per_channel, self.gradient)


Program = tuple[Instruction, ...]


class Op:
    """One post-op with its arguments. The functions of `fastconv.ops` make them."""

    __slots__ = ("args", "instructions", "name")
    #: The function that makes each op, by name. `fastconv.ops` fills it.
    makers: ClassVar[dict[str, Callable[..., "Op"]]] = {}
    has_gradient: ClassVar[bool] = False

    def __init__(self, name: str, args: tuple[Any, ...], instructions: Program) -> None:
        self.name, self.args, self.instructions = name, args, instructions

    def __repr__(self) -> str:
        args = (
            f"<array {a.shape}>" if isinstance(a, np.ndarray) or on_device(a) else repr(a) for a in self.args
        )
        return f"ops.{self.name}({', '.join(args)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.makers[self.name], self.args


PostItem = Op | str | Callable[[], Op]
Post = PostItem | Sequence[PostItem] | None

_named: dict[str, Op] = {}


def _by_name(name: str) -> Op:
    if name not in Op.makers:
        raise ValueError(f"post has the unknown op {name!r}; the ops are {', '.join(Op.makers)}")
    try:
        _named[name] = op = Op.makers[name]()
    except TypeError:
        raise ValueError(f"post-op {name!r} needs an argument; pass fc.ops.{name}(...)") from None
    return op


def _one_op(item: Any) -> Op:
    if isinstance(item, Op):
        return item
    if isinstance(item, str):
        return _named.get(item) or _by_name(item)
    name = getattr(item, "__name__", None)
    if name in Op.makers and Op.makers[name] is item:
        return _by_name(name)
    raise TypeError(
        f"post must be an op of fc.ops, an op's name, or a list of these; got {checks.shown(item)}"
    )


def as_ops(post: Post) -> list[Op]:
    if post is None:
        return []
    return [_one_op(item) for item in post] if isinstance(post, (list, tuple)) else [_one_op(post)]


def check_ending(ops: Sequence[Op]) -> None:
    for op in ops[:-1]:
        if op.name == "quantize":
            raise ValueError(f"ops.quantize must be the last post-op, but {ops[-1]!r} comes after it")


def instructions_of(
    ops: Sequence[Op], shape: tuple[int, ...], channels: int, on_host: bool = True
) -> Program:
    """The instructions of `ops`, if their operands fit a result of this shape and channel count."""
    program: Program = ()
    for op in ops:
        if op.name == "quantize":
            check_ending(ops)
        for instruction in op.instructions:
            operand = instruction.operand
            if operand is None:
                continue
            if on_host and type(operand) is not np.ndarray:
                raise misplaced(f"the operand of ops.{op.name}")
            if instruction.per_channel or operand.shape != shape:
                _check_operand(op.name, operand, instruction.per_channel, shape, channels)
        program += op.instructions
    return program


def _check_operand(
    name: str, operand: Array, per_channel: bool, shape: tuple[int, ...], channels: int
) -> None:
    if per_channel:
        if operand.ndim and len(operand) not in (1, channels):
            raise ValueError(f"ops.{name} has {len(operand)} values but the result has {channels} channels")
    elif operand.ndim > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(operand.shape[::-1], shape[::-1], strict=False)
    ):
        mend = "; for one value per channel, use ops.linear" if operand.shape == (channels,) else ""
        raise ValueError(
            f"the operand of ops.{name} has shape {operand.shape}, which does not broadcast to "
            f"the result's shape {shape}{mend}"
        )


def plain(code: str, alpha: float = 0.0, beta: float = 0.0) -> Instruction:
    return Instruction(OPCODES[code], alpha, beta)


def with_operand(
    code: str, operand: Array | float, alpha: float = 1.0, per_channel: bool = False
) -> Instruction:
    if isinstance(operand, float):
        return Instruction(OPCODES[code], alpha, operand)
    return Instruction(OPCODES[code], alpha, 0.0, operand, per_channel)


def gradient_of(op: Op, x: Array) -> Instruction:
    """What multiplies a gradient by the slope of an activation, or of `linear`, at `x`."""
    if op.name == "linear":
        return op.instructions[0]
    (step,) = op.instructions
    code = OPCODES["OPEN_CLIP"] if op.name in ("relu", "relu6") else step.code
    return Instruction(code, step.alpha, step.beta, x, gradient=True)


def check_differentiable(ops: Sequence[Op]) -> None:
    for op in ops:
        if not op.has_gradient:
            raise ValueError(
                f"vjp takes only activations and linear as ops, got {op!r}; apply it to the result yourself"
            )


RELU = plain("CLIP", 0.0, inf)
