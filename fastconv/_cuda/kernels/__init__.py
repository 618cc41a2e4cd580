"""The CUDA kernels' sources, and all that is asked of CuPy to compile them."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from fastconv._cuda.problem import Device

FOLDER = Path(__file__).parent
#: What a kernel may use without asking for more.
_PLAIN_SHARED = 48 << 10


@cache
def cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise ImportError(
            "arrays on a CUDA device need CuPy: pip install 'fastconv[cuda]', or copy them to the host"
        ) from error


@cache
def device_of(ordinal: int) -> Device:
    """The limits that a device reports."""
    cuda = cupy().cuda
    limits = cuda.Device(ordinal).attributes
    name = cuda.runtime.getDeviceProperties(ordinal)["name"].decode()
    transfers = 2 * limits["MemoryClockRate"] / limits["ClockRate"]
    return Device(
        name,
        int(cuda.Device(ordinal).compute_capability),
        limits["MultiProcessorCount"],
        limits["MaxThreadsPerBlock"],
        max(limits["MaxSharedMemoryPerBlock"], limits["MaxSharedMemoryPerBlockOptin"]),
        limits["MaxThreadsPerMultiProcessor"],
        limits["MaxBlocksPerMultiprocessor"],
        limits["MaxSharedMemoryPerMultiprocessor"],
        limits["MaxRegistersPerMultiprocessor"],
        limits["MaxGridDimX"],
        round(transfers * limits["GlobalMemoryBusWidth"] / 8),
        ordinal,
    )


@cache
def source(name: str) -> str:
    """A kernel's text with its headers in place, so that they are part of its key in the cache."""
    seen = set()

    def text_of(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = (FOLDER / file).read_text().replace("#pragma once", "")
        return re.sub(r'#include "(.+)"', lambda match: text_of(match[1]), text)

    return text_of(f"{name}.cu")


def options_of(macros: Mapping[str, int | str]) -> tuple[str, ...]:
    return tuple(f"-D{name}={v if isinstance(v, str) else int(v)}" for name, v in macros.items())


def _binary(name: str, options: tuple[str, ...], ordinal: int) -> bytes:
    """The compiled kernel, from the disk if it is there and whole.

    `cupy.RawKernel` would cache it too, but always adds ``-ftz=true``, which makes denormals zero.
    """
    cuda = cupy().cuda
    key = repr((source(name), options, device_of(ordinal).capability, cuda.nvrtc.getVersion()))
    folder = Path(os.path.expanduser(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")))
    path = folder / f"fastconv-{sha256(key.encode()).hexdigest()}"
    with suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes())
    binary: bytes = cuda.compiler.compile_using_nvrtc(source(name), options, filename=f"{name}.cu")[0]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(zlib.compress(binary))
        os.replace(file.name, path)
    return binary


@lru_cache(512)
def _compiled(name: str, options: tuple[str, ...], shared_bytes: int, ordinal: int) -> Any:
    module, driver = cupy().cuda.Module(), cupy().cuda.driver
    module.load(_binary(name, ("--std=c++17", *options), ordinal))
    function = module.get_function(name)
    if shared_bytes > _PLAIN_SHARED:
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function.ptr, limit, shared_bytes)
    return function


class Launch(NamedTuple):
    """One specialised kernel, and its grid."""

    name: str
    options: tuple[str, ...]
    blocks: int
    threads: int
    shared_bytes: int

    def compiled(self, ordinal: int) -> Any:
        """CuPy's function. The device must be the current one."""
        return _compiled(self.name, self.options, self.shared_bytes, ordinal)
