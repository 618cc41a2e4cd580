import pickle
import tracemalloc
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.memory_orders import ORDERS, in_memory

import fastconv as fc
from fastconv import ops, reference
from fastconv._graph.post import with_value
from fastconv._heuristics import bands as heuristic
from fastconv._kernels.calls.frame import release_scratch
from fastconv._planner.bands import band
from fastconv._planner.cache import compiled

#: Those that compute boxes can be fused.
SOLVER_ODDS = {"dense": 1, "depthwise": 2, "winograd": 10}


def in_turn(layers, x):
    return reduce(lambda y, layer: layer(y), layers, x)


def fused(chain, x):
    return [(group.first, group.end) for group in fc.explain(chain, x)._schedule.blocks.fused]


@pytest.fixture
def any_bands(monkeypatch, rng):
    """Fuses all that can be fused, in random bands."""

    def best(run):
        rows = int(rng.choice([1, 2, 3, 5, 40])) * run.unit
        return len(run.members) ** 2, heuristic.Bands(int(rng.integers(1, 3)), rows)

    monkeypatch.setattr(heuristic.BandRun, "best", best)


@pytest.fixture
def always_pays(monkeypatch):
    """Fuses all that can be fused, in the heuristic's own bands. Whether that pays depends on the CPU."""
    monkeypatch.setattr(heuristic.BandRun, "cycles_in_turn", lambda run: 1e12 * len(run.members))


def block(rng, channels=8, wide=48, stride=1, **options):
    def layer(shape, **own):
        w, bias = rng.integers(-1, 2, shape).astype("f"), rng.integers(-1, 2, shape[0])
        return fc.Conv(w, bias, **own, **options)

    return [
        layer((wide, channels, 1, 1), post="relu6"),
        layer((wide, 1, 3, 3), stride=stride, padding=1, groups=wide, post="relu6"),
        layer((channels, wide, 1, 1)),
    ]


