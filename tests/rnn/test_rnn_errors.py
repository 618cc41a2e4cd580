"""Bad input gets an error that names the argument or key."""

import numpy as np
import pytest
from rnn_samples import sample

import fastconv as fc


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh_l1": None}, "lacks 'weight_hh_l1'"),
        ({"weight_ih_l3": ones(76, 19)}, "lacks 'weight_ih_l2'"),
        ({"weight_ih_l999999999": ones(76, 19)}, "lacks 'weight_ih_l2'"),
        ({"bias_ih_l1_reverse": ones(76)}, "lacks 'weight_ih_l0_reverse'"),
        ({"weight_hr_l1": ones(19, 19)}, "lacks 'weight_hr_l0'"),
        ({"weight_xx_l0": ones(76, 7)}, "unknown key 'weight_xx_l0'"),
        ({"weight_ih_l01": ones(76, 7)}, "unknown key 'weight_ih_l01'"),
        ({3: ones(1)}, "unknown key 3"),
        ({"weight_ih": ones(76, 7)}, "both 'weight_ih_l0' and 'weight_ih'"),
        ({"weight_ih_l0": ones(75, 7)}, r"weight_ih_l0 has shape \(75, 7\) but must have \(76, 7\)"),
        ({"weight_ih_l0": ones(76)}, "weight_ih_l0 must be a matrix"),
        ({"weight_hh_l0": ones(0, 0)}, "weight_hh_l0 must be a matrix that is not empty"),
        ({"weight_hh_l0": ones(19, 76)}, "weight_hh_l0 .* from_keras"),
        ({"weight_hh_l0": ones(57, 19)}, "weight_hh_l0 .* fits a GRU"),
        ({"weight_hh_l0": ones(76, 13)}, "weight_hh_l0 .* needs weight_hr_l0"),
        ({"weight_ih_l1": ones(76, 7)}, r"weight_ih_l1 .* \(76, 19\)"),
        ({"bias_hh_l1": ones(1, 76)}, r"bias_hh_l1 .* \(76,\)"),
        ({"weight_peephole_l0": ones(3, 19)}, r"weight_peephole_l0 .* \(57,\)"),
    ],
)
def test_bad_weights_name_their_key(changes, message):
    call = sample("lstm", layers=2)
    call.weights = {key: value for key, value in (call.weights | changes).items() if value is not None}
    for attempt in (call.run, call.layer, call.explain, call.both_passes):
        with pytest.raises(ValueError, match=message):
            attempt()


def test_errors_about_weights_suggest_the_mend():
    call = sample("gru", layers=2, direction="sum")
    with pytest.raises(ValueError, match=r"weight_ih_l1 .* merge='sum'"):
        fc.GRU(call.weights)
    with pytest.raises(ValueError, match=r"reverse=True .* '_reverse'"):
        fc.GRU(call.weights, reverse=True)
    with pytest.raises(ValueError, match=r"pass prefix='net\.'"):
        fc.GRU({f"net.{key}": value for key, value in call.weights.items()})
    with pytest.raises(ValueError, match=r"no key starts with prefix='net\.'"):
        fc.GRU(call.weights, prefix="net.")
    with pytest.raises(ValueError, match="unknown key 'weight_peephole_l0'"):
        fc.GRU(call.weights | {"weight_peephole_l0": ones(57)})
    with pytest.raises(TypeError, match="weights must be a mapping"):
        fc.GRU(list(call.weights.values()))
    with pytest.raises(TypeError, match="bias_ih_l0 must hold"):
        fc.GRU(call.weights | {"bias_ih_l0": np.ones(57, complex)})


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        ("x", ones(7), ValueError, r"x must be \(steps, batch, inputs\) or \(steps, inputs\)"),
        ("x", ones(5, 7, 3), ValueError, "x has 3 inputs .* expects 7; move"),
        ("x", np.ones((5, 3, 7), complex), TypeError, "x must hold"),
        ("x", None, TypeError, "x must be an array"),
        ("state", ones(2, 1, 3, 19), TypeError, r"state of an LSTM must be a pair \(h, c\)"),
        ("state", (ones(1, 3, 19),), ValueError, "state .* got 1 items"),
        ("state", (ones(3, 19), None), ValueError, r"state has h .* needs \(1, 3, 19\).*h\[None\]"),
        ("state", (None, ones(3, 1, 19)), ValueError, "state has c .* batch_first"),
        ("lengths", [1, 2], ValueError, r"lengths has shape \(2,\) but must have \(3,\)"),
        ("lengths", 2, ValueError, "lengths has shape"),
        ("lengths", [1, 6, 2], ValueError, "lengths must be from 0 to the 5 steps of x, got 6 for sample 1"),
        ("lengths", [1, 2, -1], ValueError, "lengths .* got -1"),
        ("lengths", np.array([1, 2, 2**63], np.uint64), ValueError, "lengths must be from 0"),
        ("lengths", [1.5, 2, 3], TypeError, "lengths must hold integers"),
        ("lengths", [True, False, True], TypeError, "lengths must hold integers"),
    ],
)
def test_bad_arguments_are_named(field, value, error, message):
    call = sample("lstm")
    layer = call.layer()
    call.run()
    setattr(call, field, value)
    for attempt in (call.run, call.explain, call.both_passes, lambda: call.run_layer(layer)):
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize(
    ("cell", "option", "value", "error"),
    [
        ("tanh", "activation", "gelu", ValueError),
        ("gru", "linear_before_reset", "no", TypeError),
        ("lstm", "merge", "mean", ValueError),
        ("lstm", "batch_first", 0, TypeError),
        ("lstm", "reverse", None, TypeError),
        ("lstm", "prefix", None, TypeError),
        ("lstm", "method", "winograd", ValueError),
        ("lstm", "workers", 0, ValueError),
        ("lstm", "workers", 1.0, TypeError),
        ("lstm", "bidirectional", True, TypeError),
    ],
)
def test_bad_options_are_named(cell, option, value, error):
    call = sample(cell)
    call.run(workers=1)
    call.options[option] = value
    for attempt in (call.run, call.layer, call.both_passes, lambda: call.explain().method):
        with pytest.raises(error, match=option):
            attempt()


