"""The reference recurrent layers, against PyTorch, ONNX Runtime and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastconv import reference

STEPS, INPUTS, HIDDEN = 6, 3, 5
LENGTHS = [2, 6, 1, 4]
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def random_problem(kind, layers=2, directions=2, merge="concat", peephole=False, projection=0):
    rng = np.random.default_rng(0)
    rows, size = GATES[kind] * HIDDEN, projection or HIDDEN
    weights = {}
    for layer, direction in np.ndindex(layers, directions):
        inputs = size * (directions if merge == "concat" else 1) if layer else INPUTS
        shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, size), "bias_ih": rows, "bias_hh": rows}
        if peephole:
            shapes["weight_peephole"] = 3 * HIDDEN
        if projection:
            shapes["weight_hr"] = (size, HIDDEN)
        for name, shape in shapes.items():
            weights[f"{name}_l{layer}{'_reverse' * direction}"] = rng.normal(0, 0.5, shape)
    h, c = (rng.normal(size=(layers * directions, len(LENGTHS), width)) for width in (size, HIDDEN))
    return rng.normal(size=(STEPS, len(LENGTHS), INPUTS)), weights, (h, c) if kind == "lstm" else h


def tree_map(function, tree, *others):
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *items) for items in zip(tree, *others, strict=True))
    return function(tree, *others)


def tree_dot(left, right):
    terms = []
    tree_map(lambda a, b: terms.append((a * b).sum()), left, right)
    return sum(terms)


def random_like(tree):
    rng = np.random.default_rng(1)
    return tree_map(lambda array: rng.normal(size=array.shape), tree)


def assert_trees_close(got, expected, atol=1e-12):
    tree_map(lambda a, b: assert_allclose(a, b, atol=atol), got, expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("kind", "options", "peer_options"),
    [
        ("rnn", {}, {}),
        ("rnn", {"activation": "relu"}, {"nonlinearity": "relu"}),
        ("gru", {}, {}),
        ("lstm", {}, {}),
        ("lstm", {}, {"proj_size": 2}),
    ],
)
def test_results_and_gradients_match_pytorch(kind, options, peer_options, directions):
    torch = pytest.importorskip("torch")
    x, weights, state = random_problem(
        kind, directions=directions, projection=peer_options.get("proj_size", 0)
    )
    module = getattr(torch.nn, kind.upper())(INPUTS, HIDDEN, 2, bidirectional=directions == 2, **peer_options)
    module.double().load_state_dict(tree_map(torch.tensor, weights))
    peer_x, peer_state = tree_map(lambda array: torch.tensor(array, requires_grad=True), (x, state))
    packed = torch.nn.utils.rnn.pack_padded_sequence(peer_x, LENGTHS, enforce_sorted=False)
    packed, final = module(packed, peer_state)
    expected = (torch.nn.utils.rnn.pad_packed_sequence(packed)[0], final)
    dy, dstate = random_like(expected)
    tree_dot(expected, tree_map(torch.tensor, (dy, dstate))).backward()

    padding = np.arange(STEPS)[:, None] >= LENGTHS
    x[padding] = dy[padding] = np.nan
    result, backward = reference.vjp(getattr(reference, kind), x, weights, state, lengths=LENGTHS, **options)
    assert_trees_close(result, tree_map(lambda tensor: tensor.detach(), expected))
    gradients = tree_map(lambda leaf: leaf.grad, (peer_x, dict(module.named_parameters()), peer_state))
    assert_trees_close(gradients, backward(dy, dstate))
    assert_trees_close(gradients, backward(dy, dstate))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lstm", {}),
        ("gru", {"linear_before_reset": True}),
        ("gru", {"linear_before_reset": False}),
        ("rnn", {"activation": "sigmoid"}),
    ],
)
def test_peepholes_and_gru_forms_match_onnx_runtime(kind, options, direction):
    helper = pytest.importorskip("onnx").helper
    runtime = pytest.importorskip("onnxruntime")
    suffixes = ["_l0", "_l0_reverse"][: 1 + (direction == "bidirectional")]
    x, weights, state = random_problem(kind, 1, len(suffixes), peephole=kind == "lstm")

    def reordered(name, order={"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}[kind]):
        blocks = [np.split(weights[name + suffix], len(order)) for suffix in suffixes]
        return np.stack([np.concatenate([gates[i] for i in order]) for gates in blocks])

    feeds = {"x": x, "w": reordered("weight_ih"), "r": reordered("weight_hh")}
    feeds |= {"b": np.hstack([reordered("bias_ih"), reordered("bias_hh")]), "lengths": np.array(LENGTHS)}
    if kind == "lstm":
        feeds |= {"h": state[0], "c": state[1], "p": reordered("weight_peephole", [0, 2, 1])}
    else:
        feeds["h"] = state
    feeds = {name: a.astype(np.int32 if name == "lengths" else np.float32) for name, a in feeds.items()}
    outputs = ["y", "y_h", "y_c"][: 2 + (kind == "lstm")]
    attributes = {"activations": ["Sigmoid"] * len(suffixes)} if kind == "rnn" else options
    graph = helper.make_graph(
        [
            helper.make_node(
                kind.upper(), feeds, outputs, hidden_size=HIDDEN, direction=direction, **attributes
            )
        ],
        kind,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)])
    y, *final = runtime.InferenceSession(model.SerializeToString()).run(None, feeds)
    expected = (np.concatenate(y.swapaxes(0, 1), axis=-1), tuple(final) if kind == "lstm" else final[0])
    got = getattr(reference, kind)(
        x, weights, state, lengths=LENGTHS, reverse=direction == "reverse", **options
    )
    assert_trees_close(got, expected, atol=1e-5)


@pytest.mark.parametrize(("directions", "merge"), [(1, "concat"), (2, "concat"), (2, "sum")])
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("rnn", {}, {"activation": "sigmoid"}),
        ("lstm", {"peephole": True}, {}),
        ("lstm", {"peephole": True, "projection": 2}, {}),
        ("gru", {}, {"linear_before_reset": True}),
        ("gru", {}, {"linear_before_reset": False}),
    ],
)
def test_gradients_match_finite_differences(kind, shape, options, directions, merge):
    x, weights, state = random_problem(kind, 2, directions, merge, **shape)
    args = (x.swapaxes(0, 1), weights, state)
    if kind == "gru":
        args += (np.random.default_rng(2).random(args[0].shape[:2]),)
    options = {
        "lengths": [3, 6, 0, 4],
        "batch_first": True,
        "merge": merge,
        "reverse": directions == 1,
        **options,
    }
    function = getattr(reference, kind)
    result, backward = reference.vjp(function, *args, **options)
    dresult = random_like(result)
    gradients = backward(*dresult)
    assert len(gradients) == len(args)
    for i, nudge in enumerate(random_like(args)):
        moved = (tree_map(lambda a, b, size=size: a + size * b, args[i], nudge) for size in (1e-6, -1e-6))
        up, down = (tree_dot(function(*args[:i], arg, *args[i + 1 :], **options), dresult) for arg in moved)
        assert tree_dot(gradients[i], nudge) == pytest.approx((up - down) / 2e-6, rel=1e-6)


def test_each_sample_gives_what_it_gives_alone():
    x, weights, state = random_problem("gru")
    lengths, attention = [2, 6, 0, 4], np.random.default_rng(2).random(x.shape[:2])
    y, h = reference.gru(x.swapaxes(0, 1), weights, state, attention.T, lengths=lengths, batch_first=True)
    for i, length in enumerate(lengths):
        alone = reference.gru(x[:length, i], weights, state[:, i], attention[:length, i])
        assert_trees_close((y[i, :length], h[:, i]), alone)
        assert not y[i, length:].any()
    assert_array_equal(h[:, 2], state[:, 2])


def test_sum_adds_the_directions():
    x, weights, _ = random_problem("lstm", layers=1)
    both, _ = reference.lstm(x, weights)
    assert_allclose(reference.lstm(x, weights, merge="sum")[0], both[..., :HIDDEN] + both[..., HIDDEN:])


def test_gru_variants_and_attention_by_their_equations():
    weights = {"weight_ih": np.zeros((3, 1)), "weight_hh": np.zeros((3, 1)), "bias_hh": [0, 0, 1]}
    assert reference.gru([[0]], weights)[0].item() == pytest.approx(0.2311, abs=5e-5)
    assert reference.gru([[0]], weights, linear_before_reset=False)[0].item() == pytest.approx(
        0.3808, abs=5e-5
    )
    assert reference.gru([[0]], weights, [[2]], [0.8])[0].item() == pytest.approx(
        0.1 * 2 + 0.9 * np.tanh(0.5)
    )


@pytest.mark.parametrize("bias", [9, -9, 95, -95, 1e30, -1e30])
def test_huge_gate_biases_stay_finite(bias):
    x, weights, _ = random_problem("lstm", 1, 1)
    weights["bias_ih_l0"][:] = bias
    assert (np.abs(reference.lstm(x, weights)[0]) <= 1).all()


def test_gradients_have_the_structure_of_the_arguments():
    x, weights, (h, _) = tree_map(np.float32, random_problem("lstm", 1, 1))
    named = {f"net.{kind}": weights[f"{kind}_l0"] for kind in ("weight_ih", "weight_hh")}
    (y, _), backward = reference.vjp(reference.lstm, x, named | {"head.weight": 0}, prefix="net.")
    dx, dweights, dstate = backward(y)
    assert (y.dtype, dx.dtype, dweights.keys(), dstate) == (np.float32, np.float32, named.keys(), None)
    _, backward = reference.vjp(reference.lstm, x, weights, (h, None))
    dh, dc = backward(None, (h, None))[2]
    assert (dh.shape, dc) == (h.shape, None)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"weight_hr_l0": np.ones((2, HIDDEN))}, {}, "unknown key 'weight_hr_l0'"),
        ({"bias_ih_l1": np.ones(15)}, {}, "lacks 'weight_ih_l1'"),
        ({"bias_hh_l0": np.ones(4)}, {}, "bias_hh_l0 must have shape"),
        ({}, {"lengths": [1, 2, 3, 7]}, "lengths"),
        ({}, {"state": np.ones((1, HIDDEN))}, "state"),
        ({}, {"merge": "mean"}, "merge"),
    ],
)
def test_bad_arguments_are_named(change, options, message):
    x, weights, _ = random_problem("gru", 1, 1)
    with pytest.raises(ValueError, match=message):
        reference.gru(x, weights | change, **options)
