import subprocess
import sys
import zipfile
from pathlib import Path

import _support
import numpy as np
import pytest
from _support import Checkpoint, ExampleError, wheel_file

pytestmark = pytest.mark.examples


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """The only folder that pip may look in, beside an empty cache."""
    (tmp_path / "wheels").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    return tmp_path / "wheels"


def test_a_failed_download_leaves_nothing_and_a_good_one_is_kept(wheels):
    with pytest.raises(ExampleError, match=r"pip could not download sample==1\.0"):
        wheel_file("sample", "1.0", "data/first.txt")
    assert not [path for path in wheels.parent.rglob("*") if path.is_file()]

    wheel = wheels / "sample-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(
            "sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n"
        )
        archive.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr("data/first.txt", "one")
        archive.writestr("data/second.txt", "two")
    assert wheel_file("sample", "1.0", "data/first.txt").read_text() == "one"
    wheel.unlink()
    assert wheel_file("sample", "1.0", "data/second.txt").read_text() == "two"


def test_an_unusable_cache_is_named(wheels):
    (wheels.parent / "cache").touch()
    with pytest.raises(ExampleError, match="XDG_CACHE_HOME"):
        wheel_file("sample", "1.0", "data/first.txt")


def test_another_models_weights_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.numpy").save_file({"w": np.ones(2), "more": np.ones(1)}, path)
    checkpoint = Checkpoint(path, "Net")
    with pytest.raises(ExampleError, match="weights of Net: it lacks bias"):
        checkpoint.take("bias", 2)
    with pytest.raises(ExampleError, match=r"w has shape \(2,\), not \(3,\)"):
        checkpoint.take("w", 3)
    with pytest.raises(ExampleError, match="it also has more"):
        checkpoint.check_all_taken()
    path.write_text("not weights")
    for unreadable in (path, tmp_path, tmp_path / "missing"):
        with pytest.raises(ExampleError, match="as a safetensors file"):
            Checkpoint(unreadable, "Net")


def run_program(name, *arguments, flags=()):
    program = Path(_support.__file__).with_name(f"{name}.py")
    return subprocess.run([sys.executable, *flags, program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "arguments", "needs"),
    [
        ("classify_photo", [], ["PIL", "skimage", "safetensors", "huggingface_hub"]),
        ("detect_speech", [], ["safetensors"]),
        ("train_digits", ["--epochs=1"], ["sklearn"]),
        ("train_speakers", ["--epochs=1"], []),
    ],
)
def test_programs_run_without_importing_a_framework(name, arguments, needs):
    for module in needs:
        pytest.importorskip(module)
    result = run_program(name, *arguments, flags=["-X", "importtime"])
    assert result.returncode == 0, result.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "fastconv" in imported
    assert not imported & {"torch", "onnx", "onnxruntime", "openvino", "tensorflow", "jax"}


def test_bad_input_is_one_line_and_a_failing_status(tmp_path):
    result = run_program("detect_speech", tmp_path / "missing.wav")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("error: cannot read")
