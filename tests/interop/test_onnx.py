"""`OPS` against ONNX's node tests and ONNX Runtime."""

import numpy as np
import pytest
from support.closeness import assert_strictly_close

onnx = pytest.importorskip("onnx")

from onnx import helper  # noqa: E402
from onnx.reference import ReferenceEvaluator  # noqa: E402

import fastconv as fc  # noqa: E402
from benchmarks.models import MODELS, page  # noqa: E402
from fastconv.interop.onnx import OPS  # noqa: E402

NAMES = ["Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "RNN", "GRU", "LSTM", "BatchNormalization"]
NAMES += ["MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Upsample"]
NAMES += ["Softmax", "LogSoftmax", "Hardmax", "LRN", "Erf", "Gelu"]
AUTO_PADS = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def model_of(name, inputs, outputs=("y",), output_type=None, opset=20, **attributes):
    """A model of one node. An input of None is left out."""
    names = [key if value is not None else "" for key, value in inputs.items()]
    types = {key: helper.np_dtype_to_tensor_dtype(inputs[key].dtype) for key in filter(None, names)}
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, **attributes)],
        name,
        [helper.make_tensor_value_info(key, kind, inputs[key].shape) for key, kind in types.items()],
        [
            helper.make_tensor_value_info(key, output_type or types["x"], None)
            for key in filter(None, outputs)
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return model, {key: inputs[key] for key in types}


def ours(model, feeds):
    return ReferenceEvaluator(model, new_ops=OPS).run(None, feeds)


def runtimes(model, feeds):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_agrees_with_runtime(model, feeds, tolerance=2e-5):
    for found, expected in zip(ours(model, feeds), runtimes(model, feeds), strict=True):
        atol = tolerance * np.abs(expected).max()
        assert_strictly_close(found, expected, 0, atol)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def test_each_operator_is_offered():
    assert [op.__name__ for op in OPS] == NAMES


def some_window(rng, rank, auto_pad):
    attributes = {"strides": rng.integers(1, 4, rank).tolist(), "group": 2, "auto_pad": auto_pad}
    if auto_pad == "NOTSET":  # ONNX Runtime dilates with no other
        attributes |= {
            "pads": rng.integers(0, 3, 2 * rank).tolist(),
            "dilations": rng.integers(1, 3, rank).tolist(),
        }
    return attributes


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_agree_with_onnx_runtime(rank, auto_pad, rng):
    for _ in range(4):
        attributes = some_window(rng, rank, auto_pad)
        x, w = normal(rng, 2, 4, *rng.integers(7, 11, rank)), normal(rng, 4, 2, *rng.integers(3, 5, rank))
        inputs = {"x": x, "w": w, "b": normal(rng, 4)}
        assert_agrees_with_runtime(*model_of("Conv", inputs, **attributes))
        extra = rng.integers(0, attributes["strides"]).tolist()
        assert_agrees_with_runtime(*model_of("ConvTranspose", inputs, output_padding=extra, **attributes))


@pytest.mark.parametrize(
    ("length", "auto_pad", "expected"),
    [
        (4, "NOTSET", [10, 102, 20, 200]),
        (4, "SAME_UPPER", [1, 10, 102, 20]),
        (6, "NOTSET", [1, 10, 102, 20, 200, 0]),
        (8, "NOTSET", [1, 10, 102, 20, 200, 0, 0, 0]),
    ],
)
def test_an_output_shape_trims_or_lengthens(length, auto_pad, expected):
    inputs = {"x": np.array([[[1.0, 2]]]), "w": np.array([[[1.0, 10, 100]]]), "b": np.array([0.5])}
    (y,) = ours(*model_of("ConvTranspose", inputs, strides=[2], output_shape=[length], auto_pad=auto_pad))
    np.testing.assert_array_equal(y.ravel() - 0.5, expected)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize(("x_type", "w_type"), [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
def test_integer_operators_give_what_their_real_values_do(x_type, w_type, auto_pad, rng):
    """Scales that are powers of two leave no rounding to differ in."""
    x, w = (
        rng.integers(0, 256, (2, 4, 8, 9)).astype(x_type),
        rng.integers(0, 256, (6, 2, 3, 2)).astype(w_type),
    )
    x_zero, w_zero = np.array(77, x_type), rng.integers(0, 100, 6).astype(w_type)
    attributes = some_window(rng, 2, auto_pad)
    real = {"x": x - np.float32(x_zero), "w": w - np.float32(w_zero)[:, None, None, None]}
    assert_agrees_with_runtime(*model_of("Conv", real, **attributes), tolerance=1e-4)
    sums = np.rint(ours(*model_of("Conv", {k: v.astype(float) for k, v in real.items()}, **attributes))[0])

    inputs = {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero}
    (found,) = ours(*model_of("ConvInteger", inputs, **attributes))
    np.testing.assert_array_equal(found, sums.astype(np.int32), strict=True)

    w_scale, bias = np.float32(2.0 ** rng.integers(-3, 0, 6)), rng.integers(-9999, 9999, 6, np.int32)
    inputs = {"x": x, "x_scale": np.float32([0.5]), "x_zero": x_zero, "w": w, "w_scale": w_scale}
    inputs |= {"w_zero": w_zero, "y_scale": np.array(64, "f"), "y_zero": np.array(5, x_type), "bias": bias}
    scaled = np.rint((sums + bias[:, None, None]) * w_scale[:, None, None] / 128) + 5
    expected = scaled.clip(np.iinfo(x_type).min, np.iinfo(x_type).max).astype(x_type)
    np.testing.assert_array_equal(
        ours(*model_of("QLinearConv", inputs, **attributes))[0], expected, strict=True
    )


def test_four_spatial_axes_go_to_onnxs_own_operator():
    inputs = {"x": np.ones((1, 1, 3, 2, 2, 2), "f"), "w": np.ones((1, 1, 2, 2, 2, 2), "f")}
    np.testing.assert_array_equal(ours(*model_of("Conv", inputs))[0].ravel(), [16, 16])


def recurrent_inputs(rng, name, ways):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    inputs = {
        "x": normal(rng, 6, 3, 4),
        "w": normal(rng, ways, gates * 5, 4),
        "r": normal(rng, ways, gates * 5, 5) / 2,
    }
    inputs |= {"b": normal(rng, ways, gates * 10), "n": np.int32([2, 6, 4]), "h": normal(rng, ways, 3, 5)}
    return inputs | ({"c": normal(rng, ways, 3, 5), "p": normal(rng, ways, 15)} if name == "LSTM" else {})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "attributes"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
)
def test_recurrent_operators_agree_with_onnx_runtime_in_both_layouts(name, attributes, direction, rng):
    inputs = recurrent_inputs(rng, name, 1 + (direction == "bidirectional"))
    outputs = ["y", "y_h", "y_c"][: 2 + (name == "LSTM")]
    attributes = {**attributes, "direction": direction, "hidden_size": 5}
    model, feeds = model_of(name, inputs, outputs, **attributes)
    assert_agrees_with_runtime(model, feeds)
    assert_agrees_with_runtime(
        *model_of(name, {**inputs, "b": None, "h": None}, ["", *outputs[1:]], **attributes)
    )

    swapped = {key: value.swapaxes(0, 1) if key in "xhc" else value for key, value in inputs.items()}
    y, *state = ours(*model_of(name, swapped, outputs, layout=1, **attributes))
    found = [y.transpose(1, 2, 0, 3), *(part.swapaxes(0, 1) for part in state)]
    for result, expected in zip(found, ours(model, feeds), strict=True):
        assert_strictly_close(result, expected, atol=1e-6)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [[3, 0, 6], [0, 0, 0]])
def test_an_empty_sequence_ends_in_zeros(name, direction, lengths, rng):
    inputs = recurrent_inputs(rng, name, 1 + (direction == "bidirectional")) | {"n": np.int32(lengths)}
    outputs, attributes = (
        ["y", "y_h", "y_c"][: 2 + (name == "LSTM")],
        {"direction": direction, "hidden_size": 5},
    )
    assert_agrees_with_runtime(*model_of(name, inputs, outputs, **attributes))
    swapped = {key: value.swapaxes(0, 1) if key in "xhc" else value for key, value in inputs.items()}
    for result in ours(*model_of(name, swapped, outputs, layout=1, **attributes)):
        assert result.any((1, 2, 3)[: result.ndim - 1]).tolist() == [length > 0 for length in lengths]


@pytest.mark.parametrize("tiny", [0, 1e-40])
def test_a_pruned_channel_agrees_with_onnx_runtime(tiny, rng):
    inputs = {"x": rng.integers(0, 99, (1, 2, 5, 5), np.uint8), "x_scale": np.array(0.5, "f")}
    inputs |= {"x_zero": np.array(7, np.uint8), "w": rng.integers(-60, 60, (3, 2, 3, 3), np.int8)}
    inputs |= {"w_scale": np.float32([0.25, tiny, 0.125]), "w_zero": np.zeros(3, np.int8)}
    inputs |= {"y_scale": np.array(16, "f"), "y_zero": np.array(100, np.uint8), "b": np.int32([9, 9999, -9])}
    assert_agrees_with_runtime(*model_of("QLinearConv", inputs), tolerance=0)


@pytest.mark.parametrize(
    ("opset", "shape", "attributes"),
    [
        (7, (3, 4, 5), {"spatial": 0}),
        (7, (3,), {}),
        (9, (3,), {"momentum": 0.5}),
        (13, (3,), {"epsilon": 0.1}),
        (15, (3,), {}),
    ],
)
def test_batch_norm_uses_the_stored_statistics_at_every_opset(opset, shape, attributes, rng):
    inputs = {"x": normal(rng, 2, 3, 4, 5) + 3} | {key: np.exp(normal(rng, *shape)) for key in "sbmv"}
    assert_agrees_with_runtime(*model_of("BatchNormalization", inputs, opset=opset, **attributes))


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ({"auto_pad": "SAME_UPPER"}, {"stride": 1, "padding": "same"}),
        ({"pads": [1, 0, 2, 1], "strides": [2, 2]}, {"stride": 2, "padding": ((1, 2), (0, 1))}),
        ({"strides": [2, 3], "ceil_mode": 1}, {"stride": (2, 3), "ceil_mode": True}),
    ],
)
def test_pools_translate_as_the_manual_says(attributes, options, rng):
    x = normal(rng, 2, 3, 8, 7)
    found = fc.max_pool(x, 3, **options), fc.avg_pool(x, 3, count_include_pad=False, **options)
    for name, result in zip(("MaxPool", "AveragePool"), found, strict=True):
        (expected,) = runtimes(*model_of(name, {"x": x}, kernel_shape=[3, 3], **attributes))
        assert_strictly_close(result, expected, 0, 1e-6)


