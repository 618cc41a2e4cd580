"""A description of a CUDA device, and of one convolution pass on it."""

from typing import NamedTuple

from fastconv._core.machine import NO_LIMIT
from fastconv._core.problem import ConvProblem


class Device(NamedTuple):
    """The limits that a GPU reports. A processor is a streaming multiprocessor; sizes are in bytes."""

    name: str
    capability: int  #: 90 for compute capability 9.0
    processors: int
    block_threads: int
    block_shared: int
    processor_threads: int
    processor_blocks: int
    processor_shared: int
    processor_registers: int
    grid_blocks: int
    bytes_per_cycle: float  #: of its memory
    ordinal: int = 0
    workspace_limit: int = NO_LIMIT

    @property
    def isa(self) -> str:
        return f"sm_{self.capability}"


class DeviceProblem(NamedTuple):
    """A pass on dense arrays. An order of `conv` is plain if its array starts on a 16-byte boundary.

    The types are those of the arrays, so in a weight gradient w is the result and y is dy.
    """

    conv: ConvProblem
    x_type: str
    w_type: str
    y_type: str
    device: Device
    quantized: bool = False  #: the sums are int32, and zero points are taken off
    compensated: bool = False  #: x has a zero point
    centred: bool = False  #: the weights' zero points are the middle of their type
    tf32: bool = False  #: both factors are float32, and may be rounded to TF32

    @property
    def kind(self) -> str:
        return self.conv.kind

    @property
    def dtype(self) -> str:
        return self.conv.dtype

    @property
    def flops(self) -> int:
        return self.conv.flops

    def __str__(self) -> str:
        types = "/".join(dict.fromkeys((self.x_type, self.w_type, self.y_type))) + " as TF32" * self.tf32
        return f"{self.conv}  # {types} on {self.device.name}"

    def __repr__(self) -> str:
        """Its key in the tuning database, which all devices of one model share."""
        return repr((*self[:4], *self[5:7], *["tf32"] * self.tf32))


def size_of(type_name: str) -> int:
    """The bytes of an element, from its type's name."""
    return int(type_name.lstrip("abcdefghijklmnopqrstuvwxyz") or 8) // 8
