"""Makes a function that builds a graph into one that runs it, and keeps its programs."""

from functools import partial
from typing import Any

from fastconv._core import settings
from fastconv._graph.graph import Graph
from fastconv._graph.trace import Build, trace
from fastconv._kernels.calls.cache import Compiled
from fastconv._kernels.calls.program import Program
from fastconv._planner.bands import band
from fastconv._planner.lower import lower
from fastconv._planner.report import observer

#: Of each function and each prepared layer. A program serves a size class, and takes a few kilobytes.
MOST_PROGRAMS = 512


class DryRun(Exception):
    """What a call raises under `settings.dry_run`, once its arguments have been checked."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph


def _compile(build: Build, workers: int | None, *call: Any) -> Program:
    own = settings.current()
    with settings.with_workers(workers):
        graph = trace(build, *call)
        if own.is_dry_run:
            raise DryRun(graph)
        if graph.is_network:
            graph.formulas.is_elastic = own.workspace_limit is None  # such plans take more scratch
            if not graph.formulas.is_stream:  # whose chunks fit the cache
                band(graph)
        return lower(graph, observer if own.is_observed else None)


def compiled(build: Build, workers: int | None = None) -> Compiled:
    """``run(arguments, out, options)`` of the result computes ``build(graph, *arguments, **options)``.

    `build` runs once for a size class. It gets a `Value` for each array and float, and ``out`` in the graph.
    `workers` takes the place of the setting.
    """
    return Compiled(partial(_compile, build, workers), MOST_PROGRAMS, build)
