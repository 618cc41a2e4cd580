import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.closeness import assert_strictly_close
from support.streams import RandomNetwork, check_random_network, chunks_of, lstm_weights, streamed

import fastconv as fc

RNG = np.random.default_rng(1)


def weights(*shape):
    return RNG.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5)


CAUSAL = fc.Conv(weights(4, 4, 3), padding="causal", post="tanh")
DOWN = fc.Conv(weights(4, 4, 4), stride=2, padding=(2, 0))
UP = fc.ConvTranspose(weights(4, 4, 4), stride=2, padding="causal")
LSTM = fc.LSTM(lstm_weights(RNG, 4, 4), batch_first=True)
EIGHT_TAPS, LONG_KERNEL = weights(4, 4, 8), weights(4, 4, 200)
MATRIX, TABLE, START = weights(4, 4), weights(9, 4), (weights(1, 2, 4), weights(1, 2, 4))


def check(function, x, rng, axis=-1, out_axis=None, **options):
    y, _ = streamed(
        fc.Network(function), chunks_of(x, rng, axis), axis=out_axis or axis, flush=True, **options
    )
    assert_strictly_close(y, function(x, **options), atol=2e-5)


@pytest.mark.parametrize("seed", [*range(75), 144, 183, 317, 346, 670])
def test_the_pieces_of_a_random_network_are_the_whole_result(seed):
    check_random_network(seed)


@pytest.mark.parametrize("seed", range(3000, 3008))
def test_wide_layers_share_a_few_cells_among_threads(seed):
    check_random_network(seed, workers=4, channels=(48, 130))


def codes(x):
    return (CAUSAL(x).swapaxes(1, 2) @ TABLE.T).argmax(2)


def valid_hourglass(x):
    """Its skips fit only lengths that leave 4 when divided by 16."""
    w = EIGHT_TAPS
    inner = fc.conv(x, w, stride=4)
    return (
        fc.conv_transpose(fc.conv_transpose(fc.conv(inner, w, stride=4), w, stride=4) + inner, w, stride=4)
        + x
    )


def with_a_channel_set(x):
    y = CAUSAL(x)
    y[:, 1] = x[:, 0] * 2
    return y


@pytest.mark.parametrize(
    ("function", "shape", "axis", "out_axis"),
    [
        (lambda x: UP(CAUSAL(DOWN(x))) + x, (2, 4, 60), -1, None),
        (valid_hourglass, (1, 4, 100), -1, None),
        (lambda x: CAUSAL(CAUSAL(x)), (4, 50), -1, None),
        (lambda x: fc.conv(x[:, None], EIGHT_TAPS[:, :1], stride=5), (2, 90), -1, None),
        (lambda x: fc.conv(x, EIGHT_TAPS, padding="causal", channels_last=True), (2, 50, 4), 1, None),
        (lambda x: LSTM(fc.max_pool(x, 3, channels_last=True))[0], (2, 50, 4), 1, None),
        (lambda x: LSTM(x, START)[0], (2, 50, 4), 1, None),
        (lambda x: LSTM(x, (np.ones((1, 2, 4), "f"),) * 2)[0], (2, 50, 4), 1, None),
        (lambda x: CAUSAL(np.pad(x, [(0, 0), (0, 0), (1, 2)], constant_values=3)), (2, 4, 30), -1, None),
        (lambda x: fc.lstm(x, LSTM.weights)[0], (50, 3, 4), 0, None),
        (lambda x: fc.lstm(x, LSTM.weights)[0], (50, 4), 0, None),
        (lambda x: CAUSAL(x).swapaxes(1, 2).reshape(x.shape[0], -1, 12), (2, 4, 60), -1, 1),
        (lambda x: x.reshape(x.shape[0], 4, -1, 5).max(3), (2, 4, 60), -1, None),
        (lambda x: np.stack([x, CAUSAL(x)], 1), (2, 4, 30), -1, None),
        (lambda x: np.arcsinh(CAUSAL(x)[:, [3, 0, 1]]), (2, 4, 30), -1, None),
        (with_a_channel_set, (2, 4, 30), -1, None),
        (codes, (2, 4, 50), -1, None),
    ],
)
def test_what_real_models_do_streams(function, shape, axis, out_axis, rng):
    check(function, rng.standard_normal(shape, "f"), rng, axis, out_axis)


