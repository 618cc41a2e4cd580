"""The tuning database: who reads it, who writes it, and what a bad one costs."""

import os
import sqlite3
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.convolutions import case
from support.processes import run_python

import fastconv as fc
from fastconv._planner.tuning import database, records
from fastconv._planner.tuning.location import database_path

pytestmark = pytest.mark.usefixtures("cache_folder")


def call_of(length):
    return case("conv", (3, 4), (length,), (2,))


def tune(call):
    return fc.tune(fc.conv, *call.args, **call.options, budget=0.005)


def execute(statement):
    with closing(sqlite3.connect(database_path(), isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A database with a record for `call_of(50)`, which this process has not yet read."""
    tune(call_of(50))
    moved = Path(database_path()).parent.rename(tmp_path / "a folder? #2 \u00e9%20")
    monkeypatch.setenv("FASTCONV_CACHE_DIR", str(moved))
    return Path(database_path())


def warnings_of_a_job():
    """Convolves and tunes several problems, and holds every result to the reference."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in map(call_of, (50, 51, 52)):
            call.hold(call.run(), call.explain())
            assert tune(call).tuned
            call.hold(call.run(), call.explain())
        assert call_of(50).explain().tuned
    return [str(warning.message) for warning in caught]


def test_another_process_uses_the_record_and_writes_nothing(path):
    before, plan = (path.read_bytes(), os.listdir(path.parent)), call_of(50).explain()
    program = """
        import fastconv as fc
        from support.convolutions import case
        plan = case("conv", (3, 4), (50,), (2,)).explain()
        print(plan.tuned, plan.method, plan.config)
    """
    assert run_python(program) == f"True {plan.method} {plan.config}"
    assert (path.read_bytes(), os.listdir(path.parent)) == before


def test_without_a_database_nothing_is_imported_or_made(cache_folder):
    program = """
        import sys, fastconv as fc
        fc.conv([[1.0, 2]], [[[1.0, 2]]])
        print([name for name in sys.modules if "sqlite" in name or name.endswith(".database")])
    """
    assert run_python(program) == "[]"
    assert not cache_folder.exists()


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTCONV_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Path(database_path()).parent == tmp_path / "fastconv"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert Path(database_path()).is_relative_to(tmp_path / "home")


@pytest.mark.parametrize(
    "change",
    [
        "device = 'Another CPU'",
        "isa = 'mmx'",
        "kernels = '0.0.1'",
        "solver = 'unknown'",
        "solver = 'depthwise_width'",
        "config = 'DenseConfig(vectors=99, depth_block=0, band_kb=-1)'",
        "config = x'ff00'",
        "config = CAST(x'ff00' AS TEXT)",
        "config = NULL",
        "workspace_limit = 'none'",
        "seconds = 0",
    ],
)
def test_a_record_that_does_not_fit_is_passed_over(path, change):
    execute(f"UPDATE records SET {change}")
    assert not call_of(50).explain().tuned
    assert warnings_of_a_job() == []


def _foreign(path):
    path.unlink()
    execute("CREATE TABLE records (owner TEXT)")


DAMAGE = {
    "truncated": lambda path: os.truncate(path, 4500),
    "cut in its header": lambda path: os.truncate(path, 40),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xa5" * 8192),
    "text": lambda path: path.write_text("not a database\n" * 99),
    "foreign": _foreign,
    "foreign, of the same format": lambda path: execute("PRAGMA application_id = 7"),
    "newer": lambda path: execute("PRAGMA user_version = 2"),
    "no table": lambda path: execute("DROP TABLE records"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_costs_one_warning_and_is_left_as_it_is(path, damage):
    DAMAGE[damage](path)
    before = path.read_bytes()
    (message,) = warnings_of_a_job()
    assert str(path) in message
    assert path.read_bytes() == before
    records.RECORDS.clear()
    assert warnings_of_a_job() == []


def test_an_empty_file_is_a_new_database(path):
    path.write_bytes(b"")
    assert warnings_of_a_job() == []
    assert len(execute("SELECT * FROM records")) == 3


@pytest.mark.parametrize("obstacle", ["folder", "pipe", "file above"])
def test_a_path_that_cannot_be_a_database_costs_one_warning(path, obstacle):
    path.unlink()
    if obstacle == "file above":
        path.parent.rmdir()
        path.parent.write_text("")
    else:
        (os.mkdir if obstacle == "folder" else os.mkfifo)(path)
    assert len(warnings_of_a_job()) == 1


def test_a_read_only_file_is_still_read(path):
    # Permissions do not hold root back, but SQLite obeys the write version in the header.
    with path.open("r+b") as file:
        file.seek(18)
        file.write(b"\3")
    path.chmod(0o444)
    assert call_of(50).explain().tuned
    (message,) = warnings_of_a_job()
    assert "readonly" in message


def test_a_locked_file_costs_one_warning_and_is_read_once_free(path, monkeypatch):
    monkeypatch.setattr(records, "_PATIENCE", 0.01)
    with closing(sqlite3.connect(path, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.warns(RuntimeWarning, match="locked") as caught:
            assert [call_of(50).explain().tuned, tune(call_of(51)).tuned] == [False, True]
    assert len(caught) == 1
    assert call_of(50).explain().tuned


def test_a_reader_rolls_back_what_a_killed_writer_left(path):
    """With a cache of one page, SQLite changes the file itself before the commit."""
    before = path.read_bytes()
    run_python(f"""
        import os, sqlite3
        connection = sqlite3.connect({str(path)!r}, isolation_level=None)
        for statement in ("PRAGMA cache_size = 1", "BEGIN IMMEDIATE", "DELETE FROM records"):
            connection.execute(statement)
        connection.executemany("INSERT INTO records (key) VALUES (?)", [(f"{{i:4000}}",) for i in range(99)])
        os._exit(0)
    """)
    assert path.read_bytes() != before
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert call_of(50).explain().tuned
    assert list(path.parent.iterdir()) == [path]


def test_four_processes_write_at_once():
    program = """
        import warnings, fastconv as fc
        from support.convolutions import case
        warnings.simplefilter("error")
        for length in [20, *range({0}, {0} + 8)]:
            call = case("conv", (3, 4), (length,), (2,))
            assert fc.tune(fc.conv, *call.args, budget=0.001).tuned
            call.hold(call.run(), call.explain())
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_python, [program.format(first) for first in (100, 200, 300, 400)]))
    assert execute("SELECT count(*) FROM records") == [(33,)]
    assert call_of(407).explain().tuned


def test_only_the_newest_records_are_kept(monkeypatch):
    monkeypatch.setattr(database, "MOST_RECORDS", 2)
    for length in (50, 51, 50, 52):
        tune(call_of(length))
    assert len(execute("SELECT * FROM records")) == 2
    assert [call_of(length).explain().tuned for length in (50, 51, 52)] == [True, False, True]
