"""Name what is in a photo, with a pretrained ResNet-18.

Each batch norm is folded into its convolution, and the ReLUs and skip connections are post-ops, so the
network is 21 prepared layers and two pools. With --int8 it is first calibrated on a few photos, and then
runs on 8-bit integers. The weights are Ross Wightman's (timm, Apache-2.0).
"""

import argparse
import json
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from _support import Checkpoint, ExampleError, Floats, hub_file, int_from, run
from scipy.special import softmax

import fastconv as fc

MODEL = "timm/resnet18.a1_in1k"
CLASSES = 1000

# How a photo is prepared.
SIDE = 224
RESIZED = 256  # The shorter side, before the crop: ImageNet's usual resize.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)

#: The photos of scikit-image that --int8 learns the range of each layer's values from.
CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")


def quantizer_for(values: Floats) -> Any:
    """The op that maps the range of some values to uint8."""
    span = fc.Quantized.from_float([values.min(), values.max()], np.uint8)
    return fc.ops.quantize(span.scale, span.zero_point, np.uint8)


class Layer:
    """A convolution that can turn to 8 bits, taking the range of its results from one call."""

    def __init__(self, w: Floats, bias: Floats, **options: Any) -> None:
        self.conv, self.options = fc.Conv(w, bias, **options), options
        self.is_calibrating, self.ending = False, []

    def __call__(self, x: Any, *post: Any) -> Any:
        y = self.conv(x, post=[*post, *self.ending])
        if self.is_calibrating:
            # The bias stays real: some channels are nearly dead, and in their tiny steps it would overflow.
            w = fc.Quantized.from_float(self.conv.w, axis=0)
            self.conv = fc.Conv(w, self.conv.bias, **self.options)
            self.is_calibrating, self.ending = False, [quantizer_for(y)]
        return y


