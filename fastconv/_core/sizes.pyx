"""Sizes that remember how they were computed, so that a program made for one shape serves others.

Planning runs ordinary Python on `Size` objects in place of ints. Arithmetic records a formula, and a
comparison records the range within which it has the same outcome. Compiled code evaluates the formulas for a
new shape, and the program fits if every value is within its range.

Any other use, such as `int`, `hash`, `range` or float arithmetic, narrows the range to the present value. So
code that knows nothing of this is still right: its program just serves that one size. For the same reason
sizes are annotated as `int` everywhere.
"""

import operator
from collections import namedtuple

from cpython.mem cimport PyMem_Free, PyMem_Realloc

#: No formula's value may be further from zero, so that compiled code can add an offset to it.
LIMIT = 1 << 62
#: The value of a register, plus a constant. Register 0 holds zero.
Term = namedtuple("Term", ["register", "offset"])

cdef Py_ssize_t MOST = LIMIT
cdef object add = operator.add, sub = operator.sub, mul = operator.mul
cdef object floordiv = operator.floordiv, mod = operator.mod, new_tuple = tuple.__new__

cdef struct Register:
    Py_ssize_t value, low, high
    Py_ssize_t dividend, offset, divisor  # of a quotient by a positive constant; else the divisor is 0


cdef inline bint is_small(object number):
    return isinstance(number, int) and -LIMIT < number < LIMIT


cdef class Formulas:
    """The registers of one program: zero, the `inputs`, and then the result of each formula."""

    cdef Register* registers
    cdef Py_ssize_t count, capacity
    #: The register of each (operation, left register, left offset, right register, right offset).
    cdef readonly dict formulas
    #: Whether plans should serve as wide a range as they can: see `_heuristics.elastic`.
    cdef public bint is_elastic
    #: Whether the program runs the chunks of a stream, which are often a few cells long.
    cdef public bint is_stream
    #: If not None, it is called with each size that is about to be pinned, and may raise.
    cdef public object on_pin

    def __init__(self, inputs):
        self.formulas = {}
        self.append(0, True)
        for value in inputs:
            self.append(value, not is_small(value))

    def __dealloc__(self):
        PyMem_Free(self.registers)

    cdef Py_ssize_t append(self, Py_ssize_t value, bint is_fixed) except -1:
        cdef void* grown
        if self.count == self.capacity:
            grown = PyMem_Realloc(self.registers, (2 * self.count + 32) * sizeof(Register))
            if grown == NULL:
                raise MemoryError
            self.registers, self.capacity = <Register*>grown, 2 * self.count + 32
        self.registers[self.count] = Register(value, value if is_fixed else -MOST, value if is_fixed else MOST, 0, 0, 0)
        self.count += 1
        return self.count - 1

    @property
    def ranges(self):
        """The least and the greatest value that each register may have."""
        return [(self.registers[i].low, self.registers[i].high) for i in range(self.count)]

    def restart(self, inputs, ranges):
        """Go back to when it had these `ranges`, at other inputs within them. Later sizes become void."""
        self.count = len(ranges)
        self.formulas = {formula: register for formula, register in self.formulas.items() if register < self.count}
        values = [0, *inputs]
        for operation, left, left_offset, right, right_offset in self.formulas:
            values.append(operation(values[left] + left_offset, values[right] + right_offset))
        cdef Register* own = self.registers
        for own.value, (own.low, own.high) in zip(values, ranges, strict=True):
            own += 1

    def size(self, Py_ssize_t register):
        """A plain int once the register can have only one value."""
        if not 0 <= register < self.count:
            raise IndexError(register)
        return self.plus(register, 0)

    cdef object plus(self, Py_ssize_t register, Py_ssize_t offset):
        if self.registers[register].low == self.registers[register].high:
            return self.registers[register].value + offset
        cdef Size size = Size.__new__(Size)
        size.formulas, size.register, size.offset = self, register, offset
        return size

    cdef object apply(self, operation, left, right):
        left, right = settled(left), settled(right)
        cdef Size a = left if type(left) is Size else None, b = right if type(right) is Size else None
        if a is None and b is None:
            return operation(left, right)
        left_offset, right_offset = left if a is None else a.offset, right if b is None else b.offset
        formula = operation, 0 if a is None else a.register, left_offset, 0 if b is None else b.register, right_offset
        known = self.formulas.get(formula)
        if known is not None:
            return self.plus(known, 0)
        value = operation(peek(left), peek(right))
        if not (is_small(value) and is_small(left_offset) and is_small(right_offset)):
            return operation(int(left), int(right))
        cdef Py_ssize_t register = self.append(value, False)
        self.formulas[formula] = register
        if operation is floordiv and b is None and right > 0:
            self.registers[register] = Register(value, -MOST, MOST, a.register, a.offset, right)
        return self.plus(register, 0)

    cdef int narrow(self, Py_ssize_t register, low, high) except -1:
        """The range of a quotient is passed on to the dividend, so that a misfit is seen at the inputs."""
        cdef Register* own = self.registers + register
        if low <= own.low and high >= own.high:
            return 0
        low, high = max(low, <object>own.low), min(high, <object>own.high)
        own.low, own.high = low, high
        if own.divisor:
            self.narrow(own.dividend, low * own.divisor - own.offset, (high + 1) * own.divisor - 1 - own.offset)
        return 0


