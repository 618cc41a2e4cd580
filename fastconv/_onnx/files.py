"""Reads a model's file and its tensors. Nothing that a file states is trusted."""

import os
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from fastconv._core.dtypes import TYPE_NAMES, Array, DType

#: A sparse tensor is made dense, up to this many bytes.
MOST_SPARSE_BYTES = 1 << 28
#: A tensor of more bytes is taken out of the model's message, so that it is held only once.
_MOST_KEPT_BYTES = 256
#: The field that a tensor has in place of the data taken out of it is named so.
_TAKEN = "fastconv.taken"
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")

DTYPES: dict[int, DType] = {
    code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()
}
#: The types that programs hold. Strings, 8-bit floats, 4-bit integers and the like stay with NumPy.
PLAIN = frozenset(dtype for dtype in DTYPES.values() if dtype.name in TYPE_NAMES)


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise ValueError(f"{code} is not one of ONNX's element types")
    return DTYPES[code]


def name_of(source: object) -> str:
    """For messages."""
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the model"


def parse(source: Any) -> Any:
    """A `ModelProto` that nobody else holds."""
    if isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not an ONNX model; fetch the file with `git lfs pull`")
        try:
            proto = onnx.load_model_from_string(data)
        except DecodeError:
            raise ValueError("it is not an ONNX model, or it is cut short") from None
    else:
        raise TypeError(f"a model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    if not (proto.HasField("graph") and proto.opset_import):
        raise ValueError("it is not an ONNX model, or it is cut short: it has no graph or no opset")
    return proto


class Weights:
    """Turns a model's tensors into read-only arrays. External data must lie in `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder and folder.resolve()
        self.taken: list[Array] = []
        self._ranges: dict[tuple[Path, int, int], bytes] = {}
        self._unread: dict[Path, int] = {}

    def read(self, tensor: Any) -> Array:
        if tensor.external_data and tensor.external_data[0].key == _TAKEN:
            return self.taken[int(tensor.external_data[0].value)]
        is_external = tensor.data_location == TensorProto.EXTERNAL
        try:
            array = _decoded(tensor, self._external(tensor) if is_external else tensor.raw_data)
        except (ValueError, TypeError, OSError, RuntimeError) as error:
            raise ValueError(f"tensor {tensor.name!r} cannot be read: {error}") from None
        array.flags.writeable = False
        if is_external or (array.nbytes > _MOST_KEPT_BYTES and array.dtype != object):
            for field in (*_DATA_FIELDS, "external_data", "data_location"):
                tensor.ClearField(field)
            tensor.external_data.add(key=_TAKEN, value=str(len(self.taken)))
            self.taken.append(array)
        return array

    def read_sparse(self, tensor: Any) -> Array:
        values, indices, shape = self.read(tensor.values), self.read(tensor.indices), tuple(tensor.dims)
        if prod(shape) * values.itemsize > MOST_SPARSE_BYTES:
            raise ValueError(
                f"sparse tensor {tensor.values.name!r} has shape {shape}, "
                f"but may take at most {MOST_SPARSE_BYTES >> 20} MiB when dense"
            )
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, shape)] = values
        return dense

    def _external(self, tensor: Any) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.folder is None:
            raise ValueError(
                f"its data is in the file {location!r}; pass the model's path, so that it is found"
            )
        path = (self.folder / location).resolve()
        if os.path.isabs(location) or not path.is_relative_to(self.folder):
            raise ValueError(f"its external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"its external data {location!r} is not a file in {self.folder}")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", 0))
        if not length and tensor.data_type in DTYPES:
            length = min(size - offset, prod(tensor.dims) * DTYPES[tensor.data_type].itemsize)
        if min(offset, length) < 0 or offset + length > size:
            raise ValueError(f"{location!r} has {size} bytes, but {length} are wanted from offset {offset}")
        if (key := (path, offset, length)) not in self._ranges:
            self._unread[path] = self._unread.get(path, 2 * size) - length
            if self._unread[path] < 0:
                raise ValueError(f"the tensors in {location!r} overlap")
            with path.open("rb") as file:
                file.seek(offset)
                self._ranges[key] = file.read(length)
        return self._ranges[key]


def _decoded(tensor: Any, raw: bytes) -> Array:
    shape, dtype = tuple(tensor.dims), dtype_of(tensor.data_type)
    if shape and min(shape) < 0:
        raise ValueError(f"it has shape {shape}")
    if raw and dtype in PLAIN:
        array = np.frombuffer(raw, dtype.newbyteorder("<") if dtype.kind in "iuf" else dtype)
        return (array != 0 if dtype.kind == "b" else array.astype(dtype, copy=False)).reshape(shape)
    if prod(shape) > 8 * (len(raw) or tensor.ByteSize()):
        raise ValueError(f"it has too little data for its shape {shape}")
    whole = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw) if raw else tensor
    decoded: Array = numpy_helper.to_array(whole)
    return decoded


def restored(skeleton: bytes, taken: list[Array]) -> bytes:
    """A model whose tensors `Weights.read` has taken, whole again and with no external data."""
    proto = onnx.load_model_from_string(skeleton)
    messages = [proto]
    for message in messages:
        if not isinstance(message, TensorProto):
            for field, value in message.ListFields():
                if field.message_type is not None:
                    messages += [value] if isinstance(value, Message) else value
        elif message.external_data and message.external_data[0].key == _TAKEN:
            message.CopyFrom(
                numpy_helper.from_array(taken[int(message.external_data[0].value)], message.name)
            )
    data: bytes = proto.SerializeToString()
    return data
