# What the recurrent layers' modules call of each other.

from fastconv._kernels.int8.rnn cimport narrow_product_t
from fastconv._kernels.rnn.cells cimport Cell
from fastconv._kernels.rnn.walk cimport LayerLoop
from fastconv._kernels.runtime.linking cimport fill_table, siblings, table_in

cdef struct Recurrent:
    void (*walk_stream)(const LayerLoop* job, Py_ssize_t stream, Py_ssize_t part, char* buffer,
                        char* scratch) noexcept nogil
    Cell (*cell_named)(str name) except *
    narrow_product_t integer_product, bfloat16_product


cdef inline Recurrent* recurrent_in(object capsule) except NULL:
    return <Recurrent*>table_in(capsule, "Recurrent")


cdef inline Recurrent recurrent_of(str module, tuple kernels):
    """With the entries of `kernels`, in the variant whose ``__name__`` is `module`."""
    cdef Recurrent table = Recurrent(NULL, NULL, NULL, NULL)
    fill_table(&table, "Recurrent", siblings(module, kernels))
    return table
