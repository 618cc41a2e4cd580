# What the 8-bit kernels call of each other.

from fastconv._kernels.int8.depthwise_tile cimport line_t, roll_t
from fastconv._kernels.int8.requantize cimport deliver_t, stage_terms_t
from fastconv._kernels.int8.tile cimport tile_t
from fastconv._kernels.runtime.linking cimport fill_table, table_in

cdef struct Int8:
    stage_terms_t stage_terms
    deliver_t deliver
    tile_t tile  # these are of one dot product
    line_t line
    roll_t roll


cdef inline Int8* int8_in(object capsule) except NULL:
    return <Int8*>table_in(capsule, "Int8")


cdef inline Int8 int8_from(tuple modules):
    """With the entries of these kernel modules."""
    cdef Int8 table = Int8(NULL, NULL, NULL, NULL, NULL)
    fill_table(&table, "Int8", modules)
    return table
