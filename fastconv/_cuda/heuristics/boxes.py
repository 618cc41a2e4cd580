"""The weight gradient's boxes in shared memory: their sizes, their layout and what a launch costs."""

from collections import Counter
from functools import lru_cache
from math import prod
from typing import NamedTuple

from fastconv._core.problem import Triple
from fastconv._cuda.heuristics import costs, launch
from fastconv._cuda.heuristics.launch import BANKS, PACK, SECTOR, WARP, Work
from fastconv._cuda.heuristics.windows import ThreadWindow, forward_window
from fastconv._cuda.problem import Device, DeviceProblem, size_of
from fastconv._heuristics.threads import ceil_div, round_up

#: The bytes in which a block adds up its lanes, if its boxes are smaller.
SCRATCH = 16 << 10
Sizes = tuple[int, ...]


class Config(NamedTuple):
    outputs: int  #: channels of dy in a thread's tile
    inputs: int  #: channels of x in it
    taps: Triple  #: its taps
    run: Triple  #: the pixels that it sums at once
    warps: int = 4
    tiles: Triple = (1, 1, 1)  #: per block: groups, and tiles of each group's outputs and of its inputs
    tap_tiles: Triple = (1, 1, 1)  #: per block
    box: Triple = (1, 1, 1)  #: the planes, rows and columns of dy in shared memory
    images: int = 1  #: in shared memory
    boxes: int = 1  #: that one block sums, one after another
    buffers: int = 1
    read_bytes: int = PACK  #: the most that one copy takes

    @property
    def tile_count(self) -> int:
        return prod(self.tiles) * prod(self.tap_tiles)

    @property
    def lanes(self) -> int:
        """Threads that have the same tile."""
        return self.warps * WARP // self.tile_count

    @property
    def sums(self) -> int:
        return self.outputs * (self.inputs * prod(self.taps) + 1)


class Staged(NamedTuple):
    """One array's box, as `STAGED` in stage.cuh takes it. Sizes and steps are in elements."""

    inner: bool
    itemsize: int
    copy: int
    read: int
    extent: tuple[int, ...]  #: channels, depth, rows, columns
    steps: tuple[int, ...]  #: image, channel, depth, row, column
    size: int  #: in bytes
    conflicts: float  #: cycles of one warp's read


class SharedLayout(NamedTuple):
    x: Staged
    y: Staged
    windows: tuple[ThreadWindow, ...]
    shift: int  #: columns of x that are staged only to align the copies
    shuffled: int  #: lanes that are added by shuffles
    round: int  #: sums of a tile that go through shared memory at once
    shared_bytes: int


