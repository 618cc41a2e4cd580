"""What goes in and comes out: types, `out`, overlap, memory order, foreign and empty arrays."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.convolutions import (
    DISGUISES,
    FORWARD,
    LAYERS,
    PASSES,
    Case,
    as_tuple,
    assert_equal,
    case,
    channels_inner,
    integers,
    layer_case,
)

import fastconv as fc
from fastconv import reference

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
each_pass = pytest.mark.parametrize("name", PASSES)
each_pass_with_out = pytest.mark.parametrize("name", PASSES[:3])
each_order = pytest.mark.parametrize("order", ["nchw", "nhwc"])


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@each_pass
@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "float16", bfloat16, "float64"], ids=str)
def test_every_real_type_is_read(isa, name, dtype):
    for layer, order in ("dense", "nchw"), ("depthwise", "nhwc"):
        call = layer_case(name, layer, order=order, batch=1).changed(np.abs)
        call.changed(lambda array: array.astype(dtype), only=0, dtype="float32").check()
        call.changed(lambda array: array.astype(dtype), only=1, dtype="float32").check()


@each_pass
@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float32", "float64", "float64"),
        ("float16", "float16", "float16"),
        (bfloat16, bfloat16, bfloat16),
        (bfloat16, "float32", "float32"),
        (bfloat16, "float16", "float32"),
        ("uint8", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("int8", "uint8", "float64"),
        ("bool", "bool", "float64"),
        (">f4", ">f4", "float32"),
    ],
    ids=str,
)
def test_the_result_has_the_common_type(name, first, second, result):
    call = case(name, (2, 3), (6,), (3,))
    call = call.changed(lambda a: a.astype(first), only=0).changed(lambda a: a.astype(second), only=1)
    assert_equal(call.run(), call.with_options(dtype=result).expected)


@each_pass
@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", bfloat16, "float64", ">f4"], ids=str)
def test_every_result_type_is_written(isa, name, dtype):
    for layer, order in ("strided", "nchw"), ("grouped", "nhwc"):
        layer_case(name, layer, order=order).changed(lambda array: 3 * array, dtype=dtype).check()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_results_round_half_to_even_and_saturate(isa, dtype):
    limits = np.iinfo(dtype)
    y = fc.conv([[0.5, 1.5, 2.5, 2.51, 1e30, np.inf, -1e30, np.nan]], [[[1.0]]], dtype=dtype)
    assert y.tolist() == [[0, 2, 2, 3, limits.max, limits.max, limits.min, 0]]


def test_a_float_result_type_sets_the_arithmetic():
    x, w = np.float32([[2**24, 1]]), np.float32([[[1, 1]]])
    assert fc.conv(x, w).item() == 2**24
    assert fc.conv(x, w, dtype="float64").item() == 2**24 + 1
    assert fc.conv(x, w, out=np.empty((1, 1))).item() == 2**24 + 1
    assert fc.conv(x.astype("int32"), w.astype("int32"), dtype="int32").item() == 2**24 + 1


@each_pass
def test_an_integer_input_gets_a_direct_solver(name):
    for call in case(name, (64, 64), (28, 28), (3, 3)), case(name, (1, 1), (20000,), (2000,)):
        assert call.changed(lambda array: array.astype("uint8"), only=0).explain()._solver.direct


@each_pass_with_out
@pytest.mark.parametrize("disguise", [np.copy, channels_inner, *DISGUISES, lambda a: a.astype("int16")])
def test_out_may_lie_in_any_way(isa, name, disguise):
    for layer, order in ("dense", "nchw"), ("depthwise", "nhwc"), ("gapped", "nchw"), ("strided", "nhwc"):
        call = layer_case(name, layer, order=order, batch=1)
        out = disguise(np.full_like(call.expected, 77))
        call.expected = call.expected.astype(out.dtype)
        assert call.run(out=out) is out
        call.check(out=out)


@each_pass_with_out
@pytest.mark.parametrize("layer", LAYERS)
@each_order
def test_nothing_beside_out_is_written(isa, name, layer, order):
    call = layer_case(name, layer, order=order, batch=1)
    frame = np.full([size + 2 for size in call.expected.shape], np.nan, np.float32)
    call.check(out=frame[(slice(1, -1),) * frame.ndim])
    assert np.isnan(frame).all()


@each_pass_with_out
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("layer", ["dense", "depthwise", "gapped"])
def test_out_may_overlap_any_argument(name, place, layer):
    call = layer_case(name, layer)
    size = call.expected.size
    for plan in call.plans():
        memory = np.zeros(size + max(call.args[0].size, call.args[1].size) + 3, np.float32)

        def moved(array, memory=memory):
            memory[3 : 3 + array.size] = array.ravel()
            return memory[3 : 3 + array.size].reshape(array.shape)

        out = memory[:size].reshape(call.expected.shape)
        call.hold(call.changed(moved, only=place).run(out=out, method=plan.method), plan)


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("layer", LAYERS)
@each_order
def test_an_operand_may_be_out_or_overlap_it(isa, rng, name, layer, order):
    call = layer_case(name, layer, order=order, batch=1)
    before = integers(rng, call.expected.shape)
    for plan in call.plans():
        for view in (lambda y: y, lambda y: y[...], np.flip, lambda y: y[..., :1]):
            y = before.copy()
            call.run(
                post=[fc.ops.add(view(y)), fc.ops.sub(view(y)), fc.ops.add(view(y))],
                out=y,
                method=plan.method,
            )
            assert_equal(y, call.expected + view(before), call.tolerance(plan), plan)


@each_pass_with_out
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_the_result_has_the_memory_order_of_the_input(name, channels_last, inner):
    call = layer_case(name, "strided", order="view" if inner else "nchw")
    if channels_last:
        call = call.changed(lambda x: np.moveaxis(x, 1, -1), only=0, channels_last=True)
        if name == "conv_backward_data":
            batch, channels, *size = call.args[2]
            call.args = (*call.args[:2], (batch, *size, channels))
    y = call.run()
    assert_equal(y, call.expected)
    assert np.moveaxis(y, -1 if channels_last else 1, -1 if inner else 1).flags.c_contiguous
    assert y.flags.writeable
    assert y.ctypes.data % 64 == 0


@each_pass
@pytest.mark.parametrize("order", ["nchw", "nhwc", "view"])
def test_the_batch_axis_may_be_left_out(name, order):
    call = layer_case(name, "strided", order=order, batch=1)
    first, second, third = call.args
    if name == "conv_backward_weights":
        assert_equal(Case(name, (first[0], second[0], third), call.options).run(), call.expected)
    else:
        third = third if name in FORWARD else third[1:]
        assert_equal(Case(name, (first[0], second, third), call.options).run(), call.expected[0])


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Subclass(np.ndarray):
    pass


@each_pass
@pytest.mark.parametrize("convert", [OnlyDLPack, memoryview, np.ndarray.tolist, lambda a: a.view(Subclass)])
def test_array_likes_are_accepted(name, convert):
    call = layer_case(name, "grouped", dtype="float64")
    result = call.changed(convert).run()
    assert_equal(result, call.expected)
    assert {type(array) for array in as_tuple(result)} == {np.ndarray}


@each_pass
@pytest.mark.parametrize("order", ["nchw", "nhwc", "view"])
@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_no_input_is_copied_whole(name, order, dtype):
    call = case(name, (4, 4), (8, 8), (3, 3), padding=1, order=order, dtype=dtype).with_options(
        dtype="float32"
    )
    shape = (1, 1024, 1024, 4) if order == "nhwc" else (1, 4, 1024, 1024)
    image = channels_inner(np.zeros(shape, dtype)) if order == "view" else np.zeros(shape, dtype)
    call.args = (image, image if name == "conv_backward_weights" else call.args[1], call.args[2])
    if name == "conv_backward_data":
        call.args = (*call.args[:2], shape)
    result_bytes = 0 if name == "conv_backward_weights" else 4 * image.size
    assert peak_bytes(lambda: call.run(workers=1)) - result_bytes < image.size


def test_memory_maps_serve_as_x_and_out(tmp_path, rng):
    x, w = integers(rng, (1, 2, 50, 60), "uint16"), integers(rng, (3, 2, 3, 3))
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "float32", (1, 3, 48, 58))
    assert fc.conv(np.load(tmp_path / "x.npy", mmap_mode="r"), w, out=out) is out
    out.flush()
    assert_equal(np.load(tmp_path / "y.npy"), reference.conv(x, w))


@each_pass
@each_order
@pytest.mark.parametrize(
    ("channels", "size", "options"),
    [
        ((3, 4), (5, 5), {"batch": 0}),
        ((3, 4), (5, 5), {"batch": 0, "padding": 1, "stride": 2, "groups": 2}),
        ((0, 4), (5, 5), {}),
        ((3, 0), (5, 5), {}),
        ((3, 4), (0, 5), {"padding": (1, 0)}),
    ],
)
def test_empty_arrays_give_the_bias_or_nothing(name, order, channels, size, options):
    if name == "conv_transpose" and options == {"padding": (1, 0)}:
        options = {}
    call = case(name, channels, size, (2, 2), order=order, **options)
    assert_equal(call.run(), call.expected)
    if name in FORWARD:
        assert_equal(call.layer(post="relu")(call.args[0]), np.maximum(call.expected, 0))


@pytest.mark.parametrize("padding", ["same", "causal"])
def test_an_empty_signal_gives_an_empty_result(padding):
    x, w, options = np.ones((2, 3, 0)), np.ones((4, 3, 5)), {"padding": padding, "stride": 2}
    y = fc.conv(x, w, np.ones(4), **options)
    assert y.shape == (2, 4, 0)
    assert_equal(fc.conv_transpose(y, w, **options), x)
    assert_equal(fc.conv_backward_data(y, w, x.shape, **options), x)
    assert_equal(fc.conv_backward_weights(x, y, w.shape, **options), (0 * w, np.zeros(4)))


@each_pass
def test_the_arguments_are_left_as_they_were(name):
    call = layer_case(name, "dense")
    before = call.changed(np.copy)
    call.check()
    for now, then in zip(call.args, before.args, strict=True):
        np.testing.assert_array_equal(now, then)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "stride", "groups"),
    [
        ((40, 19, 3, 3), 1, 1),
        ((32, 16, 3, 2), 2, 2),
        ((20, 2, 1, 8), 4, 1),
        ((18, 17, 5, 1), 1, 1),
        ((16, 24, 2, 1, 3), 2, 1),
        ((16, 4, 3), 1, 4),
    ],
)
def test_channels_last_weights_give_the_bits_of_c_ordered_ones(rng, shape, stride, groups, transposed):
    w, function = rng.standard_normal(shape, "f"), fc.conv_transpose if transposed else fc.conv
    turned = np.moveaxis(np.moveaxis(w, 1, -1).copy(), -1, 1)
    x = rng.standard_normal((2, shape[0] if transposed else shape[1] * groups, *[12] * (w.ndim - 2)), "f")
    for method in fc.explain(function, x, w, stride=stride, groups=groups).candidates:
        options = {"stride": stride, "groups": groups, "method": method}
        assert_array_equal(function(x, turned, **options), function(x, w, **options), method)
