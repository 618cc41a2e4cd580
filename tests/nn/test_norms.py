"""Softmax and the norms."""

import numpy as np
import pytest
from nn.nn_samples import normal, some_out, some_post, some_shape, tolerance
from support.closeness import assert_strictly_close

import fastconv as fc
from fastconv import reference

NAMES = ["softmax", "log_softmax", "layer_norm", "group_norm", "batch_norm"]
#: Short and long lines, with lanes along and across them; the longest are summed in blocks.
LINES = [((50, 5), 1), ((7, 100), 1), ((100, 70), 0), ((2, 100_003), 1), ((3001, 40), 0)]


def some_call(rng, name, shape, dtype):
    """The arguments after x, the options, and the channel axis."""

    def optional(shape):
        return normal(rng, shape, rng.choice([dtype, "float16"])) if rng.random() < 0.7 else None

    if name in NAMES[:3]:
        axes = sorted(int(i) for i in rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)])
        factors = [optional([shape[i] for i in axes]) for _ in range(2 * (name == "layer_norm"))]
        return factors, {"axis": tuple(axes), **({"eps": 0.01} if factors else {})}, axes[-1]
    last = bool(rng.integers(2))
    channels, options = shape[-1 if last else 1], {"channels_last": last, "eps": 0.01}
    if name == "group_norm":
        first = [int(rng.choice([n for n in range(1, channels + 1) if channels % n == 0]))]
    else:
        first = [normal(rng, channels, dtype), abs(normal(rng, channels, dtype)) + 0.1]
    return [*first, optional(channels), optional(channels)], options, -1 if last else 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NAMES)
