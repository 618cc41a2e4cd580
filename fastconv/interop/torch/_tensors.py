"""Which calls fastconv can take, and how tensors pass to it and back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

Array = NDArray[Any]


def can_take(first: Any, *others: Any) -> bool:
    """Whether these are None or ordinary CPU tensors of one float type, and PyTorch is simply computing."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    ):
        return False
    return (
        _is_ordinary(first)
        and first.dtype in (torch.float32, torch.float64)
        and all(other is None or (_is_ordinary(other) and other.dtype == first.dtype) for other in others)
    )


def _is_ordinary(tensor: Any) -> bool:
    return bool(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
        and tensor.numel()
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def array_of(tensor: Tensor | None) -> Any:
    """A view of the tensor's memory."""
    return None if tensor is None else tensor.numpy(force=True)


def tensor_of(array: Array | None) -> Any:
    return None if array is None else torch.from_numpy(array)


def workers() -> int:
    """PyTorch's own count: both then use one team, which OpenMP would rebuild at each change of size."""
    return int(torch.get_num_threads())


def is_plain_backward(*gradients: Tensor | None) -> bool:
    """False if these gradients will be differentiated in turn, or are batched."""
    return not torch.is_grad_enabled() and can_take(*(g for g in gradients if g is not None))


def pytorchs_gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Repeat a forward pass in PyTorch's own operators, and differentiate that."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One input may be another, or be computed from it. Views tell the direct paths apart.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = [pair for pair in zip(function(*views), gradients, strict=True) if pair[1] is not None]
    wanted: list[Any] = [view for view, needed in zip(views, needs, strict=True) if needed]
    outputs, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=keeps_graph, allow_unused=True))
    return [next(found) if needed else None for needed in needs]
