/* A thin vector layer with the same names on every CPU. With dots.h, amx.h and platform.h it is all the hand-written C,
 * which holds no convolution or RNN loop. */
#ifndef FASTCONV_SIMD_H
#define FASTCONV_SIMD_H

#include <string.h>

#include "runtime/platform.h"

/* ---- Vectors: only in the modules that are compiled per instruction set and type ---- */

#ifdef FC_VECTOR_BYTES

#define FC_LANES (FC_VECTOR_BYTES / FC_REAL_BYTES)
#define FC_BLOCK (16 / FC_REAL_BYTES) /* lanes in 128 bits, within which shuffles are cheapest */

typedef FC_REAL fc_real;
#if FC_REAL_BYTES == 4
typedef int32_t fc_int;
#define FC_UNSIGNED uint32_t
#define FC_MANTISSA 23
#define FC_EXPONENT_BIAS 127
#define FC_TYPED(name) name##_ps
#define FC_SCALAR(name) __builtin_##name##f
#else
typedef int64_t fc_int;
#define FC_UNSIGNED uint64_t
#define FC_MANTISSA 52
#define FC_EXPONENT_BIAS 1023
#define FC_TYPED(name) name##_pd
#define FC_SCALAR(name) __builtin_##name
#endif
typedef fc_real fc_vec __attribute__((vector_size(FC_VECTOR_BYTES)));
typedef fc_int fc_ivec __attribute__((vector_size(FC_VECTOR_BYTES)));
typedef fc_real fc_loose_vec __attribute__((vector_size(FC_VECTOR_BYTES), aligned(FC_REAL_BYTES)));

/* FC_X86(name) is the intrinsic of this width and type. It is left undefined if the compiler has to
 * split our vectors, which lets any width be tested on any CPU. */
#if FC_VECTOR_BYTES == 64 && defined(__AVX512F__)
#include <immintrin.h>
#define FC_AVX512
#define FC_X86(name) FC_TYPED(_mm512_##name)
#elif FC_VECTOR_BYTES == 32 && defined(__AVX2__)
#include <immintrin.h>
#define FC_AVX2
#define FC_X86(name) FC_TYPED(_mm256_##name)
#elif FC_VECTOR_BYTES == 16 && defined(__SSE4_1__)
#include <smmintrin.h>
#define FC_X86(name) FC_TYPED(_mm_##name)
#endif

/* Each module reports its lanes, its type's size, and the widest vector that its compiler was allowed. */
__attribute__((visibility("default"))) const int fastconv_variant[] = {
    sizeof(fc_vec) / sizeof(fc_real), sizeof(fc_real),
#if defined(__AVX512F__)
    64
#elif defined(__AVX__)
    32
#else
    16
#endif
};

#define FC_EACH2(f) f(0), f(1)
#define FC_EACH4(f) FC_EACH2(f), f(2), f(3)
#define FC_EACH8(f) FC_EACH4(f), f(4), f(5), f(6), f(7)
#define FC_EACH16(f) FC_EACH8(f), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#if FC_LANES == 2
#define FC_EACH FC_EACH2
#elif FC_LANES == 4
#define FC_EACH FC_EACH4
#elif FC_LANES == 8
#define FC_EACH FC_EACH8
#else
#define FC_EACH FC_EACH16
#endif

#define FC_LANE(i) (i)
#define FC_VALUE(i) value
FC_INLINE fc_vec fc_splat(fc_real value) { return (fc_vec){FC_EACH(FC_VALUE)}; }
FC_INLINE fc_vec fc_load(const fc_real* p) { return *(const fc_loose_vec*)p; }
FC_INLINE void fc_store(fc_real* p, fc_vec v) { *(fc_loose_vec*)p = v; }
FC_INLINE fc_real fc_lane(fc_vec v, int i) { return v[i]; }
FC_INLINE fc_ivec fc_first_lanes(ptrdiff_t count) { return (fc_ivec){FC_EACH(FC_LANE)} < (fc_int)count; }

