"""Runs ONNX models. `InferenceSession` stands in for ONNX Runtime's; ``OPS`` serves ONNX's evaluator."""

from typing import Any

from fastconv.interop.onnx._session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    ModelMetadata,
    NodeArg,
    SessionOptions,
    get_available_providers,
    get_device,
)

__all__ = [
    "OPS",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]


def __getattr__(name: str) -> Any:
    if name != "OPS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastconv.interop.onnx._evaluator import OPS  # a session need not wait for ONNX's evaluator

    return OPS
