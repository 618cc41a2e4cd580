"""Each kernel source, compiled once per instruction set and type.

These variants, such as ``conv_dense_avx2_f32``, are modules of the one library in this folder.
"""

import ctypes
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import spec_from_loader


class VariantFinder:
    """Tells the import system that the library holds a variant."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = fullname.rpartition(".")
        if package != __name__:
            return None
        library = PathFinder.find_spec("library", __path__)
        if library and library.origin and hasattr(ctypes.CDLL(library.origin), f"PyInit_{module}"):
            return spec_from_loader(fullname, ExtensionFileLoader(fullname, library.origin))
        return None


sys.meta_path.insert(0, VariantFinder)
