"""Calls a function with tracers, and makes what it returns from the results of its program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastconv._api.tracing import composites, indexing  # noqa: F401  (they register their rules)
from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.effects import ArgumentView, Change, make_changes
from fastconv._api.tracing.tracer import Recorder, Tracer, refuse
from fastconv._api.tracing.trees import Form, flatten, unflatten
from fastconv._core import settings
from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph
from fastconv._graph.passes.flow import Flow
from fastconv._graph.values import Value


class Recording(NamedTuple):
    """A program's results are those of the function, and then the source of each change."""

    form: Form
    scalars: Sequence[int]  #: the results without dimensions
    changes: Sequence[Change]
    is_repeatable: bool

    def returned(self, results: Sequence[Array], arguments: Sequence[Array] = ()) -> Any:
        """It also makes the changes, unless the call is only being explained."""
        if self.changes and not settings.current().is_observed:
            make_changes(self.changes, results[-len(self.changes) :], arguments)
        arrays = list(results)
        for i in self.scalars:
            arrays[i] = arrays[i][()]
        return unflatten(self.form, iter(arrays))


def _changes(recorder: Recorder, inputs: Sequence[Value]) -> list[Change]:
    graph, changes = recorder.graph, []
    flow, originals = Flow(graph), dict(zip(inputs, graph.inputs, strict=False))

    def target(given: Value | Array) -> ArgumentView | Array:
        if isinstance(given, Value):
            if not flow.uses(given) and originals.get(given, given).memory.slot is not None:
                return ArgumentView.of(originals.get(given, given))
        elif not recorder.constants.has_read(given):
            recorder.constants.add_changed(given)
            return given
        refuse(
            "running statistics that the function computes, reads or returns",
            "pass batch_norm arrays that it alone uses: arguments, or ones that the function closes over",
        )

    for function, source, targets in recorder.changes:
        changes.append(Change(function, [target(given) for given in targets]))
        graph.results += (source,)
    return changes


def record(
    function: Callable[..., Any], constants: Constants, graph: Graph, inputs: Sequence[Value], form: Form
) -> Recording:
    """`inputs` stand for the graph's own. Without a form, the arguments are just arrays."""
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
    return Recording(
        returned, scalars, _changes(recorder, inputs) if recorder.changes else (), graph.is_repeatable
    )
