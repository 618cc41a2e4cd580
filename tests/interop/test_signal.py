"""`fastconv.signal` against `scipy.signal`."""

import inspect
import re

import numpy as np
import pytest
import scipy.signal
from support.adapters import assert_no_less_accurate, some_pair, spy_on
from support.closeness import assert_strictly_close
from support.convolutions import pick
from support.guards import SIDES, guarded, guarded_allocations

import fastconv as fc
from fastconv import signal

MODES = ("full", "same", "valid")
TYPES = ("float32", "float64", "uint8", "int8", "int16", "uint16", "int32", "int64", "uint64", ">f4")


def whole_numbers(rng, shape, dtype):
    """Small enough that every float sum is exact, and large enough that 8-bit ones wrap."""
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -20, 20, shape).astype(dtype)


def assert_same(name, *args, **options):
    """The same array, or the same error."""
    try:
        expected = getattr(scipy.signal, name)(*args, **options)
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            getattr(signal, name)(*args, **options)
    else:
        result = getattr(signal, name)(*args, **options)
        np.testing.assert_array_equal(result, expected, err_msg=f"{args} {options}")
        assert (result.shape, result.dtype.name) == (expected.shape, expected.dtype.name)


@pytest.mark.parametrize("name", [name for name in signal.__all__ if name in vars(signal)])
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (signal, scipy.signal))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_any_rank_mode_and_type_gives_scipys_result(name, rng, conv_calls):
    for _ in range(250):
        ndim = rng.integers(1, 5)
        in1, in2 = (whole_numbers(rng, rng.integers(1, 7, ndim), rng.choice(TYPES)) for _ in range(2))
        assert_same(name, in1, in2, str(rng.choice(MODES)), "direct")
    assert len(conv_calls) > 150


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_any_boundary_and_fill_gives_scipys_result(name, rng, conv_calls):
    for _ in range(300):
        in1, in2 = (whole_numbers(rng, rng.integers(1, 10, 2), rng.choice(TYPES)) for _ in range(2))
        boundary, fill = str(rng.choice(["fill", "wrap", "symm"])), (0, 0, 3, -2, 1.5)[rng.integers(5)]
        assert_same(name, in1.T, in2, str(rng.choice(MODES)), boundary, fill)
    assert len(conv_calls) > 200


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((90_000,), (40,)), ((301,), (70_000,)), ((200, 190), (6, 9)), ((30, 31, 32), (4, 5, 3))],
)
def test_the_automatic_method_agrees_on_large_arrays(shape, kernel, dtype, mode, rng):
    in1, in2 = whole_numbers(rng, shape, dtype), whole_numbers(rng, kernel, dtype)
    result, expected = signal.correlate(in1, in2, mode), scipy.signal.correlate(in1, in2, mode)
    tolerance = {"float32": 5e-5, "float64": 1e-12, "int32": 0}[dtype] * np.abs(expected).max()
    assert_strictly_close(result, expected, rtol=0, atol=tolerance)
    assert result.flags.c_contiguous


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["input", "kernel", "fill"])
def test_values_that_are_not_finite_spread_as_in_scipy(place, special, conv_calls):
    x, w = np.ones((6, 7)), np.ones((2, 3))
    {"input": x, "kernel": w, "fill": np.ones((2, 2))}[place][1, 1] = special
    for mode in MODES:
        assert_same("convolve2d", x, w, mode, fillvalue=special if place == "fill" else 0)
        assert_same("convolve", x[1], w[1], mode, "direct")
    assert conv_calls or place == "kernel"


def test_denormals_are_kept(conv_calls):
    x, w = np.full((5, 20), 1e-41, np.float32), np.ones((2, 2), np.float32)
    assert_same("convolve2d", x, w)
    assert_same("convolve", x, w, method="direct")
    assert len(conv_calls) == 2


@pytest.mark.parametrize(
    ("in1", "in2"),
    [
        (np.full((3, 3), 2**55 + 1), np.ones((2, 2), int)),
        (np.eye(3, dtype=bool), np.eye(2, dtype=bool)),
        (np.ones((3, 3), np.longdouble), np.ones((2, 2))),
        (np.ones((2, 2, 2, 2)), np.ones((2, 2, 2, 2))),
        (np.ones((3, 3)), np.ones(2)),
        (np.ones((0, 3)), np.ones((2, 2))),
    ],
)
@pytest.mark.parametrize("name", ["convolve", "correlate2d"])
def test_what_no_kernel_takes_goes_to_scipy(name, in1, in2, conv_calls):
    assert_same(name, in1, in2)
    assert not conv_calls


