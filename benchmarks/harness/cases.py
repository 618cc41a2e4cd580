"""The problems that are measured, their seeded arrays, and the JSON files that list them."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from benchmarks import ROOT

SUITE = ROOT / "benchmarks" / "suite.json"
FAMILIES = ("dense", "grouped", "depthwise", "transposed", "rnn")
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def random_array(
    shape: tuple[int, ...], dtype: str = "float32", *, seed: int, scale: float = 1
) -> np.ndarray:
    """Uniform values with mean 0 and standard deviation `scale`."""
    values = np.random.default_rng(seed).random(shape, dtype=dtype)
    values -= 0.5
    values *= scale * math.sqrt(12)
    return values


def to_channels_last(array: np.ndarray) -> np.ndarray:
    """A C-ordered (N, *spatial, C) copy of an (N, C, *spatial) array."""
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


@dataclass(frozen=True)
class ConvCase:
    """One convolution, or one transposed convolution if that is its family."""

    family: str
    name: str
    batch: int
    in_channels: int
    out_channels: int
    spatial: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def transposed(self) -> bool:
        return self.family == "transposed"

    @property
    def out_spatial(self) -> tuple[int, ...]:
        sizes = []
        for size, taps, stride, padding, dilation in zip(
            self.spatial, self.kernel, self.stride, self.padding, self.dilation, strict=True
        ):
            reach = dilation * (taps - 1) + 1 - sum(padding)
            sizes.append((size - 1) * stride + reach if self.transposed else (size - reach) // stride + 1)
        return tuple(sizes)

    @property
    def w_shape(self) -> tuple[int, ...]:
        if self.transposed:
            return (self.in_channels, self.out_channels // self.groups, *self.kernel)
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def flops(self) -> int:
        """Operations of one direct forward pass, whichever solver runs."""
        positions = math.prod(self.spatial if self.transposed else self.out_spatial)
        return 2 * self.batch * positions * math.prod(self.w_shape)

    @property
    def options(self) -> dict[str, Any]:
        """The geometry, as fastconv's keyword arguments."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def arrays(self, dtype: str = "float32") -> ConvArrays:
        fan_in = math.prod(self.w_shape) / self.out_channels
        return ConvArrays(
            x=random_array((self.batch, self.in_channels, *self.spatial), dtype, seed=0),
            w=random_array(self.w_shape, dtype, seed=1, scale=fan_in**-0.5),
            bias=random_array((self.out_channels,), dtype, seed=2),
            dy=random_array((self.batch, self.out_channels, *self.out_spatial), dtype, seed=3),
        )


@dataclass(frozen=True)
class ConvArrays:
    """A convolution's inputs, channels first and C-ordered."""

    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray
    dy: np.ndarray


@dataclass(frozen=True)
class RnnCase:
    """One stack of recurrent layers; `cell` is a key of `GATES`."""

    family: ClassVar[str] = "rnn"
    name: str
    cell: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int = 1
    directions: int = 1
    projection: int = 0

    @property
    def size(self) -> int:
        """Width of one direction's output."""
        return self.projection or self.hidden

    @property
    def is_single_step(self) -> bool:
        return self.steps == 1 and self.directions == 1

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        rows = GATES[self.cell] * self.hidden
        for layer in range(self.layers):
            for suffix in (f"_l{layer}", f"_l{layer}_reverse")[: self.directions]:
                shapes["weight_ih" + suffix] = (rows, self.directions * self.size if layer else self.input)
                shapes["weight_hh" + suffix] = (rows, self.size)
                shapes["bias_ih" + suffix] = shapes["bias_hh" + suffix] = (rows,)
                if self.projection:
                    shapes["weight_hr" + suffix] = (self.projection, self.hidden)
        return shapes

    @property
    def flops(self) -> int:
        """Operations of one forward pass's matrix products."""
        weights = sum(math.prod(shape) for shape in self.weight_shapes.values() if len(shape) == 2)
        return 2 * self.steps * self.batch * weights

    def arrays(self, dtype: str = "float32") -> RnnArrays:
        stack = (self.layers * self.directions, self.batch)
        widths = (self.size, self.hidden) if self.cell == "lstm" else (self.size,)
        scale = (3 * self.hidden) ** -0.5  # PyTorch's initialisation
        return RnnArrays(
            x=random_array((self.steps, self.batch, self.input), dtype, seed=0),
            weights={
                key: random_array(shape, dtype, seed=4 + i, scale=scale)
                for i, (key, shape) in enumerate(self.weight_shapes.items())
            },
            states=tuple(
                random_array((*stack, width), dtype, seed=1 + i, scale=0.5) for i, width in enumerate(widths)
            ),
            dy=random_array((self.steps, self.batch, self.directions * self.size), dtype, seed=3),
        )


@dataclass(frozen=True)
class RnnArrays:
    """A recurrent stack's inputs; `states` is (h,) or (h, c)."""

    x: np.ndarray
    weights: dict[str, np.ndarray]
    states: tuple[np.ndarray, ...]
    dy: np.ndarray


Case = ConvCase | RnnCase


def join_state(states: Any) -> Any:
    """(h,) or (h, c) as the `state` argument of fastconv and PyTorch."""
    return tuple(states) if len(states) == 2 else states[0]


def split_state(state: Any) -> tuple[Any, ...]:
    """The inverse of `join_state`."""
    return state if isinstance(state, tuple) else (state,)


def load_cases(path: Path = SUITE) -> list[Case]:
    """Read a file in the format of suite.json. A convolution with no family gets one from its groups."""
    try:
        entries = json.loads(path.read_text(encoding="utf-8-sig"))
        return [*map(_conv_case, entries.get("conv", ())), *map(_rnn_case, entries.get("rnn", ()))]
    except KeyError as error:
        raise ValueError(f"{path}: a case lacks the field {error}; see {SUITE.name}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not in the format of {SUITE.name}: {error}") from error


def suite_case(family: str, name: str) -> Any:
    """The case of the suite with exactly this family and name."""
    return {(case.family, case.name): case for case in load_cases()}[family, name]


def _conv_case(entry: dict[str, Any]) -> ConvCase:
    groups = entry["groups"]
    family = "dense" if groups == 1 else "depthwise" if groups == entry["c"] == entry["k"] else "grouped"
    return ConvCase(
        family=entry.get("family", family),
        name=entry["name"],
        batch=entry["n"],
        in_channels=entry["c"],
        out_channels=entry["k"],
        padding=tuple((before, after) for before, after in entry["pad"]),
        groups=groups,
        **{field: tuple(entry[field]) for field in ("spatial", "kernel", "stride", "dilation")},
    )


def _rnn_case(entry: dict[str, Any]) -> RnnCase:
    cell = "rnn" if entry["cell"] == "vanilla" else entry["cell"]
    if cell not in GATES:
        raise ValueError(f"cell is {cell!r}; expected one of {', '.join(GATES)}")
    return RnnCase(
        name=f"{cell} {entry['name']}",
        cell=cell,
        steps=entry["t"],
        batch=entry["n"],
        input=entry["input"],
        hidden=entry["hidden"],
        layers=entry.get("layers", 1),
        directions=2 if entry.get("bidirectional") else 1,
        projection=entry.get("proj", 0),
    )
