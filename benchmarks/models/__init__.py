"""The models that are raced: each is an ONNX file, and inputs of a size that its users give it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import ClassVar

import numpy as np

from benchmarks.harness.cases import random_array
from benchmarks.models.networks import IMAGE_SHAPE, NETWORKS

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    family: ClassVar[str] = "model"

    name: str
    path: Callable[[], Path]
    feeds: Callable[[], Feeds]
    #: Of the largest element, where float32's usual one does not hold even between the peers.
    tolerance: float | None = None


def image(*shape: int, name: str = "x") -> Feeds:
    return {name: random_array(shape, seed=0, scale=0.5)}


def page(height: int, width: int) -> Feeds:
    """Lines of black text on white. On noise the detector's whole result is zero, which checks nothing."""
    from PIL import Image, ImageDraw

    picture = Image.new("L", (width, height), 255)
    lines = "\n".join(["Pack my box with five dozen liquor jugs. " * 3] * (height // 40))
    ImageDraw.Draw(picture).multiline_text((8, 8), lines, fill=0, font_size=22, spacing=20)
    return {"x": np.tile(np.asarray(picture, np.float32) / 127.5 - 1, (1, 3, 1, 1))}


def text_line(width: int) -> Feeds:
    return page(48, width)


def _speech_frame() -> Feeds:
    state = random_array((2, 1, 128), seed=1, scale=0.1)
    return {"input": random_array((1, 576), seed=0, scale=0.1), "state": state, "sr": np.array(16_000)}


def _speech_frames() -> Feeds:
    """Sixteen seconds, the block that Silero's own wrapper takes."""
    h, c = random_array((2, 1, 1, 128), seed=1, scale=0.1)
    return {"input": random_array((512, 576), seed=0, scale=0.1), "h": h, "c": c}


def _phonemes() -> Feeds:
    """A short sentence. The two scales of the noise are 0, so that every runtime says the same."""
    ids = np.zeros((1, 61), np.int64)  # every other id is the padding
    ids[0, 1::2] = np.random.default_rng(0).integers(14, 39, 30)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fastconv-models-")


@cache
def _built(name: str) -> Path:
    from benchmarks.entrants.onnx_graphs import network_graph

    path = Path(_folder().name) / f"{name}.onnx"
    path.write_bytes(network_graph(NETWORKS[name](), np.zeros(IMAGE_SHAPE, np.float32)).model)
    return path


def _packaged(package: str, member: str) -> Path:
    """Found without importing the package, since Silero's changes PyTorch's thread count."""
    return Path(metadata.distribution(package).locate_file(member))


def _piper() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(
        hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    )


def _ocr(name: str) -> Callable[[], Path]:
    return partial(_packaged, "rapidocr", f"rapidocr/models/{name}.onnx")


def _silero(name: str) -> Callable[[], Path]:
    return partial(_packaged, "silero-vad", f"silero_vad/data/{name}.onnx")


MODELS = {
    model.name: model
    for model in (
        *(
            Model(name, partial(_built, name), partial(image, *IMAGE_SHAPE, name="input0"))
            for name in NETWORKS
        ),
        Model("ocr-detector", _ocr("PP-OCRv6_det_small"), partial(page, 736, 736)),
        Model("ocr-recogniser", _ocr("PP-OCRv6_rec_small"), partial(text_line, 320)),
        Model("ocr-classifier", _ocr("ch_ppocr_mobile_v2.0_cls_mobile"), partial(image, 6, 3, 48, 192)),
        Model("silero-frame", _silero("silero_vad"), _speech_frame),
        Model("silero-sequence", _silero("silero_vad_16k_sequence"), _speech_frames),
        Model("piper", _piper, _phonemes, tolerance=5e-4),
    )
}
