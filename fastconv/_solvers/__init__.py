"""The algorithms, one to a file, and their registry."""

from typing import Any

from fastconv._solvers.chain import Banded
from fastconv._solvers.dense import DenseChannels, DensePixels
from fastconv._solvers.dense_weights import Strips, Tiles
from fastconv._solvers.depthwise import DepthwiseChannels, DepthwiseWidth
from fastconv._solvers.depthwise_weights import DepthwiseChannelsWeights, DepthwiseWidthWeights
from fastconv._solvers.fft import Fft
from fastconv._solvers.folding import Folding
from fastconv._solvers.narrow import BFLOAT16_DENSE, INTEGER_SOLVERS
from fastconv._solvers.plain import Plain, PlainWeights
from fastconv._solvers.pointwise import Pointwise
from fastconv._solvers.pool import PoolChannels, PoolGradient, PoolWidth
from fastconv._solvers.protocol import Solver
from fastconv._solvers.rnn import Fused, Merged
from fastconv._solvers.rnn_backward import ThroughTime
from fastconv._solvers.scatter import DenseScatter
from fastconv._solvers.winograd import Winograd, WinogradWeights

_FORWARD: tuple[Solver[Any, Any], ...] = (
    DenseChannels(),
    DensePixels(),
    DenseScatter(),
    DepthwiseChannels(),
    DepthwiseWidth(),
    Winograd(4),
    Winograd(2),
    Fft(),
    Plain(),
)

#: The solvers of each kind of problem. Of two with the same cost, the first wins.
REGISTRY: dict[str, tuple[Solver[Any, Any], ...]] = {
    "rnn": (Fused(), Merged()),
    "rnn_backward": (ThroughTime(),),
    "forward": (*_FORWARD, BFLOAT16_DENSE),
    "transposed": tuple(map(Folding, (*_FORWARD, BFLOAT16_DENSE))),
    "integer": INTEGER_SOLVERS,
    "weights": (
        Strips(),
        Tiles(),
        DepthwiseChannelsWeights(),
        DepthwiseWidthWeights(),
        Fft(),
        WinogradWeights(4),
        WinogradWeights(2),
        PlainWeights(),
    ),
    "max_pool": (PoolChannels(), PoolWidth()),
    "avg_pool": (PoolChannels(), PoolWidth()),
    "pool_winners": (PoolChannels(),),
    "max_pool_gradient": (PoolGradient(),),
    "avg_pool_gradient": (PoolGradient(),),
    "chain": (Banded(),),
    "pointwise": (Pointwise(),),
    "bias": (Pointwise(),),
}
