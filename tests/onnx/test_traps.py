"""Graphs on which a fusion, a reused buffer or a kept plan would give a wrong result."""

import numpy as np
import pytest
from support.onnx_text import session_of


def f(*values, shape=-1):
    return np.float32(values).reshape(shape)


def row(*values):
    return f(*values, shape=(1, 1, 1, -1))


ROW = "(float[1,1,1,W] x)"
#: The graph, its opset, and for each call in turn its inputs and the elements of its outputs.
TRAPS = {
    "zeros of a pad take part in a maximum": (
        f"{ROW} => (float y) <int64[8] p = {{0,0,0,0,0,0,0,2}}>"
        "{t = Pad(x, p) y = MaxPool<kernel_shape=[1,2]>(t)}",
        13,
        [({"x": row(-5, -4)}, [[-4, 0, 0]])],
    ),
    "zeros of a pad count in a mean": (
        f"{ROW} => (float y) <int64[8] p = {{0,0,0,1,0,0,0,0}}>"
        "{t = Pad(x, p) y = AveragePool<kernel_shape=[1,2]>(t)}",
        13,
        [({"x": row(4, 8)}, [[2, 6]])],
    ),
    "a shift before zero padding is no bias": (
        f"{ROW} => (float y) <float c = {{10}}, float[1,1,1,2] w = {{1,1}}>"
        "{t = Add(x, c) y = Conv<pads=[0,1,0,0]>(t, w)}",
        13,
        [({"x": row(1, 2)}, [[11, 23]])],
    ),
    "a vector scales the width, though it is as long as the channels": (
        f"{ROW} => (float y) <float[3,1,1,1] w = {{1,2,3}}, float[3] c = {{1,0,-1}}>"
        "{t = Conv(x, w) y = Mul(t, c)}",
        13,
        [({"x": row(1, 1, 1)}, [[1, 0, -1, 2, 0, -2, 3, 0, -3]])],
    ),
    "a folded scale stays out of another layer with the same weights": (
        f"{ROW} => (float a, float b) <float[1,1,1,1] w = {{2}}, float[1,1,1] s = {{5}}>"
        "{t = Conv(x, w) a = Mul(t, s) b = Conv(a, w)}",
        13,
        [({"x": row(1, -1)}, [[10, -10], [20, -20]])],
    ),
    "a value before an activation is an output too": (
        f"{ROW} => (float t, float y) <float[1,1,1,1] w = {{3}}>{{t = Conv(x, w) r = Relu(t) y = Sub(t, r)}}",
        13,
        [({"x": row(2, -2)}, [[6, -6], [0, -6]])],
    ),
    "a residual is read again after its sum": (
        f"{ROW} => (float y) <float[1,1,1,2] w = {{1,1}}>"
        "{a = Abs(x) c = Conv<pads=[0,1,0,0]>(a, w) s = Add(a, c) y = Sub(s, a)}",
        13,
        [({"x": row(-1, 2, -4)}, [[1, 3, 6]])],
    ),
    "one part fills two places of a concatenation, and is an output": (
        "(float[N,1,1,1] x) => (float y, float a) <float[1,1,1,1] w = {2}>"
        "{a = Conv(x, w) c = Concat<axis=1>(x, a, a) y = Neg(c)}",
        13,
        [
            ({"x": row(1)}, [[-1, -2, -2], [2]]),
            ({"x": f(3, 4, shape=(2, 1, 1, 1))}, [[-3, -6, -6, -4, -8, -8], [6, 8]]),
        ],
    ),
    "an input and a constant are outputs": (
        "(float[N] x) => (float[N] x, float k, float y) <float[2] c = {7,8}> {k = Identity(c) y = Mul(x, c)}",
        13,
        [({"x": f(1, 2)}, [[1, 2], [7, 8], [7, 16]]), ({"x": f(0, -1)}, [[0, -1], [7, 8], [0, -8]])],
    ),
    "declared sizes are wrong": (
        "(float[N] x) => (float[N] y) <float[N] a, float[3] b>"
        "{a = Concat<axis=0>(x, x) b = Neg(a) y = Concat<axis=0>(b, x)}",
        13,
        [({"x": f(2)}, [[-2, -2, 2]]), ({"x": f()}, [[]]), ({"x": f(1, 3)}, [[-1, -3, -1, -3, 1, 3]])],
    ),
    "an input's values are a shape": (
        "(float[4] x, int64[2] s) => (float y) {u = Reshape(x, s) y = ReduceMax<axes=[1], keepdims=0>(u)}",
        13,
        [
            ({"x": f(1, 2, 3, 4), "s": np.int64(shape)}, [expected])
            for shape, expected in (([2, 2], [2, 4]), ([4, 1], [1, 2, 3, 4]), ([-1, 4], [4]))
        ],
    ),
    "a size depends on data": (
        "(float[N] x) => (float y) {at = NonZero(x) g = Gather(x, at) y = Mul(g, g)}",
        13,
        [({"x": f(0, 2, 3)}, [[4, 9]]), ({"x": f(5, 0, 0)}, [[25]]), ({"x": f(0, 0, 0)}, [[]])],
    ),
    "packed weights are overridden, and then not": (
        "(float[1,1,1,W] x, float[1,1,1,1] w) => (float y) <float[1,1,1,1] w = {3}> {y = Conv(x, w)}",
        13,
        [({"x": row(2)} | w, [[y]]) for w, y in (({}, 6), ({"w": row(4)}, 8), ({"w": row(7)}, 14), ({}, 6))],
    ),
    "doubling by nearest is not always a repeat": (
        f'{ROW} => (float y) <float[4] s = {{1,1,1,2}}> {{y = Resize<nearest_mode="ceil">(x, "", s)}}',
        13,
        [({"x": row(1, 2, 3)}, [[1, 2, 2, 3, 3, 3]])],
    ),
    "a scale that keeps the size still moves the samples": (
        f'{ROW} => (float y) <float[4] s = {{1,1,1,1.25}}> {{y = Resize<mode="linear">(x, "", s)}}',
        13,
        [({"x": row(0, 20)}, [[0, 14]])],
    ),
    "a bound is left out": (
        f"{ROW} => (float y) <float[1,1,1,1] w = {{2}}, float h = {{1}}>"
        '{t = Conv(x, w) y = Clip(t, "", h)}',
        13,
        [({"x": row(-4, 4)}, [[-8, 1]])],
    ),
    "an old softmax takes all later axes": (
        "(float[1,2,4] x) => (float y) {y = Softmax<axis=1>(x)}",
        11,
        [({"x": np.ones((1, 2, 4), "f")}, [[0.125] * 8])],
    ),
    "a relu before signed quantization is needed": (
        "(float[N] x) => (float y) <float s = {0.5}, int8 z = {0}>"
        "{r = Relu(x) q = QuantizeLinear(r, s, z) y = DequantizeLinear(q, s, z)}",
        13,
        [({"x": f(-2, 1.2)}, [[0, 1]])],
    ),
    "each of two quantizations rounds and saturates": (
        "(float[N] x) => (float y) <float s = {8}, float t = {0.5}, uint8 z = {0}>"
        "{a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)"
        " c = QuantizeLinear(b, t, z) y = DequantizeLinear(c, t, z)}",
        13,
        [({"x": f(11, 200)}, [[8, 127.5]])],
    ),
    "a spelled-out norm is over the channels": (
        "(float[1,2,2] x) => (float y) <float two = {2}, float[2] k = {1,10}>"
        "{m = ReduceMean<axes=[1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[1]>(q)"
        " r = Sqrt(v) n = Div(d, r) y = Mul(n, k)}",
        13,
        [({"x": f(0, 9, 4, 3, shape=(1, 2, 2))}, [[-1, 10, 1, -10]])],
    ),
    "an even LRN reaches further to the later channels": (
        "(float[1,3,1,1] x) => (float y) {y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x)}",
        13,
        [({"x": f(1, 2, 4, shape=(1, 3, 1, 1))}, [[1 / 5, 2 / 20, 4 / 16]])],
    ),
    "a loop gives its counter": (
        "(int64 n) => (int64 y) {y = Loop<body = b (int64 i, bool c) => (bool d, int64 s)"
        '{d = Identity(c) s = Identity(i)}>(n, "")}',
        13,
        [({"n": np.array(4)}, [[0, 1, 2, 3]]), ({"n": np.array(1)}, [[0]])],
    ),
    "a branch follows each call's values": (
        "(float[N] x) => (float y) <float zero = {0}> {s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)"
        " y = If<then_branch = t () => (float a) {a = Neg(x)},"
        " else_branch = e () => (float b) {b = Concat<axis=0>(x, x)}>(c)}",
        13,
        [({"x": f(1)}, [[-1]]), ({"x": f(-2)}, [[-2, -2]]), ({"x": f(3)}, [[-3]])],
    ),
    "a slice runs backward past the start": (
        "(float[N] x) => (float y) <int64[1] s = {-1}, int64[1] e = {-9223372036854775807}, int64[1] a = {0}>"
        "{y = Slice(x, s, e, a, s)}",
        13,
        [({"x": f(4, 5)}, [[5, 4]]), ({"x": f()}, [[]]), ({"x": f(1, 2, 3)}, [[3, 2, 1]])],
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_results_are_right_after_all_calls(name):
    graph, opset, calls = TRAPS[name]
    session = session_of(graph, opset)
    for array in (array for feeds, _ in calls for array in feeds.values()):
        array.flags.writeable = False
    results = [session.run(None, feeds) for feeds, _ in calls]
    for (feeds, expected), arrays in zip(calls, results, strict=True):
        for array, elements in zip(arrays, expected, strict=True):
            assert array.ravel().tolist() == pytest.approx(elements, abs=1e-5)
            assert array.flags.writeable
            assert not any(np.shares_memory(array, given) for given in feeds.values())
