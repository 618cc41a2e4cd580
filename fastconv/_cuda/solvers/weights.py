"""The weight and bias gradients on a CUDA device: partial sums in a workspace, and their reduction."""

from math import inf, prod
from typing import Any

import numpy as np

from fastconv._core.machine import Machine
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.heuristics import boxes, weights
from fastconv._cuda.heuristics.boxes import Config
from fastconv._cuda.heuristics.launch import WARP, Work
from fastconv._cuda.kernels import Launch, options_of
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.macros import problem_macros, sizes_argument
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._graph.graph import Node
from fastconv._graph.ops.axes import image_order
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.threads import ceil_div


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


class DeviceStrips(DeviceSolver[Config]):
    """Holds whole rows in shared memory. It takes any stride, dilation and groups."""

    name = "strips"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return weights.configs(problem, device, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return boxes.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Machine) -> float:
        return weights.cycles(problem, config, problem.device) or inf

    def workspace_bytes(self, problem: DeviceProblem, config: Config) -> int:
        return boxes.partial_count(problem, config) * boxes.partial_bytes(problem)

    def launch(self, node: Node, problem: DeviceProblem, config: Config, program: LaunchBuilder) -> None:
        conv, x, dy, (dw, dbias) = problem.conv, node.input(0), node.input(1), node.outputs
        x = program.reading(x, image_order(node.axes, conv.x_order.channels_inner))
        dy = program.reading(dy, image_order(node.axes, conv.y_order.channels_inner))
        count, sums = boxes.partial_count(problem, config), conv.weight_count + conv.out_channels
        summing, reducing = map(program.kernel, launches_of(problem, config))
        shares = sizes_argument(conv), *map(np.int64, (boxes.box_count(problem, config), config.boxes))
        totals = tuple(map(np.int64, (conv.weight_count, sums, count)))

        def run(x: Any, dy: Any, partials: Any, dw: Any, dbias: Any) -> None:
            summing(x, dy, partials, *shares)
            reducing(partials, dw, dbias, *totals)

        program.launch(run, x, dy, program.new((count, sums), conv.dtype), dw, dbias)


class DeviceTiles(DeviceStrips):
    """Shrinks a tile until it fits shared memory. Its threads reuse cells down the rows too."""

    name = "tiles"

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        stride = problem.conv.stride[3 - problem.conv.rank :]
        return super().why_not(problem, machine) if max(stride) == 1 else f"needs stride 1, got {stride}"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return weights.configs(problem, device, False)
