"""`fastconv.interop.dask` on Dask's local schedulers, against the reference."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from support.adapters import spy_on
from support.processes import run_python

import fastconv as fc
from fastconv import reference

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
lazy = pytest.importorskip("fastconv.interop.dask")

MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def whole_numbers(rng, shape, dtype="float32"):
    return rng.integers(-4, 5, shape).astype(dtype)


def chunked(rng, array, most=3):
    """Cut anywhere, so that chunks can be empty or smaller than a kernel."""
    edges = [[0, *sorted(rng.integers(0, size + 1, rng.integers(most))), size] for size in array.shape]
    return da.from_array(array, chunks=tuple(tuple(int(b - a) for a, b in pairwise(axis)) for axis in edges))


def assert_computes(result, expected):
    """Each chunk has the shape and the type that the array claims."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    blocks = dask.compute(*result.to_delayed().ravel())
    slices = da.core.slices_from_chunks(result.chunks)
    for block, cells in zip(blocks, slices, strict=True):
        np.testing.assert_array_equal(block, expected[cells], strict=True)


def assert_all_passes(x, w, bias, dy_of, wrap, **options):
    y = reference.conv(x, w, bias, **options)
    dy = dy_of(y.shape)
    assert_computes(lazy.conv(wrap(x), w, bias, **options), y)
    dx = reference.conv_backward_data(dy, w, x.shape, **options)
    assert_computes(lazy.conv_backward_data(wrap(dy), wrap(w), x.shape, **options), dx)
    found = dask.compute(*lazy.conv_backward_weights(wrap(x), wrap(dy), w.shape, **options))
    for result, expected in zip(
        found, reference.conv_backward_weights(x, dy, w.shape, **options), strict=True
    ):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("rank", "count"), [(1, 14), (2, 5), (3, 1)])
