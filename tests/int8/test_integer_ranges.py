"""Integers are exact, saturated or refused, and an integer bias has one meaning."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.integers import quantized

import fastconv as fc
from fastconv import Quantized, ops, reference


@pytest.mark.parametrize("module", [fc, reference])
def test_int32_sums_saturate_and_those_that_fit_stay_exact(module):
    x = Quantized(np.full((1, 2048, 7, 7), 255, np.uint8), 0.1)
    values = np.array([127, -127, 83], np.int8).reshape(3, 1, 1, 1) + np.zeros((2048, 7, 7), np.int8)
    w, expected = Quantized(values, 0.3), [2**31 - 1, -(2**31), 255 * 83 * 2048 * 49]
    assert module.conv(x, w, dtype=np.int32).ravel().tolist() == expected
    assert fc.Conv(w)(x, out=np.empty((1, 3, 1, 1), np.int32)).ravel().tolist() == expected
    assert fc.Conv(w, dtype=np.int32)(x).ravel().tolist() == expected
    back = Quantized(values.swapaxes(0, 1), 0.3)
    assert module.conv_transpose(x, back, padding=6, dtype=np.int32).ravel().tolist() == expected


def test_an_int32_bias_saturates_with_its_sum():
    x, w = Quantized(np.int8([[10, -10]]), 0.5), Quantized(np.int8([[[3]], [[3]]]), 0.25)
    bias, expected = np.int32([2**31 - 2, 1 - 2**31]), [[2**31 - 1, 2**31 - 32], [31 - 2**31, -(2**31)]]
    assert fc.conv(x, w, bias, dtype=np.int32).tolist() == expected
    assert fc.Conv(w, bias, dtype=np.int32)(x).tolist() == expected


def calls_on(x, w, dtype):
    """Each gives `x * w`, for a `w` of one element."""
    layer = fc.Conv(w, dtype=dtype, padding="causal")
    return [
        partial(fc.conv, x, w, dtype=dtype),
        partial(reference.conv, x, w, dtype=dtype),
        partial(fc.conv_transpose, x, w, dtype=dtype),
        partial(fc.conv_backward_data, x, w, x.shape, dtype=dtype),
        lambda: fc.conv_backward_weights(x, w[0], (1, 1, x.size), dtype=dtype)[0][0],
        partial(layer, x),
        partial(fc.Chain([layer]), x),
        lambda: layer.stream(x, layer.stream(np.zeros((1, 1), np.uint8))[1])[0],
        lambda: fc.vjp(fc.conv, x, w, dtype=dtype, post="abs")[0],
        partial(fc.conv, x, [[[1]]], post=ops.mul(w[0]), dtype=dtype),
        partial(ops.mul(w[0]), x, out=np.empty(x.shape, dtype)),
    ]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_integers_are_exact_or_refused(dtype):
    for call in calls_on(np.array([[2**51 + 1, 5]], dtype), np.array([[[3]]]), dtype):
        assert call().tolist() == [[3 * 2**51 + 3, 15]]
    for x, w in [(dtype(2**53 + 1), 1), (dtype(2**53 + 1), 1.0), (np.int32(2**30 + 1), 2**30 + 1)]:
        for call in calls_on(np.array([[x, 5]], x.dtype), np.array([[[w]]]), dtype):
            with pytest.raises(ValueError, match=r"2\*\*53"):
                call()


def test_a_layer_checks_every_input_and_writes_nothing_when_it_refuses():
    layer, out = fc.Conv([[[-1, 1]]]), np.zeros((1, 7), np.int32)
    assert_array_equal(layer(2**50 + np.arange(8)[None], out=out), 1)
    with pytest.raises(ValueError, match="might not be exact"):
        layer(-(2**60) + 3 * np.arange(8)[None], out=out)
    assert_array_equal(out, 1)


@pytest.mark.parametrize("op", [ops.square(), ops.pow(2), ops.add(2**60 + 1), ops.maximum(2**60 + 1)])
def test_ops_that_would_round_an_integer_are_refused(op):
    with pytest.raises(ValueError, match="might not be exact"):
        op(np.array([2**30 + 1]), out=np.empty(1, np.int64))


def test_float_inputs_and_narrow_results_still_saturate():
    assert fc.conv([[1e30]], [[[1]]], dtype=np.int64).item() == 2**63 - 1
    assert fc.conv(np.int32([[7]]), [[[1e30]]], dtype=np.int32).item() == 2**31 - 1
    assert fc.conv([[2**60]], [[[2]]]).item() == 2.0**61


X, W = Quantized(np.int8([[4, 8]]), 0.5), Quantized(np.int8([[[2]]]), 0.25)


@pytest.mark.parametrize(
    "conv",
    [fc.conv, fc.conv_transpose, reference.conv, partial(fc.explain, fc.conv), lambda x, *a: fc.Conv(*a)(x)],
)
@pytest.mark.parametrize(
    ("x", "bias"), [(X.dequantize(), np.int32([80])), (X, np.int64([80])), (X, [80]), (X, np.int8([80]))]
)
def test_an_integer_bias_is_refused_unless_it_counts_steps(conv, x, bias):
    with pytest.raises(TypeError, match="integer bias"):
        conv(x, W, bias)


def test_int32_counts_steps_and_floats_are_real():
    for x, bias in [(X, np.int32([80])), (X, [10.0]), (X.dequantize(), [10.0])]:
        assert_allclose([fc.conv(x, W, bias), fc.Conv(W, bias)(x)], [[[11, 12]]] * 2)


def test_a_stored_layer_keeps_the_real_meaning_of_its_int64_bias():
    state = pickle.loads(pickle.dumps(fc.Conv(W).__getstate__())) | {"bias": np.int64([10])}
    layer = object.__new__(fc.Conv)
    layer.__setstate__(state)
    assert_allclose(layer(X), [[11, 12]])


@pytest.mark.parametrize(("zero", "dtype"), [(128, np.uint8), (3, np.uint8), (-7, np.int8)])
def test_nan_is_quantized_to_the_zero_point(dot, zero, dtype):
    op, x = ops.quantize(0.5, zero, dtype), np.tile(np.float32([np.nan, 1, np.inf]), (1, 1, 30))
    w, integers = np.ones((1, 1, 1), "f"), (Quantized(np.zeros(x.shape, np.int8), 1), W)
    for y in [
        op(x),
        op(x.astype(float)),
        reference.apply_post(x, op),
        fc.conv(x, w, post=op),
        fc.Conv(w, post=op)(x),
        fc.conv(*integers, post=[ops.add(x), op]),
    ]:
        assert_array_equal(y.values, np.tile([zero, zero + 2, np.iinfo(dtype).max], (1, 1, 30)))
    assert_array_equal(fc.conv_transpose(*integers, [np.nan], stride=3, post=op).values, zero)


@pytest.mark.parametrize("bias", [None, np.float32([0.7, -3]), np.int32([5, -(2**31)])])
@pytest.mark.parametrize("transposed", [False, True])
def test_sums_too_long_for_int32_are_rounded_to_float32_once(transposed, bias):
    x = Quantized(np.full((1, 2048, 7, 7), 255, np.uint8), 0.1)
    values = np.int8([127, 101]).reshape(2, 1, 1, 1) + np.zeros((2048, 7, 7), np.int8)
    w = Quantized(values.swapaxes(0, int(transposed)), [0.3, 0.7], axis=int(transposed))
    units = x.scale * w.scale
    real_bias = 0 if bias is None else bias * (units if bias.dtype == np.int32 else 1)
    expected = (np.array([127, 101]) * 255.0 * 2048 * 49 * units + real_bias).astype(np.float32)
    function, layer = (fc.conv_transpose, fc.ConvTranspose) if transposed else (fc.conv, fc.Conv)
    options = {"padding": 6 * transposed}
    for y in [
        function(x, w, bias, **options),
        function(x, w, bias, dtype=np.float32, **options),
        function(x, w, bias, out=np.empty((1, 2, 1, 1), np.float32), **options),
        layer(w, bias, **options)(x),
    ]:
        assert_array_equal(y.ravel(), expected, strict=True)


def test_long_sums_follow_the_weights_of_each_call():
    x = Quantized(np.full((1, 2048, 7, 7), 255, np.uint8), 1)
    for weight in (1, 127, 83, -127, 1):
        w = Quantized(np.full((1, 2048, 7, 7), weight, np.int8), 1)
        assert fc.conv(x, w).item() == np.float32(255 * weight * 2048 * 49)
        assert fc.explain(fc.conv, x, w).method.startswith("integer") == (abs(weight) < 127)


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
@pytest.mark.parametrize("offset", [0, 1])
def test_saturated_sums_reach_any_out(dot, rng, dtype, offset):
    x, w = quantized(rng, (2, 5, 6, 7)), quantized(rng, (5, 3, 2, 2), np.int8, 1)
    bias = np.int32([2**31 - 9, 4, 9 - 2**31])
    expected = reference.conv_transpose(x, w, bias, stride=(3, 2), dtype=np.int32)
    out = np.ndarray(expected.shape, dtype, np.empty(expected.nbytes + 1, np.uint8), offset)
    assert_array_equal(fc.conv_transpose(x, w, bias, stride=(3, 2), out=out), expected)
