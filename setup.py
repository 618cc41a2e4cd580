"""Builds the Cython modules: the runtime once, and each kernel once per instruction set and type.

FASTCONV_BUILD_ISAS=avx2,baseline  builds only those instruction sets, for quick rebuilds.
FASTCONV_BUILD_OPENMP=0            builds for one thread, as a compiler without OpenMP does.
FASTCONV_BUILD_SYMBOLS=1           keeps the names of functions, for profilers.
FASTCONV_BUILD_SANITIZE=1          adds AddressSanitizer, UBSan and Cython's bounds checks.
FASTCONV_BUILD_DIR=build/other     keeps this build's files apart from the usual ones.
"""

import os
import platform
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, PlatformError
from setuptools.modified import newer_group

ISA = runpy.run_path("fastconv/_core/isa.py")
KERNELS = Path("fastconv/_kernels")
BUILD = os.environ.get("FASTCONV_BUILD_DIR", "build")
SANITIZE = os.environ.get("FASTCONV_BUILD_SANITIZE") == "1"
GENERATED = Path(BUILD, "checked" if SANITIZE else "cython")
#: A kernel's first line starts so, and lists the types that it computes in and the terms of its dot products.
DIRECTIVE = "# variants:"
MEMORYVIEWS = "fastconv._kernels._memoryviews"
JOBS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": SANITIZE,
    "wraparound": False,
    "initializedcheck": SANITIZE,
    "cdivision": True,
    "binding": False,
    "auto_pickle": False,
}
FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-Wno-unused-function"]  # Cython's decompressor of strings, which MACROS switch off
# Tiles are loops with literal bounds, and keep their sums in registers only if fully unrolled.
GCC_FLAGS = [
    "--param=max-completely-peeled-insns=4000",
    "--param=max-peel-branches=512",
    "--param=max-completely-peel-times=32",
    "--param=avoid-fma-max-bits=0",
    "-fno-tree-loop-distribute-patterns",
    "-fno-split-loops",  # it copies whole tiles to save a comparison
    "-falign-loops=32",
    "-Wno-maybe-uninitialized",  # it warns of structs that are copied with unused fields
    "-Wno-aggressive-loop-optimizations",  # it warns of tile sizes that are never reached
]
CLANG_FLAGS = ["-mllvm", "-unroll-threshold=4000"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"] if SANITIZE else []
#: The tiles of dot products load words from any byte, on purpose.
UNALIGNED_WORDS = ["-fno-sanitize=alignment"]
#: The compiler's and the linker's flags for OpenMP: the usual ones, then those of Apple's Clang.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]
EMPTY_PROGRAM = "int main(void) {}\n"
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n"
#: Free-threaded Python has no stable ABI, so a build for it serves that one version.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")
MACROS = [
    *([("Py_LIMITED_API", "0x030B0000"), ("CYTHON_LIMITED_API", "1")] if LIMITED_API else []),
    # These two leave out start-up code that each of some 300 modules would repeat.
    ("CYTHON_CLINE_IN_TRACEBACK", "0"),
    ("CYTHON_COMPRESS_STRINGS", "0"),
]
#: What every kernel starts with. Parsing it is half the time of a small one, so GCC precompiles it.
PRELUDE = "#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n#ifdef __AVX2__\n#include <immintrin.h>\n#endif\n"
#: For a small wheel: no tables for debuggers, no stubs for calls, and no pages of padding.
SMALL_ELF = (["-fno-asynchronous-unwind-tables", "-fno-plt"], ["-Wl,-z,noseparate-code"])


class Variants(Extension):
    """One library with every variant of every kernel. It is much smaller than a file for each."""

    def __init__(self, modules: list[Extension]) -> None:
        super().__init__(f"{ISA['VARIANTS']}.library", [], py_limited_api=LIMITED_API)
        self.modules = modules


def thin_platform(name: str, machine: str) -> dict[str, str]:
    """The environment that makes a universal Python of macOS build for this machine's architecture alone.

    One compiler call would serve all its architectures, and so could have the flags of none.
    """
    if not name.startswith("macosx-") or name.endswith(("-x86_64", "-arm64")):
        return {}
    return {"ARCHFLAGS": f"-arch {machine}", "_PYTHON_HOST_PLATFORM": f"{name.rpartition('-')[0]}-{machine}"}


def types_of(source: str) -> list[str]:
    """Those that a source asks to be compiled for, on each instruction set. With none it is built once."""
    first = Path(source).read_text().partition("\n")[0]
    return first.removeprefix(DIRECTIVE).split() if first.startswith(DIRECTIVE) else []


@cache
def headers_of(source: str) -> list[str]:
    """Those of the package that a C file includes, directly or not."""
    text = Path(source).read_text()
    own = [str(header) for header in KERNELS.rglob("*.h") if f'"{header.relative_to(KERNELS)}"' in text]
    return [each for header in own for each in (header, *headers_of(header))]


def defines(macros: list[tuple[str, str]]) -> list[str]:
    return [f"#define {macro} {value}" for macro, value in macros]


def compiled(name: str, generated: str, flags: list[str], macros: list[tuple[str, str]]) -> Extension:
    """An extension whose source includes the generated C, so that it has an object file of its own."""
    module = name.rpartition(".")[2]
    wrapper = GENERATED / "modules" / f"{name}.c"
    wrapper.parent.mkdir(parents=True, exist_ok=True)
    lines = defines(MACROS + macros)
    if module != (stem := Path(generated).stem):
        parts = Path(generated).relative_to(GENERATED).with_suffix("").parts
        is_main = f"__pyx_module_is_main_{'__'.join(parts)}"
        lines.append(f"#define PyInit_{stem} PyInit_{module}")
        lines += [f"#define {symbol} {symbol}_{module}" for symbol in (is_main, "fastconv_variant")]
    lines.append(f'#include "{os.path.relpath(generated, wrapper.parent)}"\n')
    write_if_changed(wrapper, "\n".join(lines))
    return Extension(
        name,
        [str(wrapper)],
        depends=[generated, *headers_of(generated)],
        include_dirs=[str(KERNELS)],
        extra_compile_args=flags,
        py_limited_api=LIMITED_API,
    )


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def flavours(types: list[str], isa: str) -> list[tuple[str, str, tuple[str, ...], list[tuple[str, str]]]]:
    """The name, the C type, the flags and the macros of each variant for one instruction set."""
    return [(dtype, c_type, (), []) for dtype, (c_type, _) in ISA["REAL_TYPES"].items() if dtype in types] + [
        (dot.name, "float", dot.flags, [("FC_DOT", "1"), (f"FC_DOT_{dot.name}", "1")])
        for dot in ISA["dots_for"](isa, sysconfig.get_platform())
        if (dot.family or dot.terms) in types
    ]


def variants(kernel: str, types: list[str], generated: str) -> list[Extension]:
    wanted = os.environ.get("FASTCONV_BUILD_ISAS")
    return [
        compiled(
            ISA["variant_name"](kernel, isa.name, name),
            generated,
            [*isa.flags, *flags, *(UNALIGNED_WORDS if SANITIZE and macros else [])],
            [
                *macros,
                ("FC_REAL", c_type),
                ("FC_REAL_BYTES", "4" if c_type == "float" else "8"),
                ("FC_VECTOR_BYTES", str(isa.vector_bytes)),
                ("FC_REGISTERS", str(isa.registers)),
                ("CYTHON_INLINE", "inline __attribute__((always_inline))"),
            ],
        )
        for isa in ISA["isas_for"](sysconfig.get_platform())
        for name, c_type, flags, macros in flavours(types, isa.name)
        if not wanted or isa.name in wanted.split(",")
    ]


def extensions() -> list[Extension]:
    sources = {".".join(path.with_suffix("").parts): str(path) for path in Path("fastconv").rglob("*.pyx")}
    shared = GENERATED / "_memoryviews.c"
    GENERATED.mkdir(parents=True, exist_ok=True)
    modules = cythonize(
        [Extension(name, [source]) for name, source in sorted(sources.items())]
        + [Extension(MEMORYVIEWS, [str(shared)])],
        build_dir=str(GENERATED),
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=MEMORYVIEWS,
        nthreads=JOBS,
        quiet=True,
    )
    once, kernels = [], []
    for module in modules:
        if module.name in sources and (types := types_of(sources[module.name])):
            kernel = Path(sources[module.name]).relative_to(KERNELS).with_suffix("").as_posix()
            kernels += variants(kernel, types, module.sources[0])
        else:
            once.append(compiled(module.name, module.sources[0], [], []))
    return [*once, Variants(kernels)] if kernels else once


class BuildKernels(build_ext):
    """Adds the flags that depend on the compiler, and builds in parallel."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or JOBS

    def accepts(self, program: str, flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder, extra_postargs=flags)
                self.compiler.link_executable(objects, "probe", output_dir=folder, extra_postargs=link_flags)
            except (CompileError, LinkError):
                return False
        return True

    def check_compiler(self) -> None:
        flags = [flag for isa in ISA["isas_for"](sysconfig.get_platform()) for flag in isa.flags]
        if not self.accepts(EMPTY_PROGRAM, flags, []):
            raise PlatformError(
                f"fastconv needs GCC 11 or Clang 14, or later, and {self.compiler.compiler_so[0]} cannot "
                "compile for it. Install such a compiler, and name it as in CC=gcc-12."
            )

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        if os.environ.get("FASTCONV_BUILD_OPENMP") != "0":
            link_flags = os.environ.get("LDFLAGS", "").split()
            for flags, own in OPENMP_FLAGS:
                if self.accepts(OPENMP_PROBE, flags, link_flags + own):
                    return flags, own
            print("warning: this compiler has no OpenMP, so fastconv will run on one thread", file=sys.stderr)
        return [], []

    def size_flags(self) -> tuple[list[str], list[str]]:
        """The compiler's and the linker's flags that drop what only a debugger or profiler needs."""
        if SANITIZE:
            return [], []
        flags, link_flags = SMALL_ELF if sys.platform == "linux" else ([], [])
        return flags, link_flags + ([] if os.environ.get("FASTCONV_BUILD_SYMBOLS") else ["-Wl,-x"])

    def unknown_flags(self) -> set[str]:
        """Those of the dot products that this compiler does not have."""
        target = sysconfig.get_platform()
        dots = [dot for isa in ISA["isas_for"](target) for dot in ISA["dots_for"](isa.name, target)]
        flags = {flag for dot in dots for flag in dot.flags}
        return {flag for flag in flags if not self.accepts(EMPTY_PROGRAM, [flag], [])}

    def object_of(self, module: Extension) -> str:
        (path,) = self.compiler.object_filenames(module.sources, output_dir=self.build_temp)
        return path

    def is_stale(self, module: Extension) -> bool:
        return self.force or newer_group(module.sources + module.depends, self.object_of(module), "newer")

    def precompile_prelude(self, modules: list[Extension], folder: str) -> None:
        """Once for each set of flags that enough of the modules share to repay it."""
        sharing = defaultdict(list)
        for module in modules:
            sharing[tuple(module.extra_compile_args)].append(module)
        includes = [f"-I{path}" for path in self.compiler.include_dirs]
        for index, (flags, group) in enumerate(item for item in sharing.items() if len(item[1]) >= 4):
            header = Path(folder, f"prelude{index}.h")
            header.write_text("\n".join([*defines(MACROS), PRELUDE]))
            subprocess.run([*self.compiler.compiler_so, *includes, *flags, "-c", str(header)], check=True)
            for module in group:
                module.extra_compile_args += ["-include", str(header)]

    def compile_variant(self, module: Extension) -> None:
        self.compiler.compile(
            module.sources,
            output_dir=self.build_temp,
            include_dirs=module.include_dirs,
            debug=self.debug,
            extra_postargs=module.extra_compile_args,
        )

    def build_extensions(self) -> None:
        self.check_compiler()
        is_gcc = b"clang" not in subprocess.check_output([*self.compiler.compiler_so, "--version"])
        openmp, link_openmp = self.openmp_flags()
        small, link_small = self.size_flags()
        flags = FLAGS + (GCC_FLAGS if is_gcc else CLANG_FLAGS) + openmp + small + SANITIZERS
        if any(flag.startswith("-flto") for flag in self.compiler.compiler_so):  # as conda's Pythons have it
            flags.append("-fno-lto")  # or the linker compiles all instruction sets again, in one process
        link_flags, unknown = link_openmp + link_small + SANITIZERS, self.unknown_flags()
        # Changed flags must rebuild, so every module depends on a file that lists them.
        stamp = GENERATED / "flags.txt"
        write_if_changed(stamp, repr([self.compiler.compiler_so, flags, link_flags, ISA["isas_for"]()]))
        modules = []
        for library in (extension for extension in self.extensions if isinstance(extension, Variants)):
            kept = [module for module in library.modules if unknown.isdisjoint(module.extra_compile_args)]
            modules += kept
            library.extra_objects = [self.object_of(module) for module in kept]
            listing = GENERATED / "modules" / f"{library.name}.txt"  # so that another choice links again
            write_if_changed(listing, repr(library.extra_objects))
            library.depends += [*library.extra_objects, str(listing)]
        for extension in self.extensions + modules:
            extension.extra_compile_args = flags + extension.extra_compile_args
            extension.extra_link_args = link_flags
            extension.depends.append(str(stamp))
        stale = [module for module in modules if self.is_stale(module)]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(self.parallel) as pool:
            if is_gcc:
                self.precompile_prelude(stale, folder)
            list(pool.map(self.compile_variant, stale))
        self.compiler.force = True  # or it would not link a library whose objects are all older than it
        super().build_extensions()


if __name__ == "__main__":  # Cython's worker processes may import this file
    os.environ.update(thin_platform(sysconfig.get_platform(), platform.machine()))
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildKernels},
        options={"build": {"build_base": BUILD}, "bdist_wheel": {"py_limited_api": LIMITED_API and "cp311"}},
    )