@lru_cache(4096)
def bank_cycles(digits: tuple[tuple[int, int], ...], width: int) -> float:
    """Cycles of one warp's read of `width` bytes a thread, by the (count, byte step) digits of its index."""
    places = [0]
    for count, step in digits:
        if len(places) < WARP:
            places = [place + i * step for i in range(min(count, WARP)) for place in places][:WARP]
    unit = max(4, width)
    together = BANKS * 4 // unit
    phases = ({place // unit for place in places[i : i + together]} for i in range(0, len(places), together))
    return sum(max(Counter(cell % together for cell in phase).values()) for phase in phases)


def _staged(
    problem: DeviceProblem, config: Config, of_x: bool, extent: Sizes, copy: int, read: int, padded: bool
) -> Staged:
    """With `padded`, rows and channels are spread so that the threads of a warp read different banks."""
    conv = problem.conv
    inner = (conv.x_order if of_x else conv.y_order).channels_inner
    itemsize = size_of(problem.x_type if of_x else problem.y_type)
    channels, depth, rows, columns = extent
    unit = max(copy, read)
    groups, output_tiles, input_tiles = config.tiles

    def lay_out(first: int, second: int) -> tuple[float, tuple[int, ...]]:
        if inner:
            column = round_up(channels, unit) + first * unit
            row = columns * column + second * unit
            steps = (depth * rows * row, 1, rows * row, row, column)
        else:
            row = round_up(columns, unit) + first * unit
            channel = depth * rows * row + second * unit
            steps = (channels * channel, channel, rows * row, row, 1)
        if not padded:
            return max(1, read * itemsize // 4), steps
        tiles = [
            (input_tiles, config.inputs * steps[1] * of_x),
            (output_tiles, config.outputs * steps[1] * (not of_x)),
            (groups, (conv.group_inputs if of_x else conv.group_outputs) * steps[1]),
        ]
        for a in (2, 1, 0):
            tiles.append((config.tap_tiles[a], config.taps[a] * conv.dilation[a] * steps[2 + a] * of_x))
        pixels, left = [], config.lanes
        for axis in (2, 1, 0, -1):
            count = config.images if axis < 0 else config.box[axis] // config.run[axis]
            stride = conv.stride[axis] if of_x else 1
            step = steps[0] if axis < 0 else config.run[axis] * stride * steps[2 + axis]
            pixels.append((min(count, left), step))
            left = ceil_div(left, count)
        pixels.append((left, 0))
        digits = tiles + pixels if conv.x_order.channels_inner else pixels + tiles
        return bank_cycles(tuple((n, step * itemsize) for n, step in digits if n > 1), read * itemsize), steps

    best, pads = lay_out(0, 0), [0, 0]
    for which in range(2):
        for pad in range(1, 8):
            if best[0] <= max(1, read * itemsize // 4):
                break
            tried = lay_out(*((pad, 0) if which == 0 else (pads[0], pad)))
            if tried[0] * tried[1][0] < 0.9 * best[0] * best[1][0]:
                best, pads[which] = tried, pad
    size = round_up(config.images * best[1][0] * itemsize, PACK)
    return Staged(inner, itemsize, copy, read, extent, best[1], size, best[0])


def _x_box(
    problem: DeviceProblem, config: Config, padded: bool
) -> tuple[Staged, tuple[ThreadWindow, ...], int]:
    conv, itemsize = problem.conv, size_of(problem.x_type)
    taps = [own * tiles for own, tiles in zip(config.taps, config.tap_tiles, strict=True)]
    spans = [(config.box[a] - 1) * conv.stride[a] + (taps[a] - 1) * conv.dilation[a] + 1 for a in range(3)]
    channels = config.tiles[0] * config.tiles[2] * config.inputs
    stride, dilation, shift = conv.stride[2], conv.dilation[2], 0
    if conv.x_order.channels_inner:
        group = 0 if config.tiles[0] > 1 else conv.group_inputs
        copy = launch.pack_size(itemsize, channels, conv.in_channels, group)
        read = launch.pack_size(itemsize, config.inputs)
    else:
        box_step = config.box[2] * stride * (config.box[2] < conv.output[2])
        copy = launch.pack_size(
            itemsize, conv.size[2], box_step, taps[2] * dilation * (taps[2] < conv.kernel[2])
        )
        copy = copy if conv.mode == "zeros" else 1
        tile_step = config.taps[2] * dilation * (config.tap_tiles[2] > 1)
        read = launch.pack_size(itemsize, config.run[2] * stride, tile_step) if config.run[2] > 1 else 1
    copy = min(copy, max(1, config.read_bytes // itemsize)) if conv.x_order.is_contiguous else 1
    if not conv.x_order.channels_inner:
        shift = -conv.pad[2] % copy
        spans[2] = round_up(spans[2] + shift, max(copy, read))
    depth, height, width = (
        forward_window(config.run[a], config.taps[a], conv.stride[a], conv.dilation[a], -shift * (a == 2))
        for a in range(3)
    )
    width = width.in_packs(1 if conv.x_order.channels_inner else read)
    staged = _staged(problem, config, True, (channels, *spans), copy, read, padded)
    return staged, (depth, height, width), shift


def _y_box(problem: DeviceProblem, config: Config, padded: bool) -> Staged:
    conv, itemsize = problem.conv, size_of(problem.y_type)
    channels = config.tiles[0] * config.tiles[1] * config.outputs
    if conv.y_order.channels_inner:
        group = 0 if config.tiles[0] > 1 else conv.group_outputs
        copy = launch.pack_size(itemsize, channels, conv.out_channels, group)
        read = launch.pack_size(itemsize, config.outputs)
    else:
        copy, read = (
            launch.pack_size(itemsize, conv.output[2], config.box[2]),
            launch.pack_size(itemsize, config.run[2]),
        )
    copy = min(copy, max(1, config.read_bytes // itemsize)) if conv.y_order.is_contiguous else 1
    return _staged(problem, config, False, (channels, *config.box), copy, read, padded)


@lru_cache(64)
def _layout(problem: DeviceProblem, config: Config, padded: bool) -> SharedLayout:
    (x, windows, shift), y = _x_box(problem, config, padded), _y_box(problem, config, padded)
    boxes = config.buffers * (x.size + y.size)
    shuffled = 1 if x.inner else min(WARP, config.lanes & -config.lanes)
    column = config.lanes // shuffled * config.tile_count * problem.conv.itemsize
    most = max(boxes, min(SCRATCH, problem.device.block_shared)) // column
    sums = min(config.sums, max(1, most - 1))
    return SharedLayout(x, y, windows, shift, shuffled, sums, max(boxes, (sums | 1) * column))


def layout_of(problem: DeviceProblem, config: Config, padded: bool = True) -> SharedLayout:
    return _layout(problem, config._replace(boxes=1), padded)


def box_count(problem: DeviceProblem, config: Config) -> int:
    conv = problem.conv
    return ceil_div(conv.batch, config.images) * prod(map(ceil_div, conv.output, config.box))


def partial_count(problem: DeviceProblem, config: Config) -> int:
    return ceil_div(box_count(problem, config), config.boxes)


def partial_bytes(problem: DeviceProblem) -> int:
    conv = problem.conv
    return (conv.weight_count + conv.out_channels) * conv.itemsize


def share_of(problem: DeviceProblem, device: Device, boxes: int, whole: Work, waves: float) -> int:
    """The boxes of one partial, so that blocks fill the device `waves` times within the workspace limit.

    `whole` is the work with one partial.
    """
    wanted = int(waves * device.processors * whole.resident(device)) // whole.blocks
    return ceil_div(boxes, max(1, min(wanted, device.workspace_limit // partial_bytes(problem))))


def _staging(box: Staged, images: int, all_channels: int, threads: int) -> tuple[float, float, float]:
    """The instructions and the transactions per warp, and the bytes from L2, of staging one box."""
    channels, _, rows, columns = box.extent
    elements = images * prod(box.extent)
    along = channels * (columns if channels == all_channels else 1) if box.inner else columns
    across = (channels * columns if box.inner else columns) // box.copy
    walks = elements // box.copy // rows
    teams = min(rows, max(threads // walks, ceil_div(16, across)))
    copies = elements / box.copy / threads
    waste = round_up(along * box.itemsize, SECTOR) / (along * box.itemsize) if box.inner else 1.0
    lines = max(box.copy * box.itemsize / 4, WARP * box.copy / along if box.inner else 1) + 1
    slow = 1 if box.copy * box.itemsize >= 4 else 2
    instructions = costs.DW_WALK * walks * teams / threads + costs.DW_COPY * slow * copies
    return instructions, lines * copies, elements * box.itemsize * waste


def work_of(problem: DeviceProblem, config: Config) -> Work:
    conv, layout, threads = problem.conv, layout_of(problem, config), config.warps * WARP
    wanted = (conv.groups, conv.group_outputs // config.outputs, conv.group_inputs // config.inputs)
    tap_tiles = map(ceil_div, conv.kernel, config.taps)
    tile_blocks = prod(map(ceil_div, (*wanted, *tap_tiles), (*config.tiles, *config.tap_tiles)))
    pixels, cells = prod(config.run), config.inputs * prod(window.cells for window in layout.windows)
    runs = ceil_div(config.images * prod(config.box) // pixels, config.lanes)
    x_reads, y_reads = cells / layout.x.read, pixels * config.outputs / layout.y.read
    x_staging = _staging(layout.x, config.images, conv.in_channels, threads)
    y_staging = _staging(layout.y, config.images, conv.out_channels, threads)
    instructions, transactions, staged_bytes = map(float.__add__, x_staging, y_staging)
    ragged = any(size % run for size, run in zip(conv.output, config.run, strict=True))
    run_instructions = costs.DW_RUN + x_reads + y_reads + pixels * (config.sums + 2 * ragged)
    instructions += costs.DW_BOX + runs * run_instructions
    reads = x_reads * layout.x.conflicts + y_reads * layout.y.conflicts
    transactions = costs.DW_COPY_LINE * transactions + costs.DW_READ_LINE * runs * reads
    adding = config.sums * (layout.shuffled.bit_length() + 1 / layout.shuffled)
    written, partials = config.sums * config.tile_count, partial_count(problem, config)
    x_elements, y_elements = launch.image_elements(conv)
    met = config.outputs * config.run[2] * min(config.run[1], config.taps[1])
    live = costs.DW_LIVE_SUMS * config.sums + costs.DW_LIVE_OUTPUTS * met
    live += costs.DW_LIVE_CELLS * config.inputs * layout.windows[2].cells
    x_bytes, y_bytes = x_elements * layout.x.itemsize, y_elements * layout.y.itemsize
    x_size = layout.x.itemsize
    narrow = layout.x.inner * launch.narrowness(layout.x.extent[0] * x_size, conv.in_channels * x_size)
    return Work(
        blocks=tile_blocks * partials,
        threads=threads,
        registers=int(costs.DW_BASE_REGISTERS + live * conv.itemsize / 4),
        shared_bytes=layout.shared_bytes,
        instructions=config.boxes * instructions
        + costs.DW_ADD * adding
        + costs.DW_WRITE * ceil_div(written, threads),
        transactions=config.boxes * transactions + costs.DW_ADD_LINE * adding,
        waits=costs.DW_BLOCK_WAIT
        + config.boxes * (costs.DW_SINGLE_WAIT if config.buffers == 1 else costs.DW_DOUBLE_WAIT),
        cache_bytes=config.boxes * staged_bytes + written * conv.itemsize,
        memory_bytes=(1 + costs.DW_NARROW * narrow) * (x_bytes + y_bytes)
        + costs.DW_HALO * tile_blocks * box_count(problem, config) * staged_bytes
        + costs.DW_PARTIALS * partials * partial_bytes(problem),
    )
