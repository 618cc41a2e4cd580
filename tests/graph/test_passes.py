"""Each pass where it applies, and where it nearly does. `steps_of` also compares with the eager results."""

import numpy as np
import pytest
from scipy.special import erf, expit
from support.networks import assert_like, layer_norm, steps_of

import fastconv as fc
from fastconv._graph.passes import affine


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X, W, W1 = normal(2, 8, 6, 8), normal(8, 8, 3, 3) / 8, normal(8, 8, 1, 1)
COLUMN, STATISTICS = normal(8, 1, 1), [normal(8, seed=i) ** 2 + 0.5 for i in range(4)]
CONV, POINT = fc.Conv(W, normal(8), padding=1), fc.Conv(W1)
PADS = [(0, 0), (0, 0), (1, 2), (0, 1)]


def test_dead_nodes_are_removed():
    assert steps_of(lambda x: (np.arctan(CONV(x)), -x)[1], X) == ["elementwise negative"]


def test_results_are_new_arrays_whatever_the_function_returns():
    def function(x):
        y = x + 1
        return x, y, y, y[::-1], y.T, y[:1], y[:0], W

    results = fc.Network(function)(X)
    assert_like(results, function(X))
    assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in (X, W, *results[:i]))
    assert all(result.flags.writeable for result in results)


def test_the_last_node_writes_in_c_order():
    assert steps_of(lambda x: POINT(CONV(x)), X) == ["conv", "conv"]
    assert steps_of(lambda x: np.tanh(CONV(x).transpose(3, 1, 0, 2)), X) == ["conv tanh"]
    assert steps_of(lambda x: CONV(x).reshape(2, -1), X) == ["conv"]


def tanh_gelu(x, cube=0.044715):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + cube * x**3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", lambda x: x * (erf(x / 2**0.5) + 1) * 0.5),
        ("gelu", lambda x: (0.5 * x) * (1 + erf(x * 0.5**0.5))),
        ("gelu", lambda x: (0.5 + 0.5 * erf(x / 2**0.5)) * x),
        ("gelu mul", lambda x: x * (1 + erf(x / 2**0.5))),
        ("gelu_tanh", tanh_gelu),
        ("gelu_tanh", lambda x: x * (0.5 * (np.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x)) + 1))),
        ("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
        ("hardswish", lambda x: x * fc.ops.hardsigmoid()(x)),
        ("hardswish", lambda x: x * (np.minimum(np.maximum(x + 3, 0), 6) / 6)),
        ("hardsigmoid", lambda x: np.clip(x + 3, 0, 6) / 6),
        ("tanh hardsigmoid", lambda x: np.clip(np.tanh(x) * 2 + 0.5, 0, 1)),
        ("silu", lambda x: x * expit(x)),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("mish", lambda x: x * np.tanh(fc.ops.softplus()(x))),
        ("mish", lambda x: x * np.tanh(np.log(1 + np.exp(x)))),
    ],
)
def test_a_spelled_out_activation_is_one_post_op(name, function, dtype):
    assert steps_of(lambda x: function(CONV(x)), 3 * X.astype(dtype)) == [f"conv {name}"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (erf(x / 1.414) + 1) * 0.5,
        lambda x: x * (erf(x / 2**0.5) + 1.01) * 0.5,
        lambda x: x[:, ::-1] * (erf(x / 2**0.5) + 1) * 0.5,
        lambda x: tanh_gelu(x, 0.0447),
        lambda x: x * np.clip(x + 3, 0, 5) / 6,
        lambda x: x * expit(1.702 * x),
        lambda x: x * expit(x.swapaxes(1, 3)),
        lambda x: x * expit(x) + expit(x * COLUMN),
        lambda x: (gate := expit(x), x * gate),
    ],
)
def test_what_only_resembles_an_activation_keeps_its_values(function):
    x = 3 * X.astype(float)
    assert_like(fc.Network(function)(x), function(x), 1e-14)


def test_a_ramp_far_from_zero_keeps_its_roundings():
    x = 5002 + 3 * X
    assert_like(fc.Network(lambda x: np.clip(x - 5002, 0, 6) / 6)(x), np.clip(x - 5002, 0, 6) / 6, 1e-6)


def test_float32_constants_are_not_taken_for_float64_ones():
    root = float(np.float32(2**0.5))
    assert steps_of(lambda x: x * (erf(x / root) + 1) * 0.5, X) == ["elementwise gelu"]
    assert "gelu" not in steps_of(lambda x: x * (erf(x / root) + 1) * 0.5, X.astype(float))[0]


