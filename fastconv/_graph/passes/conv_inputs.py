"""Folds what is done to a convolution's input into the convolution."""

from functools import partial
from typing import cast

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.sizes import fixed
from fastconv._graph.graph import Node
from fastconv._graph.ops.conv import Conv
from fastconv._graph.ops.shape import Pad
from fastconv._graph.passes.affine import (
    GREATEST_SHIFT,
    AffineTerm,
    affine_terms,
    content,
    has_constant_weights,
    line_of,
    made_once,
    scaled,
)
from fastconv._graph.passes.flow import (
    Flow,
    is_conv,
    is_elementwise,
    is_flexible,
    is_same,
    is_unrounded,
    number_in,
    remade,
)
from fastconv._graph.post import broadcasting

_MODES = {
    "constant": "zeros",
    "edge": "replicate",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "wrap": "circular",
}


def _with_padding(node: Node, padding: Node) -> Node | None:
    op, pad = cast(Conv, node.op), cast(Pad, padding.op)
    options, (x, cell) = op.options, padding.inputs
    if options.transposed or x is None or x.spec.is_empty or (cell is not None and number_in(cell) != 0):
        return None
    window, mode = options.window, _MODES[pad.mode]
    first = len(x.shape) - len(window.kernel) - options.channels_last
    spatial = range(first, first + len(window.kernel))
    if isinstance(window.padding, str) and window.padding != "valid" and max(window.stride) > 1:
        return None  # it follows the size
    if any(any(pair) for i, pair in enumerate(pad.pads) if i not in spatial):
        return None
    own = window.pads(tuple(node.input(0).shape[i] for i in spatial))
    if any(map(any, own)) and (mode != options.padding_mode or mode not in ("zeros", "replicate")):
        return None
    if any(type(cells) is not int for i in spatial for cells in pad.pads[i]):
        return None
    pads = tuple(
        (a + pad.pads[i][0], b + pad.pads[i][1]) for i, (a, b) in zip(spatial, fixed(own), strict=True)
    )
    options = options._replace(window=window._replace(padding=pads), padding_mode=mode)
    return remade(node, op=op._replace(options=options), inputs=(x, *node.inputs[1:]))


def fold_pads(flow: Flow) -> None:
    """A pad of the spatial axes becomes the convolution's own, if that has none or the two add up."""
    for at, node in flow:
        found = flow.producer(node.input(0)) if is_conv(node) else None
        if not (found and type(found[1].op) is Pad and is_same(node.input(0), found[1].outputs[0])):
            continue
        if padded := _with_padding(node, found[1]):
            flow.put(at, padded)
            flow.release(node.input(0))


def _folded(node: Node, terms: list[AffineTerm], is_padded: bool) -> list[Array]:
    options, (_, _, bias), w = cast(Conv, node.op).options, node.inputs, node.input(1).array
    groups, real = options.groups, node.problem.dtype
    scale, shift = (
        np.broadcast_to(own, options.channels[0]).reshape(groups, 1, -1, 1) for own in line_of(terms)
    )
    if np.abs(shift).max() > (0 if is_padded else GREATEST_SHIFT) or not 2**-20 < np.abs(scale).max() < 2**20:
        return []
    grouped = w.reshape(groups, len(w) // groups, w.shape[1], -1)
    shifts = (grouped.sum(3, float, keepdims=True) * shift).sum(2).ravel()
    shifts += 0 if bias is None else bias.array.astype(float)
    return [scaled(grouped, scale, real).reshape(w.shape), shifts.astype(real)]


def fold_input_affines(flow: Flow) -> None:
    """The last post-ops of the node before, as far as they are affine. Padding with zeros allows no shift."""
    for at, node in flow:
        if node.problem.kind != "forward" or flow.uses(x := node.input(0)) != 1:
            continue
        found = flow.producer(x)
        if not found or not (source := found[1]).post or not is_flexible(source) or not is_unrounded(source):
            continue
        if not is_same(x, source.outputs[0]) or not has_constant_weights(node):
            continue
        options, post, ndim = cast(Conv, node.op).options, source.post, len(x.shape)
        if any(step.per_channel for step in post):
            post = tuple(broadcasting(post, ndim - 1 - source.channel_dimension))
        terms, padding = affine_terms(post[::-1], ndim, node.channel_dimension)[::-1], options.window.padding
        if not terms:
            continue
        has_pads = padding != "valid" if isinstance(padding, str) else any(map(any, padding))
        is_padded = has_pads and options.padding_mode == "zeros"
        key = "inputs", node.problem.dtype, options.groups, is_padded, content(node.inputs[2]), *terms
        if constants := made_once(node.input(1), key, partial(_folded, node, terms, is_padded)):
            post = post[: -len(terms)]
            flow.put(found[0], source._replace(post=post))
            if is_elementwise(source) and not post and source.input(0).dtype == x.dtype:
                flow.put(at, remade(node, inputs=(source.input(0), *constants)))
                flow.release(x)
            else:
                flow.put(at, node._replace(inputs=(x, *constants)))
