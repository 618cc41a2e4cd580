"""Finds into how many parts to cut each axis, so that a team's rounds of tasks are full."""

from collections.abc import Callable
from math import prod
from operator import floordiv
from typing import NamedTuple

from fastconv._heuristics import costs

Parts = tuple[int, ...]
Cost = Callable[[Parts], float]
Check = Callable[[Parts], bool]

#: With so many equal tasks for each thread, any count of them gives a balance of 6/7 or more.
ENOUGH_ROUNDS = 6
#: The search ends at a good balance. Below a fair one, it also changes two axes at once.
GOOD, FAIR = 0.94, 0.87


class Scored(NamedTuple):
    score: float  #: the time, weighted against idle threads
    parts: Parts
    box_cycles: float
    time: float
    balance: float


class PartitionSearch:
    """A local search among the cuts of axes that have `units` each. `skew` is that of `Tiling`.

    `cycles` is the time of a cut's largest box, and `fits` says whether that box is allowed.
    """

    def __init__(self, units: Parts, threads: int, skew: float, cycles: Cost, fits: Check) -> None:
        self.units, self.threads, self.skew, self.cycles, self.fits = units, threads, skew, cycles, fits
        self.axes = [axis for axis, count in enumerate(units) if count > 1]
        self.negated, self.total = [-count for count in units], prod(units)

    def balance(self, parts: Parts) -> float:
        return self.scored(parts, 1).balance

    def scored(self, parts: Parts, box_cycles: float) -> Scored:
        """The slowest thread has the largest box, and then one of mean size in each round."""
        tasks, boxes = prod(parts), self.total / abs(prod(map(floordiv, self.negated, parts)))
        time = self.skew + (tasks - 1) // self.threads * boxes / tasks
        balance = boxes / (time * self.threads)
        time *= box_cycles
        return Scored(time * (1 + costs.IDLE_WEIGHT * (1 - balance)), parts, box_cycles, time, balance)

    def quickest(self, start: Parts) -> Scored:
        best, seen = self.scored(start, self.cycles(start)), {start}
        work = best.time * best.balance * self.threads
        while best.balance < GOOD:
            better = self._improved(best, self._near(best.parts), seen, work)
            if better is best and best.balance < FAIR:
                better = self._improved(best, self._far(best.parts), seen, 0.9 * work)
            if better is best:
                break
            best = better
        return best

    def _improved(self, best: Scored, others: set[Parts], seen: set[Parts], work: float) -> Scored:
        """No cut is taken to need less than `work` in all, so most are ruled out by their balance alone."""
        others -= seen
        seen |= others
        for balance, parts in sorted(zip(map(self.balance, others), others, strict=True), reverse=True):
            if work * (1 + costs.IDLE_WEIGHT * (1 - balance)) > best.score * balance * self.threads:
                break
            other = self.scored(parts, self.cycles(parts))
            if other < best and self.fits(parts):
                best = other
        return best

    def _with_count(self, parts: Parts, axis: int, count: int) -> Parts:
        """`count` along one axis, or fewer if they make boxes that are no larger."""
        negated = self.negated[axis]
        return (*parts[:axis], -(negated // -(negated // (count or 1))), *parts[axis + 1 :])

    def _filled(self, parts: Parts, axis: int, rounds: tuple[int, ...]) -> list[Parts]:
        """With the most parts along one axis that fit each number of rounds."""
        others = prod(parts) // parts[axis]
        return [self._with_count(parts, axis, count * self.threads // others) for count in rounds]

    def _near(self, parts: Parts) -> set[Parts]:
        """Finer cuts along one axis."""
        rounds, found = -(-prod(parts) // self.threads), set()
        for axis in self.axes:
            if parts[axis] < self.units[axis]:
                found.update(self._filled(parts, axis, (rounds, rounds + 1, 2 * rounds + 1)))
                found.add(self._with_count(parts, axis, 2 * parts[axis]))
        return found

    def _far(self, parts: Parts) -> set[Parts]:
        """Cuts that change one axis, and fill the rounds along another."""
        rounds, found = -(-prod(parts) // self.threads), set()
        for axis in self.axes:
            count, units = parts[axis], self.units[axis]
            finer = -(-units // max(1, -(-units // count) - 1))
            counts = (1, count // 3, count // 2, count - 1, finer, 2 * count, units)
            for base in {self._with_count(parts, axis, other) for other in counts}:
                found.add(base)
                for other in self.axes:
                    if other != axis:
                        found.update(self._filled(base, other, (rounds, rounds + 1, rounds + 2, rounds + 5)))
        return found
