"""Views, copies, concat, pad and gather, against NumPy."""

import numpy as np
import pytest
from support.closeness import needs_numpy_2
from support.graphs import Call, assert_same_bits, random_bits, shuffled

from fastconv._graph.ops import shape as ops
from fastconv._graph.ops.elementwise import binary
from fastconv._graph.values import Value

TYPES = ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", ">f4", ">i2"]


@pytest.mark.parametrize("dtype", TYPES)
def test_copies_keep_every_bit(rng, isa, dtype):
    for sizes in (), (0, 3), (70,), (3, 40, 50), (300, 700), (2, 3, 2, 3, 4, 5, 2), (9,) * 6:
        x, order = shuffled(rng, random_bits(rng, sizes, dtype)), rng.permutation(len(sizes)).tolist()
        y = Call(lambda graph, x: ops.copy(graph, x, order, workers=2))(x)  # noqa: B023
        assert_same_bits(y, x)
        assert y.transpose(order).flags.c_contiguous


def test_slices_are_views_at_every_size(rng):
    bounds = [None, None, 0, 1, 2, 5, -1, -3, -9, 2**63 - 1, -(2**63)]
    for _ in range(120):
        spans = [slice(*rng.choice(bounds, 2), rng.choice([None, 1, 2, 3, -1, -2, 2**62])) for _ in "ab"]
        index = [(spans[0], None, ..., spans[1]), (-1, *spans), (..., 0, spans[0])][rng.integers(3)]
        call = Call(lambda graph, x: ops.sliced(x, index))  # noqa: B023
        for size in rng.integers(1, 12, 5):
            x = rng.standard_normal((size, 3, 12 - size))
            assert_same_bits(call(x), x[index])
            assert not call.nodes


