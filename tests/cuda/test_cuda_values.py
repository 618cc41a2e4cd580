"""The kernels against the reference, exactly. Without a GPU they are emulated, so each case counts."""

import numpy as np
import pytest
from device_calls import check, check_default, hold, moved, to_device, to_host
from support.convolutions import PASSES, Case, assert_equal, case, channels_inner, integers, layer_case

import fastconv as fc
from fastconv import ops, reference

pytestmark = pytest.mark.usefixtures("cupy")
DEPTHWISE = {"groups": 6, "padding": 1, "batch": 2}


@pytest.mark.parametrize("name", PASSES)
def test_every_solver_on_a_grouped_layer(name):
    stride = 1 if name == "conv_backward_weights" else 2
    check(case(name, (2, 4), (7, 12), (3, 3), groups=3, stride=stride, padding=1, batch=2))


@pytest.mark.parametrize(
    ("name", "channels", "size", "kernel", "options"),
    [
        (
            "conv",
            (1, 1),
            (5, 6, 7),
            (3, 3, 3),
            {"groups": 8, "padding": 1, "order": "nhwc", "dtype": "float16"},
        ),
        (
            "conv",
            (1, 2),
            (13, 9),
            (3, 2),
            {"groups": 3, "dilation": 3, "padding": 7, "padding_mode": "reflect"},
        ),
        (
            "conv_transpose",
            (3, 2),
            (9,),
            (16,),
            {"stride": 12, "dilation": 2, "order": "view", "dtype": "float64"},
        ),
        (
            "conv_backward_data",
            (2, 2),
            (3, 4),
            (2, 3),
            {"stride": 2, "padding": 5, "padding_mode": "symmetric"},
        ),
        (
            "conv_backward_weights",
            (1, 1),
            (11, 9),
            (5, 5),
            {"groups": 20, "order": "nhwc", "dtype": "bfloat16"},
        ),
        (
            "conv_backward_weights",
            (1, 1),
            (9001,),
            (4,),
            {"groups": 2, "padding": 3, "padding_mode": "circular"},
        ),
    ],
)
def test_types_orders_ranks_and_borders(name, channels, size, kernel, options):
    pytest.importorskip("ml_dtypes")
    check_default(case(name, channels, size, kernel, batch=2, **options))


def test_a_nan_beside_an_overhanging_tile_reaches_only_its_own_taps():
    call = case("conv_backward_weights", (1, 1), (13, 19), (3, 3), groups=2)
    call.args[0][..., -1, -1] = np.nan
    assert np.isnan(call.expected[0]).sum() == 2
    check_default(call)


def test_x_and_dy_may_lie_in_different_orders():
    check_default(
        case("conv_backward_weights", (2, 2), (6, 8), (3, 3), **DEPTHWISE).changed(channels_inner, only=1)
    )


def test_operands_broadcast_and_out_accumulates(rng):
    call = case("conv", (1, 1), (5, 8), (3, 3), **DEPTHWISE)
    skip, scale, row = integers(rng, call.expected.shape), integers(rng, 6), integers(rng, 8, "int16")
    call = call.with_options(post=[ops.add(skip), ops.linear(scale, 2), ops.sub(row), "relu"])
    there = moved(call)
    out = there.options["post"][0].args[0]
    assert there.run(out=out) is out
    hold(call, out)


def activations():
    own = {"clip": (-1, 2), "pow": (3,), "linear": (2, 1), "prelu": (0.3,)}
    own |= dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum"), (1.5,))
    return [make(*own.get(name, ())) for name, make in ops.PostOp.makers.items() if name != "quantize"]


@pytest.mark.parametrize("op", activations(), ids=lambda op: op.name)
def test_each_op_is_accurate_and_keeps_a_nan(gpu, op):
    x = np.float32([[[*np.linspace(-12, 12, 199), -80, 80, -1e4, np.nan]]])
    expected = reference.conv(x, np.ones((1, 1, 1), "f"), post=op)
    y = fc.conv(gpu.asarray(x), gpu.ones((1, 1, 1), "f"), post=op)
    np.testing.assert_allclose(y.get(), expected, rtol=2e-5, atol=5e-6)


def test_a_chain_of_activations_is_accurate():
    x, w = np.linspace(-4, 4, 50, dtype="f")[None, None], np.ones((1, 1, 1), "f")
    post = ["gelu", "mish", "silu", "elu", "hardswish", "tanh", "softplus", "log", "leaky_relu", "sigmoid"]
    (y,) = to_host(fc.conv(to_device(x), to_device(w), post=post))
    np.testing.assert_allclose(y, reference.conv(x, w, post=post), rtol=2e-5, atol=5e-6)


def test_integer_results_round_to_even_and_saturate():
    x = np.float32([[[0.5, 1.5, -2.5, 300, -300, np.nan]]])
    y = fc.conv(to_device(x), to_device(np.ones((1, 1, 1), "f")), dtype=np.int8)
    assert_equal(to_host(y), np.int8([[[0, 2, -2, 127, -128, 0]]]))


def stepped(array):
    spread = to_device(np.repeat(array.get(), 2, -1))
    return spread[..., ::2]


def reversed_strides(array):
    return to_device(array.get()[..., ::-1].copy())[..., ::-1]


