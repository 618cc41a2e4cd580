"""A list of steps that serves a range of shapes. For a new shape it only evaluates the formulas of `_core.sizes`."""

import operator
from time import perf_counter

import numpy as np

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcmp, memcpy, memset

from fastconv._kernels.runtime.arrays cimport address_of, aligned_array, aligned_bytes, kind_of
from fastconv._kernels.runtime.arrays import is_allocator_replaced
from fastconv._kernels.calls.frame cimport Slot, extend, take_frame
from fastconv._kernels.runtime.kernel cimport Kernel
from fastconv._kernels.runtime.platform cimport product_overflows, sum_overflows
from fastconv._kernels.runtime.step cimport Step, Temporary
from fastconv._kernels.runtime.team cimport CACHE_LINE, FENCE_BYTES, Execution, is_checking, run_steps, team_bytes
from fastconv._kernels.runtime.tensor cimport AXES, UNALIGNED, Tensor, round_up

cdef enum:
    INPUT, ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, LESSER, GREATER

cdef enum:
    SLAB_BYTES = 16 << 10  # the most that a small result keeps alive

cpdef enum Overlap:
    # How an input may overlap `out`.
    NEVER, IF_SAME, ALWAYS

cpdef enum Source:
    # Where an array lies, unless it is in a slot.
    CONSTANT = -1
    ARENA = -2

cdef struct Binding:
    # A tensor whose `data` is yet to be found: `offset` bytes into its source.
    Tensor tensor
    Py_ssize_t source, offset

cdef struct Header:
    Py_ssize_t arena_bytes

#: Unused bytes that must follow each temporary.
FENCE = FENCE_BYTES

cdef dict OPERATIONS = {
    operator.add: ADD, operator.sub: SUBTRACT, operator.mul: MULTIPLY, operator.floordiv: DIVIDE,
    operator.mod: MODULO, min: LESSER, max: GREATER,
}
# Each call walks its tasks the other way from the last, so it starts where the caches are still warm.
cdef bint backwards = False


cdef inline bint evaluate(const Formula* formula, const Py_ssize_t* registers, Py_ssize_t* value) noexcept:
    """As Python would. False if there is no result."""
    cdef Py_ssize_t a = registers[formula.left] + formula.left_offset
    cdef Py_ssize_t b = registers[formula.right] + formula.right_offset, quotient
    if formula.operation == MULTIPLY:
        return not product_overflows(a, b, value)
    if formula.operation == ADD or formula.operation == SUBTRACT:
        return not sum_overflows(a, b if formula.operation == ADD else -b, value)
    if formula.operation == LESSER or formula.operation == GREATER:
        value[0] = min(a, b) if formula.operation == LESSER else max(a, b)
        return True
    if b == 0:
        return False
    quotient = a // b - (a % b != 0 and (a < 0) != (b < 0))
    value[0] = quotient if formula.operation == DIVIDE else a - quotient * b
    return True


cdef Image formulas_of(source):
    ranges = source.ranges
    cdef Image image = Image(len(ranges) * sizeof(Formula))
    cdef Formula* formula = <Formula*>image.data
    for formula.low, formula.high in ranges:
        formula += 1
    for given, register in source.formulas.items():
        formula = <Formula*>image.data + <Py_ssize_t>register
        operation, formula.left, formula.left_offset, formula.right, formula.right_offset = given
        formula.operation = OPERATIONS[operation]
    return image


cdef int bind(Image image, Binding* binding, given) except -1:
    """`given` is a `_solvers.builder.Binding`, or None for an absent operand."""
    binding.source = Source.CONSTANT
    if given is None:
        return 0
    binding.source = given.source
    binding.tensor.kind = kind_of(given.dtype) | (0 if given.aligned else UNALIGNED)
    for axis, stride in enumerate(given.strides[:<int>AXES]):
        image.put(&binding.tensor.step[<int>axis], stride)
    if given.constant is not None:
        image.keep.append(given.constant)
        binding.tensor.data = address_of(given.constant)
    return image.put(&binding.offset, given.offset)


