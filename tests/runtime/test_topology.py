"""Threads and caches on CPUs with SMT, and under OpenMP's binding."""

import os
from importlib.util import find_spec

import pytest
from support.processes import run_python

from fastconv._core import machine
from fastconv._kernels.runtime.team import HAS_OPENMP

#: The hardware threads of each core, and each cache of CPU 0 as its kilobytes and its sharers.
SERVER = ["0,4", "1,5", "2,6", "3,7"], [(48, "0,4"), (2048, "0,4"), (32768, "0-7")]
CLUSTERS = [*"01234567"], [(32, "0"), (4096, "0-3"), (6144, "0-7")]
HYBRID = ["0-1", "2-3", *"4567"], [(48, "0-1"), (1280, "0-3"), (12288, "0-7")]
VIRTUAL = [*"01234567"], [(32, "0-7"), (1024, "0-7"), (16384, "0-7")]
SILENT = [], []


def sysfs(root, cores, caches):
    files = {}
    for siblings in cores:
        for cpu in siblings.replace("-", ",").split(","):
            files[f"cpu{cpu}/topology/thread_siblings_list"] = siblings
    rows = [(level, "Unified", *cache) for level, cache in enumerate(caches, 1)]
    for index, (level, kind, size, sharers) in enumerate([*rows, (1, "Instruction", 64, "0")]):
        fields = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": sharers}
        files |= {f"cpu0/cache/index{index}/{name}": value for name, value in fields.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return str(root)


@pytest.mark.parametrize(
    ("cpu", "kilobytes"),
    [
        (SERVER, [48, 2048, 32768]),
        (CLUSTERS, [32, 1024, 6144]),
        (HYBRID, [48, 640, 12288]),
        (VIRTUAL, [16, 256, 16384]),
        (SILENT, [32, 512, 8192]),
    ],
)
def test_l1_and_l2_are_divided_among_the_cores_that_share_them(tmp_path, cpu, kilobytes):
    assert [size / 1024 for size in machine._cache_sizes(sysfs(tmp_path, *cpu))] == kilobytes


@pytest.mark.parametrize(
    ("cpu", "affinity", "places", "quota", "threads"),
    [
        (SERVER, range(8), [], None, 4),
        (SERVER, range(8), [], 3, 3),
        (SERVER, range(8), [], 6, 4),
        (SERVER, [0, 1, 2], [], None, 3),
        (SERVER, [0, 4, 1, 5], [], None, 2),
        (SERVER, [0, 4], [{0, 4}, {1, 5}, {2, 6}], None, 3),
        (SERVER, range(8), [set(range(8))], None, 4),
        (SERVER, range(8), [{0}, {4}, {1}, {5}], None, 4),
        (HYBRID, range(8), [], None, 6),
        (SILENT, range(8), [], None, 8),
    ],
)
def test_the_default_is_one_thread_a_core(tmp_path, monkeypatch, cpu, affinity, places, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity), raising=False)
    monkeypatch.setattr(machine, "PLACES", places)
    monkeypatch.setattr(machine, "_own_quota", lambda: quota)
    assert machine.default_threads(sysfs(tmp_path, *cpu)) == threads


needs_binding = pytest.mark.skipif(
    not HAS_OPENMP or not hasattr(os, "sched_getaffinity") or machine.default_threads() < 2,
    reason="needs two cores, and affinity",
)


@needs_binding
@pytest.mark.parametrize("name", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_binding_costs_no_threads_and_leaves_the_callers_affinity_alone(name):
    program = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        before = os.sched_getaffinity(0)
        import numpy as np, fastconv as fc

        def job(batch):
            x, w = np.ones((batch, 32, 32, 32), "f"), np.ones((32, 32, 1, 1), "f")
            assert (fc.conv(x, w) == 32).all()
            return fc.explain(fc.conv, x, w).workers > 1

        def in_a_thread(batch):
            return job(batch), os.sched_getaffinity(0) == before

        print(*in_a_thread(8), *ThreadPoolExecutor().submit(in_a_thread, 9).result())
        os.sched_setaffinity(0, [min(before)])  # as another library's OpenMP does when it loads
        print(job(10))
    """
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    value = {"OMP_PROC_BIND": "true", "OMP_PLACES": "cores", "GOMP_CPU_AFFINITY": cpus}[name]
    assert run_python(program, **{name: value}).split() == ["True"] * 5


@needs_binding
@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
def test_pytorch_keeps_its_threads_under_binding():
    program = "import fastconv, torch; print(torch.get_num_threads())"
    assert int(run_python(program, OMP_PROC_BIND="true")) > 1
