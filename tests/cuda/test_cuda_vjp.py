"""`vjp` of convolutions and of their layers on a device."""

import numpy as np
import pytest
from device_calls import to_device, to_host
from support.convolutions import FORWARD, assert_equal, case, integers

import fastconv as fc
from fastconv import ops, reference

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize("name", FORWARD)
def test_gradients_go_back_through_post_ops(rng, name):
    call = case(name, (1, 2), (9,), (3,), groups=2, stride=2, batch=2)
    options = {**call.options, "post": [ops.linear(integers(rng, 4), 1), "relu"]}
    expected, through = reference.vjp(getattr(reference, name), *call.args, **options)
    dy = integers(rng, expected.shape)
    there = {key: to_device(value) for key, value in options.items()}
    y, backward = fc.vjp(getattr(fc, name), *map(to_device, call.args), **there)
    assert_equal(to_host(y), expected)
    assert_equal(to_host(backward(to_device(dy))), through(dy))
    with pytest.raises(TypeError, match="dy is on the host"):
        backward(dy)

    layer = (fc.Conv if name == "conv" else fc.ConvTranspose)(*map(to_device, call.args[1:]), **there)
    y, backward = fc.vjp(layer, to_device(call.args[0]))
    assert_equal(to_host((y, *backward(to_device(dy)))), (expected, through(dy)[0]))
    y, backward = fc.vjp(layer, call.args[0])
    assert_equal((y, *backward(dy)), (expected, through(dy)[0]))


@pytest.mark.parametrize("name", FORWARD)
def test_an_empty_batch_has_gradients_of_zero(name):
    call = case(name, (1, 1), (5,), (3,), batch=0)
    y, backward = fc.vjp(getattr(fc, name), *map(to_device, call.args))
    assert_equal(to_host(backward(y)), tuple(map(np.zeros_like, call.args)))


def activations():
    own = {"clip": (-1, 2), "pow": (3,), "linear": (2, 1)}
    names = ops.PostOp.makers.keys() - {"add", "sub", "mul", "div", "minimum", "maximum", "prelu", "quantize"}
    return [ops.PostOp.makers[name](*own.get(name, ())) for name in sorted(names)]


@pytest.mark.parametrize("op", activations(), ids=lambda op: op.name)
def test_each_slope_is_that_of_the_cpu(gpu, op):
    x, w = np.float32([[[*np.linspace(-12, 12, 97), -80, 80, -1e4]]]), np.ones((1, 1, 1), "f")
    expected = fc.vjp(fc.conv, x, w, post=op)[1](np.full_like(x, 2))[0]
    dx = fc.vjp(fc.conv, to_device(x), to_device(w), post=op)[1](to_device(np.full_like(x, 2)))[0]
    np.testing.assert_allclose(dx.get(), expected, rtol=2e-5, atol=5e-6)


def test_only_the_cpu_gives_the_gradient_of_a_residual(rng):
    x, w, skip, dy = (integers(rng, shape) for shape in ((1, 2, 5), (2, 2, 1), (1, 2, 5), (1, 2, 5)))
    layer = fc.Conv(w, post=ops.prelu(np.float32([1, 1])))
    found = fc.vjp(layer, x, post=ops.add(skip))[1](dy)
    assert_equal(found, (reference.conv_backward_data(dy, w, x.shape), dy))
    with pytest.raises(TypeError, match="may hold only activations"):
        fc.vjp(layer, to_device(x), post=ops.add(to_device(skip)))
