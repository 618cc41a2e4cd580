"""Collects the steps that solvers lower to, and makes a `Program` of them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from fastconv import _kernels
from fastconv._core.dtypes import BYTE, Array, DType
from fastconv._core.machine import Machine
from fastconv._core.sizes import Formulas
from fastconv._graph.graph import Graph
from fastconv._graph.trace import graph_of
from fastconv._graph.values import Memory, TensorSpec, Value
from fastconv._kernels.calls.cache import Compiled
from fastconv._kernels.calls.frame import Leaf, map_leaves
from fastconv._kernels.calls.program import Overlap, Program, Source
from fastconv._kernels.runtime.arrays import aligned_bytes
from fastconv._kernels.runtime.kernel import Kernel
from fastconv._solvers import arena


class Binding(NamedTuple):
    """A value's place: `offset` bytes into a slot or a `Source`."""

    source: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    aligned: bool
    size: int  #: of its memory
    constant: Array | None


class Step(NamedTuple):
    """`Builder.step` says what the fields mean. A host step has a function in place of a kernel."""

    kernel: Kernel | None
    host: Callable[..., object] | None
    args: Sequence[Any]  #: values until the program is made, and then bindings
    elementwise: Sequence[Value]
    tasks: int = 1
    rounds: int = 1
    workers: int = 1
    scratch_bytes: int = 0
    flush_denormals: bool = False
    flag: int = -1  #: the arg that says whether it runs
    wanted: bool = True


class Listing(NamedTuple):
    """What a `Program` is made from."""

    formulas: Formulas
    overlaps: Sequence[Overlap]  #: of each input
    steps: Sequence[Step] = ()
    results: Sequence[Binding] = ()
    temporaries: Sequence[arena.Temporary] = ()
    arena_bytes: int = 0
    threads: int = 1
    #: On a device: what runs in place of the steps. It takes the inputs, and returns the results.
    launch: Callable[..., object] | None = None


