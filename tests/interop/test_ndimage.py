"""`fastconv.ndimage` gives the bits of `scipy.ndimage`."""

import inspect
import platform
import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
from support.adapters import spy_on_filters
from support.convolutions import pick
from support.guards import SIDES, guarded, guarded_allocations

import fastconv as fc
from fastconv import ndimage
from fastconv._api import filters
from fastconv._kernels.calls import frame
from fastconv.interop._scipy import slabs

pytestmark = [
    pytest.mark.skipif(
        platform.machine() not in ("x86_64", "AMD64"), reason="SciPy fuses multiply-adds there"
    ),
    pytest.mark.skipif(
        "axes" not in inspect.signature(scipy.ndimage.laplace).parameters, reason="SciPy lacks axes"
    ),
    pytest.mark.filterwarnings("ignore:invalid value encountered in sqrt"),
]

OURS = [name for name in scipy.ndimage.__all__ if name in vars(ndimage)]
MODES = ("reflect", "constant", "nearest", "mirror", "wrap") * 3 + (
    "grid-mirror",
    "grid-wrap",
    "grid-constant",
)
TYPES = (*"BHfd" * 3, *"bhiIlL?", ">f4", ">i2")
SHAPES = [(9000,), (40, 70), (40, 70), (9, 4500), (300, 40), (6, 5), (20, 50, 3), (4, 1500, 3), (12, 14, 40)]
SHAPES += [(5, 6, 20, 3), (4, 5, 3, 18), (3, 4, 5, 4, 6), (3, 2, 40, 2, 3, 2)]


