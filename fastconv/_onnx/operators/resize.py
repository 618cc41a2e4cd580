"""Resize and Upsample."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core.dtypes import Array, is_float
from fastconv._graph.ops import resize as kernels
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor

_CROP = "tf_crop_and_resize"
_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", _CROP),
)
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CHOICES = {
    "mode": ("nearest", "linear", "bilinear", "cubic"),
    "coordinate_transformation_mode": _COORDINATES,
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}


def _refuses(node: Node) -> str | None:
    attributes = node.attributes
    wrong = (key for key, known in _CHOICES.items() if attributes.get(key, known[0]) not in known)
    return next((f"{key}={attributes[key]!r}" for key in wrong), None)


def _is_given(tensor: Tensor) -> bool:
    return tensor is not None and 0 not in tensor.shape


@operator("Upsample", steering=slice(1, 2), folds=False, refuses=_refuses)
def upsample(c: Context, x: Tensor, scales: Tensor, mode: str) -> Tensor:
    """Also Resize as opset 10 has it."""
    factors, mode = c.array(scales).tolist(), mode.removeprefix("bi")
    return kernels.resize(c.graph, c.value(x), None, factors, mode, "asymmetric", "simple", workers=c.workers)


@operator("Resize", steering=slice(1, None), folds=False, refuses=_refuses)
def resize(
    c: Context, x: Tensor, roi: Tensor = None, scales: Tensor = None, sizes: Tensor = None, **given: Any
) -> Tensor:
    if c.node.version < 11:
        return upsample(c, x, roi, given["mode"])
    if _is_given(scales) == _is_given(sizes):
        raise ValueError("it needs either scales or sizes")
    ndim, mode, coordinates = len(x.shape), given["mode"], given["coordinate_transformation_mode"]
    axes, policy = (
        c.axes(given.get("axes", range(ndim)), ndim),
        given.get("keep_aspect_ratio_policy", "stretch"),
    )

    def on_axes(values: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
        if len(values) != len(axes):
            raise ValueError(f"it needs a value for each of {len(axes)} axes, got {values}")
        own = dict(zip(axes, values, strict=True))
        return [own.get(i, default) for i, default in enumerate(defaults)]

    factors = None
    if _is_given(scales):
        factors = on_axes(c.array(scales).tolist(), [1.0] * ndim)
        outputs = [kernels.scaled(size, factor, True) for size, factor in zip(x.shape, factors, strict=True)]
    else:
        outputs = on_axes(c.sizes(sizes), x.shape)
    if factors is None and policy != "stretch":
        factor = (min if policy == "not_larger" else max)(int(outputs[i]) / int(x.shape[i]) for i in axes)
        factors = on_axes([factor] * len(axes), [1.0] * ndim)
        outputs = on_axes([int(factor * int(x.shape[i]) + 0.5) for i in axes], x.shape)
    if mode != "cubic" and coordinates != _CROP and not (given.get("antialias") and mode != "nearest"):
        form = mode, coordinates, given["nearest_mode"]
        if mode == "nearest" or is_float(x.dtype):
            return kernels.resize(c.graph, c.value(x), outputs, factors, *form, workers=c.workers)
    if coordinates == _CROP and not _is_given(roi):
        raise ValueError(f"{_CROP} needs roi")

    def resized(a: Array, like: Array, box: Array | None) -> Any:
        bounds = [(0, 1)] * ndim if box is None else on_axes(box.reshape(2, -1).T.tolist(), [(0, 1)] * ndim)
        y, outside = a if mode == "nearest" else a.astype(np.result_type(a, np.float32)), np.False_
        for axis, (size, count) in enumerate(zip(a.shape, like.shape, strict=True)):
            if count != size or tuple(bounds[axis]) != (0, 1) or (factors and factors[axis] != 1):
                scale = factors[axis] if factors else count / size
                at = _coordinates(coordinates, size, count, scale, *bounds[axis])
                y = _interpolated(y, axis, at, scale, given)
                outside = outside | ((at < 0) | (at > size - 1)).reshape(-1, *[1] * (ndim - 1 - axis))
        if a.dtype.kind in "iu" and mode != "nearest":
            y = np.clip(np.rint(y), np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)
        return y if box is None else np.where(outside, given["extrapolation_value"], y)

    like = c.expanded(np.zeros((), bool), outputs)
    return c.host(resized, [x, like, roi if coordinates == _CROP else None], (outputs, x.dtype))


def _coordinates(name: str, size: int, count: int, scale: float, start: float, end: float) -> Any:
    """Where each output lies in the input."""
    i = np.arange(count, dtype=np.float64)
    if name == _CROP:
        return (size - 1) * (start + (end - start) * (i / (count - 1) if count > 1 else i + 0.5))
    if name == "align_corners" or (name == "pytorch_half_pixel" and count == 1):
        return i * (size - 1) / max(count - 1, 1)
    if name in ("asymmetric", "tf_half_pixel_for_nn"):
        return (i if name == "asymmetric" else i + 0.5) / scale
    return (i + 0.5) / scale - 0.5 + ((size - count / scale) / 2 if name == "half_pixel_symmetric" else 0)


def cubic_weights(d: Array, a: float) -> Array:
    """Keys's kernel, at distances."""
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))


def _interpolated(x: Array, axis: int, at: Array, scale: float, given: dict[str, Any]) -> Any:
    size, is_cubic = x.shape[axis], given["mode"] == "cubic"
    if given["mode"] == "nearest":
        return np.take(x, _ROUNDINGS[given["nearest_mode"]](at).astype(np.int64), axis, mode="clip")
    shrink = min(scale, 1) if given.get("antialias") else 1
    reach = int(np.ceil((1 + is_cubic) / shrink))
    cells = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = abs(cells - at) * shrink
    weights = cubic_weights(d, given["cubic_coeff_a"]) if is_cubic else np.maximum(1 - d, 0)
    if given["exclude_outside"]:
        weights *= (cells >= 0) & (cells < size)
    weights = (weights / weights.sum(0)).astype(x.dtype).reshape(*cells.shape, *[1] * (x.ndim - 1 - axis))
    return sum(x.take(own, axis, mode="clip") * share for own, share in zip(cells, weights, strict=True))
