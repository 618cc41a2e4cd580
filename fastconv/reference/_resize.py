"""Resizing, one axis at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arrays import Array, Layout, as_real, check_whole, deliver, result_type
from ._integers import rounded
from ._post import Post, PostOps
from ._window import PerAxis


def _nearest(x: Array, count: int, spacing: float) -> Array:
    """Along the last axis. PyTorch finds the cells in float32, which decides ties."""
    real: Any = np.float32 if max(count, x.shape[-1]) <= 2**23 else np.float64
    cells = (np.arange(count, dtype=real) * real(spacing)).astype(np.intp)
    return x[..., np.minimum(cells, x.shape[-1] - 1)]


def _linear(x: Array, count: int, scale: float, align_corners: bool) -> Array:
    last, outputs = x.shape[-1] - 1, np.arange(count)
    at = np.clip(
        outputs * last / max(1, count - 1) if align_corners else (outputs + 0.5) / scale - 0.5, 0, last
    )
    low, high, weight = x[..., np.floor(at).astype(np.intp)], x[..., np.ceil(at).astype(np.intp)], at % 1
    with np.errstate(all="ignore"):
        return np.where(weight == 0, low, low * (1 - weight) + high * weight)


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
    """The twin of `fastconv.resize`.

    Examples
    --------
    >>> from fastconv import reference
    >>> reference.resize([[[0.0, 4]]], 4, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    if (size is None) == (scale is None):
        raise ValueError("resize takes either size or scale")
    if mode not in ("nearest", "linear") or (align_corners and mode == "nearest"):
        raise ValueError(f"mode must be 'linear', or 'nearest' without align_corners, got {mode!r}")
    x, given = as_real(x, "x"), np.asarray(scale if size is None else size)
    rank = given.size if given.ndim else x.ndim - 2
    if not 1 <= rank <= 3:
        raise ValueError(f"resize takes 1 to 3 spatial axes, got x of shape {x.shape} and {given}")
    layout = Layout.of(x, "x", rank, channels_last)
    planes = layout.to_planes(x)
    for axis, wanted in enumerate(np.broadcast_to(given, rank).tolist(), 2):
        line, cells = np.moveaxis(planes, axis, -1), planes.shape[axis]
        count = int(cells * wanted) if size is None else wanted
        if min(count, cells) < 1:
            raise ValueError(f"cannot resize {cells} cells to {count}")
        if count != cells and mode == "nearest":
            line = _nearest(line, count, 1 / wanted if size is None else cells / count)
        elif count != cells:
            line = _linear(line, count, wanted if size is None else count / cells, align_corners)
        planes = np.moveaxis(line, -1, axis)
    y = layout.from_planes(planes)
    ops = PostOps(post, y.shape, layout.channel_axis())
    if ops.quantize is not None:
        return rounded(ops(y), ops.quantize, x, out)
    y, result = ops(y), result_type(x, dtype=dtype, out=out)
    check_whole(y, result, x)
    return deliver(y, result, x, out)
