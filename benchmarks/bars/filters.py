"""The bars of the SciPy drop-ins: against SciPy, against OpenCV, and under scikit-image."""

from __future__ import annotations

import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks import ROOT
from benchmarks.bars.figures import Conditions, Figure
from benchmarks.harness.checks import check_close

TYPES = ("uint8", "uint16", "float32", "float64")
SHAPES = {"grey": (1000, 1200), "RGB": (600, 800, 3), "volume": (100, 110, 120)}
EXAMPLES = ROOT / "docs" / "examples"
Call = Callable[[], Any]


def _pair(name: str, *args: Any, **options: Any) -> tuple[Call, Call]:
    """SciPy's call and ours."""
    import scipy.ndimage
    import scipy.signal

    from fastconv import ndimage, signal

    package, function = name.split(".")
    modules = (scipy.signal, signal) if package == "signal" else (scipy.ndimage, ndimage)
    theirs, ours = (partial(getattr(module, function), *args, **options) for module in modules)
    return theirs, ours


def _race(conditions: Conditions, *calls: Call) -> tuple[list[Any], list[float]]:
    """The result and the least time of each. These calls are long and many, so each has one turn."""
    results, times = [], []
    for call in calls:
        samples: list[float] = []
        while sum(samples) < conditions.effort.seconds or (len(samples) < 2 and samples[0] < 0.1):
            start = time.perf_counter()
            result = call()
            samples.append(time.perf_counter() - start)
        results.append(result)
        times.append(min(samples))
    return results, times


def _least_in_turns(conditions: Conditions, *calls: Call) -> list[float]:
    """For differences of microseconds, which the host's drift between two turns would hide."""
    least, end = [float("inf")] * len(calls), time.perf_counter() + 3 * conditions.effort.seconds
    while time.perf_counter() < end:
        for i, call in enumerate(calls):
            start = time.perf_counter()
            call()
            least[i] = min(least[i], time.perf_counter() - start)
    return least


def _summary(
    ratios: dict[tuple[str, ...], float], mean: float, least: float | None = None
) -> Iterator[Figure]:
    """With the mean of the cases that share each part of their labels."""
    yield Figure(
        f"geometric mean of {len(ratios)}", statistics.geometric_mean(ratios.values()), "x", at_least=mean
    )
    worst = min(ratios, key=ratios.__getitem__)
    yield Figure(f"worst: {', '.join(worst)}", ratios[worst], "x", at_least=least)
    for parts in zip(*ratios, strict=True):
        for part in dict.fromkeys(parts):
            own = [ratio for label, ratio in ratios.items() if part in label]
            yield Figure(f"  {part} (worst {min(own):.1f})", statistics.geometric_mean(own), "x")