def test_slices_take_symbolic_bounds():
    call = Call(lambda graph, x, like: ops.sliced(x, (slice(like.shape[0] // 2, -like.shape[0]),)))
    for size in range(40, 60):
        x, count = np.arange(2.0 * size), size // 3
        assert_same_bits(call(x, np.ones(count)), x[count // 2 : -count])
    assert call.compiled.count == 1


@pytest.mark.parametrize("index", [(3,), (0, -5), (0, 0, 0), (..., ...)])
def test_bad_indices_are_refused(index):
    with pytest.raises(IndexError):
        Call(lambda graph, x: ops.sliced(x, index))(np.ones((3, 4)))


def test_reshape_copies_only_where_numpy_does(rng):
    def split(factors):
        cuts = np.sort(rng.integers(0, len(factors) + 1, rng.integers(0, 5)))
        return [int(part.prod()) for part in np.split(factors, cuts)]

    for _ in range(300):
        factors = rng.choice([2, 3, 4], rng.integers(0, 6))
        x = shuffled(rng, rng.standard_normal(split(factors)))
        sizes = split(factors if rng.integers(3) else rng.permutation(factors))
        if rng.integers(2):
            sizes[rng.integers(len(sizes))] = -1
        call = Call(lambda graph, x: ops.reshape(graph, x, sizes))  # noqa: B023
        assert_same_bits(call(x), x.reshape(sizes))
        assert len(call.nodes) == (not np.shares_memory(x, x.reshape(sizes)))


def test_a_channel_shuffle_stays_channels_last_and_symbolic(rng):
    def build(graph, x):
        batch, _, height, width = x.shape
        y = ops.transpose(ops.reshape(graph, x, (batch, 2, -1, height, width)), (0, 2, 1, 3, 4))
        return ops.reshape(graph, y, (batch, -1, height * width))

    call = Call(build)
    for batch, height, width in rng.integers(2, 9, (20, 3)):
        x = rng.standard_normal((batch, height, width, 6)).transpose(0, 3, 1, 2)
        y = call(x)
        assert_same_bits(y, x.reshape(batch, 2, 3, -1).swapaxes(1, 2).reshape(batch, 6, -1))
        assert y.strides[1] == y.itemsize
    assert call.compiled.count == 1


def test_a_reshape_that_fitted_one_size_is_checked_at_the_next():
    call = Call(lambda graph, x: ops.reshape(graph, x, (4, -1)))
    for sizes in (2, 6), (6, 2), (4, 5), (8, 3), (0, 3):
        x = np.arange(float(np.prod(sizes))).reshape(sizes)
        assert_same_bits(call(x), x.reshape(4, -1))
    with pytest.raises(ValueError, match="cannot reshape"):
        call(np.ones((2, 7)))


@pytest.mark.parametrize("dtype", TYPES[:-2])
def test_concat(rng, dtype):
    for axis in 0, 1, -1:
        call = Call(lambda graph, *parts: ops.concat(graph, parts, axis))  # noqa: B023
        for _ in range(5):
            sizes = np.tile(rng.integers(1, 20, 3), (3, 1))
            sizes[:, axis] = rng.integers(0, 20, 3)
            parts = [shuffled(rng, random_bits(rng, own, dtype)) for own in sizes]
            assert_same_bits(call(*parts), np.concatenate(parts, axis))


def test_concat_promotes_types_and_checks_shapes():
    call = Call(lambda graph, *parts: ops.concat(graph, parts, 0))
    parts = np.ones((1, 2), "f"), np.arange(4).reshape(2, 2)
    assert_same_bits(call(*parts), np.concatenate(parts))
    with pytest.raises(ValueError, match="cannot concatenate"):
        call(np.ones((1, 2)), np.ones((1, 3)))


@needs_numpy_2
@pytest.mark.parametrize("mode", ops.PAD_MODES)
def test_pad(rng, mode):
    for _ in range(40):
        rank, dtype = rng.integers(1, 5), rng.choice(TYPES)
        pads = rng.choice([0, 0, 1, 2, 11, -1], (rank, 2))
        call = Call(lambda graph, x: ops.pad(graph, x, pads.tolist(), mode, 7))  # noqa: B023
        crops = np.maximum(-pads, 0)
        for _ in range(3):
            x = shuffled(rng, random_bits(rng, rng.integers(1, 7, rank) + crops.sum(1), dtype))
            inner = x[tuple(slice(before, -after or None) for before, after in crops)]
            options = {"constant_values": 7} if mode == "constant" else {}
            assert_same_bits(call(x), np.pad(inner, np.maximum(pads, 0), mode, **options))


def test_pads_may_follow_the_size():
    call = Call(lambda graph, x, value: ops.pad(graph, x, [(1, 1 + -x.shape[0] % 8)], value=value))
    for size in range(10, 40):
        x = np.arange(size, dtype="f")
        assert_same_bits(call(x, float(size)), np.pad(x, (1, 1 + -size % 8), constant_values=size))
    assert call.compiled.count <= 2


def test_pads_at_the_extremes():
    assert Call(lambda graph, x: ops.pad(graph, x, [(-4, 3)], value=5))(np.ones(3)).tolist() == [5, 5]
    assert Call(lambda graph, x: ops.pad(graph, x, [(1, 1)], value=5))(np.ones(0)).tolist() == [5, 5]
    with pytest.raises(ValueError, match="crop more"):
        Call(lambda graph, x: ops.pad(graph, x, [(-2, -2)]))(np.ones(3))
    with pytest.raises(ValueError, match="empty axis"):
        Call(lambda graph, x: ops.pad(graph, x, [(1, 0)], "edge"))(np.ones(0))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather(rng, axis):
    call = Call(lambda graph, x, indices: ops.gather(graph, x, indices, axis, workers=2))
    for i in range(60):
        x = random_bits(rng, rng.integers(1, 60 if i % 5 == 0 else 9, 3), rng.choice(TYPES))
        size, sizes = x.shape[axis], rng.integers(0, 12, rng.integers(0, 3))
        indices = np.asarray(rng.integers(-size, size, sizes), rng.choice(["i8", "i4", "i1"]))
        x, indices = (shuffled(rng, x), shuffled(rng, indices)) if i % 2 else (x, indices)
        assert_same_bits(call(x, indices), np.take(x, indices, axis))


@pytest.mark.parametrize("indices", [2, -1, [1], [0, 2, 4], [-1, -2], [1, 1], [-1, 0], [3, 0, 1], [[0], [1]]])
def test_constant_indices_are_checked_at_each_size(rng, indices):
    call = Call(lambda graph, x: ops.gather(graph, x, Value.of(np.array(indices, "i4")), 1))
    for size in 9, 5, 7:
        x = rng.standard_normal((3, size, 4))
        assert_same_bits(call(x), np.take(x, indices, 1))
    with pytest.raises(IndexError, match="out of bounds for axis 1 with size 0"):
        call(np.ones((3, 0, 4)))


@pytest.mark.parametrize("bad", [np.int64(5), np.int64(-6), np.int64(-(2**63)), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_raises(bad):
    call, x = Call(lambda graph, x, indices: ops.gather(graph, x, indices, 0)), np.arange(5.0)
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 5"):
        call(x, np.array([0, bad], bad.dtype))
    assert call(x, np.array([0, 4], bad.dtype)).tolist() == [0, 4]


def test_sizes_become_data_without_new_programs():
    def build(graph, x):
        size = x.shape[0]
        return binary(
            graph, "add", ops.full(graph, (2, size), size, np.dtype("i8")), ops.arange(graph, -size, size, 3)
        )

    call = Call(build)
    for size in range(2, 30):
        assert_same_bits(call(np.ones(size)), np.tile(np.arange(size) * 3, (2, 1)))
    assert call.compiled.count == 1


def test_full_is_exact():
    y = Call(lambda graph, x: ops.full(graph, x.shape, 2**62 + 1, np.dtype("i8")))(np.ones((3, 50)))
    assert_same_bits(y, np.full((3, 50), 2**62 + 1))
