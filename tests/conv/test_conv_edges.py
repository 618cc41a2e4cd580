"""Faults that other libraries have shipped, with values worked out by hand."""

import numpy as np
import pytest
from support.convolutions import (
    DISGUISES,
    LAYERS,
    PASSES,
    Case,
    as_tuple,
    assert_equal,
    case,
    channels_inner,
    layer_case,
)

import fastconv as fc

pytestmark = pytest.mark.usefixtures("isa")
each_pass = pytest.mark.parametrize("name", PASSES)


def ones(*shape):
    return np.ones(shape, np.float32)


def signal(*values):
    return np.array([[values]], np.float32)


def gives(expected, name, *args, **options):
    """Every solver gives `expected`."""
    call = Case(name, args, options)
    call.expected = expected
    call.check()


def test_padding_wider_than_the_kernel():
    y = 0.5 + signal(0, 0, 0, 1, 2, 2, 2, 2, 1, 0, 0, 0)
    gives(y, "conv", ones(1, 1, 5), ones(1, 1, 2), [0.5], padding=4)
    gives(2 * ones(1, 1, 5), "conv_backward_data", ones(1, 1, 12), ones(1, 1, 2), (1, 1, 5), padding=4)
    gradients = signal(5, 5), 12 * ones(1)
    gives(gradients, "conv_backward_weights", ones(1, 1, 5), ones(1, 1, 12), (1, 1, 2), padding=4)


def test_stride_larger_than_the_kernel_zeroes_the_gaps():
    dx, out = signal(1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0), np.nan * ones(1, 1, 11)
    gives(dx, "conv_backward_data", ones(1, 1, 3), ones(1, 1, 2), (1, 1, 11), stride=4, out=out)


@pytest.mark.parametrize("channels", [7, 8, 16, 39, 40, 41])
@pytest.mark.parametrize("lay", [np.asarray, channels_inner])
def test_strided_depthwise_weight_gradient_keeps_its_border_row(channels, lay):
    dw = np.float32([[9, 12, 12], [12, 16, 16], [12, 16, 16]]) * ones(channels, 1, 1, 1)
    args = lay(ones(1, channels, 8, 8)), lay(ones(1, channels, 4, 4)), dw.shape
    gives((dw, 16 * ones(channels)), "conv_backward_weights", *args, stride=2, padding=1, groups=channels)


def test_transposed_with_stride_and_dilation():
    y = signal(1, 0, 0, 2, 0, 0, 2, 0, 0, 2, 0, 0, 1)
    gives(y, "conv_transpose", ones(1, 1, 4), ones(1, 1, 2), stride=3, dilation=3)


def test_output_padding_is_not_zeros():
    options = {"stride": 2, "padding": 1, "output_padding": 1}
    gives(signal(10, 102, 20, 200), "conv_transpose", signal(1, 2), signal(1, 10, 100), **options)


def test_same_with_an_even_kernel_pads_after():
    gives(signal(21, 32, 43, 54, 5), "conv", signal(1, 2, 3, 4, 5), signal(1, 10), padding="same")


def test_same_with_stride_and_dilation():
    x, w = signal(*range(1, 12)), signal(1, 10, 100, 1000)
    y = fc.conv(np.pad(x, ((0, 0), (0, 0), (4, 5))), w, stride=2, dilation=3, method="direct")
    assert y.shape == (1, 1, 6)
    gives(y, "conv", x, w, stride=2, dilation=3, padding="same")


def test_an_empty_batch():
    x, w, y = ones(0, 3, 7, 7), ones(4, 3, 2, 2), ones(0, 4, 6, 6)
    gives(y, "conv", x, w)
    gives(x, "conv_transpose", y, w)
    gives(x, "conv_backward_data", y, w, x.shape)
    gives((0 * w, 0 * ones(4)), "conv_backward_weights", x, y, w.shape)
    assert_equal(fc.Conv(w)(x), y)


