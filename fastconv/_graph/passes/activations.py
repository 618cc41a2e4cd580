"""Finds activations that are spelled out in arithmetic, and puts their one instruction in its place.

An elementwise node is followed instruction by instruction as ``plain(x) + factor(x) * gate(inner(x))``, with
polynomials in its input x. So neither the order of the factors matters nor where the constants stand.
"""

from math import inf, isclose, isnan, pi, sqrt
from typing import NamedTuple

from fastconv._graph.graph import Node
from fastconv._graph.passes.flow import (
    Flow,
    is_elementwise,
    is_same,
    is_unrounded,
    number_in,
    operand_number,
    reads_of,
)
from fastconv._graph.post import OPCODE_NAMES, OPCODES, Instruction, Post, with_numbers
from fastconv._graph.values import Value

#: The coefficients from the constant on, with no zero at the end.
Polynomial = tuple[float, ...]
_MAXIMUM, _MINIMUM = OPCODES["MAXIMUM"], OPCODES["MINIMUM"]
_X, _ONE = (0.0, 1.0), (1.0,)
_TANH_FORM = 2 * sqrt(2 / pi)
#: Each is x times a gate of this polynomial.
_ACTIVATIONS = (
    ("GELU", "normal_cdf", _X),
    ("SILU", "sigmoid", _X),
    ("GELU_TANH", "sigmoid", (0, _TANH_FORM, 0, _TANH_FORM * 0.044715)),
    ("HARDSWISH", "ramp", (0.5, 1 / 6)),
    ("MISH", "tanh_softplus", _X),
)
_GATES = frozenset(
    OPCODES[name] for name in ("ERF", "TANH", "SIGMOID", "CLIP", "MINIMUM", "HARDSIGMOID", "EXP", "SOFTPLUS")
)
#: How far constants may be from the definition's: a few roundings of the type.
_TOLERANCE = {"float32": 4e-7, "float64": 1e-15}
_MOST_TERMS, _DEEPEST = 5, 3


class Gated(NamedTuple):
    plain: Polynomial
    factor: Polynomial = ()
    gate: str = ""
    inner: Polynomial = ()


def _sum(a: Polynomial, b: Polynomial) -> Polynomial:
    terms = [sum(own[i] for own in (a, b) if i < len(own)) for i in range(max(len(a), len(b)))]
    while terms and not terms[-1]:
        terms.pop()
    return tuple(terms)


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = ()
    for power, coefficient in enumerate(a):
        total = _sum(total, (0.0,) * power + tuple(coefficient * own for own in b))
    return total


def _times(a: Gated, b: Gated) -> Gated | None:
    a, b = (b, a) if b.gate else (a, b)
    if b.gate or max(len(a.plain), len(a.factor)) + len(b.plain) > _MOST_TERMS:
        return None
    return a._replace(plain=_product(a.plain, b.plain), factor=_product(a.factor, b.plain))


def _plus(a: Gated, b: Gated, scale: float = 1.0) -> Gated | None:
    b = b._replace(plain=_product((scale,), b.plain), factor=_product((scale,), b.factor))
    return None if a.gate and b.gate else (b if b.gate else a)._replace(plain=_sum(a.plain, b.plain))


def _over(a: Gated, b: Gated) -> Gated | None:
    if b[:3] == (_ONE, _ONE, "exp"):
        return _times(a, Gated((), _ONE, "sigmoid", _product((-1,), b.inner)))
    return _times(a, Gated((1 / b.plain[0],))) if not b.gate and len(b.plain) == 1 else None


def _gated(name: str, form: Gated, alpha: float, beta: float) -> Gated | None:
    inner = form.plain
    if name == "LOG" and form[:3] == (_ONE, _ONE, "exp"):
        return Gated((), _ONE, "softplus", form.inner)
    if name == "TANH" and form[:3] == ((), _ONE, "softplus"):
        return form._replace(gate="tanh_softplus")
    if name == "MINIMUM" and form[:3] == ((), _ONE, "positive"):
        name, inner, alpha = "CLIP", form.inner, 0
    elif form.gate:
        return None
    if name == "ERF":
        return Gated((-1.0,), (2.0,), "normal_cdf", _product((sqrt(2),), inner))
    if name == "TANH":
        return Gated((-1.0,), (2.0,), "sigmoid", _product((2.0,), inner))
    if name == "HARDSIGMOID":
        return Gated((), _ONE, "ramp", _sum(_product((alpha,), inner), (beta,)))
    if name == "CLIP" and -inf < alpha < beta < inf:
        ramp = _product((1 / (beta - alpha),), _sum(inner, (-alpha,)))
        return Gated(_sum((alpha,), ()), (beta - alpha,), "ramp", ramp)
    if (name, alpha, beta) == ("CLIP", 0, inf) or (name, beta) == ("MAXIMUM", 0):
        return Gated((), _ONE, "positive", inner)
    return Gated((), _ONE, name.lower(), inner) if name in ("SIGMOID", "EXP", "SOFTPLUS") else None


