"""Convolution, its transpose and its input gradient on a CUDA device."""

from abc import abstractmethod
from typing import NamedTuple

from fastconv._core.dtypes import type_name
from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._cuda.builder import LaunchBuilder, Whole, Word
from fastconv._cuda.heuristics import costs, forward
from fastconv._cuda.heuristics.forward import Config
from fastconv._cuda.heuristics.launch import Work, image_elements
from fastconv._cuda.kernels import Launch, options_of
from fastconv._cuda.post import post_argument, post_macros
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.macros import Macros, problem_macros, sizes_argument, window_macros
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._graph.graph import Node
from fastconv._graph.ops.axes import image_order
from fastconv._graph.ops.quantized import rounding
from fastconv._graph.post import Post
from fastconv._graph.values import Value
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._solvers.protocol import C


class OutputSteps(NamedTuple):
    """What is compiled in of the way from a sum to an output."""

    bias_type: str = "none"
    steps: tuple[tuple[str, str], ...] = ()  #: each post-op's code, and the type of its operand

    def macros(self, problem: DeviceProblem) -> Macros:
        """For output.cuh."""
        is_exact = problem.quantized and problem.y_type == "int32"
        own: Macros = {"BIAS_TYPE": self.bias_type, "REAL": problem.dtype, "EXACT": is_exact}
        return own | {"COMPENSATED": problem.compensated} | post_macros(self.steps)


def tap_macros(conv: ConvProblem) -> Macros:
    steps = {f"{letter}_TAP_STEP": forward.tap_step(conv, axis) for axis, letter in enumerate("DHW")}
    return {"TRANSPOSED": conv.kind == "transposed", **steps}


def post_of(node: Node) -> Post:
    """With the rounding of a `Quantized` result of integer sums."""
    of_y = list(filter(None, node.inputs[7:]))
    return [*node.post, *rounding(*of_y)] if of_y else node.post


def _quantization(node: Node, problem: DeviceProblem) -> list[Word]:
    """The words of `Quantization` in output.cuh."""
    if not problem.quantized:
        return [0] * 6
    x_scale, x_zero, w_scale, w_zero = map(node.input, range(3, 7))
    scales: list[Word] = [w_scale, 0] if w_scale.shape else [0, w_scale]
    zeros: list[Word] = [w_zero, 0] if w_zero.shape else [0, Whole(w_zero)]
    if problem.centred:
        zeros = [0, 128 * (problem.w_type == "uint8")]
    return [*scales, *zeros, x_scale, Whole(x_zero)]


class ForwardSolver(DeviceSolver[C]):
    """One launch makes all outputs."""

    @abstractmethod
    def launch_of(self, problem: DeviceProblem, config: C, finish: OutputSteps) -> Launch: ...

    def weights(self, w: Value, problem: DeviceProblem, config: C, program: LaunchBuilder) -> Value:
        """As the kernel reads them."""
        return program.reading(w)

    def workspace_bytes(self, problem: DeviceProblem, config: C) -> int:
        return 0

    def launch(self, node: Node, problem: DeviceProblem, config: C, program: LaunchBuilder) -> None:
        conv, x, w, bias = problem.conv, node.input(0), node.input(1), node.inputs[2]
        if node.is_empty:
            x, w = program.zeros(image_elements(conv)[0], x.dtype), program.zeros(conv.weight_count, w.dtype)
        else:
            x = program.reading(x, image_order(node.axes, conv.x_order.channels_inner))
        codes, steps = post_argument(post_of(node), node.axes)
        finish = OutputSteps("none" if bias is None else type_name(bias.dtype), codes)
        arrays = x, self.weights(w, problem, config, program), 0 if bias is None else program.reading(bias)
        others = *sizes_argument(conv), *steps, *_quantization(node, problem)
        in_place = [step.operand for step in node.post if step.operand and not step.per_channel]
        with program.writing(node.outputs[0], image_order(node.axes, conv.y_order.channels_inner)) as y:
            program.launch(self.launch_of(problem, config, finish), *arrays, y, *others, elementwise=in_place)


class General(ForwardSolver[Config]):
    """Loops over the taps, so it takes any geometry."""

    name = "general"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return forward.configs(problem, device, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return forward.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Machine) -> float:
        margin = 1 if config.staged else costs.UNSTAGED_MARGIN
        return margin * self.work(problem, config).cycles(problem.device, costs.RATES)

    def launch_of(self, problem: DeviceProblem, config: Config, finish: OutputSteps) -> Launch:
        conv, shape, work = problem.conv, forward.shape_of(problem, config), self.work(problem, config)
        macros: Macros = {
            **problem_macros(problem),
            **window_macros(shape.windows),
            **tap_macros(conv),
            **{f"{letter}_SLIDES": letter.lower() in config.slides for letter in "DHW"},
            "THREADS": work.threads,
            "CHANNEL_THREADS": config.channel_threads,
            "OUTPUTS": config.outputs,
            "INPUTS": config.inputs,
            "READ": shape.read,
            "WRITE": shape.write,
            "WEIGHT_READ": shape.weight_read,
            "WEIGHT_PITCH": forward.weight_pitch(config, shape),
            "W_TYPE": problem.w_type,
            "LONG_SUMS": conv.group_inputs * conv.taps * conv.repeats > LONGEST_CHAIN,
            **finish.macros(problem),
        }
        return Launch("forward", options_of(macros), work.blocks, work.threads, work.shared_bytes)


class Sliding(General):
    """Keeps a block's weights in shared memory, and slides unrolled taps over cells in registers."""

    name = "sliding"

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        if forward.folds(problem.conv):
            return f"needs zero padding, got {problem.conv.mode!r}"
        return super().why_not(problem, machine)

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return forward.configs(problem, device, False)
