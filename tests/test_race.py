"""The race and the bars: their checks catch wrong results, and their figures add up."""

import itertools
import json
import os
import sys
import threading
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import __main__ as entry
from benchmarks import record
from benchmarks.bars import balance, new_shapes
from benchmarks.bars import command as bars
from benchmarks.bars.figures import Figure
from benchmarks.entrants import PEERS, Entrant, Peers, Setup, load_peers, ours
from benchmarks.harness import timing
from benchmarks.harness.cases import FAMILIES, load_cases
from benchmarks.harness.checks import (
    ReferenceOperations,
    WrongResultError,
    check_close,
    check_conv,
    check_rnn,
)
from benchmarks.harness.contest import Outcome, race_peers
from benchmarks.harness.memory import scratch_bytes
from benchmarks.models import MODELS
from benchmarks.models.networks import NETWORKS
from benchmarks.race import chart, report
from benchmarks.race import command as race
from fastconv import reference
from fastconv._core.machine import cpu_name

BRIEFLY = ["--rounds", "1", "--time", "0.0001"]


def conv_entry(name, c, k, spatial, kernel, stride, pad, dilation, groups, **more):
    geometry = {"spatial": spatial, "kernel": kernel, "stride": stride, "pad": pad, "dilation": dilation}
    return {"name": name, "n": 2, "c": c, "k": k, "groups": groups, **geometry, **more}


def rnn_entry(cell, t, **more):
    return {"name": f"{t} steps", "cell": cell, "t": t, "n": 2, "input": 5, "hidden": 6, **more}


ENTRIES = {
    "conv": [
        conv_entry("uneven", 3, 5, [9, 8], [3, 2], [2, 1], [[0, 2], [1, 0]], [1, 2], 1),
        conv_entry("volume", 4, 6, [4, 5, 6], [2, 3, 3], [1, 1, 2], [[1, 1]] * 3, [1, 1, 1], 2),
        conv_entry("causal", 4, 4, [11], [3], [1], [[4, 0]], [2], 4),
        conv_entry("up", 4, 6, [5, 4], [4, 3], [2, 3], [[1, 2], [0, 0]], [1, 1], 2, family="transposed"),
    ],
    "rnn": [
        rnn_entry("lstm", 4, layers=2, bidirectional=True),
        rnn_entry("gru", 1),
        rnn_entry("vanilla", 3, layers=2),
    ],
}


@pytest.fixture
def cases_file(tmp_path):
    path = tmp_path / "cases.json"
    path.write_text(json.dumps(ENTRIES))
    return path


