"""The implicit GEMM, with and without tensor cores, against the reference."""

import numpy as np
import pytest
from device_calls import hold, moved, to_device, to_host, wide_case
from support.convolutions import PASSES, assert_equal, case, forced, integers, other_configs

import fastconv as fc
from fastconv import ops, reference

pytestmark = pytest.mark.usefixtures("cupy")
pytest.importorskip("ml_dtypes")


def check(call, math="tf32", configs=0):
    """Small integers are exact in every type."""
    there = moved(call)
    with fc.config_context(float32_math=math):
        hold(call, there.run(method="gemm"), plan := there.explain(method="gemm"))
        for config in other_configs(plan, configs, np.random.default_rng(plan.flops)) if configs else ():
            with forced(plan, config):
                hold(call, there.run(method="gemm"), config)


@pytest.mark.parametrize(
    ("name", "channels", "size", "kernel", "options"),
    [
        ("conv", (8, 20), (5, 7), (3, 3), {"order": "nhwc", "dtype": "float16", "padding_mode": "reflect"}),
        ("conv_transpose", (5, 6), (2, 3, 4), (1, 2, 3), {"stride": (1, 3, 2), "padding": 0}),
        (
            "conv_backward_weights",
            (12, 20),
            (7, 9),
            (3, 2),
            {"stride": 2, "dtype": "bfloat16", "order": "view"},
        ),
        ("conv_backward_weights", (5, 7), (21,), (3,), {"dilation": 2}),
    ],
)
def test_types_orders_ranks_and_phases(name, channels, size, kernel, options):
    check(case(name, channels, size, kernel, **{"batch": 2, "groups": 3, "padding": 1, **options}))


def test_float32_needs_no_tensor_cores_and_takes_post_ops(rng):
    call = case("conv", (6, 12), (5, 8), (3, 3), groups=2, padding=1, order="view")
    post = [ops.add(integers(rng, call.expected.shape)), ops.linear(integers(rng, 24), 2), "relu"]
    check(call.with_options(post=post), "float32")


@pytest.mark.parametrize("name", ["conv", "conv_backward_weights"])
def test_a_nan_meets_no_zero_that_fills_out_a_tile(name):
    call = case(name, (4, 4), (5, 7), (3, 3), groups=2, order="nhwc", dtype="float16")
    call.args[0][0, 0, 0, 0] = call.args[0][0, -1, -1, 5] = np.nan
    check(call)


def test_only_tf32_rounds_the_factors_and_it_rounds_to_nearest():
    values = np.float32([1 + 2**-20, 1 + 2**-10 - 2**-20, 2**-130, np.inf, np.nan, 0])
    values[-1:].view(np.uint32)[0] = 0x7F800001  # a NaN by its last bit alone
    x, w = np.zeros((1, 4, 6), "f"), np.zeros((4, 4, 1), "f")
    x[0, 0], w[0, 0] = values, 1
    with np.errstate(invalid="ignore"):
        for math, expected in {"float32": values, "tf32": np.float32([1, 1 + 2**-10, *values[2:]])}.items():
            with fc.config_context(float32_math=math):
                y = fc.conv(to_device(x), to_device(w), method="gemm")
            assert_equal(y.get()[0, 0], expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"channels": (3, 8)}, "at least 4 inputs and outputs in a group, got 3 and 8"),
        ({"dtype": "float64"}, "summed in float32, got float64"),
        ({"name": "conv_backward_weights"}, 'needs 16-bit floats, or float32_math="tf32"'),
        ({"name": "conv_transpose", "stride": 33}, "product is at most 32, got 33"),
        ({"name": "conv_backward_data", "padding": 1, "padding_mode": "reflect"}, "needs zero padding"),
    ],
)
def test_it_declines_with_a_reason(changes, reason):
    call = case(**{"name": "conv", "channels": (8, 8), "size": (9,), "kernel": (3,), **changes})
    assert reason in moved(call).explain().declined["gemm"]


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_and_configs(gpu, name, dtype, seed):
    check(
        wide_case(np.random.default_rng([seed, len(name), len(dtype), ord(dtype[-1])]), name, dtype),
        configs=2,
    )


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(("dtype", "order"), [("float16", "nhwc"), ("float32", "nchw")])
def test_groups_that_take_several_slices_panels_and_boxes(gpu, name, dtype, order):
    call = case(name, (520, 136), (11, 13), (3, 3), groups=2, stride=2, batch=3, dtype=dtype, order=order)
    check(call, configs=3)


@pytest.mark.parametrize(
    ("dtype", "math"), [("float16", "float32"), ("float32", "tf32"), ("float32", "float32")]
)
def test_long_sums_of_one_sign_do_not_drift(gpu, dtype, math):
    value, error = 1 + 2**-10, 2e-4 if math == "tf32" else 4e-5
    with fc.config_context(float32_math=math, workspace_limit=100):  # a single partial
        x, w = gpu.full((1, 512, 600), value, dtype), gpu.full((4, 512, 512), value, dtype)
        np.testing.assert_allclose(
            fc.conv(x, w, dtype="f", method="gemm").get(), value**2 * 512**2, rtol=error
        )
        if (dtype, math) != ("float32", "float32"):
            x = gpu.full((8, 4, 1 << 16), value, dtype)
            dw, dbias = to_host(fc.conv_backward_weights(x, x, (4, 4, 1), dtype="f", method="gemm"))
            np.testing.assert_allclose(dw, value**2 * 2**19, rtol=error)
            np.testing.assert_allclose(dbias, value * 2**19, rtol=error)


def test_offsets_beyond_32_bits(gpu):
    if gpu.cuda.Device().mem_info[0] < 12 << 30:
        pytest.skip("needs 12 GiB of device memory")
    x, w = gpu.zeros((1, (1 << 28) + 2, 8), "float16"), gpu.ones((8, 8, 1), "float16")
    x[0, -1, -1] = 7
    y = fc.conv(x, w, channels_last=True, method="gemm")
    assert y[0, -2:].get().tolist() == [[0] * 8, [7] * 8]
    dw, _ = fc.conv_backward_weights(x, y, w.shape, channels_last=True, method="gemm")
    assert dw.get()[..., 0].tolist() == [[0] * 7 + [49]] * 8


def test_a_layer_packs_once_for_all_batches_and_can_be_tuned(gpu, rng, cache_folder):
    w = integers(rng, (32, 16, 3, 3), "float16")
    layer = fc.Conv(to_device(w), groups=2, method="gemm")
    for batch in (1, 2, 1):
        x = integers(rng, (batch, 32, 6, 6), "float16")
        assert_equal(to_host(layer(to_device(x))), reference.conv(x, w, groups=2))
    assert len(layer._weighted.w.memory.derived) == 1
    assert fc.tune(layer, to_device(x), budget=3).tuned
    assert_equal(to_host(layer(to_device(x))), reference.conv(x, w, groups=2))
