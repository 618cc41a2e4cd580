"""Inputs on which recurrent layers are known to go wrong."""

import ml_dtypes
import numpy as np
import pytest
from rnn_samples import CELLS, METHODS, assert_close, assert_same, leaves, sample

import fastconv as fc
from fastconv import reference

FULLEST = ["relu", "lstm+peephole+projection", "gru+attention", "gru_reset_first+attention"]


def mapped(change, tree):
    if isinstance(tree, dict):
        return {key: change(value) for key, value in tree.items()}
    return tuple(map(change, tree)) if isinstance(tree, tuple) else change(tree)


@pytest.mark.parametrize("cell", FULLEST)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_an_empty_sequence_returns_the_state_as_given(isa, cell, steps, batch, ragged):
    call = sample(cell, steps, batch, layers=2, direction="concat", ragged=ragged)
    (y, state), (dx, dweights, dstate, *_) = call.both_passes()
    assert (y.shape, dx.shape) == (call.dy.shape, call.x.shape)
    assert_same((state, dstate, dweights), (call.state, call.dstate, mapped(np.zeros_like, call.weights)))
    layer = call.layer()
    for _ in range(3):
        assert_same(call.run_layer(layer), (y, state))


@pytest.mark.parametrize("cell", FULLEST)
def test_lengths_of_zero_read_nothing(cell):
    call = sample(cell, layers=2, direction="sum")
    call.lengths = [0, 0, 0]
    call.x[...] = call.dy[...] = np.nan
    call.check()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("method", METHODS)
def test_each_sample_is_as_if_alone_and_padding_is_never_read(isa, cell, method):
    call = sample(cell, 6, 4, layers=2, direction="concat")
    call.lengths = np.array([2, 6, 1, 4])
    padding = np.arange(6)[:, None] >= call.lengths
    for array in (call.x, call.dy, *call.attention):
        array[padding] = np.nan
    (y, state), gradients = call.both_passes(method=method)
    assert all(np.isfinite(array).all() for array in leaves(gradients).values())
    assert not y[padding].any()
    assert not gradients[0][padding].any()
    for n, length in enumerate(call.lengths):

        def own(array, n=n):
            return array[:, n]

        attention = (array[:length, n] for array in call.attention)
        alone = call.function(
            call.x[:length, n], call.weights, mapped(own, call.state), *attention, **call.options
        )
        assert_same((y[:length, n], mapped(own, state)), alone)