@pytest.mark.parametrize("disguise", [stepped, reversed_strides])
def test_odd_arrays_are_not_read_as_dense(disguise):
    call = case("conv", (1, 1), (5, 8), (3, 3), **DEPTHWISE)
    there = Case("conv", tuple(map(disguise, moved(call).args)), call.options)
    check_default(call, there)
    out = disguise(to_device(np.full_like(call.expected, np.nan)))
    assert there.run(out=out) is out
    hold(call, out)


@pytest.mark.parametrize("name", ["conv", "conv_backward_weights"])
def test_a_dense_array_need_not_start_on_a_pack(name):
    call = case(name, (1, 1), (4, 8), (3, 3), groups=2, padding=1)
    x, *others = moved(call).args
    shifted = to_device(np.append(np.float32(np.nan), call.args[0]))[1:].reshape(x.shape)
    check_default(call, Case(name, (shifted, *others), call.options))


def test_out_may_be_x():
    call = case("conv", (1, 1), (5, 8), (3, 3), **DEPTHWISE)
    there = moved(call)
    hold(call, there.run(out=there.args[0]))


def test_the_result_has_the_memory_order_of_x():
    call = case("conv", (1, 1), (5, 8), (3, 3), order="view", **DEPTHWISE)
    y = moved(call).run()
    assert y.strides == call.args[0].strides
    hold(call, y)


@pytest.mark.parametrize("name", PASSES)
def test_an_empty_batch(name):
    check_default(case(name, (2, 2), (5, 5), (3, 3), batch=0))


def test_without_input_channels_only_the_bias_counts():
    check_default(case("conv", (0, 2), (5,), (3,)))
    check_default(case("conv_backward_weights", (0, 2), (5,), (3,)))


def test_tuning_stores_a_winner_that_is_right(cache_folder, monkeypatch):
    monkeypatch.setattr("fastconv._planner.tuning.search.REDUCED_CONFIGS", 1)
    monkeypatch.setattr("fastconv._cuda.target._MOST_LAUNCHES", 1)
    for name in ("conv", "conv_backward_weights"):
        call = case(name, (1, 1), (8,), (3,), groups=2)
        there = moved(call)
        method = there.explain().method
        assert not there.explain().tuned
        plan = fc.tune(getattr(fc, name), *there.args, budget=30, method=method, **there.options)
        assert plan.tuned
        assert there.explain(method=method).config == plan.config
        assert not call.explain().tuned
        hold(call, there.run(method=method))
    assert any(cache_folder.iterdir())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_can_be_tuned_and_cleared(gpu, cache_folder, dtype):
    pytest.importorskip("ml_dtypes")
    call = case("conv", (1, 1), (20, 20), (3, 3), groups=8, dtype=dtype, order="nhwc")
    there = moved(call)
    assert fc.tune(fc.conv, *there.args, **there.options).tuned
    hold(call, there.run())
    check_default(case("conv_backward_weights", (0, 2), (5,), (3,), dtype=dtype))


@pytest.mark.parametrize("layer", ["depthwise", "grouped", "volume"])
def test_the_weight_gradient_has_the_same_bits_on_every_run(gpu, rng, layer):
    there = moved(layer_case("conv_backward_weights", layer, 64).changed(lambda a: rng.random(a.shape, "f")))
    for plan in there.plans():
        first = to_host(there.run(method=plan.method))
        for _ in range(10):
            assert_equal(to_host(there.run(method=plan.method)), first)


@pytest.mark.parametrize("name", PASSES)
def test_calls_stay_on_the_current_stream(gpu, name):
    """A graph captures only that stream, and refuses to wait for the device or to copy to the host."""
    call = layer_case(name, "depthwise")
    there = moved(call)
    gpu.cuda.Device().synchronize()
    with gpu.cuda.Stream(non_blocking=True) as stream:
        hold(call, there.run())
        stream.begin_capture()
        result = there.run()
        stream.end_capture().launch()
        hold(call, result)


def test_offsets_beyond_32_bits(gpu):
    if gpu.cuda.Device().mem_info[0] < 12 << 30:
        pytest.skip("needs 12 GiB of device memory")
    x, w = gpu.zeros((1, 2, (1 << 31) + 2), "float16"), gpu.ones((2, 1, 2), "float16")
    x[0, 1, -1] = 7
    y = fc.conv(x, w, stride=1 << 20, groups=2)
    assert (float(y[0, 1, -1]), float(y.sum())) == (7, 7)
    dw, _ = fc.conv_backward_weights(x, y, w.shape, stride=1 << 20, groups=2)
    assert dw.get().tolist() == [[[0, 0]], [[0, 49]]]
    assert fc.conv_backward_data(y, w, x.shape, stride=1 << 20, groups=2, out=x) is x
    assert (x[0, 1, -3:].get().tolist(), int(gpu.count_nonzero(x[0, 0, -9:]))) == ([0, 7, 7], 0)


def test_long_sums_of_one_sign_do_not_drift():
    x, w = np.full((1, 1, 302, 303), 0.1, "f"), np.ones((1, 1, 301, 301), "f")
    (y,) = to_host(fc.conv(to_device(x), to_device(w)))
    np.testing.assert_allclose(y, 0.1 * w.size, rtol=4e-5)
    with fc.config_context(workspace_limit=16):  # a single partial
        x, dy = np.ones((32, 1, 224, 224), "f"), np.full((32, 1, 224, 224), 0.1, "f")
        for gradient in to_host(fc.conv_backward_weights(to_device(x), to_device(dy), (1, 1, 1, 1))):
            np.testing.assert_allclose(gradient, 0.1 * dy.size, rtol=4e-5)
