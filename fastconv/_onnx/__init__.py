"""Reads ONNX models, and translates their nodes to graphs."""

from fastconv._core.extras import needs_extra

with needs_extra("onnx"):
    import onnx  # noqa: F401