@pytest.mark.parametrize(("linear_before_reset", "expected"), [(True, 0.2311), (False, 0.3808)])
def test_the_gru_variants_are_told_apart(isa, linear_before_reset, expected):
    weights = {"weight_ih": np.zeros((3, 1), "f"), "weight_hh": np.zeros((3, 1), "f"), "bias_hh": [0, 0, 1]}
    y, _ = fc.gru(np.zeros((1, 1), "f"), weights, linear_before_reset=linear_before_reset)
    assert y.item() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("cell", ["tanh", "sigmoid", "lstm", "gru", "gru_reset_first"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_huge_gate_biases_saturate_and_a_nan_stays(isa, rng, cell, dtype):
    call = sample(cell, dtype=dtype)
    bias = call.weights["bias_ih_l0"]
    bias[...] = rng.choice([9, 95, 1e30], bias.shape) * rng.choice([-1, 1], bias.shape)
    call.check()
    assert np.abs(call.run()[0]).max() <= 1
    bias[4] = np.nan
    y = call.run()[0]
    assert np.isnan(y[0, :, 4]).all()
    np.testing.assert_array_equal(np.isnan(y), np.isnan(call.run(reference)[0]))


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_float32_activations_are_accurate_everywhere(isa, activation):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 2000), np.linspace(0, 100, 20001), [np.inf]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    weights = {"weight_ih": np.ones((1, 1), "f"), "weight_hh": np.zeros((1, 1), "f")}
    y = fc.rnn(x[None, :, None], weights, activation=activation)[0].ravel()
    with np.errstate(over="ignore"):
        exact = np.tanh(x.astype(float)) if activation == "tanh" else 1 / (1 + np.exp(-x.astype(float)))
    np.testing.assert_allclose(y, exact, rtol=0, atol=2e-7)
    np.testing.assert_allclose(y, exact, rtol=1e-5, atol=1e-37)
    np.testing.assert_array_equal(y[np.abs(x) > 100], exact[np.abs(x) > 100].round())


@pytest.mark.parametrize("cell", FULLEST)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_sample_and_call(isa, cell, value):
    call = sample(cell)
    clean = call.both_passes()
    kept, call.x[2, 1, 3] = call.x[2, 1, 3], value
    (y, _), (dx, *_) = call.both_passes()
    assert_same((y[:, ::2], y[:2], dx[:, ::2]), (clean[0][0][:, ::2], clean[0][0][:2], clean[1][0][:, ::2]))
    np.testing.assert_array_equal(np.isnan(y), np.isnan(call.run(reference)[0]))
    call.x[2, 1, 3] = kept
    assert_same(call.both_passes(), clean)


def reversed_view(array):
    return np.flip(np.flip(array).copy())


def stepped_view(array):
    wide = np.full([2 * size for size in array.shape], np.nan, array.dtype)
    view = wide[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


def inner_view(array):
    return np.pad(array, 1, constant_values=np.nan)[(slice(1, -1),) * array.ndim]


def reversed_rows(array):
    return array[::-1].copy()[::-1]


def read_only(array):
    return np.broadcast_to(array, array.shape)


def unaligned(array):
    view = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    view[...] = array
    return view


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


@pytest.mark.parametrize("cell", FULLEST)
@pytest.mark.parametrize(
    "odd",
    [
        reversed_view,
        stepped_view,
        inner_view,
        reversed_rows,
        read_only,
        unaligned,
        swapped,
        np.asfortranarray,
    ],
)
def test_odd_arrays_give_what_dense_ones_do(cell, odd):
    call = sample(cell, inputs=32, layers=2, direction="concat", ragged=True)
    expected = call.both_passes()
    for name in ("x", "weights", "state", "attention", "dy", "dstate"):
        setattr(call, name, mapped(odd, getattr(call, name)))
    assert_same(call.both_passes(), expected)
    assert_same(call.run(), expected[0])
    assert_same(call.run_layer(call.layer()), expected[0])


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("cell", FULLEST)
def test_broadcast_arrays_match_the_reference(cell, axis):
    call = sample(cell, layers=2, dtype="float64")
    for name in ("x", "weights", "state", "attention", "dy", "dstate"):
        setattr(
            call, name, mapped(lambda a: np.broadcast_to(a.take([0], axis), a.shape), getattr(call, name))
        )
    call.check()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_computed_in_float32_and_rounded_once(isa, dtype):
    half, single = (sample("lstm", steps=20, layers=2, direction="sum", ragged=True) for _ in range(2))
    for name in ("x", "weights", "state", "dy", "dstate"):
        setattr(half, name, mapped(lambda a: a.astype(dtype), getattr(half, name)))
        setattr(single, name, mapped(lambda a: a.astype(np.float32), getattr(half, name)))
    with fc.config_context(float32_math="float32" if dtype == np.float16 else "bfloat16"):
        expected = {path: array.astype(dtype) for path, array in leaves(single.both_passes()).items()}
    assert_same(leaves(half.both_passes()), expected)
    layer = half.layer()
    for _ in range(3):
        assert_same(half.run_layer(layer), half.both_passes()[0])


@pytest.mark.parametrize("x_type", ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("w_type", ["int8", "float32", "float64"])
def test_mixed_types_promote_as_in_the_reference(x_type, w_type):
    call = sample("gru", steps=2, hidden=3)
    call.x = np.abs(3 * call.x).astype(x_type)
    call.weights = mapped(lambda a: (2 * a).astype(w_type if a.ndim == 2 else "float64"), call.weights)
    expected = call.both_passes(reference)
    tolerance = 2e-3 if expected[0][0].dtype == np.float16 else None
    assert_close((call.run(), call.both_passes()), (expected[0], expected), tolerance)


def test_offsets_past_32_bits():
    call = sample("gru", steps=3, batch=1, inputs=16)
    expected = call.both_passes()
    untouched = np.zeros(2**31 + 2**20, np.float32)
    view = np.lib.stride_tricks.as_strided(untouched, (3, 1, 16), (4 * (2**30 + 64), 0, 4))
    view[...], call.x = call.x, view
    assert_same(call.both_passes(), expected)
