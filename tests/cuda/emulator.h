// Enough of CUDA to run a kernel on the CPU, block after block. Each thread of a block is a coroutine.
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)

struct Index { unsigned x; };
static Index threadIdx, blockIdx;
static ucontext_t scheduler, contexts[1024];

static void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

// Every thread of a block makes the same shuffles, so barriers can stand for the warp's lockstep.
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    static T lanes[2][1024];
    static bool turns[1024];
    const bool turn = turns[threadIdx.x] ^= true;
    lanes[turn][threadIdx.x] = value;
    __syncthreads();
    return lanes[turn][threadIdx.x ^ distance];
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

template <size_t...> struct Indices {};

#include SOURCE

Pack<char, 16> shared[1 << 14];
static void** arguments;
static unsigned running;
static bool finished[1024];

template <class... Types, size_t... I> void call_with(void (*kernel)(Types...), Indices<I...>) {
    kernel(*static_cast<Types*>(arguments[I])...);
}
template <class... Types> void call(void (*kernel)(Types...)) {
    call_with(kernel, Indices<__integer_pack(sizeof...(Types))...>());
}
static void run_thread() {
    call(KERNEL_NAME);
    finished[threadIdx.x] = true;
    running--;
}

// Shared memory starts as NaN. Threads take their turns in either order, so that a missing barrier shows.
// Returns whether nothing was written beyond the shared memory that was asked for.
extern "C" bool launch(unsigned blocks, unsigned threads, unsigned shared_bytes, void** given) {
    static char stacks[1024][1 << 15];
    char* bytes = reinterpret_cast<char*>(shared);
    arguments = given;
    memset(bytes, 255, sizeof shared);
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(bytes, 255, shared_bytes);
        for (unsigned i = 0; i < threads; i++) {
            getcontext(&contexts[i]);
            contexts[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
            contexts[i].uc_link = &scheduler;
            makecontext(&contexts[i], run_thread, 0);
            finished[i] = false;
        }
        for (running = threads; running;)
            for (unsigned i = 0; i < threads; i++) {
                threadIdx.x = blockIdx.x % 2 ? threads - 1 - i : i;
                if (!finished[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
            }
    }
    for (size_t i = shared_bytes; i < sizeof shared; i++)
        if (bytes[i] != char(255)) return false;
    return true;
}
