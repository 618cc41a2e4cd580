"""Each class prepares one call, whose time and peak memory asv records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.bars import streams, training
from benchmarks.entrants import LAYOUTS, PASSES, Setup, ours
from benchmarks.harness import low_precision, workloads
from benchmarks.harness.cases import Case, RnnCase, suite_case
from benchmarks.models import MODELS


def _call(case: Case, **setup: str) -> Callable[[], Any]:
    build = ours.rnn if isinstance(case, RnnCase) else ours.conv
    return build(case, low_precision.arrays_of(case, setup.get("dtype", "float32")), Setup(**setup))[0].call


class _Call:
    """A subclass gives `prepare`, which takes its parameters and returns the call."""

    prepare: Callable[..., Callable[[], Any]]

    def setup(self, *params: str) -> None:
        self.call = self.prepare(*params)
        self.call()  # plans, and packs the weights

    def time_call(self, *params: str) -> None:
        self.call()

    def peakmem_call(self, *params: str) -> None:
        self.call()


class _Forward(_Call):
    family: str
    param_names = ("case", "layout")

    def prepare(self, name: str, layout: str) -> Callable[[], Any]:
        return _call(suite_case(self.family, name), layout=layout)


class Dense(_Forward):
    family = "dense"
    params = (["resnet stem 7x7/2", "resnet 3x3 28", "resnet 1x1 expand", "whisper 1d"], list(LAYOUTS))


class Depthwise(_Forward):
    family = "depthwise"
    params = (["mobilenet 56", "convnext 7x7", "rgb blur 11x11"], list(LAYOUTS))


class Grouped(_Forward):
    family = "grouped"
    params = (["resnext 4 per group", "regnet 8 per group /2"], list(LAYOUTS))


class Transposed(_Forward):
    family = "transposed"
    params = (["decoder 4x4/2", "vocoder 16/8"], list(LAYOUTS))


class PostOps(_Call):
    param_names = ("case", "post")
    params = (["dense: resnet 3x3 28", "depthwise: mobilenet 14"], ["none", "bias, add, relu"])

    def prepare(self, case: str, post: str) -> Callable[[], Any]:
        bare, fused = workloads.bare_and_fused(suite_case(*case.split(": ")))
        return bare if post == "none" else fused


class Chain(_Call):
    param_names = ("layers",)
    params = (["in turn", "chained"],)

    def prepare(self, layers: str) -> Callable[[], Any]:
        return workloads.block_call(chained=layers == "chained")


def _images(shape: tuple[int, ...], layout: str) -> np.ndarray:
    """Channels-first in shape, in either memory order."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return x if layout == "nchw" else np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def _both_ways(function: Any, *args: Any, **options: Any) -> Any:
    y, backward = fc.vjp(function, *args, **options)
    return backward(y)


class Pools(_Call):
    param_names = ("case", "layout", "pass")
    params = (["max 3x3/2", "global average"], list(LAYOUTS), ["forward", "vjp"])

    def prepare(self, case: str, layout: str, pass_name: str) -> Callable[[], Any]:
        if case == "global average":
            call = partial(fc.avg_pool, _images((8, 1280, 7, 7), layout), 7)
        else:
            call = partial(fc.max_pool, _images((1, 64, 112, 112), layout), 3, stride=2, padding=1)
        return call if pass_name == "forward" else partial(_both_ways, call.func, *call.args, **call.keywords)


class Activations(_Call):
    param_names = ("op", "pass")
    params = (["relu", "hardswish", "silu", "gelu"], ["alone", "fused", "vjp"])

    def prepare(self, name: str, pass_name: str) -> Callable[[], Any]:
        op, x = getattr(fc.ops, name)(), _images((1, 96, 56, 56), "nhwc")
        if pass_name == "fused":
            return partial(fc.Conv(np.ones((96, 1, 3, 3), "f"), padding=1, groups=96, post=op), x)
        return partial(op, x) if pass_name == "alone" else partial(_both_ways, op, x)


class Stream(_Call):
    param_names = ("dilation", "chunk")
    params = (["1", "512"], ["1", "160"])

    def prepare(self, dilation: str, length: str) -> Callable[[], Any]:
        layer = fc.Conv(np.ones((64, 64, 3), "f"), dilation=int(dilation), padding="causal")
        chunk, state = _images((1, 64, int(length)), "nchw"), None

        def call() -> None:
            nonlocal state
            _, state = layer.stream(chunk, state)

        return call


