"""`tune` and the ``tune`` setting: what may win, and what a winner changes."""

import threading
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from support.convolutions import LAYERS, PASSES, assert_equal, layer_case, random_case

import fastconv as fc
from fastconv import reference
from fastconv._api.explain import node_of
from fastconv._cli import main
from fastconv._cli.cases import Terms, read_line
from fastconv._cli.workloads import workload_of
from fastconv._core.problem import ConvProblem
from fastconv._planner.select import Candidates, Choice, select_solver
from fastconv._planner.target import this_cpu
from fastconv._planner.tuning import search
from fastconv._planner.tuning import tuner as tuning
from fastconv._planner.tuning.records import RECORDS
from fastconv._planner.tuning.schema import Record
from fastconv._planner.tuning.search import Search, Trial
from fastconv._solvers.protocol import Schedule

pytestmark = pytest.mark.usefixtures("cache_folder")


class Toy(NamedTuple):
    """A config that says how it behaves."""

    ms: float
    value: float = 1.0
    workspace: int = 0


class ToySolver:
    """A solver of another device, whose clock is a list."""

    def __init__(self, name, default, *others, direct=True):
        self.name, self.direct, self.default, self.others = name, direct, default, others

    def why_not(self, problem, machine):
        return None

    def configs(self, problem, machine):
        return iter((self.default, *self.others))

    def least_cost(self, problem, machine):
        return 0

    def cost(self, problem, config, machine):
        return 1

    def schedule(self, problem, config, machine):
        return Schedule(None, 1, config.workspace)


@pytest.fixture
def toy_search(monkeypatch):
    """Searches toy solvers on a clock that only their runs move, and returns the outcome and the time."""
    clock, output = [0.0], np.zeros(3)
    monkeypatch.setattr(search, "perf_counter", lambda: clock[0])

    def run(config):
        clock[0] += config.ms / 1e3
        if config.value is not None:
            output[:] = 1 / config.value

    def start(*solvers, budget=10.0, exhaustive=True, method="auto", limit=None, holder=None):
        family = SimpleNamespace(solvers=solvers)
        target = SimpleNamespace(machine="a device", limit=limit, family=lambda problem: family)
        candidates = Candidates(ConvProblem("forward", 1, 1, 1, (1, 1, 1), (1, 1, 1)), target)
        trial = Trial([output], lambda choice: partial(run, choice.config), 1e-4)
        clock[0] = 0.0
        holder = holder and Choice(solvers[0], holder)
        return Search(candidates, trial, budget).run(method, exhaustive, holder), clock[0]

    return start


def test_the_fastest_config_of_any_solver_wins(toy_search):
    outcome, _ = toy_search(ToySolver("a", Toy(1), Toy(0.8)), ToySolver("b", Toy(1.2), Toy(2), Toy(0.5)))
    assert (outcome.winner.solver.name, outcome.winner.config) == ("b", Toy(0.5))
    assert (outcome.seconds, outcome.default_seconds) == pytest.approx((0.5e-3, 1e-3))


@pytest.mark.parametrize(("ms", "wins"), [(0.97, False), (0.9, True)])
def test_the_default_stays_unless_it_is_clearly_beaten(toy_search, ms, wins):
    outcome, _ = toy_search(ToySolver("a", Toy(1), Toy(ms)))
    assert outcome.winner.config == Toy(ms if wins else 1)


@pytest.mark.parametrize("value", [1.01, np.nan, None, 0], ids=["off", "nan", "unwritten", "raises"])
def test_a_wrong_candidate_cannot_win(toy_search, value):
    outcome, _ = toy_search(ToySolver("a", Toy(1), Toy(0.1, value), Toy(0.7)))
    assert outcome.winner.config == Toy(0.7)
    assert [choice.config.ms for choice in outcome.rejected] == [0.1]


def test_only_an_exhaustive_search_tries_everything(toy_search):
    solver = ToySolver("a", Toy(1), *(Toy(1 + i / 100) for i in range(1, 30)), Toy(0.5))
    assert toy_search(solver)[0].winner.config == Toy(0.5)
    assert len(toy_search(solver, exhaustive=False)[0].screened) == 1 + search.REDUCED_CONFIGS


@pytest.mark.parametrize("ms", [0.01, 3, 40, 400])
def test_the_budget_holds(toy_search, ms):
    outcome, spent = toy_search(
        ToySolver("a", Toy(ms), *(Toy(ms * (1 - i / 2000)) for i in range(1, 999))), budget=1
    )
    assert spent <= 1
    assert not outcome.complete


