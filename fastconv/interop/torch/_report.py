"""`report`: what of a model runs on fastconv."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from fastconv.interop.torch._modules import FALLBACKS, OVERRIDES, Accelerated, modules_of
from fastconv.interop.torch._tensors import why_not_kind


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


def _why_not_module(module: Any) -> str | None:
    if not OVERRIDES.keys() & set(type(module).__mro__):
        return "accelerate takes only convolutions, RNN, LSTM and GRU"
    if Accelerated not in type(module).__mro__:
        return "it is not accelerated" + (
            ", since it has a qconfig" if getattr(module, "qconfig", None) else ""
        )
    return next(filter(None, map(why_not_kind, module.parameters())), None) or FALLBACKS.get(module)


def _of_modules(model: nn.Module) -> Iterator[Entry]:
    """Those that compute, and do not only hold others."""
    held = {
        id(own)
        for m in modules_of(model)
        if parametrize.is_parametrized(m)
        for own in m.parametrizations.modules()
    }
    for name, module in model.named_modules():
        is_leaf = all(id(child) in held for child in module.children())
        if id(module) not in held and (is_leaf or isinstance(module, tuple(OVERRIDES))):
            yield Entry(name or "(model)", type(module).__name__, _why_not_module(module))


def report(model: Any) -> Report:
    """List what of a model runs on fastconv, and why the rest does not.

    Parameters
    ----------
    model : torch.nn.Module
        A module that has been called is judged by its latest call too.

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
    return Report(_of_modules(model))
