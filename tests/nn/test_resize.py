"""`fc.resize`, against PyTorch and the reference."""

import numpy as np
import pytest
from support.closeness import assert_strictly_close
from support.graphs import assert_same_bits, random_bits, shuffled
from support.guards import SIDES, guarded, guarded_allocations

import fastconv as fc
from fastconv import reference
from fastconv._api.nn import resize as api

MODES = [{"mode": "nearest"}, {"mode": "linear"}, {"mode": "linear", "align_corners": True}]


def channels_inner(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_it_is_interpolate(rng, isa, rank, options):
    torch = pytest.importorskip("torch")
    is_linear = options["mode"] == "linear"
    theirs = options | {"mode": ["linear", "bilinear", "trilinear"][rank - 1]} if is_linear else options
    for _ in range(40):
        longest = [700, 60, 14][rank - 1]
        x = rng.standard_normal((2, 3, *rng.integers(4, longest, rank)), np.float32)
        size, scale = rng.integers(1, longest, rank).tolist(), None
        if rng.integers(2):
            size, scale = None, rng.choice([0.3, 0.5, 0.7, 1, 1.3, 1.5, 2, 3, 10 / 3], rank).tolist()
        given = torch.tensor(x).double() if is_linear else torch.tensor(x)
        expected = torch.nn.functional.interpolate(given, size, scale, **theirs).numpy()
        for own in x, channels_inner(x), x.astype(np.float64):
            tolerance = (
                10 * np.finfo(own.dtype).resolution * (longest if own.itemsize == 8 else 0.1) * is_linear
            )
            np.testing.assert_allclose(fc.resize(own, size, scale=scale, **options), expected, 0, tolerance)
        np.testing.assert_allclose(reference.resize(x, size, scale=scale, **options), expected, 1e-7, 1e-11)


@pytest.mark.parametrize("options", MODES)
def test_any_strides_types_and_post_ops(rng, isa, options):
    for _ in range(80):
        rank, channels_last, batch = (
            rng.integers(1, 4),
            bool(rng.integers(2)),
            [(), (1,), (2,)][rng.integers(3)],
        )
        channels, sizes = rng.choice([1, 3, 16, 37]), rng.integers(1, 8, rank)
        shape = (*batch, *sizes, channels) if channels_last else (*batch, channels, *sizes)
        x = shuffled(rng, rng.uniform(0, 50, shape).astype(rng.choice(["f2", "f4", "f4", "f8", ">f4", "u1"])))
        own = options | {"size": rng.integers(1, 20, rank).tolist(), "channels_last": channels_last}
        like = reference.resize(x, **own)
        if rng.integers(2):
            own["post"] = [fc.ops.linear(rng.random(channels), 1), fc.ops.add(shuffled(rng, like)), "relu"]
        out = shuffled(rng, np.full(like.shape, np.nan, like.dtype)) if rng.integers(2) else None
        y = fc.resize(x, **own, out=out)
        assert out is None or y is out
        expected = reference.resize(x, **own).astype(y.dtype)
        assert y.dtype.name == like.dtype.name
        assert_strictly_close(y, expected, 2 * np.finfo(y.dtype).resolution + 1e-13)


@pytest.mark.parametrize("sizes", [(4, 5), (1, 5), (4, 1)])
def test_the_result_has_the_order_of_x(sizes):
    x = np.ones((2, 3, *sizes))
    assert fc.resize(x, scale=2).flags.c_contiguous
    assert fc.resize(channels_inner(x), scale=2).transpose(0, 2, 3, 1).flags.c_contiguous
    assert fc.resize(np.ones((2, *sizes, 3)), scale=2, channels_last=True).flags.c_contiguous


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_nearest_keeps_every_bit(rng, dtype):
    x = random_bits(rng, (1, 5, 6, 21), dtype)
    for own in x, channels_inner(x):
        assert_same_bits(fc.resize(own, scale=(3, 2), dtype=dtype), x.repeat(3, 2).repeat(2, 3))


def test_integer_and_quantized_results(rng):
    x = rng.integers(0, 256, (9, 11, 3), np.uint8)
    for options in {"dtype": np.uint8}, {}:
        options |= {"scale": (2, 2), "mode": "linear", "channels_last": True}
        assert_same_bits(fc.resize(x, **options), reference.resize(x, **options))
    y, expected = (module.resize(x, **options, post=fc.ops.quantize(2.0, 3)) for module in (fc, reference))
    assert_same_bits(y.values, expected.values)
    with pytest.raises(ValueError, match="might not be exact"):
        fc.resize([[[2**60, 1]]], 3, mode="linear", dtype=np.int64)


def test_an_infinity_reaches_only_the_outputs_that_weigh_it():
    x = np.ones((1, 2, 3, 3))
    x[..., 1, 1] = np.inf
    expected = np.pad(np.full((3, 3), np.inf), 1, constant_values=1)
    for own in x, channels_inner(x):
        assert (fc.resize(own, 5, mode="linear", align_corners=True) == expected).all()


@pytest.mark.parametrize("shape", [(1, 3, 150, 700), (2, 70, 9000), (1, 1, 90000)])
@pytest.mark.parametrize("scale", [2, 0.45, 0.03])
def test_bits_depend_on_neither_threads_nor_workspace(rng, shape, scale):
    x = rng.standard_normal(shape, np.float32)
    for own in x, channels_inner(x):
        y = fc.resize(own, scale=scale, mode="linear", workers=1)
        assert_strictly_close(y, reference.resize(own, scale=scale, mode="linear"), 0, 2e-6)
        wide = np.empty_like(y, ">f4")
        assert (fc.resize(own, scale=scale, mode="linear", workers=3, out=wide) == y).all()
        with fc.config_context(workspace_limit=0):
            assert (fc.resize(own, scale=scale, mode="linear", out=wide) == y).all()


@pytest.mark.parametrize("side", SIDES)
def test_nothing_beyond_the_arrays_is_touched(rng, isa, side):
    for _ in range(60):
        x = rng.standard_normal((1, rng.integers(1, 20), 3, rng.integers(1, 150)), np.float32)
        x, size = [x, channels_inner(x)][rng.integers(2)], (5, int(rng.integers(1, 150)))
        expected = reference.resize(x, size, mode="linear")
        with guarded_allocations(side):
            y = fc.resize(guarded(x, side), size, mode="linear", out=guarded(np.empty_like(expected), side))
        assert_strictly_close(y, expected, 0, 2e-6)


def test_out_may_overlap_the_inputs(rng):
    room = rng.standard_normal((1, 4, 20, 20))
    x, post = room[..., :10, :10], fc.ops.add(room)
    expected = reference.resize(x, 20, post=post)
    assert_same_bits(fc.resize(x, 20, post=post, out=room), expected)


def test_one_program_serves_changing_sizes(rng):
    before = api._resize.count
    for height, width, *size in rng.integers(2, 30, (30, 4)).tolist():
        x, size = rng.standard_normal((1, 2, height, width)), np.add(size, 30)
        assert_strictly_close(
            fc.resize(x, size, mode="linear"), reference.resize(x, size, mode="linear"), 0, 1e-12
        )
    assert api._resize.count - before <= 1


def test_empty_batches_and_explain():
    assert fc.resize(np.ones((0, 3, 4)), 9).shape == (0, 3, 9)
    assert fc.explain(fc.resize, np.ones((1, 3, 4), "f"), 9).problem == "resize float32 27"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either size or scale"),
        ({"size": 3, "scale": 2}, ValueError, "either size or scale"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": (2,)}, ValueError, "1 spatial axis"),
        ({"size": (2,) * 4}, ValueError, "1 to 3 spatial axes"),
        ({"size": 2**70}, MemoryError, "cannot allocate"),
        ({"size": 2**40}, MemoryError, "cannot allocate"),
        ({"scale": 1e300}, MemoryError, "cannot allocate"),
        ({"scale": 0.1}, ValueError, "leaves no cell"),
        ({"scale": np.nan}, ValueError, "positive and finite"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"scale": 2, "mode": "cubic"}, ValueError, "mode must be one of"),
        ({"scale": 2, "align_corners": True}, ValueError, "only to mode='linear'"),
        ({"scale": 2, "out": np.ones(3)}, ValueError, "out has shape"),
        ({"scale": 2, "post": fc.ops.add(np.ones(4))}, ValueError, "does not broadcast"),
        ({"size": 2, "x": np.ones((1, 1, 0))}, ValueError, "empty shape"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        fc.resize(**{"x": np.ones((1, 2, 4, 4))} | options)
