"""Gives Python the `Opcode` of activations.pxd."""

# The arithmetic beside it is never called from here, but needs a vector type to compile.
cdef extern from *:
    """
    #define FC_REAL float
    #define FC_REAL_BYTES 4
    #define FC_VECTOR_BYTES 16
    #define FC_REGISTERS 16
    """

include "activations.pxd"
