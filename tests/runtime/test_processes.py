"""A good guest: in forked and spawned children, among threads, under quotas, and on Ctrl-C."""

import ctypes
import ctypes.util
import os
import platform
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.convolutions import assert_equal, case, layer_case
from support.processes import run_python
from support.programs import all_bytes, threaded_calls
from threadpoolctl import threadpool_limits

import fastconv as fc
from fastconv._core.machine import cgroup_cpus, usable_cpus
from fastconv._kernels.runtime.team import HAS_OPENMP

needs_threads = pytest.mark.skipif(not HAS_OPENMP or usable_cpus() < 2, reason="needs two threads")


@pytest.fixture(scope="module")
def calls():
    return threaded_calls()


def test_a_child_forked_after_threaded_calls_gives_the_same():
    program = """
        import os, signal, threading
        from support.programs import all_bytes, threaded_calls
        calls = threaded_calls()
        expected, stop = all_bytes(calls, workers=2), threading.Event()

        def fork(generations):
            if not os.fork():
                signal.alarm(60)
                same = all_bytes(calls, workers=2) == expected
                os._exit(not (same and (generations == 1 or fork(generations - 1))))
            return os.wait()[1] == 0 and all_bytes(calls, workers=2) == expected

        def keep_busy():
            while not stop.is_set():
                calls["conv"](workers=2)

        print(fork(2))
        threading.Thread(target=keep_busy).start()
        print(fork(1))
        stop.set()
    """
    assert run_python(program).split() == ["True", "True"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_pool_of_processes_runs_a_layer(start):
    program = f"""
        import multiprocessing, numpy as np, fastconv as fc
        layer = fc.Conv(np.ones((32, 32, 3, 3), "f"), post="relu", workers=2, method="direct")
        images = [np.full((32, 40, 40), value, "f") for value in (1, 2, -1)]
        layer(images[0])
        with multiprocessing.get_context({start!r}).Pool(2) as pool:
            print([np.unique(y).item() for y in pool.map(layer, images)])
    """
    assert run_python(program) == "[288.0, 576.0, 0.0]"


@pytest.mark.parametrize("variable", ["OMP_THREAD_LIMIT=2", "OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true"])
def test_fewer_threads_than_were_asked_for_give_the_same_bits(variable):
    program = """
        from support.programs import all_bytes, threaded_calls
        calls = threaded_calls()
        print(all_bytes(calls, workers=4) == all_bytes(calls, workers=1))
    """
    assert run_python(program, **dict([variable.split("=")])) == "True"


@needs_threads
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_a_team_that_shares_one_cpu_gives_the_same_bits():
    """It stalls, and the calls that follow run on one thread."""
    program = """
        import os
        from support.programs import all_bytes, threaded_calls
        calls = threaded_calls()
        expected = all_bytes(calls, workers=2)
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
        print({all_bytes(calls, workers=2) == expected for _ in range(5)})
    """
    assert run_python(program) == "{True}"


def test_threads_share_layers_and_keep_their_own_settings():
    call = layer_case("conv", "dense", batch=1, method="direct")
    layer, x, isas = call.layer(post="relu"), np.tile(call.args[0], 4), fc.available_isas()
    expected = [layer(x[..., :width]) for width in range(1, 65)]

    def work(thread):
        isa = isas[thread % len(isas)]
        with fc.config_context(isa=isa, workers=1 + thread % 2):
            for i in np.random.default_rng(thread).permutation(64):
                assert_equal(layer(x[..., : i + 1]), expected[i])
            return fc.explain(layer, x).isa == isa

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_run_every_function_at_once(calls):
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda workers: all_bytes(calls, workers=workers), (1, 2, 2, 3)))
    assert results == {all_bytes(calls)}


@pytest.fixture
def large():
    return case("conv", (64, 64), (64, 64), (3, 3), batch=8)


@needs_threads
def test_threadpoolctl_limits_the_default(large):
    assert large.explain().workers > 1
    with threadpool_limits(1):
        assert large.explain().workers == 1
        assert large.explain(workers=2).workers == 2
    assert large.explain().workers > 1


