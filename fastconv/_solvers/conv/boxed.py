"""The base of the solvers whose kernels compute y box by box. Each serves forward and transposed passes."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box, Layout, Partition, Tiling, fit_cache, partition, work_share
from fastconv._heuristics.threads import Schedule, burst_of
from fastconv._kernels.runtime.program import PostList, Program
from fastconv._solvers.conv import phases as pieces
from fastconv._solvers.conv.packing import Packer, Packs, Panels
from fastconv._solvers.nn.elementwise import program_within
from fastconv._solvers.protocol import Solver, Target
from fastconv._solvers.routine import Array, Kernel, Routine, Step

C = TypeVar("C")

#: For a call that does not keep its pack: starting to pack, and packing one weight.
PACK_START_CYCLES, PACK_CYCLES = 4000, 1.0


class _Split:
    """A pass's pieces, and what every solver asks about them."""

    def __init__(self, problem: ConvProblem) -> None:
        self.pieces = pieces.split(problem)
        #: The pieces' problems, the largest first.
        self.forwards = list(dict.fromkeys([piece.problem for piece in self.pieces]))
        alike: dict[Any, list[ConvProblem]] = {}
        for forward, _, _, _ in self.pieces:
            alike.setdefault(
                (forward.out_channels, forward.output, forward.kernel, forward.dilation), []
            ).append(forward)
        #: One for all that differ only in their padding, and their count.
        self.sorts = [(group[0], len(group)) for group in alike.values()]
        self.worths: dict[object, float] = {}
        if self.pieces:
            self.largest = self.pieces[0].problem
        else:
            ones = (1, 1, 1)
            self.largest = problem._replace(
                kind="forward", output=ones, kernel=ones, stride=ones, dilation=ones, pad=(0, 0, 0)
            )


_split = lru_cache(maxsize=8)(_Split)


class Boxes(NamedTuple):
    """How y is cut: the parts of each axis, and the largest box. Channels count in the kernel's units."""

    parts: tuple[int, ...]
    box: tuple[int, ...]


def boxed_schedule(tiling: Tiling, cut: Partition, scratch_bytes: int, steps: int = 1) -> Schedule:
    """Each task computes one box of each of `steps` pieces."""
    burst, boxes = burst_of(cut.box_cycles * steps), Boxes(cut.parts, cut.box)
    return Schedule(cut.workers, scratch_bytes, 0, burst, cut.balance, boxes, prod(tiling.most_parts()))


