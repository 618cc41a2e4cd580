"""`vjp` of a traced function."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.inputs import checked_gradient
from fastconv._api.tracing.constants import Constants
from fastconv._api.tracing.function import with_generators
from fastconv._api.tracing.recording import Recording, record
from fastconv._api.tracing.trees import Form, flatten, for_each_leaf, with_leaves
from fastconv._core import checks, settings
from fastconv._core.dtypes import Array, DType, is_float
from fastconv._core.traced import Traced
from fastconv._graph.trace import graph_of
from fastconv._kernels.calls.cache import Compiled
from fastconv._kernels.calls.program import Program
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._planner.cache import MOST_PROGRAMS
from fastconv._planner.taped import Taped, dense_input


class _Layout(NamedTuple):
    """Of a result."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]

    def gradient(self, given: Any) -> Array | None:
        """Laid out as the result is."""
        if given is None or not is_float(self.dtype):
            return None
        dy = checked_gradient(given, self.shape)
        steps = zip(dy.shape, dy.strides, self.strides, strict=True)
        if dy.dtype == self.dtype and dy.flags.aligned and all(size == 1 or a == b for size, a, b in steps):
            return dy
        copy: Array = np.ndarray(
            self.shape, self.dtype, aligned_bytes(dy.size * self.dtype.itemsize), 0, self.strides
        )
        np.copyto(copy, dy, "unsafe")
        return copy


class _Spare:
    """The last tape that a backward pass has finished with. Fresh memory would cost a fault per page.

    Its owner can have it back until another call takes it. Only ``pop`` hands it out, so threads are safe.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[object, Array]] = []

    def give(self, owner: object, tape: Array) -> None:
        self._kept[:] = [(owner, tape)]

    def take(self, size: int, owner: object) -> tuple[Array, bool]:
        """Also whether it is still as `owner` left it."""
        with suppress(IndexError):
            last, tape = self._kept.pop()
            if size <= len(tape) <= 2 * size:
                return tape, last is owner
            del tape
        return aligned_bytes(size), False


class _Backward:
    """After its first call it lets the next forward pass have its tape, and makes that again if need be."""

    def __init__(
        self, spare: _Spare, taped: Taped, recording: Recording, size: int, form: Form, leaves: Any
    ) -> None:
        self._spare, self._taped, self._recording, self._size = spare, taped, recording, size
        self._form, self._leaves, self._token = (tuple, *form[1][1:], *form[2][2:]), leaves, object()
        self._held = [spare.take(size, self._token)[0]]

    def forward(self) -> Any:
        results = self._taped.forward(self._leaves, self._held[0])
        self._layouts = [_Layout(y.shape, y.dtype, y.strides) for y in results]
        return self._recording.returned(results, self._leaves)

    def __call__(self, dy: Any = ..., needs: Any = True) -> tuple[Any, ...]:
        """The gradient of each argument, in its structure. None stands for zeros in `dy`."""
        if dy is ...:
            if self._recording.form is not None or prod(self._layouts[0].shape) != 1:
                raise TypeError("backward needs the gradient of the result, unless that is one number")
            dy = np.ones(*self._layouts[0][:2])
        given = for_each_leaf(self._recording.form, dy, "dy", "the result", (type(None),))
        given += [None] * len(self._recording.changes)
        dys = [layout.gradient(own) for layout, own in zip(self._layouts, given, strict=True)]
        flags = for_each_leaf(self._form, needs, "needs", "the arguments", (bool, np.bool_))
        wanted = [
            checks.flag("each of needs", flag) and is_float(leaf.dtype)
            for flag, leaf in zip(flags, self._leaves, strict=True)
        ]
        found = iter(self._run(dys, wanted) if any(wanted) else ())
        gradients: tuple[Any, ...] = with_leaves(self._form, (next(found) if own else None for own in wanted))
        return gradients

    def _run(self, dys: Sequence[Array | None], needs: Sequence[bool]) -> list[Array]:
        if not self._recording.is_repeatable:
            return self._taped.backward(self._leaves, self._held[0], dys, needs)
        try:
            tape = self._held.pop()
        except IndexError:
            tape, is_intact = self._spare.take(self._size, self._token)
            if not is_intact:
                self._taped.forward(self._leaves, tape)
        try:
            return self._taped.backward(self._leaves, tape, dys, needs)
        finally:
            self._spare.give(self._token, tape)


def _compile(
    function: Callable[..., Any],
    constants: Constants,
    workers: int | None,
    is_network: bool,
    arguments: tuple[Any, ...],
    out: None,
    options: dict[str, Any],
    *described: Any,
) -> Program:
    """The program gives the `Taped`, the `Recording` and the bytes of the tape."""
    with settings.with_workers(workers):
        graph, given = graph_of(arguments, False, *described)
        graph.is_network = is_network
        inputs = [dense_input(graph, value) for value in given]
        recording = record(function, constants, graph, inputs, options["form"])
        taped = Taped(graph, inputs)
        return taped.sizer(lambda size: (taped, recording, size))


class Differentiated:
    """A function, with its forward and backward programs. Unless `is_network`, results keep memory orders."""

    def __init__(
        self, function: Callable[..., Any], constants: Constants, workers: int | None, is_network: bool = True
    ) -> None:
        self._programs = Compiled(partial(_compile, function, constants, workers, is_network), MOST_PROGRAMS)
        self._spare = _Spare() if is_network else None

    def vjp(
        self, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        leaves, generators = list[Any](), list[Any]()
        form = flatten((args, keywords), leaves, "the arguments", generators)
        if any(isinstance(leaf, Traced) for leaf in leaves):
            raise TypeError("Network cannot record vjp; call it on the network, from outside")
        taped, recording, size = self._programs.run(tuple(leaves), None, {"form": form})
        backward = _Backward(self._spare or _Spare(), taped, recording, size, form, leaves)
        return with_generators(generators, backward.forward), backward.__call__
