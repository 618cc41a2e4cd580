"""The solvers of each kind of problem."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._core.sizes import fixed, peeked
from fastconv._graph.graph import Node
from fastconv._graph.ops.reduce import REDUCTIONS
from fastconv._graph.values import Value
from fastconv._heuristics import size_classes
from fastconv._heuristics.elastic import elastic_conv, elastic_integer
from fastconv._heuristics.filters import polyphase, rows
from fastconv._heuristics.nn import elementwise, matmul, pool, reduce
from fastconv._solvers.bands import Banded
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.boxed import fill_with_bias
from fastconv._solvers.conv.dense import DenseChannels, DensePixels
from fastconv._solvers.conv.depthwise import DepthwiseChannels, DepthwiseWidth
from fastconv._solvers.conv.no_workspace import NoWorkspace
from fastconv._solvers.conv.scatter import DenseScatter
from fastconv._solvers.conv.winograd import Winograd
from fastconv._solvers.conv_grad.dense import Strips, Tiles
from fastconv._solvers.conv_grad.depthwise import DepthwiseChannelsWeights, DepthwiseWidthWeights
from fastconv._solvers.conv_grad.no_workspace import NoWorkspaceWeights
from fastconv._solvers.conv_grad.padding import PadGradient
from fastconv._solvers.conv_grad.partials import fill_with_zeros, is_spoiled
from fastconv._solvers.conv_grad.winograd import WinogradWeights
from fastconv._solvers.fft.solver import Fft
from fastconv._solvers.filters.order import BoxExtrema, RankHistogram, RankNetwork, WindowExtrema
from fastconv._solvers.filters.polyphase import Polyphase
from fastconv._solvers.filters.sums import RunningMeans, SeparableSums, WindowConvolution, WindowSums
from fastconv._solvers.int8.conv import Dense, Depthwise, OnDotProduct
from fastconv._solvers.int8.tables import fill_with_real_bias
from fastconv._solvers.int8.winograd import IntegerWinograd
from fastconv._solvers.nn.batch_norm import BatchStatistics
from fastconv._solvers.nn.elementwise import Pointwise
from fastconv._solvers.nn.matmul import Gemm, fill_with_column_bias
from fastconv._solvers.nn.moves import Counter, Gatherer, Padder
from fastconv._solvers.nn.pool import PoolBytes, PoolChannels, PoolGradient, PoolPieces, PoolWidth, fill_empty
from fastconv._solvers.nn.reduce import Lines, fill_with_identity
from fastconv._solvers.nn.resize import Resizer
from fastconv._solvers.nn.scatter import Scatterer
from fastconv._solvers.protocol import Solver
from fastconv._solvers.rnn.backward import ThroughTime
from fastconv._solvers.rnn.forward import Fused, Merged
from fastconv._solvers.rnn.operands import spread_lengths

#: A solver of some problem, config and blocks.
SomeSolver = Solver[Any, Any, Any]


class Family(NamedTuple):
    #: Of two with the same cost, the first wins.
    solvers: Sequence[SomeSolver]
    #: The problem that a problem's size class is planned for. By default each size is a class of its own.
    nominal: Callable[[Any], Any] = fixed
    #: Takes the solver's place where a node has nothing to sum. By default there is nothing to write either.
    lower_empty: Callable[[Node, Builder], None] = lambda node, program: None
    is_tunable: bool = False
    #: Adds the steps that set an int32 if a direct solver must redo the work of one that is not.
    is_spoiled: Callable[[Node, Builder], Value] | None = None
    #: Overwrites those of a search's random inputs that cannot take just any value.
    mend_samples: Callable[[Any, Sequence[Array | None]], None] = lambda problem, inputs: None
    #: In a network: the typical and the present problem of `_heuristics.elastic`, if any axis is elastic.
    elastic: Callable[[Any], tuple[Any, Any] | None] = lambda problem: None

    @property
    def methods(self) -> list[str]:
        return ["auto", "direct", *(solver.name for solver in self.solvers)]


_FORWARD: list[SomeSolver] = [DenseChannels(), DensePixels(), DenseScatter(), DepthwiseChannels()]
_FORWARD += [DepthwiseWidth(), Winograd(4), Winograd(2), Fft(), NoWorkspace()]
_FORWARD += [OnDotProduct(Dense("dense_bfloat16"))]
_INTEGER: list[SomeSolver] = [
    OnDotProduct(Dense("integer_dense")),
    OnDotProduct(Depthwise("integer_depthwise")),
]
_INTEGER += [OnDotProduct(IntegerWinograd("integer_winograd"))]
_TRANSPOSED = list(map(PadGradient, _FORWARD))
_WEIGHTS: list[SomeSolver] = [Strips(), Tiles(), DepthwiseChannelsWeights(), DepthwiseWidthWeights()]
_WEIGHTS += [Fft(), WinogradWeights(4), WinogradWeights(2), NoWorkspaceWeights()]
_RNN = Family([Merged(), Fused()], size_classes.nominal_rnn, is_tunable=True, mend_samples=spread_lengths)
_NORMS = ("softmax", "log_softmax", "layer_norm", "group_norm", "batch_norm")
_TRAINING_NORMS = ("batch_moments", "normalize", "normalize_gradient")
_MOVERS = (Padder(), Gatherer(), Counter(), Resizer(), Scatterer())
_POOLS: list[SomeSolver] = [PoolChannels(), PoolWidth(), PoolPieces(), PoolBytes()]
_FILTERS: list[SomeSolver] = [SeparableSums(), WindowSums(), RunningMeans(), BoxExtrema(), WindowExtrema()]
_FILTERS += [WindowConvolution()]

FAMILIES: dict[str, Family] = {
    "forward": Family(_FORWARD, size_classes.nominal_forward, fill_with_bias, True, elastic=elastic_conv),
    "transposed": Family(
        _TRANSPOSED, size_classes.nominal_transposed, fill_with_bias, True, elastic=elastic_conv
    ),
    "weights": Family(_WEIGHTS, size_classes.nominal_forward, fill_with_zeros, True, is_spoiled),
    "matmul": Family([Gemm()], matmul.nominal, fill_with_column_bias),
    **dict.fromkeys(
        REDUCTIONS, Family([Lines()], reduce.nominal, fill_with_identity, elastic=reduce.elastic)
    ),
    **dict.fromkeys(_NORMS, Family([Lines()], reduce.nominal, elastic=reduce.elastic)),
    **dict.fromkeys(_TRAINING_NORMS, Family([BatchStatistics()], reduce.nominal, elastic=reduce.elastic)),
    "pointwise": Family([Pointwise()], elementwise.nominal),
    **{solver.name: Family([solver], peeked) for solver in _MOVERS},
    "integer": Family(
        _INTEGER, size_classes.nominal_integer, fill_with_real_bias, True, elastic=elastic_integer
    ),
    "rnn": _RNN,
    "rnn_backward": _RNN._replace(solvers=[ThroughTime()]),
    **dict.fromkeys(("max_pool", "avg_pool"), Family(_POOLS, pool.nominal, fill_empty, elastic=pool.elastic)),
    "pool_winners": Family([PoolChannels(), PoolPieces()], pool.nominal),
    "max_pool_gradient": Family([PoolGradient()], pool.nominal),
    "avg_pool_gradient": Family([PoolGradient()], pool.nominal),
    **{solver.name: Family([solver], rows.nominal) for solver in _FILTERS},
    "window_ranks": Family([RankNetwork(), RankHistogram()], rows.nominal),
    "polyphase": Family([Polyphase()], polyphase.nominal),
    "chain": Family([Banded()]),
}


def checked_method(kind: str, method: object) -> str:
    return checks.choice("method", method, FAMILIES[kind].methods)
