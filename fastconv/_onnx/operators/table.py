"""The translators, by their operators' names.

A translator takes a `Context`, its node's inputs by position and its attributes by name. So what is an
attribute in one opset and an input in the next is one parameter. It returns a tensor, or several.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastconv._onnx.nodes import Node
from fastconv._onnx.tensors import Context, Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29
Translator = TypeVar("Translator", bound=Callable[..., Any])


class Operator(NamedTuple):
    translator: Callable[..., Any]
    steering: slice  #: the inputs whose elements it must know
    is_symbolic: bool  #: it makes sizes of sizes
    folds: bool  #: it is run at load if its inputs are constants
    needs_arrays: bool  #: it is never part of a program
    refuses: Callable[[Node], str | None] | None  #: says why a node cannot be run


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    steering: slice = slice(0),
    is_symbolic: bool = False,
    folds: bool = True,
    needs_arrays: bool = False,
    refuses: Callable[[Node], str | None] | None = None,
) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        own = Operator(translator, steering, is_symbolic, folds and not needs_arrays, needs_arrays, refuses)
        OPERATORS.update(dict.fromkeys(names, own))
        return translator

    return register


@cache
def _keywords(op: str) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(OPERATORS[op].translator).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


def why_not(node: Node) -> str | None:
    """The operator's name and the reason, if it cannot be run rightly."""
    op, attributes = node.op, node.attributes
    if op not in OPERATORS:
        return op
    keywords, refuses = _keywords(op), OPERATORS[op].refuses
    if keywords is not None and not keywords.issuperset(attributes):
        return f"{op} (with {', '.join(sorted(attributes.keys() - keywords))})"
    reason = refuses and refuses(node)
    return f"{op} ({reason})" if reason else None


def translate(context: Context, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The node's outputs. An error names the node."""
    context.node = node
    try:
        found = OPERATORS[node.op].translator(context, *inputs, **node.attributes)
    except (TypeError, AttributeError) as error:
        raise TypeError(f"{node}: {error}") from error
    except (ValueError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{node}: {error}") from error
    results = list(found) if isinstance(found, tuple | list) else [found]
    if node.op != "If" and any(tensor is not None for tensor in node.outputs[len(results) :]):
        raise ValueError(f"{node} names {len(node.outputs)} outputs, but gives {len(results)}")
    return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]
