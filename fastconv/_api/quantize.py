"""The op that ends a list of post-ops with a `Quantized` result."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.elementwise import Elementwise, sweep
from fastconv._api.inputs import Array, DType, as_array, as_dtype
from fastconv._api.post import plain, with_operand
from fastconv._core.quantized import LEAST_SCALE, Quantized, byte_type, checked_scale


class Quantize(Elementwise):
    """Its instructions leave whole numbers, which saturate as they are stored."""

    __slots__ = ("template",)

    def __init__(self, scale: float, zero_point: int, dtype: DTypeLike) -> None:
        if np.size(scale) != 1 or np.size(zero_point) != 1:
            raise ValueError(
                "ops.quantize takes one scale and zero_point; for one per channel, use Quantized.from_float"
            )
        checked_scale(scale, LEAST_SCALE)
        self.template = own = Quantized(np.empty(0, byte_type("dtype", dtype)), scale, zero_point)
        steps = with_operand("DIV", own.scale), plain("QUANTIZE", own.zero_point)
        super().__init__("quantize", (own.scale, own.zero_point, own.dtype), steps)

    def result_type(self, dtype: DTypeLike | None, out: Any) -> DType:
        """Its own, which a call's other arguments must not contradict."""
        own = self.template.dtype
        if dtype is not None and as_dtype(dtype) != own:
            raise TypeError(f"dtype is {as_dtype(dtype)} but {self!r} gives {own}; leave dtype out")
        if isinstance(out, np.ndarray) and out.dtype != own:
            raise TypeError(f"out has type {out.dtype} but {self!r} gives {own}; pass an array of that type")
        return own

    def __call__(  # type: ignore[override]
        self,
        x: ArrayLike | Quantized,
        *,
        channels_last: bool = False,
        out: Array | None = None,
        workers: int | None = None,
    ) -> Quantized:
        """Quantize an array of any rank, or a `Quantized` anew. `out` takes the values."""
        x = x.dequantize() if isinstance(x, Quantized) else as_array("x", x)
        self._later_axes(x, channels_last)
        return self.template._with(sweep(self.instructions, x, workers, out, self.result_type(None, out)))
