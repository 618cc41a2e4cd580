"""Checks that run before a timing, so that no figure comes from a wrong result.

A convolution is checked from its definition, in float64, without being computed again: each channel
of the result is summed under random weights that factor along the spatial axes. Every element counts
in such a sum, and the factors let it be predicted from the inputs in a few passes over them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from benchmarks.harness.cases import (
    ConvArrays,
    ConvCase,
    RnnArrays,
    RnnCase,
    join_state,
    random_array,
    split_state,
)
from benchmarks.models.networks import Layer
from fastconv import reference

#: Of the largest element. Peers round more than once in 16 bits, and int8 is that of recurrent layers.
TOLERANCE = {"float32": 1e-4, "float64": 1e-10, "float16": 4e-3, "bfloat16": 3e-2, "int8": 3e-2}


class WrongResultError(Exception):
    """An entrant computed something else than was asked."""


def check_close(
    results: Sequence[np.ndarray], expected: Sequence[np.ndarray], dtype: str, tolerance: float | None = None
) -> None:
    """Compare two lists of arrays, element by element, by default to the type's tolerance."""
    if (shapes := [a.shape for a in results]) != (wanted := [a.shape for a in expected]):
        raise WrongResultError(f"results have shapes {shapes}, expected {wanted}")
    for index, (result, truth) in enumerate(zip(results, expected, strict=True)):
        truth = truth.astype(np.float32) if truth.itemsize == 2 else truth
        error, largest = np.abs(result - truth).max(), np.abs(truth).max()
        if not error <= (tolerance or TOLERANCE[dtype]) * largest:
            raise WrongResultError(f"result {index} is off by {error:.3g}, its largest being {largest:.3g}")


def check_conv(case: ConvCase, arrays: ConvArrays, results: Sequence[np.ndarray], gradients: bool) -> None:
    """Check [y], or [dx, dw, dbias], all channels first."""
    like = (arrays.x, arrays.w, arrays.bias) if gradients else (arrays.dy,)
    if (kinds := [(a.shape, a.dtype) for a in results]) != (wanted := [(a.shape, a.dtype) for a in like]):
        raise WrongResultError(f"results are {kinds}, expected {wanted}")
    summed = results[:2]
    probes = [_probes(result.shape[2:]) for result in summed]
    sums = [_contract(result, probe)[..., 0] for result, probe in zip(summed, probes, strict=True)]
    if gradients:
        expected = [
            _adjoint_sums(case, arrays.dy, arrays.w, probes[0]),
            _weight_gradient_sums(case, arrays, probes[1]),
            arrays.dy.sum(axis=(0, *range(2, arrays.dy.ndim)), dtype=np.float64),
        ]
    else:
        predict = _adjoint_sums if case.transposed else _forward_sums
        bias = arrays.bias.astype(np.float64) * np.prod([probe.sum() for probe in probes[0]])
        expected = [predict(case, arrays.x, arrays.w, probes[0]) + bias]
    check_close([*sums, *results[2:]], expected, arrays.x.dtype.name)


def check_rnn(
    case: RnnCase,
    arrays: RnnArrays,
    results: Sequence[np.ndarray],
    gradients: bool,
    lengths: np.ndarray | None = None,
) -> None:
    """Check [y, *states], or [dx, *dweights, *dstates], against `fastconv.reference` in float64."""
    inputs = [a.astype(np.float64) for a in (arrays.x, *arrays.weights.values(), *arrays.states)]
    if not gradients:
        check_close(results, _reference_rnn(case, inputs, lengths), arrays.x.dtype.name)
        return
    # One central difference, along a direction in which each gradient has a share of about 1.
    shares = [
        random_array(a.shape, "float64", seed=100 + i) / np.linalg.norm(gradient)
        for i, (a, gradient) in enumerate(zip(inputs, results, strict=True))
    ]
    step = 1e-6 / max(np.abs(share).max() for share in shares)
    ahead, behind = (
        _reference_rnn(case, [a + move * share for a, share in zip(inputs, shares, strict=True)], lengths)[0]
        for move in (step, -step)
    )
    measured = np.vdot(ahead - behind, arrays.dy) / (2 * step)
    claimed = sum(np.vdot(share, gradient) for share, gradient in zip(shares, results, strict=True))
    if not abs(claimed - measured) <= 1e-3:
        raise WrongResultError(f"the gradients give a slope of {claimed:.5g}, differences {measured:.5g}")


