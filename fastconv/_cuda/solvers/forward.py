"""Convolution, its transpose and its input gradient on a CUDA device."""

from math import prod
from typing import Any, NamedTuple

from fastconv._core.cache import BoundedCache
from fastconv._core.device import DeviceProblem
from fastconv._cuda.heuristics import forward
from fastconv._cuda.heuristics.forward import Config
from fastconv._cuda.heuristics.launch import Work
from fastconv._cuda.kernels import Kernel, Launch, by_value, cupy, options_of
from fastconv._cuda.solvers.macros import Macros, problem_macros, sizes_argument
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._solvers.conv_grad.padding import repeats_of
from fastconv._solvers.protocol import Target

#: The words of a `Step` in post.cuh, and of `Quantization` in forward.cu.
NO_STEPS, _NOT_QUANTIZED = by_value([0] * 8), by_value([0] * 4)


class Finish(NamedTuple):
    """What is compiled in of the way from a sum to an output."""

    bias_type: str = "none"
    steps: tuple[tuple[str, str], ...] = ()  #: each post-op's code, and the type of its operand
    exact: bool = False  #: integer sums are stored as they are


class Quantization(NamedTuple):
    """`w_zero` (int32) and `scale` (float32) are on the device, with one value per output channel."""

    w_zero: Any
    scale: Any
    x_zero: int


def launch_of(problem: DeviceProblem, config: Config, finish: Finish, of_ones: bool = False) -> Launch:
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
        "LONG_SUMS": conv.group_inputs * conv.taps * repeats_of(conv) > LONGEST_CHAIN,
        "EXACT": finish.exact,
        "POST_STEPS": len(finish.steps),
        "POST": "".join(f"STEP({code})OF({operand})" for code, operand in finish.steps) or "{}",
    }
    for axis, letter in enumerate("DHW"):
        macros[f"{letter}_SLIDES"] = letter.lower() in config.slides
        macros[f"{letter}_TAP_STEP"] = forward.tap_step(conv, axis)
    return Launch("forward", options_of(macros), work.blocks, work.threads, work.shared_bytes)


class Forward:
    """Runs one planned problem on dense arrays. Each way to finish the sums is a kernel of its own."""

    def __init__(self, problem: DeviceProblem, config: Config) -> None:
        self._problem, self._config = problem, config
        self._sizes, self._one_sample = map(sizes_argument, (problem.conv, problem.conv._replace(batch=1)))
        self._kernels: BoundedCache[tuple[Finish, bool], Kernel] = BoundedCache(32)

    def kernel(self, finish: Finish, of_ones: bool = False) -> Kernel:
        return self._kernels.get((finish, of_ones)) or self._kernels.keep(
            (finish, of_ones),
            launch_of(self._problem, self._config, finish, of_ones).bound(self._problem.device.ordinal),
        )

    def __call__(
        self,
        x: Any,
        w: Any,
        bias: Any,
        y: Any,
        finish: Finish,
        steps: Any = NO_STEPS,
        quantization: Quantization | None = None,
    ) -> None:
        kernel, words = self.kernel(finish), _NOT_QUANTIZED
        if quantization is not None:
            w_zero, scale, x_zero = quantization
            arrays, conv = [w_zero.data.ptr, scale.data.ptr], self._problem.conv
            ones = cupy().empty(conv.out_channels * prod(conv.output) if x_zero else 0, "int32")
            if x_zero:
                summing = self.kernel(Finish(exact=True), of_ones=True)
                summing(x, w, w, ones, self._one_sample, NO_STEPS, by_value([*arrays, 0, 0]))
            words = by_value([*arrays, ones.data.ptr, x_zero])
        kernel(x, w, w if bias is None else bias, y, self._sizes, steps, words)


class General(DeviceSolver[Config]):
    """Loops over the taps, so it takes any geometry."""

    name = "general"

    def configs(self, problem: DeviceProblem, machine: Any) -> tuple[Config, ...]:
        return forward.configs(problem, machine, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return forward.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Any) -> float:
        return self.work(problem, config).cycles(machine, forward.RATES)

    def workspace_bytes(self, problem: DeviceProblem, config: Config) -> int:
        return problem.compensated * 4 * problem.conv.out_channels * prod(problem.conv.output)

    def build(self, problem: DeviceProblem, config: Config, target: Target) -> Forward:
        return Forward(problem, config)


class Sliding(General):
    """Keeps a block's weights in shared memory, and slides unrolled taps over cells in registers."""

    name = "sliding"

    def refuse(self, problem: DeviceProblem) -> str | None:
        return f"needs zero padding, got {problem.conv.mode!r}" if forward.folds(problem.conv) else None

    def configs(self, problem: DeviceProblem, machine: Any) -> tuple[Config, ...]:
        return forward.configs(problem, machine, False)
