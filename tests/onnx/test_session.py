"""`InferenceSession` beside ONNX Runtime's, and the calls of `Network.from_onnx`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.onnx_text import model_of, onnx, session_of

import fastconv as fc
from fastconv.interop.onnx import InferenceSession, SessionOptions

GRAPH = """(float[N,2,?,W] x, int64 n, float[1] scale) => (float[N,3,?,W] y, int64 m)
    <float[3,2,1,1] w = {1,0,0,1,1,1}, float[1] scale = {2}> {c = Conv(x, w) y = Mul(c, scale) m = Neg(n)}"""


def feeds_of(width=5):
    return {"x": np.arange(6.0 * width, dtype="f").reshape(1, 2, 3, width), "n": np.array(4)}


def expected_y(feeds, scale=2):
    x = feeds["x"]
    return scale * np.concatenate([x, x.sum(1, keepdims=True)], 1)


def test_it_describes_a_model_as_onnx_runtime_does():
    runtime, model = pytest.importorskip("onnxruntime"), model_of(GRAPH)
    model.producer_name, model.doc_string, model.model_version = "me", "about", 3
    onnx.helper.set_model_props(model, {"alphabet": "aä字"})
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    arguments = model.SerializeToString(), options, [("CPUExecutionProvider", {})]
    ours, theirs = InferenceSession(*arguments), runtime.InferenceSession(*arguments)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = ([(a.name, a.type, a.shape) for a in getattr(s, method)()] for s in (ours, theirs))
        assert found == expected
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers()


def test_outputs_come_as_they_are_named():
    session, feeds = session_of(GRAPH), feeds_of()
    m, y, again = session.run(["m", "y", "y"], feeds)
    np.testing.assert_array_equal(y, expected_y(feeds), strict=True)
    assert (m.tolist(), y.flags.c_contiguous, np.shares_memory(y, again)) == (-4, True, False)
    assert len(session.run([], feeds)) == 2


@pytest.mark.parametrize("change", [np.asfortranarray, np.ndarray.tolist, lambda x: x.astype(">f4")])
def test_inputs_may_be_in_any_order_or_lists(change):
    feeds = feeds_of()
    (y,) = session_of(GRAPH).run(["y"], {"x": change(feeds["x"]), "n": 1})
    np.testing.assert_array_equal(y, expected_y(feeds), strict=True)
    assert y.flags.c_contiguous


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((1, 2, 3, 5))}, TypeError, "'x' must be float32, got float64"),
        ({"x": np.ones((1, 3, 3, 5), "f")}, ValueError, r"'x' must have shape \(N, 2, \?, W\)"),
        ({"x": np.ones((2, 3, 5), "f")}, ValueError, "'x' must have shape"),
        ({"x": np.ma.ones((1, 2, 3, 5), "f")}, TypeError, "x"),
        ({"x": None}, TypeError, "'x' must be an array"),
        ({"z": np.ones(1)}, ValueError, "no input 'z'"),
    ],
)
def test_a_wrong_input_is_named_and_leaves_the_session_whole(change, error, message):
    session, feeds = session_of(GRAPH), feeds_of()
    for _ in range(2):
        with pytest.raises(error, match=message):
            session.run(None, feeds | change)
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected_y(feeds))


def test_other_mistakes_are_named():
    session = session_of(GRAPH)
    with pytest.raises(ValueError, match=r"needs the inputs \['n'\]"):
        session.run(None, {"x": feeds_of()["x"]})
    with pytest.raises(ValueError, match="no output 'c'"):
        session.run(["c"], feeds_of())
    with pytest.raises(ValueError, match="providers must include"):
        session_of(GRAPH, providers=["CUDAExecutionProvider"])
    with pytest.raises(FileNotFoundError):
        InferenceSession("no such model.onnx")


def test_the_thread_count_is_obeyed():
    x = np.ones((1, 2, 600, 600), "f")
    for threads in (1, 2):
        network = fc.Network.from_onnx(model_of(GRAPH), workers=threads)
        assert max(step.workers for step in fc.explain(network, x, 1).steps) == threads
        assert session_of(GRAPH, sess_options=SessionOptions(threads))._model.workers == threads


def test_a_network_takes_inputs_by_position_or_name():
    network, feeds = fc.Network.from_onnx(model_of(GRAPH)), feeds_of()
    np.testing.assert_array_equal(network(*feeds.values())[0], expected_y(feeds))
    np.testing.assert_array_equal(network(feeds["x"], scale=np.float32([3]), n=1)[0], expected_y(feeds, 3))
    with pytest.raises(TypeError, match="both by position and by name"):
        network(feeds["x"], **feeds)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda given: pickle.loads(pickle.dumps(given))])
def test_a_network_is_copied_as_its_model(duplicate):
    network, feeds = fc.Network.from_onnx(model_of(GRAPH), workers=1), feeds_of()
    network(**feeds)
    twin = duplicate(network)
    np.testing.assert_array_equal(twin(**feeds)[0], expected_y(feeds))
    assert repr(twin).endswith("workers=1)")


def test_threads_share_a_session():
    session, calls = session_of(GRAPH), [feeds_of(1 + i % 37) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds)[0], calls))
    for y, feeds in zip(results, calls, strict=True):
        np.testing.assert_array_equal(y, expected_y(feeds))


def test_an_operator_without_a_kernel_is_marked():
    graph = "(float[N] x) => (float[N] y) <int64 axis = {0}> {r = Relu(x) s = CumSum(r, axis) y = Neg(s)}"
    network, x = fc.Network.from_onnx(model_of(graph)), np.float32([1, -5, 2])
    assert network(x).tolist() == [-1, -1, -3]
    assert [step.op for step in fc.explain(network, x).steps if step.is_host] == ["CumSum"]
    assert "HOST" in str(network.profile(x))


def test_sequences_and_optionals():
    nodes = """n = Neg(x) s = SequenceConstruct(x, n, x) t = SequenceErase(s, last)
        a = SequenceAt(t, last) b = ConcatFromSequence<axis=0>(t) o = Optional(n) c = OptionalGetElement(o)"""
    session = session_of(f"(float[N] x) => (float a, float b, float c) <int64 last = {{-1}}> {{{nodes}}}")
    results = session.run(None, {"x": np.float32([1, 2])})
    assert [y.tolist() for y in results] == [[-1, -2], [1, 2, -1, -2], [-1, -2]]


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal<shape=[1, 20000], mean=3.0, scale=2.0, seed=1.0>()", 3, 2),
        ("RandomNormalLike<seed=1.0>(x)", 0, 1),
        ("RandomUniform<shape=[1, 20000], low=2.0, high=8.0, seed=1.0>()", 5, 3**0.5),
        ("RandomUniformLike<seed=1.0>(x)", 0.5, 12**-0.5),
        ("Bernoulli<seed=1.0>(x)", 0.2, 0.4),
        ("Multinomial<sample_size=20000, seed=1.0>(logits)", 0.5, 0.5),
    ],
)
def test_random_operators_follow_their_law_and_their_seed(node, mean, deviation):
    graph = f"(float[1,N] x) => (float y) <float[1,2] logits = {{4, 4}}> {{y = {node}}}"
    session, feeds = session_of(graph), {"x": np.full((1, 20000), 0.2, "f")}
    (first,), (second,) = session.run(None, feeds), session.run(None, feeds)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(session_of(graph).run(None, feeds)[0], first)
