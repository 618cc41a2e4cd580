"""Tensors as a graph knows them: described, and placed in some memory, but without elements."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import count
from math import prod
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from fastconv._core.device import misplaced
from fastconv._core.dtypes import Array, DType
from fastconv._core.problem import AXES
from fastconv._core.quantized import QuantizedOperand
from fastconv._core.sizes import fixed
from fastconv._kernels.calls.program import view_at

_SERIALS = count()


class TensorSpec(NamedTuple):
    """Its sizes and strides may be `_core.sizes.Size`s. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    aligned: bool = True  #: to its elements; on a device, to `DEVICE_ALIGNMENT`
    writeable: bool = True
    device: int | None = None  #: the ordinal of a CUDA device

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None, device: int | None = None
    ) -> "TensorSpec":
        """`order` lists the dimensions from the slowest in memory to the fastest; the default is C order."""
        strides, span = [0] * len(shape), dtype.itemsize
        for dimension in reversed(range(len(shape)) if order is None else order):
            strides[dimension] = span
            span *= shape[dimension] or 1
        if span >= 1 << 62:
            raise MemoryError(f"cannot allocate an array of shape {tuple(shape)} and type {dtype}")
        return cls(tuple(shape), tuple(strides), dtype, device=device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_c_contiguous(self) -> bool:
        dense = TensorSpec.dense(self.shape, self.dtype).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    def check_out(self, shape: tuple[int, ...]) -> None:
        """Raise unless a result of this shape can be written to it."""
        if self.shape != shape:
            raise ValueError(f"out has shape {self.shape} but the result has shape {shape}")
        if not self.writeable:
            raise ValueError("out is read-only; pass a writeable array, or leave it out")
        if self.overlaps_itself:
            raise ValueError(f"out has elements that share memory (strides {self.strides}); pass a copy")

    @property
    def overlaps_itself(self) -> bool:
        span = self.dtype.itemsize
        moving = [
            (abs(stride), size) for stride, size in zip(self.strides, self.shape, strict=True) if size > 1
        ]
        for stride, size in [] if self.is_empty else sorted(moving):
            if stride < span:
                return True
            span += stride * (size - 1)
        return False


class Memory:
    """What values are views of: the input in a `slot`, a `constant`, or else `size` bytes that steps fill."""

    #: Where it lies in its slot, if that is a tape.
    start = 0

    def __init__(self, size: int = 0, slot: int | None = None, constant: Array | None = None) -> None:
        self.size, self.slot, self.constant = size, slot, constant

    @cached_property
    def serial(self) -> int:
        """Unlike `id`, never that of an earlier memory."""
        return next(_SERIALS)

    @cached_property
    def folded(self) -> dict[Hashable, tuple["Value", ...]]:
        """What passes have made of a constant, such as weights with a batch norm folded in."""
        return {}

    @cached_property
    def derived(self) -> WeakValueDictionary[Hashable, Array]:
        """What has been made of a constant, such as packed weights, for as long as a program uses it."""
        return WeakValueDictionary()

    @cached_property
    def verdicts(self) -> dict[Hashable, bool]:
        """What solvers have found of a constant."""
        return {}

    @cached_property
    def converted(self) -> dict[Hashable, "Value"]:
        """Constants that stand for this one in a graph, such as the real values of quantized weights."""
        return {}


class Value:
    """A tensor that starts `offset` bytes into a memory."""

    __slots__ = ("memory", "offset", "spec")

    def __init__(self, spec: TensorSpec, memory: Memory, offset: int = 0) -> None:
        self.spec, self.memory, self.offset = spec, memory, offset

    @classmethod
    def new(cls, spec: TensorSpec) -> "Value":
        """Uninitialised, and dense. It lies in the arena, unless it is a result."""
        return cls(spec, Memory(prod(spec.shape) * spec.dtype.itemsize))

    @classmethod
    def of(cls, array: Array) -> "Value":
        """A constant. Programs keep the array, and take it never to change."""
        spec = TensorSpec(array.shape, array.strides, array.dtype, array.flags.aligned, False)
        return cls(spec, Memory(constant=array))

    @classmethod
    def number(cls, number: float) -> "Value":
        return cls.of(np.array(number, np.float64))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def is_constant(self) -> bool:
        return self.memory.constant is not None

    @property
    def array(self) -> Array:
        """A view of a constant's elements."""
        base = self.memory.constant
        assert base is not None
        if not self.offset and (base.shape, base.strides, base.dtype) == self.spec[:3]:
            return base
        start = base.__array_interface__["data"][0] + self.offset
        return view_at(start, *fixed(self.spec[:3]), base)

    @property
    def identity(self) -> Hashable:
        """Equal for constants that are the same view of one array."""
        return self.memory.serial, self.offset, self.spec

    def view(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0, dtype: DType | None = None
    ) -> "Value":
        spec = self.spec._replace(
            shape=tuple(shape), strides=tuple(strides), dtype=self.dtype if dtype is None else dtype
        )
        return Value(spec, self.memory, self.offset + offset)

    def after(self, offset: int) -> "Value":
        """For a kernel that takes only an address: so many bytes further on."""
        return Value(self.spec, self.memory, self.offset + offset)

    def sliced(self, dimension: int, start: int, count: int) -> "Value":
        shape, strides = self.shape, self.spec.strides
        return self.view(
            (*shape[:dimension], count, *shape[dimension + 1 :]), strides, start * strides[dimension]
        )

    def broadcast_to(self, shape: Sequence[int]) -> "Value":
        own = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.spec.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - len(own)) + own)

    def placed(self, dimensions: Sequence[int], ndim: int) -> "Value":
        """With its dimensions as these, of so many. The others have size 1."""
        shape, strides = [1] * ndim, [0] * ndim
        for i, size, stride in zip(dimensions, self.shape, self.spec.strides, strict=True):
            shape[i], strides[i] = size, stride
        return self.view(shape, strides)

    def on_axes(self, axes: bytes) -> "Value":
        """With the five axes of kernels. The dimensions are the last of `axes`; those of size 1 broadcast."""
        shape, strides = [1] * AXES, [0] * AXES
        for axis, size, stride in zip(axes[::-1], self.shape[::-1], self.spec.strides[::-1], strict=False):
            if size != 1:
                shape[axis], strides[axis] = size, stride
        return self.view(shape, strides)


MaybeQuantized = Value | QuantizedOperand[Value]


def _elements(operand: MaybeQuantized) -> Value:
    return operand if isinstance(operand, Value) else operand.values


def check_on_host(name: str, operand: MaybeQuantized) -> None:
    if _elements(operand).spec.device is not None:
        raise misplaced(name)


def check_together(first: MaybeQuantized, others: dict[str, MaybeQuantized | None]) -> None:
    """Raise unless the named values are where the call's `first` array is. Constants go where it is."""
    first = _elements(first)
    ordinal = first.spec.device
    for name, given in others.items():
        value = given and _elements(given)
        if value is None or value.is_constant or value.spec.device == ordinal:
            continue
        if ordinal is None:
            raise misplaced(name)
        if value.spec.device is None:
            raise TypeError(
                f"{name} is on the host, but other arrays of this call are on a CUDA device; "
                "move it there with cupy.asarray"
            )
        if not (value.spec.is_empty or first.spec.is_empty):
            raise ValueError(
                f"{name} is on CUDA device {value.spec.device}, but the call's first array is on "
                f"device {ordinal}; move them all to one device"
            )
