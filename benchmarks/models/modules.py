"""ResNet-18, MobileNetV2, a U-Net, a CRNN and a BiLSTM tagger, written as PyTorch's users write them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.bars.quantized import UNET_CHANNELS
from benchmarks.models.networks import CLASSES, IMAGE_SHAPE, MOBILENET_STAGES

WORDS = 10_000


def unit(
    inputs: int,
    outputs: int,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] | None = nn.ReLU,
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([activation(inplace=True)] if activation else []))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(unit(inputs, outputs, 3, stride), unit(outputs, outputs, activation=None))
        self.shortcut = unit(inputs, outputs, 1, stride, activation=None) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.path(x)
        y += self.shortcut(x)
        return y.relu_()


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide, self.is_residual = inputs * expansion, stride == 1 and inputs == outputs
        self.path = nn.Sequential(
            *([unit(inputs, wide, 1, activation=nn.ReLU6)] if expansion > 1 else []),
            unit(wide, wide, 3, stride, wide, nn.ReLU6),
            unit(wide, outputs, 1, activation=None),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(x) if self.is_residual else self.path(x)


def resnet18() -> nn.Module:
    blocks = [BasicBlock(*pair) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *blocks, *head)


def mobilenet_v2() -> nn.Module:
    layers, channels = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, outputs, count, first_stride in MOBILENET_STAGES:
        for stride in (first_stride, *[1] * (count - 1)):
            layers.append(InvertedResidual(channels, outputs, stride, expansion))
            channels = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, CLASSES)
    return nn.Sequential(*layers, unit(channels, 1280, 1, activation=nn.ReLU6), *head)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        rising = list(pairwise(UNET_CHANNELS[::-1]))
        self.down = nn.ModuleList(self.level(*pair) for pair in pairwise((3, *UNET_CHANNELS)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in rising)
        self.merge = nn.ModuleList(self.level(*pair) for pair in rising)
        self.head = nn.Conv2d(UNET_CHANNELS[0], 2, 1)

    @staticmethod
    def level(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(unit(inputs, outputs), unit(outputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.down[0](x), []
        for level in self.down[1:]:
            skips.append(x)
            x = level(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class CRNN(nn.Module):
    """The text recogniser of Shi, Bai and Yao: seven convolutions, and two bidirectional LSTM layers."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(unit(1, 64), nn.MaxPool2d(2), unit(64, 128), nn.MaxPool2d(2)),
            *(unit(128, 256), unit(256, 256), nn.MaxPool2d((2, 1))),
            *(unit(256, 512), unit(512, 512), nn.MaxPool2d((2, 1))),
            *(nn.Conv2d(512, 512, 2), nn.ReLU()),
        )
        self.lstm, self.head = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 37)

    def forward(self, x: Tensor) -> Tensor:
        columns = self.features(x).squeeze(2).permute(2, 0, 1)
        y, _ = self.lstm(columns)
        return self.head(y).log_softmax(2)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(words))[0])


class Recipe(NamedTuple):
    make: Callable[[], nn.Module]
    #: Of the input, in inference and in training.
    shapes: tuple[tuple[int, ...], tuple[int, ...]]

    def build(self, is_training: bool, memory_format: torch.memory_format) -> tuple[nn.Module, Tensor]:
        """The model and an input. Its batch norms have that input's statistics, so no signal dies out."""
        torch.manual_seed(0)
        model, shape = self.make(), self.shapes[is_training]
        if len(shape) == 2:
            return model.train(is_training), torch.randint(WORDS, shape)
        torch.optim.swa_utils.update_bn([x := torch.randn(shape)], model)
        return model.train(is_training).to(memory_format=memory_format), x.to(memory_format=memory_format)


RECIPES = {
    "resnet18": Recipe(resnet18, (IMAGE_SHAPE, (8, 3, 128, 128))),
    "mobilenet-v2": Recipe(mobilenet_v2, (IMAGE_SHAPE, (8, 3, 128, 128))),
    "unet": Recipe(UNet, (IMAGE_SHAPE, (4, 3, 96, 96))),
    "crnn": Recipe(CRNN, ((1, 1, 32, 256), (8, 1, 32, 100))),
    "tagger": Recipe(Tagger, ((32, 50), (32, 50))),
}
