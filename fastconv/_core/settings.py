"""The settings: global ones, and a context per thread."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastconv._core import checks
from fastconv._core.machine import available_isas


class Settings(NamedTuple):
    workers: int | None = None
    isa: str | None = None
    workspace_limit: int | None = None
    tune: bool = False
    flush_denormals: bool = True
    float32_math: str = "float32"

    def chosen_isa(self) -> str:
        """The instruction set in force: the setting, else FASTCONV_ISA, else the best."""
        if self.isa is None and _ENVIRONMENT_ISA:
            return checks.choice("FASTCONV_ISA", _ENVIRONMENT_ISA, available_isas())
        return self.isa or available_isas()[0]


class _Context(threading.local):
    settings: Settings | None = None


_ENVIRONMENT_ISA = os.environ.get("FASTCONV_ISA", "").strip().lower()
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "workers": checks.worker_count,
    "isa": lambda value: None if value is None else checks.choice("isa", value, available_isas()),
    "workspace_limit": lambda value: None if value is None else checks.integer("workspace_limit", value, 0),
    "tune": lambda value: checks.flag("tune", value),
    "flush_denormals": lambda value: checks.flag("flush_denormals", value),
    "float32_math": lambda value: checks.choice("float32_math", value, ("float32", "bfloat16")),
}
_context = _Context()
_global = Settings()


def current() -> Settings:
    """The settings in force in this thread."""
    return _context.settings or _global


def _changed(changes: dict[str, Any]) -> Settings:
    if unknown := changes.keys() - _CHECKS.keys():
        raise TypeError(f"unknown setting {min(unknown)!r}; the settings are {', '.join(_CHECKS)}")
    return current()._replace(**{name: _CHECKS[name](value) for name, value in changes.items()})


def get_config() -> dict[str, Any]:
    """The settings in force in this thread, as a dict that `set_config` accepts.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.get_config()["flush_denormals"]
    True
    """
    settings = current()
    return settings._replace(isa=settings.chosen_isa())._asdict()


def set_config(**settings: Any) -> None:
    """Change settings for every thread; inside a `config_context`, until that context ends.

    Parameters
    ----------
    workers : int or None
        Threads for calls that name none. None: all that affinity, the cgroup quota,
        ``OMP_NUM_THREADS`` and ``threadpoolctl`` allow.
    isa : str or None
        One of `available_isas`. None: ``FASTCONV_ISA``, or else the best.
    workspace_limit : int or None
        The most bytes of scratch that a call may use. None: no limit.
    tune : bool
        Measure each new problem once, and store the winner.
    flush_denormals : bool
        Treat denormal numbers as zero inside kernels, where they would be very slow.
    float32_math : {"float32", "bfloat16"}
        Whether float32 problems may use bfloat16 products.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.set_config(workspace_limit=64 << 20)
    >>> fc.set_config(workspace_limit=None)
    """
    global _global
    if _context.settings is None:
        _global = _changed(settings)
    else:
        _context.settings = _changed(settings)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Change settings for this thread, within a ``with`` block. See `set_config`.

    Examples
    --------
    >>> import fastconv as fc
    >>> with fc.config_context(workers=1):
    ...     fc.get_config()["workers"]
    1
    """
    outer = _context.settings
    _context.settings = _changed(settings)
    try:
        yield
    finally:
        _context.settings = outer
