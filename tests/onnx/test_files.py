"""Models' files: external data, and those that are damaged or hostile."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support.onnx_text import model_of, onnx, session_of

import fastconv as fc
from fastconv.interop.onnx import InferenceSession

X = np.float32([1, 2, 3, 4])
AFFINE = """(float[4] x) => (float[2,2] y) <float[4] w = {1,2,3,4}, int64[2] s = {2,2}>
    {b = Constant<value = float[4] {10,20,30,40}>() t = Mul(x, w) u = Add(t, b) y = Reshape(u, s)}"""


@pytest.fixture
def external(tmp_path):
    """The path of a model whose tensors, a Constant's too, are all in ``model/data.bin``."""
    model, path = model_of(AFFINE), tmp_path / "model" / "m.onnx"
    for tensor in (*model.graph.initializer, model.graph.node[0].attribute[0].t):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    path.parent.mkdir()
    options = {"location": "data.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def restate(path, key, value):
    """Change what the first initializer says of its external data."""
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = str(value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_found_from_any_folder_and_goes_into_a_pickle(external, monkeypatch):
    monkeypatch.chdir(external.parents[1])
    network = fc.Network.from_onnx("model/m.onnx")
    (external.parent / "data.bin").unlink()
    for each in (network, pickle.loads(pickle.dumps(network))):
        assert each(X).tolist() == [[11, 24], [39, 56]]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_must_lie_in_the_models_folder(external, way):
    outside = external.parents[1] / "outside.bin"
    outside.write_bytes(bytes(64))
    (external.parent / "link.bin").symlink_to(outside)
    restate(
        external, "location", {"relative": "../outside.bin", "absolute": outside, "link": "link.bin"}[way]
    )
    with pytest.raises(ValueError, match=r"m\.onnx.*outside the model's folder"):
        InferenceSession(external)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "missing.bin", "is not a file"),
        ("location", ".", "is not a file"),
        ("length", 1 << 50, "are wanted"),
        ("offset", -4, "are wanted"),
        ("offset", "four", "cannot be read"),
        ("length", 12, "cannot be read"),
    ],
)
def test_external_data_that_is_not_as_stated_is_refused(external, key, value, message):
    restate(external, key, value)
    with pytest.raises(ValueError, match=message):
        InferenceSession(external)


def test_bytes_have_no_folder_for_external_data(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(ValueError, match="pass the model's path"):
        InferenceSession(external.read_bytes())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an ONNX model"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(40), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, data, message):
    (path := tmp_path / "mine.onnx").write_bytes(data)
    for load in (InferenceSession, fc.Network.from_onnx):
        with pytest.raises(ValueError, match=rf"mine\.onnx.*{message}"):
            load(path)


def test_a_file_cut_anywhere_is_refused():
    model = model_of(AFFINE)
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            InferenceSession(data[:length])


def test_a_changed_byte_gives_a_result_or_an_ordinary_error(rng):
    data, refused = model_of(AFFINE).SerializeToString(), 0
    for _ in range(1500):
        changed = bytearray(data)
        changed[rng.integers(len(data))] = rng.integers(256)
        try:
            InferenceSession(changed).run(None, {"x": X})
        except (ValueError, TypeError):
            refused += 1
    assert 500 < refused < 1500


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle through"),
        ("y = Add(x, y)", "cycle through"),
        ("y = Add(x, nothing)", "reads 'nothing'"),
        ("y = Relu(x) y = Neg(x)", "defines 'y' twice"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Relu<alpha = 2.0>(x)", "attribute 'alpha'"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("a = own.First(x) b = own.Second(a) y = Gelu(b)", "Gelu .not in opset 17.; own.First; own.Second"),
    ],
)
def test_a_graph_that_is_not_valid_is_refused_at_load(nodes, message):
    with pytest.raises(ValueError, match=message):
        session_of(f"(float[4] x) => (float[4] y) {{{nodes}}}")


def test_nodes_may_come_in_any_order():
    session = session_of("(float[4] x) => (float[4] y) {y = Add(a, b) b = Neg(a) a = Abs(x)}")
    assert session.run(None, {"x": X})[0].tolist() == [0] * 4


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_outside_the_range_is_refused(opset):
    with pytest.raises(ValueError, match=f"opset {opset}"):
        session_of("(float[4] x) => (float[4] y) {y = Relu(x)}", opset)


def function(name, nodes, attributes=""):
    return f'<domain: "own", opset_import: ["": 17, "own": 1]> {name} {attributes} (a) => (b) {{{nodes}}}'


def test_functions_take_their_callers_attributes():
    leaky = function("Leaky", "b = LeakyRelu<alpha: float = @slope>(a)", "<slope>")
    twice = function("Twice", "c = own.Leaky<slope = 0.5>(a) b = own.Leaky<slope = 0.25>(c)")
    session = session_of("(float[4] x) => (float[4] y) {y = own.Twice(x)}", 17, leaky + twice)
    assert session.run(None, {"x": -8 * X})[0].tolist() == [-1, -2, -3, -4]


def test_functions_that_recurse_or_multiply_are_refused():
    graph = "(float[4] x) => (float[4] y) {y = own.F0(x)}"
    with pytest.raises(ValueError, match="call themselves"):
        session_of(graph, 17, function("F0", "b = own.F0(a)"))
    doubling = [function(f"F{i}", f"c = own.F{i + 1}(a) b = own.F{i + 1}(c)") for i in range(40)]
    with pytest.raises(ValueError, match="more than 250,000 nodes"):
        session_of(graph, 17, "".join([*doubling, function("F40", "b = Neg(a)")]))


def test_a_tensor_cannot_claim_more_than_it_has():
    model = model_of(AFFINE)
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    with pytest.raises(ValueError, match="tensor 'w' cannot be read"):
        InferenceSession(model)


DOUBLINGS = " ".join(f"d{i + 1} = Concat<axis=0>(d{i}, d{i})" for i in range(30))


@pytest.mark.parametrize(
    "nodes",
    [
        "v = ConstantOfShape<value = float[1] {1}>(s)",
        "c = Expand(one, s) v = Add(c, c)",
        "v = Tile(one, s)",
        "n = ReduceProd<keepdims=0>(s) z = Sub(n, n) o = Div(n, n) r = Range(z, n, o) v = Cast<to=1>(r)",
        f"d0 = Neg(one) {DOUBLINGS} v = Neg(d30)",
    ],
    ids=range(5),
)
def test_a_constant_of_gigabytes_is_refused_at_load(nodes):
    constants = "<int64[2] s = {30000, 30000}, float[1,1] one = {1}>"
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="computed constants may take at most 1,024 MiB"):
            session_of(f"(float[1] x) => (float y) {constants} {{{nodes} y = Add(v, x)}}")
        assert tracemalloc.get_traced_memory()[1] < 1 << 27
    finally:
        tracemalloc.stop()


def test_a_constant_too_large_to_fold_is_made_by_the_run():
    constants = "<int64[2] s = {5000, 4000}, float[1,1] one = {1}>"
    nodes = "t = Tile(one, s) n = Neg(t) m = ReduceMin(n) y = Add(m, x)"
    session = session_of(f"(float[1] x) => (float y) {constants} {{{nodes}}}")
    assert session.run(None, {"x": X[3:]})[0].tolist() == [[3]]
