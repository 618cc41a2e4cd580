// Enough of CUDA to run a kernel on the CPU, block after block. Each thread of a block is a coroutine.
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct Index { unsigned x; };
static Index threadIdx, blockIdx;
static ucontext_t scheduler, contexts[1024];
static enum { RUNNING, AT_BARRIER, FINISHED } states[1024];

static void __syncthreads() {
    states[threadIdx.x] = AT_BARRIER;
    swapcontext(&contexts[threadIdx.x], &scheduler);
}

// The `value` of each lane of the warp. The lanes take turns, so all have given theirs when one goes on.
template <class T> const T* of_all_lanes(const T& value) {
    static T lanes[2][1024];
    static bool turns[1024];
    const bool turn = turns[threadIdx.x] ^= true;
    lanes[turn][threadIdx.x] = value;
    swapcontext(&contexts[threadIdx.x], &scheduler);
    return lanes[turn] + threadIdx.x / 32 * 32;
}

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    return of_all_lanes(value)[threadIdx.x % 32 ^ distance];
}

template <class To, class From> To bits_as(From from) { return __builtin_bit_cast(To, from); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline float from_half(unsigned short bits) { return bits_as<_Float16>(bits); }
inline unsigned short to_half(float value) { return bits_as<unsigned short>(_Float16(value)); }

// <cmath> would take longer to compile than a kernel.
#define MATH(name) template <class T> T name(T x) { return __builtin_##name(x); }
MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(tanh) MATH(erfc) MATH(sqrt) MATH(fabs) MATH(rint)
template <class T> T pow(T x, T y) { return __builtin_pow(x, y); }

template <bool TURNED, class Row> void load_matrices(unsigned (&to)[4], const Row* row);
template <class T, class Sum> void multiply_add(Sum (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#include SOURCE

template <bool TURNED, class Row> void load_matrices(unsigned (&to)[4], const Row* row) {
    const Row* rows = of_all_lanes(*row);
    const unsigned r = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        const auto element = [&](int k) { return rows[8 * i + k].at[r / 2] >> r % 2 * 16 & 0xffff; };
        to[i] = TURNED ? element(2 * t) | element(2 * t + 1) << 16 : rows[8 * i + r].at[t];
    }
}

template <class T, class Sum> void multiply_add(Sum (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Factors { T a[4][4 / sizeof(T)], b[2][4 / sizeof(T)]; };
    const unsigned mask = same<T, float32> ? ~0x1fffu : ~0u, r = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const struct { unsigned at[6]; } words = {a[0] & mask, a[1] & mask, a[2] & mask, a[3] & mask, b0 & mask, b1 & mask};
    const Factors* lanes = of_all_lanes(bits_as<Factors>(words));
    for (int i = 0; i < 4; i++)
    for (int half = 0; half < 2; half++)
    for (int word = 0; word < 4; word++)
    for (int k = 0; k < 4 / sizeof(T); k++) {
        const Sum weight = widen<Sum>(lanes[4 * (2 * t + i % 2) + word].b[half][k]);
        sums[i] += widen<Sum>(lanes[4 * r + word].a[2 * half + i / 2][k]) * (sizeof(T) == 1 ? Sum(int8(weight)) : weight);
    }
}

Pack<char, 16> shared[1 << 14];
static const char* arguments;

// The arguments lie one after another, and each is whole 64-bit words.
template <class T> T next_argument(const char*& place) {
    static_assert(sizeof(T) % 8 == 0);
    return *reinterpret_cast<const T*>((place += sizeof(T)) - sizeof(T));
}
template <class... Types> struct Call {
    Call(void (*kernel)(Types...), Types... given) { kernel(given...); }
};
template <class... Types> void call(void (*kernel)(Types...)) {
    const char* place = arguments;
    Call<Types...>{kernel, next_argument<Types>(place)...};  // braces evaluate in order
}
template <class... Types> size_t argument_bytes(void (*)(Types...)) { return (sizeof(Types) + ...); }

static void run_thread() {
    call(KERNEL_NAME);
    states[threadIdx.x] = FINISHED;
}

// Runs a warp up to the block's next barrier. Returns whether it got to one.
static bool run_warp(unsigned first, unsigned flip) {
    for (bool has_run = true; has_run;) {
        has_run = false;
        for (unsigned lane = 0; lane < 32; lane++) {
            threadIdx.x = first + (lane ^ flip);
            if (states[threadIdx.x] != RUNNING) continue;
            has_run = true;
            swapcontext(&scheduler, &contexts[threadIdx.x]);
        }
    }
    bool waits = false;
    for (unsigned i = first; i < first + 32; i++)
        if (states[i] == AT_BARRIER) states[i] = RUNNING, waits = true;
    return waits;
}

// Shared memory starts as NaN. Threads take their turns in either order, so that a missing barrier shows.
// Returns what went wrong, if anything.
extern "C" const char* launch(unsigned blocks, unsigned threads, unsigned shared_bytes, const char* given, size_t size) {
    static char stacks[1024][1 << 15];
    char* bytes = reinterpret_cast<char*>(shared);
    if (size != argument_bytes(KERNEL_NAME)) return "got arguments of another size";
    arguments = given;
    memset(bytes, 255, sizeof shared);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(bytes, 255, shared_bytes);
        for (unsigned i = 0; i < threads; i++) {
            getcontext(&contexts[i]);
            contexts[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
            contexts[i].uc_link = &scheduler;
            makecontext(&contexts[i], run_thread, 0);
            states[i] = RUNNING;
        }
        for (bool waits = true; waits;) {
            waits = false;
            for (unsigned i = 0; i < threads; i += 32)
                waits |= blockIdx.x % 2 ? run_warp(threads - 32 - i, 31) : run_warp(i, 0);
        }
    }
    for (size_t i = shared_bytes; i < sizeof shared; i++)
        if (bytes[i] != char(255)) return "wrote beyond its shared memory";
    return nullptr;
}
