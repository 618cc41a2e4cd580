"""What a traced function does besides computing: it changes running statistics, and draws random numbers."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.dtypes import Array, DType
from fastconv._core.sizes import fixed
from fastconv._graph.values import Value
from fastconv._kernels.calls.program import view_at

#: The generators among the arguments of the network that is running.
GENERATORS: ContextVar[Sequence["np.random.Generator"]] = ContextVar("generators")


class GeneratorArgument(NamedTuple):
    """Stands for one of them in a trace."""

    number: int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(name)
        raise TypeError(
            f"Network cannot record a generator's .{name}; draw outside the function, and pass the result in"
        )


def draw_uniform(rng: Any, out: Array) -> None:
    """`rng` is whatever `numpy.random.default_rng` takes."""
    own = GENERATORS.get()[rng.number] if type(rng) is GeneratorArgument else np.random.default_rng(rng)
    own.random(out=out, dtype=out.dtype)


class ArgumentView(NamedTuple):
    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def of(cls, value: Value) -> "ArgumentView":
        assert value.memory.slot is not None
        return cls(value.memory.slot, *fixed((value.offset, *value.spec[:2])), value.dtype)

    def found_in(self, arguments: Sequence[Array]) -> Array:
        whole = arguments[self.slot]
        if not self.offset and (whole.shape, whole.strides) == self[2:4]:
            return whole
        view = view_at(whole.__array_interface__["data"][0] + self.offset, *self[2:], whole)
        view.flags.writeable = whole.flags.writeable
        return view


class Change(NamedTuple):
    """``function(source, *targets)`` runs after the program, which gives the source as a further result."""

    function: Callable[..., None]
    targets: Sequence[ArgumentView | Array]


def make_changes(changes: Sequence[Change], sources: Sequence[Array], arguments: Sequence[Array]) -> None:
    """All of them, or none."""
    found = [
        [own.found_in(arguments) if isinstance(own, ArgumentView) else own for own in change.targets]
        for change in changes
    ]
    if not all(target.flags.writeable for targets in found for target in targets):
        raise ValueError("a running mean or var is read-only; pass writeable arrays, or None")
    for change, source, targets in zip(changes, sources, found, strict=True):
        change.function(source, *targets)
