"""`out` changes where a result goes and how it is rounded, and nothing else."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import reference

SHAPE = (2, 16, 20, 20)
VIEWS = {
    "one channel": lambda a: np.broadcast_to(a[:, :1], a.shape),
    "one column": lambda a: np.broadcast_to(a[..., :1], a.shape),
    "one row, reversed": lambda a: np.broadcast_to(a[:, ::-1, :1], a.shape),
    "one image": lambda a: np.broadcast_to(a[:1], a.shape),
    "sliding": lambda a: as_strided(a, a.shape, [a.itemsize * step for step in (500, 1, 20, 1)]),
}


def whole_numbers(shape, dtype="f", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def in_order(array, channels_inner):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if channels_inner else array


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("channels_inner", [False, True])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_view_that_repeats_its_elements_may_overlap_out(view, channels_inner, groups):
    w, options = whole_numbers((16, 16 // groups, 3, 3), seed=1), {"padding": 1, "groups": groups}
    layer = fc.Conv(w, **options)
    x = view(in_order(whole_numbers(SHAPE), channels_inner)).copy()
    once, back = reference.conv(x, w, **options), reference.conv_transpose(x, w, **options)
    for call, expected in [
        (partial(fc.conv, w=w, **options), once),
        (layer, once),
        (fc.Chain([layer, layer]), reference.conv(once, w, **options)),
        (lambda x, out: fc.vjp(fc.conv, x, w, out=out, **options), once),
        (lambda x, out: layer(x, post=fc.ops.add(x), out=out), once + x),
        (partial(fc.conv_transpose, w=w, **options), back),
        (partial(fc.conv_backward_data, w=w, x_shape=SHAPE, **options), back),
        (fc.ops.abs(), abs(x)),
        (partial(fc.vjp, fc.ops.abs()), abs(x)),
    ]:
        out = in_order(whole_numbers(SHAPE), channels_inner)
        call(view(out), out=out)
        assert_allclose(out, expected, atol=1e-5 * abs(expected).max())

    out = in_order(whole_numbers(SHAPE, np.int8), channels_inner)
    integers = fc.Quantized(view(out), 1), fc.Quantized(w.astype(np.int8), 1)
    fc.conv(*integers, post=fc.ops.quantize(1), out=out, **options)
    assert_array_equal(out, once.clip(-128, 127))


def test_an_overlap_that_is_too_hard_to_rule_out_is_assumed(monkeypatch):
    def gives_up(*arrays, max_work):
        raise np.exceptions.TooHardError

    monkeypatch.setattr(np, "shares_memory", gives_up)
    out = whole_numbers(SHAPE)
    expected = abs(out[::-1])
    fc.ops.abs()(out[::-1], out=out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize("narrow", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("wide", [np.float64, np.int64])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (16, 1), (16, 16)])
@pytest.mark.parametrize("channels_inner", [False, True])
def test_out_does_not_narrow_the_arithmetic(narrow, wide, channels, groups, channels_inner):
    x = in_order((10**9 + np.arange(40) + np.zeros((1, channels, 3, 1))).astype(wide), channels_inner)
    w = np.tile(np.array([-1, 1], wide), (channels, channels // groups, 1, 1))
    layer, step = fc.Conv(w, groups=groups), channels // groups
    for call, expected in [
        (partial(fc.conv, x, w, groups=groups), step),
        (partial(layer, x), step),
        (partial(fc.Chain([fc.Conv(np.ones((channels, 1, 1, 1)), groups=channels), layer]), x), step),
        (partial(fc.vjp, fc.conv, x, w, groups=groups, post="relu"), step),
        (partial(fc.conv_transpose, x, w, groups=groups, padding=(0, 1)), -step),
        (partial(fc.conv_backward_data, x, w, (1, channels, 3, 39), groups=groups, padding=(0, 1)), -step),
        (partial(fc.ops.sub(x[..., :-1]), x[..., 1:]), 1),
    ]:
        out = in_order(np.full((1, channels, 3, 39), np.nan, narrow), channels_inner)
        call(out=out)
        assert_array_equal(out.astype(float), expected)


def test_out_does_not_narrow_the_sums_of_gradients():
    x, out = 1e9 + np.arange(3.0)[None], np.empty((1, 2), "f")
    _, backward = fc.vjp(fc.conv, x, np.array([[[-1.0, 1]]]), np.zeros(1), out=out)
    gradients = backward(np.array([[-1, 1]], "f"))
    assert [g.tolist() for g in gradients] == [[[1, -2, 1]], [[[1, 1]]], [0]]
    assert {g.dtype for g in gradients} == {out.dtype}
    _, backward = fc.vjp(fc.ops.clip(None, 1e9), x[:, :2], out=out)
    assert_array_equal(backward(np.ones_like(out))[0], np.array([[1, 0]], "f"), strict=True)


def test_dtype_chooses_the_arithmetic():
    x, w = 1e9 + np.arange(8.0)[None], np.array([[[-1.0, 1]]])
    assert_array_equal(fc.conv(x, w, dtype="f"), np.diff(x.astype("f")))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_out_may_be_a_matrix(mode):
    x, w, options = whole_numbers((2, 9)), whole_numbers((2, 2, 3)), {"padding": 1, "padding_mode": mode}
    y, dx = reference.conv(x, w, **options), reference.conv_backward_data(x, w, x.shape, **options)
    for call, expected in [
        (partial(fc.conv, x, w, **options), y),
        (partial(fc.Chain([fc.Conv(w, **options)]), x), y),
        (lambda out: fc.vjp(fc.conv, x, w, post="abs", out=out, **options)[0], abs(y)),
        (partial(fc.conv_backward_data, x, w, x.shape, **options), dx),
        (partial(fc.ops.abs(), x), abs(x)),
    ]:
        out = np.matrix(np.full_like(x, np.nan))
        assert call(out=out) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("batches", [(8, 2), (2, 8)])
def test_values_quantized_into_a_file_are_planned_by_their_own_shape(tmp_path, batches):
    w = fc.Quantized(whole_numbers((4, 3, 3, 3), np.int8), 1)
    layer = fc.Conv(w)
    for batch in batches:
        x = whole_numbers((batch, 3, 9, 9), seed=batch)
        file = np.memmap(tmp_path / str(batch), np.int8, "w+", shape=x.shape)
        quantized = fc.ops.quantize(1)(x, out=file)
        assert_array_equal(quantized.dequantize(), x)
        assert_array_equal(layer(quantized), reference.conv(x, w.values))
