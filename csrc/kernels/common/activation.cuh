// Activations and their derivatives. The kind is chosen at run time, once for each vector.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/common/vector.cuh"

namespace torchweld {

__device__ __forceinline__ float sigmoid(float z) { return fast_reciprocal(1 + fast_exp2(-z * kLog2e)); }

__device__ __forceinline__ float normal_cdf(float z) { return 0.5f + 0.5f * erff(z * 0.70710678118654752f); }

__device__ __forceinline__ float normal_density(float z) { return 0.3989422804014327f * fast_exp2(-0.5f * kLog2e * z * z); }

template <int kSize>
__device__ __forceinline__ Floats<kSize> activate(Activation activation, Floats<kSize> z) {
  if (activation == Activation::kSilu) {
#pragma unroll
    for (float& value : z.values) value *= sigmoid(value);
  } else if (activation == Activation::kGelu) {
#pragma unroll
    for (float& value : z.values) value *= normal_cdf(value);
  } else if (activation == Activation::kRelu) {
#pragma unroll
    for (float& value : z.values) value = value < 0 ? 0.f : value;  // fmaxf would hide a NaN
  }
  return z;
}

// The gradient of `z`, given that of activate(z).
template <int kSize>
__device__ __forceinline__ Floats<kSize> through_activation(Activation activation, Floats<kSize> gradient,
                                                            const Floats<kSize>& z) {
  if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float gate = sigmoid(z[i]);
      gradient[i] *= fmaf(gate, fmaf(-z[i], gate, z[i]), gate);
    }
  } else if (activation == Activation::kGelu) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) gradient[i] *= normal_cdf(z[i]) + z[i] * normal_density(z[i]);
  } else if (activation == Activation::kRelu) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) gradient[i] = z[i] <= 0 ? 0.f : gradient[i];
  }
  return gradient;
}

}  // namespace torchweld
