"""A Python function, traced once for each size class."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastconv._api.tracing import shapes  # noqa: F401  (it registers its rules)
from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.tracer import Recorder, Tracer
from fastconv._api.tracing.trees import Form, flatten, unflatten
from fastconv._core.dtypes import KNOWN, Array
from fastconv._core.traced import Traced
from fastconv._graph.graph import Graph
from fastconv._graph.passes import optimize
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled

_PLAIN: dict[str, Any] = {}


def _assemble(form: Form, scalars: Sequence[int], arrays: list[Array]) -> Any:
    for i in scalars:
        arrays[i] = arrays[i][()]
    return unflatten(form, iter(arrays))


def _build(
    function: Callable[..., Any], constants: Constants, graph: Graph, *inputs: Value, form: Form = None
) -> Sequence[Value]:
    """Without a form, the arguments are just arrays."""
    graph.is_network = True
    recorder, leaves = Recorder(graph, constants), list[Any]()
    tracers = [Tracer(recorder, value).frozen() for value in inputs]
    try:
        args, keywords = (tracers, {}) if form is None else unflatten(form, iter(tracers))
        returned = flatten(function(*args, **keywords), leaves, "the results")
        graph.results = tuple(map(recorder.value, leaves))
    finally:
        recorder.is_over = True
    recorder.constants.finish()
    scalars = [i for i, value in enumerate(graph.results) if not value.shape]
    if returned is not None or scalars:
        graph.assemble = partial(_assemble, returned, scalars)
    optimize(graph)
    return graph.results


class TracedFunction:
    def __init__(self, function: Callable[..., Any], workers: int | None) -> None:
        self.function, self.compiled = function, compiled(partial(_build, function, Constants()), workers)

    def run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Within the trace of another network, the function becomes part of that."""
        if not keywords:
            for x in args:
                if type(x) is not np.ndarray or x.dtype not in KNOWN:
                    break
            else:
                return self.compiled.run(args, None, _PLAIN)
        leaves: list[Any] = []
        form = flatten((args, keywords), leaves, "the arguments")
        if any(isinstance(leaf, Traced) for leaf in leaves):
            return self.function(*args, **keywords)
        return self.compiled.run(tuple(leaves), None, {"form": form})
