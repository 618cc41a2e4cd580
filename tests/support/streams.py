"""Feeds streams, and draws random networks that can be streamed."""

import numpy as np

import fastconv as fc
from support.closeness import assert_strictly_close


def streamed(runner, chunks, state=None, axis=-1, flush=False, **options):
    """The pieces joined along `axis`, and the last state."""
    pieces = []
    for i, chunk in enumerate(chunks):
        piece, state = runner.stream(chunk, state, flush=flush and i == len(chunks) - 1, **options)
        pieces.append(piece)
    return np.concatenate(pieces, axis), state


def chunks_of(x, rng, axis=-1, lengths=(0, 1, 1, 2, 3, 5, 8, 13, 40, 90)):
    ends = np.cumsum(rng.choice(lengths, x.shape[axis] + 1))
    return np.split(x, [*ends[ends < x.shape[axis]], *[x.shape[axis]] * rng.integers(2)], axis)


def lstm_weights(rng, inputs, hidden, gates=4, layers=1, dtype="f"):
    shapes = {}
    for i in range(layers):
        rows = gates * hidden
        shapes |= {f"weight_ih_l{i}": (rows, hidden if i else inputs), f"weight_hh_l{i}": (rows, hidden)}
        shapes |= {f"bias_ih_l{i}": (rows,), f"bias_hh_l{i}": (rows,)}
    return {key: (rng.standard_normal(shape) / hidden**0.5).astype(dtype) for key, shape in shapes.items()}


