"""`Quantized`, the ops that make and read it, and the errors of integer arguments."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.integers import BYTES, quantized

import fastconv as fc
from fastconv import Quantized, ops, reference

X = Quantized(np.ones((1, 2, 5), np.uint8), 0.5, 3)
W = Quantized(np.ones((2, 2, 3), np.int8), [0.5, 0.25], axis=0)


def test_int8_is_symmetric_and_uint8_spans_zero_too():
    signed = Quantized.from_float([[-254.0, 1, 3], [0, 0, 0]], axis=-2)
    assert signed.values.tolist() == [[-127, 0, 2], [0, 0, 0]]
    assert (signed.scale.tolist(), signed.zero_point.tolist(), signed.axis) == ([2, 1], [0, 0], 0)
    for reals, fields in (([255, 510], (2, 0)), ([-510, -2], (2, 255)), ([-10, 245], (1, 10))):
        unsigned = Quantized.from_float(reals, np.uint8)
        assert (unsigned.scale, unsigned.zero_point) == fields


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("axis", [None, 0, 2])
@pytest.mark.parametrize("size", [1e-30, 1, 1e37])
def test_values_come_back_within_half_a_step(rng, dtype, axis, size):
    reals = rng.standard_normal((3, 4, 5)) * size
    q = pickle.loads(pickle.dumps(Quantized.from_float(reals, dtype, axis)))
    assert (q.dtype, q.shape, q.dequantize().dtype) == (dtype, reals.shape, np.float32)
    assert np.abs(q.dequantize() - reals).max() <= 0.5001 * np.max(q.scale)


def test_quantize_runs_alone(isa):
    q = ops.quantize(0.5, 1, np.uint8)(np.array([-9, 0.25, 0.75, 1.25, 500, np.inf] * 7, "f"))
    assert (q.scale, q.zero_point, q.dtype) == (0.5, 1, np.uint8)
    assert q.values.tolist() == [0, 1, 3, 3, 255, 255] * 7
    assert_array_equal(ops.quantize(1)(q).values[:3], [0, 0, 1])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "minimum", "maximum"])
@pytest.mark.parametrize("axis", [None, 0])
def test_operands_count_as_their_real_values(rng, name, axis):
    x, a = rng.standard_normal((2, 3, 40), "f"), quantized(rng, (3, 40), np.int8, axis)
    op = pickle.loads(pickle.dumps(getattr(ops, name)(a)))
    assert_allclose(op(x), reference.apply_post(x, op), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, 1e50])
def test_a_scale_must_be_finite_and_not_negative(scale):
    for make in (lambda: Quantized(X.values, scale), lambda: Quantized(W.values, [1, scale], axis=0)):
        with pytest.raises(ValueError, match="scale must be finite and not negative"):
            make()


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e-50, 1e50])
def test_a_scale_that_divides_must_be_finite_and_positive(scale):
    with pytest.raises(ValueError, match="scale must be finite and positive"):
        ops.quantize(scale)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "from 0 to 255 for uint8, got -1", lambda: Quantized(X.values, 1, -1)),
        (ValueError, "from -128 to 127 for int8, got 128", lambda: ops.quantize(1, 128)),
        (ValueError, "from -128 to 127", lambda: Quantized(W.values, 1, 1 << 70)),
        (TypeError, "zero_point must be an integer", lambda: Quantized(X.values, 1, 0.5)),
        (TypeError, "values must be int8 or uint8", lambda: Quantized([1, 2], 1)),
        (TypeError, "dtype must be int8 or uint8", lambda: ops.quantize(1, 0, np.int16)),
        (ValueError, "scale has 2 values", lambda: Quantized(W.values, [1, 2])),
        (ValueError, "3 channels on axis 2", lambda: Quantized(W.values, [1, 2], axis=2)),
        (ValueError, r"zero_point has shape \(3,\)", lambda: Quantized(W.values, 1, [0, 0, 0], axis=0)),
        (ValueError, "axis=3 is out of range", lambda: Quantized(W.values, 1, axis=3)),
        (ValueError, "must be finite", lambda: Quantized.from_float([1, np.nan])),
        (ValueError, "takes one scale", lambda: ops.quantize([1, 2])),
        (ValueError, "output channels are axis=1", lambda: fc.conv_transpose(X, W)),
        (ValueError, "output channels are axis=0", lambda: fc.Conv(Quantized(W.values, 1, axis=1))),
        (ValueError, "x must have one scale", lambda: fc.conv(Quantized(X.values, 1, axis=1), W)),
        (ValueError, "x must have one scale", lambda: fc.Conv(W)(Quantized(X.values, 1, axis=1))),
        (ValueError, "only an int32 bias", lambda: fc.conv(X, W, [1.0, 2], dtype=np.int32)),
        (ValueError, "takes no post", lambda: fc.conv(X, W, post="relu", dtype=np.int32)),
        (TypeError, "cannot be int8", lambda: fc.conv(X, W, dtype=np.int8)),
        (TypeError, "leave dtype out", lambda: fc.conv(X, W, post=ops.quantize(1), dtype="f")),
        (TypeError, "out has type", lambda: fc.conv(X, W, post=ops.quantize(1), out=np.empty((1, 2, 3)))),
        (ValueError, "out has shape", lambda: fc.conv(X, W, out=np.empty((1, 2, 4), "f"))),
        (ValueError, "must be the last", lambda: fc.conv(X, W, post=[ops.quantize(1), "relu"])),
        (ValueError, "must be the last", lambda: fc.conv([[1.0]], [[[1.0]]], post=[ops.quantize(1), "relu"])),
        (ValueError, "must be the last", lambda: fc.Conv(W, post=ops.quantize(1))(X, post="relu")),
        (TypeError, "no gradients of integers", lambda: fc.vjp(fc.conv, X, W)),
        (
            TypeError,
            "no gradients of integers",
            lambda: fc.conv_backward_weights(X, np.ones((1, 2, 3)), W.shape),
        ),
        (ValueError, "vjp takes only", lambda: fc.vjp(fc.conv, [[1.0]], [[[1.0]]], post=ops.quantize(1))),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