@needs_threads
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
@pytest.mark.parametrize(
    "limit",
    ["os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "os.environ['OMP_NUM_THREADS'] = '1'"],
)
def test_affinity_and_the_environment_limit_the_default(limit):
    program = f"""
        import os
        {limit}
        import numpy as np, fastconv as fc
        print(fc.explain(fc.conv, np.ones((8, 64, 64, 64)), np.ones((64, 64, 3, 3))).workers)
    """
    assert run_python(program) == "1"


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"pod/job/cpu.max": "max 100000", "pod/cpu.max": "300000 100000", "cpu.max": "800000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu,cpuacct/pod/cpu.cfs_quota_us": "50000", "cpu,cpuacct/pod/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu.max": "100000 0", "pod/cpu.max": "", "pod/job/cpu.max": "many"}, None),
        ({}, None),
    ],
)
def test_a_cgroup_s_quota_is_read(tmp_path, files, cpus):
    for name, text in {"membership": "4:cpu,cpuacct:/pod\n0::/pod/job", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cpus(str(tmp_path), str(tmp_path / "membership")) == cpus


@pytest.mark.parametrize(("quota", "most"), [(1, 1), (None, 1 << 20)])
def test_the_quota_limits_the_default(monkeypatch, large, quota, most):
    monkeypatch.setattr("fastconv._core.machine._own_quota", lambda: quota)
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert usable_cpus() == min(most, affinity)
    assert large.explain().workers <= most


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def zeros(*shape):
    return np.zeros(shape, np.float32)


#: Each would take far longer than the test allows.
ENDLESS = {
    "conv": lambda: fc.conv(ones(1, 64, 600, 600), ones(64, 64, 33, 33), method="direct"),
    "depthwise": lambda: fc.conv(ones(1, 1, 4000, 4000), ones(1, 1, 801, 801), method="direct"),
    "transposed": lambda: fc.conv_transpose(
        ones(1, 1024, 300, 300), ones(1024, 16, 32, 32), stride=2, method="direct"
    ),
    "weights": lambda: fc.conv_backward_weights(
        ones(10**6, 64, 34, 34), ones(10**6, 64, 32, 32), (64, 64, 3, 3)
    ),
    "global mean": lambda: fc.avg_pool(ones(1, 1, 10**5, 10**5), 10**5),
    "global max": lambda: fc.max_pool(ones(1, 1, 10**10, 2), (10**10, 2)),
    "exact max": lambda: fc.max_pool(
        np.broadcast_to(np.int64(1), (1, 1, 10**11)), 10**11, out=np.empty((1, 1, 1), np.int64)
    ),
    "dilated max": lambda: fc.max_pool(ones(1, 1, 21000, 21000), 2000, stride=1, dilation=10),
    "mean's gradient": lambda: fc.vjp(fc.avg_pool, ones(1, 1, 2000, 2000), 1000, stride=1)[1](
        ones(1, 1, 1001, 1001)
    ),
    "lstm": lambda: fc.lstm(ones(10**5, 1, 4), {"weight_ih": zeros(4096, 4), "weight_hh": zeros(4096, 1024)}),
}


@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_long_call_and_leaves_the_library_usable(calls, name, ctrl_c):
    """The timer's thread can send the signal only if the call has released the GIL."""
    expected, timer = all_bytes(calls), threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    start = time.thread_time()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            ENDLESS[name]()
    finally:
        timer.cancel()
    assert time.thread_time() - start < 3
    assert all_bytes(calls) == expected


def test_the_caller_s_rounding_mode_is_neither_used_nor_changed():
    libm = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6")
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    rng = np.random.default_rng(0)
    call = layer_case("conv", "dense", method="direct").changed(
        lambda a: rng.standard_normal(a.shape, np.float32)
    )
    expected = call.run()
    assert libm.fesetround(upward) == 0
    try:
        y, mode = call.run(), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert mode == upward
    assert_equal(y, expected)
