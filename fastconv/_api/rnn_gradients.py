"""`vjp` of the recurrent functions."""

from contextlib import suppress
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array, as_weight
from fastconv._api.rnn_calls import as_operands, as_states, build, forward, run_checked, selected
from fastconv._api.rnn_dropout import check_rng, layer_by_layer
from fastconv._api.traced_vjp import as_floats, differentiated, with_python_numbers
from fastconv._core import checks, settings
from fastconv._core.cells import CELLS
from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.rnn.layout import tape_size
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._planner.cache import compiled

#: Memory of finished tapes that is kept for the next ones. Fresh memory would cost a fault per page.
KEPT_BYTES = 64 << 20

_kept: list[Array] = []
_DEFAULTS = {"lengths": None, "batch_first": False, "reverse": False, "merge": "concat", "prefix": ""}
_DEFAULTS |= {"method": "auto", "workers": None}


class Tape:
    """What forward leaves for backward. `reals` is valid only while it lives."""

    memory: Array | None = None

    def __init__(self, like: Array) -> None:
        self.memory = _take(len(like) * like.itemsize)
        self.reals: Array = np.ndarray(len(like), like.dtype, self.memory)

    def __del__(self, kept: list[Array] = _kept, most: int = KEPT_BYTES) -> None:
        # The defaults outlive the module's globals, which may be gone when the interpreter exits.
        if self.memory is not None and len(self.memory) <= most:
            kept.append(self.memory)
            while len(kept) > 8 or sum(map(len, kept)) > most:
                del kept[:1]


def _take(size: int) -> Array:
    """Kept memory that is not far too large, or else new. Only ``pop`` hands any out, so threads are safe."""
    with suppress(IndexError):
        for _ in range(len(_kept)):
            memory = _kept.pop()
            if size <= len(memory) <= 2 * size:
                return memory
            _kept.insert(0, memory)
    return aligned_bytes(size)


def _describe_tape(graph: Graph, operands: Any, *weights: Any, **options: Any) -> Value:
    """An empty array with the length and type of the tape. Only a dry run gets a node: that of backward."""
    unused: Any = Graph(graph.formulas, (), None)
    build(unused, operands, *weights, **options)
    problem = unused.nodes[-1].problem
    size, dtype = tape_size(problem), np.dtype(problem.dtype)
    if settings.current().is_dry_run:
        build(graph, (*operands, Value.new(TensorSpec.dense((size,), dtype))), *weights, **options)
    return Value.new(TensorSpec.dense((size, 0), dtype))


_tape_like, _backward = compiled(_describe_tape), compiled(build)


def _with_dropout(cell: str, x: Any, weights: Any, state: Any, attention: Any, given: dict[str, Any]) -> Any:
    options = [given.get(name, default) for name, default in _DEFAULTS.items()]
    return layer_by_layer(given["dropout"], given["rng"], cell, x, weights, state, attention, *options)


def _record_with_dropout(
    cell: str, x: Any, weights: Any, state: Any, attention: Any, given: dict[str, Any]
) -> Any:
    """As a network of the layers and the masks between them."""
    if settings.current().is_dry_run:
        raise TypeError(
            "with dropout each layer has a plan of its own; explain the vjp of a Network that calls it"
        )
    is_pair, arrays = CELLS[cell].has_memory, selected(weights, given.get("prefix", ""))
    *operands, lengths = as_operands(is_pair, x, state, attention, given.get("lengths"))
    check_rng(given.get("rng"))
    x, h, c, attention, *floats = as_floats([*operands, *map(as_array, arrays, arrays.values())])
    state, named = (h, c) if is_pair and state is not None else h, dict(zip(arrays, floats, strict=True))
    options = {
        name: with_python_numbers(own) for name, own in given.items() if name not in ("lengths", "rng")
    }
    options |= {
        "lengths": None if lengths is None else lengths.copy(),
        "rng": np.random.default_rng(given.get("rng")),
    }
    result, whole = differentiated(_with_dropout, cell).vjp((x, named, state, attention, options), {})

    def backward(dy: Any, dstate: Any = None) -> tuple[Any, ...]:
        """The gradients of `x`, the weights, the state and any attention. None stands for zeros."""
        return whole((dy, dstate), (True, True, True, True, False))[: 3 + (attention is not None)]

    return result, backward


def recurrent_vjp(
    cell: str, x: Any, weights: Any, state: Any = None, attention: Any = None, **given: Any
) -> Any:
    """Run forward with a tape, and return what `vjp` does."""
    if checks.fraction("dropout", given.get("dropout", 0.0)):
        return _record_with_dropout(cell, x, weights, state, attention, given)
    prefix, workers, is_pair = given.get("prefix", ""), given.get("workers"), CELLS[cell].has_memory
    arrays, then, batch_first = selected(weights, prefix), settings.current(), given.get("batch_first", False)
    lengths = None if given.get("lengths") is None else as_array("lengths", given["lengths"]).copy()
    operands = as_operands(is_pair, x, state, attention, lengths)
    named = [*arrays], [*map(as_weight, arrays.values())]
    form = cell, prefix, given.get("reverse", False), given.get("merge", "concat")
    of_forward = {"form": form, "options": (batch_first, given.get("method", "auto"), workers)}
    of_backward = {"form": form, "options": (batch_first, "auto", workers), "backward": True}
    tape = Tape(run_checked(_tape_like, (operands, *named), lengths, of_backward))
    results = forward.run(((*operands, tape.reals), *named), None, of_forward)

    def backward(dy: Any, dstate: Any = None) -> tuple[Any, ...]:
        """The gradients of `x`, the weights, the state and any attention. None stands for zeros."""
        dstates = as_states("dstate", dstate, is_pair)
        own = (*operands, tape.reals, None if dy is None else as_array("dy", dy), *dstates)
        with settings.restored(then):  # a tape suits one instruction set only
            gradients = iter(_backward.run((own, *named), None, of_backward))
        dx, dh, dc = next(gradients), next(gradients), next(gradients) if is_pair else None
        dh, dc = None if operands[1] is None else dh, None if operands[2] is None else dc
        dweights = {key: next(gradients) for key in arrays}
        return dx, dweights, (dh, dc) if is_pair and state is not None else dh, *gradients

    return (results[0], results[1:]) if is_pair else results, backward
