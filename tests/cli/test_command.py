"""The command ``fastconv``, and the notation that it shares with the log."""

import json
import logging

import numpy as np
import pytest
from support.convolutions import PASSES, random_case, stepped
from support.processes import run_python

import fastconv as fc
from benchmarks.costs import regret
from fastconv._cli import bench, main
from fastconv._cli.cases import Terms, read_file, read_line
from fastconv._cli.workloads import Workload, workload_of
from fastconv._core.descriptor import read_descriptor

pytestmark = pytest.mark.usefixtures("cache_folder")

SMALL = "mb1ic4ih9oc6kh3ph1"


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command here, and returns its status, output and errors."""
    monkeypatch.setattr(bench, "measure_peak", lambda dtype, workers: 100.0)

    def run(*arguments):
        try:
            status = main([*arguments, *["--time", "0.001"] * (arguments[0] == "bench")])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, err

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mb1ic64ih56oc64kh3ph1", "mb1_ic64oc64_ih56oh56kh3sh1dh0ph1_iw56ow56kw3sw1dw0pw1"),
        ("ic3iw10oc4kw3dw1", "mb2_ic3oc4_iw10ow6kw3sw1dw1pw0"),
        ("g2ic4oc6id8kd2sd2", "g2mb2_ic4oc6_id8od4kd2sd2dd0pd0_ih8oh4kh2sh2dh0ph0_iw8ow4kw2sw2dw0pw0"),
        ("ic1oc1_ih224oh112kh7sh2_iw9kw1", "mb2_ic1oc1_ih224oh112kh7sh2dh0ph2_iw9ow9kw1sw1dw0pw0"),
        ('MB3IC1OC1IW56OW28KW1SW2_n"net:conv1*2"', "mb3_ic1oc1_iw56ow28kw1sw2dw0pw0"),
    ],
)
def test_what_a_descriptor_leaves_out_follows_benchdnns_rules(text, expected):
    assert read_descriptor(text)[0].descriptor == expected


def test_a_transposed_descriptor_has_the_small_side_as_its_input():
    assert read_descriptor("ic1oc1iw16kw4sw2pw1", transposed=True)[0].output == (1, 1, 32)
    assert read_descriptor("ic1oc1iw16ow32kw4sw2", transposed=True)[0].pad == (0, 0, 1)


@pytest.mark.parametrize(
    ("line", "part", "message"),
    [
        ("mb1ic4ih9oc4kx3", "kx", "unknown key"),
        ("mb1ic4ih9oc4kh", "kh", "whole number"),
        ("mb1ic4ih9oc4kh3ph-1", "ph", "not negative"),
        ("mb1ic4ih9ic5oc4kh3", "ic5", "given twice"),
        ("mb0ic4ih9oc4kh3", "mb0", "at least 1"),
        ("mb1ic4ih9oc4kh3,ph1", ",", "expected a key"),
        ("g3ic4ih9oc6kh3", "ic4", "g3 must divide"),
        ("ic4ih9oc4kh11", "kh11", "spans 11 cells"),
        ("ic4ih9oc4kh3oh2", "oh2", "fewer outputs"),
        ("ic4ih9oc4kh3sw2", "sw2", "lacks iw"),
        ("ic4oc4id9kd1ih9kh1", "id9", "both ih and iw"),
        ("ih9oc4kh3", "ih9oc4kh3", "ic, the input channels, is missing"),
        (f"ic4oc4kw1iw{'9' * 20}", f"iw{'9' * 20}", "too large"),
        (f"nchw foward {SMALL}", "foward", "neither a descriptor"),
        (f"float16 {SMALL}", "float16", "neither a descriptor"),
        (f"{SMALL} nchw", "nchw", "followed by a descriptor"),
        (f"{SMALL}_nchw", "nchw", "a word of its own before the descriptor"),
        ("ic4oc4id9kd3NDHWC_pd1", "NDHWC", "a word of its own"),
        (f"nchw_{SMALL}", "nchw", "a word of its own"),
        ('ic4oc4ih9kh3n"stem"ph1', "ph1", "the name must come last"),
        ("transposed ic4oc4iw2kw2pw5", "pw5", "trims away"),
        ("t5mb1slc4dhc4", "t5mb1slc4dhc4", "a cell must come first"),
        ("gru t5mb1slc4dhc4 peephole", "t5mb1slc4dhc4 peephole", "cannot take 'peephole'"),
    ],
)
def test_an_error_points_at_the_bad_part(command, line, part, message):
    status, out, err = command("bench", *line.split())
    first, text, marks = err.splitlines()
    assert (status, out) == (2, "")
    assert message in first
    assert text[marks.index("^") : len(marks)] == part


@pytest.mark.parametrize("name", PASSES)
def test_a_logged_plan_replays_as_the_same_problem(name, caplog):
    rng = np.random.default_rng(7)
    for i in range(60):
        call = random_case(rng, name)
        call = call.changed([np.asarray, stepped, lambda a: a.astype("i2")][i % 3], only=0)
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "fastconv"), fc.config_context(workspace_limit=(1 << 50) + i):
            plan = fc.explain(call.layer(), call.args[0]) if name == "conv" and i % 2 else call.explain()
        (replay,) = read_line(f"DEBUG:fastconv:{caplog.messages[-1]}", Terms())
        again = workload_of(replay, "auto").plan()._problem
        # Padding that no window reaches leaves no mark, and nor does the order of an axis of one cell.
        assert again[:11] == plan._problem[:11], call
        if (
            min(
                *again.size[3 - again.rank :],
                *again.output[3 - again.rank :],
                again.in_channels,
                again.out_channels,
            )
            > 1
        ):
            assert again._replace(mode=plan._problem.mode) == plan._problem, call
            assert again.mode == plan._problem.mode or not any(again.pad), call


@pytest.mark.parametrize(
    "line",
    [
        "rnn float64 lstm l2t5mb3slc7dhc8dic4 concat peephole ragged",
        "rnn_backward float32 gru_reset_first l1t2mb1slc3dhc4 reverse attention",
        "rnn float32 relu l3t2mb2slc3dhc4 sum",
    ],
)
def test_a_recurrent_problem_replays(line):
    (replay,) = read_line(line, Terms())
    assert workload_of(replay, "auto").plan().problem == line


LIST = f'# two layers\n{SMALL}n"first #1"  # a remark\n\n  nchw\tic2iw9oc2kw3\nlstm t2mb1slc3dhc4 concat\n'


@pytest.mark.parametrize(
    "data",
    [
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r").encode(),
        LIST.replace("\n", "\r\n").encode("utf-16"),
        LIST.replace("two", "caf\xe9").encode("cp1252"),
        LIST.replace("  ", "\xa0").rstrip().encode(),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "list").write_bytes(data)
    cases = read_file(str(tmp_path / "list"), Terms())
    assert [case.name for case in cases] == ["first #1", "ic2iw9oc2kw3", "lstm t2mb1slc3dhc4 concat"]
    assert cases == read_line(LIST, Terms())


def test_a_bad_list_runs_nothing_and_names_the_line(command, tmp_path):
    path = tmp_path / "list.txt"
    assert "cannot read" in command("bench", str(path))[2]
    path.write_text("# nothing\n")
    assert "lists no problem" in command("bench", "-f", str(path))[2]
    path.write_text(f"{SMALL}\n\nic4oc4ih9kq3\n")
    status, out, err = command("tune", str(path))
    assert (status, out) == (2, "")
    assert f"{path}, line 3: unknown key 'kq'" in err


def test_bench_obeys_its_options(command):
    options = ["--pass", "all", "--dtype", "float64", "--layout", "nchw", "--workers", "1", "--json"]
    status, document, _ = command("bench", SMALL, *options, "gru t3mb2slc4dhc5")
    assert (status, document["workers"]) == (0, 1)
    kinds = [" ".join(result["problem"].split()[:3]) for result in document["results"]]
    convolutions = [f"{kind} float64 nchw" for kind in ("forward", "transposed", "backward_weights")]
    assert kinds == [*convolutions, "rnn float64 gru", "rnn_backward float64 gru"]
    first = document["results"][0]
    assert first["flops"] == 2 * 4 * 6 * 81 * 9
    assert (
        first["gflops"] == pytest.approx(first["flops"] / first["seconds"] / 1e9) == first["percent_of_peak"]
    )
    assert all(result["correct"] for result in document["results"])


def test_options_take_any_case(command):
    isa = fc.available_isas()[-1]
    options = ["--pass", "Backward_Weights", "--dtype", "FLOAT64", "--layout", "NCHW", "--method", "DIRECT"]
    status, document, _ = command("bench", f"{SMALL}nwide", *options, "--isa", isa.upper(), "--json")
    (result,) = document["results"]
    assert (status, document["isa"], result["name"]) == (0, isa, "wide")
    assert result["problem"].startswith("backward_weights float64 nchw")


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("bench lstm l99999999t1mb1slc9dhc9", "99,999,999 layers"),
        ("tune gru l999999t1mb1slc1dhc1 --pass backward", "999,999 layers"),
        ("bench lstm t1mb1slc9dhc9999999", "bytes of arrays"),
        ("bench lstm l1000t1mb99999999slc1dhc9", "bytes of arrays"),
        ("bench tanh t9999999mb1slc1dhc1", "--no-check"),
        ("bench mb99999999ic64ih56oc64kh3", "bytes of arrays"),
        ("bench ic1oc1ih1kh1ph9999999", "bytes of arrays"),
        ("tune mb64ic64ih224oc64kh3", "1,073,741,824"),
        ("bench mb1ic1oc1ih4000kh2000 --no-check", "operations"),
        ("bench mb1ic1oc1iw9000000kw9000000", "9,000,000 taps"),
    ],
)
def test_a_vast_problem_is_refused_before_its_arrays_are_made(command, monkeypatch, line, what):
    monkeypatch.setattr(bench, "workload_of", lambda *args: pytest.fail("it was not refused"))
    status, _, err = command(*line.split())
    assert status == 1
    assert what in err


def test_bench_fails_on_a_wrong_result_or_a_refusal_and_goes_on(command, monkeypatch):
    status, out, err = command("bench", "--method", "fft", "ic1oc1iw9kw1", SMALL)
    assert (status, out.count(" ok ")) == (1, 1)
    assert "more than one tap" in err
    monkeypatch.setattr(Workload, "error", lambda self, result: 0.01)
    status, out, _ = command("bench", SMALL)
    assert status == 1
    assert "WRONG" in out


def test_bench_alone_runs_well_known_layers():
    out = run_python(
        """
        import runpy, sys
        sys.argv[1:] = ["bench", "--time", "0.001"]
        runpy.run_module("fastconv", run_name="__main__")
        """
    )
    assert out.count(" ok ") == len(read_line(bench.WELL_KNOWN + bench.WELL_KNOWN_RECURRENT, Terms()))
    assert "peak" in out


@pytest.mark.parametrize(
    "arguments",
    [
        ["tune"],
        ["bench", "--workers", "0"],
        ["bench", "--isa", "mmx"],
        ["tune", SMALL, "--budget", "-1"],
        ["cache", "drop"],
        ["run"],
    ],
)
def test_bad_options_give_status_2(command, arguments):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert "error:" in err


def test_tune_stores_what_bench_uses_and_cache_lists_and_clears(command, cache_folder):
    assert command("cache")[1].startswith("0 records")
    assert not command("bench", SMALL, "--json")[1]["results"][0]["tuned"]
    assert not cache_folder.exists()
    status, document, err = command(
        "tune", SMALL, "lstm t2mb1slc3dhc4", "--budget", "0.02", "--json", "--progress"
    )
    assert (status, "1/2" in err) == (0, True)
    assert "(tuned)" in command("bench", SMALL)[1]
    listed = command("cache", "list", "--json")[1]["records"]
    assert [(r["problem"], r["solver"]) for r in listed] == [
        (r["problem"], r["method"]) for r in document["results"]
    ]
    assert listed[0]["problem"] in command("cache")[1]
    assert command("cache", "clear")[0] == 0
    assert list(cache_folder.iterdir()) == []


def test_info_prints_what_show_config_does(command, capsys):
    fc.show_config()
    shown = capsys.readouterr().out
    assert command("info") == (0, shown, "")
    facts = command("info", "--json")[1]
    assert (facts["fastconv"], facts["settings"]) == (fc.__version__, fc.get_config())
    assert facts["cpu"] in shown


def test_the_regret_benchmark_runs_and_stores_nothing(capsys, cache_folder):
    assert (
        regret.main(["-k", "mobilenet 7", "-k", "lstm small", "--budget", "0.05", "--quick", "--json"]) == 0
    )
    results = json.loads(capsys.readouterr().out)["results"]
    assert len(results) == 2
    assert all(
        result["regret"] == max(1, result["default_seconds"] / result["seconds"]) for result in results
    )
    assert not cache_folder.exists()
