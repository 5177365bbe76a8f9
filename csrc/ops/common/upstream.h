#pragma once

#include "ops/common/tensors.h"

namespace torchweld {

// For a backward op that takes none of forward's differentiable arguments. Only this makes its second derivative raise,
// as the other ops' do.
inline Tensor marked_for_second_derivative(const Tensor& upstream) {
  return at::GradMode::is_enabled() && !upstream.requires_grad() ? upstream.detach().requires_grad_() : upstream;
}

}  // namespace torchweld
