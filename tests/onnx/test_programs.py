"""Programs written for ONNX Runtime, with fastconv's session in its place; and the benchmarks' models."""

import json

import numpy as np
import pytest

pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

import fastconv as fc  # noqa: E402
from benchmarks.bars import command as bars  # noqa: E402
from benchmarks.harness.checks import check_close  # noqa: E402
from benchmarks.models import MODELS  # noqa: E402
from fastconv.interop.onnx import InferenceSession  # noqa: E402

LINES = ["The quick brown fox", "jumps over 13 lazy dogs.", "Invoice total: 1,284.50"]


@pytest.fixture
def silero():
    """Importing it sets PyTorch's thread count."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    yield pytest.importorskip("silero_vad")
    torch.set_num_threads(threads)


def picture():
    """The last line is upside down, for the classifier to turn."""
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (480, 240), "white")
    for i, text in enumerate(LINES):
        line = Image.new("RGB", (480, 80), "white")
        ImageDraw.Draw(line).text((20, 20), text, fill="black", font_size=34)
        page.paste(line.rotate(180 * (i == 2)), (0, 80 * i))
    return np.asarray(page)


def test_rapidocr_reads_the_same_text(monkeypatch):
    rapidocr = pytest.importorskip("rapidocr")
    settings = {"Det.limit_side_len": 256, "Global.log_level": "error"}
    expected = rapidocr.RapidOCR(params=settings)(picture())
    monkeypatch.setattr("rapidocr.inference_engine.onnxruntime.main.InferenceSession", InferenceSession)
    reader = rapidocr.RapidOCR(params=settings)
    result = reader(picture())
    for part in (reader.text_det, reader.text_cls, reader.text_rec):
        assert isinstance(part.session.session, InferenceSession)
    assert list(result.txts) == list(expected.txts) == LINES
    np.testing.assert_array_equal(result.boxes, expected.boxes)
    np.testing.assert_allclose(result.scores, expected.scores, atol=1e-4)


@pytest.mark.examples
@pytest.mark.filterwarnings("ignore:This model support only", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("options", "rate"),
    [({}, 16_000), ({}, 8_000), ({"opset_version": 15}, 16_000), ({"sequence": True}, 16_000)],
)
def test_silero_finds_the_same_speech(silero, monkeypatch, options, rate):
    import detect_speech
    import torch

    audio = detect_speech.load_audio(detect_speech.sample_recording())[: 16 * 16_000 : 16_000 // rate].copy()
    audio = audio if "sequence" in options else torch.from_numpy(audio)
    find = silero.get_speech_timestamps_sequence if "sequence" in options else silero.get_speech_timestamps
    theirs = silero.load_silero_vad(onnx=True, **options)
    monkeypatch.setattr(runtime, "InferenceSession", InferenceSession)
    ours = silero.load_silero_vad(onnx=True, **options)
    assert isinstance(ours.session, InferenceSession)
    spans = find(audio, ours, sampling_rate=rate)
    assert len(spans) > 1
    assert spans == find(audio, theirs, sampling_rate=rate)
    np.testing.assert_allclose(ours.audio_forward(audio, rate), theirs.audio_forward(audio, rate), atol=1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.examples] * (name == "piper")) for name in MODELS]
)
def test_each_raced_model_agrees_with_onnx_runtime_and_stays_in_the_kernels(name):
    try:
        path, feeds = MODELS[name].path(), MODELS[name].feeds()
    except ModuleNotFoundError as error:
        pytest.skip(f"needs the models extra: {error}")
    network = fc.Network.from_onnx(path)
    results = network(**feeds)
    expected = runtime.InferenceSession(path).run(None, feeds)
    check_close(
        results if isinstance(results, tuple) else [results], expected, "float32", MODELS[name].tolerance
    )
    if name != "piper":
        steps = fc.explain(network, **feeds).steps
        assert [step.op for step in steps if step.is_host and step.elements > 1000] == []


def test_the_bars_of_models_measure_the_one_that_is_named(silero, capsys):
    names = ["models", "model-memory", "model-host-steps"]
    options = ["--models", "silero-frame", "--peers", "onnxruntime", "--rounds", "1", "--time", "0.001"]
    status = bars.main([*names, *options, "--json"])
    report = json.loads(capsys.readouterr().out)
    figures = report["figures"]
    assert not report["errors"]
    assert status == any(figure["met"] is False for figure in figures)
    assert [figure["bar"] for figure in figures if figure["met"] is not None] == ["models", *names]
    assert all(figure["label"].startswith(("silero-frame", "geometric mean of 1")) for figure in figures)
