"""ResNet-18 and MobileNetV2 as plain data: random weights, with batch norm folded into them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness.cases import random_array

IMAGE_SHAPE = (1, 3, 224, 224)
CLASSES = 1000
# (expansion, out_channels, blocks, stride of the first)
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A square convolution, padded by half its kernel, and its activation."""

    w: np.ndarray
    bias: np.ndarray
    stride: int
    groups: int
    activation: str | None

    @property
    def padding(self) -> int:
        return self.w.shape[-1] // 2

    @property
    def options(self) -> dict[str, int]:
        return {"stride": self.stride, "padding": self.padding, "groups": self.groups}


@dataclass(frozen=True)
class Block:
    """Layers in turn; if `residual`, then the input (through any `shortcut`) is added, and `activation`."""

    layers: list[Layer]
    residual: bool = False
    shortcut: Layer | None = None
    activation: str | None = None
    pooled: bool = False  # ends with a 3x3 max pool of stride 2

    def forward(self, x: Any, operations: Any) -> Any:
        def activate(y: Any, name: str | None) -> Any:
            return getattr(operations, name)(y) if name else y

        y = x
        for layer in self.layers:
            y = activate(operations.conv(y, layer), layer.activation)
        if self.residual:
            skip = operations.conv(x, self.shortcut) if self.shortcut else x
            y = activate(operations.add(y, skip), self.activation)
        return operations.max_pool(y) if self.pooled else y


@dataclass(frozen=True)
class Network:
    """Blocks, a global average, and a linear classifier with `w` and `bias`."""

    blocks: list[Block]
    w: np.ndarray
    bias: np.ndarray

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in self.blocks for layer in (*block.layers, block.shortcut) if layer]

    def forward(self, x: Any, operations: Any) -> Any:
        """The logits, by a library's `conv`, `add`, `relu`, `relu6`, `max_pool` and `classify`."""
        for block in self.blocks:
            x = block.forward(x, operations)
        return operations.classify(x, self.w, self.bias)


def resnet18() -> Network:
    seeds = itertools.count(1)
    blocks = [Block([_layer(seeds, 3, 64, 7, stride=2, activation="relu")], pooled=True)]
    for in_channels, out_channels in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = out_channels // in_channels
        first = _layer(seeds, in_channels, out_channels, 3, stride=stride, activation="relu")
        second = _layer(seeds, out_channels, out_channels, 3)
        shortcut = _layer(seeds, in_channels, out_channels, 1, stride=2) if stride == 2 else None
        blocks.append(Block([first, second], residual=True, shortcut=shortcut, activation="relu"))
    return Network(blocks, *_weights(seeds, (CLASSES, 512)))


def mobilenet_v2() -> Network:
    seeds = itertools.count(1)
    blocks = [Block([_layer(seeds, 3, 32, 3, stride=2, activation="relu6")])]
    channels = 32
    for expansion, out_channels, count, first_stride in MOBILENET_STAGES:
        for stride in (first_stride, *[1] * (count - 1)):
            wide = channels * expansion
            layers = [_layer(seeds, channels, wide, 1, activation="relu6")] if expansion > 1 else []
            layers.append(_layer(seeds, wide, wide, 3, stride=stride, groups=wide, activation="relu6"))
            layers.append(_layer(seeds, wide, out_channels, 1))
            blocks.append(Block(layers, residual=stride == 1 and channels == out_channels))
            channels = out_channels
    blocks.append(Block([_layer(seeds, channels, 1280, 1, activation="relu6")]))
    return Network(blocks, *_weights(seeds, (CLASSES, 1280)))


NETWORKS = {"resnet18": resnet18, "mobilenet-v2": mobilenet_v2}


def _weights(seeds: Iterator[int], shape: tuple[int, ...], gain: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Weights that keep the activations' size, so that the logits still depend on the image."""
    w = random_array(shape, seed=next(seeds), scale=math.sqrt(gain / math.prod(shape[1:])))
    return w, random_array(shape[:1], seed=next(seeds), scale=0.05)


def _layer(
    seeds: Iterator[int],
    in_channels: int,
    out_channels: int,
    kernel: int,
    *,
    stride: int = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Layer:
    shape = (out_channels, in_channels // groups, kernel, kernel)
    return Layer(*_weights(seeds, shape, gain=2 if activation else 1), stride, groups, activation)
