/* The part of the vector layer for 8-bit integers and 16-bit floats. It holds no convolution or RNN loop. */
#ifndef FASTCONV_NARROW_H
#define FASTCONV_NARROW_H

#include "simd/simd.h"
#if defined(__aarch64__) && FC_VECTOR_BYTES == 16
#include <arm_neon.h>
#define FC_NEON
#endif

#define FC_VECTOR_OF(name, type, bytes) \
    typedef type name __attribute__((vector_size(bytes))); \
    typedef name name##_loose __attribute__((aligned(1), may_alias))
FC_VECTOR_OF(fc_bytes, uint8_t, FC_VECTOR_BYTES);
FC_VECTOR_OF(fc_row, uint8_t, 16);
FC_VECTOR_OF(fc_half_bytes, uint8_t, FC_VECTOR_BYTES / 2);
FC_VECTOR_OF(fc_shorts, int16_t, FC_VECTOR_BYTES);
FC_VECTOR_OF(fc_lane_bytes, uint8_t, FC_LANES);
FC_VECTOR_OF(fc_lane_shorts, uint16_t, 2 * FC_LANES);
FC_VECTOR_OF(fc_lane_words, uint32_t, 4 * FC_LANES);

/* ---- Bytes. The partial forms touch only the first `count`, which is below the whole. ---- */

FC_INLINE void fc_move_few_bytes(void* target, const void* source, ptrdiff_t count) {
#ifdef FC_AVX512
    __mmask64 mask = _bzhi_u64(-1, count);
    _mm512_mask_storeu_epi8(target, mask, _mm512_maskz_loadu_epi8(mask, source));
#else
#define FC_BOTH_ENDS(n) \
    (memcpy(target, source, n), memcpy((char*)target + count - n, (const char*)source + count - n, n))
    if (FC_VECTOR_BYTES > 32 && count >= 32) FC_BOTH_ENDS(32);
    else if (FC_VECTOR_BYTES > 16 && count >= 16) FC_BOTH_ENDS(16);
    else if (count >= 8) FC_BOTH_ENDS(8);
    else if (count >= 4) FC_BOTH_ENDS(4);
    else if (count >= 2) FC_BOTH_ENDS(2);
    else if (count) memcpy(target, source, 1);
#endif
}
FC_INLINE fc_bytes fc_splat_byte(int value) { return (fc_bytes){0} + (uint8_t)value; }
FC_INLINE fc_bytes fc_load_bytes(const void* p) { return *(const fc_bytes_loose*)p; }
FC_INLINE void fc_store_bytes(void* p, fc_bytes v) { *(fc_bytes_loose*)p = v; }
FC_INLINE void fc_store_few_bytes(void* p, fc_bytes v, ptrdiff_t count) {
#ifdef FC_AVX512
    _mm512_mask_storeu_epi8(p, _bzhi_u64(-1, count), (__m512i)v);
#else
    fc_move_few_bytes(p, &v, count);
#endif
}
FC_INLINE fc_bytes fc_clamp_bytes(fc_bytes v, fc_bytes low, fc_bytes high) {
#if defined(FC_AVX512)
    return (fc_bytes)_mm512_min_epu8(_mm512_max_epu8((__m512i)v, (__m512i)low), (__m512i)high);
#elif defined(FC_AVX2)
    return (fc_bytes)_mm256_min_epu8(_mm256_max_epu8((__m256i)v, (__m256i)low), (__m256i)high);
#else
    for (int i = 0; i < FC_VECTOR_BYTES; i++) v[i] = v[i] < low[i] ? low[i] : v[i];
    for (int i = 0; i < FC_VECTOR_BYTES; i++) v[i] = v[i] > high[i] ? high[i] : v[i];
    return v;
#endif
}

FC_INLINE fc_shorts fc_splat_short(int value) { return (fc_shorts){0} + (int16_t)value; }
/* From half a vector of unsigned bytes. */
FC_INLINE fc_shorts fc_load_shorts(const void* p) {
#if defined(FC_AVX512)
    return (fc_shorts)_mm512_cvtepu8_epi16(_mm256_loadu_si256(p));
#elif defined(FC_AVX2)
    return (fc_shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128(p));
#elif defined(FC_X86)
    return (fc_shorts)_mm_cvtepu8_epi16(_mm_loadl_epi64(p));
#else
    return __builtin_convertvector(*(const fc_half_bytes_loose*)p, fc_shorts);
#endif
}

