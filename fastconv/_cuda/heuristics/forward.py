"""The register tile and the block of the forward and transposed kernel."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from fastconv._core.problem import ConvProblem, Triple
from fastconv._cuda.heuristics import costs, launch
from fastconv._cuda.heuristics.launch import LINE, SECTOR, WARP, Work
from fastconv._cuda.heuristics.windows import ThreadWindow, forward_window, run_lengths, transposed_window
from fastconv._cuda.problem import Device, DeviceProblem, size_of
from fastconv._heuristics.threads import ceil_div, round_up

#: Bounds on the unrolled code: products in one window, sums in a tile, and cells along one axis.
MOST_PRODUCTS, MOST_SUMS, MOST_CELLS = 2048, 64, 80


class Config(NamedTuple):
    outputs: int  #: channels of y in a thread's tile
    inputs: int  #: channels of a group that it loads at once
    run: Triple  #: its pixels
    slides: str  #: the axes, of "dhw", whose taps are unrolled
    warps: int = 4
    channel_threads: int = 1  #: the block's threads along channels; the rest is along pixels
    staged: bool = True  #: whether the block's weights go to shared memory


class TileShape(NamedTuple):
    """What follows from a register tile. Packs are in elements."""

    windows: tuple[ThreadWindow, ...]
    loaded: int  #: channels of x in a row of registers
    read: int
    write: int
    weight_read: int


def folds(problem: ConvProblem) -> bool:
    return problem.kind == "transposed" and problem.mode != "zeros"


def tap_step(problem: ConvProblem, axis: int) -> int:
    """From one tap that an output meets to the next."""
    stride = problem.stride[axis]
    return stride // gcd(stride, problem.dilation[axis]) if problem.kind == "transposed" else 1


@lru_cache(256)
def _window(problem: ConvProblem, axis: int, run: int, slides: bool) -> ThreadWindow:
    stride, dilation, pad = problem.stride[axis], problem.dilation[axis], problem.pad[axis]
    taps = problem.kernel[axis] if slides else 1
    # Outputs that are a dilation apart share their cells, but the lanes of a warp must stay side by side.
    apart = run > 1 and taps > 1 and stride == 1 and (axis < 2 or problem.x_order.channels_inner)
    if problem.kind == "forward":
        return forward_window(run, taps, stride, dilation, pad, dilation if apart else 1)
    if slides:
        return transposed_window(run, taps, stride, dilation, pad, dilation if apart else 1)
    return ThreadWindow(run, 1, stride if run > 1 else 1, 0, 1, run)


def _row_pack(problem: DeviceProblem, window: ThreadWindow, slides: bool) -> int:
    """The widest load along a row that is aligned for every thread and tap."""
    conv, size = problem.conv, size_of(problem.x_type)
    if conv.kind == "transposed":
        return launch.pack_size(size, conv.size[2], window.run // conv.stride[2]) if slides else 1
    if conv.mode != "zeros":
        return 1
    return launch.pack_size(
        size, conv.size[2], window.run * conv.stride[2], 0 if slides else conv.dilation[2]
    )


@lru_cache(64)
def _shape(problem: DeviceProblem, outputs: int, inputs: int, run: Triple, slides: str) -> TileShape:
    conv = problem.conv
    depth, height, width = (_window(conv, axis, run[axis], "dhw"[axis] in slides) for axis in range(3))
    loaded = inputs * ceil_div(outputs, conv.group_outputs)
    read = write = 1
    if conv.x_order[:2] == (True, True):
        read = launch.pack_size(size_of(problem.x_type), loaded)
    elif conv.x_order.is_contiguous and width.unit <= 2 and width.cells > 1:
        read = _row_pack(problem, width, "w" in slides)
        width = width.in_packs(read)
    if conv.y_order[:2] == (True, True):
        write = launch.pack_size(size_of(problem.y_type), outputs)
    elif conv.y_order.is_contiguous and width.spacing == 1:
        write = launch.pack_size(size_of(problem.y_type), width.run, conv.output[2])
    return TileShape((depth, height, width), loaded, read, write, launch.pack_size(conv.itemsize, outputs))


def shape_of(problem: DeviceProblem, config: Config) -> TileShape:
    return _shape(problem, *config[:4])


def weight_pitch(config: Config, shape: TileShape) -> int:
    """Elements from one tap's channels to the next's: an odd number of packs, to use all banks."""
    packs = config.channel_threads * config.outputs // shape.weight_read
    return (packs | 1) * shape.weight_read if config.staged else 0


def _warp_granules(
    problem: DeviceProblem, config: Config, shape: TileShape, of_x: bool, granule: int, runs: list[int]
) -> float:
    """What one load of x, or one store of y, touches in a warp."""
    conv = problem.conv
    sizes, channels = (conv.size, conv.in_channels) if of_x else (conv.output, conv.out_channels)
    inner = (conv.x_order if of_x else conv.y_order).channels_inner
    itemsize = size_of(problem.x_type if of_x else problem.y_type)
    pixel, channel = (channels * itemsize, itemsize) if inner else (itemsize, prod(sizes) * itemsize)
    digits: list[tuple[int, float]] = []
    for axis in (2, 1, 0):
        window, stride = shape.windows[axis], conv.stride[axis] if of_x else 1
        step = pixel * prod(sizes[axis + 1 :]) * (stride if conv.kind == "forward" else 1 / stride)
        digits += [(window.spacing, step), (runs[axis] // window.spacing, step * window.run * window.spacing)]
    digits.append((conv.batch, prod(sizes) * channels * itemsize))
    sharing = min(config.channel_threads, ceil_div(conv.group_outputs, config.outputs)) if of_x else 1
    apart = conv.group_inputs * ceil_div(config.outputs, conv.group_outputs) if of_x else config.outputs
    across: list[tuple[int, float]] = [(sharing, 0), (config.channel_threads // sharing, apart * channel)]
    lanes = launch.warp_digits(across + digits if conv.x_order.channels_inner else digits)
    return launch.granules(granule, (shape.read if of_x else shape.write) * itemsize, lanes)


def _block_input_bytes(problem: DeviceProblem, config: Config, shape: TileShape, runs: list[int]) -> float:
    """The part of x under one block, with its halo."""
    conv, threads, cells = problem.conv, float(config.warps * WARP // config.channel_threads), 1.0
    for axis in (2, 1, 0):
        taken = min(runs[axis], threads)
        outputs, stride = taken * shape.windows[axis].run, conv.stride[axis]
        reach = (outputs - 1) * (stride if conv.kind == "forward" else 1) + conv.span(axis)
        reach = min(reach, outputs * conv.kernel[axis]) / (1 if conv.kind == "forward" else stride)
        cells, threads = cells * min(reach, conv.size[axis]), threads / taken
    groups = ceil_div(config.channel_threads * config.outputs, conv.group_outputs)
    width = groups * conv.group_inputs * size_of(problem.x_type)
    is_part = conv.x_order.channels_inner and groups < conv.groups
    return cells * threads * (round_up(width, SECTOR) if is_part else width)


def work_of(problem: DeviceProblem, config: Config) -> Work:
    conv, shape = problem.conv, shape_of(problem, config)
    threads, block_outputs = config.warps * WARP, config.channel_threads * config.outputs
    runs = [window.runs(size) for window, size in zip(shape.windows, conv.output, strict=True)]
    pixel_blocks = ceil_div(conv.batch * prod(runs), threads // config.channel_threads)
    terms, sums = conv.group_inputs * conv.taps, config.outputs * prod(config.run)
    looped = [axis for axis in range(3) if "dhw"[axis] not in config.slides]
    taps = prod(ceil_div(conv.kernel[axis], tap_step(conv, axis)) for axis in looped)
    trips = conv.group_inputs // config.inputs * taps
    weights = config.outputs * config.inputs * prod(window.taps for window in shape.windows)
    cells = shape.loaded * prod(window.cells for window in shape.windows)
    loads, stores = cells // shape.read, sums // shape.write
    weight_loads = weights // shape.weight_read if config.staged else weights
    staged = ceil_div(block_outputs * terms, threads) if config.staged else 0
    products = sums * terms / (prod(conv.stride) if conv.kind == "transposed" else 1)
    weight_lanes = min(WARP, config.channel_threads) if conv.x_order.channels_inner else 1
    weight_cycles = max(1, weight_lanes * shape.weight_read / WARP) if config.staged else weight_lanes
    least_lines = shape.read * size_of(problem.x_type) / 4
    load_lines = max(_warp_granules(problem, config, shape, True, LINE, runs), least_lines)
    store_sectors = _warp_granules(problem, config, shape, False, SECTOR, runs)
    x_elements, y_elements = launch.image_elements(conv)
    x_size, y_size = size_of(problem.x_type), size_of(problem.y_type)
    blocks = pixel_blocks * ceil_div(conv.out_channels, block_outputs)
    input_bytes = _block_input_bytes(problem, config, shape, runs)
    narrow = (
        launch.narrowness(block_outputs * y_size, conv.out_channels * y_size) * conv.y_order.channels_inner
    )
    partial = store_sectors * SECTOR / (WARP * shape.write * y_size) - 1
    live = costs.LIVE_SUMS * sums + costs.LIVE_WEIGHTS * min(weights, 128) + costs.LIVE_CELLS * min(cells, 96)
    return Work(
        blocks=blocks,
        threads=threads,
        registers=int(costs.BASE_REGISTERS + live * conv.itemsize / 4),
        shared_bytes=weight_pitch(config, shape) * terms * conv.itemsize,
        instructions=costs.SETUP
        + products
        + trips * (costs.TRIP + costs.LOAD * loads + weight_loads)
        + costs.STORE * stores
        + costs.STAGE * staged,
        transactions=trips
        * (costs.LOAD_LINE * loads * load_lines + costs.WEIGHT_LINE * weight_loads * weight_cycles)
        + costs.STORE_LINE * stores * _warp_granules(problem, config, shape, False, LINE, runs)
        + 2 * staged,
        waits=1 + costs.STAGE_WAIT * config.staged + trips * (costs.TRIP_WAIT + costs.LOAD_WAIT * loads),
        cache_bytes=input_bytes
        + config.warps * stores * store_sectors * SECTOR
        + block_outputs * terms * size_of(problem.w_type),
        memory_bytes=(1 + costs.NARROW * narrow) * (x_elements * x_size + y_elements * y_size)
        + costs.PARTIAL * partial * y_elements * y_size
        + costs.HALO * blocks * input_bytes,
    )


def _channel_tiles(conv: ConvProblem) -> list[tuple[int, int]]:
    """Outputs and inputs."""
    inner, outputs, inputs = conv.x_order.channels_inner, conv.group_outputs, conv.group_inputs
    tiles = list(
        product(launch.divisors(outputs, 16)[-3:], launch.divisors(inputs, 4)[-2 if inner else -3 :])
    )
    if inner:
        whole = [groups for groups in (2, 4, 8) if conv.groups % groups == 0]
        tiles += [(groups * outputs, inputs) for groups in whole if groups * max(inputs, outputs) <= 8]
    return tiles


def _runs(conv: ConvProblem, axis: int, slides: bool) -> list[int]:
    size, stride = conv.output[axis], conv.stride[axis]
    if folds(conv) or ((not slides and (axis == 0 or conv.kernel[axis] > 3)) and conv.rank > 1):
        return [1]
    unit = stride if slides and conv.kind == "transposed" else 1
    if axis == 2 and not conv.x_order.channels_inner:
        return sorted({round_up(run, unit) for run in (1, 2, 4, 8, 16) if run < 2 * size})
    targets = (1, 2, 4) if axis == 0 else (1, 2, 4, 8, 16, 32)
    spread = ceil_div(size, conv.dilation[axis]) if slides and stride == 1 else size
    return run_lengths(spread, targets, unit)


def _sliding_axes(conv: ConvProblem) -> list[str]:
    """The sets of axes that may slide. An axis with one tap is in all of them, if it can be."""
    able = [a for a in range(3) if conv.kernel[a] < MOST_CELLS]
    able = [a for a in able if conv.kind == "forward" or conv.stride[a] <= 8]
    sets = ([a for a in able if "dhw"[a] in own or conv.kernel[a] == 1] for own in ("dhw", "hw", "w", "h"))
    return list(dict.fromkeys("".join("dhw"[axis] for axis in axes) for axes in sets))


def _tiles(problem: DeviceProblem, general: bool) -> Iterator[Config]:
    conv = problem.conv
    for slides in [""] if general else _sliding_axes(conv):
        runs = [_runs(conv, axis, "dhw"[axis] in slides) for axis in range(3)]
        if general and not folds(conv):
            runs[1:] = [sorted({1, min(4, size)}) for size in conv.output[1:]]
        taps = prod(conv.kernel["dhw".index(letter)] for letter in slides)
        for (outputs, inputs), (depth, height, width) in product(_channel_tiles(conv), product(*runs)):
            sums = outputs * depth * height * width
            if sums <= MOST_SUMS and sums * inputs * taps <= MOST_PRODUCTS:
                tile = Config(outputs, inputs, (depth, height, width), slides)
                if max(window.cells for window in shape_of(problem, tile).windows) <= MOST_CELLS:
                    yield tile


def _blocks(conv: ConvProblem, tile: Config, general: bool) -> Iterator[Config]:
    slots = conv.out_channels // tile.outputs
    if conv.x_order.channels_inner:
        counts = [ceil_div(slots, ceil_div(slots, most)) for most in (32, 16, 8, 64, 4, 1)]
        counts = [*counts, *(count for count in (32, 16, 8) if count < slots)]
    else:
        sharing = ceil_div(conv.group_outputs, tile.outputs)
        counts = [count for count in (min(sharing, 4), 1, 2, 4, 8) if count <= slots]
    # With channels inner, a block needs many threads along pixels for its halos to meet in L1.
    sizes = (4, 8, 2, 1) if general else (8, 4) if conv.x_order.channels_inner else (4, 8, 2)
    for staged, count, warps in product((True, False)[: 1 + general], dict.fromkeys(counts), sizes):
        if count <= warps * WARP:
            yield tile._replace(warps=warps, channel_threads=count, staged=staged)


@lru_cache(256)
def configs(problem: DeviceProblem, device: Device, general: bool) -> tuple[Config, ...]:
    """The valid configs, the most promising first. The `general` ones unroll no taps."""

    def cost(config: Config) -> float | None:
        work = work_of(problem, config)
        return None if work.fault(device) else work.cycles(device, costs.RATES)

    return launch.ranked(_tiles(problem, general), lambda tile: _blocks(problem.conv, tile, general), cost)
