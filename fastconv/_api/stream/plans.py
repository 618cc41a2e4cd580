"""Finds a stream's axis of time, a length to trace it on, and the layout of its state."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph
from fastconv._graph.ops.shape import axis_of
from fastconv._graph.streams.chunks import ChunkBuilder, Signal
from fastconv._graph.streams.counts import Count, Unstreamable
from fastconv._graph.streams.layout import Output, StateLayout, batch_axis
from fastconv._graph.streams.network import PinnedLength
from fastconv._graph.values import TensorSpec, Value, check_on_host
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled

#: Networks are traced on about so many cells, a multiple of the usual strides. No memory is taken for them.
LONG = 2**12 * 3**2 * 5**2 * 7
#: One more is the likeliest to show any padding up to a whole stride. Skips may need another remainder.
_PROBES = ((LONG + 1, LONG), (LONG * 3**2 * 5 * 7 * 11 * 13, *range(LONG + 2, LONG + 256)))
_ENDS = "where its result ends depends on a branch on the length; crop and pad by slices, // and %"


class Rewrite(NamedTuple):
    """What is streamed."""

    advance: Callable[[ChunkBuilder, Sequence[Signal]], Sequence[Value]]  #: adds the nodes for one chunk
    assemble: Callable[[list[Array]], Any]  #: makes what the caller gets of their results


#: ``source(graph, signals, length, given, **options)`` may trace on `signals`, which have that length.
Source = Callable[..., Rewrite]


class ChunkCall(NamedTuple):
    chunks: tuple[Array, ...]
    given: Any  #: for the source: a tree of other arguments, and its options
    options: dict[str, Any]


class StreamPlan(NamedTuple):
    layout: StateLayout
    log_counts: Callable[[int], list[int]]  #: the layout's, cached
    time: int = 0
    probe: int = 0  #: the length that is traced
    key: Any = None  #: of the calls that it is known to serve


def signals_of(builder: ChunkBuilder, chunks: Sequence[Value], time: int, length: int) -> list[Signal]:
    axis, total = batch_axis(chunks[0].shape, time), Count(builder.clock.position, builder.clock.position)
    axes = [axis if axis is not None and chunk.shape[axis] == builder.batch else None for chunk in chunks]
    return [Signal(x.sliced(time, 0, length), time, own, total) for x, own in zip(chunks, axes, strict=True)]


def survey(
    source: Source, graph: Graph, chunks: Sequence[Value], given: Any, probe: int, time: int, **options: Any
) -> tuple[Rewrite, ChunkBuilder]:
    """Trace the source, and let a builder find what it must remember. The graph gets no node."""
    for value in graph.inputs:
        check_on_host("an array", value)
    axis, long = batch_axis(chunks[0].shape, time), []
    for chunk in chunks:
        sizes = [probe if i == time else n if i == axis else int(n) for i, n in enumerate(chunk.shape)]
        long.append(Value.new(TensorSpec.dense(sizes, chunk.dtype)))
    traced, unused = (Graph(graph.formulas, graph.inputs, None) for _ in range(2))
    graph.is_network = traced.is_network = unused.is_network = True
    rewrite = source(traced, long, probe, given, **options)
    builder, graph.workers = (
        ChunkBuilder(unused, 1 if axis is None else chunks[0].shape[axis]),
        traced.workers,
    )
    rewrite.advance(builder, signals_of(builder, chunks, time, 0))
    return rewrite, builder


def _describe(
    source: Source, graph: Graph, chunks: Any, given: Any, probe: Any, **options: Any
) -> list[Value]:
    """A program without steps, so that a layout is kept for all the batches that it serves."""
    layout = survey(source, graph, chunks, given, *probe, **options)[1].layout()
    plan = StreamPlan(layout, lru_cache(maxsize=4096)(layout.log_counts))
    graph.assemble = lambda _: plan
    return []


def _failure(call: ChunkCall, error: Exception) -> ValueError:
    shape = call.chunks[0].shape
    return ValueError(f"cannot stream chunks of shape {shape}, since a long signal like them fails: {error}")


class StreamPlans:
    """Of one source. Unless it `is_traced`, any length serves, and the caller names the axis."""

    def __init__(self, source: Source, workers: int | None, is_traced: bool) -> None:
        self._described, self._is_traced = compiled(partial(_describe, source), workers), is_traced
        #: The axis of time and the probe, by the rank of the chunks and any axis that was named.
        self._probes: dict[tuple[int, int | None], tuple[int, int]] = {}

    def probe_for(self, call: ChunkCall, axis: int | None) -> tuple[int, int]:
        """The axis of time, and a length on which the source can be traced."""
        ndim = call.chunks[0].ndim
        if axis is not None:
            axis = axis_of(checks.integer("axis", axis), ndim)
            if not self._is_traced:
                return axis, LONG
        if (ndim, axis) not in self._probes:
            plan = self._for_all_lengths(call, self._search(call, axis))
            self._probes[ndim, axis] = plan.time, plan.probe
        return self._probes[ndim, axis]

    def plan(self, call: ChunkCall, time: int, probe: int) -> StreamPlan:
        try:
            return self._plan(call, time, probe)
        except ValueError as error:
            if not self._is_traced or isinstance(error, Unstreamable):
                raise ValueError(str(error)) from None
            raise _failure(call, error) from error

    def _plan(self, call: ChunkCall, time: int, probe: int) -> StreamPlan:
        arguments = call.chunks, call.given, Shape((probe,))
        plan: StreamPlan = self._described.run(arguments, None, {"time": time, **call.options})
        return plan._replace(time=time, probe=probe)

    def _tried(
        self, call: ChunkCall, time: int, probes: Sequence[int], errors: list[Exception]
    ) -> Iterator[StreamPlan]:
        """For the first of the lengths that the network takes, unless it is refused."""
        for probe in probes:
            try:
                yield self._plan(call, time, probe)
                return
            except (ValueError, IndexError, AssertionError) as error:
                errors.append(error)
                if isinstance(error, Unstreamable):
                    return

    def _search(self, call: ChunkCall, axis: int | None) -> StreamPlan:
        """Time is the last axis that may have any length, and that is not just a batch to the layers.

        Once one is refused, only an axis that is plainly meant may take its place.
        """
        ndim, errors = call.chunks[0].ndim, list[Exception]()
        for probes in _PROBES:
            for time in range(ndim)[::-1] if axis is None else [axis]:
                is_first = not any(isinstance(error, Unstreamable) for error in errors)
                for plan in self._tried(call, time, probes, errors):
                    roles = plan.layout.roles
                    is_likely = bool(roles - {"batch"}) or (not roles and time >= ndim - 2)
                    if axis is not None or (is_likely if is_first else roles - {"batch"} == {"time"}):
                        return plan
            for error in sorted(errors, key=lambda error: isinstance(error, PinnedLength)):
                if isinstance(error, Unstreamable):
                    raise ValueError(str(error)) from None
        if not errors:
            raise ValueError("cannot tell which axis of the chunk is time; pass axis=")
        raise _failure(call, errors[0]) from errors[0]

    def _for_all_lengths(self, call: ChunkCall, first: StreamPlan) -> StreamPlan:
        """A network may branch on its length's remainder, or pin it. So traces on several are compared."""
        period, plans = first.layout.form.period, [first]
        for rest in sorted({*range(min(period, 6)), period // 3, period // 2, period // 2 + 1, period - 1}):
            plans += self._tried(call, first.time, [LONG + rest % period], [])
        if any(plan.layout.starts != first.layout.starts for plan in plans):
            raise ValueError(
                "cannot stream a network in which the padding before a layer, or the start of a slice, "
                "depends on the length of the whole signal"
            )
        for plan in plans:
            if all(own.known <= right.traced for other in plans for own, right in _outputs(plan, other)):
                return plan
        raise ValueError(f"cannot stream this network: {_ENDS}")

    def last_probe(self, call: ChunkCall, plan: StreamPlan, position: int) -> int:
        """How a signal ends may depend on its length's remainder, so a flush is traced on the same."""
        length, period = call.chunks[0].shape[plan.time], plan.layout.form.period
        if (whole := position + length) and plan.layout.is_too_short(whole):
            raise ValueError(
                f"cannot flush a signal of length {whole}: the network crops more than that, and later "
                "sizes a slice or a padding by a length. Call the network on the whole signal"
            )
        probe = plan.probe + (whole - plan.probe) % period
        for other in self._tried(call, plan.time, [probe], []) if self._is_traced else ():
            if _progress(other.layout, position) == _progress(plan.layout, position):
                return other.probe
            if any(own.final != right.traced for own, right in _outputs(plan, other)):
                raise ValueError(f"cannot flush this stream: {_ENDS}")
        return plan.probe


def _outputs(plan: StreamPlan, other: StreamPlan) -> Iterator[tuple[Output, Output]]:
    """Of both, for the length that the other was traced on."""
    return zip(plan.layout.outputs_at(other.probe), other.layout.outputs_at(other.probe), strict=True)


def _progress(layout: StateLayout, position: int) -> object:
    return layout.form.signature, layout.counts(position), [own.known for own in layout.outputs_at(position)]