def test_bad_options_raise_scipys_errors(conv_calls):
    x = np.ones((4, 4))
    for name, options in [("convolve", {"method": "quick"}), ("convolve2d", {"boundary": "edge"})]:
        assert_same(name, x, x, **options)
        assert_same(name, x, x, mode="half")
    assert_same("convolve2d", x, x, fillvalue=[1, 2])
    assert not conv_calls


def assert_follows_its_windows(name, in1, in2, mode, tolerance):
    """Against SciPy's direct sums in double precision."""
    function, wide = getattr(scipy.signal, name), np.result_type(in1, in2, np.float64)
    expected = function(in1.astype(wide), in2.astype(wide), mode, "direct")
    sizes = function(np.abs(in1).astype("d"), np.abs(in2).astype("d"), mode, "direct")
    result = getattr(signal, name)(in1, in2, mode)
    assert (result.shape, result.dtype) == (expected.shape, np.result_type(in1, in2))
    assert (np.abs(result - expected) <= tolerance * sizes).all()


def test_nothing_is_transformed_where_scipy_sums_directly(conv_calls):
    x, w = np.zeros(100_000), np.exp(-np.arange(301) / 10)
    x[::5000] = 1
    assert scipy.signal.choose_conv_method(x, w) == "direct"
    assert_same("convolve", x, w)
    assert conv_calls == ["convolved"]


def test_the_setting_rules_out_every_transform(monkeypatch):
    calls, x = spy_on(monkeypatch, "conv"), np.ones((40, 40))
    monkeypatch.delattr(scipy.signal._signaltools, "fftconvolve")
    with fc.config_context(method="direct"):
        assert signal.convolve(x, x)[39, 39] == signal.convolve(x + 0j, x)[39, 39] == 1600
    assert not calls


