"""The tile and the block of the implicit GEMM of forward and transposed passes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from fastconv._core.problem import ConvProblem, Triple, triple
from fastconv._cuda.heuristics import costs, launch, pixels
from fastconv._cuda.heuristics.launch import PACK, SECTOR, WARP, Work
from fastconv._cuda.heuristics.pixels import TILE_COLUMNS, TILE_ROWS, PixelBox
from fastconv._cuda.problem import Device, DeviceProblem, size_of
from fastconv._heuristics.threads import ceil_div, even_block

#: A pixel has one bit for each stride phase.
MOST_PHASES = 32
#: The tiles of one warp on tensor cores and without, and the bytes of a box that are tried.
MOST_TILES, MOST_PLAIN_TILES, BUDGETS = 32, 16, (40 << 10, 100 << 10)


class Config(NamedTuple):
    column_tiles: int  #: of 8 output channels, in a warp's panel
    row_tiles: int  #: of 16 pixels, in a warp
    warps: Triple  #: along groups, panels and pixels
    chunks: int = 1  #: of 16 bytes of a group's inputs, in shared memory at once
    images: int = 1
    box: Triple = (1, 1, 1)  #: planes, rows and columns of outputs, in each stride phase


class Phases(NamedTuple):
    """The stride phases along one axis. A forward pass has one."""

    taps: tuple[int, ...]  #: of each
    first: int  #: from an output's place in x to the first cell that any tap meets
    span: int  #: from there to the last
    stride: int  #: in x, from one output of a phase to the next


class Layout(NamedTuple):
    x: PixelBox
    phases: tuple[Phases, ...]
    terms: tuple[int, ...]  #: chunks by taps, in a slice of each phase
    step_chunks: int
    slices: int
    panels: int  #: of a group
    write: int  #: the elements of one store

    @property
    def steps(self) -> int:
        """Of the longest phase."""
        return ceil_div(max(self.terms), self.step_chunks)


def phase_count(conv: ConvProblem) -> int:
    return prod(conv.stride) if conv.kind == "transposed" else 1


@lru_cache(64)
def _phases(conv: ConvProblem, axis: int) -> Phases:
    kernel, stride, dilation, pad = conv.kernel[axis], conv.stride[axis], conv.dilation[axis], conv.pad[axis]
    if conv.kind == "forward":
        return Phases((kernel,), -pad, conv.span(axis), stride)
    reaches = [[r for r in range(phase + pad, phase + pad - kernel * dilation, -dilation) if r % stride == 0]
               for phase in range(stride)]  # fmt: skip
    first, last = (pick(map(pick, filter(None, reaches))) // stride for pick in (min, max))
    return Phases(tuple(map(len, reaches)), first, last - first + 1, 1)


def _sizes(conv: ConvProblem) -> Triple:
    """The outputs of one phase."""
    return triple(map(ceil_div, conv.output, conv.stride)) if conv.kind == "transposed" else conv.output


def layout_of(problem: DeviceProblem, config: Config) -> Layout:
    conv, itemsize, groups = problem.conv, size_of(problem.x_type), config.warps[0]
    phases = tuple(_phases(conv, axis) for axis in range(3))
    cells = [(size - 1) * own.stride + own.span for size, own in zip(config.box, phases, strict=True)]
    extent, pitch = (config.chunks, *cells), groups * config.chunks | 1
    x = pixels.pixel_box(conv.x_order, itemsize, conv.group_inputs, extent, groups, config.images, pitch)
    is_packed = conv.y_order[:2] == (True, True)
    return Layout(
        pixels.with_even_rows(x, config.box[2], triple(own.stride for own in phases)),
        phases,
        tuple(config.chunks * prod(taps) for taps in product(*(own.taps for own in phases))),
        1 + pixels.on_tensor_cores(problem),
        ceil_div(conv.group_inputs * itemsize, config.chunks * PACK),
        ceil_div(conv.group_outputs, config.column_tiles * TILE_COLUMNS),
        launch.pack_size(size_of(problem.y_type), 2 * config.column_tiles, conv.group_outputs)
        if is_packed
        else 1,
    )


def table_chunks(config: Config, layout: Layout) -> int:
    """Of `Tables` in gemm.cu, with offsets of 64 bits."""
    places = config.warps[2] * config.row_tiles * TILE_ROWS * 20
    return 1 + ceil_div(places + 4 * len(layout.terms) * (layout.steps * layout.step_chunks + 1), PACK)


def packed_bytes(problem: DeviceProblem, config: Config, layout: Layout) -> int:
    """As terms.cuh lays them out."""
    columns, parts = (
        config.column_tiles * TILE_COLUMNS,
        problem.conv.groups * layout.panels * len(layout.terms),
    )
    steps = parts * layout.slices * layout.steps + 1
    return columns * (steps * layout.step_chunks * PACK + 4 * parts * problem.quantized)


def work_of(problem: DeviceProblem, config: Config) -> Work:
    conv, layout, (columns, rows, warps, *_) = problem.conv, layout_of(problem, config), config
    threads, phases, is_tensor = prod(warps) * WARP, len(layout.terms), layout.step_chunks > 1
    steps = layout.slices * sum(ceil_div(terms, layout.step_chunks) for terms in layout.terms)
    stagings = layout.slices * phases if layout.slices > 1 else 1
    copying, copy_lines, copy_waits, staged_bytes = layout.x.staging(conv.group_inputs, threads)
    rounding = problem.tf32 * layout.x.chunks / threads
    copying, copy_lines = copying + costs.GEMM_ROUND * rounding, copy_lines + 8 * rounding
    conflicts = gcd(layout.phases[2].stride, 8)
    if is_tensor:
        step = rows * (columns + costs.GEMM_ROW) + columns
        step_lines = 4 * rows * conflicts + costs.GEMM_WEIGHT_LINE * columns
    else:
        step = costs.GEMM_FMA * rows * columns + costs.GEMM_ROW * rows + 2 * columns
        step_lines = costs.GEMM_PLAIN_LINE * rows + costs.GEMM_PLAIN_WEIGHT_LINE * columns
    stores, y_size = phases * 4 * rows * columns / layout.write, size_of(problem.y_type)
    store_sectors = 8 * ceil_div(4 * layout.write * y_size, SECTOR)
    if not conv.y_order.channels_inner:
        store_sectors = 4 * (1 + min(7, y_size * len(layout.phases[2].taps) // 4))
    tables = (warps[2] * rows * TILE_ROWS * (1 + phases / 4) + sum(layout.terms)) / threads
    channel_blocks = ceil_div(conv.groups, warps[0]) * ceil_div(layout.panels, warps[1])
    x_elements, y_elements = launch.image_elements(conv)
    x_size = layout.x.itemsize
    narrow = layout.x.inner * launch.narrowness(
        warps[0] * conv.group_inputs * x_size, conv.in_channels * x_size
    )
    return Work(
        blocks=channel_blocks * pixels.box_count(conv.batch, _sizes(conv), config.images, config.box),
        threads=threads,
        registers=40
        + 4 * rows * columns
        + (2 * rows + 4 * columns if is_tensor else 4 * rows + 16 * columns),
        shared_bytes=(table_chunks(config, layout) + layout.x.chunks) * PACK,
        instructions=costs.GEMM_SETUP
        + costs.GEMM_TABLE * tables
        + stagings * copying
        + steps * step
        + costs.GEMM_STORE * stores,
        transactions=stagings * copy_lines
        + steps * step_lines
        + costs.GEMM_STORE_LINE * stores * store_sectors,
        waits=1 + stagings * (costs.GEMM_STAGE_WAIT + copy_waits) + costs.GEMM_STEP_WAIT * steps,
        cache_bytes=stagings * staged_bytes
        + warps[0] * warps[1] * steps * columns * TILE_COLUMNS * layout.step_chunks * PACK
        + prod(warps) * stores * store_sectors * SECTOR,
        memory_bytes=(1 + costs.GEMM_NARROW * narrow) * (x_elements * x_size + y_elements * y_size),
        products=is_tensor * steps * rows * columns,
    )


def _tiles(problem: DeviceProblem) -> Iterator[Config]:
    conv, is_tensor = problem.conv, pixels.on_tensor_cores(problem)
    wanted, width = ceil_div(conv.group_outputs, TILE_COLUMNS), conv.group_inputs * size_of(problem.x_type)
    for columns in dict.fromkeys(even_block(wanted, most) for most in (8, 4, 2)[not is_tensor :]):
        panels = ceil_div(wanted, columns)
        for most_panels, line, warps, rows in product((4, 2, 1), (128, 64, 1), (4, 8), (4, 8, 2)):
            panel_warps = even_block(panels, most_panels)
            is_shared = conv.x_order.channels_inner and panel_warps == panels
            groups = even_block(conv.groups, min(line // width, warps // panel_warps)) if is_shared else 1
            if rows * columns <= (MOST_TILES if is_tensor else MOST_PLAIN_TILES):
                yield Config(columns, rows, (groups, panel_warps, warps // (groups * panel_warps)))


def _blocks(problem: DeviceProblem, tile: Config) -> Iterator[Config]:
    conv, (*across, warps) = problem.conv, tile.warps
    wanted = ceil_div(conv.group_inputs * size_of(problem.x_type), PACK)
    for images, box in pixels.box_shapes(conv.batch, _sizes(conv), warps * tile.row_tiles * TILE_ROWS):
        tiles = ceil_div(images * prod(box), TILE_ROWS)
        rows = ceil_div(tiles, warps)
        config = Config(tile.column_tiles, rows, triple((*across, ceil_div(tiles, rows))), 1, images, box)
        cells = images * prod(layout_of(problem, config).x.extent)
        for budget in BUDGETS:
            room = min(budget, problem.device.block_shared * 3 // 4) // (cells * PACK) - 1
            yield config._replace(chunks=even_block(wanted, room // across[0]))


def cycles(problem: DeviceProblem, config: Config) -> float | None:
    """Of the packing and the product; None if the config is not valid on the device."""
    work = work_of(problem, config)
    if work.fault(problem.device):
        return None
    packing = (
        costs.PACK_CYCLES + costs.PACK_WEIGHT_CYCLES * problem.conv.weight_count / problem.device.processors
    )
    if pixels.on_tensor_cores(problem):
        return work.cycles(problem.device, costs.GEMM_RATES) + packing
    return costs.GEMM_PLAIN_MARGIN * (work.cycles(problem.device, costs.GEMM_PLAIN_RATES) + packing)


@lru_cache(256)
def configs(problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
    """The valid configs, the most promising first."""
    own = problem._replace(device=device)
    return launch.ranked(_tiles(own), lambda tile: _blocks(own, tile), lambda config: cycles(own, config))