def _after(form: Gated, step: Instruction[Value], other: Gated) -> Gated | None:
    name, alpha = OPCODE_NAMES[step.code], number_in(step.alpha)
    if alpha is None or step.gradient:
        return None
    if name in ("ADD", "SUB_FROM"):
        return _plus(form, other, alpha) if name == "ADD" else _plus(other, form, -1)
    if name in ("MUL", "SQUARE"):
        return _times(form, other if name == "MUL" else form)
    if name in ("DIV", "DIV_INTO"):
        return _over(form, other) if name == "DIV" else _over(other, form)
    if (name, alpha) == ("POW", 3):
        square = _times(form, form)
        return square and _times(square, form)
    beta = operand_number(step)
    return None if beta is None else _gated(name, form, alpha, beta)


def _forms(flow: Flow, x: Value | None, node: Node, start: int = 0, depth: int = 0) -> list[Gated]:
    """After each instruction from `start` on, while they have this form. Without `x`, only numbers."""
    forms = [Gated(_X)]
    for step in node.post[start:]:
        if (number := operand_number(step)) is not None:
            other: Gated | None = Gated(_sum((number,), ()))
        elif step.operand is None or x is None:
            break
        else:
            other = _form_of(flow, x, step.operand, node.problem.dtype, depth)
        if other is None or (form := _after(forms[-1], step, other)) is None:
            break
        forms.append(form)
    return forms[1:]


def _form_of(flow: Flow, x: Value, value: Value, real: str, depth: int) -> Gated | None:
    if is_same(value, x):
        return Gated(_X)
    found = flow.producer(value) if depth < _DEEPEST and flow.uses(value) == 1 else None
    if (
        not found
        or not is_elementwise(node := found[1])
        or not is_unrounded(node)
        or node.problem.dtype != real
    ):
        return None
    if not (is_same(node.input(0), x) and is_same(node.outputs[0], value)):
        return None
    forms = _forms(flow, x, node, 0, depth + 1)
    return forms[-1] if forms and len(forms) == len(node.post) else None


def _is_near(a: Polynomial, b: Polynomial, real: str) -> bool:
    return len(a) == len(b) and all(
        isclose(i, j, rel_tol=_TOLERANCE[real]) for i, j in zip(a, b, strict=True)
    )


def _instructions(form: Gated, real: str) -> Post:
    """What computes the form; none if it is no multiple of an activation."""
    if form.plain or not form.factor or not abs(form.factor[-1]) < inf:
        return ()
    scale = form.factor[-1]
    scaling = () if _is_near((scale,), _ONE, real) else (with_numbers("MUL", 1, scale),)
    if form.factor == (0, scale):
        for code, gate, inner in _ACTIVATIONS:
            if form.gate == gate and _is_near(form.inner, inner, real):
                return with_numbers(code), *scaling
    elif len(form.factor) == 1 and form.gate == "ramp" and len(form.inner) == 2:
        is_tame = abs(form.inner[0]) <= 1 and 1e-6 < abs(form.inner[1]) < 1e6  # else rounding would differ
        return (with_numbers("HARDSIGMOID", *form.inner[::-1]), *scaling) if is_tame else ()
    elif len(form.factor) == 1 and (form.gate, form.inner) == ("sigmoid", _X):
        return with_numbers("SIGMOID"), *scaling
    return ()


def _shortened(flow: Flow, x: Value | None, node: Node, start: int) -> Node | None:
    forms, best, saved = _forms(flow, x, node, start), None, 0
    for count, form in enumerate(forms, 1):
        new = _instructions(form, node.problem.dtype)
        gain = count + sum(step.operand is not None for step in node.post[start : start + count]) - len(new)
        if new and gain > saved:
            best, saved = node._replace(post=(*node.post[:start], *new, *node.post[start + count :])), gain
    return best


def as_clip(step: Instruction[Value]) -> Instruction[Value]:
    """A convolution's tiles clip in their registers."""
    if step.code not in (_MAXIMUM, _MINIMUM) or (bound := operand_number(step)) is None or isnan(bound):
        return step
    return with_numbers("CLIP", *(bound, inf) if step.code == _MAXIMUM else (-inf, bound))._replace(
        name=step.name
    )


def _has_gate(flow: Flow, node: Node) -> bool:
    made = [found[1] for step in node.post if step.operand and (found := flow.producer(step.operand))]
    return any(step.code in _GATES for own in (node, *made) for step in own.post)


def recognize_activations(flow: Flow) -> None:
    """Those that read x twice start a node, since x then has two uses. A hardsigmoid may stand anywhere."""
    for at, old in flow:
        node = old
        if is_elementwise(node) and flow.uses(node.input(0)) > 1 and _has_gate(flow, node):
            node = _shortened(flow, node.input(0), node, 0) or node
        for start in range(len(node.post) - 2):
            if any(step.code in _GATES for step in node.post[start + 1 : start + 3]):
                node = _shortened(flow, None, node, start) or node
        if any(step.code in (_MAXIMUM, _MINIMUM) for step in node.post):
            node = node._replace(post=tuple(map(as_clip, node.post)))
        if node is not old:
            flow.put(at, node)
            for value in reads_of(old):
                flow.release(value)
