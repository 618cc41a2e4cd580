"""The settings: global ones, and those of a `config_context`, which belong to its thread or asyncio task."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from fastconv._core import checks
from fastconv._core.machine import Machine, available_isas, isa_choices, this_machine


class Settings(NamedTuple):
    workers: int | None = None
    isa: str | None = None
    workspace_limit: int | None = None
    tune: bool = False
    flush_denormals: bool = False
    float32_math: str = "float32"
    method: str = "auto"
    is_dry_run: bool = False  #: see `dry_run`
    is_observed: bool = False  #: programs report their steps, for `_planner.report`

    def chosen_method(self, method: str) -> str:
        """What a call's `method` stands for: "auto" defers to the setting."""
        return self.method if method == "auto" else method

    def chosen_isa(self) -> str:
        """The instruction set in force: the setting, else FASTCONV_ISA, else the best."""
        if self.isa is None and _ENVIRONMENT_ISA:
            return checks.choice("FASTCONV_ISA", _ENVIRONMENT_ISA, isa_choices())
        return self.isa or available_isas()[0]


_ENVIRONMENT_ISA = os.environ.get("FASTCONV_ISA", "").strip().lower()
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "workers": checks.worker_count,
    "isa": lambda value: None if value is None else checks.choice("isa", value, isa_choices()),
    "workspace_limit": lambda value: None if value is None else checks.integer("workspace_limit", value, 0),
    "tune": lambda value: checks.flag("tune", value),
    "flush_denormals": lambda value: checks.flag("flush_denormals", value),
    "float32_math": lambda value: checks.choice("float32_math", value, ("float32", "bfloat16", "tf32")),
    "method": lambda value: checks.choice("method", value, ("auto", "direct")),
}
_context: ContextVar[Settings | None] = ContextVar("fastconv.settings", default=None)
_global = Settings()


def current() -> Settings:
    """The settings in force in this thread or task."""
    return _context.get() or _global


def current_machine() -> Machine:
    """This CPU under the ``isa`` setting."""
    return this_machine(current().chosen_isa())


def _changed(changes: dict[str, Any]) -> Settings:
    if unknown := changes.keys() - _CHECKS.keys():
        raise TypeError(f"unknown setting {min(unknown)!r}; the settings are {', '.join(_CHECKS)}")
    return current()._replace(**{name: _CHECKS[name](value) for name, value in changes.items()})


def get_config() -> dict[str, Any]:
    """The settings in force in this thread or task, as a dict that `set_config` accepts.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.get_config()["flush_denormals"]
    False
    """
    settings = current()
    return {name: getattr(settings, name) for name in _CHECKS} | {"isa": settings.chosen_isa()}


def set_config(**settings: Any) -> None:
    """Change settings for every thread; inside a `config_context`, until that context ends.

    Parameters
    ----------
    workers : int or None
        Threads for calls that name none. None: one for each core, as far as affinity, the cgroup quota,
        ``OMP_NUM_THREADS`` and ``threadpoolctl`` allow.
    isa : str or None
        One of `available_isas`. None: ``FASTCONV_ISA``, or else the best. On a CPU that has AMX,
        "amx" adds its tiles to "avx512"; they have never been run on hardware.
    workspace_limit : int or None
        The most bytes of scratch that a call may use. None: no limit.
    tune : bool
        Measure each new problem once, and store the winner.
    flush_denormals : bool
        Treat denormal numbers as zero inside kernels; some CPUs are very slow on them. Recurrent layers
        always do.
    float32_math : {"float32", "bfloat16", "tf32"}
        Whether float32 problems may round their factors: to bfloat16 on a CPU, or to TF32 on a GPU.
    method : {"auto", "direct"}
        What ``method="auto"`` means in every call, layer and adapter. "direct" rules out Winograd and
        the FFT. A call that names a solver still gets it.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.set_config(workspace_limit=64 << 20)
    >>> fc.set_config(workspace_limit=None)
    """
    global _global
    if _context.get() is None:
        _global = _changed(settings)
    else:
        _context.set(_changed(settings))


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Change settings within a ``with`` block, for this thread or asyncio task alone. See `set_config`.

    Tasks that are created in the block inherit them, as does whatever else copies `contextvars`.

    Examples
    --------
    >>> import fastconv as fc
    >>> with fc.config_context(workers=1):
    ...     fc.get_config()["workers"]
    1
    """
    with restored(_changed(settings)):
        yield


def dry_run() -> AbstractContextManager[None]:
    """Within it, a call is checked and traced, and then raises its graph in place of running."""
    return restored(current()._replace(is_dry_run=True))


def with_workers(workers: int | None) -> AbstractContextManager[None]:
    """Within it, `workers` takes the place of the setting, unless it is None."""
    return nullcontext() if workers is None else restored(current()._replace(workers=workers))


@contextmanager
def restored(settings: Settings) -> Iterator[None]:
    """Within it, settings that `current` gave earlier are in force again."""
    token = _context.set(settings)
    try:
        yield
    finally:
        _context.reset(token)
