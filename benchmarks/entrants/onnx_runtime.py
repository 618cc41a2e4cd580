"""ONNX Runtime's entrant: a fully optimised session, with its inputs and outputs bound once."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.entrants import Entrant, Setup
from benchmarks.entrants.onnx_graphs import Graph, conv_graphs, file_graph, integer_conv_graphs, rnn_graphs
from benchmarks.harness.cases import ConvArrays, ConvCase, RnnArrays, RnnCase
from benchmarks.harness.low_precision import IntegerArrays

VERSION = onnxruntime.__version__


def conv(case: ConvCase, arrays: ConvArrays | IntegerArrays, setup: Setup) -> list[Entrant]:
    if isinstance(
        arrays, IntegerArrays
    ):  # its integer kernels are channels-last, and it drops the transposes
        return [_entrant(graph, setup) for graph in integer_conv_graphs(case, arrays, setup.layout)]
    return [_entrant(graph, setup) for graph in conv_graphs(case, arrays, setup)]


def rnn(case: RnnCase, arrays: RnnArrays, setup: Setup) -> list[Entrant]:
    return [_entrant(graph, setup) for graph in rnn_graphs(case, arrays, setup)]


def model(path: Path, feeds: dict[str, np.ndarray], setup: Setup) -> list[Entrant]:
    return [_entrant(file_graph(path, feeds), setup)]


def open_session(source: Path | bytes, setup: Setup) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.workers
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _entrant(graph: Graph, setup: Setup) -> Entrant:
    session = open_session(graph.model, setup)
    binding = session.io_binding()
    for name, array in graph.feeds.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), session.run(None, graph.feeds), strict=True):
        binding.bind_ortvalue_output(
            output.name, onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
        )
    call = partial(session.run_with_iobinding, binding)
    return Entrant("onnxruntime", call, lambda _: graph.read(binding.copy_outputs_to_cpu()))
