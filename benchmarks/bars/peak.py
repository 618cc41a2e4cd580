"""The bars of the GEMM tile: direct layers as a share of the multiply-add peak, and what epilogues add."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.cases import random_array
from benchmarks.harness.checks import check_close
from fastconv import _kernels, reference

#: About three milliseconds, beside which handing the work to a thread is little.
PEAK_ROUNDS = 1_500_000


class Layer(NamedTuple):
    size: int
    in_channels: int
    out_channels: int
    kernel: int = 1
    stride: int = 1

    def __str__(self) -> str:
        return f"{self.kernel}x{self.kernel}/{self.stride} {self.size}x{self.size} {self[1]} to {self[2]}"

    def prepared(self) -> tuple[fc.Conv, np.ndarray, int]:
        """The layer with a bias, its input, and its operations. Its result is checked."""
        shape = self.out_channels, self.in_channels, self.kernel, self.kernel
        w, bias = (
            random_array(shape, seed=1, scale=np.prod(shape[1:]) ** -0.5),
            random_array(shape[:1], seed=2),
        )
        x = random_array((1, self.size, self.size, self.in_channels), seed=0)
        options = {"stride": self.stride, "padding": self.kernel // 2, "channels_last": True}
        layer = fc.Conv(w, bias, method="direct", **options)
        check_close([y := layer(x)], [reference.conv(x, w, bias, **options)], "float32")
        return layer, x, 2 * y.size * w[0].size


LONG_SUMS = (
    *(
        Layer(28, 512, 128),
        Layer(14, 1024, 256),
        Layer(7, 960, 160),
        Layer(28, 128, 512),
        Layer(46, 192, 384),
    ),
    *(
        Layer(14, 256, 512, 3, 2),
        Layer(56, 64, 128, 3, 2),
        Layer(28, 256, 512, 1, 2),
        Layer(224, 3, 64, 7, 2),
    ),
)
SHORT_SUMS = (
    *(
        Layer(56, 64, 256),
        Layer(112, 16, 96),
        Layer(56, 24, 144),
        Layer(14, 64, 384),
        Layer(224, 3, 32, 3, 2),
    ),
)
EPILOGUES = (Layer(56, 48, 96), Layer(56, 64, 256), Layer(28, 96, 192), Layer(14, 384, 64))


@contextmanager
def saturating(conditions: Conditions) -> Iterator[tuple[Callable[[], object], int]]:
    """A call that keeps the multiply-add units of all workers full, and its operations."""
    saturate = partial(_kernels.load("primitives/gemm_tile", conditions.isa, "float32").saturate, PEAK_ROUNDS)
    others = min(conditions.setup.workers, os.cpu_count() or 1) - 1

    with ThreadPoolExecutor(max(1, others)) as pool:

        def call() -> None:
            started = [pool.submit(saturate) for _ in range(others)]
            saturate()
            for each in started:
                each.result()

        call()
        yield call, (1 + others) * saturate()[0]


def peak(conditions: Conditions) -> Iterator[Figure]:
    """1x1, strided and first layers with bias and relu, in per cent of the peak in the same rounds."""
    with saturating(conditions) as (saturate, operations):
        for layers, least in ((LONG_SUMS, 85), (SHORT_SUMS, 72)):
            shares = []
            for each in layers:
                layer, x, flops = each.prepared()
                seconds, peak_seconds = conditions.times(partial(layer, x, post="relu"), saturate)
                shares.append(100 * flops / seconds / (operations / peak_seconds))
                yield Figure(str(each), shares[-1], "%", at_least=least)
            if layers is LONG_SUMS:
                yield Figure("mean, with 128 terms or more", statistics.mean(shares), "%", at_least=90)


def epilogues(conditions: Conditions) -> Iterator[Figure]:
    """What a residual with relu, and each smooth activation, adds to a 1x1 layer with a bias."""
    for each in EPILOGUES:
        layer, x, _ = each.prepared()
        posts = {"residual and relu": [fc.ops.add(layer(x)), "relu"], "gelu": "gelu", "silu": "silu"}
        posts["hardswish"] = "hardswish"
        bare, *times = conditions.times(*(partial(layer, x, post=post) for post in (None, *posts.values())))
        for name, seconds, most in zip(posts, times, (5, 20, None, None), strict=True):
            yield Figure(f"{each}, {name}", 100 * (seconds / bare - 1), "%", at_most=most)


PEAK_BARS = {"peak": peak, "epilogues": epilogues}
