"""The two ways to block the weight gradient: strips of whole rows, and stride-1 tiles."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from math import prod

from fastconv._core.problem import ConvProblem, Triple, triple
from fastconv._cuda.heuristics import costs
from fastconv._cuda.heuristics.boxes import Config, box_count, partial_count, share_of, work_of
from fastconv._cuda.heuristics.launch import LINE, WARP, divisors, ranked
from fastconv._cuda.heuristics.windows import run_lengths
from fastconv._cuda.problem import Device, DeviceProblem, size_of
from fastconv._heuristics.threads import ceil_div, even_block, round_up

#: Bounds on the unrolled code: products in one run, sums in a tile, and cells along one axis.
MOST_PRODUCTS, MOST_SUMS, MOST_CELLS = 2048, 150, 80
#: The bytes of a block's boxes that are tried, and the waves of blocks.
BUDGETS, WAVES = (36 << 10, 18 << 10, 72 << 10), (1, 2)
#: The register tiles that are costed.
MOST_TILES = 32


def _tap_tiles(conv: ConvProblem) -> list[Triple]:
    depth, height, width = (even_block(conv.kernel[a], min(32, 1 + 32 // conv.dilation[a])) for a in range(3))
    tiles = [(depth, height, width), (1, height, width), (1, 1, width), (1, height, 1)]
    if height * width > 49:
        tiles += [(1, even_block(conv.kernel[1], most), width) for most in (2, 4)]
    return tiles


def _register_tiles(conv: ConvProblem, strips: bool) -> Iterator[Config]:
    inner = conv.x_order.channels_inner
    columns = run_lengths(conv.output[2], (2, 4, 8, 16)) if inner else [1, 2, 4, 8, 16]
    rows = [1] if strips else run_lengths(conv.output[1], (1, 2, 4, 8, 16, 32))
    channels = product(divisors(conv.group_outputs, 8)[-3:], divisors(conv.group_inputs, 4)[-3:])
    for (outputs, inputs), taps, height, width in product(channels, _tap_tiles(conv), rows, [1, *columns]):
        tile = Config(outputs, inputs, taps, (1, height, width))
        cells = [(tile.run[a] - 1) * conv.stride[a] + (taps[a] - 1) * conv.dilation[a] for a in range(3)]
        is_small = tile.sums <= MOST_SUMS and tile.sums * height * width <= MOST_PRODUCTS
        is_small = is_small and max(cells) < MOST_CELLS and outputs * height * width <= 64
        if is_small and width < 2 * conv.output[2]:
            yield tile


def _effort(conv: ConvProblem, tile: Config) -> float:
    """Instructions for each product that counts. A read stands for two, since reads are the scarcer."""
    cells = prod((tile.run[a] - 1) * conv.stride[a] + tile.taps[a] for a in range(3))
    pixels, weights = prod(tile.run), tile.sums - tile.outputs
    axes = zip(conv.output + conv.kernel, tile.run + tile.taps, strict=True)
    overhang = prod(round_up(size, n) / size for size, n in axes)
    instructions = costs.DW_RUN + 2 * (tile.inputs * cells + tile.outputs * pixels) + pixels * tile.sums
    return overhang * instructions / (pixels * weights)


def _with_tiles(conv: ConvProblem, tile: Config, most: int, groups: int) -> Config:
    """At most `most` tiles and `groups` groups to a block. Those that share the most cells go in first."""
    wanted = [*map(ceil_div, conv.kernel[::-1], tile.taps[::-1])]
    wanted += [conv.group_outputs // tile.outputs, conv.group_inputs // tile.inputs]
    counts: list[int] = []
    for place, count in enumerate(wanted):
        room = most // prod(counts)
        if place < 3 and conv.dilation[2 - place] > 64:  # the cells between such taps are not worth staging
            room = 1
        elif place == 3 and count * wanted[4] > room:
            room = max(int(room**0.5), room // wanted[4])
        counts.append(even_block(count, room))
    groups = min(groups, most // prod(counts)) if counts[3:] == wanted[3:] else 1
    if groups >= conv.groups or groups & (groups - 1):
        groups = even_block(conv.groups, groups)
    return tile._replace(tiles=(groups, counts[3], counts[4]), tap_tiles=triple(counts[2::-1]))


def _box_bytes(problem: DeviceProblem, config: Config, box: list[int]) -> int:
    """About the shared memory of one image's box."""
    conv, (groups, output_tiles, input_tiles) = problem.conv, config.tiles
    cells = prod(
        (box[a] - 1) * conv.stride[a] + (config.taps[a] * config.tap_tiles[a] - 1) * conv.dilation[a] + 1
        for a in range(3)
    )
    x_bytes = input_tiles * config.inputs * cells * size_of(problem.x_type)
    return groups * (x_bytes + output_tiles * config.outputs * prod(box) * size_of(problem.y_type))


