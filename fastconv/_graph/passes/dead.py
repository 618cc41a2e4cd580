"""Removes the nodes whose outputs nothing reads."""

from fastconv._graph.passes.flow import Flow, writes_of


def remove_dead_nodes(flow: Flow) -> None:
    """A host step that writes nothing is a check, and stays."""
    for at in reversed(range(len(flow.nodes))):
        node = flow.nodes[at]
        if node is not None and (writes := writes_of(node)) and not any(map(flow.uses, writes)):
            flow.put(at, None)
