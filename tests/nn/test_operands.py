from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.memory_orders import ORDERS, in_memory

import fastconv as fc
from fastconv import ops, reference

BINARY = [ops.add, ops.sub, ops.mul, ops.minimum, ops.maximum, lambda a: ops.add(a, 2)]


def random_operand(rng, shape):
    """Small integers in any shape that broadcasts, any type and any memory order."""
    shape = [size if rng.random() < 0.6 else 1 for size in shape][rng.choice([0, 0, 0, 1, 2, 9]) :]
    a = rng.integers(-4, 5, shape).astype(rng.choice(["f4", "f4", "f8", "f2", "i1", ">f4", "i8"]))
    return in_memory(a, rng.choice(ORDERS[: 2 + (a.dtype.kind == "f")])) if a.ndim > 1 else a


def random_post(rng, shape, channels):
    choices = [
        lambda: rng.choice(BINARY)(random_operand(rng, shape)),
        lambda: ops.add(rng.integers(-4, 5, shape).astype("f")),
        lambda: ops.div(2.0 ** random_operand(rng, shape).clip(0, 1)),
        lambda: ops.linear(rng.integers(-2, 3, channels), rng.choice([1, -2])),
        lambda: ops.prelu(rng.integers(-2, 3, 2 * channels).astype("f")[::2]),
        lambda: rng.choice(["relu", "relu6", "abs"]).item(),
    ]
    return [choices[i]() for i in rng.choice(6, rng.integers(1, 4), p=[0.4, 0.1, 0.1, 0.1, 0.1, 0.2])]


LAYERS = [
    ("conv", (2, 5, 9, 21), (19, 5, 3, 3), {"padding": 1}),
    ("conv", (1, 32, 12, 12), (32, 32, 3, 3), {"padding": 1}),
    ("conv", (2, 35, 6, 20), (35, 1, 3, 3), {"groups": 35}),
    ("conv", (1, 12, 70), (24, 4, 2), {"groups": 3, "stride": 2}),
    ("conv", (1, 3, 3, 4, 5), (1, 3, 1, 1, 1), {}),
    ("conv_transpose", (2, 4, 5, 9), (4, 17, 3, 2), {"stride": (2, 3)}),
    ("conv_transpose", (1, 6, 11), (6, 2, 16), {"stride": 8}),
]


@pytest.mark.parametrize(("name", "x_shape", "w_shape", "options"), LAYERS)
def test_any_list_of_ops_fuses_into_every_solver(name, x_shape, w_shape, options, isa, rng):
    function = getattr(fc, name)
    for dtype, order in product(["float32", "float64"], ORDERS):
        x = in_memory(rng.integers(-2, 3, x_shape).astype(dtype), order)
        w = rng.integers(-2, 3, w_shape).astype(dtype)
        for method in fc.explain(function, x, w, **options).candidates:
            sums = function(x, w, **options, method=method)
            for _ in range(3):
                post = random_post(rng, sums.shape, sums.shape[1])
                y = function(x, w, **options, post=post, method=method, workers=3)
                expected = reference.apply_post(sums, post)
                assert_allclose(y, expected, rtol=1e-6, atol=1e-5, err_msg=f"{method} {order} {post}")
            y = function(x, w, **options, post=["gelu", "tanh"], method=method)
            assert_array_equal(y, ops.tanh()(ops.gelu()(sums)))
            total = np.ones_like(sums)
            function(x, w, **options, post=["relu", ops.add(total)], out=total, method=method)
            assert_array_equal(total, np.maximum(sums, 0) + 1)


@pytest.mark.parametrize("rank", [2, 3, 4, 5, 6, 8])
def test_ops_run_alone_on_any_rank_and_order(rank, isa, rng):
    for _ in range(25):
        shape = tuple(rng.choice([1, 2, 3, 19, 40][: 5 if rank < 5 else 3], rank).tolist())
        channels_last = bool(rng.integers(2))
        x = in_memory(rng.integers(-9, 9, shape).astype(rng.choice(["f2", "f4", "f8"])), rng.choice(ORDERS))
        for op in random_post(rng, shape, shape[-1 if channels_last else 1]):
            op = getattr(ops, op)() if isinstance(op, str) else op
            expected = reference.apply_post(x, op, channels_last)
            assert_array_equal(op(x, channels_last=channels_last), expected, strict=True)
            out = in_memory(np.full(shape, np.nan, "f"), rng.choice(ORDERS))
            assert op(x, channels_last=channels_last, out=out) is out
            assert_array_equal(out, expected)


@pytest.mark.parametrize("make", [ops.add, ops.mul, ops.div, ops.minimum, ops.maximum])
def test_a_nan_on_either_side_is_kept(make, isa):
    assert np.isnan(make([np.nan, 1.0, np.nan])([1.0, np.nan, np.nan])).all()


def test_scalars_lists_integers_and_empty_arrays():
    y = ops.relu()(-3)
    assert (y.shape, y.dtype, y) == ((), np.float64, 0)
    assert ops.linear([1, 2], 0)([3, 4]).tolist() == [3, 8]
    assert ops.gelu()(np.ones((3, 0, 2), "f")).shape == (3, 0, 2)
    assert ops.mul(100)([-1, 1, 3], out=np.empty(3, np.uint8)).tolist() == [0, 100, 255]


def test_the_result_has_the_memory_order_of_x():
    x = np.ones((2, 3, 4, 5), "f").transpose(2, 0, 3, 1)
    assert ops.silu()(x).strides == x.strides


@pytest.mark.parametrize("workers", [1, 3])
def test_out_may_overlap_x_and_the_operand(workers):
    data = np.arange(300_001.0)
    x = data[:-1]
    expected = x - x[::-1]
    assert_array_equal(ops.sub(x[::-1])(x, out=data[1:], workers=workers), expected)
    expected = x * x
    assert_array_equal(ops.mul(x)(x, out=x, workers=workers), expected)
    assert fc.explain(ops.gelu(), x, workers=workers).workers == workers


def test_what_does_not_fit_is_refused_before_anything_is_written():
    x, out = np.ones((2, 3, 4)), np.zeros((2, 3, 4))
    with pytest.raises(ValueError, match=r"shape \(3,\), which does not broadcast"):
        ops.add(np.ones(3))(x, out=out)
    with pytest.raises(ValueError, match="has 3 values but the result has 4 channels"):
        ops.prelu(np.ones(3))(x, channels_last=True, out=out)
    with pytest.raises(ValueError, match=r"unknown op 'swish'; the ops are relu, relu6"):
        fc.conv(x, np.ones((3, 3, 1)), post="swish", out=out)
    with pytest.raises(ValueError, match="out has shape"):
        ops.relu()(x[0], out=out)
    with pytest.raises(TypeError, match="channels_last must be True or False"):
        ops.relu()(x, channels_last=1, out=out)
    assert not out.any()
