"""The stand-in for CuPy is no wider than CuPy, so what runs on it runs on a GPU."""

import inspect
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from emulated_cupy import cupy as emulated

HOST = np.arange(24, dtype="f").reshape(2, 3, 4)
#: What Python gives every class, whatever its source says.
IMPLIED = {*dir(type("Empty", (), {})), *dir(ModuleType("empty")), "__static_attributes__", "__firstlineno__"}


def names(stand_in):
    """Public attributes and special methods."""
    return [name for name in dir(stand_in) if name not in IMPLIED and (name[0] != "_" or name[:2] == "__")]


def lacking(real, stand_in, path):
    """The dotted names that the stand-in has and the real object has not."""
    if isinstance(stand_in, dict):
        yield from (f"{path}[{key!r}]" for key in stand_in.keys() - real.keys())
        return
    for name in names(stand_in):
        own = getattr(stand_in, name)
        if not hasattr(real, name):
            yield f"{path}.{name}"
        elif isinstance(own, SimpleNamespace) or inspect.isclass(own):
            yield from lacking(getattr(real, name), own, f"{path}.{name}")


@pytest.mark.parametrize(
    "part",
    [
        lambda cp: cp,
        lambda cp: cp.asarray(HOST),
        lambda cp: cp.cuda.alloc(8),
        lambda cp: cp.cuda.Device(0),
        lambda cp: cp.cuda.Device(0).attributes,
        lambda cp: cp.cuda.get_current_stream(),
        lambda cp: cp.cuda.runtime.getDeviceProperties(0),
    ],
)
def test_cupy_has_all_that_the_stand_in_has(gpu, part):
    assert list(lacking(part(gpu), part(emulated), "")) == []


def test_an_attribute_too_many_is_found():
    wider = emulated.asarray(HOST)
    wider.flags.aligned = wider.ctypes = True
    assert list(lacking(emulated.asarray(HOST), wider, "x")) == ["x.ctypes", "x.flags.aligned"]


@pytest.mark.parametrize(
    "call",
    [
        lambda cp, a: cp.asarray(a=HOST),
        lambda cp, a: cp.zeros(shape=(2, 3), dtype="e"),
        lambda cp, a: cp.ones(shape=2, dtype="b"),
        lambda cp, a: cp.empty(shape=(0, 2), dtype="d").reshape((0,)),
        lambda cp, a: cp.tile(a, 2),
        lambda cp, a: cp.ndarray((3, 2), a.dtype, a.data, (4, 16)),
        lambda cp, a: cp.broadcast_to(array=a[:, :1], shape=a.shape),
        lambda cp, a: a[1, 2, 3],
        lambda cp, a: a[..., ::-2].copy(order="C"),
        lambda cp, a: a.transpose((0, 2, 1)).astype(dtype="d", copy=False),
        lambda cp, a: a.view(dtype="B"),
        lambda cp, a: (a - a[0]) * 2,
        lambda cp, a: a.max() - a.min(),
        lambda cp, a: abs(a - 9).sum(axis=(0, 2)),
        lambda cp, a: cp.lib.stride_tricks.as_strided(x=a, shape=(2, 3), strides=(0, 8)),
        lambda cp, a: cp.asarray([np.may_share_memory(a[0], b) for b in (a[0, 1], a[1])]),
        lambda cp, a: a.fill(value=3) or a,
    ],
)
def test_cupy_gives_what_the_stand_in_gives(gpu, call):
    def seen(cp):
        a = call(cp, cp.asarray(HOST))
        return type(a) is cp.ndarray, a.dtype, a.size and a.strides, a.flags.c_contiguous, a.get().tolist()

    assert seen(emulated) == seen(gpu)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda cp, a: a.flags.aligned, AttributeError),
        (lambda cp, a: a.flags.writeable, AttributeError),
        (lambda cp, a: a.__array_interface__, AttributeError),
        (lambda cp, a: cp.np, AttributeError),
        (lambda cp, a: np.asarray(a), TypeError),
        (lambda cp, a: a * HOST, TypeError),
        (lambda cp, a: a - HOST, TypeError),
        (lambda cp, a: a.max(initial=0), TypeError),
        (lambda cp, a: a.fill(HOST), ValueError),
        (lambda cp, a: a.__setitem__(..., HOST), ValueError),
    ],
)
def test_what_only_numpy_takes_is_refused(cupy, call, error):
    """On a GPU, by both."""
    for cp in (cupy, emulated):
        with pytest.raises(error):
            call(cp, cp.asarray(HOST))
