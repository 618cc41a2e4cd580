"""The bars of Winograd's guards: real activations keep the transforms, and zeros cost little."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import numpy as np

import fastconv as fc
from benchmarks import ROOT
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.cases import load_cases, to_channels_last
from benchmarks.harness.checks import check_close
from fastconv import _kernels

EXAMPLES = ROOT / "docs" / "examples"
PHOTOS = ("chelsea.png", "astronaut.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")


def _is_winograd(function: Any, *args: Any, **options: Any) -> bool:
    return fc.explain(function, *args, **options).method.startswith("winograd")


def _resnet_inputs() -> dict[Any, list[np.ndarray]]:
    """Each convolution of the example's ResNet-18, with its input for each photo."""
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        example = import_module("classify_photo")
    model, run = (
        example.ResNet18(example.hub_file(example.MODEL, "model.safetensors")),
        example.Layer.__call__,
    )
    inputs: dict[Any, list[np.ndarray]] = {}

    def record(layer: Any, x: np.ndarray, *post: Any) -> Any:
        inputs.setdefault(layer, []).append(x)
        return run(layer, x, *post)

    with mock.patch.object(example.Layer, "__call__", record):
        for photo in PHOTOS:
            model(example.load_photo(example.sample_photo(photo))[None])
    return inputs


def winograd_trained(conditions: Conditions) -> Iterator[Figure]:
    """What Winograd's guards sum directly in a trained ResNet-18, on five photos. It downloads the model."""
    summed_directly = _kernels.load("winograd/forward", conditions.isa, "float32").summed_directly
    shares, lost = [], 0
    for layer, inputs in _resnet_inputs().items():
        conv = layer.conv
        if _is_winograd(conv, inputs[0]):
            before = summed_directly()
            outputs = sum(conv(x).size for x in inputs)
            shares.append(100 * (summed_directly() - before) / outputs)
        else:
            lost += _is_winograd(fc.Conv(np.full_like(conv.w, 0.1), **layer.options), inputs[0])
    yield Figure("layers on Winograd", len(shares), "")
    yield Figure("layers that their weights keep off it", lost, "", at_most=0)
    yield Figure("outputs summed directly, worst layer", max(shares), "%", at_most=1)


def winograd_zeros(conditions: Conditions) -> Iterator[Figure]:
    """Winograd's time over that of a direct solver, on dense layers whose input is half zeros."""
    for case in [case for case in load_cases(conditions.cases) if case.family == "dense"]:
        arrays = case.arrays()
        x = to_channels_last(arrays.x)
        x[:, x.shape[1] // 2 :] = 0
        auto, direct = (
            fc.Conv(arrays.w, arrays.bias, channels_last=True, method=method, **case.options)
            for method in ("auto", "direct")
        )
        if _is_winograd(auto, x):
            check_close([auto(x)], [direct(x)], "float32")
            auto_time, direct_time = conditions.times(partial(auto, x), partial(direct, x))
            yield Figure(case.name, auto_time / direct_time, "x", at_most=1)


GUARD_BARS = {"winograd-trained": winograd_trained, "winograd-zeros": winograd_zeros}
