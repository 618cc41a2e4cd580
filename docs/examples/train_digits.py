"""Train a small CNN with a depthwise block to read handwritten digits.

The data are scikit-learn's 1,797 images of 8x8 pixels: "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository. A random quarter is held out.
"""

import math
from typing import Any

import numpy as np
from _support import Floats, Integers, run
from _training import Backward, Parameters, fit, parse_options, report

import fastconv as fc

# Each layer's name, function, weight shape (a pool has none) and options.
LAYERS: list[tuple[str, Any, tuple[int, ...], dict[str, Any]]] = [
    ("stem", fc.conv, (32, 1, 3, 3), {"padding": "same", "post": "relu"}),
    ("depthwise", fc.conv, (32, 1, 3, 3), {"padding": "same", "groups": 32, "post": "relu"}),
    ("pointwise", fc.conv, (64, 32, 1, 1), {"post": "relu"}),
    ("pool", fc.max_pool, (), {"size": 2}),
    ("head", fc.conv, (10, 64, 4, 4), {}),
]


def initial_parameters(rng: np.random.Generator) -> Parameters:
    parameters = {}
    for name, _, shape, _ in LAYERS:
        if shape:
            scale = math.sqrt(1 / math.prod(shape[1:]))
            parameters[f"{name}.w"] = scale * rng.standard_normal(shape, np.float32)
            parameters[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    return parameters


def forward(parameters: Parameters, images: Floats) -> tuple[Floats, Backward]:
    """The logits of ``(N, 8, 8, 1)`` images, and the way back from their gradient."""
    x, tape = images, []
    for name, function, shape, options in LAYERS:
        keys = [f"{name}.w", f"{name}.bias"] if shape else []
        x, layer_backward = fc.vjp(function, x, *map(parameters.get, keys), channels_last=True, **options)
        tape.append((keys, layer_backward))

    def backward(dlogits: Floats) -> Parameters:
        dy = dlogits[:, None, None]
        gradients: Parameters = {}
        for keys, layer_backward in reversed(tape[1:]):
            dy, *own = layer_backward(dy)
            gradients.update(zip(keys, own, strict=True))
        keys, stem_backward = tape[0]
        _, *own = stem_backward(dy, needs=(False, True, True))  # The images need no gradient.
        gradients.update(zip(keys, own, strict=True))
        return gradients

    return x[:, 0, 0], backward


def load_data() -> tuple[tuple[Floats, Integers], tuple[Floats, Integers]]:
    """Images and labels for training, and those held out. The split is the same for every seed."""
    from sklearn.datasets import load_digits  # type: ignore[import-untyped]

    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    held_out, training = np.split(np.random.default_rng(0).permutation(len(images)), [len(images) // 4])
    return (images[training], digits.target[training]), (images[held_out], digits.target[held_out])


def main(arguments: list[str] | None = None) -> None:
    options = parse_options("Train a small CNN on scikit-learn's handwritten digits.", 12, arguments)
    (images, labels), (held_out_images, held_out_labels) = load_data()
    rng = np.random.default_rng(options.seed)
    parameters = initial_parameters(rng)
    fit(
        parameters,
        lambda rows: forward(parameters, images[rows]),
        labels,
        rng,
        epochs=options.epochs,
        rate=0.01,
    )
    report(forward(parameters, held_out_images)[0], held_out_labels)


if __name__ == "__main__":
    run(main)