/* The partial forms touch only the first `count` (0 to FC_LANES) elements; other lanes load as zero. */
FC_INLINE fc_vec fc_load_part(const fc_real* p, ptrdiff_t count) {
#if defined(FC_AVX512)
    return FC_X86(maskz_loadu)((1u << count) - 1, p);
#elif defined(FC_AVX2)
    return FC_X86(maskload)(p, (__m256i)fc_first_lanes(count));
#else
#define FC_IF_INSIDE(i) ((i) < count ? p[i] : 0)
    return count == FC_LANES ? fc_load(p) : (fc_vec){FC_EACH(FC_IF_INSIDE)};
#endif
}
FC_INLINE void fc_store_part(fc_real* p, fc_vec v, ptrdiff_t count) {
#if defined(FC_AVX512)
    FC_X86(mask_storeu)(p, (1u << count) - 1, v);
#elif defined(FC_AVX2)
    /* In halves, since a masked store takes AMD's AVX2 cores a dozen cycles. */
    size_t bytes = (size_t)count * FC_REAL_BYTES;
    __m128i rest = _mm256_castsi256_si128((__m256i)v);
    char* at = (char*)p;
    if (bytes >= 32) {
        if (count > 0) fc_store(p, v);
        return;
    }
    if (bytes & 16) _mm_storeu_si128((__m128i*)at, rest), rest = _mm256_extracti128_si256((__m256i)v, 1), at += 16;
    if (bytes & 8) _mm_storeu_si64(at, rest), rest = _mm_srli_si128(rest, 8), at += 8;
    if (bytes & 4) {
        int32_t last = _mm_cvtsi128_si32(rest);
        memcpy(at, &last, 4);
    }
#else
    for (int i = 0; i < FC_LANES; i++)
        if (i < count) p[i] = v[i];
#endif
}

#define fc_less(a, b) ((fc_ivec)((a) < (b)))
#define fc_less_equal(a, b) ((fc_ivec)((a) <= (b)))
#define fc_equal(a, b) ((fc_ivec)((a) == (b)))
FC_INLINE fc_ivec fc_is_nan(fc_vec v) { return (fc_ivec)(v != v); }
FC_INLINE fc_vec fc_select(fc_ivec mask, fc_vec yes, fc_vec no) {
    return (fc_vec)((mask & (fc_ivec)yes) | (~mask & (fc_ivec)no));
}
FC_INLINE int fc_any(fc_ivec mask) {
#if defined(FC_AVX512)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(FC_AVX2)
    return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
    fc_int bits = 0;
    for (int i = 0; i < FC_LANES; i++) bits |= mask[i];
    return bits != 0;
#endif
}
FC_INLINE fc_vec fc_abs(fc_vec v) { return (fc_vec)((fc_ivec)v & ~(fc_ivec)fc_splat(-0.0)); }
FC_INLINE fc_vec fc_copy_sign(fc_vec size, fc_vec sign) {
    return fc_select((fc_ivec)fc_splat(-0.0), sign, size);
}

/* at_least and at_most return `v` if either side is NaN. round is half to even. */
#ifdef FC_X86
FC_INLINE fc_vec fc_at_least(fc_vec v, fc_vec bound) { return FC_X86(max)(bound, v); }
FC_INLINE fc_vec fc_at_most(fc_vec v, fc_vec bound) { return FC_X86(min)(bound, v); }
FC_INLINE fc_vec fc_sqrt(fc_vec v) { return FC_X86(sqrt)(v); }
#ifdef FC_AVX512
FC_INLINE fc_vec fc_round(fc_vec v) { return FC_X86(roundscale)(v, 8); }
#else
FC_INLINE fc_vec fc_round(fc_vec v) { return FC_X86(round)(v, 8); }
#endif
#else
#define FC_SQRT(i) FC_SCALAR(sqrt)(v[i])
#define FC_RINT(i) FC_SCALAR(rint)(v[i])
FC_INLINE fc_vec fc_at_least(fc_vec v, fc_vec bound) { return fc_select(fc_less(v, bound), bound, v); }
FC_INLINE fc_vec fc_at_most(fc_vec v, fc_vec bound) { return fc_select(fc_less(bound, v), bound, v); }
FC_INLINE fc_vec fc_sqrt(fc_vec v) { return (fc_vec){FC_EACH(FC_SQRT)}; }
FC_INLINE fc_vec fc_round(fc_vec v) { return (fc_vec){FC_EACH(FC_RINT)}; }
#endif

