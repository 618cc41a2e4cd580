# The vector layer of dots.h. Cython is told that vectors of bytes and of integers are longs, so they take operators.

from fastconv._kernels.simd cimport real, vec

cdef extern from "simd/dots.h" nogil:
    ctypedef long byte_vec "fc_bytes"
    ctypedef long byte_row "fc_row"
    ctypedef long short_vec "fc_shorts"
    ctypedef unsigned long word_vec "fc_lane_words"

    enum:
        VECTOR_BYTES "FC_VECTOR_BYTES"
        FLIPS "FC_FLIPS"
        TERM_BYTES "FC_TERM_BYTES"

    byte_vec splat_byte "fc_splat_byte"(int value)
    byte_vec load_bytes "fc_load_bytes"(const void* p)
    void store_bytes "fc_store_bytes"(void* p, byte_vec v)
    void store_few_bytes "fc_store_few_bytes"(void* p, byte_vec v, Py_ssize_t count)
    void move_few_bytes "fc_move_few_bytes"(void* target, const void* source, Py_ssize_t count)
    byte_vec clamp_bytes "fc_clamp_bytes"(byte_vec v, byte_vec low, byte_vec high)

    short_vec splat_short "fc_splat_short"(int value)
    short_vec load_shorts "fc_load_shorts"(const void* p)
    vec add_flipped "fc_add_flipped"(vec sums, vec a, const real* mask, vec b)

    byte_row load_row "fc_load_row"(const void* p, Py_ssize_t count)
    void store_row "fc_store_row"(void* p, byte_row row, Py_ssize_t count)
    byte_row zip_rows_low "fc_zip_rows_low"(byte_row a, byte_row b)
    byte_row zip_rows_high "fc_zip_rows_high"(byte_row a, byte_row b)

    vec sums_to_reals "fc_sums_to_reals"(vec sums)
    word_vec widened "fc_widened"(const void* p, int size)
    vec push_term "fc_push_term"(vec words, int bits, const void* p)
    byte_vec to_bytes "fc_to_bytes"(vec a, vec b, vec c, vec d, int zero)
    vec zip_shorts_low "fc_zip_shorts_low"(short_vec a, short_vec b)
    vec zip_shorts_high "fc_zip_shorts_high"(short_vec a, short_vec b)
    byte_vec zipped_to_bytes "fc_zipped_to_bytes"(vec a, vec b, vec c, vec d, int zero)

    vec load_bfloat16 "fc_load_bfloat16"(const void* p)
    vec load_float16 "fc_load_float16"(const void* p)
    vec paired_bfloat16 "fc_paired_bfloat16"(vec first, vec second)
    void store_bfloat16 "fc_store_bfloat16"(void* p, vec v)
    void store_float16 "fc_store_float16"(void* p, vec v)
