"""What docs/converting.md says of Keras, against Keras itself."""

import re
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

PAGE = (Path(__file__).parents[2] / "docs" / "converting.md").read_text(encoding="utf-8")
PROSE, _, TABLE = PAGE.partition("### Activations")[2].partition("###")[0].partition("These differ")
ACTIVATIONS = [(name, name) for name in re.findall(r'`("\w+")`', PROSE)]
ACTIVATIONS += re.findall(r"^\| `(.+)` \| `(.+)` \|$", TABLE, re.MULTILINE)
CELLS = {"SimpleRNN": fc.RNN, "GRU": fc.GRU, "LSTM": fc.LSTM}


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return pytest.importorskip("keras")


@pytest.fixture
def run(keras, rng):
    """Gives a layer random weights, biases included, and calls it."""

    def run(layer, x, **options):
        options = keras.tree.map_structure(keras.ops.convert_to_tensor, options)
        layer(x, **options)
        layer.set_weights([rng.uniform(-0.5, 0.5, each.shape) for each in layer.get_weights()])
        return keras.tree.map_structure(keras.ops.convert_to_numpy, layer(x, **options))

    return run


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)


def pages_code(start, **names):
    """The value of the page's assignment that starts so."""
    return eval(re.search(rf"`w = ({re.escape(start)}[^`]*)`", PAGE)[1], {"np": np, **names})


def test_the_page_lists_activations():
    assert len(ACTIVATIONS) >= 16


@pytest.mark.parametrize(("theirs", "ours"), ACTIVATIONS)
def test_activations(theirs, ours, keras, run):
    x = np.linspace(-8, 8, 65, dtype="f")[None]
    expected = run(keras.layers.Activation(eval(theirs, {"keras": keras})), x)
    assert_close(fc.conv(x, np.ones((1, 1, 1), "f"), post=eval(ours, {"fc": fc})), expected)


@pytest.mark.parametrize(
    ("rank", "padding"), [(1, "causal"), *((rank, name) for rank in (1, 2, 3) for name in ("valid", "same"))]
)
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 1, 1), (4, 1, 2), (3, 2, 1), (4, 3, 1), (2, 3, 1)]
)
def test_convolutions(rank, padding, size, stride, dilation, keras, run, rng):
    x = rng.standard_normal((2, *(8, 9, 7)[:rank], 4), "f")
    theirs = {"strides": stride, "dilation_rate": dilation, "padding": padding}
    ours = {"stride": stride, "dilation": dilation, "padding": padding, "channels_last": True}

    expected = run(layer := getattr(keras.layers, f"Conv{rank}D")(6, size, groups=2, **theirs), x)
    kernel, bias = layer.get_weights()
    assert_close(fc.Conv(pages_code("np.moveaxis", kernel=kernel), bias, groups=2, **ours)(x), expected)
    if rank == 2:
        expected = run(layer := keras.layers.DepthwiseConv2D(size, depth_multiplier=2, **theirs), x)
        kernel, bias = layer.get_weights()
        assert_close(
            fc.Conv(pages_code("kernel.transpose", kernel=kernel), bias, groups=4, **ours)(x), expected
        )
    if padding != "causal":
        expected = run(layer := getattr(keras.layers, f"Conv{rank}DTranspose")(3, size, **theirs), x)
        kernel, bias = layer.get_weights()
        if padding == "valid" and stride > size:
            ours["output_padding"] = stride - size
        assert_close(fc.ConvTranspose(pages_code("np.moveaxis", kernel=kernel), bias, **ours)(x), expected)


def test_batch_norm(keras, run, rng):
    x, norm = rng.standard_normal((2, 7, 3), "f"), keras.layers.BatchNormalization()
    y = run(conv := keras.layers.Conv1D(4, 3), x)
    norm.build(y.shape)
    norm.set_weights([*rng.uniform(0.01, 0.1, (4, 4))])
    (kernel, bias), (gamma, beta, mean, var) = conv.get_weights(), norm.get_weights()
    folded = fc.fold_batch_norm(kernel.T, bias, mean=mean, var=var, gamma=gamma, beta=beta, eps=1e-3)
    assert_close(fc.conv(x, *folded, channels_last=True), keras.ops.convert_to_numpy(norm(y)))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "stride"), [(2, None), (3, 1), (3, 2), (4, 1), (4, 3)])
def test_pools(rank, padding, size, stride, keras, run, rng):
    x = rng.standard_normal((2, *(7, 9, 8)[:rank], 3), "f")
    options = {"stride": stride, "padding": padding, "channels_last": True}
    expected = run(getattr(keras.layers, f"MaxPooling{rank}D")(size, stride, padding), x)
    assert_close(fc.max_pool(x, size, **options), expected)
    expected = run(getattr(keras.layers, f"AveragePooling{rank}D")(size, stride, padding), x)
    assert_close(fc.avg_pool(x, size, count_include_pad=False, **options), expected)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("lengths", [(6, 6, 6), (6, 1, 4)])
@pytest.mark.parametrize("option", [None, "go_backwards", "zero_output_for_mask"])
def test_one_way_layers(name, lengths, option, keras, run, rng):
    x, mask = rng.standard_normal((3, 6, 4), "f"), np.arange(6) < np.array(lengths)[:, None]
    first = rng.standard_normal((1 + (name == "LSTM"), 1, 3, 5), "f")
    for sequences in (True, False):
        options = {"return_sequences": sequences, "return_state": True, **({option: True} if option else {})}
        layer = getattr(keras.layers, name)(5, **options)
        expected, *states = run(layer, x, mask=mask, initial_state=list(first[:, 0]))
        ours = CELLS[name].from_keras(layer.get_weights(), reverse=option == "go_backwards")
        y, state = ours(x, tuple(first) if name == "LSTM" else first[0], lengths=mask.sum(1))
        state = np.array(state if name == "LSTM" else [state])[:, 0]
        assert_close(state, np.array(states))
        if not sequences:
            y = y[:, -1] if option == "zero_output_for_mask" else state[0]
        elif option == "go_backwards":
            y = y[:, ::-1]
        elif option is None:
            y = np.where(mask[..., None], y, state[0][:, None])
        assert_close(y, expected)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("merge", ["concat", "sum"])
@pytest.mark.parametrize("sequences", [False, True])
def test_bidirectional_layers(name, merge, sequences, keras, run, rng):
    x, mask = rng.standard_normal((3, 6, 4), "f"), np.arange(6) < np.array([[6], [1], [4]])
    layer = keras.layers.Bidirectional(getattr(keras.layers, name)(5, return_sequences=sequences), merge)
    expected = run(layer, x, mask=mask)
    y, state = CELLS[name].from_keras(layer.get_weights(), merge=merge)(x, lengths=mask.sum(1))
    h = state[0] if name == "LSTM" else state
    assert_close(y if sequences else h.sum(0) if merge == "sum" else np.concatenate(h, axis=-1), expected)


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("SimpleRNN", {"activation": "relu"}, {"activation": "relu"}),
        ("GRU", {"reset_after": False}, {}),
        ("GRU", {"use_bias": False}, {}),
        ("GRU", {"use_bias": False, "reset_after": False}, {"linear_before_reset": False}),
    ],
)
def test_variants_of_cells(name, theirs, ours, keras, run, rng):
    x = rng.standard_normal((3, 6, 4), "f")
    expected = run(layer := getattr(keras.layers, name)(5, return_sequences=True, **theirs), x)
    assert_close(CELLS[name].from_keras(layer.get_weights(), **ours)(x)[0], expected)
