"""Dropout between the layers of a recurrent stack. It works on arrays and on tracers alike."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array
from fastconv._api.rnn_calls import as_states, call, selected
from fastconv._api.tracing.effects import GeneratorArgument, draw_uniform
from fastconv._core import checks
from fastconv._core.cells import CELLS
from fastconv._core.dtypes import FLOAT32
from fastconv._core.traced import Traced
from fastconv._graph.ops.rnn_weights import KEY, read_stack


def check_rng(rng: Any) -> None:
    if type(rng) is not GeneratorArgument:
        try:
            np.random.default_rng(rng)
        except (TypeError, ValueError):
            raise TypeError(
                f"rng must be a NumPy Generator, a seed or None, got {checks.shown(rng)}"
            ) from None


def _drawn(rng: Any, layers: int, like: Any) -> Any:
    """One draw serves all layers, so that a seed gives each its own mask."""
    if isinstance(like, Traced):
        return like.record_draw(rng, layers)
    draw_uniform(rng, uniform := np.empty((layers, *like.shape), FLOAT32))
    return uniform


def layer_by_layer(
    dropout: float, rng: Any, cell: str, x: Any, weights: Mapping[str, Any], *others: Any
) -> tuple[Any, Any]:
    """The arguments from `cell` on are those of `call`."""
    state, attention, lengths, batch_first, reverse, merge, prefix, *options = others
    arrays, is_pair = selected(weights, prefix), CELLS[cell].has_memory
    network = read_stack(cell, arrays, prefix, reverse, merge).network
    check_rng(rng)
    if network.layers == 1:
        return call(cell, x, weights, *others)
    states, ways, finals, x = as_states("state", state, is_pair), network.directions, [], as_array("x", x)
    for part in states:
        if part is not None and part.shape[:1] != (network.layers * ways,):
            raise ValueError(
                f"state has shape {part.shape} but needs layers * directions = {network.layers * ways} first"
            )
    by_layer: list[dict[str, Any]] = [{} for _ in range(network.layers)]
    for key, array in arrays.items():
        kind, layer, way = re.fullmatch(KEY, key[len(prefix) :]).groups("")  # type: ignore[union-attr]
        by_layer[int(layer or 0)][kind + way] = array
    uniform: Any = None
    for i, own in enumerate(by_layer):
        if i:
            uniform = _drawn(rng, network.layers - 1, x) if uniform is None else uniform
            x = np.where(uniform[i - 1] >= dropout, x * (1 / (1 - dropout) if dropout < 1 else 0), 0).astype(
                x.dtype
            )
        h, c = (None if part is None else part[i * ways : (i + 1) * ways] for part in states)
        x, final = call(
            cell,
            x,
            own,
            (h, c) if is_pair else h,
            attention,
            lengths,
            batch_first,
            reverse,
            merge,
            "",
            *options,
        )
        finals.append(final if is_pair else (final,))
    joined = tuple(np.concatenate(parts) for parts in zip(*finals, strict=True))
    return x, joined if is_pair else joined[0]