@pytest.mark.parametrize("axis", [-1, 1, (2, 3)])
def test_a_spelled_out_layer_norm_is_one_step(axis):
    assert steps_of(lambda x: layer_norm(x, axis) * COLUMN, X) == ["layer_norm multiply"]
    function = lambda x: (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)  # noqa: E731
    assert steps_of(function, X) == ["layer_norm"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(3, keepdims=True) + 1),
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + COLUMN**2),
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt((2 * x).var(1, keepdims=True) + 1),
        lambda x: (x + x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1),
        lambda x: (x[0, :, 0] - x[0, :, 0].mean(1)) / np.sqrt(x[0, :, 0].var(1) + 1),
        lambda x: x / np.sqrt((x**2).mean(1, keepdims=True) + 1),
        lambda x: (d := x - x.mean(1, keepdims=True)) / np.sqrt((d**2).mean(3, keepdims=True) + 1),
        lambda x: (x - x.mean(1, keepdims=True)) * (2 / np.sqrt(x.var(1, keepdims=True) + 1)),
    ],
)
def test_what_only_resembles_a_layer_norm_is_left(function):
    assert not any(step.startswith("layer_norm") for step in steps_of(function, X))


def test_a_chain_is_one_pass_whichever_side_it_goes_on():
    assert len(steps_of(lambda x, y: y / (2 - np.exp(x * y)) ** 2 > COLUMN, X, X[::-1] / 9)) == 1
    assert steps_of(lambda x: np.tanh(np.exp(x).reshape(16, -1) * normal(48)).T, X) == [
        "elementwise exp multiply tanh"
    ]


@pytest.mark.parametrize("compare", [np.less, np.less_equal, np.greater, np.greater_equal])
def test_a_comparison_that_changes_sides_keeps_its_ties(compare):
    assert len(steps_of(lambda x, y: (compare(-y, a := abs(x)), a), X.round(), X[::-1].round())) == 2


@pytest.mark.parametrize("dtype", [np.float16, np.int8, bool])
def test_a_chain_keeps_its_roundings(dtype):
    def function(x):
        return (x * 7).astype(dtype).astype(np.float32) * 3

    np.testing.assert_array_equal(fc.Network(function)(X), function(X))


def test_a_broadcast_value_is_computed_once():
    assert len(steps_of(lambda x: np.exp(x[:, :1]) + normal(8, 6, 8), X)) == 2


def test_epilogues_take_residuals_that_are_computed_later():
    assert steps_of(lambda x: np.maximum(CONV(x) + POINT(x), 0), X) == ["conv", "conv add maximum"]
    assert steps_of(lambda x: x - CONV(x), X) == ["conv subtract"]
    assert steps_of(lambda x: np.tanh(x @ W1[..., 0, 0] + x), X) == ["matmul add tanh"]


def test_a_value_with_another_use_is_not_fused():
    assert len(steps_of(lambda x: (y := CONV(x), np.tanh(y)), X)) == 3
    assert steps_of(lambda x: np.tanh(y := CONV(x)) + y, X) == ["conv", "elementwise tanh add"]


@pytest.mark.parametrize(
    "layer",
    [
        CONV,
        fc.Conv(normal(8, 2, 3, 3), groups=4),
        fc.ConvTranspose(normal(8, 4, 2, 2), normal(8), stride=2, groups=2),
        lambda x: fc.conv(x, W1),
    ],
)
def test_batch_norm_and_constants_per_channel_go_into_the_weights(layer):
    (step,) = steps_of(lambda x: 1 - fc.batch_norm(layer(x) + COLUMN, *STATISTICS) / (2 + COLUMN**2), X)
    assert " " not in step


def test_constants_per_column_go_into_a_matrix():
    assert steps_of(lambda x: (x @ normal(8, 5) + normal(5)) * normal(5), X) == ["matmul"]


def test_other_constants_stay_post_ops():
    assert steps_of(lambda x: CONV(x) * normal(8), X) == ["conv multiply"]
    assert steps_of(lambda x: CONV(x) / np.float32([0, 1, 1, 1, 1, 1, 1, 1])[:, None, None], X) == [
        "conv divide"
    ]
    assert steps_of(lambda x, w: fc.conv(x, w) * COLUMN, X, W) == ["conv multiply"]


def test_shared_weights_are_folded_for_each_node():
    assert steps_of(lambda x: (CONV(x) * COLUMN, CONV(x) * 3 + 1, CONV(x)), X) == ["conv"] * 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [fc.batch_norm(x, *STATISTICS, eps=eps) for eps in (0, 1)],
        lambda x: [fc.conv(x, W, bias) * COLUMN for bias in STATISTICS],
        lambda x: [fc.conv(x + COLUMN, W, padding=padding) for padding in (0, 1)],
    ],
    ids=["eps", "bias", "padding"],
)
def test_a_fold_is_not_reused_for_other_options(function):
    assert_like(fc.Network(function)(X), function(X))


