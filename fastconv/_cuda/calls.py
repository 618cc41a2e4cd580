"""The four convolution functions on a device. The CPU's own checks see stand-ins for the arrays."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import signature
from typing import Any, TypeVar

from fastconv._api.call import result_type
from fastconv._api.conv import conv, conv_transpose, describe_conv
from fastconv._api.dispatch import Request
from fastconv._api.gradients import conv_backward_data, conv_backward_weights, describe_data, describe_weights
from fastconv._api.inputs import FLOAT64, type_name
from fastconv._api.post import Op, Program, as_ops, instructions_of
from fastconv._api.quantized_conv import is_quantized
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._cuda.arrays import DeviceArray, as_device, cupy, mark, stand_in, together
from fastconv._cuda.passes import Forward, Sums, Weights
from fastconv._cuda.post import Steps
from fastconv._cuda.quantized import Lowered
from fastconv._graph.ops.window import shape_argument
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances

Options = dict[str, Any]
P = TypeVar("P", Forward, Weights)

_passes: BoundedCache[Hashable, Any] = BoundedCache(256)
_ALREADY_CURRENT = nullcontext()


def _on(ordinal: int) -> AbstractContextManager[Any]:
    cuda = cupy().cuda
    return _ALREADY_CURRENT if cuda.runtime.getDevice() == ordinal else cuda.Device(ordinal)


def _planned(check: Callable[..., P], arrays: list[DeviceArray], options: Options, *others: Any) -> P:
    """The pass of these arguments, from the cache if it can be."""
    plain = fingerprint(*others, *options.values())
    key = check, arrays[0].data.device_id, *map(mark, arrays), plain, circumstances()
    planned: P | None = _passes.get(key)
    if planned is None:
        planned = check(*arrays, *others, options)
        planned.plan()
        if plain is not None:
            _passes.keep(key, planned)
    return planned


def _typed(options: Options, out: DeviceArray | None) -> Options:
    """The options for checks that do not see `out`. Its type may widen the arithmetic, but not narrow it."""
    widens = out is not None and type_name(result_type(options["dtype"], out)) == "float64"
    return {**options, "dtype": FLOAT64} if widens else options


def _check_forward(
    x: DeviceArray, w: DeviceArray, bias: DeviceArray, out: DeviceArray, sums: Sums, options: Options
) -> Forward:
    stand_ins: list[Any] = [None if array is None else stand_in(array) for array in (x, w, bias)]
    return Forward(describe_conv(*stand_ins, **_typed(options, out)), x, w, out, sums)


def _check_data(dy: DeviceArray, w: DeviceArray, out: DeviceArray, x_shape: Any, options: Options) -> Forward:
    return Forward(describe_data(stand_in(dy), stand_in(w), x_shape, **_typed(options, out)), dy, w, out)


def _check_weights(x: DeviceArray, dy: DeviceArray, w_shape: Any, options: Options) -> Weights:
    described = describe_weights(stand_in(x), stand_in(dy), w_shape, **options)
    return Weights(described, x, dy, shape_argument("w_shape", w_shape))


def _program(ops: list[Op], forward: Forward) -> Program:
    return instructions_of(ops, forward.y.shape, forward.geometry.y.channels, on_host=False)


def _device_of(x: Any) -> int:
    return int(as_device("x", x.values if type(x) is Quantized else x).data.device_id)


def convolve(x: Any, w: Any, bias: Any, ops: list[Op], out: Any, options: Options) -> Any:
    with _on(_device_of(x)):
        if not is_quantized(x, w, ops):
            arrays = x, w, bias, out = together(x=x, w=w, bias=bias, out=out)
            forward = _planned(_check_forward, arrays, options, "real")
            return forward(x, w, bias, _program(ops, forward), out)
        call = Lowered.of(x, w, bias, ops, out, options)
        forward = _planned(_check_forward, call.arrays, call.options, call.sums)
        x, w, bias, out = call.arrays
        y = forward(x, w, bias, _program(ops, forward), out, call.quantization, call.is_exact)
        return call.ending.wrap(y)


def backward_data(dy: Any, w: Any, x_shape: Any, out: Any, options: Options) -> DeviceArray:
    arrays = dy, w, out = together(dy=dy, w=w, out=out)
    with _on(dy.data.device_id):
        return _planned(_check_data, arrays, options, x_shape)(dy, w, None, (), out)


def backward_weights(x: Any, dy: Any, w_shape: Any, options: Options) -> tuple[DeviceArray, DeviceArray]:
    arrays = x, dy = together(x=x, dy=dy)
    with _on(x.data.device_id):
        return _planned(_check_weights, arrays, options, w_shape)(x, dy)


def _request(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Request:
    bound = signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    options = dict(bound.arguments)

    def take(*names: str) -> list[DeviceArray]:
        return together(**{name: options.pop(name) for name in names})

    if function is conv_backward_weights:
        x, dy = take("x", "dy")
        return _check_weights(x, dy, options.pop("w_shape"), options).request
    if function is conv_backward_data:
        dy, w, out = take("dy", "w", "out")
        return _check_data(dy, w, out, options.pop("x_shape"), options).request
    x, w, bias, post, out = map(options.pop, ("x", "w", "bias", "post", "out"))
    with _on(_device_of(x)):
        call = Lowered.of(
            x, w, bias, as_ops(post), out, {**options, "transposed": function is conv_transpose}
        )
    x, w, bias, out = call.arrays
    forward = _check_forward(x, w, bias, out, call.sums, call.options)
    Steps(_program(call.ending.ops, forward), forward.geometry.frame.axes, forward.ordinal)
    return forward.request


def describer_of(function: Callable[..., Any]) -> Callable[..., Request] | None:
    """What `explain` and `tune` call for arrays on a device; None if `function` has no GPU form."""
    known = (conv, conv_transpose, conv_backward_data, conv_backward_weights)
    return partial(_request, function) if function in known else None
