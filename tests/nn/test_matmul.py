"""`matmul`, `linear` and `Linear`."""

import pickle

import numpy as np
import pytest
from nn.nn_samples import laid_out, normal, some_out, some_post, some_shape, tolerance
from support.closeness import assert_strictly_close

import fastconv as fc
from fastconv import reference
from fastconv._graph.ops.matmul import matmul
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled


def small_integers(rng, shape, dtype="float32"):
    return laid_out(rng, rng.integers(-3, 4, shape).astype(dtype))


@pytest.mark.parametrize("seed", range(6))
def test_random_products_match_the_reference(isa, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        dtype, batch = (
            rng.choice(["float32", "float32", "float64", "float16"]),
            rng.integers(1, 4, rng.integers(6)),
        )
        rows, depth, columns = some_shape(rng, 3, 2_000_000 // int(np.prod(batch)))
        own = [[n if rng.random() < 0.7 else 1 for n in batch[rng.integers(2) :]] for _ in "ab"]
        a = small_integers(rng, (*own[0], rows, depth) if rng.random() < 0.9 else depth, dtype)
        b = small_integers(rng, (*own[1], depth, columns) if rng.random() < 0.9 else depth, dtype)
        shape = reference.matmul(a, b).shape
        post, out = some_post(rng, shape, -1), some_out(rng, shape, dtype)
        y = fc.matmul(a, b, post=post, out=out, workers=3)
        assert_strictly_close(y, reference.matmul(a, b, post=post), **tolerance(dtype))
        constant = compiled(lambda graph, a, b=b: matmul(graph, a, Value.of(b)))
        np.testing.assert_array_equal(constant.run((a,), None, {}), reference.matmul(a, b))


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_match_the_reference(isa, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        dtype = rng.choice(["float32", "float64", "float16"])
        *batch, inputs, outputs = some_shape(rng, rng.integers(2, 6), 2_000_000)
        x, w, bias = (
            small_integers(rng, own, dtype) for own in ((*batch, inputs), (outputs, inputs), outputs)
        )
        post, out = some_post(rng, (*batch, outputs), -1), some_out(rng, (*batch, outputs), dtype)
        expected = reference.linear(x, w, bias, post=post)
        assert_strictly_close(fc.linear(x, w, bias, post=post, out=out), expected, **tolerance(dtype))
        assert_strictly_close(fc.Linear(w, bias, post=post)(x, out=out), expected, **tolerance(dtype))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_few_rows_stream_the_weights_in_either_order(isa, rng, rows):
    for depth, outputs in (64, 1), (77, 301), (2100, 6), (13_000, 270):
        x, w, bias = (
            rng.integers(-3, 4, shape).astype("f") for shape in ((rows, depth), (outputs, depth), outputs)
        )
        expected = reference.linear(x, w, bias, post="relu")
        for own in (w, np.asfortranarray(w)):
            np.testing.assert_array_equal(fc.linear(x, own, bias, post="relu"), expected)
            turned = fc.Linear(x, bias[:1].repeat(rows))(own)
            np.testing.assert_array_equal(turned, reference.linear(w, x) + bias[0])


def test_linear_matches_pytorch(rng):
    torch = pytest.importorskip("torch")
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in ((2, 40, 120), (625, 120), 625))
    expected = torch.nn.functional.linear(*map(torch.from_numpy, (x, w, bias))).numpy()
    for function in (fc.linear, reference.linear):
        assert_strictly_close(function(x, w, bias), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 3_000_000, 1), (5, 100_001, 1), (40, 150_000, 33)]
)
def test_long_sums_do_not_drift(rows, depth, columns):
    x, w = np.broadcast_to(np.float32(0.1), (rows, depth)), np.broadcast_to(np.float32(1), (columns, depth))
    bias = np.arange(columns, dtype="f") * 100
    expected = np.broadcast_to(np.maximum(depth * 0.1 + bias, 0), (rows, columns))
    np.testing.assert_allclose(fc.linear(x, w, bias, post="relu"), expected, rtol=2e-5)
    np.testing.assert_allclose(fc.Linear(w, bias)(x), expected, rtol=2e-5)


@pytest.mark.parametrize(
    "shapes", [((200, 700), (700, 300)), ((8, 90, 15), (8, 15, 90)), ((99_999,), (99_999, 4))]
)
def test_bits_do_not_depend_on_the_threads(rng, shapes):
    a, b = (normal(rng, shape) for shape in shapes)
    assert len({fc.matmul(a, b, workers=workers).tobytes() for workers in (1, 2, 5)}) == 1


def test_attention_at_any_length_takes_few_programs(rng):
    def attend(graph, q, k, v):
        return matmul(graph, matmul(graph, q, k), v)

    function = compiled(attend)
    for steps in rng.permutation(np.arange(17, 129)):
        q, k, v = rng.integers(-2, 3, (steps, 3, 4, 15)).astype("f").transpose(1, 2, 0, 3)
        np.testing.assert_array_equal(
            function.run((q, k.swapaxes(1, 2), v), None, {}), q @ k.swapaxes(1, 2) @ v
        )
    assert function.count <= 4


def test_a_layer_has_the_same_bits_in_any_order_of_sizes(rng):
    w, x = normal(rng, (70, 500)), rng.standard_normal((2, 60, 500), np.float32)
    first, second = fc.Linear(w), fc.Linear(w)
    ascending = [first(x[:, :n].copy()).tobytes() for n in range(60)]
    assert ascending[::-1] == [second(x[:, :n].copy()).tobytes() for n in reversed(range(60))]


