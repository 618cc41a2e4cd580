"""Prepared layers: they give what the functions give, however often and from wherever they are called."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rnn_samples import CELLS, assert_close, assert_same, leaves, sample

import fastconv as fc
from fastconv import reference
from fastconv._api import rnn_gradients
from fastconv._graph.ops.rnn import RnnOperands, RnnOptions, recur
from fastconv._graph.ops.rnn_weights import read_stack
from fastconv._graph.values import Value
from fastconv._kernels.calls.cache import forget_programs
from fastconv._planner.cache import compiled


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "concat", "sum"])
def test_a_layer_gives_the_bits_of_its_function_at_every_call(cell, direction):
    for layers, ragged in [(1, False), (2, True), (3, False)]:
        calls = [
            sample(
                cell, layers=layers, direction=direction, ragged=ragged, batch_first=layers == 3, seed=seed
            )
            for seed in range(4)
        ]
        layer = calls[0].layer()
        for call in calls:
            call.weights = calls[0].weights
            assert_same(call.run_layer(layer), call.run())


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_steps_join_up_to_the_sequence(isa, cell, dtype):
    call = sample(cell, steps=24, layers=2, dtype=dtype)
    call.state = state = None
    layer, outputs = call.layer(), []
    for step, x in enumerate(call.x):
        y, state = layer.step(x, state, *(attention[step] for attention in call.attention))
        outputs.append(y)
    assert_same((np.stack(outputs), state), call.run())


def test_a_step_needs_no_batch_axis():
    call = sample("gru+attention", batch=1)
    layer, state = call.layer(), call.state[:, 0]
    for x, attention in zip(call.x[:, 0], call.attention[0][:, 0], strict=True):
        y, state = layer.step(x, state, attention=attention)
    expected_y, expected_state = call.run()
    assert_same((y, state), (expected_y[-1, 0], expected_state[:, 0]))


def test_a_repeated_call_notices_every_change_of_its_arguments():
    call = sample("lstm", steps=1, batch=7, inputs=7)
    layer, x, (h, c) = call.layer(), call.x[0], call.state
    unaligned = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    unaligned[...] = x
    for other_x, other_state in [
        (x.T, (h, c)),
        (x[:3], (h[:, :3], c[:, :3])),
        (x.view(np.int32) % 3, (h, c)),
        (x.astype(">f4"), (h, c)),
        (unaligned, (h, c)),
        (x.tolist(), (h, c)),
        (x, None),
        (x, (h, None)),
        (x, [c, h]),
        (x, (h[..., ::-1], c)),
        (x, (h, c.astype(np.float64))),
    ]:
        for _ in range(3):
            layer.step(x, (h, c))
        y, state = layer.step(other_x, other_state)
        assert_close((y[None], state), reference.lstm([other_x], call.weights, other_state))
    for _ in range(3):
        layer.step(x, (h, c))
    with pytest.raises(ValueError, match="state"):
        layer.step(x, (h, c[:, :3]))
    with pytest.raises(TypeError, match="masked"):
        layer.step(np.ma.masked_array(x), (h, c))


def test_a_repeated_call_notices_lengths_attention_and_settings():
    call = sample("gru")
    layer, attention = call.layer(), np.full((5, 3), 0.5, np.float32)
    for options in ({"lengths": [1, 0, 4]}, {"attention": attention}):
        for _ in range(3):
            layer(call.x, call.state)
        assert_same(layer(call.x, call.state, **options), fc.gru(*call.arguments, **options))
    for _ in range(3):
        layer(call.x, call.state)
    with fc.config_context(workspace_limit=0), pytest.raises(ValueError, match="workspace_limit"):
        layer(call.x, call.state)


def test_results_are_aligned_dense_and_apart():
    call = sample("lstm", steps=1, batch=1)
    layer = call.layer()
    arrays = [array for _ in range(200) for array in leaves(layer.step(call.x[0], call.state)).values()]
    for number, array in enumerate(arrays):
        assert array.flags.c_contiguous
        assert array.ctypes.data % 64 == 0
        array.fill(number)
    assert all((array == number).all() for number, array in enumerate(arrays))


def test_threads_can_share_a_layer():
    calls = [sample("lstm", steps=60, batch=1 + seed // 2, hidden=96, seed=seed) for seed in range(4)]
    layer = calls[0].layer()

    def stream(call):
        state, outputs = call.state, []
        for x in call.x:
            y, state = layer.step(x, state)
            outputs.append(y)
        return np.stack(outputs), state

    with ThreadPoolExecutor(4) as pool:
        for call, result in zip(calls, pool.map(stream, calls), strict=True):
            assert_same(result, fc.lstm(call.x, calls[0].weights, call.state))


def test_a_layer_owns_its_weights_and_gives_them_back():
    call = sample("lstm+projection")
    expected, original = call.run(), copy.deepcopy(call.weights)
    layer = fc.LSTM({f"net.{key}": value for key, value in call.weights.items()}, prefix="net.")
    for array in call.weights.values():
        array.fill(np.nan)
    assert_same(layer.weights, original)
    with pytest.raises(ValueError, match="read-only"):
        layer.weights["weight_ih_l0"][0] = 0
    assert_same(call.run_layer(layer), expected)


def test_one_layer_serves_every_type_and_instruction_set():
    call = sample("gru_reset_first", layers=2)
    layer = call.layer()
    for name in fc.available_isas() * 2:
        with fc.config_context(isa=name):
            for dtype in (np.float64, np.float32):
                call.x = call.x.astype(dtype)
                assert_close(call.run_layer(layer), call.run(reference))


@pytest.mark.parametrize("cell", ["relu", "lstm+peephole+projection", "gru_reset_first+attention"])
def test_a_pickle_holds_the_raw_weights_and_the_options(cell):
    call = sample(cell, hidden=65, layers=2, direction="sum", batch_first=True)
    layer = call.layer(workers=1)
    fresh, expected = pickle.dumps(layer), call.run_layer(layer)
    assert pickle.dumps(layer) == fresh
    assert len(fresh) < sum(array.nbytes for array in call.weights.values()) + 4096
    assert_same(call.run_layer(pickle.loads(fresh)), expected)
    assert_same(call.run_layer(copy.deepcopy(layer)), expected)


@pytest.mark.parametrize("cell", ["lstm+peephole+projection", "gru_reset_first+attention"])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_sweep_of_sizes_is_right_in_any_order_and_makes_few_programs(cell, ragged):
    sizes = [(steps, batch) for steps in range(33, 49, 3) for batch in (17, 18, 20)]
    calls = [sample(cell, *size, 5, 6, 2, "concat", ragged=ragged) for size in sizes]
    for call in calls:
        call.weights = calls[0].weights
    layer, other = calls[0].layer(), calls[0].layer()
    results = [call.run_layer(layer) for call in calls]
    for call, result in zip(calls[::-1], results[::-1], strict=True):
        assert_close(result, call.run(reference))
        assert_same(call.run_layer(other), result)
    assert layer._sequences.count == other._sequences.count == 2


@pytest.mark.parametrize("cell", ["lstm+peephole+projection", "gru+attention"])
@pytest.mark.parametrize("ragged", [False, True])
def test_one_backward_program_serves_a_class_of_sizes(cell, ragged):
    sizes = [(steps, batch) for steps in range(33, 41) for batch in (9, 10)]
    calls = [sample(cell, *size, 5, 6, 2, "concat", ragged=ragged, dtype="float64") for size in sizes]
    with fc.config_context(workspace_limit=200_000):  # for several spans
        first = calls[0].both_passes()
        programs = rnn_gradients._backward.count
        for call in calls:
            assert_close(call.both_passes(), call.both_passes(reference))
        assert rnn_gradients._backward.count <= programs + 1  # for one span, or for several
        forget_programs()
        calls[-1].both_passes()
        assert_same(calls[0].both_passes(), first)


def test_every_length_up_to_a_thousand_takes_few_programs_and_shares_its_packs():
    call = sample("tanh", steps=1000, batch=1, inputs=256, hidden=256)
    layer = call.layer()
    tracemalloc.start()
    for steps in range(0, 1000, 7):
        layer(call.x[:steps])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert layer._sequences.count <= 36
    assert kept < 6 * sum(w.nbytes for w in call.weights.values())


def test_lengths_are_checked_at_every_call():
    call = sample("gru")
    layer = call.layer()
    for _ in range(2):
        layer(call.x, None, [1, 5, 2])
        with pytest.raises(ValueError, match="got 6 for sample 1"):
            layer(call.x, None, [1, 6, 2])


def test_a_graph_takes_strided_views_of_another_type():
    call = sample("lstm", layers=2, direction="concat", ragged=True)
    stack = read_stack("lstm", {key: Value.of(w) for key, w in call.weights.items()}, "", False, "concat")

    def build(graph, x, lengths):
        return recur(graph, stack, RnnOptions(), RnnOperands(x, lengths=lengths), graph.out)

    expected = reference.lstm(call.x, call.weights, lengths=call.lengths)[0]
    for out in np.full((5, 6, 40), 7, "f")[:, ::2, 2:], np.full((5, 3, 38), 7.0, order="F"):
        compiled(build).run((np.asfortranarray(call.x), call.lengths), out, {})
        assert_close(out.astype("f"), expected)


def test_explain_takes_a_layer():
    call = sample("gru+attention", ragged=True)
    plan = fc.explain(call.layer(), call.x, call.state, call.lengths, attention=call.attention[0])
    assert repr(plan) == repr(call.explain())
