"""The package as a whole: its layers of imports, its compiled variants, its import and its docstrings."""

import ast
import ctypes
import doctest
import importlib
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.imports import find_circle, import_graph, imported_names
from support.kernels import KERNELS
from support.processes import run_python

import fastconv as fc
from fastconv import _kernels
from fastconv._core.isa import REAL_TYPES, isas_for, variant_name

ROOT = Path(fc.__file__).parent
#: A built package has no Cython sources.
CHECKOUT = Path(__file__).parents[1]
MOST_FILES = 25
#: A module may import from its own row and from the rows below.
LAYERS = (
    ("__main__", "_cli", "signal", "ndimage", "interop"),
    ("__init__", "_public"),
    ("_network", "ops"),
    ("_onnx",),
    ("_api",),
    ("_planner",),
    ("_cuda",),
    ("_solvers",),
    ("_graph",),
    ("_heuristics",),
    ("_kernels",),
    ("_core",),
    ("reference",),
)
ROW = {name: row for row, names in enumerate(LAYERS) for name in names}


def imports(path):
    return imported_names(path, ROOT)


def part_of(name):
    """The top-level part of the package that a dotted name belongs to."""
    part = [*name.split("."), "__init__"][1]
    return part if part in ROW else "__init__"


def sources(pattern="*"):
    return [path for path in sorted(ROOT.glob(f"{pattern}/**/*")) + sorted(ROOT.glob(f"{pattern}.py"))
            if path.suffix in (".py", ".pyx", ".pxd")]  # fmt: skip


def own_imports(path):
    return {part_of(name) for name in imports(path) if name.split(".")[0] == "fastconv"}


def test_imports_point_down():
    for path in sources():
        row = ROW[Path(path.relative_to(ROOT).parts[0]).stem]
        assert not [part for part in own_imports(path) if ROW[part] < row], path


def test_no_import_goes_in_a_circle():
    graph = import_graph(CHECKOUT / "fastconv")
    assert "fastconv._kernels.primitives.gemm" in graph["fastconv._kernels.primitives.gemm_tile"]
    assert find_circle(graph) is None


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("c.py", "import top.inner.a"),
        ("c.py", "from top.inner import a as first"),
        ("c.py", "from . import a"),
        ("c.py", "from ..inner.a import name"),
        ("c.py", "def late():\n    from top.inner.a import name"),
        ("c.py", "if TYPE_CHECKING:\n    from top.inner.a import Name"),
        ("c.pyx", "cdef int late():\n    from top.inner.a import name"),
        ("c.pyx", "from top.inner cimport (\n    other,  # a remark\n    a,\n)"),
        ("c.pxd", "cimport top.inner.a"),
        ("c/__init__.pxd", "from top.inner.a cimport name"),
    ],
)
def test_a_planted_circle_is_found(tmp_path, file, text):
    inner = tmp_path / "top" / "inner"
    (inner / file).parent.mkdir(parents=True)
    (inner / "a.py").write_text("from top.inner.b import name")
    (inner / "b.pyx").write_text("from top.inner.c cimport name")
    (inner / file).write_text("import os")
    assert find_circle(import_graph(inner.parent)) is None
    (inner / file).write_text(text)
    assert set(find_circle(import_graph(inner.parent))) == {"top.inner.a", "top.inner.b", "top.inner.c"}


def source_files(folder):
    return [path for path in folder.iterdir() if path.is_file() and path.suffix not in (".so", ".pyc")]


def test_no_folder_is_crowded():
    folders = {path.parent for top in ("fastconv", "tests") for path in (CHECKOUT / top).rglob("*.py*")}
    assert not [folder for folder in folders if len(source_files(folder)) > MOST_FILES]


def test_only_the_command_uses_the_reference():
    users = {path.relative_to(ROOT).parts[0] for path in sources() if "reference" in own_imports(path)}
    assert users - {"__init__.py"} <= {"reference", "_cli"}


def test_heuristics_use_no_array_and_no_clock():
    assert sources("_heuristics")
    for path in sources("_heuristics"):
        assert not {name.split(".")[0] for name in imports(path)} & {"numpy", "time", "os"}, path
        assert "_kernels" not in own_imports(path), path


