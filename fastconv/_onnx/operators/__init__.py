"""Translators from ONNX's operators to a graph's nodes. Importing a module enters its own in the table."""

from fastconv._onnx.operators import (  # noqa: F401
    arithmetic,
    control,
    indexing,
    norms,
    products,
    qdq,
    quantized,
    random,
    recurrent,
    reductions,
    reference,
    resize,
    sampling,
    shapes,
    windows,
)
from fastconv._onnx.operators.table import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, translate, why_not

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "OPERATORS", "translate", "why_not"]