class ReferenceOperations:
    """The operations of `Network.forward`, in plain NumPy."""

    add = staticmethod(np.add)
    relu = staticmethod(partial(np.maximum, 0))
    relu6 = staticmethod(partial(np.clip, a_min=0, a_max=6))
    max_pool = staticmethod(lambda x: reference.max_pool(x, (3, 3), stride=2, padding=1))

    def conv(self, x: np.ndarray, layer: Layer) -> np.ndarray:
        return reference.conv(x, layer.w, layer.bias, **layer.options)

    def classify(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return x.mean(axis=(2, 3)) @ w.T + bias


def _reference_rnn(case: RnnCase, inputs: list[np.ndarray], lengths: np.ndarray | None) -> list[np.ndarray]:
    x, *rest = inputs
    weights = dict(zip(case.weight_shapes, rest, strict=False))
    y, state = getattr(reference, case.cell)(x, weights, join_state(rest[len(weights) :]), lengths=lengths)
    return [y, *split_state(state)]


def _probes(sizes: tuple[int, ...]) -> list[np.ndarray]:
    """One row of weights per axis, none of them near zero."""
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 1, (1, size)) * rng.choice((-1, 1), size) for size in sizes]


def _contract(array: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Apply one matrix to each spatial axis, and flatten those axes."""
    for axis in reversed(range(len(matrices))):
        array = np.moveaxis(np.tensordot(array, matrices[axis], (2 + axis, 1)), -1, 2 + axis)
    return array.reshape(*array.shape[:2], -1)


def _cells(case: ConvCase, axis: int, outputs: int, inputs: int) -> np.ndarray:
    """The input cell under each (tap, output) of a forward convolution; `inputs` stands for padding."""
    taps = np.arange(case.kernel[axis])[:, None]
    cells = taps * case.dilation[axis] + np.arange(outputs) * case.stride[axis] - case.padding[axis][0]
    return np.where((cells >= 0) & (cells < inputs), cells, inputs)


def _by_group(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """Split the channels on axis 0 or 1 into (groups, channels), and flatten the spatial axes."""
    return array.reshape(
        *array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 : 2], -1
    )


def _forward_sums(case: ConvCase, x: np.ndarray, w: np.ndarray, probes: list[np.ndarray]) -> np.ndarray:
    matrices = []
    for axis, (probe, size) in enumerate(zip(probes, case.spatial, strict=True)):
        matrix = np.zeros((case.kernel[axis], size + 1))
        np.put_along_axis(matrix, _cells(case, axis, probe.size, size), probe, axis=1)
        matrices.append(matrix[:, :-1])
    seen = _by_group(_contract(x, matrices), 1, case.groups)
    return np.einsum("ngct,gkct->ngk", seen, _by_group(w, 0, case.groups)).reshape(case.batch, -1)


def _adjoint_sums(case: ConvCase, dy: np.ndarray, w: np.ndarray, probes: list[np.ndarray]) -> np.ndarray:
    """The sums of an input gradient, which are also those of a transposed convolution of `dy`."""
    matrices = [
        np.append(probe, 0)[_cells(case, axis, dy.shape[2 + axis], probe.size)]
        for axis, probe in enumerate(probes)
    ]
    seen = _by_group(_contract(dy, matrices), 1, case.groups)
    return np.einsum("ngkt,gkct->ngc", seen, _by_group(w, 0, case.groups)).reshape(case.batch, -1)


def _weight_gradient_sums(case: ConvCase, arrays: ConvArrays, probes: list[np.ndarray]) -> np.ndarray:
    filtered = np.pad(arrays.x.astype(np.float64), [(0, 0), (0, 0), *case.padding])
    for axis, probe in enumerate(probes):
        rows = np.moveaxis(filtered, 2 + axis, 0)
        total = sum(
            weight * rows[tap * case.dilation[axis] :: case.stride[axis]][: case.out_spatial[axis]]
            for tap, weight in enumerate(probe[0])
        )
        filtered = np.moveaxis(total, 0, 2 + axis)
    products = _by_group(arrays.dy, 1, case.groups) @ _by_group(filtered, 1, case.groups).swapaxes(2, 3)
    return products.sum(axis=0).reshape(case.out_channels, -1)
