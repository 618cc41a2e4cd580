import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastconv as fc
from fastconv import reference


def streamed(layer, chunks, state=None, axis=-1):
    pieces = []
    for chunk in chunks:
        piece, state = layer.stream(chunk, state)
        pieces.append(piece)
    return np.concatenate(pieces, axis), state


@pytest.mark.parametrize("transposed", [False, True])
def test_the_pieces_joined_are_the_whole_result(transposed, rng):
    for _ in range(80):
        groups, inputs, outputs, kernel, stride, dilation = rng.integers(1, [4, 4, 4, 7, 6, 5]).tolist()
        last, batch = bool(rng.integers(2)), [(), (2,)][rng.integers(2)]
        w_shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        w, bias = rng.integers(-3, 4, (*w_shape, kernel)).astype("f"), rng.integers(-3, 4, groups * outputs)
        options = {"stride": stride, "dilation": dilation, "groups": groups, "channels_last": last}
        options.update(padding="causal", post=["relu", fc.ops.linear(np.arange(groups * outputs), 1)])
        if not transposed:
            options["padding_mode"] = rng.choice(["zeros", "replicate"]).item()
        sizes = rng.choice([0, 1, 1, 1, 2, 3, 7, 40], 14)
        image = (sizes.sum(), groups * inputs) if last else (groups * inputs, sizes.sum())
        x, axis = rng.integers(-3, 4, (*batch, *image)).astype("f"), -1 - last
        layer = (fc.ConvTranspose if transposed else fc.Conv)(w, bias, **options)
        y, _ = streamed(layer, np.split(x, sizes.cumsum()[:-1], axis), axis=axis)
        expected = (reference.conv_transpose if transposed else reference.conv)(x, w, bias, **options)
        assert_array_equal(y, expected, strict=True, err_msg=f"{layer} {sizes}")


@pytest.mark.parametrize("kind", [fc.Conv, fc.ConvTranspose])
def test_quantized_chunks_start_from_their_zero_point(kind, rng):
    w = fc.Quantized(rng.integers(-9, 9, (4, 4, 5), np.int8), 0.5)
    layer, values = kind(w, stride=2, padding="causal"), rng.integers(0, 256, (1, 4, 30), np.uint8)
    y, state = streamed(layer, [fc.Quantized(part, 0.25, 77) for part in np.split(values, [0, 1, 2, 9], -1)])
    assert_array_equal(y, layer(fc.Quantized(values, 0.25, 77)), strict=True)
    with pytest.raises(ValueError, match="another scale"):
        layer.stream(fc.Quantized(values, 0.5, 77), state)


def test_each_output_comes_as_soon_as_its_input_has():
    layer, state, lengths = fc.Conv(np.ones((1, 1, 4)), stride=3, padding=(3, 0)), None, []
    for size in (0, 1, 1, 1, 0, 1, 6):
        y, state = layer.stream(np.ones((1, size)), state)
        lengths.append(y.shape[-1])
    assert lengths == [0, 1, 0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    "keep", [lambda s: s, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_stream_can_fork_from_any_state(keep, rng):
    layer = fc.Conv(rng.integers(-3, 4, (2, 1, 3)), dilation=4, padding="causal")
    start, left, right = rng.integers(-9, 9, (3, 12, 1, 1))
    first, state = streamed(layer, start)
    kept = keep(state)
    ends = {"left": (left, state, []), "right": (right, kept, [])}
    for i in range(12):
        for name, (signal, state, pieces) in ends.items():
            piece, state = layer.stream(signal[i], state)
            ends[name] = signal, state, [*pieces, piece]
    for signal, _, pieces in ends.values():
        assert_array_equal(np.hstack([first, *pieces]), layer(np.hstack([*start, *signal])))


def test_the_state_owns_its_cells_and_drops_a_long_chunk():
    layer, chunk = fc.Conv(np.ones((1, 1, 3)), padding="causal"), np.ones((1, 100_000))
    _, state = layer.stream(chunk, None)
    chunk[...] = np.nan
    assert getattr(state._buffer.base, "nbytes", 0) < 256
    assert state._buffer.size == 2
    assert layer.stream([[1.0]], state, post=fc.ops.add([10]))[0].tolist() == [[13]]


def test_a_layer_that_has_streamed_still_pickles_and_runs_whole():
    layer = fc.ConvTranspose([[[1.0, 10, 100]]], stride=2, padding="causal")
    piece, _ = layer.stream([[1.0, 2]])
    assert pickle.loads(pickle.dumps(layer))([[1.0, 2]]).tolist() == piece.tolist() == [[1, 10, 102, 20]]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (fc.Conv(np.ones((1, 1, 3, 3)), padding="causal"), "needs a 1-D layer"),
        (fc.Conv(np.ones((1, 1, 3)), padding="same"), 'needs padding="causal"'),
        (fc.ConvTranspose(np.ones((1, 1, 3))), 'needs padding="causal"'),
        (
            fc.ConvTranspose(np.ones((1, 1, 3)), stride=2, padding="causal", output_padding=1),
            "output_padding",
        ),
        (fc.Conv(np.ones((1, 1, 3)), padding="causal", padding_mode="reflect"), "have not come yet"),
        (fc.Conv(np.ones((1, 1, 3)), padding="causal", post=fc.ops.add(np.ones(4))), "varies in time"),
        (fc.Conv(np.ones((1, 2, 3)), padding="causal"), "chunk has 1 channels"),
    ],
)
def test_what_cannot_be_streamed_is_refused(layer, text):
    with pytest.raises(ValueError, match=text):
        layer.stream(np.ones((1, 1, 4)), None)


