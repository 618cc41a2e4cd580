"""Reads a stack of recurrent layers from PyTorch's names for its weights."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.inputs import Array, DType, as_array
from fastconv._core import checks
from fastconv._core.cells import CELLS
from fastconv._core.quantized import Quantized
from fastconv._core.rnn import WEIGHT_KINDS, Network, weight_key
from fastconv._solvers.rnn.packs import Slots

_KEY = r"((?:weight|bias)_[a-z]+)(?:_l(0|[1-9][0-9]{0,8}))?(_reverse)?"
_TITLES = {"rnn": "a plain RNN", "gru": "a GRU", "lstm": "an LSTM"}

#: A weight's layer, direction and kind.
Place = tuple[int, int, str]


def selected(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays whose keys start with `prefix`. No others are read."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if not hasattr(weights, "keys"):
        raise TypeError(
            "weights must be a mapping with keys such as 'weight_ih_l0' and 'weight_hh_l0', "
            f"got {type(weights).__name__}; for a PyTorch module, pass its state_dict()"
        )
    arrays, has_integers = dict[str, Any](), False
    for key in weights.keys():  # noqa: SIM118
        if not isinstance(key, str):
            raise ValueError(f"weights has an unknown key {key!r}; keys must be strings")
        if key.startswith(prefix):
            value = weights[key]
            if isinstance(value, Quantized):
                arrays[key], has_integers = value, True
                continue
            try:
                arrays[key] = as_array(key, value)
            except TypeError:
                if re.fullmatch(_KEY, key[len(prefix) :]):
                    raise
                arrays[key] = np.empty(0)  # `read_stack` refuses the key, which says more than its type does
    return _all_or_no_integers(arrays) if has_integers else arrays


def _all_or_no_integers(arrays: dict[str, Any]) -> dict[str, Any]:
    """Matrices stay `Quantized` if all of them are, and no sum can wrap. All else is read as real values."""
    matrices = {key: array for key, array in arrays.items() if array.ndim == 2}
    for key, matrix in matrices.items():
        if isinstance(matrix, Quantized) and matrix.axis:
            raise ValueError(f"{key} has its scales along axis 1, but must have one, or one per row: axis=0")
    kept = all(isinstance(m, Quantized) and 127 * 255 * m.shape[1] < 1 << 31 for m in matrices.values())
    return {
        key: array.dequantize() if isinstance(array, Quantized) and not (kept and key in matrices) else array
        for key, array in arrays.items()
    }


class Stack(NamedTuple):
    """What the keys and shapes of the weights say."""

    network: Network
    places: dict[str, tuple[int, str]]  #: the slot and kind of each key
    matrix_types: tuple[DType, ...]

    def slots(self, arrays: Mapping[str, Array]) -> Slots:
        slots: Slots = [{} for _ in range(self.network.layers * self.network.directions)]
        for key, (slot, kind) in self.places.items():
            slots[slot][kind] = arrays[key]
        return slots


def is_native(array: Array, dtype: DType) -> bool:
    """Whether kernels that compute in `dtype` can read an array in place, element by element."""
    return array.dtype == dtype and array.flags.aligned


def has_rows(array: Array, dtype: DType) -> bool:
    """Whether they can read its last axis in vectors. `Quantized` matrices are packed as they are."""
    if type(array) is not np.ndarray:
        return isinstance(array, Quantized)
    return is_native(array, dtype) and (array.strides[-1] == array.itemsize or array.shape[-1] <= 1)


def converted(array: Array, dtype: DType) -> Array:
    """A dense copy. What overflows becomes infinite without a warning, as in the kernels."""
    with np.errstate(all="ignore"):
        return np.array(array, dtype, order="C")


def with_rows(array: Array, dtype: DType) -> Array:
    return array if has_rows(array, dtype) else converted(array, dtype)


def read_stack(cell: str, arrays: dict[str, Any], prefix: str, reverse: object, merge: object) -> Stack:
    """Check every key and shape."""
    merge = checks.choice("merge", merge, ("concat", "sum"))
    direction = "reverse" if checks.flag("reverse", reverse) else "forward"
    keys = _keys_by_place(cell, arrays, prefix)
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

    inputs, hidden, projection = _sizes(cell, {kind: keys[0, 0, kind] for kind in needed}, arrays)
    network = Network(cell, inputs, hidden, layers, direction, projection, "weight_peephole" in kinds)
    integers = [array._is_centred() for array in arrays.values() if isinstance(array, Quantized)]
    if integers:
        network = network._replace(integers="centred" if all(integers) else "offset")
    for place, key in sorted(keys.items()):
        _check_shape(network, place, key, arrays[key].shape)
    places = {key: (layer * directions + way, kind) for (layer, way, kind), key in keys.items()}
    return Stack(network, places, tuple({array.dtype for array in arrays.values() if array.ndim == 2}))


def _title(cell: str) -> str:
    function = CELLS[cell].function
    return _TITLES.get(function, f"fc.{function}")


def _keys_by_place(cell: str, arrays: dict[str, Array], prefix: str) -> dict[Place, str]:
    kinds = WEIGHT_KINDS + CELLS[cell].extra_weights
    keys: dict[Place, str] = {}
    for key in arrays:
        found = re.fullmatch(_KEY, key[len(prefix) :])
        if found is None or found[1] not in kinds:
            owner = next((known[: known.rfind("weight_ih")] for known in arrays if "weight_ih" in known), "")
            mend = f"; to read only one module's keys, pass prefix={owner!r}" * (len(owner) > len(prefix))
            raise ValueError(
                f"weights has an unknown key {key!r}; {_title(cell)} takes {', '.join(kinds)}, "
                f"each followed by _l0, _l1, ... and perhaps _reverse{mend}"
            )
        place = (int(found[2] or 0), int(bool(found[3])), found[1])
        if keys.setdefault(place, key) != key:
            raise ValueError(f"weights has both {keys[place]!r} and {key!r}, which name the same array")
    return keys


def _sizes(cell: str, keys: dict[str, str], arrays: dict[str, Array]) -> tuple[int, int, int]:
    """The inputs, the hidden units and the projection, from the matrices of the first slot."""
    for key in keys.values():
        if arrays[key].ndim != 2 or arrays[key].size == 0:
            raise ValueError(f"{key} must be a matrix that is not empty, got shape {arrays[key].shape}")
    gates, shapes = CELLS[cell].gates, {kind: arrays[key].shape for kind, key in keys.items()}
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
