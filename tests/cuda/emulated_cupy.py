"""The part of CuPy that fastconv uses, with no GPU: kernels are compiled for the CPU with emulator.h."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HEADER = Path(__file__).with_name("emulator.h")
#: Those of an H100.
ATTRIBUTES = {
    "MultiProcessorCount": 132,
    "MaxThreadsPerBlock": 1024,
    "MaxSharedMemoryPerBlock": 49152,
    "MaxSharedMemoryPerBlockOptin": 232448,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxBlocksPerMultiprocessor": 32,
    "MaxSharedMemoryPerMultiprocessor": 233472,
    "MaxRegistersPerMultiprocessor": 65536,
    "MaxGridDimX": 2**31 - 1,
    "MemoryClockRate": 2619000,
    "ClockRate": 1980000,
    "GlobalMemoryBusWidth": 5120,
}
_MARGIN = 256
_current = [0]


class Device:
    attributes, compute_capability = ATTRIBUTES, "90"

    def __init__(self, ordinal):
        self.id = ordinal

    def __enter__(self):
        _current.append(self.id)

    def __exit__(self, *_):
        _current.pop()


class ndarray:
    """Like CuPy's, it is no NumPy array and will not turn into one."""

    __cuda_array_interface__ = None

    def __init__(self, host, ordinal):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data, device_id=ordinal)
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize", "flags", "fill", "max", "min"):
            setattr(self, name, getattr(host, name))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def _view(self, host):
        return ndarray(host, self.data.device_id)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return self._view(self.host[index])

    def __setitem__(self, index, value):
        self.host[index] = value.host if isinstance(value, ndarray) else value

    def __sub__(self, other):
        return asarray(self.host - other.host)

    def __mul__(self, other):
        return asarray(self.host * other.host)

    def transpose(self, axes):
        return self._view(self.host.transpose(axes))

    def reshape(self, shape):
        return self._view(self.host.reshape(shape))

    def view(self, dtype):
        return self._view(self.host.view(dtype))

    def astype(self, dtype, copy=True):
        return self._view(self.host.astype(dtype, copy=copy))

    def copy(self, order="C"):
        return asarray(self.host.copy(order))

    def get(self):
        return self.host.copy("K")


def empty(shape, dtype):
    """It holds NaN, and has NaN on both sides."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 3 * _MARGIN, 255, np.uint8)
    start = _MARGIN + -memory.ctypes.data % _MARGIN
    return ndarray(memory[start : start + size].view(dtype).reshape(shape), _current[-1])


def zeros(shape, dtype):
    array = empty(shape, dtype)
    array.fill(0)
    return array


def asarray(host):
    host = np.asarray(host)
    array = empty(host.shape, host.dtype)
    array[...] = host
    return array


def tile(array, times):
    return asarray(np.tile(array.host, times))


@cache
def can_compile():
    command = ["gcc", "-x", "c++", "-fsyntax-only", "-"]
    probe = b"static_assert(__GNUC__ >= 12); _Float16 half;"
    return shutil.which("gcc") and subprocess.run(command, input=probe, capture_output=True).returncode == 0


class RawKernel:
    max_dynamic_shared_size_bytes = ATTRIBUTES["MaxSharedMemoryPerBlock"]

    def __init__(self, code, name, options):
        self.code, self.name, self.options = code, name, options

    def compile(self):
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "kernel.cu"), Path(folder, "kernel.so")
            source.write_text(self.code)
            # A misaligned load is a fault on a GPU, so it is one here too.
            flags = ["-shared", "-fPIC", "-w", "-fwrapv", "-fno-gnu-unique", "-fsanitize=alignment,bounds"]
            flags += [
                "-fsanitize-undefined-trap-on-error",
                f'-DSOURCE="{source}"',
                f"-DKERNEL_NAME={self.name}",
            ]
            command = ["gcc", "-x", "c++", *flags, *self.options, "-pipe", HEADER, "-o", library, "-lm"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:3000]
            self._launch = ctypes.CDLL(library).launch
            self._launch.restype = ctypes.c_bool

    def __call__(self, grid, block, arguments, shared_mem):
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert all(a.data.device_id == _current[-1] for a in arguments if isinstance(a, ndarray))
        values = [np.array(a.data.ptr if isinstance(a, ndarray) else a) for a in arguments]
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        assert self._launch(*grid, *block, shared_mem, addresses), "wrote beyond its shared memory"


cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda: SimpleNamespace(ptr=0, synchronize=lambda: None),
    runtime=SimpleNamespace(
        getDevice=lambda: _current[-1],
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda ordinal: {"name": b"Emulated H100"},
    ),
)
