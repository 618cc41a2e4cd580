"""The algorithms, one to a file, and their registry."""

from typing import Any

from fastconv._solvers.protocol import Solver

#: The solvers of each kind of problem. Of two with the same cost, the first wins.
REGISTRY: dict[str, tuple[Solver[Any, Any], ...]] = {}
