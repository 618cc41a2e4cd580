// The way from a sum to an output: the scale of integers, the bias, the post-ops and the rounding.
#pragma once
#include "post.cuh"

constexpr bool QUANTIZED = same<SUM, int32>;

// One value for each output channel, or else `all`. The groups of a transposed pass share theirs.
template <class T, class Number> struct PerChannel {
    const T* values;
    Number all;
    INLINE T of(count channel) const {
        return values ? values[TRANSPOSED ? channel % GROUP_OUTPUTS : channel] : T(all);
    }
};

struct Quantization {
    PerChannel<float64, float64> w_scale;
    PerChannel<int32, int64> w_zero;
    float64 x_scale;
    int64 x_zero;
};

// Of one output channel. Make it before the first store, which would else have it loaded again and again.
struct Finish {
    BIAS_TYPE bias;
    float32 scale;

    INLINE void load(const BIAS_TYPE* biases, const Quantization& quantization, offset channel) {
        if constexpr (!same<BIAS_TYPE, none>) bias = biases[channel];
        if constexpr (QUANTIZED && !EXACT) scale = float32(quantization.w_scale.of(channel) * quantization.x_scale);
    }
    INLINE Y_TYPE operator()(SUM sum, const Steps& steps, const Place& at) const {
        if constexpr (QUANTIZED) {
            constexpr bool COUNTS_STEPS = same<BIAS_TYPE, int32>;
            const int64 total = int64(sum) + (COUNTS_STEPS ? widen<int32>(bias) : 0);
            if (EXACT) return narrow<Y_TYPE>(float64(total));
            REAL value = (COUNTS_STEPS ? REAL(total) : REAL(sum)) * scale;
            if constexpr (!COUNTS_STEPS && !same<BIAS_TYPE, none>) value += widen<REAL>(bias);
            return narrow<Y_TYPE>(post_ops(value, steps, at));
        } else {
            if constexpr (!same<BIAS_TYPE, none>) sum += widen<SUM>(bias);
            return narrow<Y_TYPE>(post_ops(sum, steps, at));
        }
    }
};
