"""Against PyTorch and ONNX Runtime, and weights brought from ONNX and Keras."""

import numpy as np
import pytest
from rnn_samples import assert_close, leaves, sample

import fastconv as fc

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("cell", ["tanh", "relu", "lstm", "lstm+projection", "gru"])
@pytest.mark.parametrize("direction", ["forward", "concat"])
def test_both_passes_match_pytorch(cell, direction):
    torch = pytest.importorskip("torch")
    call = sample(cell, 6, 4, 7, 19, 2, direction, batch_first=True)
    call.lengths = torch.tensor([2, 6, 1, 4])
    extra = {"relu": {"nonlinearity": "relu"}, "lstm+projection": {"proj_size": 13}}.get(cell, {})
    module = getattr(torch.nn, call.name.upper())(7, 19, 2, bidirectional=direction == "concat", **extra)
    module.load_state_dict({key: torch.from_numpy(value) for key, value in call.weights.items()})
    x, *state = (torch.tensor(a, requires_grad=True) for a in leaves((call.x, call.state)).values())

    def join(parts):
        return tuple(parts) if call.name == "lstm" else parts[0]

    packed = torch.nn.utils.rnn.pack_padded_sequence(x, call.lengths, True, enforce_sorted=False)
    y, final = module(packed, join(state))
    results = list(leaves((torch.nn.utils.rnn.pad_packed_sequence(y, True)[0], final)).values())
    torch.autograd.backward(results, [torch.from_numpy(a) for a in leaves((call.dy, call.dstate)).values()])
    y, *final = (result.detach().numpy() for result in results)
    dweights = {key: value.grad.numpy() for key, value in module.named_parameters()}
    gradients = (x.grad.numpy(), dweights, join([part.grad.numpy() for part in state]))
    call.weights = module.state_dict()
    assert_close(call.both_passes(), ((y, join(final)), gradients))


def run_onnx_node(operator, inputs, attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper = onnx.helper
    outputs = ["Y", "Y_h", "Y_c"][: 3 if operator == "LSTM" else 2]
    names = [name if value is not None else "" for name, value in inputs.items()]
    node = helper.make_node(operator, names, outputs, **attributes)
    inputs = {name: value for name, value in inputs.items() if value is not None}
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in inputs.items()}
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_tensor_value_info(name, types[name], value.shape) for name, value in inputs.items()],
        [helper.make_tensor_value_info(name, types["X"], None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    results = runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return results, {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "attributes", "optional"),
    [
        ("RNN", {}, "B"),
        ("RNN", {"activations": ["Relu"]}, ""),
        ("RNN", {"activations": ["Sigmoid"]}, "B"),
        ("GRU", {}, "B"),
        ("GRU", {"linear_before_reset": 1, "activations": ["Sigmoid", "Tanh"]}, "B"),
        ("LSTM", {"input_forget": 0}, "B"),
        ("LSTM", {}, "BP"),
        ("LSTM", {}, "P"),
    ],
)
def test_from_onnx_matches_onnx_runtime(rng, operator, attributes, optional, direction):
    ways, hidden, rows = 1 + (direction == "bidirectional"), 19, 19 * GATES[operator]

    def random(*shape):
        return rng.uniform(-0.4, 0.4, shape).astype(np.float32)

    x, w, r = random(6, 4, 7), random(ways, rows, 7), random(ways, rows, hidden)
    b = random(ways, 2 * rows) if "B" in optional else None
    p = random(ways, 3 * hidden) if "P" in optional else None
    lengths, h, c = np.array([2, 6, 1, 4], np.int32), random(ways, 4, hidden), random(ways, 4, hidden)
    inputs = {"X": x, "W": w, "R": r, "B": b, "sequence_lens": lengths, "initial_h": h}
    inputs |= {"initial_c": c, "P": p} if operator == "LSTM" else {}
    attributes = {
        name: value * ways if name == "activations" else value for name, value in attributes.items()
    }
    attributes |= {"hidden_size": hidden, "direction": direction}
    (y, *state), as_stored = run_onnx_node(operator, inputs, attributes)
    layer = getattr(fc, operator).from_onnx(w, r, b, p, **as_stored)
    expected = (y.swapaxes(1, 2).reshape(6, 4, -1), tuple(state) if operator == "LSTM" else state[0])
    assert_close(layer(x, (h, c) if operator == "LSTM" else h, lengths), expected)


def test_onnx_layout_1_is_batch_first(rng):
    x, w, r = (rng.standard_normal(shape) for shape in [(6, 4, 7), (1, 5, 7), (1, 5, 5)])
    y, h = fc.RNN.from_onnx(w, r, activations=["Tanh", "Tanh"], activation_alpha=[], clip=None)(x)
    assert_close(fc.RNN.from_onnx(w, r, layout=1, workers=1)(x.swapaxes(0, 1)), (y.swapaxes(0, 1), h))


def keras_outputs(name, x, kernel, recurrent, bias=None):
    """The equations of Keras's layers, with its gate orders: i, f, c, o and z, r, h."""

    def sigmoid(value):
        return 1 / (1 + np.exp(-value))

    h = c = np.zeros((len(x), len(recurrent)))
    resets_after = bias is None or bias.ndim == 2
    input_bias, state_bias = (0, 0) if bias is None else bias if bias.ndim == 2 else (bias, 0)
    outputs = []
    for step in range(x.shape[1]):
        from_x, from_h = x[:, step] @ kernel + input_bias, h @ recurrent + state_bias
        if name == "RNN":
            h = np.tanh(from_x + from_h)
        elif name == "LSTM":
            i, f, g, o = np.hsplit(from_x + from_h, 4)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        else:
            z, r, _ = np.hsplit(sigmoid(from_x + from_h), 3)
            inner = r * np.hsplit(from_h, 3)[2] if resets_after else (r * h) @ np.hsplit(recurrent, 3)[2]
            h = z * h + (1 - z) * np.tanh(np.hsplit(from_x, 3)[2] + inner)
        outputs.append(h)
    return np.stack(outputs, axis=1)


@pytest.mark.parametrize(
    ("name", "bias"),
    [("RNN", (5,)), ("LSTM", (20,)), ("LSTM", None), ("GRU", (15,)), ("GRU", (2, 15)), ("GRU", None)],
)
def test_from_keras_follows_its_equations(rng, name, bias):
    shapes = [(7, 5 * GATES[name]), (5, 5 * GATES[name])] + [bias] * (bias is not None)
    forward, backward = ([rng.uniform(-1, 1, shape) for shape in shapes] for _ in range(2))
    x = rng.standard_normal((4, 6, 7))
    ahead, back = keras_outputs(name, x, *forward), keras_outputs(name, x[:, ::-1], *backward)[:, ::-1]
    from_keras = getattr(fc, name).from_keras
    assert_close(from_keras(forward)(x)[0], ahead)
    assert_close(from_keras(forward + backward)(x)[0], np.concatenate([ahead, back], axis=-1))
    assert_close(from_keras(forward + backward, merge="sum")(x)[0], ahead + back)
