"""Nested tuples, lists and dicts, as a form and a flat list of arrays."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array
from fastconv._api.tracing.effects import GeneratorArgument
from fastconv._api.tracing.sizes import TracedSize
from fastconv._core import checks
from fastconv._core.quantized import Quantized
from fastconv._core.traced import Traced

#: A form is None for an array, else a tuple that starts with a type. It holds only what a program's key can.
Form = Any


def flatten(tree: Any, leaves: list[Any], name: str, generators: list[Any] | None = None) -> Form:
    """Appends to `leaves` and `generators`. Python's numbers and strings are part of the form."""
    kind = type(tree)
    if kind is np.ndarray or isinstance(tree, Traced):
        leaves.append(as_array(name, tree))
        return None
    if generators is not None and (kind is GeneratorArgument or hasattr(kind, "bit_generator")):
        generators.append(tree)
        return GeneratorArgument, len(generators) - 1
    if kind is TracedSize:
        return int, int(tree)
    if kind is float:
        return float, tree.hex()
    if tree is None or kind in (int, bool, str, type) or isinstance(tree, np.dtype):
        return object, tree
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, *[flatten(item, leaves, name, generators) for item in tree]
    if kind in (dict, OrderedDict):
        if any(type(key) not in (str, int) for key in tree):
            raise TypeError(f"the keys of a dict in {name} of a network must be strings or ints")
        return kind, tuple(tree), *[flatten(item, leaves, name, generators) for item in tree.values()]
    if kind is Quantized:
        numbers = (np.asarray(own).tolist() for own in (tree.scale, tree.zero_point))
        return Quantized, flatten((tree.values, *numbers, tree.axis), leaves, name)
    if not (
        hasattr(tree, "__array__") or hasattr(tree, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    ):
        raise TypeError(
            f"{name} of a network must be arrays, numbers or strings, or tuples, lists and dicts of these; "
            f"got {checks.shown(tree)}"
        )
    leaves.append(as_array(name, tree))
    return None


def unflatten(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, *parts = form
    if kind is object or kind is int:
        return parts[0]
    if kind is GeneratorArgument:
        return kind(parts[0])
    if kind is float:
        return float.fromhex(parts[0])
    if kind is Quantized:
        return Quantized(*unflatten(parts[0], leaves))
    if issubclass(kind, dict):
        return kind(zip(parts[0], [unflatten(part, leaves) for part in parts[1:]], strict=True))
    items = [unflatten(part, leaves) for part in parts]
    return kind(items) if kind is tuple or kind is list else kind(*items)


def _parts(form: Form) -> tuple[Form, ...] | None:
    """None unless it is a container."""
    kind = form[0]
    if kind in (object, int, float, GeneratorArgument):
        return None
    parts: tuple[Form, ...] = form[2:] if issubclass(kind, dict) else form[1:]
    return parts


def with_leaves(form: Form, leaves: Iterator[Any]) -> Any:
    """The containers alone, with None for all else that is not an array."""
    if form is None:
        return next(leaves)
    if (parts := _parts(form)) is None:
        return None
    kind, items = form[0], [with_leaves(part, leaves) for part in parts]
    if kind is Quantized:
        return None
    if issubclass(kind, dict):
        return kind(zip(form[1], items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind(*items)


def for_each_leaf(form: Form, tree: Any, name: str, whose: str, shared: tuple[type, ...]) -> list[Any]:
    """What a tree of the same structure has for each array. A `shared` type stands for all below."""
    if form is None:
        return [tree]
    if (parts := _parts(form)) is None:
        return []
    if isinstance(tree, shared):
        items = [tree] * len(parts)
    elif issubclass(form[0], dict):
        if not isinstance(tree, Mapping) or tree.keys() != set(form[1]):
            raise ValueError(f"{name} must have a dict with the keys {[*form[1]]}, as in {whose}")
        items = [tree[key] for key in form[1]]
    elif not isinstance(tree, tuple | list) or len(tree) != len(parts):
        raise ValueError(f"{name} must have {len(parts)} items, as in {whose}, got {checks.shown(tree)}")
    else:
        items = list(tree)
    pairs = zip(parts, items, strict=True)
    return [leaf for part, item in pairs for leaf in for_each_leaf(part, item, name, whose, shared)]
