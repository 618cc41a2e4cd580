"""Each class prepares one call, whose time and peak memory asv records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import workloads
from benchmarks.cases import Case, RnnCase, suite_case
from benchmarks.entrants import LAYOUTS, PASSES, Setup, ours


def _call(case: Case, **setup: str) -> Callable[[], Any]:
    build = ours.rnn if isinstance(case, RnnCase) else ours.conv
    return build(case, case.arrays(), Setup(**setup))[0].call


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


class Ragged(_Call):
    def prepare(self) -> Callable[[], Any]:
        case = suite_case("rnn", "gru forecast batch")
        return partial(_call(case), lengths=workloads.even_lengths(case))


class Overhead(_Call):
    param_names = ("case", "pass")
    params = (["tiny conv", "lstm vad step"], list(PASSES[:2]))

    def prepare(self, name: str, pass_name: str) -> Callable[[], Any]:
        return _call(workloads.TINY if name == "tiny conv" else suite_case("rnn", name), pass_name=pass_name)


def timeraw_import() -> tuple[str, str]:
    return "import fastconv", "import numpy"
