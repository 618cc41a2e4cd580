"""8-bit convolution on a device, against the reference on the centred integers."""

import numpy as np
import pytest
from device_calls import to_device, to_host, wide_case
from support.convolutions import FORWARD, assert_equal, case, random_case

import fastconv as fc
from fastconv import reference

pytestmark = pytest.mark.usefixtures("cupy")


def quantized_call(call, rng, x_type=np.uint8, w_type=np.int8, is_centred=False):
    """Random bytes with zero points, an int32 bias, and their exact sums. Scales are powers of two."""

    def bytes_like(like, dtype):
        array = np.empty_like(like, dtype)
        array[...] = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, like.shape)
        return array

    axis = int(call.name == "conv_transpose")
    x_values, w_values = bytes_like(call.args[0], x_type), bytes_like(call.args[1], w_type)
    channels = w_values.shape[axis]
    x = fc.Quantized(x_values, 0.5, 77)
    zero_points = np.iinfo(w_type).min + 128 if is_centred else bytes_like(np.ones(channels), w_type)
    w = fc.Quantized(w_values, 2.0 ** -rng.integers(3, 6, channels), zero_points, axis)
    zeros = np.reshape(w.zero_point, [-1 if i == axis else 1 for i in range(w.ndim)])
    bias = rng.integers(-999, 999, channels * call.options.get("groups", 1) ** axis).astype(np.int32)
    sums = getattr(reference, call.name)(x_values - 77.0, w_values - zeros, bias, **call.options)
    return [to_device(array) for array in (x, w, bias)], sums


def check_sums(call, *args, **options):
    arrays, sums = quantized_call(call, *args)
    y = getattr(fc, call.name)(*arrays, dtype=np.int32, **call.options, **options)
    assert_equal(to_host(y), sums.astype(np.int32), note=str(call))


@pytest.mark.parametrize(("name", "order"), [("conv", "nhwc"), ("conv_transpose", "nchw")])
def test_sums_are_exact_at_borders_and_in_every_phase(rng, name, order):
    check_sums(case(name, (2, 2), (5, 6), (3, 3), groups=2, stride=2, padding=2, batch=2, order=order), rng)


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_sums_are_exact_on_random_geometry(gpu, rng, name, types):
    for _ in range(10):
        check_sums(random_case(rng, name), rng, *types)


@pytest.mark.parametrize(
    ("name", "order", "types"),
    [("conv", "nhwc", (np.uint8, np.int8)), ("conv_transpose", "nchw", (np.int8, np.uint8))],
)
def test_tensor_cores_make_exact_sums_at_borders_and_in_every_phase(rng, name, order, types):
    call = case(name, (20, 12), (4, 5), (3, 3), groups=2, stride=2, padding=2, order=order)
    check_sums(call, rng, *types, True, method="gemm")


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize("seed", range(6))
def test_tensor_cores_make_exact_sums_on_random_geometry(gpu, name, types, seed):
    rng = np.random.default_rng([seed, len(name), types[0] is np.int8])
    check_sums(wide_case(rng, name, "float32"), rng, *types, True, method="gemm")


def test_real_and_quantized_results_are_those_of_the_cpu(rng):
    (x, w, bias), _ = quantized_call(case("conv", (1, 1), (9,), (3,), groups=4), rng)
    host = [fc.Quantized(a.values.get(), a.scale, a.zero_point, a.axis) for a in (x, w)] + [bias.get()]
    post = ["relu", fc.ops.quantize(4.0, 3, np.uint8)]
    y, expected = (fc.conv(*arrays, groups=4, post=post) for arrays in ((x, w, bias), host))
    assert (y.scale, y.zero_point) == (4.0, 3)
    assert_equal(to_host(y.values), expected.values)
    assert_equal(to_host(y.dequantize()), expected.dequantize())
    wide = {"groups": 4, "dtype": np.float64}
    assert_equal(to_host(fc.conv(x, w, bias, **wide)), fc.conv(*host, **wide))
    assert_equal(to_host(fc.conv(x.dequantize(), w, groups=4)), fc.conv(*host[:2], groups=4))


def test_a_zero_point_needs_no_workspace_and_exact_sums_take_no_post(rng):
    (x, w, _), _ = quantized_call(case("conv", (1, 1), (9,), (3,), groups=4), rng)
    assert fc.explain(fc.conv, x, w, groups=4).workspace_bytes == 0
    with pytest.raises(ValueError, match="takes no post"):
        fc.conv(x, w, groups=4, dtype=np.int32, post="relu")


@pytest.mark.parametrize("size", [9, 10])
def test_the_input_gradient_has_exact_sums(rng, size):
    dy, w = rng.integers(0, 256, (2, 4, 4), np.uint8), rng.integers(-128, 128, (4, 2, 4), np.int8)
    options = {"x_shape": (2, 4, size), "groups": 2, "stride": 2, "padding": [(1, 0)], "dtype": np.int32}
    expected = reference.conv_backward_data(fc.Quantized(dy, 1, 7), fc.Quantized(w, 1), **options)
    dx = fc.conv_backward_data(fc.Quantized(to_device(dy), 1, 7), fc.Quantized(to_device(w), 1), **options)
    assert_equal(to_host(dx), expected)


def test_integers_can_be_tuned(rng, cache_folder, monkeypatch):
    monkeypatch.setattr("fastconv._planner.tuning.search.REDUCED_CONFIGS", 1)
    monkeypatch.setattr("fastconv._cuda.target._MOST_LAUNCHES", 1)
    call = case("conv", (1, 1), (6, 6), (3, 3), groups=8, padding=1)
    assert fc.tune(fc.conv, *quantized_call(call, rng)[0], dtype=np.int32, **call.options).tuned
    check_sums(call, rng)


@pytest.mark.parametrize("order", ["nhwc", "view"])
def test_either_operand_alone_may_be_quantized_along_any_axis(rng, order):
    call = case("conv", (3, 2), (4, 5), (2, 3), batch=2, order=order)
    for place, axis in (0, 2), (1, 1):
        arrays, values = list(call.args[:2]), call.args[place].astype(np.int8)
        count = values.shape[axis]
        given = fc.Quantized(values, 2.0 ** -np.arange(count), np.arange(count, dtype=np.int8), axis)
        arrays[place] = given.dequantize()
        expected = reference.conv(*arrays, **call.options).astype("f")
        arrays[place] = given
        assert_equal(to_host(fc.conv(*map(to_device, arrays), **call.options)), expected)


def test_the_groups_of_a_transposed_pass_share_their_scales(rng):
    call = case("conv_transpose", (2, 3), (5,), (3,), groups=2)
    (x, w, bias), sums = quantized_call(call, rng)
    expected = sums * x.scale * np.tile(w.scale, 2)[:, None]
    for dtype in (np.float32, np.float64):
        y = fc.conv_transpose(x, w, bias, dtype=dtype, **call.options)
        assert_equal(to_host(y), expected.astype(dtype))


def test_with_no_input_channels_integers_give_their_bias():
    x, w = (
        fc.Quantized(np.zeros((1, 0, 3), np.uint8), 0.5, 7),
        fc.Quantized(np.zeros((2, 0, 1), np.int8), 4.0),
    )
    y = fc.conv(*map(to_device, (x, w, np.int32([1, -3]))))
    assert y.get().tolist() == [[[2] * 3, [-6] * 3]]
