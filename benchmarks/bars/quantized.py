"""ResNet-18, MobileNetV2 and a U-Net as ONNX Runtime's own tool quantizes them, and their bar."""

from __future__ import annotations

import itertools
import math
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.bars.figures import Conditions, Figure
from benchmarks.entrants import ours
from benchmarks.harness.cases import random_array
from benchmarks.harness.checks import WrongResultError
from benchmarks.harness.contest import onnx_runtime
from benchmarks.harness.timing import best_times
from benchmarks.models import MODELS, Feeds
from benchmarks.models.networks import IMAGE_SHAPE

UNET_CHANNELS = (32, 64, 128, 256)
#: Of the error of quantizing: how far fastconv's result may lie from the model's literal meaning. A sum that
#: is rounded the other way changes all that follows, so no two runtimes agree more closely.
MOST_DRIFT = 1.5


def unet() -> bytes:
    """Two 3x3 layers at each level, max pools on the way down, and 2x2 transposed layers on the way up."""
    from benchmarks.entrants.onnx_graphs import GraphBuilder

    builder, seeds = GraphBuilder(), itertools.count(1)

    def layer(operator: str, x: str, shape: tuple[int, ...], outputs: int, **attributes: Any) -> Any:
        w = random_array(shape, seed=next(seeds), scale=math.sqrt(2 * outputs / math.prod(shape)))
        bias = random_array((outputs,), seed=next(seeds), scale=0.05)
        return builder.node(operator, x, w, bias, **attributes)

    def level(x: str, inputs: int, outputs: int) -> str:
        for count in (inputs, outputs):
            x = builder.node("Relu", layer("Conv", x, (outputs, count, 3, 3), outputs, pads=[1] * 4))
        return x

    x, skips = level(builder.feed(np.zeros(IMAGE_SHAPE, np.float32)), 3, UNET_CHANNELS[0]), []
    for inputs, outputs in itertools.pairwise(UNET_CHANNELS):
        skips.append(x)
        x = level(builder.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), inputs, outputs)
    for inputs, outputs in itertools.pairwise(UNET_CHANNELS[::-1]):
        x = layer("ConvTranspose", x, (inputs, outputs, 2, 2), outputs, strides=[2, 2])
        x = level(builder.node("Concat", skips.pop(), x, axis=1), 2 * outputs, outputs)
    return builder.finish([layer("Conv", x, (2, UNET_CHANNELS[0], 1, 1), 2)]).model


def quantize(source: Path, target: Path, feeds: Feeds, **options: Any) -> Path:
    """By default in QDQ form, with uint8 activations and a scale for each output channel."""
    onnx_runtime()  # turns its telemetry off
    from onnxruntime import quantization

    samples = iter([feeds])
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, **options}
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantization.quantize_static(source, target, reader, **options)
    return target


def literal_results(path: Path, feeds: Feeds) -> list[np.ndarray]:
    """Each node as it stands. In QDQ form that is in float32, so no sum saturates."""
    runtime = onnx_runtime().onnxruntime
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def quantized_models(conditions: Conditions) -> Iterator[Figure]:
    """Quantized networks against the faster of ONNX Runtime and OpenVINO, and against their float32 forms."""
    feeds, setup, ratios = MODELS["resnet18"].feeds(), conditions.setup, []
    with tempfile.TemporaryDirectory() as folder:
        sources = {name: MODELS[name].path() for name in ("resnet18", "mobilenet-v2")}
        sources["unet"] = Path(folder, "unet.onnx")
        sources["unet"].write_bytes(unet())
        for name, source in sources.items():
            path = quantize(source, Path(folder, f"{name}-int8.onnx"), feeds)
            own, wide = (ours.model(each, feeds, setup) for each in (path, source))
            rivals = [e for peer in conditions.peers.modules.values() for e in peer.model(path, feeds, setup)]
            (literal,) = literal_results(path, feeds)
            unit = np.linalg.norm(wide.results()[0] - literal)
            drifts = [np.linalg.norm(each.results()[0] - literal) / unit for each in (own, *rivals)]
            if not drifts[0] <= MOST_DRIFT:
                raise WrongResultError(f"{name} is off by {drifts[0]:.2f} times the error of quantizing")
            seconds, of_wide, *others = best_times(
                [own, replace(wide, name="float32"), *rivals], conditions.effort
            )
            for entrant, time, drift in zip((own, *rivals), (seconds, *others), drifts, strict=True):
                yield Figure(f"{name}, {entrant.name}", 1e3 * time, "ms")
                yield Figure(f"{name}, {entrant.name}'s drift", drift, "x")
            yield Figure(f"{name}, float32 over int8", of_wide / seconds, "x", at_least=1)
            if others:
                ratios.append(min(others) / seconds)
                yield Figure(f"{name}, ratio", ratios[-1], "x", at_least=0.9)
    if ratios:
        yield Figure("geometric mean", statistics.geometric_mean(ratios), "x", at_least=1.3)