/* 2 ** n, for a whole n from -FC_EXPONENT_BIAS (which gives 0) to FC_EXPONENT_BIAS + 1 (infinity). */
FC_INLINE fc_vec fc_power_of_two(fc_vec n) {
    fc_vec biased = n + fc_splat((fc_real)((int64_t)1 << FC_MANTISSA) + FC_EXPONENT_BIAS);
    return (fc_vec)(((fc_ivec)biased & (2 * FC_EXPONENT_BIAS + 1)) << FC_MANTISSA);
}
/* The same, from the last bits of n + FC_EXPONENT_BIAS + 2 ** FC_MANTISSA. */
FC_INLINE fc_vec fc_power_from_biased(fc_vec biased) {
    typedef FC_UNSIGNED bits __attribute__((vector_size(FC_VECTOR_BYTES)));
    return (fc_vec)((bits)biased << FC_MANTISSA);
}
/* A positive normal v is mantissa(v) * 2 ** exponent(v), with the mantissa in [1, 2). */
FC_INLINE fc_vec fc_mantissa(fc_vec v) {
    return (fc_vec)(((fc_ivec)v & (((fc_int)1 << FC_MANTISSA) - 1)) | (fc_ivec)fc_splat(1));
}
FC_INLINE fc_vec fc_exponent(fc_vec v) {
    fc_vec shift = fc_splat((fc_real)((int64_t)1 << FC_MANTISSA));
    return (fc_vec)(((fc_ivec)v >> FC_MANTISSA) | (fc_ivec)shift) - (shift + fc_splat(FC_EXPONENT_BIAS));
}

/* Lane i of the result is v[index[i] % FC_LANES]. */
FC_INLINE fc_ivec fc_load_indices(const fc_int* p) {
    fc_ivec index;
    memcpy(&index, p, sizeof index);
    return index;
}
FC_INLINE fc_ivec fc_indices_from(fc_ivec index, ptrdiff_t first) { return index >= (fc_int)first; }
FC_INLINE fc_vec fc_permute(fc_vec v, fc_ivec index) {
#ifdef __clang__
    fc_vec result;
    index &= FC_LANES - 1;
    for (int i = 0; i < FC_LANES; i++) result[i] = v[index[i]];
    return result;
#else
    return __builtin_shuffle(v, index);
#endif
}

#ifdef __clang__
#define FC_SHUFFLE(a, b, f) __builtin_shufflevector(a, b, FC_EACH(f))
#else
#define FC_SHUFFLE(a, b, f) __builtin_shuffle(a, b, (fc_ivec){FC_EACH(f)})
#endif
/* zip interleaves the low or high halves of each 128-bit block of a and b. */
#define FC_ZIP_LOW(i) ((i) / FC_BLOCK * FC_BLOCK + (i) % FC_BLOCK / 2 + (i) % 2 * FC_LANES)
#define FC_ZIP_HIGH(i) (FC_ZIP_LOW(i) + FC_BLOCK / 2)
#define FC_EVEN_BLOCKS(i) ((i) / FC_BLOCK * 2 * FC_BLOCK + (i) % FC_BLOCK)
#define FC_ODD_BLOCKS(i) (FC_EVEN_BLOCKS(i) + FC_BLOCK)
#define FC_ALTERNATE(i) (2 * (i) + (2 * (i) >= FC_LANES))
/* p[0], p[2], p[4] and so on; nothing past the last of them is read. */
FC_INLINE fc_vec fc_load_alternate(const fc_real* p) {
    return FC_SHUFFLE(fc_load(p), fc_load(p + FC_LANES - 1), FC_ALTERNATE);
}
FC_INLINE fc_vec fc_zip_low(fc_vec a, fc_vec b) { return FC_SHUFFLE(a, b, FC_ZIP_LOW); }
FC_INLINE fc_vec fc_zip_high(fc_vec a, fc_vec b) { return FC_SHUFFLE(a, b, FC_ZIP_HIGH); }
FC_INLINE fc_vec fc_even_blocks(fc_vec a, fc_vec b) { return FC_SHUFFLE(a, b, FC_EVEN_BLOCKS); }
FC_INLINE fc_vec fc_odd_blocks(fc_vec a, fc_vec b) { return FC_SHUFFLE(a, b, FC_ODD_BLOCKS); }

