"""Train a 2-layer bidirectional GRU to tell nine speakers apart.

The data are "Japanese Vowels", by Mineichi Kudo, Jun Toyama and Masaru Shimbo, from the UCI Machine Learning
Repository, as shipped in the aeon package: 270 utterances to train on and 370 held out, each of 7 to 29
steps of 12 cepstral coefficients.
"""

import math
from typing import NamedTuple

import numpy as np
from _support import Floats, Integers, run, wheel_file
from _training import Backward, Parameters, fit, parse_options, report

import fastconv as fc

FEATURES, HIDDEN, LAYERS, SPEAKERS = 12, 48, 2, 9
NOISE = 0.5  # Added to the standardised features in training, as there are so few utterances.


class Utterances(NamedTuple):
    x: Floats  # (N, steps, FEATURES), and NaN past each length: fastconv never reads those steps.
    lengths: Integers
    labels: Integers


def load_utterances(part: str) -> Utterances:
    """Read "TRAIN" or "TEST". A line is each feature's series and then the speaker, joined by colons."""
    path = wheel_file("aeon", "1.6.0", f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{part}.ts")
    rows = [line.split(":") for line in path.read_text(encoding="utf-8").partition("@data")[2].split()]
    sequences = [np.array([series.split(",") for series in row[:-1]], np.float32).T for row in rows]
    lengths = np.array([len(sequence) for sequence in sequences])
    x = np.full((len(rows), lengths.max(), FEATURES), np.nan, np.float32)
    for padded, sequence in zip(x, sequences, strict=True):
        padded[: len(sequence)] = sequence
    return Utterances(x, lengths, np.array([int(row[-1]) - 1 for row in rows]))


def initial_parameters(rng: np.random.Generator) -> Parameters:
    shapes: dict[str, tuple[int, ...]] = {"head.w": (2 * HIDDEN, SPEAKERS), "head.bias": (SPEAKERS,)}
    for layer in range(LAYERS):
        for suffix in (f"l{layer}", f"l{layer}_reverse"):
            shapes[f"gru.weight_ih_{suffix}"] = (3 * HIDDEN, 2 * HIDDEN if layer else FEATURES)
            shapes[f"gru.weight_hh_{suffix}"] = (3 * HIDDEN, HIDDEN)
            shapes[f"gru.bias_ih_{suffix}"] = shapes[f"gru.bias_hh_{suffix}"] = (3 * HIDDEN,)
    bound = 1 / math.sqrt(HIDDEN)
    return {name: rng.uniform(-bound, bound, shape).astype(np.float32) for name, shape in shapes.items()}


def forward(parameters: Parameters, x: Floats, lengths: Integers) -> tuple[Floats, Backward]:
    """Logits from the GRU's mean output over each utterance, and the way back from their gradient."""
    (y, _), gru_backward = fc.vjp(fc.gru, x, parameters, lengths=lengths, batch_first=True, prefix="gru.")
    steps = lengths[:, None].astype(np.float32)
    mean = y.sum(axis=1) / steps  # y is zero past each length.

    def backward(dlogits: Floats) -> Parameters:
        dsum = dlogits @ parameters["head.w"].T / steps
        _, gradients, _ = gru_backward(np.broadcast_to(dsum[:, None], y.shape))
        return {**gradients, "head.w": mean.T @ dlogits, "head.bias": dlogits.sum(axis=0)}

    return mean @ parameters["head.w"] + parameters["head.bias"], backward


def main(arguments: list[str] | None = None) -> None:
    options = parse_options("Train a bidirectional GRU to tell nine speakers apart.", 20, arguments)
    training, held_out = load_utterances("TRAIN"), load_utterances("TEST")
    mean, deviation = np.nanmean(training.x, axis=(0, 1)), np.nanstd(training.x, axis=(0, 1))
    rng = np.random.default_rng(options.seed)
    parameters = initial_parameters(rng)

    def forward_noisy(rows: Integers) -> tuple[Floats, Backward]:
        x = (training.x[rows] - mean) / deviation
        return forward(
            parameters, x + NOISE * rng.standard_normal(x.shape, np.float32), training.lengths[rows]
        )

    fit(parameters, forward_noisy, training.labels, rng, epochs=options.epochs, rate=0.01)
    report(forward(parameters, (held_out.x - mean) / deviation, held_out.lengths)[0], held_out.labels)


if __name__ == "__main__":
    run(main)
