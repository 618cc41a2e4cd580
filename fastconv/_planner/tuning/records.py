"""This process's view of the tuning database. While there is no database, it imports and opens nothing."""

import os
import re
import threading
import warnings

from fastconv._core.sizes import fixed, sizes_in
from fastconv._core.version import VERSION
from fastconv._kernels.calls.cache import forget_programs
from fastconv._planner.tuning.location import database_path
from fastconv._planner.tuning.schema import MOST_RECORDS, Record, Scope

#: Seconds to wait for another process's lock; and once the file has given trouble.
_PATIENCE, _SHORT_PATIENCE = 2.0, 0.01
#: By device, instruction set and the key less its numbers; and then by the whole key.
_Index = dict[tuple[str, str, str], dict[str, tuple[Record, ...]]]
_NUMBER = re.compile(r"(?<!\w)-?\d{1,20}")


class Records:
    """The file's records, read again whenever it changes, and those that could not be written to it."""

    def __init__(self) -> None:
        self._path = ""
        self._stamp: tuple[int, ...] | None = None
        self._saved: list[Record] = []
        self._unsaved: dict[Scope, Record] = {}
        self._index: _Index = {}
        self._troubled: set[str] = set()
        self.renew_locks()

    def renew_locks(self) -> None:
        self._lock = threading.RLock()
        #: Held during a search: two at once would spoil each other's timings.
        self.searching = threading.RLock()

    def of(self, problem: object, device: str, isa: str) -> tuple[Record, ...]:
        """The records of a problem. They are yet to be checked against the solvers.

        A record is for one exact size. So the problem's sizes are held to those of its records, or else
        compared with those of every other, which keeps them out of its program's range.
        """
        path = database_path()
        if path != self._path or _stamp_of(path) != self._stamp:
            self._refresh(path)
        if not self._index:
            return ()
        key, sizes = repr(problem), sizes_in(problem)
        similar = self._index.get((device, isa, _NUMBER.sub("", key)), {})
        if key in similar:
            fixed(problem)
            return similar[key]
        ints_first = sorted(range(len(sizes)), key=lambda i: type(sizes[i]) is not int)
        for other in similar:
            numbers = _NUMBER.findall(other)
            any(sizes[i] != int(numbers[i]) for i in ints_first if i < len(numbers))
        return ()

    def add(self, record: Record) -> None:
        """Store a record. If the file will not take it, it lasts as long as this process."""
        from fastconv._planner.tuning import database

        path = database_path()
        with self._lock:
            self._refresh(path)
            self._unsaved = dict([*self._unsaved.items(), (record.scope, record)][-MOST_RECORDS:])
            try:
                database.write(path, record, self._patience(path))
            except database.UnusableError as error:
                self._publish()
                self._warn(error)
            else:
                del self._unsaved[record.scope]
                self._saved = [*self._saved[1 - MOST_RECORDS :], record]
                self._publish()

    def clear(self) -> None:
        """Delete the file, and forget every record."""
        path = database_path()
        with self._lock:
            for name in (path, f"{path}-journal"):
                if os.path.lexists(name):
                    os.remove(name)
            self._unsaved.clear()
            self._troubled.discard(path)
            self._refresh(path)

    def _refresh(self, path: str) -> None:
        with self._lock:
            stamp, trouble = _stamp_of(path), None
            if path != self._path:
                self._unsaved.clear()
            if path != self._path or stamp is None:
                self._saved = []
            if stamp is not None and (path, stamp) != (self._path, self._stamp):
                from fastconv._planner.tuning import database

                try:
                    self._saved = database.read(path, self._patience(path))
                except database.UnusableError as error:
                    trouble, stamp = error, () if error.locked else stamp  # a lock may go: look again
            self._publish()
            self._path, self._stamp = path, stamp
            if trouble is not None:
                self._warn(trouble)

    def _publish(self) -> None:
        index: _Index = {}
        for scope, record in ({record.scope: record for record in self._saved} | self._unsaved).items():
            if scope.kernels == VERSION:
                similar = index.setdefault((scope.device, scope.isa, _NUMBER.sub("", scope.key)), {})
                similar[scope.key] = (*similar.get(scope.key, ()), record)
        if index != self._index:
            self._index = index
            forget_programs()

    def _patience(self, path: str) -> float:
        return _SHORT_PATIENCE if path in self._troubled else _PATIENCE

    def _warn(self, error: Exception) -> None:
        if self._path not in self._troubled:
            self._troubled.add(self._path)
            message = f"{error}. Results are still right, but tuning lasts only as long as this process."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _stamp_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


RECORDS = Records()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RECORDS.renew_locks)
