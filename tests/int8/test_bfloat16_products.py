"""Recurrent layers and matrix products on the CPU's dot product for bfloat16."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import reference
from fastconv._core.rnn import Network

BFLOAT16 = ml_dtypes.bfloat16
NETWORKS = {
    "rnn": ("rnn", Network("tanh", 7, 19, 2), {}),
    "lstm": ("lstm", Network("lstm", 70, 33, 2, "concat"), {}),
    "projected": ("lstm", Network("lstm", 1, 40, 1, "forward", 13, True), {}),
    "gru": ("gru", Network("gru", 18, 75, 1, "sum"), {"merge": "sum"}),
    "reset first": ("gru", Network("gru_reset_first", 5, 21), {"linear_before_reset": False}),
}


def rounded(array):
    return array.astype(BFLOAT16).astype(np.float32)


def weights_of(rng, network):
    return {
        key: (rng.uniform(-1, 1, s) / s[-1] ** 0.5).astype("f") for key, s in network.weight_shapes().items()
    }


def both_passes(module, cell, x, weights, dy, **options):
    (y, _), backward = module.vjp(getattr(module, cell), x, weights, **options)
    dx, dweights, _ = backward(dy)
    return [y, dx, *dweights.values()]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("method", ["rnn_fused", "rnn_merged"])
def test_the_setting_reaches_both_recurrent_passes(bfloat16_dot, rng, name, method):
    cell, network, options = NETWORKS[name]
    x, dy = (rng.standard_normal((5, 5, size), "f") for size in (network.inputs, network.outputs))
    args, options = (cell, x, weights_of(rng, network), dy), {**options, "lengths": [5, 0, 2, 4, 5]}
    plain = both_passes(fc, *args, method=method, **options)
    with fc.config_context(float32_math="bfloat16"):
        narrow = both_passes(fc, *args, method=method, **options)
        assert_array_equal(both_passes(fc, *args, method=method, workers=3, **options)[2], narrow[2])
    for found, wide, expected in zip(narrow, plain, both_passes(reference, *args, **options), strict=True):
        size = np.abs(expected).max()
        assert np.abs(wide - expected).max() < 1e-5 * size < np.abs(found - expected).max() < 0.02 * size


def test_recurrent_products_are_rounded_once_and_summed_in_float32(bfloat16_dot, rng):
    w, x, dy = (np.abs(rng.standard_normal(shape, "f")) for shape in ((21, 301), (1, 9, 301), (1, 9, 21)))
    weights = {"weight_ih": w, "weight_hh": np.zeros((21, 21), "f")}
    with fc.config_context(float32_math="bfloat16"):
        y, dx, dw, _ = both_passes(fc, "rnn", x, weights, dy, activation="relu")
    assert_allclose(y, rounded(x) @ rounded(w).T, rtol=2e-6)
    assert_allclose(dx, rounded(dy) @ rounded(w), rtol=2e-6)
    assert_allclose(dw, rounded(dy[0]).T @ rounded(x[0]), rtol=2e-6)


def test_a_recurrent_layer_of_bfloat16_keeps_a_nan_to_its_sample(bfloat16_dot, rng):
    weights = {key: w.astype(BFLOAT16) for key, w in weights_of(rng, Network("lstm", 9, 21)).items()}
    x = rng.standard_normal((4, 3, 9)).astype(BFLOAT16)
    x[2, 1, 0] = np.nan
    y, _ = fc.LSTM(weights)(x)
    assert y.dtype == BFLOAT16
    assert_allclose(y.astype("f"), reference.lstm(x, weights)[0].astype("f"), atol=0.01)


@pytest.mark.parametrize("shape", [(1, 64), (70, 64), (3, 21, 64), (2, 3, 5, 64)])
def test_the_setting_reaches_matrix_products(bfloat16_dot, rng, shape):
    x, w, bias, other = (rng.random(own, "f") for own in (shape, (45, 64), 45, (*shape[:-1], 45)))
    expected = rounded(x) @ rounded(w).T + bias + other
    with fc.config_context(float32_math="bfloat16"):
        layer = fc.Linear(w, bias, post=fc.ops.add(other))
        is_narrow = fc.explain(layer, x).method == "dense_bfloat16"
        assert is_narrow or shape == (1, 64)
        assert_allclose(layer(x), expected, rtol=2e-6 if is_narrow else 0.01)
        assert_allclose(fc.matmul(x, w.T), x @ w.T, rtol=0.01)
        with pytest.raises(ValueError, match="columns must match"):
            fc.matmul(x, w[:44])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4)])
def test_a_matrix_product_of_no_rows(bfloat16_dot, shape):
    assert fc.matmul(np.ones(shape, BFLOAT16), np.ones((4, 5), BFLOAT16)).shape == (*shape[:-1], 5)
