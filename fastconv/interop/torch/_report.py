"""`report`: what of a model runs on fastconv."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastconv.interop.torch._gains import DENSE
from fastconv.interop.torch._modules import FALLBACKS, OVERRIDES, Accelerated, modules_of
from fastconv.interop.torch._tensors import why_not_kind

#: The back end's compiled graphs, for as long as Dynamo keeps them.
GRAPHS = WeakKeyDictionary[Any, None]()


class Entry(NamedTuple):
    """A module, or a piece of a compiled graph."""

    name: str
    kind: str  #: the module's class, or the piece's operators
    reason: str | None  #: why PyTorch runs it

    @property
    def on_fastconv(self) -> bool:
        return self.reason is None


class Report(tuple[Entry, ...]):
    """A tuple of entries, which prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [(name, "fastconv" if why is None else "PyTorch", kind, why) for name, kind, why in self]
        width = max((len(row[0]) for row in rows), default=0)
        return "\n".join(
            f"{name:<{width}}  {runner:<8}  {kind}{f': {why}' if why else ''}"
            for name, runner, kind, why in rows
        )


def _why_not_module(module: Any, is_compiled: bool) -> str | None:
    classes = type(module).__mro__
    if Accelerated not in classes:
        if is_compiled:
            return "it has run in no graph of the back end fastconv"
        if not OVERRIDES.keys() & classes:
            return "accelerate takes only convolutions, RNN, LSTM and GRU"
        return "it is not accelerated" + (", and has a qconfig" if getattr(module, "qconfig", None) else "")
    if is_compiled and nn.RNNBase in classes and torch._dynamo.config.allow_rnn:
        return "with allow_rnn, Dynamo traces PyTorch's operator"
    if hasattr(module, "groups") and any(parameter.is_cuda for parameter in module.parameters()):
        return DENSE if module.groups == 1 else FALLBACKS.get(module)
    return next(filter(None, map(why_not_kind, module.parameters())), None) or FALLBACKS.get(module)


def _computing(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that do not only hold others."""
    held = {
        id(own)
        for m in modules_of(model)
        if parametrize.is_parametrized(m)
        for own in m.parametrizations.modules()
    }
    for name, module in model.named_modules():
        is_leaf = all(id(child) in held for child in module.children())
        if id(module) not in held and (is_leaf or isinstance(module, tuple(OVERRIDES))):
            yield name or "(model)", module


def _graphs_of(model: Any) -> list[Any]:
    """Those that ran with its parameters; and those of its code that have none."""
    if not isinstance(model, nn.Module):
        code = getattr(inspect.unwrap(model), "__code__", None)
        if code is None:
            raise TypeError(f"model must be a torch.nn.Module or a function, got {type(model).__name__}")
        return [graph for graph in list(GRAPHS) if graph.code is code]
    codes = [getattr(own.forward, "__code__", 0) for own in model.modules()]

    def is_its(graph: Any) -> bool:
        if graph.has_parameters:
            return any(own in graph.parameters for own in model.parameters())
        return graph.code in codes

    return list(filter(is_its, list(GRAPHS)))


def _of_modules(model: nn.Module, graphs: list[Any]) -> Iterator[Entry]:
    """Of a compiled model, only those whose parameters no graph has."""
    is_compiled = bool(graphs) or hasattr(model, "_orig_mod")
    for name, module in _computing(getattr(model, "_orig_mod", model)):
        is_seen = (any(own in graph.parameters for graph in graphs) for own in module.parameters())
        if not graphs or not all(is_seen):
            yield Entry(name, type(module).__name__, _why_not_module(module, is_compiled))


def report(model: Any) -> Report:
    """List what of a model runs on fastconv, and why the rest does not.

    Parameters
    ----------
    model : torch.nn.Module or function
        An accelerated model, whose modules are listed; or what ``torch.compile(..., backend="fastconv")``
        returned, after a call, for the pieces of its graphs. Each is judged by its latest call too.

    Returns
    -------
    tuple
        It prints as a table. Each entry has a ``name``, a ``kind``, ``on_fastconv``, and if that is false
        a ``reason``.

    Examples
    --------
    >>> import torch
    >>> from fastconv.interop.torch import accelerate, report
    >>> report(accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3).half())))
    0  fastconv  Conv2d
    1  PyTorch   Conv2d: a tensor has type torch.float16
    """
    graphs = _graphs_of(model)
    modules = _of_modules(model, graphs) if isinstance(model, nn.Module) else ()
    return Report([*(entry for graph in graphs for entry in graph.entries()), *modules])
