"""What the examples share: downloads, weight files and error reporting."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.intp]


class ExampleError(Exception):
    """A fault that the user can mend, and so is shown without a traceback."""


def run(main: Callable[[], None]) -> None:
    """Run a program, reporting bad input or a missing package in one line."""
    try:
        main()
    except ExampleError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; in the fastconv checkout, run: pip install '.[examples]'")
    except KeyboardInterrupt:
        sys.exit(130)


def int_from(least: int) -> Callable[[str], int]:
    """An argparse type for whole numbers of at least `least`."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def wheel_file(package: str, version: str, member: str) -> Path:
    """A data file from a wheel, which is downloaded once and never installed.

    Files enter the cache by renaming, so an interrupted run leaves none half written.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastconv-examples"
    folder = cache / f"{package}-{version}"
    wheel, target = folder / "package.whl", folder / Path(member).name
    if target.exists():
        return target
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not wheel.exists():
                _download_wheel(f"{package}=={version}", Path(scratch)).replace(wheel)
            with zipfile.ZipFile(wheel) as archive:
                Path(archive.extract(member, scratch)).replace(target)
    except (OSError, zipfile.BadZipFile) as error:
        raise ExampleError(
            f"cannot keep {target.name} in {folder} ({error}); delete that folder or set XDG_CACHE_HOME"
        ) from error
    return target


def _download_wheel(requirement: str, folder: Path) -> Path:
    print(f"downloading {requirement}", file=sys.stderr)
    options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder), requirement]
    pip = subprocess.run(command, capture_output=True, text=True, check=False)
    if pip.returncode:
        reason = pip.stderr.strip().rpartition("\n")[2]
        raise ExampleError(f"pip could not download {requirement}: {reason}")
    return next(folder.glob("*.whl"))


def hub_file(repository: str, name: str) -> Path:
    """A file of a Hugging Face model, from the hub's own cache if it is there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # The client's transport errors share no narrower base class.
        raise ExampleError(f"cannot download {name} of {repository} from Hugging Face: {error}") from error


class Checkpoint:
    """A safetensors file whose tensors are each taken once, so that another model's file is noticed."""

    def __init__(self, path: Path, model: str) -> None:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        self._fault = f"{path} does not hold the weights of {model}"
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError, TypeError) as error:
            raise ExampleError(f"cannot read {path} as a safetensors file: {error}") from error
        # Integer tensors are training counters.
        self._tensors = {name: array for name, array in tensors.items() if array.dtype.kind != "i"}

    def take(self, name: str, *shape: int) -> Floats:
        if name not in self._tensors:
            raise ExampleError(f"{self._fault}: it lacks {name}")
        array = self._tensors.pop(name)
        if array.shape != shape:
            raise ExampleError(f"{self._fault}: {name} has shape {array.shape}, not {shape}")
        return array.astype(np.float32)

    def check_all_taken(self) -> None:
        if self._tensors:
            raise ExampleError(f"{self._fault}: it also has {min(self._tensors)}")
