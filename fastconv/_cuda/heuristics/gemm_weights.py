"""The tile and the block of the weight gradient on tensor cores."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from fastconv._core.problem import Triple
from fastconv._cuda.heuristics import costs, launch, pixels
from fastconv._cuda.heuristics.boxes import partial_bytes, share_of
from fastconv._cuda.heuristics.launch import PACK, WARP, Work
from fastconv._cuda.heuristics.pixels import TILE_COLUMNS, TILE_ROWS, PixelBox
from fastconv._cuda.problem import Device, DeviceProblem, size_of
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.threads import ceil_div, even_block, round_up

#: The tiles of one warp, and the pixels of a box and the waves of blocks that are tried.
MOST_TILES, BOX_PIXELS, WAVES = 28, (128, 256, 64, 16), (1, 0.5, 0.25, 2)


class Config(NamedTuple):
    column_tiles: int  #: of 8 output channels, in a warp
    row_tiles: int  #: of 16 pairs of a tap and an input channel, in a warp
    warps: Triple  #: along groups, columns and rows
    chunks: int  #: of 16 bytes of a group's inputs, in a block
    images: int = 1
    box: Triple = (1, 1, 1)  #: planes, rows and columns of dy in shared memory
    buffers: int = 1
    boxes: int = 1  #: that one block sums, one after another


def _pitch(problem: DeviceProblem, chunks: int) -> int:
    """Eight pixels' chunks, or in TF32 four pixels' pairs of chunks, lie in different banks."""
    return round_up(chunks + 2, 4) - 2 if problem.tf32 else chunks | 1


def boxes_of(problem: DeviceProblem, config: Config) -> tuple[PixelBox, PixelBox]:
    """Of x and of dy."""
    conv, size, groups = problem.conv, size_of(problem.x_type), config.warps[0]
    cells = [conv.span(axis, config.box[axis]) for axis in range(3)]
    y_chunks = config.warps[1] * config.column_tiles * TILE_COLUMNS * size // PACK
    x, y = (
        pixels.pixel_box(
            order, size, channels, extent, groups, config.images, _pitch(problem, groups * extent[0])
        )
        for order, channels, extent in (
            (conv.x_order, conv.group_inputs, (config.chunks, *cells)),
            (conv.y_order, conv.group_outputs, (y_chunks, *config.box)),
        )
    )
    return pixels.with_even_rows(x, config.box[2], conv.stride), y


def box_steps(problem: DeviceProblem, config: Config) -> int:
    return ceil_div(config.images * prod(config.box), 2 * PACK // size_of(problem.x_type))


def box_count(problem: DeviceProblem, config: Config) -> int:
    return pixels.box_count(problem.conv.batch, problem.conv.output, config.images, config.box)


def has_long_sums(problem: DeviceProblem, config: Config) -> bool:
    return config.boxes * box_steps(problem, config) * pixels.step_terms(problem) > LONGEST_CHAIN


def _row_tiles(problem: DeviceProblem, chunks: int) -> int:
    return ceil_div(problem.conv.taps * chunks * PACK // size_of(problem.x_type), TILE_ROWS)


def work_of(problem: DeviceProblem, config: Config) -> Work:
    conv, (x, y), (columns, rows, warps, *_) = problem.conv, boxes_of(problem, config), config
    threads, steps, size = prod(warps) * WARP, box_steps(problem, config), x.itemsize
    wanted = conv.groups, conv.group_outputs, _row_tiles(problem, config.chunks), conv.group_inputs * size
    taken = warps[0], warps[1] * columns * TILE_COLUMNS, warps[2] * rows, config.chunks * PACK
    partials = ceil_div(box_count(problem, config), config.boxes)
    stagings = zip(x.staging(conv.group_inputs, threads), y.staging(conv.group_outputs, threads), strict=True)
    copying, copy_lines, copy_waits, staged_bytes = map(sum, stagings)
    rounding = problem.tf32 * x.chunks / threads
    copying, copy_lines = copying + costs.GEMM_ROUND * rounding, copy_lines + 8 * rounding
    loading = costs.GEMM_DW_WORDS if problem.tf32 else costs.GEMM_DW_MATRICES
    step = costs.GEMM_DW_STEP + rows * columns + loading * (rows + columns / 2)
    step_lines = 4 * rows * gcd(conv.stride[2], 8) + 2 * columns + 1
    box_wait = costs.GEMM_DW_SINGLE_WAIT if config.buffers == 1 else costs.GEMM_DW_DOUBLE_WAIT
    narrow = x.inner * launch.narrowness(warps[0] * conv.group_inputs * size, conv.in_channels * size)
    return Work(
        blocks=prod(map(ceil_div, wanted, taken)) * partials,
        threads=threads,
        registers=56
        + 4 * rows * columns
        + 3 * (rows + columns)
        + 8 * problem.tf32
        + 32 * has_long_sums(problem, config),
        shared_bytes=PACK + config.buffers * (steps * 2 * PACK // size * 4 + (x.chunks + y.chunks) * PACK),
        instructions=config.boxes * (costs.GEMM_DW_BOX + copying + steps * step)
        + costs.GEMM_DW_WRITE * rows * columns,
        transactions=config.boxes * (copy_lines + steps * step_lines) + 16 * rows * columns,
        waits=costs.GEMM_DW_BLOCK_WAIT + config.boxes * (box_wait + copy_waits),
        cache_bytes=config.boxes * staged_bytes + threads * rows * columns * 16,
        memory_bytes=(1 + costs.GEMM_DW_NARROW * narrow) * sum(launch.image_elements(conv)) * size,
        products=config.boxes * steps * rows * columns,
    )


def _tiles(problem: DeviceProblem) -> Iterator[Config]:
    conv = problem.conv
    all_columns = ceil_div(conv.group_outputs, TILE_COLUMNS)
    all_chunks = ceil_div(conv.group_inputs * size_of(problem.x_type), PACK)
    for most_columns, most_chunks, most_rows, warps in product((8, 4), (12, 4, 1), (9, 5, 3), (8, 4)):
        columns, chunks = even_block(all_columns, most_columns), even_block(all_chunks, most_chunks)
        all_rows = _row_tiles(problem, chunks)
        rows = even_block(all_rows, min(most_rows, MOST_TILES // columns))
        column_warps = even_block(ceil_div(all_columns, columns), 2)
        row_warps = even_block(ceil_div(all_rows, rows), warps // column_warps)
        groups = even_block(conv.groups, warps // (column_warps * row_warps))
        yield Config(columns, rows, (groups, column_warps, row_warps), chunks)


def _blocks(problem: DeviceProblem, tile: Config) -> Iterator[Config]:
    conv = problem.conv
    shapes = [shape for most in BOX_PIXELS for shape in pixels.box_shapes(conv.batch, conv.output, most)]
    for (images, box), buffers in product(dict.fromkeys(shapes), (2, 1)):
        config = tile._replace(images=images, box=box, buffers=buffers)
        count = box_count(problem, config)
        whole = work_of(problem, config._replace(boxes=count))
        for waves in WAVES:
            if (share := share_of(problem, problem.device, count, whole, waves)) >= buffers:
                yield config._replace(boxes=share)


def cycles(problem: DeviceProblem, config: Config) -> float | None:
    """Of both kernels; None if the config is not valid on the device."""
    work, device = work_of(problem, config), problem.device
    if work.fault(device):
        return None
    partials = ceil_div(box_count(problem, config), config.boxes)
    reading = (partials + costs.GEMM_DW_SCATTER) * partial_bytes(problem) / device.bytes_per_cycle
    reducing = costs.GEMM_DW_PARTIAL_CYCLES * partials + costs.GEMM_DW_PARTIALS * reading
    return work.cycles(device, costs.GEMM_DW_RATES) + reducing


@lru_cache(256)
def configs(problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
    """The valid configs, the most promising first."""
    own = problem._replace(device=device)
    return launch.ranked(_tiles(own), lambda tile: _blocks(own, tile), lambda config: cycles(own, config))
