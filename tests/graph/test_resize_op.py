"""The resize of networks, against ONNX Runtime."""

import numpy as np
import pytest
from support.closeness import assert_strictly_close
from support.graphs import Call, assert_same_bits, random_bits

from fastconv._graph.ops.resize import resize

COORDINATES = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", "tf_half_pixel_for_nn"),
]


def peer(opset, names, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime", "1.32")
    helper, options = onnx.helper, runtime.SessionOptions()
    inputs = [
        helper.make_tensor_value_info(name, 7 if name == "sizes" else 1, None) for name in names if name
    ]
    node = helper.make_node("Resize", names, ["y"], **attributes)
    graph = helper.make_graph([node], "resize", inputs, [helper.make_tensor_value_info("y", 1, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return lambda *arrays: session.run(None, dict(zip(filter(None, names), arrays, strict=True)))[0]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("nearest", [None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_cells_fall_as_in_onnx_runtime(rng, coordinates, nearest):
    rules = ("nearest" if nearest else "linear", coordinates, nearest or "floor")
    attributes = dict(zip(["mode", "coordinate_transformation_mode", "nearest_mode"], rules, strict=True))
    by_sizes = Call(lambda graph, x, like: resize(graph, x, like.shape, None, *rules))
    expected = peer(19, ["x", "", "", "sizes"], **attributes)
    for height, width, *sizes in rng.integers(1, 50, (150, 4)):
        if height != sizes[0] and width != sizes[1]:
            x, sizes = rng.standard_normal((1, 2, height, width), np.float32), np.array([1, 2, *sizes])
            np.testing.assert_allclose(by_sizes(x, np.empty(sizes)), expected(x, sizes), 0, 1e-6)
    assert by_sizes.compiled.count < 20
    expected = peer(19, ["x", "", "scales"], **attributes)
    for _ in range(30):
        scales = np.array([1, 1, *rng.choice([0.3, 0.5, 0.6, 0.7, 1.01, 1.2, 1.5, 2, 3], 2)], np.float32)
        x = rng.standard_normal((1, 2, *rng.integers(4, 41, 2)), np.float32)
        y = Call(lambda graph, x: resize(graph, x, None, scales, *rules))(x)  # noqa: B023
        assert_strictly_close(y, expected(x, scales), 0, 1e-6)


@pytest.mark.parametrize("scales", [[1, 1, 0.6, 1.7], [1, 2, 0.3, 3], [2, 0.5, 2, 1.5]])
def test_the_rule_before_opset_11(rng, scales):
    x = rng.standard_normal((2, 4, 11, 13), np.float32)
    y = Call(lambda graph, x: resize(graph, x, None, scales, "nearest", "asymmetric", "simple"))(x)
    assert_same_bits(y, peer(10, ["x", "scales"])(x, np.array(scales, np.float32)))


@pytest.mark.parametrize("dtype", ["?", "i8", "f4"])
def test_any_dimensions_at_changing_sizes(rng, dtype):
    for rank in range(1, 8):
        scales = rng.choice([1, 1, 2, 3], rank)
        call = Call(lambda graph, x: resize(graph, x, None, scales))  # noqa: B023
        for _ in range(3):
            x = expected = random_bits(rng, rng.integers(1, 4, rank), dtype).transpose(rng.permutation(rank))
            for axis, scale in enumerate(scales):
                expected = expected.repeat(scale, axis)
            assert_same_bits(call(x), expected)
