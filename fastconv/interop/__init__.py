"""Adapters for other libraries: `scipy`, `torch`, `onnx` and `dask`. Each imports its host only when imported."""
