"""How NumPy's arithmetic and reductions are recorded. A rule takes the recorder and NumPy's arguments."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from math import inf, prod
from typing import Any, TypeVar, cast

import numpy as np

from fastconv._api.tracing.sizes import TracedSize, pinned
from fastconv._api.tracing.tracer import Recorder, Tracer, is_weak, refuse
from fastconv._core.dtypes import FLOAT32, FLOAT64, Array, is_float
from fastconv._core.sizes import Size
from fastconv._graph.ops import elementwise, shape
from fastconv._graph.ops.matmul import Matmul, matmul
from fastconv._graph.ops.reduce import Reduce, checked_axes, reduce
from fastconv._graph.values import TensorSpec, Value

F = TypeVar("F", bound=Callable[..., Any])


def records(*keys: object) -> Callable[[F], F]:
    """Makes a function the rule of NumPy's functions, and of methods by name. It may return a `Value`."""

    def register(rule: F) -> F:
        def checked(recorder: Recorder, /, *arguments: Any, **options: Any) -> Any:
            try:
                result = rule(recorder, *arguments, **options)
            except TypeError:
                try:
                    signature(rule).bind(recorder, *arguments, **options)
                except TypeError as error:
                    refuse(f"this call of {getattr(keys[0], '__name__', keys[0])}", f"it {error}")
                raise
            return Tracer(recorder, result) if isinstance(result, Value) else result

        Tracer.rules.update(dict.fromkeys(keys, checked))
        return rule

    return register


def operand(recorder: Recorder, given: Any, beside: Any = None) -> Value | float:
    """A size stays symbolic where it meets floats that hold it."""
    meets_floats = type(beside) is Tracer and beside.dtype in (FLOAT32, FLOAT64)
    if meets_floats and type(given) is TracedSize and type(size := recorder.sizes(given) + 0) is Size:
        return shape.full(recorder.graph, (), size, beside.dtype)
    return pinned(given) if is_weak(given) else recorder.value(given)


