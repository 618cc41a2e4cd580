"""Each op's rule, and the views between the ops, against central differences."""

from functools import partial

import numpy as np
import pytest
import scipy.special
from support.gradients import check_gradients

import fastconv as fc
from fastconv import ops

IMAGE, MATRIX = (2, 8, 6, 7), (4, 5)


def assigned(x, a):
    y = x * 2
    y[1:3] = a
    y[:, 0] = 0
    y[2] = y[0] * y[2]
    return y * y


def residual_block(x, first, second, scale, shift):
    y = fc.conv(x, first, padding=1, post=[ops.linear(scale, shift), "relu"])
    return fc.conv(y, second, padding=1, post=[ops.add(x), "relu"])


def normalized(x, w, weight, bias, post="relu", residual=False):
    y = fc.conv(x, w, padding=1)
    return fc.batch_norm(
        y, None, None, weight, bias, training=True, post=[ops.add(x), post] if residual else post
    )


def u_net(x, down, up, last):
    skip = fc.conv(x, down, padding=1, post="relu")
    y = fc.conv_transpose(fc.max_pool(skip, 2), up, stride=2)
    return fc.conv(np.concatenate([skip, y], axis=1), last)


def attention(x, w):
    q, k, v = fc.linear(fc.layer_norm(x), w).reshape(2, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    return (fc.softmax(q @ k.swapaxes(-1, -2) / 2) @ v).transpose(0, 2, 1, 3).reshape(2, 5, 8)


def steps(x, w):
    h = x[0]
    for t in range(1, len(x)):
        h = np.tanh(h @ w + x[t])
    return h


def recurrent(function, x, w_ih, w_hh, bias, h, **options):
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias}
    weights |= {key + "_reverse": w * 0.5 for key, w in weights.items()}
    return function(x, weights, (h, h * h) if function is fc.lstm else h, **options)


