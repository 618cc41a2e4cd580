"""Random graphs, each at several sizes through one session, against the plain interpreter.

For a longer run, set ``FASTCONV_GRAPH_SEEDS`` to a range, such as ``1000:5000``.
"""

import os
from contextlib import nullcontext

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from support.fuzz import cache_sizes  # noqa: E402
from support.random_graphs import RandomGraph  # noqa: E402

import fastconv as fc  # noqa: E402
from fastconv.interop.onnx import InferenceSession  # noqa: E402
from fastconv.reference import run_onnx  # noqa: E402

SEEDS = range(*map(int, os.environ.get("FASTCONV_GRAPH_SEEDS", "0:150").split(":")))


def check(graph, session):
    """All results are compared at the end, so that one that a later call changes is caught too."""
    feeds = list(graph.feeds(5))
    expected = [run_onnx(graph.model, feed) for feed in feeds]
    for array in (array for feed in feeds for array in feed.values()):
        array.flags.writeable = False
    results = [session.run(None, feed) for feed in feeds]
    for feed, arrays, truths in zip(feeds, results, expected, strict=True):
        for output, array, truth in zip(graph.model.graph.output, arrays, truths, strict=True):
            where = f"{output.name}, for an input of {feed['x0'].shape}"
            assert (array.shape, array.dtype, array.flags.c_contiguous) == (truth.shape, truth.dtype, True), (
                where
            )
            assert np.isfinite(truth).all()
            assert np.abs(1.0 * array - truth).max(initial=0) <= 1e-4 * np.abs(1.0 * truth).max(initial=1), (
                where
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_session_agrees_with_the_interpreter(seed):
    graph = RandomGraph(seed)
    settings = fc.config_context(isa=graph.pick(fc.available_isas()), workers=graph.between(1, 3))
    with settings, cache_sizes((8 << 10, 32 << 10, 256 << 10)) if graph.chance(0.5) else nullcontext():
        check(graph, InferenceSession(graph.model.SerializeToString()))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_interpreter_agrees_with_onnx_runtime(seed):
    runtime = pytest.importorskip("onnxruntime")
    graph, options = RandomGraph(seed), runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    check(graph, runtime.InferenceSession(graph.model.SerializeToString(), options))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (onnx.helper.make_node("Det", ["x0"], ["y"]), "operator Det"),
        (onnx.helper.make_node("Relu", ["x0"], ["y"], domain="other"), "operator Relu"),
        (onnx.helper.make_node("Relu", ["x0"], ["y"], alpha=2.0), "form of Relu"),
        (onnx.helper.make_node("MaxPool", ["x0"], ["y", "indices"], kernel_shape=[1]), "outputs of MaxPool"),
    ],
)
def test_the_interpreter_refuses_what_it_does_not_know(node, message):
    graph = RandomGraph(0)
    graph.nodes = [node]
    with pytest.raises(NotImplementedError, match=message):
        run_onnx(graph.finish(["y"]), {"x0": np.ones((1, 1, 2), "f")})