def test_random_calls_match_the_reference_on_any_threads(isa, name, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        dtype = rng.choice(["float32", "float32", "float64", "float16"])
        shape = some_shape(rng, rng.integers(2, 8), 200_000)
        x, (arguments, options, channel_axis) = normal(rng, shape, dtype), some_call(rng, name, shape, dtype)
        options["post"], out = some_post(rng, shape, channel_axis), some_out(rng, shape, dtype)
        y = getattr(fc, name)(x, *arguments, **options, out=out, workers=3).copy()
        assert_strictly_close(y, getattr(reference, name)(x, *arguments, **options), **tolerance(dtype))
        assert y.tobytes() == getattr(fc, name)(x, *arguments, **options, out=out, workers=1).tobytes()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_programs_serve_other_sizes_and_crops(rng, order):
    vectors, w = rng.random((4, 12), np.float32) + 0.5, normal(rng, (9, 12))
    for _ in range(40):
        shape = np.array([rng.integers(1, 4), 12, *rng.integers(1, 90, 2)])
        whole = rng.standard_normal(shape[[*order]], np.float32).transpose(np.argsort(order))
        x = whole[..., : rng.choice([shape[3], 3])]
        for call in (
            lambda module, x: module.softmax(x, (2, 3)),
            lambda module, x: module.layer_norm(x, *vectors[:2], axis=1, eps=0.1),
            lambda module, x: module.group_norm(x, 4, *vectors[:2], eps=0.1),
            lambda module, x: module.batch_norm(x, *vectors),
            lambda module, x: module.linear(np.moveaxis(x, 1, -1), w),
            lambda module, x: module.matmul(x / 8, x.swapaxes(2, 3)),
        ):
            assert_strictly_close(call(fc, x), call(reference, x), **tolerance("f"))


@pytest.mark.parametrize("module", [fc, reference])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_values_nan_and_memory_order_are_those_of_pytorch(rng, module, order):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.functional
    x = rng.standard_normal((4, 24, 9, 20), np.float32)
    x[0, 3, 4, 5], x[1, 23, 8, 19], x[2, 0, 0], x[2, :, 1, 1] = np.nan, np.inf, -np.inf, -np.inf
    x = x.transpose(order).copy().transpose(np.argsort(order))
    vectors, plane = rng.random((4, 24), np.float32) + 0.5, rng.random((2, 9, 20), np.float32)
    given, (mean, var, weight, bias) = torch.from_numpy(x.copy()), torch.from_numpy(vectors)
    for y, expected in [
        *((module.softmax(x, axis), theirs.softmax(given, axis)) for axis in (1, -1)),
        *((module.log_softmax(x, axis), theirs.log_softmax(given, axis)) for axis in (1, -1)),
        (
            module.layer_norm(x, *plane, axis=(2, 3)),
            theirs.layer_norm(given, (9, 20), *torch.from_numpy(plane)),
        ),
        *(
            (module.group_norm(x, n, *vectors[2:]), theirs.group_norm(given, n, weight, bias))
            for n in (1, 8, 24)
        ),
        (module.batch_norm(x, *vectors), theirs.batch_norm(given, mean, var, weight, bias)),
    ]:
        assert_strictly_close(y, expected.numpy(), **tolerance("f"))
        assert y.strides == x.strides


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_softmax_takes_masks_and_huge_logits(isa, rng, shape, axis):
    for offset in (0, 1e4, -1e30, 3e38):
        x = rng.standard_normal(shape, np.float32) * 3 + np.float32(offset)
        lines = np.moveaxis(x, axis, -1)
        lines[:, : shape[axis] // 2], lines[0, -1] = -np.inf, np.finfo("f").min
        assert_strictly_close(fc.softmax(x, axis), reference.softmax(x, axis), rtol=1e-5)
        assert_strictly_close(fc.log_softmax(x, axis), reference.log_softmax(x, axis), **tolerance("f"))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_an_undefined_line_is_nan_and_spoils_no_other(isa, rng, shape, axis, value):
    x = rng.standard_normal(shape, np.float32)
    np.moveaxis(x, axis, -1)[1, slice(None) if value < 0 else -1] = value
    for function in (fc.softmax, fc.log_softmax, fc.layer_norm):
        y = np.moveaxis(function(x, axis=axis), axis, -1)
        assert np.isnan(y[1]).all()
        assert np.isfinite(np.delete(y, 1, 0)).all()


@pytest.mark.parametrize(("dtype", "mean"), [("float32", 1e6), ("float64", 1e7)])
@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_a_large_mean_does_not_cancel_the_variance(isa, rng, shape, axis, dtype, mean):
    x = (rng.standard_normal(shape) + mean).astype(dtype)
    expected = reference.layer_norm(x - mean, axis=axis)
    assert_strictly_close(fc.layer_norm(x, axis=axis), expected, **tolerance(dtype))
    options = {"groups": 1 if axis else 5, "channels_last": not axis}
    assert_strictly_close(
        fc.group_norm(x[None], **options), reference.group_norm(x[None] - mean, **options), **tolerance(dtype)
    )
    ones = np.ones(shape[1])
    assert_strictly_close(fc.batch_norm(x, ones * mean, ones * 9, eps=0), (x - mean) / 3, **tolerance(dtype))


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_out_may_be_x_or_an_operand(rng, shape, axis):
    x, other = rng.standard_normal((2, *shape), np.float32)
    for name in NAMES[:3]:
        expected = getattr(reference, name)(x, axis=axis) + other
        for index in range(2):
            own = [x.copy(), other.copy()]
            getattr(fc, name)(own[0], axis=axis, post=fc.ops.add(own[1]), out=own[index])
            assert_strictly_close(own[index], expected, **tolerance("f"))


def test_types(rng):
    x = rng.integers(-5, 5, (30, 40))
    assert_strictly_close(fc.softmax(x), reference.softmax(x), 1e-12)
    assert_strictly_close(fc.layer_norm(x, dtype="f"), reference.layer_norm(x, dtype="f"), **tolerance("f"))
    assert fc.layer_norm(x.astype("f2"), np.ones(40)).dtype == "f2"
    assert fc.softmax(x, post=fc.ops.quantize(1 / 128, 0)).dequantize().max() <= 1
    halves = x.astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert fc.softmax(halves).dtype == halves.dtype
    np.testing.assert_allclose(fc.softmax(halves).astype("f"), reference.softmax(x), 2**-8)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
@pytest.mark.parametrize("module", [fc, reference])
def test_empty_inputs(module, shape):
    x, ones = np.ones(shape, "f"), np.ones(shape[1])
    for y in (
        module.softmax(x),
        module.layer_norm(x),
        module.group_norm(x, 2),
        module.batch_norm(x, ones, ones),
    ):
        assert (y.shape, y.dtype) == (shape, x.dtype)


def test_explain_and_the_workspace_limit(rng):
    x = rng.standard_normal((1, 20_000, 32), np.float32)
    assert fc.explain(fc.softmax, x, 1, workers=2).config.split
    assert fc.explain(fc.group_norm, x, 8, channels_last=True).problem.startswith("group_norm float32")
    with fc.config_context(workspace_limit=0):
        assert fc.explain(fc.softmax, x, 1).workspace_bytes == 0
        assert_strictly_close(fc.softmax(x, 1), reference.softmax(x, 1), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fc.softmax(x, 2), ValueError, "axis 2 is out of bounds"),
        (lambda x: fc.softmax(1.0), ValueError, "axis -1 is out of bounds"),
        (lambda x: fc.softmax(x, (1, -1)), ValueError, "twice"),
        (lambda x: fc.softmax(x, 1.0), TypeError, "axis must be an integer"),
        (lambda x: fc.softmax(x, out=x.T), ValueError, "out has shape"),
        (lambda x: fc.softmax(x, post=fc.ops.add(x.T)), ValueError, "does not broadcast"),
        (lambda x: fc.layer_norm(x, x[0], axis=0), ValueError, r"weight has shape \(6,\) but the normalized"),
        (lambda x: fc.layer_norm(x, eps=-1), ValueError, "eps must be finite and at least 0"),
        (lambda x: fc.layer_norm(x, eps="small"), TypeError, "eps must be a number"),
        (lambda x: fc.group_norm(x, 4), ValueError, "groups must divide the 6 channels"),
        (lambda x: fc.group_norm(x, 0), ValueError, "groups must be at least 1"),
        (lambda x: fc.group_norm(x[0], 1), ValueError, "a batch axis and a channel axis"),
        (lambda x: fc.group_norm(x, 1, channels_last=1), TypeError, "channels_last must be True or False"),
        (lambda x: fc.batch_norm(x, x[0], x[:, 0]), ValueError, r"var has shape \(2,\) but x has 6 channels"),
        (lambda x: fc.batch_norm(x, None, x[0]), TypeError, "mean must be an array"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 6)))
