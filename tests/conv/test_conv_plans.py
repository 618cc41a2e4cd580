"""`explain`, the settings, the workspace, and the same bits at any thread count."""

import logging

import numpy as np
import pytest
from support.convolutions import FORWARD, LAYERS, PASSES, assert_equal, case, layer_case, random_case

import fastconv as fc
from fastconv._core.machine import usable_cpus
from fastconv._kernels.runtime.team import HAS_OPENMP
from fastconv._solvers.registry import FAMILIES

each_pass = pytest.mark.parametrize("name", PASSES)

#: Each has work for eight threads.
LARGE = {
    "dense": ((40, 50), (23, 29), (3, 3), {"padding": 1, "batch": 3}),
    "deep": ((300, 200), (5, 6), (3, 3), {"padding": 1}),
    "first": ((3, 24), (75, 70), (7, 7), {"padding": 3, "stride": 2}),
    "depthwise": ((1, 1), (45, 50), (5, 5), {"padding": 2, "groups": 37, "batch": 2}),
    "grouped": ((4, 4), (41, 38), (3, 3), {"padding": 1, "stride": 2, "groups": 10, "batch": 2}),
    "long": ((1, 1), (30000,), (101,), {"padding": "same"}),
}


def large_case(name, layer, **options):
    channels, size, kernel, own = LARGE[layer]
    return case(name, channels, size, kernel, **own, **options)


@each_pass
@pytest.mark.parametrize("layer", LARGE)
@pytest.mark.parametrize("order", ["nchw", "nhwc"])
def test_the_bits_do_not_depend_on_the_workers(isa, rng, name, layer, order):
    call = large_case(name, layer, order=order).changed(lambda a: rng.standard_normal(a.shape, np.float32))
    if name in FORWARD:
        skip = rng.standard_normal(call.run().shape, np.float32)
        call = call.with_options(post=[fc.ops.add(skip), "gelu"])
    for method in ("auto", *call.explain().candidates):
        alone = call.run(method=method, workers=1)
        for workers in (2, 3, 8):
            assert_equal(call.run(method=method, workers=workers), alone, note=f"{method}, {workers} workers")


@each_pass
def test_the_bits_do_not_depend_on_the_workers_under_a_workspace_limit(rng, name):
    call = large_case(name, "dense").changed(lambda a: rng.standard_normal(a.shape, np.float32))
    for limit in (20_000, 300_000):
        with fc.config_context(workspace_limit=limit):
            assert_equal(call.run(workers=8), call.run(workers=1))


@each_pass
def test_a_plan_accounts_for_every_solver(name):
    call = large_case(name, "dense")
    plan = call.explain()
    assert plan.method in plan.candidates
    assert sorted([*plan.candidates, *plan.declined]) == sorted(
        s.name for s in FAMILIES[plan._problem.kind].solvers
    )
    assert plan.tuned is False
    assert plan.flops == 2 * 3 * 40 * 50 * 23 * 29 * 9
    table = str(plan)
    for text in (*plan.candidates, *plan.declined.values(), f"{plan.workspace_bytes:,} bytes"):
        assert text in table
    plan.declined.clear()
    assert call.explain().declined
    assert call.explain(method="direct")._solver.direct


def test_explain_runs_nothing():
    x, out = np.broadcast_to(np.float32(1), (10**4, 64, 1000, 1000)), np.zeros((1, 1, 2))
    assert fc.explain(fc.conv, x, np.ones((64, 64, 3, 3), "f")).workspace_bytes < 32 << 20
    fc.explain(fc.conv, np.ones((1, 1, 2)), np.ones((1, 1, 1)), out=out)
    assert not out.any()
    with pytest.raises(TypeError, match=r"explain takes one of .*fc\.conv"):
        fc.explain(np.convolve, [1], [1])


@each_pass
def test_scratch_does_not_grow_with_the_image(name):
    x, w = np.broadcast_to(np.float32(1), (1, 1, 1500, 1500)), np.ones((1, 1, 33, 33), "f")
    args = {"conv_backward_data": (x, w, x.shape), "conv_backward_weights": (x, x, w.shape)}.get(name, (x, w))
    function = getattr(fc, name)
    for method in fc.explain(function, *args, padding=16).candidates:
        assert fc.explain(function, *args, padding=16, method=method, workers=2).workspace_bytes < 32e6


@each_pass
@pytest.mark.parametrize("limit", [0, 3000, 40_000])
def test_any_workspace_limit_is_met(isa, name, limit):
    rng = np.random.default_rng(list(f"{isa} {name} {limit}".encode()))
    calls = [layer_case(name, layer, batch=1) for layer in LAYERS] + [
        random_case(rng, name) for _ in range(4)
    ]
    if name == "conv_backward_data":
        calls = [call.with_options(padding_mode="zeros") for call in calls]
    with fc.config_context(workspace_limit=limit):
        for call in [*calls, layer_case(name, "dense", batch=0), case(name, (0, 3), (5,), (2,))]:
            call.check(workers=3)
            assert max(plan.workspace_bytes for plan in call.plans(workers=3)) <= limit


def test_the_input_gradient_of_repeating_padding_needs_a_few_rows_of_workspace():
    call = large_case("conv_backward_data", "dense", padding_mode="reflect")
    with fc.config_context(workspace_limit=30_000):
        call.check()
    with fc.config_context(workspace_limit=0), pytest.raises(ValueError, match="raise workspace_limit"):
        call.run()


def test_a_solver_that_needs_more_than_the_limit_says_so():
    with fc.config_context(workspace_limit=10), pytest.raises(ValueError, match="workspace_limit is 10"):
        large_case("conv", "dense").run(method="dense_channels")


@pytest.mark.skipif(not HAS_OPENMP, reason="this build has one thread")
def test_workers_come_from_the_argument_then_the_setting_then_the_machine():
    call = case("conv", (64, 64), (64, 64), (3, 3), batch=8).with_options(method="direct")
    assert 1 <= call.explain().workers <= usable_cpus()
    assert call.explain(workers=-usable_cpus()).workers == 1
    assert call.explain(workers=-1).workers == call.explain(workers=usable_cpus()).workers
    with fc.config_context(workers=3):
        assert call.explain().workers == 3
        assert call.explain(workers=2).workers == 2
    assert case("conv", (1, 1), (4,), (2,)).explain(workers=8).workers == 1


def test_a_new_plan_is_logged_once(caplog):
    call = case("conv", (3, 5), (4321,), (2,))
    with caplog.at_level(logging.DEBUG, "fastconv"):
        call.run()
        call.run()
    (record,) = caplog.records
    assert "iw4321" in record.getMessage()
    assert call.explain().method in record.getMessage()
