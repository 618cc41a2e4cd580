"""The weight and bias gradients on a CUDA device: partial sums in a workspace, and their reduction."""

from abc import abstractmethod
from math import inf, prod

from fastconv._core.machine import Machine
from fastconv._cuda.builder import LaunchBuilder
from fastconv._cuda.heuristics import boxes, weights
from fastconv._cuda.heuristics.boxes import Config
from fastconv._cuda.heuristics.launch import WARP, Work
from fastconv._cuda.kernels import Launch, options_of
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.macros import Macros, problem_macros, sizes_argument, window_macros
from fastconv._cuda.solvers.protocol import DeviceSolver
from fastconv._graph.graph import Node
from fastconv._graph.ops.axes import image_order
from fastconv._heuristics.long_sums import LONGEST_CHAIN
from fastconv._heuristics.threads import ceil_div
from fastconv._solvers.protocol import C


class WeightsSolver(DeviceSolver[C]):
    """One kernel writes a partial for each share of the boxes, and a second adds them."""

    #: Whether a partial has dw as [group][tap][input][output].
    outputs_inner = False

    @abstractmethod
    def shares(self, problem: DeviceProblem, config: C) -> tuple[int, int]:
        """All boxes, and those of one partial."""

    @abstractmethod
    def launch_of(self, problem: DeviceProblem, config: C) -> Launch:
        """The kernel that writes the partials."""

    def reduction_of(self, problem: DeviceProblem, config: C) -> Launch:
        conv, partials = problem.conv, ceil_div(*self.shares(problem, config))
        sums = conv.weight_count + conv.out_channels
        # Many sums fill the device by themselves. With few, teams of threads share out the partials.
        is_filled = sums >= problem.device.processors * problem.device.processor_threads // 4
        teams = (1 if partials <= 16 else 4) if is_filled else 32 if partials > 64 else 8
        threads = WARP * max(teams, 8)
        order = (conv.taps, conv.group_inputs, conv.group_outputs) if self.outputs_inner else (1, 1, 1)
        macros: Macros = {"WIDE": 0, "THREADS": threads, "TEAMS": teams, "SUM": conv.dtype}
        macros |= {
            "RESULT_TYPE": problem.w_type,
            **dict(zip(("TAPS", "INPUTS", "OUTPUTS"), order, strict=True)),
        }
        blocks = ceil_div(sums, threads // teams)
        return Launch("reduce", options_of(macros), blocks, threads, threads * conv.itemsize)

    def workspace_bytes(self, problem: DeviceProblem, config: C) -> int:
        return ceil_div(*self.shares(problem, config)) * boxes.partial_bytes(problem)

    def launch(self, node: Node, problem: DeviceProblem, config: C, program: LaunchBuilder) -> None:
        conv, x, dy, (dw, dbias) = problem.conv, node.input(0), node.input(1), node.outputs
        x = program.reading(x, image_order(node.axes, conv.x_order.channels_inner))
        dy = program.reading(dy, image_order(node.axes, conv.y_order.channels_inner))
        shares, sums = self.shares(problem, config), conv.weight_count + conv.out_channels
        partials = program.new((count := ceil_div(*shares), sums), conv.dtype)
        program.launch(self.launch_of(problem, config), x, dy, partials, *sizes_argument(conv), *shares)
        program.launch(
            self.reduction_of(problem, config), partials, dw, dbias, conv.weight_count, sums, count
        )


class DeviceStrips(WeightsSolver[Config]):
    """Holds whole rows in shared memory. It takes any stride, dilation and groups."""

    name = "strips"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return weights.configs(problem, device, True)

    def work(self, problem: DeviceProblem, config: Config) -> Work:
        return boxes.work_of(problem, config)

    def cost(self, problem: DeviceProblem, config: Config, machine: Machine) -> float:
        return weights.cycles(problem, config, problem.device) or inf

    def shares(self, problem: DeviceProblem, config: Config) -> tuple[int, int]:
        return boxes.box_count(problem, config), config.boxes

    def launch_of(self, problem: DeviceProblem, config: Config) -> Launch:
        conv, layout, work = problem.conv, boxes.layout_of(problem, config), self.work(problem, config)
        runs = ceil_div(config.images * prod(map(ceil_div, config.box, config.run)), config.lanes)
        macros: Macros = {
            **problem_macros(problem),
            **window_macros(layout.windows),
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
        return Launch("weights", options_of(macros), work.blocks, work.threads, work.shared_bytes)


class DeviceTiles(DeviceStrips):
    """Shrinks a tile until it fits shared memory. Its threads reuse cells down the rows too."""

    name = "tiles"

    def why_not(self, problem: DeviceProblem, machine: Machine) -> str | None:
        stride = problem.conv.stride[3 - problem.conv.rank :]
        return super().why_not(problem, machine) if max(stride) == 1 else f"needs stride 1, got {stride}"

    def ranked(self, problem: DeviceProblem, device: Device) -> tuple[Config, ...]:
        return weights.configs(problem, device, False)
