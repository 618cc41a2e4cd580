"""The public names and their signatures. Users' programs depend on them: add to them, but change none."""

import inspect
from functools import reduce

import numpy as np
import pytest

import fastconv as fc
from fastconv import reference

WINDOW = "stride=1, padding=0, dilation=1, groups=1"
CONV = f"{WINDOW}, padding_mode='zeros', channels_last=False"
TRANSPOSED = f"output_padding=0, {WINDOW}, channels_last=False"
RUN = "method='auto', workers=None"
RESULT = "post=None, dtype=None, out=None, workers=None"
NORM = f"weight=None, bias=None, *, eps=1e-05, channels_last=False, {RESULT}"
POOL = f"x, size, *, stride=None, padding=0, {{}}, channels_last=False, out=None, {RUN}"
STACK = f"batch_first=False, reverse=False, merge='concat', prefix='', {RUN}"
CALL = STACK.replace(RUN, f"dropout=0.0, rng=None, {RUN}")
PLAIN_OPS = (
    "relu relu6 sigmoid tanh silu gelu gelu_tanh hardswish mish softplus exp log sqrt square abs round"
)
SIGNATURES = {
    "conv": f"x, w, bias=None, *, {CONV}, post=None, dtype=None, out=None, {RUN}",
    "conv_transpose": f"x, w, bias=None, *, {TRANSPOSED}, post=None, dtype=None, out=None, {RUN}",
    "conv_backward_data": f"dy, w, x_shape, *, {CONV}, dtype=None, out=None, {RUN}",
    "conv_backward_weights": f"x, dy, w_shape, *, {CONV}, dtype=None, {RUN}",
    "Conv": f"w, bias=None, *, {CONV}, post=None, dtype=None, {RUN}",
    "ConvTranspose": f"w, bias=None, *, {TRANSPOSED}, post=None, dtype=None, {RUN}",
    "Chain": "layers",
    "Network": "function, *, workers=None",
    "Network.from_onnx": "model, *, workers=None",
    **{f"Network.{name}": "self, /, *args, **keywords" for name in ("__call__", "profile")},
    **{f"{name}.__call__": "self, x, *, post=None, out=None" for name in ("Conv", "ConvTranspose", "Chain")},
    **{
        f"{name}.stream": "self, chunk, state=None, *, post=None, flush=False"
        for name in ("Conv", "ConvTranspose", "Chain")
    },
    "Network.stream": "self, chunk, state=None, *, flush=False, axis=None, **keywords",
    "StreamState": "",
    **{f"StreamState.{name}": "self, rows" for name in ("select", "reset")},
    "StreamState.stack": "states",
    "max_pool": POOL.format("dilation=1, ceil_mode=False"),
    "avg_pool": POOL.format("ceil_mode=False, count_include_pad=True"),
    "resize": (
        "x, size=None, *, scale=None, mode='nearest', align_corners=False, channels_last=False, post=None, "
        "dtype=None, out=None, workers=None"
    ),
    "matmul": f"a, b, *, {RESULT}",
    "linear": f"x, w, bias=None, *, {RESULT}",
    "Linear": "w, bias=None, *, post=None, dtype=None, workers=None",
    "Linear.__call__": "self, x, *, post=None, out=None",
    **dict.fromkeys(("softmax", "log_softmax"), f"x, axis=-1, *, {RESULT}"),
    "layer_norm": f"x, weight=None, bias=None, *, axis=-1, eps=1e-05, {RESULT}",
    "group_norm": f"x, groups, {NORM}",
    "batch_norm": f"x, mean, var, {NORM.replace('*', '*, training=False, momentum=0.1')}",
    "fold_batch_norm": (
        "w, bias, mean, var, gamma=None, beta=None, *, eps=1e-05, transposed=False, groups=None"
    ),
    **{f"ops.{name}": "" for name in PLAIN_OPS.split()},
    **{f"ops.{name}": "a" for name in ("sub", "mul", "div", "minimum", "maximum")},
    "ops.leaky_relu": "slope=0.01",
    "ops.elu": "alpha=1.0",
    "ops.clip": "low, high",
    "ops.hardsigmoid": f"alpha={1 / 6}, beta=0.5",
    "ops.pow": "exponent",
    "ops.linear": "scale, shift",
    "ops.prelu": "slope",
    "ops.add": "a, scale=1.0",
    "ops.quantize": f"scale, zero_point=0, dtype={np.int8}",
    "rnn": f"x, weights, state=None, *, activation='tanh', lengths=None, {CALL}",
    "lstm": f"x, weights, state=None, *, lengths=None, {CALL}",
    "gru": f"x, weights, state=None, attention=None, *, linear_before_reset=True, lengths=None, {CALL}",
    "RNN": f"weights, *, activation='tanh', {STACK}",
    "LSTM": f"weights, *, {STACK}",
    "GRU": f"weights, *, linear_before_reset=True, {STACK}",
    **{f"{name}.__call__": "self, x, state=None, lengths=None" for name in ("RNN", "LSTM")},
    **{f"{name}.step": "self, x, state=None" for name in ("RNN", "LSTM")},
    "GRU.__call__": "self, x, state=None, lengths=None, *, attention=None",
    "GRU.step": "self, x, state=None, attention=None",
    **{f"{name}.from_onnx": "W, R, B=None, P=None, **attributes" for name in ("RNN", "LSTM", "GRU")},
    **{f"{name}.from_keras": "weights, **options" for name in ("RNN", "LSTM", "GRU")},
    "Quantized": "values, scale, zero_point=0, axis=None",
    "Quantized.from_float": f"a, dtype={np.int8}, axis=None",
    "Quantized.dequantize": "self",
    "vjp": "function, /, *args, **options",
    "explain": "function, /, *args, **options",
    "tune": "function, /, *args, budget=2.0, exhaustive=False, **options",
    "set_config": "**settings",
    "config_context": "**settings",
    **dict.fromkeys(("get_config", "show_config", "available_isas"), ""),
}


