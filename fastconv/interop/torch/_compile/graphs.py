"""One of Dynamo's graphs, with a call of a piece in place of each run of nodes."""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fastconv.interop.torch._compile.dynamo import recurrence
from fastconv.interop.torch._compile.nodes import example, name_of, tensors_of
from fastconv.interop.torch._compile.piece import Piece
from fastconv.interop.torch._compile.split import Left, Run, split
from fastconv.interop.torch._operators import convolution
from fastconv.interop.torch._report import GRAPHS, Entry
from fastconv.interop.torch._tensors import why_not_kind


def _place(node: fx.Node) -> str:
    """The name of the module that it comes from, or else its own."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    parts = re.findall(r"\w+", paths[-1].partition("]")[2]) if paths else []
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod")) or str(node.name)


def _entry_of_run(run: Run) -> Entry:
    nodes = [node for node in run.makers if node.target is not operator.getitem]
    counts = Counter(map(name_of, nodes)).items()
    places = dict.fromkeys([_place(nodes[0]), _place(nodes[-1])])
    return Entry(" to ".join(places), ", ".join(name + f" x{n}" * (n > 1) for name, n in counts), None)


def _entry_of_left(node: fx.Node, reason: str | None) -> Entry | None:
    """None for what computes nothing. The adapter's own nodes run on fastconv by themselves."""
    sources = [source for source in node.all_input_nodes if isinstance(example(source), Tensor)]
    if not sources and (node.target is operator.getitem or not tensors_of(node)):
        return None
    if node.target in (convolution, recurrence) and not why_not_kind(tensors_of(node)[0]):
        reason = reason if tensors_of(node)[0].dtype != example(node.args[0]).dtype else None
    return Entry(_place(node), name_of(node), reason)


def _replace(graph: fx.Graph, run: Run, piece: Piece) -> None:
    """Views that are read outside the run stay, behind the call."""
    outer = run.sides()[1]
    with graph.inserting_after(next(reversed(run.rules))):
        last = call = graph.call_function(piece.run, tuple(piece.sources))
    results = {}
    for i, maker in enumerate(piece.results):
        with graph.inserting_after(last):
            last = results[maker] = graph.call_function(operator.getitem, (call, i))
        last.meta = dict(maker.meta)
    for node in run.rules:
        if node in outer and node in run.makers:
            node.replace_all_uses_with(results[run.makers[node]], lambda user: user not in run.makers)
        elif node in outer:
            last.append(node)
            last = node
    for node in reversed(run.rules):
        if node not in outer or node in run.makers:
            graph.erase_node(node)


class CompiledGraph:
    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], name: str, code: CodeType | None
    ) -> None:
        graph, self.code = module.graph, code
        reals = dict(zip(graph.find_nodes(op="placeholder"), examples, strict=True))
        self._name, self._entries = name, list[tuple[Entry, Piece | None]]()
        for part in list(split(graph)):
            if isinstance(part, Left):
                if entry := _entry_of_left(*part):
                    self._entries.append((entry, None))
            else:
                self._entries.append((_entry_of_run(part), piece := Piece(part, reals)))
                _replace(graph, part, piece)
        module.recompile()
        self._module = module
        self._places = [i for i, real in enumerate(examples) if isinstance(real, nn.Parameter)]
        #: Those that it has run with. Modules of one class share their graphs.
        self.parameters = WeakIdKeyDictionary()
        self.has_parameters = bool(self._places)
        GRAPHS[self] = None

    def __call__(self, *args: Any) -> Any:
        if self._places and args[self._places[0]] not in self.parameters:
            self.parameters.update((args[i], None) for i in self._places)
        return self._module.forward(*args)

    def entries(self) -> Iterator[Entry]:
        for (name, kind, reason), piece in self._entries:
            yield Entry(f"graph {self._name}: {name}", kind, piece.reason if piece else reason)
