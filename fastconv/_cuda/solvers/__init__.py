"""The algorithms of CUDA devices, and their registry."""

from typing import Any

from fastconv._cuda.solvers.forward import General, Sliding
from fastconv._cuda.solvers.weights import Strips, Tiles

_FORWARD = (Sliding(), General())

#: The solvers of each kind of problem. The last takes every problem.
REGISTRY: dict[str, tuple[Any, ...]] = {
    "forward": _FORWARD,
    "transposed": _FORWARD,
    "weights": (Tiles(), Strips()),
}
