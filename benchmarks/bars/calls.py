"""The bars of single calls: overheads, scratch, growth, and low precision."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.bars import guest
from benchmarks.bars.figures import Conditions, Figure, entrant_times
from benchmarks.entrants import ours
from benchmarks.harness import low_precision, workloads
from benchmarks.harness.cases import Case, load_cases, suite_case, to_channels_last
from benchmarks.harness.checks import ReferenceOperations, check_close, check_conv, check_rnn
from benchmarks.harness.contest import race_case
from benchmarks.harness.memory import scratch_bytes
from benchmarks.harness.timing import best_times
from fastconv._core.machine import usable_cpus

POST_OP_CASES = (
    *(("dense", f"resnet 3x3 {size}") for size in (56, 28, 14, 7)),
    ("depthwise", "mobilenet 14"),
)
RAGGED_CASES = ("lstm ocr bidirectional", "lstm tagger batch", "gru forecast batch")
TIME_IMPORT = """
import numpy, time
start = time.perf_counter()
import fastconv
print(time.perf_counter() - start)
"""


def overhead(conditions: Conditions) -> Iterator[Figure]:
    """A repeated call of a prepared 3x3 layer on a 4x4 image of 4 channels; and with a residual."""
    outcome = race_case(workloads.TINY, conditions.setup, conditions.peers, conditions.effort)
    yield from entrant_times(outcome, "us", at_most=2)
    arrays = workloads.TINY.arrays()
    layer = fc.Conv(arrays.w, arrays.bias, **workloads.TINY.options, channels_last=True)
    x = to_channels_last(arrays.x)
    (seconds,) = conditions.times(lambda: layer(x, post=fc.ops.add(x)))
    yield Figure("with a residual", 1e6 * seconds, "us", at_most=3)


def import_time(conditions: Conditions) -> Iterator[Figure]:
    """`import fastconv` in a new interpreter that has imported NumPy."""
    command = [sys.executable, "-c", TIME_IMPORT]
    runs = [float(subprocess.check_output(command)) for _ in range(2 * conditions.effort.rounds + 1)]
    yield Figure("median time", 1e3 * statistics.median(runs), "ms", at_most=40)
    command[-1] = TIME_IMPORT.replace("import fastconv", "from fastconv import conv")
    runs = [float(subprocess.check_output(command)) for _ in range(2 * conditions.effort.rounds + 1)]
    yield Figure("with the first use of a name", 1e3 * statistics.median(runs), "ms")


def scratch(conditions: Conditions) -> Iterator[Figure]:
    """Memory beyond the arrays, for a 33x33 kernel on a 1500x1500 image."""
    case = workloads.LARGE_KERNEL
    for method in ("auto", "direct"):
        prepare = partial(workloads.large_kernel, method)
        check_conv(case, case.arrays(), [prepare()()], gradients=False)
        yield Figure(f"method={method}", scratch_bytes(prepare) / 1e6, "MB", at_most=32)


def post_ops(conditions: Conditions) -> Iterator[Figure]:
    """What bias, a residual sum and relu together add to the bare layer's time."""
    for family, name in POST_OP_CASES:
        case = suite_case(family, name)
        arrays = case.arrays()
        bare, fused = workloads.bare_and_fused(case)
        biased = bare() + arrays.bias
        check_conv(case, arrays, [np.moveaxis(biased, -1, 1)], gradients=False)
        check_close([fused()], [np.maximum(biased + to_channels_last(arrays.dy), 0)], "float32")
        bare_time, fused_time = conditions.times(bare, fused)
        yield Figure(name, 100 * (fused_time / bare_time - 1), "%", at_most=15)


