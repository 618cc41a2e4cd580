"""The algorithms, one to a file, and their registry."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from fastconv._solvers.protocol import Solver

Solvers = tuple[Solver[Any, Any], ...]


def _named(path: str) -> Any:
    module, _, name = path.partition(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


def _made(*paths: str) -> Solvers:
    return tuple(_named(path)() for path in paths)


def _forward() -> Solvers:
    return (
        *_made("dense.DenseChannels", "dense.DensePixels", "scatter.DenseScatter"),
        *_made("depthwise.DepthwiseChannels", "depthwise.DepthwiseWidth"),
        *map(_named("winograd.Winograd"), (4, 2)),
        *_made("fft.Fft", "plain.Plain"),
        _named("narrow.BFLOAT16_DENSE"),
    )


def _weights() -> Solvers:
    return (
        *_made("dense_weights.Strips", "dense_weights.Tiles"),
        *_made("depthwise_weights.DepthwiseChannelsWeights", "depthwise_weights.DepthwiseWidthWeights"),
        *_made("fft.Fft"),
        *map(_named("winograd.WinogradWeights"), (4, 2)),
        *_made("plain.PlainWeights"),
    )


_KINDS: dict[str, Callable[[], Solvers]] = {
    "forward": _forward,
    "transposed": lambda: tuple(map(_named("folding.Folding"), REGISTRY["forward"])),
    "weights": _weights,
    "integer": lambda: _named("narrow.INTEGER_SOLVERS"),
    "rnn": lambda: _made("rnn.Fused", "rnn.Merged"),
    "rnn_backward": lambda: _made("rnn_backward.ThroughTime"),
    "max_pool": lambda: _made("pool.PoolChannels", "pool.PoolWidth", "pool.PoolPieces"),
    "avg_pool": lambda: _made("pool.PoolChannels", "pool.PoolWidth", "pool.PoolPieces"),
    "pool_winners": lambda: _made("pool.PoolChannels", "pool.PoolPieces"),
    "max_pool_gradient": lambda: _made("pool.PoolGradient"),
    "avg_pool_gradient": lambda: _made("pool.PoolGradient"),
    "chain": lambda: _made("chain.Banded"),
    "pointwise": lambda: _made("pointwise.Pointwise"),
    "bias": lambda: _made("pointwise.Pointwise"),
}


class _Registry(dict[str, Solvers]):
    """A kind's solvers are imported when the first such problem is planned."""

    def __missing__(self, kind: str) -> Solvers:
        return self.setdefault(kind, _KINDS[kind]())


#: The solvers of each kind of problem. Of two with the same cost, the first wins.
REGISTRY: dict[str, Solvers] = _Registry()
