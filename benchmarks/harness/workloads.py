"""Calls of fastconv alone, which the bars and the asv suite both measure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import fastconv as fc
from benchmarks.entrants import ours
from benchmarks.harness.cases import ConvCase, RnnCase, random_array, suite_case, to_channels_last
from benchmarks.models.networks import Block, mobilenet_v2

Call = Callable[[], np.ndarray]


def square_case(name: str, channels: int, size: int, kernel: int) -> ConvCase:
    """A dense layer on one square image, whose shape it keeps."""
    padding = ((kernel // 2, kernel // 2),) * 2
    return ConvCase(
        "dense", name, 1, channels, channels, (size,) * 2, (kernel,) * 2, (1, 1), padding, (1, 1), 1
    )


TINY = square_case("tiny", channels=4, size=4, kernel=3)
LARGE_KERNEL = square_case("33x33 on 1500x1500", channels=1, size=1500, kernel=33)
WIDE_LSTM = RnnCase("lstm 512", "lstm", steps=50, batch=1, input=512, hidden=512)
CHAIN_INPUT = (8, 16, 112, 112)


def large_kernel(method: str) -> Call:
    arrays = LARGE_KERNEL.arrays()
    return partial(fc.conv, arrays.x, arrays.w, arrays.bias, **LARGE_KERNEL.options, method=method)


def bare_and_fused(case: ConvCase) -> tuple[Call, Call]:
    """A layer with nothing after it, and with bias, a residual sum (of the case's `dy`) and relu."""
    arrays = case.arrays()
    x, skip = to_channels_last(arrays.x), to_channels_last(arrays.dy)
    bare, biased = (
        fc.Conv(arrays.w, bias, **case.options, channels_last=True) for bias in (None, arrays.bias)
    )
    return partial(bare, x), lambda: biased(x, post=[fc.ops.add(skip), "relu"])


def chain_block() -> tuple[Block, np.ndarray]:
    """MobileNetV2's 112x112 block (16 -> 96 -> 24 channels, stride 2), and a channels-first input."""
    return mobilenet_v2().blocks[2], random_array(CHAIN_INPUT, seed=0)


def block_call(chained: bool) -> Call:
    """`chain_block` on channels-last memory, as a `Chain` or as its layers in turn."""
    block, x = chain_block()
    x = to_channels_last(x)
    expand, depthwise, project = layers = [ours.prepared_layer(layer) for layer in block.layers]
    return partial(fc.Chain(layers), x) if chained else lambda: project(depthwise(expand(x)))


def long_case(steps: int) -> RnnCase:
    return replace(suite_case("rnn", "lstm small stream"), steps=steps)


def long_sequence(steps: int) -> Call:
    arrays = long_case(steps).arrays()
    layer = fc.LSTM(arrays.weights)
    return lambda: layer(arrays.x, arrays.states)[0]


def even_lengths(case: RnnCase) -> np.ndarray:
    """Lengths spread evenly from 1 to the case's steps, in no order."""
    return np.random.default_rng(0).permutation(np.linspace(1, case.steps, case.batch).round().astype(int))
