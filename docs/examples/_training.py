"""What the training examples share: the loss, the optimiser and the loop over epochs."""

import argparse
import math
import sys
import time
from collections.abc import Callable

import numpy as np
from _support import Floats, Integers, int_from
from scipy.special import log_softmax

Parameters = dict[str, Floats]
Backward = Callable[[Floats], Parameters]


def parse_options(description: str, epochs: int, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--epochs", type=int_from(1), default=epochs, help=f"passes (default: {epochs})")
    parser.add_argument("--seed", type=int_from(0), default=0, help="for weights and batches (default: 0)")
    return parser.parse_args(arguments)


def cross_entropy(logits: Floats, labels: Integers, smoothing: float = 0.1) -> tuple[float, Floats]:
    """The mean loss against smoothed labels, and its gradient."""
    batch, classes = logits.shape
    targets = np.full_like(logits, smoothing / classes)
    targets[np.arange(batch), labels] += 1 - smoothing
    logs = log_softmax(logits, axis=1)
    return -float((targets * logs).sum()) / batch, (np.exp(logs) - targets) / batch


class Adam:
    """Kingma and Ba's optimiser. It updates the parameters in place."""

    MEAN_DECAY, SQUARE_DECAY = 0.9, 0.999

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.steps = parameters, 0
        self.means = {name: np.zeros_like(array) for name, array in parameters.items()}
        self.squares = {name: np.zeros_like(array) for name, array in parameters.items()}

    def step(self, gradients: Parameters, rate: float) -> None:
        self.steps += 1
        rate *= math.sqrt(1 - self.SQUARE_DECAY**self.steps) / (1 - self.MEAN_DECAY**self.steps)
        for name, gradient in gradients.items():
            mean, square = self.means[name], self.squares[name]
            mean += (1 - self.MEAN_DECAY) * (gradient - mean)
            square += (1 - self.SQUARE_DECAY) * (gradient * gradient - square)
            self.parameters[name] -= rate * mean / (np.sqrt(square) + 1e-8)


def fit(
    parameters: Parameters,
    forward: Callable[[Integers], tuple[Floats, Backward]],
    labels: Integers,
    rng: np.random.Generator,
    *,
    epochs: int,
    rate: float,
    batch: int = 32,
) -> None:
    """Train a classifier, with a learning rate that falls to zero along half a cosine.

    `forward` takes the indices of a batch, and returns its logits and the function from their gradient to
    the parameters' gradients.
    """
    optimiser, batches, started = Adam(parameters), math.ceil(len(labels) / batch), time.perf_counter()
    for epoch in range(1, epochs + 1):
        total = 0.0
        for rows in np.array_split(rng.permutation(len(labels)), batches):
            logits, backward = forward(rows)
            loss, dlogits = cross_entropy(logits, labels[rows])
            progress = optimiser.steps / (epochs * batches)
            optimiser.step(backward(dlogits), rate * (1 + math.cos(math.pi * progress)) / 2)
            total += loss
        line = f"epoch {epoch:2d}/{epochs}  loss {total / batches:.4f}  {time.perf_counter() - started:.1f} s"
        print(line, end="\r" if sys.stdout.isatty() and epoch < epochs else "\n", flush=True)


def report(logits: Floats, labels: Integers) -> None:
    right = int((logits.argmax(axis=1) == labels).sum())
    print(f"held-out accuracy {right / len(labels):.1%} ({right} of {len(labels)})")
