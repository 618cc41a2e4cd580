"""The instruction sets that the kernels are compiled for.

``setup.py`` reads this file too, so it imports nothing from the package.
"""

import platform
from typing import NamedTuple


class CpuidBits(NamedTuple):
    """Bits that must all be set in one register of one CPUID leaf."""

    leaf: int
    register: int  # 0 to 3: EAX, EBX, ECX, EDX
    bits: tuple[int, ...]


class Isa(NamedTuple):
    """One instruction set: how to compile for it, and how to tell that a CPU has it."""

    name: str
    flags: tuple[str, ...]
    vector_bytes: int
    registers: int
    cpuid: tuple[CpuidBits, ...] = ()
    os_state: int = 0  # the XCR0 bits of the registers that the operating system must save


# FMA, MOVBE, OSXSAVE, AVX, F16C; BMI1, AVX2, BMI2; LZCNT.
_V3 = (CpuidBits(1, 2, (12, 22, 27, 28, 29)), CpuidBits(7, 1, (3, 5, 8)), CpuidBits(0x80000001, 2, (5,)))
# AVX-512 F, DQ, CD, BW, VL.
_V4 = (*_V3, CpuidBits(7, 1, (16, 17, 28, 30, 31)))

_X86 = (
    Isa("avx512", ("-march=x86-64-v4", "-mprefer-vector-width=512"), 64, 32, _V4, 0xE6),
    Isa("avx2", ("-march=x86-64-v3",), 32, 16, _V3, 0x06),
    Isa("baseline", ("-march=x86-64-v2",), 16, 16),
)
_OTHER = (Isa("baseline", (), 16, 32),)

#: The C name and the module suffix of each type that kernels compute in.
REAL_TYPES = {"float32": ("float", "f32"), "float64": ("double", "f64")}


def isas_for(architecture: str | None = None) -> tuple[Isa, ...]:
    """The instruction sets of an architecture (by default this one), best first."""
    name = (architecture or platform.machine()).lower()
    return _X86 if name.endswith(("x86_64", "amd64")) else _OTHER


def variant_name(kernel: str, isa: str, dtype: str) -> str:
    """The module that holds `kernel` compiled for one instruction set and type."""
    return f"fastconv._kernels.variants.{kernel}_{isa}_{REAL_TYPES[dtype][1]}"
