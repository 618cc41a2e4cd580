"""The table of rules. A rule has the signature of PyTorch's function, and takes tracers for its tensors."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Kind(Enum):
    LAYER = auto()  #: worth a network by itself. PyTorch's gradient reads its tensors
    PLAIN = auto()  #: it makes a new tensor
    IN_PLACE = auto()  #: PyTorch writes the result to the first argument
    VIEW = auto()  #: it reads a size, or its result may share the memory of the first argument


class Rule(NamedTuple):
    function: Callable[..., Any]
    kind: Kind
    #: Whether its tensors after the first are packed or folded, if they are constants.
    has_weights: bool = False
    #: Whether, with these arguments, PyTorch's gradient differs from fastconv's at a tie or a bound.
    differs: Callable[..., bool] | None = None


class Declined(Exception):
    """Its message says why PyTorch runs the operator."""


#: By the target of a node: a function, or the name of a tensor's method.
RULES: dict[Any, Rule] = {}


def translates(kind: Kind, *targets: Any, **traits: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(targets, Rule(function, kind, **traits)))
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise Declined(f"fastconv does not translate {what}")


def listed(given: Any) -> tuple[Any, ...]:
    """Sizes or axes that may come as several arguments, as one sequence, or as one number."""
    given = tuple(given) if isinstance(given, tuple | list) else (given,)
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given


def per_axis(given: Any, rank: int) -> tuple[Any, ...]:
    values = listed(given)
    return values * rank if len(values) == 1 else values