def test_attributes_that_cannot_be_honoured_are_named(rng):
    inputs = {"x": normal(rng, 1, 1, 5), "w": normal(rng, 1, 1, 3)}
    for attributes in ({"kernel_shape": [2]}, {"auto_pad": "SAME"}, {"pads": [1]}, {"strides": [1, 1]}):
        with pytest.raises(ValueError, match=next(iter(attributes))):
            ours(*model_of("Conv", inputs, **attributes))


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        *((name, {"clip": 0.7}) for name in ("RNN", "GRU", "LSTM")),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        (
            "GRU",
            {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Softplus"]}),
    ],
)
def test_recurrent_operators_take_their_rarer_attributes(name, attributes, direction, rng):
    ways = 1 + (direction == "bidirectional")
    attributes = {
        key: value * ways if isinstance(value, list) else value for key, value in attributes.items()
    }
    inputs, outputs = recurrent_inputs(rng, name, ways), ["y", "y_h"]
    assert_agrees_with_runtime(
        *model_of(name, inputs, outputs, direction=direction, hidden_size=5, **attributes)
    )


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_an_axis_has_the_meaning_of_its_opset(name, opset, rng):
    assert_agrees_with_runtime(*model_of(name, {"x": normal(rng, 2, 3, 4)}, opset=opset, axis=1))


@pytest.mark.parametrize(("name", "size"), [("ocr-classifier", (48, 192)), ("ocr-detector", (64, 160))])
def test_ocr_models_agree_with_onnx_runtime(name, size):
    pytest.importorskip("rapidocr")
    assert_agrees_with_runtime(onnx.load(MODELS[name].path()), page(*size), tolerance=1e-3)
