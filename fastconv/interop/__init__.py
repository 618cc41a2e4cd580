"""Adapters for other libraries: `torch`, `onnx` and `dask`. Each imports its host only when imported."""
