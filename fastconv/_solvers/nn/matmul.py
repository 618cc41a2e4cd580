"""Matrix products on the GEMM tile."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from fastconv._core.machine import Machine, with_threads
from fastconv._core.nn import MatmulProblem, ReduceProblem
from fastconv._core.problem import AXES
from fastconv._core.sizes import fixed, lesser
from fastconv._graph.graph import Node
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.matmul import has_lanes, with_ones
from fastconv._graph.ops.shape import transpose
from fastconv._graph.post import Post, map_operands, with_value
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.nn import matmul
from fastconv._heuristics.nn.matmul import MatmulConfig, Parts
from fastconv._heuristics.nn.reduce import ReduceConfig
from fastconv._heuristics.threads import Schedule, ceil_div
from fastconv._kernels.runtime.partition import args_of
from fastconv._solvers.boxes import Operands
from fastconv._solvers.builder import Builder
from fastconv._solvers.nn.elementwise import dense_as, sweep
from fastconv._solvers.nn.reduce import Reduction, add_reduction
from fastconv._solvers.nn.runs import NO_RUN, Run, along, padded, plain_post, runs_of
from fastconv._solvers.protocol import Planned, Solver

#: With fewer columns and many rows, the transposed product fills the lanes better.
FEWEST_COLUMNS = 3


class Product(NamedTuple):
    """y = a @ b + bias, through `post`. All but the bias are batches of matrices, with one rank."""

    a: Value
    b: Value
    y: Value
    bias: Value | None
    post: Post
    bias_per_row: bool = False

    def transposed(self) -> "Product":
        def turned(value: Value) -> Value:
            return transpose(value, (0, 1, 2, 4, 3))

        return Product(
            turned(self.b), turned(self.a), turned(self.y), self.bias, map_operands(self.post, turned), True
        )


def _product_of(node: Node) -> Product:
    a, b, y = node.input(0), node.input(1), node.outputs[0]
    row, column = a.spec.ndim == 1, b.spec.ndim == 1

    def matrices(value: Value, row: bool = row, column: bool = column) -> Value:
        return value.view(*with_ones(value.spec, row, column)[:2])

    a, b, y = matrices(a, column=False), matrices(b, row=False), matrices(y)
    a, b = (own.broadcast_to((*y.shape[:-2], *own.shape[-2:])) for own in (a, b))
    return Product(a, b, y, node.inputs[2], map_operands(plain_post(node), matrices))


def _on_axes(job: Product) -> Product | None:
    """With three batch axes, if that can be. Dimensions along which b repeats join the rows."""
    a, b, y = job[:3]
    last, operands = y.spec.ndim - 1, [step.operand for step in job.post]
    order = [i for i in slowest_first(y.spec) if i != last]
    shared = [i for i in order if i == last - 1 or b.spec.strides[i] == 0]
    *repeats, rows = runs_of(shared, y.shape, [a, y, *operands]) or [NO_RUN]
    batch = runs_of([i for i in order if i not in shared], y.shape, [a, b, y, *operands])
    if len(batch) + len(repeats) > AXES - 2:
        return None
    outer, depth, columns = padded(batch + repeats, 3), a.shape[last], Run(y.shape[last], last)
    b_outer = padded(batch + [run._replace(inner=None) for run in repeats], 3)
    return job._replace(
        a=along(a, [*outer, rows, Run(depth, last)]),
        b=along(b, [*b_outer, Run(depth, last - 1), columns]),
        y=along(y, [*outer, rows, columns]),
        post=map_operands(job.post, lambda own: along(own, [*outer, rows, columns])),
    )


def _packed(program: Builder, b: Value, panel: int, real: str) -> Value:
    """With the steps of (*batch, depth, panel number). A panel is (depth, `panel`), filled up with zeros."""
    (depth, columns), strides = fixed(b.shape[3:]), fixed(b.spec.strides)
    batch = [int(size) if stride else 1 for size, stride in zip(b.shape[:3], strides, strict=False)]
    b, (whole, rest) = b.view((*batch, depth, columns), strides), divmod(columns, panel)
    spec = TensorSpec.dense(
        (*batch, depth, ceil_div(columns, panel), panel), np.dtype(real), (0, 1, 2, 4, 3, 5)
    )

    def fill(own: Builder, memory: Value) -> None:
        panels = memory.view(spec.shape, spec.strides, dtype=spec.dtype)
        source = b.view(spec.shape, (*strides[:4], strides[4] * panel, strides[4]))
        sweep(own, source.sliced(4, 0, whole), panels.sliced(4, 0, whole), real)
        if rest:
            source, last = source.sliced(4, whole, 1), panels.sliced(4, whole, 1)
            sweep(own, Value.number(0), last.sliced(5, rest, panel - rest), real)
            sweep(own, source.sliced(5, 0, rest), last.sliced(5, 0, rest), real)

    memory = program.packed(("matmul", panel, real), [b], prod(spec.shape) * spec.dtype.itemsize, fill)
    return memory.view(spec.shape[:5], spec.strides[:5], dtype=spec.dtype).broadcast_to(spec.shape[:5])


def _problem_of(job: Product, real: str) -> MatmulProblem:
    """Of the product as the kernel gets it."""
    a, b, y = job[:3]
    is_read = any(step.operand and step.operand.memory is y.memory for step in job.post)
    reads_a, reads_b, writes_y = (has_lanes(own.spec, real) for own in (a, b, y))
    sizes = prod(y.shape[:3]), a.shape[3], a.shape[4], y.shape[4]
    prepared = b.is_constant and not job.bias_per_row
    return MatmulProblem(
        *sizes, real, prepared, reads_a, reads_b, writes_y and not is_read, has_lanes(b.spec, real, -2)
    )


def _add_step(program: Builder, job: Product, config: MatmulConfig, real: str, slab_bytes: int = 0) -> None:
    actual, machine = _problem_of(job, real), program.machine
    problem = matmul.nominal(actual)
    schedule = matmul.schedule(problem, config, machine)
    while schedule.workers > 1 and schedule.workspace_bytes > machine.workspace_limit:
        schedule = matmul.schedule(problem, config, with_threads(machine, schedule.workers - 1))
    parts, offsets, scratch = matmul.stretched(actual, problem, config, schedule, machine)
    panel = config.vectors * machine.lanes(problem.itemsize)
    blocking = {
        "panel": panel,
        "depth_block": config.depth_block,
        "packed": problem.prepared,
        "far": problem.depth * problem.columns * problem.itemsize > machine.l2 // 4,
        "b_in_place": matmul.reads_b_in_place(problem),
        "dots": config.dots,
        "bias_per_row": job.bias_per_row,
        **dict(zip(("staged_x", "staged_b", "sums"), offsets, strict=True)),
    }
    b = _packed(program, job.b, panel, real) if problem.prepared else job.b
    bias = job.bias and dense_as(program, job.bias, np.dtype(real))
    operands, depth = Operands(job.a, job.y, None, bias, job.post, [b]), job.a.shape[4]
    slabs = ceil_div(depth, config.slab) if config.slab else 1
    items = slabs * prod(job.y.shape[:3]) * (parts.row_parts * parts.column_parts)
    tasks = lesser(items, parts.tasks)
    kernel = program.module("nn/matmul", real).kernel(
        blocking, operands, job.y.shape, parts[:2], depth, config.slab or depth, slab_bytes, items, tasks
    )
    program.step(kernel, args_of(operands), tasks, workers=schedule.workers, scratch_bytes=scratch)


def _add_slabs(program: Builder, job: Product, config: MatmulConfig, real: str) -> None:
    """Each slab of the depth gives a y of its own, and those are summed."""
    slabs = ceil_div(job.a.shape[4], config.slab)
    sums = Value.new(TensorSpec.dense((slabs, *job.y.shape), np.dtype(real)))
    first = sums.view(job.y.shape, sums.spec.strides[1:])
    _add_step(program, job._replace(y=first, bias=None, post=()), config, real, sums.spec.strides[0])
    post = list(job.post)
    if job.bias is not None:
        column = job.bias.view((*job.bias.shape, 1), (*job.bias.spec.strides, 0))
        post.insert(0, with_value("ADD", column if job.bias_per_row else job.bias))
    total = Reduction(sums, job.y.broadcast_to((1, *job.y.shape)), [0], post)
    add_reduction(program, total, ReduceProblem("sum", 1, 1, True, real), ReduceConfig(False), 1)


def _add_product(program: Builder, whole: Product, real: str) -> None:
    job = _on_axes(whole)
    if job is None:
        a, b, y = (Value.new(TensorSpec.dense(own.shape, np.dtype(real))) for own in whole[:3])
        sweep(program, whole.a, a, real)
        sweep(program, whole.b, b, real)
        _add_product(program, Product(a, b, y, whole.bias, ()), real)
        sweep(program, y, whole.y, real, whole.post)
        return
    (rows, columns), steps = job.y.shape[3:], job.y.spec.strides
    is_turned = not job.b.is_constant and not has_lanes(job.y.spec, real) and abs(steps[3]) < abs(steps[4])
    if (columns < FEWEST_COLUMNS or is_turned) and rows >= FEWEST_COLUMNS:
        job = job.transposed()
    config = matmul.default_config(matmul.typical(_problem_of(job, real)), program.machine)
    (_add_slabs if config.slab else _add_step)(program, job, config, real)


def fill_with_column_bias(node: Node, program: Builder) -> None:
    bias = node.inputs[2] or Value.number(0)
    bias = bias.view((), ()) if node.input(1).spec.ndim == 1 else bias
    sweep(program, bias, node.outputs[0], node.problem.dtype, plain_post(node))


class Gemm(Solver[MatmulProblem, MatmulConfig, Parts]):
    """A task packs the panels of b that it multiplies, unless b is a constant."""

    name = "gemm"
    is_elastic = True

    def configs(self, problem: MatmulProblem, machine: Machine) -> Iterator[MatmulConfig]:
        yield matmul.default_config(problem, machine)

    def cost(self, problem: MatmulProblem, config: MatmulConfig, machine: Machine) -> float:
        return matmul.cycles(problem, machine)

    def schedule(self, problem: MatmulProblem, config: MatmulConfig, machine: Machine) -> Schedule[Parts]:
        return matmul.schedule(problem, config, machine)

    def lower(self, node: Node, plan: Planned[MatmulProblem, MatmulConfig, Parts], program: Builder) -> None:
        """It plans again for the kernel's own axes, which also depend on the operands of the post-ops."""
        _add_product(program, _product_of(node), plan.problem.dtype)