def _cut(size: int, run: int, block: int) -> int:
    """The next smaller block of an axis. Long axes take powers of two, to share their kernels."""
    runs = block // run
    if runs > 32:
        return run << (runs - 1).bit_length() - 1
    return even_block(size, block - max(run, block // 4), run)


def _with_box(problem: DeviceProblem, config: Config, budget: int, strips: bool) -> Config:
    """The largest box within `budget`, or else one run.

    A strip keeps its rows whole while it has more than one. A tile loses rows until its halo outweighs
    them, and is then cut into chunks of columns, which overlap by the kernel's span less one.
    """
    conv, run = problem.conv, config.run
    box = [round_up(size, length) for size, length in zip(conv.output, run, strict=True)]
    while _box_bytes(problem, config, box) > budget and (axes := [a for a in range(3) if box[a] > run[a]]):
        halos = [(config.taps[a] * config.tap_tiles[a] - 1) * conv.dilation[a] for a in range(3)]
        halos[2] += 0 if conv.x_order.channels_inner else 8
        axis = axes[0] if strips else min(axes, key=lambda a: halos[a] / box[a])
        box[axis] = _cut(conv.output[axis], run[axis], box[axis])
    images = even_block(conv.batch, budget // _box_bytes(problem, config, box))
    return config._replace(box=triple(box), images=images)


def _with_shares(problem: DeviceProblem, config: Config, device: Device, waves: int) -> Config:
    boxes = box_count(problem, config)
    whole = work_of(problem, config._replace(boxes=boxes))
    return config._replace(boxes=share_of(problem, device, boxes, whole, waves))


def _blocks(problem: DeviceProblem, tile: Config, device: Device, strips: bool) -> Iterator[Config]:
    conv = problem.conv
    if conv.x_order.channels_inner:
        line = ceil_div(LINE // size_of(problem.x_type), conv.group_inputs)
        groups = [line, max(1, line // 2), 2 * line, max(1, line // 4)]
    else:
        groups = [1, 4]
    shapes = [_with_tiles(conv, tile._replace(warps=w), w * WARP, n) for n in groups for w in (4, 8)]
    for shape, budget, buffers in product(dict.fromkeys(shapes), BUDGETS, (1, 2)):
        config = _with_box(problem, shape, min(budget, device.block_shared * 3 // 4) // buffers, strips)
        for waves in WAVES:
            shared = _with_shares(problem, config._replace(buffers=buffers), device, waves)
            if shared.boxes >= buffers:
                yield shared


def _smallest(problem: DeviceProblem, device: Device) -> Config:
    """One tap of one pair of channels to a block, which fits any device."""
    config = _with_box(problem, Config(1, 1, (1, 1, 1), (1, 1, 1), warps=1), device.block_shared // 8, True)
    return _with_shares(problem, config, device, 1)


def cycles(problem: DeviceProblem, config: Config, device: Device) -> float | None:
    """Of both kernels; None if the config is not valid on the device."""
    work = work_of(problem, config)
    if work.fault(device):
        return None
    return work.cycles(device, costs.DW_RATES) + partial_count(problem, config) * costs.DW_PARTIAL_CYCLES


@lru_cache(256)
def configs(problem: DeviceProblem, device: Device, strips: bool) -> tuple[Config, ...]:
    """The valid configs, the most promising first."""
    tiles = dict.fromkeys(_register_tiles(problem.conv, strips))
    found = ranked(
        sorted(tiles, key=partial(_effort, problem.conv))[:MOST_TILES],
        lambda tile: _blocks(problem, tile, device, strips),
        lambda config: cycles(problem, config, device),
    )
    # Narrower copies need less alignment, and so a smaller halo.
    others = [config._replace(read_bytes=size) for config in found[:2] for size in (8, 4)]
    others += [_smallest(problem, device)] if strips else []
    valid = [config for config in others if cycles(problem, config, device) is not None]
    return tuple(dict.fromkeys([*found[:6], *valid[:-1], *found[6:], *valid[-1:]]))
