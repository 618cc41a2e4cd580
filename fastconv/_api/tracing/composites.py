"""NumPy's functions that are recorded as others. An operand may be a NumPy array beside a tracer."""

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from fastconv._api.tracing.functions import host_step, records, root
from fastconv._api.tracing.sizes import pinned
from fastconv._api.tracing.tracer import Recorder, Tracer, refuse
from fastconv._core.dtypes import is_float
from fastconv._graph.ops import einsum, shape
from fastconv._graph.ops.elementwise import broadcast_shape
from fastconv._graph.values import TensorSpec, Value


def _array(given: Any) -> Any:
    return given if type(given) is Tracer else np.asarray(pinned(given))


def _floats(a: Any) -> Any:
    return a if is_float(a.dtype) else a.astype(float)


def _at_least(a: Any, ndim: int) -> Any:
    return a[(None,) * (ndim - a.ndim)] if a.ndim < ndim else a


def _product(a: Any, b: Any) -> Any:
    """Products of vectors would leave a matrix kernel's tiles nearly empty."""
    if a.shape[-1] == 1:
        return a * b
    if a.shape[-2] == 1 and b.shape[-1] == 1 and a.itemsize > 2:
        return (a * b.swapaxes(-1, -2)).sum(-1, a.dtype, keepdims=True)
    return a @ b


@records(np.einsum)
def _einsum(recorder: Recorder, subscripts: Any, /, *operands: Any, optimize: object = False) -> Any:
    if not isinstance(subscripts, str):
        refuse("np.einsum with lists of axes", "pass the subscripts as a string")
    algebra = einsum.Algebra(
        np.transpose,
        np.reshape,
        lambda x, sizes: np.broadcast_to(x, broadcast_shape(x.shape, sizes)),
        lambda x, axes: x.sum(tuple(axes), x.dtype),
        lambda x, places: Tracer(recorder, einsum.diagonal(recorder.value(x), places)),
        _product,
    )
    arrays = [*map(_array, operands)]
    dtype = np.result_type(*(own.dtype for own in arrays))
    y = einsum.einsum(algebra, subscripts, [own.astype(dtype, copy=False) for own in arrays])
    return (
        Tracer(recorder, y.value, arrays[0])
        if len(arrays) == 1 and y.value.memory is arrays[0].value.memory
        else y.value
    )


