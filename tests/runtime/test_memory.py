"""Nothing is read or written outside an array, and memory stays bounded."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import fuzz
from support.convolutions import LAYERS, PASSES, layer_case
from support.guards import SIDES, guarded, guarded_allocations
from support.processes import run_python
from support.programs import all_bytes, threaded_calls

import fastconv as fc
from fastconv import reference
from fastconv._kernels.calls import frame
from fastconv._kernels.runtime import arrays

each_side = pytest.mark.parametrize("side", SIDES)


@pytest.mark.parametrize(("side", "offset"), [("start", -1), ("end", 20)])
def test_the_guard_pages_catch_one_byte(side, offset):
    program = f"""
        import ctypes, os, numpy as np
        from support.guards import guarded
        array = guarded(np.ones(5, "f")[::-1], {side!r})[::-1]
        if not os.fork():
            ctypes.c_uint8.from_address(array.ctypes.data + {offset}).value
            os._exit(0)
        print(array.sum(), os.wait()[1] != 0)
    """
    assert run_python(program) == "5.0 True"


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("layer", LAYERS)
@each_side
def test_convolutions_stay_inside_arrays_that_touch_a_guard_page(isa, name, layer, side):
    for order, dtype in ("nchw", "float32"), ("nhwc", "float32"), ("view", "float64"):
        call = layer_case(name, layer, order=order, dtype=dtype, batch=1)
        call = call.changed(lambda array: guarded(array, side))
        out = {} if name == "conv_backward_weights" else {"out": guarded(call.expected, side)}
        with guarded_allocations(side):
            call.check(**out)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_the_fuzzer_finds_no_fault(first):
    draws = [fuzz.run_seed(seed)[1] for seed in range(first, first + 100)]
    assert sum(draw.calls for draw in draws) >= 100
    assert sum(draw.resized for draw in draws) >= 20


@pytest.fixture(scope="module")
def calls():
    return threaded_calls()


def test_a_failed_allocation_raises_and_leaks_nothing(calls):
    expected, allowed = all_bytes(calls), 0

    def empty(size, dtype):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise MemoryError
        return np.empty(size, dtype)

    def fail_each_allocation_in_turn(call):
        nonlocal allowed
        for failures in range(1000):
            allowed = failures
            frame.release_scratch()
            try:
                call()
            except MemoryError:
                continue
            return failures

    held = []
    arrays.replace_allocator(empty)
    tracemalloc.start()
    try:
        for _ in range(3):
            assert min(map(fail_each_allocation_in_turn, calls.values())) >= 2
            frame.release_scratch()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        arrays.replace_allocator(np.empty)
    assert held[2] - held[1] < 10_000
    assert all_bytes(calls) == expected


@pytest.mark.plain_memory
def test_memory_levels_off_over_5000_lengths():
    program = """
        import resource, numpy as np, fastconv as fc
        x, layer = np.ones((1, 4, 5010), "f"), fc.Conv(np.ones((4, 4, 3), "f"))
        for length in range(5010, 10, -1):
            layer(x[..., :length])
            if length in (3500, 11):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early, late = map(int, run_python(program).split())
    assert late < 1.02 * early


@pytest.mark.plain_memory
@pytest.mark.parametrize("method", ["direct", "winograd_4", "fft"])
def test_a_layer_is_freed_without_the_garbage_collector(rng, method):
    x, w = rng.standard_normal((1, 64, 8, 8), "f"), rng.standard_normal((64, 64, 3, 3), "f")
    fc.Conv(w, method=method)(x)
    gc.disable()
    tracemalloc.start()
    try:
        fc.Conv(w, method=method)(x)
        assert tracemalloc.get_traced_memory()[0] < w.nbytes / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.plain_memory
@pytest.mark.parametrize("limit", [None, 3 << 20, 1_400_000, 1_100_000])
@pytest.mark.parametrize(
    ("method", "x_shape", "w_shape"),
    [("winograd_4", (8, 48, 30, 30), (48, 48, 3, 3)), ("fft", (2, 4, 4000), (4, 4, 101))],
)
def test_the_workspace_of_a_weight_gradient_covers_its_direct_redo(rng, method, x_shape, w_shape, limit):
    x = rng.standard_normal(x_shape, "f")
    dy = rng.standard_normal(fc.conv(x, np.ones(w_shape, "f")).shape, "f")
    x.flat[5] = np.nan

    def gradient(workers):
        with fc.config_context(workspace_limit=limit, workers=workers):
            plan = fc.explain(fc.conv_backward_weights, x, dy, w_shape, method=method)
            return plan.workspace_bytes, fc.conv_backward_weights(x, dy, w_shape, method=method)[0]

    alone = gradient(1)[1]
    np.testing.assert_allclose(alone, reference.conv_backward_weights(x, dy, w_shape)[0], atol=0.01)
    for workers in (1, 4):
        gradient(workers)
        with ThreadPoolExecutor(1) as fresh:  # a thread keeps its scratch
            tracemalloc.start()
            planned, dw = fresh.submit(gradient, workers).result()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak - dw.nbytes - 20_000 <= planned <= (limit or planned)
        np.testing.assert_array_equal(dw, alone)


def test_a_call_runs_under_the_limit_that_explain_reports(rng):
    x, dy = rng.standard_normal((2, 8, 4000), "f"), rng.standard_normal((2, 8, 3700), "f")
    arguments, options = (x, dy, (8, 8, 301)), {"method": "fft", "workers": 1}
    needed = fc.explain(fc.conv_backward_weights, *arguments, **options).workspace_bytes
    for limit in (needed, needed - 700_000):  # the second leaves the redo next to nothing
        with fc.config_context(workspace_limit=limit):
            dw, _ = fc.conv_backward_weights(*arguments, **options)
        np.testing.assert_allclose(dw, reference.conv_backward_weights(*arguments)[0], atol=0.01)
