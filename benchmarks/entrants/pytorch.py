"""PyTorch's entrants: each convolution in both memory orders, and inference mode where it applies."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.entrants import Entrant, Setup
from benchmarks.harness.cases import ConvArrays, ConvCase, RnnArrays, RnnCase, join_state, split_state
from benchmarks.harness.low_precision import IntegerArrays

VERSION = torch.__version__


def conv(case: ConvCase, arrays: ConvArrays | IntegerArrays, setup: Setup) -> list[Entrant]:
    torch.set_num_threads(setup.workers)
    if isinstance(arrays, IntegerArrays):
        with warnings.catch_warnings(action="ignore"):  # its quantized tensors are deprecated
            return [_conv_quantized(case, arrays, setup.layout, engine) for engine in _engines(case)]
    build = _conv_gradients if setup.gradients else _conv_forward
    return [build(case, arrays, order) for order in setup.peer_orders]


def rnn(case: RnnCase, arrays: RnnArrays, setup: Setup) -> list[Entrant]:
    torch.set_num_threads(setup.workers)
    if setup.dtype == "int8":  # it quantizes a whole batch at once, so its results differ
        return []
    dtype = getattr(torch, setup.dtype)
    options = {"proj_size": case.projection} if case.projection else {}
    module = getattr(torch.nn, case.cell.upper())(
        case.input, case.hidden, case.layers, bidirectional=case.directions == 2, dtype=dtype, **options
    )
    weights = {key: _from_numpy(value) for key, value in arrays.weights.items()}
    module.load_state_dict(weights)
    x, dy, *states = (_from_numpy(a).clone() for a in (arrays.x, arrays.dy, *arrays.states))
    forward = partial(module, x, join_state(states))
    if setup.gradients:
        leaves = [leaf.requires_grad_() for leaf in (x, *map(module.get_parameter, weights), *states)]
        return [Entrant("torch", lambda: torch.autograd.grad(forward()[0], leaves, dy), _to_numpy)]
    module.eval()
    entrants = [
        Entrant("torch", forward, lambda out: _to_numpy([out[0], *split_state(out[1])]), torch.inference_mode)
    ]
    if case.is_single_step and case.layers == 1 and not case.projection:
        cell = getattr(torch.nn, case.cell.upper() + "Cell")(case.input, case.hidden, dtype=dtype)
        cell.load_state_dict({key.removesuffix("_l0"): value for key, value in weights.items()})

        def read(state: Any) -> list[np.ndarray]:
            parts = [part[None] for part in _to_numpy(split_state(state))]
            return [parts[0], *parts]

        step = partial(cell, x[0], join_state([state[0] for state in states]))
        entrants.append(Entrant("torch cell", step, read, torch.inference_mode))
    return entrants


def model(path: Path, feeds: dict[str, np.ndarray], setup: Setup) -> list[Entrant]:
    return []


def _to_numpy(tensors: Any) -> list[np.ndarray]:
    return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy() for tensor in tensors]


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _tensor(array: np.ndarray, order: str) -> torch.Tensor:
    """A copy in PyTorch's aligned memory. 1-D gains a height, as only images can be channels-last."""
    tensor = _from_numpy(array[:, :, None] if array.ndim == 3 else array)
    channels_last = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return tensor.clone(memory_format=channels_last if order == "nhwc" else torch.contiguous_format)


def _with_height(values: Any, height: int) -> list[int]:
    return [height, *values] if len(values) == 1 else list(values)


def _geometry(case: ConvCase) -> tuple[dict[str, Any], list[int]]:
    """The options, whose padding is the same on both sides, and the padding that they lack at the ends.

    What they add there is dropped for free, by `_trimmed`; only what they lack costs a padded copy.
    """
    options = {
        "stride": _with_height(case.stride, 1),
        "padding": _with_height([before for before, _ in case.padding], 0),
        "dilation": _with_height(case.dilation, 1),
        "groups": case.groups,
    }
    return options, [
        cells for before, after in reversed(case.padding) for cells in (0, max(after - before, 0))
    ]


