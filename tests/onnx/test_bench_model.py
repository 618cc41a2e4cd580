"""``fastconv bench model.onnx``."""

import json

import numpy as np
import pytest

from fastconv import _cli, reference

onnx = pytest.importorskip("onnx")

IMAGES = "(float[N,3,H,W] x, float[4,3,3,3] w) => (float[N,4,?,?] y) {c = Conv(x, w) y = Relu(c)}"
LOOKUP = "(float[5] table, int64[K] at, float by) => (float[K] y) {g = Gather(table, at) y = Mul(g, by)}"


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Takes a graph's text or a file's bytes, and gives the exit status and all that is printed."""
    monkeypatch.chdir(tmp_path)

    def run(graph, *arguments):
        if isinstance(graph, str):
            text = f'<ir_version: 8, opset_import: ["": 17]> g {graph}'
            graph = onnx.parser.parse_model(text).SerializeToString()
        (tmp_path / "m.onnx").write_bytes(graph)
        status = _cli.main(["bench", "m.onnx", "--time", "0.001", *arguments])
        return status, "".join(capsys.readouterr())

    return run


def test_a_model_is_checked_and_timed(bench):
    status, text = bench(IMAGES, "--input", "x=2x3x9x8", "--json")
    (result,) = json.loads(text)["results"]
    assert (status, result["correct"], result["outputs"]) == (0, True, {"y": "2x4x7x6 float32"})
    assert min(result["seconds"], result["load_seconds"], result["first_seconds"]) > 0


def test_the_profile_lists_the_steps(bench):
    status, text = bench(IMAGES, "--input", "x=1x3x9x8", "--profile", "--workers", "1")
    assert status == 0
    assert all(word in text for word in ("conv 3x3", "workers=1", "1x4x7x6 float32", "ok ("))


def test_inputs_may_be_values_files_or_left_out(bench):
    np.save("table.npy", np.arange(5, dtype="f"))
    status, text = bench(LOOKUP, "--input", "table=table.npy", "--input", "at=[4,0,2]", "--input", "by=2")
    assert status == 0
    assert all(word in text for word in ("by: scalar float32", "y: 3 float32"))
    assert "y: 1 float32" in bench(LOOKUP)[1]


@pytest.mark.parametrize("change", [0.1, np.nan])
def test_a_wrong_result_fails(bench, monkeypatch, change):
    run = reference.run_onnx
    monkeypatch.setattr(reference, "run_onnx", lambda *args: [y + np.float32(change) for y in run(*args)])
    status, text = bench(IMAGES, "--input", "x=1x3x9x8")
    assert (status, "WRONG" in text) == (1, True)


def test_what_the_reference_lacks_is_named_and_still_timed(bench):
    status, text = bench("(float[N,M] x) => (float[N,M] y) {y = Sin(x)}", "--input", "2x2")
    assert (status, "skipped: the reference lacks the operator Sin" in text) == (0, True)


@pytest.mark.parametrize(
    ("graph", "arguments", "message"),
    [
        (b"", "", "m.onnx"),
        (b"some text", "", "not an ONNX model"),
        (IMAGES, "", "--input x=?x3x?x?"),
        (IMAGES, "--input z=1x3x9x9", "the inputs are ['x', 'w']"),
        (IMAGES, "--input 1x3x9x9", "the inputs are ['x', 'w']"),
        (IMAGES, "--input x=1x3x9x9 --input x=1x3x8x8", "twice"),
        (IMAGES, "--input x=1,3,9,9", "must be a shape"),
        (IMAGES, "--input x=1x3x-9x9", "must be a shape"),
        (IMAGES, "--input x=none.npy", "none.npy"),
        (IMAGES, "--input x=3x9x9", "'x'"),
        (IMAGES, "--input x=1x5x9x9", "cannot run on these inputs"),
        (IMAGES, "--input x=1x3x99999x99999", "too large"),
        (IMAGES, "--dtype float64", "one ONNX model"),
        (IMAGES, "mb1ic1iw4oc1kw1", "one ONNX model"),
        (LOOKUP, "--input at=[0.5]", "values of int64"),
        (LOOKUP, "--input at=[7]", "cannot run on these inputs"),
    ],
)
def test_bad_input_gets_one_clear_line(bench, graph, arguments, message):
    status, text = bench(graph, *arguments.split())
    assert (status, text.count("\n")) == (2, 1)
    assert message in text


def test_a_missing_file_is_named(capsys):
    assert _cli.main(["bench", "missing.onnx"]) == 2
    assert "missing.onnx" in capsys.readouterr().err
