"""Weights whose scale is zero or denormal, as that of a pruned channel is."""

import pickle

import numpy as np
import pytest

import fastconv as fc
from fastconv import reference

pytestmark = pytest.mark.parametrize("tiny", [0, 1e-40, 1e-300])


def real(values, scales, axis):
    return values * np.reshape(scales, [-1 if each == axis else 1 for each in range(values.ndim)])


@pytest.mark.parametrize(("transposed", "groups"), [(False, 1), (False, 4), (True, 1)])
@pytest.mark.parametrize("counts_steps", [False, True])
def test_convolutions(tiny, transposed, groups, counts_steps, rng):
    x = fc.Quantized(rng.integers(0, 256, (2, 4, 6, 7), np.uint8), 0.5, 9)
    values, scales = rng.integers(-127, 128, (4, 4 // groups, 3, 3), np.int8), [2**-6, tiny, 2**-7, tiny]
    w, steps = fc.Quantized(values, scales, axis=int(transposed)), np.int32([5, 700, -3, -90])
    bias, real_bias = (steps, steps * w.scale * 0.5) if counts_steps else (steps / 8, steps / 8)
    name, kind = ("conv_transpose", fc.ConvTranspose) if transposed else ("conv", fc.Conv)
    arrays = ((x.values - 9.0) * 0.5, real(values, scales, w.axis), real_bias)
    expected = getattr(reference, name)(*arrays, groups=groups)
    layer = pickle.loads(pickle.dumps(kind(w, bias, groups=groups)))
    for run in (
        lambda **more: getattr(fc, name)(x, w, bias, groups=groups, **more),
        lambda **more: layer(x, **more),
    ):
        np.testing.assert_allclose(run(), expected, 1e-6, 1e-30)
        found = run(post=fc.ops.quantize(4.0)).values
        np.testing.assert_array_equal(found, np.rint(expected / 4).clip(-128, 127))


def test_real_values_inputs_and_operands(tiny):
    pruned, ones = fc.Quantized(np.full((1, 1, 3), 100, np.int8), tiny, 3), np.ones((1, 1, 3), "f")
    with np.errstate(all="raise"):
        found = pruned.dequantize()
    np.testing.assert_allclose(found, 97 * tiny, 1e-4, 1e-45)
    np.testing.assert_array_equal(fc.conv(ones, pruned, [2.0]), 2)
    np.testing.assert_array_equal(fc.conv(pruned, pruned, [2.0]), 2)
    np.testing.assert_array_equal(fc.conv(ones, ones[..., :1], post=fc.ops.add(pruned)), 1)


@pytest.mark.parametrize(("kind", "gates"), [(fc.RNN, 1), (fc.GRU, 3), (fc.LSTM, 4)])
def test_a_pruned_row_of_a_recurrent_layer_is_a_row_of_zeros(tiny, kind, gates, rng):
    pruned, zeroed, dead = {}, {}, np.arange(gates * 8) % 3 == 0
    for key, columns in (("weight_ih", 5), ("weight_hh", 8)):
        values = rng.integers(-127, 128, (gates * 8, columns), np.int8)
        pruned[key] = fc.Quantized(values, np.where(dead, tiny, 0.004), axis=0)
        zeroed[key] = fc.Quantized(values * ~dead[:, None], 0.004)
    x, bias = rng.standard_normal((4, 2, 5), "f"), {"bias_ih": rng.standard_normal(gates * 8, "f")}
    np.testing.assert_allclose(kind(pruned | bias)(x)[0], kind(zeroed | bias)(x)[0], 0, 1e-30)
