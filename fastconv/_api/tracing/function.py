"""A Python function, traced once for each size class."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.effects import GENERATORS
from fastconv._api.tracing.recording import record
from fastconv._api.tracing.trees import Form, flatten
from fastconv._core.dtypes import KNOWN
from fastconv._core.traced import Traced
from fastconv._graph.graph import Graph
from fastconv._graph.passes import optimize
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled

_PLAIN: dict[str, Any] = {}


def _build(
    function: Callable[..., Any], constants: Constants, graph: Graph, *inputs: Value, form: Form = None
) -> Sequence[Value]:
    """A program with changes returns a `partial`, which takes the arguments."""
    graph.is_network = True
    recording = record(function, constants, graph, inputs, form)
    if recording.changes:
        graph.assemble = partial(partial, recording.returned)
    elif recording.form is not None or recording.scalars:
        graph.assemble = recording.returned
    optimize(graph)
    return graph.results


def with_generators(generators: Sequence[Any], call: Callable[..., Any], *arguments: Any) -> Any:
    if not generators:
        return call(*arguments)
    token = GENERATORS.set(generators)
    try:
        return call(*arguments)
    finally:
        GENERATORS.reset(token)


class TracedFunction:
    def __init__(self, function: Callable[..., Any], workers: int | None) -> None:
        self.function, self.constants = function, Constants()
        self.compiled = compiled(partial(_build, function, self.constants), workers)

    def run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Within the trace of another network, the function becomes part of that."""
        if not keywords:
            for x in args:
                if type(x) is not np.ndarray or x.dtype not in KNOWN:
                    break
            else:
                result = self.compiled.run(args, None, _PLAIN)
                return result(args) if type(result) is partial else result
        leaves, generators = list[Any](), list[Any]()
        form = flatten((args, keywords), leaves, "the arguments", generators)
        if any(isinstance(leaf, Traced) for leaf in leaves):
            return self.function(*args, **keywords)
        result = with_generators(generators, self.compiled.run, tuple(leaves), None, {"form": form})
        return result(leaves) if type(result) is partial else result
