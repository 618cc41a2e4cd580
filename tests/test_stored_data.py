"""Format 1 of what users keep on disk. Every later release must read it: add cases, but change none."""

import io
import json
import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fastconv as fc
from fastconv import ops, reference
from fastconv._cli import main


class Opcodes(bytes):
    """A piece of a pickle, written without the package's help."""


def spelled(value):
    if type(value) in (dict, list, tuple):
        items = [part for pair in value.items() for part in pair] if type(value) is dict else value
        end = {dict: pickle.DICT, list: pickle.LIST, tuple: pickle.TUPLE}[type(value)]
        return pickle.MARK + b"".join(map(spelled, items)) + end
    return value if type(value) is Opcodes else pickle.dumps(value, 2)[2:-1]


def call(module, name, *args):
    return Opcodes(f"c{module}\n{name}\n".encode() + spelled(args) + pickle.REDUCE)


def instance(name, **state):
    empty = f"cfastconv\n{name}\n".encode() + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return Opcodes(empty + spelled({"format": 1, **state}) + pickle.BUILD)


def load(opcodes):
    return pickle.loads(opcodes + pickle.STOP)


class Contents(pickle.Unpickler):
    """Reads each object of the package as a dict of its name, arguments and state."""

    def find_class(self, module, name):
        if not module.startswith("fastconv"):
            return super().find_class(module, name)

        class Record(dict):
            def __init__(self, *args):
                self.update(name=f"{module}.{name}", args=args)

            def __setstate__(self, state):
                self.update(name=f"{module}.{name}", state=state)

        return Record


def numbers(*shape):
    return np.sin(np.arange(np.prod(shape))).reshape(shape)


def convolution(name, w, bias=None, post=(), **options):
    usual = {"stride": (1,), "padding": "causal", "dilation": (1,), "groups": 1, "channels_last": False}
    usual |= {"padding_mode": "zeros"} if name == "Conv" else {"output_padding": (0,)}
    usual |= {"method": "auto", "workers": None, "dtype": None}
    return instance(name, w=w, bias=bias, post=list(post), options=usual | options)


def recurrent(name, cell, gates, **options):
    weights = {"weight_ih_l0": numbers(2 * gates, 7), "weight_hh_l0": numbers(2 * gates, 2)}
    usual = {"batch_first": False, "reverse": False, "merge": "concat", "method": "auto", "workers": None}
    return instance(name, cell=cell, weights=weights, options=usual | options), weights


X, W, BIAS = numbers(3, 2, 7), numbers(2, 2, 3), numbers(2)
BYTES, SCALES = np.arange(12, dtype=np.int8).reshape(2, 2, 3), np.array([0.5, 0.25])
QUANTIZED = call("fastconv", "Quantized", BYTES, SCALES, np.array([0, 1], np.int32), 0)
REALS = (BYTES - [[[0]], [[1]]]) * SCALES[:, None, None]
POST = [("linear", (BIAS, 1.0)), ("clip", (0.0, 1.5)), ("add", (BIAS[:, None], 2.0)), ("gelu", ())]
CONV_OPTIONS = {"stride": (2,), "padding": ((2, 1),), "dilation": (2,), "padding_mode": "reflect"}
TRANSPOSE_OPTIONS = {"stride": (2,), "padding": ((0, 1),), "output_padding": (1,), "groups": 2}
CAUSAL = convolution("Conv", W)


def layers():
    """The name of a case, its pickle, and what it gives for `X`."""
    post = [ops.linear(BIAS, 1), ops.clip(0, 1.5), ops.add(BIAS[:, None], scale=2), "gelu"]
    yield (
        "Conv",
        convolution("Conv", W, BIAS, POST, **CONV_OPTIONS, method="direct", workers=1, dtype=np.dtype("f")),
        reference.conv(X, W, BIAS, post=post, dtype="f", **CONV_OPTIONS),
    )
    yield "Quantized Conv", convolution("Conv", QUANTIZED), reference.conv(X, REALS, padding="causal")
    yield (
        "ConvTranspose",
        convolution("ConvTranspose", W, **TRANSPOSE_OPTIONS),
        reference.conv_transpose(X, W, **TRANSPOSE_OPTIONS),
    )
    dense = {"w": numbers(2, 7), "bias": BIAS, "post": [POST[0], POST[3]]}
    yield (
        "Linear",
        instance("Linear", **dense, options={"dtype": np.dtype("f"), "workers": 1}),
        reference.linear(X, dense["w"], BIAS, post=[post[0], "gelu"], dtype="f"),
    )
    twice = reference.conv(reference.conv(X, W, padding="causal"), W, padding="causal")
    yield "Chain", instance("Chain", layers=(CAUSAL, CAUSAL)), twice
    for activation in ("tanh", "relu", "sigmoid"):
        stored, weights = recurrent("RNN", activation, 1, reverse=True)
        yield activation, stored, reference.rnn(X, weights, activation=activation, reverse=True)[0]
    stored, weights = recurrent("LSTM", "lstm", 4, batch_first=True, method="rnn_merged")
    yield "lstm", stored, reference.lstm(X, weights, batch_first=True)[0]
    for cell in ("gru", "gru_reset_first"):
        stored, weights = recurrent("GRU", cell, 3)
        yield cell, stored, reference.gru(X, weights, linear_before_reset=cell == "gru")[0]


