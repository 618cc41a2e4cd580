"""Models written in ONNX's text syntax. A module that imports this is skipped without onnx."""

import pytest

onnx = pytest.importorskip("onnx")


def model_of(graph, opset=17, functions=""):
    """The functions are in the domain ``own``."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    return onnx.parser.parse_model(f"{header} g {graph} {functions}")


def session_of(*text, **options):
    from fastconv.interop.onnx import InferenceSession

    return InferenceSession(model_of(*text), **options)
