"""One program serves a wide range of sizes, and gives each the bits that its own program would."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from support.fuzz import cache_sizes
from support.networks import RandomFunction, assert_like

import fastconv as fc
from fastconv._planner import cache

SEEDS = range(*map(int, os.environ.get("FASTCONV_GRAPH_SEEDS", "0:40").split(":")))


@pytest.fixture
def compiled(monkeypatch):
    """The graphs of the networks that have been lowered."""
    graphs, lower = [], cache.lower
    monkeypatch.setattr(
        cache, "lower", lambda graph, *rest: graphs.extend([graph] * graph.is_network) or lower(graph, *rest)
    )
    return graphs


def random_layers(rng, rank):
    """Any geometry, where `RandomFunction` keeps the size."""
    channels, layers = [int(rng.choice([2, 4, 8, 12, 24, 40]))], []
    for _ in range(rng.integers(1, 4)):
        inputs, kind = channels[-1], rng.choice(["dense", "dense", "depthwise", "transposed", "pool"])
        outputs = inputs if kind in ("depthwise", "pool") else int(rng.choice([1, 3, 8, 16, 36]))
        kernel, stride = rng.choice([1, 2, 3, 3, 5], rank).tolist(), int(rng.choice([1, 1, 2]))
        groups = inputs if kind == "depthwise" else 1
        w = rng.standard_normal((outputs, inputs // groups, *kernel), "f") / 8
        if kind == "transposed":
            layer = fc.ConvTranspose(w.swapaxes(0, 1), stride=stride, post="relu")
        elif kind == "pool":
            pool = rng.choice([fc.max_pool, fc.avg_pool])
            layer = lambda x, pool=pool, stride=stride: pool(x, 3, stride=stride, padding=1)  # noqa: E731
        else:
            padding = ["same", max(kernel) // 2 * 2, [(0, 2 * (k - 1)) for k in kernel]][rng.integers(3)]
            options = {"padding_mode": rng.choice(["zeros", "zeros", "replicate"]), "groups": groups}
            dilation = int(rng.choice([1, 1, 2]))
            layer = fc.Conv(w, stride=stride, padding=padding, dilation=dilation, **options)
        layers.append(layer)
        channels.append(outputs)

    def function(x):
        for layer in layers:
            x = layer(x)
        return [x]

    return function, channels[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_results_do_not_depend_on_the_size_that_came_first(seed):
    rng, rank = np.random.default_rng([seed, 2]), (2, 1, 2, 3)[seed % 4]
    function, channels = random_layers(rng, rank) if seed % 4 else (RandomFunction(seed, "f", 8), 8)
    sizes = [rng.integers(6, (600, 70, 20)[rank - 1], rank) for _ in range(5)]
    inputs = [
        rng.standard_normal((rng.choice([1, 2, 5]) if seed % 3 else 1, channels, *s), "f") for s in sizes
    ]
    with (
        cache_sizes((8 << 10, 32 << 10, 256 << 10)) if seed % 8 < 4 else nullcontext(),
        fc.config_context(isa=rng.choice(fc.available_isas())),
    ):
        forth, back = (fc.Network(function, workers=workers) for workers in rng.integers(1, 5, 2).tolist())
        results = [forth(x) for x in inputs]
        for x, arrays in reversed(list(zip(inputs, results, strict=True))):
            with np.errstate(over="ignore"):
                assert_like(arrays, function(x), 1e-3)
            assert [y.tobytes() for y in back(x)] == [y.tobytes() for y in arrays]


def test_a_convolutional_network_is_compiled_once(compiled, rng):
    def conv(outputs, inputs, kernel, **options):
        w = rng.standard_normal((outputs, inputs, kernel, kernel), "f") / 8
        return fc.Conv(w, padding="same", post="relu", **options)

    stem, expand, spread = conv(16, 3, 3, stride=2), conv(48, 16, 1), conv(48, 1, 3, groups=48)
    project, mix = conv(16, 48, 1), conv(16, 16, 3)
    up = fc.ConvTranspose(rng.standard_normal((16, 1, 2, 2), "f"), stride=2)

    def function(x):
        y = fc.max_pool(stem(x), 3, stride=2, padding=1)
        y = y + project(spread(expand(y)))
        return up(mix(y * y.mean((2, 3), keepdims=True)))

    net = fc.Network(function, workers=2)
    for size in [(200, 200), *rng.integers(100, 400, (12, 2))]:
        x = rng.standard_normal((1, 3, *size), "f")
        assert_like(net(x), function(x))
    assert len(compiled) == 1


def test_a_sequence_model_is_compiled_once(compiled, rng):
    project = fc.Linear(rng.standard_normal((512, 512), "f") / 16)
    gru = fc.GRU({"weight_ih": rng.standard_normal((24, 512), "f"), "weight_hh": np.eye(24, 8, dtype="f")})

    def function(x):
        y = project(fc.layer_norm(x))
        return gru((fc.softmax(y @ x.T / 32) @ x)[:, None])[0]

    net = fc.Network(function, workers=2)
    for steps in [60, *rng.integers(20, 200, 12)]:
        x = rng.standard_normal((steps, 512), "f")
        assert_like(net(x), function(x), 1e-3)
    assert len(compiled) == 1


@pytest.mark.parametrize("pool", [fc.max_pool, fc.avg_pool])
def test_a_pool_runs_in_the_bands_of_the_convolution_before_it(pool, rng):
    first, last = (fc.Conv(rng.standard_normal((32, inputs, 1, 1), "f"), post="relu") for inputs in (8, 32))

    def function(x):
        return last(pool(first(x), 3, stride=2, padding=1, ceil_mode=True))

    with cache_sizes((32 << 10, 512 << 10, 32 << 20)):
        net = fc.Network(function, workers=2)
        for size in [(256, 256), (130, 402), (301, 77)]:
            x = rng.standard_normal((1, 8, *size), "f")
            assert_like(net(x), function(x))
        fused = [
            name for step in fc.explain(net, np.ones((1, 8, 256, 256), "f")).steps for name in step.fused
        ]
    assert f"| {pool.__name__}" in fused
