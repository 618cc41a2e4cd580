"""The operators left to ONNX's evaluator. It is wrong in places, so only those that tests hold are here."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor


def on_reference(node: Node) -> Callable[..., Any]:
    """The node as a function of arrays."""

    def run(*arrays: Tensor) -> Any:
        from onnx.reference import ReferenceEvaluator  # few models need it, and it is slow to import

        names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
        while not names[-1]:
            names.pop()
        if (kept := node.kept) is None or kept[0] != names:
            proto = onnx.helper.make_node(node.op, names, [f"y{i}" for i in range(len(node.outputs))])
            formal = onnx.defs.get_schema(node.op, node.version).attributes
            for key, value in node.attributes.items():
                proto.attribute.append(
                    onnx.helper.make_attribute(key, value, attr_type=int(formal[key].type))
                )
            kept = node.kept = names, ReferenceEvaluator(proto, opsets={"": node.version})
        feeds = {name: array.copy() for name, array in zip(names, arrays, strict=False) if name}
        try:
            with np.errstate(all="ignore"):
                results = kept[1].run(None, feeds)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(str(error)) from error
        return tuple(y.astype(object) if y.dtype.kind == "U" else y for y in results)

    return run


@operator(
    *("AffineGrid", "BitCast", "Col2Im", "DeformConv", "Det", "DFT", "MelWeightMatrix"),
    *("NegativeLogLikelihoodLoss", "RegexFullMatch", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "STFT"),
    *("StringConcat", "StringSplit", "TensorScatter", "TfIdfVectorizer", "Unique"),
    needs_arrays=True,
)
def evaluated(c: Context, *arrays: Tensor, **attributes: Any) -> Tensor:
    return on_reference(c.node)(*arrays)


@operator("RoiAlign", needs_arrays=True)
def roi_align(c: Context, *arrays: Tensor, **attributes: Any) -> Tensor:
    """The evaluator knows only the newer version, whose default shifts the coordinates."""
    node = c.node
    if node.kept is None:
        attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")
        node.kept = on_reference(
            Node(node.op, max(node.version, 16), node.name, node.inputs, node.outputs, attributes)
        )
    return node.kept(*arrays)
