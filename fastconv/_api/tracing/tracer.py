"""The stand-in for an array, and the recorder that adds what is done with it to a graph."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, ClassVar, NoReturn
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastconv._api.inputs import as_array
from fastconv._api.tracing.constants import Constants, ConstantsOfTrace
from fastconv._api.tracing.effects import draw_uniform
from fastconv._api.tracing.sizes import Lifetime, TracedSize, pinned, symbolic, traced_size
from fastconv._core import settings
from fastconv._core.dtypes import FLOAT32, Array, DType
from fastconv._core.sizes import peeked
from fastconv._core.traced import Traced
from fastconv._graph.graph import Graph
from fastconv._graph.ops.elementwise import slowest_first
from fastconv._graph.ops.shape import concat, sliced
from fastconv._graph.passes.flow import writes_of
from fastconv._graph.values import TensorSpec, Value
from fastconv._kernels.calls.frame import Shape, map_leaves


def refuse(what: str, mend: str = "compute it outside the function, and pass the result in") -> NoReturn:
    raise TypeError(f"Network cannot record {what}; {mend}")


class Recorder(Lifetime):
    """One trace."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self.graph, self.constants, self._settings = graph, ConstantsOfTrace(constants), settings.current()
        self.changes: list[tuple[Callable[..., None], Value, list[Value | Array]]] = []

    def check(self) -> None:
        if self.is_over:
            raise TypeError("a traced array was kept beyond the trace of its Network; return it instead")
        if settings.current() != self._settings:
            refuse(
                "a change of settings",
                "pass method= or workers= to the calls, or change them around the network",
            )

    def _check_own(self, given: "Tracer") -> None:
        if given.recorder is not self:
            given.recorder.check()
            refuse("a traced array of another network", "pass it as an argument")

    def value(self, given: Any) -> Value:
        """Whatever is not traced becomes a constant, or else is read at each call."""
        if type(given) is Tracer:
            self._check_own(given)
            return given.value
        array = as_array("an operand", pinned(given))
        if (value := self.constants.value(array)) is None:
            value, self.graph.is_repeatable = Value.new(TensorSpec.dense(array.shape, array.dtype)), False
            self.graph.add_host(partial(np.copyto, src=array), value, writes=(value,))
        return value

    def sizes(self, tree: Any) -> Any:
        return symbolic(tree, self)

    def _leaf(self, given: Any) -> Any:
        if type(given) is Shape:
            return self.sizes(tuple(given))
        return Value.number(given) if type(given) is float else self.value(given)

    def call(
        self, build: Callable[..., Any], arguments: tuple[Any, ...], out: Any, options: dict[str, Any]
    ) -> Any:
        """What `Compiled.run` would give, with tracers for the results."""
        self.check()
        graph, values = self.graph, map_leaves(self._leaf, arguments)
        if out is not None:
            old = self.target(out).value.spec
            graph.out = Value.new(TensorSpec.dense(old.shape, old.dtype, slowest_first(old)))
        first = len(graph.nodes)
        try:
            own = {name: pinned(option) for name, option in options.items()}
            results = build(graph, *values, **own)
            if any(
                y.is_constant or y.memory.slot is not None
                for node in graph.nodes[first:]
                for y in writes_of(node)
            ):
                refuse("a call that changes one of its arguments")
        except BaseException:
            del graph.nodes[first:]  # the function may catch the error and go on
            raise
        finally:
            graph.out = None
        results = (results,) if isinstance(results, Value) else results
        if out is not None:
            (out.value,) = results
            return out
        tracers = tuple(Tracer(self, result) for result in results)
        return tracers[0] if len(tracers) == 1 else tracers

    def target(self, out: Any) -> "Tracer":
        """A tracer whose value may be replaced, since no other could see the change."""
        if type(out) is not Tracer:
            refuse(
                "writing traced values to a NumPy array",
                "use the result, as in y = y + x and not y += x, or fill np.zeros_like(x)",
            )
        self._check_own(out)
        if out.aliases is not None and 0 in out.aliases:
            refuse("a change to an argument or a constant", "use a new name, or change a copy")
        if out.aliases is not None and len(out.aliases) > 1:
            refuse("a change to an array that shares memory with another", "use y = y + x, or change a copy")
        return out


