"""A case's arrays in 8 and in 16 bits, and the checks of results on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.harness.cases import Case, ConvArrays, ConvCase, RnnArrays, RnnCase, join_state, split_state
from benchmarks.harness.checks import WrongResultError, check_close, check_conv

HALVES = ("bfloat16", "float16")
DTYPES = ("int8", *HALVES)


@dataclass(frozen=True)
class IntegerArrays:
    """The inputs of ONNX's QLinearConv, channels first: uint8 `x` and result, int8 `w`, int32 `bias`.

    `x` has 7 bits, since the peers' products of 8 bits can saturate. fastconv is timed on `widened`.
    """

    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray
    w_scale: np.ndarray  # one per output channel; a single one if transposed, as PyTorch requires
    x_scale: float = 2**-5
    x_zero: int = 61
    y_scale: float = 0.05
    y_zero: int = 120

    def widened(self) -> IntegerArrays:
        """With an `x` that spans all 8 bits."""
        return replace(self, x=np.random.default_rng(0).integers(0, 256, self.x.shape, np.uint8))


def numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def arrays_of(case: Case, dtype: str) -> Any:
    """`case.arrays`, for any type that the race takes."""
    if dtype not in DTYPES:
        return case.arrays(dtype)
    arrays = case.arrays()
    if dtype in HALVES:
        return _cast(arrays, numpy_type(dtype))
    if isinstance(arrays, RnnArrays):
        weights = {
            key: fc.Quantized.from_float(w, axis=0) if w.ndim == 2 else w for key, w in arrays.weights.items()
        }
        return replace(arrays, weights=weights)
    w = fc.Quantized.from_float(arrays.w, axis=None if case.transposed else 0)
    w_scale = np.array(w.scale, np.float32)
    x = np.rint(arrays.x / IntegerArrays.x_scale + IntegerArrays.x_zero).astype(np.uint8)
    bias = np.rint(arrays.bias / (IntegerArrays.x_scale * w_scale)).astype(np.int32)
    return IntegerArrays(x, w.values, bias, w_scale)


def check(case: Case, arrays: Any, results: Sequence[np.ndarray], dtype: str, gradients: bool) -> None:
    """Compare with fastconv's own wider results, which the race checks from the definition."""
    if isinstance(arrays, IntegerArrays):
        check_integers(results, [_requantized(case, arrays)])
    elif isinstance(case, RnnCase):
        check_close(results, _wide_rnn(case, _cast(arrays, np.float32), gradients), dtype)
    else:
        check_close(results, _wide_conv(case, _cast(arrays, np.float32), gradients), dtype)


def check_integers(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    (result,), (truth,) = results, expected
    if (result.shape, result.dtype) != (truth.shape, truth.dtype):
        raise WrongResultError(
            f"the result is {result.dtype} {result.shape}, not {truth.dtype} {truth.shape}"
        )
    if (error := np.abs(result.astype(np.int16) - truth).max()) > 1:
        raise WrongResultError(f"the result is off by {error} steps")


def _cast(arrays: Any, dtype: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cast(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(cast, value))
        return (value.dequantize() if isinstance(value, fc.Quantized) else value).astype(dtype)

    return replace(arrays, **cast(vars(arrays)))


def _wide_conv(case: ConvCase, arrays: ConvArrays, gradients: bool) -> list[np.ndarray]:
    x, w, options = arrays.x, arrays.w, {**case.options, "method": "direct"}
    if gradients:
        dx = fc.conv_backward_data(arrays.dy, w, x.shape, **options)
        results = [dx, *fc.conv_backward_weights(x, arrays.dy, w.shape, **options)]
    else:
        results = [(fc.conv_transpose if case.transposed else fc.conv)(x, w, arrays.bias, **options)]
    check_conv(case, arrays, results, gradients)
    return results


def _requantized(case: ConvCase, arrays: IntegerArrays) -> np.ndarray:
    x, w, bias = (a.astype(np.float32) for a in (arrays.x, arrays.w, arrays.bias))
    dy = np.empty((case.batch, case.out_channels, *case.out_spatial), np.float32)
    (sums,) = _wide_conv(case, ConvArrays(x - arrays.x_zero, w, bias, dy), gradients=False)
    scale = arrays.w_scale.reshape(-1, *[1] * len(case.spatial)) * (arrays.x_scale / arrays.y_scale)
    return np.clip(np.rint(sums * scale) + arrays.y_zero, 0, 255).astype(np.uint8)


def _wide_rnn(case: RnnCase, arrays: RnnArrays, gradients: bool) -> list[np.ndarray]:
    function, state = getattr(fc, case.cell), join_state(arrays.states)
    (y, final), backward = fc.vjp(function, arrays.x, arrays.weights, state)
    if not gradients:
        return [y, *split_state(final)]
    dx, dweights, dstate = backward(arrays.dy)
    return [dx, *(dweights[key] for key in arrays.weights), *split_state(dstate)]