def parameters(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


def test_every_public_name_keeps_its_signature():
    found = {name: inspect.Signature(parameters(reduce(getattr, name.split("."), fc))) for name in SIGNATURES}
    assert {name: str(signature)[1:-1] for name, signature in found.items()} == SIGNATURES
    public = {*fc.__all__, *(f"ops.{name}" for name in fc.ops.__all__)}
    assert public - set(SIGNATURES) == {"ops", "__version__"}


@pytest.mark.parametrize("name", sorted({*fc.__all__} & {*reference.__all__}))
def test_the_reference_takes_the_same_arguments(name):
    ours, twins = (inspect.Signature(parameters(getattr(module, name))) for module in (fc, reference))
    assert twins == ours


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool", "avg_pool", "rnn", "lstm", "gru"])
@pytest.mark.parametrize("caller", [fc.explain, fc.tune, fc.vjp])
def test_arguments_that_do_not_fit_are_refused_in_the_name_of_their_function(caller, name):
    function, x = getattr(fc, name), np.ones((1, 1, 2))
    with pytest.raises(TypeError, match=f"^{name} takes no argument 'transposed'; it takes x, "):
        caller(function, x, x, transposed=True)
    with pytest.raises(TypeError, match=f"^{name} cannot take these arguments: missing"):
        caller(function, x)


def test_an_unknown_key_is_a_value_error_whatever_it_holds():
    weights = {"weight_ih": [[1.0]], "weight_hh": [[1.0]]}
    with pytest.raises(ValueError, match="unknown key '_extra_state'"):
        fc.rnn([[1.0]], weights | {"_extra_state": {"epoch": 3}})
    with pytest.raises(TypeError, match="bias_ih must hold"):
        fc.rnn([[1.0]], weights | {"bias_ih": "text"})


def test_an_array_in_place_of_an_ops_argument_gets_the_mend():
    with pytest.raises(ValueError, match=r"slope must be one number, got shape \(99,\); to run an op"):
        fc.ops.leaky_relu(np.ones(99))


def test_a_pool_of_integers_gives_float64_unless_out_has_another_type():
    x = np.array([[[3, 255, 0, 1]]], np.uint8)
    assert fc.max_pool(x, 2).dtype == fc.avg_pool(x, 2).dtype == np.float64
    assert fc.max_pool(x, 2, out=np.empty((1, 1, 2), np.uint8)).tolist() == [[[255, 1]]]
