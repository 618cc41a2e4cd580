"""Runs neighbouring layers band by band where that pays. Each keeps the solver and config it has alone."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple, cast

from fastconv._core.machine import Machine
from fastconv._core.pool import PoolProblem
from fastconv._core.problem import BATCH, DEPTH, ConvProblem, Problem
from fastconv._core.sizes import lesser
from fastconv._graph.graph import Inferred, Node
from fastconv._graph.values import Memory, TensorSpec
from fastconv._heuristics.bands import MOST_LAYERS, BandLayer, BandRun, Group, RowWindow, fused_groups
from fastconv._heuristics.elastic import Stretch, hold_schedule, stretch
from fastconv._heuristics.threads import Schedule, ceil_div, thread_balance
from fastconv._kernels.runtime import bands
from fastconv._kernels.runtime.partition import args_of
from fastconv._solvers import arena
from fastconv._solvers.boxes import BandSolver
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned, Solver

_PROGRESS_BYTES = bands.progress_bytes(MOST_LAYERS)


class InBands(NamedTuple):
    """The op of several nodes, each of which reads the result of the one before."""

    nodes: Sequence[Node]
    workers: object
    method: object = "auto"

    def infer(self, inputs: Sequence[TensorSpec | None], out: TensorSpec | None) -> Inferred:
        raise TypeError("a pass makes this op, of nodes that are inferred already")


def geometry_of(problem: Problem) -> ConvProblem:
    return problem.depthwise if isinstance(problem, PoolProblem) else cast(ConvProblem, problem)


class Link(NamedTuple):
    """One layer of a chain, as planned by itself."""

    problem: Problem  #: the one that is planned for
    method: str
    boxed: BandSolver | None  #: its solver, if it has a box kernel
    config: object
    schedule: Schedule[None]
    follows: bool  #: whether it sees the same axes, and asks for the same threads, as the layer before
    #: Only for `explain`: the problem and the result's bytes at the sizes of the moment.
    shown: Problem
    result_bytes: int

    def joins(self, before: "Link") -> bool:
        """Whether the array between the two can be a window of rows. Other padding reads rows far away."""
        if not (self.follows and before.boxed and self.boxed):
            return False
        source, reader = geometry_of(before.problem), geometry_of(self.problem)
        return (
            source.dtype == reader.dtype
            and source.y_order.is_contiguous
            and reader.x_order.is_contiguous
            and (source.y_order == reader.x_order or source.out_channels == 1)
            and reader.mode == "zeros"
        )


class ChainProblem(NamedTuple):
    links: tuple[Link, ...]
    fused: tuple[Group, ...]
    kind: str = "chain"

    @property
    def dtype(self) -> str:
        return self.links[0].problem.dtype

    @property
    def flops(self) -> int:
        return sum(link.shown.flops for link in self.links)

    def __str__(self) -> str:
        return " | ".join(str(link.shown) for link in self.links)


class Layers(NamedTuple):
    """A chain's config: each layer's solver."""

    methods: tuple[str, ...]


class Fusion(NamedTuple):
    """The runs of layers that go band by band. The others run in turn."""

    fused: tuple[Group, ...]


def _members(links: Sequence[Link], machine: Machine) -> list[BandLayer]:
    tilings = (link.boxed and link.boxed.band_tiling(link.problem, link.config, machine) for link in links)
    return [BandLayer(tiling) for tiling in tilings if tiling]


def groups_of(links: Sequence[Link], machine: Machine) -> Iterator[Group]:
    """The runs that are worth fusing."""
    breaks = [0, *(i for i in range(1, len(links)) if not links[i].joins(links[i - 1])), len(links)]
    for first, end in pairwise(breaks):
        if end - first > 1:
            for group in fused_groups(_members(links[first:end], machine), machine, _PROGRESS_BYTES):
                yield Group(first + group.first, first + group.end, group.bands)


class Banded(Solver[ChainProblem, Layers, Fusion]):
    """It describes any chain, and lowers one that is fused whole. Fusing changes no bit."""

    name = "chain"

    def configs(self, problem: ChainProblem, machine: Machine) -> Iterator[Layers]:
        yield Layers(tuple(link.method for link in problem.links))

    def cost(self, problem: ChainProblem, config: Layers, machine: Machine) -> float:
        return problem.flops / (2 * machine.lanes(4))

    def schedule(self, problem: ChainProblem, config: Layers, machine: Machine) -> Schedule[Fusion]:
        parts = {i: link.schedule for i, link in enumerate(problem.links)}
        for first, end, cut in problem.fused:
            run = BandRun(_members(problem.links[first:end], machine), machine, _PROGRESS_BYTES)
            workers = min(run.tasks(cut), machine.threads)
            parts = {i: part for i, part in parts.items() if not first <= i < end}
            balance = thread_balance(run.tasks(cut), workers)
            parts[end - 1] = Schedule(None, workers, run.scratch_bytes(cut), 0, balance)
        whole = [Memory(problem.links[i].result_bytes) for i in sorted(parts)[:-1]]
        return Schedule(
            Fusion(problem.fused),
            max(part.workers for part in parts.values()),
            0,
            max(part.workspace_bytes for part in parts.values()),
            min(part.balance for part in parts.values()),
            intermediate_bytes=arena.place({memory: (i, i + 1) for i, memory in enumerate(whole)})[1],
        )

    def lower(self, node: Node, plan: Planned[ChainProblem, Layers, Fusion], program: Builder) -> None:
        nodes, links, ((_, _, cut),) = cast(InBands, node.op).nodes, plan.problem.links, plan.problem.fused
        run = BandRun(_members(links, program.machine), program.machine, _PROGRESS_BYTES)
        actual, count = [geometry_of(own.problem) for own in nodes], ceil_div(run.height, cut.rows)
        solvers = [cast(BandSolver, link.boxed) for link in links]
        extents = [solver.elastic_extents(own.problem) for solver, own in zip(solvers, nodes, strict=True)]
        boxes, units = run.boxes(cut), ceil_div(actual[-1].output[run.axis - DEPTH], run.unit)
        if spatial := {axis: size for axis, size in extents[-1].items() if axis != BATCH}:
            # Bands keep their pixels, however long the rows become.
            pixels = prod(run.members[-1].tiling.extent[axis] for axis in spatial)
            threads = plan.schedule.workers // gcd(plan.schedule.workers, ceil_div(run.batch, cut.images))
            (count,), _ = stretch([count], [pixels], {0: prod(spatial.values())}, threads)
            cut = cut._replace(rows=ceil_div(units, count) * run.unit)
        if extents[-1]:
            hold_schedule(actual[-1].flops, "forward", None)
        (windows, window_bytes), layers, scratch = run.windows(cut, actual), [], 0
        for i, (own, link, solver) in enumerate(zip(nodes, links, solvers, strict=True)):
            tiling = run.members[i].tiling.unbound(extents[i])
            longest = {axis: boxes[i][axis] * 3 // 2 for axis in extents[i] if axis != BATCH}
            box = Stretch([], longest).box(boxes[i], tiling.unit)
            section, operands = solver.band_layer(own, link.problem, link.config, tiling, box, program)
            x, y = operands.x if own is nodes[0] else None, operands.y if own is nodes[-1] else None
            layers.append((section, operands._replace(x=x, y=y), box, [*windows, RowWindow()][i]))
            scratch = max(scratch, tiling.scratch_bytes(box))
        count = lesser(count, units)
        signatures = program.temporary(bands.SIGNATURE_BYTES)
        program.step(bands.clearing(), [signatures])
        program.step(
            bands.banded(layers, run.axis, nodes[0].outputs[0].dtype, cut.images, count, window_bytes),
            [signatures, *(arg for layer in layers for arg in args_of(layer[1]))],
            count * ceil_div(actual[-1].batch, cut.images),
            workers=plan.schedule.workers,
            scratch_bytes=window_bytes + scratch,
            elementwise=operands.elementwise,
        )