class Builder:
    """`machine` has the threads that the node being lowered may use."""

    def __init__(self, graph: Graph, machine: Machine, flush_denormals: bool) -> None:
        self.graph, self.machine, self.flush_denormals = graph, machine, flush_denormals
        self.steps: list[Step] = []
        self._threads = 1
        self._condition: tuple[Value, bool] | None = None
        self._packs: dict[Hashable, Value] | None = None

    @classmethod
    def alone(cls, machine: Machine, flush_denormals: bool) -> "Builder":
        """Of a program that has no inputs."""
        return cls(Graph.empty(), machine, flush_denormals)

    def module(self, name: str, dtype: str) -> ModuleType:
        """A kernel module such as ``"conv/dense"``, for this instruction set and a type or dot product."""
        return _kernels.load(name, self.machine.isa, dtype)

    def step(
        self,
        kernel: Kernel,
        args: Sequence[Value | None],
        tasks: int = 1,
        *,
        workers: int = 1,
        scratch_bytes: int = 0,
        rounds: int = 1,
        elementwise: Sequence[Value] = (),
        flush_denormals: bool = False,
    ) -> None:
        """Run `tasks` on up to `workers` threads, each with its scratch; and that `rounds` times in turn.

        An arg's dimensions are the first axes of its `Tensor`. Of those that are `elementwise`, a task reads
        only the elements that it then writes in the result, so they may be ``out`` itself.
        """
        if workers > 1:
            self._threads = max(self._threads, self.machine.threads, workers)
        flush = flush_denormals or self.flush_denormals
        self._add(Step(kernel, None, args, elementwise, tasks, rounds, workers, scratch_bytes, flush))

    def host(
        self, function: Callable[..., object], *arguments: object, elementwise: Sequence[Value] = ()
    ) -> None:
        """Leave the parallel region, and call `function` with a view for each value in `arguments`."""
        values: list[Value] = []
        skeleton = map_leaves(lambda value: values.append(value) or ..., arguments)  # type: ignore[func-returns-value]

        def call(*arrays: Array) -> None:
            remaining = iter(arrays)
            function(*map_leaves(lambda _: next(remaining), skeleton))

        self._add(Step(None, call, values, elementwise))

    def _add(self, step: Step) -> None:
        if self._condition is not None:
            flag, wanted = self._condition
            step = step._replace(args=[*step.args, flag], flag=len(step.args), wanted=wanted)
        self.steps.append(step)

    @contextmanager
    def when(self, flag: Value, wanted: bool = True) -> Iterator[None]:
        """The block's steps run only if an int32, which an earlier step has set, is nonzero; or else zero."""
        assert self._condition is None
        self._condition = flag, wanted
        yield
        self._condition = None

    def temporary(self, size: int) -> Value:
        """Uninitialised bytes that start on a cache line. A vector may be read past their end."""
        return Value.new(TensorSpec.dense((size,), BYTE))

    def packed(
        self, key: Hashable, sources: Sequence[Value], size: int, fill: Callable[["Builder", Value], None]
    ) -> Value:
        """`size` bytes that ``fill(builder, bytes)`` makes from `sources`.

        If those are all constants, its steps run now, and the programs that ask with the same `key` share the
        result. Otherwise they run in every call.
        """
        if not all(source.is_constant for source in sources):
            packs, key = ({}, None) if self._packs is None else (self._packs, (key, *sources))
            if key not in packs:
                packs[key] = self.temporary(size)
                fill(self, packs[key])
            return packs[key]
        kept = sources[0].memory.derived
        key = (key, self.machine.isa, self.flush_denormals, *(source.identity for source in sources))
        array = kept.get(key)
        if array is None:
            array, once = aligned_bytes(size), Builder.alone(self.machine, self.flush_denormals)
            fill(once, Value.of(array))
            once.finish()()
            kept[key] = array
        return Value.of(array)

    @contextmanager
    def sharing_packs(self) -> Iterator[None]:
        """Within the block, what is not a constant is packed only once too. So it must not change."""
        self._packs = {}
        yield
        self._packs = None

    def nested(self, lower: Callable[..., None]) -> Compiled:
        """For host steps: a function whose programs ``lower(builder, *arguments, out, **options)`` makes."""
        # It must not hold `self`, whose steps hold it: the packs would wait for the garbage collector.
        kind, machine, flush_denormals = type(self), self.machine, self.flush_denormals

        def compile(
            given: tuple[object, ...],
            out: object,
            options: dict[str, object],
            leaves: list[Leaf],
            sizes: list[int],
        ) -> Program:
            graph, traced = graph_of(given, out is not None, leaves, sizes)
            builder = kind(graph, machine, flush_denormals)
            lower(builder, *traced, graph.out, **options)
            return builder.finish()

        return Compiled(compile, 32)

    def probe(self, size: int) -> None:
        """Raise `MemoryError` unless a result of so many bytes can be allocated."""
        aligned_bytes(size)

    def _uses(self) -> Iterator[tuple[int, Step, Value]]:
        return ((i, step, arg) for i, step in enumerate(self.steps) for arg in step.args if arg is not None)

    def _overlaps(self) -> list[Overlap]:
        """An input may overlap ``out`` if it is not read once that is written."""
        rules, out = [Overlap.ALWAYS] * len(self.graph.inputs), self.graph.out
        uses = list(self._uses()) if out else []
        written = min((i for i, _, arg in uses if out and arg.memory is out.memory), default=len(self.steps))
        for i, step, arg in uses:
            if i >= written and (slot := arg.memory.slot) is not None:
                in_place = i == written and any(arg is value for value in step.elementwise)
                rules[slot] = min(rules[slot], Overlap.IF_SAME if in_place else Overlap.NEVER)
        return rules

    def finish(self) -> Program:
        graph = self.graph
        results = [value for value in graph.results if value.memory.slot is None]
        slots = {value.memory: len(graph.inputs) + i for i, value in enumerate(results)}
        lifetimes: dict[Memory, tuple[int, int]] = {}
        for i, _, arg in self._uses():
            if arg.memory.slot is None and not arg.is_constant and arg.memory not in slots:
                lifetimes[arg.memory] = lifetimes.get(arg.memory, (i, i))[0], i
        temporaries, arena_bytes = arena.place(lifetimes)

        def bound(value: Value) -> Binding:
            memory, spec, offset = value.memory, value.spec, value.offset + value.memory.start
            source = slots.get(memory, Source.CONSTANT if memory.slot is None else memory.slot)
            if memory in temporaries:
                source, offset = Source.ARENA, offset + temporaries[memory].offset
            return Binding(source, offset, *spec[:4], memory.size, memory.constant)

        steps = [step._replace(args=[arg and bound(arg) for arg in step.args]) for step in self.steps]
        places = (list(map(bound, results)), list(temporaries.values()), arena_bytes)
        return Program(Listing(graph.formulas, self._overlaps(), steps, *places, self._threads))
