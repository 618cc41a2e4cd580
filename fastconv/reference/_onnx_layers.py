"""ONNX's operators that compute. The interpreter rounds their results to the type of the first input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import _conv, _pool
from ._onnx_tensors import flatten


def _wide(x: Any) -> Any:
    return x.astype(np.float64) if x.dtype.kind not in "iub" else x


def _needs(condition: Any, what: str) -> None:
    if not condition:
        raise NotImplementedError(f"the reference lacks {what}")


def _padding(
    pads: Any, auto_pad: str, x: Any = None, kernel: Any = (), strides: Any = 1, dilations: Any = 1
) -> Any:
    if auto_pad.startswith("SAME"):
        sizes, spans = np.array(x.shape[2:]), (np.array(kernel) - 1) * dilations + 1
        missing = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = (missing + (auto_pad == "SAME_LOWER")) // 2
        pads = [*before, *(missing - before)]
    return 0 if pads is None else [tuple(pair) for pair in np.reshape(pads, (2, -1)).T.tolist()]


def _per_channel(vector: Any, x: Any) -> Any:
    return _wide(vector).reshape(-1, *[1] * (x.ndim - 2))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-_wide(x)))


def _erf(x: Any) -> Any:
    from scipy.special import erf

    return erf(_wide(x))


def gelu(x: Any, *, approximate: str = "none") -> Any:
    x = _wide(x)
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / np.sqrt(2)))


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def conv(
    x: Any, w: Any, bias: Any = None, *, kernel_shape: Any = None, strides: Any = 1, dilations: Any = 1,
    pads: Any = None, auto_pad: str = "NOTSET", group: int = 1,
) -> Any:  # fmt: skip
    padding = _padding(pads, auto_pad, x, w.shape[2:], strides, dilations)
    return _conv.conv(x, w, bias, stride=strides, padding=padding, dilation=dilations, groups=group)


def conv_transpose(
    x: Any, w: Any, bias: Any = None, *, kernel_shape: Any = None, strides: Any = 1, dilations: Any = 1,
    pads: Any = None, auto_pad: str = "NOTSET", group: int = 1, output_padding: Any = 0,
) -> Any:  # fmt: skip
    _needs(not auto_pad.startswith("SAME"), "auto_pad in ConvTranspose")
    options = {"stride": strides, "dilation": dilations, "output_padding": output_padding}
    return _conv.conv_transpose(x, w, bias, padding=_padding(pads, auto_pad), groups=group, **options)


def max_pool(
    x: Any, *, kernel_shape: Any, strides: Any = 1, dilations: Any = 1, pads: Any = None,
    auto_pad: str = "NOTSET", ceil_mode: int = 0, storage_order: int = 0,
) -> Any:  # fmt: skip
    padding = _padding(pads, auto_pad, x, kernel_shape, strides, dilations)
    options = {"stride": strides, "dilation": dilations, "padding": padding}
    return _pool.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **options)


def average_pool(
    x: Any, *, kernel_shape: Any, strides: Any = 1, dilations: Any = 1, pads: Any = None,
    auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
) -> Any:  # fmt: skip
    _needs(np.all(np.equal(dilations, 1)), "dilations in AveragePool")
    padding = _padding(pads, auto_pad, x, kernel_shape, strides)
    options = {"stride": strides, "padding": padding, "ceil_mode": bool(ceil_mode)}
    return _pool.avg_pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **options)


def _standardized(x: Any, axes: Any, epsilon: float) -> Any:
    x, axes = _wide(x), tuple(axes)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, var: Any, *, epsilon: float = 1e-5, momentum: float = 0.9,
    spatial: int = 1, training_mode: int = 0,
) -> Any:  # fmt: skip
    _needs(spatial and not training_mode, "BatchNormalization other than by stored statistics of channels")
    scale, bias, mean, var = (_per_channel(vector, x) for vector in (scale, bias, mean, var))
    return (x - mean) / np.sqrt(var + epsilon) * scale + bias


def instance_norm(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return _standardized(x, range(2, x.ndim), epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


def layer_norm(
    x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return _standardized(x, range(axis % x.ndim, x.ndim), epsilon) * scale + (0 if bias is None else bias)


def log_softmax(x: Any, *, opset: int, axis: int | None = None) -> Any:
    """Before opset 13 it is over all the axes from `axis` on."""
    if opset < 13:
        return log_softmax(flatten(x, axis=1 if axis is None else axis), opset=13).reshape(x.shape)
    axis = -1 if axis is None else axis
    shifted = _wide(x) - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    return alpha * _wide(a.T if transA else a) @ (b.T if transB else b) + (0 if c is None else beta * c)


def reduce(
    function: Any, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if axes is None or not len(axes):
        axes = () if noop_with_empty_axes else range(x.ndim)
    return function(_wide(x), axis=tuple(axes), keepdims=bool(keepdims))


def _sum_square(x: Any, **options: Any) -> Any:
    return np.sum(x * x, **options)


def resize(
    x: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *, opset: int, mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel", nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0,
) -> Any:  # fmt: skip
    """Opset 10 has the scales second, and no choice of coordinates."""
    coordinates = coordinate_transformation_mode
    if opset < 11:
        scales, coordinates, nearest_mode = roi, "asymmetric", "floor"
        _needs(mode != "nearest" or min(scales) >= 1, "shrinking by Resize before opset 11")
    _needs(mode in ("nearest", "linear"), f"Resize in mode {mode}")
    if sizes is None:
        sizes = (np.float32(x.shape) * scales).astype(int)
    else:
        scales = sizes / np.array(x.shape)
    y = _wide(x)
    for axis, (old, new, scale) in enumerate(zip(x.shape, sizes, scales, strict=True)):
        if scale == 1:
            continue
        cells = np.arange(new)
        places = {
            "half_pixel": (cells + 0.5) / scale - 0.5,
            "pytorch_half_pixel": ((cells + 0.5) / scale - 0.5) * (new > 1),
            "align_corners": cells * (old - 1) / max(new - 1, 1),
            "asymmetric": cells / scale,
        }.get(coordinates)
        _needs(places is not None, f"Resize with {coordinates} coordinates")
        places = np.clip(np.asarray(places).round(9), 0, old - 1)
        low, high = np.floor(places), np.ceil(places)
        if mode == "linear":
            share = (places - low).reshape(-1, *[1] * (x.ndim - 1 - axis))
            y = y.take(low.astype(int), axis) * (1 - share) + y.take(high.astype(int), axis) * share
        else:
            halves = {
                "round_prefer_floor": np.ceil(places - 0.5),
                "round_prefer_ceil": np.floor(places + 0.5),
            }
            y = y.take({"floor": low, "ceil": high, **halves}[nearest_mode].astype(int), axis)
    return y


def _recur(
    cell: Any, x: Any, w: Any, r: Any, bias: Any, lengths: Any, states: Any, direction: str
) -> list[Any]:
    """Y and the last states. `cell` takes the input's share of the gates, R, R's bias, and the states."""
    _needs(lengths is None or np.all(lengths == len(x)), "sequences of uneven lengths")
    y = np.zeros((len(x), len(w), x.shape[1], r.shape[2]))
    last = [np.zeros(y.shape[1:]) if state is None else _wide(state) for state in states]
    for i in range(len(w)):
        w_bias, r_bias = np.zeros((2, w.shape[1])) if bias is None else np.split(bias[i], 2)
        for step in range(len(x))[:: -1 if i or direction == "reverse" else 1]:
            new = cell(_wide(x[step]) @ w[i].T + w_bias, r[i], r_bias, *(state[i] for state in last))
            y[step, i] = new[0]
            for state, value in zip(last, new, strict=True):
                state[i] = value
    return [y, *last]


def lstm(
    x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, c: Any = None, *,
    hidden_size: int = 0, direction: str = "forward",
) -> list[Any]:  # fmt: skip
    def cell(gates: Any, r: Any, r_bias: Any, h: Any, c: Any) -> Any:
        enter, leave, forget, new = np.split(gates + h @ r.T + r_bias, 4, axis=1)
        c = _sigmoid(forget) * c + _sigmoid(enter) * np.tanh(new)
        return _sigmoid(leave) * np.tanh(c), c

    return _recur(cell, x, w, r, bias, lengths, (h, c), direction)


def gru(
    x: Any, w: Any, r: Any, bias: Any = None, lengths: Any = None, h: Any = None, *,
    hidden_size: int = 0, direction: str = "forward", linear_before_reset: int = 0,
) -> list[Any]:  # fmt: skip
    def cell(gates: Any, r: Any, r_bias: Any, h: Any) -> Any:
        given, own = np.split(gates, 3, axis=1), np.split(h @ r.T + r_bias, 3, axis=1)
        keep, reset = _sigmoid(given[0] + own[0]), _sigmoid(given[1] + own[1])
        late = reset * own[2] if linear_before_reset else np.split((reset * h) @ r.T + r_bias, 3, axis=1)[2]
        return ((1 - keep) * np.tanh(given[2] + late) + keep * h,)

    return _recur(cell, x, w, r, bias, lengths, (h,), direction)


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda x: function(_wide(x))


LAYERS: dict[str, Callable[..., Any]] = {
    **{
        name: _unary(getattr(np, name.lower()))
        for name in ("Abs", "Ceil", "Exp", "Floor", "Log", "Sqrt", "Tanh")
    },
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Clip": clip,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Elu": lambda x, *, alpha=1: np.where(x < 0, alpha * np.expm1(_wide(x)), x),
    "Erf": _erf,
    "GRU": gru,
    "Gelu": gelu,
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: reduce(np.mean, x, range(2, x.ndim)),
    "GlobalMaxPool": lambda x: reduce(np.max, x, range(2, x.ndim)),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: np.clip(alpha * _wide(x) + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(_wide(x) / 6 + 0.5, 0, 1),
    "InstanceNormalization": instance_norm,
    "LSTM": lstm,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, alpha * _wide(x), x),
    "LogSoftmax": log_softmax,
    "MatMul": lambda a, b: _wide(a) @ b,
    "MaxPool": max_pool,
    "Neg": _unary(np.negative),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "Pow": lambda x, exponent: _wide(x) ** exponent,
    "Reciprocal": lambda x: 1 / x,
    "ReduceL2": partial(reduce, lambda x, **options: np.sqrt(_sum_square(x, **options))),
    "ReduceMax": partial(reduce, np.max),
    "ReduceMean": partial(reduce, np.mean),
    "ReduceMin": partial(reduce, np.min),
    "ReduceProd": partial(reduce, np.prod),
    "ReduceSum": partial(reduce, np.sum),
    "ReduceSumSquare": partial(reduce, _sum_square),
    "Relu": lambda x: np.maximum(x, 0),
    "Resize": resize,
    "Sigmoid": _sigmoid,
    "Softmax": lambda x, *, opset, axis=None: np.exp(log_softmax(x, opset=opset, axis=axis)),
    "Softplus": lambda x: np.logaddexp(0, _wide(x)),
}
