"""Chooses the lengths of the FFT solver's blocks, and the size of its items."""

from bisect import bisect_left
from functools import lru_cache
from math import ceil, prod

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem, triple
from fastconv._heuristics import costs
from fastconv._heuristics.fft.blocks import (
    CELL_BYTES,
    FftConfig,
    Lengths,
    blocking_of,
    least_rates,
    steps_of,
    strides_of,
    whole_length,
)
from fastconv._heuristics.threads import ceil_div, even_block

#: Lengths that transform quickly.
LENGTHS = sorted({odd << shift for odd in (1, 3, 5, 9, 15) for shift in range(1, 44)})
#: Blocks as multiples of the kernel's span.
_RATIOS = (4, 8, 2, 3, 6, 16, 1.5, 1)
#: The most bytes of an item's buffers, and of the weights' spectra, unless the kernel itself is too large.
MOST_BYTES = 12 << 20
#: Blocks of up to this many spans, with up to this many channels of x and y in a group, may take more.
_SNUG_RATIO, _FEW_CHANNELS, _MOST_SNUG_BYTES = 3.3, 8, 48 << 20


def _fast_length(cells: int) -> int:
    return LENGTHS[bisect_left(LENGTHS, cells)]


def _lengths(problem: ConvProblem, ratios: tuple[float, ...]) -> list[Lengths]:
    """Blocks near each of `ratios` times the kernel, evened out over the outputs."""
    least, axes = 256 if problem.kernel.count(1) == 2 else 16, []
    for i, stride in enumerate(strides_of(problem)):
        span, outputs = problem.span(i), problem.output[i]
        steps = (even_block(outputs, step) for step in _steps(span, stride, least, ratios))
        axes.append([_fast_length((n - 1) * stride + span) for n in steps] if span > 1 else [1] * len(ratios))
    return list(dict.fromkeys(zip(*axes, strict=True)))


