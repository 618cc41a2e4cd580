"""Convolution, its transpose and its input gradient on a CUDA device."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import type_name
from fastconv._core.machine import Machine
from fastconv._cuda.arrays import uploaded
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.heuristics import costs, forward
from fastconv._cuda.heuristics.forward import Config
from fastconv._cuda.heuristics.launch import Work, image_elements
from fastconv._cuda.kernels import Launch, by_value, cupy, options_of
from fastconv._cuda.post import NO_STEPS, DeviceEpilogue, post_macros
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.macros import Macros, problem_macros, sizes_argument
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._graph.graph import Node
from fastconv._graph.ops.axes import image_order
from fastconv._graph.ops.quantized import rounding
from fastconv._graph.post import Post
from fastconv._heuristics.long_sums import LONGEST_CHAIN

#: The words of `Quantization` in forward.cu.
_NOT_QUANTIZED = by_value([0] * 4), ()


class OutputSteps(NamedTuple):
    """What is compiled in of the way from a sum to an output."""

    bias_type: str = "none"
    steps: tuple[tuple[str, str], ...] = ()  #: each post-op's code, and the type of its operand
    exact: bool = False  #: integer sums are stored as they are


def launch_of(problem: DeviceProblem, config: Config, finish: OutputSteps, of_ones: bool = False) -> Launch:
    """With `of_ones`, the kernel reads no x: it sums the taps that meet real input, for one sample."""
    if of_ones:
        y_order = problem.conv.y_order._replace(is_contiguous=True)
        problem = problem._replace(conv=problem.conv._replace(batch=1, y_order=y_order), y_type="int32")
    conv, shape, work = problem.conv, forward.shape_of(problem, config), forward.work_of(problem, config)
    macros: Macros = {
        **problem_macros(problem, shape.windows),
        "TRANSPOSED": conv.kind == "transposed",
        "THREADS": work.threads,
        "CHANNEL_THREADS": config.channel_threads,
        "OUTPUTS": config.outputs,
        "INPUTS": config.inputs,
        "READ": shape.read,
        "WRITE": shape.write,
        "WEIGHT_READ": shape.weight_read,
        "WEIGHT_PITCH": forward.weight_pitch(config, shape),
        "X_TYPE": "none" if of_ones else problem.x_type,
        "W_TYPE": problem.w_type,
        "BIAS_TYPE": finish.bias_type,
        "REAL": conv.dtype,
        "LONG_SUMS": conv.group_inputs * conv.taps * conv.repeats > LONGEST_CHAIN,
        "EXACT": finish.exact,
        **post_macros(finish.steps),
    }
    for axis, letter in enumerate("DHW"):
        macros[f"{letter}_SLIDES"] = letter.lower() in config.slides
        macros[f"{letter}_TAP_STEP"] = forward.tap_step(conv, axis)
    return Launch("forward", options_of(macros), work.blocks, work.threads, work.shared_bytes)


def post_of(node: Node) -> Post:
    """With the rounding of a `Quantized` result of integer sums."""
    of_y = list(filter(None, node.inputs[7:]))
    return [*node.post, *rounding(*of_y)] if of_y else node.post


def _quantization(
    problem: DeviceProblem, config: Config, program: LaunchBuilder
) -> Callable[..., tuple[Any, ...]]:
    """What makes a call's `Quantization` of forward.cu, and the arrays to which that points."""
    conv, channels = problem.conv, problem.conv.out_channels
    one_sample = sizes_argument(conv._replace(batch=1))
    summing = problem.compensated and program.kernel(
        launch_of(problem, config, OutputSteps(exact=True), True)
    )

    def make(w: Any, x_scale: Any, x_zero: Any, w_scale: Any, w_zero: Any) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            scales = (np.resize(w_scale, channels) * x_scale).astype(np.float32)
        arrays = [uploaded(np.resize(w_zero, channels).astype(np.int32)), uploaded(scales)]
        words = [array.data.ptr for array in arrays]
        if not summing:
            return by_value([*words, 0, 0]), arrays
        ones = cupy().empty(channels * prod(conv.output), "int32")
        summing(w, w, w, ones, one_sample, NO_STEPS, by_value([*words, 0, 0]))
        return by_value([*words, ones.data.ptr, int(x_zero)]), (arrays, ones)

    return make


class General(DeviceSolver[Config]):
    """Loops over the taps, so it takes any geometry."""

    name = "general"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return forward.configs(problem, device, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return forward.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Machine) -> float:
        return self.work(problem, config).cycles(problem.device, costs.RATES)

    def workspace_bytes(self, problem: DeviceProblem, config: Config) -> int:
        return problem.compensated * 4 * problem.conv.out_channels * prod(problem.conv.output)

    def launch(self, node: Node, problem: DeviceProblem, config: Config, program: LaunchBuilder) -> None:
        conv, x, w, bias = problem.conv, node.input(0), node.input(1), node.inputs[2]
        if node.is_empty:
            x, w = program.zeros(image_elements(conv)[0], x.dtype), program.zeros(conv.weight_count, w.dtype)
        else:
            x, w = program.reading(x, image_order(node.axes, conv.x_order.channels_inner)), program.reading(w)
        epilogue, sizes = DeviceEpilogue(post_of(node), node.axes), sizes_argument(conv)
        is_exact = problem.quantized and problem.y_type == "int32"
        finish = OutputSteps("none" if bias is None else type_name(bias.dtype), epilogue.codes, is_exact)
        kernel = program.kernel(launch_of(problem, config, finish))
        quantization = _quantization(problem, config, program)

        def run(x: Any, w: Any, bias: Any, y: Any, *others: Any) -> None:
            steps, _operands = epilogue.argument(others)
            words, _arrays = quantization(w, *others[-4:]) if problem.quantized else _NOT_QUANTIZED
            kernel(x, w, bias, y, sizes, steps, words)

        bias = w if bias is None else program.reading(bias)
        others = [*epilogue.values, *filter(None, node.inputs[3:7])]
        in_place = [step.operand for step in node.post if step.operand and not step.per_channel]
        with program.writing(node.outputs[0], image_order(node.axes, conv.y_order.channels_inner)) as y:
            program.launch(run, x, w, bias, y, *others, elementwise=in_place)


class Sliding(General):
    """Keeps a block's weights in shared memory, and slides unrolled taps over cells in registers."""

    name = "sliding"

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        if forward.folds(problem.conv):
            return f"needs zero padding, got {problem.conv.mode!r}"
        return super().why_not(problem, machine)

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return forward.configs(problem, device, False)