def test_a_scale_that_would_make_the_weights_denormal_is_not_folded():
    def function(x):
        return fc.conv(x, W * 1e-20) * 1e-24

    assert_like(fc.Network(function)(X * 1e30) * 1e14, function(X * 1e30) * 1e14)


def test_a_batch_norm_with_a_large_mean_keeps_its_accuracy():
    mean, var, x = np.full(8, 4096, "f"), np.full(8, 0.3, "f"), X + 4096
    y = fc.Network(lambda x: fc.batch_norm(x, mean, var, eps=0))(x)
    np.testing.assert_allclose(y, (x.astype(float) - 4096) / np.sqrt(float(var[0])), atol=2e-6)


def test_weights_are_folded_once_for_all_sizes(monkeypatch):
    calls, scaled = [], affine.scaled
    monkeypatch.setattr(affine, "scaled", lambda *given: calls.append(1) or scaled(*given))
    net = fc.Network(lambda x: fc.batch_norm(fc.conv(x, W * 2), *STATISTICS) * 0.5)
    for size in (3, 9, 40):
        net(normal(1, 8, size, size))
    assert len(calls) == 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap", "symmetric"])
def test_a_pad_goes_into_the_convolution(mode):
    assert steps_of(lambda x: fc.conv(np.pad(x, PADS, mode), W, stride=2), X) == ["conv"]
    assert len(steps_of(lambda x: CONV(np.pad(x, PADS, mode)), X)) == (1 if mode == "constant" else 2)


def test_other_pads_stay():
    assert steps_of(lambda x: CONV(np.pad(x, PADS, constant_values=1)), X) == ["pad", "conv"]
    assert steps_of(lambda x: CONV(np.pad(x[:, 2:], [(0, 0), (1, 1), (0, 0), (0, 0)])), X) == ["pad", "conv"]
    assert steps_of(lambda x: fc.max_pool(np.pad(x, PADS), 2), -abs(X)) == ["pad", "max_pool"]
    assert len(steps_of(lambda x: fc.conv_transpose(np.pad(x, PADS), W), X)) == 2
    reflecting = fc.Conv(W, padding=1, padding_mode="reflect")
    assert len(steps_of(lambda x: reflecting(np.pad(x, PADS, "reflect")), X)) == 2


def test_an_affine_input_goes_into_the_weights_unless_zeros_are_padded():
    assert steps_of(lambda x: POINT((x - COLUMN) / 2), X) == ["conv"]
    assert steps_of(lambda x: CONV(x * COLUMN), X) == ["conv"]
    assert steps_of(lambda x: CONV(x + COLUMN), X) == ["elementwise add", "conv"]
    assert steps_of(lambda x: POINT(np.tanh(CONV(x)) * 2 + 1), X) == ["conv tanh", "conv"]
    assert steps_of(lambda x: POINT(x - 4096), X + 4096) == ["elementwise subtract", "conv"]


def test_an_affine_input_with_another_use_stays():
    assert len(steps_of(lambda x: POINT(y := np.tanh(x) * COLUMN) + y, X)) == 2


def test_parts_are_computed_where_a_concatenation_wants_them():
    last = fc.Conv(normal(8, 16, 1, 1))
    assert steps_of(lambda x: last(np.concatenate([CONV(x), POINT(x)], 1)), X) == ["conv"] * 3
    assert steps_of(lambda x: last(np.concatenate([y := CONV(x), POINT(y)], 1)), X) == ["conv"] * 3
    assert len(steps_of(lambda x: last(np.concatenate([y := CONV(x), y], 1)), X)) == 3
    assert len(steps_of(lambda x: last(np.concatenate([CONV(x), x], 1)), X)) == 3


def test_a_part_is_not_put_where_something_writes_over_it():
    def function(x):
        part, y = np.tanh(x[:1]), x * 2
        y[:1] = part
        y[:, :2] = 0
        return y, part + 1

    steps_of(function, X)


def test_neighbouring_convolutions_run_in_bands_where_a_chain_would():
    layers = [fc.Conv(normal(96, 16, 1, 1)), fc.Conv(normal(96, 1, 3, 3), padding=1, groups=96)]
    layers.append(fc.Conv(normal(16, 96, 1, 1)))
    x = normal(1, 224, 224, 16).transpose(0, 3, 1, 2)

    def block(x):
        return layers[2](np.clip(layers[1](np.clip(layers[0](x), 0, 6)), 0, 6)) + x

    assert steps_of(block, x) == ["conv clip", "conv clip", "conv add"]
    assert len(fc.explain(fc.Network(block), x).steps) == 1
