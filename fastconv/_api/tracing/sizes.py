"""The sizes that a traced function reads from a shape."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._core.sizes import Size, peek


class Lifetime:
    """Of one trace."""

    is_over = False


class TracedSize:
    """It passes for an int. Sums, products, floor divisions and comparisons of ints stay symbolic.

    Every other use reads the value, and so makes the trace serve only this size.
    """

    __slots__ = ("_lifetime", "_size")

    def __init__(self, size: int, lifetime: Lifetime) -> None:
        self._size, self._lifetime = size, lifetime

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a function's ``isinstance(n, int)`` takes the branch that it takes eagerly."""
        return int

    def __index__(self) -> int:
        return int(symbolic(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(type(given), "record_call") for given in inputs):
            return NotImplemented
        return getattr(ufunc, method)(*pinned(inputs), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __bool__(self) -> bool:
        return bool(symbolic(self))

    def __neg__(self) -> Any:
        return traced_size(-symbolic(self), self._lifetime)


def traced_size(size: int, lifetime: Lifetime) -> Any:
    return TracedSize(size, lifetime) if type(size) is Size else size


def symbolic(tree: Any, lifetime: Lifetime | None = None) -> Any:
    """Tuples, lists and slices with the graph's sizes in place of traced ones.

    A size that outlived its trace, or that is not of `lifetime`, is just a number.
    """
    kind = type(tree)
    if kind is TracedSize:
        if tree._lifetime.is_over:
            return peek(tree._size)
        return tree._size if lifetime in (None, tree._lifetime) else int(tree._size)
    if kind is slice:
        return slice(*symbolic((tree.start, tree.stop, tree.step), lifetime))
    return kind([symbolic(item, lifetime) for item in tree]) if kind is tuple or kind is list else tree


def pinned(tree: Any) -> Any:
    """Tuples and lists with ints in place of traced sizes."""
    kind = type(tree)
    if kind is TracedSize:
        return int(tree)
    return kind([pinned(item) for item in tree]) if kind is tuple or kind is list else tree


def _binary(name: str, is_symbolic: bool, is_reflected: bool) -> Callable[..., Any]:
    operation = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(self: TracedSize, other: Any) -> Any:
        if hasattr(type(other), "record_call"):
            return NotImplemented
        if is_symbolic and type(other) in (int, TracedSize):
            a, b = symbolic((self, other), self._lifetime)
        else:
            a, b = pinned((self, other))
        return traced_size(operation(b, a) if is_reflected else operation(a, b), self._lifetime)

    return method


def _as_int(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.__index__(), name)(*arguments)


_SYMBOLIC = ("add", "sub", "mul", "floordiv", "mod")
for _name in (*_SYMBOLIC, "truediv", "pow", "divmod", "lshift", "rshift", "and", "or", "xor"):
    setattr(TracedSize, f"__{_name}__", _binary(_name, _name in _SYMBOLIC, False))
    setattr(TracedSize, f"__r{_name}__", _binary(_name, _name in _SYMBOLIC, True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(TracedSize, f"__{_name}__", _binary(_name, True, False))
for _name in (
    "int",
    "float",
    "hash",
    "repr",
    "format",
    "abs",
    "pos",
    "invert",
    "round",
    "trunc",
    "floor",
    "ceil",
):
    setattr(TracedSize, f"__{_name}__", _as_int(f"__{_name}__"))
