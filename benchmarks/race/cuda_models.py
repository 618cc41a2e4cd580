"""On a GPU: a tiny call of a prepared layer, and training steps under `accelerate`, against PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import cupy
import torch
from torch import Tensor, nn

import fastconv as fc
from benchmarks.bars.figures import Figure
from fastconv.interop.torch import accelerate


def seconds_in_turns(runs: Sequence[Callable[[], Any]], rounds: int = 7) -> list[float]:
    """The median time of each, from an idle device to an idle device."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, own in zip(runs, times, strict=True):
            torch.cuda.synchronize()
            start = perf_counter()
            run()
            torch.cuda.synchronize()
            own.append(perf_counter() - start)
    return [median(own[1:]) for own in times]


def _repeated(times: int, function: Callable[..., Any], *args: Any) -> None:
    for _ in range(times):
        function(*args)


def tiny_calls(calls: int = 500) -> Iterator[Figure]:
    """PyTorch's is the quicker of its module and its function, without autograd, in either format."""
    for name, groups in {"depthwise": 16, "grouped": 2}.items():
        runs = []
        for order in (torch.contiguous_format, torch.channels_last):
            module = nn.Conv2d(16, 16, 3, padding=1, groups=groups, bias=False).cuda().requires_grad_(False)
            module, x = (
                module.to(memory_format=order),
                torch.randn(1, 16, 8, 8).cuda().to(memory_format=order),
            )
            layer = fc.Conv(cupy.from_dlpack(module.weight.data), padding=1, groups=groups)
            runs += [
                (layer, cupy.from_dlpack(x)),
                (module, x),
                (torch.conv2d, x, module.weight, None, 1, 1, 1, groups),
            ]
        times = seconds_in_turns([partial(_repeated, calls, *run) for run in runs], 21)
        ours, theirs = min(times[::3]), min(times[1::3] + times[2::3])
        yield Figure(f"tiny {name} call, PyTorch", theirs / calls * 1e6, "us")
        yield Figure(
            f"tiny {name} call, prepared layer", ours / calls * 1e6, "us", at_most=theirs / calls * 1e6
        )


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width)
        self.rest = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.rest(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _normed(inputs: int, outputs: int, kernel: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _RepLKBlock(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.BatchNorm2d(width), _normed(width, width), nn.ReLU())
        self.large, self.small = (_normed(width, width, taps, width) for taps in (kernel, 5))
        self.last = nn.Sequential(nn.ReLU(), _normed(width, width))
        self.rest = nn.Sequential(
            nn.BatchNorm2d(width), _normed(width, 4 * width), nn.GELU(), _normed(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        inner = self.first(x)
        x = x + self.last(self.large(inner) + self.small(inner))
        return x + self.rest(x)


#: A network's block, and each stage's width, depth and kernel.
NETWORKS = {
    "ConvNeXt-T": (_ConvNeXtBlock, [(96, 3, 7), (192, 3, 7), (384, 9, 7), (768, 3, 7)]),
    "RepLKNet-31B": (_RepLKBlock, [(128, 2, 31), (256, 2, 29), (512, 18, 27), (1024, 2, 13)]),
}
AUTOCASTS = {"float32": False, "bfloat16 autocast": True}


def network(name: str) -> nn.Module:
    """Its stages are the original's. Plain strided layers stand for the stem and the transitions."""
    (block, stages), inputs = NETWORKS[name], 3
    layers: list[nn.Module] = []
    for width, depth, kernel in stages:
        stride = 4 if inputs == 3 else 2
        layers += [nn.Conv2d(inputs, width, stride, stride), nn.BatchNorm2d(width)]
        layers += [block(width, kernel) for _ in range(depth)]
        inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)).cuda()


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor, autocast: bool
) -> None:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, autocast):
        loss = nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()


def training_steps(batch: int) -> Iterator[Figure]:
    """On images of 224x224, with SGD. Each side has its better memory format."""
    x, labels = torch.randn(batch, 3, 224, 224, device="cuda"), torch.randint(1000, (batch,), device="cuda")
    for name in NETWORKS:
        steps, plain = [], network(name)
        for order in (torch.contiguous_format, torch.channels_last):
            for change in (lambda model: model, accelerate):
                model = change(copy.deepcopy(plain).to(memory_format=order))
                optimizer = torch.optim.SGD(model.parameters(), 1e-4)
                steps.append(partial(_step, model, optimizer, x.contiguous(memory_format=order), labels))
        for kind, autocast in AUTOCASTS.items():
            repeats = max(1, 4_000_000_000 // (batch * sum(map(Tensor.numel, plain.parameters()))))
            times = seconds_in_turns([partial(_repeated, repeats, step, autocast) for step in steps], 5)
            theirs, ours = min(times[::2]) / repeats, min(times[1::2]) / repeats
            yield Figure(f"{name} step, {kind}, PyTorch", theirs * 1e3, "ms")
            yield Figure(f"{name} step, {kind}, ratio", theirs / ours, "x", at_least=1)
