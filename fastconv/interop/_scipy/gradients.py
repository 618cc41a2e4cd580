"""Gaussians and derivatives of `scipy.ndimage`, with its bits."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

from fastconv._core.dtypes import Array
from fastconv._heuristics.filters.problem import Pass
from fastconv.interop._scipy.handover import ORIGINALS, axis_of, drop_in, is_number, is_whole, require
from fastconv.interop._scipy.images import PASS_NANOSECONDS, axes_of, destination, image, per_axis, reach_of
from fastconv.interop._scipy.linear import Term, form_of, summed
from fastconv.interop._scipy.slabs import in_slabs, is_mapped, overlap

#: Of a Gaussian. Finding its weights takes time as the square of this.
_MOST_RADIUS = 4096
_GAUSSIAN_NANOSECONDS = 3 * PASS_NANOSECONDS
_SLOPE, _CURVATURE = np.array([-1.0, 0, 1]), np.array([1.0, -2, 1])
_TRIANGLE, _BOX = np.array([1.0, 2, 1]), np.ones(3)


@lru_cache(maxsize=256, typed=True)
def _gaussian_weights(sigma: float, order: int, radius: int) -> tuple[Array, str]:
    """SciPy's own, to the bit: its response to an impulse, reversed."""
    impulse = np.zeros(2 * radius + 1)
    impulse[radius] = 1
    w = ORIGINALS[gaussian_filter1d](impulse, sigma, order=order, mode="constant", radius=radius)[::-1].copy()
    return w, form_of(w)


def _gaussian(
    axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: Any = 4.0, radius: Any = None
) -> Term:
    require(is_number(truncate) and 0 <= truncate < np.inf)
    passes, weights = [], []
    columns = [per_axis(value, len(axes)) for value in (sigma, order, mode, radius)]
    for axis, spread, derivative, axis_mode, given in zip(axes, *columns, strict=True):
        require(is_number(spread) and spread < np.inf and is_whole(derivative))
        if spread > 1e-15:
            reach = int(truncate * float(spread) + 0.5) if given is None else given
            require(is_whole(reach) and 0 <= reach <= _MOST_RADIUS and derivative >= 0)
            w, form = _gaussian_weights(spread, derivative, reach)
            passes.append(Pass(axis, reach_of(len(w), 0, axis_mode), form))
            weights.append(w)
    require(passes)
    return passes, weights


def _edges(input: Any, axis: Any, output: Any, mode: Any, cval: Any, smoothing: Array) -> Array:
    x = image(input, 2 * PASS_NANOSECONDS)
    axis, modes = axis_of(axis, x.ndim), per_axis(mode, x.ndim)
    passes = [Pass(axis, reach_of(3, 0, modes[axis]), "odd")]
    passes += [Pass(other, reach_of(3, 0, modes[other])) for other in range(x.ndim) if other != axis]
    return summed(x, [(passes, [_SLOPE] + [smoothing] * (x.ndim - 1))], cval, *destination(x, output))


def _combined(x: Array, terms: Sequence[Term], output: Any, cval: Any, is_norm: bool = False) -> Array:
    """The kernels combine the terms where doubles can follow the type's arithmetic, and else NumPy does."""
    out, dtype = destination(x, output)
    require(dtype.kind != "b" and not overlap(x, out))
    if dtype.kind == "f" or (dtype.itemsize <= 2 and not (is_norm and dtype.kind == "i")):
        return summed(x, terms, cval, out, dtype, is_norm)

    def run(x: Array, out: Array | None) -> Array:
        total = summed(x, terms[:1], cval, out, dtype)
        if is_norm:
            total *= total
        for term in terms[1:]:
            part = summed(x, [term], cval, None, dtype)
            total += np.square(part, part) if is_norm else part
        return np.sqrt(total, total, casting="unsafe") if is_norm else total

    return in_slabs(run, x, out, dtype, [term[0] for term in terms]) if is_mapped(x, out) else run(x, out)


def _derivatives(
    ndim: int, axes: Sequence[int], sigma: Any, order: int, mode: Any, options: dict[str, Any]
) -> list[Term]:
    """A Gaussian over all axes for each of `axes`, with a derivative along that one."""
    require(options.keys() <= {"truncate", "radius"})
    return [
        _gaussian(range(ndim), sigma, [order * (i == axis) for i in range(ndim)], own, **options)
        for axis, own in zip(axes, per_axis(mode, len(axes)), strict=True)
    ]


