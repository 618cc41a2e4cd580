"""Accelerated convolutions under `torch.compile`: operators that any back end keeps whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fastconv._core import settings
from fastconv.interop.torch._conv import Call, convolve, forward, gradients
from fastconv.interop.torch._formats import Layout, Results
from fastconv.interop.torch._layer import Layer, Options
from fastconv.interop.torch._tensors import why_not_kind, why_not_now

#: The arguments that describe a `Layer`. A convolution that is not transposed has an empty `extra`.
_LAYER = "int[] stride, int[] pads, int[] dilation, int groups, str mode, int[] extra"


def is_stand_in(tensor: Any) -> bool:
    """Whether it is being compiled, and so has no elements."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def _is_exporting() -> bool:
    return bool(getattr(torch.compiler, "is_exporting", bool)())


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def convolution(x: Tensor, w: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    """One node of Dynamo's graph. `options` has the fields of `Options`."""
    own = Options(*options)
    if not is_stand_in(x):
        y = convolve(options, x, w, bias)
        return own.in_pytorch(x, w, bias) if type(y) is str else y
    y, layer = (
        own.in_pytorch(x, w, bias),
        own.layer(w.shape),
    )  # a back end drops it, if only its layout is read
    if layer is None or _is_exporting() or why_not_now() or why_not_kind(x) or not x.numel() * w.numel():
        return y
    pads, extra = [pad for pair in layer.padding for pad in pair], layer.output_padding or ()
    fields = layer.stride, pads, layer.dilation, layer.groups, layer.padding_mode, extra
    return _forward(x, w, bias, y.shape, y.stride(), *fields)


def _layer(stride: Any, pads: Any, dilation: Any, groups: int, mode: str, extra: Any) -> Layer:
    padding = tuple(zip(pads[::2], pads[1::2], strict=True))
    return Layer(tuple(stride), padding, tuple(dilation), groups, mode, tuple(extra) or None)


def _run_forward(x: Tensor, w: Tensor, bias: Tensor | None, shape: Any, strides: Any, *layer: Any) -> Tensor:
    y = Layout(shape, strides)
    return forward(x, w, bias, Call.of(_layer(*layer), Results(y, y, y)))


def _gradient_layouts(x: Tensor, w: Tensor, is_last: bool) -> Results:
    dx = Layout.dense(x.shape, is_last)
    return Results(dx, dx, Layout.dense(w.shape))


def _run_backward(x: Tensor, w: Tensor, dy: Tensor, is_last: bool, needs: Any, *layer: Any) -> list[Tensor]:
    call = Call.of(_layer(*layer), _gradient_layouts(x, w, is_last))
    found = gradients(x, w, dy, call, needs, settings.current().method)
    return [gradient for gradient in found if gradient is not None]


def _describe_backward(x: Tensor, w: Tensor, dy: Tensor, is_last: bool, needs: Any, *_: Any) -> list[Tensor]:
    layouts = (*_gradient_layouts(x, w, is_last)[1:], Layout.dense((dy.shape[1 - w.ndim],)))
    return [x.new_empty_strided(*layout) for layout, needed in zip(layouts, needs, strict=True) if needed]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.layer, ctx.is_last = inputs[5:], output.ndim == inputs[1].ndim and bool(output.stride(1) == 1)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    found = iter(_backward(*ctx.saved_tensors, dy, ctx.is_last, needs, *ctx.layer))
    # PyTorch takes an empty list for a list of tensors, and wants one back.
    rest: list[Any] = [[] if given == [] else None for given in ctx.needs_input_grad[3:]]
    return *(next(found) if needed else None for needed in needs), *rest


_forward = torch.library.custom_op(
    "fastconv::convolution",
    _run_forward,
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor? bias, SymInt[] shape, SymInt[] strides, {_LAYER}) -> Tensor",
)
_backward = torch.library.custom_op(
    "fastconv::convolution_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor x, Tensor w, Tensor dy, bool is_last, bool[] needs, {_LAYER}) -> Tensor[]",
)
_forward.register_fake(lambda x, w, bias, shape, strides, *_: x.new_empty_strided(shape, strides))
_backward.register_fake(_describe_backward)
_forward.register_autograd(_differentiate, setup_context=_save)