/* Keeps a value in a register: the compiler would otherwise load it again for each use. */
FC_INLINE fc_vec fc_pinned(fc_vec v) {
#ifdef FC_X86
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* A product that is rounded before it is added to anything. */
FC_INLINE fc_vec fc_settled(fc_vec v) {
#if defined(FC_X86)
    return fc_pinned(v);
#elif defined(__aarch64__) && FC_VECTOR_BYTES == 16
    __asm__("" : "+w"(v));
#else
    __asm__("" : "+m"(v));
#endif
    return v;
}

/* The compiler would otherwise copy a struct to its stack, and keep the copies up to date. */
FC_INLINE void* fc_in_memory(void* p) {
    __asm__ volatile("" : "+r"(p) : : "memory");
    return p;
}

/* Hides a literal count, so that a rare loop is not unrolled. */
FC_INLINE ptrdiff_t fc_unknown(ptrdiff_t count) {
    __asm__("" : "+r"(count));
    return count;
}

/* ---- The multiply-add of the tiles ----
 * In a dot-product variant (see `Dot` in isa.py) each lane of a and b is a word of two or four narrow
 * terms, and their products are all added to the lane's sum. Integer sums are int32 bits, and wrap. */

#if defined(FC_DOT_vnni8) || defined(FC_DOT_vnni16) || defined(FC_DOT_bf16)
#if defined(FC_DOT_vnni8)
#define FC_DOT_INSTRUCTION "vpdpbusd" /* a is unsigned, b is signed */
#elif defined(FC_DOT_vnni16)
#define FC_DOT_INSTRUCTION "vpdpwssd"
#else
#define FC_DOT_INSTRUCTION "vdpbf16ps"
#endif
/* With the intrinsics, GCC moves the sums between registers at every step. */
FC_INLINE fc_vec fc_multiply_add(fc_vec sums, fc_vec a, fc_vec b) {
#ifdef __AVX512F__
    __asm__(FC_DOT_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    __asm__("%{vex%} " FC_DOT_INSTRUCTION " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
}
#elif defined(FC_DOT_sdot)
FC_INLINE fc_vec fc_multiply_add(fc_vec sums, fc_vec a, fc_vec b) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}
#elif defined(FC_DOT_flip)
/* Each pair of products saturates in 16 bits, unless b is as int8/flips.pxd has it. */
#ifdef FC_AVX512
#define FC_ONES "v"(_mm512_set1_epi16(1))
#else
#define FC_ONES "v"(_mm256_set1_epi16(1))
#endif
FC_INLINE fc_vec fc_multiply_add(fc_vec sums, fc_vec a, fc_vec b) {
    fc_vec pairs;
    __asm__("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(pairs) : "v"(a), "v"(b), FC_ONES);
    return sums;
}
#elif defined(FC_DOT_int16) || defined(FC_DOT_softbf16)
typedef uint32_t fc_words __attribute__((vector_size(FC_VECTOR_BYTES)));
FC_INLINE fc_vec fc_multiply_add(fc_vec sums, fc_vec a, fc_vec b) {
    fc_words x = (fc_words)a, y = (fc_words)b;
#if defined(FC_DOT_softbf16)
    sums += (fc_vec)(x & 0xFFFF0000) * (fc_vec)(y & 0xFFFF0000);
    return sums + (fc_vec)(x << 16) * (fc_vec)(y << 16);
#else
#if defined(FC_AVX512)
    x = (fc_words)_mm512_madd_epi16((__m512i)x, (__m512i)y);
#elif defined(FC_AVX2)
    x = (fc_words)_mm256_madd_epi16((__m256i)x, (__m256i)y);
#elif defined(FC_X86)
    x = (fc_words)_mm_madd_epi16((__m128i)x, (__m128i)y);
#elif defined(__aarch64__) && FC_VECTOR_BYTES == 16
    fc_words high;
    __asm__("smull2 %1.4s, %0.8h, %2.8h\n smull %0.4s, %0.4h, %2.4h\n addp %0.4s, %0.4s, %1.4s"
            : "+&w"(x), "=&w"(high) : "w"(y));
#else
    x = (fc_words)(((fc_ivec)x >> 16) * ((fc_ivec)y >> 16)) +
        (fc_words)(((fc_ivec)(x << 16) >> 16) * ((fc_ivec)(y << 16) >> 16));
#endif
    return fc_pinned((fc_vec)((fc_words)sums + x));
#endif
}
#else
#define fc_multiply_add(sums, a, b) ((sums) + (a) * (b))
#endif

/* The same sum, kept in its own register. An unrolled tile that needs all 16 would otherwise be spilled. */
#if defined(FC_AVX2) && (!defined(FC_DOT) || defined(FC_DOT_int16))
#define FC_ADDS_IN_PLACE 1
FC_INLINE fc_vec fc_add_in_place(fc_vec sums, fc_vec a, fc_vec b) {
#if defined(FC_DOT)
    fc_vec products;
    __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
#elif FC_REAL_BYTES == 4
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    __asm__("vfmadd231pd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
}
#else
#define FC_ADDS_IN_PLACE 0
#define fc_add_in_place fc_multiply_add
#endif

/* Where a row of a product's left side starts. Words may start at any byte, so their offsets count bytes. */
#ifdef FC_DOT
#define fc_row_at(p, offset) ((const fc_real*)((const char*)(p) + (offset)))
#else
#define fc_row_at(p, offset) ((p) + (offset))
#endif

#endif /* FC_VECTOR_BYTES */
#endif
