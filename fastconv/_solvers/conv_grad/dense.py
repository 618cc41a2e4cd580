"""The weight gradient on the GEMM tile: two ways to block one kernel."""

from collections.abc import Iterator

from fastconv._core.machine import Machine
from fastconv._core.problem import ConvProblem
from fastconv._heuristics.boxes import Box
from fastconv._heuristics.conv_grad import dense as blocks
from fastconv._heuristics.conv_grad.dense import GemmShares, RegisterTile, StripConfig, TileConfig
from fastconv._heuristics.conv_grad.partials import MOST_PARTIALS, Band, whole_band
from fastconv._solvers.conv.boxed import Params, fields_of
from fastconv._solvers.conv_grad.partials import PartialSolver
from fastconv._solvers.neighbours import neighbours
from fastconv._solvers.protocol import C


class GemmWeights(PartialSolver[C, GemmShares]):
    module = "conv_grad/dense"

    def params(self, tiling: GemmShares, box: Box) -> Params:
        own = {"input_lanes": tiling.tile.input_lanes, "group_elements": tiling.group_elements(*box[2:4])}
        return fields_of(tiling, "panel", "pass_pixels") | own


class Strips(GemmWeights[StripConfig]):
    """Takes every problem."""

    name = "strips"

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[StripConfig]:
        yield (default := blocks.default_strips(problem, machine))
        widths = [vectors * machine.lanes(problem.itemsize) for vectors in (4, 3, 2, 1, 0)]
        others = neighbours(default, tile_outputs=widths)
        yield from (config for config in others if blocks.is_valid(problem, config, machine))

    def tiling(self, problem: ConvProblem, config: StripConfig, machine: Machine) -> GemmShares:
        lanes, height = machine.lanes(problem.itemsize), problem.output[1]
        vectors = config.tile_outputs // lanes
        tile = RegisterTile(False, vectors) if vectors else blocks.input_tile(problem, machine)
        band = Band(config.images, max(1, config.rows // height), min(config.rows, height), config.read_width)
        outputs = min(problem.group_outputs, config.tiles * (config.tile_outputs or lanes))
        return GemmShares(problem, machine, tile, (config.inputs, outputs), band, config.partials)


class Tiles(GemmWeights[TileConfig]):
    """Shrinks a tile of the image, with its channels, until it fits the cache."""

    name = "tiles"

    def why_not(self, problem: ConvProblem, machine: Machine) -> str | None:
        stride = problem.spatial(problem.stride)
        return None if problem.stride == (1, 1, 1) else f"needs stride 1, got {stride}"

    def configs(self, problem: ConvProblem, machine: Machine) -> Iterator[TileConfig]:
        yield (default := blocks.default_tiles(problem, machine))
        most = (problem.group_inputs, problem.group_outputs, *whole_band(problem), MOST_PARTIALS)
        yield from (config for config in neighbours(default) if all(map(int.__le__, config, most)))

    def tiling(self, problem: ConvProblem, config: TileConfig, machine: Machine) -> GemmShares:
        tile, band = blocks.best_tile(problem, machine), Band(*config[2:6])
        return GemmShares(problem, machine, tile, config[:2], band, config.partials)
