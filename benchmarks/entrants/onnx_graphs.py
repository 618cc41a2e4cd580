"""ONNX graphs with constant weights, which ONNX Runtime and OpenVINO both run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.entrants import Setup
from benchmarks.harness.cases import ConvArrays, ConvCase, RnnArrays, RnnCase, to_channels_last
from benchmarks.harness.low_precision import IntegerArrays
from benchmarks.models.networks import Layer, Network

GATE_ORDER = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}  # ONNX's gates among PyTorch's


@dataclass(frozen=True)
class Graph:
    """A serialised model, its inputs, and how to turn its outputs into the arrays to check."""

    model: bytes
    feeds: dict[str, np.ndarray]
    read: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class GraphBuilder:
    """Collects nodes. Values go by name, and an array given in a value's place becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.feeds: dict[str, np.ndarray] = {}

    def feed(self, array: np.ndarray) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = _aligned_copy(array)
        return name

    def feed_image(self, x: np.ndarray, order: str) -> str:
        """A channels-first value, fed in the given memory order."""
        if order == "nchw":
            return self.feed(x)
        return self.node(
            "Transpose", self.feed(to_channels_last(x)), perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]
        )

    def node(self, operator: str, *inputs: str | np.ndarray, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, and return its output's name, or a list if it has several."""
        sources = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        names = [f"value{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(operator, sources, names, **attributes))
        return names if outputs > 1 else names[0]

    def finish(self, outputs: Sequence[str], read: Callable[..., Sequence[np.ndarray]] = list) -> Graph:
        element = helper.np_dtype_to_tensor_dtype(self.feeds["input0"].dtype)
        graph = helper.make_graph(
            self.nodes,
            "race",
            [helper.make_tensor_value_info(name, element, a.shape) for name, a in self.feeds.items()],
            [helper.make_tensor_value_info(name, element, None) for name in outputs],
            self.constants,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return Graph(model.SerializeToString(), self.feeds, read)

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name


class NetworkNodes(GraphBuilder):
    """The operations of `Network.forward`, as nodes."""

    def conv(self, x: str, layer: Layer) -> str:
        geometry = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "group": layer.groups}
        return self.node("Conv", x, layer.w, layer.bias, kernel_shape=layer.w.shape[2:], **geometry)

    def add(self, x: str, skip: str) -> str:
        return self.node("Add", x, skip)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def classify(self, x: str, w: np.ndarray, bias: np.ndarray) -> str:
        return self.node("Gemm", self.node("Flatten", self.node("GlobalAveragePool", x)), w, bias, transB=1)


def conv_graphs(case: ConvCase, arrays: ConvArrays, setup: Setup, order: str = "nchw") -> list[Graph]:
    if not _is_float32_inference(setup):
        return []
    builder = GraphBuilder()
    y = builder.node(
        "ConvTranspose" if case.transposed else "Conv",
        builder.feed_image(arrays.x, order),
        arrays.w,
        arrays.bias,
        **_geometry(case),
    )
    return _finish_image(builder, y, order)


def integer_conv_graphs(case: ConvCase, arrays: IntegerArrays, order: str) -> list[Graph]:
    """QLinearConv, which has no transposed form."""
    if case.transposed:
        return []
    builder = GraphBuilder()
    y = builder.node(
        "QLinearConv",
        builder.feed_image(arrays.x, order),
        np.array(arrays.x_scale, np.float32),
        np.array(arrays.x_zero, np.uint8),
        arrays.w,
        arrays.w_scale,
        np.zeros(case.out_channels, np.int8),
        np.array(arrays.y_scale, np.float32),
        np.array(arrays.y_zero, np.uint8),
        arrays.bias,
        **_geometry(case),
    )
    return _finish_image(builder, y, order)


def _geometry(case: ConvCase) -> dict[str, Any]:
    return {
        "kernel_shape": case.kernel,
        "strides": case.stride,
        "pads": [pair[side] for side in (0, 1) for pair in case.padding],
        "dilations": case.dilation,
        "group": case.groups,
    }


def _finish_image(builder: GraphBuilder, y: str, order: str) -> list[Graph]:
    if order == "nchw":
        return [builder.finish([y])]
    y = builder.node("Transpose", y, perm=[0, *range(2, builder.feeds["input0"].ndim), 1])
    return [builder.finish([y], lambda outputs: [np.moveaxis(outputs[0], -1, 1)])]


def network_graph(network: Network, x: np.ndarray) -> Graph:
    builder = NetworkNodes()
    return builder.finish([network.forward(builder.feed(x), builder)])


def file_graph(path: Path, feeds: dict[str, np.ndarray]) -> Graph:
    return Graph(path.read_bytes(), feeds, list)


def rnn_graphs(case: RnnCase, arrays: RnnArrays, setup: Setup) -> list[Graph]:
    if case.projection or not _is_float32_inference(setup):
        return []
    builder = GraphBuilder()
    attributes = {
        "hidden_size": case.hidden,
        "direction": "bidirectional" if case.directions == 2 else "forward",
    }
    if case.cell == "gru":
        attributes["linear_before_reset"] = 1
    y, final_states, count = builder.feed(arrays.x), [], len(arrays.states)
    for layer in range(case.layers):
        if layer:
            if case.directions == 2:
                y = builder.node("Transpose", y, perm=[0, 2, 1, 3])
            y = builder.node("Reshape", y, np.array(arrays.dy.shape, np.int64))
        w_input, w_state, *biases = (
            _stack_directions(case, arrays, f"{name}_l{layer}")
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        states = [builder.feed(np.split(state, case.layers)[layer]) for state in arrays.states]
        inputs = (y, w_input, w_state, np.hstack(biases), "", *states)
        y, *states = builder.node(case.cell.upper(), *inputs, outputs=1 + count, **attributes)
        final_states += states

    def read(outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        joined = outputs[0].transpose(0, 2, 1, 3).reshape(arrays.dy.shape)
        return [joined, *(np.concatenate(outputs[1 + i :: count]) for i in range(count))]

    return [builder.finish([y, *final_states], read)]


def _is_float32_inference(setup: Setup) -> bool:
    return setup.dtype == "float32" and not setup.gradients


def _stack_directions(case: RnnCase, arrays: RnnArrays, key: str) -> np.ndarray:
    order = GATE_ORDER[case.cell]
    parts = [arrays.weights[name] for name in (key, key + "_reverse")[: case.directions]]
    return np.stack([part.reshape(len(order), -1)[order].reshape(part.shape) for part in parts])


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as the runtimes' own tensors do."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
