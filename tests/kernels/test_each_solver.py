"""A few calls that reach every solver of convolutions and recurrent layers, with tails at any vector width.

They are quick enough for an emulator.
"""

import numpy as np
import pytest
from rnn import rnn_samples
from support.convolutions import case
from support.guards import guarded, guarded_allocations
from support.integers import IntegerCase, quantized

import fastconv as fc
from fastconv import reference

#: The channels of a group, the image, the kernel and the options.
LAYERS = {
    "dense": ((18, 35), (6, 19), (3, 3), {"order": "nhwc"}),
    "strided": ((3, 17), (5, 37), (3, 2), {"stride": 2, "padding_mode": "reflect"}),
    "depthwise": ((1, 1), (9, 18), (3, 3), {"groups": 19, "order": "nhwc"}),
    "grouped": ((2, 2), (3, 35), (2, 7), {"groups": 9, "stride": (1, 2)}),
    "few outputs": ((33, 2), (40,), (9,), {"order": "nhwc"}),
}


def check(call):
    with guarded_allocations("end"):
        call.changed(lambda array: guarded(array, "end")).check()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["conv", "conv_backward_weights"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_layers(dtype, name, layer, isa):
    *sizes, options = LAYERS[layer]
    check(case(name, *sizes, dtype=dtype, padding=1, **options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_input_gradient(dtype, isa):
    *sizes, options = LAYERS["strided"]
    check(case("conv_backward_data", *sizes, dtype=dtype, padding=1, **options))


@pytest.mark.parametrize("name", ["conv", "conv_backward_weights"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_workspace(dtype, name, isa):
    call = case(name, (2, 3), (21,), (3,), dtype=dtype, padding=1, method="no_workspace")
    with fc.config_context(workspace_limit=0):
        call.hold(call.run(), call.explain())


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(20, 67, 1), (1, 37, 37)])
@pytest.mark.parametrize("ending", [{"dtype": np.int32}, {"post": ["relu6", fc.ops.quantize(0.05, 7)]}])
def test_integer_layers(ending, inputs, outputs, groups, dot, rng):
    x = quantized(rng, (1, 5, 11, inputs * groups))
    w = quantized(rng, (outputs, inputs, 3, 3), np.int8, 0, centred=True)
    IntegerCase.of("conv", x, w, padding=1, groups=groups, channels_last=True, **ending).check()


def test_a_layer_on_bfloat16_products(bfloat16_dot):
    *sizes, options = LAYERS["dense"]
    call = case("conv", *sizes, padding=1, **options)
    with fc.config_context(float32_math="bfloat16"):
        (plan,) = (plan for plan in call.plans() if "bfloat16" in plan.method)
        call.hold(call.run(method=plan.method), plan)


@pytest.mark.parametrize(
    ("cell", "dtype"), [("lstm+peephole", "float32"), ("gru", "float32"), ("lstm", "float64")]
)
def test_recurrent_layers(cell, dtype, isa):
    call = rnn_samples.sample(cell, 3, 3, 5, 19, 1, "forward", dtype=dtype)
    expected = call.both_passes(reference)
    for method in rnn_samples.METHODS:
        rnn_samples.assert_close(call.both_passes(method=method), expected)
