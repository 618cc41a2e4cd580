"""The tuning database's file. No connection outlives a read or a write, so a fork inherits none."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from math import inf
from pathlib import Path
from typing import Any

from fastconv._planner.tuning.location import FORMAT
from fastconv._planner.tuning.schema import MOST_RECORDS, Record, Scope

#: "fcnv", in the header's field for the program that a file belongs to.
APPLICATION_ID = 0x66636E76
_COLUMNS = {
    "device": str,
    "isa": str,
    "key": str,
    "method": str,
    "workspace_limit": int,
    "kernels": str,
    "problem": str,
    "solver": str,
    "config": str,
    "seconds": float,
    "default_seconds": float,
    "workers": int,
}
_SQL_TYPES = {str: "TEXT", int: "INTEGER", float: "REAL"}
_SCOPE = len(Scope._fields)
_MEND = "`fastconv cache clear` deletes it"


class UnusableError(OSError):
    """The file is damaged, foreign, locked or out of reach."""

    def __init__(self, path: str, reason: object, locked: bool = False) -> None:
        super().__init__(f"fastconv cannot use its tuning database {path}: {reason}")
        self.locked = locked


@contextmanager
def _transaction(path: str, writes: bool, patience: float) -> Iterator[Any]:
    """One transaction, committed unless it raises. Whatever goes wrong raises `UnusableError`."""
    try:
        import sqlite3
    except ImportError:
        raise UnusableError(path, "this Python has no sqlite3") from None
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError("it is not a file")
        if writes:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        # A reader has to roll back what a killed writer left. SQLite still opens a write-protected file.
        uri = f"{Path(path).absolute().as_uri()}?mode={'rwc' if writes else 'rw'}"
        with closing(sqlite3.connect(uri, timeout=patience, isolation_level=None, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        is_damaged = name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))
        reason = f"{error}; {_MEND}" if is_damaged else error
        raise UnusableError(path, reason, name.startswith("SQLITE_BUSY")) from None
    except (OSError, ValueError) as error:
        raise UnusableError(path, error) from None


def _is_new(connection: Any) -> bool:
    """Raises if the file is neither empty nor ours, so that nobody else's is ever written to."""
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if owner == version == 0 and connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
        return True
    if owner != APPLICATION_ID:
        raise ValueError("it belongs to another program; set FASTCONV_CACHE_DIR to another folder")
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this release reads format {FORMAT}; {_MEND}")
    return False


def read(path: str, patience: float) -> list[Record]:
    """The well-formed records, the oldest first. `patience` is the seconds to wait for a lock."""
    if not os.path.exists(path):
        return []
    with _transaction(path, False, patience) as connection:
        if _is_new(connection):
            return []
        query = f"SELECT {', '.join(_COLUMNS)} FROM records ORDER BY rowid DESC LIMIT {MOST_RECORDS}"
        rows = connection.execute(query).fetchall()
    types = list(_COLUMNS.values())
    typed = (row for row in reversed(rows) if list(map(type, row)) == types)
    records = (Record(Scope(*row[:_SCOPE]), *row[_SCOPE:]) for row in typed)
    return [record for record in records if 0 < record.seconds < inf and 0 < record.default_seconds < inf]


def write(path: str, record: Record, patience: float) -> None:
    """Add a record in place of any with the same scope, making the folder and the file if need be."""
    with _transaction(path, True, patience) as connection:
        if _is_new(connection):
            columns = ", ".join(f"{name} {_SQL_TYPES[kind]}" for name, kind in _COLUMNS.items())
            scope = ", ".join([*_COLUMNS][:_SCOPE])
            connection.execute(f"CREATE TABLE records ({columns}, UNIQUE ({scope}))")
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT}")
        marks = ", ".join("?" * len(_COLUMNS))
        connection.execute(f"INSERT OR REPLACE INTO records VALUES ({marks})", (*record.scope, *record[1:]))
        oldest = f"SELECT rowid FROM records ORDER BY rowid DESC LIMIT -1 OFFSET {MOST_RECORDS}"
        connection.execute(f"DELETE FROM records WHERE rowid IN ({oldest})")