def test_a_state_that_does_not_fit_is_refused():
    layer = fc.Conv(np.ones((1, 1, 3)), padding="causal")
    _, state = layer.stream(np.ones((2, 1, 4)), None)
    with pytest.raises(
        ValueError, match=r"chunk has shape \(3, 1, 4\) but the stream so far needs \(2, 1, 4\)"
    ):
        layer.stream(np.ones((3, 1, 4)), state)
    with pytest.raises(ValueError, match="another kernel"):
        fc.Conv(np.ones((1, 1, 2)), padding="causal").stream(np.ones((2, 1, 4)), state)
    with pytest.raises(TypeError, match="what stream returned"):
        layer.stream(np.ones((2, 1, 4)), np.zeros((2, 1, 2)))


@pytest.mark.parametrize("kind", [fc.Conv, fc.ConvTranspose])
def test_chunks_of_many_lengths_share_programs_and_their_bits_do_not_depend_on_the_order(kind, rng):
    w, x = rng.standard_normal((4, 4, 3), "f"), rng.standard_normal((2, 4, 400), "f")
    function, results = reference.conv if kind is fc.Conv else reference.conv_transpose, []
    for lengths in range(130, 260), rng.permutation(range(130, 260)):
        layer = kind(w, dilation=2, padding="causal")
        _, state = layer.stream(x[..., :9])
        results.append({n: layer.stream(x[..., 9 : 9 + n], state)[0] for n in lengths})
        assert layer._stream.compiled.count <= 16
    whole = function(x, w, dilation=2, padding="causal")
    for n, y in results[0].items():
        assert_array_equal(y, results[1][n])
        np.testing.assert_allclose(y, whole[..., 9 : 9 + n], atol=1e-5)


def test_single_cells_append_to_a_long_memory_with_few_programs(rng):
    layer, x = (
        fc.Conv(rng.integers(-3, 4, (2, 2, 2)), dilation=100, padding="causal"),
        rng.integers(-9, 9, (2, 500)),
    )
    state, pieces, buffers = None, [], {}
    for chunk in np.split(x, 500, 1):
        piece, state = layer.stream(chunk, state)
        pieces.append(piece)
        buffers[id(state._buffer)] = state._buffer
    assert_array_equal(np.hstack(pieces), reference.conv(x, layer.w, dilation=100, padding="causal"))
    assert len(buffers) <= 5
    assert layer._stream.compiled.count <= 4


@pytest.mark.parametrize(
    "types", [("?", "?"), ("f2", "f4"), ("i1", "f4"), ("f8", "f4"), (">f4", ">f4"), ("i8", "u1")]
)
def test_chunks_may_change_their_type(types, rng):
    layer, x = fc.Conv(np.ones((1, 1, 3), "f"), padding="causal"), rng.integers(0, 2, (1, 12))
    y, _ = streamed(layer, [chunk.astype(types[i % 2]) for i, chunk in enumerate(np.split(x, 6, 1))])
    assert_array_equal(y, reference.conv(x, layer.w, padding="causal"))
