"""A run of nodes as one network, which takes tensors and returns tensors with eager PyTorch's strides."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

import fastconv as fc
from fastconv.interop.torch._compile.nodes import example, operand_of, statistics_of, tensors_of
from fastconv.interop.torch._compile.split import Run
from fastconv.interop.torch._compile.table import RULES, Declined, Kind
from fastconv.interop.torch._compile.training import Role, differentiable, for_another_pass
from fastconv.interop.torch._compile.weights import Prepared
from fastconv.interop.torch._tensors import array_of, event, needs_gradient, tensor_of, why_not, workers

_NOTHING = np.zeros((), bool)


def _order(tensor: Tensor) -> list[int]:
    """Its axes, from the slowest in memory to the fastest."""
    strides, shape = tensor.stride(), tensor.shape
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], -shape[axis]))


def _is_weight(node: fx.Node, run: Run, real: Any) -> bool:
    """Whether it is a module's tensor that layers could pack or fold. Products read theirs in place."""
    if type(real) not in (Tensor, nn.Parameter) or real.is_neg():
        return False
    is_owned = type(real) is nn.Parameter or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    users = [user for user in node.users if user in run.rules]
    return bool(
        is_owned
        and real.permute(_order(real)).is_contiguous()
        and all(type(size) is int for size in (*example(node).shape, *example(node).stride()))
        and all(run.rules[user].has_weights and node is not operand_of(user) for user in users)
        and not any(map(statistics_of, users))
    )


def _role(node: fx.Node, run: Run, real: Any) -> Role:
    users = [user for user in node.users if user in run.rules]
    if any(node in statistics_of(user) for user in users):
        return Role.UPDATED
    # PyTorch's layers may save a copy, or nothing, so a tensor that the graph changes must be free to change.
    is_changed = any(not own.is_inference() and own._version for own in tensors_of(node))
    is_read = not is_changed and any(run.rules[user].kind is Kind.LAYER for user in users)
    return Role.SAVED if is_read or isinstance(real, nn.Parameter) else Role.COPIED


def _argument(value: Any) -> Any:
    """A size becomes the length of an array, so that one program serves many."""
    if isinstance(value, Tensor):
        return array_of(value)
    if type(value) is int and value >= 0:
        return np.ndarray((value,), bool, _NOTHING, 0, (0,))
    return tuple(map(_argument, value)) if isinstance(value, tuple | list) else value


def _traced(value: Any) -> Any:
    """What `_argument` stands for."""
    if type(value) is tuple:
        return tuple(map(_traced, value))
    return value.shape[0] if getattr(value, "dtype", None) == np.bool_ else value


class Piece:
    """It replaces the run in its graph. `reals` has the first call's value for each of the graph's inputs."""

    def __init__(self, run: Run, reals: Mapping[fx.Node, Any]) -> None:
        nodes, outer = run.sides()
        sources = {
            source: None for node in nodes for source in node.all_input_nodes if source not in run.rules
        }
        weights = {node: None for node in sources if _is_weight(node, run, reals.get(node))}
        self.sources = [*(node for node in sources if node not in weights), *weights]
        self.results = list({maker: None for node, maker in run.makers.items() if node in outer})
        self.roles = [_role(node, run, reals.get(node)) for node in self.sources]
        self._inputs = len(sources) - len(weights)
        #: For each result, its `_order` and the inverse of that. The first call finds them.
        self._orders: list[tuple[list[int], list[int]]] | None = None
        self._tensors = [i for i, node in enumerate(self.sources) if isinstance(example(node), Tensor)]
        self._checked = [i for i in self._tensors if i < self._inputs] + [self._inputs] * bool(weights)
        graph, reach = fx.Graph(), {node: {i} for i, node in enumerate(self.sources)}
        copies = {node: graph.placeholder(node.name) for node in self.sources}
        for node in nodes:
            # From here on, a tensor that is changed in place has its new value under all of its names.
            own = run.makers.get(node, node)
            given = [run.makers.get(source, source) for source in node.all_input_nodes]
            copies[own] = graph.node_copy(node, lambda source: copies[run.makers.get(source, source)])
            given = given[:1] if run.rules[node].kind is Kind.VIEW else given
            reach[own] = set().union(*(reach[source] for source in given if tensors_of(node)))
            copies[own].meta = {}
        graph.output(tuple(copies[node] for node in self.results))
        #: For each result, the arguments that its gradient reaches.
        self.reaches = [reach[node] for node in self.results]
        self.in_pytorch = fx.GraphModule(nn.Module(), graph)
        self.network = fc.Network(self._trace, workers=workers())
        self._prepared = Prepared(self._trace, workers()) if weights else None
        #: Why PyTorch ran the latest call, if it did.
        self.reason: str | None = None

    def _trace(self, *arguments: Any) -> tuple[Any, ...]:
        *nodes, output = self.in_pytorch.graph.nodes
        values = dict(zip(nodes, map(_traced, arguments), strict=False))
        for node in nodes[len(arguments) :]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = RULES[node.target].function(*args, **kwargs)
        return self.in_memory_order([values[node] for node in output.args[0]])

    def _find_orders(self, given: Sequence[Any]) -> None:
        """By running PyTorch once, since the strides of Dynamo's stand-ins are not always the eager ones."""
        # It drops what autograd saves, which checkpointing would count.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None):
            orders = map(_order, self.in_pytorch.forward(*for_another_pass(self, given)))
        self._orders = [(order, np.argsort(order).tolist()) for order in orders]

    def in_memory_order(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """One for each result. A network's results are in C order."""
        pairs = zip(arrays, self._orders or (), strict=True)
        return tuple(None if array is None else array.transpose(order) for array, (order, _) in pairs)

    def tensors(self, arrays: Sequence[Any]) -> tuple[Tensor, ...]:
        pairs = zip(arrays, self._orders or (), strict=True)
        return tuple(tensor_of(np.asarray(array).transpose(undo)) for array, (_, undo) in pairs)

    @staticmethod
    def arguments(given: Sequence[Any]) -> list[Any]:
        return list(map(_argument, given))

    def _compute(self, given: Sequence[Any]) -> tuple[Tensor, ...]:
        if self._orders is None:
            self._find_orders(given)
        if torch.is_grad_enabled() and needs_gradient(*[given[i] for i in self._tensors]):
            return differentiable(self, given)
        with event("network"):
            if network := self._prepared and self._prepared.network(given[self._inputs :]):
                return self.tensors(network(*self.arguments(given[: self._inputs])))
            return self.tensors(self.network(*self.arguments(given)))

    def run(self, *given: Any) -> tuple[Tensor, ...]:
        self.reason = why_not(*[given[i] for i in self._checked])
        if self.reason is None:
            try:
                return self._compute(given)
            except (Declined, TypeError, ValueError) as error:  # of a trace at new sizes, so nothing has run
                self.reason = str(error)
        results: tuple[Tensor, ...] = self.in_pytorch.forward(*given)
        return results
