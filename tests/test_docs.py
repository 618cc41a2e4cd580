"""The manual's examples run, and its links lead somewhere.

The Python blocks of a page run in order, in one namespace. A block is only compiled if the line before it is
a comment such as ``<!-- not run: needs a GPU -->``.
"""

import re
from pathlib import Path

import pytest

import fastconv as fc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?P<skip><!-- not run: .+ -->\n)?```python\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
OPTIONAL_PACKAGES = ("dask", "ml_dtypes", "onnx", "torch")


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def links(page):
    """The file and the anchor of each relative link."""
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    text, namespace, tune = read(page), {}, fc.tune
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fc, "tune", lambda *args, **options: tune(*args, **{**options, "budget": 0.1}))
    with fc.config_context():  # ends what an example sets
        for block in blocks:
            lines_before = "\n" * text.count("\n", 0, block.start("code"))
            code = compile(lines_before + block["code"], str(page), "exec")
            if not block["skip"]:
                for package in OPTIONAL_PACKAGES:
                    if re.search(rf"^(import|from) .*\b{package}\b", block["code"], re.MULTILINE):
                        pytest.importorskip(package)
                exec(code, namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES[1:]} <= listed
