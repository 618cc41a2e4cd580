"""Decides for one node of Dynamo's graph whether fastconv can run it, by trying its rule."""

from contextlib import suppress
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import fastconv as fc
from fastconv.interop.torch._compile import elementwise, layers, shapes  # noqa: F401  (they register their rules)
from fastconv.interop.torch._compile.table import RULES, Declined, Kind, Rule, require
from fastconv.interop.torch._operators import is_stand_in
from fastconv.interop.torch._tensors import type_of, why_not_kind

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Tried(Exception):
    """Ends a trace, before anything is compiled."""


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def hint(value: Any) -> Any:
    """The value in the call that is being compiled. Reading it so adds no guard."""
    if isinstance(value, NUMBERS):
        require(value.node.hint is not None, "sizes that depend on data")
        return value.node.hint
    return tuple(map(hint, value)) if isinstance(value, tuple | list) else value


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _bound(node: fx.Node) -> dict[str, Any]:
    return signature(RULES[node.target].function).bind(*node.args, **node.kwargs).arguments


def statistics_of(node: fx.Node) -> list[fx.Node]:
    """The running statistics that it updates."""
    if node.target is not functional.batch_norm or not (given := _bound(node)).get("training"):
        return []
    return [own for own in (given["running_mean"], given["running_var"]) if own is not None]


def operand_of(node: fx.Node) -> fx.Node | None:
    """Its first argument."""
    first = node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensor"))
    return first if isinstance(first, fx.Node) else None


def _described(value: Any) -> Any:
    """Equal for a stand-in of PyTorch's and the tracer of the same tensor."""
    if isinstance(value, Tensor):
        return hint(value.shape), type_of(value.dtype)
    if hasattr(type(value), "record_call"):
        return tuple(map(int, value.shape)), value.dtype
    return [*map(_described, value)] if isinstance(value, tuple | list) else hint(value)


def _array_for(value: Any) -> Any:
    """Its memory is never touched."""
    if isinstance(value, Tensor):
        return np.empty(hint(value.shape), type_of(value.dtype))
    return tuple(map(_array_for, value)) if isinstance(value, tuple | list) else hint(value)


def _try(node: fx.Node, rule: Rule) -> None:
    sources, expected = node.all_input_nodes, _described(example(node))

    def trace(*values: Any) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).get)
        require(_described(rule.function(*args, **kwargs)) == expected, "a result of this shape or type")
        raise _Tried

    try:
        with suppress(_Tried):
            fc.Network(trace)(*(_array_for(example(source)) for source in sources))
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, MemoryError) as error:
        raise Declined(f"fastconv does not translate these arguments ({error})") from None


def checked_rule(node: fx.Node) -> Rule:
    """With the kind of this very call. It raises `Declined`."""
    if node.op not in ("call_function", "call_method") or node.target not in RULES:
        raise Declined("fastconv has no such operator")
    require(all(example(own) is not None for own in (node, *node.all_input_nodes)), "values of unknown type")
    rule, results = RULES[node.target], tensors_of(node)
    tensors = [*results, *(tensor for source in node.all_input_nodes for tensor in tensors_of(source))]
    for tensor in tensors:
        require(is_stand_in(tensor), "tensor subclasses or the transforms of torch.func")
        require(tensor.is_cpu, f"tensors on {tensor.device}")
        if reason := why_not_kind(tensor):
            raise Declined(reason)
        require(tensor.dtype == tensors[0].dtype, "mixed types")
        require(0 not in hint(tensor.shape), "empty tensors")
    _try(node, rule)
    if rule.differs and results[0].requires_grad:
        require(not rule.differs(*node.args, **node.kwargs), "PyTorch's gradient at ties and bounds")
    for kept in statistics_of(node):
        is_own = kept.op == "placeholder" and all(kept in statistics_of(user) for user in kept.users)
        require(is_own, "running statistics that have other uses")
    if not results:
        return rule._replace(kind=Kind.VIEW)
    if rule.kind is Kind.PLAIN and "inplace" in _parameters(rule) and _bound(node).get("inplace"):
        return rule._replace(kind=Kind.IN_PLACE)
    return rule


def _parameters(rule: Rule) -> Any:
    return () if isinstance(rule.function, np.ufunc) else signature(rule.function).parameters
