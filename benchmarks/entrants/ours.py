"""fastconv's entrant. A case's builder also returns the name of the solver that it runs."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.entrants import Entrant, Setup
from benchmarks.harness.cases import (
    ConvArrays,
    ConvCase,
    RnnArrays,
    RnnCase,
    join_state,
    split_state,
    to_channels_last,
)
from benchmarks.harness.low_precision import IntegerArrays
from benchmarks.models.networks import Layer

NAME = "fastconv"


def conv(case: ConvCase, arrays: ConvArrays | IntegerArrays, setup: Setup) -> tuple[Entrant, str]:
    channels_last = setup.layout == "nhwc"
    options = {
        **case.options,
        "channels_last": channels_last,
        "method": setup.method,
        "workers": setup.workers,
    }
    x, w, bias = to_channels_last(arrays.x) if channels_last else arrays.x, arrays.w, arrays.bias
    if isinstance(arrays, IntegerArrays):
        x = fc.Quantized(x, arrays.x_scale, arrays.x_zero)
        w = fc.Quantized(w, arrays.w_scale, axis=None if case.transposed else 0)
        options["post"] = fc.ops.quantize(arrays.y_scale, arrays.y_zero, np.uint8)

    def channels_first(result: Any) -> np.ndarray:
        array = result.values if isinstance(result, fc.Quantized) else result
        return np.moveaxis(array, -1, 1) if channels_last else array

    if setup.gradients:
        dy = to_channels_last(arrays.dy) if channels_last else arrays.dy
        data = partial(fc.conv_backward_data, dy, w, x.shape, **options)
        weights = partial(fc.conv_backward_weights, x, dy, w.shape, **options)
        entrant = Entrant(NAME, lambda: (data(), *weights()), lambda out: [channels_first(out[0]), *out[1:]])
        return entrant, f"{_solver(data)}+{_solver(weights)}"
    if setup.pass_name == "forward":
        call = partial((fc.ConvTranspose if case.transposed else fc.Conv)(w, bias, **options), x)
    else:
        call = partial(fc.conv_transpose if case.transposed else fc.conv, x, w, bias, **options)
    return Entrant(NAME, call, lambda y: [channels_first(y)]), _solver(call)


def rnn(case: RnnCase, arrays: RnnArrays, setup: Setup) -> tuple[Entrant, str]:
    options = {"method": setup.method, "workers": setup.workers}
    state = join_state(arrays.states)
    call = partial(getattr(fc, case.cell), arrays.x, arrays.weights, state, **options)
    solver = _solver(call)

    def read(out: Any) -> list[np.ndarray]:
        return [out[0].reshape(arrays.dy.shape), *split_state(out[1])]

    def read_gradients(out: Any) -> list[np.ndarray]:
        return [out[0], *(out[1][key] for key in arrays.weights), *split_state(out[2])]

    if setup.gradients:
        forward = partial(fc.vjp, call.func, *call.args, **options)
        return Entrant(NAME, lambda: forward()[1](arrays.dy), read_gradients), solver
    if setup.pass_name == "forward":
        layer = getattr(fc, case.cell.upper())(arrays.weights, **options)
        call = (
            partial(layer.step, arrays.x[0], state)
            if case.is_single_step
            else partial(layer, arrays.x, state)
        )
    return Entrant(NAME, call, read), solver


def model(path: Path, feeds: dict[str, np.ndarray], setup: Setup) -> Entrant:
    return Entrant(NAME, partial(open_session(path, setup).run, None, feeds), list)


def open_session(path: Path, setup: Setup) -> Any:
    from fastconv.interop.onnx import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = setup.workers
    return InferenceSession(path, options)


def prepared_layer(layer: Layer) -> Any:
    return fc.Conv(layer.w, layer.bias, **layer.options, channels_last=True, post=layer.activation)


def _solver(call: partial[Any]) -> str:
    return fc.explain(call.func, *call.args, **call.keywords).method
