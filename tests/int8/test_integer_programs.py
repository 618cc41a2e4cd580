"""One program serves many sizes, scales and zero points, and a layer packs its weights once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.integers import assert_same, quantized

import fastconv as fc
from fastconv import Quantized, ops, reference
from fastconv._kernels.int8 import pack

LAYERS = {
    "dense": ("conv", (24, 12, 3, 3), {"padding": 1}),
    "merged pixels": ("conv", (3, 12, 3, 3), {"padding": "same", "stride": 2}),
    "in place": ("conv", (32, 12, 1, 1), {}),
    "grouped": ("conv", (12, 4, 3, 3), {"groups": 3, "padding": 2, "padding_mode": "reflect"}),
    "depthwise": ("conv", (32, 1, 3, 3), {"groups": 32, "padding": 1}),
    "transposed": ("conv_transpose", (12, 10, 4, 4), {"stride": 2, "padding": 1, "groups": 2}),
    "phases as channels": ("conv_transpose", (12, 2, 3, 6), {"stride": 4}),
}


def programs(layer):
    return layer._run.__self__.count


@pytest.fixture
def packs(monkeypatch):
    """Grows by one for each pack step that is made."""
    made, kernel = [], pack.kernel
    monkeypatch.setattr(pack, "kernel", lambda *args: made.append(1) or kernel(*args))
    return made


class Case:
    def __init__(self, rng, name, post=None):
        function, w_shape, options = LAYERS[name]
        transposed, groups = function == "conv_transpose", options.get("groups", 1)
        channels = w_shape[0], w_shape[1] * groups
        self.inputs, outputs = channels if transposed else channels[::-1]
        self.w = quantized(rng, w_shape, np.int8, int(transposed), centred=True)
        self.bias = rng.integers(-999, 999, outputs, np.int32)
        self.options = {**options, "channels_last": True, "post": post}
        self.kind, self.reference = fc.ConvTranspose if transposed else fc.Conv, getattr(reference, function)

    def layer(self):
        return self.kind(self.w, self.bias, **self.options)

    def expected(self, x, **changes):
        return self.reference(x, self.w, self.bias, **self.options | changes)


@pytest.mark.parametrize("name", LAYERS)
def test_a_sweep_of_sizes_is_right_in_any_order_with_few_programs(dot, rng, name):
    case = Case(rng, name, ["relu", ops.quantize(0.05, 7, np.uint8)])
    inputs = [quantized(rng, (1, 9 + width % 2, width, case.inputs)) for width in range(33, 65)]
    forward, backward = case.layer(), case.layer()
    results = [forward(x) for x in inputs]
    for x, y in zip(inputs[::-1], results[::-1], strict=True):
        assert_same(y, case.expected(x))
        assert_array_equal(backward(x).values, y.values)
    assert programs(forward) <= 12


@pytest.mark.parametrize("name", LAYERS)
def test_new_scales_and_zero_points_compile_and_pack_nothing(dot, rng, packs, name):
    case = Case(rng, name)
    layer, values = case.layer(), quantized(rng, (1, 9, 11, case.inputs)).values
    counts = set()
    for scale, zero in [(0.02, 0), (0.5, 128), (0.0, 3), (1e20, 255), (0.003, 77)]:
        x = Quantized(values, scale, zero)
        post = [ops.clip(-zero, 3 + scale), ops.quantize(0.1 + zero / 999, zero - 128)]
        assert_same(layer(x, post=post), case.expected(x, post=post))
        expected = case.expected(x)
        assert_allclose(layer(x), expected, atol=1e-6 * np.abs(expected).max())
        counts.add((programs(layer), len(packs)))
    assert [count for count, _ in counts] == [2]


@pytest.mark.parametrize("name", ["dense", "depthwise", "transposed"])
def test_weights_are_packed_once_for_all_sizes(rng, packs, name):
    case = Case(rng, name)
    case.options["method"] = "integer_depthwise" if name == "depthwise" else "integer_dense"
    layer = case.layer()
    layer(quantized(rng, (1, 20, 20, case.inputs)))
    first = len(packs)
    for size in (28, 45, 64):
        layer(quantized(rng, (2, size, size, case.inputs)))
    assert 0 < first == len(packs)
    assert programs(layer) == 4


def test_bfloat16_products_serve_a_sweep_of_sizes(bfloat16_dot, rng):
    w, bias = rng.integers(-3, 4, (20, 6, 3, 3)).astype("f"), rng.integers(-9, 9, 20).astype("f")
    options = {"padding": 1, "channels_last": True}
    with fc.config_context(float32_math="bfloat16"):
        layer = fc.Conv(w, bias, method="dense_bfloat16", **options)
        for width in rng.permutation(np.arange(33, 65)):
            x = rng.integers(-3, 4, (1, 5, width, 6)).astype("f")
            assert_array_equal(layer(x), reference.conv(x, w, bias, **options))
    assert programs(layer) == 4
