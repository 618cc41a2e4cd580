"""Bad input gets an error that says what is wrong, before anything is written."""

import numpy as np
import pytest
from support.convolutions import FORWARD, PASSES, case

import fastconv as fc

each_pass = pytest.mark.parametrize("name", PASSES)


def ones(*shape):
    return np.ones(shape, np.float32)


def small(name):
    return case(name, (4, 6), (8, 8), (3, 3))


def refused(call, error, message, **options):
    """The call, `explain` and the layer all raise, even when a good call has just been cached."""
    attempts = [call.run, call.explain]
    if call.name in FORWARD and "out" not in options:
        attempts.append(lambda **options: call.layer(**options)(call.args[0]))
    for attempt in attempts:
        with pytest.raises(error, match=message):
            attempt(**options)


@each_pass
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ({"stride": 1.0}, TypeError, "stride must be an integer, got 1.0"),
        ({"stride": True}, TypeError, "stride must be an integer, got True"),
        ({"stride": (1, 1.0)}, TypeError, "stride must be an integer"),
        ({"stride": None}, TypeError, "stride must be an integer, got None"),
        ({"stride": "11"}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, r"stride .* 2 spatial axes, got \(1, 1, 1\)"),
        ({"stride": 2**64}, ValueError, "stride must be at most"),
        ({"dilation": (1, -1)}, ValueError, "dilation must be at least 1, got -1"),
        ({"dilation": 2**40}, ValueError, "dilation .* span more than"),
        ({"padding": -1}, ValueError, "padding must be at least 0, got -1"),
        ({"padding": False}, TypeError, "padding must be an integer"),
        ({"padding": 0.0}, TypeError, "padding must be an integer"),
        ({"padding": "SAME"}, ValueError, "padding must be one of .*'same'.*got 'SAME'"),
        ({"padding": (1, 1, 1, 1)}, ValueError, r"\(before, after\) pair for each of the 2"),
        ({"padding": ((1, 1, 1), 1)}, ValueError, r"\(before, after\) pair"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"groups": True}, TypeError, "groups must be an integer"),
        ({"groups": 1.0}, TypeError, "groups must be an integer"),
        ({"groups": 5}, ValueError, "groups=5 does not divide"),
        ({"channels_last": 0}, TypeError, "channels_last must be True or False, got 0"),
        ({"dtype": "complex64"}, TypeError, "dtype must be .* got complex64"),
        ({"dtype": bool}, TypeError, "dtype must be .* got bool"),
        ({"dtype": "float33"}, TypeError, "dtype must be a NumPy type, got 'float33'"),
        ({"method": "best"}, ValueError, "method must be one of 'auto', 'direct', .*got 'best'"),
        ({"method": None}, TypeError, "method must be one of"),
        ({"workers": 0}, ValueError, "workers must be from 1"),
        ({"workers": 10**9}, ValueError, "workers must be from 1"),
        ({"workers": -(10**9)}, ValueError, "workers must not be less than"),
        ({"workers": 1.0}, TypeError, "workers must be an integer"),
        ({"workers": True}, TypeError, "workers must be an integer"),
        ({"strides": 1}, TypeError, "strides"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(name, options, error, message):
    call = small(name)
    for good in ({}, {"workers": 1}, {"stride": (1, 1)}):
        call.run(**good)
    refused(call, error, message, **options)


def test_options_of_the_other_passes_are_refused():
    refused(small("conv"), TypeError, "output_padding", output_padding=0)
    refused(small("conv"), ValueError, "padding_mode must be one of .*'circular'", padding_mode="wrap")
    refused(small("conv_transpose"), TypeError, "padding_mode", padding_mode="zeros")
    refused(small("conv_backward_data"), TypeError, "post", post="relu")
    refused(small("conv_backward_weights"), TypeError, "out", out=ones(6, 4, 3, 3))


@each_pass
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (lambda a: a.astype(complex), TypeError, "got dtype complex128"),
        (lambda a: a.astype(object), TypeError, "got dtype object"),
        (lambda a: a.astype(str), TypeError, "must hold integers or floats"),
        (lambda a: a.astype("int64").astype("timedelta64[s]"), TypeError, "must hold integers or floats"),
        (np.ma.masked_array, TypeError, "is a masked array"),
        (lambda a: None, TypeError, "must be an array, got None"),
        (lambda a: [[1], [1, 2]], ValueError, "cannot be read as an array"),
    ],
)
def test_what_is_no_array_of_real_numbers_is_refused(name, place, convert, error, message):
    argument = {"conv_backward_data": ("dy", "w"), "conv_backward_weights": ("x", "dy")}.get(name, "xw")[
        place
    ]
    refused(small(name).changed(convert, only=place), error, f"^{argument} .*{message}")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (
            (ones(1, 224, 9, 3), ones(8, 3, 3, 3)),
            {},
            r"x has 224 channels on axis 1 but w expects 3; if x is \(N, H, W, C\), pass channels_last=True",
        ),
        ((ones(1, 3, 9, 9), ones(8, 3, 3, 3)), {"channels_last": True}, "pass channels_last=False"),
        ((ones(1, 8, 9, 9), ones(8, 1, 3, 3)), {}, "pass groups=8"),
        ((ones(9, 9), ones(8, 3, 3, 3)), {}, r"x has shape \(9, 9\) .* must be \(N, C, H, W\)"),
        ((ones(1, 3, 9, 9), ones(3, 3)), {}, r"w must be \(K, C // groups, \*kernel\).* \(3, 3\)"),
        ((ones(1, 1, 2, 2, 2, 2), ones(1, 1, 1, 1, 1, 1)), {}, "1 to 3 kernel axes"),
        ((ones(1, 3, 9), ones(8, 3, 0)), {}, "none empty"),
        ((ones(1, 3, 4), ones(8, 3, 3)), {"dilation": 2}, r"spatial size \(4,\).* span \(5,\)"),
        ((ones(1, 3, 9), ones(8, 3, 3), ones(3)), {}, r"bias has shape \(3,\) .* pass \(8,\)"),
        ((ones(1, 3, 9), ones(8, 3, 3), 1.0), {}, r"bias has shape \(\)"),
        ((ones(1, 3, 0), ones(8, 3, 1)), {"padding": 1, "padding_mode": "reflect"}, "cannot extend x"),
        ((ones(1, 3, 9), ones(8, 3, 3)), {"post": "rellu"}, "unknown op 'rellu'; the ops are .*relu6"),
        ((ones(1, 3, 9), ones(8, 3, 3)), {"post": fc.ops.add(ones(2, 8, 7))}, r"\(2, 8, 7\).*\(1, 8, 7\)"),
        ((ones(1, 3, 9), ones(8, 3, 3)), {"post": fc.ops.prelu(ones(3))}, "3 values .* 8 channels"),
    ],
)
def test_shapes_that_do_not_fit_are_named(args, options, message):
    call = small("conv")
    call.args = args
    refused(call, ValueError, message, **options)


