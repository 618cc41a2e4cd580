"""The notation, the heuristics on described machines, and plans other than the default."""

import tracemalloc

import numpy as np
import pytest
from rnn_samples import METHODS, assert_close, assert_same, sample

import fastconv as fc
from fastconv import reference
from fastconv._core.machine import Machine
from fastconv._core.rnn import parse_rnn_problem
from fastconv._heuristics.threads import LONGEST_TASK_CYCLES
from fastconv._kernels.calls.cache import forget_programs
from fastconv._planner import plan as planner
from fastconv._planner.target import this_cpu
from fastconv._solvers.registry import FAMILIES

MACHINES = {
    "phone": Machine("baseline", 16, 32, 64 << 10, 256 << 10, 2 << 20, 8),
    "desktop": Machine("avx2", 32, 16, 32 << 10, 512 << 10, 32 << 20, 16),
    "xeon": Machine("avx512", 64, 32, 48 << 10, 2 << 20, 100 << 20, 56),
    "graviton": Machine("baseline", 16, 32, 64 << 10, 1 << 20, 32 << 20, 64),
    "epyc": Machine("avx512", 64, 32, 32 << 10, 1 << 20, 32 << 20, 128),
}
PROBLEMS = [
    "rnn float32 lstm l1t1mb1slc128dhc128",
    "rnn float64 tanh l1t0mb0slc1dhc1 reverse",
    "rnn float32 lstm l2t50mb32slc128dhc256dic100 concat peephole ragged",
    "rnn float32 gru_reset_first l3t7mb5slc3dhc17 sum attention",
    "rnn float32 lstm l1t256mb896slc2048dhc1024",
    "rnn float32 gru l1t1500mb1slc2816dhc2816",
    "rnn_backward float32 gru l2t96mb64slc16dhc128 ragged attention",
    "rnn_backward float64 lstm l1t25mb128slc4096dhc4096 concat",
]


def planned(text, machine):
    problem, alone = parse_rnn_problem(text), machine._replace(threads=1)
    configs = {solver: next(solver.configs(problem, alone)) for solver in FAMILIES[problem.kind].solvers}
    solver = min(configs, key=lambda solver: solver.cost(problem, configs[solver], alone))
    return solver, configs[solver], solver.schedule(problem, configs[solver], machine)


@pytest.fixture
def forget_plans():
    def forget():
        planner._chosen.cache_clear()
        forget_programs()

    yield forget
    forget()


@pytest.mark.parametrize("text", PROBLEMS)
def test_the_notation_reads_back(text):
    assert str(parse_rnn_problem(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "",
        "rnn float32 lstm t1mb1slc1dhc0",
        "rnn float32 gru t1mb1slc1dhc2dic1",
        "rnn float32 gru t1mb1slc1dhc1 peephole",
        "rnn float32 lstm t1mb1slc1dhc1 concat sum",
    ],
)
def test_bad_notation_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_rnn_problem(text)


def test_explain_shows_the_choice_and_counts_the_work():
    call = sample("lstm+projection", layers=2, direction="concat")
    plan = call.explain(method="rnn_merged")
    assert (plan.method, set(plan.candidates)) == ("rnn_merged", set(METHODS))
    assert plan.flops == 2 * 5 * 3 * sum(array.size for array in call.weights.values() if array.ndim == 2)
    for text in ("l2t5mb3slc7dhc19dic13 concat", "split=", "state_panel=", f"{plan.workspace_bytes:,} bytes"):
        assert text in str(plan)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("text", PROBLEMS)
