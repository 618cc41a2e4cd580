"""Streams a function: it is traced on a long signal, and that graph is rewritten for each class of chunks."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from fastconv._api.stream.plans import ChunkCall, Rewrite
from fastconv._api.stream.run import Stream, as_chunk
from fastconv._api.tracing.function import TracedFunction
from fastconv._api.tracing.recording import record
from fastconv._api.tracing.trees import Form, flatten
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.streams.counts import Unstreamable
from fastconv._graph.streams.network import Trace, unpinned
from fastconv._graph.values import Value

_PLAIN = {"form": None}


def _source(
    traced: TracedFunction, graph: Graph, signals: Sequence[Value], length: int, given: Any, form: Form
) -> Rewrite:
    with unpinned(graph.formulas, length):
        recording = record(traced.function, traced.constants, graph, (*signals, *given), form)
    if recording.changes or not recording.is_repeatable:
        raise Unstreamable("cannot stream a network that trains, with dropout or a batch_norm")
    is_plain = recording.form is None and not recording.scalars
    return Rewrite(
        Trace(graph, signals, length, {}).rewrite, itemgetter(0) if is_plain else recording.returned
    )


class FunctionStream:
    def __init__(self, traced: TracedFunction, workers: int | None) -> None:
        self.stream = Stream(partial(_source, traced), workers)

    def advance(
        self, chunks: tuple[Any, ...], state: Any, flush: object, axis: int | None, keywords: dict[str, Any]
    ) -> tuple[Any, Any]:
        if len(chunks) == 1 and not keywords and type(chunks[0]) is np.ndarray:
            values, meaning = as_chunk(chunks[0])
            return self.stream.advance(ChunkCall((values,), (), _PLAIN), meaning, state, flush, axis)
        arrays, meanings = zip(*map(as_chunk, chunks), strict=True)
        args = [
            own if isinstance(own, Quantized) else array for own, array in zip(chunks, arrays, strict=True)
        ]
        leaves: list[Any] = []
        form = flatten((args, keywords), leaves, "the arguments")
        given = tuple(leaves[len(arrays) :])
        return self.stream.advance(ChunkCall(arrays, given, {"form": form}), meanings[0], state, flush, axis)