def assert_same(name, *args, **options):
    """The same bits, or the same error."""
    try:
        expected = getattr(scipy.ndimage, name)(*args, **options)
    except (ValueError, TypeError, RuntimeError, ZeroDivisionError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            getattr(ndimage, name)(*args, **options)
        return
    result = getattr(ndimage, name)(*args, **options)
    call = f"{name} {args[0].shape} {args[0].strides} {args[0].dtype} {args[1:]} {options}"
    assert (result.shape, result.dtype, result.flags.c_contiguous) == (
        expected.shape,
        expected.dtype,
        True,
    ), call
    result, expected = (np.where(y == y, y, np.nan) if y.dtype.kind == "f" else y for y in (result, expected))
    is_same = result.tobytes() == expected.tobytes()
    assert is_same, call


def some_image(rng, side=None):
    """It has flat regions, whose sums are whole but for rounding, and perhaps zeros of both signs."""
    shape = pick(rng, *SHAPES)
    shape, dtype = [rng.integers(size // 2, size) + 1 for size in shape], np.dtype(pick(rng, *TYPES))
    x = rng.standard_normal(shape) * pick(rng, 1, 100, 30_000)
    x.flat[: x.size // 4] = x.flat[0]
    if dtype.kind == "f":
        x = pick(rng, x, x, x, x.round(), -abs(x.round()), abs(x.round()) * np.sign(x)).astype(dtype)
    else:
        x = (
            x > 0
            if dtype.kind == "b"
            else (abs(x) if dtype.kind == "u" else x).astype(np.int64).astype(dtype)
        )
    x = pick(rng, x, x, x, x, np.asfortranarray(x), x[..., ::-1], np.repeat(x, 2, 0)[::2])
    return guarded(x, side) if side else x


def some_call(rng, name, x):
    parameters = inspect.signature(getattr(ndimage, name)).parameters
    is_order = "footprint" in parameters or "imum" in name
    options = {"mode": pick(rng, *MODES), "cval": pick(rng, 0, 1, 1, 3 if is_order else -1.5)}
    options["output"] = pick(rng, None, None, None if is_order else np.dtype(pick(rng, *TYPES)))
    axes = [int(rng.integers(x.ndim))]
    if "axis" in parameters:
        options["axis"] = axes[0] - pick(rng, 0, x.ndim)
    else:
        axes = pick(rng, range(x.ndim), range(x.ndim), rng.permutation(x.ndim)[: rng.integers(1, 4)].tolist())
        options["axes"] = tuple(axes)
    most = (70, 14, 5, 3, 3, 3)[len(axes) - 1] if x.ndim < 4 else 4
    has_footprint = name in ("convolve", "correlate") or "footprint" in parameters
    # SciPy reads outside an array that a footprint is several times as large as.
    shape = tuple(
        int(rng.integers(1, min(most, 3 * min(x.shape)) if has_footprint else most) + 1) for _ in axes
    )
    if "origin" in parameters:
        origin = [int(rng.integers(-(taps // 2), (taps + 1) // 2)) for taps in shape]
        options["origin"] = origin[0] if "axis" in parameters else pick(rng, 0, origin)
    if "weights" in parameters:
        w = rng.standard_normal(shape) * (rng.random(shape) < 0.9)
        options["weights"] = pick(rng, w, w + np.flip(w), w - np.flip(w), np.ones(shape) / w.size)
    elif "sigma" in parameters:
        sigma = rng.choice([0, 0.1, 0.3, 0.8, 2.5, 6], len(axes)).tolist()
        options["sigma"] = sigma[0] if "axis" in parameters else pick(rng, sigma, 1.2)
        options |= {"order": pick(rng, 0, 0, 1, 2)} if "order" in parameters else {}
    elif "footprint" in parameters and rng.random() < 0.5:
        options["footprint"] = rng.random(shape) < pick(rng, 0.5, 0.9)
    elif "size" in parameters:
        options["size"] = shape[0] if "axis" in parameters else pick(rng, shape, shape, 3)
    if "axis" not in parameters and not has_footprint and rng.random() < 0.3:
        options["mode"] = [pick(rng, *MODES) for _ in axes]
    extras = {"rank": int(rng.integers(-3, 6)), "percentile": float(rng.random() * 100)}
    return options | {key: value for key, value in extras.items() if key in parameters}


@pytest.mark.parametrize("name", OURS)
def test_signatures_are_scipys(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters for module in (ndimage, scipy.ndimage)
    )
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("name", OURS)
def test_any_type_layout_mode_origin_and_axes_gives_scipys_bits(name, isa, filter_calls):
    rng = np.random.default_rng([*name.encode(), *isa.encode()])
    for _ in range(40):
        x = some_image(rng, side := pick(rng, *SIDES))
        with fc.config_context(workers=pick(rng, 1, 2, 5)):
            if rng.random() < 0.5:
                assert_same(name, x, **some_call(rng, name, x))
            else:
                with guarded_allocations(side):
                    assert_same(name, x, **some_call(rng, name, x))
    assert len(filter_calls) >= 12


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "float32", "float64"])
def test_medians_and_wide_extrema_agree(dtype, isa, rng, filter_calls):
    x = rng.integers(-100, 100, (50, 150)).astype(dtype)
    for size in (3, 5, (4, 7), 23 if x.itemsize == 1 else 9):
        assert_same("median_filter", x, size)
    for size in (9, 17, (70, 65), 201):
        assert_same("minimum_filter", x, size, mode="constant", cval=50)
    assert len(filter_calls) == 8


@pytest.mark.parametrize("special", [np.nan, np.inf, -0.0, 1e-42])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values_spread_as_in_scipy(special, dtype, rng, filter_calls):
    x, cross = rng.integers(0, 2, (9, 10, 40)).astype(dtype), scipy.ndimage.generate_binary_structure(3, 1)
    x[3, 3, 3:30] = x[8, 9, 39] = special
    with fc.config_context(flush_denormals=True):
        for options in ({}, {"mode": "constant", "cval": special}):
            for name in (
                "gaussian_filter",
                "uniform_filter",
                "maximum_filter",
                "median_filter",
                "grey_opening",
            ):
                assert_same(name, x, 3, **options)
            assert_same("convolve", x, cross, **options)
            assert_same("minimum_filter", x, footprint=cross, **options)
    assert len(filter_calls) >= 10


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_that_a_double_rounds_agree(dtype, rng, filter_calls):
    x = rng.integers(0, 2**62, (20, 40)).astype(dtype)
    for name in ("gaussian_filter", "uniform_filter", "maximum_filter", "median_filter"):
        assert_same(name, x, 3)
    assert len(filter_calls) == 4


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize(
    "name", ["gaussian_filter", "uniform_filter", "median_filter", "white_tophat", "gaussian_laplace"]
)
def test_the_output_may_be_strided_or_the_input(name, dtype, rng, filter_calls):
    x, wide = rng.integers(0, 100, (20, 30)).astype(dtype), np.zeros((20, 60), dtype)
    assert getattr(ndimage, name)(x, 3, output=(output := wide[:, ::2])) is output
    assert np.array_equal(output, getattr(scipy.ndimage, name)(x, 3))
    assert filter_calls
    assert not wide[:, 1::2].any()
    copy = x.copy()
    assert getattr(ndimage, name)(x, 3, output=x) is x
    assert np.array_equal(x, getattr(scipy.ndimage, name)(copy, 3, output=copy))


def test_scipy_finds_the_input_intact_after_a_doubt(rng, filter_calls):
    x = rng.random((20, 30))
    x[5, 5] = np.nan
    expected = scipy.ndimage.maximum_filter(x, 3)
    np.testing.assert_array_equal(ndimage.maximum_filter(x, 3, output=x), expected)
    assert filter_calls


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.full((4, 4), 1j), {}),
        (np.ones((4, 4), np.float16), {}),
        (np.ones((0, 4)), {}),
        (np.ones(4), {}),
        (np.ones((4, 4)), {"mode": "edge"}),
        (np.ones((4, 4)), {"origin": 2}),
        (np.ones((4, 4)), {"origin": (0, 0, 0)}),
        (np.ones((4, 4)), {"axes": (0, 0)}),
        (np.ones((4, 4)), {"output": np.ones((4, 5))}),
    ],
)
def test_what_no_kernel_takes_goes_to_scipy(x, options, filter_calls):
    assert_same("convolve", x, np.ones((3, 3)), **options)
    assert not filter_calls


def test_only_small_calls_go_to_scipy(monkeypatch):
    calls = spy_on_filters(monkeypatch)
    ndimage.convolve(np.ones((8, 8)), np.ones((3, 3)))
    assert not calls
    ndimage.convolve(np.ones((256, 256)), np.ones((3, 3)))
    assert calls == ["window"]


def test_a_tight_workspace_limit_leaves_the_call_to_scipy(rng):
    with fc.config_context(workspace_limit=0):
        assert_same("gaussian_filter", rng.random((200, 200)), 2)


def test_one_program_serves_a_class_of_sizes(rng):
    before = filters.separable.count
    for side in range(130, 256, 9):
        assert_same("gaussian_filter", rng.random((side, 385 - side)), 1.7, mode="wrap")
    assert filters.separable.count <= before + 1


def peak_bytes(call):
    frame.release_scratch()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_image_and_not_the_kernel():
    x, w = np.full((300, 300), 200, np.uint8), np.full((151, 151), 1 / 151**2)
    with fc.config_context(workers=2):
        assert peak_bytes(lambda: ndimage.convolve(x, w, x.copy())) < 8e6
    assert (ndimage.convolve(x, w) == int(np.cumsum(200 * w)[-1])).all()


@pytest.mark.parametrize(
    ("name", "size", "shape", "dtype", "order"),
    [
        ("gaussian_filter", 1, (200, 100, 100), "f", "C"),
        ("gaussian_filter", 0.5, (400, 250, 20), "f", "C"),
        ("gaussian_filter", 0.5, (150, 14, 15, 64), "f", "C"),
        ("gaussian_filter", 0.5, (100, 100, 200), "f", "F"),
        ("uniform_filter", 3, (200, 100, 100), "f", "C"),
        ("maximum_filter", (19, 3, 3), (100, 500, 40), "f", "C"),
        ("grey_opening", 3, (200, 100, 100), "f", "C"),
        ("morphological_gradient", 3, (200, 100, 100), "f", "C"),
        ("median_filter", (3, 1, 3), (200, 100, 100), "f", "C"),
        ("gaussian_laplace", 0.5, (200, 100, 100), "f", "C"),
        ("gaussian_laplace", 0.5, (200, 100, 100), "i", "C"),
    ],
)
def test_a_mapped_volume_is_not_copied(name, size, shape, dtype, order, tmp_path, rng):
    x, y = (np.memmap(tmp_path / each, dtype, "w+", shape=shape, order=order) for each in "xy")
    x[:] = rng.random(shape, "f") * 100
    function = getattr(ndimage, name)
    expected = function(np.array(x), size)
    for output in (y,) if name == "gaussian_laplace" else (y, x):  # its second term reads x again
        with fc.config_context(workers=2):
            assert peak_bytes(partial(function, x, size, output=output)) < x.nbytes / 2
        assert np.array_equal(output, expected)


@pytest.mark.parametrize("name", OURS)
def test_slabs_give_the_bits_of_the_whole(name, monkeypatch, tmp_path, rng, filter_calls):
    monkeypatch.setattr(slabs, "_LEAST_BYTES", 0)
    for i in range(6):
        x = some_image(rng)
        options = some_call(rng, name, x) | {"output": None}
        try:
            expected = getattr(scipy.ndimage, name)(x, **options)
        except (ValueError, TypeError, RuntimeError):
            continue
        mapped = np.memmap(tmp_path / str(i), x.dtype, "w+", shape=x.shape, order=pick(rng, "C", "F"))
        mapped[...] = x
        if x.dtype.isnative and not re.search("laplace|magnitude|tophat", name):  # they read x once more
            options["output"] = pick(rng, None, mapped, mapped)
        np.testing.assert_array_equal(getattr(ndimage, name)(mapped, **options), expected)
    assert filter_calls


def test_scipy_finds_a_mapped_input_intact_after_a_late_doubt(tmp_path, rng):
    x = np.memmap(tmp_path / "x", "d", "w+", shape=(400, 300))
    x[:], x[390, 5] = rng.random(x.shape), np.nan
    expected = scipy.ndimage.maximum_filter(x, 3)
    np.testing.assert_array_equal(ndimage.maximum_filter(x, 3, output=x), expected)


def test_the_output_may_be_another_map_of_the_input(tmp_path, rng):
    np.save(path := tmp_path / "x.npy", x := rng.random((400, 300)))
    ndimage.gaussian_filter(np.load(path, "r"), 2, output=(y := np.load(path, "r+")))
    assert np.array_equal(y, scipy.ndimage.gaussian_filter(x, 2))


def test_dask_chunks_give_the_bits_of_the_whole(rng):
    da = pytest.importorskip("dask.array")
    x = rng.random((300, 400), np.float32)
    for name, size in (("gaussian_filter", 2), ("median_filter", 5), ("maximum_filter", 9)):
        lazy = da.from_array(x, (100, 150)).map_overlap(
            lambda chunk, name=name, size=size: getattr(ndimage, name)(chunk, size), 8, "none", dtype=x.dtype
        )
        assert np.array_equal(lazy.compute(), getattr(scipy.ndimage, name)(x, size))
