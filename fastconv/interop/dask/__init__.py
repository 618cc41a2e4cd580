"""Convolution and its gradients on Dask arrays: lazily, and with any chunking."""

from fastconv._core.extras import needs_extra

with needs_extra("dask"):
    import dask.array  # noqa: F401

from fastconv.interop.dask._passes import conv, conv_backward_data, conv_backward_weights

__all__ = ["conv", "conv_backward_data", "conv_backward_weights"]
