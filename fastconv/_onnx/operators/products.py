"""Matrix products."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from fastconv._core.dtypes import is_float
from fastconv._graph.ops import matmul as kernels
from fastconv._graph.ops.elementwise import broadcast_shape
from fastconv._onnx.operators.arithmetic import binary
from fastconv._onnx.operators.reductions import reduced
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, same_type, transposed


@operator("MatMul", folds=False)
def matmul(c: Context, a: Tensor, b: Tensor, bias: Tensor = None) -> Tensor:
    if is_float(dtype := same_type(a, b, bias)):
        return kernels.matmul(c.graph, c.value(a), c.value(b), c.optional(bias), workers=c.workers)
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    sizes = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return c.host(np.matmul, [a, b], (sizes, dtype))  # for integers NumPy has its own loop, and calls no BLAS


def _scaled(c: Context, x: Tensor, factor: float) -> Tensor:
    if factor == 1 or is_float(x.dtype):
        return x if factor == 1 else binary(c, "multiply", x, factor)
    return c.host(lambda a: a * (int(factor) if factor.is_integer() else factor), [x], (x.shape, x.dtype))


@operator("Gemm", folds=False)
def gemm(
    c: Context,
    a: Tensor,
    b: Tensor,
    addend: Tensor = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    ndim = len(a.shape)
    if len(b.shape) != 2 or (ndim != 2 and c.node.version < 29):
        raise ValueError(f"A and B must be matrices, got shapes {a.shape} and {b.shape}")
    a = transposed(a, [*range(ndim - 2), ndim - 1, ndim - 2]) if transA and ndim > 1 else a
    b = transposed(b, (1, 0)) if transB else b
    if addend is None or beta == 0:
        return _scaled(c, matmul(c, a, b), alpha)
    if alpha == beta == 1 and is_float(a.dtype) and tuple(addend.shape) == (b.shape[1],):
        return matmul(c, a, b, addend)
    y = _scaled(c, matmul(c, a, b), alpha)
    if broadcast_shape(y.shape, addend.shape) != tuple(y.shape):
        raise ValueError(f"C has shape {addend.shape}, which does not broadcast to {y.shape}")
    return binary(c, "add", y, _scaled(c, addend, beta))


def _labels(term: str, ndim: int) -> list[str]:
    """One for each dimension. Those of an ellipsis are numbered from its end."""
    head, dots, tail = term.partition("...")
    count = ndim - len(head + tail)
    if count < 0 or (count and not dots) or not (head + tail + "a").isalpha():
        raise ValueError(f"the term {term!r} does not fit an input of {ndim} dimensions")
    return [*head, *(f".{i}" for i in reversed(range(count))), *tail]


class _Term:
    """A tensor with a different label on each dimension."""

    def __init__(self, c: Context, x: Tensor, labels: Sequence[str]) -> None:
        self.c, self.x, self.labels = c, x, list(dict.fromkeys(labels))
        if len(self.labels) < len(labels):  # a diagonal
            value = c.value(x)
            places = [[i for i, label in enumerate(labels) if label == own] for own in self.labels]
            if any(value.shape[i] != value.shape[own[0]] for own in places for i in own):
                raise ValueError(f"the dimensions of shape {value.shape} with one label must have one size")
            strides = [sum(value.spec.strides[i] for i in own) for own in places]
            self.x = value.view([value.shape[own[0]] for own in places], strides)

    def sizes(self, labels: Iterable[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        """Summed over its other labels."""
        gone = [i for i, label in enumerate(self.labels) if label not in labels]
        left = [label for label in self.labels if label in labels]
        x = reduced(self.c, "sum", self.x, gone, False) if gone else self.x
        return transposed(x, [left.index(label) for label in labels])

    def times(self, other: "_Term", kept: set[str]) -> "_Term":
        c, shared = self.c, [label for label in self.labels if label in other.labels]
        batch, summed = [k for k in shared if k in kept], [k for k in shared if k not in kept]
        rows, columns = ([k for k in term.labels if k in kept and k not in shared] for term in (self, other))
        terms = broadcast_shape(self.sizes(summed), other.sizes(summed))
        a = c.expanded(self.ordered(batch + rows + summed), terms)
        b = c.expanded(other.ordered(batch + summed + columns), (*terms, *[1] * len(columns)))
        a = c.reshaped(a, (*self.sizes(batch), prod(self.sizes(rows)), prod(terms)))
        b = c.reshaped(b, (*other.sizes(batch), prod(terms), prod(other.sizes(columns))))
        y = matmul(c, a, b)
        return _Term(
            c,
            c.reshaped(y, (*y.shape[:-2], *self.sizes(rows), *other.sizes(columns))),
            batch + rows + columns,
        )


@operator("Einsum", folds=False)
def einsum(c: Context, *tensors: Tensor, equation: str) -> Tensor:
    """Products of two at a time, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    labels = [_labels(term, len(x.shape)) for term, x in zip(left.split(","), tensors, strict=True)]
    every = [label for own in labels for label in own]
    dots = len({label for label in every if label[0] == "."})
    if not arrow:
        right = "..." + "".join(sorted(k for k in every if k[0] != "." and every.count(k) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + dots * ("..." in right))
    y, *others = (_Term(c, x, own) for x, own in zip(tensors, labels, strict=True))
    for i, other in enumerate(others):
        y = y.times(other, {*wanted, *(label for later in others[i + 1 :] for label in later.labels)})
    return y.ordered(wanted)
