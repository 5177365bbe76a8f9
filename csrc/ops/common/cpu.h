// What the "aten" backends must know of the CPU to choose the faster of two ways.
#pragma once

#include <ATen/ATen.h>

namespace torchweld {

// Whether this is bfloat16 on a CPU that multiplies it faster than float32. It sums in float32, and rounds once.
inline bool has_cpu_products([[maybe_unused]] const at::Tensor& matrix) {
#if defined(__x86_64__)
  return matrix.is_cpu() && matrix.scalar_type() == at::kBFloat16 && __builtin_cpu_supports("avx512bf16") &&
         at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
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