def test_the_result_has_the_memory_order_of_x(rng):
    x, w = rng.standard_normal((2, 24, 50), np.float32).transpose(0, 2, 1), normal(rng, (30, 24))
    assert fc.linear(x, w).transpose(0, 2, 1).flags.c_contiguous
    assert fc.Linear(w)(x).transpose(0, 2, 1).flags.c_contiguous
    assert fc.linear(x.copy(), w).flags.c_contiguous


def test_out_may_overlap_any_input(rng):
    a, b, c = (rng.integers(-3, 4, (150, 150)).astype("f") for _ in "abc")
    for index in range(3):
        own = [a.copy(), b.copy(), c.copy()]
        fc.matmul(*own[:2], post=fc.ops.add(own[2]), out=own[index])
        np.testing.assert_array_equal(own[index], a @ b + c)


def test_types(rng):
    a, b = rng.integers(-99, 99, (2, 20, 20))
    assert_strictly_close(fc.matmul(a, b), (a @ b).astype(float), 0)
    assert_strictly_close(fc.matmul(a, b, dtype=np.int64), a @ b, 0)
    assert_strictly_close(fc.matmul(a.astype(">f4"), b.astype("f2")), (a @ b).astype("f"), 0)
    with pytest.raises(ValueError, match="might not be exact"):
        fc.matmul(a << 50, b, dtype=np.int64)
    post = fc.ops.quantize(500.0, 3)
    np.testing.assert_array_equal(fc.Linear(b, post=post)(a).values, reference.linear(a, b, post=post).values)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    halves = a.astype(bfloat16), b.astype(bfloat16)
    assert fc.matmul(*halves).tobytes() == reference.matmul(*halves).tobytes()


def test_nan_reaches_only_its_row_and_column():
    a, b = np.ones((9, 20), "f"), np.ones((20, 21), "f")
    a[2, 19], b[0, 20] = np.nan, np.inf
    np.testing.assert_array_equal(fc.matmul(a, b, post="relu"), reference.matmul(a, b))


@pytest.mark.parametrize(
    "shapes", [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0)), ((0, 2, 3), (3,)), ((0,), (0,))]
)
def test_empty_products(shapes):
    a, b = map(np.ones, shapes)
    assert_strictly_close(fc.matmul(a, b, post=fc.ops.add(2.0)), a @ b + 2)


def test_a_layer_with_no_inputs_gives_its_bias():
    np.testing.assert_array_equal(fc.Linear(np.ones((2, 0)), [1, 2])(np.ones((3, 0))), [[1, 2]] * 3)


def test_a_layer_owns_its_weights_and_pickles(rng):
    w, bias, scale, x = (rng.standard_normal(shape) for shape in ((5, 7), 5, 5, (3, 7)))
    layer = fc.Linear(w, bias, post=[fc.ops.linear(scale, 1.0), "relu"], dtype="f", workers=2)
    expected = reference.linear(x, w, bias, post=[fc.ops.linear(scale, 1.0), "relu", "square"], dtype="f")
    w[...] = bias[...] = scale[...] = 0
    for own in (layer, pickle.loads(pickle.dumps(layer))):
        assert_strictly_close(own(x, post="square"), expected, **tolerance("f"))
    assert b"fastconv._" not in pickle.dumps(layer)
    assert not layer.w.flags.writeable
    assert repr(fc.Linear(w)) == "Linear(<float64 (5, 7)>)"
    with pytest.raises(ValueError, match="pickled in format 2"):
        fc.Linear.__new__(fc.Linear).__setstate__({**layer.__getstate__(), "format": 2})


def test_explain_and_the_workspace_limit(rng):
    x, w = normal(rng, (300, 200), "f2"), normal(rng, (400, 200), "f2")
    assert fc.explain(fc.Linear(w), x).flops == fc.explain(fc.matmul, x, w.T).flops == 2 * 300 * 200 * 400
    expected = fc.linear(x, w)
    with fc.config_context(workspace_limit=60_000):
        assert fc.explain(fc.linear, x, w).workspace_bytes <= 60_000
        np.testing.assert_array_equal(fc.linear(x, w), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fc.matmul(x, x), ValueError, "a's 3 columns must match b's 2 rows"),
        (lambda x: fc.matmul(x, 2.0), ValueError, "no scalars"),
        (lambda x: fc.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3))), ValueError, "do not broadcast"),
        (lambda x: fc.matmul(x, x.T * 1j), TypeError, "b must hold integers or floats"),
        (lambda x: fc.matmul(x, x.T, out=x), ValueError, "out has shape"),
        (lambda x: fc.matmul(x, x.T, post=fc.ops.linear(x[0], 0.0)), ValueError, "has 2 channels"),
        (lambda x: fc.linear(x, x.T), ValueError, "w expects 2 values"),
        (lambda x: fc.linear(1.0, x), ValueError, "w expects 3 values"),
        (lambda x: fc.linear(x, x, workers=0), ValueError, "workers"),
        (lambda x: fc.Linear(x[0]), ValueError, r"w must have shape \(out, in\)"),
        (lambda x: fc.Linear(x, x[0]), ValueError, "w has 2 outputs"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
