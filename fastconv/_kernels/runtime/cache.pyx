"""The path of every call: describe the arguments, find a program that fits them, and run it."""

import numpy as np

from cpython.bytes cimport PyBytes_FromStringAndSize

from fastconv._core.settings import current
from fastconv._kernels.runtime.aliasing import unaliased_arguments
from fastconv._kernels.runtime.frame cimport Frame, Slot, take_frame
from fastconv._kernels.runtime.platform cimport omp_threads
from fastconv._kernels.runtime.program cimport Program, Sized

cdef object ndarray = np.ndarray
cdef object current_settings = current
cdef Py_ssize_t version = 0, clock = 0


def forget_programs():
    """Make every call plan anew, because something has changed that is not among its arguments or the settings."""
    global version
    version += 1


cdef object mark(object value):
    """A hashable stand-in for an option, or NotImplemented if it has none. 1, 1.0 and True all differ."""
    cdef list marks
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list or kind is range and len(value) < 8:
        marks = []
        for item in value:
            item = mark(item)
            if item is NotImplemented:
                return item
            marks.append(item)
        return tuple(marks)
    if kind is bool or kind is float or kind is type or isinstance(value, (np.dtype, np.integer, np.bool_)):
        return (kind, value)
    if kind is ndarray and value.size < 8 and value.dtype.kind in "iu":
        return (value.dtype, value.shape, value.tobytes())
    return NotImplemented


cdef class Compiled:
    """A function of arrays, with the programs that have been made for it. The least recently used go first.

    ``compile(arguments, out, options, leaves, registers)`` makes a `Program` for a call that none of them fits.
    """

    cdef object compile
    cdef dict programs  # the list of each key
    cdef readonly Py_ssize_t count, limit

    def __init__(self, compile, Py_ssize_t limit):
        self.compile, self.limit, self.programs = compile, limit, {}

    def run(self, tuple arguments, out, dict options):
        """`arguments` is a tree as frame.pyx describes it, and `out` an array or None.

        Options count by value, and every call must give the same ones in the same order.
        """
        cdef Frame frame = take_frame()
        cdef Program program
        cdef Sized sized
        try:
            program, sized = self.find(frame, arguments, out, options)
            if out is None:
                return program.run(sized, frame)
            copies = unaliased_arguments(arguments, out, program.overlaps) if program.may_overlap(frame) else None
            if copies is None:
                program.run(sized, frame)
                return out
        finally:
            frame.release()
        return self.run(copies, out, options)

    def prepare(self, tuple arguments, out, dict options):
        """Make the program of a call, without running it."""
        cdef Frame frame = take_frame()
        try:
            self.find(frame, arguments, out, options)
        finally:
            frame.release()

    cdef tuple find(self, Frame frame, tuple arguments, out, dict options):
        global clock
        cdef Program program
        cdef Sized sized = None
        cdef Py_ssize_t i = 0
        key = self.key_of(frame, arguments, out, options)
        cdef list programs = self.programs.get(key)
        while programs is not None and sized is None and i < len(programs):
            program = programs[i]
            sized = program.fit(frame)
            i += 1
        if sized is None:
            program = self.add(key, frame, arguments, out, options)
            sized = program.fit(frame)
            if sized is None:
                raise RuntimeError("a program does not fit the call that it was made for")
        elif 1 < i <= len(programs):
            programs[0], programs[i - 1] = programs[i - 1], programs[0]
        clock = program.last_used = clock + 1
        return program, sized

    cdef object key_of(self, Frame frame, tuple arguments, out, dict options):
        """None if an option is of a kind that has to be converted."""
        for item in arguments:
            frame.read(item)
        frame.read(out)
        if out is not None:
            frame.sign((<Slot*>(frame.slots.data + frame.slots.used) - 1).writeable)
        marks = mark(list(options.values())) if options else None
        if marks is NotImplemented:
            return None
        signature = PyBytes_FromStringAndSize(frame.signature.data, frame.signature.used)
        return signature, tuple(frame.marks), marks, current_settings(), omp_threads(), version

    cdef Program add(self, key, Frame frame, tuple arguments, out, dict options):
        cdef const Py_ssize_t* registers = <const Py_ssize_t*>frame.registers.data
        sizes = [registers[i] for i in range(1, frame.registers.used // sizeof(Py_ssize_t))]
        cdef Program program = self.compile(arguments, out, options, frame.describe(), sizes)
        if key is not None:
            while self.count >= self.limit:
                self.evict()
            self.programs.setdefault(key, []).insert(0, program)
            self.count += 1
        return program

    cdef int evict(self) except -1:
        """No Python code runs until the counts are right again, so no other thread can come between."""
        cdef Program program, oldest = None
        cdef list programs, home = None
        key = None
        for own, programs in self.programs.items():
            for program in programs:
                if oldest is None or program.last_used < oldest.last_used:
                    oldest, home, key = program, programs, own
        home.remove(oldest)
        self.count -= 1
        if not home:
            del self.programs[key]
        return 0
