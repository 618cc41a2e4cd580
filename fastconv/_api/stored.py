"""What prepared layers keep of their arguments, and the format in which they pickle it."""

from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from fastconv._api.post import PostOp
from fastconv._core.dtypes import DType
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.ops import conv
from fastconv._graph.values import Value
from fastconv._kernels.calls.frame import map_leaves

#: Of layers, chains and networks. tests/test_stored_data.py spells it out.
PICKLE_FORMAT = 1


class Weighted(NamedTuple):
    """A layer as a graph takes it. Its weights are constants, whose packs all of its programs share."""

    op: conv.Conv
    w: Any
    bias: Value | None
    ops: list[PostOp]  #: its own, which its callers pass to `add_to` as arguments of their programs

    def add_to(self, graph: Graph, x: Any, post: Any, dtype: DType | None, out: Value | None) -> Value:
        """`dtype` is that of a `Quantized` result."""
        op = self.op if dtype is None else self.op._replace(dtype=dtype)
        return conv.convolve(graph, op, x, self.w, self.bias, post, out)


def check_pickle_format(what: str, found: object, known: int = PICKLE_FORMAT) -> None:
    if found != known:
        raise ValueError(
            f"this {what} was pickled in format {found!r}, but this release reads format {known}; "
            "upgrade fastconv"
        )


def frozen(array: Any, copy: bool = True) -> Any:
    """A read-only copy or view of an array or a `Quantized`."""
    if isinstance(array, Quantized):
        return array._with(frozen(array.values, copy))
    result = np.array(array, order="C") if copy else array.view()
    result.flags.writeable = False
    return result


def state_of(layer: object, base: Any, **fields: object) -> dict[str, Any]:
    """A pickle's state: `fields`, and whatever a subclass of `base` has added."""
    own, slots = cast("tuple[dict[str, Any] | None, dict[str, Any]]", object.__getstate__(layer))
    added = {**(own or {}), **{name: value for name, value in slots.items() if name not in base.__slots__}}
    return {"format": PICKLE_FORMAT, **fields, **({"attributes": added} if added else {})}


def as_constants(operands: Any) -> Any:
    """With a constant `Value` for each array and float."""
    return map_leaves(lambda leaf: Value.of(np.asarray(leaf)), operands)


def restore_attributes(layer: object, state: dict[str, Any]) -> None:
    for name, value in state.get("attributes", {}).items():
        object.__setattr__(layer, name, value)


class FixedWeights(dict[str, Any]):
    """A dict that refuses changes, which its layer would not see. Its copies and pickles are plain dicts."""

    __slots__ = ()

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("a layer's weights are read-only; make a new layer from dict(layer.weights), changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
