"""Asks an x86 CPU what it can do. Elsewhere every answer is zero."""

cdef extern from "runtime/platform.h" nogil:
    void fc_cpuid(unsigned leaf, unsigned subleaf, unsigned* registers)
    unsigned fc_xgetbv()

cdef enum:
    OSXSAVE = 1 << 27


def cpuid(unsigned leaf, unsigned subleaf=0):
    """EAX, EBX, ECX and EDX of one leaf."""
    cdef unsigned registers[4]
    fc_cpuid(leaf, subleaf, registers)
    return registers[0], registers[1], registers[2], registers[3]


def os_state():
    """XCR0: the registers that the operating system saves."""
    return fc_xgetbv() if cpuid(1)[2] & OSXSAVE else 0