def test_a_spectrogram_network_streams_along_its_last_axis(rng):
    first = fc.Conv(weights(4, 2, 3, 2), stride=(2, 1), padding=[(1, 1), (1, 0)], post="relu")
    last = fc.ConvTranspose(weights(4, 2, 3, 2), stride=(2, 1), padding=[(1, 1), (0, 1)])
    across = fc.LSTM(lstm_weights(rng, 4, 4), batch_first=True, reverse=True)

    def function(x):
        y = fc.avg_pool(first(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 0)])), 2, stride=1, padding="same")
        batch, channels, bands, steps = y.shape
        y = across(y.transpose(0, 3, 2, 1).reshape(-1, bands, channels))[0].reshape(batch, steps, bands, -1)
        y = LSTM(y.transpose(0, 2, 1, 3).reshape(-1, steps, channels))[0].reshape(batch, bands, steps, -1)
        return last(y.transpose(0, 3, 1, 2))

    x, net = rng.standard_normal((3, 2, 7, 40), "f"), fc.Network(function)
    check(function, x, rng)
    head, state = net.stream(x[..., :9])
    tail, _ = net.stream(x[[2, 0], ..., 9:], state.select([2, 0]), flush=True)
    assert_allclose(np.concatenate([head[[2, 0]], tail], -1), function(x)[[2, 0]], atol=2e-5)


def test_another_axis_streams_if_it_is_named(rng):
    layer, x = fc.Conv(weights(3, 2, 3, 3), padding=[(2, 0), (1, 1)]), rng.standard_normal((1, 2, 30, 5), "f")
    net, state, pieces = fc.Network(layer), None, []
    for chunk in chunks_of(x, rng, 2):
        piece, state = net.stream(chunk, state, axis=2)
        pieces.append(piece)
    assert_allclose(np.concatenate(pieces, 2), layer(x), atol=2e-5)


def test_several_signals_other_inputs_and_several_results(rng):
    def function(near, far, table, gain=1.0):
        y = CAUSAL(near - DOWN(np.repeat(far, 2, 2))) * gain
        z, (h, _) = LSTM(np.take(table, y.argmax(1), 0))
        return {"y": y, "z": z.swapaxes(1, 2), "h": h}

    (near, far), net, state, pieces = rng.standard_normal((2, 2, 4, 40), "f"), fc.Network(function), None, []
    for cut in slice(0, 0), slice(0, 7), slice(7, 40), slice(40, 40):
        piece, state = net.stream((near[..., cut], far[..., cut]), state, table=TABLE, gain=3.0)
        pieces.append(piece)
    expected = function(near, far, TABLE, 3.0)
    for name in "yz":
        assert_allclose(np.concatenate([piece[name] for piece in pieces], 2), expected[name], atol=2e-5)
    assert_allclose(pieces[-1]["h"], expected["h"], atol=2e-5)
    with pytest.raises(ValueError, match="equally long"):
        net.stream((near, far[..., 1:]), state, table=TABLE, gain=3.0)


def test_quantized_layers_stream_exactly(rng):
    w = fc.Quantized(rng.integers(-9, 9, (8, 8, 4), np.int8), 0.05)
    down = fc.Conv(w, stride=2, padding=(2, 1), post=fc.ops.quantize(0.5, 7, np.uint8))
    up = fc.ConvTranspose(w, stride=2, padding=1)
    values = rng.integers(0, 256, (2, 8, 70), np.uint8)
    x, chunks = fc.Quantized(values, 0.1, 99), [fc.Quantized(own, 0.1, 99) for own in chunks_of(values, rng)]
    for runner in fc.Chain([down, up]), fc.Network(lambda x: up(down(x))):
        assert_array_equal(streamed(runner, chunks, flush=True)[0], up(down(x)), strict=True)


