"""Convolution through `scipy.fft`, in overlapping blocks: for long kernels."""

from collections.abc import Iterator
from math import prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._graph.graph import Node
from fastconv._heuristics.fft import lengths
from fastconv._heuristics.fft.blocks import FftConfig, Items, blocking_of, least_cycles
from fastconv._heuristics.staging import reach_of
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned, Solver

#: A dilated kernel is filled out with zeros, up to this many cells per tap.
MOST_DILATION = 16
#: With fewer blocks along an axis, lengths that do not fit the very size can double the time.
MANY_BLOCKS = 16


class Fft(Solver[ConvProblem, FftConfig, Items]):
    """It serves forward and transposed passes and the weight gradient."""

    name = "fft"
    direct = False

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        if problem.exact:
            return "is not exact, and x holds integers"
        if problem.kernel == (1, 1, 1):
            return "needs a kernel of more than one tap"
        if problem.stride != (1, 1, 1) or problem.dilation != (1, 1, 1):
            spans = [span.halo for span in reach_of(problem).spans]
            if any(stride > max(4, span) for stride, span in zip(problem.stride, spans, strict=True)):
                return "needs strides of at most 4, or of at most the kernel's span"
            if prod(spans) > MOST_DILATION * problem.taps:
                return f"needs a kernel that spans at most {MOST_DILATION} cells per tap"
        return None

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[FftConfig]:
        yield lengths.cheapest(problem, machine)
        yield from lengths.candidates(problem, machine)[1:]

    def serves_class(self, problem: ConvProblem, config: FftConfig, machine: Machine) -> bool:
        counts = zip(blocking_of(problem, config).extent[2:], config[:3], strict=True)
        return all(blocks >= MANY_BLOCKS for blocks, length in counts if length > 1)

    def cost(self, problem: ConvProblem, config: FftConfig, machine: Machine) -> float:
        return blocking_of(problem, config).cost(machine)

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return least_cycles(problem, machine)

    def schedule(self, problem: ConvProblem, config: FftConfig, machine: Machine) -> Schedule[Items]:
        return blocking_of(problem, config).schedule(machine)

    def lower(self, node: Node, plan: Planned[ConvProblem, FftConfig, Items], program: Builder) -> None:
        # Few programs need these, and every program pays for what `import fastconv` loads.
        from fastconv._solvers.fft.forward import FftForward
        from fastconv._solvers.fft.weights import FftWeights

        step = FftWeights if plan.problem.kind == "weights" else FftForward
        step(node, plan, program).lower(node, program)
