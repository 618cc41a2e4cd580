"""Runs neighbouring layers band by band where that pays. Each keeps the solver and config it has alone."""

from itertools import pairwise
from typing import Any, NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.bands import Group, Member, RowWindow, Run, fused_groups
from fastconv._heuristics.threads import Schedule, burst_of, thread_balance
from fastconv._kernels.runtime.bands import BandedProgram
from fastconv._kernels.runtime.program import Program
from fastconv._solvers.conv.boxed import BoxedSolver
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Step

#: `FLOAT32` and `FLOAT64` of tensor.pxd.
_KINDS = {"float32": 0, "float64": 1}


class Link(NamedTuple):
    """One layer of a chain, as planned by itself."""

    problem: ConvProblem
    solver: Solver[Any, Any]
    config: Any
    #: Whether it sees the same axes, and asks for the same threads, as the layer before.
    follows: bool
    result_bytes: int

    @property
    def has_boxes(self) -> bool:
        return self.problem.kind == "forward" and isinstance(self.solver, BoxedSolver)

    def member(self, machine: Machine) -> Member:
        assert isinstance(self.solver, BoxedSolver)
        return Member(self.solver.tiling(self.problem, self.config, machine))


class ChainProblem(NamedTuple):
    links: tuple[Link, ...]
    kind: str = "chain"

    @property
    def dtype(self) -> str:
        return self.links[0].problem.dtype

    @property
    def flops(self) -> int:
        return sum(link.problem.flops for link in self.links)

    def __str__(self) -> str:
        return " | ".join(str(link.problem) for link in self.links)


class Layers(NamedTuple):
    """A chain's config: each layer's solver."""

    methods: tuple[str, ...]


class Fusion(NamedTuple):
    """The runs of layers that go band by band. The others run in turn."""

    fused: tuple[Group, ...]


def _joins(before: Link, link: Link) -> bool:
    """Whether the array between two layers can be a window of rows. Other padding reads rows far away."""
    source, reader = before.problem, link.problem
    return (
        link.follows
        and before.has_boxes
        and link.has_boxes
        and source.dtype == reader.dtype
        and source.y_order.is_contiguous
        and reader.x_order.is_contiguous
        and (source.y_order == reader.x_order or source.out_channels == 1)
        and reader.mode == "zeros"
    )


def _run_of(problem: ChainProblem, group: Group, machine: Machine) -> Run:
    return Run([link.member(machine) for link in problem.links[group.first : group.end]], machine)


class Banded(Solver[ChainProblem, Layers]):
    """It builds a `BandedProgram` for each fused group. Fusing is a matter of schedule: the bits stay."""

    name = "chain"

    def decline(self, problem: ChainProblem, machine: Machine) -> str | None:
        return None

    def default_config(self, problem: ChainProblem, machine: Machine) -> Layers:
        return Layers(tuple(link.solver.name for link in problem.links))

    def cost(self, problem: ChainProblem, config: Layers, machine: Machine) -> float:
        return sum(link.solver.cost(link.problem, link.config, machine) for link in problem.links)

    def schedule(self, problem: ChainProblem, config: Layers, machine: Machine) -> Schedule:
        links, groups = problem.links, []
        breaks = [0, *(i for i in range(1, len(links)) if not _joins(links[i - 1], links[i])), len(links)]
        for first, end in pairwise(breaks):
            if end - first > 1:
                found = fused_groups([link.member(machine) for link in links[first:end]], machine)
                groups += [Group(first + group.first, first + group.end, group.bands) for group in found]
        parts = [self._schedule_of(_run_of(problem, group, machine), group) for group in groups]
        for i, link in enumerate(links):
            if not any(group.first <= i < group.end for group in groups):
                parts.append(link.solver.schedule(link.problem, link.config, machine))
        workers, workspace = max(part.workers for part in parts), max(part.workspace_bytes for part in parts)
        balance = min(part.balance for part in parts)
        windowed = {i for group in groups for i in range(group.first, group.end - 1)}
        whole = [0, *(link.result_bytes for i, link in enumerate(links[:-1]) if i not in windowed), 0]
        between = max(map(sum, pairwise(whole)))
        return Schedule(workers, 0, workspace, 1, balance, Fusion(tuple(groups)), intermediate_bytes=between)

    def _schedule_of(self, run: Run, group: Group) -> Schedule:
        tasks = run.tasks(group.bands)
        workers = min(tasks, run.machine.threads)
        burst = burst_of(run.band_cycles(group.bands))
        return Schedule(workers, run.scratch_bytes(group.bands), 0, burst, thread_balance(tasks, workers))

    def build(self, problem: ChainProblem, config: Layers, target: Target) -> dict[Group, BandedProgram]:
        return {group: self._program(problem, group, target) for group in target.schedule.blocks.fused}

    def _program(self, problem: ChainProblem, group: Group, whole: Target) -> BandedProgram:
        links, bands = problem.links[group.first : group.end], group.bands
        run = _run_of(problem, group, whole.machine._replace(threads=whole.schedule.workers))
        schedule, dtype = self._schedule_of(run, group), links[0].problem.dtype
        target = whole._replace(
            dtype=dtype, schedule=schedule, team=whole.team if schedule.workers > 1 else 1
        )
        windows, window_bytes = run.windows(bands)
        steps, stages = [], []
        for link, member, box, window in zip(
            links, run.members, run.boxes(bands), [*windows, RowWindow()], strict=True
        ):
            assert isinstance(link.solver, BoxedSolver)
            tiling, layout = member.tiling, member.tiling.layout(box)
            kernel = link.solver.kernel(tiling, box, layout, target)
            steps.append(Step(kernel, layout.window, tiling.extent, tiling.unit))
            stages.append({"box": box, **window._asdict()})
        shape = {"axis": run.axis, "kind": _KINDS[dtype], "scratch": window_bytes, **bands._asdict()}
        return BandedProgram(Program(tuple(steps), (1,) * 5, False, target), shape, stages, run.tasks(bands))
