"""What a kernel launch asks of a device: whether it may run there, and about how long it takes."""

from collections.abc import Callable, Iterable
from math import gcd, prod
from typing import NamedTuple, TypeVar

from fastconv._core.problem import ConvProblem
from fastconv._cuda.problem import Device
from fastconv._heuristics.threads import ceil_div, round_up

C = TypeVar("C")

WARP, BANKS = 32, 32
#: The bytes of the widest load, of a sector and of a cache line.
PACK, SECTOR, LINE = 16, 32, 128
THREAD_REGISTERS = 255
#: The register tiles that are tried with every shape of block.
FINALISTS = 5


class Rates(NamedTuple):
    """A kernel's cycles for each thing that a processor does. They are fitted to timings on an H200."""

    instruction: float
    transaction: float
    cache_byte: float
    block: float
    wait: float
    chained: float  #: for an instruction of a warp that runs alone
    overlap: float  #: units overlap, but not fully: their times add up as a norm with this power
    ramp: float  #: the share of one wave of blocks that is lost in starting and ending
    product: float = 0.0  #: of the tensor cores


class Work(NamedTuple):
    blocks: int
    threads: int
    registers: int  #: per thread, estimated
    shared_bytes: int
    instructions: float  #: per warp
    transactions: float  #: cycles of L1 and shared memory, per warp
    waits: float  #: trips to memory that a block makes one after another
    cache_bytes: float  #: to and from L2, per block
    memory_bytes: float  #: in all
    products: float = 0  #: of the tensor cores, per warp

    def fault(self, device: Device) -> str | None:
        """Which of the device's limits it breaks."""
        for needed, limit, unit in (
            (self.threads, device.block_threads, "threads in a block"),
            (self.shared_bytes, device.block_shared, "bytes of shared memory"),
            (self.blocks, device.grid_blocks, "blocks"),
            (self.registers, min(THREAD_REGISTERS, device.processor_registers // self.threads), "registers"),
        ):
            if needed > limit:
                return f"needs {needed} {unit}, but {device.name} has {limit}"
        return None

    def resident(self, device: Device) -> int:
        """Blocks that one processor holds at once. The system keeps a kilobyte of shared memory for each."""
        by_threads = min(device.processor_blocks, device.processor_threads // self.threads)
        by_registers = device.processor_registers // (round_up(self.registers, 8) * self.threads)
        return max(1, min(by_threads, by_registers, device.processor_shared // (self.shared_bytes + 1024)))

    def cycles(self, device: Device, rates: Rates) -> float:
        blocks = ceil_div(self.blocks, device.processors)  # of the busiest processor
        warps, waves = blocks * self.threads / WARP, max(1.0, blocks / self.resident(device))
        units = (
            warps * self.instructions * rates.instruction,
            warps * self.transactions * rates.transaction,
            blocks * self.cache_bytes * rates.cache_byte,
            warps * self.products * rates.product,
            blocks * rates.block,
            self.memory_bytes / device.bytes_per_cycle,
            waves * (self.waits * rates.wait + self.instructions * rates.chained),
        )
        norm = float(sum(unit**rates.overlap for unit in units) ** (1 / rates.overlap))
        return norm * (1 + rates.ramp / waves)


def pack_size(itemsize: int, *counts: int) -> int:
    """The most elements in one load that divide all of `counts`."""
    size = PACK // itemsize
    while any(count % size for count in counts):
        size //= 2
    return size


def divisors(number: int, most: int) -> list[int]:
    return [factor for factor in range(1, min(number, most) + 1) if number % factor == 0]


def warp_digits(digits: Iterable[tuple[int, float]]) -> list[tuple[float, float]]:
    """Of the (count, step) digits of a thread's index, lowest first, the part that varies within a warp."""
    varying, left = [], float(WARP)
    for count, step in digits:
        if count > 1 and left > 1:
            varying.append((min(count, left), step))
            left /= count
    return varying


def granules(granule: int, width: float, digits: Iterable[tuple[float, float]]) -> float:
    """The sectors or lines that a warp touches, on average, if each thread touches `width` bytes."""
    pieces, alignment = 1.0, min(width, granule)
    for count, step in sorted(digits, key=lambda digit: digit[1]):
        if step < width + granule:
            width += (count - 1) * step
        else:
            pieces *= count
    return pieces * (width / granule if width % granule == 0 else (width - alignment) / granule + 1)


def narrowness(block_bytes: int, pixel_bytes: int) -> float:
    """The unused share of the lines that a block touches, if it takes some of each pixel's channels."""
    if block_bytes >= pixel_bytes:
        return 0.0
    aligned = gcd(block_bytes, pixel_bytes, LINE)
    return 1 - block_bytes / (round_up(block_bytes, aligned) + LINE - aligned)


def image_elements(problem: ConvProblem) -> tuple[int, int]:
    """Of x and of y."""
    x_pixels, y_pixels = problem.batch * prod(problem.size), problem.batch * prod(problem.output)
    return x_pixels * problem.in_channels, y_pixels * problem.out_channels


def ranked(
    tiles: Iterable[C], blocks_of: Callable[[C], Iterable[C]], cost: Callable[[C], float | None]
) -> tuple[C, ...]:
    """Valid configs, the cheapest first. `cost` is None for an invalid one.

    Each register tile is costed in its first valid block, and only the best of them in all their blocks.
    """
    costs: dict[C, float] = {}
    scores: dict[C, float] = {}
    for tile in dict.fromkeys(tiles):
        for config in blocks_of(tile):
            if (cycles := cost(config)) is not None:
                scores[tile] = costs[config] = cycles
                break
    for tile in sorted(scores, key=scores.__getitem__)[:FINALISTS]:
        for config in blocks_of(tile):
            if config not in costs and (cycles := cost(config)) is not None:
                costs[config] = cycles
    return tuple(sorted(costs, key=costs.__getitem__))
