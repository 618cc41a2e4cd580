"""The compiled passes. They make no decisions: block sizes and threads come from the plan."""

import importlib
from functools import cache
from types import ModuleType

from fastconv._core.isa import variant_name


@cache
def load(kernel: str, isa: str, dtype: str) -> ModuleType:
    """Import `kernel` as compiled for one instruction set and type."""
    return importlib.import_module(variant_name(kernel, isa, dtype))


def exported(module: str, kernel: str, function: str) -> int:
    """The address of a C function in `kernel`, in the same variant as the module named `module`.

    Kernels call each other through such addresses, so that each shared tile is compiled once.
    """
    package, _, name = module.rpartition(".")
    suffix = "_".join(name.split("_")[-2:])
    address: int = importlib.import_module(f"{package}.{kernel.replace('/', '_')}_{suffix}").EXPORTS[function]
    return address
