"""Batch norm with the batch's own statistics, and its gradient."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

from numpy.typing import DTypeLike

from fastconv._core.dtypes import FLOAT64, arithmetic_type, common_type
from fastconv._graph.graph import Inferred
from fastconv._graph.ops.norm import check_per_channel, infer_norm
from fastconv._graph.ops.reduce import channel_at, problem_over
from fastconv._graph.values import TensorSpec


def _others(x: TensorSpec, channel: int) -> list[int]:
    return [i for i in range(x.ndim) if i != channel]


class BatchMoments(NamedTuple):
    """Its input is x. Its output has three rows: the mean, the unbiased variance, and 1 / sqrt(var + eps)."""

    channel_axis: int
    eps: float
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x = cast(TensorSpec, inputs[0])
        others = _others(x, self.channel_axis)
        if prod(x.shape[i] for i in others) == 1:
            raise ValueError(
                f"training needs more than one value for each channel, but x has shape {x.shape}"
            )
        problem = problem_over("batch_moments", x, others, arithmetic_type(common_type(x.dtype)))
        moments = TensorSpec.dense((3, x.shape[self.channel_axis]), FLOAT64)
        return Inferred((moments,), problem, channel_at(1, 2), x.is_empty)


class Normalize(NamedTuple):
    """Its inputs are x, the `BatchMoments` of x, and per channel a weight and a bias."""

    channel_axis: int
    dtype: DTypeLike | None = None
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, channel = cast(TensorSpec, inputs[0]), self.channel_axis
        check_per_channel(x, channel, weight=inputs[2], bias=inputs[3])
        return infer_norm("normalize", x, _others(x, channel), channel, self.dtype, out)


class NormalizeBackward(NamedTuple):
    """Its inputs are those of `Normalize`, dy, and the bounds of any clip between the two.

    Its outputs are the gradients of x, also by way of the moments, and of the weight and the bias.
    """

    channel_axis: int
    real: str
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        x, channel = cast(TensorSpec, inputs[0]), self.channel_axis
        (dx,), *rest = infer_norm("normalize_gradient", x, _others(x, channel), channel, self.real, None)
        vector = TensorSpec.dense((x.shape[channel],), dx.dtype)
        return Inferred((dx, vector, vector), *rest)  # type: ignore[arg-type]
