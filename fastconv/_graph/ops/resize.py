"""Resizing by the nearest cell, or by linear interpolation along each axis."""

from collections.abc import Sequence
from math import floor, inf, prod
from typing import NamedTuple, cast

import numpy as np

from fastconv._core import checks
from fastconv._core.dtypes import DType, arithmetic_type
from fastconv._core.problem import BATCH, CHANNEL, MoveProblem
from fastconv._graph.graph import Graph, Inferred
from fastconv._graph.ops.elementwise import Elementwise, apply, slowest_first
from fastconv._graph.ops.exactness import check_exact, could_round
from fastconv._graph.post import Post, check_post
from fastconv._graph.values import TensorSpec, Value
from fastconv._kernels.nn.coordinates import COORDINATES, ROUNDINGS

MODES = ("nearest", "linear")
#: The most axes that one node resizes.
MOST_AXES = 3


class Line(NamedTuple):
    """One resized dimension."""

    dimension: int
    outputs: int
    scale: float | None  #: None: the ratio of the sizes
    rounding: str | None  #: None: linear


class Resize(NamedTuple):
    """Its result has the memory order of its input. The sizes in `lines` may be symbolic."""

    lines: tuple[Line, ...]
    coordinates: str
    is_single: bool  #: whether coordinates are computed in float32
    dtype: DType  #: of a new result
    channel_dimension: int
    is_channels_last: bool  #: the order of the result, where sizes of 1 leave that of x open
    workers: object = None
    method: object = "auto"

    def shape(self, x: TensorSpec) -> tuple[int, ...]:
        outputs = {line.dimension: line.outputs for line in self.lines}
        return tuple(outputs.get(i, size) for i, size in enumerate(x.shape))

    def _order(self, x: TensorSpec) -> list[int]:
        order, channel = slowest_first(x), self.channel_dimension
        if all(x.shape[line.dimension] > 1 for line in self.lines):
            return order
        moving = [i for i in order if x.shape[i] > 1 and (i or not channel)]
        is_inner = moving[-1] == channel if len(moving) > 1 else self.is_channels_last
        return sorted(range(x.ndim), key=lambda i: is_inner and i == channel)

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x = cast(TensorSpec, inputs[0])
        y = out or TensorSpec.dense(self.shape(x), self.dtype, self._order(x))
        real = arithmetic_type(y.dtype, x.dtype, is_chosen=out is None)
        axes = bytes(CHANNEL if i == self.channel_dimension else BATCH for i in range(x.ndim))
        return Inferred((y,), MoveProblem("resize", prod(y.shape) or 1, real), axes, y.is_empty)


def scaled(size: int, scale: float, is_single: bool) -> int:
    """``floor(size * scale)``, rounded first to float32 or float64. It pins the size unless that is exact."""
    if not 0 < scale < inf:
        raise ValueError(f"a scale must be positive and finite, got {scale}")
    numerator, denominator = float(scale).as_integer_ratio()
    if max(numerator, denominator) <= 1 << 10:
        return size * numerator // denominator
    if not (product := int(size) * scale) < 1 << 62:
        raise MemoryError(f"cannot allocate a result with {product:.3g} cells along an axis")
    return floor(np.float32(product) if is_single else product)


def add_resize(graph: Graph, op: Resize, x: Value, post: Post = (), out: Value | None = None) -> Value:
    shape, later_axes = op.shape(x.spec), len(x.shape) - 1 - op.channel_dimension
    if not op.lines:
        return apply(graph, Elementwise(op.dtype, op.workers), x, post, later_axes, out)
    if x.spec.is_empty and 0 not in shape:
        raise ValueError(f"cannot resize the empty shape {x.shape} to {shape}")
    if out is not None:
        out.spec.check_out(shape)
    if len(op.lines) > MOST_AXES:
        held = np.dtype(arithmetic_type(op.dtype, x.dtype)) if op.lines[0].rounding is None else x.dtype
        x = add_resize(graph, op._replace(lines=op.lines[:-MOST_AXES], dtype=held), x)
        op = op._replace(lines=op.lines[-MOST_AXES:])
    node = graph.add(op, x, post=post, out=out)
    (y,) = node.outputs
    check_post(post, y, op.channel_dimension)
    if could_round(x.dtype, y.dtype) and (post or x.dtype != y.dtype or op.lines[0].rounding is None):
        graph.add_host(check_exact, x, y.dtype.name, 1, 0, node.post, before=node)
    return y


def resize(
    graph: Graph,
    x: Value,
    sizes: Sequence[int] | None,
    scales: Sequence[float] | None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    nearest: str = "round_prefer_floor",
    post: Post = (),
    out: Value | None = None,
    workers: object = None,
) -> Value:
    """ONNX's Resize, with a size or a scale for each dimension. The result has x's type.

    With both, `sizes` is the shape and `scales` places the cells. `nearest` may also be "simple", the
    rule before opset 11: floor, or ceil along an axis that shrinks. Ties fall as in ONNX Runtime.
    """
    checks.choice("mode", mode, MODES)
    checks.choice("coordinates", coordinates, COORDINATES)
    checks.choice("nearest", nearest, [*ROUNDINGS, "simple"])
    given, ndim = [each for each in (sizes, scales) if each is not None], len(x.shape)
    if not given or any(len(each) != ndim for each in given):
        raise ValueError(f"resize needs a size or a scale for each dimension of shape {x.shape}")
    factors = [None] * ndim if scales is None else [float(np.float32(scale)) for scale in scales]
    lines = []
    for i, (size, scale) in enumerate(zip(x.shape, factors, strict=True)):
        outputs = scaled(size, cast(float, scale), True) if sizes is None else sizes[i]
        if outputs < 0 or not (scale is None or 0 < scale < inf):
            raise ValueError(f"resize needs positive scales and no negative size, got {scales} and {sizes}")
        if outputs != size or scale not in (None, 1):
            rounding = nearest
            if nearest == "simple":
                rounding = "ceil" if (outputs < size if scale is None else scale < 1) else "floor"
            lines.append(Line(i, outputs, scale, rounding if mode == "nearest" else None))
    op = Resize(tuple(lines), coordinates, True, x.dtype, int(ndim > 1), True, workers)
    return add_resize(graph, op, x, post, out) if lines or post or out else x
