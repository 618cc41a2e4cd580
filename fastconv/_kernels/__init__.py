"""The compiled passes. They make no decisions: block sizes and threads come from the plan."""

import importlib
from functools import cache
from types import ModuleType

from fastconv._core.isa import variant_name


@cache
def load(kernel: str, isa: str, dtype: str) -> ModuleType:
    """Import `kernel` as compiled for one instruction set and type."""
    return importlib.import_module(variant_name(kernel, isa, dtype))


def siblings_of(module: str, kernels: tuple[str, ...]) -> tuple[ModuleType, ...]:
    """The modules of `kernels` in the same variant as the one named `module`. See runtime/linking.pxd."""
    isa, flavour = module.split("_")[-2:]
    return tuple(load(kernel, isa, flavour) for kernel in kernels)
