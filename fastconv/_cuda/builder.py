"""Records the launches that solvers lower to. Its program queues them on the current stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import call, itemgetter
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.device import misplaced
from fastconv._core.dtypes import BYTE
from fastconv._core.sizes import fixed
from fastconv._cuda.arrays import DeviceArray, allocator, on, strided, upload
from fastconv._cuda.kernels import BoundKernel, Launch, cupy
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._kernels.calls.program import Overlap, Program
from fastconv._solvers.builder import Builder, Listing, Step

_Picker = Callable[[list[Any]], Any]


class _Launches(NamedTuple):
    """A call numbers its arrays: the inputs, the `constants`, those that it allocates, and `views`."""

    ordinal: int
    constants: Sequence[Any]
    allocators: Sequence[Callable[[], DeviceArray]]
    views: Sequence[tuple[int, TensorSpec]]
    steps: Sequence[tuple[Callable[..., object], _Picker]]
    results: _Picker

    def run(self, *inputs: Any) -> Any:
        ordinal, constants, allocators, views, steps, results = self
        if cupy().cuda.runtime.getDevice() != ordinal:
            with on(ordinal):
                return self.run(*inputs)
        # CuPy's pool hands a temporary out again only on this stream, and so only after its last kernel.
        arrays = [*inputs, *constants, *map(call, allocators)]
        for i, spec in views:
            arrays.append(strided(arrays[i], spec))
        for function, arguments in steps:
            function(*arguments(arrays))
        return results(arrays)


def _picker(numbers: Sequence[int]) -> _Picker:
    """Unlike `itemgetter`, it gives a sequence of any length."""
    return itemgetter(*numbers) if len(numbers) > 1 else lambda arrays: [arrays[i] for i in numbers]


class LaunchBuilder(Builder):
    """Every step is a `host` step, which gets CuPy's arrays for values on the device, and else NumPy's."""

    def probe(self, size: int) -> None:
        with on(self.ordinal):
            cupy().empty(size, BYTE)

    @property
    def ordinal(self) -> int:
        return next(value.spec.device for value in self.graph.inputs if value.spec.device is not None)

    def kernel(self, launch: Launch) -> BoundKernel:
        with on(self.ordinal):
            return launch.bound(self.ordinal)

    def launch(
        self, function: Callable[..., object], *values: Value, elementwise: Sequence[Value] = ()
    ) -> None:
        """`host`, for a function of values alone."""
        self._add(Step(None, function, values, elementwise))

    def _add(self, step: Step) -> None:
        if step.kernel is not None:
            raise misplaced("an argument")
        super()._add(step)

    def new(self, shape: Sequence[int], dtype: Any) -> Value:
        """An uninitialised array on the device."""
        return Value.new(TensorSpec.dense(shape, np.dtype(dtype), device=self.ordinal))

    def zeros(self, size: int, dtype: Any) -> Value:
        value = self.new((size,), dtype)
        self.clear(value)
        return value

    def clear(self, value: Value) -> None:
        self.launch(_clear, value)

    def reading(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """`value` if it is dense in that order of its dimensions, which by default is C's; or else a copy."""
        if value.is_constant and value.spec.device is None:
            value = self._uploaded(value)
        if is_dense(value.spec, order):
            return value
        copy = Value.new(TensorSpec.dense(value.shape, value.dtype, order, self.ordinal))
        self.launch(_copy, copy, value)
        return copy

    @contextmanager
    def writing(self, value: Value, order: Sequence[int] | None = None) -> Iterator[Value]:
        """As `reading`. A temporary is copied to `value` after the block's steps."""
        if is_dense(value.spec, order):
            yield value
        else:
            temporary = Value.new(TensorSpec.dense(value.shape, value.dtype, order, self.ordinal))
            yield temporary
            self.launch(_copy, value, temporary)

    def _uploaded(self, value: Value) -> Value:
        """All programs on this device share the copy."""
        kept, key = value.memory.derived, (value.identity, self.ordinal)
        array = kept.get(key)
        if array is None:
            with on(self.ordinal):
                array = upload(np.array(value.array, order="C"))
                cupy().cuda.get_current_stream().synchronize()  # calls on other streams read it too
            kept[key] = array
        spec = TensorSpec(array.shape, array.strides, array.dtype, device=self.ordinal)
        return Value(spec, Memory(constant=array))

    def finish(self) -> Program:
        inputs = self.graph.inputs
        results = [value for value in self.graph.results if value.memory.slot is None]
        used = [*results, *(arg for _, _, arg in self._uses())]
        firsts = {value.memory: value for value in reversed(used) if value.memory.slot is None}
        constants = [value for value in firsts.values() if value.is_constant]
        fresh = [value for value in firsts.values() if not value.is_constant]  # a step writes all of it first
        wholes = [*inputs, *constants, *fresh]
        numbers = {value.memory: i for i, value in enumerate(wholes)}
        views: list[tuple[int, TensorSpec]] = []

        def number(value: Value) -> int:
            whole = wholes[numbers[value.memory]]
            assert (value.offset, value.dtype) == (0, whole.dtype)
            if value is whole or value.spec == whole.spec:
                return numbers[value.memory]
            views.append((numbers[value.memory], fixed(value.spec)))
            return len(wholes) + len(views) - 1

        launches = _Launches(
            self.ordinal,
            [value.memory.constant for value in constants],
            [allocator(fixed(value.spec)) for value in fresh],
            views,
            [(step.host, _picker(list(map(number, step.args)))) for step in self.steps if step.host],
            itemgetter(*map(number, results)) if results else _picker(()),
        )
        overlaps = [
            Overlap.ALWAYS if value.spec.device is None else rule
            for value, rule in zip(inputs, self._overlaps(), strict=True)
        ]
        return Program(Listing(self.graph.formulas, overlaps, launch=launches.run))


def is_dense(spec: TensorSpec, order: Sequence[int] | None) -> bool:
    dense = TensorSpec.dense(spec.shape, spec.dtype, order).strides
    strides = zip(spec.shape, spec.strides, dense, strict=True)
    return spec.is_empty or all(n == 1 or a == b for n, a, b in strides)


def _clear(array: DeviceArray) -> None:
    array.fill(0)


def _copy(target: DeviceArray, source: DeviceArray) -> None:
    target[...] = source