def stored(recorder: Recorder, y: Value, out: Any, name: str) -> Any:
    """The result, or else `out` with it as its new value."""
    if out is None:
        return y
    target = recorder.target(out[0] if type(out) is tuple else out)
    if not np.can_cast(y.dtype, target.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result of {name} from {y.dtype} to {target.dtype}")
    if elementwise.broadcast_shape(y.shape, target.value.shape) != target.value.shape:
        raise ValueError(f"the result of {name} has shape {y.shape}, but its output has {target.value.shape}")
    target.value = elementwise.cast(recorder.graph, y, target.dtype).broadcast_to(target.value.shape)
    return target


def host_step(recorder: Recorder, function: Callable[..., Any], spec: TensorSpec, *inputs: Value) -> Value:
    def run(y: Array, *arrays: Array) -> None:
        with np.errstate(all="ignore"):
            y[...] = function(*arrays)

    y, run.__name__ = Value.new(spec), getattr(function, "func", function).__name__
    recorder.graph.add_host(run, y, *inputs, writes=(y,), ufunc=function)
    return y


def _matmul(recorder: Recorder, left: Any, right: Any) -> Value:
    a, b = recorder.value(left), recorder.value(right)
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    if is_float(dtype):
        return matmul(recorder.graph, a, b, dtype=dtype)
    sizes = Matmul().infer([a.spec, b.spec, None], None).outputs[0].shape
    return host_step(recorder, np.matmul, TensorSpec.dense(sizes, dtype), a, b)


@records("ufunc")
def _ufunc(recorder: Recorder, ufunc: np.ufunc, *inputs: Any, out: Any = None) -> Any:
    name, graph = ufunc.__name__, recorder.graph
    if ufunc is np.matmul:
        y = _matmul(recorder, *inputs)
    elif getattr(np, name, None) is not ufunc:
        y = _foreign_ufunc(recorder, ufunc, inputs)
    elif name in elementwise.UNARY:
        y = elementwise.unary(graph, name, recorder.value(inputs[0]))
    elif name in elementwise.BINARY:
        y = elementwise.binary(graph, name, operand(recorder, *inputs), operand(recorder, *inputs[::-1]))
    else:
        refuse(f"np.{name}")
    return stored(recorder, y, out, name)


def _foreign_ufunc(recorder: Recorder, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Value:
    """Such as those of `scipy.special`. Two of them have kernels."""
    name, kernels = ufunc.__name__, {"erf": "erf", "expit": "sigmoid"}
    if ufunc.nout != 1 or ufunc.signature:
        refuse(f"the ufunc {name}")
    given = [operand(recorder, each) for each in inputs]
    kinds = [
        own.dtype if isinstance(own, Value) else np.dtype(bool) if type(own) is bool else type(own)
        for own in given
    ]
    *types, dtype = ufunc.resolve_dtypes((*kinds, None))
    if dtype.kind not in "biuf":
        refuse(f"the ufunc {name}, which gives {dtype}")
    values = [
        own if isinstance(own, Value) else Value.of(np.array(own, kind))
        for own, kind in zip(given, types, strict=True)
    ]
    if name in kernels:
        return elementwise.unary(
            recorder.graph, kernels[name], elementwise.cast(recorder.graph, values[0], dtype)
        )
    sizes = elementwise.broadcast_shape(*(value.shape for value in values))
    return host_step(recorder, ufunc, TensorSpec.dense(sizes, dtype), *values)


@records(np.dot, "dot")
def _dot(recorder: Recorder, a: Any, b: Any) -> Value:
    if not np.ndim(a) or not 1 <= np.ndim(b) <= 2:
        refuse("np.dot of a number or with a batch of matrices", "use * or @")
    return _matmul(recorder, a, b)


@records(np.where)
def _where(recorder: Recorder, condition: Any, x: Any = None, y: Any = None) -> Value:
    if x is None or y is None:
        refuse("np.where with one argument, whose result's shape follows the values", "pass it three")
    return elementwise.where(
        recorder.graph, recorder.value(condition), operand(recorder, x), operand(recorder, y)
    )


@records(np.clip, "clip")
def _clip(
    recorder: Recorder,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    graph, y = recorder.graph, recorder.value(a)
    low, high = pinned((min if a_min is None else a_min, max if a_max is None else a_max))
    if is_float(y.dtype):  # as numbers, these bounds have the slope of a clip, and not that of a maximum
        numbers = [own for own in (low, high) if isinstance(own, np.generic)]
        y = elementwise.cast(graph, y, np.result_type(y.dtype, *numbers))
        low, high = (own.item() if isinstance(own, np.generic) else own for own in (low, high))
    kept = (int, float) if is_float(y.dtype) else (int,) if y.dtype.kind in "iu" else ()
    if kept and all(bound is None or type(bound) in kept for bound in (low, high)):
        y = elementwise.unary(graph, "clip", y, -inf if low is None else low, inf if high is None else high)
    else:
        bounds = [
            (name, operand(recorder, own)) for name, own in (("max", low), ("min", high)) if own is not None
        ]
        types = (own.dtype if isinstance(own, Value) else own for _, own in bounds)
        y = elementwise.cast(graph, y, np.result_type(y.dtype, *types))
        for name, bound in bounds:
            y = elementwise.binary(graph, name, y, bound)
    return stored(recorder, y, out, "clip")


@records(np.round, np.around, "round")
def _round(recorder: Recorder, a: Tracer, decimals: int = 0) -> Any:
    if decimals:
        return host_step(
            recorder,
            partial(np.round, decimals=int(decimals)),
            TensorSpec.dense(a.value.shape, a.dtype),
            a.value,
        )
    return a.value if a.dtype.kind in "iu" else np.rint(a)


@records("astype", *[np.astype] if hasattr(np, "astype") else [])  # the function came with NumPy 2
def _astype(recorder: Recorder, a: Tracer, dtype: Any, *, copy: bool = True) -> Any:
    y = elementwise.cast(recorder.graph, a.value, dtype)
    return a if y is a.value and not copy else y


def _axes(a: Tracer, axis: Any) -> tuple[int, ...]:
    return checked_axes(pinned(axis), a.ndim)


def _masked_total(kind: str, a: Any, where: Any, axis: Any, dtype: Any, keepdims: bool) -> Value:
    if where.dtype != bool:
        raise TypeError(f"where must hold bools, got {where.dtype}")
    where = np.broadcast_to(where, a.shape)
    terms = np.where(where, a, np.zeros((), a.dtype))
    if kind == "sum":
        y = terms.sum(axis, dtype, keepdims=keepdims)
    else:
        dtype = np.dtype(dtype or (a.dtype if is_float(a.dtype) else float))
        real = np.promote_types(dtype, FLOAT32)
        y = (terms.sum(axis, real, keepdims=keepdims) / where.sum(axis, real, keepdims=keepdims)).astype(
            dtype
        )
    return cast(Value, y.value)


def _total(
    kind: str,
    recorder: Recorder,
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Value:
    if where is not True:
        return _masked_total(kind, a, Tracer(recorder, recorder.value(where)), axis, dtype, keepdims)
    graph, x = recorder.graph, a.value
    if dtype is not None and not is_float(np.dtype(dtype)):
        return _by_numpy(getattr(np, kind), recorder, a, axis, keepdims=keepdims, dtype=dtype)
    if dtype is not None:
        x = elementwise.cast(graph, x, dtype)
    return reduce(graph, x, kind, _axes(a, axis), bool(keepdims))


def _extreme(kind: str, recorder: Recorder, a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Value:
    if any(a.value.shape[i] == 0 for i in _axes(a, axis)):
        raise ValueError(f"an array of shape {a.value.shape} has no {kind}imum along an empty axis")
    return reduce(recorder.graph, a.value, kind, _axes(a, axis), bool(keepdims))


def _by_numpy(
    function: Any,
    recorder: Recorder,
    a: Tracer,
    axis: Any = None,
    *,
    keepdims: bool = False,
    dtype: Any = None,
) -> Value:
    own = partial(
        function, axis=pinned(axis), keepdims=keepdims, **({} if dtype is None else {"dtype": dtype})
    )
    sizes = Reduce("sum", _axes(a, axis), bool(keepdims)).infer([a.value.spec], None).outputs[0].shape
    return host_step(
        recorder, own, TensorSpec.dense(sizes, own(np.ones((1,) * a.ndim, a.dtype)).dtype), a.value
    )


records(np.sum, "sum", (np.add, "reduce"))(partial(_total, "sum"))
records(np.mean, "mean")(partial(_total, "mean"))
records(np.max, np.amax, "max", (np.maximum, "reduce"))(partial(_extreme, "max"))
records(np.min, np.amin, "min", (np.minimum, "reduce"))(partial(_extreme, "min"))
for _function in (np.argmax, np.argmin, np.any, np.all, np.prod):
    records(_function, _function.__name__)(partial(_by_numpy, _function))


@records(np.var, "var")
def _var(recorder: Recorder, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = np.square(a - a.mean(axis, keepdims=True))
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    return squares.sum(axis, keepdims=keepdims) / max(prod(a.shape[i] for i in _axes(a, axis)) - ddof, 0)


def root(squares: Any) -> Any:
    """Of a sum of squares. As in PyTorch, its slope at zero is 0, where that of `np.sqrt` would give NaN."""
    return np.sqrt(np.maximum(squares, 0))


@records(np.std, "std")
def _std(recorder: Recorder, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return root(a.var(axis, ddof=ddof, keepdims=keepdims))


@records(np.result_type)
def _result_type(recorder: Recorder, *given: Any) -> Any:
    return np.result_type(*(own.dtype if type(own) is Tracer else own for own in pinned(given)))
