"""What the tuning database holds."""

from typing import NamedTuple

from fastconv._core.version import VERSION

#: The database keeps the newest this many.
MOST_RECORDS = 10_000


class Scope(NamedTuple):
    """What a search was made for. The thread count is no part of it, since it must not change the bits."""

    device: str
    isa: str
    key: str  #: the ``repr`` of the problem
    method: str
    limit: int  #: ``workspace_limit``; -1 for none
    kernels: str = VERSION


class Record(NamedTuple):
    """The winner of one search."""

    scope: Scope
    problem: str  #: for people
    solver: str
    config: str  #: its ``repr``
    seconds: float
    default_seconds: float
    workers: int
