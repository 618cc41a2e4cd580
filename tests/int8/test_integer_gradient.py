"""`conv_backward_data` on `Quantized` operands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.integers import BYTES, assert_same, quantized

import fastconv as fc
from fastconv import reference


def operands(rng, x_shape, w_shape, axis=None, **options):
    w = quantized(rng, w_shape, BYTES[rng.integers(2)], axis, centred=rng.integers(2))
    shape = reference.conv(np.zeros(x_shape), np.zeros(w_shape), **options).shape
    return quantized(rng, shape, BYTES[rng.integers(2)]), w, x_shape


@pytest.mark.parametrize("seed", range(24))
def test_any_geometry_gives_the_exact_sums(dot, seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels_last = rng.integers(1, 4), rng.choice([1, 1, 2, 9]), seed % 2 == 0
    kernel, stride, dilation = (rng.integers(1, most, rank).tolist() for most in (5, 4, 3))
    sizes = [(k - 1) * d + rng.integers(1, 8) for k, d in zip(kernel, dilation, strict=True)]
    inputs, outputs = rng.choice([1, 4, 9], 2).tolist()
    padding = "same" if seed % 5 == 0 else [tuple(rng.integers(0, 4, 2).tolist()) for _ in kernel]
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    options["channels_last"] = channels_last
    x_shape = (2, *sizes, inputs * groups) if channels_last else (2, inputs * groups, *sizes)
    args = operands(rng, x_shape, (outputs * groups, inputs, *kernel), 1 if seed % 3 else None, **options)
    for dtype in (np.int32, None):
        expected = reference.conv_backward_data(*args, dtype=dtype, **options)
        for method in fc.explain(fc.conv_backward_data, *args, **options).candidates:
            assert method.startswith("integer")
            assert_same(fc.conv_backward_data(*args, dtype=dtype, method=method, **options), expected)


@pytest.mark.parametrize(("axis", "mode"), [(0, "zeros"), (None, "reflect")])
def test_real_values_serve_where_integers_cannot(rng, axis, mode):
    options = {"padding": 1, "padding_mode": mode}
    dy, w, shape = operands(rng, (1, 5, 6, 7), (4, 5, 3, 3), axis, **options)
    expected = reference.conv_backward_data(dy.dequantize(), w.dequantize(), shape, **options)
    assert_allclose(fc.conv_backward_data(dy, w, shape, **options), expected, atol=1e-4)
    assert_allclose(fc.conv_backward_data(dy.dequantize(), w, shape, **options), expected, atol=1e-4)
    with pytest.raises(ValueError, match="dtype=int32 gives the exact integer sums"):
        fc.conv_backward_data(dy, w, shape, dtype=np.int32, **options)


def test_out_empty_batches_and_a_wrong_shape(rng):
    dy, w, shape = operands(rng, (2, 4, 10), (6, 4, 3), stride=3)
    out = np.full(shape, np.nan, np.float32)
    assert fc.conv_backward_data(dy, w, shape, stride=3, out=out) is out
    assert_same(out, reference.conv_backward_data(dy, w, shape, stride=3))
    assert_array_equal(out[..., 9], 0)
    empty = fc.Quantized(dy.values[:0], 1)
    assert fc.conv_backward_data(empty, w, (0, 4, 10), stride=3).shape == (0, 4, 10)
    with pytest.raises(ValueError, match="pass the options of the forward call"):
        fc.conv_backward_data(dy, w, shape)
