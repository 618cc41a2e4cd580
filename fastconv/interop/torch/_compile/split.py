"""Cuts Dynamo's graph into runs of nodes that fastconv can take.

The order of the nodes is kept, so whatever PyTorch's own nodes read, write or draw, they do so as they would
eagerly. A run writes only to tensors that it made, and returns only whole tensors. PyTorch then takes any
views of those that are used later, so that they alias as they should.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fastconv.interop.torch._compile.nodes import (
    NUMBERS,
    checked_rule,
    example,
    name_of,
    operand_of,
    tensors_of,
)
from fastconv.interop.torch._compile.table import Declined, Kind, Rule, require

#: These change a tensor's sizes or strides in place, and so those that Dynamo has noted for earlier nodes.
_REARRANGING = {
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "squeeze_",
    "unsqueeze_",
    "as_strided_",
    "resize_",
}


class Left(NamedTuple):
    """A node that stays in PyTorch's graph."""

    node: fx.Node
    reason: str


class Run:
    def __init__(self, places: dict[fx.Node, int]) -> None:
        self.rules: dict[fx.Node, Rule] = {}
        #: For each node that is not a view, the one that made its tensor. They differ if it works in place.
        self.makers: dict[fx.Node, fx.Node] = {}
        #: For each view of a tensor of the run, the maker of that tensor.
        self._bases: dict[fx.Node, fx.Node] = {}
        self._places = places

    def add(self, node: fx.Node) -> None:
        """It raises `Declined`."""
        rule, first = checked_rule(node), operand_of(node)
        maker = self.makers.get(first)
        earlier = [source for source in node.all_input_nodes if source not in self.rules]
        if any(tensors_of(own) and not isinstance(example(own), Tensor) for own in earlier):
            raise Declined("it takes all results of one of PyTorch's operators")
        if node.target is operator.getitem and maker and not isinstance(example(maker), Tensor):
            rule = rule._replace(kind=Kind.PLAIN)  # one of a layer's several results
        if rule.kind is Kind.IN_PLACE:
            if maker is None:
                raise Declined("it changes a view, or a tensor that PyTorch made")
            users = (user for view, base in self._bases.items() if base is maker for user in view.users)
            if any(self._places[user] > self._places[node] for user in users):
                raise Declined("it changes a tensor of which a view is used later")
            self.makers[node] = maker
        elif rule.kind is not Kind.VIEW:
            self.makers[node] = node
        elif tensors_of(node) and (base := maker or self._bases.get(first)):
            self._bases[node] = base
        self.rules[node] = rule

    @property
    def pays(self) -> bool:
        return len(self.makers) > 1 or any(rule.kind is Kind.LAYER for rule in self.rules.values())

    def sides(self) -> tuple[list[fx.Node], set[fx.Node]]:
        """The nodes that the network needs, in order; and those read outside it. A view may be both."""
        inner, outer = set[fx.Node](), set[fx.Node]()
        for node in reversed(self.rules):
            if node in self.makers or any(user in inner for user in node.users):
                inner.add(node)
            if any(
                user not in self.rules or (user in outer and user not in self.makers) for user in node.users
            ):
                outer.add(node)
        return [node for node in self.rules if node in inner], outer


def _is_independent(node: fx.Node, run: Run) -> bool:
    """Whether it may run before a run that it lies in, since nothing there can tell.

    These are an item of an earlier node's results, arithmetic on the graph's own numbers, a float that Dynamo
    passes in a tensor, a batch norm's count of batches, and the mark that a module was made.
    """
    sources = node.all_input_nodes
    if node.target is operator.getitem and isinstance(example(sources[0]), tuple | list):
        return not any(source in run.rules for source in sources)
    if node.op != "call_method":
        is_number = all(
            isinstance(example(own), NUMBERS) and own not in run.rules for own in (node, *sources)
        )
        return is_number or node.target is torch._C._log_api_usage_once
    if len(sources) != 1 or (first := sources[0]).op != "placeholder":
        return False
    if node.target == "item":
        return bool(getattr(first.meta.get("grapharg"), "pass_arg_as_tensor", False))
    is_count = isinstance(example(first), Tensor) and not example(first).is_floating_point()
    return bool(node.target == "add_" and is_count and not node.users)


def split(graph: fx.Graph) -> Iterator[Run | Left]:
    places = {node: place for place, node in enumerate(graph.nodes)}
    run, rearranged = Run(places), {id(example(node)) for node in places if name_of(node) in _REARRANGING}
    for node in places:
        if node.op in ("placeholder", "get_attr") or _is_independent(node, run):
            continue
        try:
            require(id(example(node)) not in rearranged, "a tensor whose strides are changed in place")
            run.add(node)
        except Declined as declined:
            if run.pays:
                yield run
            else:
                yield from (Left(own, "alone, it would gain nothing") for own in run.makers)
            if node.op != "output":
                yield Left(node, str(declined))
            run = Run(places)
