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
    subleaf: int = 0


class Isa(NamedTuple):
    """One instruction set: how to compile for it, and how to tell that a CPU has it."""

    name: str
    flags: tuple[str, ...]
    vector_bytes: int
    registers: int
    cpuid: tuple[CpuidBits, ...] = ()
    os_state: int = 0  # the XCR0 bits of the registers that the operating system must save


class Dot(NamedTuple):
    """A dot product of the narrow terms in each 32-bit word. The tiles are compiled once more for each."""

    name: str
    isa: str  # the instruction set that it extends
    terms: str  # the type of the input's terms; those of the weights are as wide, and signed
    flags: tuple[str, ...] = ()  # a compiler that does not know them leaves the variant out
    cpuid: tuple[CpuidBits, ...] = ()
    feature: str = ""  # Linux's name, where there is no CPUID
    steps: float = 1  # its time, counted in float multiply-adds; 0: an emulation, which no plan chooses
    #: "flipped" or "amx", if it has tiles of its own. Kernels then ask for it by that, and not by its terms.
    family: str = ""

    @property
    def tile(self) -> str:
        """The kernel with its tile for dense products."""
        return {"flipped": "int8/tile_loops", "amx": "primitives/amx_tile"}.get(
            self.family, "primitives/gemm_tile"
        )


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

_VNNI = ("-mavx512vnni",), (CpuidBits(7, 2, (11,)),)
_AVX_VNNI = ("-mavxvnni",), (CpuidBits(7, 0, (4,), 1),)
_AMX_INT8 = ("-mamx-tile", "-mamx-int8"), (CpuidBits(7, 3, (24, 25)),)
_AMX_BF16 = ("-mamx-tile", "-mamx-bf16"), (CpuidBits(7, 3, (24, 22)),)
_ANY_DOTS = (
    Dot("int16", "baseline", "int16", steps=1.4),
    Dot("softbf16", "baseline", "bfloat16", steps=0),
    Dot("softamx8", "baseline", "uint8", steps=0, family="amx"),
    Dot("softamxbf16", "baseline", "bfloat16", steps=0, family="amx"),
)
_X86_DOTS = (
    Dot("amx8", "avx512", "uint8", *_AMX_INT8, steps=0.25, family="amx"),
    Dot("amxbf16", "avx512", "bfloat16", *_AMX_BF16, steps=0.25, family="amx"),
    Dot("vnni8", "avx512", "uint8", *_VNNI),
    Dot("vnni16", "avx512", "int16", *_VNNI),
    Dot("flip", "avx512", "uint8", steps=2.3, family="flipped"),
    Dot("int16", "avx512", "int16", steps=1.4),
    Dot("bf16", "avx512", "bfloat16", ("-mavx512bf16",), (CpuidBits(7, 0, (5,), 1),)),
    Dot("softbf16", "avx512", "bfloat16", steps=0),
    Dot("vnni8", "avx2", "uint8", *_AVX_VNNI),
    Dot("flip", "avx2", "uint8", steps=2.3, family="flipped"),
    Dot("int16", "avx2", "int16", steps=1.4),
    *_ANY_DOTS,
)
_ARM_DOTS = (Dot("sdot", "baseline", "int8", ("-march=armv8.2-a+dotprod",), feature="asimddp"), *_ANY_DOTS)

#: The C name and the module suffix of each type that kernels compute in.
REAL_TYPES = {"float32": ("float", "f32"), "float64": ("double", "f64")}
#: The package of the compiled kernels.
VARIANTS = "fastconv._kernels.variants"


def isas_for(architecture: str | None = None) -> tuple[Isa, ...]:
    """The instruction sets of an architecture (by default this one), best first."""
    name = (architecture or platform.machine()).lower()
    return _X86 if name.endswith(("x86_64", "amd64")) else _OTHER


def dots_for(isa: str, architecture: str | None = None) -> tuple[Dot, ...]:
    """The dot products that may extend an instruction set, best first."""
    name = (architecture or platform.machine()).lower()
    others = _ARM_DOTS if name.endswith(("aarch64", "arm64")) else _ANY_DOTS
    return tuple(dot for dot in (_X86_DOTS if isas_for(name) is _X86 else others) if dot.isa == isa)


def variant_name(kernel: str, isa: str, dtype: str) -> str:
    """The module that holds a kernel such as ``conv/dense``, for an instruction set and a type or dot."""
    suffix = REAL_TYPES[dtype][1] if dtype in REAL_TYPES else dtype
    return f"{VARIANTS}.{kernel.replace('/', '_')}_{isa}_{suffix}"
