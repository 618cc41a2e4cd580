"""Denormal numbers count under the default settings, as they do in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.convolutions import PASSES, as_tuple, layer_case

import fastconv as fc
from fastconv import ops, reference

pytestmark = pytest.mark.usefixtures("isa")
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def denormals(dtype):
    return np.finfo(dtype).smallest_subnormal * np.array([1, 2, 7, 1000, 700_001, 8_000_000], dtype)


def assert_close(result, expected):
    """To a few roundings, of a normal number or of a denormal one."""
    limits = np.finfo(result.dtype)
    assert_allclose(result, expected, rtol=2000 * limits.eps, atol=limits.smallest_subnormal)


def test_sums_of_denormal_products_are_normal_numbers():
    assert_close(fc.conv(np.full((1, 2), 2e-38, "f"), np.full((1, 1, 2), 0.5, "f")), 2e-38)
    assert_close(fc.conv(np.full((1, 100), 1e-306), np.full((1, 1, 100), 0.01)), 1e-306)
    assert_close(fc.avg_pool(np.full((1, 1, 10, 10), 1e-306), 10), 1e-306)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("layer", ["dense", "depthwise", "long"])
@pytest.mark.parametrize("small", [0, 1])
def test_direct_sums_multiply_by_denormals(name, layer, small):
    call = layer_case(name, layer, bias=False)
    expected = as_tuple(call.run(method="direct"))[0] * np.float32(2.0**-40)
    call.args[small][...] *= np.float32(2.0**-140)
    call.args[1 - small][...] *= np.float32(2.0**100)
    assert expected.any()
    assert_allclose(as_tuple(call.run(method="direct"))[0], expected, atol=1e-5 * abs(expected).max())


def test_a_layer_does_not_keep_weights_that_it_flushed(rng):
    x, w = rng.standard_normal((1, 16, 12, 12), "f") * 1e30, rng.standard_normal((16, 16, 3, 3), "f") * 1e-39
    layer, expected = fc.Conv(w, method="winograd_2"), reference.conv(x, w)
    with fc.config_context(flush_denormals=True):
        layer(x)
    assert_allclose(layer(x), expected, atol=1e-4 * abs(expected).max())


@each_type
@pytest.mark.parametrize(
    "op",
    [ops.log(), ops.sqrt(), ops.relu(), ops.abs(), ops.tanh(), ops.pow(0.3), ops.pow(1), ops.div(1e-30)],
    ids=repr,
)
def test_ops_take_denormals(op, dtype):
    x = denormals(dtype)[None]
    assert_close(op(x), reference.apply_post(x, op))


@each_type
def test_ops_give_denormals_and_divide_by_them(dtype):
    x = denormals(dtype)[None]
    logarithms = np.concatenate([np.log(x), np.log(x[:, :1]) - np.array([[0.5, 0.8, 3, 1e9]], dtype)], 1)
    assert_close(ops.exp()(logarithms), np.exp(logarithms))
    assert_close(ops.pow(2)(np.sqrt(x)), x)
    assert_close(ops.pow(1.5)(np.cbrt(x) ** 2), x)
    assert_array_equal(ops.div(x)(3 * x), 3)


@each_type
def test_pools_and_gradients_keep_denormals(dtype):
    x = denormals(dtype)[None, None]
    y, backward = fc.vjp(fc.max_pool, x, 2)
    assert_array_equal(y, x[..., 1::2])
    assert_array_equal(backward(y)[0], x * (np.arange(6) % 2).astype(dtype))
    y, backward = fc.vjp(fc.avg_pool, 2 * x, 2)
    assert_array_equal(y, x[..., ::2] + x[..., 1::2])
    assert_array_equal(backward(2 * y)[0], y.repeat(2, -1))
    assert_array_equal(fc.vjp(ops.relu(), x)[1](x)[0], x)
    assert_close(fc.vjp(ops.sqrt(), x)[1](np.ones_like(x))[0], 0.5 / np.sqrt(x))