#ifdef FC_DOT_flip
#define FC_FLIPS 1
/* fc_multiply_add of a ^ *mask. The mask stays in memory, since the tile has no register for it. */
FC_INLINE fc_vec fc_add_flipped(fc_vec sums, fc_vec a, const fc_real* mask, fc_vec b) {
    fc_vec pairs;
    __asm__("vxorps %5, %2, %1\n vpmaddubsw %3, %1, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(pairs) : "v"(a), "v"(b), FC_ONES, "m"(*(const fc_loose_vec*)mask));
    return sums;
}
#else
#define FC_FLIPS 0
#define fc_add_flipped(sums, a, mask, b) (sums)
#endif

/* Bytes of one term of a word. */
#if defined(FC_DOT_int16) || defined(FC_DOT_vnni16)
#define FC_TERM_BYTES 2
#else
#define FC_TERM_BYTES 1
#endif

/* Rows of 16 bytes, for transposing. These take any `count` up to 16. */
FC_INLINE fc_row fc_load_row(const void* p, ptrdiff_t count) {
    if (count == 16) return *(const fc_row_loose*)p;
#ifdef FC_AVX512
    return (fc_row)_mm_maskz_loadu_epi8(_bzhi_u32(-1, count), p);
#else
    fc_row row = {0};
    fc_move_few_bytes(&row, p, count & 15);
    return row;
#endif
}
FC_INLINE void fc_store_row(void* p, fc_row row, ptrdiff_t count) {
    if (count == 16) *(fc_row_loose*)p = row;
#ifdef FC_AVX512
    else _mm_mask_storeu_epi8(p, _bzhi_u32(-1, count), (__m128i)row);
#else
    else fc_move_few_bytes(p, &row, count & 15);
#endif
}
#define FC_ZIP_ROW_LOW(i) ((i) / 2 + (i) % 2 * 16)
#define FC_ZIP_ROW_HIGH(i) (FC_ZIP_ROW_LOW(i) + 8)
#ifdef __clang__
#define FC_SHUFFLE_ROWS(a, b, f) __builtin_shufflevector(a, b, FC_EACH16(f))
#else
#define FC_SHUFFLE_ROWS(a, b, f) __builtin_shuffle(a, b, (fc_row){FC_EACH16(f)})
#endif
FC_INLINE fc_row fc_zip_rows_low(fc_row a, fc_row b) { return FC_SHUFFLE_ROWS(a, b, FC_ZIP_ROW_LOW); }
FC_INLINE fc_row fc_zip_rows_high(fc_row a, fc_row b) { return FC_SHUFFLE_ROWS(a, b, FC_ZIP_ROW_HIGH); }

/* ---- Vectors of float32, whose lanes may also hold the bits of int32 sums or of words of terms ---- */

#if FC_REAL_BYTES == 4

FC_INLINE fc_vec fc_sums_to_reals(fc_vec sums) { return __builtin_convertvector((fc_ivec)sums, fc_vec); }

/* FC_LANES unsigned bytes or 16-bit cells, each in the low bits of its lane. */
FC_INLINE fc_lane_words fc_widened(const void* p, int size) {
#if defined(FC_AVX512)
    return (fc_lane_words)(size == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128(p))
                                     : _mm512_cvtepu16_epi32(_mm256_loadu_si256(p)));
#elif defined(FC_AVX2)
    return (fc_lane_words)(size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(p))
                                     : _mm256_cvtepu16_epi32(_mm_loadu_si128(p)));
#elif defined(FC_X86)
    int32_t four;
    memcpy(&four, p, 4);
    return (fc_lane_words)(size == 1 ? _mm_cvtepu8_epi32(_mm_cvtsi32_si128(four))
                                     : _mm_cvtepu16_epi32(_mm_loadl_epi64(p)));
#else
    if (size == 2) return __builtin_convertvector(*(const fc_lane_shorts_loose*)p, fc_lane_words);
    fc_lane_shorts shorts = __builtin_convertvector(*(const fc_lane_bytes_loose*)p, fc_lane_shorts);
    return __builtin_convertvector(shorts, fc_lane_words);