@each_pass
@pytest.mark.parametrize(
    ("channels", "size", "kernel"),
    [
        ((1, 6), (9, 7), (3, 2)),
        ((6, 1), (9, 7), (3, 2)),
        ((20, 18), (1, 1), (1, 1)),
        ((1, 1), (1, 1), (1, 1)),
        ((5, 4), (40, 1), (3, 1)),
        ((5, 4), (1, 40, 1), (1, 3, 1)),
    ],
)
def test_axes_of_size_one_do_not_confuse_the_layout(name, channels, size, kernel):
    for order in ("nchw", "nhwc", "view"):
        case(name, channels, size, kernel, batch=2, order=order).check()


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def broadcast(array):
    return np.broadcast_to(array[..., :1], array.shape)


def constant(array):
    return np.broadcast_to(array.dtype.type(2), array.shape)


@each_pass
@pytest.mark.parametrize("disguise", [*DISGUISES, read_only, broadcast, constant])
def test_odd_arrays_are_not_read_as_dense(name, disguise):
    for place, (layer, order) in enumerate([("dense", "nhwc"), ("depthwise", "nchw"), ("grouped", "nhwc")]):
        call = layer_case(name, layer, order=order)
        call.changed(disguise).check()
        call.changed(disguise, only=place).check()


def test_out_may_be_x():
    for layer in (case("conv", (20, 20), (30, 30), (3, 3), padding="same"), layer_case("conv", "depthwise")):
        for plan in layer.plans():
            call = layer.changed(np.copy)
            layer.hold(call.run(out=call.args[0], method=plan.method), plan)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_summed_in_float32(dtype):
    pytest.importorskip("ml_dtypes")
    x = np.ones((3, 2, 32, 32), dtype)
    gradients = np.full((2, 2, 1, 1), 3072, dtype), np.full(2, 3072, dtype)
    gives(gradients, "conv_backward_weights", x, x, (2, 2, 1, 1))
    gives(np.full((1, 1, 1), 3072, dtype), "conv", np.ones((1, 1024, 3), dtype), np.ones((1, 1024, 3), dtype))


def test_a_nan_stays_in_its_window_and_does_not_linger():
    x, y = ones(1, 1, 20), 3 * ones(1, 1, 18)
    x[..., 13], y[..., 11:14] = np.nan, np.nan
    gives(y, "conv", x, ones(1, 1, 3))
    gives(3 * ones(1, 1, 18), "conv", ones(1, 1, 20), ones(1, 1, 3))


@each_pass
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("value", "order"), [(np.nan, "nchw"), (np.inf, "nhwc")])
def test_a_non_finite_input_reaches_only_its_own_outputs(name, layer, value, order):
    call = layer_case(name, layer, order=order)
    poisoned = call.changed(np.copy)
    first = poisoned.args[0]
    first.flat[[0, first.size // 3, first.size - 1]] = value
    poisoned.check()
    call.check()


@each_pass
def test_denormals_are_flushed_on_request_and_inside_a_call_only(name):
    tiny = np.float32(1e-41)
    call = (
        case(name, (1, 1), (1,), (1,), bias=False).changed(np.ones_like).changed(lambda a: a * tiny, only=1)
    )
    call.check(workers=2)
    with fc.config_context(flush_denormals=True):
        result = call.run(workers=2)
    assert (result[0] if isinstance(result, tuple) else result).item() == 0
    assert tiny * np.float32(2) > 0


@each_pass
@pytest.mark.parametrize("layer", ["dense", "depthwise", "long"])
def test_no_solver_multiplies_by_denormal_weights_that_it_is_to_flush(name, layer):
    """Such products are slow. With this input they would also be far from zero."""
    call = layer_case(name, layer, bias=False)
    call.args[0][...] = 1e30
    call.args[1][...] = 0
    call.args[1].flat[::2] = 1e-41
    for plan in call.plans():
        with fc.config_context(flush_denormals=True):
            result = call.run(method=plan.method, workers=2)
        assert not as_tuple(result)[0].any(), plan.method
        assert np.float32(1e-41) * np.float32(2) > 0
