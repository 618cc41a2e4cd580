"""float16 and bfloat16: summed in float32, and rounded once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.guards import SIDES, guarded

import fastconv as fc
from fastconv import reference
from fastconv._core.rnn import Network

BFLOAT16 = pytest.importorskip("ml_dtypes").bfloat16
each_half = pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
#: The channels of x, the shape of w, and the options.
LAYERS = [
    (34, (40, 34, 3, 3), {"padding": 1}),
    (3, (3, 1, 5, 5), {"groups": 3, "padding": 2}),
    (20, (20, 1, 3, 3), {"groups": 20, "stride": 2}),
    (12, (18, 4, 1, 2), {"groups": 3, "dilation": 2}),
    (18, (70, 18, 1, 1), {}),
]


def whole(rng, shape, dtype, most=9):
    """Sums of these are exact in float32, and need more bits than either 16-bit type has."""
    return rng.integers(-most, most + 1, shape).astype(dtype)


def in_both_orders(x):
    return x, np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def assert_same(result, expected):
    assert result.dtype == expected.dtype
    assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@each_half
def test_every_value_is_read_and_rounded_as_numpy_does(isa, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    same = fc.ops.mul(1)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float32)
        assert_same(same(values, out=np.empty_like(wide)), wide)
        halfway = wide[:-1] / 2 + wide[1:] / 2
        for reals in (halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf), wide * 1.001):
            assert_same(same(reals, out=np.empty(len(reals), dtype)), reals.astype(dtype))


@each_half
@pytest.mark.parametrize(("channels", "w_shape", "options"), LAYERS)
def test_all_three_passes_round_their_exact_sums_once(isa, rng, dtype, channels, w_shape, options):
    x, w, bias = (whole(rng, shape, dtype, 30) for shape in ((2, channels, 6, 37), w_shape, w_shape[:1]))
    y = reference.conv(x, w, bias, **options)
    dy = whole(rng, y.shape, dtype)
    dx = reference.conv_backward_data(dy, w, x.shape, **options)
    dw, dbias = reference.conv_backward_weights(x, dy, w.shape, **options)
    options = {**options, "method": "direct"}
    for side, image, gradient in zip(SIDES, in_both_orders(x), in_both_orders(dy), strict=True):
        image, gradient = guarded((image, gradient), side)
        assert_same(fc.conv(image, w, bias, **options), y)
        assert_same(fc.conv(image, w, bias, out=guarded(y * 0, side), **options), y)
        assert_same(fc.conv_backward_data(gradient, w, x.shape, **options), dx)
        results = fc.conv_backward_weights(image, gradient, w.shape, **options)
        for result, expected in zip(results, (dw, dbias), strict=True):
            assert_same(result, expected)


@each_half
def test_a_bias_gradient_is_not_summed_in_16_bits(isa, dtype):
    ones = np.ones((3, 2, 32, 32), dtype)
    assert_same(fc.conv_backward_weights(ones, ones, (2, 2, 1, 1))[1], np.full(2, 3072, dtype))


@each_half
@pytest.mark.parametrize("network", [Network("lstm", 20, 19, 2, "concat", 7), Network("gru", 5, 33)])
def test_recurrent_layers_round_their_float32_results(rng, dtype, network):
    weights = {k: rng.uniform(-0.3, 0.3, shape).astype(dtype) for k, shape in network.weight_shapes().items()}
    x, dy = (rng.standard_normal((9, 2, size)).astype(dtype) for size in (network.inputs, network.outputs))
    function = getattr(fc, network.cell)
    (y, _), backward = fc.vjp(function, x, weights)
    with fc.config_context(float32_math="bfloat16" if dtype == BFLOAT16 else "float32"):
        wide_weights = {k: w.astype("f") for k, w in weights.items()}
        (wide_y, _), wide_backward = fc.vjp(function, x.astype("f"), wide_weights)
    (dx, dweights, _), (wide_dx, wide_dweights, _) = backward(dy), wide_backward(dy.astype("f"))
    results = (y, function(x, weights)[0], dx, *dweights.values())
    for result, wide in zip(results, (wide_y, wide_y, wide_dx, *wide_dweights.values()), strict=True):
        assert_same(result, wide.astype(dtype))


@pytest.mark.parametrize(("channels", "w_shape", "options"), [LAYERS[0], *LAYERS[3:]])
def test_the_dot_product_gives_the_same_sums(bfloat16_dot, rng, channels, w_shape, options):
    x, w, bias = (whole(rng, shape, BFLOAT16, 30) for shape in ((2, channels, 6, 11), w_shape, w_shape[:1]))
    x[0, 1, 2, 3] = np.nan
    for name, arrays, more in (
        ("conv", (w, bias), {"post": "relu"}),
        ("conv_transpose", (whole(rng, (channels, 5, 2, 2), BFLOAT16),), {"stride": 3}),
    ):
        expected = getattr(reference, name)(x, *arrays, **options, **more)
        for image in in_both_orders(x):
            assert_same(
                getattr(fc, name)(image, *arrays, **options, **more, method="dense_bfloat16"), expected
            )


@pytest.mark.parametrize(("x_power", "w_power"), [(-133, 60), (60, -133), (-66, -66), (-120, -12)])
@pytest.mark.parametrize(("channels", "w_shape", "options"), [LAYERS[0], *LAYERS[3:]])
def test_the_dot_product_keeps_denormals(bfloat16_dot, rng, channels, w_shape, options, x_power, w_power):
    x, w = whole(rng, (2, channels, 6, 11), "d") * 2.0**x_power, whole(rng, w_shape, "d") * 2.0**w_power
    alone = np.zeros_like(x)
    alone[-1, -1, 4, 8] = 2.0**x_power
    for x16 in (x.astype(BFLOAT16), alone.astype(BFLOAT16)):
        expected = reference.conv(x16, w, **options, dtype="f")
        assert expected.any()
        for image in in_both_orders(x16):
            y = fc.conv(image, w.astype(BFLOAT16), **options, dtype="f", method="dense_bfloat16")
            assert_same(y, expected)


def test_the_dot_product_keeps_a_denormal_bias(bfloat16_dot):
    x, w, bias = np.zeros((1, 4, 9), BFLOAT16), np.ones((2, 4, 3), BFLOAT16), np.array([1e-40, 1], "f")
    assert_same(fc.conv(x, w, bias, dtype="f", method="dense_bfloat16")[0, :, 0], bias)


def test_a_denormal_changes_no_bit_outside_its_window(bfloat16_dot, rng):
    """Its neighbours run on the emulation, and which they are depends on the threads."""
    x, w = (rng.standard_normal(shape).astype(BFLOAT16) for shape in ((1, 64, 200), (48, 64, 3)))
    before = fc.conv(x, w, dtype="f", method="dense_bfloat16")
    x[0, 0, 0] = 1e-39
    assert_same(fc.conv(x, w, dtype="f", method="dense_bfloat16")[..., 1:], before[..., 1:])


def test_float32_uses_bfloat16_products_only_if_allowed(bfloat16_dot, rng):
    x, w = rng.standard_normal((1, 32, 9, 9), "f"), rng.standard_normal((32, 32, 3, 3), "f")
    assert "float32_math" in fc.explain(fc.conv, x, w).declined["dense_bfloat16"]
    with fc.config_context(float32_math="bfloat16"):
        y = fc.conv(x, w, method="dense_bfloat16")
    assert_allclose(
        y, reference.conv(x.astype(BFLOAT16), w.astype(BFLOAT16), dtype="f"), atol=1e-4, strict=True
    )
