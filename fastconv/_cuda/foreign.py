"""Other libraries' arrays on a device, and the order of their work and ours.

DLPack makes our stream wait for the owner's, once. It says nothing of the way back, so the owner could read
``out`` too early, or overwrite or free an input that a kernel has yet to read.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from fastconv._cuda.kernels import cupy

#: The subclasses of CuPy's array that mark borrowed memory, and whether PyTorch owns it.
BORROWED: dict[type, bool] = {}


@cache
def _marked(is_pytorchs: bool) -> Any:
    kind = type("Borrowed", (cupy().ndarray,), {})
    BORROWED[kind] = is_pytorchs
    return kind


def borrowed(name: str, value: Any) -> Any:
    """A view for CuPy, which keeps `value` alive and is ready for use on the current stream."""
    is_pytorchs = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
    if is_pytorchs and value.is_neg():  # DLPack would drop the sign
        raise TypeError(f"{name} is a negated view, which CuPy cannot read; pass {name}.resolve_neg()")
    try:
        view = cupy().from_dlpack(value) if hasattr(value, "__dlpack__") else cupy().asarray(value)
    except BufferError as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    return _marked(is_pytorchs)(view.shape, view.dtype, view.data, view.strides)


def _wait(waiting: int, running: int) -> None:
    if waiting != running:
        cuda = cupy().cuda
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, running)
        cuda.runtime.streamWaitEvent(waiting, event.ptr)


@contextmanager
def in_owners_order(ordinal: int, arrays: Iterable[Any]) -> Iterator[None]:
    """Makes a device current. What the block queues follows the earlier work of the arrays' owners, and
    precedes their later work. Only PyTorch tells its current stream; for other libraries, the host waits.
    """
    with cupy().cuda.Device(ordinal):
        owners, ours = {BORROWED.get(type(array)) for array in arrays}, cupy().cuda.get_current_stream()
        theirs = sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream if True in owners else ours.ptr
        _wait(ours.ptr, theirs)
        try:
            yield
        finally:
            _wait(theirs, ours.ptr)
            if False in owners and not ours.is_capturing():
                ours.synchronize()
