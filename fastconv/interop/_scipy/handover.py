"""How a call that no kernel takes reaches SciPy's own function."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fastconv._core import settings
from fastconv._core.dtypes import Array

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: SciPy keeps a call that it would finish within this many nanoseconds, since ours would gain nothing.
LEAST_NANOSECONDS = 60_000
#: SciPy's function for each drop-in, as it was before any patch.
ORIGINALS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Declined(Exception):
    """The call is SciPy's. Nothing has been written."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def is_worthwhile(scipy_nanoseconds: float) -> bool:
    return scipy_nanoseconds >= LEAST_NANOSECONDS


def drop_in(
    module: ModuleType, nanoseconds: float = 0, arrays: int = 1
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """The module's function of the same name gets the very arguments of each call that is declined.

    `nanoseconds` is SciPy's least time for each element of the first one or two `arrays`. With it, a small
    call is handed over without the cost of an exception.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        original: Callable[_P, _R] = getattr(module, function.__name__)

        @wraps(function)
        def ours(*args: _P.args, **options: _P.kwargs) -> _R:
            if nanoseconds and len(args) >= arrays:
                a, b = args[0], args[arrays - 1]
                if (
                    type(a) is np.ndarray
                    and type(b) is np.ndarray
                    and max(a.size, b.size) * nanoseconds < LEAST_NANOSECONDS
                ):
                    return original(*args, **options)
            try:
                return function(*args, **options)
            except (Declined, TypeError):  # such as for an argument that a later SciPy has added
                pass
            except ValueError:
                if settings.current().workspace_limit is None:  # which a kernel's scratch may exceed
                    raise
            return original(*args, **options)

        ORIGINALS[ours] = original
        return ours

    return decorate


def as_array(value: Any) -> Array:
    """The arrays of other libraries are left to SciPy, which may hand them to those."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        raise Declined
    return np.asarray(value)


def is_real(dtype: np.dtype[Any]) -> bool:
    """Whether it is an integer, float32 or float64."""
    return dtype.kind in "iu" or dtype.char in "fd"


def is_real_or_complex(dtype: np.dtype[Any]) -> bool:
    return is_real(dtype) or dtype.char in "FD"


def is_whole(value: Any) -> bool:
    """Narrow and unsigned scalars are left out: they overflow in SciPy's own arithmetic on its arguments."""
    return type(value) is int or (isinstance(value, np.signedinteger) and value.itemsize >= 4)


def is_number(value: Any) -> bool:
    """Whether it is a real scalar that float64 holds."""
    if isinstance(value, int | np.integer):
        return abs(int(value)) < 2**53
    return isinstance(value, float | np.float32 | np.bool_)


def axis_of(axis: Any, ndim: int) -> int:
    require(is_whole(axis) and -ndim <= axis < ndim)
    return int(axis) % ndim
