"""Prepared layers, and the caches that let a repeated call skip its checks."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support.convolutions import (
    DISGUISES,
    FORWARD,
    LAYERS,
    PASSES,
    assert_equal,
    case,
    channels_inner,
    integers,
    layer_case,
)

import fastconv as fc
from fastconv import reference

each_layer = pytest.mark.parametrize("name", FORWARD)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("form", [tuple, list, np.array, lambda values: [np.array(v) for v in values]])
def test_options_count_by_value_in_any_form(name, form):
    for padding, dilation in ((1, 1), (1, 1)), ((2, 2), (2, 2)), ((1, 3), (1, 3)):
        call = case(name, (2, 3), (9, 9), (3, 3), padding=padding, dilation=dilation)
        assert_equal(call.run(padding=form(padding), dilation=form(dilation)), call.expected)


def test_a_shape_given_as_an_array_counts_by_value():
    dy, w = np.ones((1, 1, 3)), np.ones((1, 1, 2))
    for size in (6, 7):
        assert fc.conv_backward_data(dy, w, np.array([1, 1, size]), stride=2).shape == (1, 1, size)
    for taps in (1, 2):
        dw, _ = fc.conv_backward_weights(np.ones((1, 1, 6)), dy, np.array([1, 1, taps]), stride=2)
        assert dw.shape == (1, 1, taps)


@pytest.mark.parametrize("name", PASSES)
def test_a_function_keeps_nothing_of_its_arrays(name):
    call = layer_case(name, "dense")
    call.run()
    call.args[1][...] *= 2
    call.check()
    alive = [weakref.ref(array) for array in call.args[:2]]
    del call
    gc.collect()
    assert [array() for array in alive] == [None, None]


@each_layer
@pytest.mark.parametrize("layer_name", LAYERS)
def test_one_layer_takes_any_size_order_and_type(rng, name, layer_name):
    call = layer_case(name, layer_name)
    layer, (x, *weights) = call.layer(method="direct"), call.args
    for change in (np.asarray, channels_inner, *DISGUISES, lambda a: a[0], lambda a: a.astype("float64")):
        for size in (np.array(x.shape[2:]), np.array(x.shape[2:]) + rng.integers(1, 20) // (x.ndim - 2)):
            other = change(integers(rng, (rng.integers(1, 3), x.shape[1], *size)))
            assert_equal(layer(other), getattr(reference, name)(other, *weights, **call.options))


@pytest.mark.parametrize("padding", ["same", "causal", 2])
def test_a_transposed_layer_repacks_when_a_short_input_loses_phases(rng, padding):
    w = integers(rng, (3, 2, 5, 7))
    layer = fc.ConvTranspose(w, stride=(3, 4), padding=padding)
    for size in ((1, 1), (4, 5), (1, 3), (2, 1), (2, 2), (1, 1)):
        x = integers(rng, (1, 3, *size))
        assert_equal(layer(x), reference.conv_transpose(x, w, stride=(3, 4), padding=padding))


@pytest.mark.parametrize("kind", [fc.Conv, fc.ConvTranspose])
def test_a_layer_repacks_when_axes_of_size_one_come_and_go(rng, kind):
    w, function = integers(rng, (4, 4, 3, 1)), reference.conv if kind is fc.Conv else reference.conv_transpose
    layer = kind(w)
    for size in ((9, 1), (9, 9), (3, 1), (30, 1)):
        x = integers(rng, (2, 4, *size))
        assert_equal(layer(x), function(x, w))


@each_layer
def test_a_layer_follows_the_settings(name):
    call = layer_case(name, "dense")
    layer = call.layer(method="direct")
    for isa in fc.available_isas() * 2:
        with fc.config_context(isa=isa):
            assert fc.explain(layer, call.args[0]).isa == isa
            assert_equal(layer(call.args[0]), call.expected)


@each_layer
def test_a_layer_owns_its_weights(rng, name):
    call = layer_case(name, "grouped")
    x, w, bias = call.args
    scale = integers(rng, bias.shape)
    expected = call.with_options(post=fc.ops.linear(scale, 1)).expected
    layer = call.layer(post=fc.ops.linear(scale, 1))
    w[...] = bias[...] = scale[...] = np.nan
    assert_equal(layer(x), expected)
    with pytest.raises(ValueError, match="read-only"):
        layer.w[...] = 0


@each_layer
def test_a_post_of_the_call_runs_after_the_layer_s_own(rng, name):
    call = layer_case(name, "strided")
    layer, x = call.layer(post="relu"), call.args[0]
    skip = integers(rng, call.expected.shape)
    expected = np.maximum(call.expected, 0) + skip
    assert_equal(layer(x, post=fc.ops.add(skip)), expected)
    assert layer(x, post=fc.ops.add(skip), out=skip) is skip
    assert_equal(skip, expected)
    assert_equal(layer(x), np.maximum(call.expected, 0))


@each_layer
def test_results_do_not_share_memory(name):
    call = layer_case(name, "strided")
    layer = call.layer()
    assert not np.shares_memory(layer(call.args[0]), layer(call.args[0]))


@each_layer
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copied_layer_gives_the_same(rng, name, clone):
    own = {"padding_mode": "reflect"} if name == "conv" else {"output_padding": 1}
    call = layer_case(name, "grouped", order="nhwc", dilation=(1, 2), **own)
    post = [fc.ops.prelu(integers(rng, 24)), "relu6", fc.ops.add(integers(rng, 24), scale=2)]
    call = call.with_options(post=post, dtype="int16", method="direct", workers=2)
    layer = call.layer()
    assert_equal(layer(call.args[0]), call.expected)
    assert_equal(clone(layer)(call.args[0]), call.expected)
    assert repr(clone(layer)) == repr(layer)


@each_layer
def test_a_pickle_holds_the_raw_weights_and_public_names_only(name):
    call = layer_case(name, "dense")
    layer = call.layer(post="relu")
    fresh = pickle.dumps(layer)
    layer(call.args[0])
    assert len(pickle.dumps(layer)) == len(fresh) < call.args[1].nbytes + 1500
    assert b"fastconv._" not in fresh


def test_a_layer_shows_what_differs_from_the_defaults():
    layer = fc.Conv(np.ones((4, 1, 3), "f"), stride=2, groups=4, post="relu")
    assert repr(layer) == "Conv(<float32 (4, 1, 3)>, stride=(2,), groups=4, post=[ops.relu()])"
