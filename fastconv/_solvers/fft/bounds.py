"""Bounds on the rounding error of a block that went through the FFT.

No output of a block is off by more than a small multiple of the unit roundoff, times the product of the
Euclidean norms of the block's input and its kernel, summed over the channels. Transforms are in float64.
"""

from collections.abc import Sequence
from math import log2, sqrt

import numpy as np

from fastconv._core.dtypes import Array
from fastconv._heuristics.fft.blocks import Blocking

#: An output stands if its terms' magnitudes sum to this many bounds: 2 over the tolerance, since rounding
#: to a whole number may add a second bound.
GAINS = {"float32": 2 / 1e-6, "float64": 2 / 1e-11}
#: With a larger bound, a transform may overflow.
MOST_ERROR = 1e270
#: Squares may have underflowed in a smaller sum of them.
_LEAST_ENERGY = 1e-280


def rounding(cells: int, terms: int) -> float:
    """The bound for a block of `cells` and norms of 1, where `terms` products of spectra are summed.

    The factor is measured, with a margin: impulses, constants, tones and noise reach less than half of it.
    """
    return (4 + 1.5 * log2(cells) + sqrt(terms)) * 2.0**-53


def norms(pairs: Array, cells: int) -> Array:
    """At least the norm of each block of `cells`, from half of its spectrum; 0 only for a block of zeros."""
    energies: Array = np.einsum("...i,...i->...", pairs, pairs) * (2 / cells)
    is_faint = energies < _LEAST_ENERGY
    if is_faint.any():
        energies[is_faint] = _LEAST_ENERGY * pairs[is_faint].any(axis=-1)
    return np.sqrt(energies, out=energies)


def windows_with(marks: Array, blocking: Blocking, outputs: Sequence[range]) -> Array:
    """By image, group and output: whether the span of the window holds a marked cell of the staged input."""
    inputs = blocking.problem.group_inputs
    if inputs > 1:
        marks = np.logical_or.reduce(marks.reshape(-1, inputs, *marks.shape[1:]), axis=1)
    for axis, span, stride, own in zip((2, 3, 4), blocking.spans, blocking.strides, outputs, strict=True):
        marks, covered = marks.swapaxes(0, axis), 1
        while covered < span:
            shift = min(covered, span - covered)
            marks, covered = marks[:-shift] | marks[shift:], covered + shift
        marks = marks[::stride][: len(own)].swapaxes(0, axis)
    return marks.swapaxes(0, 1)


def extents(marks: Array) -> list[range]:
    """Along each of the last three axes, the cells from the first that is marked to the last."""
    found = []
    for axis in (2, 3, 4):
        line = np.logical_or.reduce(marks, axis=tuple({0, 1, 2, 3, 4} - {axis}))
        found.append(range(line.argmax(), len(line) - line[::-1].argmax()))
    return found
