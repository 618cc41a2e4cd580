"""Sizes that remember how they were computed, so that a program made for one shape serves others.

Planning runs ordinary Python on `Size` objects in place of ints. Arithmetic records a formula, and a
comparison records the range within which it has the same outcome. Compiled code evaluates the formulas for a
new shape, and the program fits if every value is within its range.

Any other use, such as `int`, `hash`, `range` or float arithmetic, narrows the range to the present value. So
code that knows nothing of this is still right: its program just serves that one size. For the same reason
sizes are annotated as `int` everywhere.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

T = TypeVar("T")
Operation = Callable[[int, int], int]
#: No formula's value may be further from zero, so that compiled code can add an offset to it.
LIMIT = 1 << 62


class Term(NamedTuple):
    """The value of a register, plus a constant. Register 0 holds zero."""

    register: int
    offset: int


class Formula(NamedTuple):
    operation: Operation
    left: Term
    right: Term


class Formulas:
    """The registers of one program: zero, the `inputs`, and then the result of each formula."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.values = [0, *inputs]
        self.lows = [0, *[-LIMIT if abs(value) < LIMIT else value for value in inputs]]
        self.highs = [0, *[LIMIT if abs(value) < LIMIT else value for value in inputs]]
        self.formulas: dict[int, Formula] = {}
        self._registers: dict[Formula, int] = {}

    def size(self, register: int, offset: int = 0) -> int:
        """A plain int once the register can have only one value."""
        if self.lows[register] == self.highs[register]:
            return self.values[register] + offset
        return cast(int, Size(self, register, offset))

    def apply(self, operation: Operation, left: int, right: int) -> int:
        formula = Formula(operation, term_of(left), term_of(right))
        register = self._registers.get(formula)
        if register is None:
            value = operation(peek(left), peek(right))
            if max(abs(value), abs(formula.left.offset), abs(formula.right.offset)) >= LIMIT:
                return operation(int(left), int(right))
            if formula.left.register == formula.right.register == 0:
                return value
            register = self._registers[formula] = len(self.values)
            self.formulas[register] = formula
            self.values.append(value)
            self.lows.append(-LIMIT)
            self.highs.append(LIMIT)
        return self.size(register)

    def narrow(self, register: int, low: int = -LIMIT, high: int = LIMIT) -> None:
        """The range of a quotient is passed on to the dividend, so that a misfit is seen at the inputs."""
        low = self.lows[register] = max(low, self.lows[register])
        high = self.highs[register] = min(high, self.highs[register])
        formula = self.formulas.get(register)
        if formula and formula.operation is operator.floordiv and formula.right.register == 0:
            (dividend, offset), divisor = formula.left, formula.right.offset
            if divisor > 0:
                self.narrow(dividend, low * divisor - offset, (high + 1) * divisor - 1 - offset)


def _is_integer(value: object) -> bool:
    return type(value) is Size or isinstance(value, int)


