"""The search, for every pass and device: screen the candidates, then race the best against the default."""

from collections.abc import Callable, Sequence
from itertools import islice
from math import inf, nan
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from fastconv._planner.select import Candidates, Choice, debug, select_solver
from fastconv._planner.tuning.samples import relative_error

#: Returns once its outputs are written.
TimedRun = Callable[[], object]

#: A rival must take at most this share of the default's time; and this, if there was no time for a race.
CLEAR_WIN, SURE_WIN = 0.95, 0.75
#: The reduced set: solvers estimated, and then measured, within these factors of the best; configs of each.
ESTIMATED_REACH, MEASURED_REACH, REDUCED_CONFIGS = 8.0, 1.6, 8
#: The share of the budget that is kept for the race.
_RACE_SHARE = 0.3
_FINALISTS, _ROUNDS = 3, 7
#: A turn lasts this long, and each of its samples at least this long.
_TURN_SECONDS, _SAMPLE_SECONDS = 2e-3, 50e-6
#: A run this long needs no other to warm up for it.
_LONG_SECONDS = 0.03


class Trial(NamedTuple):
    """Runs one problem on arrays of its own."""

    outputs: Sequence[Any]
    #: Makes the program of a choice. The run writes all of `outputs`.
    bind: Callable[[Choice], TimedRun]
    tolerance: float  #: of `relative_error`
    #: Gives an output as a NumPy array.
    download: Callable[[Any], Any] = lambda output: output


class Outcome(NamedTuple):
    default: Choice
    winner: Choice
    default_seconds: float
    seconds: float
    screened: dict[Choice, float]  #: the seconds of each candidate that was right
    rejected: dict[Choice, str]  #: the fault of each that was not
    complete: bool  #: whether the budget sufficed


def fastest_sample(run: TimedRun, expected: float) -> float:
    """Seconds per call in the best sample of one turn. `expected` is a guess at it."""
    calls = max(1, int(_SAMPLE_SECONDS / expected))
    best, samples, end = inf, 0, perf_counter() + _TURN_SECONDS
    while samples < (2 if expected < _LONG_SECONDS else 1) or perf_counter() < end:
        start = perf_counter()
        for _ in range(calls):
            run()
        best, samples = min(best, (perf_counter() - start) / calls), samples + 1
    return max(best, 1e-9)


