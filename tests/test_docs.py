"""The manual's examples run, and its links lead somewhere.

The Python blocks of a page run in order, in one namespace; those that use CuPy need a GPU. Of the shell
blocks, the ``fastconv`` commands run. Those that install, build or race are checked as far as is quick.
"""

import argparse
import re
import shlex
import tomllib
from importlib import import_module
from inspect import isfunction, signature
from pathlib import Path

import pytest
from support.gpu import missing_gpu

import fastconv as fc
from benchmarks.__main__ import COMMANDS
from fastconv import _cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^```sh\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
OPTIONAL_PACKAGES = ("dask", "keras", "ml_dtypes", "onnx", "torch")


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


@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras.*")
@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    text, namespace, tune = read(page), {}, fc.tune
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fc, "tune", lambda *args, **options: tune(*args, **{**options, "budget": 0.1}))
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    with fc.config_context():  # ends what an example sets
        for block in blocks:
            code = "\n" * text.count("\n", 0, block.start("code")) + block["code"]
            for package in OPTIONAL_PACKAGES:
                if re.search(rf"^(import|from) .*\b{package}\b", code, re.MULTILINE):
                    pytest.importorskip(package)
            if "import cupy" in code and missing_gpu():
                pytest.skip(missing_gpu())
            exec(compile(code, str(page), "exec"), namespace)


def commands(start):
    """The words after `start`, of each line of a shell block that begins so."""
    lines = [line for page in PAGES for block in SHELL.findall(read(page)) for line in block.splitlines()]
    found = [line.removeprefix(start).partition(" > ")[0] for line in lines if line.startswith(start)]
    assert found
    return [shlex.split(line, comments=True) for line in found]


@pytest.mark.usefixtures("cache_folder")
def test_fastconv_commands_run(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N,3,H,W] x) => (float[N,3,H,W] y) {y = Relu(x)}'
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    briefly = {"bench": ["--time", "0.001", "--no-check"], "tune": ["--budget", "0.1"]}
    for words in commands("fastconv "):
        assert _cli.main(words + briefly.get(words[0], [])) == 0, words


def test_programs_take_the_options_shown(monkeypatch):
    class ParsedError(Exception):
        pass

    def parse_and_stop(parser, argv=None):
        assert parser.parse_known_args(argv)[1] == []
        raise ParsedError

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for name, *words in commands("python -m benchmarks "):
        with pytest.raises(ParsedError):
            import_module(f"benchmarks.{COMMANDS[name][0]}").main(words)
    for name, *_ in commands("python docs/examples/"):
        assert (ROOT / "docs" / "examples" / name).is_file()


def test_the_targets_and_extras_shown_exist():
    rules = " ".join(re.findall(r"^(?:\.PHONY:|FLAVOURS :=)(.*)", read(ROOT / "Makefile"), re.MULTILINE))
    assert {target for target, *_ in commands("make ")} <= set(rules.split())
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    assert {words[0] for words in commands("pip install ")} <= {".", *(f".[{name}]" for name in extras)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_is_within_two_links_of_the_readme():
    listed = {target for target, _ in links(ROOT / "README.md") if target.suffix == ".md"}
    listed |= {target for page in listed for target, _ in links(page)}
    assert {page.resolve() for page in PAGES[1:] if page.name != "index.md"} <= listed


@pytest.fixture
def tables(monkeypatch):
    for package in ("sphinx", "onnx", "ml_dtypes"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(ROOT / "docs")
    return import_module("operator_tables")


def test_the_table_of_functions_has_what_they_are_known_to_do(tables):
    rows = tables.function_rows()
    assert list(rows["conv"].values()) == ["yes", "yes", "yes", "yes", "float64", "float32", "yes", "yes"]
    assert [rows[name]["`Quantized`"] for name in ("max_pool", "linear", "lstm")] == ["yes", "no", "float32"]
    assert [rows[name]["gradient"] for name in ("resize", "conv_backward_data")] == ["yes", "no"]
    on_cuda = {name for name, row in rows.items() if row["CUDA"] == "yes"}
    assert on_cuda == {"conv", "conv_transpose", "conv_backward_data", "conv_backward_weights"}


def test_the_table_of_functions_has_every_one_that_takes_an_input(tables):
    functions = {name: getattr(fc, name) for name in fc.__all__}
    first = {name: [*signature(own).parameters][:1] for name, own in functions.items() if isfunction(own)}
    assert {name for name in first if first[name] in (["x"], ["a"], ["dy"])} == {*tables.CALLS} - {
        "ops.relu()"
    }


def test_the_list_of_onnx_operators_has_known_ones_in_their_places(tables):
    supported, contributed, refused = map(set, tables.onnx_operators().values())
    assert {"Conv", "Constant", "Loop", "LSTM", "Mish"} <= supported
    assert "QGemm" in contributed
    assert {"Attention", "MaxRoiPool"} <= refused - supported
