"""Depthwise and grouped convolution of CUDA tensors, where that is quicker than PyTorch's.

The kernels get the tensors' addresses and PyTorch's current stream, and all memory is PyTorch's. So they
are ordered, captured in graphs and accounted for as its own are.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import accumulate, compress
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fastconv._core import settings
from fastconv._core.device import DEVICE_ALIGNMENT
from fastconv._core.dtypes import DType
from fastconv._core.sizes import Formulas
from fastconv._cuda.builder import DeviceProgram
from fastconv._cuda.heuristics.pixels import FEWEST_CHANNELS
from fastconv._graph.graph import Graph
from fastconv._graph.ops import conv, geometry
from fastconv._graph.ops.conv_grad import BackwardWeights, conv_gradients
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._heuristics.threads import round_up
from fastconv._kernels.calls.launches import Launches
from fastconv._planner.lower import lower
from fastconv.interop.torch._formats import Layout, Results, layouts_of
from fastconv.interop.torch._gains import DENSE, why_slower
from fastconv.interop.torch._layer import Layer, Options
from fastconv.interop.torch._tensors import (
    ORDINARY,
    event,
    needs_gradient,
    pytorchs_gradients,
    type_of,
    why_not_now,
)

_FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}
_FLOATS = {torch.float32, torch.float16, torch.bfloat16}
_SCRATCH_ALIGNMENT = 256
#: A tensor's layout, and its type in PyTorch.
_Typed = tuple[Layout, Any]


def _numpy_type(dtype: Any) -> DType:
    return np.dtype(np.float16 if dtype is torch.float16 else type_of(dtype))


class _Pass(NamedTuple):
    """A program whose inputs are dense and aligned."""

    launches: Launches
    results: Sequence[_Typed]
    scratch: Sequence[int]  #: where each temporary starts, and then the end; nothing if there are none

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        launches, kinds, scratch = self
        if torch._C._cuda_getDevice() != launches.ordinal:
            with torch.cuda.device(launches.ordinal):
                return self(*tensors)
        results = [tensors[0].new_empty_strided(*layout, dtype=dtype) for layout, dtype in kinds]
        addresses = [*map(Tensor.data_ptr, (*tensors, *results))]
        if scratch:
            memory = tensors[0].new_empty(scratch[-1], dtype=torch.uint8)
            addresses += [memory.data_ptr() + start for start in scratch[:-1]]
        launches.queue(torch._C._cuda_getCurrentRawStream(launches.ordinal), addresses)
        return results


class _Plan:
    """The passes of one layer on one size. Each is compiled when it is first needed."""

    def __init__(self, layer: Layer, layouts: Results, dtype: Any, w_dtype: Any, ordinal: int) -> None:
        self.layer, self.name, self.dtype, self.w_dtype = layer, layer.name, dtype, w_dtype
        self.format = _FORMATS[len(layer.stride)] if layouts.y.is_last else torch.contiguous_format
        self._layouts, self._ordinal, self._settings = layouts, ordinal, settings.current()
        w = tuple(layouts.dw.shape)
        self._x, self._y = (Layout.dense(layouts.dx.shape, layouts.y.is_last), dtype), (layouts.y, dtype)
        self._w, self._bias = ((Layout.dense(shape), w_dtype) for shape in (w, layouts.y.shape[1:2]))
        self._options = geometry.Options.of(
            w, transposed=layer.output_padding is not None, **layer.keywords()
        )
        self._passes: dict[object, _Pass] = {}

    def _compiled(
        self, build: Callable[..., Any], inputs: Sequence[_Typed], wanted: Sequence[_Typed]
    ) -> _Pass:
        """A result has the layout that is `wanted`, unless that is another order than the kernels'."""
        values = []
        for slot, ((shape, steps), dtype) in enumerate(inputs):
            strides = tuple(step * dtype.itemsize for step in steps)
            spec = TensorSpec(tuple(shape), strides, _numpy_type(dtype), device=self._ordinal)
            values.append(Value(spec, Memory(slot=slot)))
        graph = Graph(Formulas(()), values, None)
        with settings.restored(self._settings):
            graph.results = tuple(build(graph, *values))
            launches = cast(DeviceProgram, lower(graph)).launches
        results = []
        for value, (layout, dtype) in zip(graph.results, wanted, strict=True):
            made = Layout(value.shape, tuple(step // dtype.itemsize for step in value.spec.strides))
            results.append((layout if layout.is_like(made) else made, dtype))
        sizes = [round_up(size, _SCRATCH_ALIGNMENT) for size in launches.sizes[len(results) :]]
        return _Pass(launches, results, [0, *accumulate(sizes)] if sizes else [])

    def _add_forward(self, graph: Graph, x: Value, w: Value, bias: Value | None = None) -> list[Value]:
        op = conv.Conv(self._options, x.dtype, channels_inner=self._layouts.y.is_last)
        return [conv.convolve(graph, op, x, w, bias, ())]

    def _add_gradients(self, needs: Sequence[bool], graph: Graph, x: Value, w: Value, dy: Value) -> Any:
        """Each has the type of its own array."""
        of_x, of_w = (BackwardWeights(self._options, own.dtype) for own in (x, w))
        dx, *_ = conv_gradients(graph, of_x, x, w, dy, (needs[0], False, False))
        _, dw, dbias = conv_gradients(graph, of_w, x, w, dy, (False, *needs[1:]))
        return compress((dx, dw, dbias), needs)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        tensors = (x, w) if bias is None else (x, w, bias)
        if (count := len(tensors)) not in self._passes:
            inputs = [self._x, self._w, self._bias][:count]
            self._passes[count] = self._compiled(self._add_forward, inputs, [self._y])
        with event(self.name):
            return self._passes[count](*tensors)[0]

    def gradients(self, x: Tensor, w: Tensor, dy: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """Of x, w and the bias. The bias's is PyTorch's, unless it comes with that of the weights."""
        own = needs[0], needs[1], needs[2] and needs[1] and self.layer.output_padding is None
        if own not in self._passes and any(own):
            wanted = (self._layouts.dx, self.dtype), (self._layouts.dw, self.w_dtype), self._bias
            inputs = [self._x, self._w, self._y]
            self._passes[own] = self._compiled(
                partial(self._add_gradients, own), inputs, [*compress(wanted, own)]
            )
        with event(f"{self.name}_backward"):
            made = iter(self._passes[own](x, w, _dense(dy, self.format)) if any(own) else ())
            found = [next(made) if need else None for need in own]
            if needs[2] and not own[2]:
                found[2] = dy.sum([0, *range(2, dy.ndim)], dtype=self.w_dtype)
        return found

    def fits(self, x: Tensor, w: Tensor) -> bool:
        shapes = self._layouts.dx.shape, self._layouts.dw.shape
        return (
            x.dtype is self.dtype
            and w.dtype is self.w_dtype
            and (x.shape, w.shape) == shapes
            and (x.get_device() == w.get_device() == self._ordinal)
        )

    def in_pytorch(self, *tensors: Tensor | None) -> list[Tensor]:
        return self.layer.in_pytorch(*(None if own is None else own.to(self.dtype) for own in tensors))


def _dense(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    tensor = tensor.contiguous(memory_format=memory_format)
    return tensor.clone() if tensor.data_ptr() % DEVICE_ALIGNMENT else tensor


@lru_cache(1024)
def _plan(
    options: Any, x: Any, w: Any, bias: Any, types: Any, ordinal: int, trains: bool, _circumstances: object
) -> _Plan | str:
    """`types` has that of the result, and that of the weights as they are given."""
    x, w, layer, (dtype, w_dtype) = Layout(*x), Layout(*w), Options(*options).layer(w[0]), types
    if layer is None or (shape := layer.result_shape(x.shape, w.shape, bias)) is None:
        return "the options do not fit the tensors, or output_padding is not below the stride"
    if len(x.shape) != len(w.shape) or not prod(x.shape) * prod(w.shape):
        return "the input is empty, or has no batch axis"
    if torch.bfloat16 in types and type_of(torch.bfloat16) is None:
        return "bfloat16 needs the package ml_dtypes"
    layouts = layouts_of(layer, x, w, shape, dtype, on_cuda=True)
    if reason := why_slower(layer, w.shape, layouts.y, dtype.itemsize, trains):
        return reason
    if torch.version.hip or not find_spec("cupy"):
        return "CUDA tensors need the package CuPy"
    # Only tensor cores need factors of one type. Elsewhere a cast would only cost launches.
    is_wide = min(w.shape[0] // layer.groups, w.shape[1]) >= FEWEST_CHANNELS
    return _Plan(layer, layouts, dtype, dtype if is_wide else w_dtype, ordinal)


def _why_not(ordinal: int, *tensors: Any) -> str | None:
    if reason := why_not_now():
        return reason
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in ORDINARY
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_neg())
            and torch._C._has_storage(tensor)
            and tensor.get_device() == ordinal
        ):
            return "the tensors are not all ordinary, dense and on one device"
    return None


def convolve(options: tuple[Any, ...], x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | str:
    """As `_conv.convolve`."""
    if options[4] == 1:
        return DENSE
    if reason := _why_not(ordinal := x.get_device(), x, w, bias):
        return reason
    dtype, is_cast = x.dtype, torch.is_autocast_enabled("cuda")
    types = {dtype, w.dtype, dtype if bias is None else bias.dtype}
    if not types <= _FLOATS or (len(types) > 1 and not is_cast):
        return "the tensors are not all float32, all float16 or all bfloat16"
    try:
        hash(options)
    except TypeError:
        return "an option is a list, and not a tuple"
    dtype, trains = torch.get_autocast_dtype("cuda") if is_cast else dtype, needs_gradient(x, w, bias)
    layouts = (x.shape, x.stride()), (w.shape, w.stride()), None if bias is None else bias.shape
    now = settings.current(), torch._C._get_cudnn_enabled()
    if isinstance(plan := _plan(options, *layouts, (dtype, w.dtype), ordinal, trains, now), str):
        return plan
    x = _dense(x if x.dtype is dtype else x.to(dtype), plan.format)
    w = (w if w.dtype is plan.w_dtype else w.to(plan.w_dtype)).contiguous()
    if bias is not None:
        bias = (bias if bias.dtype is plan.w_dtype else bias.to(plan.w_dtype)).contiguous()
    return _apply(x, w, bias, plan) if trains else plan.forward(x, w, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, plan: _Plan) -> Tensor:
        ctx.save_for_backward(x, w, bias)
        ctx.plan = plan
        return plan.forward(x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, bias), plan, needs = ctx.saved_tensors, ctx.plan, ctx.needs_input_grad[:3]
        is_plain = not torch.is_grad_enabled() and not _why_not(x.get_device(), dy)
        # Assigning to a tensor's `data`, or a hook for saved tensors, may have changed what was saved.
        if is_plain and plan.fits(x, w):
            return (*plan.gradients(_dense(x, plan.format), w.contiguous(), dy, needs), None)
        return (*pytorchs_gradients(plan.in_pytorch, (x, w, bias), needs, [dy]), None)


# `apply` less its Python wrapper, which serves only torch.func and takes as long as a launch.
_apply = super(torch.autograd.Function, _Convolution).apply
