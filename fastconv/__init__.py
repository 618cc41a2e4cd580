"""Convolution and recurrent-network primitives for NumPy arrays, forward and backward."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from fastconv._core.affinity import kept_affinity as _kept_affinity

try:
    with _kept_affinity():  # OpenMP binds the thread that loads it
        _import_module("fastconv._kernels.runtime.team")
except ModuleNotFoundError as error:
    if not str(error.name).startswith("fastconv."):
        raise
    raise ImportError(
        "fastconv's kernels are not built. In the checkout, run `make run`, or `pip install -e .` in "
        "your own environment. If fastconv is already installed, start Python outside the checkout."
    ) from None

if TYPE_CHECKING:
    from fastconv._public import *  # noqa: F403
    from fastconv._public import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        """The public names are imported when one is first used, as SciPy's submodules are."""
        if name in ("reference", "signal", "ndimage", "interop"):
            return _import_module(f"fastconv.{name}")
        if not name.startswith("_") or name in ("__all__", "__version__"):
            public = _import_module("fastconv._public")
            globals().update({each: getattr(public, each, None) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'fastconv' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