class RandomNetwork:
    """A function of (N, C, T). Each block keeps the channels, and those of `_LEVEL` the length too."""

    def __init__(self, seed, channels=(2, 4, 8, 12)):
        self.rng = rng = np.random.default_rng(seed)
        self.channels, self.dtype = self.pick(*channels), self.pick("f", "d")
        self.names = []
        self.blocks = [self.block(_LEVEL + _RESIZING, 0) for _ in range(rng.integers(1, 5))]

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def array(self, *shape):
        return (self.rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(self.dtype)

    def block(self, names, depth):
        name = self.pick(*(names if depth < 2 else [own for own in names if own not in _NESTING]))
        self.names.append(name)
        self.depth = depth
        return getattr(self, name)()

    def inner(self):
        return self.block(_LEVEL, self.depth + 1)

    def layer(self, kind, kernel, **options):
        c, groups = self.channels, self.pick(1, 1, 2, self.channels)
        post = self.pick(None, "tanh", "relu")
        return kind(self.array(c, c // groups, kernel), self.array(c), groups=groups, post=post, **options)

    def conv(self):
        kernel, dilation = self.number(1, 5), self.pick(1, 1, 2, 3, 33)
        reach = (kernel - 1) * dilation
        ahead, mode = self.pick(0, 0, min(reach, self.number(0, 3))), self.pick("zeros", "zeros", "replicate")
        return self.layer(
            fc.Conv, kernel, dilation=dilation, padding=(reach - ahead, ahead), padding_mode=mode
        )

    def explicit_pad(self):
        kernel, mode = self.number(2, 4), self.pick("constant", "constant", "edge")
        layer, ahead = self.layer(fc.Conv, kernel), self.number(0, 1)
        options = {"constant_values": self.pick(0, 0.5)} if mode == "constant" else {}
        between = self.pick(lambda x: x, np.tanh)
        return lambda x: layer(
            between(np.pad(x, [(0, 0), (0, 0), (kernel - 1 - ahead, ahead)], mode, **options))
        )

    def chomp(self):
        layer = self.layer(fc.Conv, (reach := self.number(1, 3)) + 1, padding=reach)
        return lambda x: layer(x)[..., :-reach]

    def shift(self):
        n = self.pick(1, 2, 70)
        return self.pick(
            lambda x: np.pad(x, [(0, 0), (0, 0), (n, 0)])[..., :-n],
            lambda x: np.pad(x, [(0, 0), (0, 0), (0, n)])[..., n:],
            lambda x: np.concatenate([np.ones((int(x.shape[0]), self.channels, n), x.dtype), x], 2)[..., :-n],
        )

    def level_pool(self):
        size = self.number(2, 4)
        options = {"stride": 1, "padding": self.pick("causal", "same")}
        if self.pick(True, False):
            return lambda x: fc.max_pool(x, size, **options)
        options["count_include_pad"] = self.pick(True, False)
        return lambda x: fc.avg_pool(x, size, **options)

    def norm(self):
        c = self.channels
        scale, shift = self.array(c), self.array(c)
        return self.pick(
            lambda x: fc.layer_norm(x.transpose(0, 2, 1), scale, shift, eps=0.1).transpose(0, 2, 1),
            lambda x: fc.batch_norm(x, shift, abs(scale) + 0.5, scale, shift),
            lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1),
            lambda x: fc.softmax(x, axis=1),
            lambda x: x * scale[:, None] + np.zeros_like(x),
        )

    def linear(self):
        c = self.channels
        w = self.array(c, c)
        return self.pick(
            lambda x: fc.linear(x.swapaxes(1, 2), w, w[0], post="tanh").swapaxes(1, 2),
            lambda x: w @ x,
            lambda x: (x.swapaxes(1, 2).reshape(-1, c) @ w).reshape(x.shape[0], -1, c).swapaxes(1, 2),
            lambda x: (x.transpose(2, 0, 1).reshape(-1, c) @ w).reshape(x.shape[2], -1, c).transpose(1, 2, 0),
        )

    def recurrent(self):
        kind, gates = self.pick((fc.LSTM, 4), (fc.GRU, 3), (fc.RNN, 1))
        weights = lstm_weights(self.rng, self.channels, self.channels, gates, self.number(1, 2), self.dtype)
        layer = kind(weights, batch_first=(first := self.pick(True, False)))
        if first:
            return lambda x: layer(x.swapaxes(1, 2))[0].swapaxes(1, 2)
        return lambda x: layer(x.transpose(2, 0, 1))[0].transpose(1, 2, 0)

    def residual(self):
        depth, first = self.depth, self.inner()
        self.depth, second = depth, self.conv()
        return self.pick(lambda x: second(first(x)) + x, lambda x: second(x, post=fc.ops.mul(first(x))))

    def gated(self):
        branch, c = self.inner(), self.channels

        def block(x):
            both = np.concatenate([x, branch(x)], 1)
            return np.tanh(both[:, ::2]) * both[:, c // 2 : c // 2 + c][:, ::-1]

        return block

    def hourglass(self):
        stride, inner = self.number(2, 3), self.inner()
        down = self.layer(fc.Conv, self.number(1, 5), stride=stride, padding="causal")
        up = self.upsample(stride)
        return lambda x: up(inner(down(x)))[..., : x.shape[2]] + x

    def padded_to_stride(self):
        stride = self.number(2, 4)
        down = self.layer(fc.Conv, 2 * stride, stride=stride, padding=(stride, 0))
        up = self.layer(fc.ConvTranspose, 2 * stride, stride=stride)
        return lambda x: up(down(np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % stride)])))[..., : x.shape[2]]

    def upsample(self, factor=None):
        factor, c = factor or self.number(2, 3), self.channels
        w = self.array(c * factor, c, 1)
        return self.pick(
            self.layer(fc.ConvTranspose, self.number(1, 6), stride=factor, padding="causal"),
            lambda x: fc.resize(x, scale=factor),
            lambda x: np.repeat(x, factor, 2),
            lambda x: (
                fc.conv(x, w).reshape(x.shape[0], c, factor, -1).swapaxes(2, 3).reshape(x.shape[0], c, -1)
            ),
        )

    def strided(self):
        padding = self.pick("valid", "causal", "full", (self.number(0, 7), self.number(0, 3)))
        return self.layer(fc.Conv, self.number(1, 5), stride=self.number(1, 3), padding=padding)

    def transposed(self):
        stride = self.number(1, 3)
        padding = self.pick("same", "valid", (self.number(0, 4), self.number(0, 4)))
        options = {"output_padding": self.number(0, stride - 1), "dilation": self.pick(1, 1, 2)}
        return self.layer(fc.ConvTranspose, self.number(1, 6), stride=stride, padding=padding, **options)

    def pool(self):
        size, function = self.number(2, 4), self.pick(fc.max_pool, fc.avg_pool)
        options = {
            "stride": self.number(1, 3),
            "padding": self.number(0, 1),
            "ceil_mode": self.pick(True, False),
        }
        return lambda x: function(x, size, **options)

    def crop(self):
        index = slice(self.number(0, 3), self.pick(None, -1, -3), self.pick(1, 1, 2))
        return self.pick(lambda x: x[..., index], lambda x: x[..., 2:] - x[..., :-2])


_NESTING = ["residual", "gated", "hourglass"]
_LEVEL = [*_NESTING, "conv", "explicit_pad", "chomp", "shift", "level_pool", "norm", "linear", "recurrent"]
_LEVEL += ["padded_to_stride"]
_RESIZING = ["upsample", "strided", "strided", "transposed", "pool", "crop"]


def check_random_network(seed, workers=None, **options):
    function = RandomNetwork(seed, **options)
    rng, net = function.rng, fc.Network(function, workers=workers)
    x = rng.standard_normal((function.pick(1, 1, 2, 3), function.channels, function.number(100, 180)))
    x = x.astype(function.dtype)
    expected, chunks = function(x), chunks_of(x, rng)
    y, _ = streamed(net, chunks, flush=True)
    note = f"seed {seed}: {function.names} on {[chunk.shape for chunk in chunks]}"
    tolerance = (2e-5 if function.dtype == "f" else 1e-12) * max(1, abs(expected).max())
    assert_strictly_close(y, expected, rtol=0, atol=tolerance, err_msg=note)
