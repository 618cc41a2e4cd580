import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.memory_orders import ORDERS, in_memory

import fastconv as fc
from fastconv import ops, reference

FUNCTIONS = [fc.conv, fc.conv_transpose]


def random_call(function, rng):
    rank, groups, inputs, outputs = rng.integers(1, [4, 3, 6, 6]).tolist()
    kernel, stride, dilation = rng.integers(1, [[5], [5], [3]], (3, rank))
    span = (kernel - 1) * dilation + 1
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups, "method": "direct"}
    options["padding"] = ["same", "causal", "valid", rng.integers(0, 2, (rank, 2)).tolist()][rng.integers(4)]
    if function is fc.conv:
        options["padding_mode"] = rng.choice(["zeros", "zeros", "reflect", "circular"]).item()
        w_shape, sizes = (groups * outputs, inputs, *kernel), span + rng.integers(0, 5, rank)
    else:
        options["output_padding"] = rng.integers(np.maximum(stride, dilation)).tolist()
        w_shape, sizes = (groups * inputs, outputs, *kernel), rng.integers(3, 6, rank)
    x = in_memory(rng.integers(-2, 3, (2, groups * inputs, *sizes)).astype("f"), rng.choice(ORDERS))
    if rng.integers(2):
        x, options["channels_last"] = np.moveaxis(x, 1, -1), True
    scaled = ops.linear(rng.integers(-2, 3, groups * outputs), 1)
    options["post"] = [None, "relu", [scaled, "relu6"], ["abs", scaled, ops.clip(-4, 4), scaled]][
        rng.integers(4)
    ]
    bias = rng.integers(-2, 3, groups * outputs) if rng.integers(3) else None
    return (x[0] if rng.random() < 0.2 else x, rng.integers(-2, 3, w_shape).astype("f"), bias), options


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_are_exact_on_small_integers(function, rng):
    for _ in range(70):
        arrays, options = random_call(function, rng)
        expected_y, expected_backward = reference.vjp(function, *arrays, **options)
        y, backward = fc.vjp(function, *arrays, **options)
        assert_array_equal(y, expected_y, strict=True)
        y[...] = np.nan
        dy = rng.integers(-2, 3, y.shape).astype("f")
        dy.flags.writeable = False
        for needs in ((True, True, True), tuple(rng.random(3) < 0.5)):
            for found, expected in zip(backward(dy, needs), expected_backward(dy, needs), strict=True):
                assert_array_equal(found, expected, strict=True, err_msg=str(options))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_match_finite_differences(function, rng):
    arrays = [rng.standard_normal(shape) for shape in ((2, 4, 6, 5), (4, 2, 3, 2), (4,))]
    options = {"stride": (2, 1), "padding": 1, "groups": 2, "post": ["gelu", ops.linear(0.3, 1), "tanh"]}
    y, backward = fc.vjp(function, *arrays, **options)
    dy = rng.standard_normal(y.shape)
    for i, gradient in enumerate(backward(dy)):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        up, down = (function(*arrays[:i], arrays[i] + s, *arrays[i + 1 :], **options) for s in (step, -step))
        assert_allclose(np.vdot(gradient, step), np.vdot(dy, up - down) / 2, rtol=1e-6)


@pytest.mark.parametrize(("function", "name"), [(fc.conv, "conv2d"), (fc.conv_transpose, "conv_transpose2d")])
def test_a_layer_with_pools_matches_pytorch(function, name, rng):
    torch = pytest.importorskip("torch")
    peer = torch.nn.functional
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((3, 20, 17, 18), (20, 20, 3, 3), (20,))]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    hidden = peer.silu(getattr(peer, name)(*tensors, stride=2, padding=1))
    peer.avg_pool2d(peer.max_pool2d(hidden, 3, 2, 1), 2, 1, 1).square().sum().backward()

    y, through_conv = fc.vjp(function, *arrays, stride=2, padding=1, post="silu")
    y, through_max = fc.vjp(fc.max_pool, y, 3, stride=2, padding=1)
    y, through_mean = fc.vjp(fc.avg_pool, y, 2, stride=1, padding=1)
    for found, tensor in zip(through_conv(*through_max(*through_mean(2 * y))), tensors, strict=True):
        assert_allclose(found, tensor.grad, atol=2e-5 * float(tensor.grad.abs().max()))


@pytest.mark.parametrize("post", [None, "relu"])
def test_out_may_be_x_and_half_precision_sums_in_float32(post):
    x, w = np.ones((3, 2, 32, 32), np.float16), np.ones((2, 2, 1, 1), np.float16)
    y, backward = fc.vjp(fc.conv, x, w, np.zeros(2), post=post, out=x)
    assert y is x
    assert (y == 2).all()
    dx, dw, dbias = backward(np.ones_like(y))
    assert dx.dtype == dw.dtype == dbias.dtype == np.float16
    assert {*dw.flat, *dbias.flat} == {3072}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_empty_batch_has_gradients_of_zero(function):
    y, backward = fc.vjp(function, np.ones((0, 3, 7)), np.ones((3, 3, 2)), np.ones(3), post="relu")
    dx, dw, dbias = backward(y)
    assert (dx.shape, dw.tolist(), dbias.tolist()) == ((0, 3, 7), np.zeros((3, 3, 2)).tolist(), [0, 0, 0])


def test_a_result_that_no_tap_reaches_has_only_a_bias_gradient():
    options = {"stride": 4, "padding": (2, 0), "output_padding": 3}
    y, backward = fc.vjp(fc.conv_transpose, [[1.0]], [[[5.0]]], [1.0], **options)
    assert [gradient.sum() for gradient in backward(y)] == [0, 0, 2]


def test_bad_arguments_are_named():
    x, w = np.ones((1, 1, 4)), np.ones((1, 1, 2))
    with pytest.raises(ValueError, match="no gradients of integers"):
        fc.vjp(fc.conv, x, w, post=ops.quantize(1))
    with pytest.raises(TypeError, match="conv takes no argument 'strides'"):
        fc.vjp(fc.conv, x, w, strides=2)
    y, backward = fc.vjp(fc.conv, x, w)
    with pytest.raises(ValueError, match=r"dy has shape \(1, 1, 4\) but the result has shape \(1, 1, 3\)"):
        backward(x)
    with pytest.raises(ValueError, match="needs must have"):
        backward(y, needs=(True, False))