def test_schedules_are_valid_on_described_machines(text, machine):
    problem = parse_rnn_problem(text)
    solver, config, schedule = planned(text, machine)
    blocks, lanes = schedule.blocks, machine.lanes(problem.itemsize)
    assert next(solver.configs(problem, machine)) == config
    assert config.state_panel in range(lanes, 9 * lanes, lanes)
    assert 1 <= blocks.stream_batch * blocks.parts <= schedule.workers <= machine.threads
    assert blocks.groups * blocks.rows >= problem.batch
    assert blocks.groups <= max(problem.batch, 1)
    weights = sum(map(np.prod, problem.network.weight_shapes().values()))
    assert blocks.units % lanes == schedule.scratch_bytes % 64 == 0
    assert schedule.workspace_bytes <= (4 << 20) * machine.threads + max(
        8 << 20, weights * problem.itemsize // 4
    )


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_threads_split_what_suits_the_problem(machine):
    def schedule(sizes):
        return planned(f"rnn float32 lstm {sizes}", machine)[2]

    assert schedule("t1mb1slc32dhc32").workers == schedule("t1000mb1slc8dhc8").workers == 1
    assert schedule("t1000mb1slc16dhc16 concat").blocks.split == "directions"
    for sizes, split in [("t100mb1slc2048dhc2048", "units"), ("t100mb4096slc32dhc32", "rows")]:
        assert schedule(sizes).blocks.split == split
        assert schedule(sizes).workers >= machine.threads * 3 // 4
    large = schedule("t100mb256slc1024dhc1024 concat")
    assert large.workers * large.balance >= machine.threads * 0.7


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_input_products_are_merged_unless_there_is_one_step(machine):
    assert planned("rnn float32 lstm t100mb1slc512dhc512", machine)[0].name == "rnn_merged"
    assert planned("rnn float32 lstm t1mb1slc512dhc512", machine)[0].name == "rnn_fused"


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("kind", ["rnn", "rnn_backward"])
def test_scratch_and_slices_do_not_grow_with_the_steps(machine, kind):
    texts = [f"{kind} float32 lstm l2t{steps}mb8slc256dhc256" for steps in (10**4, 10**7)]
    short, long = (planned(text, machine)[2] for text in texts)
    assert long.workspace_bytes <= 1.05 * short.workspace_bytes
    step_cycles = 8 * 1024 * 256 / machine.lanes(4) / 2 / long.workers
    assert long.blocks.slice_steps * step_cycles <= LONGEST_TASK_CYCLES


@pytest.mark.parametrize("kind", ["rnn", "rnn_backward"])
def test_every_config_is_right(monkeypatch, forget_plans, kind):
    call = sample("gru_reset_first+attention", 4, 5, 300, 110, 1, "concat", ragged=True)
    expected, problem = call.both_passes(reference), call.explain()._problem._replace(backward=kind != "rnn")
    for solver in FAMILIES[kind].solvers:
        configs = list(solver.configs(problem, this_cpu().machine))
        assert len(set(configs)) == len(configs) >= 5
        for config in configs:
            forget_plans()
            with monkeypatch.context() as patch:
                patch.setattr(solver, "configs", lambda *_, config=config: iter([config]))
                assert_close(call.both_passes(method=solver.name if kind == "rnn" else "auto"), expected)


@pytest.mark.parametrize("cell", ["tanh", "lstm+peephole+projection", "gru+attention", "gru_reset_first"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ragged", [False, True])
def test_every_way_to_deal_out_the_loop_gives_the_same_bits(
    isa, monkeypatch, forget_plans, cell, method, ragged
):
    call = sample(cell, 7, 5, 9, 50, 2, "concat", ragged=ragged)
    expected = call.both_passes(method=method, workers=1)
    for *sizes, share in [(1, 4, 1, 1), (1, 2, 2, 3), (2, 1, 3, 1), (5, 1, 1, 1), (3, 3, 1, 1), (1, 4, 1, 2)]:

        def quickest(loop, config, sizes=sizes, share=share):
            return loop.blocks(config, *sizes)._replace(
                share=share, slice_steps=3, units=2 * loop.lanes, prefetch=True
            )

        forget_plans()
        monkeypatch.setattr("fastconv._heuristics.rnn.forward.TimeLoop.quickest", quickest)
        assert_same(
            (call.run(method=method, workers=4), call.both_passes(method=method, workers=4)),
            (expected[0], expected),
        )


@pytest.mark.parametrize("limit", [4 << 10, 40 << 10, 400 << 10])
def test_a_workspace_limit_is_kept(limit):
    call = sample("lstm", 30, 40, 64, 64, 2, "concat")
    expected = call.run()
    with fc.config_context(workspace_limit=limit):
        assert call.explain(workers=4).workspace_bytes <= limit
        assert_same(call.run(workers=4), expected)


@pytest.mark.parametrize("limit", [64 << 10, 512 << 10])
def test_backward_keeps_a_workspace_limit(limit):
    call = sample("lstm+peephole", 30, 6, 64, 64, 2, "concat", ragged=True)
    with fc.config_context(workspace_limit=limit):
        assert fc.explain(fc.vjp, fc.lstm, *call.arguments, lengths=call.lengths).workspace_bytes <= limit
        call.check()


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_long_sequence_allocates_little_beyond_its_result(dtype):
    layer, x = sample("lstm", inputs=64, hidden=4).layer(), np.ones((100_000, 1, 64), dtype)
    layer(x[:1000])
    tracemalloc.start()
    y, _ = layer(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + (1 << 20)