cdef class ArrayLayout:
    """The shape, strides and type of an array that Python gets."""

    cdef tuple shape, strides
    cdef object dtype, size, slab
    cdef Py_ssize_t taken, count  # of the arrays in the slab

    cdef object take(self):
        """A new array. Small ones are cut from ever larger slabs, which is several times quicker than making each."""
        cdef Py_ssize_t count, pitch = round_up(self.size, CACHE_LINE)
        if not (0 < pitch <= SLAB_BYTES // 4 and 0 < len(self.shape) <= AXES):
            return aligned_array(self.shape, self.strides, self.dtype, self.size)
        if self.taken == self.count:
            # A test's allocator fences each array, which a neighbour in the slab would undo.
            count = 1 if is_allocator_replaced() else min(2 * self.count + 1, SLAB_BYTES // pitch)
            slab = np.ndarray((count, *self.shape), self.dtype, aligned_bytes(count * pitch), 0, (pitch, *self.strides))
            self.taken, self.count, self.slab = 0, count, slab
        self.taken += 1  # no Python code runs between finding a free place and this, so no other thread gets it
        return self.slab[self.taken - 1]


cdef tuple tuple_of(const Py_ssize_t* values, Py_ssize_t count):
    return tuple([values[i] for i in range(count)])


class _Memory:
    """Lets NumPy view memory that `owner` keeps alive."""

    def __init__(self, interface, owner):
        self.__array_interface__, self.owner = interface, owner


def view_at(size_t address, shape, strides, dtype, owner):
    """An array over memory that `owner` keeps alive."""
    interface = {
        "version": 3, "data": (address, False), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(_Memory(interface, owner)).view(dtype)


cdef object view_of(const char* data, ArrayLayout layout, owner):
    return view_at(<size_t>data, layout.shape, layout.strides, layout.dtype, owner)


cdef class Sized:
    """A program's image with the fields of one shape. It never changes, so threads can share it."""


cdef class Program:
    """Reads a `_solvers.builder.Listing`. Slots number the inputs, `out` last, and then the results."""

    def __init__(self, listing):
        cdef Kernel kernel
        cdef Step* step
        cdef Py_ssize_t i, at, first_arg = 0
        steps, self.launch, self.threads = listing.steps, listing.launch, listing.threads
        arrays = [*listing.results, *[arg for each in steps if each.host for arg in each.args if arg is not None]]
        self.overlaps, self.result_count = bytes(listing.overlaps), len(listing.results)
        self.step_count, self.temporary_count = len(steps), len(listing.temporaries)
        self.arg_count = sum([len(each.args) for each in steps])
        self.steps_at = sizeof(Header)
        self.args_at = self.steps_at + self.step_count * sizeof(Step)
        self.temporaries_at = self.args_at + self.arg_count * sizeof(Binding)
        at = self.temporaries_at + self.temporary_count * sizeof(Temporary)
        size = at + sum([(2 * len(array.shape) + 1) * sizeof(Py_ssize_t) for array in arrays])
        size += sum([round_up((<Kernel?>each.kernel).size, 8) for each in steps if not each.host])
        cdef Image image = Image(size)
        self.image, self.arrays, self.hosts = image, [], []
        image.put(&(<Header*>image.data).arena_bytes, listing.arena_bytes)
        for array in arrays:
            self.arrays.append((at, len(array.shape), array.dtype))
            for value in (*array.shape, *array.strides, array.size):
                image.put(<Py_ssize_t*>(image.data + at), value)
                at += sizeof(Py_ssize_t)
        cdef Temporary* temporary = <Temporary*>(image.data + self.temporaries_at)
        for given in listing.temporaries:
            image.put(&temporary.offset, given.offset)
            image.put(&temporary.size, given.size)
            temporary.last_step = given.last_step
            temporary += 1
        layout = self.result_count
        for i, given in enumerate(steps):
            step = <Step*>(image.data + self.steps_at) + i
            step.first_arg, step.flag, step.wanted = first_arg, given.flag, given.wanted
            for arg in given.args:
                bind(image, <Binding*>(image.data + self.args_at) + first_arg, arg)
                first_arg += 1
            self.hosts.append(given.host and (given.host, layout, [arg is not None for arg in given.args]))
            if given.host:
                layout += sum([arg is not None for arg in given.args])
                continue
            kernel = given.kernel
            step.run, step.params, step.workers = kernel.run, at, given.workers
            lines = (given.scratch_bytes + (CACHE_LINE - 1)) // <int>CACHE_LINE
            image.put(&step.scratch_bytes, lines * <int>CACHE_LINE)
            step.flush_denormals = given.flush_denormals
            image.put(&step.tasks, given.tasks)
            image.put(&step.rounds, given.rounds)
            image.embed(at, kernel)
            at += round_up(kernel.size, 8)
        self.patch_count, self.patches = len(image.patches), Image(len(image.patches) * sizeof(Patch))
        for i, (field, term) in enumerate(image.patches):
            (<Patch*>self.patches.data)[i] = Patch(field, term.register, term.offset)
        image.patches = None
        # Last, since reading a size as an int narrows its range.
        self.formulas = formulas_of(listing.formulas)
        self.register_count = self.formulas.size // sizeof(Formula)

    def __call__(self, *inputs):
        """Run on inputs of the types and ranks that it was made for. They must not overlap any that it writes."""
        cdef Frame frame = take_frame()
        cdef Sized sized
        try:
            for item in inputs:
                frame.read(item)
            sized = self.fit(frame) if len(frame.leaves) == len(self.overlaps) else None
            if sized is None:
                raise ValueError("the inputs are outside the program's range")
            return self.run(sized, frame)
        finally:
            frame.release()

    cdef Sized fit(self, Frame frame):
        """The program at the frame's sizes; None if they are outside its range."""
        cdef Sized last = self.last
        cdef const Formula* formulas = <const Formula*>self.formulas.data
        cdef const Py_ssize_t* registers = <const Py_ssize_t*>frame.registers.data
        cdef Py_ssize_t i
        for i in range(frame.registers.used // <Py_ssize_t>sizeof(Py_ssize_t)):
            if not formulas[i].low <= registers[i] <= formulas[i].high:
                return None
        if last is None or last.is_checked != is_checking() or memcmp(
                <const char*>last.registers, registers, frame.registers.used):
            last = self.resized(frame)
            if last is not None:
                self.last = last
        return last

    cdef Sized resized(self, Frame frame):
        cdef Py_ssize_t i, used = frame.registers.used
        extend(&frame.registers, self.register_count * sizeof(Py_ssize_t) - used)
        frame.registers.used = used
        cdef Py_ssize_t* registers = <Py_ssize_t*>frame.registers.data
        cdef const Formula* formulas = <const Formula*>self.formulas.data
        for i in range(used // sizeof(Py_ssize_t), self.register_count):
            if not (evaluate(&formulas[i], registers, &registers[i])
                    and formulas[i].low <= registers[i] <= formulas[i].high):
                return None
        cdef Sized sized = Sized.__new__(Sized)
        sized.registers = PyBytes_FromStringAndSize(frame.registers.data, used)
        sized.image = Image.__new__(Image, self.image.size)
        cdef char* image = sized.image.data
        cdef const Patch* patch = <const Patch*>self.patches.data
        memcpy(image, self.image.data, self.image.size)
        for i in range(self.patch_count):
            (<Py_ssize_t*>(image + patch[i].field))[0] = registers[patch[i].register] + patch[i].offset
        cdef const Py_ssize_t* sizes
        cdef Py_ssize_t at, ndim
        cdef ArrayLayout layout
        sized.layouts = []
        for at, ndim, dtype in self.arrays:
            sizes, layout = <const Py_ssize_t*>(image + at), ArrayLayout.__new__(ArrayLayout)
            layout.shape, layout.strides = tuple_of(sizes, ndim), tuple_of(sizes + ndim, ndim)
            layout.dtype, layout.size = dtype, sizes[2 * ndim]
            sized.layouts.append(layout)
        sized.team_bytes = team_bytes(<const Step*>(image + self.steps_at), self.step_count, self.threads)
        sized.is_checked = is_checking()
        return sized

    cdef bint may_overlap(self, Frame frame) noexcept:
        """Whether the bounds of an input meet those of `out` in a way that the steps do not allow."""
        cdef const Slot* slots = <const Slot*>frame.slots.data
        cdef const Slot* out = slots + len(frame.leaves) - 1
        cdef const Py_ssize_t* registers = <const Py_ssize_t*>frame.registers.data
        cdef const char* allowed = self.overlaps
        cdef Py_ssize_t i
        for i in range(out - slots):
            if allowed[i] == Overlap.ALWAYS or slots[i].high <= out.low or out.high <= slots[i].low:
                continue
            if allowed[i] == Overlap.NEVER or slots[i].data != out.data or slots[i].kind != out.kind:
                return True
            if slots[i].ndim != out.ndim or memcmp(registers + slots[i].first_register, registers + out.first_register,
                                                   2 * out.ndim * sizeof(Py_ssize_t)):
                return True
        return False

    cdef int run_observed(self, const Execution* execution, Sized sized, Frame frame) except -1:
        cdef Py_ssize_t i
        seconds = []
        for i in range(self.step_count):
            start = perf_counter()
            if execution.steps[i].run != NULL:
                run_steps(execution, i, i + 1)
            else:
                run_on_host(execution, i, self.hosts[i], sized.layouts, (frame.memory, *frame.leaves, self))
                if sized.is_checked:
                    poison_dead(execution, i)
            seconds.append(perf_counter() - start)
        self.observer(seconds, execution.memory - execution.arena + sized.team_bytes)
        return 0

    cdef object run(self, Sized sized, Frame frame):
        """The one new result, or else a tuple of them all."""
        global backwards
        if self.launch is not None:
            return self.launch(*frame.leaves)
        cdef const char* image = sized.image.data
        cdef Py_ssize_t i, inputs = len(frame.leaves), arena_bytes = (<const Header*>image).arena_bytes
        cdef ArrayLayout layout
        extend(&frame.slots, self.result_count * sizeof(Slot))
        cdef Slot* slots = <Slot*>frame.slots.data
        for i in range(self.result_count):
            layout = sized.layouts[i]
            if self.result_count > 1:  # such as the output and the state of a stream
                result = layout.take()
            else:
                result = aligned_array(layout.shape, layout.strides, layout.dtype, layout.size)
            frame.leaves.append(result)
            slots[inputs + i].data = address_of(result)
        cdef Execution execution
        execution.arena = frame.reserve(arena_bytes + sized.team_bytes)
        if sized.is_checked:
            memset(execution.arena, 0xFF, arena_bytes + sized.team_bytes)
        cdef Tensor* args = <Tensor*>extend(&frame.args, self.arg_count * sizeof(Tensor))
        cdef const Binding* binding = <const Binding*>(image + self.args_at)
        for i in range(self.arg_count):
            args[i] = binding.tensor
            if binding.source == Source.ARENA:
                args[i].data = execution.arena
            elif binding.source != Source.CONSTANT:
                args[i].data = slots[binding.source].data
                if args[i].data == NULL:
                    args[i].data = <char*>&slots[binding.source].number
            if args[i].data != NULL:
                args[i].data += binding.offset
            binding += 1
        execution.steps, execution.image, execution.args = <const Step*>(image + self.steps_at), image, args
        execution.temporaries = <const Temporary*>(image + self.temporaries_at)
        execution.temporary_count, execution.memory = self.temporary_count, execution.arena + arena_bytes
        execution.threads = self.threads
        execution.backwards = backwards = not backwards
        cdef Py_ssize_t first = 0
        if self.observer is not None:
            self.run_observed(&execution, sized, frame)
        for i in range(self.step_count + 1 if self.observer is None else 0):
            if i == self.step_count or execution.steps[i].run == NULL:
                if first < i:
                    run_steps(&execution, first, i)
                if i < self.step_count:
                    run_on_host(&execution, i, self.hosts[i], sized.layouts, (frame.memory, *frame.leaves, self))
                    if sized.is_checked:
                        poison_dead(&execution, i)
                first = i + 1
        if self.assemble is not None:
            return self.assemble(frame.leaves[inputs:])
        if self.result_count == 1:
            return frame.leaves[inputs]
        return tuple(frame.leaves[inputs:])


cdef void poison_dead(const Execution* execution, Py_ssize_t index) noexcept:
    """What a host step leaves dead may be the fence of a later temporary."""
    cdef Py_ssize_t i
    for i in range(execution.temporary_count):
        if execution.temporaries[i].last_step == index:
            memset(execution.arena + execution.temporaries[i].offset, 0xFF, execution.temporaries[i].size)


cdef int run_on_host(const Execution* execution, Py_ssize_t index, tuple host, list layouts, owner) except -1:
    cdef const Step* step = &execution.steps[index]
    cdef const Tensor* args = execution.args + step.first_arg
    cdef Py_ssize_t i
    function, layout, present = host
    if step.flag < 0 or ((<const int*>args[step.flag].data)[0] != 0) == step.wanted:
        arrays = []
        for i in range(len(present) - (step.flag >= 0)):
            arrays.append(view_of(args[i].data, layouts[layout], owner) if present[i] else None)
            layout += present[i]
        function(*arrays)
    return 0
