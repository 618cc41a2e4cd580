"""How many cells each signal of a stream has had, as formulas of the *position*: the input's own count."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.sizes import Formulas, greater, lesser, peek, term_of

#: A stream is refused if the search for its longest delays would have to try more positions.
MOST_POSITIONS = 1 << 24
_BLOCK, _FAR = 1 << 14, 1 << 44
_ON_SIZES: dict[Any, Any] = {min: lesser, max: greater}
_ON_ARRAYS: dict[Any, Any] = {min: np.minimum, max: np.maximum}


class Unstreamable(ValueError):
    """The pieces could not equal the result for the whole signal."""


class Count(NamedTuple):
    """Of a signal's cells."""

    known: int  #: those that no later input can change
    final: int  #: all of them, if the input ends here

    def mapped(self, function: Callable[[int], int]) -> "Count":
        return Count(function(self.known), function(self.final))

    def lesser(self, other: "Count") -> "Count":
        return Count(*map(least, self, other))

    def is_same(self, other: "Count") -> bool:
        return [*map(term_of, self)] == [*map(term_of, other)]


def least(a: int, b: int) -> int:
    """`lesser`, with no new formula if they differ by a constant."""
    first, second = term_of(a), term_of(b)
    if first.register != second.register:
        return lesser(a, b)
    return a if first.offset <= second.offset else b


class Replay:
    """Works out sizes again, with another `value` for one input. Their ranges are not checked."""

    def __init__(
        self, formulas: Formulas, variable: int, value: Any, operations: Mapping[Any, Any] = _ON_SIZES
    ) -> None:
        self._formulas, self._operations = formulas, operations
        self._values: dict[int, Any] = {0: 0, term_of(variable).register: value}
        self._assumed = set(self._values)
        self._recipes: dict[int, tuple[Any, int, int, int, int]] = {}

    def __call__(self, size: int) -> Any:
        register, offset = term_of(size)
        return self._of(register) + offset

    def assume(self, size: int, value: Any) -> None:
        """Take this value for a size, in place of its formula, unless its register has one already."""
        register, offset = term_of(size)
        if register not in self._assumed:
            self._assumed.add(register)
            self._values[register] = value - offset

    def _of(self, register: int) -> Any:
        pending, values = [register], self._values
        while pending:
            if (own := pending.pop()) in values:
                continue
            if len(self._recipes) < len(self._formulas.formulas) and own not in self._recipes:
                self._recipes = {at: recipe for recipe, at in self._formulas.formulas.items()}
            if own not in self._recipes:
                values[own] = self._input(self._formulas.size(own))
                continue
            operation, left, left_offset, right, right_offset = self._recipes[own]
            if left in values and right in values:
                values[own] = self._apply(operation, values[left] + left_offset, values[right] + right_offset)
            else:
                pending += own, left, right
        return values[register]

    def _input(self, size: int) -> Any:
        return int(size)

    def _apply(self, operation: Any, a: Any, b: Any) -> Any:
        return self._operations.get(operation, operation)(a, b)


class _Trend(NamedTuple):
    """A size that depends on the variable."""

    value: int
    slope: Fraction

    def __add__(self, offset: int) -> "_Trend":  # type: ignore[override]
        return _Trend(self.value + offset, self.slope)


class Growth(Replay):
    """Finds how fast sizes grow with one input, in the long run. It narrows no range."""

    def __init__(self, formulas: Formulas, variable: int) -> None:
        super().__init__(formulas, variable, _Trend(peek(variable), Fraction(1)))
        self._period = 1

    def period(self) -> int:
        """When the input grows by this, the result of each formula grows by a constant."""
        for register in list(self._formulas.formulas.values()):
            self._of(register)
        return self._period

    def slope(self, size: int) -> Fraction:
        trend = self(size)
        return trend.slope if type(trend) is _Trend else Fraction(0)

    def depends(self, size: int) -> bool:
        return type(self(size)) is _Trend

    def _input(self, size: int) -> Any:
        return peek(size)

    def _apply(self, operation: Any, a: Any, b: Any) -> Any:
        if type(a) is not _Trend and type(b) is not _Trend:
            return operation(a, b)
        (a, a_slope), (b, b_slope) = (own if type(own) is _Trend else (own, Fraction(0)) for own in (a, b))
        if operation is operator.mul:
            slope = a_slope * b + a * b_slope
        elif operation is operator.floordiv or operation is operator.mod:
            slope = (a_slope * b - a * b_slope) / (b * b)
            self._period = self._period if b_slope else lcm(self._period, slope.denominator)
        else:
            slope = operation(a_slope, b_slope)
        return _Trend(operation(a, b), Fraction(0) if operation is operator.mod else slope)


class Clock:
    """The formulas of one stream's counts. Nothing may compare them, since they hold at every position."""

    def __init__(self) -> None:
        self._formulas = Formulas([1])
        self.position = self._formulas.size(1)
        self.least_period = 1  #: the counts' period is taken to be a multiple of it

    def at(self, position: int) -> Replay:
        """The position may be a program's size, and so are the counts then."""
        return Replay(self._formulas, self.position, position)

    def cycle(self, counts: Sequence[int]) -> tuple[int, int, int]:
        """The period of the counts, and the positions from which they and all formulas keep to it."""
        every = [self._formulas.size(register) for register in self._formulas.formulas.values()]
        period = lcm(self.least_period, Growth(self._formulas, self.position).period())
        far = (_FAR // period + 1) * period

        def is_steady(sizes: Sequence[int], position: int) -> bool:
            here, there, beyond = (self.at(position + i * far) for i in range(3))
            return all(here(size) + beyond(size) == 2 * there(size) for size in sizes)

        end = 0
        while not is_steady(every, end):
            end = 2 * end + 1
        start = steady = bisect_left(range(end), True, end // 2, key=lambda own: is_steady(every, own))
        while start and steady - start < 64 and is_steady(counts, start - 1):
            start -= 1
        return period, start, steady

    def scan(self, positions: int) -> Iterator[Replay]:
        """Gives arrays, for blocks of the first so many positions. Neighbouring blocks share one."""
        if positions > MOST_POSITIONS:
            raise Unstreamable(
                f"cannot stream: its look-ahead and strides span {positions} cells, "
                f"and the most is {MOST_POSITIONS}"
            )
        for start in range(0, positions, _BLOCK):
            block = np.arange(start, min(start + _BLOCK, positions) + 1)
            yield Replay(self._formulas, self.position, block, _ON_ARRAYS)
