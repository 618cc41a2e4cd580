"""A description of a CPU, and the description of this one."""

import os
import platform
import re
import struct
import sys
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import NamedTuple

from fastconv._core.affinity import own_cpus
from fastconv._core.cpuid import cpuid, os_state
from fastconv._core.isa import CpuidBits, Dot, Isa, dots_for, isas_for, variant_name
from fastconv._core.places import PLACES

#: The workspace limit when none is set.
NO_LIMIT = 1 << 62
AMX = "amx"
#: Its bits in XCR0.
_TILE_STATE = 3 << 17
_SYSFS = "/sys/devices/system/cpu"
#: Virtual machines can report one small cache for all their cores.
_LEAST_SHARES = {"1": 16 << 10, "2": 256 << 10}


class Machine(NamedTuple):
    """What the heuristics know of a CPU. Sizes are in bytes; `l1` and `l2` are one core's share."""

    isa: str
    vector_bytes: int
    registers: int
    l1: int
    l2: int
    l3: int  #: the whole, since it holds the weights and images that all threads share
    threads: int = 1
    workspace_limit: int = NO_LIMIT
    dots: tuple[Dot, ...] = ()  #: best first
    bandwidth: float = 8.0  #: bytes per cycle that one core can stream from beyond its L2

    @property
    def setting(self) -> str:
        """The ``isa`` setting that gives it."""
        return AMX if self.isa == "avx512" and any(dot.family == AMX for dot in self.dots) else self.isa

    def alone(self) -> "Machine":
        return self if self.threads == 1 else with_threads(self, 1)

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def integer_dot(self, is_centred: bool, *families: str) -> Dot | None:
        """The best for 8-bit weights. Less their zero points they need 9 bits, unless those are centred."""
        suited = (d for d in self.dots if d.terms == "int16" or (is_centred and d.terms.endswith("8")))
        return next((dot for dot in suited if dot.family in ("", *families)), None)

    def bfloat16_dot(self) -> Dot | None:
        return next((dot for dot in self.dots if dot.terms == "bfloat16"), None)

    def tile_rows(self, vectors: int) -> int:
        return tile_rows(vectors, self.registers)


@lru_cache(maxsize=16)
def with_threads(machine: Machine, threads: int) -> Machine:
    return machine._replace(threads=threads)