class Search:
    """`deadline` is on the clock of `perf_counter`."""

    def __init__(self, candidates: Candidates, trial: Trial, deadline: float) -> None:
        self._candidates, self._trial, self._deadline = candidates, trial, deadline
        self._screening_ends = deadline - _RACE_SHARE * (deadline - perf_counter())
        self._seconds: dict[Choice, float] = {}
        self._rejected: dict[Choice, str] = {}
        self._expected: list[Any] = []
        self._complete = True

    def run(self, method: str, exhaustive: bool, holder: Choice | None = None) -> Outcome:
        """`holder` won an earlier search. It is not displaced by one that had no time to race it."""
        candidates, seconds = self._candidates, self._seconds
        default = select_solver(candidates, method)
        self._screen(default)
        if holder is not None:
            self._try(holder, seconds[default])
        unit = max(1, candidates.cost(default))
        defaults = map(candidates.default_of, candidates.allowed(method))
        costs = {choice: candidates.cost(choice) / unit for choice in defaults}
        for choice in sorted(costs, key=costs.__getitem__):
            if exhaustive or costs[choice] <= ESTIMATED_REACH:
                self._try(choice, seconds[default] * costs[choice])
        for choice, guess in self._variations([choice for choice in costs if choice in seconds], exhaustive):
            self._try(choice, guess)
        winner, share, default_seconds = self._race(default, holder)
        times = default_seconds, share * default_seconds
        return Outcome(default, winner, *times, seconds, self._rejected, self._complete)

    def _variations(self, defaults: list[Choice], exhaustive: bool) -> list[tuple[Choice, float]]:
        """Other configs and a guess at their times. Those of faster solvers come earlier."""
        best, ranked, most = min(self._seconds.values()), [], None if exhaustive else REDUCED_CONFIGS
        for default in defaults:
            seconds = self._seconds[default]
            if exhaustive or seconds <= MEASURED_REACH * best:
                choices = enumerate(islice(self._candidates.variations(default), most), 1)
                ranked += [(i * (seconds / best) ** 4, choice, seconds) for i, choice in choices]
        return [(choice, seconds) for _, choice, seconds in sorted(ranked, key=lambda item: item[0])]

    def _try(self, choice: Choice, guess: float) -> None:
        if choice in self._seconds or choice in self._rejected:
            return
        if perf_counter() + guess * (3 if guess < _LONG_SECONDS else 1) > self._screening_ends:
            self._complete = False
            return
        try:
            self._screen(choice)
        except Exception as error:  # a rival's fault must not cost the caller a result
            self._rejected[choice] = f"{type(error).__name__}: {error}"
        verdict = self._rejected.get(choice) or f"{self._seconds[choice] * 1e6:.1f} us"
        debug("# tried %s %s: %s", choice.solver.name, choice.config, verdict)

    def _screen(self, choice: Choice) -> None:
        """Check a candidate against the first that was screened, and time it briefly."""
        run, outputs = self._trial.bind(choice), self._trial.outputs
        for output in outputs:
            output.fill(127 if output.dtype.kind in "iu" else nan)
        start = perf_counter()
        run()
        first = max(perf_counter() - start, 1e-9)
        outputs = list(map(self._trial.download, outputs))
        if not self._expected:
            self._expected = [output.copy(order="K") for output in outputs]
        elif (error := relative_error(outputs, self._expected)) > self._trial.tolerance:
            self._rejected[choice] = f"its result is off by {error:.1e}"
            return
        is_late = perf_counter() + first > self._screening_ends
        is_known = first > _LONG_SECONDS and (bool(self._seconds) or is_late)
        self._seconds[choice] = first if is_known else min(first, fastest_sample(run, first))

    def _race(self, default: Choice, holder: Choice | None) -> tuple[Choice, float, float]:
        """The winner, its share of the default's time, and that time. Turns alternate, so drift cancels."""
        seconds = self._seconds
        quickest = sorted(seconds, key=seconds.__getitem__)[: _FINALISTS + 1]
        finalists = [choice for choice in quickest if seconds[choice] < 1.05 * seconds[default]]
        entrants = list(dict.fromkeys([default, *finalists, *([holder] if holder in seconds else [])]))
        turns = self._turns(entrants) if len(entrants) > 1 else {}
        turns = turns or {choice: [seconds[choice]] for choice in entrants}
        own = turns[default]
        shares = {
            choice: max(median(map(float.__truediv__, times, own)), min(times) / min(own))
            for choice, times in turns.items()
        }
        raced = len(own) >= 3
        best = min(shares, key=shares.__getitem__)
        winner = best if shares[best] <= (CLEAR_WIN if raced else SURE_WIN) else default
        if holder is not None and holder not in self._rejected:
            displaced = holder in shares and (raced or shares[winner] <= SURE_WIN * shares[holder])
            winner = winner if displaced else holder
        return winner, shares.get(winner, 1.0), min(own)

    def _turns(self, entrants: list[Choice]) -> dict[Choice, list[float]]:
        """The seconds of each entrant in each round that the budget allows."""
        seconds = self._seconds
        each = (seconds[c] * (2 if seconds[c] < _LONG_SECONDS else 1) for c in entrants)
        round_seconds = sum(max(_TURN_SECONDS, turn) for turn in each)
        runs: dict[Choice, TimedRun] = {}
        turns: dict[Choice, list[float]] = {}
        for _ in range(_ROUNDS):
            if perf_counter() + round_seconds > self._deadline:
                break
            runs = runs or {choice: self._trial.bind(choice) for choice in entrants}
            for choice, run in runs.items():
                turns.setdefault(choice, []).append(fastest_sample(run, seconds[choice]))
        return turns
