"""The bars of the PyTorch and Dask adapters."""

from __future__ import annotations

import copy
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.checks import check_close

DASK_CHUNK = 64


def _convnext_block(pointwise: str) -> Any:
    """ConvNeXt's block, whose pointwise layers are written either as `Linear` or as 1x1 `Conv2d`."""
    from torch import nn

    class Block(nn.Module):
        def __init__(self, channels: int) -> None:
            super().__init__()
            layer = nn.Linear if pointwise == "Linear" else partial(nn.Conv2d, kernel_size=1)
            self.depthwise = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
            self.norm = nn.LayerNorm(channels)
            self.mix = nn.Sequential(layer(channels, 4 * channels), nn.GELU(), layer(4 * channels, channels))

        def forward(self, x: Any) -> Any:
            y = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
            if pointwise == "Linear":
                return x + self.mix(y).permute(0, 3, 1, 2)
            return x + self.mix(y.permute(0, 3, 1, 2))

    return Block(96)


def _training_step(model: Any, x: Any) -> Callable[[], list[np.ndarray]]:
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> list[np.ndarray]:
        optimizer.zero_grad()
        x.grad = None
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).square().mean().backward()
        optimizer.step()
        return [tensor.grad.numpy() for tensor in (x, *model.parameters())]

    return step


def torch_training(conditions: Conditions) -> Iterator[Figure]:
    """An accelerated training step: a ConvNeXt block (8x96x56x56), and a 2-layer GRU (100x64x128)."""
    import torch

    from fastconv.interop.torch import accelerate

    torch.set_num_threads(conditions.setup.workers)
    torch.manual_seed(0)
    cases = {"GRU": (torch.nn.GRU(128, 128, 2), torch.randn(100, 64, 128))}
    orders = {"NCHW": torch.contiguous_format, "channels last": torch.channels_last}
    for pointwise, (order, memory) in product(("Linear", "Conv2d"), orders.items()):
        pair = (_convnext_block(pointwise), torch.randn(8, 96, 56, 56))
        cases[f"ConvNeXt with {pointwise}, {order}"] = tuple(part.to(memory_format=memory) for part in pair)
    for label, (model, x) in cases.items():
        plain, fast = (
            _training_step(each, x.requires_grad_()) for each in (model, accelerate(copy.deepcopy(model)))
        )
        check_close(fast(), plain(), "float32")
        plain_time, fast_time = conditions.times(plain, fast)
        yield Figure(label, plain_time / fast_time, "x", at_least=1.5)
        yield Figure("  accelerated", 1e3 * fast_time, "ms")


def _dask_peak(name: str, shape: tuple[int, ...]) -> float:
    """Peak megabytes of one pass over a volume that is made and summed chunk by chunk."""
    import dask.array as da
    from dask.callbacks import Callback

    from fastconv.interop import dask as lazy

    x = da.random.default_rng(0).random((1, *shape), np.float32, chunks=DASK_CHUNK)
    w = np.ones((1, 1, 3, 3, 3), np.float32)
    arguments = {
        "conv": (x, w),
        "conv_backward_data": (x, w, x.shape),
        "conv_backward_weights": (x, x + 1, w.shape),
    }
    result = getattr(lazy, name)(*arguments[name], padding="same")
    total = result[0].sum() if isinstance(result, tuple) else result.sum()
    with Callback(start_state=lambda *_: tracemalloc.start()):  # once the graph is built
        total.compute(scheduler="threads", num_workers=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def dask_memory(conditions: Conditions) -> Iterator[Figure]:
    """Peak memory on a 512x128x128 volume in chunks of 64^3 (1 MB), and on one ten times as deep."""
    for name in ("conv", "conv_backward_data", "conv_backward_weights"):
        small, large = (_dask_peak(name, (depth, 128, 128)) for depth in (512, 5120))
        yield Figure(f"{name}, 34 MB", small, "MB")
        yield Figure(f"{name}, 336 MB", large, "MB", at_most=2 * small)


ADAPTER_BARS = {bar.__name__.replace("_", "-"): bar for bar in (torch_training, dask_memory)}
