"""Lowers a box kernel to a step."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Protocol

from fastconv._core.machine import Machine
from fastconv._core.problem import BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH
from fastconv._graph.graph import Node
from fastconv._graph.post import Post
from fastconv._graph.values import Value
from fastconv._heuristics.boxes import Box, Tiling
from fastconv._heuristics.elastic import Extents
from fastconv._heuristics.staging import Window
from fastconv._kernels.runtime.partition import BoxKernel, args_of, partitioned
from fastconv._solvers.builder import Builder


class View(NamedTuple):
    """Axis i starts at ``origin[i]``, and walks ``scale[i]`` cells at a time along axis ``along[i]``."""

    origin: Sequence[int] = (0, 0, 0, 0, 0)
    scale: Sequence[int] = (1, 1, 1, 1, 1)
    along: Sequence[int] = (BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH)


class Section(NamedTuple):
    """One kernel over one view of y. Its extent, and its window's sizes and padding, follow the call's."""

    kernel: BoxKernel
    window: Window | None
    extent: Sequence[int]
    unit: Sequence[int]
    y_view: View = View()
    weights_offset: int = 0  #: in bytes
    bias_offset: int = 0


class Operands(NamedTuple):
    """What a box kernel reads and writes. `x`, `y` and the operands of `post` have the five axes."""

    x: Value | None
    y: Value | None
    weights: Value | None = None
    bias: Value | None = None
    post: Post = ()
    own: Sequence[Value | None] = ()  #: any more that the kernel takes

    @property
    def elementwise(self) -> list[Value]:
        return [step.operand for step in self.post if step.operand is not None and not step.per_channel]


def box_step(
    program: Builder,
    sections: Sequence[Section],
    operands: Operands,
    parts: Sequence[int],
    channels_outer: bool,
    workers: int,
    scratch_bytes: int,
    elementwise: Sequence[Value] = (),
) -> None:
    """Cut each axis of the sections into `parts`. A task computes one part of every section."""
    program.step(
        partitioned(sections, operands, parts, prod(parts), channels_outer),
        args_of(operands),
        prod(parts),
        workers=workers,
        scratch_bytes=scratch_bytes,
        elementwise=[*operands.elementwise, *elementwise],
    )


class BandSolver(Protocol):
    """A solver whose one box kernel can also run on bands of rows, between other such kernels."""

    def band_tiling(self, problem: Any, config: Any, machine: Machine) -> Tiling: ...

    def elastic_extents(self, problem: Any) -> Extents: ...

    def band_layer(
        self, node: Node, problem: Any, config: Any, tiling: Any, box: Box, program: Builder
    ) -> tuple[Section, Operands]:
        """For boxes up to `box`, of the node's own problem. `problem` is the one that was planned."""