def test_each_output_comes_once_no_later_input_can_change_it():
    ahead = fc.Conv(weights(4, 4, 3), padding=1)
    net, state, lengths = fc.Network(lambda x: UP(DOWN(ahead(x) + x))), None, []
    for size in (1, 1, 0, 1, 1, 3, 1):
        y, state = net.stream(np.ones((1, 4, size), "f"), state)
        lengths.append(y.shape[2])
    y, state = net.stream(np.ones((1, 4, 0), "f"), state, flush=True)
    assert (lengths, y.shape[2], state) == ([0, 0, 0, 2, 0, 4, 0], 2, None)


def with_a_start_set(x):
    y = CAUSAL(x)
    y[..., :2] = 0
    return y


def bidirectional(x):
    both = {**LSTM.weights, **{f"{key}_reverse": w for key, w in LSTM.weights.items()}}
    return fc.lstm(x.transpose(2, 0, 1), both)[0]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: CAUSAL(x) - x.mean(2, keepdims=True), "stream mean: it needs the whole signal"),
        (lambda x: fc.softmax(CAUSAL(x)), "stream softmax"),
        (lambda x: fc.group_norm(CAUSAL(x), 2), "stream group_norm"),
        (lambda x: fc.layer_norm(CAUSAL(x), axis=(1, 2)), "stream layer_norm"),
        (lambda x: CAUSAL(x) @ x.swapaxes(1, 2), "stream matmul: it needs"),
        (lambda x: CAUSAL(x).swapaxes(1, 2) @ x, "stream matmul: it pairs"),
        (lambda x: CAUSAL(x).argmax(2), "stream argmax"),
        (lambda x: CAUSAL(x)[:, :, [0, 5, 1]], "stream gather"),
        (bidirectional, "stream lstm: it runs backwards"),
        (lambda x: LSTM(x.swapaxes(1, 2))[1][0] @ MATRIX, "stream matmul: .*last state of lstm"),
        (lambda x: LSTM(x.swapaxes(1, 2), lengths=[3, 4])[0], "stream lstm: its lengths"),
        (lambda x: CAUSAL(x[..., ::-1]), "stream conv: .*flip"),
        (lambda x: CAUSAL(x)[..., -1], "stream the result: .*fixed cells"),
        (lambda x: CAUSAL(x) - x[..., :1], "stream subtract: .*fixed cells"),
        (lambda x: CAUSAL(x)[..., x.shape[2] // 2 :], "share of the whole"),
        (lambda x: CAUSAL(x.swapaxes(1, 2).copy().reshape(x.shape)), "stream conv: .*mixes time"),
        (lambda x: CAUSAL(np.concatenate([x, x], 2)), "concatenation"),
        (lambda x: CAUSAL(np.concatenate([np.stack([MATRIX] * 2), x], 2)), "one constant number"),
        (with_a_start_set, "only a part of time"),
        (lambda x: CAUSAL(np.pad(x, [(0, 0), (0, 0), (2, 0)], "reflect")), "stream pad: mode 'reflect'"),
        (lambda x: fc.conv(x, EIGHT_TAPS, stride=4, padding="same"), 'stream conv: .*padding="same"'),
        (lambda x: fc.resize(CAUSAL(x), scale=2, mode="linear"), "stream resize"),
        (lambda x: fc.resize(CAUSAL(x), scale=1.5), "stream resize"),
        (lambda x: CAUSAL(x) / x.shape[2], "stream arange: .*length"),
        (lambda x: CAUSAL(x) + np.arange(x.shape[2]), "length of its signal as a plain number"),
        (lambda x: sum(CAUSAL(x)[..., i] for i in range(x.shape[2])), "plain number"),
        (lambda x: CAUSAL(np.pad(x, [(0, 0), (0, 0), (-x.shape[2] % 4, 0)])), "padding before a layer"),
        (lambda x: CAUSAL(x[:, :3]), "has 3 channels"),
    ],
)
def test_a_network_that_cannot_stream_is_refused_by_its_op(function, text):
    with pytest.raises(ValueError, match=text):
        fc.Network(function).stream(np.ones((2, 4, 8), "f"))


