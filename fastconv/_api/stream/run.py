"""Runs the chunks of a stream: of a layer, a chain or a network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array
from fastconv._api.stream.plans import ChunkCall, Source, StreamPlans, signals_of, survey
from fastconv._api.stream.state import (
    Chunks,
    StreamState,
    initial_state,
    new_state,
    row_count,
)
from fastconv._core import checks
from fastconv._core.dtypes import Array, common_type, is_float
from fastconv._core.quantized import Quantized
from fastconv._core.traced import Traced
from fastconv._graph.graph import Graph
from fastconv._graph.passes import optimize
from fastconv._graph.streams.layout import StateForm
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled

#: The scale and the zero point of a chunk that is not `Quantized`.
REAL = 1.0, 0


def _build(
    source: Source,
    graph: Graph,
    chunks: Sequence[Value],
    given: Any,
    numbers: tuple[int, int],
    state: tuple[str, Value, Sequence[Value]],
    is_flush: bool,
    time: int,
    **options: Any,
) -> Sequence[Value]:
    (probe, position), (signature, rows, logs), length = numbers, state, chunks[0].shape[time]
    rewrite, builder = survey(source, graph, chunks, given, probe, time, **options)
    if (layout := builder.layout()).form.signature != signature:
        raise ValueError("the network must remember other things than when the stream began; start with None")
    graph.formulas.is_stream = True
    next_rows = builder.begin(graph, layout, position, length, is_flush, rows, logs)
    graph.results = (*rewrite.advance(builder, signals_of(builder, chunks, time, length)), next_rows)
    assemble, graph.kept = rewrite.assemble, logs
    graph.assemble = lambda arrays: (assemble(arrays[:-1]), arrays[-1])
    optimize(graph)
    return graph.results


def as_chunk(chunk: Any) -> tuple[Array, tuple[float, int]]:
    """Its elements, and their scale and zero point."""
    if type(chunk) is np.ndarray:
        return as_array("chunk", chunk), REAL
    if isinstance(chunk.values if isinstance(chunk, Quantized) else chunk, Traced):
        raise TypeError(
            "Network cannot record a stream; call the layers on the signal, and stream the network"
        )
    if not isinstance(chunk, Quantized):
        return as_array("chunk", chunk), REAL
    if chunk.axis is not None:
        raise ValueError(f"chunk must have one scale, got one for each index of axis {chunk.axis}")
    return as_array("chunk", chunk.values), (float(chunk.scale), int(chunk.zero_point))


class Stream:
    """The programs of the streams of one source."""

    def __init__(self, source: Source, workers: int | None = None, is_traced: bool = True) -> None:
        self.compiled, self._plans = (
            compiled(partial(_build, source), workers),
            StreamPlans(source, workers, is_traced),
        )
        self._token = object()  # a state must not keep the weights alive

    def advance(
        self, call: ChunkCall, meaning: tuple[float, int], state: Any, flush: object, axis: int | None
    ) -> tuple[Any, StreamState | None]:
        """The outputs and the next state. `meaning` is the chunks' scale and zero point."""
        is_flush = flush is not False and checks.flag("flush", flush)
        current, plan = state, state._plan if type(state) is StreamState else None
        if plan is None or plan.key != self._key(call, plan.time, meaning, axis):
            call, current = self._admitted(call, meaning, state, axis)
            plan, state = current._plan, current if state is None or state._is_new else state
        (chunks, given, options), form, position, time = call, current._form, current._position, plan.time
        length, logs, views = chunks[0].shape[time], [], []
        if len(chunks) > 1 and any(own.shape[time] != length for own in chunks):
            raise ValueError(f"the chunks must be equally long, got shapes {[own.shape for own in chunks]}")
        if form.logs:
            counts = plan.log_counts(position), plan.log_counts(position if is_flush else position + length)
            for log, kept, old, new in zip(current._logs, form.logs, *counts, strict=False):
                logs.append(log := log.extended(kept, new - old))
                views.append(log.array[:, log.end - kept - new + old : log.end])
        probe = self._plans.last_probe(call, plan, position) if is_flush else plan.probe
        arguments = chunks, given, Shape((probe, position)), (form.signature, current._rows, views), is_flush
        y, rows = self.compiled.run(arguments, None, {"time": time, **options})
        if is_flush or not length:
            return y, None if is_flush else state
        for i, kept in enumerate(form.logs):
            if views[i].shape[1] > 2 * kept:
                logs[i] = logs[i].trimmed(kept)
        return y, current._followed_by(form.reduced(position + length), rows, logs)

    def _key(self, call: ChunkCall, time: int, meaning: tuple[float, int], axis: int | None) -> list[Any]:
        key: list[Any] = [self._token, meaning, axis, call.options]
        for chunk in call.chunks:
            shape = chunk.shape
            key += len(shape), shape[:time], shape[time + 1 :], chunk.dtype
        return key

    def _admitted(
        self, call: ChunkCall, meaning: tuple[float, int], state: Any, axis: int | None
    ) -> tuple[ChunkCall, StreamState]:
        """The call, in the type that it shares with earlier chunks; and the state, with its plan."""
        if state is not None and not isinstance(state, StreamState):
            raise TypeError(f"state must be None or what stream returned, got {type(state).__name__}")
        (first, *others), shape = call.chunks, call.chunks[0].shape
        if not shape or any(own.ndim != len(shape) for own in others):
            shapes = [own.shape for own in call.chunks]
            raise ValueError(f"chunks need an axis of time, and equally many axes; got shapes {shapes}")
        time, probe = self._plans.probe_for(call, axis)
        kind = Chunks((*shape[:time], 0, *shape[time + 1 :]), time, first.dtype, *meaning)
        old = None if state is None or state._is_new else state._chunks
        if old is not None and old[:2] != kind[:2]:
            raise ValueError(
                f"chunk has shape {shape} but the stream so far needs {old.with_size(old.time, shape[time])}"
                ", of any length; for another batch, select or stack states, or start with state=None"
            )
        if old is not None and old.dtype != first.dtype:
            promoted = common_type if is_float(old.dtype) or is_float(first.dtype) else np.result_type
            kind = kind._replace(dtype=promoted(old.dtype, first.dtype))
            call = call._replace(chunks=(first.astype(kind.dtype), *others))
        plan = self._plans.plan(call, time, probe)
        form, has_rows = plan.layout[:2]
        if state is None or old is None or old.is_empty:
            current = initial_state(kind, form, has_rows)
            current._is_new = old is None
        else:
            current = _continued(state, kind, form, has_rows)
        current._plan = plan._replace(key=self._key(call, time, meaning, axis))
        return call, current


def _continued(state: StreamState, kind: Chunks, form: StateForm, has_rows: bool) -> StreamState:
    """The same state, for chunks of this kind."""
    own = state._form
    if own.geometry != form.geometry or state._chunks[3:] != kind[3:]:
        raise ValueError(
            "state comes from layers with another kernel, stride, padding or layout, or chunks with another "
            "scale or zero point; start with None"
        )
    if (
        own.signature == form.signature
        and state._chunks == kind
        and len(state._rows) == row_count(kind, has_rows)
    ):
        return state._followed_by(state._position, state._rows, state._logs)
    return new_state(kind, form, has_rows, state._position, state._arrays())
