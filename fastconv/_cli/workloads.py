"""Turns a case into a call of the public interface on random arrays, and checks it against the reference."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

import fastconv as fc
from fastconv import reference
from fastconv._cli.cases import Case
from fastconv._cli.samples import in_order, rnn_sample
from fastconv._core.dtypes import Array
from fastconv._core.problem import ConvProblem, Order
from fastconv._core.rnn import RnnProblem
from fastconv._planner.tuning.samples import noise, relative_error


class Workload(NamedTuple):
    described: Any  #: a `partial` that `explain` and `tune` can take apart
    start: Callable[[], Callable[[], Any]]  #: gives the call to time
    expected: Callable[[], Any]

    def plan(self, planner: Callable[..., Any] = fc.explain, **options: Any) -> Any:
        return planner(self.described.func, *self.described.args, **self.described.keywords, **options)

    def error(self, result: Any) -> float:
        return relative_error(list(_arrays(result)), list(_arrays(self.expected())))


def _arrays(result: Any) -> Iterator[Array]:
    if isinstance(result, dict):
        result = tuple(result[key] for key in sorted(result))
    if isinstance(result, tuple):
        for part in result:
            yield from _arrays(part)
    elif result is not None:
        yield result


def workload_of(case: Case, method: str) -> Workload:
    if isinstance(case.problem, RnnProblem):
        return _recurrence(case.problem, method)
    if case.problem.kind == "transposed" and case.problem.mode != "zeros":  # only a gradient has a mode
        return _convolution("backward_data", case.problem.adjoint()._replace(prepared=False), method)
    return _convolution(case.pass_name, case.problem, method)


def _window(problem: ConvProblem) -> dict[str, Any]:
    """The options that give the problem's output sizes."""
    transposed = problem.kind == "transposed"
    fine, coarse = (problem.output, problem.size) if transposed else (problem.size, problem.output)
    axes = []
    for axis in range(3 - problem.rank, 3):
        after = problem.span(axis, coarse[axis]) - problem.pad[axis] - fine[axis]
        stride, dilation, unread = problem.stride[axis], problem.dilation[axis], max(0, -after)
        # A problem forgets a stride that is never taken, and the dilation of a single tap.
        if coarse[axis] == 1:
            stride = max(stride, unread + 1)
        elif problem.kernel[axis] == 1:
            dilation = max(dilation, unread + 1)
        axes.append((stride, dilation, (problem.pad[axis], max(0, after)), unread))
    options = dict(
        zip(("stride", "dilation", "padding", "output_padding"), zip(*axes, strict=True), strict=True)
    )
    if not transposed:
        del options["output_padding"]
    return options


def _convolution(pass_name: str, problem: ConvProblem, method: str) -> Workload:
    rank, last, transposed = problem.rank, problem.x_order.channels_inner, problem.kind == "transposed"
    options = _window(problem)
    options.update(groups=problem.groups, channels_last=last, dtype=problem.dtype)
    if problem.mode != "zeros":
        options["padding_mode"] = problem.mode

    def image(channels: int, size: tuple[int, ...], order: Order, dtype: str, seed: int) -> Array:
        array = in_order((problem.batch, channels, *size[-rank:]), dtype, order, seed)
        return np.moveaxis(array, 1, -1) if last else array

    input_type = "int16" if problem.exact else problem.dtype
    x_type, y_type = input_type, problem.dtype
    if pass_name == "backward_data":
        x_type, y_type = y_type, x_type
    x = image(problem.in_channels, problem.size, problem.x_order, x_type, 0)
    new_y = partial(image, problem.out_channels, problem.output, problem.y_order, y_type, 1)
    channels = (
        (problem.in_channels, problem.group_outputs)
        if transposed
        else (problem.out_channels, problem.group_inputs)
    )
    w = noise(
        (*channels, *problem.kernel[-rank:]),
        problem.dtype,
        2,
        prod(problem.kernel, start=channels[1]) ** -0.5,
    )
    args: tuple[Any, ...]
    own: dict[str, Any] = {}
    if pass_name == "backward_data":
        name, args = "conv_backward_data", (new_y(), w, x.shape)
        own = {} if problem.x_order == Order(problem.y_order.channels_inner) else {"out": x}
    elif pass_name == "backward_weights":
        name, args = "conv_backward_weights", (x, new_y(), w.shape)
    else:
        name = "conv_transpose" if transposed else "conv"
        args = (x, w, noise((problem.out_channels,), problem.dtype, 3))
        own = {} if problem.y_order == Order(last) else {"out": new_y()}
    if problem.prepared:
        layer = (fc.ConvTranspose if transposed else fc.Conv)(*args[1:], **options, method=method)
        call = partial(layer, x, **own)
    else:
        call = partial(getattr(fc, name), *args, **options, **own, method=method)
    return Workload(call, lambda: call, partial(getattr(reference, name), *args, **options))


def _recurrence(problem: RnnProblem, method: str) -> Workload:
    net, sample = problem.network, rnn_sample(problem)
    name = net.traits.function
    options: dict[str, Any] = {"reverse": net.direction == "reverse"}
    options |= {"merge": "sum"} if net.direction == "sum" else {}
    options |= {"activation": net.cell} if name == "rnn" else {}
    options |= {"linear_before_reset": net.cell == "gru"} if name == "gru" else {}
    per_call = {"lengths": sample.lengths} | ({"attention": sample.attention} if problem.attention else {})
    state = sample.states if net.traits.has_memory else sample.states[0]
    args, twin = (sample.x, sample.weights, state), getattr(reference, name)
    if problem.backward:
        record = partial(fc.vjp, getattr(fc, name), *args, **options, **per_call, method=method)
        return Workload(
            record,
            lambda: partial(record()[1], sample.dy),
            lambda: reference.vjp(twin, *args, **options, **per_call)[1](sample.dy),
        )
    call = partial(
        getattr(fc, name.upper())(sample.weights, **options, method=method), sample.x, state, **per_call
    )
    return Workload(call, lambda: call, partial(twin, *args, **options, **per_call))