class Size:
    """An integer that depends on the shapes and strides of a call's arrays."""

    __slots__ = ("formulas", "offset", "register")

    def __init__(self, formulas: Formulas, register: int, offset: int) -> None:
        self.formulas, self.register, self.offset = formulas, register, offset

    def __index__(self) -> int:
        value = self.formulas.values[self.register]
        self.formulas.narrow(self.register, value, value)
        return value + self.offset

    def __hash__(self) -> int:
        return hash(int(self))

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return repr(peek(cast(int, self)))

    def __format__(self, spec: str) -> str:
        return format(peek(cast(int, self)), spec)

    def _apply(self, operation: Operation, other: int, swapped: bool = False) -> int:
        left, right = (other, cast(int, self)) if swapped else (cast(int, self), other)
        if _is_integer(other):
            return self.formulas.apply(operation, left, right)
        return operation(other, int(self)) if swapped else operation(int(self), other)

    def __add__(self, other: int) -> int:
        if isinstance(other, int) and abs(self.offset + other) < LIMIT:
            return self.formulas.size(self.register, self.offset + other)
        return self._apply(operator.add, other)

    def __sub__(self, other: int) -> int:
        if isinstance(other, int):
            return self + -other
        if type(other) is Size and other.register == self.register:
            return self.offset - other.offset
        return self._apply(operator.sub, other)

    def __rsub__(self, other: int) -> int:
        return self._apply(operator.sub, other, swapped=True)

    def __mul__(self, other: int) -> int:
        if isinstance(other, int) and other in (0, 1):
            return cast(int, self) if other else 0
        return self._apply(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: int) -> int:
        return cast(int, self) if type(other) is int and other == 1 else self._apply(operator.floordiv, other)

    def __rfloordiv__(self, other: int) -> int:
        return self._apply(operator.floordiv, other, swapped=True)

    def __mod__(self, other: int) -> int:
        return 0 if type(other) is int and other == 1 else self._apply(operator.mod, other)

    def __rmod__(self, other: int) -> int:
        return self._apply(operator.mod, other, swapped=True)

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __neg__(self) -> int:
        return 0 - self

    def __abs__(self) -> int:
        return cast(int, self) if self >= 0 else -self

    def __ge__(self, other: int) -> bool:
        if not isinstance(other, int):
            return self - other >= 0
        formulas, least = self.formulas, other - self.offset
        if formulas.values[self.register] >= least:
            formulas.narrow(self.register, low=least)
            return True
        formulas.narrow(self.register, high=least - 1)
        return False

    def __gt__(self, other: int) -> bool:
        return self >= other + 1 if isinstance(other, int) else self - other > 0

    def __le__(self, other: int) -> bool:
        return not self > other

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if not (_is_integer(other) or isinstance(other, float)):
            return NotImplemented
        number = cast(int, other)
        return self >= number and not self > number

    def __bool__(self) -> bool:
        return self != 0


def term_of(size: int) -> Term:
    if type(size) is not Size:
        return Term(0, size)
    formulas, register = size.formulas, size.register
    if formulas.lows[register] == formulas.highs[register]:
        return Term(0, formulas.values[register] + size.offset)
    return Term(register, size.offset)


def peek(size: int) -> int:
    """The present value, with nothing recorded. No part of a program may depend on it."""
    return size.formulas.values[size.register] + size.offset if type(size) is Size else size


def _mapped(function: Callable[[int], int], record: T) -> T:
    if isinstance(record, tuple):
        return tuple.__new__(type(record), [_mapped(function, item) for item in record])
    return cast(T, function(record)) if type(record) is Size else record


def fixed(record: T) -> T:
    """Nested tuples with ints in place of their sizes. The program then serves only those."""
    return _mapped(int, record)


def peeked(record: T) -> T:
    """Nested tuples with the present values of their sizes, for messages."""
    return _mapped(peek, record)


def sizes_in(record: object) -> Iterator[int]:
    """The sizes and ints of nested tuples, in order."""
    if isinstance(record, tuple):
        for item in record:
            yield from sizes_in(item)
    elif type(record) in (int, Size):
        yield cast(int, record)


def _either(operation: Operation, a: int, b: int) -> int:
    size = a if type(a) is Size else b
    return size.formulas.apply(operation, a, b) if type(size) is Size else operation(a, b)


def lesser(a: int, b: int) -> int:
    """`min` as a formula, where `min` itself would hold the program to one outcome."""
    return _either(min, a, b)


def greater(a: int, b: int) -> int:
    """`max` as a formula."""
    return _either(max, a, b)


def interval_of(size: int, intervals: Callable[[int], tuple[int, int]]) -> tuple[int, int]:
    """The least and the greatest size of its interval. `intervals` must give the same for all of those."""
    low, high = intervals(peek(size))
    if type(size) is Size:
        size.formulas.narrow(size.register, low - size.offset, high - size.offset)
    return low, high
