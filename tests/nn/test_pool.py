import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.closeness import assert_strictly_close
from support.memory_orders import ORDERS, in_memory

import fastconv as fc
from fastconv import reference
from fastconv._api import pool as api
from fastconv._graph.ops.pool import Pool, pool
from fastconv._planner.cache import compiled

POOLS = ["max_pool", "avg_pool"]


def random_pool(rng, name):
    rank = rng.integers(1, 4)
    size = tuple(rng.integers(1, (22, 6, 4)[rank - 1], rank).tolist())
    dilation = rng.integers(1, 4 if name == "max_pool" and rng.random() < 0.5 else 2, rank)
    image = [rng.integers(k, k + (90, 40, 9)[rank - 1]) for k in np.subtract(size, 1) * dilation + 1]
    shape = (rng.integers(1, 3), rng.choice([1, 3, 16, 21, 103]), *image)
    stride = None if rng.random() < 0.3 else tuple(rng.integers(1, 5, rank).tolist())
    padding = [0, "same", "full", "causal", rng.integers(0, 5, (rank, 2)).tolist()][rng.integers(5)]
    own = {"dilation": dilation.tolist()} if name == "max_pool" else {"count_include_pad": rng.random() < 0.5}
    return shape, size, {"stride": stride, "padding": padding, "ceil_mode": rng.random() < 0.5, **own}


@pytest.mark.parametrize("name", POOLS)
def test_every_solver_matches_the_reference_exactly(name, isa, rng):
    for _ in range(25):
        shape, size, options = random_pool(rng, name)
        x = rng.integers(-9, 9, shape).astype(rng.choice(["float32", "float64"]))
        x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
        expected = getattr(reference, name)(x, size, **options)
        x = in_memory(x, rng.choice(ORDERS))
        for method in fc.explain(getattr(fc, name), x, size, **options).candidates:
            out = in_memory(np.full_like(expected, 77), rng.choice(ORDERS))
            for given in (None, out):
                y = getattr(fc, name)(x, size, **options, method=method, out=given, workers=3)
                assert_array_equal(y, expected, strict=True, err_msg=f"{method} {shape} {size} {options}")


