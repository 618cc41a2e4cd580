"""Post-ops as kernels run them: instructions whose numbers and operands are inputs of the program."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from fastconv._core.problem import CHANNEL
from fastconv._graph.values import Value, check_together
from fastconv._kernels.primitives.opcodes import Opcode

OPCODES = {name: int(code) for name, code in Opcode.__members__.items()}
OPCODE_NAMES = {code: name for name, code in OPCODES.items()}
#: Floats and arrays in a call's arguments, and values in a graph.
T = TypeVar("T")


class Instruction(NamedTuple, Generic[T]):
    """One elementwise operation on a result."""

    name: str  #: of the op that it is part of
    code: int
    alpha: T
    beta: T
    operand: T | None = None  #: None: `beta` stands for it
    per_channel: bool = False  #: whether the operand has one value per channel
    gradient: bool = False  #: whether the op's gradient is meant


Post = Sequence[Instruction[Value]]
Shape = tuple[int, ...]


def with_value(code: str, operand: Value, per_channel: bool = False) -> Instruction[Value]:
    """For a graph's own arithmetic."""
    return Instruction(code.lower(), OPCODES[code], Value.number(1), Value.number(0), operand, per_channel)


def with_numbers(code: str, alpha: float = 1.0, beta: float = 0.0) -> Instruction[Value]:
    return Instruction(code.lower(), OPCODES[code], Value.number(alpha), Value.number(beta))


def check_operand(name: str, operand: Shape, per_channel: bool, shape: Shape, channels: int) -> None:
    if per_channel:
        if operand and operand[0] not in (1, channels):
            raise ValueError(f"ops.{name} has {operand[0]} values but the result has {channels} channels")
    elif len(operand) > len(shape) or any(
        size not in (wanted, 1) for size, wanted in zip(operand[::-1], shape[::-1], strict=False)
    ):
        mend = "; for one value per channel, use ops.linear" if operand == (channels,) else ""
        raise ValueError(
            f"the operand of ops.{name} has shape {operand}, which does not broadcast to "
            f"the result's shape {shape}{mend}"
        )


def check_post(post: Post, y: Value, channel_dimension: int, is_prepared: bool = False) -> None:
    """Raise unless every operand fits the result."""
    for step in post:
        if step.operand is not None:
            # A number, and the values per channel that a layer keeps, may stay on the host.
            is_small = not step.operand.shape or (is_prepared and step.per_channel)
            if step.operand.spec.device is not None or not is_small:
                check_together(y, {f"the operand of ops.{step.name}": step.operand})
            channels = y.shape[channel_dimension] if y.shape else 1
            check_operand(step.name, step.operand.shape, step.per_channel, y.shape, channels)


def map_operands(post: Post, function: Callable[[Value], Value]) -> Post:
    return [step._replace(operand=step.operand and function(step.operand)) for step in post]


def on_axes(post: Post, axes: bytes) -> Post:
    """With operands on the five axes of kernels, for a result whose dimensions are `axes`."""
    placed = (s.operand and s.operand.on_axes(bytes([CHANNEL]) if s.per_channel else axes) for s in post)
    return [step._replace(operand=operand) for step, operand in zip(post, placed, strict=True)]


def broadcasting(post: Post, later_axes: int) -> Post:
    """With values per channel as plain operands. `later_axes` follow the channel axis."""

    def plain(step: Instruction[Value]) -> Instruction[Value]:
        if step.operand is None or not (step.per_channel and step.operand.shape):
            return step._replace(per_channel=False)
        shape, strides = step.operand.shape + (1,) * later_axes, step.operand.spec.strides + (0,) * later_axes
        return step._replace(operand=step.operand.view(shape, strides), per_channel=False)

    return [plain(step) for step in post]
