"""Operators for ``onnx.reference.ReferenceEvaluator(model, new_ops=OPS)``.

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
import onnx
from onnx.reference.op_run import OpRun
from onnx.reference.ops import (
    op_batch_normalization,
    op_conv,
    op_conv_integer,
    op_conv_transpose,
    op_qlinear_conv,
)

import fastconv as fc
from fastconv._core.dtypes import Array
from fastconv._onnx.model import Model
from fastconv._onnx.operators import NEWEST_OPSET, OLDEST_OPSET
from fastconv._onnx.operators.attributes import WindowAttributes
from fastconv._onnx.operators.windows import MOST_SPATIAL_AXES

_MOST_AXES = 2 + MOST_SPATIAL_AXES  #: of the weights; beyond, ONNX's own operators take over


class Conv(op_conv.Conv):
    def _run(self, x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Any:
        if w.ndim > _MOST_AXES:
            return super()._run(x, w, bias, **attributes)
        return (
            fc.conv(x, w, bias, dtype=x.dtype, **WindowAttributes(x.shape, w.shape, attributes).forward()),
        )


class ConvTranspose(op_conv_transpose.ConvTranspose):
    def _run(self, x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Any:
        if w.ndim > _MOST_AXES:
            return super()._run(x, w, bias, **attributes)
        options, beyond = WindowAttributes(x.shape, w.shape, attributes).transposed()
        y = fc.conv_transpose(x, w, bias, dtype=x.dtype, **options)
        if not any(beyond):
            return (y,)
        longer = np.empty((*y.shape[:2], *np.add(y.shape[2:], beyond)), y.dtype)
        longer[...] = 0 if bias is None else bias.reshape(-1, *(1,) * len(beyond))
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
        options = WindowAttributes(x.shape, w.shape, attributes).forward()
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
            **WindowAttributes(x.shape, w.shape, attributes).forward(),
        )
        return (y.values,)


class BatchNormalization(op_batch_normalization.BatchNormalization_14):
    """Below opset 14, the evaluator's own operator mixes the batch's statistics into inference."""

    def _run(self, x: Array, *statistics: Array, epsilon: float, momentum: float, **attributes: Any) -> Any:
        if attributes.get("training_mode") or any(self.output[1:]):
            return super()._run(x, *statistics, epsilon, momentum, training_mode=1)
        # Under the `spatial=0` of early opsets, these have spatial axes of their own.
        scale, bias, mean, var = (a.reshape(a.shape + (1,) * (x.ndim - 1 - a.ndim)) for a in statistics)
        return (((x - mean) * (scale / np.sqrt(var + epsilon)) + bias).astype(x.dtype, copy=False),)


class _Translated(OpRun):
    """Runs its node as a model of its own, at the opset of the model that it is in."""

    _kept: tuple[list[Any], Model] | None = None

    def _run(self, *inputs: Array | None, **attributes: Any) -> Any:
        node = self.onnx_node
        # A function's caller gives these their values.
        linked = [
            onnx.helper.make_attribute(each.name, attributes[each.name], attr_type=each.type)
            for each in node.attribute
            if each.ref_attr_name
        ]
        names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
        if (kept := self._kept) is None or kept[0] != [names, linked]:
            kept = self._kept = [names, linked], self._model(names, linked)
        return tuple(kept[1]({name: array for name, array in zip(names, inputs, strict=True) if name}))

    def _model(self, inputs: list[str], linked: list[Any]) -> Model:
        helper, given = onnx.helper, self.onnx_node
        outputs = [f"y{i}" for i in range(len(given.output))]
        node = helper.make_node(given.op_type, inputs, outputs, given.name)
        # Before opset 7 recurrent operators have `output_sequence`, which changes no value.
        own = [each for each in given.attribute if not each.ref_attr_name and each.name != "output_sequence"]
        node.attribute.extend(own + linked)
        infos = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (inputs, outputs))
        opset = min(max(self.run_params["opsets"].get("", NEWEST_OPSET), OLDEST_OPSET), NEWEST_OPSET)
        graph = helper.make_graph([node], given.op_type, *infos)
        return Model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))


def _translated(*names: str) -> list[type[OpRun]]:
    return [type(name, (_Translated,), {"__module__": __name__}) for name in names]


#: The operators, each under its class's name.
OPS: list[type[OpRun]] = [
    Conv,
    ConvTranspose,
    ConvInteger,
    QLinearConv,
    *_translated("RNN", "GRU", "LSTM"),
    BatchNormalization,
    *_translated("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool"),
    *_translated("Resize", "Upsample", "Softmax", "LogSoftmax", "Hardmax", "LRN", "Erf", "Gelu"),
]
