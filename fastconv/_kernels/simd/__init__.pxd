# The vector layer of simd.h. A module that cimports from here is compiled per instruction set and type.
#
# Cython is told that `real` and `vec` are doubles, so both take + - * /; C sees the true types.
# Compare vectors with the functions below, and write constants as splat(0.5).

cdef extern from "simd/simd.h" nogil:
    ctypedef double real "fc_real"
    ctypedef double vec "fc_vec"
    ctypedef long lane_index "fc_int"
    ctypedef long ivec "fc_ivec"  # a mask or indices; masks take & | ~

    enum:
        LANES "FC_LANES"
        BLOCK_LANES "FC_BLOCK"
        REGISTERS "FC_REGISTERS"
        ADDS_IN_PLACE "FC_ADDS_IN_PLACE"
        REAL_BYTES "FC_REAL_BYTES"

    vec splat "fc_splat"(real value)
    vec load "fc_load"(const real* p)
    void store "fc_store"(real* p, vec v)
    vec load_part "fc_load_part"(const real* p, Py_ssize_t count)
    void store_part "fc_store_part"(real* p, vec v, Py_ssize_t count)
    vec load_alternate "fc_load_alternate"(const real* p)
    real lane "fc_lane"(vec v, int i)
    vec pinned "fc_pinned"(vec v)
    vec settled "fc_settled"(vec v)
    void* in_memory "fc_in_memory"(void* p)
    Py_ssize_t unknown "fc_unknown"(Py_ssize_t count)
    vec multiply_add "fc_multiply_add"(vec sums, vec a, vec b)
    vec add_in_place "fc_add_in_place"(vec sums, vec a, vec b)
    const real* row_at "fc_row_at"(const real* p, Py_ssize_t offset)
    void prefetch "fc_prefetch"(const void* p)
    void prefetch_near "__builtin_prefetch"(const void* p)  # into L1

    ivec less "fc_less"(vec a, vec b)
    ivec less_equal "fc_less_equal"(vec a, vec b)
    ivec equal "fc_equal"(vec a, vec b)
    ivec is_nan "fc_is_nan"(vec v)
    bint any_lane "fc_any"(ivec mask)
    vec select "fc_select"(ivec mask, vec yes, vec no)

    vec at_least "fc_at_least"(vec v, vec bound)
    vec at_most "fc_at_most"(vec v, vec bound)
    vec absolute "fc_abs"(vec v)
    vec copy_sign "fc_copy_sign"(vec size, vec sign)
    vec square_root "fc_sqrt"(vec v)
    vec nearest "fc_round"(vec v)
    vec power_of_two "fc_power_of_two"(vec n)
    vec power_from_biased "fc_power_from_biased"(vec biased)
    vec mantissa "fc_mantissa"(vec v)
    vec exponent "fc_exponent"(vec v)

    ivec load_indices "fc_load_indices"(const lane_index* p)
    ivec indices_from "fc_indices_from"(ivec index, Py_ssize_t first)
    vec permute "fc_permute"(vec v, ivec index)
    vec zip_low "fc_zip_low"(vec a, vec b)
    vec zip_high "fc_zip_high"(vec a, vec b)
    vec even_blocks "fc_even_blocks"(vec a, vec b)
    vec odd_blocks "fc_odd_blocks"(vec a, vec b)


cdef inline vec load_some(const real* p, Py_ssize_t count) noexcept nogil:
    """Load min(count, LANES) elements."""
    if count >= LANES:
        return load(p)
    return load_part(p, count)


cdef inline void store_some(real* p, vec v, Py_ssize_t count) noexcept nogil:
    """Store min(count, LANES) elements."""
    if count >= LANES:
        store(p, v)
    else:
        store_part(p, v, count)


cdef inline real lane_sum(vec v) noexcept nogil:
    cdef real total = 0
    cdef int i
    for i in range(LANES):
        total += lane(v, i)
    return total


cdef inline void transpose(vec* rows) noexcept nogil:
    """Transpose LANES vectors in registers: first within 128-bit blocks, then the blocks."""
    cdef vec mixed[16]
    cdef int i, first, pair, _
    cdef int blocks = LANES // BLOCK_LANES
    for _ in range(BLOCK_LANES // 2):
        for i in range(LANES // 2):
            first = i // (BLOCK_LANES // 2) * BLOCK_LANES + i % (BLOCK_LANES // 2)
            mixed[2 * i] = zip_low(rows[first], rows[first + BLOCK_LANES // 2])
            mixed[2 * i + 1] = zip_high(rows[first], rows[first + BLOCK_LANES // 2])
        for i in range(LANES):
            rows[i] = mixed[i]
    for _ in range(blocks // 2):
        for i in range(LANES // 2):
            pair = i // BLOCK_LANES * 2 * BLOCK_LANES + i % BLOCK_LANES
            mixed[i] = even_blocks(rows[pair], rows[pair + BLOCK_LANES])
            mixed[i + LANES // 2] = odd_blocks(rows[pair], rows[pair + BLOCK_LANES])
        for i in range(LANES):
            rows[i] = mixed[i]
