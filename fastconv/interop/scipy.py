"""Makes code that imports SciPy, such as scikit-image, run on `fastconv.ndimage` and `fastconv.signal`."""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from fastconv import ndimage, signal
from fastconv.interop._scipy.handover import ORIGINALS

__all__ = ["patch", "unpatch"]

_Function = Callable[..., Any]


def _stand_in(ours: _Function, module: str) -> _Function:
    """It is not `ours` itself, so that `unpatch` leaves alone what was imported from fastconv."""

    @wraps(ORIGINALS[ours])
    def stand_in(*args: Any, **options: Any) -> Any:
        return ours(*args, **options)

    stand_in.__module__ = module  # where pickle finds it
    return stand_in


_PAIRS = [
    (ORIGINALS[ours], _stand_in(ours, module.__name__.replace("fastconv", "scipy")))
    for module in (ndimage, signal)
    for ours in ORIGINALS
    if vars(module).get(ours.__name__) is ours
]
_lock = threading.Lock()
_patches: list["_Patch"] = []


def _replace(replacements: dict[int, _Function], spares_scipy: bool) -> None:
    """In the globals of all loaded modules. With SciPy's spared, a call handed to it stays there."""
    for name, module in list(sys.modules.items()):
        is_internal = name.startswith("scipy.") and name not in ("scipy.ndimage", "scipy.signal")
        if not issubclass(type(module), ModuleType) or (spares_scipy and is_internal):
            continue
        names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
        for key, value in names.copy().items():
            if id(value) in replacements:
                names[key] = replacements[id(value)]


def _restore() -> None:
    _replace({id(stand_in): original for original, stand_in in _PAIRS}, spares_scipy=False)


class _Patch:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        with _lock:
            if self in _patches:
                _patches.remove(self)
                if not _patches:
                    _restore()


def patch() -> _Patch:
    """Put fastconv's functions in place of SciPy's, in the whole process.

    That includes the names that modules have already imported from SciPy. As a context manager it lasts for
    the block, and blocks may nest. Otherwise it lasts until `unpatch`.

    Examples
    --------
    >>> import scipy.ndimage
    >>> from fastconv.interop.scipy import patch
    >>> with patch():
    ...     scipy.ndimage.maximum_filter([1, 4, 2, 1, 5], 3)
    array([4, 4, 4, 5, 5])
    """
    with _lock:
        _replace({id(original): stand_in for original, stand_in in _PAIRS}, spares_scipy=True)
        _patches.append(_Patch())
        return _patches[-1]


def unpatch() -> None:
    """End every `patch`, also in the modules that were imported under one."""
    with _lock:
        _patches.clear()
        _restore()
