"""Records the launches that solvers lower to, and makes `Launches` of them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from struct import pack
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.device import misplaced
from fastconv._core.dtypes import BYTE
from fastconv._core.sizes import Formulas, fixed
from fastconv._cuda.arrays import DeviceArray, on, strided, upload, uploaded
from fastconv._cuda.foreign import BORROWED, in_owners_order
from fastconv._cuda.kernels import Launch, cupy
from fastconv._graph.graph import Graph
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._kernels.calls.launches import KernelStep, Launches
from fastconv._kernels.calls.program import Overlap, Program
from fastconv._solvers.builder import Builder, Listing, Step


class Whole(NamedTuple):
    """A number on the host that a kernel takes as an integer."""

    value: Value


#: 64 bits of a kernel's arguments. A value stands for its address, or if it is one number on the host for
#: that as a float. Other values on the host must be few, and are uploaded in C order.
Word = int | float | Value | Whole
#: The slot of an input on the host, and what makes a word of it.
_Reader = tuple[int, Callable[[Any], Any]]


class _Kernel(NamedTuple):
    """It stands in a step's `host`, and is never called."""

    launch: Launch
    words: Sequence[Word]


class DeviceProgram(Program):
    launches: Launches


class LaunchBuilder(Builder):
    """Its steps are kernels, and `host` steps, which queue their own work or wait for the device."""

    def probe(self, size: int) -> None:
        with on(self.ordinal):
            cupy().cuda.alloc(size)

    @cached_property
    def ordinal(self) -> int:
        return next(value.spec.device for value in self.graph.inputs if value.spec.device is not None)

    def launch(self, launch: Launch, *words: Word, elementwise: Sequence[Value] = ()) -> None:
        kernel: Any = _Kernel(launch, [self._resident(word) for word in words])
        values = [word for word in kernel.words if isinstance(word, Value)]
        self._add(Step(None, kernel, values, elementwise))

    def _resident(self, word: Word) -> Word:
        """What is constant is settled now."""
        if isinstance(word, Whole):
            return int(word.value.array) if word.value.is_constant else word
        if not isinstance(word, Value):
            return word if type(word) is float else int(word)
        if not word.is_constant or word.spec.device is not None:
            return word
        return self._uploaded(word) if word.shape else float(word.array)

    def _add(self, step: Step) -> None:
        if step.kernel is not None:
            raise misplaced("an argument")
        super()._add(step)

    def new(self, shape: Sequence[int], dtype: Any) -> Value:
        """An uninitialised array on the device."""
        return Value.new(TensorSpec.dense(shape, np.dtype(dtype), device=self.ordinal))

    def temporary(self, size: int) -> Value:
        return self.new((size,), BYTE)

    def zeros(self, size: int, dtype: Any) -> Value:
        value = self.new((size,), dtype)
        self.clear(value)
        return value

    def clear(self, value: Value) -> None:
        self.host(_clear, value)

    def reading(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """`value` if it is dense in that order of its dimensions, which by default is C's; or else a copy."""
        if value.is_constant and value.spec.device is None:
            value = self._uploaded(value)
        if is_dense(value.spec, order):
            return value
        copy = Value.new(TensorSpec.dense(value.shape, value.dtype, order, self.ordinal))
        self.host(_copy, copy, value)
        return copy

    @contextmanager
    def writing(self, value: Value, order: Sequence[int] | None = None) -> Iterator[Value]:
        """As `reading`. A temporary is copied to `value` after the block's steps."""
        if is_dense(value.spec, order):
            yield value
        else:
            temporary = Value.new(TensorSpec.dense(value.shape, value.dtype, order, self.ordinal))
            yield temporary
            self.host(_copy, value, temporary)

    def packed(
        self, key: Hashable, sources: Sequence[Value], size: int, fill: Callable[[Any, Value], None]
    ) -> Value:
        if not all(source.is_constant for source in sources):
            return super().packed(key, sources, size, fill)

        def make() -> DeviceArray:
            array, once = (
                cupy().empty(size, BYTE),
                LaunchBuilder(Graph(Formulas(()), (), None), self.machine, False),
            )
            once.ordinal = self.ordinal
            fill(once, self._constant(array))
            once.finish()()
            return array

        return self._kept(sources[0], (key, *(source.identity for source in sources)), make)

    def _uploaded(self, value: Value) -> Value:
        return self._kept(value, value.identity, lambda: upload(np.array(value.array, order="C")))

    def _kept(self, source: Value, key: Hashable, make: Callable[[], DeviceArray]) -> Value:
        """What is made of a constant. All programs on this device share it."""
        array = source.memory.derived.get((key, self.ordinal))
        if array is None:
            with on(self.ordinal):
                array = make()
                cupy().cuda.get_current_stream().synchronize()  # calls on other streams read it too
            source.memory.derived[key, self.ordinal] = array
        return self._constant(array)

    def _constant(self, array: DeviceArray) -> Value:
        spec = TensorSpec(array.shape, array.strides, array.dtype, device=self.ordinal)
        return Value(spec, Memory(constant=array))

    def finish(self) -> DeviceProgram:
        inputs = self.graph.inputs
        results = [value for value in self.graph.results if value.memory.slot is None]
        used = [*results, *(arg for _, _, arg in self._uses())]
        fresh = list(dict.fromkeys(v.memory for v in used if v.memory.slot is None and not v.is_constant))
        slots = [slot for slot, value in enumerate(inputs) if value.spec.device is not None]
        addresses = [*(inputs[slot].memory for slot in slots), *fresh]
        readers: list[_Reader] = []
        steps: list[KernelStep | Callable[..., object]] = []
        with on(self.ordinal):
            for step in self.steps:
                host: Any = step.host
                if isinstance(host, _Kernel):
                    launch, arguments = host.launch, _arguments(host.words, addresses, readers)
                    steps.append(KernelStep(launch.compiled(self.ordinal), *launch[2:], *arguments))
                else:
                    steps.append(partial(_on_host, host, [_finder(inputs, fresh, arg) for arg in step.args]))
        launches = Launches(
            cupy(),
            self.ordinal,
            slots=slots,
            sizes=[int(memory.size) for memory in fresh],
            readers=readers,
            steps=steps,
            results=[(fixed(value.shape), value.dtype, fixed(value.spec.strides)) for value in results],
            kept=[value.memory.constant for value in used],
            borrowed=BORROWED,
            guard=partial(in_owners_order, self.ordinal),
        )
        overlaps = [
            Overlap.ALWAYS if value.spec.device is None else rule
            for value, rule in zip(inputs, self._overlaps(), strict=True)
        ]
        program = DeviceProgram(Listing(self.graph.formulas, overlaps, launch=launches.run))
        program.launches = launches
        return program


def _arguments(words: Sequence[Word], addresses: list[Memory], readers: list[_Reader]) -> tuple[bytes, bytes]:
    """As `KernelStep` takes them. What a call must read on the host is added to `readers`."""
    known, places = [], []
    for i, word in enumerate(words):
        value: Any = word.value if isinstance(word, Whole) else word
        if isinstance(value, Value) and not value.is_constant:
            assert value.offset == 0
            if value.spec.device is not None:
                places += [i, addresses.index(value.memory)]
            else:
                assert value.memory.slot is not None
                places += [i, len(addresses) + len(readers)]
                number = float if word is value else int
                readers.append(
                    (value.memory.slot, partial(_upload, fixed(value.spec)) if value.shape else number)
                )
            known.append(bytes(8))
        else:
            constant: Any = value.memory.constant if isinstance(value, Value) else None
            known.append(
                pack("d" if type(value) is float else "q", value if constant is None else constant.data.ptr)
            )
    return b"".join(known), pack(f"{len(places)}q", *places)


def _upload(spec: TensorSpec, given: Any) -> DeviceArray:
    return uploaded(given if np.shape(given) == spec.shape else strided(given, spec))


def _finder(inputs: Sequence[Value], fresh: list[Memory], value: Value) -> Callable[..., Any]:
    """What gives a host step its array, from a call's inputs and allocations."""
    spec, slot = fixed(value.spec), value.memory.slot
    assert value.offset == 0
    if value.is_constant:
        return lambda *_: value.array
    if slot is None:
        place = fresh.index(value.memory)
        return lambda _, memories: cupy().ndarray(spec.shape, spec.dtype, memories[place], spec.strides)
    if value is inputs[slot] or value.spec == inputs[slot].spec:
        return lambda given, _: given[slot]
    return lambda given, _: strided(given[slot], spec)


def _on_host(function: Callable[..., object], finders: Sequence[Callable[..., Any]], *call: Any) -> None:
    function(*[find(*call) for find in finders])


def is_dense(spec: TensorSpec, order: Sequence[int] | None) -> bool:
    dense = TensorSpec.dense(spec.shape, spec.dtype, order).strides
    strides = zip(spec.shape, spec.strides, dense, strict=True)
    return spec.is_empty or all(n == 1 or a == b for n, a, b in strides)


def _clear(array: DeviceArray) -> None:
    array.fill(0)


def _copy(target: DeviceArray, source: DeviceArray) -> None:
    target[...] = source
