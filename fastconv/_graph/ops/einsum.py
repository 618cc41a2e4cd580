"""Einstein sums as matrix products, for any front end's tensors. Sizes may be symbolic."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from fastconv._graph.ops.elementwise import broadcast_shape
from fastconv._graph.values import Value


class Algebra(NamedTuple):
    """How a front end works on its tensors. None of these changes the type."""

    transposed: Callable[[Any, Sequence[int]], Any]
    reshaped: Callable[[Any, Sequence[int]], Any]
    expanded: Callable[[Any, Sequence[int]], Any]  #: broadcast against a shape
    summed: Callable[[Any, Sequence[int]], Any]
    diagonal: Callable[[Any, Sequence[Sequence[int]]], Any]
    matmul: Callable[[Any, Any], Any]


def diagonal(x: Value, places: Sequence[Sequence[int]]) -> Value:
    """A view, in which each dimension steps along several of x at once."""
    if any(x.shape[i] != x.shape[own[0]] for own in places for i in own):
        raise ValueError(f"the dimensions of shape {x.shape} with one label must have one size")
    return x.view(
        [x.shape[own[0]] for own in places], [sum(x.spec.strides[i] for i in own) for own in places]
    )


def _labels(term: str, ndim: int) -> list[str]:
    """One for each dimension. Those of an ellipsis are numbered from its end."""
    head, dots, tail = term.partition("...")
    count = ndim - len(head + tail)
    if count < 0 or (count and not dots) or not (head + tail + "a").isalpha():
        raise ValueError(f"the term {term!r} does not fit an input of {ndim} dimensions")
    return [*head, *(f".{i}" for i in reversed(range(count))), *tail]


class _Term:
    """A tensor with a different label on each dimension."""

    def __init__(self, algebra: Algebra, x: Any, labels: Sequence[str]) -> None:
        self.algebra, self.x, self.labels = algebra, x, list(dict.fromkeys(labels))
        if len(self.labels) < len(labels):
            places = [[i for i, label in enumerate(labels) if label == own] for own in self.labels]
            self.x = algebra.diagonal(x, places)

    def sizes(self, labels: Iterable[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Any:
        """Summed over its other labels."""
        gone = [i for i, label in enumerate(self.labels) if label not in labels]
        left = [label for label in self.labels if label in labels]
        x = self.algebra.summed(self.x, gone) if gone else self.x
        return self.algebra.transposed(x, [left.index(label) for label in labels])

    def times(self, other: "_Term", kept: set[str]) -> "_Term":
        algebra, shared = self.algebra, [label for label in self.labels if label in other.labels]
        batch, summed = [k for k in shared if k in kept], [k for k in shared if k not in kept]
        rows, columns = ([k for k in term.labels if k in kept and k not in shared] for term in (self, other))
        terms = broadcast_shape(self.sizes(summed), other.sizes(summed))
        a = algebra.expanded(self.ordered(batch + rows + summed), terms)
        b = algebra.expanded(other.ordered(batch + summed + columns), (*terms, *[1] * len(columns)))
        a = algebra.reshaped(a, (*self.sizes(batch), prod(self.sizes(rows)), prod(terms)))
        b = algebra.reshaped(b, (*other.sizes(batch), prod(terms), prod(other.sizes(columns))))
        y = algebra.matmul(a, b)
        y = algebra.reshaped(y, (*y.shape[:-2], *self.sizes(rows), *other.sizes(columns)))
        return _Term(algebra, y, batch + rows + columns)


def einsum(algebra: Algebra, equation: str, tensors: Sequence[Any]) -> Any:
    """Products of two at a time, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(tensors):
        raise ValueError(f"{equation!r} needs a term for each of the {len(tensors)} inputs")
    labels = [_labels(term, len(x.shape)) for term, x in zip(left.split(","), tensors, strict=True)]
    every = [label for own in labels for label in own]
    dots = len({label for label in every if label[0] == "."})
    if not arrow:
        right = "..." + "".join(sorted(k for k in every if k[0] != "." and every.count(k) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + dots * ("..." in right))
    if len({*wanted} & {*every}) < len(wanted):
        raise ValueError(f"the result of {equation!r} repeats a label, or has one that no input has")
    y, *others = (_Term(algebra, x, own) for x, own in zip(tensors, labels, strict=True))
    for i, other in enumerate(others):
        y = y.times(other, {*wanted, *(label for later in others[i + 1 :] for label in later.labels)})
    return y.ordered(wanted)
