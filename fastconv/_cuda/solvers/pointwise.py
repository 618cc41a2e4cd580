"""Post-ops alone on a CUDA device, for a convolution's `Quantized` operands and for `vjp`."""

from collections.abc import Iterator

from fastconv._core.dtypes import type_name
from fastconv._core.machine import Machine
from fastconv._core.problem import AXES, ElementwiseProblem
from fastconv._core.sizes import fixed
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.kernels import Launch, device_of, options_of
from fastconv._cuda.post import element_strides, post_argument, post_macros
from fastconv._cuda.solvers.macros import WIDE_FROM
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._solvers.builder import Builder
from fastconv._solvers.protocol import Planned, Solver

_THREADS = 256


class DevicePointwise(Solver[ElementwiseProblem, None, None]):
    """Its result has at most five dimensions. An input on the host is small, and is uploaded."""

    name = "pointwise"

    def configs(self, problem: ElementwiseProblem, machine: Machine) -> Iterator[None]:
        yield None

    def cost(self, problem: ElementwiseProblem, config: None, machine: Machine) -> float:
        return problem.elements

    def schedule(self, problem: ElementwiseProblem, config: None, machine: Machine) -> Schedule[None]:
        return Schedule(None, 1, 0)

    def lower(self, node: Node, plan: Planned[ElementwiseProblem, None, None], program: Builder) -> None:
        assert isinstance(program, LaunchBuilder)
        x, (y,), (elements, real) = node.input(0), node.outputs, plan.problem
        order, device = slowest_first(y.spec), device_of(program.ordinal)
        axes = bytes(AXES - len(order) + order.index(i) for i in range(len(order)))
        codes, steps = post_argument(node.post, axes)
        types = {"X_TYPE": type_name(x.dtype), "Y_TYPE": type_name(y.dtype), "REAL": real}
        macros = {"WIDE": elements >= WIDE_FROM, "THREADS": _THREADS, **types, **post_macros(codes)}
        blocks = min(ceil_div(elements, _THREADS), device.processors * device.processor_blocks)
        walk = *fixed(y.on_axes(axes).shape), *element_strides(x, axes)
        launch = Launch("pointwise", options_of(macros), blocks, _THREADS, 0)
        in_place = [x, *filter(None, (step.operand for step in node.post))]
        with program.writing(y, order) as dense:
            program.launch(launch, x, dense, *walk, *steps, elements, blocks * _THREADS, elementwise=in_place)
