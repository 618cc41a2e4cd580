"""The NumPy in which losses and models are written: its values as NumPy gives them, and its gradients."""

import numpy as np
import pytest
from scipy import special
from support.gradients import check_gradients
from support.networks import assert_like

import fastconv as fc

TABLE = np.arange(20.0).reshape(4, 5)


def one_hot(x, labels):
    hot, other = np.zeros_like(x), np.zeros_like(x)
    hot[np.arange(len(x)), labels] = 1
    np.put_along_axis(other, labels[:, None, None], x[:, :1], 1)
    return hot * x, other


def scattered(x, labels):
    y = x * 2
    y[:, [0, 2, 0]] = x[:, 1:] * x[:, :3]
    y[labels % 2, :, 1] += x[0, :, 0]
    y[labels > 1] = 0
    y[:, TABLE > 12] = x[0, 0, 0]
    return y * y


def rows(x, labels):
    y = x + 1
    y[1], before = x[0] * 3, y.copy()
    y[1] = y[1] * y[0]
    y[:, 3] = y[:, 2] * 2
    y[..., 0] = x[0, :, 0]
    y[..., 4] = y[..., 0] * y[1, 0, 0]
    y[-1, 1] = 5
    y[0, ...] = 7
    return y * y, before


FUNCTIONS = [
    one_hot,
    scattered,
    rows,
    lambda x, labels: (x[np.arange(len(x)), labels], x[range(len(x)), :, labels], x[..., labels, -labels]),
    lambda x, labels: (x[labels[:, None] % 2, None, [0, 1], 2], x[0, :, labels], x[:, TABLE > 7], x[[], []]),
    lambda x, labels: (x[None, :, labels, ..., [1]], x[1, labels[0], labels], x[:, labels.astype("u8"), [2]]),
    lambda x, labels: (
        np.take_along_axis(x, labels[:, None, None], -1),
        np.take_along_axis(x, labels, None),
        np.take_along_axis(TABLE, labels[None], 1),
    ),
    lambda x, labels: (
        np.einsum("bij,bkj->bik", x, x),
        np.einsum("...j,ij", x, TABLE, optimize=True),
        np.einsum("bij,bij,b->bi", x, x, labels),
        np.einsum("bii", x[..., :4]),
        np.einsum("bij,bik->kbij", x, x),
        np.einsum("ij,ij", TABLE, x[0]),
    ),
    lambda x, _: (np.tensordot(x, TABLE), np.tensordot(x, x, (0, 0)), np.outer([1, 2], x), np.vdot(x, x)),
    lambda x, _: [
        np.linalg.norm(x, *own) for own in ((), (2, 1, True), (1, 0), (np.inf, 2), ("fro", (1, 2)))
    ],
    lambda x, labels: (
        x.cumsum(1),
        np.cumsum(x),
        labels.cumsum(),
        x.prod(1),
        np.prod(x, (0, 2), keepdims=True),
    ),
    lambda x, _: (np.sort(x, 1)[:, -2:], np.sort(x, None), x.argsort(), np.diff(x, 2, 1), x.round(1) * x),
    lambda x, _: (np.logaddexp.reduce(x, 2), special.log_expit(x), special.xlogy(x, x * x + 1)),
    lambda x, labels: (
        x.sum(1, where=x > 0),
        x.mean(where=TABLE > 3),
        np.average(x, 0, labels + 1),
        np.average(x, weights=x * x, keepdims=True),
    ),
    lambda x, _: (
        np.tile(x, 2),
        np.tile(x[0, 0], (x.shape[0], 1, 2)),
        np.roll(x, (1, -7), (0, 2)),
        np.roll(x, 3),
    ),
    lambda x, _: (np.hstack([x, x]), np.hstack([x.sum(), x[0, 0], 2]), np.vstack([x[0, 0], TABLE])),
    lambda x, _: (np.tril(x), np.triu(x, 1), np.tril(x[0, 0], -1), np.diag(x[0], 2), np.diag(x[0, 0], -1)),
    lambda x, _: (x.diagonal(-1, 2, 0), np.trace(x, 1), np.diag(x[0], 9)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_gradients(function, rng):
    net = fc.Network(function)
    for batch in 17, 18:
        x = rng.permutation(
            (np.arange(20 * batch) - 170.3) / 100
        )  # far from ties, and from steps of rounding
        check_gradients(function, x.reshape(batch, 4, 5), rng.integers(0, 4, batch), network=net)
    call = np.asfortranarray(rng.standard_normal((2, 4, 5), "f")), np.array([3, 0], np.int8)
    assert_like(net(*call), function(*call))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16])
def test_types_are_those_of_numpy(dtype):
    def function(a):
        products = np.einsum("ij,ij->i", a, a), np.einsum("ij->j", a), np.tensordot(a, a, 1), np.outer(a, a)
        totals = np.linalg.norm(a), a.cumsum(0), a.trace(), a.sum(where=a > 0), a.mean(0, where=a < 2)
        return products, totals, np.average(a, 0, a[0] + 1), np.diff(a), np.triu(a), np.diag(a[0]), np.sort(a)

    a = (np.arange(9).reshape(3, 3) % 4).astype(dtype)
    a[1] = 1
    assert_like(fc.Network(function)(a), function(a))


@pytest.mark.parametrize("label", [5, -6])
@pytest.mark.parametrize(
    "function", [lambda x, at: x[[0, 1], at], lambda x, at: np.take_along_axis(x[:2], at[:, None], 1)]
)
def test_a_label_out_of_range_never_reads_another_row(function, label):
    with pytest.raises(IndexError, match=f"index {label} is out of bounds"):
        fc.vjp(fc.Network(function), TABLE, np.array([0, label]))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError),
        (lambda x: x[[0], x[0]], IndexError),
        (lambda x: x[TABLE[:3] > 0], IndexError),
        (lambda x: np.einsum("ij->ik", x), ValueError),
        (lambda x: np.einsum("ij,jk", x), ValueError),
        (lambda x: np.tensordot(x, x, 1), ValueError),
        (lambda x: np.linalg.norm(x, 2), TypeError),
    ],
)
def test_bad_calls_are_refused(function, error):
    with pytest.raises(error):
        fc.Network(function)(TABLE)


def test_a_loop_that_fills_rows_keeps_a_tape_of_their_size(rng, monkeypatch):
    from fastconv._api.tracing import gradients

    def function(x, w):
        h = np.zeros_like(x)
        for t in range(1, len(x)):
            h[t] = np.tanh(h[t - 1] @ w + x[t])
        return h

    x, tapes, allocate = rng.standard_normal((30, 8, 16)), [], gradients.aligned_bytes
    monkeypatch.setattr(gradients, "aligned_bytes", lambda size: tapes.append(size) or allocate(size))
    check_gradients(function, x, rng.standard_normal((16, 16)) / 4)
    assert max(tapes) < 4 * x.nbytes
