"""The second pass of Winograd's weight gradient, on channels that range from dense to dead."""

import numpy as np
import pytest
from support.convolutions import channels_inner, pick
from support.hard_data import OWN_WINDOW, own_window_error, summed_directly

import fastconv as fc
from fastconv._heuristics.conv_grad import winograd

NAME = "conv_backward_weights"


def activations(rng, shape, dtype="float32", rarest=1e-3):
    """Each channel has its own share of nonzeros, whose sizes have a long tail."""
    shares = rarest ** rng.random((shape[1], *[1] * (len(shape) - 2)))
    return (rng.lognormal(0, 2, shape) * (rng.random(shape) < shares)).astype(dtype)


@pytest.mark.parametrize("seed", range(16))
def test_sparse_channels_follow_the_rule_with_the_same_bits_on_any_threads(isa, seed):
    rng = np.random.default_rng(seed)
    kernel = pick(rng, (3, 3), (3, 3), (5, 5), (2, 2), (7,), (3, 3, 3))
    size, dtype = ((900,), (30, 37), (5, 9, 12))[len(kernel) - 1], pick(rng, "float32", "float64")
    groups, inputs, outputs = pick(rng, 1, 2), pick(rng, 9, 37, 64), pick(rng, 12, 40, 70)
    options = {"padding": "same", "dilation": pick(rng, 1, 1, 2), "groups": groups, "method": "winograd_4"}
    options["padding_mode"] = pick(rng, "zeros", "reflect", "circular")
    order, shape = pick(rng, np.asarray, channels_inner), (groups * outputs, inputs, *kernel)
    x = order(activations(rng, (3, groups * inputs, *size), dtype))
    dy = activations(rng, (3, groups * outputs, *size), dtype, pick(rng, 1, 1e-3))
    dy = order(dy * rng.choice(np.array([-1, 1], dtype), dy.shape))
    assert own_window_error(NAME, x, dy, shape, **options) <= OWN_WINDOW[dtype]
    first, *others = (fc.conv_backward_weights(x, dy, shape, workers=n, **options)[0] for n in (1, 2, 7))
    assert all(np.array_equal(first, other) for other in others)


def test_sparse_channels_that_meet_a_dense_gradient_keep_the_transforms(rng):
    x, dy = rng.standard_normal((2, 4, 32, 28, 28), "f")
    before = summed_directly()
    dw, _ = fc.conv_backward_weights(np.maximum(x - 2, 0), dy, (32, 32, 3, 3), padding=1, method="winograd_4")
    assert summed_directly() - before <= 0.05 * dw.size


def test_an_infinity_that_meets_only_zeros_gives_nan(rng):
    x, dy = np.zeros((1, 16, 20, 20), "f"), rng.standard_normal((1, 16, 20, 20), "f")
    x[..., 3, 3], dy[0, 5, 12, 12] = 0.3, np.inf
    dw, _ = fc.conv_backward_weights(x, dy, (16, 16, 3, 3), padding=1, method="winograd_4")
    assert np.isnan(dw[5]).all()
    assert np.isfinite(np.delete(dw, 5, 0)).all()


@pytest.mark.parametrize("workers", [1, 3])
def test_a_second_pass_too_long_for_a_task_is_left_to_a_direct_solver(rng, monkeypatch, workers):
    monkeypatch.setattr(winograd, "LONGEST_TASK_CYCLES", 1)
    x, dy = activations(rng, (6, 43, 51, 53)), activations(rng, (6, 45, 51, 53))
    ours, direct = (
        fc.conv_backward_weights(x, dy, (45, 43, 3, 3), padding=1, method=method, workers=workers)
        for method in ("winograd_4", "direct")
    )
    assert all(map(np.array_equal, ours, direct))
