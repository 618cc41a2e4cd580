"""The gradients of single instructions. Kinks are as in PyTorch."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from fastconv._graph.gradients.adjoints import Adjoints, NoGradient, Term, rule_of
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.passes.flow import number_in
from fastconv._graph.post import OPCODE_NAMES, OPCODES, Instruction, T, with_numbers
from fastconv._graph.values import Value

_FLAT = {"ROUND", "FLOOR", "CEIL", "TRUNC", "SIGN", "AND", "OR", "XOR", "EQUAL", "NOT_EQUAL"}
_FLAT |= {"LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}


def is_relu(step: Instruction[Any]) -> bool:
    """Its slope is 0 at its bounds, so its result tells the slope as well as its input does."""
    return step.name in ("relu", "relu6") and step.code == OPCODES["CLIP"]


def slope_at(step: Instruction[T], x: T) -> Instruction[T]:
    """What multiplies a gradient by the slope of an activation at `x`."""
    return step._replace(code=OPCODES["OPEN_CLIP"] if is_relu(step) else step.code, operand=x, gradient=True)


def _extreme(adjoints: Adjoints, code: str, x: Value, a: Value, y: Value) -> list[Term]:
    """For x. Two arrays share the gradient of a tie."""
    wins = adjoints.sweep(y, x, ("GREATER_EQUAL" if code == "MAXIMUM" else "LESS_EQUAL", a))
    return [("WHERE", wins, 0), ("MUL", adjoints.sweep(y, x, ("EQUAL", a), ("MUL", -0.5), ("ADD", 1)))]


def _of_base(adjoints: Adjoints, base: Value, exponent: Value, y: Value) -> list[Term]:
    lowered = adjoints.sweep(y, exponent, ("ADD", -1), ("POWER_OF", base), ("MUL", exponent))
    return [("MUL", lowered), ("WHERE", exponent, 0)]


def _of_exponent(adjoints: Adjoints, base: Value, y: Value) -> list[Term]:
    return [("MUL", adjoints.sweep(y, base, ("LOG",), ("MUL", y), ("WHERE", base, 0)))]


def _of_input(adjoints: Adjoints, step: Instruction[Value], x: Value, a: Value, y: Value) -> list[Term]:
    """What takes the gradient of ``y = step(x, a)`` to that of x."""
    code = OPCODE_NAMES[step.code]
    if is_relu(step) or (code == "LEAKY_RELU" and (number_in(step.alpha) or 0) > 0):
        return [slope_at(step, y)]
    rules: dict[str, Callable[[], list[Term]]] = {
        "ADD": list,
        "SUB_FROM": lambda: [("MUL", -1)],
        "MUL": lambda: [step],
        "DIV": lambda: [step],
        "DIV_INTO": lambda: [("MUL", y), ("DIV", x), ("MUL", -1)],
        "MINIMUM": lambda: _extreme(adjoints, code, x, a, y),
        "MAXIMUM": lambda: _extreme(adjoints, code, x, a, y),
        "PRELU": lambda: [
            ("MUL", adjoints.sweep(y, a, ("WHERE", adjoints.sweep(y, x, ("LESS_EQUAL", 0)), 1)))
        ],
        "POWER": lambda: _of_base(adjoints, x, a, y),
        "POWER_OF": lambda: _of_exponent(adjoints, a, y),
        "EXP": lambda: [("MUL", y)],
        "ERF": lambda: [
            ("MUL", adjoints.sweep(y, x, ("SQUARE",), ("MUL", -1), ("EXP",))),
            ("MUL", 2 / sqrt(pi)),
        ],
        "SIN": lambda: [("MUL", adjoints.sweep(y, x, ("COS",)))],
        "COS": lambda: [("MUL", adjoints.sweep(y, x, ("SIN",))), ("MUL", -1)],
        "WHERE": lambda: [("WHERE", a, 0)],
    }
    if code not in rules and step.code >= OPCODES["QUANTIZE"]:
        raise NoGradient(step.name)
    return rules[code]() if code in rules else [slope_at(step, x)]


def _of_operand(adjoints: Adjoints, step: Instruction[Value], x: Value, a: Value, y: Value) -> list[Term]:
    code = OPCODE_NAMES[step.code]
    rules: dict[str, Callable[[], list[Term]]] = {
        "ADD": lambda: [] if number_in(step.alpha) == 1 else [("MUL", step.alpha)],
        "SUB_FROM": list,
        "MUL": lambda: [("MUL", x)],
        "DIV": lambda: [("MUL", y), ("DIV", a), ("MUL", -1)],
        "DIV_INTO": lambda: [("DIV", x)],
        "MINIMUM": lambda: _extreme(adjoints, code, a, x, y),
        "MAXIMUM": lambda: _extreme(adjoints, code, a, x, y),
        "PRELU": lambda: [("MUL", adjoints.sweep(y, x, ("MINIMUM", 0)))],
        "POWER": lambda: _of_exponent(adjoints, x, y),
        "POWER_OF": lambda: _of_base(adjoints, a, x, y),
    }
    if code not in rules:
        raise NoGradient(step.name)
    return rules[code]()


def is_choice(node: Node) -> bool:
    """Whether its instructions are the three that choose between two arrays."""
    return len(node.post) == 3 and node.post[0].code == OPCODES["XOR_BITS"]


@rule_of(Elementwise)
def _elementwise(adjoints: Adjoints, node: Node, dy: Value) -> None:
    x, (y,) = node.input(0), node.outputs
    step = node.post[is_choice(node)] if node.post else with_numbers("ADD")
    a = step.operand or step.beta

    def through(terms: list[Term]) -> Value:
        return adjoints.sweep(y, dy, *terms) if terms else dy

    if OPCODE_NAMES[step.code] in _FLAT:
        return
    if adjoints.wants(x):
        adjoints.add(x, through([] if x.memory in adjoints.clips else _of_input(adjoints, step, x, a, y)))
    if is_choice(node) and adjoints.wants(other := node.post[0].operand):
        adjoints.add(other, through([("WHERE", adjoints.sweep(y, a, ("EQUAL", 0)), 0)]))
    elif adjoints.wants(a):
        adjoints.add(a, through(_of_operand(adjoints, step, x, a, y)))
