"""Random `Quantized` arguments, and a comparison of integer convolutions with the reference."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_array_equal

import fastconv as fc
from fastconv import reference
from support.closeness import assert_strictly_close

BYTES = (np.int8, np.uint8)


def quantized(rng, shape, dtype=np.uint8, axis=None, centred=False):
    """Values over the type's whole range. `centred` puts the zero point in its middle."""
    info, each = np.iinfo(dtype), () if axis is None else shape[axis]
    zero = info.min + 128 if centred else rng.integers(info.min, info.max + 1, each)
    values = rng.integers(info.min, info.max + 1, shape, dtype)
    return fc.Quantized(values, rng.uniform(0.01, 0.02, each), zero, axis)


def assert_same(result, expected):
    """Exact sums are equal, reals close, and bytes differ only where rounding is a near thing."""
    if isinstance(expected, fc.Quantized):
        fields = [(q.scale, q.zero_point, q.dtype, q.shape) for q in (result, expected)]
        assert fields[0] == fields[1]
        differences = np.abs(result.values.astype(int) - expected.values)
        assert differences.max(initial=0) <= 1
        assert differences.sum() <= 1 + differences.size // 200
    elif expected.dtype.kind == "i":
        assert_array_equal(result, expected, strict=True)
    else:
        assert_strictly_close(result, expected, rtol=2e-5, atol=2e-6 * np.abs(expected).max(initial=0))


class IntegerCase(NamedTuple):
    name: str
    arrays: tuple[Any, ...]
    options: dict[str, Any]
    expected: Any

    @classmethod
    def of(cls, name, *arrays, **options):
        return cls(name, arrays, options, getattr(reference, name)(*arrays, **options))

    def run(self, **options):
        return getattr(fc, self.name)(*self.arrays, **self.options, **options)

    def methods(self):
        return fc.explain(getattr(fc, self.name), *self.arrays, **self.options).candidates

    def check(self):
        for method in self.methods():
            assert_same(self.run(method=method), self.expected)


@cache
def random_case(seed):
    """Any geometry, layout, types and ending."""
    rng = np.random.default_rng(seed)

    def pick(*items):
        return items[rng.integers(len(items))]

    rank, transposed, groups = pick(1, 2, 2, 2, 3), pick(0, 0, 1), pick(1, 1, 1, 2, 3, 17, 40, 70)
    if groups == 1:
        inputs, outputs = pick(1, 2, 3, 4, 8, 19, 64), pick(1, 2, 3, 8, 16, 24, 70)
    else:
        inputs, outputs = pick(1, 1, 1, 2, 3, 4, 8, 12), pick(1, 1, 1, 2, 4, 5, 18 if groups < 9 else 1)
    kernel = [pick(1, 2, 3, 3, 4, 5, 7, 9) if rank < 3 else pick(1, 2, 3) for _ in range(rank)]
    options = {
        "stride": [pick(1, 1, 1, 2, 3, 5) for _ in kernel],
        "dilation": [pick(1, 1, 1, 2, 3) for _ in kernel],
        "padding": [(0, min(1, k - 1)) if transposed else (pick(0, 1, 2), pick(0, 1, 3)) for k in kernel],
        "groups": groups,
        "channels_last": pick(True, True, False),
    }
    if not transposed:
        options["padding_mode"] = pick("zeros", "zeros", "zeros", "reflect", "circular")
    least = [1 if transposed else (k - 1) * d + 1 for k, d in zip(kernel, options["dilation"], strict=True)]
    size, batch = [cells + rng.integers((50, 11, 3)[rank - 1]) for cells in least], pick(1, 2)
    shape = (batch, *size, inputs * groups) if options["channels_last"] else (batch, inputs * groups, *size)
    w_shape = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    x = quantized(rng, shape, pick(*BYTES))
    w = quantized(rng, (*w_shape, *kernel), pick(*BYTES), pick(None, transposed), pick(True, True, False))
    bias = rng.integers(-9999, 9999, outputs * groups, np.int32)
    ending = pick(
        {"dtype": np.int32},
        {"dtype": np.int32},
        {"post": "relu"},
        {"post": ["relu6", fc.ops.quantize(0.05, 7, pick(*BYTES))]},
        {"post": ["abs", fc.ops.quantize(0.2, 3, pick(*BYTES))]},
    )
    return IntegerCase.of("conv_transpose" if transposed else "conv", x, w, bias, **options, **ending)
