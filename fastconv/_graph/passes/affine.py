"""Folds batch norm, and other constant scales and shifts per channel, into weights and biases."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.sizes import peek
from fastconv._graph.graph import Node
from fastconv._graph.ops.conv import Conv
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.matmul import Matmul
from fastconv._graph.ops.norm import BatchNorm
from fastconv._graph.passes.flow import Flow, is_conv, is_unrounded, number_in, remade
from fastconv._graph.post import OPCODES, Instruction, broadcasting, with_value
from fastconv._graph.values import Value

_ADD, _SUB_FROM, _MUL, _DIV = (OPCODES[name] for name in ("ADD", "SUB_FROM", "MUL", "DIV"))
#: A scale may follow the call's sizes, so a constant keeps only the latest of those made from it.
MOST_FOLDS = 16
#: A greater shift is not moved across a product, since the sum could then cancel.
GREATEST_SHIFT = 8


class AffineTerm(NamedTuple):
    """An affine instruction whose operand is one number, or one per channel. It compares by value."""

    code: int
    alpha: float
    operand: bytes  #: of float64


def affine_terms(post: Iterable[Instruction[Value]], ndim: int, channel: int) -> list[AffineTerm]:
    """Of the instructions up to the first that is not such."""
    terms = []
    for step in post:
        if step.code not in (_ADD, _SUB_FROM, _MUL, _DIV) or step.gradient:
            break
        alpha, operand = (
            number_in(step.alpha),
            broadcasting([step], ndim - 1 - channel)[0].operand or step.beta,
        )
        if alpha is None or not operand.is_constant:
            break
        dimensions = enumerate(zip(*operand.spec[:2], strict=True), ndim - len(operand.shape))
        moving = {i: (size, stride) for i, (size, stride) in dimensions if size != 1 and stride != 0}
        if moving.keys() - {channel}:
            break
        size, stride = moving.get(channel, (1, 0))
        terms.append(
            AffineTerm(step.code, alpha, operand.view((size,), (stride,)).array.astype(float).tobytes())
        )
    return terms


def line_of(terms: Iterable[AffineTerm]) -> tuple[Array, Array]:
    """The scale and the shift of all in turn."""
    scale, shift = np.ones(1), np.zeros(1)
    for code, alpha, data in terms:
        operand = np.frombuffer(data)
        if code == _ADD:
            shift = shift + alpha * operand
        elif code == _SUB_FROM:
            scale, shift = -scale, operand - shift
        else:
            scale, shift = (own * operand if code == _MUL else own / operand for own in (scale, shift))
    return scale, shift


def made_once(source: Value, key: Hashable, make: Callable[[], Iterable[Array]]) -> tuple[Value, ...]:
    """Constants that all size classes share. There are none if `make` gives none, or one is not finite."""
    kept, key = source.memory.folded, (key, source.identity)
    values = kept.get(key)
    if values is None:
        with np.errstate(all="ignore"):
            arrays = list(make())
        values = tuple(map(Value.of, arrays)) if all(np.isfinite(own).all() for own in arrays) else ()
        for old in list(kept)[:-MOST_FOLDS]:
            kept.pop(old, None)
        values = kept.setdefault(key, values)
    return values


def content(value: Value | None) -> Hashable:
    """Of a small constant."""
    return value and (value.dtype, value.array.tobytes())


def _normalizing(node: Node, eps: float) -> list[Array]:
    defaults = (0, 1, 1, 0)
    mean, var, weight, bias = (
        np.asarray(default if value is None else value.array, float)
        for value, default in zip(node.inputs[1:], defaults, strict=True)
    )
    scale = weight / np.sqrt(var + eps)
    if np.abs(mean * scale).max() <= GREATEST_SHIFT:
        return [own.astype(node.problem.dtype) for own in (scale, bias - mean * scale)]
    if node.input(1).dtype.itemsize > np.dtype(node.problem.dtype).itemsize:
        return []
    return [own.astype(node.problem.dtype) for own in (-mean, scale, bias + np.zeros_like(scale))]


def expand_batch_norms(flow: Flow) -> None:
    """With constant statistics, a batch norm is elementwise instructions."""
    for at, node in flow:
        op = node.op
        if not isinstance(op, BatchNorm) or node.is_empty:
            continue
        if all(value is None or value.is_constant for value in node.inputs[1:]):
            key = op.eps, node.problem.dtype, *map(content, node.inputs[2:])
            if vectors := made_once(node.input(1), key, partial(_normalizing, node, op.eps)):
                x, codes = node.input(0), ("ADD", "MUL", "ADD")[-len(vectors) :]
                steps = [with_value(code, own, True) for code, own in zip(codes, vectors, strict=True)]
                post = broadcasting([*steps, *node.post], len(x.shape) - 1 - op.channel_axis)
                plain = Elementwise(node.outputs[0].dtype, op.workers, real=node.problem.dtype)
                flow.put(at, remade(node, op=plain, inputs=(x,), post=tuple(post)))


def scaled(w: Array, scale: Array, dtype: str) -> Array:
    """NaN where a product would lose its precision, so that the fold is refused."""
    product = np.multiply(w, scale, out=np.empty(w.shape, dtype), dtype=float, casting="unsafe")
    least = np.abs(scale[scale != 0]).min(initial=1)
    return product if least > np.sqrt(np.finfo(dtype).tiny) else product * np.nan


def _scaled_outputs(node: Node, terms: list[AffineTerm]) -> list[Array]:
    op, w, scale = node.op, node.input(1).array, line_of(terms)[0]
    if not isinstance(op, Conv):
        return [scaled(w, scale, node.problem.dtype)]
    groups, scale = op.options.groups, np.broadcast_to(scale, op.options.channels[1])
    shape = (groups, 1, -1, 1) if op.options.transposed else (groups, -1, 1, 1)
    grouped = w.reshape(groups, len(w) // groups, w.shape[1], -1)
    return [scaled(grouped, scale.reshape(shape), node.problem.dtype).reshape(w.shape)]


def _shifted_bias(node: Node, terms: list[AffineTerm], channels: int) -> list[Array]:
    bias, (scale, shift) = node.inputs[2], line_of(terms)
    start = np.zeros(channels) if bias is None else bias.array.astype(float)
    return [(start * scale + shift).astype(node.problem.dtype)]


def has_constant_weights(node: Node) -> bool:
    """Whether it is a convolution, or a product with a matrix, whose weights and bias a pass may replace."""
    is_product = type(node.op) is Matmul and not node.is_empty and len(node.input(1).shape) == 2
    if (
        not (is_product or is_conv(node))
        or not is_unrounded(node)
        or node.input(0).dtype != node.problem.dtype
    ):
        return False
    return all(value is None or value.is_constant for value in node.inputs[1:])


def fold_into_weights(flow: Flow) -> None:
    """The first post-ops, as far as they are affine. Nodes that share the weights keep theirs."""
    for at, node in flow:
        if not node.post or not has_constant_weights(node):
            continue
        (x, w, bias), (y,), channel = node.inputs, node.outputs, node.channel_dimension
        if w is None or not (terms := affine_terms(node.post, len(y.shape), channel)):
            continue
        layout = node.problem.dtype, node.problem.kind, getattr(node.problem, "groups", 1)
        scales = tuple(term._replace(operand=b"") if term.code == _SUB_FROM else term for term in terms)
        scales = tuple(term for term in scales if term.code != _ADD)
        weights = made_once(w, (layout, scales), partial(_scaled_outputs, node, terms)) if scales else (w,)
        make = partial(_shifted_bias, node, terms, peek(y.shape[channel]))
        biases = made_once(w, ("bias", layout, content(bias), *terms), make)
        if weights and biases:
            flow.put(at, node._replace(inputs=(x, *weights, *biases), post=node.post[len(terms) :]))
