"""An interpreter of ONNX graphs: each node in turn, as one function of NumPy arrays."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._onnx_layers import LAYERS
from ._onnx_tensors import TENSORS

OPERATORS = LAYERS | TENSORS


def run_onnx(model: Any, feeds: Mapping[str, Any]) -> list[Any]:
    """The outputs of an ONNX model, as ``InferenceSession(model).run(None, feeds)`` gives them.

    It has the common operators of convolutional and recurrent models, each with its meaning at the model's
    opset. Sums are made in float64, and each node's result is rounded to its own type.

    Parameters
    ----------
    model : onnx.ModelProto
        The model, with its external data loaded.
    feeds : mapping of str to ndarray
        The inputs, by name.

    Returns
    -------
    list of ndarray

    Raises
    ------
    NotImplementedError
        For an operator, an attribute or a mode that it does not have.
    """
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    with np.errstate(all="ignore"):
        return _run(model.graph, {}, feeds, opset)


def _run(graph: Any, outer: Mapping[str, Any], feeds: Mapping[str, Any], opset: int) -> list[Any]:
    from onnx import numpy_helper

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values = {**outer, **constants, **feeds, "": None}
    last_use = {name: index for index, node in enumerate(graph.node) for name in node.input}
    has_branches = any(node.op_type == "If" for node in graph.node)
    kept = {"", *(output.name for output in graph.output)}
    for index, node in enumerate(graph.node):
        results = _results(node, values, opset)
        if any(node.output[len(results) :]):
            raise NotImplementedError(f"the reference lacks the further outputs of {node.op_type}")
        values |= {name: np.asarray(y) for name, y in zip(node.output, results, strict=False) if name}
        for name in set(node.input) - kept:
            if last_use[name] == index and not has_branches:
                del values[name]
    return [values[output.name] for output in graph.output]


def _results(node: Any, values: Mapping[str, Any], opset: int) -> list[Any]:
    """An attribute that a later opset made an input fills the same parameter of the operator's function."""
    inputs = [values[name] for name in node.input]
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.domain not in ("", "ai.onnx") or node.op_type not in (*OPERATORS, "If"):
        raise NotImplementedError(f"the reference lacks the operator {node.op_type}")
    if node.op_type == "If":
        return _run(attributes["then_branch" if inputs[0].item() else "else_branch"], values, {}, opset)
    function = OPERATORS[node.op_type]
    signature = inspect.signature(function)
    context = {"opset": opset, "outputs": len(node.output)}
    attributes |= {name: value for name, value in context.items() if name in signature.parameters}
    try:
        signature.bind(*inputs, **attributes)
    except TypeError as error:
        raise NotImplementedError(f"the reference lacks this form of {node.op_type}: {error}") from None
    results = function(*inputs, **attributes)
    results = results if isinstance(results, list) else [results]
    return [np.asarray(y).astype(inputs[0].dtype) for y in results] if node.op_type in LAYERS else results


def _attribute(attribute: Any) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
