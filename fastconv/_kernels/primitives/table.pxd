# The shared tiles and loops of one instruction set and type. Each is compiled once, and reached through this table.

from fastconv._kernels.primitives.copy cimport copy_t, stage_cells_t, stage_t
from fastconv._kernels.primitives.epilogue cimport epilogue_t
from fastconv._kernels.primitives.gemm cimport multiply_t
from fastconv._kernels.runtime.linking cimport fill_table, siblings, table_in

cdef struct Primitives:
    multiply_t gemm
    copy_t copy
    stage_t stage
    stage_cells_t stage_cells
    epilogue_t epilogue


cdef inline Primitives* primitives_in(object capsule) except NULL:
    return <Primitives*>table_in(capsule, "Primitives")


cdef inline Primitives primitives_from(tuple modules):
    """With the entries of these kernel modules."""
    cdef Primitives table = Primitives(NULL, NULL, NULL, NULL, NULL)
    fill_table(&table, "Primitives", modules)
    return table


cdef inline Primitives primitives_of(str module):
    """For the variant whose ``__name__`` is `module`."""
    return primitives_from(
        siblings(module, ("primitives/gemm_tile", "primitives/copy_loops", "primitives/epilogue_loops"))
    )