LAYERS = {name: case for name, *case in layers()}
STREAM_FIELDS = 1, (3, 1, False, False, 1.0, 0), X[..., 2:4], 0
STREAM_STATE = call("fastconv._api.stream", "restored_state", *STREAM_FIELDS)
QUANTIZE = call("fastconv.ops", "quantize", 0.5, 3, np.dtype(np.uint8))
PICKLES = {name: stored for name, (stored, _) in LAYERS.items()} | {"op": QUANTIZE}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_format_1_loads_and_runs(name):
    stored, expected = LAYERS[name]
    y = load(stored)(X)
    y = y[0] if isinstance(y, tuple) else y
    assert y.dtype == expected.dtype
    assert_allclose(y, expected, atol=1e-5)


def test_a_network_of_format_1_loads_and_runs():
    stored = instance("Network", function=Opcodes(b"cfastconv\nsoftmax\n"), options={"workers": 1})
    assert_allclose(load(stored)(X), reference.softmax(X))


def test_an_onnx_network_of_format_1_loads_and_runs():
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (double x) => (double y) {y = Neg(x)}'
    )
    data = model.SerializeToString()
    held = Opcodes(pickle.SHORT_BINBYTES + bytes([len(data)]) + data)
    assert_equal(load(instance("Network", onnx=held, options={"workers": None}))(X), -X)


def test_a_stream_goes_on_from_a_state_of_format_1():
    y, _ = load(CAUSAL).stream(X[..., 4:], load(STREAM_STATE))
    assert_allclose(y, reference.conv(X, W, padding="causal")[..., 4:], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "window", "seen", "kept", "skipped"),
    [
        ({"stride": 2}, (3, 2, False, False), 3, slice(2, 3), 0),
        ({"stride": 5}, (3, 5, False, False), 1, slice(0), 2),
        ({"padding_mode": "replicate"}, (3, 1, False, True), 2, slice(0, 2), 0),
        ({"channels_last": True, "stride": 2}, (3, 2, True, False), 4, slice(2, 4), 0),
        ({"output_padding": 0, "stride": 2}, (2, 1, False, False), 4, slice(3, 4), 0),
    ],
)
@pytest.mark.parametrize("x", [numbers(2, 2, 12), numbers(2, 12)])
def test_each_kind_of_state_of_format_1_goes_on(options, window, seen, kept, skipped, x):
    kind, time = fc.ConvTranspose if "output_padding" in options else fc.Conv, -1 - window[2]
    layer, arranged = kind(numbers(2, 2, 3), padding="causal", **options), lambda a: a.swapaxes(-1, time)
    fields = 1, (*window, 1.0, 0), arranged(x[..., kept]), skipped
    state = load(call("fastconv._api.stream", "restored_state", *fields))
    pieces = layer(arranged(x[..., :seen])), layer.stream(arranged(x[..., seen:]), state)[0]
    assert_allclose(np.concatenate(pieces, time), layer(arranged(x)), atol=1e-12)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_state_is_pickled_in_format_2_under_a_public_name(protocol):
    chunks = {"shape": (*X.shape[:2], 0), "time": 2, "dtype": X.dtype, "scale": 1.0, "zero_point": 0}
    histories = [(X[..., 2:4].swapaxes(1, 2), 0, 1)]
    fields = {"format": 2, **chunks, "has_rows": True, "position": 0, "period": 1, "settled": 0}
    fields["histories"] = histories
    layer = load(CAUSAL)
    data = pickle.dumps(state := layer.stream(X[..., :4])[1], protocol)
    written = Contents(io.BytesIO(pickle.dumps(state, 4))).load()
    assert_equal(written, {"name": "fastconv.StreamState", "state": fields})
    assert b"_api" not in data
    for own in pickle.loads(data), load(instance("StreamState", **fields)):
        assert_allclose(layer.stream(X[..., 4:], own)[0], layer(X)[..., 4:], atol=1e-12)
    with pytest.raises(ValueError, match=r"state was pickled in format 3.*upgrade fastconv"):
        load(instance("StreamState", format=3))


