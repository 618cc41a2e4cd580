"""The table of a network's steps, as `explain` and `Network.profile` give it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import prod
from time import perf_counter
from typing import NamedTuple

from fastconv._core import settings
from fastconv._core.sizes import fixed, peek, peeked
from fastconv._graph.graph import Graph, HostNode, Node
from fastconv._graph.passes.flow import reads_of, writes_of
from fastconv._planner.plan import choose
from fastconv._solvers.bands import InBands
from fastconv._solvers.builder import Step

#: `profile` repeats a call for so many seconds, within these counts.
PROFILE_SECONDS, FEWEST_RUNS, MOST_RUNS = 0.5, 3, 200


class NetworkStep(NamedTuple):
    """One row of a `NetworkPlan`.

    Attributes
    ----------
    op : str
        What it computes.
    fused : tuple of str
        What else it does on the way. What was folded into its weights costs nothing, and is not listed.
    method : str
        The solver's name, or ``"host"`` for a step that Python runs on one thread.
    shape : tuple of int
        Of its first result.
    elements : int
        Of the largest array that it reads or writes.
    workers : int
        Threads that work.
    result_bytes, workspace_bytes : int
        What it writes, and the scratch of all its threads.
    flops : int
        As in `Plan`.
    seconds : float or None
        The least measured time, from `Network.profile`.
    """

    op: str
    fused: tuple[str, ...]
    method: str
    shape: tuple[int, ...]
    elements: int
    workers: int
    result_bytes: int
    workspace_bytes: int
    flops: int
    seconds: float | None = None

    @property
    def is_host(self) -> bool:
        """Whether the threads wait while Python runs it."""
        return self.method == "host"


class NetworkPlan:
    """How a `Network` runs a call. Printing it gives a table.

    Attributes
    ----------
    steps : tuple of NetworkStep
        In the order in which they run.
    memory_bytes : int
        The intermediates and the scratch, which share one block.
    seconds : float or None
        The sum of the steps' times, from `Network.profile`.
    """

    def __init__(self, steps: Sequence[NetworkStep], memory_bytes: int, is_timed: bool) -> None:
        self.steps = tuple(step if is_timed else step._replace(seconds=None) for step in steps)
        self.memory_bytes = memory_bytes
        self.seconds = sum(step.seconds or 0 for step in steps) if is_timed else None

    def __repr__(self) -> str:
        rows = [["step", "op", "fused", "method", "result", "threads", "bytes", "workspace"]]
        rows[0] += ["us", "GFLOP/s"] * (self.seconds is not None)
        for i, step in enumerate(self.steps):
            method, shape = "HOST" if step.is_host else step.method, "x".join(map(str, step.shape))
            rows.append([str(i), step.op, " ".join(step.fused), method, shape, str(step.workers)])
            rows[-1] += [f"{step.result_bytes:,}", f"{step.workspace_bytes:,}"]
            if step.seconds is not None:
                rate = f"{step.flops / step.seconds / 1e9:.1f}" if step.flops and step.seconds else ""
                rows[-1] += [f"{step.seconds * 1e6:,.1f}", rate]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                (str.ljust if 0 < i < 5 else str.rjust)(cell, widths[i]) for i, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        hosts = sum(step.is_host for step in self.steps)
        total = f"{len(self.steps)} steps, {hosts} on the host; {self.memory_bytes:,} bytes of working memory"
        return "\n".join([*lines, total + ("" if self.seconds is None else f"; {self.seconds * 1e3:.3f} ms")])


#: The steps and the working memory of each program that has run.
_log: ContextVar[list[tuple[list[NetworkStep], int]]] = ContextVar("log")


def _name(node: Node) -> str:
    problem = getattr(node.problem, "conv", node.problem)
    if problem.kind == "pointwise":
        return "elementwise" if node.post else "copy"
    if problem.kind not in ("forward", "transposed"):
        return problem.kind
    options = getattr(node.op, "options")  # noqa: B009
    kernel, stride = ("x".join(map(str, own)) for own in options.window[:2])
    words = ["conv_transpose" if options.transposed else "conv", kernel]
    words += [f"stride {stride}"] * (max(options.window.stride) > 1)
    return " ".join(words + [f"groups {options.groups}"] * (options.groups > 1))


def _row(node: Node | HostNode, steps: Sequence[Step]) -> NetworkStep:
    results = [peeked(y.spec) for y in writes_of(node)]
    elements = max((prod(peeked(value.shape)) for value in (*reads_of(node), *writes_of(node))), default=0)
    if isinstance(node, HostNode):
        op, fused, method, flops = node.name, tuple[str, ...](), "host", 0
    else:
        first, *others = nodes = node.op.nodes if isinstance(node.op, InBands) else [node]
        op, flops = _name(first), sum(peeked(own.problem).flops for own in nodes if not own.is_empty)
        fused = tuple(step.name for step in first.post)
        for own in others:
            fused += (f"| {_name(own)}", *(step.name for step in own.post))
        method = "host" if steps and all(step.host for step in steps) else choose(node)[1].solver.name
    return NetworkStep(
        *(op, fused, method, results[0].shape if results else (), elements),
        max((step.workers for step in steps), default=1),
        sum(prod(y.shape) * y.dtype.itemsize for y in results),
        max((step.workers * peek(step.scratch_bytes) for step in steps), default=0),
        flops,
    )


def observer(graph: Graph, steps: Sequence[Sequence[Step]]) -> Callable[[Sequence[float], int], None]:
    """Takes the times of a program's steps, by node. The program then serves only these sizes."""
    rows = [(_row(node, own), len(own)) for node, own in zip(graph.nodes, steps, strict=True)]
    for value in graph.inputs:
        fixed(value.spec)

    def report(seconds: Sequence[float], memory_bytes: int) -> None:
        times = iter(seconds)
        timed = [row._replace(seconds=sum(next(times) for _ in range(count))) for row, count in rows if count]
        _log.get([]).append((timed, memory_bytes))

    return report


def _observed(call: Callable[[], object]) -> tuple[list[NetworkStep], int]:
    log: list[tuple[list[NetworkStep], int]] = []
    token = _log.set(log)
    try:
        with settings.restored(settings.current()._replace(is_observed=True)):
            call()
    finally:
        _log.reset(token)
    return [step for steps, _ in log for step in steps], max((size for _, size in log), default=0)


def plan_of_call(call: Callable[[], object], is_timed: bool) -> NetworkPlan:
    """The first call is left out, since it also runs the programs that make constants."""
    _observed(call)
    start, (steps, memory_bytes) = perf_counter(), _observed(call)
    for runs in range(1, MOST_RUNS if is_timed else 0):
        if runs >= FEWEST_RUNS and perf_counter() > start + PROFILE_SECONDS:
            break
        again = _observed(call)[0]
        if len(again) == len(steps):  # a model with random branches may differ
            steps = [min(pair, key=lambda step: step.seconds or 0) for pair in zip(steps, again, strict=True)]
    return NetworkPlan(steps, memory_bytes, is_timed)
