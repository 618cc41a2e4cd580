"""Reads a stack of recurrent layers from PyTorch's names for its weights."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fastconv._core import checks
from fastconv._core.cells import CELLS
from fastconv._core.quantized import QuantizedOperand
from fastconv._core.rnn import WEIGHT_KINDS, Network, weight_key
from fastconv._core.sizes import fixed
from fastconv._graph.values import MaybeQuantized

KEY = r"((?:weight|bias)_[a-z]+)(?:_l(0|[1-9][0-9]{0,8}))?(_reverse)?"
_TITLES = {"rnn": "a plain RNN", "gru": "a GRU", "lstm": "an LSTM"}

#: A weight's layer, direction and kind.
Place = tuple[int, int, str]
Shapes = dict[str, tuple[int, ...]]


class Stack(NamedTuple):
    network: Network
    weights: dict[tuple[int, str], MaybeQuantized]  #: by their slot and kind, in the order of their keys


def read_stack(
    cell: str, weights: Mapping[str, MaybeQuantized], prefix: str, reverse: object, merge: object
) -> Stack:
    """Check every key and shape. Either all matrices are integers, with scales by row, or no weight is."""
    shapes = {key: fixed(weight.shape) for key, weight in weights.items()}
    merge = checks.choice("merge", merge, ("concat", "sum"))
    direction = "reverse" if checks.flag("reverse", reverse) else "forward"
    keys = _keys_by_place(cell, shapes, prefix)
    layers = 1 + max((layer for layer, _, _ in keys), default=0)
    directions = 1 + max((way for _, way, _ in keys), default=0)
    kinds = {kind for _, _, kind in keys}
    needed = ["weight_ih", "weight_hh"] + ["weight_hr"] * ("weight_hr" in kinds)
    for layer in range(layers):
        for place in [(layer, way, kind) for way in range(directions) for kind in needed]:
            if place not in keys:
                mend = "" if keys or not prefix else f"; no key starts with prefix={prefix!r}"
                raise ValueError(f"weights lacks {prefix + weight_key(place[2], *place[:2])!r}{mend}")
    if directions == 2:
        if direction == "reverse":
            raise ValueError("reverse=True needs weights of one direction, but some keys end in '_reverse'")
        direction = merge

    inputs, hidden, projection = _sizes(cell, {kind: keys[0, 0, kind] for kind in needed}, shapes)
    network = Network(cell, inputs, hidden, layers, direction, projection, "weight_peephole" in kinds)
    integers = [w.is_centred for w in weights.values() if isinstance(w, QuantizedOperand)]
    if integers:
        network = network._replace(integers="centred" if all(integers) else "offset")
    for place, key in sorted(keys.items()):
        _check_shape(network, place, key, shapes[key])
    return Stack(network, {(at[0] * directions + at[1], at[2]): weights[key] for at, key in keys.items()})


def _title(cell: str) -> str:
    function = CELLS[cell].function
    return _TITLES.get(function, f"fc.{function}")


def _keys_by_place(cell: str, shapes: Shapes, prefix: str) -> dict[Place, str]:
    kinds = WEIGHT_KINDS + CELLS[cell].extra_weights
    keys: dict[Place, str] = {}
    for key in shapes:
        found = re.fullmatch(KEY, key[len(prefix) :])
        if found is None or found[1] not in kinds:
            owner = next((known[: known.rfind("weight_ih")] for known in shapes if "weight_ih" in known), "")
            mend = f"; to read only one module's keys, pass prefix={owner!r}" * (len(owner) > len(prefix))
            raise ValueError(
                f"weights has an unknown key {key!r}; {_title(cell)} takes {', '.join(kinds)}, "
                f"each followed by _l0, _l1, ... and perhaps _reverse{mend}"
            )
        place = (int(found[2] or 0), int(bool(found[3])), found[1])
        if keys.setdefault(place, key) != key:
            raise ValueError(f"weights has both {keys[place]!r} and {key!r}, which name the same array")
    return keys


def _sizes(cell: str, keys: dict[str, str], shapes: Shapes) -> tuple[int, int, int]:
    """The inputs, the hidden units and the projection, from the matrices of the first slot."""
    for key in keys.values():
        if len(shapes[key]) != 2 or 0 in shapes[key]:
            raise ValueError(f"{key} must be a matrix that is not empty, got shape {shapes[key]}")
    gates, shapes = CELLS[cell].gates, {kind: shapes[key] for kind, key in keys.items()}
    rows, size = shapes["weight_hh"]
    if "weight_hr" in shapes and rows % gates == 0:
        return shapes["weight_ih"][1], rows // gates, size
    if rows != gates * size or "weight_hr" in shapes:
        mend = ""
        if size == gates * rows:
            mend = "; if it is transposed, as in Keras, use from_keras"
        elif fitting := [name for name, other in CELLS.items() if rows == other.gates * size]:
            mend = f"; this shape fits {_title(fitting[0])}"
        elif "weight_hr" in CELLS[cell].extra_weights and "weight_hr" not in shapes:
            mend = f"; a projection needs {keys['weight_hh'].replace('weight_hh', 'weight_hr')} too"
        raise ValueError(
            f"{keys['weight_hh']} has shape {(rows, size)} but {_title(cell)} "
            f"needs ({gates} * hidden, hidden){mend}"
        )
    return shapes["weight_ih"][1], size, 0


def _check_shape(network: Network, place: Place, key: str, shape: tuple[int, ...]) -> None:
    layer, _, kind = place
    expected = network.shapes_of(layer)[kind]
    if shape == expected:
        return
    mend = ""
    if kind == "weight_ih" and layer and network.directions == 2:
        other = network._replace(direction="sum" if network.direction == "concat" else "concat")
        mend = f"; it would fit merge={other.direction!r}" * (shape == other.shapes_of(layer)[kind])
    raise ValueError(
        f"{key} has shape {shape} but must have {expected} in {_title(network.cell)} "
        f"of {network.hidden} hidden units{mend}"
    )
