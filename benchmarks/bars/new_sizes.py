"""Prepared layers on inputs whose width keeps changing, as in text recognition and speech."""

from __future__ import annotations

import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.cases import random_array
from benchmarks.harness.checks import check_close
from benchmarks.harness.timing import PAUSE, pinned_threads

WIDTHS = range(24, 1024)
#: Input channels, the weights' shape, the height, and the options.
LAYERS: dict[str, tuple[int, tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "1-D, 3 taps": (16, (16, 16, 3), (), {"padding": 1}),
    "1x1": (16, (32, 16, 1, 1), (4,), {}),
    "3x3": (16, (16, 16, 3, 3), (6,), {"padding": 1}),
    "3x3 stride 2": (3, (8, 3, 3, 3), (16,), {"padding": 1, "stride": 2}),
    "depthwise": (32, (32, 1, 3, 3), (4,), {"padding": 1, "groups": 32}),
}


def _workloads() -> Iterator[tuple[str, np.ndarray, dict[str, Any], list[np.ndarray]]]:
    """All inputs of a layer start at one address, so that each finds its memory in cache."""
    for name, (channels, w_shape, height, options) in LAYERS.items():
        memory = random_array((channels * max(height, default=1), WIDTHS.stop), seed=0).ravel()
        shapes = [(1, channels, *height, width) for width in random.Random(0).sample(WIDTHS, len(WIDTHS))]
        inputs = [memory[: np.prod(shape)].reshape(shape) for shape in shapes]
        yield name, random_array(w_shape, seed=1), options, inputs


def each_time(call: Callable[[Any], object], inputs: Sequence[Any], repeats: int) -> np.ndarray:
    """Seconds, by input and by the number of calls that it has had just before."""
    seconds = np.empty((len(inputs), repeats))
    time.sleep(PAUSE)
    with pinned_threads():
        for i, x in enumerate(inputs):
            for repeat in range(repeats):
                start = time.perf_counter()
                call(x)
                seconds[i, repeat] = time.perf_counter() - start
    return seconds


def new_sizes(conditions: Conditions) -> Iterator[Figure]:
    """A size that a layer has not seen, in a class that it has; and a cycle through 1,000 sizes."""
    for name, w, options, inputs in _workloads():
        layer = fc.Conv(w, **options)
        for x in inputs[::3]:
            layer(x)
        first, _, again = each_time(layer, [x for i, x in enumerate(inputs) if i % 3], 3).T
        yield Figure(f"{name}, added by a new size", 1e6 * statistics.median(first - again), "us", at_most=5)
        rounds = range(conditions.effort.rounds)
        cycled = np.min([each_time(layer, inputs, 1)[:, 0] for _ in rounds], axis=0)
        repeated = np.min([each_time(layer, inputs, 3)[:, 2] for _ in rounds], axis=0)
        yield Figure(f"{name}, cycled over repeated", cycled.sum() / repeated.sum(), "x", at_most=1.3)
        tracemalloc.start()
        each_time(layer, inputs, 1)
        yield Figure(f"{name}, kept by one more cycle", tracemalloc.get_traced_memory()[0] / 1e3, "kB")
        tracemalloc.stop()


def new_widths(conditions: Conditions) -> Iterator[Figure]:
    """PyTorch's time over ours for 1,000 widths, each seen once. Ours includes all planning and packing."""
    import torch

    torch.set_num_threads(conditions.setup.workers)
    for name, w, options, inputs in _workloads():
        function = torch.nn.functional.conv1d if w.ndim == 3 else torch.nn.functional.conv2d
        theirs, ours = partial(function, weight=torch.from_numpy(w), **options), fc.Conv(w, **options)
        tensors = [torch.from_numpy(x) for x in inputs]
        with torch.inference_mode():
            check_close([theirs(tensors[0]).numpy()], [ours(inputs[0])], "float32")
            ratio = each_time(theirs, tensors[1:], 1).sum() / each_time(ours, inputs[1:], 1).sum()
        yield Figure(name, ratio, "x", at_least=2)


SIZE_BARS = {"new-sizes": new_sizes, "new-widths": new_widths}
