import wave

import detect_speech
import numpy as np
import pytest
from _support import ExampleError, wheel_file
from numpy.testing import assert_allclose
from scipy.io import wavfile

pytestmark = pytest.mark.examples
pytest.importorskip("safetensors")


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)


def assert_is_the_tone(path):
    samples = detect_speech.load_audio(path)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(4000, abs=1)
    assert_allclose(samples[100:3900], tone(16_000)[100:3900], atol=0.01)


def test_probabilities_agree_with_onnx_runtime():
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(wheel_file(*detect_speech.WHEEL, "silero_vad/data/silero_vad.onnx"))
    samples = detect_speech.load_audio(detect_speech.sample_recording())
    padded, state, expected = np.pad(samples, (64, 512)), np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(samples), 512):
        feeds = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16_000)}
        probability, state = session.run(None, feeds)
        expected.append(probability.item())
    model = detect_speech.SileroVad(detect_speech.default_weights())
    assert_allclose(list(model(detect_speech.split_frames(samples))), expected, rtol=0, atol=1e-4)


def test_spans_agree_with_the_recordings_annotation(capsys):
    detect_speech.main([])
    *spans, summary = capsys.readouterr().out.splitlines()
    times = np.arange(0, 30, 0.01)
    found, annotated = np.zeros((2, len(times)), bool)
    for words in map(str.split, spans):
        found |= (times >= float(words[0])) & (times < float(words[3]))
    turns = wheel_file("pyannote-audio", "4.2.0", "pyannote/audio/sample/sample.rttm")
    for start, duration in np.loadtxt(turns, usecols=(3, 4)):
        annotated |= (times >= start) & (times < start + duration)
    assert (found == annotated).mean() > 0.95
    assert summary.endswith("of speech in 30.00 s")


@pytest.mark.parametrize(
    ("rate", "channels", "dtype"),
    [
        (8000, 1, "u1"),
        (16_000, 2, "i2"),
        (44_100, 2, "i4"),
        (11_025, 1, "f4"),
        (48_000, 6, "f8"),
        (22_051, 1, "i8"),
    ],
)
def test_any_rate_channel_count_and_sample_format(tmp_path, rate, channels, dtype):
    samples, dtype = np.tile(tone(rate)[:, None], channels), np.dtype(dtype)
    if channels > 1:
        samples[:, :2] += [0.25, -0.25]
    if dtype.kind != "f":
        samples = np.rint((samples + (dtype.kind == "u")) * 2.0 ** (8 * dtype.itemsize - 1))
    wavfile.write(tmp_path / "tone.wav", rate, samples.astype(dtype))
    assert_is_the_tone(tmp_path / "tone.wav")


def test_24_bit_samples(tmp_path):
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 3, 32_000, 0, "NONE", ""))
        file.writeframes(b"".join(int(v * 2**23).to_bytes(3, "little", signed=True) for v in tone(32_000)))
    assert_is_the_tone(tmp_path / "tone.wav")


@pytest.mark.parametrize("samples", [0, 1, 8000])
def test_silence_of_any_length_has_no_speech(tmp_path, capsys, samples):
    wavfile.write(tmp_path / "silence.wav", 8000, np.zeros((samples, 2), np.int16))
    detect_speech.main([str(tmp_path / "silence.wav")])
    assert capsys.readouterr().out == f"0.00 s of speech in {samples / 8000:.2f} s\n"


def test_spans_bridge_short_pauses_and_drop_short_sounds():
    runs = [(0.4, 5), (0.9, 5), (0.1, 3), (0.4, 7), (0.1, 10), (0.9, 7), (0.1, 4), (0.9, 9)]
    probabilities = [probability for probability, frames in runs for _ in range(frames)]
    assert_allclose(list(detect_speech.speech_spans(probabilities)), np.array([[5, 20], [41, 50]]) * 0.032)


@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_a_missing_or_cut_file_is_named(tmp_path):
    path = tmp_path / "broken.wav"
    with pytest.raises(ExampleError, match=r"broken\.wav"):
        detect_speech.load_audio(path)
    wavfile.write(path, 8000, np.zeros(10, np.int16))
    whole = path.read_bytes()
    for kept in range(44):
        path.write_bytes(whole[:kept])
        with pytest.raises(ExampleError, match=r"broken\.wav"):
            detect_speech.load_audio(path)


def test_nan_samples_are_refused(tmp_path):
    wavfile.write(tmp_path / "nan.wav", 16_000, np.array([0, np.nan], np.float32))
    with pytest.raises(ExampleError, match="NaN"):
        detect_speech.load_audio(tmp_path / "nan.wav")