CASES = {
    "identity": (lambda x: x, MATRIX),
    "twice": (lambda x: (x, x.T, [x * 1]), MATRIX),
    "unused": (lambda x, a: {"y": x.sum()}, MATRIX, (3,)),
    "arithmetic": (lambda x, a: (x - a) * x / (a * a + 1) + 2 / (3 + x * x) - (1 - a), MATRIX, (5,)),
    "broadcasts": (lambda x, a, b: x * a + b, (4, 1, 5), (3, 1), ()),
    "powers": (lambda x, a: (x * x + 1) ** a + 2**x + x**3 + (x * x + 1) ** 1.7, MATRIX, (5,)),
    "extremes": (
        lambda x, a: np.maximum(x, a) * np.minimum(a, x) + np.maximum(x, 0) + np.minimum(x, 1),
        MATRIX,
        (5,),
    ),
    "clips": (lambda x, a: np.clip(x, -0.5, 0.5) + np.clip(x, a, a + 1) + abs(x), MATRIX, (5,)),
    "choices": (
        lambda x, a: np.where(x > 0, x * x, a) + np.where(a > 0, 2.0, x) + np.where(x < 1, x, 0),
        MATRIX,
        (5,),
    ),
    "waves": (lambda x: np.sin(x) * np.cos(2 * x) + scipy.special.erf(x) + scipy.special.expit(x), MATRIX),
    "exponentials": (lambda x: np.log(np.exp(x) + 1) * np.sqrt(x * x + 1) + np.tanh(x), MATRIX),
    "steps have no slope": (lambda x: np.floor(x) * x + np.sign(x) + (x > 0) * x + x.astype(int), MATRIX),
    "ufuncs on the host": (
        lambda x, a: np.logaddexp(x, a) + np.log1p(x * x) + np.arctan2(x, a) + np.sinh(x),
        MATRIX,
        (5,),
    ),
    "operands": (
        lambda x, a, b: ops.prelu(a)(ops.linear(b, a)(ops.sub(b[:, None, None])(x))),
        IMAGE,
        (8,),
        (8,),
    ),
    "activations": (
        lambda x: [getattr(ops, name)()(x) for name in ("gelu", "silu", "relu6", "leaky_relu", "elu")],
        MATRIX,
    ),
    "totals": (lambda x: (x.sum(1), x.mean((0, 2), keepdims=True), x.max(-1), x.min(), x.std((2, 3))), IMAGE),
    "slices": (lambda x: (x[1:, ::2] * x[:1, 1::2], x[:, ::-1, 2, None], x[0, 0, 0, 0]), IMAGE),
    "reshapes": (lambda x: x.transpose(0, 2, 3, 1).reshape(12, -1) * x.reshape(12, -1), IMAGE),
    "joins": (
        lambda x, a: (np.concatenate([x, a, x], 1) ** 2, np.stack(np.split(x * x, 2)[::-1], -1)),
        MATRIX,
        (4, 2),
    ),
    "part of a join": (lambda x, a: np.concatenate([x, a], 1)[1:, 3:6] ** 2, MATRIX, (4, 2)),
    "repeats": (lambda x: (np.repeat(x, 2, 1) ** 2, np.broadcast_to(x, (3, 4, 5)) * x), MATRIX),
    "assignments": (assigned, MATRIX, (5,)),
    "gathers": (lambda x: (x[[3, 0, 3, -1]], np.take(x * x, [[0, 4], [4, 1]], 1)), MATRIX),
    "gathered channels": (lambda x, w: fc.conv(x, w)[:, [1, 1, 0, 5]], IMAGE, (8, 8, 1, 1)),
    **{
        f"pad {mode}": (lambda x, mode=mode: np.pad(x, ((1, 0), (2, 7)), mode) ** 2, MATRIX)
        for mode in ("constant", "reflect", "edge", "wrap", "symmetric")
    },
    "pad with a value": (lambda x, a: np.pad(x, 2, constant_values=a), MATRIX, ()),
    "products": (
        lambda a, b, v: (a @ b, v @ b, a @ v, v @ v, b.T @ a.swapaxes(1, 2)),
        (3, 4, 5),
        (5, 2),
        (5,),
    ),
    "batches of products": (lambda a, b: a @ b, (2, 1, 4, 5), (3, 5, 2)),
    "linear": (lambda x, w, b: fc.linear(x.transpose(1, 0, 2), w, b, post="gelu"), (3, 4, 5), (6, 5), (6,)),
    "softmax": (lambda x: (fc.softmax(x, 1), fc.log_softmax(x, (0, 3), post="exp")), IMAGE),
    "layer norm": (lambda x, w, b: fc.layer_norm(x, w, b, axis=1, post="tanh"), IMAGE, (8,), (8,)),
    "group norm": (lambda x, w, b: (fc.group_norm(x, 2, w, b), fc.group_norm(x, 8)), IMAGE, (8,), (8,)),
    "given statistics": (lambda x, m, v, w, b: fc.batch_norm(x, m, v * v + 1, w, b), IMAGE, *[(8,)] * 4),
    "batch statistics": (lambda x, w: fc.batch_norm(x, None, None, w, training=True), IMAGE, (8,)),
    "batch norm and relu": (normalized, IMAGE, (8, 8, 3, 3), (8,), (8,)),
    "batch norm and silu": (partial(normalized, post="silu"), IMAGE, (8, 8, 3, 3), (8,), (8,)),
    "batch norm and residual": (partial(normalized, residual=True), IMAGE, (8, 8, 3, 3), (8,), (8,)),
    "pools": (lambda x: (fc.max_pool(x, 3, stride=2, padding=1), fc.avg_pool(x, 2, ceil_mode=True)), IMAGE),
    "resize": (
        lambda x: (
            fc.resize(x, scale=2),
            fc.resize(x, (4, 16), mode="linear"),
            fc.resize(x, 9, mode="linear", align_corners=True),
        ),
        IMAGE,
    ),
    "resized channels-last": (
        lambda x, w: fc.resize(fc.conv(x, w), scale=1.5, mode="linear", post="tanh"),
        IMAGE,
        (8, 8, 1, 1),
    ),
    "residual block": (residual_block, IMAGE, (8, 8, 3, 3), (8, 8, 3, 3), (8,), (8,)),
    "reflected block": (
        lambda x, w: fc.conv(y := ops.relu()(x), w, padding=1, padding_mode="reflect") + y,
        IMAGE,
        (8, 8, 3, 3),
    ),
    "strided and grouped": (
        lambda x, w, b, v: (
            fc.conv(y := np.tanh(x), w, b, stride=2, groups=4) + fc.conv(y, v, stride=2)[..., :2, :3]
        ),
        *(IMAGE, (8, 2, 3, 3), (8,), (8, 8, 1, 1)),
    ),
    "u-net": (u_net, (2, 3, 8, 8), (8, 3, 3, 3), (8, 8, 2, 2), (2, 16, 1, 1)),
    "attention": (attention, (2, 5, 8), (24, 8)),
    "shared weights": (steps, (5, 3, 4), (4, 4)),
    "lstm": (partial(recurrent, fc.lstm, lengths=[5, 2, 0]), (5, 3, 4), (24, 4), (24, 6), (24,), (2, 3, 6)),
    "gru": (partial(recurrent, fc.gru, batch_first=True), (3, 5, 4), (18, 4), (18, 6), (18,), (2, 3, 6)),
    "last state alone": (
        lambda *own: recurrent(fc.rnn, *own)[1][-1],
        (5, 3, 4),
        (6, 4),
        (6, 6),
        (6,),
        (2, 3, 6),
    ),
    "empty batch": (
        lambda x, w, b: (fc.conv(x, w, b).mean((2, 3)) @ w[:, :, 0, 0]).sum() + b,
        (0, 8, 6, 7),
        (8, 8, 3, 3),
        (8,),
    ),
    "empty sum": (lambda a, b, c: fc.linear(a, b, c), (3, 0), (4, 0), (4,)),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_differences(case, rng):
    function, *shapes = CASES[case]
    check_gradients(function, *(rng.standard_normal(shape) * 0.7 for shape in shapes))


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (ops.leaky_relu(-0.5), [[-2, 3]], [[-0.5, 1]]),
        (np.power, [[0, 0], [0, 2]], [[0, 0], [0, 0]]),
        (np.maximum, [[1, 2, 3], [2, 2, 2]], [[0, 0.5, 1], [1, 0.5, 0]]),
        (np.minimum, [[1, 2, 3], [2, 2, 2]], [[1, 0.5, 0], [0, 0.5, 1]]),
    ],
)
def test_gradients_at_ties_and_zeros_and_of_falling_slopes(function, arguments, expected):
    y, backward = fc.vjp(fc.Network(lambda *given: function(*given)), *np.array(arguments, float))
    np.testing.assert_array_equal(backward(np.ones_like(y)), expected)


@pytest.mark.parametrize(
    "arranged",
    [
        lambda a: np.asfortranarray(a),
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: a[::-1],
        lambda a: a.astype(">f8"),
        lambda a: np.broadcast_to(a[:1], a.shape),
    ],
)
@pytest.mark.parametrize("case", ["slices", "residual block", "batch statistics", "products", "gathers"])
def test_arguments_may_lie_in_any_way(case, arranged, rng):
    function, *shapes = CASES[case]
    check_gradients(function, *(arranged(rng.standard_normal(shape)) for shape in shapes))


@pytest.mark.parametrize(
    "case", ["batch norm and residual", "totals", "resize", "reshapes", "layer norm", "pools"]
)
def test_one_network_serves_many_sizes(case, rng):
    function, _, *shapes = CASES[case]
    network, others = fc.Network(function), [rng.standard_normal(shape) for shape in shapes]
    for shape in (2, 8, 18, 16), (2, 8, 18, 17), (3, 8, 16, 19), (1, 8, 6, 5), (2, 8, 18, 16):
        check_gradients(function, rng.standard_normal(shape), *others, network=network, step=1e-7)