def test_transposed_sizes_are_checked():
    call = small("conv_transpose")
    refused(call, ValueError, "output_padding must be below max", stride=2, output_padding=(1, 2))
    refused(call, ValueError, "output_padding must be at least 0", output_padding=-1)
    refused(call, ValueError, "trims away the whole result", padding=5)


def test_gradients_name_both_shapes_that_disagree():
    x, w, dy = ones(2, 4, 8, 8), ones(6, 4, 3, 3), ones(2, 6, 6, 6)
    for bad in (ones(2, 6, 7, 6), ones(1, 6, 6, 6), ones(2, 5, 6, 6), ones(6, 6, 6)):
        for attempt in (
            lambda bad=bad: fc.conv_backward_data(bad, w, x.shape),
            lambda bad=bad: fc.conv_backward_weights(x, bad, w.shape),
        ):
            with pytest.raises(ValueError, match="dy") as caught:
                attempt()
            assert str(bad.shape) in str(caught.value)
            assert str(dy.shape) in str(caught.value)


@pytest.mark.parametrize(("name", "argument"), [(PASSES[2], "x_shape"), (PASSES[3], "w_shape")])
def test_a_shape_argument_is_checked(name, argument):
    call = small(name)
    call.run()
    first, second, shape = call.args
    for bad, error in (
        (ones(*shape), TypeError),
        (5, TypeError),
        (None, TypeError),
        (tuple(map(float, shape)), TypeError),
        ((-1, *shape[1:]), ValueError),
    ):
        call.args = first, second, bad
        refused(call, error, argument)


