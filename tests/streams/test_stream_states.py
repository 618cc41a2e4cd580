import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import RandomNetwork, lstm_weights, streamed

import fastconv as fc

RNG = np.random.default_rng(2)
W = RNG.standard_normal((4, 4, 3)) / 4
LSTM = fc.LSTM(lstm_weights(RNG, 4, 4, dtype="d"))


def causal(x):
    """It has each kind of history: a log, a replicated edge, a padding of -inf, a delay and a recurrence."""
    y = fc.conv(
        fc.conv(x, W, dilation=40, padding="causal"), W, stride=2, padding="causal", padding_mode="replicate"
    )
    y = LSTM(fc.max_pool(y, 2, stride=1, padding="causal").transpose(2, 0, 1))[0].transpose(1, 2, 0)
    return fc.conv_transpose(y, W, stride=2, padding="causal")[..., : x.shape[2]] + x


def looking_ahead(x):
    return fc.conv(x, W, padding=1) + x


@pytest.mark.parametrize("seed", range(25))
def test_rows_go_on_after_stacking_pickling_and_selecting(seed):
    function = RandomNetwork(500 + seed)
    net, x = (
        fc.Network(function),
        function.rng.standard_normal((3, function.channels, 150)).astype(function.dtype),
    )
    heads, states = zip(net.stream(x[:1, :, :41]), net.stream(x[1:, :, :41]), strict=True)
    middle, state = net.stream(x[..., 41:90], pickle.loads(pickle.dumps(fc.StreamState.stack(states))))
    start, expected = np.concatenate([np.concatenate(heads), middle], 2), function(x)
    for rows in [2, 0], [1]:
        tail, _ = net.stream(x[rows, :, 90:], state.select(rows), flush=True)
        assert_allclose(
            np.concatenate([start[rows], tail], 2), expected[rows], atol=1e-4, err_msg=function.names
        )


def test_a_row_that_is_reset_starts_anew_and_the_old_state_stays(rng):
    net, x = fc.Network(causal), rng.standard_normal((3, 4, 200))
    _, state = net.stream(x[..., :100])
    expected = causal(x)[..., 100:]
    mixed = np.stack([expected[0], causal(x[1:2, :, 100:])[0], expected[2]])
    for rows in 1, [False, True, False], slice(1, 2):
        assert_allclose(streamed(net, np.split(x[..., 100:], [0, 1, 30], 2), state.reset(rows))[0], mixed)
    assert_allclose(net.stream(x[..., 100:], state)[0], expected)


def test_a_new_client_joins_with_the_state_of_an_empty_chunk(rng):
    net, x = fc.Network(causal), rng.standard_normal((2, 4, 50))
    state = fc.StreamState.stack([net.stream(x[:1, :, :20])[1], net.stream(x[1:, :, :0])[1]])
    y, _ = net.stream(x[..., 20:], state)
    assert_allclose(y, [causal(x[:1])[0, :, 20:], causal(x[1:, :, 20:])[0]])


def test_rows_must_be_in_step(rng):
    strided, ahead, x = fc.Network(causal), fc.Network(looking_ahead), rng.standard_normal((2, 4, 9))
    odd, even = strided.stream(x)[1], strided.stream(x[..., :4])[1]
    with pytest.raises(ValueError, match=r"not in step.*multiple of 2"):
        fc.StreamState.stack([odd, even])
    with pytest.raises(ValueError, match="not in step with a new stream"):
        odd.reset(0)
    assert_allclose(strided.stream(x, odd.reset([0, 1]))[0], causal(x))
    late, early = ahead.stream(x[:1, :, :5])[1], ahead.stream(x[1:, :, 4:5])[1]
    with pytest.raises(ValueError, match="both at least 1"):
        fc.StreamState.stack([late, late]).reset(0)
    y, _ = ahead.stream(x[..., 5:], fc.StreamState.stack([late, early]), flush=True)
    assert_allclose(y, [looking_ahead(x)[0, :, 4:], looking_ahead(x[..., 4:])[1]])


def test_what_has_no_rows_or_does_not_fit_is_refused(rng):
    net, x = fc.Network(looking_ahead), rng.standard_normal((2, 4, 9))
    state = net.stream(x)[1]
    for other in net.stream(x[0])[1], fc.Network(lambda x: looking_ahead(x[::-1])).stream(x)[1]:
        with pytest.raises(ValueError, match="has no rows"):
            other.select(0)
    with pytest.raises(IndexError, match="2 rows"):
        state.select([2])
    with pytest.raises(ValueError, match="different networks"):
        fc.StreamState.stack([state, fc.Network(causal).stream(x)[1]])
    with pytest.raises(TypeError, match="empty chunk"):
        fc.StreamState.stack([state, None])
    with pytest.raises(ValueError, match="another kernel"):
        fc.Network(causal).stream(x, state)
    with pytest.raises(TypeError, match="state=None"):
        fc.StreamState()


def test_a_batch_may_run_empty_and_fill_again(rng):
    net, x = fc.Network(causal), rng.standard_normal((2, 4, 9))
    y, empty = net.stream(x[:0], net.stream(x)[1].select([]))
    assert y.shape == (0, 4, 9)
    state = fc.StreamState.stack([empty, net.stream(x[..., :3])[1]])
    assert_allclose(net.stream(x[..., 3:], state)[0], causal(x)[..., 3:])


def test_forks_that_take_turns_keep_their_own_histories(rng):
    net, (start, *xs) = fc.Network(causal), rng.standard_normal((3, 1, 4, 8))
    _, state = net.stream(start)
    states = [net.stream(x[..., :4], state)[1] for x in xs]
    for x, own in zip(xs, states, strict=True):
        expected = causal(np.concatenate([start, np.tile(x, 12)], 2))[..., 12:]
        assert_allclose(net.stream(np.tile(x, 12)[..., 4:], own)[0], expected)


def test_threads_fork_one_state(rng):
    net, x = fc.Network(causal), rng.standard_normal((9, 1, 4, 60))
    _, state = streamed(net, np.split(x[0], 12, 2))
    with ThreadPoolExecutor(4) as pool:
        tails = list(pool.map(lambda own: streamed(net, np.split(own, 12, 2), state)[0], x[1:]))
    for own, tail in zip(x[1:], tails, strict=True):
        assert_allclose(tail, causal(np.concatenate([x[0], own], 2))[..., 60:])


def test_a_state_holds_no_array_of_the_caller_and_no_long_chunk():
    layer = fc.Chain([fc.Conv(np.ones((1, 1, 2)), dilation=gap, padding="causal") for gap in (100, 1)])
    chunk = np.ones((1, 1, 100_000))
    y, state = layer.stream(chunk)
    chunk[...] = y[...] = np.nan
    assert state._rows.nbytes + sum(log.array.nbytes for log in state._logs) < 1000
    assert_array_equal(layer.stream([[[1.0]]], state)[0], [[[4]]])
