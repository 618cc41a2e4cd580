"""The bar of training without a framework: a step of SGD on a six-layer CNN with batch norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.bars.pytorch import FORMATS, MOST_GRADIENT_ERROR
from benchmarks.harness.cases import random_array
from benchmarks.harness.checks import WrongResultError
from benchmarks.harness.memory import resident_bytes

#: Two 3x3 layers to a stage, and then a 2x2 max pool. The images are CIFAR-10's size.
CHANNELS, IMAGES, CLASSES = (3, 32, 32, 64, 64, 128, 128), (64, 3, 32, 32), 10
RATE = 1e-3
Step = Callable[[], list[np.ndarray]]


def _start(dtype: str) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray, np.ndarray]:
    """The parameters, the running statistics, the images and their labels."""
    params, running = [], []
    for seed, (inputs, outputs) in enumerate(pairwise(CHANNELS)):
        w = random_array((outputs, inputs, 3, 3), seed=seed, scale=math.sqrt(2 / (9 * inputs)))
        params += [w, np.ones(outputs), np.zeros(outputs)]
        running += [np.zeros(outputs), np.ones(outputs)]
    params += [random_array((CLASSES, CHANNELS[-1]), seed=9, scale=0.1), np.zeros(CLASSES)]
    params, running = ([own.astype(dtype) for own in arrays] for arrays in (params, running))
    return params, running, random_array(IMAGES, seed=10).astype(dtype), np.arange(IMAGES[0]) % CLASSES


def _loss(params: Any, running: Any, x: Any, targets: Any) -> Any:
    for i in range(len(CHANNELS) - 1):
        w, weight, bias = params[3 * i : 3 * i + 3]
        x = fc.conv(x, w, padding=1)
        x = fc.batch_norm(x, *running[2 * i : 2 * i + 2], weight, bias, training=True, post="relu")
        x = fc.max_pool(x, 2) if i % 2 else x
    return -(fc.log_softmax(fc.linear(x.mean((2, 3)), *params[-2:])) * targets).sum() / len(x)


def our_step() -> Step:
    params, running, x, labels = _start("float32")
    network, targets = fc.Network(_loss), np.eye(CLASSES, dtype="f")[labels]

    def step() -> list[np.ndarray]:
        _, backward = fc.vjp(network, params, running, x, targets)
        gradients = backward(needs=(True, False, False, False))[0]
        for w, dw in zip(params, gradients, strict=True):
            w -= RATE * dw
        return gradients

    return step


def pytorchs_step(order: str, workers: int, dtype: str = "float32") -> Step:
    import torch
    import torch.nn.functional as F

    def tensor(array: np.ndarray) -> Any:
        own = torch.from_numpy(array)
        return own.contiguous(memory_format=getattr(torch, FORMATS[order])) if own.ndim == 4 else own

    torch.set_num_threads(workers)
    params, running, x, labels = _start(dtype)
    params, running = [tensor(w).requires_grad_() for w in params], [*map(tensor, running)]
    x, labels, optimizer = tensor(x), tensor(labels), torch.optim.SGD(params, lr=RATE)

    def step() -> list[np.ndarray]:
        optimizer.zero_grad()
        y = x
        for i in range(len(CHANNELS) - 1):
            w, weight, bias = params[3 * i : 3 * i + 3]
            y = F.batch_norm(
                F.conv2d(y, w, padding=1), *running[2 * i : 2 * i + 2], weight, bias, True
            ).relu_()
            y = F.max_pool2d(y, 2) if i % 2 else y
        F.cross_entropy(F.linear(y.mean((2, 3)), *params[-2:]), labels).backward()
        optimizer.step()
        return [w.grad.numpy() for w in params]

    return step


def training(conditions: Conditions) -> Iterator[Figure]:
    """A training step of a six-layer CNN in NumPy and `Network`, against PyTorch in its better format."""
    conditions.peers  # noqa: B018  (they read the instruction set as they load)
    workers = conditions.setup.workers
    makers = [our_step, *(partial(pytorchs_step, order, workers) for order in FORMATS)]
    steps = [make() for make in makers]
    exact, ours, *theirs = (
        np.concatenate([own.ravel() for own in step()])
        for step in (pytorchs_step("NCHW", workers, "float64"), *steps)
    )
    error, rival = (np.linalg.norm(found - exact) / np.linalg.norm(exact) for found in (ours, theirs[0]))
    if not error <= max(MOST_GRADIENT_ERROR * rival, 1e-5):
        raise WrongResultError(
            f"the gradients are off by {error:.3g} of their norm, and PyTorch's by {rival:.3g}"
        )
    yield Figure("error of the gradients, per million", 1e6 * error, "")
    yield Figure("PyTorch's", 1e6 * rival, "")
    seconds, *others = conditions.times(*steps)
    yield Figure("fastconv", 1e3 * seconds, "ms")
    yield Figure("ratio", min(others) / seconds, "x", at_least=2)
    peak, *peaks = (resident_bytes(make, 4) for make in makers)
    yield Figure("peak memory that the steps add", peak / 1e6, "MB")
    yield Figure("over PyTorch's", peak / min(peaks), "x", at_most=1)