#endif
}
/* Shift each word up by `bits`, and put one of FC_LANES bytes in the room that this makes. */
FC_INLINE fc_vec fc_push_term(fc_vec words, int bits, const void* p) {
    return (fc_vec)((fc_lane_words)words << bits | fc_widened(p, 1));
}

/* Round half to even, add `zero` and saturate to 0..255. The values must be within the range of int32. */
FC_INLINE fc_bytes fc_to_bytes(fc_vec a, fc_vec b, fc_vec c, fc_vec d, int zero) {
#define FC_PAIR(mm, a, b) \
    mm##adds_epi16(mm##packs_epi32(mm##cvtps_epi32(a), mm##cvtps_epi32(b)), mm##set1_epi16(zero))
#define FC_PACK(mm) mm##packus_epi16(FC_PAIR(mm, a, b), FC_PAIR(mm, c, d))
#define FC_BY_QUARTER(i) ((i) % (FC_LANES / 4) * 4 + (i) / (FC_LANES / 4))
#if defined(FC_AVX512)
    return (fc_bytes)_mm512_permutexvar_epi32((__m512i)(fc_ivec){FC_EACH(FC_BY_QUARTER)}, FC_PACK(_mm512_));
#elif defined(FC_AVX2)
    return (fc_bytes)_mm256_permutevar8x32_epi32(FC_PACK(_mm256_), (__m256i)(fc_ivec){FC_EACH(FC_BY_QUARTER)});
#elif defined(FC_X86)
    return (fc_bytes)FC_PACK(_mm_);
#elif defined(FC_NEON)
#define FC_SHORTS(v) vqmovn_s32(vcvtnq_s32_f32((float32x4_t)v))
#define FC_EIGHT(a, b) vqmovun_s16(vqaddq_s16(vcombine_s16(FC_SHORTS(a), FC_SHORTS(b)), vdupq_n_s16(zero)))
    return (fc_bytes)vcombine_u8(FC_EIGHT(a, b), FC_EIGHT(c, d));
#else
    fc_vec all[] = {fc_round(a), fc_round(b), fc_round(c), fc_round(d)};
    fc_bytes bytes;
    for (int i = 0; i < FC_VECTOR_BYTES; i++) {
        float value = all[i / FC_LANES][i % FC_LANES] + zero;
        bytes[i] = value < 0 ? 0 : value > 255 ? 255 : (int)value;
    }
    return bytes;
#endif
}

/* Words of the 16-bit cells of a and b, from the low or the high half of each 128-bit block. */
FC_INLINE fc_vec fc_zip_shorts(fc_shorts a, fc_shorts b, int high) {
#define FC_UNPACK(mm, type) (high ? mm##unpackhi_epi16((type)a, (type)b) : mm##unpacklo_epi16((type)a, (type)b))
#if defined(FC_AVX512)
    return (fc_vec)FC_UNPACK(_mm512_, __m512i);
#elif defined(FC_AVX2)
    return (fc_vec)FC_UNPACK(_mm256_, __m256i);
#elif defined(FC_X86)
    return (fc_vec)FC_UNPACK(_mm_, __m128i);
#elif defined(FC_NEON)
    return (fc_vec)(high ? vzip2q_s16((int16x8_t)a, (int16x8_t)b) : vzip1q_s16((int16x8_t)a, (int16x8_t)b));
#else
    fc_shorts words;
    for (int i = 0; i < 2 * FC_LANES; i++) words[i] = (i % 2 ? b : a)[i / 8 * 8 + 4 * high + i % 8 / 2];
    return (fc_vec)words;
#endif
}
#define fc_zip_shorts_low(a, b) fc_zip_shorts(a, b, 0)
#define fc_zip_shorts_high(a, b) fc_zip_shorts(a, b, 1)

/* fc_to_bytes, where the blocks of a and b, and those of c and d, lie as fc_zip_shorts leaves them. */
FC_INLINE fc_bytes fc_zipped_to_bytes(fc_vec a, fc_vec b, fc_vec c, fc_vec d, int zero) {
#if defined(FC_AVX512)
    return (fc_bytes)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), FC_PACK(_mm512_));
#elif defined(FC_AVX2)
    return (fc_bytes)_mm256_permute4x64_epi64(FC_PACK(_mm256_), 0xD8);
