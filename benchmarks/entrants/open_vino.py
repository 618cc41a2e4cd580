"""OpenVINO's entrant: one float32 latency stream, which shares its inputs and outputs with the caller."""

from __future__ import annotations

from functools import partial

import openvino

from ..cases import ConvArrays, ConvCase, RnnArrays, RnnCase
from . import Entrant, Setup
from .onnx_graphs import Graph, conv_graphs, rnn_graphs

VERSION = openvino.__version__.partition("-")[0]
CORE = openvino.Core()


def conv(case: ConvCase, arrays: ConvArrays, setup: Setup) -> list[Entrant]:
    return [_entrant(graph, setup) for graph in conv_graphs(case, arrays, setup)]


def rnn(case: RnnCase, arrays: RnnArrays, setup: Setup) -> list[Entrant]:
    return [_entrant(graph, setup) for graph in rnn_graphs(case, arrays, setup)]


def _entrant(graph: Graph, setup: Setup) -> Entrant:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": setup.workers,
        "ENABLE_CPU_PINNING": False,  # the harness pins every library's threads alike
    }
    request = CORE.compile_model(CORE.read_model(graph.model), "CPU", settings).create_infer_request()
    for name, array in graph.feeds.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    call = partial(request.infer, share_inputs=True, share_outputs=True)
    return Entrant("openvino", call, lambda outputs: graph.read(outputs.to_tuple()))
