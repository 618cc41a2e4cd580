"""Integer convolution gives the exact sums, on every dot product and with every solver."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.guards import SIDES, guarded, guarded_allocations
from support.integers import BYTES, IntegerCase, assert_same, quantized, random_case

import fastconv as fc
from fastconv import Quantized, ops, reference


def test_the_reference_sums_as_the_definition_does(rng):
    x, w = quantized(rng, (3, 9)), quantized(rng, (4, 3, 2), np.int8, 0)
    padded = np.pad(x.values.astype(np.int64) - x.zero_point, [(0, 0), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2, axis=1)
    sums = np.einsum("cit,kct->ki", windows, w.values - w.zero_point[:, None, None].astype(np.int64))
    assert_array_equal(reference.conv(x, w, padding=1, dtype=np.int32), sums)
    assert_allclose(reference.conv(x, w, padding=1), sums * w.scale[:, None] * x.scale, rtol=1e-6)


def test_random_layers_match_the_reference(dot):
    for seed in range(50):
        random_case(seed).check()


@pytest.mark.parametrize("side", SIDES)
def test_nothing_is_touched_outside_the_arrays(isa, side):
    for seed in range(30):
        case = random_case(seed)
        x, w = (Quantized(guarded(q.values, side), q.scale, q.zero_point, q.axis) for q in case.arrays[:2])
        with guarded_allocations(side):
            case._replace(arrays=(x, w, case.arrays[2])).check()


@pytest.mark.parametrize(
    ("channels", "groups", "kernel"), [(136, 1, 3), (72, 1, 1), (200, 200, 3), (96, 24, 5)]
)
def test_layers_of_many_boxes_give_the_same_bits_at_any_thread_count(rng, channels, groups, kernel):
    x = quantized(rng, (1, 21, 45, channels))
    w = quantized(rng, (channels, channels // groups, kernel, kernel), np.int8, 0, centred=True)
    options = {"padding": "same", "groups": groups, "channels_last": True}
    case = IntegerCase.of("conv", x, w, post=ops.quantize(0.4, 100, np.uint8), **options)
    for method in case.methods():
        alone = case.run(method=method, workers=1)
        assert_same(alone, case.expected)
        assert_array_equal(case.run(method=method, workers=3).values, alone.values)
        with fc.config_context(workspace_limit=100_000 if "winograd" in method else 30_000):
            assert_array_equal(case.run(method=method).values, alone.values)


@pytest.mark.parametrize(
    ("height", "stride", "dilation"),
    [(1, 1, 1), (2, 1, 1), (2, 2, 1), (3, 1, 1), (3, 2, 1), (4, 2, 1), (3, 1, (3, 2))],
)
def test_the_rolling_depthwise_tile_gives_the_bytes_of_the_other(dot, rng, height, stride, dilation):
    for channels, width, dtype in (
        (16, 7, np.int8),
        (58, 13, np.uint8),
        (35, 3, np.uint8),
        (80, 37, np.int8),
    ):
        x, w = (
            quantized(rng, (2, 19, width, channels), dtype),
            quantized(rng, (channels, 1, height, 3), np.int8, 0, True),
        )
        options = {
            "stride": stride,
            "dilation": dilation,
            "padding": 1,
            "groups": channels,
            "channels_last": True,
        }
        case = IntegerCase.of("conv", x, w, post=["relu6", ops.quantize(0.03, 9, dtype)], **options)
        rolled = case.run(method="integer_depthwise", out=guarded(~case.expected.values, "end"))
        assert_same(rolled, case.expected)
        assert_array_equal(case.run(method="integer_dense").values, rolled.values)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("padding", [[(1, 1), (1, 1)], [(2, 3), (2, 3)]])
def test_padding_stands_for_the_zero_point(dot, rng, name, groups, padding):
    x, w = (
        Quantized(np.full((1, 4, 7, 7), 77, np.uint8), 1, 77),
        quantized(rng, (4, 4 // groups, 3, 3), np.int8),
    )
    case = IntegerCase.of(name, x, w, padding=padding, groups=groups, stride=2, dtype=np.int32)
    assert not case.expected.any()
    case.check()


@pytest.mark.parametrize(("weight", "expected"), [(127, 194310), (-128, -195840)])
def test_byte_products_do_not_saturate(dot, weight, expected):
    for shape in ((6, 1, 1), (1, 6, 1), (1, 1, 6)):
        x, w = (
            Quantized(np.full(shape, 255, np.uint8), 1),
            Quantized(np.full((1, *shape), weight, np.int8), 1),
        )
        for method in fc.explain(fc.conv, x, w).candidates:
            assert fc.conv(x, w, dtype=np.int32, method=method).item() == expected


def test_no_sum_wraps(dot):
    x = Quantized(np.full((34_000, 1), 255, np.uint8), 1)
    w = Quantized(np.full((1, 34_000, 1), 127, np.int8), 0.5, -128)
    assert fc.conv(x, w, dtype=np.int32).item() == 2**31 - 1
    assert fc.conv(x, w).item() == fc.Conv(w)(x).item() == pytest.approx(34_000 * 255 * 255 / 2, rel=1e-4)


def test_a_huge_bias_does_not_wrap_a_real_result():
    x, w = Quantized(np.full((1, 1), 100, np.uint8), 1), Quantized(np.full((1, 1, 1), 100, np.int8), 2**-31)
    assert fc.conv(x, w, np.array([2**31 - 1], np.int32)).item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("dtype", BYTES)
def test_dead_channels_give_their_bias(dot, rng, dtype):
    w = rng.standard_normal((4, 5, 3)) * np.array([0, 1e-15, 1e-44, 1])[:, None, None]
    w, x = Quantized.from_float(w, dtype, axis=0), quantized(rng, (5, 20))
    assert ((w.scale > 0) & np.isfinite(w.scale)).all()
    assert_array_equal(fc.conv(x, w, np.ones(4))[:3], 1)
    assert_array_equal(fc.conv(x, w, np.ones(4), post=ops.quantize(0.1)).values[:3], 10)


@pytest.mark.parametrize("before", [[], ["abs"]])
def test_halves_round_to_even_before_the_zero_point_is_added(dot, before):
    x, w = Quantized(np.array([[1, 3, 5, 7, 255]], np.uint8), 0.5), Quantized(np.ones((1, 1, 1), np.int8), 1)
    assert fc.conv(x, w, post=[*before, ops.quantize(1, 1)]).values.tolist() == [[1, 3, 3, 5, 127]]
    assert fc.conv(x, w, post=[*before, ops.quantize(1e-12, -5)]).values.tolist() == [[127] * 5]


@pytest.mark.parametrize("groups", [1, 24])
def test_results_are_within_one_of_onnx_runtimes(rng, groups):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    x = Quantized(rng.integers(0, 128, (1, 24, 9, 9), np.uint8), 2**-6, 50)  # its 8-bit products can saturate
    w = quantized(rng, (24, 24 // groups, 3, 3), np.int8, 0, centred=True)
    bias = rng.integers(-9999, 9999, 24, np.int32)
    arrays = [
        x.values,
        np.float32(x.scale),
        np.uint8(50),
        w.values,
        w.scale.astype("f"),
        np.zeros(24, np.int8),
    ]
    arrays += [np.float32(0.11), np.uint8(99), bias]
    constants = [onnx.numpy_helper.from_array(np.asarray(a), f"a{i}") for i, a in enumerate(arrays)]
    node = onnx.helper.make_node(
        "QLinearConv", [c.name for c in constants], ["y"], pads=[1] * 4, group=groups
    )
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, None)
    graph = onnx.helper.make_graph([node], "conv", [], [output], constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    (expected,) = runtime.InferenceSession(model.SerializeToString()).run(None, {})
    result = fc.conv(x, w, bias, padding=1, groups=groups, post=ops.quantize(0.11, 99, np.uint8))
    assert_same(result, Quantized(expected, 0.11, 99))


@pytest.mark.parametrize(("name", "kind"), [("conv", fc.Conv), ("conv_transpose", fc.ConvTranspose)])
def test_one_layer_serves_any_input(rng, name, kind):
    w, bias = quantized(rng, (6, 6, 2, 2), np.int8, int(kind is fc.ConvTranspose)), rng.standard_normal(6)
    options = {"stride": 3, "post": ["relu", ops.quantize(0.1, 5, np.uint8)]}
    layer = pickle.loads(pickle.dumps(kind(w, bias, **options)))
    assert_array_equal(layer.w.values, w.values)
    inputs = [quantized(rng, (6, 5, 8), dtype) for dtype in BYTES * 2]
    for x in [*inputs, inputs[-1], inputs[0].dequantize()]:
        assert_same(layer(x), getattr(reference, name)(x, w, bias, **options))
    assert fc.explain(layer, inputs[0]).method.startswith("integer")


def test_a_layer_owns_its_weights(rng):
    x, w = quantized(rng, (3, 9)), quantized(rng, (4, 3, 2))
    layer, expected = fc.Conv(w, dtype=np.int32), reference.conv(x, w, dtype=np.int32)
    w.values[...] = 0
    assert_same(layer(x), expected)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize("channels_last", [True, False])
def test_a_residual_sum_may_be_written_over_its_operand(dot, rng, name, channels_last):
    x, w = quantized(rng, (2, 20, 20, 20)), quantized(rng, (20, 20, 1, 2), np.int8, centred=True)
    options = {"stride": 2, "channels_last": channels_last}
    skip = quantized(rng, getattr(fc, name)(x, w, **options).shape)
    post = [ops.add(skip), ops.prelu(rng.random(20)), ops.quantize(0.1, 128, np.uint8)]
    case = IntegerCase.of(name, x, w, post=post, **options)
    assert case.run(out=skip.values).values is skip.values
    assert_same(Quantized(skip.values, 0.1, 128), case.expected)


def test_odd_arrays_read_as_dense_ones(rng):
    x, w = quantized(rng, (2, 8, 6, 18)), quantized(rng, (8, 8, 3, 3), np.int8, centred=True)
    last = np.moveaxis(np.moveaxis(x.values, 1, -1).copy(), -1, 1)
    for values in (x.values[::-1, ::-1, :, ::2], last[..., ::-1, 1:], np.broadcast_to(last[:1, :1], x.shape)):
        for weights in (w.values[::-1, :, ::-1], np.asfortranarray(w.values)):
            case = IntegerCase.of("conv", Quantized(values, 1, 9), Quantized(weights, 1), dtype=np.int32)
            case.check()
            for out in (np.empty(case.expected.shape, ">i4"), np.empty_like(case.expected, order="F")):
                assert_array_equal(fc.conv(*case.arrays, out=out), case.expected)


def test_the_result_may_overwrite_the_input(rng):
    x, w = quantized(rng, (8, 30, 30)), quantized(rng, (8, 8, 3, 3))
    case = IntegerCase.of("conv", x, w, padding=1, post=ops.quantize(0.3, 128, np.uint8))
    assert_same(case.run(out=x.values), case.expected)


@pytest.mark.parametrize("shapes", [((0, 3, 7), (4, 3, 2)), ((2, 0, 7), (4, 0, 2)), ((2, 3, 7), (0, 3, 2))])
@pytest.mark.parametrize("options", [{"dtype": np.int32}, {}, {"post": ops.quantize(1e3)}])
def test_empty_arrays_give_the_bias(rng, shapes, options):
    bias = np.full(shapes[1][0], 2**27 + 1, np.int32)
    case = IntegerCase.of("conv", *(quantized(rng, shape) for shape in shapes), bias, **options)
    assert_same(case.run(), case.expected)


def test_real_arguments_and_wide_results_mix_with_integers(rng):
    x, w, bias = quantized(rng, (3, 9)), quantized(rng, (4, 3, 2), axis=0), np.arange(4.0)
    for arrays in ((x, w.dequantize()), (x.dequantize(), w), (x.dequantize(), w.dequantize())):
        for options in ({}, {"post": ops.quantize(0.1)}):
            expected = reference.conv(*arrays, bias, **options)
            assert_same(fc.conv(*arrays, bias, **options), expected)
            assert_same(fc.Conv(arrays[1], bias)(arrays[0], **options), expected)
    assert_allclose(fc.conv(x, w, bias, dtype=float), reference.conv(x, w, bias, dtype=float), rtol=1e-12)
    assert_allclose(fc.conv(x, w, dtype=np.float16), reference.conv(x, w, dtype=np.float16), rtol=1e-3)


def test_a_chain_gives_what_its_layers_give(rng):
    layers = [fc.Conv(quantized(rng, (4, 4, 2)), post=post) for post in (ops.quantize(0.1), None)]
    x = quantized(rng, (4, 9))
    assert_array_equal(fc.Chain(layers)(x, post="relu"), layers[1](layers[0](x), post="relu"))


def test_tuning_keeps_the_sums_exact(cache_folder):
    case = next(case for case in map(random_case, range(70)) if len(case.methods()) == 2)
    assert fc.tune(getattr(fc, case.name), *case.arrays, **case.options, budget=0.1).tuned
    assert_same(case.run(), case.expected)
