// Head sizes above 256, for which "sm90" has kernels of their own.
#pragma once

#include "ops/attention/args.h"

namespace torchweld::attention::large_head {

inline bool is_needed(const Args& args) { return std::max(args.key_dim(), args.v.size(3)) > kMaxHeadDim; }

inline Status can_implement(const Args& args) {
  const int64_t sequences = args.is_packed() ? args.cu_seqlens_q->size(0) : args.q.size(0);
  return supported_if(std::max(args.key_dim(), args.v.size(3)) <= 512, "it takes key/value head sizes up to 512, not ",
                      args.key_dim(), "/", args.v.size(3)) &
         supported_if(args.op == "attention" && !args.has_rope() && !args.shift && args.dilation == 1,
                      "it takes head sizes above 256 only in attention") &
         supported_if(args.dropout_p == 0 && !is_given(args.mask),
                      "it has no dropout or mask at head sizes above 256") &
         sizes_fit_int32({sequences * args.k.size(2), args.q.size(1) * args.q.size(2)});
}

// Both need head sizes that are multiples of 8.
Results forward(const Args& args);
Gradients backward(const BackwardArgs& backward);

}  // namespace torchweld::attention::large_head
