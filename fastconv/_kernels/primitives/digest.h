/* Vectors of 32-bit words and of their 64-bit products, for digest.pyx. */
#ifndef FASTCONV_DIGEST_H
#define FASTCONV_DIGEST_H

#include "simd/simd.h"

typedef uint32_t fc_words __attribute__((vector_size(FC_VECTOR_BYTES)));
typedef uint64_t fc_pairs __attribute__((vector_size(FC_VECTOR_BYTES)));

FC_INLINE fc_pairs fc_no_pairs(void) { return (fc_pairs){0}; }
FC_INLINE uint64_t fc_pair(fc_pairs pairs, int i) { return pairs[i]; }

/* Adds the key to one vector of words, and multiplies each even word by the next. */
FC_INLINE fc_pairs fc_keyed_products(const char* data, const char* key) {
    fc_words a, b;
    memcpy(&a, data, sizeof a);
    memcpy(&b, key, sizeof b);
    fc_pairs low = (fc_pairs)(a + b), high = low >> 32;
#if defined(FC_AVX512)
    return (fc_pairs)_mm512_mul_epu32((__m512i)low, (__m512i)high);
#elif defined(FC_AVX2)
    return (fc_pairs)_mm256_mul_epu32((__m256i)low, (__m256i)high);
#else
    return (low & 0xffffffffu) * high;
#endif
}

#endif
