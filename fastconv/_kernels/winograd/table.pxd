# What Winograd's modules call of each other.

from fastconv._kernels.runtime.linking cimport fill_table, siblings, table_in
from fastconv._kernels.winograd.audit cimport audit_t, redo_t
from fastconv._kernels.winograd.guard cimport judge_t
from fastconv._kernels.winograd.tile_grid cimport to_points_t

cdef struct WinogradTable:
    to_points_t to_points
    judge_t judge
    audit_t check_block
    redo_t redo_block


cdef inline WinogradTable* winograd_in(object capsule) except NULL:
    return <WinogradTable*>table_in(capsule, "WinogradTable")


cdef inline WinogradTable winograd_of(str module, tuple kernels):
    """With the entries of `kernels`, in the variant whose ``__name__`` is `module`."""
    cdef WinogradTable table = WinogradTable(NULL, NULL, NULL, NULL)
    fill_table(&table, "WinogradTable", siblings(module, kernels))
    return table
