"""Sphinx's settings. `make docs` builds the Markdown pages and the docstrings into one site."""

import sys
from importlib import import_module
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.logging import getLogger

import fastconv

SUBMODULES = (
    "ops",
    "reference",
    "signal",
    "ndimage",
    "interop.scipy",
    "interop.torch",
    "interop.onnx",
    "interop.dask",
)
PUBLIC_MODULES = ("fastconv", *(f"fastconv.{name}" for name in SUBMODULES))

project = "fastconv"
release = fastconv.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[1])]  # the second has `benchmarks`
extensions += ["operator_tables", "figure_tables"]

myst_heading_anchors = 4
default_role = "py:obj"  # in a docstring, `conv` is a link if there is such a name
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"  # the docstrings give the types
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
autosummary_generate = False
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"fastconv {release}"
html_show_copyright = False
html_copy_source = False


def link_to_scipy(
    app: Sphinx, env: BuildEnvironment, node: pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Link the drop-ins to their originals, without intersphinx's download."""
    if not (name := node["reftarget"]).startswith(("scipy.signal.", "scipy.ndimage.")):
        return None
    address = f"https://docs.scipy.org/doc/scipy/reference/generated/{name}.html"
    return nodes.reference("", "", text, refuri=address)


def check_coverage(app: Sphinx, env: BuildEnvironment) -> None:
    """Warn of a public name that the reference lacks. autodoc silently skips one with no docstring."""
    described = env.get_domain("py").data["objects"]
    for module in PUBLIC_MODULES:
        is_drop_in = module in ("fastconv.signal", "fastconv.ndimage")  # their other names are SciPy's own
        for name in import_module(module).__all__:
            if f"{module}.{name}" not in described and (
                not is_drop_in or name in vars(import_module(module))
            ):
                getLogger(__name__).warning("%s.%s is missing from docs/api", module, name)


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", check_coverage)
    app.connect("missing-reference", link_to_scipy)
