"""Takes an array through post-ops. With none, it copies, casts and fills for other solvers."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from fastconv._core.dtypes import BYTE, FLOAT32, FLOAT64, Array, DType, arithmetic_type
from fastconv._core.machine import Machine
from fastconv._core.problem import AXES, ElementwiseProblem
from fastconv._core.sizes import peek
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.post import Instruction, Post
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn import elementwise
from fastconv._heuristics.threads import Schedule
from fastconv._kernels.runtime.partition import STACK_BOX
from fastconv._solvers.boxes import Operands, Section, box_step
from fastconv._solvers.builder import Builder
from fastconv._solvers.int8.elementwise import byte_kernel
from fastconv._solvers.protocol import Planned, Solver

_CARRIERS: dict[int, DType] = {1: BYTE, 2: np.dtype(np.uint16), 4: FLOAT32, 8: FLOAT64}
#: A dimension beyond the kernels' five takes a step for each index, if it has no more.
_MOST_STEPS = 8


class Pointwise(Solver[ElementwiseProblem, tuple[()], int]):
    name = "pointwise"

    def configs(self, problem: ElementwiseProblem, machine: Machine) -> Iterator[tuple[()]]:
        yield ()

    def cost(self, problem: ElementwiseProblem, config: tuple[()], machine: Machine) -> float:
        return elementwise.cycles(problem, machine)

    def schedule(self, problem: ElementwiseProblem, config: tuple[()], machine: Machine) -> Schedule[int]:
        return elementwise.schedule(problem, machine, STACK_BOX)

    def lower(self, node: Node, plan: Planned[ElementwiseProblem, tuple[()], int], program: Builder) -> None:
        sweep(program, node.input(0), node.outputs[0], plan.problem.dtype, node.post)


def _merged(values: Sequence[Value]) -> list[Value]:
    """In the first one's shape and order, with dimensions joined where all allow, and at least five."""
    first = values[0].spec
    shape: list[int] = []
    rows: list[list[int]] = []  # the values' strides along each dimension
    for dimension in slowest_first(first):
        size, back = first.shape[dimension], first.ndim - dimension
        if size == 1:
            continue
        steps = [
            spec.strides[-back] if back <= len(spec.shape) and spec.shape[-back] != 1 else 0
            for spec in (value.spec for value in values)
        ]
        if shape and all(outer == step * size for outer, step in zip(rows[-1], steps, strict=True)):
            shape[-1], rows[-1] = shape[-1] * size, steps
        else:
            shape.append(size)
            rows.append(steps)
    missing = AXES - len(shape)
    strides = zip(*[[0] * len(values)] * missing, *rows, strict=True)
    return [value.view([1] * missing + shape, own) for value, own in zip(values, strides, strict=True)]


def as_bits(value: Value) -> Value:
    """Viewed as a type that passes through a kernel's vectors unchanged."""
    dtype = _CARRIERS[value.dtype.itemsize]
    return value if value.dtype == dtype else value.view(*value.spec[:2], dtype=dtype)


def sweep(program: Builder, x: Value, y: Value, dtype: str, post: Post = ()) -> None:
    """Add the step that takes `x` through `post` to `y`, computing in `dtype`. All broadcast against `y`."""
    if y.spec.is_empty:
        return
    if not post and x.dtype == y.dtype:
        x, y, dtype = as_bits(x), as_bits(y), "float64" if y.dtype.itemsize == 8 else "float32"
    elif y.dtype.kind == "b":  # the values are 0 and 1
        y = as_bits(y)
    operands = [step.operand for step in post if step.operand is not None]
    y, x, *operands = _merged([y, x, *operands])
    post = [step._replace(operand=step.operand and operands.pop(0), per_channel=False) for step in post]
    if len(y.shape) > AXES:
        _by_slices(program, x, y, dtype, post)
        return
    problem = ElementwiseProblem(prod(y.shape), dtype)
    box, workers, scratch, *_ = elementwise.schedule(problem, program.machine, STACK_BOX)
    found = byte_kernel(program, x, y, post, sweep) if dtype == "float32" else None
    kernel, table = found or (program.module("primitives/epilogue_loops", dtype).elementwise(), None)
    section = Section(kernel, None, y.shape, (1, 1, 1, 1, STACK_BOX))
    parts = elementwise.parts_of(y.shape, box, _crossing([x, *Operands(x, y, post=post).elementwise]))
    box_step(program, [section], Operands(x, y, table, post=post), parts, True, workers, scratch, [x])


def _crossing(inputs: Sequence[Value]) -> int | None:
    """An axis along which an input is dense, if it is not so along the last."""
    for value in inputs:
        strides, size = value.spec.strides, value.dtype.itemsize
        if abs(strides[-1]) > size:
            for axis in range(AXES - 1):
                if strides[axis] == size:
                    return axis
    return None


def _by_slices(program: Builder, x: Value, y: Value, dtype: str, post: Post) -> None:
    """For more dimensions than kernels have."""
    axis = min(range(len(y.shape)), key=lambda i: peek(y.shape[i]))
    if len(y.shape) <= AXES + 2 and y.shape[axis] <= _MOST_STEPS:
        for i in range(y.shape[axis]):
            part = [step._replace(operand=step.operand and step.operand.sliced(axis, i, 1)) for step in post]
            sweep(program, x.sliced(axis, i, 1), y.sliced(axis, i, 1), dtype, part)
        return
    inner = program.nested(lambda builder, x, post, y: sweep(builder, x, y, dtype, post))

    def loop(x: Array, y: Array, post: Sequence[Instruction[Array]]) -> None:
        for index in np.ndindex(y.shape[:-AXES]):
            own = [
                step if step.operand is None else step._replace(operand=step.operand[index]) for step in post
            ]
            inner.run((x[index], own), y[index], {})

    program.host(loop, x, y, post, elementwise=[x, *Operands(x, y, post=post).elementwise])


def dense_as(program: Builder, value: Value, dtype: DType) -> Value:
    """The same elements in C order, aligned and of a float type or their own. A copy only if need be."""
    if value.dtype == dtype and value.spec.aligned and value.spec.is_c_contiguous:
        return value
    spec = TensorSpec.dense(value.shape, dtype)

    def typed(memory: Value) -> Value:
        return memory.view(spec.shape, spec.strides, dtype=dtype)

    size, real = prod(value.shape) * dtype.itemsize, arithmetic_type(dtype)
    return typed(
        program.packed(dtype, [value], size, lambda own, memory: sweep(own, value, typed(memory), real))
    )
