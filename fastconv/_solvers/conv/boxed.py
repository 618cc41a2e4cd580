"""The base of the solvers whose kernels compute y box by box, and what extends them to transposed passes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar, cast

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.problem import CHANNEL, ConvProblem, triple
from fastconv._graph.graph import Node
from fastconv._graph.post import on_axes
from fastconv._graph.values import Value
from fastconv._heuristics import costs
from fastconv._heuristics.boxes import Box, Boxes, ScratchLayout, Tiling, cycles_alone, partition, schedule_of
from fastconv._heuristics.conv.packing import packing_cycles
from fastconv._heuristics.elastic import Extents, elastic_extents, stretch
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._kernels.runtime.partition import BoxKernel
from fastconv._solvers.boxes import Operands, Section, box_step
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.packing import Packed, Panels, PhasePanels, pack_panels
from fastconv._solvers.conv.phases import Phase, has_gaps, split
from fastconv._solvers.nn.elementwise import sweep
from fastconv._solvers.protocol import C, Planned, Solver

#: The fields of a kernel's struct of constants.
Params = dict[str, object]
T = TypeVar("T", bound=Tiling)


class _Split(NamedTuple):
    """A pass's phases, and what every solver asks about them."""

    phases: list[Phase]
    #: The phase with most work. If no tap reaches any output, a stand-in with next to none.
    largest: ConvProblem
    #: One for all phases that differ only in their padding, and their count.
    sorts: list[tuple[ConvProblem, int]]


@lru_cache(maxsize=8)
def _split(problem: ConvProblem) -> _Split:
    phases, ones = split(problem), (1, 1, 1)
    alike: dict[object, list[ConvProblem]] = {}
    for own, _, _, _ in phases:
        alike.setdefault((own.out_channels, own.output, own.kernel, own.dilation), []).append(own)
    idle = problem._replace(kind="forward", output=ones, kernel=ones, stride=ones, dilation=ones)
    largest = phases[0].problem if phases else idle._replace(pad=(0, 0, 0))
    return _Split(phases, largest, [(same[0], len(same)) for same in alike.values()])


def fields_of(record: object, *names: str) -> Params:
    return {name: getattr(record, name) for name in names}


def conv_of(node: Node) -> ConvProblem:
    """The node's own problem, whose sizes follow the call's."""
    return cast(ConvProblem, getattr(node.problem, "conv", node.problem))


def operands_of(node: Node, packed: Packed) -> Operands:
    x, y = node.input(0).on_axes(node.axes), node.outputs[0].on_axes(node.axes)
    return Operands(x, y, packed.weights, packed.bias, on_axes(node.post, node.axes), packed.own)


def fill_with_bias(node: Node, program: Builder) -> None:
    """Set every output to what it is if no product reaches it."""
    bias, y = node.inputs[2], node.outputs[0].on_axes(node.axes)
    x = Value.number(0) if bias is None else bias.on_axes(bytes([CHANNEL]))
    if not node.outputs[0].spec.is_empty:
        sweep(program, x, y, node.problem.dtype, on_axes(node.post, node.axes))


