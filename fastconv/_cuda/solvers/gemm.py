"""The three passes as an implicit GEMM for each group: on tensor cores where the types allow."""

from math import inf

from fastconv._core.machine import Machine
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.heuristics import forward, gemm, gemm_weights, pixels
from fastconv._cuda.heuristics.launch import WARP, Work
from fastconv._cuda.heuristics.pixels import TILE_COLUMNS, PixelBox
from fastconv._cuda.kernels import Launch, options_of
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.forward import ForwardSolver, OutputSteps, tap_macros
from fastconv._cuda.solvers.macros import Macros, problem_macros
from fastconv._cuda.solvers.weights import WeightsSolver
from fastconv._graph.values import Value
from fastconv._heuristics.long_sums import LONGEST_CHAIN

#: A loop with no more instructions than this is unrolled whole.
_MOST_UNROLLED = 1200
_PACK_WARPS = 4


def _box_macros(name: str, box: PixelBox) -> Macros:
    macros: Macros = {f"{name}_BOX_{axis}": size for axis, size in zip("CDHW", box.extent, strict=True)}
    macros |= {f"{name}_STEP_{axis}": step for axis, step in zip("NDHW", box.steps, strict=True)}
    return macros | {f"{name}_COPY": box.copy}


def _block_macros(problem: DeviceProblem, config: gemm.Config | gemm_weights.Config, work: Work) -> Macros:
    return {
        **problem_macros(problem),
        **{f"{axis}_BOX": size for axis, size in zip("DHW", config.box, strict=True)},
        "IMAGES": config.images,
        "STEP_TERMS": pixels.step_terms(problem),
        "THREADS": work.threads,
        "LEAST_BLOCKS": work.resident(problem.device),
        "BLOCK_GROUPS": config.warps[0],
        "PANEL_WARPS": config.warps[1],
        "ROW_WARPS": config.warps[2],
        "ROW_TILES": config.row_tiles,
        "COLUMN_TILES": config.column_tiles,
    }


def _term_macros(problem: DeviceProblem, config: gemm.Config, layout: gemm.Layout) -> Macros:
    """For terms.cuh."""
    sizes = {"COLUMN_TILES": config.column_tiles, "SLICE_CHUNKS": config.chunks, "SLICES": layout.slices}
    order = {"SLICE_STEPS": layout.steps, "TENSOR": layout.step_chunks > 1, "WRITE": layout.write}
    return {**tap_macros(problem.conv), **sizes, **order}


class Gemm(ForwardSolver[gemm.Config]):
    """Keeps a box of x in shared memory, and multiplies it by packed weights."""

    name = "gemm"

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        if forward.folds(problem.conv):
            return f"needs zero padding, got {problem.conv.mode!r}"
        if (phases := gemm.phase_count(problem.conv)) > gemm.MOST_PHASES:
            return f"needs strides whose product is at most {gemm.MOST_PHASES}, got {phases}"
        return pixels.why_no_gemm(problem) or super().why_not(problem, machine)

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[gemm.Config, ...]:
        return gemm.configs(problem, device)

    def work(self, problem: DeviceProblem, config: gemm.Config) -> Work:
        return gemm.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: gemm.Config, machine: Machine) -> float:
        return gemm.cycles(problem, config) or inf

    def launch_of(self, problem: DeviceProblem, config: gemm.Config, finish: OutputSteps) -> Launch:
        layout, work = gemm.layout_of(problem, config), self.work(problem, config)
        step = config.row_tiles * config.column_tiles * (3 if layout.step_chunks > 1 else 16)
        is_short = len(layout.terms) == 1 and layout.steps * step <= _MOST_UNROLLED
        macros: Macros = {
            **_block_macros(problem, config, work),
            **_term_macros(problem, config, layout),
            **_box_macros("X", layout.x),
            **{f"{axis}_FIRST": own.first for axis, own in zip("DHW", layout.phases, strict=True)},
            "TABLE_CHUNKS": gemm.table_chunks(config, layout),
            "HAS_ODD_TERMS": any(terms % layout.step_chunks for terms in layout.terms),
            "UNROLL": layout.steps if is_short else 2,
            "LONG_SUMS": layout.slices * layout.steps * pixels.step_terms(problem) > LONGEST_CHAIN,
            **finish.macros(problem),
        }
        return Launch("gemm", options_of(macros), work.blocks, work.threads, work.shared_bytes)

    def packing_of(self, problem: DeviceProblem, config: gemm.Config) -> Launch:
        """It is the same for inputs of all sizes that get one tile, which so share their packed weights."""
        conv, layout = problem.conv, gemm.layout_of(problem, config)
        shared = problem_macros(problem) | {"RANK": 3}
        macros = {name: value for name, value in shared.items() if name[:2] not in ("X_", "Y_")}
        macros |= {**_term_macros(problem, config, layout), "W_TYPE": problem.w_type}
        warps = conv.groups * layout.panels * len(layout.terms) * config.column_tiles * TILE_COLUMNS
        threads = _PACK_WARPS * WARP
        return Launch("pack", options_of({**macros, "THREADS": threads}), warps // _PACK_WARPS, threads, 0)

    def weights(self, w: Value, problem: DeviceProblem, config: gemm.Config, program: LaunchBuilder) -> Value:
        packing = self.packing_of(problem, config)
        size = gemm.packed_bytes(problem, config, gemm.layout_of(problem, config))
        return program.packed(
            packing, [w], size, lambda own, packed: own.launch(packing, own.reading(w), packed)
        )


class GemmWeights(WeightsSolver[gemm_weights.Config]):
    """Keeps boxes of x and dy in shared memory, and a tile of dw in each warp's registers."""

    name = "gemm"
    outputs_inner = True

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        return pixels.why_no_gemm(problem) or super().why_not(problem, machine)

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[gemm_weights.Config, ...]:
        return gemm_weights.configs(problem, device)

    def work(self, problem: DeviceProblem, config: gemm_weights.Config) -> Work:
        return gemm_weights.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: gemm_weights.Config, machine: Machine) -> float:
        return gemm_weights.cycles(problem, config) or inf

    def shares(self, problem: DeviceProblem, config: gemm_weights.Config) -> tuple[int, int]:
        return gemm_weights.box_count(problem, config), config.boxes

    def launch_of(self, problem: DeviceProblem, config: gemm_weights.Config) -> Launch:
        (x, y), work = gemm_weights.boxes_of(problem, config), self.work(problem, config)
        macros = _block_macros(problem, config, work) | _box_macros("X", x) | _box_macros("Y", y)
        macros |= {"BUFFERS": config.buffers, "LONG_SUMS": gemm_weights.has_long_sums(problem, config)}
        return Launch("gemm_weights", options_of(macros), work.blocks, work.threads, work.shared_bytes)