#else
#define FC_FIRST_BLOCKS(i) ((i) / 4 % 2 * FC_LANES + (i) / 8 * 4 + (i) % 4)
#define FC_LAST_BLOCKS(i) FC_FIRST_BLOCKS((i) + FC_LANES)
    return fc_to_bytes(FC_SHUFFLE(a, b, FC_FIRST_BLOCKS), FC_SHUFFLE(a, b, FC_LAST_BLOCKS),
                       FC_SHUFFLE(c, d, FC_FIRST_BLOCKS), FC_SHUFFLE(c, d, FC_LAST_BLOCKS), zero);
#endif
}

/* FC_LANES 16-bit floats. Stores round half to even, and keep a NaN. */
FC_INLINE void fc_store_low_halves(void* p, fc_lane_words v) {
#if defined(FC_AVX512)
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v));
#elif defined(FC_AVX2)
    _mm_storeu_si128(p, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
#else
    *(fc_lane_shorts_loose*)p = __builtin_convertvector(v, fc_lane_shorts);
#endif
}
FC_INLINE fc_vec fc_load_bfloat16(const void* p) { return (fc_vec)(fc_widened(p, 2) << 16); }
FC_INLINE fc_lane_words fc_to_bfloat16(fc_vec v) {
    fc_lane_words bits = (fc_lane_words)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (fc_lane_words)fc_select(fc_is_nan(v), (fc_vec)(bits | 0x400000), (fc_vec)rounded) >> 16;
}
FC_INLINE void fc_store_bfloat16(void* p, fc_vec v) { fc_store_low_halves(p, fc_to_bfloat16(v)); }
/* Words of two bfloat16 terms. */
FC_INLINE fc_vec fc_paired_bfloat16(fc_vec first, fc_vec second) {
    return (fc_vec)(fc_to_bfloat16(first) | fc_to_bfloat16(second) << 16);
}

#if defined(FC_AVX512)
FC_INLINE fc_vec fc_load_float16(const void* p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
FC_INLINE void fc_store_float16(void* p, fc_vec v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, 8)); }
#elif defined(FC_AVX2)
FC_INLINE fc_vec fc_load_float16(const void* p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
FC_INLINE void fc_store_float16(void* p, fc_vec v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, 8)); }
#elif defined(FC_NEON)
FC_INLINE fc_vec fc_load_float16(const void* p) {
    return (fc_vec)vcvt_f32_f16((float16x4_t) * (const fc_lane_shorts_loose*)p);
}
FC_INLINE void fc_store_float16(void* p, fc_vec v) {
    *(fc_lane_shorts_loose*)p = (fc_lane_shorts)vcvt_f16_f32((float32x4_t)v);
}
#else
/* No step passes through a denormal float32, which could be flushed. */
FC_INLINE fc_vec fc_load_float16(const void* p) {
    fc_ivec half = (fc_ivec)fc_widened(p, 2), size = half & 0x7FFF;
    fc_ivec normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & 112 << 23);
    fc_vec small = __builtin_convertvector(size, fc_vec) * fc_splat(0x1p-24);
    return (fc_vec)((fc_lane_words)fc_select(size < 0x400, small, (fc_vec)normal) | (fc_lane_words)(half ^ size) << 16);
}
FC_INLINE void fc_store_float16(void* p, fc_vec v) {
    fc_ivec size = (fc_ivec)fc_abs(v);
    fc_ivec normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    fc_ivec small = (fc_ivec)((fc_vec)size + fc_splat(0.5)) - 0x3F000000;
    fc_vec half = fc_select(size < 0x38800000, (fc_vec)small, (fc_vec)normal);
    half = fc_select(size >= 0x47800000, (fc_vec)(0x7C00 | ((size > 0x7F800000) & 0x200)), half);
    fc_store_low_halves(p, (fc_lane_words)half | ((fc_lane_words)v >> 16 & 0x8000));
}
#endif

#else /* Modules in float64 convert cell by cell, and never call these. */
#define fc_load_bfloat16(p) fc_splat(0)
#define fc_load_float16(p) fc_splat(0)
#define fc_paired_bfloat16(first, second) ((first) + (second))
#define fc_store_bfloat16(p, v) ((void)(v))
#define fc_store_float16(p, v) ((void)(v))
#endif

#endif