def chain(conditions: Conditions) -> Iterator[Figure]:
    """`Chain` against its layers in turn, on MobileNetV2's 112x112 block at batch 8."""
    block, x = workloads.chain_block()
    expected = to_channels_last(block.forward(x, ReferenceOperations()))
    in_turn, chained = workloads.block_call(chained=False), workloads.block_call(chained=True)
    check_close([in_turn(), chained()], [expected, expected], "float32")
    in_turn_time, chained_time = conditions.times(in_turn, chained)
    yield Figure("layers in turn", 1e3 * in_turn_time, "ms")
    yield Figure("Chain", 1e3 * chained_time, "ms")
    yield Figure("speed-up", in_turn_time / chained_time, "x", at_least=1.3)
    # One image's 96 channels at 112x112: half of the smaller intermediate of the whole batch.
    intermediate = 96 * x[0, 0].nbytes
    used = scratch_bytes(partial(workloads.block_call, chained=True))
    yield Figure("memory beyond the result", used / 1e6, "MB", at_most=intermediate / 1e6)


def weight_gradient(conditions: Conditions) -> Iterator[Figure]:
    """The weight gradient of a 3x3 layer of 32 channels, as the batch grows."""
    case = suite_case("dense", "cifar 3x3 batch")
    options = {**case.options, "channels_last": True}
    calls = []
    for batch in (32, 320):
        sized = replace(case, batch=batch)
        arrays = sized.arrays()
        entrant, _ = ours.conv(sized, arrays, replace(conditions.setup, pass_name="gradients"))
        check_conv(sized, arrays, entrant.results(), gradients=True)
        x, dy = to_channels_last(arrays.x), to_channels_last(arrays.dy)
        calls.append(partial(fc.conv_backward_weights, x, dy, case.w_shape, **options))
    small, large = conditions.times(*calls)
    yield Figure("time, batch 320 over 32", large / small, "x", at_most=11)

    def workspace(batch: int) -> float:
        x = dy = np.empty((batch, *case.spatial, case.in_channels), np.float32)  # never touched
        return fc.explain(fc.conv_backward_weights, x, dy, case.w_shape, **options).workspace_bytes / 1e6

    yield Figure("workspace, batch 32", workspace(32), "MB")
    yield Figure("workspace, batch 320", workspace(320), "MB")
    yield Figure("workspace, batch 3200", workspace(3200), "MB", at_most=workspace(320))
    results = {b"".join(part.tobytes() for part in calls[0](workers=workers)) for workers in (1, 2, 3, 8)}
    yield Figure("distinct results at 1, 2, 3 and 8 workers", len(results), "", at_most=1)


def step(conditions: Conditions) -> Iterator[Figure]:
    """One step of a 128-unit LSTM."""
    case = suite_case("rnn", "lstm vad step")
    outcome = race_case(case, conditions.setup, conditions.peers, conditions.effort)
    yield from entrant_times(outcome, "us")
    if rival := outcome.seconds_of("onnxruntime"):
        yield Figure("our time over ONNX Runtime's", outcome.seconds / rival, "x", at_most=0.5)


def ragged(conditions: Conditions) -> Iterator[Figure]:
    """The time of a batch with lengths spread evenly from 1 to T, over that of the padded one."""
    for name in RAGGED_CASES:
        case = suite_case("rnn", name)
        arrays, lengths = case.arrays(), workloads.even_lengths(case)
        padded, _ = ours.rnn(case, arrays, conditions.setup)
        check_rnn(case, arrays, padded.results(), gradients=False)
        uneven = replace(padded, call=partial(padded.call, lengths=lengths))
        check_rnn(case, arrays, uneven.results(), gradients=False, lengths=lengths)
        padded_time, uneven_time = conditions.times(padded.call, uneven.call)
        yield Figure(name, uneven_time / padded_time, "x", at_most=0.7)


