"""ONNX's convolution and recurrent operators, for ``onnx.reference.ReferenceEvaluator(model, new_ops=OPS)``.

Examples
--------
>>> import numpy as np
>>> from onnx.helper import make_node
>>> from onnx.reference import ReferenceEvaluator
>>> from fastconv.interop.onnx import OPS
>>> evaluator = ReferenceEvaluator(make_node("Conv", ["x", "w"], ["y"], pads=[1, 0]), new_ops=OPS)
>>> evaluator.run(None, {"x": np.array([[[1.0, 2, 3]]]), "w": np.array([[[1.0, 10]]])})
[array([[[10., 21., 32.]]])]
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastconv as fc
from fastconv.interop._hosts import needs_extra

with needs_extra("onnx"):
    from onnx.reference.op_run import OpRun
    from onnx.reference.ops import (
        op_batch_normalization,
        op_conv,
        op_conv_integer,
        op_conv_transpose,
        op_qlinear_conv,
    )

__all__ = ["OPS"]

Array = NDArray[Any]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_MOST_AXES = 5  #: of the weights; beyond, ONNX's own operators take over


class _Window:
    """The attributes that all four convolutions have, with their defaults."""

    def __init__(self, x: Array, w: Array, attributes: dict[str, Any]) -> None:
        if x.ndim != w.ndim or w.ndim < 3:
            raise ValueError(f"X and W must have the same rank, of at least 3, got {x.shape} and {w.shape}")
        self._attributes, self.sizes, kernel = attributes, x.shape[2:], list(w.shape[2:])
        if self.per_axis("kernel_shape", 0) not in (kernel, [0] * len(kernel)):
            raise ValueError(f"kernel_shape is {attributes['kernel_shape']} but W has shape {w.shape}")
        self.auto_pad = attributes.get("auto_pad") or "NOTSET"
        if self.auto_pad not in _AUTO_PADS:
            raise ValueError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, got {self.auto_pad!r}")
        self.strides, dilations = self.per_axis("strides", 1), self.per_axis("dilations", 1)
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]
        self.options = {"stride": self.strides, "dilation": dilations, "groups": attributes.get("group", 1)}

    def per_axis(self, name: str, default: int, each: int = 1) -> list[int]:
        given, count = self._attributes.get(name), each * len(self.sizes)
        if given is None or len(given) == 0:
            return [default] * count
        if len(given) != count:
            raise ValueError(
                f"{name} must have {count} values for {len(self.sizes)} spatial axes, got {given}"
            )
        return [int(value) for value in given]

    def stated_pads(self) -> list[tuple[int, int]]:
        rank = len(self.sizes)
        pads = self.per_axis("pads", 0, 2) if self.auto_pad == "NOTSET" else [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def split(self, total: int) -> tuple[int, int]:
        """Before and after. A negative total falls wholly after."""
        before = max(0, total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2)
        return before, total - before

    def forward(self) -> dict[str, Any]:
        """The options of `fastconv.conv`."""
        if self.auto_pad != "SAME_LOWER":
            return {
                **self.options,
                "padding": "same" if self.auto_pad == "SAME_UPPER" else self.stated_pads(),
            }
        axes = zip(self.sizes, self.spans, self.strides, strict=True)
        pads = [self.split(max(0, span - 1 - (size - 1) % max(stride, 1))) for size, span, stride in axes]
        return {**self.options, "padding": pads}

    def trims(self) -> list[tuple[int, int]]:
        """What a transposed pass cuts from its full result. A negative count lengthens it."""
        axes = list(zip(self.sizes, self.spans, self.strides, strict=True))
        extras, wanted = self.per_axis("output_padding", 0), self._attributes.get("output_shape")
        if wanted is not None and len(wanted):
            # Some exporters include the batch and the channels.
            wanted = wanted[2:] if len(wanted) == len(axes) + 2 else self.per_axis("output_shape", 0)
        elif self.auto_pad.startswith("SAME"):
            wanted = [size * stride for size, _, stride in axes]
        else:
            return [(pad[0], pad[1] - extra) for pad, extra in zip(self.stated_pads(), extras, strict=True)]
        trims = []
        for (size, span, stride), extra, length in zip(axes, extras, wanted, strict=True):
            before, after = self.split((size - 1) * stride + span + extra - int(length))
            trims.append((before, after - extra))
        return trims


class Conv(op_conv.Conv):
    def _run(self, x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Any:
        if w.ndim > _MOST_AXES:
            return super()._run(x, w, bias, **attributes)
        return (fc.conv(x, w, bias, dtype=x.dtype, **_Window(x, w, attributes).forward()),)


class ConvTranspose(op_conv_transpose.ConvTranspose):
    def _run(self, x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Any:
        if w.ndim > _MOST_AXES:
            return super()._run(x, w, bias, **attributes)
        window = _Window(x, w, attributes)
        trims = window.trims()
        pads = [(before, max(0, after)) for before, after in trims]
        lacking = [max(0, -after) for _, after in trims]
        limits = map(max, window.strides, window.options["dilation"])
        extra = [min(count, limit - 1) for count, limit in zip(lacking, limits, strict=True)]
        y = fc.conv_transpose(x, w, bias, padding=pads, output_padding=extra, dtype=x.dtype, **window.options)
        if extra == lacking:
            return (y,)
        # No tap reaches the rest, which is the bias alone.
        longer = np.empty((*y.shape[:2], *np.add(y.shape[2:], lacking) - extra), y.dtype)
        longer[...] = 0 if bias is None else bias.reshape(-1, *(1,) * len(trims))
        longer[tuple(map(slice, y.shape))] = y
        return (longer,)


def _quantized(values: Array, scale: Any, zero_point: Array | None, axis: int | None = None) -> fc.Quantized:
    """ONNX gives one value as a scalar or as a vector of one."""
    return fc.Quantized(values, np.squeeze(scale), 0 if zero_point is None else np.squeeze(zero_point), axis)


class ConvInteger(op_conv_integer.ConvInteger):
    def _run(
        self, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
    ) -> Any:
        if w.ndim > _MOST_AXES:
            return super()._run(x, w, x_zero, w_zero, **attributes)
        options = _Window(x, w, attributes).forward()
        return (fc.conv(_quantized(x, 1, x_zero), _quantized(w, 1, w_zero, 0), dtype=np.int32, **options),)


class QLinearConv(op_qlinear_conv.QLinearConv):
    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
        if w.ndim > _MOST_AXES:
            return super()._run(*inputs, **attributes)
        y: Any = fc.conv(
            _quantized(x, x_scale, x_zero),
            _quantized(w, w_scale, w_zero, 0),
            *bias,
            post=fc.ops.quantize(float(y_scale.item()), y_zero.item(), y_zero.dtype),
            **_Window(x, w, attributes).forward(),
        )
        return (y.values,)


class _Recurrent(OpRun):
    """ONNX gives the directions an axis, and under ``layout=1`` puts the batch first in states too."""

    _layer: Any

    def _run(self, x: Array, w: Array, r: Array, *optional: Array | None, **attributes: Any) -> Any:
        bias, lengths, h, c, peepholes = (*optional, *(None,) * 5)[:5]
        attributes.pop("output_sequence", None)  # of opsets before 7; it changes no value
        layer = self._layer.from_onnx(w, r, bias, peepholes, **attributes)
        is_pair, batch_first = self._layer is fc.LSTM, attributes.get("layout") == 1
        if x.ndim != 3:
            raise ValueError(f"X must have 3 axes, got shape {x.shape}")

        def reordered(state: Any) -> Any:
            return state.swapaxes(0, 1) if batch_first and state is not None else state

        y, state = layer(x, (reordered(h), reordered(c)) if is_pair else reordered(h), lengths=lengths)
        y = y.reshape(*y.shape[:2], len(r), r.shape[2])
        parts = state if is_pair else [state]
        if lengths is not None:
            # As in ONNX Runtime, an empty sequence ends in zeros, whatever it started from.
            parts = [np.where(np.equal(lengths, 0)[:, None], np.zeros_like(part), part) for part in parts]
        results = (y if batch_first else y.swapaxes(1, 2), *map(reordered, parts))
        return results[: len(self.output)]


class RNN(_Recurrent):
    _layer = fc.RNN


class GRU(_Recurrent):
    _layer = fc.GRU


class LSTM(_Recurrent):
    _layer = fc.LSTM


class BatchNormalization(op_batch_normalization.BatchNormalization_14):
    """Below opset 14, the evaluator's own operator mixes the batch's statistics into inference."""

    def _run(self, x: Array, *statistics: Array, epsilon: float, momentum: float, **attributes: Any) -> Any:
        if attributes.get("training_mode") or any(self.output[1:]):
            return super()._run(x, *statistics, epsilon, momentum, training_mode=1)
        # Under the `spatial=0` of early opsets, these have spatial axes of their own.
        scale, bias, mean, var = (a.reshape(a.shape + (1,) * (x.ndim - 1 - a.ndim)) for a in statistics)
        return (((x - mean) * (scale / np.sqrt(var + epsilon)) + bias).astype(x.dtype, copy=False),)


#: The operators, each under its class's name.
OPS: list[type[OpRun]] = [Conv, ConvTranspose, ConvInteger, QLinearConv, RNN, GRU, LSTM, BatchNormalization]
