"""Seeded random arguments for a problem, and how results on them are compared."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv._core.problem import Order
from fastconv._core.quantized import Quantized
from fastconv._core.rnn import RnnProblem
from fastconv._kernels.runtime.arrays import Allocator

Array = NDArray[Any]

#: The largest `relative_error` of a right result.
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
#: Values repeat after this many. It is prime, so no axis shares the period.
_PERIOD = 65521


def noise(shape: tuple[int, ...], dtype: str, seed: int, scale: float = 1.0) -> Array:
    """Values between ``-scale`` and `scale`; small ones of either sign for an integer type."""
    array = Allocator(shape, dtype)()
    flat, scale = array.reshape(-1), 9 if array.dtype.kind == "i" else scale
    values = np.random.default_rng(seed).uniform(-scale, scale, min(_PERIOD, prod(shape))).astype(dtype)
    for start in range(0, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = values[: flat.size - start]
    return array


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


def relative_error(results: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference, as a share of its array's largest expected value (or of 1). NaN is infinite."""
    worst = 0.0
    for result, right in zip(results, expected, strict=True):
        if result.shape != right.shape:
            return inf
        with np.errstate(all="ignore"):
            error = _largest(result - right) / max(_largest(right), 1.0)
        worst = max(worst, error) if error < inf else inf
    return worst


def _largest(array: Array) -> float:
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))
