"""A batch norm folded into a transposed convolution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastconv as fc
from fastconv import reference


@pytest.mark.parametrize("module", [fc, reference])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 4, 1), (4, 6, 1), (4, 6, 2), (4, 4, 4)])
def test_the_folded_layer_equals_the_two_in_turn(module, inputs, outputs, groups):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, inputs, 5, 5)), rng.normal(size=(inputs, outputs // groups, 3, 2))
    arrays = rng.random((5, outputs))
    bias, mean, var, gamma, beta = arrays[..., None, None]
    y = reference.conv_transpose(x, w, stride=2, groups=groups) + bias
    for named in ({}, {"groups": groups}):
        folded = module.fold_batch_norm(w, *arrays, transposed=True, **named)
        result = fc.conv_transpose(x, *folded, stride=2, groups=groups)
        assert_allclose(result, (y - mean) / np.sqrt(var + 1e-5) * gamma + beta, atol=1e-12)


@pytest.mark.parametrize(("channels", "groups"), [(5, None), (9, None), (6, 1), (6, 0)])
def test_statistics_must_fit_the_groups(channels, groups):
    with pytest.raises(ValueError, match=r"groups|output channels"):
        fc.fold_batch_norm(np.ones((4, 3, 1)), None, *np.ones((2, channels)), transposed=True, groups=groups)
