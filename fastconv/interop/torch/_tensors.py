"""Which calls fastconv can take, and how tensors pass to it and back."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad, profiler

from fastconv._core.dtypes import FLOAT32, FLOAT64, DType

Array = NDArray[Any]
ORDINARY = (Tensor, torch.nn.Parameter)
_TYPES: dict[Any, DType] = {torch.float32: FLOAT32, torch.float64: FLOAT64}
_NO_EVENT = nullcontext()


@cache
def _bfloat16() -> DType | None:
    try:
        import ml_dtypes
    except ImportError:
        return None
    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def type_of(dtype: Any) -> DType | None:
    """NumPy's for one of PyTorch's types; None unless fastconv takes it."""
    return _bfloat16() if dtype is torch.bfloat16 else _TYPES.get(dtype)


def why_not_now() -> str | None:
    """What PyTorch is doing, if that is not simply computing."""
    if torch._C._is_tracing():
        return "torch.jit.trace is recording"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._are_functorch_transforms_active():
        return "a transform of torch.func is active"
    if forward_ad._current_level >= 0:
        return "forward-mode derivatives are on"
    return None


def why_not_kind(tensor: Tensor) -> str | None:
    """What also holds for the stand-in of a tensor that is being compiled."""
    if not tensor.is_cpu:
        return f"a tensor is on {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "a tensor is not dense"
    if type_of(tensor.dtype) is None:
        is_missing = tensor.dtype is torch.bfloat16
        return "bfloat16 needs the package ml_dtypes" if is_missing else f"a tensor has type {tensor.dtype}"
    return None


def why_not(*tensors: Any) -> str | None:
    """None if these are None or ordinary tensors of one float type, and PyTorch is simply computing."""
    if reason := why_not_now():
        return reason
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    first = tensors[0]
    for tensor in tensors:
        if tensor is None and first is not None:
            continue
        if type(tensor) not in ORDINARY or not torch._C._has_storage(tensor):
            return f"a {type(tensor).__name__} is not an ordinary tensor"
        if reason := why_not_kind(tensor):
            return reason
        if tensor.dtype is not first.dtype:
            return f"the tensors have types {first.dtype} and {tensor.dtype}"
        if not tensor.numel():
            return "a tensor is empty"
    return None


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps Dynamo out of what runs between its graphs, without loading it where nothing is compiled."""
    disabled = torch._disable_dynamo(function)
    return wraps(function)(lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args))


def event(name: str) -> AbstractContextManager[Any]:
    """A named range for PyTorch's profiler, if that is recording."""
    return profiler.record_function(f"fastconv::{name}") if profiler._is_profiler_enabled else _NO_EVENT


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def array_of(tensor: Tensor | None) -> Any:
    """A view of the tensor's memory."""
    if tensor is None:
        return None
    if tensor.dtype is torch.bfloat16:
        return tensor.resolve_neg().view(torch.int16).numpy().view(_bfloat16())
    return tensor.numpy(force=True)


def tensor_of(array: Array | None) -> Any:
    if array is None:
        return None
    if array.itemsize == 2:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def workers() -> int:
    """PyTorch's own count: both then use one team, which OpenMP would rebuild at each change of size."""
    return int(torch.get_num_threads())


def is_plain_backward(*gradients: Tensor | None) -> bool:
    """False if these gradients will be differentiated in turn, or are batched."""
    return not torch.is_grad_enabled() and not why_not(*(g for g in gradients if g is not None))


def pytorchs_gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Repeat a forward pass in PyTorch's own operators, and differentiate that."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One input may be another, or be computed from it. Views tell the direct paths apart.
        views = [own.view_as(own) if isinstance(own, Tensor) else own for own in inputs]
        pairs = [pair for pair in zip(function(*views), gradients, strict=True) if pair[1] is not None]
    wanted: list[Any] = [view for view, needed in zip(views, needs, strict=True) if needed]
    outputs, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=keeps_graph, allow_unused=True))
    return [next(found) if needed else None for needed in needs]
