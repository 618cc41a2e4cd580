"""The passes that make a network's graph quicker to run. None changes what it computes, but for rounding."""

from collections.abc import Callable, Sequence

from fastconv._graph.graph import Graph
from fastconv._graph.passes.activations import recognize_activations
from fastconv._graph.passes.affine import expand_batch_norms, fold_into_weights
from fastconv._graph.passes.conv_inputs import fold_input_affines, fold_pads
from fastconv._graph.passes.dead import remove_dead_nodes
from fastconv._graph.passes.epilogues import fuse_epilogues
from fastconv._graph.passes.flow import Flow
from fastconv._graph.passes.in_place import write_in_place
from fastconv._graph.passes.layer_norm import recognize_layer_norms
from fastconv._graph.passes.results import own_results

PASSES = (
    own_results,
    remove_dead_nodes,
    expand_batch_norms,
    recognize_layer_norms,
    fold_pads,
    fuse_epilogues,
    recognize_activations,
    fuse_epilogues,  # the input of an activation that was spelled out now has one use
    fold_into_weights,
    fold_input_affines,
    write_in_place,
)
#: A backward graph has nodes that add to their own result, which the other passes do not expect.
BACKWARD_PASSES = (own_results, remove_dead_nodes, fuse_epilogues)


def optimize(graph: Graph, passes: Sequence[Callable[[Flow], None]] = PASSES) -> None:
    """Rewrite `graph.nodes` and `graph.results`. Each result is then a new C-ordered array."""
    flow = Flow(graph)
    for rewrite in passes:
        rewrite(flow)
    flow.finish()