class Gradients(_Call):
    param_names = ("case",)
    params = (["dense: resnet 3x3 28", "grouped: resnext 4 per group", "depthwise: mobilenet 56"],)

    def prepare(self, case: str) -> Callable[[], Any]:
        return _call(replace(suite_case(*case.split(": ")), batch=4), pass_name="gradients")


class Recurrent(_Call):
    param_names = ("case", "pass")
    params = (
        ["lstm small stream", "lstm ocr bidirectional", "gru denoiser stream"],
        ["forward", "gradients"],
    )

    def prepare(self, name: str, pass_name: str) -> Callable[[], Any]:
        return _call(suite_case("rnn", name), pass_name=pass_name)


class LowPrecision(_Call):
    param_names = ("case", "dtype")
    params = (
        ["dense: resnet 3x3 28", "depthwise: mobilenet 56", "rnn: gru deepbench 512 b1"],
        ["int8", "float16"],
    )

    def prepare(self, case: str, dtype: str) -> Callable[[], Any]:
        return _call(suite_case(*case.split(": ")), dtype=dtype)


class Ragged(_Call):
    def prepare(self) -> Callable[[], Any]:
        case = suite_case("rnn", "gru forecast batch")
        return partial(_call(case), lengths=workloads.even_lengths(case))


class Overhead(_Call):
    param_names = ("case", "pass")
    params = (["tiny conv", "lstm vad step"], list(PASSES[:2]))

    def prepare(self, name: str, pass_name: str) -> Callable[[], Any]:
        return _call(workloads.TINY if name == "tiny conv" else suite_case("rnn", name), pass_name=pass_name)


class Models(_Call):
    """All but Piper, which is a download."""

    param_names = ("model",)
    params = ([name for name in MODELS if name != "piper"],)

    def prepare(self, name: str) -> Callable[[], Any]:
        return ours.model(MODELS[name].path(), MODELS[name].feeds(), Setup()).call


class NewSizes(_Call):
    """Calls at one width after another, for all of which the programs exist."""

    param_names = ("what",)
    params = (["layer", "ocr-recogniser"],)

    def prepare(self, what: str) -> Callable[[], Any]:
        if what == "layer":
            run, shape, widths = fc.Conv(np.ones((16, 16, 3, 3), "f"), padding=1), (1, 16, 8), range(24, 124)
        else:
            run, shape, widths = fc.Network.from_onnx(MODELS[what].path()), (1, 3, 48), range(100, 200, 10)
        inputs = [_images((*shape, width), "nchw") for width in widths]
        return lambda: [run(x).shape for x in inputs]


class Training(_Call):
    """A step of SGD on a six-layer CNN with batch norm."""

    def prepare(self) -> Callable[[], Any]:
        return training.our_step()


class StreamedNetwork(_Call):
    """A chunk through a causal codec."""

    def prepare(self) -> Callable[[], Any]:
        network = streams.network_of(streams.codec(*streams.CODECS["hop 40"]))
        chunk = _images((1, 1, 320), "nchw")
        return partial(network.stream, chunk, network.stream(chunk)[1])


class Filters(_Call):
    param_names = ("filter", "dtype")
    params = (["gaussian", "sobel", "maximum", "median", "convolve2d", "resample_poly"], ["uint8", "float32"])

    def prepare(self, name: str, dtype: str) -> Callable[[], Any]:
        image = np.random.default_rng(0).integers(0, 256, (1000, 1200)).astype(dtype)
        return {
            "gaussian": partial(fc.ndimage.gaussian_filter, image, 2),
            "sobel": partial(fc.ndimage.sobel, image),
            "maximum": partial(fc.ndimage.maximum_filter, image, 15),
            "median": partial(fc.ndimage.median_filter, image, 5),
            "convolve2d": partial(fc.signal.convolve2d, image, np.ones((7, 7), "f"), "same"),
            "resample_poly": partial(fc.signal.resample_poly, image.ravel(), 3, 2),
        }[name]


def timeraw_import() -> tuple[str, str]:
    return "import fastconv", "import numpy"