def test_the_method_and_the_workspace_limit_bound_the_search(toy_search):
    solvers = (
        ToySolver("a", Toy(1), Toy(0.2, workspace=65), Toy(0.6, workspace=64)),
        ToySolver("b", Toy(0.1), direct=False),
    )
    assert toy_search(*solvers, method="direct", limit=64)[0].winner.config.ms == 0.6
    assert toy_search(*solvers, method="a")[0].winner.config.ms == 0.2


def test_a_hurried_search_keeps_the_earlier_winner(toy_search):
    solver = ToySolver("a", Toy(100), Toy(50), Toy(10))
    assert toy_search(solver, budget=0.01, holder=Toy(50))[0].winner.config == Toy(50)
    assert toy_search(solver, holder=Toy(50))[0].winner.config == Toy(10)


@pytest.mark.parametrize(
    "line",
    [
        "all nchw:nhwc-strided reflect mb2ic5ih9oc7kh3ph1",
        "all float64 g6ic6iw40oc6kw5sw2",
        "transposed plain ic8ih5oc3kh4sh2ph1",
        "all lstm l2t5mb3slc7dhc20dic9 concat peephole ragged",
        "all gru t4mb2slc5dhc33 sum attention",
        "all float64 tanh t1mb1slc3dhc4 reverse",
    ],
)
def test_every_pass_is_searched_and_no_candidate_is_wrong(line, monkeypatch):
    monkeypatch.setattr(search, "_TURN_SECONDS", 0)
    for case in read_line(line, Terms()):
        workload = workload_of(case, "auto")
        plan = workload.plan()
        with fc.config_context(workers=2):
            outcome = tuning.tune_node(workload.plan(partial(node_of, "tune")), 60, True)
        assert (plan.tuned, outcome.rejected, outcome.complete) == (False, {}, True)
        assert {choice.solver.name for choice in outcome.screened} == set(plan.candidates)
        assert (workload.plan().tuned, workload.plan().config) == (True, outcome.winner.config)
        assert workload.error(workload.start()()) < 1e-4


@pytest.mark.parametrize("name", PASSES)
def test_tune_leaves_its_arguments_alone(name):
    call = layer_case(name, "dense")
    arrays = [arg for arg in call.args if isinstance(arg, np.ndarray)]
    own = {} if name == "conv_backward_weights" else {"out": np.full_like(call.expected, 7)}
    before = [array.copy() for array in (*arrays, *own.values())]
    assert fc.tune(getattr(fc, name), *call.args, **call.options, **own, budget=0.02).tuned
    assert_equal((*arrays, *own.values()), tuple(before))
    call.hold(call.run(), call.explain())


def plant(plan, solver=None, method="auto"):
    """Store a config that is not the default, as if it had won."""
    candidates = Candidates(plan._problem, this_cpu())
    *_, last = candidates.variations(select_solver(candidates, solver or plan.method))
    RECORDS.add(
        Record(candidates.scope(method), plan.problem, last.solver.name, repr(last.config), 1.0, 2.0, 1)
    )
    return last


def test_a_record_and_its_removal_reach_cached_calls(rng, capsys):
    x, w = rng.standard_normal((1, 3, 900), "f"), rng.standard_normal((4, 3, 9), "f")
    for function, args in ((fc.conv, (x, w)), (fc.Conv(w), (x,))):
        before, by_fft = function(*args), fc.conv(x, w, method="fft")
        assert not np.array_equal(before, by_fft)
        plan = fc.explain(function, *args)
        candidates = Candidates(plan._problem, this_cpu())
        config = fc.explain(fc.conv, x, w, method="fft").config
        RECORDS.add(Record(candidates.scope("auto"), plan.problem, "fft", repr(config), 1.0, 2.0, 1))
        assert np.array_equal(function(*args), by_fft)
        assert main(["cache", "clear"]) == 0
        assert np.array_equal(function(*args), before)


def test_a_record_reaches_a_recurrent_layer(rng, monkeypatch):
    layer = fc.GRU({"weight_ih": rng.random((300, 9)), "weight_hh": rng.random((300, 100)) / 99})
    x = rng.random((3, 2, 9))
    layer(x)
    choice = plant(fc.explain(layer, x))
    monkeypatch.setattr(choice.solver, "lower", lower := mock.Mock(wraps=choice.solver.lower))
    np.testing.assert_allclose(layer(x)[0], reference.gru(x, layer.weights)[0], atol=1e-12)
    assert lower.call_args.args[1].config == choice.config
    assert fc.explain(layer, x).config == choice.config


