"""One case of a race: build the entrants, check their results, and time those that are right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from benchmarks.entrants import Entrant, Peers, Setup, load_peers, ours
from benchmarks.harness import low_precision
from benchmarks.harness.cases import Case, RnnCase
from benchmarks.harness.checks import check_close, check_conv, check_rnn
from benchmarks.harness.timing import Effort, best_times
from benchmarks.models import Model


@dataclass
class Outcome:
    """Seconds per call of each entrant, and the error that kept out any library."""

    family: str
    name: str
    flops: int = 0
    solver: str = ""
    seconds: float | None = None
    peer_seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def gflops(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.seconds else None

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peer_seconds.values()) / self.seconds if self.seconds and self.peer_seconds else None

    def seconds_of(self, peer: str) -> float | None:
        """The time of a peer's fastest entrant."""
        return min(
            (time for name, time in self.peer_seconds.items() if name.split()[0] == peer), default=None
        )


def race_case(case: Case, setup: Setup, peers: Peers, effort: Effort) -> Outcome:
    """Race one case. An error on our side is recorded, so that it does not cost the other cases."""
    kind, check = ("rnn", check_rnn) if isinstance(case, RnnCase) else ("conv", check_conv)
    # A convolution has two gradients, each as much work as the forward pass, which an RNN also runs.
    passes = (3 if kind == "rnn" else 2) if setup.gradients else 1
    outcome = Outcome(case.family, case.name, passes * case.flops)
    try:
        arrays = low_precision.arrays_of(case, setup.dtype)
        entrant, outcome.solver = getattr(ours, kind)(case, arrays, setup)
        results = entrant.results()
        if setup.dtype in low_precision.DTYPES:
            low_precision.check(case, arrays, results, setup.dtype, setup.gradients)
        else:
            check(case, arrays, results, setup.gradients)
        if isinstance(arrays, low_precision.IntegerArrays):
            entrant, _ = ours.conv(case, wide := arrays.widened(), setup)
            low_precision.check(case, wide, entrant.results(), setup.dtype, False)
    except Exception as error:
        outcome.errors[ours.NAME] = describe(error)
        return outcome
    race_peers(
        outcome, entrant, results, peers, lambda peer: getattr(peer, kind)(case, arrays, setup), effort
    )
    return outcome


def race_model(model: Model, setup: Setup, peers: Peers, effort: Effort) -> Outcome:
    """Race one model, whose results are checked against ONNX Runtime's whether that is timed or not."""
    outcome = Outcome(model.family, model.name)
    try:
        path, feeds = model.path(), model.feeds()
        entrant = ours.model(path, feeds, setup)
        results = entrant.results()
        check_close(
            results, onnx_runtime().open_session(path, setup).run(None, feeds), "float32", model.tolerance
        )
    except Exception as error:
        outcome.errors[ours.NAME] = describe(error)
        return outcome
    race_peers(
        outcome, entrant, results, peers, lambda peer: peer.model(path, feeds, setup), effort, model.tolerance
    )
    return outcome


def onnx_runtime() -> ModuleType:
    peers = load_peers(["onnxruntime"])
    if peers.missing:
        raise ImportError('models are checked against ONNX Runtime: pip install ".[peers]"')
    return peers.modules["onnxruntime"]


def race_peers(
    outcome: Outcome,
    entrant: Entrant,
    results: Sequence[np.ndarray],
    peers: Peers,
    entrants_of: Callable[[ModuleType], list[Entrant]],
    effort: Effort,
    tolerance: float | None = None,
) -> None:
    """Time our `entrant` against the peers' entrants that agree with its `results`, into `outcome`."""
    rivals = []
    for name, module in peers.modules.items():
        try:
            for rival in entrants_of(module):
                if results[0].dtype == np.uint8:
                    low_precision.check_integers(rival.results(), results)
                else:
                    check_close(rival.results(), results, results[0].dtype.name, tolerance)
                rivals.append(rival)
        except Exception as error:
            outcome.errors[name] = describe(error)
    outcome.seconds, *times = best_times([entrant, *rivals], effort)
    outcome.peer_seconds = {rival.name: time for rival, time in zip(rivals, times, strict=True)}


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
