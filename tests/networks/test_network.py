"""`Network` gives what its function gives, or says that it cannot."""

import collections
import copy
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special
from support.closeness import needs_numpy_2, on_numpy_2
from support.networks import assert_like

import fastconv as fc


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


W = normal(8, 4, 3, 3)
LAYER, LINEAR = fc.Conv(W, normal(8), padding=1), fc.Linear(normal(5, 4), normal(5))
CHAIN = fc.Chain([LAYER, fc.ConvTranspose(normal(8, 4, 2, 2), stride=2)])
RECURRENT = {"weight_ih_l0": normal(12, 4), "weight_hh_l0": normal(12, 3)}
LSTM, INTEGER = fc.LSTM(RECURRENT), fc.Conv(fc.Quantized.from_float(W, axis=0))
SHAPES = [(2, 4, 9, 10), (2, 4, 10, 9), (3, 4, 6, 17), (1, 4, 4, 4), (2, 4, 9, 10)]
Pair = collections.namedtuple("Pair", "first second")


def in_place(x):
    y = LAYER(x)
    y += 1
    y *= y.mean((2, 3), keepdims=True)
    same = y
    np.maximum(y, 0, out=y)
    y[:, 1, ::2] = x[:, 0, ::2]
    y[y > 3] = 3
    return same, fc.conv(x, W, padding=1, post=fc.ops.add(y), out=y)


FUNCTIONS = [
    in_place,
    lambda x: fc.softmax((LAYER(x, post="relu")[:, :4] + x).mean(axis=(2, 3)) @ W[0, :, 0], axis=1),
    lambda x: CHAIN(x, post=fc.ops.mul(x.sum())),
    lambda x: fc.conv(x, x[:1, :, :2, :2], x[0, 0, 0, :1]),
    lambda x: fc.conv(W, x[:1, :, :2, :2]) + fc.conv(W, W[:1, :, :2, :2]),
    lambda x: fc.conv_backward_data(LAYER(x), W, x.shape, padding=1),
    lambda x: (fc.max_pool(x, 2), fc.avg_pool(x, x.shape[2:]), fc.resize(x, [2 * n for n in x.shape[2:]])),
    on_numpy_2(
        lambda x: (LINEAR(x.swapaxes(1, 3)), fc.layer_norm(x), fc.group_norm(x, 2), fc.matmul(x, x.mT))
    ),
    on_numpy_2(
        lambda x: (LSTM(x[..., 0].transpose(2, 0, 1)), fc.lstm(x[:, :, 0].mT, RECURRENT, batch_first=True))
    ),
    lambda x: INTEGER(fc.ops.quantize(0.05)(x)) + fc.ops.quantize(0.1)(x).dequantize().sum(),
    on_numpy_2(
        lambda x: (-x, +x, abs(x), x**2, 2**x, x // 1, x % 2, 1 / x, x @ x.mT, ~(x > 0) & (x < -1) | (x == 1))
    ),
    lambda x: (
        np.sin(x),
        np.arctan2(x, 2),
        np.isfinite(x),
        special.erf(x),
        special.i0(x),
        x.round(),
        x.round(1),
    ),
    lambda x: (
        x[0],
        x[-1, ..., None, 1:-1:2],
        x[:, ::-1, 2],
        x[0, 0, 0, 0],
        x[:, :0],
        x[..., : x.shape[3] // 2],
    ),
    lambda x: (x[:, [3, 0, 0]], x[0, :, [[1], [2]]], x[..., 0, [2, 1]], x[:, np.arange(4) != 1], x[:, []]),
    lambda x: (x[:, x[0, :, 0].argmax(0)], np.take(x, [1, 2], 2), x.repeat(2, 3), np.flip(x, (1, 2))),
    lambda x: (x.reshape(len(x), -1), x.reshape((-1,)), x.ravel(), x.flatten(), x.T, np.moveaxis(x, 1, -1)),
    lambda x: (
        np.expand_dims(x, (0, -1)),
        x[:, :1].squeeze(1),
        x.squeeze(),
        np.broadcast_to(x[:, :1], x.shape),
    ),
    lambda x: (x.sum(), x.mean(1), x.max((0, 2), keepdims=True), np.min(x, -1), x.var(2), x.std(3, ddof=1)),
    lambda x: (x.sum(1, np.float64), (x > 0).sum(1), (x > 0).mean(), (x > 2).any(0), np.add.reduce(x)),
    lambda x: (np.concatenate([x, x.astype(float)], -1), np.stack([x[0, :, :3, :3], W[0]], 1)),
    lambda x: (np.split(x, 2, 1), np.split(x, [1, -1], 3), np.array_split(x, 3, 2), list(x)),
    lambda x: (
        np.pad(x, 1),
        np.pad(x, (0, 2), "reflect"),
        np.pad(x[0, 0], [(1, 2), (3, 0)], constant_values=(4, 5)),
    ),
    lambda x: np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 4), (0, -x.shape[3] % 4)], "edge"),
    lambda x: (np.where(x > 0, x, 0), np.where(W[0, :, :1, :1] > 0, 1, x), np.where(x > 0, 1, 2.5)),
    lambda x: (x.clip(0), x.clip(max=1), np.clip(x, x[0], np.float64(1)), np.clip(W[0, 0, 0, 0], x, None)),
    lambda x: (np.zeros_like(x), np.ones_like(x, int), np.full_like(x, 2), x + np.ones(x.shape)),
    on_numpy_2(
        lambda x: (
            x / x.shape[2],
            x * x.shape[3] ** -0.5,
            x * np.sqrt(x.size),
            x - math.log(x.shape[2]),
            x.shape[3] - x,
        )
    ),
    on_numpy_2(
        lambda x: (
            x / np.prod(x.shape[2:]),
            x[0, 0, 0] + np.arange(x.shape[3]),
            np.float32(2) * x.shape[2] * x,
        )
    ),
    lambda x: x + 1 if x.shape[2] > 9 else {f"{x.shape[3]}": x, "sizes": x.shape, "none": None, "half": 0.5},
    lambda x: x + isinstance(x.shape[2], int) + {9: 1, 10: 2}.get(x.shape[3], 3) + divmod(x.shape[2], 4)[1],
    lambda x: fc.Network(lambda y, by: Pair(LAYER(y) * by, y))(x + 1, by=2),
    lambda x: (),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_gives_what_the_function_gives_at_every_size(function):
    net = fc.Network(function)
    for x, results in [(x, net(x)) for x in (normal(*shape) for shape in SHAPES)]:
        assert_like(results, function(x))