def test_a_stream_cannot_be_traced():
    with pytest.raises(TypeError, match="cannot record a stream"):
        fc.Network(lambda x: CAUSAL.stream(x)[0])(np.ones((1, 4, 8), "f"))


@pytest.mark.parametrize("length", [31, 32, 45])
def test_a_flush_pads_as_the_whole_signal_would(length, rng):
    def function(x):
        return fc.conv(x, EIGHT_TAPS, padding=(7, int(-x.shape[2] % 16)))

    check(function, rng.standard_normal((1, 4, length), "f"), rng)


@pytest.mark.parametrize("length", [30, 31])
def test_a_crop_that_only_some_lengths_need_holds_outputs_back(length, rng):
    def function(x):
        x = x[..., 1:]
        y = UP(fc.conv(x, EIGHT_TAPS, stride=2, padding="causal"))
        return y[..., : x.shape[2]] if y.shape[2] > x.shape[2] else y

    check(function, rng.standard_normal((1, 4, length), "f"), rng)


def test_what_no_result_uses_is_not_refused(rng):
    check(lambda x: (x.mean(2), CAUSAL(x))[1], rng.standard_normal((1, 4, 20), "f"), rng)


def test_a_signal_that_a_crop_empties_is_flushed_rightly_or_refused(rng):
    def regrown(x):
        return np.pad(x[..., 2:] - x[..., :-2], [(0, 0), (0, 0), (2, 2)], constant_values=1)

    def sliced(x):
        y = np.tanh(regrown(x))
        return np.repeat(y, 2, 2).reshape(1, 4, -1, 2).sum(3)[..., : y.shape[2] - 1]

    x = rng.standard_normal((1, 4, 3), "f")
    for function, length in (regrown, 1), (regrown, 2), (sliced, 2), (sliced, 3):
        y, _ = fc.Network(function).stream(x[..., :length], flush=True, axis=2)
        assert_allclose(y, function(x[..., :length]), atol=1e-6, strict=True)
    with pytest.raises(ValueError, match="cannot flush a signal of length 1"):
        fc.Network(sliced).stream(x[..., :1], flush=True, axis=2)


def codec(x):
    y = fc.conv(CAUSAL(DOWN(x)), EIGHT_TAPS, stride=4, padding="causal")
    y = fc.linear(LSTM(y.swapaxes(1, 2))[0], MATRIX).swapaxes(1, 2)
    y = UP(fc.resize(fc.softmax(y, axis=1), scale=4))
    return fc.conv(y, LONG_KERNEL, padding="causal")[..., : x.shape[2]] + fc.max_pool(
        x, 2, stride=1, padding=(1, 0)
    )


def test_chunks_of_random_length_and_batch_share_a_few_programs(rng):
    net, x = fc.Network(codec), rng.standard_normal((6, 4, 20_000), "f")
    y, _ = streamed(net, chunks_of(x[:1], rng, lengths=range(160, 481))[:-2])
    assert_allclose(y, codec(x[:1])[..., : y.shape[2]], atol=5e-5)
    assert net._stream.stream.compiled.count <= 3
    for batch in 3, 2, 4, 5, 6:
        y, _ = streamed(net, np.split(x[:batch, :, :1000], [320, 650], 2))
        assert_allclose(y, codec(x[:batch, :, :1000]), atol=5e-5)
    assert net._stream.stream.compiled.count <= 6


@pytest.mark.parametrize("seed", range(12))
def test_the_bits_depend_neither_on_the_threads_nor_on_earlier_streams(seed):
    function = RandomNetwork(1000 + seed)
    x = function.rng.standard_normal((2, function.channels, 900)).astype(function.dtype)
    first, second, chunks = (
        fc.Network(function, workers=1),
        fc.Network(function, workers=3),
        np.split(x, [300, 340], 2),
    )
    streamed(second, np.split(x, [100, 500], 2))
    assert_array_equal(streamed(first, chunks)[0], streamed(second, chunks)[0])
