"""Batch norm with the batch's statistics, and `vjp` of single calls that go through a trace."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.closeness import assert_strictly_close
from support.gradients import check_gradients

import fastconv as fc
from fastconv import ops, reference

#: Around a vector, a slab, a block of rows and a piece; and with several parts.
SHAPES = [
    (2, 1),
    (67, 1, 3),
    (5, 3, 1, 1),
    (3, 17, 9, 15),
    (2, 16, 513),
    (70, 530),
    (3, 5, 2, 30, 31),
    (900, 33),
]


def channels_inner(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


ORDERS = [np.ascontiguousarray, channels_inner, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]]


def gradients_by_definition(x, weight, dy, eps=1e-5):
    axes, weight = (0, *range(2, x.ndim)), weight.reshape(-1, *[1] * (x.ndim - 2))
    x, dy = x.astype(float), dy.astype(float)
    deviation = np.sqrt(x.var(axes, keepdims=True) + eps)
    unit = (x - x.mean(axes, keepdims=True)) / deviation
    dx = dy - dy.mean(axes, keepdims=True) - unit * (dy * unit).mean(axes, keepdims=True)
    return dx * weight / deviation, (dy * unit).sum(axes), dy.sum(axes)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_values_statistics_and_gradients(shape, dtype, isa, rng):
    tolerance = 1000 * np.finfo(dtype).eps
    for i, order in enumerate(ORDERS):
        x, dy, skip = (order(rng.standard_normal(shape).astype(dtype)) for _ in range(3))
        weight, bias = (rng.standard_normal(shape[1]).astype(dtype) for _ in range(2))
        post = ["relu", None, [ops.add(skip), "relu"], "relu6"][(i + len(shape)) % 4]
        ours, theirs = np.ones((2, 2, shape[1]), dtype)
        y, backward = fc.vjp(fc.batch_norm, x, *ours, weight, bias, training=True, momentum=0.3, post=post)
        expected = reference.batch_norm(x, *theirs, weight, bias, training=True, momentum=0.3, post=post)
        assert_allclose(y, expected, atol=tolerance)
        assert_allclose(ours, theirs, atol=tolerance)
        assert_array_equal(y, fc.batch_norm(x, None, None, weight, bias, training=True, post=post, workers=3))
        passed = dy * (1 if post is None else (y > 0) & (y < (6 if post == "relu6" else np.inf)))
        wanted = [*gradients_by_definition(x, weight, passed), *[passed] * isinstance(post, list)]
        for found, own in zip(backward(dy), wanted, strict=True):
            assert_allclose(found, own, atol=tolerance * (1 + abs(own).max()))


@pytest.mark.parametrize("order", ORDERS[:2])
def test_a_large_mean_or_an_outlier_cancels_nothing(order, rng):
    x, dy = order(rng.standard_normal((2, 9, 3, 4001), "f"))
    x[:, 0] += 1e5
    x[0, 1, 0], x[:, 2] = 1e4, 123.456
    x, var = order(x), np.zeros(3)
    y, backward = fc.vjp(fc.batch_norm, x, None, var, training=True, momentum=1)
    assert_allclose(var, x.astype(float).var((0, 2), ddof=1), rtol=1e-5, atol=1e-12)
    assert_allclose(y, reference.batch_norm(x, None, None, training=True), rtol=1e-5, atol=1e-5)
    dx, expected = backward(dy)[0], gradients_by_definition(x, np.ones(3), dy)[0]
    assert (abs(dx - expected).max((0, 2)) <= 1e-4 * abs(expected).max((0, 2))).all()


@pytest.mark.parametrize("order", ORDERS[:2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_stays_in_its_channel(order, bad, rng):
    x = order(rng.standard_normal((3, 5, 11), "f"))
    x[1, 2, 3] = bad
    y = fc.batch_norm(x, None, None, training=True, post="relu")
    assert_array_equal(np.isnan(y), np.broadcast_to(np.arange(5)[:, None] == 2, x.shape))


def test_other_types_out_and_further_post_ops(rng):
    x = rng.integers(0, 200, (4, 6, 7, 3), np.uint8)
    options = {"training": True, "channels_last": True, "post": ["relu", ops.mul(np.arange(3.0))]}
    for dtype, tolerance in (np.float16, 5e-3), (None, 1e-12):
        expected = reference.batch_norm(x, None, None, [1, 2, 3], dtype=dtype, **options)
        found = fc.batch_norm(x, None, None, [1, 2, 3], dtype=dtype, **options)
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, tolerance, tolerance)
    out = x.astype(float)
    assert fc.batch_norm(out, None, None, [1, 2, 3], out=out, **options) is out
    assert_allclose(out, expected, atol=1e-12)


def test_an_empty_batch_leaves_the_statistics():
    mean = np.ones(3)
    y, backward = fc.vjp(fc.batch_norm, np.ones((0, 3, 2)), mean, None, np.ones(3), training=True)
    assert_array_equal([mean, backward(y)[1]], [[1, 1, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((1, 3, 1))}, ValueError, "more than one value for each channel"),
        ({"var": [1.0, 1, 1]}, TypeError, "updates var in place"),
        ({"var": np.ones(3, int)}, TypeError, "updates var in place"),
        ({"var": np.broadcast_to(1.0, 3)}, ValueError, "read-only"),
        ({"var": np.ones(4)}, ValueError, r"var has shape \(4,\) but x has 3 channels"),
        ({"weight": np.ones(4)}, ValueError, r"weight has shape \(4,\)"),
        ({"momentum": 2}, ValueError, "momentum must be from 0 to 1"),
        ({"training": False}, TypeError, "var must be an array"),
    ],
)
@pytest.mark.parametrize("caller", [(fc.batch_norm,), (fc.vjp, fc.batch_norm)])
def test_a_refused_call_changes_nothing(caller, change, error, message):
    mean = np.zeros(3)
    with pytest.raises(error, match=message):
        caller[0](*caller[1:], **{"x": np.eye(3), "mean": mean, "var": None, "training": True} | change)
    assert not mean.any()


@pytest.mark.parametrize(
    ("function", "shapes", "fixed", "options"),
    [
        (fc.linear, [(2, 3, 4), (5, 4), (5,)], (), {"post": "relu"}),
        (fc.matmul, [(2, 3, 4), (4,)], (), {}),
        (fc.softmax, [(2, 3, 4)], (np.int64(1),), {}),
        (fc.log_softmax, [(2, 3)], (), {}),
        (fc.layer_norm, [(2, 3, 4), (3, 4), (3, 4)], (), {"axis": (1, 2), "eps": np.float32(0.5)}),
        (fc.group_norm, [(2, 4, 3), (4,), (4,)], (2,), {}),
        (fc.batch_norm, [(2, 3, 4), (3,), (3,)], ([0, 1, 2], [1.0, 2, 3]), {}),
        (fc.matmul, [(4,), (2, 1, 4, 3)], (), {"post": "tanh"}),
        (fc.group_norm, [(2, 3, 4), (4,), (4,)], (2,), {"channels_last": True}),
        (fc.batch_norm, [(2, 3, 4), (3,), (3,)], (None, None), {"training": True, "post": "silu"}),
        (fc.resize, [(4, 5, 2)], (), {"scale": (1.5, 0.7), "channels_last": True}),
        (fc.resize, [(2, 3, 4, 5)], (np.array([7, 3]),), {"mode": "linear"}),
    ],
)
def test_a_single_call_gives_what_its_network_does(function, shapes, fixed, options, rng):
    arrays = [np.asfortranarray(rng.standard_normal(shape)) for shape in shapes]
    expected = check_gradients(lambda x, *rest: function(x, *fixed, *rest, **options), *arrays)
    y, backward = fc.vjp(function, arrays[0], *fixed, *arrays[1:], **options)
    assert y.strides == function(arrays[0], *fixed, *arrays[1:], **options).strides
    dy = np.random.default_rng(1).standard_normal(y.shape)
    for found, own in zip(backward(dy), expected, strict=True):
        assert_allclose(found, own, atol=1e-12)
    twin = reference.vjp(function, arrays[0], *fixed, *arrays[1:], **options)
    for found, own in zip([twin[0], *twin[1](dy)], [y, *expected], strict=True):
        assert_strictly_close(found, own, atol=1e-12)
    assert backward(dy, [False] * len(arrays)) == (None,) * len(arrays)


def test_operands_get_gradients_after_the_functions_own():
    x, w, skip = [[[1, 2, -3]]], [[[2]]], np.array([[[1.0, -5, 1]]])
    post = [ops.linear([3.0], 0.5), ops.add(skip, 2), ops.mul(2), ops.prelu([0.25])]
    y, backward = fc.vjp(fc.conv, x, w, post=post, out=skip)
    assert y is skip
    assert_array_equal(y, [[[17, 5, -7.75]]])
    dx, dw, dbias, dskip, dslope = backward(np.ones((1, 1, 3)))
    assert_array_equal([dx, dskip], [[[[12, 12, 3]]], [[[4, 4, 1]]]])
    assert (dw, dbias, dslope) == (13.5, None, -31)
    assert backward(np.ones((1, 1, 3)), needs=True)[3] == 9
    assert fc.vjp(ops.mul(np.array([2.0, 3])), [[1, 10]])[1]([[1, 1]])[1].tolist() == [1, 10]


def test_the_arrays_of_linear_are_constants_unless_all_is_asked_for():
    x, op = np.array([[[1.0, 2], [3, 4]]]), ops.linear([1.0, 2], [0.0, 0])
    for call, count in ((op, x), 1), ((fc.conv, x, np.eye(2)[..., None]), 3):
        _, backward = fc.vjp(*call, **{"post": op} if count == 3 else {})
        assert len(backward(np.ones_like(x))) == count
        assert_array_equal(backward(np.ones_like(x), needs=True)[count:], [[3, 7], [2, 2]])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.empty(3), "out has shape"),
        (np.broadcast_to(0.0, (3, 3)), "read-only"),
        (np.empty((3, 3), int), "no gradients of integers"),
    ],
)
def test_a_bad_out_leaves_the_running_statistics_alone(out, message):
    mean = np.zeros(3)
    with pytest.raises(ValueError, match=message):
        fc.vjp(fc.batch_norm, np.eye(3), mean, None, training=True, out=out)
    assert not mean.any()


def test_the_type_of_out_does_not_narrow_the_arithmetic():
    out = np.empty((1, 1), "f")
    fc.vjp(fc.linear, np.array([[1e9 + 1, 1e9]]), np.array([[1.0, -1]]), out=out)
    assert out == 1
