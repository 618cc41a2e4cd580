/* Vectors of an image's own elements, for the float64 variants of the filters. Any address is allowed. */
#ifndef FASTCONV_CELLS_H
#define FASTCONV_CELLS_H

#include "simd/simd.h"

/* ---- As many narrow elements as a vector has doubles ---- */

typedef int32_t fc_whole __attribute__((vector_size(FC_LANES * 4)));
typedef float fc_single __attribute__((vector_size(FC_LANES * 4)));

#define FC_ACCESS(type, name)                                                                        \
    FC_INLINE type fc_load_##name(const char* p) { type v; memcpy(&v, p, sizeof v); return v; }      \
    FC_INLINE void fc_store_##name(char* p, type v) { memcpy(p, &v, sizeof v); }
FC_ACCESS(fc_whole, words)
FC_ACCESS(fc_single, singles)
FC_ACCESS(fc_vec, doubles)

#if defined(FC_AVX512)
#define fc_load_uint8(p) ((fc_whole)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)))
#define fc_load_uint16(p) ((fc_whole)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)(p))))
#define fc_store_low8(p, v) _mm_storeu_si64(p, _mm256_cvtepi32_epi8((__m256i)(v)))
#define fc_store_low16(p, v) _mm_storeu_si128((__m128i*)(p), _mm256_cvtepi32_epi16((__m256i)(v)))
#define fc_from_whole(v) _mm512_cvtepi32_pd((__m256i)(v))
#define fc_to_whole(v) ((fc_whole)_mm512_cvttpd_epi32(v))
#define fc_from_single(v) _mm512_cvtps_pd(v)
#elif defined(FC_AVX2)
FC_ACCESS(int32_t, word)
#define fc_load_uint8(p) ((fc_whole)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(fc_load_word(p))))
#define fc_load_uint16(p) ((fc_whole)_mm_cvtepu16_epi32(_mm_loadu_si64(p)))
#define fc_store_low8(p, v) \
    fc_store_word(p, _mm_cvtsi128_si32(_mm_shuffle_epi8((__m128i)(v), _mm_set1_epi32(0x0C080400))))
#define fc_store_low16(p, v) _mm_storeu_si64(p, _mm_shuffle_epi8((__m128i)(v), _mm_set1_epi64x(0x0D0C090805040100)))
#define fc_from_whole(v) _mm256_cvtepi32_pd((__m128i)(v))
#define fc_to_whole(v) ((fc_whole)_mm256_cvttpd_epi32(v))
#define fc_from_single(v) _mm256_cvtps_pd(v)
#else
typedef uint8_t fc_few8 __attribute__((vector_size(FC_LANES)));
typedef uint16_t fc_few16 __attribute__((vector_size(FC_LANES * 2)));
FC_ACCESS(fc_few8, few8)
FC_ACCESS(fc_few16, few16)
#define fc_load_uint8(p) __builtin_convertvector(fc_load_few8(p), fc_whole)
#define fc_load_uint16(p) __builtin_convertvector(fc_load_few16(p), fc_whole)
#define fc_store_low8(p, v) fc_store_few8(p, __builtin_convertvector(v, fc_few8))
#define fc_store_low16(p, v) fc_store_few16(p, __builtin_convertvector(v, fc_few16))
#define fc_from_whole(v) __builtin_convertvector(v, fc_vec)
#define fc_to_whole(v) __builtin_convertvector(v, fc_whole)
#define fc_from_single(v) __builtin_convertvector(v, fc_vec)
#endif

/* GCC 12 can drop a conversion to float and back, unless the value is hidden in between. */
FC_INLINE fc_single fc_to_single(fc_vec v) {
    fc_single rounded = __builtin_convertvector(v, fc_single);
#if defined(FC_AVX512) || defined(FC_AVX2)
    __asm__("" : "+v"(rounded));
#else
    __asm__("" : "+m"(rounded));
#endif
    return rounded;
}
/* The bits under `mask`, with the bit `sign` of them as the sign. */
FC_INLINE fc_whole fc_wrapped(fc_whole v, int32_t mask, int32_t sign) { return ((v & mask) ^ sign) - sign; }

/* ---- A whole vector of elements of any type ---- */

typedef uint8_t fc_cells __attribute__((vector_size(FC_VECTOR_BYTES)));
FC_ACCESS(fc_cells, cells)

/* Both give b if the two are equal, as zeros of either sign are. */
#define FC_BY_MASK(name, type)                                                       \
    FC_INLINE fc_cells fc_extreme_##name(int is_max, fc_cells a, fc_cells b) {       \
        typedef type typed __attribute__((vector_size(FC_VECTOR_BYTES)));            \
        fc_cells wins = (fc_cells)(is_max ? (typed)a > (typed)b : (typed)a < (typed)b); \
        return (a & wins) | (b & ~wins);                                             \
    }
#if defined(FC_AVX512)
#define FC_WIDE(name) _mm512_##name
#define FC_REGISTER(suffix) __m512##suffix
#elif defined(FC_AVX2)
#define FC_WIDE(name) _mm256_##name
#define FC_REGISTER(suffix) __m256##suffix
#elif defined(FC_X86)
#define FC_WIDE(name) _mm_##name
#define FC_REGISTER(suffix) __m128##suffix
#endif
#ifdef FC_WIDE
#define FC_EXTREME(name, type, code, suffix)                                               \
    FC_INLINE fc_cells fc_extreme_##name(int is_max, fc_cells a, fc_cells b) {             \
        FC_REGISTER(suffix) x = (FC_REGISTER(suffix))a, y = (FC_REGISTER(suffix))b;        \
        return (fc_cells)(is_max ? FC_WIDE(max_##code)(x, y) : FC_WIDE(min_##code)(x, y)); \
    }
#else
#define FC_EXTREME(name, type, code, suffix) FC_BY_MASK(name, type)
#endif
FC_EXTREME(uint8, uint8_t, epu8, i)
FC_EXTREME(int8, int8_t, epi8, i)
FC_EXTREME(uint16, uint16_t, epu16, i)
FC_EXTREME(int16, int16_t, epi16, i)
FC_EXTREME(uint32, uint32_t, epu32, i)
FC_EXTREME(int32, int32_t, epi32, i)
FC_EXTREME(float32, float, ps, )
FC_EXTREME(float64, double, pd, d)
FC_BY_MASK(int64, int64_t)

#endif
