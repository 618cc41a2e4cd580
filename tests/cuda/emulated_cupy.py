"""The part of CuPy that fastconv uses, with no GPU: kernels are compiled for the CPU with emulator.h.

`cupy` is the stand-in. It must have nothing that CuPy lacks and take nothing that CuPy refuses, which
test_cuda_emulation.py checks on a GPU.
"""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np

from fastconv._kernels.calls.program import view_at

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
_MARGIN, _MAX_DYNAMIC_SHARED = 256, 8
_current, _functions = [0], WeakValueDictionary()


class Device:
    attributes, compute_capability = ATTRIBUTES, "90"

    def __init__(self, device):
        self.id = device

    def __enter__(self):
        _current.append(self.id)

    def __exit__(self, *_):
        _current.pop()


def _operand(value):
    """CuPy's arithmetic takes its own arrays and numbers, but no array of NumPy."""
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    return value._host if isinstance(value, ndarray) else value


def _pointer(host, ordinal):
    return SimpleNamespace(ptr=host.ctypes.data, device_id=ordinal, _host=host)


class ndarray:
    """Like CuPy's, it is no NumPy array and will not turn into one."""

    __cuda_array_interface__ = None

    def __init__(self, shape, dtype, memptr, strides):
        self._host = host = view_at(memptr.ptr, tuple(shape), tuple(strides), np.dtype(dtype), memptr)
        self.data = memptr
        self.flags = SimpleNamespace(c_contiguous=host.flags.c_contiguous)
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize"):
            setattr(self, name, getattr(host, name))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def _view(self, host):
        host = np.asarray(host)
        return ndarray(host.shape, host.dtype, _pointer(host, self.data.device_id), host.strides)

    def __array_function__(self, func, types, args, kwargs):
        if func is not np.may_share_memory or not all(issubclass(kind, ndarray) for kind in types):
            return NotImplemented
        return func(*map(_operand, args))

    @property
    def device(self):
        return Device(self.data.device_id)

    def __abs__(self):
        return asarray(abs(self._host))

    def sum(self, axis):
        return asarray(self._host.sum(axis))

    def __len__(self):
        return len(self._host)

    def __float__(self):
        return float(self._host)

    def __getitem__(self, index):
        return self._view(self._host[index])

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        self._host[index] = value._host if isinstance(value, ndarray) else value

    def __sub__(self, other):
        return asarray(self._host - _operand(other))

    def __mul__(self, other):
        return asarray(self._host * _operand(other))

    def fill(self, value):
        self[...] = value

    def max(self):
        return asarray(self._host.max())

    def min(self):
        return asarray(self._host.min())

    def transpose(self, axes, /):
        return self._view(self._host.transpose(axes))

    def reshape(self, shape, /):
        return self._view(self._host.reshape(shape))

    def view(self, dtype):
        return self._view(self._host.view(dtype))

    def astype(self, dtype, copy=True):
        return self._view(self._host.astype(dtype, copy=copy))

    def copy(self, order="C"):
        return asarray(self._host.copy(order))

    def get(self):
        return self._host.copy("C")


def alloc(size):
    """It holds NaN, and has NaN on both sides."""
    memory = np.full(size + 3 * _MARGIN, 255, np.uint8)
    return _pointer(memory[_MARGIN + -memory.ctypes.data % _MARGIN :], _current[-1])


def empty(shape, dtype):
    like = np.empty(shape, dtype)
    return ndarray(like.shape, dtype, alloc(like.nbytes), like.strides)


def asarray(a):
    if hasattr(a, "_lent"):  # a test's stand-in for another library's array
        return a._lent
    host = np.asarray(a)
    array = empty(host.shape, host.dtype)
    array._host[...] = host
    return array


def zeros(shape, dtype):
    return asarray(np.zeros(shape, dtype))


def ones(shape, dtype):
    return asarray(np.ones(shape, dtype))


def tile(array, times, /):
    return asarray(np.tile(array._host, times))


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._host, shape))


def as_strided(x, shape, strides):
    return x._view(np.lib.stride_tricks.as_strided(x._host, shape, strides))


@cache
def can_compile():
    command = ["gcc", "-x", "c++", "-fsyntax-only", "-"]
    probe = b"static_assert(__GNUC__ >= 12); _Float16 half;"
    return shutil.which("gcc") and subprocess.run(command, input=probe, capture_output=True).returncode == 0


def compile_using_nvrtc(source, options, filename):
    """The kernel must have the name of its file."""
    with tempfile.TemporaryDirectory() as folder:
        path, library = Path(folder, filename), Path(folder, "kernel.so")
        path.write_text(source)
        # A misaligned load is a fault on a GPU, so it is one here too.
        flags = ["-shared", "-fPIC", "-w", "-fwrapv", "-fno-gnu-unique", "-fsanitize=alignment,bounds"]
        flags += ["-fsanitize-undefined-trap-on-error", f'-DSOURCE="{path}"', f"-DKERNEL_NAME={path.stem}"]
        command = ["gcc", "-x", "c++", *flags, *options, "-pipe", HEADER, "-o", library, "-lm"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        return library.read_bytes(), None


class Module:
    def load(self, cubin):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            library.write_bytes(cubin)
            self._launch = ctypes.CDLL(library).launch
        self._launch.restype = ctypes.c_char_p

    def get_function(self, name):
        return Function(self._launch)


class Function:
    def __init__(self, launch):
        self._launch, self.ptr, self._ordinal = launch, id(self), _current[-1]
        self._shared_limit, _functions[self.ptr] = ATTRIBUTES["MaxSharedMemoryPerBlock"], self


def launchKernel(f, blocks, _y, _z, threads, _height, _depth, shared_bytes, stream, kernel_params, extra):
    function, (*keys, end) = _functions[f], (ctypes.c_size_t * 5).from_address(extra)
    assert (keys[::2], end, kernel_params, function._ordinal) == ([1, 2], 0, 0, _current[-1])
    assert shared_bytes <= function._shared_limit
    arguments = ctypes.c_void_p(keys[1]), ctypes.c_size_t.from_address(keys[3])
    fault = function._launch(blocks, threads, shared_bytes, *arguments)
    assert fault is None, fault


def funcSetAttribute(f, attribute, value):
    assert attribute == _MAX_DYNAMIC_SHARED
    assert value <= ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]
    _functions[f]._shared_limit = value


_stream = SimpleNamespace(ptr=0, synchronize=lambda: None, is_capturing=lambda: False)
cupy = ModuleType("cupy")
vars(cupy).update({f.__name__: f for f in (ndarray, empty, zeros, ones, asarray, tile, broadcast_to)})
cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided))
cupy.cuda = SimpleNamespace(
    Device=Device,
    Module=Module,
    Function=Function,
    alloc=alloc,
    get_current_stream=lambda device_id=-1: _stream,
    compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
    nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
    driver=SimpleNamespace(
        launchKernel=launchKernel,
        funcSetAttribute=funcSetAttribute,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MAX_DYNAMIC_SHARED,
    ),
    runtime=SimpleNamespace(
        getDevice=lambda: _current[-1],
        setDevice=lambda device: None,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda device: {"name": b"Emulated H100"},
    ),
)