def _trimmed(case: ConvCase, y: torch.Tensor) -> list[np.ndarray]:
    (array,) = _to_numpy([y])
    return [array[..., *map(slice, case.out_spatial)].reshape(*array.shape[:2], *case.out_spatial)]


def _conv_forward(case: ConvCase, arrays: ConvArrays, order: str) -> Entrant:
    x, w, bias = _tensor(arrays.x, order), _tensor(arrays.w, order), _from_numpy(arrays.bias).clone()
    function = getattr(functional, f"conv{'_transpose' if case.transposed else ''}{x.ndim - 2}d")
    options, lacking = _geometry(case)

    def padded_call() -> torch.Tensor:
        return function(functional.pad(x, lacking), w, bias, **options)

    call = padded_call if any(lacking) and not case.transposed else partial(function, x, w, bias, **options)
    return Entrant(f"torch {order}", call, partial(_trimmed, case), torch.inference_mode)


def _engines(case: ConvCase) -> list[str]:
    """The default, and oneDNN, which is often faster. Both give wrong transposed results, unlike FBGEMM."""
    known = torch.backends.quantized.supported_engines
    wanted = ("fbgemm",) if case.transposed else ("x86", "onednn")
    return [engine for engine in wanted if engine in known] or [torch.backends.quantized.engine]


def _conv_quantized(case: ConvCase, arrays: IntegerArrays, order: str, engine: str) -> Entrant:
    torch.backends.quantized.engine = engine
    x = torch._make_per_tensor_quantized_tensor(_tensor(arrays.x, order), arrays.x_scale, arrays.x_zero)
    values, scale = _tensor(arrays.w, "nchw"), torch.from_numpy(arrays.w_scale)
    if case.transposed:
        w = torch._make_per_tensor_quantized_tensor(values, float(scale), 0)
    else:
        w = torch._make_per_channel_quantized_tensor(values, scale.double(), scale.long() * 0, 0)
    options, lacking = _geometry(case)
    kind = getattr(torch.ao.nn.quantized, f"Conv{'Transpose' * case.transposed}{x.ndim - 2}d")
    module = kind(case.in_channels, case.out_channels, w.shape[2:], **options)
    module.set_weight_bias(w, torch.from_numpy(arrays.bias) * (arrays.x_scale * scale))
    module.scale, module.zero_point = arrays.y_scale, arrays.y_zero
    if any(lacking) and not case.transposed:
        x = functional.pad(x, lacking)
    return Entrant(
        f"torch {engine}", partial(module, x), lambda y: _trimmed(case, y.int_repr()), torch.inference_mode
    )


def _conv_gradients(case: ConvCase, arrays: ConvArrays, order: str) -> Entrant:
    # Uneven padding is not timed: autograd would have kept the forward pass's padded input.
    even = [min(pair) for pair in case.padding]
    rest = [
        (before - cells, after - cells) for (before, after), cells in zip(case.padding, even, strict=True)
    ]
    x = _tensor(np.pad(arrays.x, [(0, 0), (0, 0), *rest]), order)
    call = partial(
        torch.ops.aten.convolution_backward.default,
        _tensor(arrays.dy, order),
        x,
        _tensor(arrays.w, order),
        bias_sizes=[case.out_channels],
        stride=_with_height(case.stride, 1),
        padding=_with_height(even, 0),
        dilation=_with_height(case.dilation, 1),
        transposed=False,
        output_padding=[0] * (x.ndim - 2),
        groups=case.groups,
        output_mask=[True, True, True],
    )

    def read(out: Any) -> list[np.ndarray]:
        dx, dw, dbias = _to_numpy(out)
        inside = (slice(before, before + size) for (before, _), size in zip(rest, case.spatial, strict=True))
        return [dx[..., *inside].reshape(arrays.x.shape), dw.reshape(arrays.w.shape), dbias]

    return Entrant(f"torch {order}", call, read, torch.inference_mode)
