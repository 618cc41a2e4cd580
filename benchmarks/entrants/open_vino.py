"""OpenVINO's entrants: one float32 latency stream, which shares its inputs and outputs with the caller.

It folds the transposes around a convolution away, so it too gets both memory orders.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import openvino

from benchmarks.entrants import Entrant, Setup
from benchmarks.entrants.onnx_graphs import Graph, conv_graphs, file_graph, rnn_graphs
from benchmarks.harness.cases import ConvArrays, ConvCase, RnnArrays, RnnCase

VERSION = openvino.__version__.partition("-")[0]
CORE = openvino.Core()


def conv(case: ConvCase, arrays: ConvArrays, setup: Setup) -> list[Entrant]:
    return [
        _entrant(f"openvino {order}", graph, setup)
        for order in setup.peer_orders
        for graph in conv_graphs(case, arrays, setup, order)
    ]


def rnn(case: RnnCase, arrays: RnnArrays, setup: Setup) -> list[Entrant]:
    return [_entrant("openvino", graph, setup) for graph in rnn_graphs(case, arrays, setup)]


def model(path: Path, feeds: dict[str, np.ndarray], setup: Setup) -> list[Entrant]:
    return [_entrant("openvino", file_graph(path, feeds), setup)]


def _entrant(name: str, graph: Graph, setup: Setup) -> Entrant:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": setup.workers,
        "ENABLE_CPU_PINNING": False,  # the harness pins every library's threads alike
    }
    request = CORE.compile_model(CORE.read_model(graph.model), "CPU", settings).create_infer_request()
    for port, array in graph.feeds.items():
        request.set_tensor(port, openvino.Tensor(array, shared_memory=True))
    call = partial(request.infer, share_inputs=True, share_outputs=True)
    return Entrant(name, call, lambda outputs: graph.read(outputs.to_tuple()))
