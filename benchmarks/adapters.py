"""The bars of the adapters, each against its host library."""

from __future__ import annotations

import copy
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from .cases import random_array
from .checks import check_close
from .figures import Conditions, Figure

DTYPES = ("float32", "float64")
IMAGE, VOLUME = (1000, 1000), (100, 100, 100)
WIDTHS = (5, 9, 15)
#: Once a call of SciPy's takes this long, one run of it is timed.
LONG_SECONDS = 0.1
DASK_CHUNK = 64


def _pair(name: str, *args: Any, **options: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """SciPy's call and ours."""
    import scipy.ndimage
    import scipy.signal

    from fastconv import ndimage, signal

    package, function = name.split(".")
    modules = (scipy.signal, signal) if package == "signal" else (scipy.ndimage, ndimage)
    theirs, ours = (partial(getattr(module, function), *args, **options) for module in modules)
    return theirs, ours


def _speed_up(conditions: Conditions, name: str, x: np.ndarray, argument: Any) -> float:
    theirs, ours = _pair(name, x, argument)
    start = time.perf_counter()
    expected = theirs()
    once = time.perf_counter() - start
    check_close([ours()], [expected], x.dtype.name)
    if once > LONG_SECONDS:
        return once / conditions.times(ours)[0]
    their_time, our_time = conditions.times(theirs, ours)
    return their_time / our_time


def _filter_cases(shape: tuple[int, ...], widths: tuple[int, ...] = WIDTHS) -> Iterator[tuple[str, Any, Any]]:
    for dtype, width in product(DTYPES, widths):
        x, w = random_array(shape, seed=0), random_array((width,) * len(shape), seed=1)
        yield f"{len(shape)}-D, {dtype}, {width} wide", x.astype(dtype), w.astype(dtype)


def _summary(name: str, ratios: dict[str, float], at_least: float) -> Iterator[Figure]:
    worst = min(ratios, key=ratios.__getitem__)
    yield Figure(
        f"{name}, geometric mean", statistics.geometric_mean(ratios.values()), "x", at_least=at_least
    )
    yield Figure(f"  worst: {worst}", ratios[worst], "x")


def scipy_direct(conditions: Conditions) -> Iterator[Figure]:
    """SciPy's direct filters on 1000x1000 images and 100^3 volumes, with kernels 5 to 15 wide."""
    for name in ("signal.convolve2d", "signal.correlate2d", "ndimage.convolve"):
        # On a volume, SciPy's table of offsets grows as the sixth power of the width.
        cases = [*_filter_cases(IMAGE), *(_filter_cases(VOLUME, WIDTHS[:2]) if "ndimage" in name else ())]
        yield from _summary(name, {label: _speed_up(conditions, name, x, w) for label, x, w in cases}, 20)


def scipy_fft(conditions: Conditions) -> Iterator[Figure]:
    """`signal.convolve`, where SciPy chooses the FFT, on those images and volumes."""
    cases = [*_filter_cases(IMAGE), *_filter_cases(VOLUME)]
    ratios = {label: _speed_up(conditions, "signal.convolve", x, w) for label, x, w in cases}
    yield from _summary("signal.convolve", ratios, 2)


def scipy_gaussian(conditions: Conditions) -> Iterator[Figure]:
    """`ndimage.gaussian_filter` on those images and volumes."""
    cases = [*_filter_cases(IMAGE), *_filter_cases(VOLUME)]
    name = "ndimage.gaussian_filter"
    ratios = {label: _speed_up(conditions, name, x, (len(w) - 1) / 8) for label, x, w in cases}
    yield from _summary(name, ratios, 5)


def scipy_small(conditions: Conditions) -> Iterator[Figure]:
    """The most time that an adapter adds to SciPy's, on images from 3x3 to 256x256 with a 3x3 kernel."""
    w = random_array((3, 3), seed=1).astype(np.float64)
    arguments = {
        "signal.convolve": w,
        "signal.convolve2d": w,
        "ndimage.convolve": w,
        "ndimage.convolve1d": w[0],
        "ndimage.gaussian_filter": 1.0,
    }
    for name, argument in arguments.items():
        added = []
        for side in (3, 32, 96, 160, 256):
            theirs, ours = _pair(name, random_array((side, side), seed=0).astype(np.float64), argument)
            check_close([ours()], [theirs()], "float64")
            their_time, our_time = conditions.times(theirs, ours)
            added.append(our_time - their_time)
        yield Figure(name, 1e6 * max(added), "us", at_most=20)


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


ADAPTER_BARS = {
    bar.__name__.replace("_", "-"): bar
    for bar in (scipy_direct, scipy_fft, scipy_gaussian, scipy_small, torch_training, dask_memory)
}