def test_all_passes_agree_for_any_chunks(mode, rank, count, rng):
    rng = np.random.default_rng([rank, MODES.index(mode)])
    for _ in range(count):
        kernel, dilation = rng.integers(1, 5, rank), rng.integers(1, 4 if rank == 1 else 3, rank)
        pads = rng.integers(0, (0, 12, 5, 3)[rank], (rank, 2))
        padding = (pads.tolist(), pads.tolist(), "same", "full", "causal", "valid", 2)[rng.integers(7)]
        least = dilation * (kernel - 1) + 1
        sizes = rng.integers(0, 9, rank) + (least if padding in ("valid", 2) else 1)
        if isinstance(padding, list):
            sizes = np.maximum(sizes, least - pads.sum(1))
        groups, last = int(rng.integers(1, 3)), bool(rng.integers(2))
        shape = [*[2] * rng.integers(2), *((*sizes, 2) if last else (2, *sizes))]
        x, w = whole_numbers(rng, shape), whole_numbers(rng, (4, 2 // groups, *kernel))
        options = {"stride": rng.integers(1, 4, rank), "dilation": dilation, "padding": padding}
        options |= {"groups": groups, "padding_mode": mode, "channels_last": last, "method": "direct"}
        assert_all_passes(
            x,
            w,
            whole_numbers(rng, 4),
            lambda shape: whole_numbers(rng, shape),
            lambda array: chunked(rng, array, 4 if rank == 1 else 2),
            **options,
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_padding_may_be_many_times_the_input(mode, size, rng):
    x, w = whole_numbers(rng, (1, size)), whole_numbers(rng, (1, 1, 2))
    options = {"padding": (9, 8), "padding_mode": mode}
    assert_all_passes(x, w, None, lambda s: whole_numbers(rng, s), lambda a: da.from_array(a, 2), **options)


@pytest.mark.parametrize(
    ("given", "dtype"), [("float16", None), ("uint8", None), ("float64", "float32"), ("float32", "int8")]
)
def test_types_follow_the_plain_functions_and_round_once(given, dtype, rng):
    x, w = (rng.integers(0, 30, shape).astype(given) for shape in ((2, 1, 40), (2, 1, 5)))
    assert_all_passes(
        x, w, None, lambda s: rng.integers(0, 30, s).astype(given), lambda a: da.from_array(a, 9), dtype=dtype
    )


@pytest.mark.parametrize("shape", [(0, 2, 6), (2, 2, 0)])
def test_empty_arrays(shape):
    x, w = np.ones(shape), np.ones((3, 2, 3))
    assert_all_passes(x, w, None, np.ones, lambda a: da.from_array(a, 2), padding=2)


def test_nothing_runs_until_computed_and_then_on_one_thread(monkeypatch):
    def refuse(block):
        raise AssertionError("computed")

    x = da.ones((2, 1, 10**12), chunks=(1, 1, 10**11)).map_blocks(refuse, meta=np.empty((0, 0, 0)))
    y = lazy.conv(x, np.ones((1, 1, 3)), padding=1, padding_mode="circular")
    assert y.chunks == x.chunks == lazy.conv_backward_data(y, np.ones((1, 1, 3)), x.shape, padding=1).chunks
    assert lazy.conv_backward_weights(x, y, (1, 1, 3), padding=1)[0].shape == (1, 1, 3)

    calls = spy_on(monkeypatch, "conv")
    monkeypatch.setattr(fc, "explain", lambda *args, **options: None)
    for given, workers in (({}, 1), ({"workers": 2}, 2)):
        y = lazy.conv(da.ones((1, 8), chunks=4), np.ones((1, 1, 3)), **given)
        calls.clear()
        y.compute()
        assert [options["workers"] for _, options in calls] == [workers] * 2


def test_the_weight_gradient_is_summed_in_a_tree():
    x = da.ones((64, 1, 4), chunks=(1, 1, 4))
    dw, _ = lazy.conv_backward_weights(x, x, (1, 1, 1))
    assert max(map(len, dw.dask.get_all_dependencies().values())) <= 8
    assert dw.compute().item() == 256


def test_post_ops_that_differ_give_different_arrays(rng):
    x, w = whole_numbers(rng, (2, 2, 9)), whole_numbers(rng, (3, 2, 3))
    posts = [
        "relu",
        [fc.ops.linear([1, 2, 3], 1), "relu"],
        fc.ops.add(np.ones((3, 1))),
        fc.ops.add(np.zeros((3, 1))),
    ]
    results = dask.compute(*(lazy.conv(da.from_array(x, 4), w, post=post) for post in posts))
    for result, post in zip(results, posts, strict=True):
        np.testing.assert_array_equal(result, fc.conv(x, w, post=post))


def test_arguments_are_taken_as_they_are_at_the_call(rng):
    x, w, bias = whole_numbers(rng, (2, 2, 9)), whole_numbers(rng, (3, 2, 3)), whole_numbers(rng, 3)
    scale, addend, steps, stride = np.ones(3), np.ones(()), np.ones((3, 1), np.int8), [1]
    post = [fc.ops.linear(scale, 0), fc.ops.add(addend), fc.ops.add(fc.Quantized(steps, 2))]

    def both(functions):
        y = functions.conv(x, memoryview(w), bias, post=post, stride=stride)
        dx = functions.conv_backward_data(
            x[:, :1, : 7 // stride[0] + stride[0] // 2], w[:1], x.shape, stride=stride
        )
        return y, dx

    early, expected = both(lazy), both(fc)
    for array in (x, w, bias, scale, addend, steps):
        array += 1
    post.append("relu")
    stride[0] = 2
    for found, wanted in zip(dask.compute(*early, *both(lazy)), (*expected, *both(fc)), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_equal_calls_have_one_name_and_a_changed_operand_gives_another():
    x, w, scale = da.ones((1, 8), chunks=4), np.ones((2, 1, 3)), np.ones(2)
    post = fc.ops.linear(scale, 0)
    first, again = (lazy.conv(x, w, post=post) for _ in range(2))
    scale[1] = 2
    assert first.name == again.name != lazy.conv(x, w, post=post).name


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_tasks_run_under_the_settings_of_the_call(scheduler):
    tiny, ones = da.full((1, 8), 2e-38, dtype="f", chunks=4), da.ones((1, 8), dtype="f", chunks=4)
    half, results = np.full((1, 1, 1), 0.5, "f"), []
    for flushes in (False, True):
        with fc.config_context(flush_denormals=flushes):
            dw, _ = lazy.conv_backward_weights(tiny, ones / 16, half.shape)
            results += [lazy.conv(tiny, half), lazy.conv_backward_data(tiny, half, (1, 8)), dw]
    for flushes in (False, True):
        with fc.config_context(flush_denormals=flushes):
            found = [result.max() for result in dask.compute(*results, scheduler=scheduler)]
        np.testing.assert_allclose(found, [1e-38] * 3 + [0] * 3, 1e-5)


def test_a_new_process_runs_pickled_calls_without_importing_anything(tmp_path):
    x, w = np.array([[1.0, -2, 3]]), np.ones((1, 1, 1))
    calls = [
        ("function(x, w, post='relu')", fc.conv),
        ("function(x, post='relu')", fc.Conv(w)),
        ("function(x)", fc.Conv(w, post="relu")),
        ("function[0](function[1], x, w, post='relu')[0]", (fc.vjp, fc.conv)),
        ("function.compute()", lazy.conv(da.from_array(x, 2), w, post="relu")),
    ]
    for call, function in calls:
        (path := tmp_path / "call").write_bytes(pickle.dumps((function, x, w)))
        program = f"import pickle; function, x, w = pickle.load(open({str(path)!r}, 'rb')); print({call})"
        assert run_python(program) == "[[1. 0. 3.]]"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "causal"}, (32, 32, 32, 32)),
        ({"padding": "same"}, (32, 32, 32, 32)),
        ({"padding": "valid"}, (32, 32, 32, 28)),
        ({"padding": "full"}, (32, 32, 32, 32, 4)),
        ({"padding": "causal", "stride": 2}, (16, 16, 16, 16)),
        ({"padding": "same", "stride": 3}, (11, 11, 11, 10)),
    ],
)
def test_regular_chunks_stay_regular(options, expected, rng):
    x, w = whole_numbers(rng, (1, 128)), whole_numbers(rng, (1, 1, 5))
    y = lazy.conv(da.from_array(x, 32), w, **options)
    assert y.chunks[1] == expected
    *inner, last = lazy.conv_backward_data(y, w, x.shape, **options).chunks[1]
    assert min(inner) == max(inner) >= last
    assert_all_passes(x, w, None, lambda s: whole_numbers(rng, s), lambda a: da.from_array(a, 32), **options)


@pytest.mark.parametrize("padding", ["same", "causal"])
def test_a_result_of_the_same_size_keeps_irregular_chunks(padding):
    x = da.ones((1, 20), chunks=(1, (3, 9, 1, 7)))
    assert lazy.conv(x, np.ones((1, 1, 4)), padding=padding).chunks == x.chunks


def test_a_call_lists_no_tasks():
    x, w = da.ones((1, 64, 64, 64), chunks=4), np.ones((1, 1, 3, 3, 3))
    y = lazy.conv(x, w, padding=1)
    dx = lazy.conv_backward_data(y, w, x.shape, padding=1)
    dw, _ = lazy.conv_backward_weights(x, dx, w.shape, padding=1)
    ours = [layer for name, layer in dw.dask.layers.items() if name.startswith("conv")]
    assert [layer.is_materialized() for layer in ours] == [False] * 3


def test_bad_arguments_are_refused_at_once():
    x, w = da.ones((2, 3, 8), chunks=4), np.ones((5, 3, 3))
    for call, error, message in [
        (lambda: lazy.conv(x, w[:, :2]), ValueError, "3 channels on axis 1"),
        (lambda: lazy.conv(x, w, np.ones(4)), ValueError, "bias has shape"),
        (lambda: lazy.conv(x, w, padding=-1), ValueError, "padding"),
        (lambda: lazy.conv(x, w, out=x), TypeError, "no argument 'out'"),
        (lambda: lazy.conv(x + 1j, w), TypeError, "complex"),
        (lambda: lazy.conv(da.ma.masked_less(x, 0), w), TypeError, "masked"),
        (lambda: lazy.conv(x[x[:, 0, 0] > 0], w), ValueError, "compute_chunk_sizes"),
        (lambda: lazy.conv(x, w, post=fc.ops.add(np.ones(6))), ValueError, "one value per channel"),
        (lambda: lazy.conv_backward_data(x, w, (2, 3, 8)), ValueError, "dy has shape"),
        (lambda: lazy.conv_backward_weights(x, x, w.shape), ValueError, "dy has shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
