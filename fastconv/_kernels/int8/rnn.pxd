# The contract of the recurrent layers' products on 8-bit integers and on bfloat16.

from fastconv._kernels.primitives.gemm cimport Product, multiply_t
from fastconv._kernels.simd cimport real

cdef struct StaticScale:
    # Values that are whole steps of `scale`, as those of a `Quantized` are.
    bint is_given
    real scale
    int zero  # the zero point, less the middle of its type

cdef struct Operand:
    # The left side of a product, made terms when it is first needed. Each row finds its own scale, unless one is given.
    StaticScale given
    real* scales  # one per row
    char* terms
    Py_ssize_t pitch  # of the rows of terms, in bytes
    bint is_ready

cdef struct DotProduct:
    multiply_t tile  # NULL: the weights are real
    int size, shift  # the bytes of a term, and what is added to each integer to suit the tile

cdef struct PackedMatrix:
    # A packed matrix. `depth_block` of its rows are multiplied at a time. Of integers, `panels` starts with
    # two more rows like the bias: each column's scale, and the int32 sum of its weights. Panels of bfloat16 lie
    # where those of reals would, and are half as long.
    const real* bias
    const real* panels
    Py_ssize_t depth, depth_block, panel
    Py_ssize_t first, last  # the columns of this part, within which to fetch ahead
    bint is_far             # it does not stay in L2

# Set the columns from `first` to `last` (whole vectors) of the product's c to its real values plus the bias.
ctypedef void (*narrow_product_t)(const DotProduct* dot, Operand* operand, const Product* product,
                                  const PackedMatrix* weights, Py_ssize_t first, Py_ssize_t last) noexcept nogil