def tile_rows(vectors: int, registers: int) -> int:
    """The most rows of a GEMM tile that is `vectors` (1 to 8) wide."""
    return 10 if vectors == 1 else min(8, registers * 3 // 4 // vectors)


def _has_bits(needs: tuple[CpuidBits, ...]) -> bool:
    return all(cpuid(leaf, sub)[register] >> bit & 1 for leaf, register, bits, sub in needs for bit in bits)


def _supported(isa: Isa) -> bool:
    return os_state() & isa.os_state == isa.os_state and _has_bits(isa.cpuid)


def available_dots(isa: str) -> tuple[Dot, ...]:
    """The dot products of an instruction set that this CPU has and this build holds, best first."""
    is_apple = sys.platform == "darwin"  # all of its Arm CPUs have the dot product
    dots = [dot for dot in dots_for(isa) if _has_bits(dot.cpuid)]
    dots = [d for d in dots if not d.feature or is_apple or d.feature in _read("/proc/cpuinfo").split()]
    return tuple(dot for dot in dots if find_spec(variant_name(dot.tile, isa, dot.name)))


@cache
def available_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU has and this build holds, best first.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.get_config()["isa"] in fc.available_isas()
    True
    """
    names = (isa.name for isa in isas_for() if _supported(isa))
    return tuple(name for name in names if find_spec(variant_name("primitives/gemm_tile", name, "float32")))


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except (OSError, UnicodeError):
        return ""


def _listed_cpus(text: str) -> frozenset[int]:
    """The CPUs of a list such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


@lru_cache(maxsize=16)
def _core_count(cpus: frozenset[int], root: str) -> int:
    """The cores that these hardware threads belong to. Where Linux does not say, each is one."""
    return len({_read(f"{root}/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def _cache_sizes(root: str = _SYSFS) -> tuple[int, int, int]:
    """Data cache sizes from Linux, as `Machine` counts them, or modest ones where it does not say."""
    sizes = {"1": 32 << 10, "2": 512 << 10, "3": 8 << 20}
    for index in range(5):
        folder = f"{root}/cpu0/cache/index{index}/"
        level, kilobytes = _read(folder + "level"), _read(folder + "size").removesuffix("K")
        if kilobytes.isdigit() and int(kilobytes) >= 8 and _read(folder + "type") != "Instruction":
            sizes[level] = size = int(kilobytes) << 10
            if level in _LEAST_SHARES:
                cores = _core_count(_listed_cpus(_read(folder + "shared_cpu_list")), root) or 1
                sizes[level] = max(int(kilobytes) // cores << 10, min(size, _LEAST_SHARES[level]))
    return sizes["1"], sizes["2"], sizes["3"]


def _request_tiles() -> None:
    """Linux saves AMX's registers only for a process that has asked. Until then they fault."""
    import ctypes  # few programs need it

    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    if ctypes.CDLL(None, use_errno=True).syscall(arch_prctl, request_permission, tile_data):
        raise ValueError(
            f"isa={AMX!r} was refused by the operating system: {os.strerror(ctypes.get_errno())}"
        )


@cache
def isa_choices() -> tuple[str, ...]:
    """What the ``isa`` setting takes. AMX has never run on hardware, so it must be asked for."""
    isas = available_isas()
    has_tiles = "avx512" in isas and any(dot.family == AMX for dot in available_dots("avx512"))
    return isas + (AMX,) * (has_tiles and sys.platform == "linux" and os_state() & _TILE_STATE == _TILE_STATE)


@cache
def this_machine(isa: str) -> Machine:
    """This CPU, limited to one of the `isa_choices` and to one thread."""
    if has_tiles := isa == AMX:
        _request_tiles()
        isa = "avx512"
    (found,) = (candidate for candidate in isas_for() if candidate.name == isa)
    dots = tuple(dot for dot in available_dots(isa) if dot.steps and (has_tiles or dot.family != AMX))
    # Intel's server cores are a long way round a mesh from their L3; AMD's share theirs in small clusters.
    bandwidth = 4.5 if "Xeon" in cpu_name() else 14.0 if "AMD" in cpu_name() else 8.0
    return Machine(isa, found.vector_bytes, found.registers, *_cache_sizes(), dots=dots, bandwidth=bandwidth)


@cache
def cpu_name() -> str:
    """The CPU's name, with what tells its models apart."""
    brand = b"".join(struct.pack("<4I", *cpuid(leaf)) for leaf in range(0x80000002, 0x80000005))
    if name := " ".join(brand.rstrip(b"\0").decode("ascii", "replace").split()):
        return f"{name} ({cpuid(1)[0]:#x})"
    midr = _read(f"{_SYSFS}/cpu0/regs/identification/midr_el1")
    return f"{platform.machine()} ({midr})" if midr else platform.machine()


def cgroup_cpus(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """Whole CPUs (at least 1) in the tightest quota of this process's cgroups, or None if unlimited."""
    folders = {""}
    for line in _read(membership).splitlines():
        parts = line.split(":", 2)[-1].split("/")
        folders.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    quotas = []
    for folder in folders:
        limits = [_read(f"{root}{folder}/cpu.max").split()]
        for v1 in (f"{root}/cpu{folder}", f"{root}/cpu,cpuacct{folder}"):
            limits.append([_read(f"{v1}/cpu.cfs_quota_us"), _read(f"{v1}/cpu.cfs_period_us")])
        for limit in limits:
            if len(limit) == 2 and all(number.isdigit() and int(number) for number in limit):
                quotas.append(max(1, int(limit[0]) // int(limit[1])))
    return min(quotas, default=None)


_own_quota = cache(cgroup_cpus)


def _allowed_cpus() -> frozenset[int]:
    """Bound threads run on OpenMP's places whatever the caller's affinity, which a library may narrow."""
    return frozenset().union(*PLACES) or own_cpus()


def usable_cpus() -> int:
    """The hardware threads that affinity and the cgroup quota allow."""
    cpus = len(_allowed_cpus())
    return min(cpus, _own_quota() or cpus)


def default_threads(root: str = _SYSFS) -> int:
    """One for each usable core, since a second would share its multipliers and caches.

    OpenMP fills its places in order, so where they split the cores, fewer threads would leave cores idle.
    """
    return min(max(_core_count(_allowed_cpus(), root), len(PLACES)), usable_cpus())