def random_layers(rng, x):
    """Each with any solver that applies to it."""
    layers, rank = [], x.ndim - 2
    for _ in range(rng.integers(2, 5)):
        channels = x.shape[1]
        groups = channels if rng.random() < 0.4 else 1
        kernel = rng.choice([1, 2, 3, 3, 3, 5], rank if rng.random() < 0.5 else 1) * np.ones(rank, int)
        w_shape = (channels if groups > 1 else rng.choice([1, 5, 16, 35]), channels // groups, *kernel)
        w, bias = (rng.standard_normal(shape).astype(x.dtype) for shape in (w_shape, w_shape[0]))
        options = {
            "groups": groups,
            "stride": rng.choice([1, 1, 1, 2, 2, 3]),
            "dilation": rng.choice([1, 1, 1, 3]),
            "padding": ["same", "causal", "full", [(6, 7)] * rank][rng.choice(4, p=[0.6, 0.2, 0.1, 0.1])],
            "padding_mode": "circular" if rng.random() < 0.1 else "zeros",
        }
        plan = fc.explain(fc.conv, x, w, **options)
        odds = np.array([SOLVER_ODDS.get(name.split("_")[0], 0.1) for name in plan.candidates])
        method = rng.choice(plan.candidates, p=odds / odds.sum()).item()
        residual = ops.add(np.ones_like(fc.conv(x, w, **options)).cumsum(2))
        post = [None, "relu", "tanh", residual][rng.integers(4)]
        layers.append(fc.Conv(w, bias, **options, method=method, post=post))
        x = layers[-1](x)
    return layers, x


def test_any_bands_give_the_bits_of_the_layers_in_turn(any_bands, isa, rng):
    groups = 0
    for _ in range(45):
        rank = rng.choice([1, 2, 2, 3])
        shape = (rng.integers(1, 4), rng.choice([1, 3, 20]), *rng.integers(1, (300, 40, 9)[rank - 1], rank))
        x = in_memory(rng.standard_normal(shape).astype(rng.choice(["f4", "f8"])), rng.choice(ORDERS))
        layers, expected = random_layers(rng, x)
        with fc.config_context(workers=int(rng.integers(1, 4))):
            y = fc.Chain(layers)(x)
            groups += len(fused(fc.Chain(layers), x))
        assert_array_equal(y, expected, strict=True, err_msg=f"{layers} {shape}")
        assert y.strides == expected.strides
    assert groups > 25


def test_rows_that_a_stride_leaves_unread_do_not_cut_an_earlier_tile_short(always_pays, rng):
    x = rng.standard_normal((1, 8, 20, 12), "f")
    w = rng.standard_normal((8, 8, 3, 3), "f")
    layers = [
        fc.Conv(w, padding=1, method="dense_channels"),
        fc.Conv(w, padding=1, method="winograd_4"),
        fc.Conv(w, stride=(5, 1), method="winograd_4"),
    ]
    chain = fc.Chain(layers)
    assert fused(chain, x) == [(0, 3)]
    assert_array_equal(chain(x), in_turn(layers, x))


@pytest.mark.parametrize("order", ["first", "last"])
def test_a_fused_block_is_exact_at_any_thread_count_and_makes_no_intermediate(order, always_pays, rng):
    layers = block(rng, 16, 96, stride=2)
    x = in_memory(rng.integers(-2, 3, (2, 16, 112, 112)).astype("f"), order)
    chain, expected = fc.Chain(layers), in_turn(layers, x)
    for workers in (1, 2, 3, 8):
        with fc.config_context(workers=workers):
            assert_array_equal(chain(x), expected)
    with fc.config_context(workers=2):
        release_scratch()
        tracemalloc.start()
        fc.Chain(layers)(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 96 * 112 * 112 * 4


def test_a_large_channels_last_block_is_fused_unasked(rng):
    x = in_memory(np.ones((2, 16, 112, 112), "f"), "last")
    with fc.config_context(workers=2):
        assert fused(fc.Chain(block(rng, 16, 96, stride=2)), x) == [(0, 3)]


def test_the_block_matches_the_reference_with_a_skip_and_in_place(any_bands, rng):
    layers, x = block(rng), rng.integers(-2, 3, (2, 8, 19, 23)).astype("f")
    y = reference.conv(x, layers[0].w, layers[0].bias, post="relu6")
    y = reference.conv(y, layers[1].w, layers[1].bias, padding=1, groups=48, post="relu6")
    expected, chain = reference.conv(y, layers[2].w, layers[2].bias) + x, fc.Chain(layers)
    assert fused(chain, x) == [(0, 3)]
    assert_array_equal(chain(x, post=ops.add(x)), expected)
    assert_array_equal(chain(x, post=ops.add(x), out=np.empty(x.shape, np.int32)), expected)
    assert chain(x, post=ops.add(x), out=x) is x
    assert_array_equal(x, expected)


def test_out_may_be_an_operand_of_an_inner_layer(any_bands, rng):
    x, out = rng.integers(-2, 3, (2, 1, 4, 30, 9)).astype("f")
    w = np.ones((4, 4, 5, 5), "f")
    layers = [fc.Conv(w, padding=2, post=ops.add(out)), fc.Conv(w, padding=2)]
    expected = in_turn(layers, x)
    assert_array_equal(fc.Chain(layers)(x, out=out), expected)


def test_transposed_layers_other_types_and_inner_chains(any_bands, rng):
    up = fc.ConvTranspose(np.ones((8, 8, 2, 2), "f"), stride=2)
    half = fc.Conv(np.full((8, 8, 1, 1), 1e-3, "f"), dtype="float16")
    layers = [*block(rng), up, half, *block(rng)]
    chain, x = fc.Chain([fc.Chain(layers[:4]), *layers[4:]]), rng.integers(0, 3, (8, 9, 9), np.uint8)
    assert chain.layers == tuple(layers)
    assert fused(chain, x) == [(0, 3), (5, 8)]
    assert_array_equal(chain(x), in_turn(layers, x), strict=True)
    assert chain(np.ones((0, 8, 5, 5), "f")).shape == (0, 8, 10, 10)


@pytest.mark.parametrize("limit", [0, 20_000, 300_000])
def test_the_workspace_limit_holds(limit, rng):
    layers, x = block(rng), rng.integers(-2, 3, (2, 8, 70, 70)).astype("f")
    expected = in_turn(layers, x)
    with fc.config_context(workspace_limit=limit):
        assert fc.explain(fc.Chain(layers), x).workspace_bytes <= limit
        assert_array_equal(fc.Chain(layers)(x), expected)


def test_explain_names_each_solver_and_a_pickle_gives_the_same(rng):
    chain, x = fc.Chain(block(rng)), np.ones((1, 8, 9, 9), "f")
    plan = fc.explain(chain, x)
    assert plan.config.methods[0] == fc.explain(chain.layers[0], x).method
    assert "fused=" in str(plan)
    assert_array_equal(pickle.loads(pickle.dumps(chain))(x), chain(x))


def test_layers_that_do_not_fit_are_refused(rng):
    expand, depthwise, _ = block(rng)
    with pytest.raises(ValueError, match="layer 1 of the chain gives 48 channels but layer 2 takes 8"):
        fc.Chain([expand, depthwise, expand])
    with pytest.raises(ValueError, match="spatial axes"):
        fc.Chain([expand, fc.Conv(np.ones((1, 48, 1)))])
    with pytest.raises(ValueError, match="channels_last"):
        fc.Chain([expand, block(rng, channels_last=True)[1]])
    with pytest.raises(ValueError, match="at least one"):
        fc.Chain([])
    with pytest.raises(TypeError, match="an op goes into the post="):
        fc.Chain([expand, ops.relu()])
    with pytest.raises(TypeError, match="must be a list"):
        fc.Chain(expand)
    x, out = np.ones((1, 8, 4, 4), "f"), np.zeros((1, 48, 4, 4), "f")
    with pytest.raises(ValueError, match=r"in layer 1 of the chain, x has spatial size \(4, 4\)"):
        fc.Chain([expand, fc.Conv(np.ones((1, 48, 5, 5)))])(x)
    with pytest.raises(ValueError, match="does not broadcast"):
        fc.Chain([expand, depthwise])(x, post=ops.add(x), out=out)
    assert not out.any()


def inverted_residual(**options):
    shapes = [(144, 24, 1, 1), (144, 1, 3, 3), (24, 144, 1, 1)]
    return [
        fc.Conv(np.ones(shape, "f"), padding="same", groups=144 if shape[1] == 1 else 1, **options)
        for shape in shapes
    ]


@pytest.mark.parametrize("size", [(540, 960), (2160, 240), (1080, 1920)])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_large_images_need_no_whole_intermediate(size, workers):
    x = np.empty((1, 24, *size), "f")
    plan = fc.explain(fc.Chain(inverted_residual(workers=workers)), x)
    assert plan.intermediate_bytes == 0
    assert plan.workspace_bytes < 2 * x.nbytes


@pytest.mark.parametrize("options", [{}, {"dtype": np.float16}, {"padding_mode": "reflect"}])
def test_explain_accounts_for_the_memory_of_a_call(options):
    layers, x = inverted_residual(**options), np.ones((1, 24, 60, 960), "f")
    chain = fc.Chain(layers)
    plan = fc.explain(chain, x)
    release_scratch()
    tracemalloc.start()
    y = chain(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        plan.intermediate_bytes <= peak <= plan.intermediate_bytes + plan.workspace_bytes + y.nbytes + 2**20
    )
    assert (f"{plan.intermediate_bytes:,} bytes of whole arrays" in str(plan)) == bool(
        plan.intermediate_bytes
    )
    assert_array_equal(y, in_turn(layers, x))


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("bands", ["any_bands", "always_pays"])
def test_a_sweep_of_sizes_shares_programs_and_keeps_the_bits_of_the_layers(bands, order, request, rng):
    request.getfixturevalue(bands)
    w = rng.standard_normal((8, 8, 3, 3), "f")
    layers = [*block(rng, stride=2), fc.Conv(w, padding=1, method="winograd_4"), fc.Conv(w)]
    chain, shapes = fc.Chain(layers), [(2, 8, h, w) for h in range(69, 81) for w in range(37, 41)]
    with fc.config_context(workers=3):
        for i in rng.permutation(len(shapes)):
            x = in_memory(rng.integers(-2, 3, shapes[i]).astype("f"), order)
            assert_array_equal(chain(x), in_turn(layers, x), strict=True)
        assert sum(end - first for first, end in fused(chain, x)) == 5
    assert chain._compiled.count <= 8


@pytest.mark.parametrize(("use", "nodes"), [("none", 1), ("operand", 2), ("result", 2)])
def test_the_pass_keeps_an_intermediate_that_has_another_use(use, nodes, always_pays, rng):
    layers, x = (
        [*block(rng), fc.Conv(np.ones((8, 8, 3, 3), "f"), padding=1)],
        rng.integers(-2, 3, (1, 8, 9, 9)).astype("f"),
    )

    def build(graph, x, posts):
        for layer, post in zip(layers[:3], posts, strict=True):
            x = layer._weighted.add_to(graph, x, post, None, None)
        y = layers[3]._weighted.add_to(graph, x, [with_value("ADD", x)] * (use == "operand"), None, None)
        graph.results = (y, x) if use == "result" else (y,)
        band(graph)
        assert len(graph.nodes) == nodes
        return graph.results

    results = compiled(build).run((x, [layer._post[0] for layer in layers[:3]]), None, {})
    between = in_turn(layers[:3], x)
    y = layers[3](between)
    assert_array_equal(results, {"none": y, "operand": y + between, "result": (y, between)}[use])


def test_quantized_intermediates_keep_their_scales(rng):
    w = fc.Quantized(rng.integers(-9, 9, (4, 4, 3), np.int8), 0.5)
    layers = [
        fc.Conv(w, post=ops.quantize(3.0, 7, np.uint8)),
        fc.Conv(w, post=ops.quantize(40.0, -3)),
        fc.Conv(w),
    ]
    x = fc.Quantized(rng.integers(0, 20, (2, 4, 30), np.uint8), 0.25, 9)
    assert_array_equal(fc.Chain(layers)(x), in_turn(layers, x), strict=True)
    y, expected = fc.Chain(layers[:2])(x), in_turn(layers[:2], x)
    assert_array_equal(y.dequantize(), expected.dequantize(), strict=True)
    assert fc.explain(fc.Chain(layers), x).config.methods[0] == fc.explain(layers[0], x).method
