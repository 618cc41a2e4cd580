"""Reads which of a package's modules import which, from Python and Cython sources."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

SUFFIXES = (".py", ".pyx", ".pxd")
_CYTHON_IMPORT = re.compile(r"^ *((?:from +[\w.]+ +)?c?import +(?:\([^)]*\)|.*))", re.MULTILINE)


def _tree(path):
    if path.suffix == ".py":
        return ast.parse(path.read_text())
    code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
    return ast.parse(re.sub(r"\bcimport\b", "import", "\n".join(_CYTHON_IMPORT.findall(code))))


def imported_names(path, root):
    """The dotted names that a source of the package at `root` imports, wherever in the file."""
    names, package = [], path.relative_to(root.parent).parts[:-1]
    for node in ast.walk(_tree(path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            names += [".".join(filter(None, (*start, node.module, alias.name))) for alias in node.names]
    return names


def module_of(path, root):
    return ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")


def import_graph(root):
    """For each module, those that it imports. A .pyx and its .pxd are one module."""
    paths = [path for path in sorted(root.rglob("*")) if path.suffix in SUFFIXES]
    graph = {module_of(path, root): set() for path in paths}
    for path in paths:
        module = module_of(path, root)
        for name in imported_names(path, root):
            while name and name not in graph:
                name = name.rpartition(".")[0]
            graph[module] |= {name} - {"", module}
    return graph


def find_circle(graph):
    """Modules of which each imports the next, and the last is the first; or None."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None
