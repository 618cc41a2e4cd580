"""Every pass and solver against the reference, on small integers, on every instruction set."""

import numpy as np
import pytest
from support.convolutions import (
    FORWARD,
    LAYERS,
    MODES,
    PASSES,
    case,
    inside_nans,
    integers,
    layer_case,
    pick,
    random_case,
)

import fastconv as fc
from fastconv._core.machine import this_machine
from fastconv._solvers.registry import FAMILIES

each_pass = pytest.mark.parametrize("name", PASSES)
each_order = pytest.mark.parametrize("order", ["nchw", "nhwc"])
each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


@each_pass
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer_matches_the_reference(isa, name, layer):
    layer_case(name, layer, order="nchw").check(configs=2)
    layer_case(name, layer, order="nhwc").check(configs=2)
    layer_case(name, layer, order="view", dtype="float64").check()


def test_those_layers_reach_every_solver():
    with fc.config_context(workspace_limit=1 << 40):
        plans = [layer_case(name, layer).explain() for name in PASSES for layer in LAYERS]
    reached = {(plan._problem.kind, method) for plan in plans for method in plan.candidates}
    solvers = {(kind, solver.name) for kind, _ in reached for solver in FAMILIES[kind].solvers}
    assert reached == {(kind, name) for kind, name in solvers if name != "dense_bfloat16"}  # tests/int8


@each_pass
def test_random_geometry_matches_the_reference(isa, name):
    rng = np.random.default_rng(list(f"{isa} {name}".encode()))
    for _ in range(40):
        random_case(rng, name).check(configs=1, workers=pick(rng, 1, 2, 3))


@pytest.mark.parametrize("name", FORWARD)
def test_layers_match_the_reference_on_random_geometry(isa, name):
    rng = np.random.default_rng(list(f"{isa} {name} layer".encode()))
    for _ in range(15):
        call = random_case(rng, name)
        x = call.args[0]
        for method in fc.explain(call.layer(), x).candidates:
            layer = call.layer(method=method)
            for _ in ("planned", "cached"):
                call.hold(layer(x), fc.explain(layer, x))


@each_pass
@each_type
def test_channels_at_below_and_above_each_tile(isa, name, dtype):
    lanes = this_machine(isa).lanes(np.dtype(dtype).itemsize)
    for i, count in enumerate(around(*range(lanes, 6 * lanes, lanes))):
        shared = {"dtype": dtype, "order": ("nhwc", "nchw")[i % 2], "padding": 1}
        case(name, (3, count), (3, 5), (3, 3), **shared).check()
        case(name, (count, 5), (3, 5), (3, 3), **shared).check()
        case(name, (1, 1), (3, 5), (3, 3), groups=count, **shared).check()


@each_pass
@each_type
def test_widths_at_below_and_above_each_tile(isa, name, dtype):
    lanes = this_machine(isa).lanes(np.dtype(dtype).itemsize)
    for i, width in enumerate(around(4, 7, 10, 13, *(vectors * lanes for vectors in (1, 2, 3, 4, 7, 8)))):
        shared = {"dtype": dtype, "order": ("nchw", "nhwc")[i % 2], "padding": 1}
        case(name, (9, 1 + i), (2, width), (3, 3), **shared).check()
        case(name, (1, 1), (1 + i, width), (3, 3), groups=lanes + 1, **shared).check()


@each_pass
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_kernels_at_below_and_above_each_chunk(isa, name, stride):
    for taps in (*range(2, 12), 14, 15, 31, 127):
        shared = {"groups": 17, "stride": stride, "padding": "same"}
        case(name, (1, 1), (3, 20), (2, taps), order="nhwc", **shared).check(configs=1)
        case(name, (1, 1), (20, 3), (taps, 2), order="nchw", **shared).check(configs=1)


