"""Time scikit-image's filters on SciPy and under fastconv's `patch`, and draw their results."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from _support import ExampleError, int_from, run

from fastconv.interop.scipy import patch

TILE, CAPTION = 320, 24


def photo(path: Path | None, side: int) -> Any:
    """A grey square with values from 0 to 1."""
    from PIL import Image
    from skimage import data

    try:
        image = Image.open(path) if path else Image.fromarray(data.camera())
        return np.asarray(image.convert("L").resize((side, side))) / 255
    except OSError as error:
        raise ExampleError(f"cannot read {path}: {error}") from None


def pipelines(image: Any) -> dict[str, Callable[[], Any]]:
    """Plain scikit-image. Nothing here knows of fastconv."""
    from skimage import feature, filters, metrics, morphology, restoration

    blurred, disk = filters.gaussian(image, 1), morphology.disk(7)
    return {
        "Gaussian": lambda: filters.gaussian(image, 2),
        "Canny": lambda: feature.canny(image, 2),
        "Frangi": lambda: filters.frangi(image, sigmas=(1, 3)),
        "Gabor": lambda: filters.gabor(image, 0.2)[0],
        "SSIM": lambda: metrics.structural_similarity(image, blurred, data_range=1, full=True)[1],
        "local threshold": lambda: image > filters.threshold_local(image, 35, offset=0.01),
        "top-hat": lambda: morphology.white_tophat(image, disk),
        "blob_log": lambda: feature.blob_log(image, 2, 10, 5, threshold=0.15),
        "Richardson-Lucy": lambda: restoration.richardson_lucy(blurred, np.full((5, 5), 1 / 25), 10),
    }


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the shorter of two runs."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def tile(result: Any, image: Any, caption: str) -> Any:
    """A result that is not an image is a list of blobs."""
    from PIL import Image, ImageDraw

    shown = result.astype(float) if result.shape == image.shape else image
    low, high = np.percentile(shown, [0.5, 99.5])
    levels = (255 * ((shown - low) / (high - low or 1)).clip(0, 1)).astype(np.uint8)
    picture = Image.new("L", (TILE, TILE + CAPTION), 255)
    picture.paste(Image.fromarray(levels).resize((TILE, TILE)))
    draw = ImageDraw.Draw(picture)
    for row, column, sigma in [] if shown is not image else result * TILE / len(image):
        draw.ellipse([column - 2 * sigma, row - 2 * sigma, column + 2 * sigma, row + 2 * sigma], outline=255)
    draw.rectangle([0, TILE, TILE, TILE + CAPTION], 255)
    draw.text((4, TILE + 4), caption, 0, font_size=14)
    return picture


def main(argv: list[str] | None = None) -> None:
    from PIL import Image

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: scikit-image's cameraman")
    parser.add_argument("--side", type=int_from(64), default=1024, help="of the square that it is resized to")
    parser.add_argument("--output", type=Path, default=Path("skimage.png"), help="the picture")
    options = parser.parse_args(argv)
    if options.output.suffix != ".png" or not options.output.parent.is_dir():
        raise ExampleError(f"--output must be a .png in a folder that exists, got {options.output}")
    image, sheet = photo(options.photo, options.side), Image.new("L", (3 * TILE, 3 * (TILE + CAPTION)))
    for i, (name, call) in enumerate(pipelines(image).items()):
        expected, before = timed(call)
        with patch():
            result, after = timed(call)
        agreement = (
            "same bits" if np.array_equal(result, expected) else f"within {abs(result - expected).max():.0e}"
        )
        print(
            f"{name:<16} {1e3 * before:7.1f} ms -> {1e3 * after:6.1f} ms {before / after:5.1f}x  {agreement}"
        )
        caption = f"{name}: {before / after:.1f}x, {agreement}"
        sheet.paste(tile(result, image, caption), (i % 3 * TILE, i // 3 * (TILE + CAPTION)))
    sheet.save(options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    run(main)
