"""What layers, ops and results keep, share and refuse."""

import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import ops, reference

W = np.ones((2, 2, 3), "f")


def recurrent(gates, hidden=2, inputs=2):
    rng = np.random.default_rng(0)
    sizes = {"weight_ih": inputs, "weight_hh": hidden}
    return {key: rng.uniform(-0.1, 0.1, (gates * hidden, size)).astype("f") for key, size in sizes.items()}


ARGUMENTS = {
    fc.Conv: W,
    fc.ConvTranspose: W,
    fc.Chain: [fc.Conv(W)],
    fc.RNN: recurrent(1),
    fc.GRU: recurrent(3),
    fc.LSTM: recurrent(4),
}


def subclass(base, **namespace):
    name = "Own" + base.__name__ + "".join(namespace)
    globals()[name] = type(name, (base,), {"__module__": __name__, **namespace})
    return globals()[name]


@pytest.mark.parametrize("base", ARGUMENTS)
@pytest.mark.parametrize("namespace", [{}, {"__slots__": ("_notes", "owner")}])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_subclass_keeps_its_own_attributes(base, namespace, duplicate):
    layer = subclass(base, **namespace)(ARGUMENTS[base])
    x = np.ones((4, 2, 2 if hasattr(base, "step") else 5), "f")
    layer._notes, layer.owner = ["first"], layer
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert twin.owner is twin
    assert twin._notes == ["first"]
    assert twin._notes is not layer._notes
    assert_array_equal(twin(x)[0], layer(x)[0])


def test_a_subclass_is_called_once():
    class Doubled(fc.Conv):
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    assert Doubled(fc.Quantized(np.int8([[[3]]]), 1))([[1.0]]).item() == 6


@pytest.mark.parametrize("base", ARGUMENTS)
@pytest.mark.parametrize("name", ["stride", "workers", "w", "weights", "layers"])
def test_a_layer_refuses_assignments(base, name):
    layer = base(ARGUMENTS[base])
    with pytest.raises(AttributeError, match=name):
        setattr(layer, name, 2)
    assert weakref.ref(layer)() is layer


def test_recurrent_weights_refuse_changes_but_copy_as_a_dict():
    layer, x = fc.LSTM(recurrent(4)), np.ones((3, 2), "f")
    weights, zeros = layer.weights, np.zeros((8, 2), "f")
    with pytest.raises(TypeError, match="read-only"):
        weights["weight_hh"] = zeros
    for change in (weights.clear, lambda: weights.update(weight_hh=zeros), lambda: weights.pop("weight_hh")):
        with pytest.raises(TypeError, match="read-only"):
            change()
    assert_allclose(fc.lstm(x, weights)[0], layer(x)[0], atol=1e-6)
    for own in (dict(weights), weights.copy(), copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))):
        own["weight_ih"] = zeros
        assert_array_equal(fc.LSTM(own)(x)[0], 0)


@pytest.mark.parametrize(("base", "gates"), [(fc.LSTM, 4), (fc.GRU, 3)])
def test_a_kept_state_does_not_keep_its_output(base, gates):
    layer, x, kept = base(recurrent(gates, 128, 16)), np.ones((200, 1, 16), "f"), []
    first = layer(x)[1]
    tracemalloc.start()
    kept += (layer(x)[1] for _ in range(100))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10 * 200 * 128 * 4
    assert_array_equal(kept, [first] * 100)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "minimum", "maximum"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_an_op_sees_later_changes_to_an_operand_of_no_axes(name, dtype):
    operand, x, w = (
        np.array(1, dtype),
        np.arange(40, dtype="f").reshape(20, 2),
        np.eye(2, dtype="f")[..., None],
    )
    op = getattr(ops, name)(operand)
    layer = fc.Conv(w, post=op, padding="causal", channels_last=True)
    for value in (2, 8):
        operand[...] = value
        expected = reference.apply_post(x, getattr(ops, name)(value))
        for y in (op(x), layer(x), layer.stream(x)[0], fc.conv(x, w, post=op, channels_last=True)):
            assert_array_equal(y, expected)


def test_a_layer_copies_a_scale_of_no_axes():
    scale = np.array(2.0)
    op = ops.linear(scale, 0)
    layer = fc.Conv([[[1.0]]], post=op)
    scale[...] = 3
    assert (op([1.0]).item(), layer([[1.0]]).item()) == (3, 2)


class Variable:
    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal([[1.0, -9999]], -9999)


ROW = np.ma.masked_equal([1.0, -9999], -9999)


@pytest.mark.parametrize("x", [[ROW], ([ROW],), [[[1.0, 2]], [ROW]], [[1.0, np.ma.masked]], Variable()])
def test_masked_arrays_are_refused_at_any_depth(x):
    w = np.ones((1, 1, 2))
    for call in [
        lambda x: fc.conv(x, w),
        lambda x: reference.conv(x, w),
        fc.Conv(w),
        ops.relu(),
        ops.add,
        fc.RNN(recurrent(1)),
        fc.Quantized.from_float,
    ]:
        with pytest.raises(TypeError, match="masked"):
            call(x)


@pytest.mark.parametrize("value", [1e-300, 1e-42, 1e300, np.inf, np.nan])
def test_numpy_error_settings_do_not_reach_a_call(value):
    x, w, bias = np.ones((1, 8, 12, 12)), np.full((8, 8, 3, 3), value), np.full(8, value)
    bytes_x, bytes_w = (fc.Quantized(np.full(a.shape, 9, np.int8), 1e-30) for a in (x, w))
    vast = fc.Quantized(bytes_w.values, 3e38)
    weights = {"weight_ih": np.full((8, 12), value), "weight_hh": np.full((8, 2), value)}
    half = {"padding": 1, "dtype": np.float16, "padding_mode": "reflect"}
    for call in [
        *(lambda m=m: fc.conv(x, w, bias, dtype="f", method=m) for m in fc.explain(fc.conv, x, w).candidates),
        lambda: fc.Conv(w, bias, dtype="f", post=ops.linear(value, 0))(x),
        lambda: fc.conv_backward_data(x, w, x.shape, **half),
        lambda: fc.conv_backward_weights(x, x * 0 + value, w.shape, **half)[0],
        lambda: fc.vjp(fc.conv, x, w, bias, post="tanh", **half)[1](x)[0],
        lambda: fc.conv(bytes_x, bytes_w, bias, post=ops.quantize(3e38)).dequantize(),
        lambda: fc.conv(bytes_x, vast, bias, post=ops.quantize(2e-38)).dequantize(),
        lambda: fc.conv(x, vast),
        lambda: fc.lstm(x[0], weights, (None, np.full((1, 12, 2), value)))[0],
        lambda: fc.fold_batch_norm(w, bias, bias, np.ones(8), bias)[0],
    ]:
        with np.errstate(all="raise"):
            strict = call()
        assert_array_equal(strict, call())
