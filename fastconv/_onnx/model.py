"""A loaded model: its inputs and outputs, and the checks of a call."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._core.masks import check_unmasked
from fastconv._core.sizes import peeked
from fastconv._core.traced import Traced
from fastconv._onnx.files import PLAIN, Weights, name_of, parse, restored
from fastconv._onnx.nodes import Declared
from fastconv._onnx.reader import Reader, declared
from fastconv._onnx.segments import ModelPlan
from fastconv._onnx.tensors import Tensor

#: From this version of the file format on, an initializer that is also an input is only that input's default.
_OVERRIDABLE_SINCE = 4
_METADATA = ("producer_name", "producer_version", "domain", "doc_string", "model_version")


def _check_tensor(info: Declared, tensor: Tensor) -> None:
    if info.dtype is not None and tensor.dtype != info.dtype:
        raise TypeError(f"input {info.name!r} must be {info.dtype}, got {tensor.dtype}")
    if not info.shape:  # as in ONNX Runtime, a scalar's rank is not checked
        return
    sizes = zip(info.shape, tensor.shape, strict=False)
    if len(info.shape) != len(tensor.shape) or any(type(own) is int and size != own for own, size in sizes):
        shown = ", ".join("?" if own is None else str(own) for own in info.shape)
        raise ValueError(f"input {info.name!r} must have shape ({shown}), got {peeked(tuple(tensor.shape))}")


def _converted(info: Declared, given: Any) -> Tensor:
    """Anything but an array of a type that programs hold."""
    if given is None and info.type.startswith("optional"):
        return None
    if "seq(" in info.type:
        if not isinstance(given, list | tuple):
            raise TypeError(f"input {info.name!r} must be a list of arrays, got {type(given).__name__}")
        return [_converted(info._replace(type=""), item) for item in given]
    check_unmasked(info.name, given)
    if given is None:
        raise TypeError(f"input {info.name!r} must be an array, got None")
    try:
        array = np.asarray(given, info.dtype if type(given) in (list, tuple, int, float, bool) else None)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"input {info.name!r} cannot be read as {info.type}: {error}") from None
    if array.dtype.kind in "US":
        array = array.astype(str).astype(object)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    _check_tensor(info, array)
    return array


class Model:
    """`inputs` must be fed, and `overridable` ones may be. Many threads may call it."""

    def __init__(self, source: Any, workers: int | None = None) -> None:
        """`source` is a path, the bytes of a file, or an `onnx.ModelProto`."""
        checks.worker_count(workers)
        self.name, self.workers = name_of(source), workers
        try:
            self._read(source)
            self._plans: dict[frozenset[str], ModelPlan] = {}
            self._plan = self._plan_for(self._required)
        except (ValueError, IndexError) as error:
            raise ValueError(f"cannot load {self.name}: {error}") from None

    def _read(self, source: Any) -> None:
        weights = Weights(Path(source).parent if isinstance(source, str | os.PathLike) else None)
        proto = parse(source)
        reader = Reader(proto, weights)
        infos = dict(zip(reader.body.inputs, map(declared, proto.graph.input), strict=True))
        self._body, self._constants, self._infos = reader.body, reader.constants, infos
        self.inputs = [info for tensor, info in infos.items() if tensor not in self._constants]
        self.overridable = [info for tensor, info in infos.items() if tensor in self._constants]
        if proto.ir_version < _OVERRIDABLE_SINCE:
            self.overridable = []
        self.outputs = list(self._body.declared)
        self.metadata = {field: getattr(proto, field) for field in _METADATA} | {
            "graph_name": proto.graph.name,
            "graph_doc_string": proto.graph.doc_string,
            "metadata_props": {entry.key: entry.value for entry in proto.metadata_props},
        }
        self._source = proto.SerializeToString(), weights.taken
        fed = {*self.inputs, *self.overridable}
        self._tensors = {info.name: tensor for tensor, info in infos.items() if info in fed}
        self._required = frozenset(info.name for info in self.inputs)
        self._containers = {tensor for tensor, info in infos.items() if "seq(" in info.type}

    def _plan_for(self, names: frozenset[str]) -> ModelPlan:
        """An initializer that is not overridden is a constant, so each set of names has its own plan."""
        if (plan := self._plans.get(names)) is not None:
            return plan
        for name in sorted(names - self._tensors.keys(), key=str):
            raise ValueError(f"the model has no input {name!r}; its inputs are {[*self._tensors]}")
        if missing := [info.name for info in self.inputs if info.name not in names]:
            raise ValueError(f"the model needs the inputs {missing} too")
        fed, infos = {self._tensors[name] for name in names}, self._infos
        constants = {tensor: array for tensor, array in self._constants.items() if tensor not in fed}
        plan = ModelPlan(
            self._body, fed, constants, self.workers, lambda i, tensor: _check_tensor(infos[i], tensor)
        )
        return self._plans.setdefault(names, plan)

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        """All outputs, in order."""
        plan = self._plan
        if feeds.keys() != self._required:
            absent = {info.name: None for info in self.inputs if info.type.startswith("optional")}
            feeds = {**absent, **feeds}
            plan = self._plan_for(frozenset(feeds))
        arrays, traced = dict[int, Tensor](), None
        for name, given in feeds.items():
            tensor = self._tensors[name]
            if type(given) is np.ndarray and given.dtype in PLAIN and tensor not in self._containers:
                arrays[tensor] = given
            elif isinstance(given, Traced):
                arrays[tensor] = traced = given
            else:
                arrays[tensor] = _converted(self._infos[tensor], given)
        if traced is None:
            return plan.run(plan.body, arrays)
        outputs = traced.record_call(plan.add_to, tuple(map(arrays.get, plan.body.inputs)), None, {})
        return list(outputs) if type(outputs) is tuple else [outputs]

    def plan_of(self, names: Sequence[str]) -> tuple[ModelPlan, list[int]]:
        """The plan for these inputs, and their tensors."""
        return self._plan_for(frozenset(names)), [self._tensors[name] for name in names]

    def array_for(self, name: str, given: Any) -> Array:
        """An input as a program takes it."""
        if type(given) is not np.ndarray or given.dtype not in PLAIN:
            given = _converted(self._infos[self._tensors[name]], given) if name in self._tensors else given
        if type(given) is not np.ndarray or given.dtype not in PLAIN:
            raise TypeError(f"input {name!r} must be an array of numbers, got {checks.shown(given)}")
        return given

    def to_bytes(self) -> bytes:
        """The model as one file, with any external data in it."""
        return restored(*self._source)