def long_sequence(conditions: Conditions) -> Iterator[Figure]:
    """100,000 steps of a 64-unit LSTM against 10,000."""
    calls, workspaces = [], []
    for steps in (10_000, 100_000):
        case = workloads.long_case(steps)
        arrays = case.arrays()
        entrant, _ = ours.rnn(case, arrays, conditions.setup)
        check_rnn(case, arrays, entrant.results(), gradients=False)
        calls.append(entrant.call)
        workspaces.append(fc.explain(fc.lstm, arrays.x, arrays.weights, arrays.states).workspace_bytes / 1e6)
        used = scratch_bytes(partial(workloads.long_sequence, steps))
        yield Figure(f"memory beyond the result, {steps:,} steps", used / 1e6, "MB")
    yield Figure("planned workspace, 100,000 steps", workspaces[1], "MB", at_most=workspaces[0])
    short, long = conditions.times(*calls)
    yield Figure("time, 100,000 steps over 10,000", long / short, "x", at_most=10)


def crowded(conditions: Conditions) -> Iterator[Figure]:
    """Time over quiet time: with twice as many workers as CPUs, and with a busy process for each CPU."""
    cpus = usable_cpus()
    for name, call in guest.short_and_long_calls().items():
        with fc.config_context(workers=cpus):
            quiet = guest.median_time(call)
            with guest.busy_processes(cpus):
                yield Figure(f"{name}, busy CPUs", guest.median_time(call) / quiet, "x", at_most=5)
        with fc.config_context(workers=2 * cpus):
            ratio = guest.median_time(call) / quiet
        yield Figure(f"{name}, {2 * cpus} workers", ratio, "x", at_most=5)


def growth(conditions: Conditions) -> Iterator[Figure]:
    """Time and workspace at ten times the work."""
    for name, make in guest.GROWING.items():
        calls: list[Any] = [make(1), make(10)]
        usual, tenfold = (fc.explain(call.func, *call.args).workspace_bytes / 1e6 for call in calls)
        yield Figure(f"{name}, usual workspace", usual, "MB")
        yield Figure(f"{name}, tenfold workspace", tenfold, "MB")
        for call in calls:
            call()
        usual, tenfold = conditions.times(*calls)
        yield Figure(f"{name}, time", tenfold / usual, "x", at_most=10)


def int8_conv(conditions: Conditions) -> Iterator[Figure]:
    """The time of int8 over that of direct float32, on every convolution of the suite."""
    for case in _convolutions(conditions):
        yield Figure(_label(case), _over_float32(case, "int8", "direct", conditions), "x", at_most=1)


def float16_conv(conditions: Conditions) -> Iterator[Figure]:
    """The time of float16 over that of float32, on every convolution of the suite."""
    for case in _convolutions(conditions):
        yield Figure(_label(case), _over_float32(case, "float16", "auto", conditions), "x", at_most=1.3)


def int8_lstm(conditions: Conditions) -> Iterator[Figure]:
    """An LSTM of 512 units at batch 1, with int8 weights against float32 ones."""
    for steps in (1, 50):
        case = replace(workloads.WIDE_LSTM, steps=steps)
        yield Figure(
            f"speed-up, {steps} steps", 1 / _over_float32(case, "int8", "auto", conditions), "x", at_least=2
        )


CALL_BARS = {
    bar.__name__.replace("_", "-"): bar
    for bar in (
        overhead,
        import_time,
        scratch,
        post_ops,
        chain,
        weight_gradient,
        step,
        ragged,
        long_sequence,
        int8_conv,
        float16_conv,
        int8_lstm,
        crowded,
        growth,
    )
}


def _convolutions(conditions: Conditions) -> list[Case]:
    return [case for case in load_cases(conditions.cases) if case.family != "rnn"]


def _label(case: Case) -> str:
    return f"{case.family}: {case.name}"


def _over_float32(case: Case, dtype: str, method: str, conditions: Conditions) -> float:
    build, setup = ours.rnn if case.family == "rnn" else ours.conv, replace(conditions.setup, method=method)
    arrays = low_precision.arrays_of(case, dtype)
    narrow, wide = build(case, arrays, setup)[0], build(case, case.arrays(), setup)[0]
    low_precision.check(case, arrays, narrow.results(), dtype, gradients=False)
    wide.call()
    narrow_time, wide_time = best_times([narrow, wide], conditions.effort)
    return narrow_time / wide_time
