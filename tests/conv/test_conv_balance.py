"""The schedules of large teams: their planned balance on described CPUs, and their bits on this one."""

from itertools import product
from math import prod
from unittest import mock

import numpy as np
import pytest
from support.convolutions import PASSES, assert_equal, case

from benchmarks.bars.balance import CORES, LEAST_BALANCE, MACHINES, planned
from benchmarks.harness.cases import ConvCase, RnnCase
from fastconv._core.machine import with_threads
from fastconv._heuristics.partition import PartitionSearch
from fastconv._kernels.runtime.team import HAS_OPENMP
from fastconv._planner import select


def layer(batch, inputs, outputs, size, kernel, stride=1, groups=1, family="dense"):
    geometry = [(n, n) for n in (size, kernel, stride, (kernel // 2, kernel // 2), 1)]
    return ConvCase(family, "", batch, inputs, outputs, *geometry, groups)


LAYERS = {
    "one large image": layer(1, 256, 256, 224, 3),
    "one strided image": layer(1, 128, 256, 160, 3, 2),
    "one upsampled image": layer(1, 128, 128, 128, 4, 2, family="transposed"),
    "one depthwise image": layer(1, 256, 256, 200, 7, groups=256),
    "an odd batch": layer(22, 1280, 384, 8, 1),
    "an odd batch, strided": layer(50, 1024, 2048, 14, 1, 2),
    "few weights": layer(32, 64, 128, 56, 1),
    "grouped": layer(16, 512, 512, 28, 3, groups=32),
    "one sequence": RnnCase("", "lstm", 50, 1, 4096, 4096),
    "many sequences": RnnCase("", "gru", 50, 256, 1024, 1024, layers=2, directions=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_with_the_work_keeps_large_machines_busy(name):
    plans = [plan for plan in planned([LAYERS[name]]) if plan.divisible or plan.problem.kind != "weights"]
    assert {plan.machine.threads for plan in plans} == set(CORES)
    assert [plan for plan in plans if not LEAST_BALANCE <= plan.balance <= 1 + 1e-9] == []


def test_a_first_layers_weight_gradient_is_shared_out_in_thin_tiles():
    plans = [plan for plan in planned([layer(64, 3, 64, 224, 7, 2)]) if plan.problem.kind == "weights"]
    narrow = [plan.balance for plan in plans if plan.machine.vector_bytes < 64]
    assert len(narrow) == 2 * len(CORES) * (len(MACHINES) - 1)
    assert min(narrow) >= LEAST_BALANCE


def search(units, threads):
    def cycles(parts):
        return prod(-(-count // part) for count, part in zip(units, parts, strict=True))

    return PartitionSearch(units, threads, 1, cycles, lambda parts: True), cycles


def test_the_balance_of_a_cut_is_its_work_over_the_teams_time():
    assert search((8, 3), 4)[0].balance((4, 3)) == 1
    assert search((22,), 32)[0].balance((22,)) == 22 / 32
    assert search((33,), 32)[0].balance((33,)) == 33 / 64
    assert search((10,), 4)[0].balance((4,)) == 10 / 12  # boxes of 3, 3, 2 and 2


@pytest.mark.parametrize("threads", [3, 8, 32])
@pytest.mark.parametrize("units", [(22, 6, 8), (1, 11, 7), (50, 1, 4), (3, 5, 9)])
def test_the_search_comes_near_the_best_of_all_cuts(units, threads):
    rounds, cycles = search(units, threads)
    cuts = product(*(range(1, count + 1) for count in units))
    least = min(rounds.scored(parts, cycles(parts)).time for parts in cuts)
    assert least <= rounds.quickest((1, 1, 1)).time <= 1.16 * least


@pytest.mark.skipif(not HAS_OPENMP, reason="needs threads")
@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("order", ["nchw", "nhwc"])
def test_the_cut_for_a_large_team_changes_no_bits(rng, name, order):
    def as_if_many(machine, threads):
        return with_threads(machine, 64 if threads == 5 else threads)

    call = case(name, (18, 70), (30, 31), (3, 3), padding=1, batch=5, order=order)
    call = call.changed(lambda a: rng.standard_normal(a.shape, np.float32))
    with mock.patch.object(select, "with_threads", as_if_many):
        for method in set(call.explain().candidates) - {"fft"}:
            assert call.explain(method=method, workers=5).workers > 5
            assert_equal(call.run(method=method, workers=5), call.run(method=method, workers=1), note=method)
