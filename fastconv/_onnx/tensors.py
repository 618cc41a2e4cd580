"""The three forms of a tensor while a program is built, and what operators do with them.

An array is a constant. A `Symbolic` holds a few integers that follow the sizes of the inputs. Neither costs a
step. A `Value` is computed by the program, or is a large constant.
"""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, cast

import numpy as np

from fastconv._core.dtypes import BOOL, FLOAT32, INT64, Array, DType
from fastconv._core.sizes import Size, peek
from fastconv._graph.graph import Graph
from fastconv._graph.ops import elementwise, shape
from fastconv._graph.values import TensorSpec, Value
from fastconv._onnx.files import PLAIN
from fastconv._onnx.nodes import Node

#: The most elements of a `Symbolic`, and of a constant that is an array while a program is built.
SMALL = 64
#: The types of a `Symbolic`, with the range in which they hold every integer.
SYMBOLIC_RANGES: dict[DType, int] = {
    INT64: 1 << 61, np.dtype(np.int32): 1 << 31, np.dtype(np.float32): 1 << 24, np.dtype(np.float64): 1 << 53
}  # fmt: skip
#: Of a tensor whose elements an operator must know.
_MOST_KNOWN = 1 << 16
_MOST_SHARED, _MOST_SHARED_BYTES = 1 << 16, 1024

#: An array, a `Symbolic` or a `Value`. Between programs it may also be a list, or None for an empty optional.
Tensor = Any
Spec = tuple[Sequence[int], DType]


class Symbolic:
    __slots__ = ("dtype", "items", "shape")

    def __init__(self, items: Array, dtype: DType) -> None:
        self.items, self.dtype, self.shape = items, dtype, items.shape


class NeedsData(Exception):
    """An operator must know a tensor's elements, which only a run of the program so far can give."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor


class NeedsArrays(Exception):
    """An operator cannot be part of a program. It runs between two, on arrays."""


def symbolic(items: Sequence[int], sizes: Sequence[int], dtype: DType = INT64) -> Tensor:
    """A tensor of ints and sizes. It is an array if none of them can vary."""
    if any(type(item) is Size for item in items):
        items = [item + 0 for item in items]  # a pinned size becomes an int
        limit = SYMBOLIC_RANGES.get(dtype, 0)
        varying = [item for item in items if type(item) is Size]
        if varying and all(-limit <= item < limit for item in (varying if dtype == INT64 else items)):
            cells = np.empty(len(items), object)
            cells[:] = items
            return Symbolic(cells.reshape(sizes), dtype)
    wrapped = [(int(item) + (1 << 63)) % (1 << 64) - (1 << 63) for item in items]
    return np.array(wrapped, INT64).astype(dtype, copy=False).reshape(sizes)


def whole_numbers(tensor: Tensor) -> Array | None:
    """The elements as Python's ints and sizes, if they are few, known and whole."""
    if type(tensor) is Symbolic:
        return tensor.items
    if type(tensor) is not np.ndarray or tensor.size > SMALL or tensor.dtype not in (*SYMBOLIC_RANGES, BOOL):
        return None
    if tensor.dtype.kind == "f" and not ((abs(tensor) < 1 << 53) & (tensor == np.floor(tensor))).all():
        return None
    return tensor.astype(INT64).astype(object)


def is_constant(tensor: Tensor) -> bool:
    return type(tensor) is np.ndarray or (type(tensor) is Value and tensor.is_constant)


def are_fixed(sizes: Sequence[Any]) -> bool:
    return not any(type(size) is Size and type(size + 0) is Size for size in sizes)


def rearranged(tensor: Tensor, function: Callable[[Array], Any]) -> Tensor:
    """A function that only moves elements, applied to an array or a `Symbolic`."""
    if type(tensor) is not Symbolic:
        return np.asarray(function(tensor), tensor.dtype)
    items = np.asarray(function(tensor.items), object)
    return symbolic(items.ravel().tolist(), items.shape, tensor.dtype)


def transposed(x: Tensor, axes: Sequence[int]) -> Tensor:
    return shape.transpose(x, axes) if type(x) is Value else rearranged(x, lambda a: a.transpose(axes))


