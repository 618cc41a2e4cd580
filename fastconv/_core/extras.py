"""The error for a host library that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of the adapter that has this name, as its extra has."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"fastconv.interop.{extra} needs {error.name}: pip install 'fastconv[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