@each_pass
def test_a_group_may_have_any_width(isa, name):
    for width in range(1, 34):
        order = ("nhwc", "nchw")[width // 2 % 2]
        case(name, (width, width), (4, 5), (2, 3), groups=3, padding=1, order=order).check()


@each_pass
def test_borders_wider_than_a_tile_read_nothing_outside(isa, name):
    rng = np.random.default_rng(list(f"{isa} {name} border".encode()))
    for width in range(1, 41):
        kernel = int(rng.integers(1, 13))
        pad = int(rng.integers(max(0, kernel - width), 13))
        if name == "conv_transpose":
            pad = min(pad, (width + kernel - 2) // 2)
        channels, groups = pick(rng, ((1, 1), 1), ((1, 1), 19), ((3, 18), 1))
        order = pick(rng, "nchw", "nhwc")
        call = case(name, channels, (3, width), (2, kernel), padding=(0, pad), groups=groups, order=order)
        call.changed(inside_nans).check()


@pytest.mark.parametrize("name", ["conv", "conv_backward_data", "conv_backward_weights"])
@pytest.mark.parametrize("mode", MODES[1:])
def test_padding_modes_go_round_many_times(isa, name, mode):
    for size, order in ((1, 2), "nchw"), ((3, 4), "nhwc"):
        shared = {"padding": ((7, 2), (9, 13)), "padding_mode": mode, "order": order}
        case(name, (3, 5), size, (3, 3), **shared).check()
        case(name, (1, 1), size, (2, 3), groups=18, stride=(2, 3), dilation=(3, 1), **shared).check()


@each_pass
@each_order
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "options"),
    [
        ((700, 70), (5, 5), (3, 3), {"padding": 1}),
        ((8, 16), (150, 210), (3, 3), {"padding": 1}),
        ((1, 1), (90, 130), (5, 5), {"groups": 40, "stride": 2}),
        ((2, 3), (70000,), (5,), {"dilation": 900}),
        ((3, 2), (2, 3), (3, 3), {"padding": 1, "batch": 700}),
    ],
    ids=["deep", "large", "large depthwise", "long", "many samples"],
)
def test_layers_that_take_several_blocks(name, order, channels, size, kernel, options):
    case(name, channels, size, kernel, order=order, **options).check(configs=1)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride"), [((33, 1), 64, 16), ((5, 2), 7, 7), ((4, 3), 3, 9), ((2, 20), 16, 8)]
)
@each_order
def test_transposed_layers_with_many_phases(isa, order, channels, kernel, stride):
    for padding in (0, 3, "same", "causal"):
        case(
            "conv_transpose", channels, (21,), (kernel,), stride=stride, padding=padding, order=order
        ).check()


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("layer", LAYERS)
@each_order
def test_post_ops_follow_the_bias_on_every_solver(isa, rng, name, layer, order):
    call = layer_case(name, layer, order=order)
    shape = call.expected.shape
    skip, row = integers(rng, shape), integers(rng, shape[-1:], "int16")
    scale = integers(rng, shape[-1 if order == "nhwc" else 1])
    call.with_options(post=[fc.ops.add(skip), "relu"]).check()
    call.with_options(post=["abs", fc.ops.linear(scale, 2), fc.ops.sub(row), fc.ops.maximum(skip)]).check()


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("size", "kernel", "options"),
    [
        ((7, 7), (1, 1), {"stride": 2, "padding": 3}),
        ((9, 9), (3, 3), {"dilation": 6, "padding": 6, "groups": 2}),
        ((3, 4, 5), (3, 5, 7), {"stride": (1, 2, 3), "padding": [(1, 1), (9, 0), (2, 8)]}),
        ((2,), (3,), {"stride": 5, "padding": [(4, 4)]}),
    ],
)
def test_taps_on_padding_are_skipped_with_the_same_sums(isa, size, kernel, options, order):
    call = case("conv", (70, 37), size, kernel, batch=4, order=order, post="relu", **options)
    plan = call.explain(method="dense_channels")
    assert plan.config.skip_padding
    call.hold(call.run(method=plan.method), plan)