class BoxedSolver(Solver[ConvProblem, C, Boxes], Generic[C, T]):
    """A subclass sees only forward problems: a transposed one is one for each stride phase.

    A task runs all phases of its box, which share their input.
    """

    tiling: Callable[[ConvProblem, C, Machine], T]
    #: The kernel's module and the function there that makes it; and the names of its buffers in scratch.
    entry: tuple[str, str]
    buffers: tuple[str, ...] = ("staged", "sums", "tables")

    @abstractmethod
    def phase_configs(self, problem: ConvProblem, machine: Machine) -> Iterator[C]: ...

    @abstractmethod
    def params(self, tiling: T, box: Box, layout: ScratchLayout) -> Params:
        """The kernel's constants for boxes up to `box`, but for its buffers."""

    def panels(self, problem: ConvProblem, config: C, machine: Machine) -> Panels:
        return Panels(1, problem.out_channels)

    def kernel(self, tiling: T, params: Params, program: Builder) -> BoxKernel:
        module, function = self.entry
        return cast(BoxKernel, getattr(program.module(module, tiling.problem.dtype), function)(params))

    def why_not_phase(self, problem: ConvProblem, machine: Machine) -> str | None:
        """`why_not`, for a forward problem. It may not depend on the padding."""
        return None

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        phases, largest, sorts = _split(problem)
        reason = self.why_not_largest(largest)
        for own in [largest, *(own for own, _ in sorts[1:])]:
            reason = reason or self.why_not_phase(own, machine)
        return f"{reason} in a stride phase" if reason and len(phases) > 1 else reason

    def why_not_largest(self, problem: ConvProblem) -> str | None:
        """What more is asked of the phase with most work."""
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[C]:
        return self.phase_configs(_split(problem).largest, machine)

    def work(self, problem: ConvProblem) -> float:
        """A measure to which the times of a pass's phases are proportional."""
        return problem.flops

    def phase_cost(self, problem: ConvProblem, config: C, machine: Machine, is_gathered: bool) -> float:
        """`cost`, for a forward problem. The weights of a stride phase must be gathered in any layout."""
        cycles = cycles_alone(self.tiling(problem, config, machine))
        panels = self.panels(problem, config, machine)
        if problem.prepared or (panels.width == 1 and not is_gathered):
            return cycles
        factor = 1 if panels.width > 1 else costs.PACK_GATHER_FACTOR
        return cycles + packing_cycles(panels.elements(problem) * factor)

    def cost(self, problem: ConvProblem, config: C, machine: Machine) -> float:
        _, largest, sorts = _split(problem)
        phases = sum(self.work(own) * count for own, count in sorts) / self.work(largest) or 1
        return phases * self.phase_cost(largest, config, machine, problem.kind == "transposed")

    def _configs(self, problem: ConvProblem, config: C, machine: Machine) -> dict[ConvProblem, C]:
        """Of each phase, the largest first. `config` serves those with that one's kernel and channels."""
        phases, largest, _ = _split(problem)
        configs = dict.fromkeys([largest, *(phase.problem for phase in phases)], config)
        for own in configs:
            if (own.kernel, own.out_channels) != (largest.kernel, largest.out_channels):
                configs[own] = next(self.phase_configs(own, machine))
        return configs

    def schedule(self, problem: ConvProblem, config: C, machine: Machine) -> Schedule[Boxes]:
        threads = machine.threads
        if machine.workspace_limit == NO_LIMIT:  # the cut for one thread then serves any number
            machine = machine.alone()
        tilings = [self.tiling(*own, machine) for own in self._configs(problem, config, machine).items()]
        cut = partition(tilings[0], len(_split(problem).phases) or 1, None, threads)
        return schedule_of(tilings[0], cut, max(own.scratch_bytes(own.box_of(cut.parts)) for own in tilings))

    def pack(self, program: Builder, node: Node, whole: ConvProblem, pairs: PhasePanels) -> Packed:
        return pack_panels(program, node, whole, pairs)

    def fill_gaps(self, node: Node, program: Builder) -> None:
        """Outputs that no tap reaches are the bias alone. All of y starts as that, in one dense sweep."""
        fill_with_bias(node, program)

    def elastic_extents(self, problem: ConvProblem) -> Extents:
        return elastic_extents(problem) if self.is_elastic else {}

    def section(self, tiling: T, box: Box, actual: ConvProblem, program: Builder) -> Section:
        """For boxes up to `box`, of a forward problem in the tiling's size class."""
        layout = tiling.layout(box)
        window = layout.window.over(tiling.cells_read(actual), actual.pad)
        extent = (actual.batch, tiling.extent[CHANNEL], *actual.output)
        params = self.params(tiling, box, layout) | dict(zip(self.buffers, layout.offsets, strict=True))
        return Section(self.kernel(tiling, params, program), window, extent, tiling.unit)

    def band_tiling(self, problem: ConvProblem, config: C, machine: Machine) -> T:
        return self.tiling(problem, config, machine)

    def band_layer(
        self, node: Node, problem: ConvProblem, config: C, tiling: T, box: Box, program: Builder
    ) -> tuple[Section, Operands]:
        panels = self.panels(problem, config, program.machine)
        packed = self.pack(program, node, problem, [(Phase(problem), panels)])
        return self.section(tiling, box, conv_of(node), program), operands_of(node, packed)

    def lower(self, node: Node, plan: Planned[ConvProblem, C, Boxes], program: Builder) -> None:
        nominal, config, schedule, machine = plan
        phases, parts, actual = _split(nominal).phases, schedule.blocks.parts, conv_of(node)
        if has_gaps(nominal):
            self.fill_gaps(node, program)
        if not phases:
            return
        configs = self._configs(nominal, config, machine)
        tilings = {own: self.tiling(own, configs[own], machine) for own in configs}
        extents, first = self.elastic_extents(actual), tilings[phases[0].problem]
        planned = (nominal.batch, 0, *map(ceil_div, nominal.output, nominal.stride))
        cut = stretch(
            parts, first.extent if nominal.kind == "forward" else planned, extents, schedule.workers
        )
        shared, scratch = {}, 0 if extents else schedule.scratch_bytes
        for own, tiling in tilings.items():
            box = cut.box(tiling.unbound(extents).box_of(parts), tiling.unit)
            shared[own] = self.section(tiling, box, _member(own, nominal, actual), program)
            scratch = max(scratch, tiling.scratch_bytes(box)) if extents else scratch
        pairs = [(phase, self.panels(phase.problem, configs[phase.problem], machine)) for phase in phases]
        packed = self.pack(program, node, nominal, pairs)
        sections = [
            shared[phase.problem]._replace(y_view=phase.y_view, weights_offset=weights, bias_offset=bias)
            for phase, weights, bias in zip(phases, packed.weights_at, packed.bias_at, strict=False)
        ]
        operands = operands_of(node, packed)
        box_step(program, sections, operands, cut.parts, first.channels_outer, schedule.workers, scratch)


def _member(phase: ConvProblem, nominal: ConvProblem, actual: ConvProblem) -> ConvProblem:
    """What a phase of the `nominal` pass is in the `actual` one."""
    if nominal.kind == "forward":
        return actual
    output = triple(own + actual.size[i] - nominal.size[i] for i, own in enumerate(phase.output))
    return phase._replace(batch=actual.batch, size=actual.size, output=output)
