"""Configs on described devices, and the kernels that they compile to. None of this needs a GPU."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from math import prod

import pytest

from fastconv._core.machine import NO_LIMIT
from fastconv._core.problem import ConvProblem, Order
from fastconv._cuda.heuristics import boxes
from fastconv._cuda.heuristics.launch import Work
from fastconv._cuda.heuristics.windows import forward_window, transposed_window
from fastconv._cuda.kernels import FOLDER
from fastconv._cuda.problem import Device, DeviceProblem
from fastconv._cuda.solvers.forward import OutputSteps
from fastconv._cuda.target import Gpu
from fastconv._kernels.primitives.opcodes import Opcode
from fastconv._planner.select import Candidates, select_solver
from fastconv._planner.target import this_cpu

H200 = Device("H200", 90, 132, 1024, 232448, 2048, 32, 233472, 65536, 2**31 - 1, 2431)
T4 = Device("T4", 75, 40, 1024, 65536, 1024, 16, 65536, 65536, 2**31 - 1, 201)
TINY = Device("a tiny device", 75, 2, 64, 4096, 256, 4, 8192, 16384, 2**31 - 1, 10)


def problem(
    kind, channels, groups, size, kernel, stride=1, dilation=1, *, device=H200, inner=False, **others
):
    def triple(values, missing=1):
        return (missing,) * (3 - len(size)) + tuple(values)

    pads = [taps // 2 * dilation for taps in kernel]
    output = [
        (n + 2 * p - (k - 1) * dilation - 1) // stride + 1 for n, p, k in zip(size, pads, kernel, strict=True)
    ]
    conv = ConvProblem(
        "forward", others.pop("batch", 32), channels, channels, triple(size), triple(output), triple(kernel),
        triple([stride] * len(size)), triple([dilation] * len(size)), triple(pads, 0), groups,
        others.pop("mode", "zeros"), x_order=Order(inner), y_order=Order(inner),
    )  # fmt: skip
    conv = conv.adjoint() if kind == "transposed" else conv._replace(kind=kind)
    return DeviceProblem(conv, *others.pop("types", ["float32"] * 3), device, **others)


def candidates_of(asked, limit=None):
    machine = this_cpu().machine._replace(workspace_limit=NO_LIMIT if limit is None else limit)
    return Candidates(asked, Gpu(asked.device.name, machine, limit, 0))


def chosen(asked, method="auto"):
    return select_solver(candidates_of(asked), method)


def launch_of(asked, *finish, method="auto"):
    solver, config, _ = chosen(asked, method)
    return solver.launch_of(asked, config, *finish)


LAYERS = {
    "convnext": (96, 96, (56, 56), (7, 7)),
    "strided groups": (152, 19, (28, 28), (3, 3), 2),
    "vast dense filters": (4096, 1, (9, 9, 9), (5, 5, 5)),
    "far taps": (2, 2, (10**6,), (5,), 1, 90_000),
    "long kernel and stride": (3, 1, (10**6,), (4001,), 1000),
}


@pytest.mark.parametrize(("device", "inner"), [(H200, True), (TINY, False)], ids=["H200", "tiny"])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kind", ["forward", "transposed", "weights"])
def test_some_solver_applies_and_its_configs_keep_to_the_limits(kind, layer, device, inner):
    asked = problem(kind, *LAYERS[layer], device=device, inner=inner, batch=2)
    candidates = candidates_of(asked)
    assert {"general", "strips"} & candidates.solvers.keys()
    for solver in candidates.solvers.values():
        for config in solver.ranked(asked, device)[::5]:
            launch = solver.launch_of(asked, config, *[OutputSteps()] * (kind != "weights"))
            assert launch.threads % 32 == 0
            assert launch.threads <= device.block_threads
            assert launch.shared_bytes <= device.block_shared
            assert 0 < launch.blocks <= device.grid_blocks


def test_each_limit_has_its_reason():
    work = Work(10, 64, 40, 1000, 1, 1, 1, 1, 1)
    assert work.fault(TINY) is None
    assert work._replace(threads=128).fault(TINY) == "needs 128 threads in a block, but a tiny device has 64"
    assert "4097 bytes of shared memory" in work._replace(shared_bytes=4097).fault(TINY)
    assert "256 registers" in work._replace(registers=256).fault(H200)
    assert "blocks" in work._replace(blocks=2**31).fault(H200)


def test_filters_that_do_not_fit_shared_memory_are_read_where_they_are():
    asked = problem("forward", *LAYERS["vast dense filters"])
    assert not chosen(asked, "general").config.staged
    assert "shared memory" in candidates_of(asked).declined["sliding"]


@pytest.mark.parametrize("kind", ["forward", "transposed", "weights"])
def test_wide_groups_of_16_bit_floats_go_to_tensor_cores_if_there_are_any(kind):
    layer, halves = (768, 16, (499,), (128,)), {"inner": True, "types": ["float16"] * 3}
    assert chosen(problem(kind, *layer, **halves)).solver.name == "gemm"
    assert (
        "needs compute capability 8.0"
        in candidates_of(problem(kind, *layer, device=T4, **halves)).declined["gemm"]
    )


@pytest.mark.parametrize("inner", [False, True])
def test_plain_float32_takes_the_gemm_only_for_filters_too_long_to_slide(inner):
    layers = (768, 16, (499,), (128,)), (1024, 32, (7, 7), (3, 3))
    assert [chosen(problem("forward", *layer, inner=inner)).solver.name for layer in layers] == [
        "gemm",
        "sliding",
    ]


def test_strips_keep_rows_whole_and_tiles_cut_wide_ones():
    asked = problem("weights", 3, 3, (512, 512), (11, 11), device=T4)
    strips, tiles = (chosen(asked, method).config for method in ("strips", "tiles"))
    assert strips.box[2] == 512 or strips.box[1] == 1
    assert tiles.box[1] > 1
    assert tiles.box[2] < 512
    assert boxes.layout_of(asked, tiles).x.extent[3] >= tiles.box[2] + tiles.taps[2] * tiles.tap_tiles[2] - 1


def test_a_workspace_limit_takes_partials_away():
    asked = problem("weights", 4, 4, (64, 64), (3, 3), 2)
    one = boxes.partial_bytes(asked)
    needed = [each.planned(select_solver(each, "auto"), 1).schedule.workspace_bytes
              for each in (candidates_of(asked), candidates_of(asked, 3 * one))]  # fmt: skip
    assert one <= needed[1] <= 3 * one < needed[0]


@pytest.mark.parametrize("kind", ["forward", "weights"])
def test_a_large_layer_fills_the_device(kind):
    asked = problem(kind, *LAYERS["convnext"], inner=True)
    plan = chosen(asked)
    assert plan.solver.work(asked, plan.config).blocks >= H200.processors
    assert prod(plan.config.run) >= 4


def test_windows_hold_just_the_cells_that_their_taps_meet():
    for run, taps, stride, dilation, pad in [
        (4, 3, 1, 1, 1),
        (6, 3, 2, 3, 4),
        (3, 2, 3, 3, 0),
        (2, 1, 2, 1, 1),
    ]:
        pairs = [(i, tap * dilation - pad) for i in range(run) for tap in range(taps)]
        met = {
            forward_window: {i * stride + reach for i, reach in pairs},
            transposed_window: {(i - reach) // stride for i, reach in pairs if (i - reach) % stride == 0},
        }
        for window_of, cells in met.items():
            window = window_of(run, taps, stride, dilation, pad)
            held = range(window.first, window.first + window.cells * window.unit, window.unit)
            assert cells <= set(held)
            assert (min(cells), max(cells)) == (held[0], held[-1])


def test_devices_of_one_model_share_their_tuning_records():
    asked = problem("forward", *LAYERS["convnext"])
    assert repr(asked) == repr(asked._replace(device=H200._replace(ordinal=1)))
    assert repr(asked).endswith("bfloat16=False), 'float32', 'float32', 'float32', False, False)")
    assert repr(asked._replace(tf32=True)) != repr(asked) != repr(asked._replace(x_type="float16"))


def test_nvcc_compiles_a_spread_of_configs_without_spills(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    post_ops = [op for op in Opcode if op <= Opcode.QUANTIZE]  # the others are the arithmetic of networks
    small = (8, 8, (6, 8), (3, 3))
    every_op = OutputSteps("float16", tuple((op.name, "none") for op in post_ops))
    forward = [
        (problem("forward", *small), OutputSteps("float32", (("ADD", "float32"),))),
        (
            problem(
                "transposed",
                *small,
                2,
                mode="reflect",
                inner=True,
                device=T4,
                types=["bfloat16", "float16", "float16"],
            ),
            every_op,
        ),
        (
            problem(
                "forward", 8, 2, (2**31,), (3,), batch=1, types=["uint8", "int8", "int8"], quantized=True
            ),
            OutputSteps(),
        ),
    ]
    jobs = [(asked.device, launch_of(asked, finish)) for asked, finish in forward]
    for asked in (
        problem("weights", 96, 96, (56, 56), (3, 3), inner=True),
        problem("weights", 8, 4, (28, 28), (3, 3), 2, device=T4, types=["float16"] * 3),
    ):
        jobs.append((asked.device, launch_of(asked)))
    jobs.append((T4, chosen(asked).solver.reduction_of(asked, chosen(asked).config)))
    wide = (64, 4, (14, 14), (3, 3))
    halves, bytes_ = {"types": ["bfloat16"] * 3}, {"types": ["uint8", "int8", "float32"], "quantized": True}
    for asked, *finish in (
        (problem("transposed", *wide, 2, inner=True, **halves), OutputSteps()),
        (problem("forward", *wide, compensated=True, centred=True, **bytes_), OutputSteps()),
        (problem("weights", *wide, inner=True, tf32=True),),
    ):
        jobs.append((H200, launch_of(asked, *finish, method="gemm")))

    def build(place):
        device, launch = jobs[place]
        flags = ["-cubin", f"-arch={device.isa}", "-std=c++17", "-Xptxas=-v", *launch.options]
        command = ["nvcc", *flags, FOLDER / f"{launch.name}.cu", "-o", tmp_path / f"{place}.cubin"]
        return subprocess.run(command, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(build, range(len(jobs))):
            assert done.returncode == 0, done.stderr
            assert done.stderr.count(" 0 bytes spill stores") == done.stderr.count("spill stores") > 0, (
                done.stderr
            )
