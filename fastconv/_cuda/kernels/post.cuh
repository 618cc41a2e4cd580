// Post-ops. POST lists them as STEP(code)OF(operand's type), one after another. All but QUANTIZE keep a NaN.
#pragma once
#include "numbers.cuh"

enum Opcode {
    CLIP, OPEN_CLIP, ADD, MUL, DIV, MINIMUM, MAXIMUM, PRELU, LEAKY_RELU, HARDSIGMOID, HARDSWISH, SQUARE, ABS, ROUND,
    QUANTIZE, ELU, SIGMOID, TANH, SILU, GELU, GELU_TANH, MISH, SOFTPLUS, EXP, LOG, SQRT, POW,
    GRADIENT = 64,  // added to an activation's code: x is a gradient, and the operand the activation's input
};

// Without an operand, beta stands for it. Steps are in elements, along the five axes.
struct Step {
    const void* operand;
    int64 step[5];
    double alpha, beta;
};
struct Steps { Step at[most(POST_STEPS, 1)]; };

template <class T> INLINE T clipped(T x, T low, T high) { return x < low ? low : x > high ? high : x; }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> INLINE T softplus(T x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }
// x times a gate that tends to 0 faster than x falls.
template <class T> INLINE T gated(T x, T gate) { return gate == 0 ? T(0) : x * gate; }

// A thread finishes dozens of outputs, and a copy of these for each would take seconds to compile.
template <int CODE, class T> __device__ __noinline__ T transcendental(T x, T alpha) {
    switch (CODE) {
        case ELU: return x > 0 ? x : alpha * expm1(x);
        case SIGMOID: return sigmoid(x);
        case TANH: return tanh(x);
        case SILU: return gated(x, sigmoid(x));
        case GELU: return gated(x, erfc(x * T(-0.7071067811865476)) / 2);
        case GELU_TANH: return gated(x, sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x)));
        case MISH: return gated(x, tanh(softplus(x)));
        case SOFTPLUS: return softplus(x);
        case EXP: return exp(x);
        case LOG: return log(x);
        case SQRT: return sqrt(x);
        default: return x != x ? x : pow(x, alpha);
    }
}

template <int CODE, class T> __device__ __noinline__ T slope(T x, T alpha) {
    switch (CODE) {
        case LEAKY_RELU: return x > 0 ? T(1) : alpha;
        case HARDSWISH: return x >= 3 ? T(1) : x > -3 ? x / 3 + T(0.5) : T(0);
        case SQUARE: return 2 * x;
        case ABS: return x != x ? x : T((x > 0) - (x < 0));
        case ELU: return x > 0 ? T(1) : alpha * exp(x);
        case SIGMOID: return sigmoid(x) * sigmoid(-x);
        case TANH: return 4 * sigmoid(2 * x) * sigmoid(-2 * x);
        case SILU: return sigmoid(x) + gated(x, sigmoid(x) * sigmoid(-x));
        case GELU: return erfc(x * T(-0.7071067811865476)) / 2 + gated(x, exp(-x * x / 2) * T(0.3989422804014327));
        case GELU_TANH: {
            const T factor = T(1.5957691216057308), inner = factor * (x + T(0.044715) * x * x * x);
            return sigmoid(inner) + gated(factor * (x + T(3 * 0.044715) * x * x * x), sigmoid(inner) * sigmoid(-inner));
        }
        case MISH: {
            const T soft = softplus(x);
            return tanh(soft) + gated(x, 4 * sigmoid(2 * soft) * sigmoid(-2 * soft) * sigmoid(x));
        }
        case SOFTPLUS: return sigmoid(x);
        case EXP: return exp(x);
        case LOG: return 1 / x;
        case SQRT: return T(0.5) / sqrt(x);
        case POW: return alpha == 0 ? T(0) : alpha * pow(x, alpha - 1);
        default: return 0;
    }
}

// At a kink it is what PyTorch gives.
template <int CODE, class T> INLINE T gradient(T dy, T x, double alpha, double beta) {
    if (CODE == CLIP) return T(alpha) <= x && x <= T(beta) ? dy : T(0);
    if (CODE == OPEN_CLIP) return T(alpha) < x && (x < T(beta) || beta > 1e308) ? dy : T(0);
    if (CODE != HARDSIGMOID) return dy * slope<CODE>(x, T(alpha));
    return T(((alpha < 0) - beta) / alpha) < x && x < T(((alpha >= 0) - beta) / alpha) ? dy * T(alpha) : T(0);
}

template <int CODE, class Operand, class T> INLINE T apply(T x, const Step& step, const Place& place) {
    const T alpha = T(step.alpha), beta = T(step.beta);
    T a = beta;
    if constexpr (!same<Operand, none>) {
        const int64* s = step.step;
        a = widen<T>(static_cast<const Operand*>(step.operand)[
            place.image * s[0] + place.channel * s[1] + place.depth * s[2] + place.row * s[3] + place.column * s[4]]);
    }
    if constexpr (CODE >= GRADIENT) return gradient<CODE - GRADIENT>(x, a, step.alpha, step.beta);
    else if constexpr (CODE >= ELU) return transcendental<CODE>(x, alpha);
    switch (CODE) {
        case ADD: return x + alpha * a;
        case MUL: return x * a;
        case DIV: return x / a;
        case MINIMUM: return a < x || a != a ? a : x;
        case MAXIMUM: return a > x || a != a ? a : x;
        case PRELU: return x > 0 ? x : a * x;
        case LEAKY_RELU: return x > 0 ? x : alpha * x;
        case HARDSIGMOID: return clipped(alpha * x + beta, T(0), T(1));
        case HARDSWISH: return gated(x, clipped(x + 3, T(0), T(6)) * T(1.0 / 6));
        case SQUARE: return x * x;
        case ABS: return fabs(x);
        case ROUND: return rint(x);
        case QUANTIZE: return (x != x ? T(0) : rint(x)) + alpha;
        default: return clipped(x, alpha, beta);
    }
}

#define STEP(code) x = apply<code,
#define OF(type) type>(x, *step++, place);

template <class T> INLINE T post_ops(T x, const Steps& steps, const Place& place) {
    [[maybe_unused]] const Step* step = steps.at;
    POST;
    return x;
}
