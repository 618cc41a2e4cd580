"""The algorithms, one to a file, and their registry."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from fastconv._solvers.protocol import Solver

Solvers = tuple[Solver[Any, Any], ...]


def _named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


def _made(*paths: str) -> Solvers:
    return tuple(_named(path)() for path in paths)


def _forward() -> Solvers:
    return (
        *_made("conv.dense.DenseChannels", "conv.dense.DensePixels", "conv.scatter.DenseScatter"),
        *_made("conv.depthwise.DepthwiseChannels", "conv.depthwise.DepthwiseWidth"),
        *map(_named("conv.winograd.Winograd"), (4, 2)),
        *_made("fft.solver.Fft", "conv.no_workspace.Plain"),
        _named("int8.conv.BFLOAT16_DENSE"),
    )


def _weights() -> Solvers:
    return (
        *_made("conv_grad.dense.Strips", "conv_grad.dense.Tiles"),
        *_made("conv_grad.depthwise.DepthwiseChannelsWeights", "conv_grad.depthwise.DepthwiseWidthWeights"),
        *_made("fft.solver.Fft"),
        *map(_named("conv.winograd.WinogradWeights"), (4, 2)),
        *_made("conv.no_workspace.PlainWeights"),
    )


_KINDS: dict[str, Callable[[], Solvers]] = {
    "forward": _forward,
    "transposed": lambda: tuple(map(_named("conv_grad.padding.PadGradient"), REGISTRY["forward"])),
    "weights": _weights,
    "integer": lambda: _named("int8.conv.INTEGER_SOLVERS"),
    "rnn": lambda: _made("rnn.forward.Fused", "rnn.forward.Merged"),
    "rnn_backward": lambda: _made("rnn.backward.ThroughTime"),
    "max_pool": lambda: _made("nn.pool.PoolChannels", "nn.pool.PoolWidth", "nn.pool.PoolPieces"),
    "avg_pool": lambda: _made("nn.pool.PoolChannels", "nn.pool.PoolWidth", "nn.pool.PoolPieces"),
    "pool_winners": lambda: _made("nn.pool.PoolChannels", "nn.pool.PoolPieces"),
    "max_pool_gradient": lambda: _made("nn.pool.PoolGradient"),
    "avg_pool_gradient": lambda: _made("nn.pool.PoolGradient"),
    "chain": lambda: _made("bands.Banded"),
    "pointwise": lambda: _made("nn.elementwise.Pointwise"),
    "bias": lambda: _made("nn.elementwise.Pointwise"),
}


class _Registry(dict[str, Solvers]):
    """A kind's solvers are imported when the first such problem is planned."""

    def __missing__(self, kind: str) -> Solvers:
        return self.setdefault(kind, _KINDS[kind]())


#: The solvers of each kind of problem. Of two with the same cost, the first wins.
REGISTRY: dict[str, Solvers] = _Registry()
