// Passes over a softmax or its gradient that the "aten" backends share, each kept off a slow path of the CPU.
#pragma once

#include <ATen/ATen.h>

#include <numbers>

namespace torchweld {

// In place. Where its result underflows, as for a masked score, MKL's `exp` is 15 to 200 times slower. `exp2` is not.
inline const at::Tensor& exponentiate(const at::Tensor& shifted) {
  return shifted.is_cpu() ? shifted.mul_(std::numbers::log2e).exp2_() : shifted.exp_();
}

// In place. A CPU can see for free that no row is chosen, and then spares a slow pass.
inline const at::Tensor& zero_rows(const at::Tensor& matrix, const at::Tensor& chosen) {
  return chosen.is_cpu() && !chosen.any().item<bool>() ? matrix : matrix.masked_fill_(chosen, 0);
}

}  // namespace torchweld
