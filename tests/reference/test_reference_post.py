"""The reference post-ops and their derivatives."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastconv import reference

Op = namedtuple("Op", "name args")

# Each activation, with PyTorch's name and options for it.
ACTIVATIONS = [
    *(
        (name, name, {})
        for name in ["relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "gelu", "hardsigmoid"]
    ),
    *((name, name, {}) for name in ["hardswish", "mish", "exp", "log", "sqrt", "square", "abs", "round"]),
    ("softplus", "softplus", {"threshold": 100}),
    ("gelu_tanh", "gelu", {"approximate": "tanh"}),
    (Op("leaky_relu", (0.3,)), "leaky_relu", {"negative_slope": 0.3}),
    (Op("elu", (2.0,)), "elu", {"alpha": 2.0}),
    (Op("clip", (-1.0, 2.0)), "clamp", {"min": -1.0, "max": 2.0}),
    (Op("clip", (-np.inf, 2.0)), "clamp", {"max": 2.0}),
    (Op("pow", (3.0,)), "pow", {"exponent": 3.0}),
    (Op("pow", (0.0,)), "pow", {"exponent": 0.0}),
]


@pytest.mark.parametrize(("op", "name", "options"), ACTIVATIONS)
def test_activations_match_pytorch_at_kinks_too(op, name, options):
    torch = pytest.importorskip("torch")
    x = np.r_[-500, np.arange(-8, 8, 0.25), 500]
    dy = np.linspace(1, 2, len(x))
    leaf = torch.tensor(x, requires_grad=True)
    expected = (getattr(torch.nn.functional, name, None) or getattr(torch, name))(leaf, **options)
    expected.backward(torch.tensor(dy))
    y, backward = reference.vjp(op, x)
    assert_allclose(y, expected.detach(), atol=1e-14)
    assert_allclose(backward(dy)[0], leaf.grad, atol=1e-14)


@pytest.mark.parametrize("op", [op for op, _, _ in ACTIVATIONS] + [Op("minimum", (0,)), Op("maximum", (0,))])
def test_every_op_keeps_nan(op):
    assert np.isnan(reference.apply_post([[np.nan]], op)).all()


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (Op("add", ([1, 2], 10.0)), [[6, 28], [12, 14]]),
        (Op("sub", ([[1], [2]],)), [[-5, 7], [0, -8]]),
        (Op("mul", (2,)), [[-8, 16], [4, -12]]),
        (Op("div", (2,)), [[-2, 4], [1, -3]]),
        (Op("minimum", (1,)), [[-4, 1], [1, -6]]),
        (Op("maximum", (1,)), [[1, 8], [2, 1]]),
        (Op("linear", ([1, 10], 1.0)), [[-3, 9], [21, -59]]),
        (Op("prelu", ([0.5, 2],)), [[-2, 8], [2, -12]]),
        (Op("hardsigmoid", (0.125, 0.25)), [[0, 1], [0.5, 0]]),
        ((lambda: Op("relu", ()), "square"), [[0, 64], [4, 0]]),
    ],
)
def test_ops_with_arguments(op, expected):
    x = np.array([[-4, 8], [2, -6]])
    assert_array_equal(reference.apply_post(x[None], op), [expected])
    assert_array_equal(reference.conv(x, np.eye(2)[..., None], post=op), expected)


def test_per_channel_arguments_follow_the_layout():
    y = reference.apply_post(np.ones((1, 2, 2)), Op("linear", ([1, 10], 0.0)), channels_last=True)
    assert_array_equal(y, [[[1, 10], [1, 10]]])


@pytest.mark.parametrize("function", [reference.conv, reference.conv_transpose])
def test_gradients_pass_through_fused_ops(function):
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in [(2, 3, 6), (3, 3, 2), (3,)]]
    options = {"stride": 2, "post": ["tanh", Op("linear", ([1, -2, 3], 0.5)), "silu"]}
    y, backward = reference.vjp(function, *args, **options)
    dy = rng.normal(size=y.shape)
    for i, gradient in enumerate(backward(dy)):
        nudge = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (
            function(*args[:i], args[i] + sign * nudge, *args[i + 1 :], **options) for sign in (1, -1)
        )
        assert np.vdot(gradient, nudge) == pytest.approx(np.vdot(dy, up - down) / 2, rel=1e-6)


def test_ops_that_cannot_run_are_named():
    x, w = np.ones((1, 3)), np.ones((1, 1, 1))
    with pytest.raises(ValueError, match="swish"):
        reference.conv(x, w, post="swish")
    with pytest.raises(ValueError, match="needs an argument"):
        reference.conv(x, w, post="clip")
    with pytest.raises(ValueError, match="shape"):
        reference.conv(x, w, post=Op("mul", (np.ones((2, 3)),)))
    with pytest.raises(ValueError, match="only activations"):
        reference.vjp(reference.conv, x, w, post=Op("mul", (x,)))
