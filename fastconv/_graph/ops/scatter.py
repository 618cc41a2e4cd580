"""The adjoint of gathering or resizing along one axis."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from fastconv._core.problem import MoveProblem
from fastconv._graph.graph import Inferred
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.resize import Resize
from fastconv._graph.values import TensorSpec


class ScatterAdd(NamedTuple):
    """Its inputs are dy and, unless it undoes a resize, an int64 index for each cell of dy's axis.

    Each of the `size` cells along the axis of its result sums those of dy that were read from it.
    """

    axis: int
    size: int
    real: str
    resize: Resize | None = None  #: with the one line of this axis
    workers: object = None
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        dy = cast(TensorSpec, inputs[0])
        shape = (*dy.shape[: self.axis], self.size, *dy.shape[self.axis + 1 :])
        dx = TensorSpec.dense(shape, np.dtype(self.real), slowest_first(dy))
        problem = MoveProblem("scatter_add", prod(shape) + prod(dy.shape) or 1, self.real)
        return Inferred((dx,), problem, b"", dx.is_empty)