def folded_conv(
    checkpoint: Checkpoint, conv: str, norm: str, shape: tuple[int, ...], stride: int, post: str | None = None
) -> Layer:
    """A convolution and the batch norm after it, as one layer."""
    parts = ("running_mean", "running_var", "weight", "bias")
    mean, var, gamma, beta = (checkpoint.take(f"{norm}.{part}", shape[0]) for part in parts)
    w, bias = fc.fold_batch_norm(checkpoint.take(f"{conv}.weight", *shape), None, mean, var, gamma, beta)
    return Layer(w, bias, stride=stride, padding=shape[-1] // 2, channels_last=True, post=post)


class Block:
    """Two 3x3 convolutions with a skip connection around them. One that widens also halves the image."""

    def __init__(self, checkpoint: Checkpoint, name: str, in_channels: int, out_channels: int) -> None:
        def layer(conv: str, norm: str, *shape: int, stride: int, post: str | None = None) -> Layer:
            return folded_conv(checkpoint, f"{name}.{conv}", f"{name}.{norm}", shape, stride, post)

        stride = 1 if in_channels == out_channels else 2
        self.first = layer("conv1", "bn1", out_channels, in_channels, 3, 3, stride=stride, post="relu")
        self.second = layer("conv2", "bn2", out_channels, out_channels, 3, 3, stride=1)
        self.shortcut = None
        if stride == 2:
            self.shortcut = layer("downsample.0", "downsample.1", out_channels, in_channels, 1, 1, stride=2)

    def __call__(self, x: Any) -> Any:
        skip = x if self.shortcut is None else self.shortcut(x)
        return self.second(self.first(x), fc.ops.add(skip), "relu")


class ResNet18:
    """From ``(N, height, width, 3)`` normalised images to ``(N, 1000)`` logits."""

    def __init__(self, path: Path) -> None:
        checkpoint = Checkpoint(path, "ResNet-18")
        self.stem = folded_conv(checkpoint, "conv1", "bn1", (64, 3, 7, 7), stride=2, post="relu")
        self.blocks = []
        for stage, channels in enumerate([64, 128, 256, 512], start=1):
            self.blocks.append(Block(checkpoint, f"layer{stage}.0", max(channels // 2, 64), channels))
            self.blocks.append(Block(checkpoint, f"layer{stage}.1", channels, channels))
        w, bias = checkpoint.take("fc.weight", CLASSES, 512), checkpoint.take("fc.bias", CLASSES)
        self.head = fc.Conv(w[:, :, None, None], bias, channels_last=True)
        self.quantize = None
        checkpoint.check_all_taken()

    def turn_to_int8(self, images: Floats) -> None:
        """From now on, run all but the head on 8-bit integers whose ranges suit these images."""
        for block in self.blocks:
            for layer in filter(None, (self.stem, block.first, block.second, block.shortcut)):
                layer.is_calibrating = True
        self(images)
        self.quantize = quantizer_for(images)

    def __call__(self, images: Floats) -> Floats:
        x = self.stem(self.quantize(images) if self.quantize else images)
        x = fc.max_pool(x, 3, stride=2, padding=1, channels_last=True)
        for block in self.blocks:
            x = block(x)
        x = x.dequantize() if self.quantize else x
        return self.head(fc.avg_pool(x, x.shape[1:3], channels_last=True))[:, 0, 0]


def load_photo(path: Path) -> Floats:
    """The central square of a photo, upright and on white, as ``(224, 224, 3)`` normalised values."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_eight_bits(np.asarray(image)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ExampleError(f"cannot read {path} as a photo: {error}") from error
    # The crop is placed on the resized photo's pixel grid, as in timm, but only the crop is computed.
    size = np.array(image.size)
    resized = size * RESIZED // size.min()
    corner = np.rint((resized - SIDE) / 2)
    left, top, right, bottom = (np.array([corner, corner + SIDE]) * size / resized).flat
    square = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box=(left, top, right, bottom))
    return np.asarray((np.asarray(square) / 255 - MEAN) / DEVIATION, np.float32)


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Rescale deep grey values, which Pillow would clip. White is the first usual limit that holds them."""
    grey = np.nan_to_num(grey.astype(np.float64), posinf=0).clip(min=0)
    white = next((limit for limit in (1, 255, 65535) if grey.max() <= limit), grey.max())
    return np.asarray(np.rint(grey * (255 / white)), np.uint8)


def class_names() -> dict[str, str]:
    """ImageNet's names by class number. The model's own repository has none, so another's are read."""
    try:
        config = json.loads(hub_file("microsoft/resnet-50", "config.json").read_text(encoding="utf-8"))
    except ExampleError as error:
        print(f"warning: showing class numbers only: {error}", file=sys.stderr)
        return {}
    return dict(config["id2label"])


def sample_photo(name: str = "chelsea.png") -> Path:
    """A photo from scikit-image; by default Chelsea the cat, by Stefan van der Walt (CC0)."""
    return Path(str(files("skimage.data") / name))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Name what is in a photo, with a pretrained ResNet-18.")
    parser.add_argument("photos", nargs="*", type=Path, help="image files (default: scikit-image's cat)")
    parser.add_argument("--weights", type=Path, help=f"a safetensors file (default: download {MODEL})")
    parser.add_argument("--top", type=int_from(1), default=5, help="how many classes to show (default: 5)")
    parser.add_argument("--int8", action="store_true", help="run on 8-bit integers")
    options = parser.parse_args(arguments)

    photos = [(path, load_photo(path)) for path in options.photos or [sample_photo()]]
    model = ResNet18(options.weights or hub_file(MODEL, "model.safetensors"))
    if options.int8:
        model.turn_to_int8(np.stack([load_photo(sample_photo(name)) for name in CALIBRATION_PHOTOS]))
    names = class_names()
    for path, image in photos:
        probabilities = softmax(model(image[None])[0])
        print(path.name)
        for label in np.argsort(-probabilities)[: options.top]:
            print(f"  {probabilities[label]:.3f}  {label:3d}  {names.get(str(label), '')}".rstrip())


if __name__ == "__main__":
    run(main)
