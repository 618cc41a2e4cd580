# Kernels call each other through tables: structs of typed function pointers. A module that provides entries has a
# ``fill(capsule)``, which sets them. So Cython checks each signature, and the capsule's name checks the table's type.

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New


cdef inline tuple siblings(str module, tuple kernels):
    """The modules of other kernels, in the same instruction set and type as the one named `module`."""
    from fastconv._kernels import siblings_of
    return siblings_of(module, kernels)


cdef inline int fill_table(void* table, const char* name, tuple modules) except -1:
    capsule = PyCapsule_New(table, name, NULL)
    for module in modules:
        module.fill(capsule)
    return 0


cdef inline void* table_in(object capsule, const char* name) except NULL:
    return PyCapsule_GetPointer(capsule, name)
