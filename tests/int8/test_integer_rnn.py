"""Recurrent layers with `Quantized` weights."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import Quantized, reference
from fastconv._core.rnn import Network

NETWORKS = {
    "rnn": ("rnn", Network("relu", 7, 19, 2), {"activation": "relu"}),
    "lstm": ("lstm", Network("lstm", 70, 33, 2, "concat"), {}),
    "projected": ("lstm", Network("lstm", 1, 40, 1, "forward", 13, True), {}),
    "gru": ("gru", Network("gru", 18, 150, 1, "sum"), {"merge": "sum"}),
    "reset first": ("gru", Network("gru_reset_first", 5, 21), {"linear_before_reset": False}),
}


def weights_of(rng, network, dtype=np.int8, axis=0):
    reals = {key: rng.uniform(-1, 1, s) / s[-1] ** 0.5 for key, s in network.weight_shapes().items()}
    return {key: Quantized.from_float(w, dtype, axis) if w.ndim == 2 else w for key, w in reals.items()}


def real(weights):
    return {key: w.dequantize() if isinstance(w, Quantized) else w for key, w in weights.items()}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("dtype", "axis"), [(np.int8, 0), (np.uint8, None)])
def test_results_match_the_reference(dot, rng, name, dtype, axis):
    cell, network, options = NETWORKS[name]
    weights, x = weights_of(rng, network, dtype, axis), rng.standard_normal((5, 4, network.inputs), "f")
    options = {**options, "lengths": [5, 0, 2, 4]}
    expected, _ = getattr(reference, cell)(x, weights, **options)
    for method in ("rnn_fused", "rnn_merged"):
        y, _ = getattr(fc, cell)(x, weights, method=method, **options)
        assert y.dtype == expected.dtype == np.float32
        # A value near a half may round the other way, which moves what follows by one step.
        assert np.median(np.abs(y - expected)[expected != 0]) < 1e-6
        assert_allclose(y, expected, atol=0.01)
    assert_allclose(y, getattr(reference, cell)(x, real(weights), **options)[0], atol=0.03)


def test_the_bits_depend_on_neither_the_threads_nor_the_other_samples(rng):
    weights, x = weights_of(rng, Network("lstm", 200, 400)), rng.standard_normal((40, 3, 200), "f")
    x[:, 1] *= 1e4
    x[3, 2, 77] = np.nan
    y, _ = fc.lstm(x, weights, workers=1)
    assert_array_equal(fc.lstm(x, weights, workers=3)[0], y)
    assert_array_equal(fc.lstm(x[:, 0], weights, workers=2)[0], y[:, 0])
    assert np.isfinite(y[:3]).all()
    assert np.isnan(y[3:, 2]).all()


def test_a_layer_owns_its_weights_and_takes_steps(rng):
    weights, x = weights_of(rng, Network("lstm", 9, 20)), rng.standard_normal((6, 2, 9), "f")
    expected, _ = fc.lstm(x, weights)
    layer, state = fc.LSTM(weights), None
    weights["weight_hh_l0"].values[...] = 0
    layer = pickle.loads(pickle.dumps(layer))
    for step, row in zip(x, expected, strict=True):
        y, state = layer.step(step, state)
        assert_array_equal(y, row)
    assert isinstance(layer.weights["weight_ih_l0"], Quantized)
    assert "int8" in fc.explain(layer, x).problem


def test_integers_among_real_matrices_are_read_as_real_values(rng):
    weights, x = weights_of(rng, Network("gru", 9, 20)), rng.standard_normal((6, 9), "f")
    mixed = {**real(weights), "weight_ih_l0": weights["weight_ih_l0"]}
    assert_array_equal(fc.gru(x, mixed)[0], fc.gru(x, real(weights))[0])


def test_tuning_keeps_the_bits(rng, cache_folder):
    weights, x = weights_of(rng, Network("gru", 9, 40)), rng.standard_normal((6, 9), "f")
    expected, _ = fc.gru(x, weights)
    assert fc.tune(fc.gru, x, weights, budget=0.05).tuned
    assert_array_equal(fc.gru(x, weights)[0], expected)


def test_gradients_and_scales_per_column_are_refused(rng):
    network, x = Network("gru", 3, 4), np.ones((2, 3))
    with pytest.raises(TypeError, match="no gradients of integers"):
        fc.vjp(fc.gru, x, weights_of(rng, network))
    with pytest.raises(ValueError, match="weight_ih_l0 has its scales along axis 1"):
        fc.gru(x, weights_of(rng, network, axis=1))


def static_state(rng, network, batch, dtype):
    slots, least = network.layers * network.directions, np.iinfo(dtype).min
    h = Quantized(
        (least + rng.integers(90, 150, (slots, batch, network.size))).astype(dtype), 1 / 100, least + 120
    )
    return (h, rng.standard_normal((slots, batch, network.hidden), "f")) if network.cell == "lstm" else h


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_static_scales_match_the_reference(dot, rng, name, dtype):
    cell, network, options = NETWORKS[name]
    weights, state = weights_of(rng, network), static_state(rng, network, 4, dtype)
    x = Quantized.from_float(rng.normal(0.5, 1, (5, 4, network.inputs)), dtype)
    options = {**options, "lengths": [5, 0, 2, 4]}
    expected, _ = getattr(reference, cell)(x, weights, **options)
    assert np.median(np.abs(getattr(fc, cell)(x, weights, **options)[0] - expected)[expected != 0]) < 1e-6
    expected, expected_state = getattr(reference, cell)(x, weights, state, **options)
    for method in ("rnn_fused", "rnn_merged"):
        y, last = getattr(fc, cell)(x, weights, state, method=method, **options)
        pair = (last[0], expected_state[0]) if cell == "lstm" else (last, expected_state)
        for found, wanted in ((y, expected), pair):
            assert (found.dtype, found.scale, found.zero_point) == (dtype, wanted.scale, wanted.zero_point)
            steps = np.abs(found.values.astype(int) - wanted.values)
            assert steps.max() <= 1
            assert steps.mean() < 0.02


def test_an_input_of_bytes_is_not_rounded_again(dot, rng):
    w = Quantized(rng.integers(-128, 128, (20, 300), np.int8), 1)
    x = Quantized(rng.integers(0, 256, (3, 2, 300), np.uint8), 1, 37)
    weights = {"weight_ih": w, "weight_hh": Quantized(np.zeros((20, 20), np.int8), 1)}
    y, _ = fc.rnn(x, weights, activation="relu")
    assert_array_equal(y, np.maximum(0, (x.values.astype(int) - 37) @ w.values.T.astype(int)))


@pytest.mark.parametrize("has_integers", [True, False])
def test_a_stream_of_bytes_equals_the_whole_sequence(rng, has_integers):
    network = Network("gru", 9, 20, 2)
    weights = weights_of(rng, network)
    layer, state = fc.GRU(weights if has_integers else real(weights)), static_state(rng, network, 2, np.uint8)
    x = Quantized.from_float(rng.standard_normal((6, 2, 9)), np.uint8)
    expected, last = layer(x, state)
    assert fc.explain(layer, x, state, [6, 2]).method.startswith("rnn")
    for values, row in zip(x.values, expected.values, strict=True):
        y, state = layer.step(Quantized(values, x.scale, x.zero_point), state)
        assert_array_equal(y.values, row)
    assert_array_equal(state.values, last.values)


def test_static_scales_that_cannot_be_used_are_refused(rng):
    weights, x = weights_of(rng, Network("gru", 3, 4)), np.ones((2, 3))
    with pytest.raises(ValueError, match="x must have one scale"):
        fc.gru(Quantized.from_float(x, axis=1), weights)
    with pytest.raises(ValueError, match="scale must be finite and positive"):
        fc.gru(x, weights, Quantized(np.zeros((1, 4), np.int8), 0))
    with pytest.raises(TypeError, match="no gradients of integers"):
        fc.vjp(fc.gru, Quantized.from_float(x), real(weights))


@pytest.mark.parametrize("module", [fc, reference])
def test_a_layer_of_bfloat16_keeps_every_byte_of_its_state(rng, module):
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    weights = {key: rng.random(s).astype(dtype) for key, s in Network("lstm", 4, 16).weight_shapes().items()}
    h = Quantized(np.arange(256, dtype=np.uint8).reshape(1, 16, 16), 0.0137)
    _, (last, c) = module.lstm(np.ones((2, 16, 4), dtype), weights, (h, None), lengths=[0] * 16)
    assert_array_equal(last.values, h.values)
    assert c.dtype == np.float32