@pytest.mark.parametrize("name", PASSES[:3])
def test_a_bad_out_is_refused_and_left_alone(name):
    call = small(name)
    out = np.full_like(call.expected, 7)
    call.run(out=out.copy())
    frozen = out.view()
    frozen.flags.writeable = False
    aliased = np.lib.stride_tricks.as_strided(out, strides=(0, 0, 0, 4))
    refused(call, ValueError, "out is read-only", out=frozen)
    refused(call, ValueError, "out has shape .* but the result has shape", out=out[0])
    refused(call, ValueError, "out has elements that share memory", out=aliased)
    refused(call, TypeError, "out must be a plain NumPy array, got list", out=out.tolist())
    refused(call, TypeError, "out must be a plain NumPy array", out=np.ma.masked_array(out))
    refused(call, TypeError, "out must have an integer or float type", out=out.astype(complex))
    refused(call, TypeError, "dtype is float64 but out has type float32", out=out, dtype="float64")
    refused(call, ValueError, "workers", out=out, workers=0)
    if name in FORWARD:
        refused(call, ValueError, "does not broadcast", out=out, post=["relu", fc.ops.add(ones(99))])
    assert (out == 7).all()


@each_pass
def test_a_forced_method_fails_with_the_reason_that_explain_gives(name):
    call = case(name, (12, 12), (9, 9), (2, 2), stride=2)
    declined = call.explain().declined
    assert declined
    for method, reason in declined.items():
        with pytest.raises(ValueError, match=method) as caught:
            call.run(method=method)
        assert reason in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x, w: fc.conv(x[0, 0], w[0, 0]), ValueError, r"pass x\[None\] and w\[None, None\]$"),
        (lambda x, w: fc.conv(x, w, padding="reflect"), ValueError, "and padding_mode='reflect'$"),
        (lambda x, w: fc.Conv({"weight": w}), TypeError, "^w must be an array, got dict$"),
        (lambda x, w: fc.ops.relu(x), TypeError, r"call ops.relu\(\)\(x\)$"),
        (lambda x, w: fc.vjp(fc.conv(x, w)), TypeError, r"got an array of shape \(1, 6, 4, 4\)$"),
        (lambda x, w: fc.conv(x, w, post=x), TypeError, r"got an array of shape \(1, 3, 8, 8\)$"),
        (lambda x, w: fc.conv(x, w, groups=w), TypeError, r"got an array of shape \(6, 3, 5, 5\)$"),
    ],
)
def test_a_newcomers_mistake_is_put_plainly(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(ones(1, 3, 8, 8), ones(6, 3, 5, 5))


@pytest.mark.parametrize(("name", "channels"), [("conv", (3, 6)), ("conv_transpose", (6, 3))])
def test_the_mend_for_a_kernel_of_keras_works(name, channels):
    x, w, function = ones(1, 8, 8, 3), ones(5, 5, *channels), getattr(fc, name)
    with pytest.raises(ValueError, match=r"pass np.moveaxis\(w, \(-1, -2\), \(0, 1\)\)$"):
        function(x, w, channels_last=True)
    assert function(x, np.moveaxis(w, (-1, -2), (0, 1)), channels_last=True).shape[-1] == 6
