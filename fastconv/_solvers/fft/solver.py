"""Convolution through `scipy.fft`, in overlapping blocks: for long kernels."""

from collections.abc import Iterable
from math import prod
from typing import Any

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.fft import blocks as fft
from fastconv._heuristics.fft import lengths as fft_lengths
from fastconv._heuristics.fft.blocks import FftConfig, blocking_of
from fastconv._heuristics.staging import reach_of
from fastconv._heuristics.threads import Schedule
from fastconv._solvers.protocol import Solver, Target

#: A dilated kernel is filled out with zeros, up to this many cells per tap.
MOST_DILATION = 16


class Fft(Solver[ConvProblem, FftConfig]):
    """It serves forward and transposed passes and the weight gradient."""

    name = "fft"
    direct = False

    def decline(self, problem: ConvProblem, machine: Machine) -> str | None:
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

    def least_cost(self, problem: ConvProblem, machine: Machine) -> float:
        return fft.least_cycles(problem, machine)

    def default_config(self, problem: ConvProblem, machine: Machine) -> FftConfig:
        return fft_lengths.cheapest(problem, machine)

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterable[FftConfig]:
        return fft_lengths.candidates(problem, machine)[1:]

    def cost(self, problem: ConvProblem, config: FftConfig, machine: Machine) -> float:
        return blocking_of(problem, config).cost(machine)

    def schedule(self, problem: ConvProblem, config: FftConfig, machine: Machine) -> Schedule:
        return blocking_of(problem, config).schedule(machine)

    def build(self, problem: ConvProblem, config: FftConfig, target: Target) -> Any:
        # Few programs need these, and every program pays for what `import fastconv` loads.
        from fastconv._solvers.fft.forward import FftRoutine
        from fastconv._solvers.fft.weights import FftWeights

        return (FftWeights if problem.kind == "weights" else FftRoutine)(blocking_of(problem, config), target)