cdef class Size:
    """An integer that depends on the shapes and strides of a call's arrays."""

    cdef Formulas formulas
    cdef Py_ssize_t register, offset

    cdef inline Py_ssize_t value(self) noexcept:
        return self.formulas.registers[self.register].value + self.offset

    def __index__(self):
        if self.formulas.on_pin is not None:
            self.formulas.on_pin(self)
        value = self.formulas.registers[self.register].value
        self.formulas.narrow(self.register, value, value)
        return self.value()

    def __int__(self):
        return self.__index__()

    def __hash__(self):
        return hash(int(self))

    def __float__(self):
        return float(int(self))

    def __repr__(self):
        return repr(self.value())

    def __format__(self, spec):
        return format(self.value(), spec)

    cdef object apply(self, operation, other, bint swapped):
        if type(other) is Size or isinstance(other, int):
            return self.formulas.apply(operation, other if swapped else self, self if swapped else other)
        return operation(other, int(self)) if swapped else operation(int(self), other)

    def __add__(self, other):
        if is_small(other) and -MOST < self.offset + <Py_ssize_t>other < MOST:
            return self.formulas.plus(self.register, self.offset + <Py_ssize_t>other)
        return self.apply(add, other, False)

    def __radd__(self, other):
        return self + other

    def __sub__(self, other):
        if isinstance(other, int):
            return self + -other
        if type(other) is Size and (<Size>other).register == self.register:
            return self.offset - (<Size>other).offset
        return self.apply(sub, other, False)

    def __rsub__(self, other):
        return self.apply(sub, other, True)

    def __mul__(self, other):
        if isinstance(other, int) and (other == 0 or other == 1):
            return self if other else 0
        return self.apply(mul, other, False)

    def __rmul__(self, other):
        return self * other

    def __floordiv__(self, other):
        return self if type(other) is int and other == 1 else self.apply(floordiv, other, False)

    def __rfloordiv__(self, other):
        return self.apply(floordiv, other, True)

    def __mod__(self, other):
        return 0 if type(other) is int and other == 1 else self.apply(mod, other, False)

    def __rmod__(self, other):
        return self.apply(mod, other, True)

    def __truediv__(self, other):
        return int(self) / other

    def __rtruediv__(self, other):
        return other / int(self)

    def __neg__(self):
        return self.apply(sub, 0, True)

    def __abs__(self):
        return self if self.reaches(0) else -self

    cdef bint reaches(self, least) except -1:
        """``self >= least``, for an int."""
        if self.value() >= least:
            self.formulas.narrow(self.register, least - self.offset, LIMIT)
            return True
        self.formulas.narrow(self.register, -LIMIT, least - self.offset - 1)
        return False

    def __ge__(self, other):
        return self.reaches(other) if isinstance(other, int) else self - other >= 0

    def __gt__(self, other):
        return self.reaches(other + 1) if isinstance(other, int) else self - other > 0

    def __le__(self, other):
        return not self.reaches(other + 1) if isinstance(other, int) else self - other <= 0

    def __lt__(self, other):
        return not self.reaches(other) if isinstance(other, int) else self - other < 0

    def __eq__(self, other):
        if isinstance(other, int):
            return self.reaches(other) and not self.reaches(other + 1)
        return self - other == 0 if type(other) is Size or isinstance(other, float) else NotImplemented

    def __bool__(self):
        return not self.reaches(0) or self.reaches(1)


cdef object settled(object size):
    """A plain int if it can have only one value by now."""
    if type(size) is not Size:
        return size
    cdef const Register* own = (<Size>size).formulas.registers + (<Size>size).register
    return (<Size>size).value() if own.low == own.high else size


def term_of(size):
    size = settled(size)
    return new_tuple(Term, ((<Size>size).register, (<Size>size).offset) if type(size) is Size else (0, size))


def is_elastic(size):
    """Whether it can still vary, in a program that is to serve a wide range."""
    return type(settled(size)) is Size and (<Size>size).formulas.is_elastic


def is_streamed(size):
    """`is_elastic`, in the program of a stream."""
    return is_elastic(size) and (<Size>size).formulas.is_stream


cpdef object peek(object size):
    """The present value, with nothing recorded. No part of a program may depend on it."""
    return (<Size>size).value() if type(size) is Size else size


cdef object with_ints(object record, bint pins):
    if type(record) is Size:
        return int(record) if pins else peek(record)
    if isinstance(record, tuple):
        return new_tuple(type(record), [with_ints(item, pins) for item in record])
    return record


def fixed(record):
    """Nested tuples with ints in place of their sizes. The program then serves only those."""
    return with_ints(record, True)


def peeked(record):
    """Nested tuples with the present values of their sizes, for messages."""
    return with_ints(record, False)


def sizes_in(record):
    """The sizes and ints of nested tuples, in order."""
    if isinstance(record, tuple):
        return [size for item in record for size in sizes_in(item)]
    return [record] if type(record) is int or type(record) is Size else []


cdef object either(operation, a, b):
    size = a if type(a) is Size else b
    return (<Size>size).formulas.apply(operation, a, b) if type(size) is Size else operation(a, b)


def lesser(a, b):
    """`min` as a formula, where `min` itself would hold the program to one outcome."""
    return either(min, a, b)


def greater(a, b):
    """`max` as a formula."""
    return either(max, a, b)


def interval_of(size, intervals):
    """The least and the greatest size of its interval. `intervals` must give the same for all of those."""
    low, high = intervals(peek(size))
    if type(size) is Size:
        (<Size>size).formulas.narrow((<Size>size).register, low - (<Size>size).offset, high - (<Size>size).offset)
    return low, high
