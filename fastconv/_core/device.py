"""Tells the arrays of a CUDA device from others, without importing `fastconv._cuda`."""

from typing import Any

#: CUDA kernels load whole words from an array that starts on a multiple of this.
DEVICE_ALIGNMENT = 16
#: DLPack's numbers for CUDA memory, and for managed memory.
_CUDA_KINDS = (2, 13)


def on_device(value: Any) -> bool:
    """Whether `value` is an array in the memory of a CUDA device. It imports nothing."""
    kind = type(value)
    if not hasattr(kind, "__cuda_array_interface__"):
        return False
    return not hasattr(kind, "__dlpack_device__") or kind.__module__ == "cupy" or _is_cuda(value)


def _is_cuda(tensor: Any) -> bool:
    try:
        return tensor.__dlpack_device__()[0] in _CUDA_KINDS
    except (ValueError, RuntimeError):  # a device that DLPack has no number for
        return False


def misplaced(name: str) -> TypeError:
    """The error for a device's array in a call that runs on the CPU."""
    return TypeError(
        f"{name} is on a CUDA device, but this call runs on the CPU. Only conv, conv_transpose, "
        "conv_backward_data, conv_backward_weights, Conv, ConvTranspose and their vjp have a GPU form, with "
        "all their arrays on one device; otherwise copy it to the host with cupy.asnumpy"
    )
