"""The FFT's error follows each output's own window, on data that a bare transform would spoil."""

import numpy as np
import pytest
from support.convolutions import PASSES, case, pick

import fastconv as fc
from fastconv import reference
from fastconv._solvers.fft.forward import FftForward

TOLERANCE = {"float32": 1e-4, "float64": 1e-11}
#: Channels, size, kernel and options.
LAYERS = [
    ((1, 1), (3000,), (150,), {"padding": "causal"}),
    ((3, 2), (900,), (41,), {"padding": 50, "stride": 3}),
    ((1, 2), (60, 71), (9, 11), {"padding": (4, 12), "groups": 2}),
    ((2, 2), (40, 45), (5, 4), {"padding": 4, "stride": (2, 1), "dilation": (1, 3), "groups": 2}),
    ((1, 1), (120, 23), (19, 1), {"stride": (1, 2)}),
    ((2, 1), (14, 15, 16), (3, 2, 4), {"padding": 2}),
]


def region(array, rng):
    """A box of about half of each spatial axis."""
    starts = [rng.integers(size // 2 + 1) for size in array.shape[2:]]
    return (..., *(slice(i, i + size // 2 + 1) for i, size in zip(starts, array.shape[2:], strict=True)))


def hole(array, rng):
    array[region(array, rng)] = 0


def fill_value(array, rng):
    array[region(array, rng)] = pick(rng, -9999, 1e9, -1e16)


def hot_pixels(array, rng):
    array.flat[rng.integers(array.size, size=3)] = 10.0 ** rng.uniform(3, 17, 3)


def fade(array, rng):
    cells = array[0, 0]
    array *= np.geomspace(1, pick(rng, 1e-6, 1e-14), cells.size).reshape(cells.shape)


def sparse(array, rng):
    array[rng.random(array.shape) > max(0.01, 2 / array.size)] = 0


def masked(array, rng):
    array.reshape(*array.shape[:2], -1)[..., array[0, 0].size // 2 :] = 0


def one_channel(array, rng):
    array[:, 1:] *= pick(rng, 0, 1e-12)


def ordinary(array, rng):
    pass


INPUTS = (hole, fill_value, hot_pixels, fade, sparse, one_channel, ordinary)
WEIGHTS = (masked, fade, sparse, one_channel, ordinary, ordinary)


def in_float64(call, change=lambda array: array):
    result = call.changed(lambda array: change(array.astype(np.float64))).expected
    return result[0] if isinstance(result, tuple) else result


def by_fft(call, **options):
    result = call.run(method="fft", **options)
    return result[0] if isinstance(result, tuple) else result


def drawn(name, spoil, layer, dtype, rng, draw):
    channels, size, kernel, options = layer
    call = case(name, channels, size, kernel, batch=2, dtype=dtype, bias=False, **options)
    call = call.changed(lambda array: draw(array.shape).astype(dtype))
    spoil(call.args[0], rng)
    return call


@pytest.mark.parametrize("spoil", INPUTS)
@pytest.mark.parametrize("name", PASSES)
def test_each_error_follows_its_own_window(name, spoil, rng):
    for layer in LAYERS:
        for dtype, tolerance in TOLERANCE.items():
            call = drawn(name, spoil, layer, dtype, rng, pick(rng, rng.standard_normal, rng.random, np.ones))
            pick(rng, *WEIGHTS)(call.args[1], rng)
            result = by_fft(call, workers=1)
            assert (np.abs(result - in_float64(call)) <= tolerance * in_float64(call, np.abs)).all(), call
            assert np.array_equal(result, by_fft(call, workers=3)), call


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", PASSES)
def test_whole_numbers_are_exact(name, dtype, rng):
    for layer in LAYERS:
        call = drawn(
            name, pick(rng, hole, ordinary), layer, dtype, rng, lambda shape: rng.integers(-9, 30, shape)
        )
        assert np.array_equal(by_fft(call), in_float64(call)), call


@pytest.mark.parametrize("scale", [1e-170, 1e170])
@pytest.mark.parametrize("name", PASSES)
def test_the_bound_holds_where_squares_leave_float64(name, scale, rng):
    call = drawn(name, hole, LAYERS[0], "float64", rng, rng.random)
    call.args[0][...] *= scale
    np.testing.assert_allclose(by_fft(call), in_float64(call), rtol=1e-11)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("spoil", [ordinary, hole, lambda x, _: x.put(20_000, np.nan)])
@pytest.mark.parametrize(("size", "kernel"), [((60_000,), (2000,)), ((300, 300), (33, 33))])
def test_noise_silence_and_a_nan_need_no_direct_solver(size, kernel, spoil, dtype, rng, monkeypatch):
    x, w = (
        rng.standard_normal((1, 1, *size)).astype(dtype),
        rng.standard_normal((1, 1, *kernel)).astype(dtype),
    )
    spoil(x, rng)
    expected = fc.conv(x, w, padding="full", method="direct")
    monkeypatch.delattr(FftForward, "_summed")
    result = fc.conv(x, w, padding="full", method="fft")
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-3)
    assert (result[expected == 0] == 0).all()


def test_a_nan_between_the_taps_of_a_dilated_window_does_not_reach_it(rng):
    x, w = rng.standard_normal((1, 1, 400)), rng.standard_normal((1, 1, 20))
    x[0, 0, 200] = np.nan
    np.testing.assert_allclose(fc.conv(x, w, dilation=3, method="fft"), reference.conv(x, w, dilation=3))


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_a_fill_value_stays_in_its_windows(method):
    x = np.ones((1, 1, 512, 512), "f")
    x[0, 0, 0, 0] = 1e20
    y = fc.conv(x, np.ones((1, 1, 27, 27), "f"), padding="same", method=method)
    assert (y[0, 0, 14:-13, 14:-13] == 729).all()


def test_a_star_leaves_the_sky_alone():
    x, line = np.full((1, 1, 256, 256), 10, "f"), np.exp(-(np.arange(-13, 14) ** 2) / 18)
    x[0, 0, 100, 120] = 1e9
    w = (np.outer(line, line) / line.sum() ** 2).astype("f")[None, None]
    expected = reference.conv(x.astype("d"), w.astype("d"), padding="same")
    np.testing.assert_allclose(fc.conv(x, w, padding="same", method="fft"), expected, rtol=3e-6)
    np.testing.assert_allclose(fc.conv(x, w, padding="same"), expected, rtol=3e-6)


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_the_loudness_of_a_pause_is_zero(method, rng):
    sound = (rng.standard_normal(160_000) * (np.arange(160_000) // 8000 % 2)).astype("f")[None, None]
    box = np.full((1, 1, 400), 1 / 400, "f")
    expected = np.sqrt(np.convolve(sound.ravel().astype("d") ** 2, box.ravel(), "full")[200:-199])
    function = fc.conv(sound * sound, box, padding="same", post="sqrt", method=method)
    layer = fc.Conv(box, padding="same", post="sqrt", method=method)(sound * sound)
    for loudness in (function, layer):
        np.testing.assert_allclose(loudness.ravel(), expected, rtol=1e-4)


@pytest.mark.parametrize("method", ["fft", "winograd_4"])
@pytest.mark.parametrize("corner", [1e30, np.inf])
def test_a_weight_gradient_in_integers_is_redone_too(method, corner, rng):
    x, dy = (rng.integers(1, 4, (1, 4, size, size)).astype("f") for size in (22, 20))
    x[0, 0, 0, 0] = corner
    dw, dbias = fc.conv_backward_weights(x, dy, (4, 4, 3, 3), dtype="int32", method=method)
    x[0, 0, 0, 0] = 0
    expected, sums = reference.conv_backward_weights(x, dy, (4, 4, 3, 3))
    expected = expected.astype("int32")
    expected[:, 0, 0, 0] = 2**31 - 1
    assert np.array_equal(dw, expected)
    assert np.array_equal(dbias, sums)