@pytest.mark.parametrize("library", [fc, reference])
@pytest.mark.parametrize("name", POOLS)
def test_options_and_gradients_match_pytorch(name, library, rng):
    torch = pytest.importorskip("torch")
    for _ in range(150):
        rank = rng.integers(1, 4)
        size, stride = rng.integers(1, 6, (2, rank))
        options = {"stride": stride.tolist(), "padding": rng.integers(size // 2 + 1).tolist()}
        options["ceil_mode"] = rng.random() < 0.7
        if name == "max_pool":
            options["dilation"] = rng.integers(1, 4, rank).tolist()
        else:
            options["count_include_pad"] = rng.random() < 0.5
        span = (size - 1) * options.get("dilation", 1) + 1
        shortfall = (stride - 1) * (options["ceil_mode"] and rank < 3)
        image = np.maximum(span - shortfall, 1) + rng.integers(0, 7, rank)
        if name == "max_pool":  # PyTorch's gradient needs a cell in every window
            image = np.maximum(image, options["dilation"])
        x = torch.tensor(rng.integers(-4, 4, (2, 3, *image)).astype(float), requires_grad=True)
        expected = getattr(torch.nn.functional, f"{name}{rank}d")(x, size.tolist(), **options)
        dy = rng.standard_normal(expected.shape)
        expected.backward(torch.tensor(dy))
        ours = in_memory(x.detach().numpy(), rng.choice(ORDERS))
        y, backward = library.vjp(getattr(fc, name), ours, size.tolist(), **options)
        assert_strictly_close(y, expected.detach().numpy(), 0, 1e-14, err_msg=f"{size} {options}")
        assert_allclose(backward(dy)[0], x.grad, 0, 1e-13, err_msg=f"{size} {options}")


def test_a_mean_counts_uneven_padding_but_no_overhang():
    x, options = np.full((1, 1, 5), 12.0), {"stride": 2, "padding": (2, 1), "ceil_mode": True}
    assert fc.avg_pool(x, 3, **options).tolist() == [[[4, 12, 12, 6]]]
    assert fc.avg_pool(x, 3, **options, count_include_pad=False).tolist() == [[[12] * 4]]
    assert fc.avg_pool(x, 3, stride=1, padding="same", count_include_pad=False).tolist() == [[[12] * 5]]
    assert fc.avg_pool(x, 5, padding=(5, 0), count_include_pad=False).tolist() == [[[0, 12]]]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", ">f4"])
@pytest.mark.parametrize("name", POOLS)
def test_other_types_and_channels_last_without_a_batch(name, dtype, rng):
    x = rng.integers(0, 200, (9, 40, 5)).astype(dtype)
    options = {"stride": 2, "padding": 1, "channels_last": True}
    expected = getattr(reference, name)(x, (3, 3), **options)
    assert_array_equal(getattr(fc, name)(x, (3, 3), **options), expected, strict=True)


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_result_has_the_memory_order_of_x(order):
    y = fc.max_pool(in_memory(np.ones((2, 5, 8, 8), "f"), order), 2)
    assert y.strides == in_memory(y.copy(), order).strides


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("image", [(700, 600), (400_000,)])
def test_a_huge_window_is_accurate_in_little_scratch(image, order, rng):
    x = in_memory(rng.random((1, 2, *image), np.float32) + 1, order)
    axes = tuple(range(2, x.ndim))
    assert_allclose(fc.avg_pool(x, image), x.mean(axes, np.float64, keepdims=True), rtol=3e-7)
    assert_array_equal(fc.max_pool(x, image), x.max(axes, keepdims=True))
    assert fc.explain(fc.avg_pool, x, image).workspace_bytes < 1 << 20


@pytest.mark.parametrize("order", ["first", "last"])
def test_the_bits_do_not_depend_on_the_workers(order, rng):
    x = in_memory(rng.standard_normal((1, 20, 70, 300), np.float32), order)
    for method in ("pool_channels", "pool_width"):
        one, *others = (fc.avg_pool(x, 5, stride=2, method=method, workers=n) for n in (1, 2, 7))
        assert all(np.array_equal(one, other) for other in others)


@pytest.mark.parametrize("name", POOLS)
def test_gradients_match_the_reference_with_ties_and_nan(name, isa, rng):
    for _ in range(25):
        shape, size, options = random_pool(rng, name)
        x = rng.integers(-2, 2, shape).astype(rng.choice(["float32", "float64"]))
        x.flat[rng.integers(x.size, size=9)] = (np.nan, np.inf, -np.inf) * 3
        expected_y, expected = reference.vjp(getattr(fc, name), x, size, **options)
        y, backward = fc.vjp(getattr(fc, name), in_memory(x, rng.choice(ORDERS)), size, **options, workers=3)
        assert_array_equal(y, expected_y)
        dy = (rng.integers(-9, 9, y.shape) * np.prod(size)).astype(x.dtype)
        y[...] = 0
        (dx,) = backward(in_memory(dy, rng.choice(ORDERS)))
        is_exact = name == "max_pool" or (options["count_include_pad"] and not options["ceil_mode"])
        error = 0 if is_exact else 20 * np.finfo(x.dtype).eps * expected(abs(dy))[0].max()
        assert_strictly_close(dx, expected(dy)[0], 0, error, err_msg=f"{shape} {size} {options}")


@pytest.mark.parametrize("order", ORDERS)
def test_the_gradient_of_a_global_max_finds_its_cell(order):
    x = np.zeros((1, 2, 500, 600), np.float32)
    x[0, 0, 499, 598] = x[0, 1, 3, 300] = 1
    y, backward = fc.vjp(fc.max_pool, in_memory(x, order), (500, 600))
    assert_array_equal(backward(y)[0], x)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding": 1, "ceil_mode": True}, {}])
@pytest.mark.parametrize("name", POOLS)
def test_a_sweep_of_sizes_shares_programs_and_its_bits_do_not_depend_on_the_order(
    name, options, order, monkeypatch, rng
):
    function, options, runs = getattr(fc, name), {**options, "stride": 2, "workers": 3}, []
    images = [
        in_memory(rng.standard_normal((n, 5, h, w), "f"), order)
        for n in (9, 10)
        for h in (17, 20)
        for w in range(65, 81)
    ]
    for indices in range(len(images)), rng.permutation(len(images)):
        results, programs = {}, {"_pool": compiled(api._build), "_gradient": compiled(api._build_gradient)}
        for attribute, fresh in programs.items():
            monkeypatch.setattr(api, attribute, fresh)
        for i in indices:
            y, backward = fc.vjp(function, images[i], 3, **options)
            results[i] = y, backward(y)[0]
        runs.append(results)
        assert programs["_pool"].count <= 4
        assert programs["_gradient"].count <= 12  # the copy of dy has size classes of its own
    for i, x in enumerate(images):
        y, backward = reference.vjp(function, x, 3, **options)
        for ours, again, expected in zip(runs[0][i], runs[1][i], (y, backward(y)[0]), strict=True):
            assert_array_equal(ours, again)
            assert_allclose(ours, expected, atol=2e-6)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(
    ("method", "shape", "size"),
    [
        ("pool_channels", (2, 19, 8, 42), 2),
        ("pool_width", (2, 19, 8, 42), 2),
        ("pool_pieces", (1, 2, 1 << 23), 1 << 23),
        ("auto", (1, 2, 0), 2),
    ],
)
def test_a_pool_in_a_graph_takes_post_ops_and_may_add_to_out(method, shape, size, name, order, rng):
    x, padding = in_memory(rng.integers(-9, 9, shape, np.int8).astype("f"), order), 0 if all(shape) else 1
    pooled = getattr(fc, name)(x, size, padding=padding)
    out, scale = in_memory(rng.integers(-9, 9, pooled.shape).astype("f"), order), np.arange(shape[1]) + 1
    expected = np.maximum(pooled + out, 0) * scale.astype("f").reshape(-1, *[1] * (x.ndim - 2))
    post = [
        step for op in (fc.ops.add(out), fc.ops.relu(), fc.ops.linear(scale, 0)) for step in op.instructions
    ]
    op = Pool(name, size, padding=padding, method=method)
    compiled(lambda graph, x, post: pool(graph, op, x, post, graph.out)).run((x, post), out, {})
    assert_array_equal(out, expected)


@pytest.mark.parametrize("beyond", [0, 1, 9])
def test_a_window_nearly_as_large_as_x_is_planned_for_its_few_outputs(beyond):
    x = np.broadcast_to(np.float32(1), (1, 1, 8200 + beyond, 8200 + beyond))
    assert fc.explain(fc.avg_pool, x, 8200, stride=1).workspace_bytes < 1 << 20


def test_out_may_be_x(rng):
    x = rng.standard_normal((1, 3, 9, 9))
    expected = reference.max_pool(x, 3, stride=1, padding=1)
    assert fc.max_pool(x, 3, stride=1, padding=1, out=x) is x
    assert_array_equal(x, expected)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", POOLS)
def test_a_broadcast_x_may_overlap_out(name, order, axis, rng):
    options, values = {"stride": 1, "padding": 1}, rng.integers(-9, 9, (2, 20, 9, 30)).astype("f")
    for has_gradient in (False, True):
        out = in_memory(values.copy(), order)
        x = np.broadcast_to(out[(slice(None),) * axis + (slice(1),)], out.shape)
        expected, twin = reference.vjp(getattr(fc, name), x.copy(), 3, **options)
        if has_gradient:
            backward = fc.vjp(getattr(fc, name), x, 3, **options, out=out)[1]
            assert_array_equal(backward(9 * values)[0], twin(9 * values)[0])
        else:
            getattr(fc, name)(x, 3, **options, out=out)
        assert_array_equal(out, expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", POOLS)
def test_bytes_match_the_reference_exactly(name, order, isa, rng):
    for _ in range(10):
        shape, size, options = random_pool(rng, name)
        limits, axis = np.iinfo(rng.choice(["int8", "uint8"])), [None, 1][rng.integers(2)]
        values = rng.integers(limits.min, limits.max + 1, shape, limits.dtype)
        zero = rng.integers(limits.min, limits.max + 1, () if axis is None else shape[1])
        values = np.repeat(values, 2, -1)[..., ::2] if order == "strided" else in_memory(values, order)
        x = fc.Quantized(values, 0.25, zero, axis)
        expected = getattr(reference, name)(x, size, **options).values
        for method in fc.explain(getattr(fc, name), x, size, **options).candidates:
            y = getattr(fc, name)(x, size, **options, method=method, workers=3)
            assert_array_equal(y.values, expected, strict=True, err_msg=f"{method} {shape} {size} {options}")
            assert_array_equal((y.scale, y.zero_point), (x.scale, x.zero_point))


def test_a_quantized_mean_is_that_of_the_real_values_rounded_half_to_even():
    x, out = fc.Quantized(np.array([[[8, 7, 8, 9, 10, 12]]], np.uint8), 0.5, 7), np.empty((1, 1, 4), np.uint8)
    y = fc.avg_pool(x, 2, padding=1, out=out)
    assert y.values is out
    assert y.dequantize().tolist() == [[[0, 0, 1, 1]]]
    assert fc.avg_pool(x, 2, padding=1, count_include_pad=False).dequantize().tolist() == [[[0.5, 0, 1, 2.5]]]
    assert fc.avg_pool(fc.Quantized(out[..., :0], 1, 7), 2, padding=1).values.tolist() == [[[7]]]
    assert fc.max_pool(x.values, 2).dtype == np.float64


@pytest.mark.parametrize("cells", [1 << 15, 1 << 18, 1 << 23])
def test_a_long_quantized_mean_tells_a_tie_from_its_neighbours(cells):
    values = np.full((1, 3, cells), 254, np.uint8)
    for channel in range(3):
        values[0, channel, : cells // 2 - 1 + channel] = 255
    assert fc.avg_pool(fc.Quantized(values, 1), cells).values.ravel().tolist() == [254, 254, 255]
    assert fc.avg_pool(fc.Quantized(values, 1, 1), cells).values.ravel().tolist() == [254, 255, 255]


def test_quantized_arguments_that_do_not_fit_are_refused():
    values = np.ones((1, 2, 4), np.int8)
    with pytest.raises(ValueError, match="scales along axis 2, but its channels are axis=1"):
        fc.max_pool(fc.Quantized(values, 1, axis=2), 2)
    with pytest.raises(TypeError, match="must be int8 as x is, got float64"):
        fc.avg_pool(fc.Quantized(values, 1), 2, out=np.empty((1, 2, 2)))
    with pytest.raises(TypeError, match="no gradients of integers"):
        fc.vjp(fc.max_pool, fc.Quantized(values, 1), 2)


def test_empty_arrays():
    assert fc.max_pool(np.ones((0, 3, 4, 4)), 2).shape == (0, 3, 2, 2)
    assert fc.avg_pool(np.ones((2, 0, 4, 4)), 2).shape == (2, 0, 2, 2)
    assert fc.max_pool(np.ones((1, 1, 0)), 2, padding=1).tolist() == [[[-np.inf]]]
    assert fc.avg_pool(np.ones((1, 1, 0)), 2, padding=1).tolist() == [[[0]]]
    y, backward = fc.vjp(fc.max_pool, np.ones((0, 3, 4, 4)), 2)
    assert backward(y)[0].shape == (0, 3, 4, 4)


@pytest.mark.parametrize(
    ("shape", "size", "options", "error", "text"),
    [
        ((4, 4), 2, {}, ValueError, "1 to 3 spatial axes"),
        ((1, 1, 4, 4), 0, {}, ValueError, "size must be at least 1"),
        ((1, 1, 4, 4), 2.0, {}, TypeError, "size must be an integer"),
        ((1, 1, 4, 4), (2,), {}, ValueError, r"size \(2,\) means 1 spatial axis"),
        ((1, 1, 4, 4), 5, {}, ValueError, "smaller than"),
        ((1, 1, 4, 4), 2, {"stride": 0}, ValueError, "stride"),
        ((1, 1, 4, 4), 2, {"dilation": 0}, ValueError, "dilation must be at least 1"),
        ((1, 1, 4, 4), 2, {"dilation": 4}, ValueError, "smaller than"),
        ((1, 1, 4, 4), 2, {"ceil_mode": "yes"}, TypeError, "ceil_mode must be True or False"),
        ((1, 1, 4, 4), 6, {"stride": 2, "ceil_mode": True}, ValueError, r"padding \(\(0, 0\), .* smaller"),
        ((1, 1, 4, 4), 2, {"out": np.ones(3)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(shape, size, options, error, text):
    with pytest.raises(error, match=text):
        fc.max_pool(np.ones(shape), size, **options)


def test_a_folded_batch_norm_gives_the_normalised_result(rng):
    x, w = rng.standard_normal((2, 3, 9)), rng.standard_normal((4, 3, 3))
    bias, mean, var, gamma, beta = rng.random((5, 4, 1))
    expected = (reference.conv(x, w, bias[:, 0]) - mean) / np.sqrt(var + 1e-5) * gamma + beta
    folded = fc.fold_batch_norm(w, *(array[:, 0] for array in (bias, mean, var, gamma, beta)))
    assert_allclose(reference.conv(x, *folded), expected, atol=1e-12)
    assert {a.dtype for a in fc.fold_batch_norm(w.astype("f"), None, mean[:, 0], var[:, 0])} == {
        np.dtype("f")
    }


def test_fold_batch_norm_refuses_statistics_that_do_not_fit():
    with pytest.raises(ValueError, match=r"mean has shape \(3,\) but w has 2"):
        fc.fold_batch_norm(np.ones((2, 1, 1)), None, np.ones(3), np.ones(2))
    with pytest.raises(ValueError, match="must be positive"):
        fc.fold_batch_norm(np.ones((2, 1, 1)), None, np.ones(2), -np.ones(2))
