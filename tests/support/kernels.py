"""Calls micro-kernels through their tables, with structs and signatures read from the .pxd files."""

import ctypes
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import fastconv as fc
from fastconv import _kernels
from fastconv._core.isa import REAL_TYPES, isas_for, variant_name
from support.dots import runnable_dots
from support.guards import guarded

CHECKOUT = Path(__file__).parents[2]
_SOURCES = CHECKOUT / "fastconv" / "_kernels"
#: Such as "conv/dense". Those that are built only once are among them.
KERNELS = sorted(path.relative_to(_SOURCES).with_suffix("").as_posix() for path in _SOURCES.rglob("*.pyx"))
_SCALARS = {
    "void": None,
    "int": ctypes.c_int,
    "bint": ctypes.c_int,
    "double": ctypes.c_double,
    "Py_ssize_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "str": ctypes.py_object,
}
_FUNCTION = re.compile(r"(\w+) \(\*(\w+)\)\((.*)\).*")
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def unloaded_variants():
    """Those of the best instruction set, and of every dot product that can run, which nothing has loaded."""
    isas = fc.available_isas()
    flavours = [(isas[0], dtype) for dtype in REAL_TYPES]
    flavours += [(isa, dot.name) for isa in isas for dot in runnable_dots(isa) if isa == isas[0] or dot.flags]
    names = (variant_name(kernel, *flavour) for kernel in KERNELS for flavour in flavours)
    return [name.rpartition(".")[2] for name in names if name not in sys.modules and find_spec(name)]


def address(value):
    """What a pointer to an array or a struct holds. Anything else stays as it is."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return ctypes.addressof(value) if isinstance(value, ctypes.Structure | ctypes.Array) else value


class Pointer(ctypes.c_void_p):
    """As an argument, it takes an array or a struct."""

    @classmethod
    def from_param(cls, value):
        return ctypes.c_void_p(address(value))


class Struct(ctypes.Structure):
    """Its pointers take arrays and structs, and keep them alive. Fields that are not given are zero."""

    def __setattr__(self, name, value):
        kind = dict(self._fields_)[name]
        self.__dict__[f"kept {name}"] = value
        super().__setattr__(name, address(value) if kind is Pointer else value)


class Variant:
    """The kernels of one instruction set and type."""

    def __init__(self, isa, dtype):
        self.isa, self.dtype = isa, np.dtype(dtype)
        (self.vector_bytes,) = (known.vector_bytes for known in isas_for() if known.name == isa)
        self.lanes = self.vector_bytes // self.dtype.itemsize
        self.tolerance = 200 * np.finfo(dtype).eps
        self._scalars = _SCALARS | {
            "real": np.ctypeslib.as_ctypes_type(self.dtype),
            "lane_index": np.ctypeslib.as_ctypes_type(f"i{self.dtype.itemsize}"),
        }
        self._declared = {}

    def __getitem__(self, name):
        """A struct or a constant, such as ``"primitives.gemm.Product"``."""
        if name not in self._declared:
            self._declared[name] = self._read(*name.rsplit(".", 1))
        return self._declared[name]

    def _read(self, module, name):
        text = (_SOURCES / f"{module.replace('.', '/')}.pxd").read_text()
        text = re.sub(r",\n +", ", ", re.sub(r" *#.*", "", text))
        if found := re.search(rf"^cdef struct {name}:\n((?:(?: .*)?\n)*)", text, re.MULTILINE):
            lines = filter(None, map(str.strip, found[1].splitlines()))
            fields = [field for line in lines for field in self._fields(module, line)]
            return type(name, (Struct,), {"_fields_": fields})
        if found := re.search(rf"^ctypedef (\w+ \(\*{name}\).*)", text, re.MULTILINE):
            return self._fields(module, found[1])[0][1]
        if found := re.search(rf"^ +{name} = (\d+)$", text, re.MULTILINE):
            return int(found[1])
        found = re.search(rf"^from fastconv\._kernels\.(\S+) cimport .*\b{name}\b", text, re.MULTILINE)
        return self[f"{found[1]}.{name}"]

    def _fields(self, module, line):
        """The names and types that one line declares."""
        if function := _FUNCTION.fullmatch(line):
            result, name, parameters = function.groups()
            types = [self._fields(module, own)[0][1] for own in (f"{result} _", *parameters.split(", "))]
            return [(name, ctypes.PYFUNCTYPE(*types))]
        base, names = line.removeprefix("const ").split(" ", 1)
        if base.endswith("*"):
            kind = Pointer
        else:
            kind = self._scalars[base] if base in self._scalars else self[f"{module}.{base}"]
        return [
            (name, kind * (int(size) if size.isdigit() else self[f"{module}.{size}"]) if size else kind)
            for name, size in re.findall(r"(\w+)(?:\[(\w+)\])?", names)
        ]

    def module(self, kernel, dot=None):
        return _kernels.load(kernel, self.isa, dot or self.dtype.name)

    def table(self, name, *kernels, dot=None):
        """The struct `name`, with the entries of these kernel modules."""
        table = self[name]()
        label = type(table).__name__.encode()
        for kernel in kernels:
            self.module(kernel, dot).fill(_new_capsule(address(table), label, None))
        return table

    def tensor(self, array):
        """Of an array with five axes."""
        kind = self[f"runtime.tensor.{array.dtype.name.upper()}"]
        return self["runtime.tensor.Tensor"](data=array, step=array.strides, kind=kind)

    def box(self, count, start=(0,) * 5):
        return self["runtime.tensor.Box"](start=tuple(start), count=tuple(count))

    def integers(self, rng, *shape):
        """Small ones, which end at an inaccessible page."""
        return fenced(rng.integers(-3, 4, shape).astype(self.dtype))

    def nans(self, *shape):
        return fenced(np.full(shape, np.nan, self.dtype))


def fenced(array):
    return guarded(array, "end")


def offsets(values):
    return fenced(np.array(values, np.intp))


def around(*sizes):
    """Each size, and one below and above it."""
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})
