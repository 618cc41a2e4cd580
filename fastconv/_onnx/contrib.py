"""The com.microsoft operators that ONNX Runtime's quantizer writes, as functions of standard ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

DOMAIN = "com.microsoft"
#: The opset of the functions.
_OPSET = 21
#: An input's name, or "" if it is left out.
Names = Sequence[str]


class _Function:
    """`given` has the node's attributes. Those that are not taken go to the standard operator."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given, self.nodes = dict(given), list[Any]()

    def take(self, name: str, default: Any) -> Any:
        value = helper.get_attribute_value(self.given.pop(name)) if name in self.given else default
        if type(value) is not type(default):
            raise ValueError(f"has an attribute {name!r} of the wrong type")
        return value

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def main(self, op: str, *inputs: str, **attributes: Any) -> str:
        y = self.add(op, *inputs, **attributes)
        self.nodes[-1].attribute.extend(self.given.values())
        return y

    def real(self, parts: Names, axis: int = 1) -> str:
        return self.add("DequantizeLinear", *parts, axis=axis)

    def rounded(self, y: str, parts: Names) -> str:
        if len(parts) != 2 or not all(parts):
            raise ValueError("needs the scale and the zero point of its output")
        return self.add("QuantizeLinear", y, *parts)


def _plain(op: str, count: int, f: _Function, inputs: Names) -> str:
    """`count` inputs, each followed by its scale and zero point; and then those of the output."""
    if f.take("channels_last", 0):
        raise ValueError("has channels_last=1")
    if op == "Softmax" and f.take("opset", 13) < 13:
        x = f.real(inputs[:3])
        y = f.add("Softmax", f.add("Flatten", x, axis=f.take("axis", -1)))
        return f.rounded(f.add("Reshape", y, f.add("Shape", x)), inputs[3:])
    reals = [f.real(inputs[3 * i : 3 * i + 3]) for i in range(count)]
    return f.rounded(f.main(op, *reals), inputs[3 * count :])


def _concat(f: _Function, inputs: Names) -> str:
    reals = [f.real(inputs[i : i + 3]) for i in range(2, len(inputs), 3)]
    return f.rounded(f.main("Concat", *reals), inputs[:2])


def _where(f: _Function, inputs: Names) -> str:
    return f.rounded(f.main("Where", *inputs[:1], f.real(inputs[1:4]), f.real(inputs[4:7])), inputs[7:])


def _gemm(f: _Function, inputs: Names) -> str:
    """Its bias counts in units of ``alpha * a_scale * b_scale``."""
    _, a_scale, _, _, b_scale, _, bias, *of_y = (*inputs, *[""] * (7 - len(inputs)))
    alpha, is_turned = f.take("alpha", 1.0), f.take("transB", 0)
    if bias:
        factor = f.add("Constant", value=numpy_helper.from_array(np.array(alpha, np.float32)))
        unit = f.add("Mul", f.add("Mul", factor, a_scale), b_scale)
        bias = f.add("Mul", f.add("Cast", bias, to=TensorProto.FLOAT), unit)
    a, b = f.real(inputs[:3]), f.real(inputs[3:6], 1 - bool(is_turned))
    y = f.main("Gemm", a, b, bias, alpha=alpha, transB=is_turned)
    return f.rounded(y, of_y) if any(of_y) else y


def _lstm(f: _Function, inputs: Names) -> list[str]:
    """The weights' real values. Unlike ONNX Runtime, it does not round the inputs and the states."""
    if len(inputs) != 12:
        raise ValueError(f"cannot have {len(inputs)} inputs")
    column = f.add("Constant", value_ints=[0, -1, 1])

    def weights(values: str, scale: str, zero: str) -> str:
        turned = f.add("Cast", f.add("Transpose", values, perm=[0, 2, 1]), to=TensorProto.FLOAT)
        zero = f.add("Reshape", f.add("Cast", zero, to=TensorProto.FLOAT), column)
        return f.add("Mul", f.add("Sub", turned, zero), f.add("Reshape", scale, column))

    f.main(
        "LSTM", inputs[0], weights(inputs[1], *inputs[8:10]), weights(inputs[2], *inputs[10:]), *inputs[3:8]
    )
    f.nodes[-1].output.extend(["h", "c"])
    return list(f.nodes[-1].output)


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
DEFINITIONS: dict[str, Callable[[_Function, Names], str | list[str]]] = {
    **{f"QLinear{op}": partial(_plain, op, 1) for op in _UNARY},
    **{f"QLinear{op}": partial(_plain, op, 2) for op in ("Add", "Mul")},
    **{"QLinearConcat": _concat, "QLinearWhere": _where, "QGemm": _gemm, "DynamicQuantizeLSTM": _lstm},
    "QuantizeLinear": lambda f, inputs: f.main("QuantizeLinear", *inputs),
    "DequantizeLinear": lambda f, inputs: f.main("DequantizeLinear", *inputs),
}


def function_of(op: str, name: str, present: Sequence[bool], given: dict[str, Any]) -> Any:
    """For a node with these inputs and attributes."""
    inputs, function = [f"x{i}" for i in range(len(present))], _Function(given)
    try:
        found = DEFINITIONS[op](
            function, [own if has else "" for own, has in zip(inputs, present, strict=True)]
        )
    except ValueError as error:
        raise ValueError(f"{op} node {name!r} {error}") from None
    for node in function.nodes:
        node.name = name
    outputs = [found] if isinstance(found, str) else found
    return helper.make_function(
        DOMAIN, op, inputs, outputs, function.nodes, [helper.make_opsetid("", _OPSET)]
    )
