"""The algorithms, one to a file, and their registry."""

from typing import Any

from fastconv._solvers.protocol import Solver
from fastconv._solvers.rnn import Fused, Merged
from fastconv._solvers.rnn_backward import ThroughTime

#: The solvers of each kind of problem. Of two with the same cost, the first wins.
REGISTRY: dict[str, tuple[Solver[Any, Any], ...]] = {
    "rnn": (Fused(), Merged()),
    "rnn_backward": (ThroughTime(),),
}