@drop_in(scipy.ndimage, _GAUSSIAN_NANOSECONDS)
def gaussian_filter(
    input: ArrayLike,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """Filter with a Gaussian or its derivatives, one axis after another. See `scipy.ndimage.gaussian_filter`.

    Parameters
    ----------
    input, output, mode, cval, axes
        As for `correlate`. `mode` may be one per axis.
    sigma : float or one per axis
        The standard deviation.
    order : int or one per axis
        The derivative; 0 for the Gaussian itself.
    truncate : float
        The kernel's radius, in standard deviations.
    radius : int or one per axis, optional
        The kernel's radius in cells, in place of `truncate`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.gaussian_filter([0.0, 0, 100, 0, 0], sigma=1, mode="constant").round(1)
    array([ 5.4, 24.2, 39.9, 24.2,  5.4])
    """
    x = image(input, _GAUSSIAN_NANOSECONDS)
    term = _gaussian(axes_of(axes, x.ndim), sigma, order, mode, truncate, radius)
    return summed(x, [term], cval, *destination(x, output))


@drop_in(scipy.ndimage, _GAUSSIAN_NANOSECONDS)
def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """The same along one axis. See `scipy.ndimage.gaussian_filter1d`."""
    x = image(input, _GAUSSIAN_NANOSECONDS)
    term = _gaussian([axis_of(axis, x.ndim)], [sigma], [order], [mode], truncate, [radius])
    return summed(x, [term], cval, *destination(x, output))


@drop_in(scipy.ndimage, 2 * PASS_NANOSECONDS)
def sobel(
    input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Array:
    """Differences along `axis`, smoothed by 1, 2, 1 along the others. See `scipy.ndimage.sobel`.

    Examples
    --------
    >>> from fastconv import ndimage
    >>> ndimage.sobel([[0, 1, 3], [0, 1, 3]])
    array([[ 4, 12,  8],
           [ 4, 12,  8]])
    """
    return _edges(input, axis, output, mode, cval, _TRIANGLE)


@drop_in(scipy.ndimage, 2 * PASS_NANOSECONDS)
def prewitt(
    input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Array:
    """Differences along `axis`, smoothed by 1, 1, 1 along the others. See `scipy.ndimage.prewitt`."""
    return _edges(input, axis, output, mode, cval, _BOX)


@drop_in(scipy.ndimage, 2 * PASS_NANOSECONDS)
def laplace(
    input: ArrayLike, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Array:
    """The sum of the second differences along each axis. See `scipy.ndimage.laplace`."""
    x = image(input, 2 * PASS_NANOSECONDS)
    axes = axes_of(axes, x.ndim)
    modes = zip(axes, per_axis(mode, len(axes)), strict=True)
    return _combined(
        x, [([Pass(axis, reach_of(3, 0, own))], [_CURVATURE]) for axis, own in modes], output, cval
    )


@drop_in(scipy.ndimage, 2 * _GAUSSIAN_NANOSECONDS)
def gaussian_laplace(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The sum of a Gaussian's second derivatives along each axis. See `scipy.ndimage.gaussian_laplace`."""
    x = image(input, 2 * _GAUSSIAN_NANOSECONDS)
    axes = axes_of(axes, x.ndim)
    if len(axes) < x.ndim:
        sigmas = dict(zip(axes, per_axis(sigma, len(axes)), strict=True))
        sigma = [sigmas.get(axis, 0) for axis in range(x.ndim)]
    return _combined(x, _derivatives(x.ndim, axes, sigma, 2, mode, kwargs), output, cval)


@drop_in(scipy.ndimage, 2 * _GAUSSIAN_NANOSECONDS)
def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The length of the gradient under a Gaussian. See `scipy.ndimage.gaussian_gradient_magnitude`."""
    x = image(input, 2 * _GAUSSIAN_NANOSECONDS)
    return _combined(
        x, _derivatives(x.ndim, axes_of(axes, x.ndim), sigma, 1, mode, kwargs), output, cval, True
    )
