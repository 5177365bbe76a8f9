// Forward saves each token's softmax origin and reciprocal sum, then each value's score and reciprocal RMS.
#pragma once

namespace torchweld::attention_residual {

// Up to this width, a value's two numbers would rival its own size, so backward computes them again.
constexpr int kNarrowRow = 11;

}  // namespace torchweld::attention_residual
