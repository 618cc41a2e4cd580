"""Random functions at changing sizes, against what they give eagerly."""

import numpy as np
import pytest
from support.gradients import check_gradients
from support.graphs import shuffled
from support.networks import RandomFunction, assert_like

import fastconv as fc


def check(seed):
    rng = np.random.default_rng([seed, 1])
    dtype, channels = (np.float32, np.float64)[seed % 2], rng.choice([1, 3, 8, 17])
    function = RandomFunction(seed, dtype, channels)
    net, height, width, runs = fc.Network(function), *rng.choice([1, 2, 4, 9, 17, 33], 2), []
    for _ in range(4):
        x = rng.standard_normal(
            (rng.choice([1, 2, 2]), channels, *np.add(rng.integers(3, size=2), (height, width)))
        )
        x = shuffled(rng, x.astype(dtype)) if rng.random() < 0.2 else x.astype(dtype)
        runs.append((x, x.copy(), net(x)))
    for x, before, results in runs:
        np.testing.assert_array_equal(x, before)
        with np.errstate(over="ignore"):
            assert_like(results, function(x), 1e-3 if dtype == np.float32 else 1e-10)
        assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in [x, *results[:i]])
    for first, again in zip(runs[-1][2], fc.Network(function, workers=1)(runs[-1][0]), strict=True):
        assert first.tobytes() == again.tobytes()


@pytest.mark.parametrize("seeds", range(8))
def test_random_functions_give_their_eager_results_whatever_ran_before(seeds):
    for seed in range(seeds * 15, seeds * 15 + 15):
        check(seed)


def check_gradient(seed):
    rng = np.random.default_rng([seed, 2])
    channels = rng.choice([1, 3, 8, 17])
    function, size = RandomFunction(seed, np.float64, channels), rng.choice([2, 4, 9, 17], 2)
    net = fc.Network(function)
    for _ in range(2):
        x = rng.standard_normal((rng.choice([1, 2, 2]), channels, *size + rng.integers(2, size=2)))
        check_gradients(function, shuffled(rng, x) if rng.random() < 0.3 else x, network=net, step=1e-7)


@pytest.mark.parametrize("seeds", range(4))
def test_random_functions_have_the_gradients_of_their_differences(seeds):
    for seed in range(seeds * 15, seeds * 15 + 15):
        check_gradient(seed)
