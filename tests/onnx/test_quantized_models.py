"""Quantized models: they mean what ONNX says, and their tensors stay bytes between the layers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.onnx_text import model_of, onnx

pytest.importorskip("onnxruntime")

from onnx.reference import ReferenceEvaluator

import fastconv as fc
from benchmarks.bars.quantized import literal_results, quantize
from benchmarks.entrants.onnx_graphs import GraphBuilder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Qdq(GraphBuilder):
    """Every scale is a power of two, so float32 holds each product and sum, and ties are common."""

    def __init__(self, rng, dtype):
        super().__init__()
        self.rng, self.dtype = rng, dtype

    def numbers(self, scale, zero):
        return np.array(scale, "f"), np.array(np.iinfo(self.dtype).min + zero, self.dtype)

    def rounded(self, x, scale=2**-4, zero=100):
        numbers = self.numbers(scale, zero)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *numbers), *numbers)

    def input(self, *shape):
        return self.rounded(self.feed(3 * self.rng.standard_normal(shape, "f")))

    def weights(self, *shape, axis=0, zero=0):
        scales = 2.0 ** -self.rng.integers(9, 11, () if axis is None else shape[axis])
        values = self.rng.integers(-128, 128, shape, np.int8)
        numbers = np.asarray(scales, "f"), np.full(np.shape(scales), zero, np.int8)
        return self.node("DequantizeLinear", values, *numbers, axis=axis or 0)

    def bias(self, *shape):
        return self.node(
            "DequantizeLinear", self.rng.integers(-99, 99, shape, np.int32), np.array(2**-8, "f")
        )

    def conv(self, x, inputs, outputs, kernel=3, **attributes):
        w = self.weights(outputs, inputs, kernel, kernel)
        return self.node("Conv", x, w, self.bias(outputs), pads=[kernel // 2] * 4, **attributes)


def residual(g):
    x = g.input(2, 20, 9, 11)
    y = g.rounded(g.node("Relu", g.conv(x, 20, 24)), zero=7)
    y = g.rounded(g.node("Clip", g.conv(y, 1, 24, group=24), np.array(0, "f"), np.array(6, "f")))
    return g.rounded(g.node("Relu", g.node("Add", g.rounded(g.conv(y, 24, 20, 1), 2**-5), x)), 2**-3, 9)


def pools_and_concat(g):
    x = g.rounded(g.conv(g.input(1, 3, 12, 12), 3, 16))
    y = g.rounded(g.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    y = g.rounded(g.node("ConvTranspose", y, g.weights(16, 9, 2, 2, axis=1), strides=[2, 2]), 2**-5)
    y = g.rounded(g.node("Concat", x, y, axis=1), 2**-5)
    return g.rounded(g.node("AveragePool", y, kernel_shape=[2, 2], strides=[2, 2]), 2**-5, 90)


def gate(g):
    x = g.input(2, 40, 4, 8)
    y = g.rounded(g.conv(g.rounded(g.node("GlobalAveragePool", x), 2**-6), 40, 40, 1), 2**-6)
    y = g.rounded(g.node("Mul", g.rounded(g.node("LeakyRelu", y, alpha=0.25), 2**-6), x))
    return g.rounded(g.node("Add", np.arange(8, dtype="f") / 8, y))


def moves(g):
    x = g.rounded(g.node("Resize", g.input(1, 8, 3, 4), "", np.array([1, 1, 2, 2], "f")))
    _, half = g.node("Split", x, np.array([2, 6]), axis=1, outputs=2)
    y = g.rounded(g.node("Reshape", g.node("Transpose", half, perm=[0, 2, 3, 1]), np.array([4, 3, 24])))
    return g.rounded(g.node("MatMul", y, g.weights(24, 17, axis=1, zero=-3)))


def classifier(g):
    x = g.rounded(g.node("Flatten", g.input(3, 4, 2, 5)))
    y = g.rounded(g.node("Gemm", x, g.weights(30, 40), g.bias(30), transB=1))
    y = g.rounded(g.node("Gemm", y, g.weights(30, 12, axis=None), g.bias(3, 1)))
    return g.node("MatMul", y, g.node("Transpose", g.weights(5, 12)))


def scales_along_the_sum(g):
    x = g.rounded(g.node("ConvTranspose", g.input(1, 6, 5, 5), g.weights(6, 4, 3, 3)))
    y = g.node("ConvTranspose", x, g.weights(4, 3, 2, 2, axis=1), strides=[2, 2], output_padding=[1, 1])
    return g.rounded(g.node("MatMul", g.rounded(y), g.weights(15, 3)))


#: Each with its integer products.
GRAPHS = {residual: 3, pools_and_concat: 2, gate: 1, moves: 1, classifier: 3, scales_along_the_sum: 1}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("make", GRAPHS)
def test_qdq_graphs_give_the_very_values_of_their_float_operators(rng, tmp_path, make, dtype):
    builder = Qdq(rng, dtype)
    graph, path = builder.finish([make(builder)]), tmp_path / "model.onnx"
    path.write_bytes(graph.model)
    network = fc.Network.from_onnx(path)
    (expected,) = literal_results(path, graph.feeds)
    assert len(np.unique(expected)) > 10
    assert_array_equal(network(**graph.feeds), expected, strict=True)
    steps = fc.explain(network, **graph.feeds).steps
    assert sum(step.method.startswith("integer") for step in steps) == GRAPHS[make]
    assert not any(step.is_host for step in steps)


def test_a_residual_block_has_one_step_for_each_layer(rng):
    builder = Qdq(rng, np.int8)
    graph = builder.finish([residual(builder)])
    steps = fc.explain(fc.Network.from_onnx(graph.model), **graph.feeds).steps
    assert [step.method.split("_")[0] for step in steps] == [
        "pointwise",
        *["integer"] * 3,
        *["pointwise"] * 2,
    ]


@pytest.mark.parametrize("op", ["Add", "Mul", "Sub"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_pair_of_bytes_is_rounded_as_the_operators_say(op, dtype):
    model = model_of(
        f"""({dtype}[N] a, {dtype}[N] b) => ({dtype}[N] y)
        <float p = {{0.0371}}, float q = {{0.0113}}, float r = {{0.0742}},
         {dtype} z = {{3}}, {dtype} u = {{99}}> {{
            x = DequantizeLinear(a, p, z)  w = DequantizeLinear(b, q, u)
            s = {op}(x, w)  y = QuantizeLinear(s, r, u)
        }}""",
        21,
    )
    a, b = np.indices((256, 256)).reshape(2, -1).astype(np.uint8).view(dtype)
    network, (expected,) = fc.Network.from_onnx(model), ReferenceEvaluator(model).run(None, {"a": a, "b": b})
    assert_array_equal(network(a, b), expected)
    assert_array_equal(network(a[5::2], b[5::2]), expected[5::2])
    assert_array_equal(network(a[-45:], b[-45:]), expected[-45:])


def float_model(rng, path):
    """Any batch and size."""
    g = GraphBuilder()

    def w(*shape):
        return rng.standard_normal(shape, "f") / np.float32(np.prod(shape[1:]) ** 0.5)

    x = g.node(
        "Relu", g.node("Conv", g.feed(rng.standard_normal((2, 3, 16, 16), "f")), w(16, 3, 3, 3), w(16))
    )
    y = g.node("LeakyRelu", g.node("Conv", x, w(16, 16, 3, 3), w(16), pads=[1] * 4))
    y = g.node("Concat", g.node("Add", x, y), g.node("Mul", y, g.node("Sigmoid", x)), axis=1)
    y = g.node("AveragePool", g.node("MaxPool", y, kernel_shape=[2, 2]), kernel_shape=[2, 2])
    y = g.node("Gemm", g.node("Flatten", g.node("GlobalAveragePool", y)), w(20, 32), w(20), transB=1)
    y = g.node("MatMul", y, w(9, 20).T.copy())
    graph = g.finish([y, g.node("Softmax", y)])
    model = onnx.load_from_string(graph.model)
    for i in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[i].dim_param = f"size{i}"
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    onnx.save(model, path)
    return path, graph.feeds


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("signed", [False, True])
def test_what_onnx_runtimes_tool_writes(rng, tmp_path, form, signed):
    """With weights of 7 bits, its own sums do not saturate."""
    source, feeds = float_model(rng, tmp_path / "float.onnx")
    path, options = tmp_path / "int8.onnx", {"reduce_range": True, "per_channel": signed}
    from onnxruntime import quantization

    kind = quantization.QuantType["QInt8" if signed else "QUInt8"]
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=kind, **options)
    else:
        quantize(
            source, path, feeds, quant_format=quantization.QuantFormat[form], activation_type=kind, **options
        )
    network = fc.Network.from_onnx(path)
    for shape in [(2, 3, 16, 16), (1, 3, 40, 33), (3, 3, 21, 50)]:
        feeds = {"input0": rng.standard_normal(shape, "f")}
        for found, expected in zip(network(**feeds), literal_results(path, feeds), strict=True):
            assert_allclose(found, expected, atol=0.012 * np.abs(expected).max() + 0.004)
            assert np.median(np.abs(found - expected)) < 1e-4
    steps = fc.explain(network, **feeds).steps
    assert sum(step.method.startswith("integer") for step in steps) == 4
    assert not any(step.is_host for step in steps)


def test_a_dynamically_quantized_lstm_runs_on_its_real_weights(rng, tmp_path):
    from onnxruntime import quantization

    g, source, path = GraphBuilder(), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    x, w, r, bias = (rng.standard_normal(s, "f") / 3 for s in ((5, 2, 6), (2, 32, 6), (2, 32, 8), (2, 64)))
    graph = g.finish(
        g.node("LSTM", g.feed(x), w, r, bias, hidden_size=8, direction="bidirectional", outputs=2)
    )
    source.write_bytes(graph.model)
    for per_channel in (False, True):
        quantization.quantize_dynamic(source, path, per_channel=per_channel, reduce_range=True)
        assert b"DynamicQuantizeLSTM" in path.read_bytes()
        for found, expected in zip(
            fc.Network.from_onnx(path)(x), literal_results(path, graph.feeds), strict=True
        ):
            assert_allclose(found, expected, atol=0.005)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("QLinearSigmoid(x, s, z, s)", "needs the scale and the zero point"),
        ("QLinearGlobalAveragePool<channels_last = 1>(x, s, z, s, z)", "channels_last"),
        ("QLinearLeakyRelu<slope = 1.0>(x, s, z, s, z)", "attribute 'slope'"),
        ("QLinearConcat<axis = 0>(s, z)", "cannot have 0 inputs"),
        ("QAttention(x)", "cannot be run: com.microsoft.QAttention"),
    ],
)
def test_what_cannot_be_run_is_refused_at_load(node, message):
    model = model_of(
        f"(uint8[1, 2, 3] x) => (uint8[] y) <float s = {{1}}, uint8 z = {{0}}> {{y = com.microsoft.{node}}}"
    )
    with pytest.raises(ValueError, match=message):
        fc.Network.from_onnx(model)


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 3, 8), (8,)])
def test_a_product_of_no_rows_or_of_a_vector(rng, tmp_path, shape):
    g = Qdq(rng, np.uint8)
    x = g.input(*shape)
    sums = g.node("MatMulInteger", g.node("QuantizeLinear", x, *g.numbers(1, 9)), np.ones((8, 5), np.int8))
    graph = g.finish([g.rounded(g.node("MatMul", x, g.weights(8, 5, axis=1))), g.node("Cast", sums, to=1)])
    (path := tmp_path / "model.onnx").write_bytes(graph.model)
    expected = literal_results(path, graph.feeds)
    for found, wanted in zip(fc.Network.from_onnx(graph.model)(**graph.feeds), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_a_convolution_over_four_axes_runs_on_the_real_values(rng, tmp_path):
    g = Qdq(rng, np.uint8)
    graph = g.finish([g.rounded(g.node("Conv", g.input(1, 2, 3, 3, 3, 3), g.weights(3, 2, 1, 2, 1, 2)))])
    (path := tmp_path / "model.onnx").write_bytes(graph.model)
    (expected,) = literal_results(path, graph.feeds)
    assert_array_equal(fc.Network.from_onnx(graph.model)(**graph.feeds), expected, strict=True)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = ConvInteger(x, w, three)", "x must have one zero point"),
        ("y = ConvInteger(x, w, z, three)", r"shape \(3,\) does not fit 2 channels"),
        ("y = QLinearConv(x, s, z, w, s, z, s, s)", "only int8 and uint8, got float32"),
        ("a = DequantizeLinear(x, s, z)  b = DequantizeLinear(m, s, z)  y = MatMul(a, b)", "^MatMul node"),
        (
            "a = DequantizeLinear(x, s, z)  b = DequantizeLinear(w, t, two)  y = Conv(a, b)",
            "DequantizeLinear",
        ),
        ("a = DequantizeLinear(x, s, z)  b = DequantizeLinear<axis = 3>(w, t)  y = Conv(a, b)", "axis"),
    ],
)
def test_errors_name_the_models_own_operator_and_its_fault(nodes, message):
    model = model_of(
        f"""(uint8[1, 1, 3] x) => (float[] y)
        <float s = {{1}}, float[2] t = {{1, 2}}, uint8 z = {{0}}, uint8[2] two = {{0, 1}},
         uint8[3] three = {{0, 1, 2}}, uint8[2, 1, 1] w = {{1, 2}}, uint8[2, 1] m = {{1, 2}}> {{{nodes}}}"""
    )
    with pytest.raises((TypeError, ValueError), match=message):
        fc.Network.from_onnx(model)(np.zeros((1, 1, 3), np.uint8))
