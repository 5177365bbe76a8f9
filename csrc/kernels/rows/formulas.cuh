// The arithmetic that forward and backward share. Backward repeats it, so forward saves no statistics.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/rows/team.cuh"

namespace torchweld::rows {

template <class T>
__device__ __forceinline__ float tanh_for(float z) {
  return sizeof(T) == 2 ? fast_tanh(z) : tanhf(z);
}

struct Gate {
  float value, slope;
};

template <class T>
__device__ __forceinline__ Gate open_gate(float z, bool is_silu) {
  const float share = sigmoid<T>(z), slope = fmaf(-share, share, share);
  return is_silu ? Gate{z * share, fmaf(z, slope, share)} : Gate{share, slope};
}

__device__ __forceinline__ float sum_of(const Values& x) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kThreadColumns; i += 2) even += x[i], odd += x[i + 1];
  return even + odd;
}

__device__ __forceinline__ float dot(const Values& x, const Values& y) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kThreadColumns; i += 2) even = fmaf(x[i], y[i], even), odd = fmaf(x[i + 1], y[i + 1], odd);
  return even + odd;
}

// Subtracts the row's rounded mean, so that the variance suffers no cancellation. The next round finds what is left.
template <class Team>
__device__ __forceinline__ bool center(Team& team, int row, Values& x) {
  Floats<1> mean{sum_of(x)};
  if (!team.average(row, 0, mean)) return false;
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) x[i] = team.has_column(i) ? x[i] - mean[0] : 0;
  return true;
}

__device__ __forceinline__ float inverse_deviation(float mean_square, float mean, float eps) {
  const float variance = fmaf(-mean, mean, mean_square);
  return rsqrtf((variance < 0 ? 0 : variance) + eps);  // fmaxf would hide a NaN
}

}  // namespace torchweld::rows