class Context:
    """What a translator gets besides its node's inputs and attributes.

    NumPy may work on `budget` bytes of constants. `run_body` is given only between programs, where all is
    arrays. `shared` keeps the values of small constants, so that they are the same in all programs.
    """

    node: Node

    def __init__(
        self,
        graph: Graph,
        workers: object,
        budget: float,
        shared: dict[Hashable, Value],
        run_body: Callable[..., list[Tensor]] | None = None,
    ) -> None:
        self.graph, self.workers, self.budget, self.run_body = graph, workers, budget, run_body
        self._shared = shared

    def value(self, tensor: Tensor) -> Value:
        if type(tensor) is Value:
            return tensor
        if type(tensor) is Symbolic:
            cells = [
                shape.arange(self.graph, item, 1)
                if type(item) is Size
                else self.value(np.array([item], INT64))
                for item in tensor.items.flat
            ]
            whole = cells[0] if len(cells) == 1 else shape.concat(self.graph, cells, 0, self.workers)
            whole = elementwise.cast(self.graph, whole, tensor.dtype, self.workers)
            return shape.reshape(self.graph, whole, tensor.shape)
        if type(tensor) is not np.ndarray or tensor.dtype not in PLAIN:
            raise TypeError(f"it cannot take {getattr(tensor, 'dtype', 'a sequence or an empty optional')}")
        if tensor.nbytes > _MOST_SHARED_BYTES or len(self._shared) >= _MOST_SHARED:
            return Value.of(tensor)
        key = tensor.dtype, tensor.shape, tensor.tobytes()
        return self._shared.get(key) or self._shared.setdefault(key, Value.of(tensor.copy()))

    def optional(self, tensor: Tensor | None) -> Value | None:
        return None if tensor is None else self.value(tensor)

    def array(self, tensor: Tensor) -> Array:
        """The elements. The program then serves only these."""
        if type(tensor) is Symbolic:
            return np.array([int(item) for item in tensor.items.flat], tensor.dtype).reshape(tensor.shape)
        tensor = tensor if type(tensor) is Value else np.asarray(tensor)
        if prod(map(peek, tensor.shape)) > _MOST_KNOWN:
            raise ValueError(f"it needs a few numbers, got shape {tensor.shape}")
        if type(tensor) is np.ndarray:
            return tensor
        if tensor.is_constant:
            return cast(Array, tensor.array)
        if tensor.spec.is_empty:
            return np.empty([int(size) for size in tensor.shape], tensor.dtype)
        raise NeedsData(tensor)

    def sizes(self, given: Tensor | Sequence[int]) -> list[int]:
        """The elements of a tensor or of an attribute. They may be symbolic."""
        if type(given) is Symbolic:
            return list(given.items.flat)
        array = self.array(given)
        if array.dtype.kind not in "iu" and array.size:
            raise ValueError(f"it needs integers, got {array.dtype}")
        return list(array.ravel().tolist())

    def ints(self, given: Tensor | Sequence[int]) -> list[int]:
        return [int(size) for size in self.sizes(given)]

    def axes(self, given: Tensor | Sequence[int], ndim: int) -> list[int]:
        axes = [shape.axis_of(axis, ndim) for axis in self.ints(given)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axes {axes} name a dimension twice")
        return axes

    def folds(self, inputs: Sequence[Tensor], *results: Spec) -> bool:
        """Whether NumPy is to compute these results now. If so, they are charged to the budget."""
        arrays = [tensor for tensor in inputs if tensor is not None]
        if any(type(a) is not np.ndarray for a in arrays) or not all(
            are_fixed(sizes) for sizes, _ in results
        ):
            return False
        cost = max(
            [
                sum(prod(map(peek, sizes)) * dtype.itemsize for sizes, dtype in results),
                *(a.nbytes for a in arrays),
            ]
        )
        if cost > self.budget:
            return False
        self.budget -= cost * (cost > _MOST_SHARED_BYTES)
        return True

    def host(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], *results: Spec, folds: bool = True
    ) -> Any:
        """NumPy's ``function(*inputs)``, which gives one array or a tuple. It must hold no symbolic size."""

        def computed(arrays: Sequence[Array]) -> Any:
            with np.errstate(all="ignore"):
                found = function(*arrays)
            return found if type(found) is tuple else (found,)

        if (folds or self.run_body) and self.folds(inputs, *results):
            made = [np.asarray(a, dtype) for a, (_, dtype) in zip(computed(inputs), results, strict=False)]
            return made[0] if len(results) == 1 else made
        if not PLAIN.issuperset([dtype for _, dtype in results] + [a.dtype for a in inputs if a is not None]):
            raise NeedsArrays
        outputs, title = [Value.new(TensorSpec.dense(*spec)) for spec in results], str(self.node)

        def step(targets: Sequence[Array], arrays: Sequence[Array]) -> None:
            try:
                for target, found in zip(targets, computed(arrays), strict=False):
                    target[...] = found
            except (ValueError, IndexError) as error:
                raise ValueError(f"{title}: {error}") from error

        step.__name__ = self.node.op
        self.graph.add_host(step, tuple(outputs), tuple(map(self.optional, inputs)), writes=outputs)
        return outputs[0] if len(results) == 1 else outputs

    def between_programs(self) -> None:
        """After this, every input is an array."""
        if self.run_body is None:
            raise NeedsArrays

    def sliced(self, x: Tensor, index: Sequence[Any]) -> Tensor:
        bounds = [b for item in index for b in ((item.start, item.stop) if type(item) is slice else (item,))]
        if type(x) is Value or not are_fixed(bounds):
            return shape.sliced(self.value(x), index)
        return rearranged(x, lambda a: a[(*index, ...)])

    def reshaped(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        is_copied = type(x) is np.ndarray and x.size > SMALL and not x.flags.c_contiguous
        if type(x) is Value or not are_fixed(sizes) or (is_copied and not self.folds([x])):
            return shape.reshape(self.graph, self.value(x), sizes, self.workers)
        return rearranged(x, lambda a: a.reshape([int(size) for size in sizes]))

    def expanded(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """A view, so it costs nothing however large it is."""
        if any(size < 0 for size in sizes):
            raise ValueError(f"a shape cannot be {tuple(sizes)}")
        sizes = elementwise.broadcast_shape(x.shape, sizes)
        TensorSpec.dense(sizes, x.dtype)  # raises if it could never be stored
        if type(x) is Value or not are_fixed(sizes) or (type(x) is Symbolic and prod(sizes) > SMALL):
            return self.value(x).broadcast_to(sizes)
        return rearranged(x, lambda a: np.broadcast_to(a, [int(size) for size in sizes]))

    def joined(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        dtype, count = same_type(*parts), sum(prod(map(peek, part.shape)) for part in parts)
        if self.folds(parts, ((count,), dtype)):
            return np.concatenate(parts, axis)
        items = [whole_numbers(part) for part in parts]
        if count > SMALL or any(each is None for each in items):
            return shape.concat(self.graph, [*map(self.value, parts)], axis, self.workers)
        whole: Array = np.concatenate(items, axis)  # type: ignore[arg-type]
        return symbolic(whole.ravel().tolist(), whole.shape, dtype)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        if type(x) is Symbolic and (dtype == BOOL or dtype in SYMBOLIC_RANGES):
            return symbolic([item != 0 if dtype == BOOL else item for item in x.items.flat], x.shape, dtype)
        if x.dtype not in PLAIN or dtype not in PLAIN:
            return self.host(lambda a: a.astype(dtype), [x], (x.shape, dtype))
        if self.folds([x], (x.shape, dtype)):
            with np.errstate(all="ignore"):
                return x.astype(dtype)
        return elementwise.cast(self.graph, self.value(x), dtype, self.workers)


def same_type(*tensors: Tensor) -> DType:
    dtype: DType = tensors[0].dtype
    for other in tensors:
        if other is not None and other.dtype != dtype:
            raise TypeError(f"its inputs must have one type, got {dtype} and {other.dtype}")
    return dtype


def widened(dtype: DType) -> DType:
    """16-bit floats are computed in float32."""
    return dtype if dtype.itemsize > 2 else FLOAT32
