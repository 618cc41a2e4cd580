"""The operators that ONNX's own evaluator runs. It is wrong in places, so only those that tests hold are listed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from fastconv.interop.onnx._nodes import Node
from fastconv.interop.onnx._operators.table import operator
from fastconv.interop.onnx._tensors import Context, Tensor

#: With the first version of each that it gets right.
TRUSTED = {
    **{"AffineGrid": 20, "BitCast": 26, "BlackmanWindow": 17, "Col2Im": 18, "DeformConv": 19, "Det": 11},
    **{"DFT": 17, "GridSample": 20, "HammingWindow": 17, "HannWindow": 17, "MelWeightMatrix": 17},
    **{"NegativeLogLikelihoodLoss": 12, "NonMaxSuppression": 10, "RegexFullMatch": 20, "RoiAlign": 16},
    **{"RotaryEmbedding": 23, "SoftmaxCrossEntropyLoss": 12, "STFT": 17, "StringConcat": 20},
    **{"StringSplit": 20, "TensorScatter": 24, "TfIdfVectorizer": 9, "Unique": 11},
}


def on_reference(node: Node, version: int | None = None, **changed: Any) -> Callable[..., Any]:
    """The node as a function of arrays, perhaps as of another version and with other attributes."""

    def run(*arrays: Tensor) -> Any:
        from onnx.reference import ReferenceEvaluator  # few models need it, and it is slow to import

        names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
        while not names[-1]:
            names.pop()
        if node.kept is None or node.kept[0] != names:
            opset = version or node.version
            proto = onnx.helper.make_node(node.op, names, [f"y{i}" for i in range(len(node.outputs))])
            formal = onnx.defs.get_schema(node.op, opset).attributes
            for key, value in (node.attributes | changed).items():
                proto.attribute.append(
                    onnx.helper.make_attribute(key, value, attr_type=int(formal[key].type))
                )
            node.kept = names, ReferenceEvaluator(proto, opsets={"": opset})
        feeds = {name: array.copy() for name, array in zip(names, arrays, strict=False) if name}
        try:
            with np.errstate(all="ignore"):
                results = node.kept[1].run(None, feeds)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(str(error)) from error
        return tuple(y.astype(object) if y.dtype.kind == "U" else y for y in results)

    return run


def _register(op: str, first: int) -> None:
    @operator(
        op, needs_arrays=True, refuses=lambda version, _: f"before opset {first}" if version < first else None
    )
    def evaluated(c: Context, *arrays: Tensor, **attributes: Any) -> Tensor:
        return on_reference(c.node)(*arrays)


for _op, _first in TRUSTED.items():
    _register(_op, _first)