@pytest.mark.parametrize(
    ("types", "tolerance"),
    [("ff", 1e-4), ("dd", 1e-11), ("hf", 1e-4), ("?d", 1e-11), ("DD", 1e-11), ("fF", 1e-4), ("gg", 1e-11)],
)
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((4500,), (4000,)), ((20, 18), (45, 50)), ((30, 30), (7, 7)), ((7, 6, 7, 6), (3, 4, 2, 3))],
)
def test_where_scipy_would_transform_each_error_follows_its_window(shape, kernel, types, tolerance, rng):
    def draw(shape, code):
        values = rng.standard_normal(shape) * 100 + (1j * rng.standard_normal(shape) if code in "FD" else 0)
        values[len(values) // 2 :] *= pick(rng, 0, 1e-9)
        return values.astype(code)

    in1, in2 = draw(shape, types[0]), draw(kernel, types[1])
    assert scipy.signal.choose_conv_method(in1, in2) == "fft"
    for mode in MODES:
        assert_follows_its_windows(pick(rng, "convolve", "correlate"), in1, in2, mode, tolerance)


@pytest.mark.parametrize("dtype", ["float32", ">f4", "float16", "bool", "uint8"])
@pytest.mark.parametrize("kernel", [(3, 1, 2, 3), (1, 3, 2, 1), (2, 1, 1, 3)])
def test_large_float32_sums_take_any_axes_and_input_type(kernel, dtype, rng):
    x, w = whole_numbers(rng, (16, 17, 18, 19), dtype), whole_numbers(rng, kernel, "f")
    expected = scipy.signal.fftconvolve(x.astype("d"), w.astype("d")).round().astype("f")
    assert_strictly_close(signal.convolve(x, w), expected, rtol=0, atol=0)


def test_halves_keep_their_type_and_their_zeros():
    x, w = np.ones((40, 40), "e"), np.ones((9, 9), "e")
    x[10:30] = 0
    expected = scipy.signal.convolve(x.astype("d"), w.astype("d"), method="direct").astype("e")
    assert_strictly_close(signal.convolve(x, w), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("most", "weight"), [(100, 100), (2**30, 2**9), (2**9, 2**30)])
def test_long_integer_sums_are_exact(most, weight, rng):
    x, w = rng.integers(-most // 8, most, 9000), rng.integers(0, weight, 8000)
    assert scipy.signal.choose_conv_method(x, w) == "fft"
    assert np.array_equal(signal.convolve(x, w), np.convolve(x, w))


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("taps", [33, 151])
def test_what_is_not_finite_stays_in_its_window(taps, special):
    x, reach = np.ones((256, 256), "f"), taps // 2
    x[100, 120] = special
    counts = np.convolve(np.ones(256), np.ones(taps), "same")
    expected = np.outer(counts, counts)
    expected[100 - reach : 101 + reach, 120 - reach : 121 + reach] = special
    np.testing.assert_array_equal(signal.convolve(x, np.ones((taps, taps), "f"), "same"), expected)


def test_a_nan_in_the_smaller_array_reaches_only_its_own_products(rng):
    x, w = whole_numbers(rng, 6000, "d"), whole_numbers(rng, 5000, "d")
    w[700] = np.nan
    np.testing.assert_array_equal(signal.convolve(x, w), np.convolve(x, w))


def test_a_long_float32_mean_has_no_bias(rng):
    x, w = (1e5 + 0.1 * rng.standard_normal((100, 100))).astype("f"), np.full((31, 31), 1 / 961, "f")
    assert_follows_its_windows("convolve", x, w, "valid", 1e-7)


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d", "correlate"])
def test_complex_arrays_give_scipys_direct_sums(name, rng, conv_calls):
    for _ in range(40):
        in1, in2 = (
            whole_numbers(rng, shape, "d") * pick(rng, 1, 1 + 2j) + whole_numbers(rng, shape, "d") * unit
            for shape, unit in zip(
                rng.integers(2, 9, (2, 2)), pick(rng, (1j, 1), (1, 1j), (1j, 1j)), strict=True
            )
        )
        options = ("direct",) if name == "correlate" else (pick(rng, "fill", "wrap", "symm"), pick(rng, 0, 3))
        assert_same(name, in1, in2, pick(rng, *MODES), *options)
    assert len(conv_calls) > 15


@pytest.mark.parametrize("name", ["fftconvolve", "oaconvolve"])
@pytest.mark.parametrize("types", ["ff", "dd", "FF", "Dd", "fD", "hf", "fF"])
def test_fft_convolutions_have_scipys_shapes_and_types_and_no_more_error(name, types, rng, conv_calls):
    for shape, kernel, axes in [
        ((10_000,), (31,), None), ((20_000,), (120,), None), ((700,), (50_000,), 0), ((3000,), (2900,), None),
        ((150_000,), (300,), None), ((100, 200), (5, 6), None), ((100, 90), (21, 14), (1, 0)),
        ((3000, 7), (300, 1), 0), ((9, 2000), (1, 100), -1), ((70, 40, 3), (15, 12, 1), (0, 1)),
        ((20, 30, 25), (6, 7, 7), None), ((19, 18, 3), (300, 350, 1), None),
        ((40, 9000), (1, 300), None),
    ]:  # fmt: skip
        assert_no_less_accurate(name, *some_pair(rng, shape, kernel, types), pick(rng, *MODES), axes)
    assert conv_calls


@pytest.mark.parametrize("types", ["ff", "FF"])
def test_blocks_of_an_image_are_more_accurate_than_scipys_transform(types, rng):
    assert_no_less_accurate("oaconvolve", *some_pair(rng, (560, 530), (17, 18), types), "same", margin=0.5)


@pytest.mark.parametrize("types", ["ff", "dd", "FF", "DD"])
def test_direct_sums_have_no_more_error_than_scipys(types, isa, rng, conv_calls):
    for name, shape, kernel in [
        ("convolve", (4000,), (24,)), ("convolve", (4000,), (128,)), ("convolve", (90, 70), (11, 11)),
        ("convolve2d", (60, 70), (3, 3)), ("convolve2d", (60, 70), (7, 7)),
        ("convolve2d", (260, 260), (5, 5)),
    ]:  # fmt: skip
        assert_no_less_accurate(name, *some_pair(rng, shape, kernel, types), pick(rng, *MODES))
    assert len(conv_calls) == 6


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128", "int16"])
def test_direct_sums_stay_inside_their_arrays_however_they_are_cut(dtype, isa, rng, conv_calls):
    for shape, kernel in [((30, 5000), (4, 9)), ((3, 4), (30, 50)), ((900, 20), (5, 3)), ((60, 90), (40, 1))]:
        x, w = whole_numbers(rng, shape, dtype), whole_numbers(rng, kernel, dtype)
        for boundary in ("fill", "wrap", "symm"):
            with fc.config_context(workers=pick(rng, 1, 5)), guarded_allocations(side := pick(rng, *SIDES)):
                assert_same("convolve2d", guarded(x, side), w, pick(rng, *MODES), boundary)
    assert len(conv_calls) == 12