@pytest.fixture(autouse=True)
def no_pauses_or_lasting_limits(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE", 0)
    monkeypatch.setattr(race, "measure_peak", lambda dtype, workers: 100.0)
    monkeypatch.setattr("benchmarks.entrants.AVX2_ONLY", {})


@pytest.fixture
def peers():
    loaded = load_peers(PEERS)
    if loaded.missing:
        pytest.skip(f"needs the peers extra: {loaded.missing}")
    threads = sys.modules["torch"].get_num_threads()
    yield loaded
    sys.modules["torch"].set_num_threads(threads)


def run_json(command, capsys, *arguments):
    status = command.main([*map(str, arguments), *BRIEFLY, "--json"])
    return status, json.loads(capsys.readouterr().out)


def selected(*arguments):
    return race.select_cases(race.make_parser().parse_args(list(map(str, arguments))))


def test_suite_has_every_family_and_no_case_twice():
    cases = load_cases()
    assert {case.family for case in cases} == set(FAMILIES)
    assert len({(case.family, case.name) for case in cases}) == len(cases)


def test_a_case_without_a_family_gets_one_from_its_groups(cases_file):
    assert tuple(case.family for case in load_cases(cases_file)[:5]) == FAMILIES


def test_operations_are_counted_from_the_definition(cases_file):
    dense, _, _, transposed, lstm, *_ = load_cases(cases_file)
    assert dense.flops == 2 * 2 * (5 * 7) * (5 * 3 * 3 * 2)
    assert transposed.flops == 2 * 2 * (5 * 4) * (4 * 3 * 4 * 3)
    assert lstm.flops == 2 * (4 * 2) * 2 * 24 * ((5 + 6) + (12 + 6))


def test_a_sample_depends_on_its_seed_alone():
    first, again, other = (selected("--sample", 5, "--seed", seed) for seed in (1, 1, 2))
    assert len(first) == 5
    assert first == again != other


def test_batches_are_capped_but_gradients_keep_four():
    assert {case.batch for case in selected("--max-batch", 2)} == {1, 2}
    assert {case.batch for case in selected("--max-batch", 2, "--pass", "gradients")} == {4}


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not in the format"), ('{"conv": [{"name": "a"}]}', "lacks the field"), ("{}", "no case")],
)
def test_a_bad_file_of_cases_is_a_usage_error(tmp_path, capsys, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        race.main(["--cases", str(tmp_path / "bad.json")])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("index", "gradients"), [*((i, False) for i in range(4)), *((i, True) for i in range(3))]
)
def test_conv_check_passes_the_reference_and_catches_any_one_wrong_element(cases_file, index, gradients):
    case = load_cases(cases_file)[index]
    arrays = case.arrays()
    if gradients:
        dx = reference.conv_backward_data(arrays.dy, arrays.w, arrays.x.shape, **case.options)
        results = [dx, *reference.conv_backward_weights(arrays.x, arrays.dy, case.w_shape, **case.options)]
    else:
        function = reference.conv_transpose if case.transposed else reference.conv
        results = [function(arrays.x, arrays.w, arrays.bias, **case.options)]
    check_conv(case, arrays, results, gradients)
    for result in results:
        for position, error in ((0, 0.5), (result.size // 2, np.nan), (-1, -0.5)):
            right = result.flat[position]
            result.flat[position] += error
            with pytest.raises(WrongResultError):
                check_conv(case, arrays, results, gradients)
            result.flat[position] = right


@pytest.mark.parametrize("pass_name", ["forward", "gradients"])
def test_rnn_check_passes_pytorch_and_catches_any_one_wrong_array(peers, cases_file, pass_name):
    case, setup = replace(load_cases(cases_file)[4], layers=1), Setup(pass_name)
    arrays = case.arrays()
    results = peers.modules["torch"].rnn(case, arrays, setup)[0].results()
    check_rnn(case, arrays, results, setup.gradients)
    for i, result in enumerate(results):
        with pytest.raises(WrongResultError):
            check_rnn(case, arrays, [*results[:i], -result, *results[i + 1 :]], setup.gradients)


@pytest.mark.parametrize(
    ("options", "rivals"),
    [
        ([], set(PEERS)),
        (["--pass", "function", "--layout", "nchw"], set(PEERS)),
        (["--pass", "gradients"], {"torch"}),
        (["--dtype", "float64"], {"torch"}),
    ],
)
def test_every_entrant_agrees_and_is_timed(peers, cases_file, capsys, options, rivals):
    status, document = run_json(race, capsys, "--cases", cases_file, *options)
    assert [case["errors"] for case in document["cases"] if case["errors"]] == []
    assert status == 0
    for case in document["cases"]:
        assert {name.split()[0] for name in case["peer_seconds"]} == rivals
        assert case["ratio"] == min(case["peer_seconds"].values()) / case["seconds"]


def test_our_wrong_result_is_not_timed_and_fails_the_race(cases_file, capsys, monkeypatch):
    monkeypatch.setattr(
        ours, "conv", lambda case, arrays, setup: (Entrant(ours.NAME, lambda: arrays.dy), "fake")
    )
    status, document = run_json(race, capsys, "--cases", cases_file, "-f", "dense", "--peers", "none")
    (case,) = document["cases"]
    assert (status, case["seconds"]) == (1, None)
    assert "WrongResultError" in case["errors"]["fastconv"]


def test_a_wrong_peer_is_named_and_not_timed():
    right, wrong = Entrant("right", partial(np.ones, 3)), Entrant("wrong", partial(np.zeros, 3))
    outcome, rivals = Outcome("dense", "ones"), Peers({"right": right, "wrong": wrong})
    race_peers(outcome, right, right.results(), rivals, lambda entrant: [entrant], timing.Effort(1, 1e-4))
    assert (list(outcome.peer_seconds), list(outcome.errors)) == (["right"], ["wrong"])


def test_a_missing_peer_is_named(cases_file, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "benchmarks.entrants.open_vino", raising=False)
    assert race.main(["--cases", str(cases_file), "-f", "dense", "--peers", "openvino", *BRIEFLY]) == 0
    assert "missing peer: openvino" in capsys.readouterr().out


def test_summary_is_the_geometric_mean_and_worst_against_the_fastest_peer():
    outcomes = [
        Outcome("dense", "ahead", seconds=1, peer_seconds={"torch nchw": 9, "torch nhwc": 8}),
        Outcome("dense", "behind", seconds=2, peer_seconds={"torch nchw": 5, "openvino nchw": 1}),
    ]
    assert report.summary_lines(outcomes) == ["dense: geometric mean 2.00 of 2, worst 0.50 (behind)"]


def drawn(svg, *styles):
    return [element for element in ElementTree.fromstring(svg).iter() if element.get("class") in styles]


def test_bars_of_the_chart_run_from_one_on_a_logarithmic_axis():
    ratios = {"a < b & c": 2, "far ahead": 8, "behind": 0.25}
    outcomes = [Outcome("dense", name, seconds=1, peer_seconds={"torch": r}) for name, r in ratios.items()]
    svg = chart.draw([*outcomes, Outcome("rnn", "failed")], "a caption")
    ticks = {float(tick.text): float(tick.get("x")) for tick in drawn(svg, "tick")}
    assert ticks[8] - ticks[1] == pytest.approx(3 * (ticks[2] - ticks[1]), abs=0.3)
    for bar, ratio in zip(drawn(svg, "ahead", "behind"), ratios.values(), strict=True):
        ends = float(bar.get("x")), float(bar.get("x")) + float(bar.get("width"))
        assert ends == pytest.approx(sorted((ticks[1], ticks[ratio])))
        assert bar.get("class") == ("ahead" if ratio > 1 else "behind")
    assert [name.text for name in drawn(svg, "name")] == list(ratios)
    assert "Geometric mean 1.59 of 3, worst 0.25" in svg
    assert "Left out: 1 of 4" in svg


def test_the_chart_shows_the_races_ratios_and_only_the_peers_that_ran(peers, cases_file, capsys):
    path = cases_file.with_name("race.svg")
    _, document = run_json(race, capsys, "--cases", cases_file, "--dtype", "float64", "--chart", path)
    svg = path.read_text(encoding="utf-8")
    shown = zip(drawn(svg, "name"), drawn(svg, "ratio"), strict=True)
    assert sorted((name.text, ratio.text) for name, ratio in shown) == sorted(
        (case["name"], f"{case['ratio']:.2f}") for case in document["cases"]
    )
    assert sorted(family.text.split(":")[0] for family in drawn(svg, "family")) == sorted(FAMILIES)
    notes = " ".join(note.text for note in drawn(svg, "note"))
    assert all(fact in notes for fact in (cpu_name(), "float64", "2 threads", "torch"))
    assert "openvino" not in notes


@pytest.mark.parametrize(
    ("name", "message"), [("race.png", ".svg"), ("none/race.svg", "folder"), ("race.svg", "needs a peer")]
)
def test_a_chart_that_cannot_be_drawn_is_refused_before_the_race(tmp_path, capsys, name, message):
    with pytest.raises(SystemExit, match="2"):
        race.main(["--chart", str(tmp_path / name), "--peers", "none"])
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert not printed.out


def test_entrants_take_turns():
    calls = []
    timing.best_times([Entrant(name, partial(calls.append, name)) for name in "ab"], timing.Effort(2, 1e-4))
    assert [name for name, _ in itertools.groupby(calls)] == list("abab")


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)
def test_pinning_parts_the_caller_from_other_threads_and_is_undone():
    before, done = os.sched_getaffinity(0), threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    thread.start()
    with timing.pinned_threads():
        caller, other = os.sched_getaffinity(0), os.sched_getaffinity(thread.native_id)
    after = [os.sched_getaffinity(0), os.sched_getaffinity(thread.native_id)]
    done.set()
    assert (len(caller), other) == (1, before - caller)
    assert after == [before, before]


def test_scratch_counts_a_temporary_but_not_the_result():
    assert scratch_bytes(partial(partial, np.ones, 2_000_000)) < 4e6
    median_of_16_megabytes = partial(partial, np.median, np.zeros(2_000_000))  # partitions a copy
    assert 15e6 < scratch_bytes(median_of_16_megabytes) < 24e6


@pytest.mark.parametrize(("name", "weights"), [("resnet18", 11_678_912), ("mobilenet-v2", 3_469_760)])
def test_networks_have_the_published_sizes(name, weights):
    network = NETWORKS[name]()
    assert network.w.size + sum(layer.w.size for layer in network.layers) == weights


@pytest.mark.parametrize("name", NETWORKS)
def test_built_models_agree_with_the_reference_and_depend_on_the_image(peers, name):
    ((key, x),) = MODELS[name].feeds().items()
    session = peers.modules["onnxruntime"].open_session(MODELS[name].path(), Setup())
    expected = [NETWORKS[name]().forward(x, ReferenceOperations())]
    check_close(session.run(None, {key: x}), expected, "float32")
    with pytest.raises(WrongResultError):
        check_close(session.run(None, {key: -x}), expected, "float32")


def test_bars_report_each_figure_against_its_limit(capsys):
    status, document = run_json(bars, capsys, "overhead", "post-ops", "--peers", "none")
    assert (status, document["errors"]) == (int(not all(figure["met"] for figure in document["figures"])), {})
    assert [figure["bar"] for figure in document["figures"]] == 2 * ["overhead"] + 5 * ["post-ops"]
    assert all(figure["met"] == (figure["value"] <= figure["at_most"]) for figure in document["figures"])


@pytest.mark.parametrize(("value", "status"), [(2, 0), (np.float64(3), 1), (np.nan, 1)])
def test_a_missed_bar_fails_the_command(value, status, monkeypatch):
    figures = [Figure("context", 9, "x"), Figure("held", value, "x", at_most=2)]
    monkeypatch.setitem(bars.BARS, "overhead", lambda conditions: figures)
    assert entry.main(["bars", "overhead"]) == status


def test_a_recorded_run_replaces_only_itself_and_becomes_a_table(cases_file, monkeypatch):
    figure_tables = pytest.importorskip("figure_tables")

    briefly, path = " ".join(BRIEFLY), cases_file.with_name("figures.json")
    runs = {"layers": f"race --cases {cases_file} -f dense,rnn --peers onnxruntime {briefly}"}
    runs |= {"calls": f"bars overhead --peers none {briefly}", "wrong": "bars unknown"}
    monkeypatch.setattr(record, "RUNS", runs)
    for package in "torch", "onnxruntime", "openvino", "cv2", "skimage":
        find_spec(package) or pytest.skip("needs the peers extra")
    assert entry.main(["record", "--into", str(path)]) == 1
    stored = json.loads(path.read_text())["runs"]
    assert [*stored] == ["layers", "calls"]
    header, *rows = figure_tables.case_rows(stored["layers"])
    _, _, _, seconds, peer = stored["layers"]["cases"][0]
    assert (len(rows), rows[0][header.index("ratio")]) == (
        4,
        figure_tables.shown(min(peer.values()) / seconds),
    )


def test_the_balance_bar_counts_the_plans_that_have_the_work(capsys, tmp_path):
    geometry = {"kernel": [1], "stride": [1], "pad": [[0, 0]], "dilation": [1], "groups": 1}
    layers = [{"name": "", "n": 1, "c": 512, "k": 512, "spatial": [size], **geometry} for size in (1, 8192)]
    (tmp_path / "cases.json").write_text(json.dumps({"conv": layers}))
    _, document = run_json(bars, capsys, "balance", "--cases", str(tmp_path / "cases.json"))
    figures = {figure["label"]: figure for figure in document["figures"]}
    assert figures["128 cores, plans with the work"]["value"] == 3 * 2 * 3  # passes, orders and machines
    assert figures["128 cores, worst divisible"]["met"]


def test_a_stream_of_new_shapes_never_repeats_a_problem():
    for draw in new_shapes.KINDS.values():
        problems = [each for case in islice(new_shapes.fresh(draw), 200) for each in balance.passes(case)]
        assert len(set(problems)) == len(problems) >= 400
