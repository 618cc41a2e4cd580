"""A program on a CUDA device. A call gathers addresses and numbers, and hands each kernel's to the driver.

It reaches CUDA only through CuPy's functions, so it builds without either.
"""

import threading

from libc.stdint cimport int64_t
from libc.string cimport memcpy

cdef enum:
    MOST_WORDS = 512  # a kernel's arguments may take 4 KiB
    # The keys of cuLaunchKernel's `extra`.
    END = 0
    BUFFER_POINTER = 1
    BUFFER_SIZE = 2

cdef object local = threading.local()


cdef class KernelStep:
    """`words` are its 64-bit arguments. `places` has pairs of int64: one of them, and the call's word for it."""

    cdef object function, handle, blocks, threads, shared_bytes
    cdef bytes words, places

    def __init__(self, function, blocks, threads, shared_bytes, bytes words, bytes places):
        if len(words) > 8 * MOST_WORDS:
            raise ValueError(f"a kernel's arguments may take {8 * MOST_WORDS} bytes, got {len(words)}")
        self.function, self.handle, self.words, self.places = function, function.ptr, words, places
        self.blocks, self.threads, self.shared_bytes = blocks, threads, shared_bytes

    cdef int queue(self, launch, stream, const int64_t* given) except -1:
        cdef int64_t words[MOST_WORDS]
        cdef size_t i, size = len(self.words)
        cdef size_t[5] extra = [BUFFER_POINTER, <size_t>words, BUFFER_SIZE, <size_t>&size, END]
        cdef const int64_t* places = <const int64_t*><const char*>self.places
        memcpy(words, <const char*>self.words, size)
        for i in range(<size_t>len(self.places) // 16):
            words[places[2 * i]] = given[places[2 * i + 1]]
        launch(self.handle, self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream, 0, <size_t>extra)
        return 0


cdef class Launches:
    """A call's words are the addresses of the inputs in `slots` and of the `sizes` bytes that it allocates, and then
    what each of `readers` makes of the input in its slot: an int, a float or an array on the device.

    `results` has the shape, type and strides of the first allocations. A step is a `KernelStep`, or a function of the
    inputs and the allocations. ``guard(inputs)`` is entered if the device is not current, or an input's type is in
    `borrowed`.
    """

    cdef readonly object ordinal
    cdef readonly list sizes, steps
    cdef list slots, readers, results
    cdef dict borrowed
    cdef object guard, kept, array, allocate, launch, current_device, set_device, current_stream

    def __init__(self, cupy, ordinal, *, slots, sizes, readers, steps, results, kept, borrowed, guard):
        if len(slots) + len(sizes) + len(readers) > MOST_WORDS:
            raise ValueError(f"a call on a CUDA device may have at most {MOST_WORDS} arrays and numbers")
        self.ordinal, self.slots, self.sizes, self.readers, self.steps = ordinal, slots, sizes, readers, steps
        self.results, self.kept, self.borrowed, self.guard = results, kept, borrowed, guard
        cuda, self.array = cupy.cuda, cupy.ndarray
        self.allocate, self.launch, self.current_stream = cuda.alloc, cuda.driver.launchKernel, cuda.get_current_stream
        self.current_device, self.set_device = cuda.runtime.getDevice, cuda.runtime.setDevice

    def run(self, *inputs):
        """On the device's current stream. It returns the one result, or else a tuple of them all."""
        cdef bint is_plain = self.current_device() == self.ordinal
        if self.borrowed:
            for given in inputs:
                is_plain &= type(given) not in self.borrowed
        if is_plain:
            return self.run_here(inputs)
        with self.guard(inputs):
            return self.run_here(inputs)

    def queue(self, stream, list addresses):
        """For a caller that has its own memory, and has made the device current. All steps must be kernels."""
        cdef int64_t words[MOST_WORDS]
        cdef Py_ssize_t i
        if len(addresses) != len(self.slots) + len(self.sizes) or self.readers:
            raise ValueError("the addresses are not all of the program's words")
        for i in range(len(addresses)):
            words[i] = addresses[i]
        self.prepare_thread()
        for step in self.steps:
            (<KernelStep?>step).queue(self.launch, stream, words)

    cdef int prepare_thread(self) except -1:
        """A new thread has no context, and the driver makes none."""
        if getattr(local, "has_context", None) is None:
            self.set_device(self.ordinal)
            local.has_context = True
        return 0

    cdef object run_here(self, tuple inputs):
        cdef int64_t words[MOST_WORDS]
        cdef Py_ssize_t i, count = 0
        cdef double number
        cdef list memories = [], results = []
        for slot in self.slots:
            words[count] = inputs[slot].data.ptr
            count += 1
        # CuPy's pool hands a temporary out again only on this stream, and so only after its last kernel.
        for size in self.sizes:
            memories.append(memory := self.allocate(size))
            words[count] = memory.ptr
            count += 1
        for slot, read in self.readers:
            word = read(inputs[slot])
            if type(word) is float:
                number = word
                memcpy(&words[count], &number, sizeof(number))
            else:
                words[count] = word if type(word) is int else word.data.ptr
                memories.append(word)
            count += 1
        stream = self.current_stream(self.ordinal).ptr
        self.prepare_thread()
        for step in self.steps:
            if type(step) is KernelStep:
                (<KernelStep>step).queue(self.launch, stream, words)
            else:
                step(inputs, memories)
        for i in range(len(self.results)):
            shape, dtype, strides = self.results[i]
            results.append(self.array(shape, dtype, memories[i], strides))
        return results[0] if len(results) == 1 else tuple(results)
