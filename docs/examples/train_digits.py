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

SHAPES = {"stem": (32, 1, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (64, 32, 1, 1), "head": (10, 1024)}


def initial_parameters(rng: np.random.Generator) -> Parameters:
    parameters = {}
    for name, shape in SHAPES.items():
        scale = math.sqrt(1 / math.prod(shape[1:]))
        parameters[f"{name}.w"] = scale * rng.standard_normal(shape, np.float32)
        parameters[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    return parameters


@fc.Network
def classify(parameters: Parameters, x: Floats) -> Any:
    """The logits of ``(N, 8, 8, 1)`` images."""
    for name, groups in ("stem", 1), ("depthwise", 32), ("pointwise", 1):
        w, bias = parameters[f"{name}.w"], parameters[f"{name}.bias"]
        x = fc.conv(x, w, bias, padding="same", groups=groups, channels_last=True, post="relu")
    x = fc.max_pool(x, 2, channels_last=True).reshape(x.shape[0], -1)
    return fc.linear(x, parameters["head.w"], parameters["head.bias"])


def forward(parameters: Parameters, images: Floats) -> tuple[Floats, Backward]:
    """The logits, and the way back from their gradient. The images need none."""
    logits, backward = fc.vjp(classify, parameters, images)
    return logits, lambda dlogits: backward(dlogits, needs=(True, False))[0]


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
    report(classify(parameters, held_out_images), held_out_labels)


if __name__ == "__main__":
    run(main)