class BoxedSolver(Solver[ConvProblem, C]):
    """A subclass sees only forward problems: a transposed one comes to it as one per stride phase."""

    @abstractmethod
    def refuse(self, problem: ConvProblem, machine: Machine) -> str | None:
        """`decline`, for a forward problem. It does not depend on `pad`."""

    @abstractmethod
    def choose(self, problem: ConvProblem, machine: Machine) -> C:
        """`default_config`, for a forward problem."""

    @abstractmethod
    def vary(self, problem: ConvProblem, machine: Machine) -> Iterable[C]:
        """`configs`, for a forward problem."""

    @abstractmethod
    def tiling(self, problem: ConvProblem, config: C, machine: Machine) -> Tiling: ...

    @abstractmethod
    def panels(self, problem: ConvProblem, config: C, machine: Machine) -> Panels: ...

    @abstractmethod
    def kernel(self, tiling: Any, box: Box, layout: Layout, target: Target) -> Kernel:
        """The kernel for boxes up to `box`."""

    def least(self, problem: ConvProblem, machine: Machine) -> float:
        """`least_cost`, for a forward problem."""
        return 0.0

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        if problem.kind == "forward":
            return self.least(problem, machine)
        split = _split(problem)
        return self.least(split.largest, machine) * self._pieces_worth(split)

    def work(self, problem: ConvProblem) -> float:
        """A measure to which the times of a pass's pieces are proportional."""
        return problem.flops

    def _pieces_worth(self, split: _Split) -> float:
        """The time of all pieces over that of the largest."""
        if len(split.sorts) < 2:
            return len(split.pieces) or 1
        if self not in split.worths:
            works = [self.work(forward) * count for forward, count in split.sorts]
            split.worths[self] = sum(works) / (works[0] / split.sorts[0][1])
        return split.worths[self]

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.kind == "forward":
            return self.refuse(problem, machine)
        split = _split(problem)
        for forward, _ in split.sorts:
            if reason := self.refuse(forward, machine):
                return reason if len(split.pieces) == 1 else f"{reason} in a stride phase"
        return None

    def default_config(self, problem: ConvProblem, machine: Machine) -> C:
        return self.choose(largest_piece(problem), machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterable[C]:
        return self.vary(largest_piece(problem), machine)

    def cost(self, problem: ConvProblem, config: C, machine: Machine) -> float:
        largest = largest_piece(problem)
        tiling, cut = _fitted(self, largest, config, machine)
        cycles = cut.cycles * work_share(tiling, cut)
        if not problem.prepared:
            panels = self.panels(largest, config, machine)
            if panels.width > 1 or problem.kind == "transposed":
                cycles += PACK_START_CYCLES + panels.elements(largest) * PACK_CYCLES * (
                    1 if panels.width > 1 else 3
                )
        return cycles * self._pieces_worth(_split(problem)) if problem.kind != "forward" else cycles

    def schedule(self, problem: ConvProblem, config: C, machine: Machine) -> Schedule:
        split, start, threads = _split(problem), None, machine.threads
        if machine.workspace_limit == NO_LIMIT:  # the cut for one thread then serves any number
            machine = machine.alone()
            start = _fitted(self, split.largest, config, machine)[1]
        tilings = [tiling for _, tiling in _tilings(self, problem, config, machine).values()]
        steps = len(split.pieces) or 1
        cut = partition(tilings[0], steps, start, threads)
        scratch = max([tiling.scratch_bytes(tiling.box_of(cut.parts)) for tiling in tilings])
        return boxed_schedule(tilings[0], cut, scratch, steps)

    def build(self, problem: ConvProblem, config: C, target: Target) -> Routine:
        machine, parts, itemsize = target.machine, target.schedule.blocks.parts, problem.itemsize
        tilings, kernels = _tilings(self, problem, config, machine), {}
        for forward, (own, tiling) in tilings.items():
            box = tiling.box_of(parts)
            layout = tiling.layout(box)
            step = Step(self.kernel(tiling, box, layout, target), layout.window, tiling.extent, tiling.unit)
            kernels[forward] = step, self.panels(forward, own, machine)
        all_pieces = _split(problem).pieces
        packer = self.packer(problem, all_pieces, [kernels[piece.problem][1] for piece in all_pieces], target)
        steps = tuple(
            Step(*kernels[piece.problem][0][:4], piece.y_view, weights * itemsize, bias * itemsize)
            for piece, weights, bias in zip(all_pieces, packer.weights_at, packer.bias_at, strict=False)
        )
        program = Program(steps, parts, next(iter(tilings.values()))[1].channels_outer, target)
        return self.routine(problem, packer, program, target)

    def packer(
        self, problem: ConvProblem, parts: list[pieces.Phase], panels: list[Panels], target: Target
    ) -> Packer:
        return Packer(problem, parts, panels, target)

    def routine(self, problem: ConvProblem, packer: Packer, program: Program, target: Target) -> Routine:
        if pieces.has_gaps(problem):
            return GappedRoutine(packer, program, program_within(problem, True, target))
        return BoxedRoutine(packer, program)


@lru_cache(maxsize=16)
def _tiling(solver: BoxedSolver[Any], problem: ConvProblem, config: Any, machine: Machine) -> Tiling:
    return solver.tiling(problem, config, machine)


def _tilings(
    solver: BoxedSolver[C], problem: ConvProblem, config: C, machine: Machine
) -> dict[ConvProblem, tuple[C, Tiling]]:
    """A config serves the pieces that have the largest one's kernel and channels."""
    split, found = _split(problem), {}
    for forward in split.forwards or [split.largest]:
        alike = forward.kernel == split.largest.kernel and forward.out_channels == split.largest.out_channels
        own = config if alike else solver.choose(forward, machine)
        found[forward] = own, _tiling(solver, forward, own, machine)
    return found


@lru_cache(maxsize=8)
def _fitted(
    solver: BoxedSolver[Any], problem: ConvProblem, config: Any, machine: Machine
) -> tuple[Tiling, Partition]:
    """Costing a solver finds this cut, and scheduling it starts from it."""
    tiling = _tiling(solver, problem, config, machine)
    return tiling, fit_cache(tiling)


def largest_piece(problem: ConvProblem) -> ConvProblem:
    """The piece with most work. If no tap reaches any output, a stand-in with next to none."""
    return problem if problem.kind == "forward" else _split(problem).largest


class BoxedRoutine:
    writes_once = True

    def __init__(self, packer: Packs, program: Program) -> None:
        self.program, self.pack_key, self.pack, self.run = program, packer.key, packer.pack, program.run


class GappedRoutine:
    """Outputs that no tap reaches are the bias alone. All of y starts as that, which is one dense sweep."""

    writes_once = False

    def __init__(self, packer: Packer, program: Program, fill: Program) -> None:
        self.pack_key = ("gapped", packer.key)
        self._packer, self._program, self._fill = packer, program, fill

    def pack(self, w: Array, bias: Array | None) -> Any:
        return self._packer.pack(w, bias), (None, bias)

    def run(self, x: Array, y: Array, axes: bytes, packed: Any, post: PostList | None) -> None:
        self._fill.run(x, y, axes, packed[1], post)
        self._program.run(x, y, axes, packed[0], post)
