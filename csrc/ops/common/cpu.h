// What the "aten" backends must know of the CPU to choose the faster of two ways.
#pragma once

#include <ATen/ATen.h>

namespace torchweld {

inline bool may_use_onednn(const at::Tensor& tensor) {
  return tensor.is_cpu() && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
}

// Whether this is bfloat16 on a CPU that multiplies it faster than float32. It sums in float32, and rounds once.
inline bool has_cpu_products([[maybe_unused]] const at::Tensor& matrix) {
#if defined(__x86_64__)
  return may_use_onednn(matrix) && matrix.scalar_type() == at::kBFloat16 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// PyTorch's usual tanh is MKL's, which on AMD's CPUs takes several times as long as oneDNN's.
inline bool prefers_onednn_tanh([[maybe_unused]] const at::Tensor& values) {
#if defined(__x86_64__)
  return may_use_onednn(values) && values.scalar_type() == at::kFloat && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

inline bool is_intel_cpu() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace torchweld
