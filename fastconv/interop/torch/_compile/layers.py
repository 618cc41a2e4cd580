"""The rules of convolutions, products, norms, pools and recurrent layers."""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import fastconv as fc
from fastconv.interop.torch._compile.dynamo import recurrence
from fastconv.interop.torch._compile.table import Kind, listed, per_axis, require, translates
from fastconv.interop.torch._layer import Options
from fastconv.interop.torch._operators import convolution
from fastconv.interop.torch._recurrent import MODES, Form


@translates(Kind.LAYER, convolution, has_weights=True)
def _convolution(x: Any, w: Any, bias: Any, options: Any) -> Any:
    layer = Options(*options).layer(tuple(map(int, w.shape)))
    require(layer, "these options")
    assert layer
    return (fc.conv if layer.output_padding is None else fc.conv_transpose)(x, w, bias, **layer.keywords())


def _conv(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    extra: Any = None,
) -> Any:
    def plain(given: Any) -> Any:
        return given if given is None or isinstance(given, str) else tuple(map(int, per_axis(given, rank)))

    options = rank, plain(stride), plain(padding), plain(dilation), int(groups), "zeros", None, plain(extra)
    return _convolution(input, weight, bias, options)


def _conv_transpose(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    return _conv(rank, input, weight, bias, stride, padding, dilation, groups, extra=output_padding)


@translates(Kind.LAYER, functional.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return fc.linear(input, weight, bias)


translates(Kind.LAYER, operator.matmul, torch.matmul, torch.mm, torch.bmm, "matmul", "mm", "bmm")(
    lambda input, other: fc.matmul(input, other)
)


@translates(Kind.LAYER, recurrence, has_weights=True)
def _recurrence(x: Any, given: Any, weights: Any, packing: Any, fields: Any) -> Any:
    form, is_single = Form(*fields), x.ndim == 2
    require(packing[0] is None, "packed sequences")
    require(not form.dropout or form.layers == 1, "dropout, which draws from PyTorch's generator")
    function, options, _ = MODES[form.mode]
    if is_single:
        x, given = x[:, None], [part[:, None] for part in given]
    state = None if not given else tuple(given) if form.mode == "LSTM" else given[0]
    named = dict(zip(form.shapes(), weights, strict=True))
    y, state = function(x, named, state, batch_first=form.batch_first and not is_single, **options)
    results = [y, *state] if form.mode == "LSTM" else [y, state]
    return [part[:, 0] for part in results] if is_single else results


@translates(Kind.LAYER, functional.batch_norm, has_weights=True)
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    options: dict[str, Any] = {"training": True, "momentum": momentum} if training else {}
    return fc.batch_norm(input, running_mean, running_var, weight, bias, eps=eps, **options)


@translates(Kind.LAYER, functional.layer_norm)
def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return fc.layer_norm(input, weight, bias, axis=tuple(range(-len(normalized_shape), 0)), eps=eps)


@translates(Kind.LAYER, functional.group_norm)
def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return fc.group_norm(input, int(num_groups), weight, bias, eps=eps)


@translates(Kind.LAYER, functional.instance_norm)
def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    require(running_mean is None and running_var is None and use_input_stats, "running statistics here")
    return _group_norm(input, input.shape[1], weight, bias, eps)


def _softmax(function: Any, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    require(dim is not None, "an implicit dim")
    return function(input, dim)


for _name in ("softmax", "log_softmax"):
    translates(Kind.PLAIN, _name, getattr(torch, _name), getattr(functional, _name))(
        partial(_softmax, getattr(fc, _name))
    )


def _window(rank: int, size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    given = {"size": size, "stride": stride or size, "padding": padding}
    return {name: tuple(map(int, per_axis(value, rank))) for name, value in given.items()}


def _max_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    require(not return_indices, "return_indices")
    window = _window(rank, kernel_size, stride, padding)
    return fc.max_pool(input, dilation=per_axis(dilation, rank), ceil_mode=ceil_mode, **window)


def _avg_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    require(divisor_override is None, "divisor_override")
    window = _window(rank, kernel_size, stride, padding)
    return fc.avg_pool(input, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)


def _adaptive_avg_pool(rank: int, input: Any, output_size: Any) -> Any:
    counts, y = per_axis(output_size, rank), input
    if whole := tuple(axis for axis, count in enumerate(counts, -rank) if count == 1):
        y = y.mean(whole, keepdims=True)
    for axis, count in enumerate(counts, -rank):
        if count is None or count == (size := y.shape[axis]):
            continue
        if size % count == 0:
            y = fc.avg_pool(y, tuple(int(size // count) if i == axis else 1 for i in range(-rank, 0)))
        else:
            cells = [slice(i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)]
            parts = [y[(..., own, *[slice(None)] * (-1 - axis))] for own in cells]
            y = np.concatenate([part.mean(axis, keepdims=True) for part in parts], axis)
    return y


for _rank in (1, 2, 3):
    for _name, _rule in (("conv", _conv), ("conv_transpose", _conv_transpose)):
        translates(Kind.LAYER, getattr(functional, f"{_name}{_rank}d"), has_weights=True)(
            partial(_rule, _rank)
        )
    translates(Kind.LAYER, getattr(functional, f"max_pool{_rank}d"))(partial(_max_pool, _rank))
    translates(Kind.LAYER, getattr(functional, f"avg_pool{_rank}d"))(partial(_avg_pool, _rank))
    translates(Kind.PLAIN, getattr(functional, f"adaptive_avg_pool{_rank}d"))(
        partial(_adaptive_avg_pool, _rank)
    )


def _is_unambiguous(size: int, outputs: int, scale: float | None, is_double: bool) -> bool:
    """Whether PyTorch's kernels agree on the nearest cells. It picks one by rank, layout and size.

    Some ignore the scale of an axis that keeps or doubles its length, and some locate cells in float64.
    """
    if scale in (1, 2) or (scale is None and not is_double):
        return True
    if outputs == size or outputs == 2 * size:
        return scale is None
    if not is_double:
        return True
    cells, step = np.arange(int(outputs)), 1 / scale if scale else int(size) / int(outputs)
    places = (cells * step).astype(np.float32), cells.astype(np.float32) * np.float32(step)
    return np.array_equal(*np.floor(places))


@translates(Kind.PLAIN, functional.interpolate)
def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    require(mode == "nearest" or mode.endswith("linear"), f"the mode {mode!r}")
    require(not (antialias or recompute_scale_factor), "antialias or recompute_scale_factor")
    rank, kind = input.ndim - 2, mode if mode == "nearest" else "linear"
    sizes = None if size is None else per_axis(size, rank)
    scales: Any = None if scale_factor is None else [float(own) for own in per_axis(scale_factor, rank)]
    y = fc.resize(input, sizes, scale=scales, mode=kind, align_corners=bool(align_corners))
    if mode == "nearest":
        axes = zip(input.shape[2:], y.shape[2:], scales or [None] * rank, strict=True)
        is_clear = all(_is_unambiguous(*axis, input.itemsize == 8) for axis in axes)
        require(is_clear, "a ratio at which PyTorch's kernels take different cells")
    return y


def _reduce(name: str, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(input, name)(None if dim is None else listed(dim) or None, keepdims=keepdim)


translates(Kind.PLAIN, torch.mean, "mean")(partial(_reduce, "mean"))
translates(Kind.PLAIN, torch.sum, "sum")(partial(_reduce, "sum"))
translates(Kind.PLAIN, torch.amax, "amax", differs=lambda *_, **__: True)(partial(_reduce, "max"))