@pytest.mark.parametrize("name", PASSES)
def test_a_record_gives_the_same_bits_at_any_thread_count(name, rng):
    call = layer_case(name, "dense", batch=5).changed(lambda array: rng.standard_normal(array.shape, "f"))
    choice = plant(call.explain(method="direct", workers=1))
    for workers in (1, 2, 5):
        assert call.explain(workers=workers).config == choice.config
        assert_equal(call.run(workers=workers), call.run(workers=1))


@pytest.mark.parametrize("order", [(900, 901, 899), (901, 900, 899)])
def test_a_record_serves_its_own_size_and_no_other_of_its_class(rng, order):
    x, w = rng.standard_normal((1, 3, 901), "f"), rng.standard_normal((4, 3, 9), "f")
    inputs = {length: x[..., :length].copy() for length in order}
    before, layer = {length: fc.Conv(w)(inputs[length]) for length in order}, fc.Conv(w)
    plant(fc.explain(layer, inputs[900]), "fft")
    for length in order:
        assert np.array_equal(layer(inputs[length]), before[length]) == (length != 900)


def test_a_record_serves_only_calls_that_could_have_found_it():
    call = layer_case("conv", "long")
    plant(call.explain(), "fft")
    assert [call.explain(method=method).tuned for method in ("auto", "fft", "direct")] == [True, True, False]
    with fc.config_context(workspace_limit=20_000):
        assert call.explain().workspace_bytes <= 20_000
        assert not call.explain().tuned
    RECORDS.clear()
    plant(call.explain(method="direct"), method="direct")
    assert [call.explain(method=method).tuned for method in ("auto", "direct")] == [False, True]


def test_the_setting_searches_each_problem_once_and_never_for_explain(monkeypatch, cache_folder):
    searched, tune_node = [], tuning.tune_node
    monkeypatch.setattr(tuning, "tune_node", lambda node: searched.append(node) or tune_node(node, 0.02))
    call, results = layer_case("conv", "strided"), []

    def work(workers):
        with fc.config_context(tune=True):
            results.append(call.run(workers=workers))

    call.run()
    with fc.config_context(tune=True):
        assert not call.explain().tuned
        assert fc.ops.relu()([-1.0, 2]).tolist() == [0, 2]
    assert not cache_folder.exists()
    threads = [threading.Thread(target=work, args=(workers,)) for workers in (1, 2, 3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (len(searched), len(results), call.explain().tuned) == (1, 3, True)
    for result in results:
        call.hold(result, call.explain())


def test_what_cannot_be_measured_keeps_its_default(cache_folder):
    vast = np.broadcast_to(np.float32(1), (1, 1, 1 << 33))
    assert not fc.tune(fc.conv, vast, np.ones((1, 1, 2), "f"), stride=1 << 20, budget=600).tuned
    assert not fc.tune(fc.max_pool, np.ones((1, 1, 4)), 2).tuned
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": -1}, ValueError, "budget must be a positive"),
        ({"budget": np.nan}, ValueError, "budget must be a positive"),
        ({"budget": "2"}, TypeError, "budget must be a number"),
        ({"exhaustive": 1}, TypeError, "exhaustive must be True or False"),
        ({"method": "best"}, ValueError, "method must be one of"),
        ({"strides": 2}, TypeError, "takes no argument 'strides'"),
    ],
)
def test_bad_arguments_are_named(options, error, message, cache_folder):
    with pytest.raises(error, match=message):
        fc.tune(fc.conv, np.ones((1, 1, 4)), np.ones((1, 1, 2)), **options)
    assert not cache_folder.exists()


def test_other_functions_are_refused():
    with pytest.raises(TypeError, match="tune takes one of"):
        fc.tune(np.convolve, [1], [1])
    with pytest.raises(TypeError, match=r"pass fc\.conv_backward_data"):
        fc.tune(fc.vjp, fc.conv, np.ones((1, 1, 4)), np.ones((1, 1, 2)))


@pytest.mark.parametrize("name", PASSES)
def test_lower_bounds_never_rule_out_a_clear_winner(name, isa):
    rng = np.random.default_rng(3)
    calls = [random_case(rng, name) for _ in range(60)] + [layer_case(name, layer) for layer in LAYERS]
    for call in calls:
        for batch in (1, 200):
            candidates = Candidates(call.explain()._problem._replace(batch=batch), this_cpu())
            least = min(
                candidates.cost(candidates.default_of(solver)) for solver in candidates.solvers.values()
            )
            assert candidates.cost(select_solver(candidates, "auto")) <= 1.02 * least, candidates.problem
