"""The weight and bias gradients on a CUDA device: partial sums in a workspace, and their reduction."""

from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np

from fastconv._core.device import DeviceProblem
from fastconv._cuda.heuristics import boxes, weights
from fastconv._cuda.heuristics.boxes import Config
from fastconv._cuda.heuristics.launch import WARP, Work
from fastconv._cuda.kernels import Kernel, Launch, cupy, options_of
from fastconv._cuda.solvers.macros import problem_macros, sizes_argument
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.protocol import Target


def launches_of(problem: DeviceProblem, config: Config) -> tuple[Launch, Launch]:
    """The kernel that writes the partials, and the one that adds them."""
    conv, layout, work = problem.conv, boxes.layout_of(problem, config), boxes.work_of(problem, config)
    runs = ceil_div(config.images * prod(map(ceil_div, config.box, config.run)), config.lanes)
    macros = problem_macros(problem, layout.windows) | {
        "THREADS": work.threads,
        "OUTPUTS": config.outputs,
        "INPUTS": config.inputs,
        **dict(zip(("BLOCK_GROUPS", "OUTPUT_TILES", "INPUT_TILES"), config.tiles, strict=True)),
        "IMAGES": config.images,
        "BUFFERS": config.buffers,
        "SHUFFLED": layout.shuffled,
        "ROUND": layout.round,
        "LONG_SUMS": config.boxes * runs * prod(config.run) > LONGEST_CHAIN,
    }
    for axis, letter in enumerate("DHW"):
        shift = layout.shift * (letter == "W")
        macros[f"{letter}_PAD"], macros[f"{letter}_BEFORE"] = -shift, conv.pad[axis] + shift
        macros[f"{letter}_TAP_TILES"] = config.tap_tiles[axis]
        macros[f"{letter}_RAGGED"] = conv.output[axis] % config.run[axis] > 0
    for name, box in (("X", layout.x), ("Y", layout.y)):
        macros |= {f"{name}_COPY": box.copy, f"{name}_READ": box.read, f"{name}_BYTES": box.size}
        macros |= {f"{name}_BOX_{axis}": size for axis, size in zip("CDHW", box.extent, strict=True)}
        macros |= {f"{name}_STEP_{axis}": step for axis, step in zip("NCDHW", box.steps, strict=True)}
    threads = WARP * (32 if boxes.partial_count(problem, config) > 64 else 8)
    reducing = options_of({"WIDE": 0, "THREADS": threads, "SUM": conv.dtype, "RESULT_TYPE": problem.w_type})
    sums = conv.weight_count + conv.out_channels
    return (
        Launch("weights", options_of(macros), work.blocks, work.threads, work.shared_bytes),
        Launch("reduce", reducing, ceil_div(sums, WARP), threads, threads * conv.itemsize),
    )


class Gradient:
    """Runs one planned problem on dense arrays."""

    def __init__(self, problem: DeviceProblem, config: Config) -> None:
        conv, partials = problem.conv, boxes.partial_count(problem, config)
        sums = conv.weight_count + conv.out_channels
        self._problem, self._config, self._empty = problem, config, cupy().empty
        self._workspace = (partials, sums), np.dtype(conv.dtype)
        self._summing = sizes_argument(conv), *map(np.int64, (boxes.box_count(problem, config), config.boxes))
        self._reducing = tuple(map(np.int64, (conv.weight_count, sums, partials)))

    @cached_property
    def kernels(self) -> list[Kernel]:
        ordinal = self._problem.device.ordinal
        return [launch.bound(ordinal) for launch in launches_of(self._problem, self._config)]

    def __call__(self, x: Any, dy: Any, dw: Any, dbias: Any) -> None:
        # CuPy's pool hands the workspace out again only on this stream, and so only after both kernels.
        (summing, reducing), partials = self.kernels, self._empty(*self._workspace)
        summing(x, dy, partials, *self._summing)
        reducing(partials, dw, dbias, *self._reducing)


class Strips(DeviceSolver[Config]):
    """Holds whole rows in shared memory. It takes any stride, dilation and groups."""

    name = "strips"

    def configs(self, problem: DeviceProblem, machine: Any) -> tuple[Config, ...]:
        return weights.configs(problem, machine, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return boxes.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Any) -> float:
        return weights.cycles(problem, config, machine) or inf

    def workspace_bytes(self, problem: DeviceProblem, config: Config) -> int:
        return boxes.partial_count(problem, config) * boxes.partial_bytes(problem)

    def build(self, problem: DeviceProblem, config: Config, target: Target) -> Gradient:
        return Gradient(problem, config)


class Tiles(Strips):
    """Shrinks a tile until it fits shared memory. Its threads reuse cells down the rows too."""

    name = "tiles"

    def refuse(self, problem: DeviceProblem) -> str | None:
        stride = problem.conv.stride[3 - problem.conv.rank :]
        return None if max(stride) == 1 else f"needs stride 1, got {stride}"

    def configs(self, problem: DeviceProblem, machine: Any) -> tuple[Config, ...]:
        return weights.configs(problem, machine, False)
