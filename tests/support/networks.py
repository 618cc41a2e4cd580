"""Compares a `Network` with its function, and draws random functions."""

import re

import numpy as np
from scipy.special import erf

import fastconv as fc


def assert_like(actual, expected, tolerance=None):
    """The same tree, shapes and types, and the same values but for rounding."""
    if isinstance(expected, dict):
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        assert_like(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, tuple | list):
        assert (type(actual), len(actual)) == (type(expected), len(expected))
        for pair in zip(actual, expected, strict=True):
            assert_like(*pair, tolerance)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.flags.c_contiguous
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
            return
        tolerance = tolerance or {2: 1e-2, 4: 1e-4, 8: 1e-10}[expected.dtype.itemsize]
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * float(scale))
    else:
        assert (type(actual), actual) == (type(expected), expected)


def steps_of(function, *arguments):
    """Each node's op and what it fuses, as one string, once the network has given the function's results."""
    net = fc.Network(function)
    with np.errstate(all="ignore"):
        assert_like(net(*arguments), function(*arguments))
    steps = [" ".join([step.op.split()[0], *step.fused]) for step in fc.explain(net, *arguments).steps]
    return [re.sub(r" (\d\S*|groups|stride)", "", part) for step in steps for part in step.split(" | ")]


def layer_norm(x, axis, eps=1e-2):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis, keepdims=True) + eps)


_UNARY = [
    lambda x: np.maximum(x, 0),
    lambda x: np.clip(x, -1, 2),
    np.tanh,
    np.negative,
    np.abs,
    np.arctan,
    lambda x: 1 - x,
    lambda x: x * 0.75 + 0.25,
    lambda x: x / x.shape[2],
    lambda x: x * 0.5 * (1 + erf(x / 2**0.5)),
    lambda x: x * (1 + erf(x / 1.5)) * 0.5,
    lambda x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: np.clip(x + 3, 0, 6) / 6,
    lambda x: x / (1 + np.exp(-x)),
    lambda x: np.where(x > 0, x, 0.1 * x),
    lambda x: x - x.mean((2, 3), keepdims=True),
    lambda x: x * fc.ops.sigmoid()(x.max((2, 3), keepdims=True)),
    lambda x: layer_norm(x, 1),
    lambda x: layer_norm(x, -1),
    lambda x: fc.softmax(x, 1),
    lambda x: fc.group_norm(x, 1, eps=1e-2),
    lambda x: fc.max_pool(x, 3, stride=1, padding=1),
    lambda x: fc.resize(fc.avg_pool(x, 2, ceil_mode=True), x.shape[2:]),
    lambda x: x[:, ::-1],
    lambda x: x[..., ::-1],
    lambda x: x.copy(),
    lambda x: x[:, : (x.shape[1] + 1) // 2],
    lambda x: np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], "edge")[:, :, :-1, 2:],
    lambda x: np.tanh(x.reshape(*x.shape[:2], -1)).reshape(x.shape),
    lambda x: (x.transpose(0, 3, 2, 1) + 1).transpose(0, 3, 2, 1),
    lambda x: x.reshape(x.shape[0], -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape),
    lambda x: np.stack([x, -x], 1).reshape(x.shape[0], -1, *x.shape[2:])[:, :24],
]
_BINARY = [np.add, np.add, np.subtract, np.multiply, np.maximum, lambda a, b: a / (1 + b * b)]


class RandomFunction:
    """Of an (N, C, H, W) array. Each step is continuous, and keeps N, H and W."""

    def __init__(self, seed, dtype, channels):
        self.rng, self.dtype, self.steps = np.random.default_rng(seed), dtype, []
        self.values = [np.ones((1, channels, 5, 5), dtype)]
        for _ in range(self.rng.integers(2, 16)):
            self.steps.append(self._step())
            self.values.append(self._apply(self.steps[-1], self.values))
        self.results = [len(self.steps), *self.rng.integers(len(self.values), size=self.rng.integers(3))]

    @staticmethod
    def _apply(step, values):
        return step[0](*(values[i] for i in step[1:]))

    def __call__(self, x):
        values = [x]
        for step in self.steps:
            values.append(self._apply(step, values))
        return [values[i] for i in self.results]

    def _normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def _pick(self, items):
        return items[self.rng.integers(len(items))]

    def _step(self):
        rng, count = self.rng, len(self.values)
        i = count - 1 if rng.random() < 0.7 else rng.integers(count)
        channels, kind = self.values[i].shape[1], rng.random()
        if kind < 0.3:
            return self._convolution(channels), i
        if kind < 0.45:
            return self._affine(channels), i
        if kind < 0.62:
            fitting = [j for j, value in enumerate(self.values) if value.shape[1] in (1, channels)]
            return self._pick(_BINARY), *rng.permutation([i, self._pick(fitting)])
        if kind < 0.72 and channels < 40:
            return lambda *parts: np.concatenate(parts, 1), i, *rng.integers(count, size=rng.integers(1, 3))
        return self._pick(_UNARY), i

    def _affine(self, channels):
        vectors = [self._normal(channels) for _ in range(4)]
        column, ufunc = vectors[0][:, None, None], self._pick([np.add, np.subtract, np.multiply])
        return self._pick(
            [
                lambda x: fc.batch_norm(x, vectors[0], 0.5 + vectors[1] ** 2, *vectors[2:]),
                fc.ops.linear(*vectors[:2]),
                lambda x: ufunc(x, column),
                lambda x: ufunc(column, x),
                lambda x: x / (1 + column**2),
                lambda x: x + np.linspace(0, 1, x.shape[3], dtype=x.dtype),
            ]
        )

    def _convolution(self, channels):
        groups, taps = self._pick([1, 1, channels]), self._pick([1, 3])
        outputs = self._pick([1, 3, 8, 16, 20, channels]) if groups == 1 else channels
        w = self._normal(outputs, channels // groups, taps, taps) / (taps * (channels / groups) ** 0.5)
        bias, post = self._pick([None, self._normal(outputs)]), self._pick([None, None, "relu"])
        pads, mode = (
            [(0, 0)] * 2 + [(taps // 2,) * 2] * 2,
            self._pick(["constant", "edge", "reflect", "wrap"]),
        )
        turned, matrix = (
            w.swapaxes(0, 1) if groups == 1 else w,
            self._normal(channels, outputs) / channels**0.5,
        )
        return self._pick(
            [
                fc.Conv(w, bias, padding="same", groups=groups, post=post),
                lambda x: fc.conv(x, w, bias, padding=taps // 2, groups=groups, post=post),
                lambda x: fc.conv(np.pad(x, pads, mode), w, bias, groups=groups),
                lambda x: fc.conv_transpose(x, turned, bias, padding=taps // 2, groups=groups),
                lambda x: np.moveaxis(np.moveaxis(x, 1, -1) @ matrix, -1, 1),
            ]
        )
