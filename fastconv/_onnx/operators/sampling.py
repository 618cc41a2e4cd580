"""Operators of detectors and of signal processing, in NumPy. ONNX's evaluator is slow or wrong on them."""

from itertools import product
from math import prod
from typing import Any

import numpy as np

from fastconv._core.dtypes import FLOAT32, INT64, Array
from fastconv._onnx.files import dtype_of
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.resize import cubic_weights
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor

#: The cells that each mode reads, counted from the one at or below the point.
_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_COSINES = {
    "HannWindow": (0.5, 0.5),
    "HammingWindow": (25 / 46, 21 / 46),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


def _refuses(node: Node) -> str | None:
    mode, padding = node.attributes["mode"], node.attributes["padding_mode"]
    is_known = mode.removeprefix("bi") in _TAPS and padding in ("zeros", "border", "reflection")
    return None if is_known else f"mode={mode!r}, padding_mode={padding!r}"


def _reflected(at: Array, low: float, high: float) -> Any:
    span = high - low
    return low + span - abs((at - low) % (2 * span) - span) if span else np.zeros_like(at)


@operator("GridSample", refuses=_refuses)
def grid_sample(
    c: Context, x: Tensor, grid: Tensor, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    rank, mode = len(x.shape) - 2, mode.removeprefix("bi")
    if len(grid.shape) != rank + 2 or grid.shape[-1] != rank or grid.shape[0] != x.shape[0]:
        raise ValueError(f"a grid of shape {grid.shape} does not fit X of shape {x.shape}")

    def taps_along(points: Array, size: int) -> list[tuple[Array, Array]]:
        """The cell and the weight of each tap."""
        at = (points + 1) / 2 * (size - 1) if align_corners else ((points + 1) * size - 1) / 2
        edges = (0, size - 1) if align_corners else (-0.5, size - 0.5)
        if mode != "cubic" and padding_mode != "zeros":
            at = np.clip(_reflected(at, *edges) if padding_mode == "reflection" else at, 0, size - 1)
        taps = []
        for tap in _TAPS[mode]:
            cell = np.rint(at) if mode == "nearest" else np.floor(at) + tap
            distance = abs(cell - at) * (mode != "nearest")
            weight = cubic_weights(distance, -0.75) if mode == "cubic" else 1 - distance
            if padding_mode == "zeros":
                weight = np.where((cell < 0) | (cell >= size), 0, weight)
            cell = _reflected(cell, *edges) if padding_mode == "reflection" else cell
            taps.append((np.nan_to_num(cell).clip(0, size - 1).astype(INT64), weight))
        return taps

    def sampled(a: Array, points: Array) -> Any:
        points = points.astype(np.result_type(points, FLOAT32))
        axes = [taps_along(points[..., -1 - i], size) for i, size in enumerate(a.shape[2:])]
        cells, samples = np.moveaxis(a, 1, -1), np.arange(len(a)).reshape(-1, *[1] * rank)
        y: Any = 0
        for taps in product(*axes):
            weight = prod(weight for _, weight in taps)[..., None]  # type: ignore[index]
            found = np.where(weight == 0, 0, cells[(samples, *(cell for cell, _ in taps))])
            y = found if mode == "nearest" else y + found * weight
        return np.moveaxis(y, -1, 1)

    return c.host(sampled, [x, grid], ((*x.shape[:2], *grid.shape[1:-1]), x.dtype))


@operator("NonMaxSuppression", needs_arrays=True)
def suppress(c: Context, boxes: Array, scores: Array, *limits: Array | None, center_point_box: int) -> Tensor:
    given = zip((*limits, None, None, None), (0, 0.0, None), strict=False)
    most, overlap, least = (default if a is None or not a.size else a.item() for a, default in given)
    if boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas, chosen = (highs - lows).prod(-1), []
    for sample, kind in np.ndindex(scores.shape[:2]):
        own, low, high, area = scores[sample, kind], lows[sample], highs[sample], areas[sample]
        left = np.arange(len(own)) if least is None else np.flatnonzero(own > least)
        left = left[np.argsort(-own[left], kind="stable")]
        for _ in range(int(most or 0)):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((sample, kind, best))
            shared = (np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])).clip(0).prod(-1)
            with np.errstate(all="ignore"):
                left = left[~(shared / (area[best] + area[left] - shared) > overlap)]
    return np.array(chosen, INT64).reshape(-1, 3)


@operator(*_COSINES, steering=slice(1))
def cosine_window(c: Context, size: Tensor, output_datatype: int, periodic: int, **factors: float) -> Tensor:
    (count,), terms = c.ints(size), (factors["alpha"], factors["beta"]) if factors else _COSINES[c.node.op]
    if count < 0:
        raise ValueError(f"size is {count}")

    def window() -> Any:
        angles = np.arange(count) * (2 * np.pi) / (count if periodic else count - 1)
        return sum(term * (-1) ** k * np.cos(k * angles) for k, term in enumerate(terms))

    return c.host(window, [], ((count,), dtype_of(output_datatype)))