@pytest.mark.parametrize("dtype", REAL_TYPES)
def test_each_variant_has_the_lanes_and_the_type_of_its_name(isa, dtype):
    (vector_bytes,) = (known.vector_bytes for known in isas_for() if known.name == isa)
    itemsize = np.dtype(dtype).itemsize
    kernels = [kernel for kernel in KERNELS if find_spec(variant_name(kernel, isa, dtype))]
    assert "primitives/gemm_tile" in kernels
    for kernel in kernels:
        module = _kernels.load(kernel, isa, dtype)
        symbol = "fastconv_variant_" + module.__name__.rpartition(".")[2]
        reported = (ctypes.c_int * 3).in_dll(ctypes.CDLL(module.__file__), symbol)
        assert list(reported) == [vector_bytes // itemsize, itemsize, vector_bytes], kernel


def test_the_emulators_list_names_tests_that_exist():
    for line in (CHECKOUT / "tests" / "emulated.txt").read_text().split():
        file, _, name = line.partition("[")[0].partition("::")
        assert f"def {name and name + '('}" in (CHECKOUT / "tests" / file).read_text(), line


def test_a_variant_that_was_not_built_is_not_found():
    assert find_spec(variant_name("primitives/gemm_tile", "mmx", "float32")) is None
    assert find_spec(variant_name("unknown", fc.available_isas()[0], "float32")) is None


def test_an_unbuilt_checkout_says_how_to_build_it(tmp_path):
    shutil.copytree(ROOT, tmp_path / "fastconv", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        try:
            import fastconv
        except ImportError as error:
            print(error)
    """
    assert "not built. In the checkout, run `make run`" in run_python(program)


@pytest.mark.parametrize(
    ("statement", "present", "absent"),
    [
        ("import fastconv", "fastconv", ("fastconv._public",)),
        ("from fastconv import *", "fastconv._network", ("fastconv._kernels.variants.",)),
        ("from fastconv import conv; conv([[1.0]], [[[1.0]]])", "fastconv._kernels.variants", ()),
    ],
)
def test_importing_and_a_first_call_load_nothing_heavy(statement, present, absent):
    program = f"import sys, numpy; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    loaded = run_python(program)
    heavy = (*absent, "scipy", "sqlite3", "logging", "torch", "onnx", "numpy.random", "fastconv.reference")
    assert present in loaded.split()
    assert not [name for name in loaded.split() if name.startswith(heavy)]


def test_the_environment_chooses_the_instruction_set():
    program = """
        import fastconv as fc
        try:
            print(fc.explain(fc.conv, [[1.0]], [[[1.0]]]).isa)
        except ValueError as error:
            print(error)
    """
    assert run_python(program, FASTCONV_ISA=fc.available_isas()[-1]) == fc.available_isas()[-1]
    assert run_python(program, FASTCONV_ISA="mmx").startswith("FASTCONV_ISA must be one of")


def modules_with_examples():
    paths = [path for path in sources() if path.suffix == ".py" and ">>> " in path.read_text()]
    return [
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
    ]


@pytest.mark.parametrize("name", modules_with_examples())
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    """From the source's own text, since public classes give `fastconv` as their module."""
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(tmp_path))
    module = pytest.importorskip(name) if ".interop." in name else importlib.import_module(name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (
            text := ast.get_docstring(node)
        ):
            where = getattr(node, "name", name)
            runner.run(
                doctest.DocTestParser().get_doctest(text, {}, where, module.__file__, 0), out=sys.stdout.write
            )
    assert runner.failures == 0
    assert runner.tries > 0


@pytest.mark.parametrize("indent", ["", "def test_it():\n    "])
def test_a_missing_extra_fails_the_full_run(tmp_path, indent):
    shutil.copy(CHECKOUT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_peer.py").write_text(f"import pytest\n{indent}pytest.importorskip('absent_peer')")
    program = f"""
        import sys, pytest
        sys.path.append({str(CHECKOUT / "tests")!r})
        pytest.main([{str(tmp_path)!r}, "-q", "-p", "no:cacheprovider", "--all-extras"])
    """
    printed = run_python(program, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "every extra must be installed" in printed
    assert "skipped" not in printed.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "machine", "thin"),
    [
        ("macosx-10.9-universal2", "x86_64", "macosx-10.9-x86_64"),
        ("macosx-10.13-universal2", "arm64", "macosx-10.13-arm64"),
        ("macosx-14.0-arm64", "arm64", None),
        ("macosx-11.0-x86_64", "arm64", None),
        ("linux-x86_64", "x86_64", None),
    ],
)
def test_a_universal_python_builds_for_its_machine(name, machine, thin, monkeypatch):
    pytest.importorskip("Cython")
    monkeypatch.chdir(CHECKOUT)
    expected = {"ARCHFLAGS": f"-arch {machine}", "_PYTHON_HOST_PLATFORM": thin} if thin else {}
    assert runpy.run_path("setup.py")["thin_platform"](name, machine) == expected
