"""The path of every call: describe the arguments, find a program that fits them, and run it."""

import numpy as np

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcmp

from fastconv._core.settings import current
from fastconv._core.traced import TracedCall
from fastconv._kernels.calls.aliasing import unaliased_arguments
from fastconv._kernels.calls.frame cimport Frame, Slot, take_frame
from fastconv._kernels.runtime.platform cimport omp_threads
from fastconv._kernels.calls.program cimport Program, Sized

cdef object ndarray = np.ndarray
cdef object current_settings = current
cdef Py_ssize_t version = 0, clock = 0


def forget_programs():
    """Make every call plan anew, because something has changed that is not among its arguments or the settings."""
    global version
    version += 1


cdef bint is_own_mark(object value) except -1:
    kind = type(value)
    if kind is not tuple:
        return kind is int or kind is str or value is None
    for item in <tuple>value:
        if not is_own_mark(item):
            return False
    return True


cdef object mark(object value):
    """A hashable stand-in for an option, or NotImplemented if it has none. 1, 1.0 and True all differ."""
    cdef list marks
    if is_own_mark(value):
        return value
    kind = type(value)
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


cdef class Key:
    """All of a call but its leaves, with the programs that have been made for it."""

    cdef bytes signature
    cdef list marks, programs
    cdef object options, settings
    cdef Py_ssize_t threads, version

    cdef bint describes(self, Frame frame, options, settings) except -1:
        cdef Py_ssize_t size = frame.signature.used
        if settings is not self.settings or version != self.version or omp_threads() != self.threads:
            return False
        if size != len(self.signature) or memcmp(<const char*>self.signature, frame.signature.data, size):
            return False
        return frame.marks == self.marks and (options is self.options or options == self.options)

    cdef tuple hashable(self):
        return self.signature, tuple(self.marks), self.options, self.settings, self.threads, self.version


cdef Key new_key(Frame frame, options, settings):
    cdef Key key = Key.__new__(Key)
    key.signature = PyBytes_FromStringAndSize(frame.signature.data, frame.signature.used)
    key.marks, key.programs, key.options, key.settings = list(frame.marks), [], options, settings
    key.threads, key.version = omp_threads(), version
    return key


cdef class Compiled:
    """A function of arrays, with the programs that have been made for it. The least recently used go first.

    ``compile(arguments, out, options, leaves, registers)`` makes a `Program` for a call that none of them fits.
    A call with a `Traced` argument is not run: `build` adds its nodes to the network that is being traced.
    """

    cdef object compile, build
    cdef dict keys
    cdef Key last
    cdef readonly Py_ssize_t count, limit

    def __init__(self, compile, Py_ssize_t limit, build=None):
        self.compile, self.build, self.limit, self.keys = compile, build, limit, {}

    def run(self, tuple arguments, out, dict options):
        """`arguments` is a tree as frame.pyx describes it, and `out` an array or None.

        Options count by value, and every call must give the same ones in the same order.
        """
        cdef Frame frame = take_frame()
        cdef Program program
        cdef Sized sized
        copies = traced = None
        try:
            sized = self.find(frame, arguments, out, options)
            program = frame.program
            if out is None:
                return program.run(sized, frame)
            copies = unaliased_arguments(arguments, out, program.overlaps) if program.may_overlap(frame) else None
            if copies is None:
                program.run(sized, frame)
                return out
        except TracedCall as call:
            traced = call.args[0]
        finally:
            frame.release()
        if traced is not None:
            return traced.record_call(self.build, arguments, out, options)
        return self.run(copies, out, options)

    def prepare(self, tuple arguments, out, dict options):
        """Make the program of a call, without running it."""
        cdef Frame frame = take_frame()
        try:
            self.find(frame, arguments, out, options)
        finally:
            frame.release()

    cdef Sized find(self, Frame frame, tuple arguments, out, dict options):
        """It leaves the program in the frame."""
        global clock
        cdef Program program
        cdef Sized sized = None
        cdef Py_ssize_t i = 0
        cdef Key key = self.key_of(frame, arguments, out, options)
        cdef list programs = key.programs
        while sized is None and i < len(programs):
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
        frame.program = program
        return sized

    cdef Key key_of(self, Frame frame, tuple arguments, out, dict options):
        for item in arguments:
            frame.read(item)
        frame.read(out)
        if out is not None:
            frame.sign((<Slot*>(frame.slots.data + frame.slots.used) - 1).writeable)
        marks, settings = mark(list(options.values())) if options else None, current_settings()
        cdef Key key = self.last
        if key is None or not key.describes(frame, marks, settings):
            key = new_key(frame, marks, settings)
            key = self.keys.get(key.hashable(), key)
            if key.programs:
                key.settings, self.last = settings, key
        return key

    cdef Program add(self, Key key, Frame frame, tuple arguments, out, dict options):
        """A program is not kept if an option is of a kind that has to be converted."""
        cdef const Py_ssize_t* registers = <const Py_ssize_t*>frame.registers.data
        sizes = [registers[i] for i in range(1, frame.registers.used // sizeof(Py_ssize_t))]
        cdef Program program = self.compile(arguments, out, options, frame.describe(), sizes)
        if key.options is not NotImplemented:
            while self.count >= self.limit:
                self.evict()
            key = self.last = self.keys.setdefault(key.hashable(), key)
            key.programs.insert(0, program)
            self.count += 1
        return program

    cdef int evict(self) except -1:
        """No Python code runs until the counts are right again, so no other thread can come between."""
        cdef Program program, oldest = None
        cdef Key key, home = None
        for key in self.keys.values():
            for program in key.programs:
                if oldest is None or program.last_used < oldest.last_used:
                    oldest, home = program, key
        home.programs.remove(oldest)
        self.count -= 1
        if not home.programs:
            del self.keys[home.hashable()]
            self.last = None
        return 0
