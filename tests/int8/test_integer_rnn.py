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
