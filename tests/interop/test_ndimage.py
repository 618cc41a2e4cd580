"""`fastconv.ndimage` against `scipy.ndimage`."""

import inspect
import platform
import re

import numpy as np
import pytest
import scipy.ndimage
from support.adapters import spy_on
from support.closeness import assert_strictly_close

from fastconv import ndimage

MODES = ("reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror")
TYPES = ("float32", "float64", "uint8", "int8", "uint16", "int32", "int64", np.dtype(">f8"), np.dtype(">i2"))

unfused = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="elsewhere SciPy is built with fused multiply-adds"
)


def assert_same(name, *args, tolerance=0, **options):
    """The same array, or the same error."""
    try:
        expected = getattr(scipy.ndimage, name)(*args, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            getattr(ndimage, name)(*args, **options)
    else:
        result = getattr(ndimage, name)(*args, **options)
        assert_strictly_close(result, expected, 0, tolerance, err_msg=f"{args} {options}")
        assert result.flags.c_contiguous


def some_options(rng):
    output = rng.choice(TYPES) if rng.random() < 0.5 else None
    return {"mode": str(rng.choice(MODES)), "cval": (0, 3, -1.5)[rng.integers(3)], "output": output}


def some_image(rng, ndim):
    shape = rng.integers(1, 21 if ndim < 3 else 6, ndim)
    return np.asarray(rng.integers(0, 100, shape).astype(rng.choice(TYPES)), order=rng.choice(["C", "F"]))


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters for module in (ndimage, scipy.ndimage)
    )
    assert [(p.name, p.kind, p.default) for p in ours.values() if p.name in theirs or p.name != "axes"] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.skipif(
    "axes" not in inspect.signature(scipy.ndimage.convolve).parameters, reason="this SciPy has no axes"
)
def test_any_mode_origin_axes_and_type_gives_scipys_result(name, rng, conv_calls):
    for _ in range(400):
        x = some_image(rng, ndim := rng.integers(1, 6))
        axes = tuple(rng.permutation(ndim)[: rng.integers(1, 4)] - ndim * rng.integers(2))
        w = rng.integers(-8, 9, rng.integers(1, 8, len(axes))) / 4
        origin = [rng.integers(-(taps // 2), (taps + 1) // 2) for taps in w.shape]
        assert_same(name, x, w, origin=origin, axes=axes, **some_options(rng))
    assert len(conv_calls) > 250


@pytest.mark.parametrize("name", ["convolve1d", "correlate1d"])
def test_any_axis_gives_scipys_result(name, rng, conv_calls):
    for _ in range(200):
        x = some_image(rng, ndim := rng.integers(1, 6))
        w = rng.integers(-8, 9, taps := rng.integers(1, 16)) / 4
        origin = rng.integers(-(taps // 2), (taps + 1) // 2 + 1)
        assert_same(name, x, w, rng.integers(-ndim, ndim), origin=origin, **some_options(rng))
    assert len(conv_calls) > 140


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
def test_gaussians_and_their_derivatives_agree(dtype, tolerance, rng, conv_calls):
    for _ in range(30):
        x = some_image(rng, ndim := rng.integers(1, 5)).astype(dtype)
        count = rng.integers(1, ndim + 1)
        options = {
            "order": rng.integers(0, 3, count),
            "mode": [str(mode) for mode in rng.choice(MODES, count)],
            "radius": [None, 3][rng.integers(2)],
            "axes": tuple(rng.permutation(ndim)[:count]),
        }
        sigma = rng.choice([0, 0.8, 2.5], count)
        assert_same("gaussian_filter", x, sigma, cval=7, truncate=3.1, tolerance=tolerance, **options)
    assert len(conv_calls) > 20


@unfused
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
def test_integer_images_truncate_as_in_scipy(dtype, mode, rng, conv_calls):
    """Flat areas and ramps give sums that are whole but for rounding, so the last bit decides."""
    x = np.kron(rng.integers(0, 200, (3, 3)), np.ones((10, 10))).astype(dtype)
    x[:10] += np.arange(30, dtype=dtype)
    skewed = rng.random(6)
    for w in (np.ones(7) / 7, np.ones(6) / 6, skewed / skewed.sum(), np.arange(-2, 3) / 10):
        assert_same("convolve1d", x, w, mode=mode, cval=9)
        assert_same("correlate", x, np.outer(np.ones(3) / 3, w), mode=mode, cval=9)
        assert_same("convolve1d", x.astype("f"), w, 0, dtype, mode)
    for sigma in (0.5, 1, np.float32(1.3)):
        assert_same("gaussian_filter", x, sigma, mode=mode)
        assert_same("gaussian_filter", x, sigma, order=(0, 1), mode=mode)
    assert len(conv_calls) == 24


@unfused
@pytest.mark.parametrize("flat_rows", [30, 300])
def test_large_integer_images_agree_however_much_is_flat(flat_rows, rng):
    x = rng.integers(0, 256, (300, 310), np.uint8)
    x[-flat_rows:] = 255
    assert_same("gaussian_filter", x, 1.5)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_zero_weight_hides_what_is_not_finite(special, conv_calls):
    x, cross = np.ones((6, 7)), np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    assert_same("convolve", x, cross, mode="constant", cval=special)
    x[3, 3] = special
    for w in (cross, cross + 1, np.where(cross, special, 1)):
        assert_same("convolve", x, w)
        assert_same("convolve1d", x, w[0], mode="constant", cval=special)
    assert conv_calls


def test_weights_beyond_float32_and_denormals_count_as_in_scipy(conv_calls):
    ones = np.ones((4, 20), np.float32)
    assert_same("correlate", ones * 2.0**-140, np.ones((2, 2)))
    assert_same("correlate", ones, np.full((2, 2), 1e-17))
    assert_same("correlate1d", ones * 2.0**100, np.full(2, 2.0**-200))
    assert_same("correlate1d", ones * 2.0**-100, np.full(2, 2.0**200))
    assert len(conv_calls) == 4


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize(("name", "argument"), [("convolve", np.ones((3, 3))), ("gaussian_filter", 0.7)])
def test_the_output_may_be_strided_or_the_input(name, argument, dtype, rng, conv_calls):
    x = rng.integers(0, 100, (20, 30)).astype(dtype)
    expected, wide = getattr(scipy.ndimage, name)(x, argument), np.zeros((20, 60), dtype)
    for output in (wide[:, ::2], x):
        assert getattr(ndimage, name)(x, argument, output=output) is output
        np.testing.assert_allclose(output, expected, rtol=1e-5)
    assert conv_calls
    assert not wide[:, 1::2].any()


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.full((4, 4), 1j), {}),
        (np.full((4, 4), 2**60), {}),
        (np.eye(4, dtype=bool), {}),
        (np.ones((4, 4), np.float16), {}),
        (np.ones((0, 4)), {}),
        (np.ones(4), {}),
        (np.ones((4, 4)), {"mode": "edge"}),
        (np.ones((4, 4)), {"mode": "grid-wrap"}),
        (np.ones((4, 4)), {"origin": 2}),
        (np.ones((4, 4)), {"origin": (0, 0, 0)}),
        (np.ones((4, 4)), {"axes": (0, 0)}),
        (np.ones((4, 4)), {"output": np.ones((4, 5))}),
    ],
)
def test_what_no_kernel_takes_goes_to_scipy(x, options, conv_calls):
    assert_same("convolve", x, np.ones((3, 3)), **options)
    assert not conv_calls


def test_a_gaussian_leaves_earlier_results_alone(rng, conv_calls):
    images = [rng.random((6,) * ndim) for ndim in (4, 3, 2, 1, 2)]
    results = [ndimage.gaussian_filter(image, 1) for image in images]
    for result, image in zip(results, images, strict=True):
        np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(image, 1), rtol=1e-12)
    assert len(conv_calls) == 12


def test_only_small_arrays_go_to_scipy(monkeypatch):
    calls = spy_on(monkeypatch, "conv")
    ndimage.convolve(np.ones((8, 8)), np.ones((3, 3)))
    assert not calls
    ndimage.convolve(np.ones((256, 256)), np.ones((3, 3)))
    assert [options["method"] for _, options in calls] == ["direct"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_flat_image_gives_scipys_level(dtype, rng, conv_calls):
    for level in (1, 0.1, 255):
        x = np.full((174, 174), level, dtype)
        for sigma in (0.7, 1, 2, 3.3, 5):
            assert np.array_equal(ndimage.gaussian_filter(x, sigma), scipy.ndimage.gaussian_filter(x, sigma))
        w = rng.random((5, 6))
        for name, kernel in (("convolve", w / w.sum()), ("correlate1d", w[0] / w[0].sum())):
            assert np.array_equal(getattr(ndimage, name)(x, kernel), getattr(scipy.ndimage, name)(x, kernel))
    assert len(conv_calls) == 36


def test_a_saturated_region_stays_within_scipys_range(rng, conv_calls):
    x = rng.random((90, 90)).clip(0, 0.9)
    x[:60], x[-1, -1] = 1, np.nan
    for sigma in np.arange(0.6, 4, 0.2):
        most = np.nanmax(scipy.ndimage.gaussian_filter(x, sigma))
        assert np.nanmax(ndimage.gaussian_filter(x, sigma)) <= most


def test_float32_is_summed_in_float64(rng, conv_calls):
    x, w = (1e5 + 0.1 * rng.standard_normal((90, 90))).astype("f"), np.full((31, 31), 1 / 961)
    np.testing.assert_allclose(ndimage.convolve(x, w), scipy.ndimage.convolve(x.astype("d"), w), 0, 0.004)
    options = {"order": 1, "axes": 1, "mode": "constant", "cval": 1e5 + 0.001}
    slopes = ndimage.gaussian_filter(x, 2, **options)
    np.testing.assert_allclose(slopes, scipy.ndimage.gaussian_filter(x, 2, **options), 1e-6, 1e-10)
    assert len(conv_calls) == 2


def test_a_no_data_value_does_not_overflow(conv_calls):
    x = np.ones((90, 90), "f")
    x[20:70, 20:70] = np.finfo("f").min
    result = ndimage.gaussian_filter(x, 2)
    assert np.isfinite(result).all()
    np.testing.assert_allclose(result, scipy.ndimage.gaussian_filter(x, 2), rtol=1e-6)
