"""Matrix products."""

from functools import partial

import numpy as np

from fastconv._core.dtypes import is_float
from fastconv._graph.ops import matmul as kernels
from fastconv._graph.ops.einsum import Algebra, diagonal, einsum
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


@operator("Einsum", folds=False)
def einstein_sum(c: Context, *tensors: Tensor, equation: str) -> Tensor:
    algebra = Algebra(
        transposed,
        c.reshaped,
        c.expanded,
        lambda x, axes: reduced(c, "sum", x, axes, False),
        lambda x, places: diagonal(c.value(x), places),
        partial(matmul, c),
    )
    return einsum(algebra, equation, tensors)
