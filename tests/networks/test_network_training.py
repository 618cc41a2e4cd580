"""What `vjp` of a network promises besides its values: structures, tapes, running statistics and dropout."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from support.gradients import check_gradients, leaves, mapped

import fastconv as fc
from fastconv import ops, reference


def classifier(params, x, labels, running=(None, None)):
    for w, weight, bias in params["layers"]:
        y = fc.conv(x, w, padding=1)
        skip = [ops.add(x)] if x.shape == y.shape else []
        x = fc.batch_norm(y, *running, weight, bias, training=True, post=[*skip, "relu"])
    scores = fc.log_softmax(fc.linear(fc.max_pool(x, 2).mean((2, 3)), params["head"]))
    return -(scores * labels).sum() / len(x)


def classifier_call(rng, dtype="f", shape=(4, 3, 20, 18), channels=24):
    layers = [
        (
            rng.standard_normal((channels, inputs, 3, 3)) / 9,
            1 + rng.random(channels),
            rng.random(channels) - 0.5,
        )
        for inputs in (3, channels)
    ]
    params = {"layers": layers, "head": rng.standard_normal((5, channels))}
    call = params, rng.standard_normal(shape), np.eye(5)[rng.integers(0, 5, shape[0])]
    return mapped(lambda own: own.astype(dtype), call)


def assert_same(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert_array_equal(a, b, strict=True)


def test_float32_agrees_with_float64(rng, isa):
    net, call = fc.Network(classifier), classifier_call(rng)
    expected = check_gradients(classifier, *mapped(lambda own: own.astype(float), call), step=1e-7)
    loss, backward = fc.vjp(net, *call)
    assert type(loss) is np.float32
    exact = fc.vjp(net, *mapped(lambda own: own.astype(float), call))[1]()
    assert [own.shape for own in leaves(exact)] == [own.shape for own in leaves(expected)]
    for found, own in zip(leaves(backward()), leaves(exact), strict=True):
        assert found.dtype == np.float32
        assert_allclose(found, own, atol=1e-4 * abs(own).max())


def test_the_bits_depend_on_neither_threads_nor_earlier_calls(rng):
    call = classifier_call(rng, shape=(5, 3, 36, 35))
    expected = fc.vjp(fc.Network(classifier, workers=1), *call)[1]()
    net = fc.Network(classifier, workers=3)
    fc.vjp(net, *classifier_call(rng, shape=(5, 3, 37, 38)))[1]()
    assert_same(fc.vjp(net, *call)[1](), expected)


def test_gradients_have_the_structure_type_and_order_of_their_arguments(rng):
    @fc.Network
    def net(tree, scale, rows, *, shift):
        return {"y": tree["a"][rows] * scale + tree["b"][0] + shift, "best": tree["a"].argmax()}

    a, b = np.asfortranarray(rng.random((4, 3), "f")), np.ones(3, np.float16)
    y, backward = fc.vjp(net, {"a": a, "b": [b, None]}, 2.0, np.array([1, 1, 0]), shift=np.zeros(()))
    dtree, dscale, drows, dshift = backward({"y": np.ones((3, 3), int), "best": None})
    assert (dscale, drows, dshift, dtree["b"][1]) == (None, None, 9, None)
    assert_array_equal(dtree["a"], np.repeat(np.float32([[2], [4], [0], [0]]), 3, 1), strict=True)
    assert_array_equal(dtree["b"][0], 3 * b, strict=True)
    assert dtree["a"].flags.f_contiguous
    assert backward(y, needs=({"a": False, "b": True}, False, False, False))[0]["a"] is None
    assert leaves(backward(y, needs=False)) == [None] * 6
    for dy, needs, message in (
        ({"y": y["y"]}, True, r"dy must have a dict with the keys \['y', 'best'\]"),
        ({"y": a, "best": None}, True, r"dy has shape \(4, 3\) but the result has shape \(3, 3\)"),
        (y, (True, False), "needs must have 4 items"),
    ):
        with pytest.raises(ValueError, match=message):
            backward(dy, needs)
    with pytest.raises(TypeError, match="needs the gradient of the result"):
        backward()


def test_a_result_without_a_gradient_spreads_no_nan():
    _, backward = fc.vjp(fc.Network(lambda x: (x * 3, np.sqrt(x))), np.zeros(2))
    assert_array_equal(backward((np.ones(2), None))[0], [3, 3])


def test_results_and_gradients_belong_to_the_caller(rng):
    x, dy = rng.standard_normal((2, 5))
    y, backward = fc.vjp(fc.Network(lambda a, b: fc.softmax(a + b)), x, x)
    expected, y[:] = y * (dy - y @ dy), np.nan
    da, db = backward(dy)
    assert_allclose([da, db], [expected, expected])
    assert not np.shares_memory(da, db)
    assert not np.shares_memory(fc.vjp(fc.Network(lambda a: a), x)[1](dy)[0], dy)


def test_only_a_needed_gradient_must_exist():
    net = fc.Network(lambda x, w: scipy.special.gamma(x) * w)
    _, backward = fc.vjp(net, np.full(2, 4.0), np.ones(2))
    assert_allclose(backward(np.ones(2), (False, True))[1], 6)
    with pytest.raises(TypeError, match="no gradient for gamma"):
        backward(np.ones(2))
    with pytest.raises(TypeError, match="no gradients of integers"):
        fc.vjp(fc.Network(lambda x: ops.quantize(0.1)(x).values * 0.1), np.ones(2))


def test_a_finished_tape_is_reused_and_backward_still_works(rng, monkeypatch):
    from fastconv._api.tracing import gradients

    net, calls, tapes = fc.Network(classifier), [classifier_call(rng) for _ in range(2)], []
    allocate = gradients.aligned_bytes
    monkeypatch.setattr(gradients, "aligned_bytes", lambda size: tapes.append(size) or allocate(size))
    running = np.zeros(24, "f"), np.ones(24, "f")
    first = fc.vjp(net, *calls[0], running)[1]
    expected = first(np.float32(1))
    second = fc.vjp(net, *calls[1], running)[1]
    later, updated = second(np.float32(1)), np.copy(running)
    assert len(tapes) == 1
    assert_same([first(), second(), second()], [expected, later, later])
    assert_array_equal(running, updated)
    gone = weakref.ref(calls.pop()[1])
    del second
    assert gone() is None


def test_threads_share_a_network_and_a_backward(rng):
    net, calls = (
        fc.Network(classifier, workers=1),
        [classifier_call(rng, shape=(2, 3, 8 + i, 8)) for i in range(4)],
    )
    expected = [fc.vjp(fc.Network(classifier), *call)[1]() for call in calls]
    shared = fc.vjp(net, *calls[0])[1]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: (fc.vjp(net, *call)[1](), shared()), calls * 3))
    assert_same(found, [(own, expected[0]) for own in expected * 3])


@pytest.mark.parametrize("run", [lambda net, *args: net(*args), lambda *args: fc.vjp(*args)[0]])
def test_running_statistics_change_as_they_do_eagerly(run, rng):
    def function(module, closed, x, stacked, spaced):
        x = module.batch_norm(x, *closed, training=True, momentum=0.5) ** 2
        x = module.batch_norm(x, stacked[0], stacked[1], training=True) + 1
        return module.batch_norm(
            module.batch_norm(x, spaced, None, training=True) * 3, *closed, training=True
        )

    ours, theirs = ([np.ones(3), np.ones(3), np.ones((2, 3)), np.ones(6)[::2]] for _ in range(2))
    net = fc.Network(lambda *args: function(fc, ours[:2], *args))
    for x in rng.standard_normal((2, 4, 3, 5)):
        fc.explain(net, x, *ours[2:])
        fc.explain(fc.vjp, net, x, *ours[2:])
        assert_allclose(run(net, x, *ours[2:]), function(reference, theirs[:2], x, *theirs[2:]))
        assert_allclose(np.vstack(ours), np.vstack(theirs))
    ours[3].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        run(net, x, *ours[2:])
    assert_allclose(np.vstack(ours), np.vstack(theirs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mean: fc.batch_norm(x, mean, None, training=True) + mean,
        lambda x, mean: (fc.batch_norm(x, mean, None, training=True), mean),
        lambda x, mean: fc.batch_norm(x, mean * 2, None, training=True),
    ],
)
def test_running_statistics_that_are_also_read_are_refused(function):
    with pytest.raises(TypeError, match="running statistics"):
        fc.Network(function)(np.eye(3), np.zeros(3))


def stack_of(rng, gates, layers=3):
    return {
        f"weight_{kind}_l{layer}{way}": rng.standard_normal((gates * 4, 4 if kind == "hh" else 8)) / 2
        for layer in range(layers)
        for way in ("", "_reverse")
        for kind in ("ih", "hh")
    }


@pytest.mark.parametrize(("cell", "gates"), [("rnn", 1), ("gru", 3), ("lstm", 4)])
@pytest.mark.parametrize("dropout", [0.3, 1])
def test_dropout_matches_the_reference(cell, gates, dropout, rng):
    x, weights, h = rng.standard_normal((2, 5, 8)), stack_of(rng, gates), rng.standard_normal((6, 2, 4))
    state = (h, None) if cell == "lstm" else h
    options = {"dropout": dropout, "rng": 7, "lengths": [5, 3], "batch_first": True}
    (expected, back), (y, backward) = (
        module.vjp(getattr(module, cell), x, weights, state, **options) for module in (reference, fc)
    )
    eager = getattr(fc, cell)(x, weights, state, **options)
    assert not np.allclose(y[0], getattr(fc, cell)(x, weights, state, **options | {"dropout": 0})[0])
    for found, own in zip(
        leaves([y, eager, backward(*y)]), leaves([expected, expected, back(*y)]), strict=True
    ):
        assert found is None if own is None else np.allclose(found, own)


def test_a_network_draws_new_masks_as_the_function_does(rng):
    def function(x, weights, passed):
        y, _ = fc.gru(x, weights, dropout=0.5, rng=passed)
        return fc.gru(y, weights, dropout=0.5, rng=closed)[0]

    x, weights, closed = rng.standard_normal((5, 2, 8)), stack_of(rng, 3), np.random.default_rng(1)
    start, net = closed.bit_generator.state, fc.Network(function)
    expected = [function(x, weights, np.random.default_rng(i)) for i in range(3)]
    closed.bit_generator.state = start
    first, (y, backward) = (
        net(x, weights, np.random.default_rng(0)),
        fc.vjp(net, x, weights, np.random.default_rng(1)),
    )
    gradients = backward(y)
    assert_allclose([first, y, fc.vjp(net, x, weights, np.random.default_rng(2))[0]], expected)
    assert_same(backward(y), gradients)
    with pytest.raises(TypeError, match=r"generator's \.random"):
        fc.Network(lambda x, own: x * own.random())(x, rng)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dropout": 1.5}, ValueError),
        ({"dropout": "half"}, TypeError),
        ({"dropout": 0.5, "rng": "a"}, TypeError),
    ],
)
@pytest.mark.parametrize("caller", [(fc.rnn,), (fc.vjp, fc.rnn)])
def test_bad_dropout_is_named(caller, options, error, rng):
    with pytest.raises(error, match=f"^{[*options][-1]} must"):
        caller[0](*caller[1:], np.ones((2, 8)), stack_of(rng, 1), **options)


def test_layers_and_chains_pass_gradients_to_their_input(rng):
    first = fc.Conv(rng.standard_normal((8, 8, 3, 3)) / 8, padding=1, post="relu")
    chain = fc.Chain([first, fc.ConvTranspose(rng.standard_normal((8, 8, 1, 1)))])
    head, cell = fc.Linear(rng.standard_normal((8, 8))), fc.GRU(stack_of(rng, 3, 1))
    check_gradients(
        lambda x: cell(head(chain(x, post=ops.add(x)).mean(2).swapaxes(1, 2)))[0],
        rng.standard_normal((2, 8, 5, 6)),
    )


def test_an_onnx_model_has_gradients_and_can_be_part_of_a_network(rng):
    from support.onnx_text import model_of

    model = fc.Network.from_onnx(
        model_of("""(double[N, 2, 5] x, double[3, 2, 2] w) => (double[N, 12] y) <int64[1] rest = {-1}> {
            c = Conv(x, w) r = Relu(c) n = Shape<end = 1>(x) s = Concat<axis = 0>(n, rest)
            f = Reshape(r, s) y = Softmax(f) }""")
    )
    x, w = rng.standard_normal((4, 2, 5)), rng.standard_normal((3, 2, 2))
    check_gradients(model, x, w, network=model)
    check_gradients(lambda x: np.log(model(x * 2, w=w)).sum(), x)
    unknown = model_of("(float[N] x) => (int64[1, M] y) { y = NonZero(x) }")
    with pytest.raises(TypeError, match="its NonZero depends on the values"):
        fc.vjp(fc.Network.from_onnx(unknown), np.ones(3, "f"))


def test_a_backward_keeps_the_draws_of_an_onnx_model():
    from support.onnx_text import model_of

    net = fc.Network.from_onnx(
        model_of("(double[N] x) => (double[N] y) { noise = RandomNormalLike(x) y = Mul(x, noise) }")
    )
    ones = np.ones(5)
    noise, backward = fc.vjp(net, ones)
    backward(ones)
    fc.vjp(net, ones)
    assert_array_equal(backward(ones)[0], noise)


@pytest.mark.parametrize("first", [True, False])
def test_a_network_evaluates_with_the_statistics_that_it_trains(first, rng):
    def function(module, stacked, x, training):
        return module.batch_norm(x, stacked[0], stacked[1], training=training, momentum=0.5) * stacked[2]

    ours, theirs = np.ones((2, 3, 3))
    net = fc.Network(lambda *args: function(fc, ours, *args))
    for training in [first, not first] * 3:
        x = rng.standard_normal((4, 3))
        expected = function(reference, theirs, x, training)
        assert_allclose(net(x, training) if training else fc.vjp(net, x, False)[0], expected)
    with pytest.raises(TypeError, match="running statistics"):
        fc.Network(lambda x: fc.batch_norm(x, ours[0], None, training=True) + ours[0])(x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.clip(x, np.float32(0), np.float64(1)).sum(keepdims=True), [1, 1, 1, 0]),
        (lambda x: x[:2].std() + np.linalg.norm(x[:2]) + np.hypot(x[0], x[1]), [0, 0, 0, 0]),
        (lambda x: x[1:].prod(), [0, 2, 0, 0]),
        (lambda x: np.logaddexp.reduce(np.where(x < 1, x + 900, -np.inf)), [0.5, 0.5, 0, 0]),
    ],
)
def test_slopes_at_zeros_and_bounds(function, expected):
    assert_allclose(fc.vjp(fc.Network(function), np.array([0.0, 0, 1, 2]))[1]()[0], expected)


def test_each_backward_keeps_its_own_sizes(rng):
    net = fc.Network(classifier)
    calls = [classifier_call(rng, shape=(2, 3, size, 17)) for size in (17, 18, 6, 17)]
    expected = [fc.vjp(net, *call)[1]()[0] for call in calls]
    backwards = [fc.vjp(net, *call)[1] for call in calls]
    for i in 2, 0, 3, 1, 0, 2:
        assert_same(backwards[i]()[0], expected[i])
