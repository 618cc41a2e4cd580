import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.streams import chunks_of, streamed

import fastconv as fc
from fastconv import reference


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


def test_post_runs_on_the_piece():
    layer = fc.Conv(np.ones((1, 1, 3)), padding=1)
    first, state = layer.stream([[1.0, 1, 1]], post=fc.ops.add([10, 20]))
    last, _ = fc.Chain([layer]).stream([[1.0]], state, post=fc.ops.mul([2, 3]), flush=True)
    assert (first.tolist(), last.tolist()) == ([[12, 23]], [[6, 6]])


def random_layer(rng, last):
    kernel, stride, dilation, before, after = rng.integers([1, 1, 1, 0, 0], [6, 4, 3, 8, 4]).tolist()
    options = {"stride": stride, "dilation": dilation, "channels_last": last}
    options["padding"] = ["valid", "full", (before, 0), (before, after), "same"][
        rng.integers(4 + (stride == 1))
    ]
    w = rng.integers(-2, 3, (2, 2, kernel)).astype("d")
    if rng.integers(2):
        return fc.ConvTranspose, w, options | {"output_padding": int(rng.integers(stride))}
    return fc.Conv, w, options | {"padding_mode": rng.choice(["zeros", "replicate"]).item()}


@pytest.mark.parametrize("count", [1, 3])
def test_any_padding_streams_with_a_flush(count, rng):
    for _ in range(60 // count):
        last = bool(rng.integers(2))
        parts = [random_layer(rng, last) for _ in range(count)]
        x = expected = rng.integers(-3, 4, (2, 160, 2) if last else (2, 2, 160)).astype("d")
        for kind, w, options in parts:
            expected = (reference.conv if kind is fc.Conv else reference.conv_transpose)(
                expected, w, **options
            )
        layers = [kind(w, **options) for kind, w, options in parts]
        runner, chunks = fc.Chain(layers) if count > 1 else layers[0], chunks_of(x, rng, -1 - last)
        y, _ = streamed(runner, chunks, axis=-1 - last, flush=True)
        assert_array_equal(y, expected, strict=True, err_msg=f"{runner} {[own.shape for own in chunks]}")


@pytest.mark.parametrize("method", ["auto", "winograd_4", "fft", "dense_pixels"])
def test_short_and_long_chunks_run_on_any_solver_and_keep_their_memory_order(method, isa, rng):
    layer, x = (
        fc.Conv(rng.standard_normal((8, 8, 3), "f"), padding="causal", method=method),
        rng.random((1, 1700, 8), "f"),
    )
    y, state = streamed(layer, np.split(x.swapaxes(1, 2), [40, 42, 45, 50, 60, 700], 2))
    np.testing.assert_allclose(y, reference.conv(x.swapaxes(1, 2), layer.w, padding="causal"), atol=1e-4)
    assert layer.stream(x.swapaxes(1, 2), state)[0].strides[1] == 4
    assert layer.stream(x.swapaxes(1, 2).copy(), state)[0].flags.c_contiguous


def test_a_layer_that_has_streamed_still_pickles_and_runs_whole():
    layer = fc.ConvTranspose([[[1.0, 10, 100]]], stride=2, padding="causal")
    piece, _ = layer.stream([[1.0, 2]])
    assert pickle.loads(pickle.dumps(layer))([[1.0, 2]]).tolist() == piece.tolist() == [[1, 10, 102, 20]]


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (fc.Conv(np.ones((1, 1, 3, 3)), padding="causal"), "needs a 1-D layer"),
        (fc.Conv(np.ones((1, 1, 3)), stride=2, padding="same"), "depends on the length"),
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
        assert layer._stream.stream.compiled.count <= (3 if kind is fc.Conv else 8)
    whole = function(x, w, dilation=2, padding="causal")
    for n, y in results[0].items():
        assert_array_equal(y, results[1][n])
        np.testing.assert_allclose(y, whole[..., 9 : 9 + n], atol=1e-5)


def test_the_fft_does_not_compile_for_each_length(rng):
    layer, x = (
        fc.Conv(rng.standard_normal((2, 2, 256)), padding="causal", method="fft"),
        rng.random((2, 20_000)),
    )
    y, _ = streamed(layer, chunks_of(x, rng, lengths=range(700, 1000))[:-2])
    np.testing.assert_allclose(y, reference.conv(x, layer.w, padding="causal")[:, : y.shape[1]], atol=1e-10)
    assert layer._stream.stream.compiled.count <= 4


def test_single_cells_append_to_a_long_memory_with_few_programs(rng):
    layer, x = (
        fc.Conv(rng.integers(-3, 4, (2, 2, 2)), dilation=100, padding="causal"),
        rng.integers(-9, 9, (2, 500)),
    )
    state, pieces, buffers = None, [], {}
    for chunk in np.split(x, 500, 1):
        piece, state = layer.stream(chunk, state)
        pieces.append(piece)
        buffers[id(state._logs[0].array)] = state._logs[0].array
    assert_array_equal(np.hstack(pieces), reference.conv(x, layer.w, dilation=100, padding="causal"))
    assert len(buffers) <= 5
    assert layer._stream.stream.compiled.count == 1


@pytest.mark.parametrize(
    "types", [("?", "?"), ("f2", "f4"), ("i1", "f4"), ("f8", "f4"), (">f4", ">f4"), ("i8", "u1")]
)
def test_chunks_may_change_their_type(types, rng):
    layer, x = fc.Conv(np.ones((1, 1, 3), "f"), padding="causal"), rng.integers(0, 2, (1, 12))
    y, _ = streamed(layer, [chunk.astype(types[i % 2]) for i, chunk in enumerate(np.split(x, 6, 1))])
    assert_array_equal(y, reference.conv(x, layer.w, padding="causal"))