@records(np.tensordot)
def _tensordot(recorder: Recorder, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _array(a), _array(b)
    given = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = (
        tuple(shape.axis_of(axis, x.ndim) for axis in np.ravel(own))
        for own, x in zip(given, (a, b), strict=True)
    )
    terms = [a.shape[i] for i in of_a]
    if terms != [b.shape[i] for i in of_b]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match along the axes {axes}")
    left, right = [i for i in range(a.ndim) if i not in of_a], [i for i in range(b.ndim) if i not in of_b]
    rows, columns = [a.shape[i] for i in left], [b.shape[i] for i in right]
    a = a.transpose([*left, *of_a]).reshape(prod(rows), prod(terms))
    b = b.transpose([*of_b, *right]).reshape(prod(terms), prod(columns))
    return _product(a, b).reshape([*rows, *columns]).value


records(np.outer)(lambda recorder, a, b: np.ravel(a)[:, None] * np.ravel(b))
records(np.vdot)(lambda recorder, a, b: np.ravel(a) @ np.ravel(b))


@records(np.linalg.norm)
def _norm(recorder: Recorder, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, count = _floats(x), x.ndim if axis is None else np.size(axis)
    if ord is None or (ord, count) in (("fro", 2), (2, 1)):
        return root(np.square(x).sum(axis, keepdims=keepdims))
    if count != 1 or ord not in (1, inf):
        refuse(f"np.linalg.norm with ord={ord!r} over {count} axes", "write it with abs, ** and sum")
    return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)


@records((np.logaddexp, "reduce"))
def _log_sum_exp(recorder: Recorder, a: Any, axis: Any, *, keepdims: bool = False) -> Any:
    """The shift is rounded, so that it takes no gradient."""
    a = a.astype(np.logaddexp.resolve_dtypes((a.dtype, a.dtype, None))[-1], copy=False)
    top = np.floor(a.max(axis, keepdims=True))
    shift = np.where(abs(top) < inf, top, 0)
    y = np.log(np.exp(a - shift).sum(axis, keepdims=True)) + shift
    return y if keepdims else y.squeeze(axis).value


@records(np.average)
def _average(
    recorder: Recorder, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False
) -> Any:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    a, weights = _floats(_array(a)), _array(weights)
    weights = weights.astype(np.result_type(a.dtype, weights.dtype), copy=False)
    if weights.shape != a.shape:
        if axis is None or np.ndim(axis) or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights has shape {weights.shape}, which is not that of a or of its axis")
        weights = np.moveaxis(_at_least(weights, a.ndim), -1, axis)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def _along(recorder: Recorder, function: Any, a: Any, axis: int | None, **options: Any) -> Value:
    """A host step whose result has the shape of `a`."""
    a = a.ravel() if axis is None else a
    own = partial(function, axis=shape.axis_of(axis or 0, a.ndim), **options)
    spec = TensorSpec.dense(a.value.shape, own(np.ones((1,) * a.ndim, a.dtype)).dtype)
    return host_step(recorder, own, spec, a.value)


@records(np.cumsum, "cumsum")
def _cumsum(recorder: Recorder, a: Any, axis: int | None = None, dtype: Any = None) -> Value:
    return _along(recorder, np.cumsum, a, axis, dtype=dtype)


@records(np.argsort, "argsort")
def _argsort(recorder: Recorder, a: Any, axis: int | None = -1, kind: Any = None) -> Value:
    return _along(recorder, np.argsort, a, axis, kind=kind)


@records(np.sort)
def _sort(recorder: Recorder, a: Any, axis: int | None = -1, kind: Any = None) -> Any:
    return np.take_along_axis(a, a.argsort(axis, "stable"), axis)


@records(np.diff)
def _diff(recorder: Recorder, a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"n must not be negative, got {n}")
    before = (slice(None),) * shape.axis_of(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@records(np.roll)
def _roll(recorder: Recorder, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.roll(a.ravel(), shift, 0).reshape(a.shape).copy()
    for cells, own in np.broadcast(pinned(shift), axis):
        size = a.shape[own := shape.axis_of(own, a.ndim)]
        a = np.concatenate(np.split(a, [-int(cells) % size if size else 0], own)[::-1], own)
    return a.value


@records(np.tile)
def _tile(recorder: Recorder, A: Any, reps: Any) -> Any:
    counts = [*reps] if np.iterable(reps) else [reps]
    a = _at_least(A, len(counts))
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape, strict=True))
    spread = np.broadcast_to(a[(None, slice(None)) * a.ndim], [size for pair in pairs for size in pair])
    return spread.reshape([count * size for count, size in pairs]).copy()


@records(np.hstack)
def _hstack(recorder: Recorder, tup: Sequence[Any]) -> Any:
    arrays = [_at_least(_array(own), 1) for own in tup]
    return np.concatenate(arrays, min(1, arrays[0].ndim - 1))


records(np.vstack)(lambda recorder, tup: np.concatenate([_at_least(_array(own), 2) for own in tup]))


def _zero(like: Any) -> Any:
    return np.zeros((), like.dtype)


def _lower(recorder: Recorder, m: Tracer, k: int) -> Any:
    """As `np.tri`, for sizes that stay symbolic."""
    rows, columns = (m.value.shape * 2)[-2:]
    row = shape.arange(recorder.graph, recorder.sizes(k), rows).placed([0], 2)
    return Tracer(recorder, row) >= Tracer(recorder, shape.arange(recorder.graph, 0, columns))


records(np.tril)(lambda recorder, m, k=0: np.where(_lower(recorder, m, k), m, _zero(m)))
records(np.triu)(lambda recorder, m, k=0: np.where(_lower(recorder, m, k - 1), _zero(m), m))


@records(np.diagonal, "diagonal")
def _diagonal(recorder: Recorder, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(a.shape[-2:])
    return np.einsum("...ii->...i", a[..., :size, :size])


@records(np.trace, "trace")
def _trace(recorder: Recorder, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return a.diagonal(offset, axis1, axis2).sum(-1)


@records(np.diag)
def _diag(recorder: Recorder, v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, got shape {v.shape}")
    if v.ndim == 2:
        return v.diagonal(k)
    above, below = max(k, 0), max(-k, 0)
    return np.pad(np.where(np.eye(len(v), dtype=bool), v, _zero(v)), [(below, above), (above, below)])
