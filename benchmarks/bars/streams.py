"""A causal codec on chunks of random length, against PyTorch with buffers kept by hand."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.cases import random_array
from benchmarks.harness.checks import check_close
from benchmarks.harness.timing import PAUSE

SHORTEST, LONGEST, CHUNKS = 160, 480, 1000
#: The stages' strides, the first stage's channels, and the stages that have a residual layer.
CODECS = {"hop 40": ((2, 4, 5), 16, (0, 1, 2)), "hop 320": ((2, 4, 5, 8), 16, (1, 2))}
Advance = Callable[[Any, Any], tuple[Any, Any]]


class Layer(NamedTuple):
    """Each is causal, and followed by an ELU. A residual one then adds its input."""

    w: np.ndarray
    bias: np.ndarray
    stride: int = 1
    dilation: int = 1
    is_transposed: bool = False
    is_residual: bool = False


def codec(strides: Sequence[int], channels: int, residual: Sequence[int]) -> list[Layer]:
    """As SoundStream: each stage doubles the channels, and the decoder mirrors the encoder."""

    def layer(outputs: int, inputs: int, kernel: int, **options: Any) -> Layer:
        w = (
            random_array((outputs, inputs, kernel), seed=outputs + kernel)
            / np.float32(inputs * kernel) ** 0.5
        )
        return Layer(
            w, random_array((inputs if options.get("is_transposed") else outputs,), seed=1), **options
        )

    encoder, decoder = [layer(channels, 1, 7)], [layer(1, channels, 7)]
    for i, stride in enumerate(strides):
        width = channels << i
        if i in residual:
            encoder.append(layer(width, width, 3, dilation=3, is_residual=True))
            decoder.append(layer(width, width, 3, is_residual=True))
        encoder.append(layer(2 * width, width, 2 * stride, stride=stride))
        decoder.append(layer(2 * width, width, 2 * stride, stride=stride, is_transposed=True))
    return encoder + decoder[::-1]


def network_of(layers: Sequence[Layer]) -> fc.Network:
    kinds = [fc.ConvTranspose if own.is_transposed else fc.Conv for own in layers]
    prepared = [
        kind(own.w, own.bias, stride=own.stride, dilation=own.dilation, padding="causal", post="elu")
        for kind, own in zip(kinds, layers, strict=True)
    ]

    def function(x: Any) -> Any:
        for layer, own in zip(prepared, layers, strict=True):
            x = layer(x) + x if own.is_residual else layer(x)
        return x

    return fc.Network(function)


def by_hand(layers: Sequence[Layer]) -> Advance:
    """Each layer keeps the input cells that its later outputs read."""
    import torch
    from torch.nn import functional

    weights = [(torch.from_numpy(own.w), torch.from_numpy(own.bias)) for own in layers]
    spans = [(own.w.shape[2] - 1) * own.dilation + 1 for own in layers]
    start = [
        torch.zeros(1, len(own.w), 1) if own.is_transposed else torch.zeros(1, own.w.shape[1], span - 1)
        for own, span in zip(layers, spans, strict=True)
    ]

    def advance(x: Any, state: Any) -> tuple[Any, Any]:
        state = list(state or start)
        for i, (own, (w, bias), span) in enumerate(zip(layers, weights, spans, strict=True)):
            cells = torch.cat([state[i], x], 2)
            if own.is_transposed:
                state[i] = cells[..., -1:]
                y = functional.conv_transpose1d(cells, w, bias, own.stride, own.stride)
            else:
                count = max(0, (cells.shape[2] - span) // own.stride + 1)
                state[i] = cells[..., count * own.stride :]
                if not count:
                    return x.new_empty(1, 1, 0), state
                y = functional.conv1d(cells, w, bias, own.stride, 0, own.dilation)
            x = functional.elu_(y).add_(x) if own.is_residual else functional.elu_(y)
        return x, state

    return advance


def _run(advance: Advance, chunks: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The result, and each chunk's seconds."""
    state, pieces, moments = None, [], [time.perf_counter()]
    for chunk in chunks:
        piece, state = advance(chunk, state)
        pieces.append(piece)
        moments.append(time.perf_counter())
    return np.concatenate(pieces, 2), np.diff(moments)


def _chunks(seed: int) -> list[np.ndarray]:
    ends = np.cumsum([0, *np.random.default_rng(seed).integers(SHORTEST, LONGEST + 1, CHUNKS)])
    signal = random_array((1, 1, ends[-1]), seed=seed)
    return [signal[..., start:end].copy() for start, end in pairwise(ends)]


def stream_codec(conditions: Conditions) -> Iterator[Figure]:
    """14 causal layers on chunks of 160 to 480 samples. Each round has new lengths; the first warms up."""
    import torch

    torch.set_num_threads(conditions.setup.workers)
    for name, sizes in CODECS.items():
        layers = codec(*sizes)
        net, theirs, chunks = network_of(layers), by_hand(layers), _chunks(0)
        with torch.inference_mode():
            (y, cold), (expected, _) = (
                _run(net.stream, chunks),
                _run(theirs, [*map(torch.from_numpy, chunks)]),
            )
            check_close([expected], [y], "float32")
            rounds = []
            # The threads are not pinned: one that cannot leave a busy CPU waits there for milliseconds.
            for seed in range(1, 1 + conditions.effort.rounds):
                chunks, times = _chunks(seed), []
                for advance, own in (net.stream, chunks), (theirs, [*map(torch.from_numpy, chunks)]):
                    time.sleep(PAUSE)
                    times.append(_run(advance, own)[1])
                rounds.append(times)
        ours, peer = np.moveaxis(rounds, 1, 0)
        yield Figure(f"{name}, median chunk", 1e6 * np.median(ours), "us")
        yield Figure(
            f"{name}, PyTorch's time over ours", np.median(peer.sum(1) / ours.sum(1)), "x", at_least=4
        )
        tails = np.percentile(ours, 99, axis=1) / np.median(ours, axis=1)
        yield Figure(f"{name}, 99th percentile over median", np.median(tails), "x", at_most=2)
        yield Figure(f"{name}, the same in the first round", np.percentile(cold, 99) / np.median(cold), "x")
        yield Figure(f"{name}, the first chunk", 1e3 * cold[0], "ms")


STREAM_BARS = {"stream-codec": stream_codec}