def _image(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Noise, with a flat third."""
    x = np.random.default_rng(0).random(shape) * (60_000 if dtype == "uint16" else 255)
    x[: len(x) // 3] = 200
    return x.astype(dtype)


def _image_cases(kinds: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], tuple[Call, Call], Call]]:
    """A label, SciPy's call and ours, and OpenCV's nearest if there is one."""
    import cv2

    rng, disk = np.random.default_rng(1), np.hypot(*np.ogrid[-5:6, -5:6]) <= 5
    for kind, dtype in product(kinds, TYPES):
        x, rank = _image(SHAPES[kind], dtype), 3 if kind == "volume" else 2
        small, large = (rng.random((taps,) * rank) / taps**rank for taps in (3, 7 if rank == 2 else 5))
        ball = disk if rank == 2 else np.linalg.norm(np.mgrid[-2:3, -2:3, -2:3], axis=0) <= 2
        cases = {
            "Gaussian 1": ("gaussian_filter", {"sigma": 1}, partial(cv2.GaussianBlur, x, (9, 9), 1)),
            "Gaussian 4": ("gaussian_filter", {"sigma": 4}, partial(cv2.GaussianBlur, x, (33, 33), 4)),
            "correlate 3": ("correlate", {"weights": small}, partial(cv2.filter2D, x, -1, small)),
            "correlate 7 (5 in 3-D)": ("correlate", {"weights": large}, partial(cv2.filter2D, x, -1, large)),
            "Sobel": ("sobel", {"axis": 1}, partial(cv2.Sobel, x, -1, 1, 0)),
            "Laplace": ("laplace", {}, partial(cv2.Laplacian, x, -1)),
            "Gaussian Laplace 2": ("gaussian_laplace", {"sigma": 2}, None),
            "box 5": ("uniform_filter", {"size": 5}, partial(cv2.blur, x, (5, 5))),
            "box 25": ("uniform_filter", {"size": 25}, partial(cv2.blur, x, (25, 25))),
            "maximum 3": ("maximum_filter", {"size": 3}, partial(cv2.dilate, x, np.ones((3, 3), "B"))),
            "maximum 25": ("maximum_filter", {"size": 25}, partial(cv2.dilate, x, np.ones((25, 25), "B"))),
            "erosion by a disk": (
                "grey_erosion",
                {"footprint": ball},
                partial(cv2.erode, x, disk.astype("B")),
            ),
            "median 3": ("median_filter", {"size": 3}, partial(cv2.medianBlur, x, 3)),
            "median 5": ("median_filter", {"size": 5}, partial(cv2.medianBlur, x, 5)),
        }
        for label, (name, options, peer) in cases.items():
            if kind == "volume" and label == "median 5":
                continue
            axes = {"axes": (0, 1)} if kind == "RGB" and name != "sobel" else {}
            is_alike = (name, dtype) != ("median_filter", "float64") and (name, kind) != ("sobel", "RGB")
            yield (
                (label, kind, dtype),
                _pair(f"ndimage.{name}", x, **options, **axes),
                peer if is_alike else None,
            )


def scipy_ndimage(conditions: Conditions) -> Iterator[Figure]:
    """`ndimage` against SciPy, on grey and RGB images and volumes of 1.2 to 1.4 million elements."""
    ratios = {}
    for label, calls, _ in _image_cases(tuple(SHAPES)):
        (expected, result), (their_time, our_time) = _race(conditions, *calls)
        if expected.tobytes() != result.tobytes():
            check_close([result], [expected], "float32")  # where SciPy fuses multiply-adds
        ratios[label] = their_time / our_time
    yield from _summary(ratios, 12, 4)


def opencv(conditions: Conditions) -> Iterator[Figure]:
    """`ndimage` against OpenCV's nearest call, which does not give SciPy's bits, on those images."""
    import cv2

    cv2.setNumThreads(conditions.setup.workers)
    ratios = {}
    for label, (_, ours), peer in _image_cases(("grey", "RGB")):
        if peer:
            _, (our_time, their_time) = _race(conditions, ours, peer)
            ratios[label] = their_time / our_time
            time.sleep(0.005)  # until its threads stop spinning
    yield from _summary(ratios, 1.2)


def _signal_cases(dtype: str) -> dict[str, tuple[Call, Call]]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        values = rng.standard_normal(shape)
        return (values + 1j * rng.standard_normal(shape) if "complex" in dtype else values).astype(dtype)

    sound, image, volume = draw(1_000_000), draw(*SHAPES["grey"]), draw(*SHAPES["volume"])
    cases = {
        "convolve2d 7x7": _pair("signal.convolve2d", image, draw(7, 7), "same"),
        "convolve 9x9": _pair("signal.convolve", image, draw(9, 9), "same"),
        "fftconvolve 5x5": _pair("signal.fftconvolve", image, draw(5, 5), "same"),
        "fftconvolve 31x31": _pair("signal.fftconvolve", image, draw(31, 31), "same"),
        "fftconvolve 5x5x5": _pair("signal.fftconvolve", volume, draw(5, 5, 5), "same"),
        "fftconvolve 101": _pair("signal.fftconvolve", sound, draw(101)),
        "oaconvolve 101": _pair("signal.oaconvolve", sound, draw(101)),
        "oaconvolve 4001": _pair("signal.oaconvolve", sound, draw(4001)),
        "upfirdn 3/2": _pair("signal.upfirdn", draw(61).real, sound, 3, 2),
        "resample_poly 1/3": _pair("signal.resample_poly", sound, 1, 3),
        "resample_poly 160/147": _pair("signal.resample_poly", sound, 160, 147),
        "decimate 4": _pair("signal.decimate", sound, 4, ftype="fir"),
        "lfilter 65": _pair("signal.lfilter", draw(65).real, draw(1).real, sound),
    }
    return (
        cases
        if "complex" in dtype
        else cases | {"savgol_filter 31": _pair("signal.savgol_filter", sound, 31, 3)}
    )


def scipy_signal(conditions: Conditions) -> Iterator[Figure]:
    """`signal` against SciPy, on a million samples and on that image and volume."""
    ratios = {}
    for dtype in ("float32", "float64", "complex64"):
        for label, calls in _signal_cases(dtype).items():
            results, (their_time, our_time) = _race(conditions, *calls)
            expected, result = (np.ascontiguousarray(y).view(y.real.dtype) for y in results)
            check_close([result], [expected], expected.dtype.name)
            ratios[label, dtype] = their_time / our_time
    yield from _summary(ratios, 6, 1.2)


def scipy_small(conditions: Conditions) -> Iterator[Figure]:
    """The most time that a drop-in adds to SciPy's, on images from 3x3 to 160x160."""
    w = np.random.default_rng(1).random((3, 3))
    arguments = dict.fromkeys(
        ("signal.convolve", "signal.convolve2d", "signal.fftconvolve", "ndimage.convolve"), w
    )
    arguments |= {"ndimage.convolve1d": w[0], "ndimage.gaussian_filter": 1.0, "ndimage.sobel": 0}
    arguments |= {f"ndimage.{name}_filter": 3 for name in ("uniform", "maximum", "median")}
    for name, argument in arguments.items():
        added = []
        for side in (3, 24, 64, 104, 160):
            theirs, ours = _pair(name, _image((side, side), "float64"), argument)
            check_close([ours()], [theirs()], "float64")
            their_time, our_time = _least_in_turns(conditions, theirs, ours)
            added.append(our_time - their_time)
        yield Figure(name, 1e6 * max(added), "us", at_most=5)


def scikit_image(conditions: Conditions) -> Iterator[Figure]:
    """The pipelines of docs/examples/speed_up_skimage.py on a 1024x1024 photo, under `patch` and without."""
    from fastconv.interop.scipy import patch

    sys.path.insert(0, str(EXAMPLES))
    example, ratios = runpy.run_path(str(EXAMPLES / "speed_up_skimage.py")), {}
    for name, call in example["pipelines"](example["photo"](None, 1024)).items():
        expected, before = example["timed"](call)
        with patch():
            result, after = example["timed"](call)
        check_close([result.astype(float)], [expected.astype(float)], "float64")
        ratios[name] = before / after
    yield Figure("geometric mean", statistics.geometric_mean(ratios.values()), "x", at_least=3)
    yield from (Figure(f"  {name}", ratio, "x") for name, ratio in ratios.items())


FILTER_BARS = {
    bar.__name__.replace("_", "-"): bar
    for bar in (scipy_ndimage, opencv, scipy_signal, scipy_small, scikit_image)
}
