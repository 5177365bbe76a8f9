// The "aten" backends work on blocks, so that their temporaries stay small beside the inputs.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>

namespace torchweld {

// How many items of `item_elements` make a block: enough to pay for an operator call, and at least one.
inline int64_t items_per_block(int64_t item_elements) {
  constexpr int64_t kBlockElements = int64_t{1} << 22;
  return std::max<int64_t>(1, kBlockElements / std::max<int64_t>(1, item_elements));
}

// For work that passes over a block many times. A CPU does that far faster while the block stays in its cache.
inline int64_t items_per_hot_block(const at::Tensor& on, int64_t item_elements) {
  constexpr int64_t kSmallerOnCpu = 16;
  return items_per_block(item_elements * (on.is_cpu() ? kSmallerOnCpu : 1));
}

// Calls `visit(start, length)` for consecutive blocks of at most `block` of `count` items.
template <class Visit>
void for_each_block(int64_t count, int64_t block, const Visit& visit) {
  for (int64_t start = 0; start < count; start += block) visit(start, std::min(block, count - start));
}

// A contiguous copy in `dtype`, which may be changed in place.
inline at::Tensor copy_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

}  // namespace torchweld
