"""A CUDA device as the planner sees it: a `_planner.target.Target`."""

from dataclasses import dataclass

from fastconv._core import checks, settings
from fastconv._core.device import misplaced
from fastconv._core.dtypes import Array, type_name
from fastconv._core.problem import ConvProblem, Order, Problem
from fastconv._core.sizes import fixed
from fastconv._cuda.arrays import DeviceArray, check_native, download, on, upload
from fastconv._cuda.builder import LaunchBuilder, is_dense
from fastconv._cuda.heuristics.pixels import FEWEST_CHANNELS
from fastconv._cuda.kernels import cupy, device_of
from fastconv._cuda.post import MOST_STEPS
from fastconv._cuda.problem import DeviceProblem
from fastconv._cuda.solvers.forward import General, Sliding, post_of
from fastconv._cuda.solvers.gemm import Gemm, GemmWeights
from fastconv._cuda.solvers.pointwise import DevicePointwise
from fastconv._cuda.solvers.weights import DeviceStrips, DeviceTiles
from fastconv._graph.graph import Graph, Node
from fastconv._graph.ops.axes import image_order
from fastconv._graph.ops.elementwise import Elementwise
from fastconv._graph.ops.quantized import IntegerConv
from fastconv._graph.values import Value
from fastconv._solvers.builder import Builder
from fastconv._solvers.registry import Family
from fastconv._solvers.target import Target

#: A timed run repeats a kernel for about this many cycles, so that waiting for it is a small part.
_RUN_CYCLES, _MOST_LAUNCHES = 500_000, 32


def _order(value: Value, axes: bytes, order: Order, channels: int) -> Order:
    """An array that is not dense is copied, and the copy is aligned."""
    inner = order.channels_inner and channels > 1
    return Order(inner, value.spec.aligned or not is_dense(value.spec, image_order(axes, inner)))


def _problem_of(node: Node, ordinal: int) -> DeviceProblem:
    is_integer, x = isinstance(node.op, IntegerConv), node.input(0)
    conv = fixed(getattr(node.problem, "conv", node.problem) if is_integer else node.problem)
    if not isinstance(conv, ConvProblem) or x.spec.device is None:
        raise misplaced("an argument")
    if (steps := len(post_of(node))) > MOST_STEPS:
        raise ValueError(f"post may have at most {MOST_STEPS} steps on a CUDA device, got {steps}")
    check_native("dtype", node.outputs[0].dtype)
    w, y = (node.outputs[0], node.input(1)) if conv.kind == "weights" else (node.input(1), node.outputs[0])
    x_order = _order(x, node.axes, conv.x_order, conv.in_channels)
    y_order = _order(y, node.axes, conv.y_order, conv.out_channels)
    conv = conv._replace(x_order=x_order, y_order=y_order, prepared=False, exact=False)
    types = type_name(x.dtype), type_name(w.dtype), type_name(y.dtype)
    is_compensated = isinstance(node.op, IntegerConv) and node.op.x_has_zero_point and not node.is_empty
    is_centred = isinstance(node.op, IntegerConv) and node.op.is_centred
    factors = {conv.dtype, *(type_name(node.input(i).dtype) for i in range(2))}
    is_wide = min(conv.group_inputs, conv.group_outputs) >= FEWEST_CHANNELS
    tf32 = settings.current().float32_math == "tf32" and factors == {"float32"} and is_wide
    return DeviceProblem(conv, *types, device_of(ordinal), is_integer, is_compensated, is_centred, tf32)


def _lower_empty(node: Node, program: Builder) -> None:
    """Weight gradients are zeros. The other passes run on zeros, for the sake of their bias and post-ops."""
    assert isinstance(program, LaunchBuilder)
    problem, solver = _problem_of(node, program.ordinal), General()
    if problem.kind == "weights":
        for value in node.outputs:
            program.clear(value)
    elif not node.outputs[0].spec.is_empty:
        solver.launch(node, problem, solver.ranked(problem, problem.device)[0], program)


_FORWARD = Family((Sliding(), Gemm(), General()), fixed, _lower_empty, is_tunable=True)
FAMILIES = {
    "forward": _FORWARD,
    "transposed": _FORWARD,
    "weights": _FORWARD._replace(solvers=(DeviceTiles(), DeviceStrips(), GemmWeights())),
    "pointwise": Family([DevicePointwise()]),
}


@dataclass(frozen=True)
class Gpu(Target):
    ordinal: int

    @property
    def isa(self) -> str:
        return device_of(self.ordinal).isa

    def problem_of(self, node: Node) -> Problem:
        if isinstance(node.op, Elementwise) and node.outputs[0].spec.device is not None:
            return fixed(node.problem)
        return _problem_of(node, self.ordinal)

    def family(self, problem: Problem) -> Family:
        return FAMILIES[problem.kind]

    def checked_method(self, kind: str, method: object) -> str:
        return checks.choice("method on a CUDA device", method, FAMILIES[kind].methods)

    def builder(self, graph: Graph) -> Builder:
        return LaunchBuilder(graph, self.machine, False)

    def upload(self, array: Array) -> DeviceArray:
        with on(self.ordinal):
            return upload(array)

    def download(self, array: DeviceArray) -> Array:
        return download(array)

    def repeats(self, cycles: float) -> int:
        return max(1, min(_MOST_LAUNCHES, int(_RUN_CYCLES / cycles)))

    def wait(self) -> None:
        with on(self.ordinal):
            cupy().cuda.get_current_stream().synchronize()
