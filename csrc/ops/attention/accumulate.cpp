// The private op with which torchweld.distributed joins the results of several calls.
#include "ops/attention/shapes.h"

namespace torchweld::attention {

void aten_accumulate(const Tensor& sums, const Tensor& part, const OptionalTensor& shares) {
  if (is_given(shares)) {
    sums.lerp_(part.to(sums.dtype()), shares->unsqueeze(-1));
  } else {
    sums.add_(part);
  }
}

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library, "_accumulate_(Tensor(a!) sums, Tensor part, Tensor? shares=None) -> ()");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  library.impl("_accumulate_", TORCH_FN(aten_accumulate));
}

}  // namespace torchweld::attention