TYPES = [bool, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float32, np.float64]


@needs_numpy_2
@pytest.mark.parametrize("first", TYPES)
@pytest.mark.parametrize("second", TYPES)
def test_types_are_promoted_as_in_numpy(first, second):
    def function(a, b):
        arithmetic = a + b, a * 2, a * 2.5, a / (b + 1), a * b[0, 0], a @ b, a < b, a * a.shape[0], np.sqrt(a)
        choices = (
            np.maximum(a, b),
            np.where(a, a, b),
            np.clip(a, 1, 2),
            np.clip(a, b, 2.5),
            np.concatenate([a, b]),
        )
        return arithmetic, choices, a.sum(0), a.mean(), a.max(1), a.var(0), a.astype(second), np.pad(a, 1)

    a, b = (np.arange(9).reshape(3, 3) % 4).astype(first), (np.arange(9).reshape(3, 3) % 5).astype(second)
    assert_like(fc.Network(function)(a, b), function(a, b))


@needs_numpy_2
def test_arguments_may_be_trees_with_numbers_and_keywords():
    def function(params, x, *, scale=1.0, name="y"):
        y = fc.conv(x, *params["layers"][0], stride=params["stride"]) * scale
        return {name: y, "kind": type(params["layers"]).__name__}

    net, x = fc.Network(function), normal(1, 4, 6, 6)
    for params in ({"layers": [(W, None)], "stride": 1}, {"stride": 2, "layers": (Pair(-W, normal(8)),)}):
        for keywords in (
            {},
            {"scale": 2.0},
            {"scale": np.float64(3), "name": "z"},
            {"scale": np.float64(4), "name": "z"},
        ):
            assert_like(net(params, x, **keywords), function(params, x, **keywords))


def test_quantized_arrays_go_in_and_out():
    def function(x):
        return INTEGER(x, post=fc.ops.quantize(0.3, 2))

    net = fc.Network(function)
    for x in (fc.Quantized.from_float(normal(1, 4, 6, 6) * scale) for scale in (1, 2)):
        y, expected = net(x), function(x)
        assert (y.scale, y.zero_point) == (expected.scale, expected.zero_point)
        np.testing.assert_array_equal(y.values, expected.values)


def test_constants_are_copied_once_and_arguments_never():
    w, x = W.copy(), normal(1, 4, 5, 5)
    closed, given = fc.Network(lambda x: fc.conv(x, w[::-1])), fc.Network(fc.conv)
    closed(x), given(x, w)
    w *= 2
    for x in (normal(1, 4, 5, 5), normal(2, 4, 30, 30), normal(3, 4, 9, 9)):
        assert_like(closed(x), fc.conv(x, W[::-1]))
        assert_like(given(x, w), fc.conv(x, 2 * W))


def test_an_array_that_the_function_refills_is_read_each_time():
    buffer = np.zeros(1, "f")

    def function(x):
        buffer[:] = len(x)
        y = x + buffer
        buffer[:] = 3
        return y * buffer

    net = fc.Network(function)
    for size in (2, 3, 4, 2):
        np.testing.assert_array_equal(net(np.zeros(size, "f")), np.full(size, 3 * size))


