"""What the rest of the package knows of the stand-ins for arrays with which `Network` calls a function."""

from collections.abc import Callable
from typing import Any


class Traced:
    """It passes for an array in the arguments of a program, and has the call recorded in place of run."""

    __slots__ = ()

    def record_call(
        self, build: Callable[..., Any], arguments: tuple[Any, ...], out: Any, options: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def record_change(self, function: Callable[..., None], source: Any, *targets: Any) -> None:
        """Have ``function(source, *targets)`` change the targets after each call. Any may be traced."""
        raise NotImplementedError

    def record_draw(self, rng: Any, count: int) -> Any:
        """So many float32 arrays of its shape, stacked, which each call draws anew from [0, 1)."""
        raise NotImplementedError


class TracedCall(Exception):
    """Ends the reading of a call's arguments at the first that is `Traced`, and holds that."""
