"""A stack of recurrent layers, read from PyTorch's names for their weights."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, as_real, is_quantized, narrow, result_type, widen
from ._cells import Cell, Weights
from ._integers import real_values

_KEY = re.compile(r"(?P<kind>(?:weight|bias)_[a-z]+)(?:_l(?P<layer>\d+))?(?P<reverse>_reverse)?")


class Stack:
    """Float64 weights by *slot*: ``layer * directions + direction``, the first axis of a state."""

    def __init__(self, cell: Cell, weights: Mapping[str, ArrayLike], prefix: str, merge: str) -> None:
        if merge not in ("concat", "sum"):
            raise ValueError(f"merge must be 'concat' or 'sum', got {merge!r}")
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", *cell.extra_weights)
        self._keys: dict[tuple[int, int, str], str] = {}
        for key in weights:
            if key.startswith(prefix):
                found = _KEY.fullmatch(key, len(prefix))
                if found is None or found["kind"] not in kinds:
                    raise ValueError(f"weights has an unknown key {key!r}")
                place = (int(found["layer"] or 0), int(bool(found["reverse"])), found["kind"])
                if self._keys.setdefault(place, key) != key:
                    raise ValueError(f"weights has both {self._keys[place]!r} and {key!r}")
        self.layers = 1 + max((layer for layer, _, _ in self._keys), default=0)
        self.directions = 1 + max((direction for _, direction, _ in self._keys), default=0)
        for layer, direction in np.ndindex(self.layers, self.directions):
            for kind in kinds[:2]:
                if (layer, direction, kind) not in self._keys:
                    raise ValueError(f"weights lacks '{prefix}{kind}_l{layer}{'_reverse' * direction}'")

        given: dict[tuple[int, int, str], Any] = {place: weights[key] for place, key in self._keys.items()}
        matrices = [
            value for (_, _, kind), value in given.items() if kind in ("weight_ih", "weight_hh", "weight_hr")
        ]
        self.has_integers = all(map(is_quantized, matrices))
        self.given = {
            place: real_values(value).astype(np.float32)
            if is_quantized(value)
            else as_real(value, self._keys[place])
            for place, value in given.items()
        }
        rows, self.inputs = self.given[0, 0, "weight_ih"].shape
        self.hidden = rows // cell.gates
        self.size = len(self.given[0, 0, "weight_hr"]) if (0, 0, "weight_hr") in self.given else self.hidden
        self.outputs = self.size * (self.directions if merge == "concat" else 1)
        rows = cell.gates * self.hidden
        self.slots: list[Weights] = [
            {"bias_ih": np.zeros(rows), "bias_hh": np.zeros(rows), "integers": np.array(self.has_integers)}
            for _ in range(self.layers * self.directions)
        ]
        for (layer, direction, kind), key in self._keys.items():
            shape = {
                "weight_ih": (rows, self.outputs if layer else self.inputs),
                "weight_hh": (rows, self.size),
                "weight_hr": (self.size, self.hidden),
                "weight_peephole": (3 * self.hidden,),
            }.get(kind, (rows,))
            array = self.given[layer, direction, kind]
            self.slots[layer * self.directions + direction][kind] = widen(array, key, shape)

    def result_type(self, x: Array) -> np.dtype[np.generic]:
        """The common type of `x` and the matrices; as in `conv`, a bias has no say."""
        if self.has_integers:
            return np.dtype(np.float32)
        return result_type(x, *(array for array in self.given.values() if array.ndim == 2))

    def by_key(self, slots: list[Weights], dtype: np.dtype[np.generic]) -> dict[str, Array]:
        """Arrays held like `self.slots`, under the caller's keys."""
        return {
            key: narrow(slots[layer * self.directions + direction][kind], dtype)
            for (layer, direction, kind), key in self._keys.items()
        }