def test_an_op_of_format_1_loads_and_runs():
    assert load(QUANTIZE)([-9.0, 1.0]).values.tolist() == [0, 5]


@pytest.mark.parametrize("name", PICKLES)
def test_what_is_pickled_as_format_1_is_that_format(name):
    written, pinned = pickle.dumps(load(PICKLES[name])), PICKLES[name] + pickle.STOP
    assert_equal(*(Contents(io.BytesIO(data)).load() for data in (written, pinned)))


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "Chain", "RNN", "LSTM", "GRU", "Network"])
def test_a_layer_of_a_later_format_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} was pickled in format 999.*upgrade fastconv"):
        load(instance(name, format=999))


def test_an_accelerated_module_loads_through_the_function_that_pickles_name():
    torch = pytest.importorskip("torch")
    from fastconv.interop.torch import accelerate

    module = load(call("fastconv.interop.torch._modules", "_new_module", torch.nn.Conv1d))
    assert type(module) is type(accelerate(torch.nn.Conv1d(1, 1, 1)))


DATABASE = """
    PRAGMA application_id = 0x66636E76;
    PRAGMA user_version = 1;
    CREATE TABLE records (
        device TEXT, isa TEXT, key TEXT, method TEXT, workspace_limit INTEGER, kernels TEXT,
        problem TEXT, solver TEXT, config TEXT, seconds REAL, default_seconds REAL, workers INTEGER,
        UNIQUE (device, isa, key, method, workspace_limit, kernels)
    );
    INSERT INTO records VALUES (
        'A CPU', 'avx2', 'a key', 'auto', -1, '0.0.1', 'forward float32 nchw plain mb1_ic3oc4_iw50ow49kw2',
        'dense_pixels', 'DenseConfig(vectors=2, depth_block=6, band_kb=128)', 0.25, 0.5, 2
    );
"""


def layout_of(path):
    with closing(sqlite3.connect(path)) as connection:
        asked = (
            "application_id",
            "user_version",
            "table_info(records)",
            "index_info(sqlite_autoindex_records_1)",
        )
        return [connection.execute(f"PRAGMA {name}").fetchall() for name in asked]


@pytest.fixture
def old_database(tmp_path):
    path = tmp_path / "old" / "tuning-v1.sqlite"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(DATABASE)
    return path


@pytest.mark.filterwarnings("error")
def test_a_tuning_database_of_format_1_is_listed_and_added_to(old_database, monkeypatch, capsys):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(old_database.parent))
    plan = fc.tune(fc.conv, X, W, budget=0.005)
    main(["cache", "--json"])
    old, new = json.loads(capsys.readouterr().out)["records"]
    site = {"device": "A CPU", "isa": "avx2", "kernels": "0.0.1", "method": "auto", "workspace_limit": None}
    winner = {"solver": "dense_pixels", "seconds": 0.25, "default_seconds": 0.5, "workers": 2}
    assert old.items() >= (site | winner).items()
    assert (new["problem"], new["solver"]) == (plan.problem, plan.method)


@pytest.mark.parametrize(("depth", "vectors", "counts"), [(5, 1, True), (0, 1, False), (5, 99, False)])
def test_a_record_counts_although_its_config_is_no_longer_listed(cache_folder, depth, vectors, counts):
    plan = fc.tune(fc.conv, X, W, method="dense_channels", budget=0.005)
    config = plan.config._replace(depth_block=depth, vectors=vectors)
    with closing(sqlite3.connect(cache_folder / "tuning-v1.sqlite")) as connection, connection:
        connection.execute("UPDATE records SET config = ?", [repr(config)])
    plan = fc.explain(fc.conv, X, W, method="dense_channels")
    assert (plan.tuned, plan.config == config) == (counts, counts)
    assert_allclose(fc.conv(X, W, method="dense_channels"), reference.conv(X, W), atol=1e-12)


def test_a_new_tuning_database_has_format_1(old_database, cache_folder):
    fc.tune(fc.conv, X, W, budget=0.005)
    assert layout_of(cache_folder / "tuning-v1.sqlite") == layout_of(old_database)
