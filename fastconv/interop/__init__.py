"""Adapters for other libraries: `scipy`, `torch`, `onnx` and `dask`. Each imports its host when imported."""