class Tracer(Traced, NDArrayOperatorsMixin):
    """It has a shape and a type, but no elements."""

    __slots__ = ("__weakref__", "_axis", "_value", "aliases", "recorder", "rows")
    #: By NumPy's function, or by the name of the array's method. `functions` fills it.
    rules: ClassVar[dict[object, Callable[..., Any]]] = {}

    def __init__(self, recorder: Recorder, value: Value, base: "Tracer | None" = None) -> None:
        """Eagerly, it might be a view of `base`."""
        self.recorder, self.value = recorder, value
        #: The live tracers that might share its memory, by their ids; and under 0, whoever else owns that.
        self.aliases: WeakValueDictionary[int, object] | None = None
        if base is not None:
            self.aliases = base.aliases = base.aliases or WeakValueDictionary({id(base): base})
            self.aliases[id(self)] = self

    @property
    def value(self) -> Value:
        if self.rows:
            x, axis, parts, start = self._value, self._axis, [], 0
            for at, row in sorted(self.rows.items()):
                parts += [x.sliced(axis, start, at - start), sliced(row, (*[slice(None)] * axis, None))]
                start = at + 1
            parts.append(x.sliced(axis, start, x.shape[axis] - start))
            self.value = concat(self.recorder.graph, parts, axis)
        return self._value

    @value.setter
    def value(self, value: Value) -> None:
        #: Assigned along one axis, and joined only when the whole is read. So a loop copies it just once.
        self.rows: dict[int, Value] = {}
        self._value, self._axis = value, 0

    def row(self, axis: int, at: int) -> Value:
        if axis != self._axis:
            return sliced(self.value, (*[slice(None)] * axis, at))
        return self.rows.get(at) or sliced(self._value, (*[slice(None)] * axis, at))

    def set_row(self, axis: int, at: int, row: Value) -> None:
        if axis != self._axis:
            self._value, self._axis = self.value, axis
        self.rows[at] = row

    def frozen(self) -> "Tracer":
        """The same, which must not be written to."""
        self.aliases = WeakValueDictionary({0: self.recorder, id(self): self})
        return self

    def record_call(
        self, build: Callable[..., Any], arguments: tuple[Any, ...], out: Any, options: dict[str, Any]
    ) -> Any:
        return self.recorder.call(build, arguments, out, options)

    def record_change(self, function: Callable[..., None], source: Any, *targets: Any) -> None:
        value = self.recorder.value
        self.recorder.changes.append(
            (function, value(source), [value(own) if type(own) is Tracer else own for own in targets])
        )

    def record_draw(self, rng: Any, count: int) -> Any:
        y = Value.new(TensorSpec.dense((count, *self.value.shape), FLOAT32))
        self.recorder.graph.is_repeatable = False
        self.recorder.graph.add_host(partial(draw_uniform, rng), y, writes=(y,))
        return Tracer(self.recorder, y)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(traced_size(size + 0, self.recorder) for size in self._value.shape)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return int(self._value.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {peeked(self._value.shape)}>"

    def _apply(self, key: object, name: str, *arguments: Any, **options: Any) -> Any:
        self.recorder.check()
        if key not in self.rules:
            refuse(name)
        return self.rules[key](self.recorder, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if name not in self.rules:
            refuse(f"an array's .{name}")
        return lambda *arguments, **options: self._apply(name, name, self, *arguments, **options)

    def __getitem__(self, index: Any) -> Any:
        return self._apply("getitem", "", self, index)

    def __setitem__(self, index: Any, given: Any) -> None:
        self._apply("setitem", "", self, index, given)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __array_function__(self, function: Any, types: object, arguments: Any, options: Any) -> Any:
        return self._apply(function, f"{function.__module__}.{function.__name__}", *arguments, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__":
            return self._apply("ufunc", "", ufunc, *inputs, **options)
        return self._apply((ufunc, method), f"{ufunc.__name__}.{method}", *inputs, **{"axis": 0, **options})

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        refuse(
            "turning a traced array into a NumPy array, as np.asarray, indexing a NumPy array with it "
            "and other libraries do",
            "use the array as it is, join a list of them with np.stack, pass the table that it indexes as an "
            "argument, write np.eye(n)[labels] as labels[:, None] == np.arange(n), "
            "or do that outside the function",
        )

    def __bool__(self) -> NoReturn:
        refuse("a branch on the values of an array", "use np.where, or branch outside the function")

    def __index__(self, *_: object) -> NoReturn:
        refuse(
            "reading the value of an array as a Python number", "keep it as an array, or pass a Python number"
        )

    __int__ = __float__ = __complex__ = __round__ = __contains__ = __index__


def is_weak(given: object) -> bool:
    """Whether it takes the type of the array beside it."""
    return type(given) in (bool, int, float, TracedSize)
