// The element types under NumPy's names, and the conversions between them. No CUDA header is needed.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED_BY(times) PRAGMA(unroll times)

typedef signed char int8;
typedef unsigned char uint8;
typedef short int16;
typedef unsigned short uint16;
typedef int int32;
typedef unsigned int uint32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
struct none { char unused; };  // an array that was left out

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Offsets and coordinates have 64 bits only where an array needs them.
#if WIDE
typedef int64 offset;
typedef uint64 count;
#else
typedef int32 offset;
typedef uint32 count;
#endif

struct Place { offset image, channel, depth, row, column; };

__device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__device__ constexpr int most(int a, int b) { return a > b ? a : b; }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// What one instruction loads or stores.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

#ifdef __CUDA_ARCH__
INLINE float from_half(uint16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE uint16 to_half(float value) {
    uint16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

template <class To, class From> INLINE To widen(From value) {
    if constexpr (same<From, float16>) return To(from_half(value.bits));
    else if constexpr (same<From, bfloat16>) return To(__uint_as_float(uint32(value.bits) << 16));
    else if constexpr (same<From, none>) return To(0);
    else return To(value);
}

template <class T, bool IN_WORDS> struct WordOf { typedef T Type; };
template <class T> struct WordOf<T, true> { typedef uint32 Type; };

// A pack that is loaded as whole words, where it has any. A load of narrow elements is unpacked at once, and so holds
// up the loads after it.
template <class T, int N> struct Loaded {
    static constexpr int PER_WORD = sizeof(T) < 4 && sizeof(T) * N >= 4 ? 4 / sizeof(T) : 1;
    Pack<typename WordOf<T, (PER_WORD > 1)>::Type, N / PER_WORD> words;

    template <class To> INLINE To get(int i) const {
        const auto word = words.at[i / PER_WORD];
        if constexpr (PER_WORD == 1) return widen<To>(word);
        else if constexpr (same<T, bfloat16>) return To(__uint_as_float(i % 2 ? word & 0xffff0000 : word << 16));
        else if constexpr (same<T, float16>) return To(from_half(word >> i % 2 * 16));
        else return To(T(word >> i % PER_WORD * 8 * sizeof(T)));
    }
};

// Rounds half to even. Integers saturate, and NaN becomes 0.
template <class To, class From> INLINE To narrow(From value) {
    if constexpr (same<To, From> || same<To, float32> || same<To, float64>) {
        return To(value);
    } else if constexpr (same<To, float16>) {
        return {to_half(float(value))};
    } else if constexpr (same<To, bfloat16>) {
#if __CUDA_ARCH__ >= 800
        uint16 rounded;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(float(value)));
        return {rounded};
#else
        const uint32 bits = __float_as_uint(float(value));
        return {uint16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
    } else {
        constexpr bool is_signed = To(-1) < To(1);
        constexpr To high = To(~0ull >> (64 - 8 * sizeof(To) + is_signed)), low = To(~high);
        const From whole = rint(value);
        return value != value ? To(0) : whole >= From(high) ? high : whole <= From(low) ? low : To(whole);
    }
}
