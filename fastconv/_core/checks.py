"""Checks of single values, with the errors that users see."""

import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

#: More threads than any machine has; a larger count is a mistake that could exhaust the system.
MAX_WORKERS = 1024


def shown(value: object) -> str:
    """A wrong argument, for a message. An array's contents would bury the rest of it."""
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"an array of shape {value.shape}"
    return repr(value)


def integer(name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int. Floats and bools are refused, even whole ones."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {shown(value)}") from None
    if least is not None and whole < least:
        raise ValueError(f"{name} must be at least {least}, got {whole}")
    return whole


def number(name: str, value: object) -> float:
    """`value` as a float. Bools are refused."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {shown(value)}")
    return float(value)


def fraction(name: str, value: object) -> float:
    if not 0 <= (share := number(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return share


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {shown(value)}")
    return bool(value)


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, known))}, got {shown(value)}")
    return str(value)


def worker_count(value: object) -> int | None:
    """A `workers` argument or setting: None, or a count that is negative to count back."""
    if value is None:
        return None
    workers = integer("workers", value)
    if workers == 0 or workers > MAX_WORKERS:
        raise ValueError(
            f"workers must be from 1 to {MAX_WORKERS}, or negative to count back from all CPUs, got {workers}"
        )
    return workers
