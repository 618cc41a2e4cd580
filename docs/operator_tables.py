"""Sphinx directives for docs/operators.md. They find what is supported by asking the code."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import fastconv as fc
from fastconv._onnx import contrib
from fastconv._onnx.operators import NEWEST_OPSET, OPERATORS
from fastconv._onnx.reader import signature_of

IMAGE, KERNEL, MATRIX = (1, 2, 4, 4), (2, 2, 1, 1), (4, 4)
#: The heading of each column of types, and how it makes an array of a given shape.
TYPES: dict[str, Callable[[tuple[int, ...]], Any]] = {
    "float32": partial(np.ones, dtype=np.float32),
    "float64": partial(np.ones, dtype=np.float64),
    "float16": partial(np.ones, dtype=np.float16),
    "bfloat16": partial(np.ones, dtype=ml_dtypes.bfloat16),
    "integers": partial(np.ones, dtype=np.int16),
    "`Quantized`": lambda shape: fc.Quantized(np.ones(shape, np.int8), 0.5),
}


class Call(NamedTuple):
    """A small call. `shapes` has its arrays, or dicts of them, and `others` its further arguments."""

    function: Callable[..., Any]
    shapes: tuple[Any, ...]
    others: tuple[Any, ...] = ()

    def arguments(self, make: Callable[[tuple[int, ...]], Any]) -> list[Any]:
        arrays = [
            {key: make(shape) for key, shape in own.items()} if isinstance(own, dict) else make(own)
            for own in self.shapes
        ]
        return [*arrays, *self.others]


def _recurrent(function: Callable[..., Any], gates: int) -> Call:
    return Call(function, ((3, 1, 2), {"weight_ih": (2 * gates, 2), "weight_hh": (2 * gates, 2)}))


CALLS = {
    "conv": Call(fc.conv, (IMAGE, KERNEL)),
    "conv_transpose": Call(fc.conv_transpose, (IMAGE, KERNEL)),
    "conv_backward_data": Call(fc.conv_backward_data, (IMAGE, KERNEL), (IMAGE,)),
    "conv_backward_weights": Call(fc.conv_backward_weights, (IMAGE, IMAGE), (KERNEL,)),
    "max_pool": Call(fc.max_pool, (IMAGE,), (2,)),
    "avg_pool": Call(fc.avg_pool, (IMAGE,), (2,)),
    "linear": Call(fc.linear, (MATRIX, MATRIX)),
    "matmul": Call(fc.matmul, (MATRIX, MATRIX)),
    "softmax": Call(fc.softmax, (MATRIX,)),
    "log_softmax": Call(fc.log_softmax, (MATRIX,)),
    "layer_norm": Call(fc.layer_norm, (MATRIX,)),
    "group_norm": Call(fc.group_norm, (IMAGE,), (2,)),
    "batch_norm": Call(fc.batch_norm, (IMAGE,), (np.zeros(2, "f"), np.ones(2, "f"))),
    "resize": Call(fc.resize, (IMAGE,), ((8, 8),)),
    "rnn": _recurrent(fc.rnn, 1),
    "lstm": _recurrent(fc.lstm, 4),
    "gru": _recurrent(fc.gru, 3),
    "ops.relu()": Call(fc.ops.relu(), (IMAGE,)),
}


def _result_type(call: Call, heading: str) -> str:
    try:
        result = call.function(*call.arguments(TYPES[heading]))
    except TypeError:
        return "no"
    first = result[0] if isinstance(result, tuple) else result
    name = "`Quantized`" if isinstance(first, fc.Quantized) else first.dtype.name
    return "yes" if name == heading else name


def _has_gradient(call: Call) -> bool:
    try:
        fc.vjp(call.function, *call.arguments(TYPES["float32"]))
    except TypeError:
        return False
    return True


class _CudaArray:
    """Passes for an array on a GPU, until CuPy is asked to read it."""

    __cuda_array_interface__ = None

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape


def _runs_on_cuda(call: Call) -> bool:
    """It needs no GPU: a function that has no CUDA kernels says so before it reads its arrays."""
    try:
        call.function(*call.arguments(_CudaArray))
    except (ImportError, TypeError, ValueError) as error:
        return "runs on the CPU" not in str(error)
    raise AssertionError(f"{call.function} took a stand-in for an array")


def function_rows() -> dict[str, dict[str, str]]:
    """The table's entries, by function and heading."""
    return {
        name: {heading: _result_type(call, heading) for heading in TYPES}
        | {"gradient": "yes" if _has_gradient(call) else "no", "CUDA": "yes" if _runs_on_cuda(call) else "no"}
        for name, call in CALLS.items()
    }


def _is_read(op: str, opset: int) -> bool:
    """Whether it has a translator, or ONNX defines it by operators that are read."""
    if op in OPERATORS or op == "Constant":
        return True
    signature = signature_of(op, opset)
    body = signature and signature.function
    return bool(body) and all(_is_read(node.op_type, opset) for node in body.node)


def onnx_operators() -> dict[str, list[str]]:
    """The operators of the installed `onnx` and of ONNX Runtime, by what a session does with them."""
    opset = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    standard = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    return {
        "supported": [op for op in standard if _is_read(op, opset)],
        f"supported, of `{contrib.DOMAIN}`": sorted(contrib.DEFINITIONS),
        "refused at load": [op for op in standard if not _is_read(op, opset)],
    }


class _Table(SphinxDirective):
    def table(self, headings: list[str], rows: list[list[str]]) -> list[nodes.Node]:
        lines = ["| " + " | ".join(row) + " |" for row in (headings, ["---"] * len(headings), *rows)]
        return self.parse_text_to_nodes("\n".join(lines))


class FunctionTable(_Table):
    def run(self) -> list[nodes.Node]:
        rows = function_rows()
        headings = ["function", *rows["conv"]]
        return self.table(headings, [[f"`{name}`", *row.values()] for name, row in rows.items()])


class OnnxTable(_Table):
    def run(self) -> list[nodes.Node]:
        rows = [[status, ", ".join(f"`{op}`" for op in ops)] for status, ops in onnx_operators().items()]
        return self.table(["status", f"operators, as of onnx {onnx.__version__}"], rows)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("function-table", FunctionTable)
    app.add_directive("onnx-table", OnnxTable)
    return {"parallel_read_safe": True}
