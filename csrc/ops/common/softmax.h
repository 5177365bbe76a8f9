// The exponential of a softmax, for the "aten" backends.
#pragma once

#include <ATen/ATen.h>

#include <numbers>

namespace torchweld {

// In place. Where its result underflows, as for a masked score, MKL's `exp` is 15 to 200 times slower. `exp2` is not.
inline const at::Tensor& exponentiate(const at::Tensor& shifted) {
  return shifted.is_cpu() ? shifted.mul_(std::numbers::log2e).exp2_() : shifted.exp_();
}

}  // namespace torchweld