def test_sizes_of_a_class_share_a_trace():
    traces = []

    def function(x):
        traces.append(1)
        n, c, h, w = (y := LAYER(x)).shape
        return fc.resize(y, (2 * h, w)).reshape(n, c, 2 * h * w).sum(2) / (h * w)

    net = fc.Network(function)
    for size in range(113, 129):
        net(normal(1, 4, 60, size))
    assert len(traces) <= 3


def changes_a_view(x):
    y = x + 1
    y[0] += 1


def changes_a_base(x):
    part = (y := x + 1)[0]
    y += 1
    return part


def changes_settings(x):
    with fc.config_context(method="direct"):
        return LAYER(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (lambda x: x * float(x.max()), "Python number"),
        (lambda x: x.max().item(), r"\.item"),
        (np.asarray, "NumPy array"),
        (lambda x: fc.Conv(x), "NumPy array"),
        (np.median, "numpy.median"),
        (np.add.accumulate, "add.accumulate"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: np.where(x > 0), "one argument"),
        (lambda x: x.sum(initial=1), "initial"),
        (lambda x: np.pad(x, 1, "mean"), "'mean'"),
        (lambda x: x.reshape(-1, order="F"), "order"),
        (lambda x: x * 1j, "complex"),
        (lambda x: np.add(x, 1, out=x), "argument"),
        (lambda x: np.add(x, 1, out=np.empty(x.shape, "f")), "NumPy array"),
        (changes_a_view, "shares memory"),
        (changes_a_base, "shares memory"),
        (changes_settings, "settings"),
        (lambda x: object(), "results"),
    ],
)
def test_what_cannot_be_recorded_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        fc.Network(function)(normal(1, 4, 5, 5))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="from_onnx"):
        fc.Network("model.onnx")
    with pytest.raises(ValueError, match="workers"):
        fc.Network(LAYER, workers=0)
    with pytest.raises(ValueError, match="3 channels"):
        fc.Network(LAYER)(normal(1, 3, 5, 5))
    with pytest.raises(TypeError, match="complex"):
        fc.Network(LAYER)(normal(1, 4, 5, 5) * 1j)
    with pytest.raises(ValueError, match="empty axis"):
        fc.Network(np.max)(normal(0))


def test_a_tracer_cannot_outlive_its_trace_but_a_size_can():
    kept = []
    fc.Network(lambda x: kept.extend([x, x.shape[0]]))(normal(20))
    with pytest.raises(TypeError, match="beyond the trace"):
        kept[0] + 1
    with pytest.raises(TypeError, match="beyond the trace"):
        fc.Network(lambda x: x + kept[0])(normal(20))
    assert fc.Network(lambda x: x[: x.shape[0] - kept[1]])(normal(23)).shape == (3,)


def test_threads_share_a_network():
    net, inputs = fc.Network(FUNCTIONS[1]), [normal(1, 4, 3 + i % 7, 20) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, list(pool.map(net, inputs)), strict=True):
            assert_like(y, FUNCTIONS[1](x))


def test_a_network_keeps_no_input_and_is_freed():
    x, net = normal(1, 4, 5, 5), fc.Network(FUNCTIONS[1])
    net(x)
    given, own = weakref.ref(x), weakref.ref(net)
    del x
    assert given() is None
    del net
    gc.collect()
    assert own() is None


@fc.Network
def decorated(x):
    return LAYER(x) + 1


@pytest.mark.parametrize("net", [decorated, fc.Network(in_place, workers=1), fc.Network(CHAIN)])
def test_it_pickles(net):
    x = normal(1, 4, 5, 5)
    for other in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert repr(other) == repr(net)
        assert_like(other(x), net(x))


def test_explain_and_profile_list_the_steps():
    net, x = fc.Network(lambda x: np.arctan(LAYER(x, post="relu")), workers=1), normal(8, 4, 60, 60)
    plan, timed = fc.explain(net, x), net.profile(x)
    conv, host, *_ = plan.steps
    assert (conv.op, conv.fused, conv.shape, conv.workers) == ("conv 3x3", ("relu",), (8, 8, 60, 60), 1)
    assert conv.method in fc.explain(LAYER, x).candidates
    assert (host.op, host.is_host, conv.is_host) == ("arctan", True, False)
    assert "HOST" in str(plan)
    assert plan.memory_bytes >= conv.result_bytes == 2 * x.nbytes
    assert plan.seconds is conv.seconds is None
    assert [step._replace(seconds=None) for step in timed.steps] == list(plan.steps)
    assert all(step.seconds > 0 for step in timed.steps)
    assert fc.explain(net, x[..., :59]).steps[0].shape == (8, 8, 60, 59)
