"""`resize`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import explainable
from fastconv._api.inputs import as_array
from fastconv._api.nn.calls import run
from fastconv._api.post import Post
from fastconv._api.traced_vjp import differentiable
from fastconv._api.tracing.sizes import TracedSize
from fastconv._core import checks
from fastconv._core.dtypes import Array, result_type
from fastconv._core.problem import TOO_MANY_ELEMENTS
from fastconv._core.sizes import Size
from fastconv._graph.graph import Graph
from fastconv._graph.ops.axes import AxisMap
from fastconv._graph.ops.resize import MODES, Line, Resize, add_resize, scaled
from fastconv._graph.ops.window import PerAxis, is_sequence
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled


def _checked_scale(scale: object) -> float:
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"scale must be a number, or one per spatial axis, got {checks.shown(scale)}")
    return float(scale)


def _build(
    graph: Graph,
    x: Value,
    size: Sequence[int] | None,
    post: Any,
    is_shared: bool,
    scale: Any,
    mode: str,
    align_corners: bool,
    channels_last: bool,
    dtype: Any,
    workers: object,
) -> Value:
    """`is_shared`: whether one size or scale stands for every axis."""
    is_linear = checks.choice("mode", mode, MODES) == "linear"
    if checks.flag("align_corners", align_corners) and not is_linear:
        raise ValueError("align_corners applies only to mode='linear'")
    if (size is None) == (scale is None):
        raise ValueError("resize takes either size or scale")
    given: Sequence[Any] = (
        size if size is not None else [_checked_scale(own) for own in ([scale] if is_shared else scale)]
    )
    rank, source = (
        len(x.shape) - 2 if is_shared else len(given),
        f"{'size' if scale is None else 'scale'} {given}",
    )
    if not 1 <= rank <= 3:
        raise ValueError(
            f"resize takes 1 to 3 spatial axes, got x of shape {x.shape} and {source}; "
            "with one number for all axes, x must have both N and C"
        )
    axes = AxisMap.of("x", x.shape, rank, checks.flag("channels_last", channels_last), source)
    lines = []
    for axis in range(rank):
        dimension, wanted = axes.has_batch + (not channels_last) + axis, given[0 if is_shared else axis]
        outputs = wanted if scale is None else scaled(x.shape[dimension], wanted, False)
        if outputs < 1:
            raise ValueError(f"{source} leaves no cell of x, whose shape is {x.shape}")
        if outputs != x.shape[dimension]:
            lines.append(
                Line(dimension, outputs, None if scale is None else wanted, None if is_linear else "floor")
            )
    coordinates = "align_corners" if align_corners else "half_pixel" if is_linear else "torch_nearest"
    result = result_type(dtype, None if graph.out is None else graph.out.dtype, x.dtype)
    op = Resize(
        tuple(lines), coordinates, not is_linear, result, axes.channel_dimension, channels_last, workers
    )
    return add_resize(graph, op, x, post, graph.out)


_resize = compiled(_build)


def _checked_size(size: Any) -> int:
    if type(size) is TracedSize and 0 < cast(int, size) < TOO_MANY_ELEMENTS:
        return cast(int, size)
    if type(size) is not Size and not (type(size) is int and 0 < size < TOO_MANY_ELEMENTS):
        size = checks.integer("size", size, 1)
        if size >= TOO_MANY_ELEMENTS:
            raise MemoryError(f"cannot allocate a result with {size} cells along an axis")
    return size  # type: ignore[no-any-return]


@explainable
def resize(
    x: ArrayLike,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    channels_last: bool = False,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """Resize the spatial axes, as ``torch.nn.functional.interpolate`` does.

    Parameters
    ----------
    x : array_like
        ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with `channels_last`, with 1 to 3 spatial axes.
        Any strides and any real type. With one size or scale per axis, ``N`` may be left out.
    size : int or one per spatial axis, optional
        The result's. Pass either this or `scale`.
    scale : float or one per spatial axis, optional
        An axis of ``n`` elements gets ``floor(n * scale)``, which lie ``1 / scale`` apart.
    mode : {"nearest", "linear"}
        ``"nearest"`` takes element ``floor(i / scale)`` for output ``i``. ``"linear"`` blends the two
        around ``(i + 0.5) / scale - 0.5`` along each axis, so it is also bilinear and trilinear.
    align_corners : bool
        For ``"linear"``: put the first and the last output on the first and the last element.
    channels_last, post, dtype, out, workers
        As for `conv`.

    Returns
    -------
    ndarray
        In the memory order of `x`. Its type is `dtype`, else that of `out`, else that of `x`, or float64
        for integers.

    Notes
    -----
    Nothing is smoothed before an axis shrinks. An axis that keeps its length is left as it is.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.resize([[[0.0, 4]]], scale=2)
    array([[[0., 0., 4., 4.]]])
    >>> fc.resize([[[0.0, 4]]], 4, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    given: Any = scale if size is None else size
    is_shared = not is_sequence(given)
    sizes = None if size is None else Shape(map(_checked_size, [given] if is_shared else given))
    options = {
        "is_shared": is_shared,
        "scale": scale,
        "mode": mode,
        "align_corners": align_corners,
        "channels_last": channels_last,
        "dtype": dtype,
        "workers": workers,
    }
    return run(_resize, (as_array("x", x), sizes), post, out, options)


differentiable(resize, "x")