def test_bad_attention_steps_and_gradients_are_named():
    call = sample("gru")
    with pytest.raises(ValueError, match=r"attention has shape \(5, 3, 1\) but must have \(5, 3\)"):
        fc.gru(*call.arguments, ones(5, 3, 1))
    with pytest.raises(ValueError, match=r"x must be \(batch, inputs\) or \(inputs\)"):
        call.layer().step(call.x)
    with pytest.raises(ValueError, match="step needs a layer of one direction"):
        sample("gru", direction="concat").layer().step(call.x[0])
    _, backward = fc.vjp(fc.gru, *call.arguments)
    with pytest.raises(ValueError, match=r"dy has shape \(3, 19\) but y has shape \(5, 3, 19\)"):
        backward(call.dy[0])
    with pytest.raises(ValueError, match="dstate has h"):
        backward(call.dy, call.dy)


def test_a_result_too_large_raises_memory_error():
    call = sample("gru")
    with pytest.raises(MemoryError):
        fc.gru(np.broadcast_to(call.x[0, 0], (2**30, 2**20, 7)), call.weights)


@pytest.mark.parametrize(
    "wrong",
    [
        {"clip": 3.0},
        {"input_forget": 1},
        {"activations": ["HardSigmoid", "Tanh", "Tanh"]},
        {"activation_alpha": [0.5]},
        {"linear_before_reset": 1},
        {"direction": "bidirectional"},
        {"direction": b"backward"},
        {"hidden_size": 6},
        {"layout": 2},
        {"colour": "red"},
        {"W": ones(1, 19, 7)},
        {"R": ones(20, 5)},
        {"B": ones(1, 20)},
        {"P": ones(1, 20)},
    ],
)
def test_from_onnx_names_what_it_cannot_honour(wrong):
    with pytest.raises(ValueError, match=rf"\b{next(iter(wrong))}\b"):
        fc.LSTM.from_onnx(**{"W": ones(1, 20, 7), "R": ones(1, 20, 5), **wrong})


def test_from_onnx_refuses_directions_with_different_activations():
    with pytest.raises(ValueError, match="activations"):
        fc.RNN.from_onnx(
            ones(2, 5, 7), ones(2, 5, 5), direction="bidirectional", activations=["Relu", "Tanh"]
        )


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([ones(7, 15)], {}, "got 1 arrays"),
        ([ones(7, 20), ones(5, 20)], {}, r"recurrent_kernel has shape \(5, 20\) but must have \(5, 15\)"),
        ([ones(15), ones(5, 15)], {}, "kernel must be a matrix"),
        ([ones(7, 15), ones(5, 15), ones(30)], {}, "bias has shape"),
        (
            [ones(7, 15), ones(5, 15), ones(15)],
            {"linear_before_reset": True},
            "means linear_before_reset=False",
        ),
    ],
)
def test_from_keras_names_the_wrong_array(weights, options, message):
    with pytest.raises(ValueError, match=message):
        fc.GRU.from_keras(weights, **options)