@lru_cache(maxsize=64)
def _steps(span: int, stride: int, least: int, ratios: tuple[float, ...]) -> list[int]:
    """The outputs of blocks that are near `ratios` times the kernel."""
    lengths = [_fast_length(max(int(ratio * span), least if ratio > 3 else 0)) for ratio in ratios]
    return [(length - span) // stride + 1 for length in lengths]


def _item_sizes(problem: ConvProblem, lengths: Lengths, machine: Machine) -> list[int]:
    """In kilobytes, the largest first."""
    channels, cells, longest = problem.group_inputs + problem.group_outputs, prod(lengths), max(lengths)
    block_kb = ceil_div(channels * (cells + 2 * cells // longest) * CELL_BYTES, 1 << 10)
    # Four blocks fill the tile of products, and SciPy's vectors if each block is one line.
    blocks = (8, 4, 0) if channels > 8 else (4, 0) if longest == cells else (0,)
    return list(dict.fromkeys([max(machine.l2 >> 11, count * block_kb) for count in blocks]))


def _is_snug(problem: ConvProblem, lengths: Lengths) -> bool:
    """A kernel that nearly fills `MOST_BYTES` gets more, or its blocks would be almost all overlap."""
    is_few = problem.group_inputs + problem.group_outputs <= _FEW_CHANNELS
    return is_few and all(length <= _SNUG_RATIO * problem.span(i) for i, length in enumerate(lengths))


def _bounded_costs(problem: ConvProblem, lengths: Lengths, machine: Machine) -> dict[FftConfig, float]:
    """The configs with these lengths that are within bounds. Small items are a last resort."""
    most = min(_MOST_SNUG_BYTES if _is_snug(problem, lengths) else MOST_BYTES, machine.workspace_limit)
    most_weights = max(2 * MOST_BYTES, 4 * problem.weight_count * CELL_BYTES)
    inputs, outputs, spectrum = problem.group_inputs, problem.group_outputs, prod(lengths) * CELL_BYTES
    held = inputs * outputs * spectrum * (1 if problem.kind == "weights" else problem.groups)
    most_held = most if problem.kind == "weights" else most_weights
    if held > most_held or (2 * inputs + 3 * outputs) * spectrum > most:
        return {}
    sizes = _item_sizes(problem, lengths, machine)
    found: dict[FftConfig, float] = {}
    for item_kb in (*sizes, machine.l2 >> 13, 0):
        if item_kb in sizes or not found:
            config = FftConfig(*lengths, item_kb)
            blocking = blocking_of(problem, config)
            if blocking.weights_bytes() <= most_weights and blocking.scratch_bytes <= most:
                found[config] = blocking.cost(machine)
    return found


@lru_cache(maxsize=16)
def _smallest(problem: ConvProblem, machine: Machine) -> FftConfig:
    channels = problem.group_inputs + problem.group_outputs
    is_tight = machine.workspace_limit < MOST_BYTES or channels > _FEW_CHANNELS
    return FftConfig(*_lengths(problem, (1 if is_tight else 1.5,))[0], 0)


@lru_cache(maxsize=16)
def _whole(problem: ConvProblem) -> FftConfig:
    """One block for each image."""
    lengths = (1 if problem.kernel[i] == 1 else _fast_length(whole_length(problem, i)) for i in range(3))
    return FftConfig(*triple(lengths), 0)


def _all_lengths(problem: ConvProblem) -> list[Lengths]:
    lengths, whole = _lengths(problem, _RATIOS), _whole(problem)[:3]
    return [*lengths, whole] if whole not in lengths and _is_snug(problem, whole) else lengths


def _costs(problem: ConvProblem, lengths: Lengths, machine: Machine) -> dict[FftConfig, float]:
    """`_smallest` and a snug `_whole` compete out of bounds too: others may hardly exceed the kernel."""
    found, config = _bounded_costs(problem, lengths, machine), FftConfig(*lengths, 0)
    if not found and (
        config == _smallest(problem, machine) or (config == _whole(problem) and _is_snug(problem, lengths))
    ):
        blocking = blocking_of(problem, config)
        if blocking.scratch_bytes <= machine.workspace_limit:
            found[config] = blocking.cost(machine)
    return found


def candidates(problem: ConvProblem, machine: Machine) -> list[FftConfig]:
    """The configs that `_costs` allows, the cheapest first; else only the smallest."""
    found: dict[FftConfig, float] = {}
    for lengths in _all_lengths(problem):
        found |= _costs(problem, lengths, machine)
    return sorted(found, key=found.__getitem__) or [_smallest(problem, machine)]


def cheapest(problem: ConvProblem, machine: Machine) -> FftConfig:
    """The first of `candidates`. Lengths that a lower bound rules out are not worked out."""
    of_blocks, of_kernels = least_rates(problem, machine)
    cell_kb = (problem.group_inputs + problem.group_outputs) * CELL_BYTES / 1024
    bounds = []
    for i, lengths in enumerate(_all_lengths(problem)):
        blocks, cells = problem.batch * problem.groups, prod(lengths)
        blocks *= prod(map(ceil_div, problem.output, steps_of(problem, lengths)))
        room = max(1, _item_sizes(problem, lengths, machine)[0] // (cells * cell_kb))
        items = ceil(blocks / room)
        runs = 2 if problem.kind == "weights" and problem.groups == 1 and items > 1 else 1
        kernels = 0 if problem.prepared else runs * (cells * of_kernels + costs.FFT_FILTERS_CYCLES)
        bounds.append((cells * blocks * of_blocks + items * costs.FFT_ITEM_CYCLES + kernels, i, lengths))
    best = None
    for bound, i, lengths in sorted(bounds):
        if best and bound + costs.FFT_CALL_CYCLES > best[0]:
            break
        for config, cost in _costs(problem, lengths, machine).items():
            if best is None or (cost, i) < best[:2]:
                best = cost, i, config
    return best[2] if best else _smallest(problem, machine)
