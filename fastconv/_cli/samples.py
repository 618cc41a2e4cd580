"""Seeded random arguments for the problems that the command is given."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._core.problem import ConvProblem, Order
from fastconv._core.quantized import Quantized
from fastconv._core.rnn import RnnProblem
from fastconv._planner.tuning.samples import TOLERANCE, noise


def in_order(shape: tuple[int, ...], dtype: str, order: Order, seed: int) -> Array:
    """`noise` of shape (N, C, *spatial) that lies in memory as `order` says."""
    if order.channels_inner:
        shape = (shape[0], *shape[2:], shape[1])
    if order.is_contiguous or dtype not in TOLERANCE:
        array = noise(shape, dtype, seed)
    else:
        array = noise((*shape, 2), dtype, seed)[..., 0]
    return np.moveaxis(array, -1, 1) if order.channels_inner else array


class RnnSample(NamedTuple):
    """Time first."""

    x: Array
    weights: dict[str, Array]
    states: tuple[Array, ...]
    attention: Array | None
    lengths: Array | None
    dy: Array


def rnn_sample(problem: RnnProblem) -> RnnSample:
    """Its weights are small enough that rounding errors fade with time."""
    net, dtype, tokens = problem.network, problem.dtype, (problem.steps, problem.batch)
    weights: dict[str, Any] = {
        key: noise(shape, dtype, seed, 0.5 * shape[-1] ** -0.5)
        for seed, (key, shape) in enumerate(net.weight_shapes().items(), 5)
    }
    if net.integers:
        byte = np.int8 if net.integers == "centred" else np.uint8
        weights |= {key: Quantized.from_float(w, byte) for key, w in weights.items() if w.ndim == 2}
    slots = net.layers * net.directions
    states = tuple(
        noise((slots, problem.batch, size), dtype, 3 + i) for i, size in enumerate(net.state_sizes)
    )
    attention = abs(noise(tokens, dtype, 2)) if problem.attention else None
    lengths = np.linspace(problem.steps, problem.steps // 2, problem.batch).astype(np.intp)
    x, dy = noise((*tokens, net.inputs), dtype, 0), noise((*tokens, net.outputs), dtype, 1)
    return RnnSample(x, weights, states, attention, lengths if problem.ragged else None, dy)


def array_bytes(problem: ConvProblem | RnnProblem) -> int:
    """The size of a problem's arguments and results."""
    if isinstance(problem, ConvProblem):
        cells = problem.in_channels * prod(problem.size) + problem.out_channels * prod(problem.output)
        return (problem.batch * cells + problem.weight_count) * np.dtype(problem.dtype).itemsize
    net = problem.network
    tape = problem.backward * net.layers * net.directions * (2 * net.gates + 3) * net.hidden
    first, later = (sum(map(prod, net.shapes_of(layer).values())) for layer in (0, 1))
    per_direction = first + (net.layers - 1) * later + net.layers * problem.batch * sum(net.state_sizes)
    tokens = problem.steps * problem.batch
    return (tokens * (net.inputs + net.outputs + tape) + net.directions * per_direction) * problem.itemsize
