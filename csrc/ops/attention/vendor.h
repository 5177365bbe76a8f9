// The "vendor" backend's two ways to run a call that is more than one plain launch of PyTorch's kernels. Neither reads
// a tensor on the host, unless it is already there.
#pragma once

#include <limits>

#include "ops/attention/args.h"
#include "ops/attention/sdpa.h"

namespace torchweld::attention {

constexpr double kLogOfZero = -std::numeric_limits<double>::infinity();
constexpr double kHugeLse = 1e30;  // This makes every weight of a query 0 in backward.

inline bool has_window(const Args& args) { return args.left >= 0 && args.left < args.k.size(1) - 1; }

// Whether the host can tell that each packed sequence has the same tokens as queries and as keys.
inline bool shares_bounds(const Args& args) {
  return args.is_packed() && args.q.size(1) == args.k.size(1) && args.cu_seqlens_q->is_set_to(*args.cu_seqlens_k);
}

// The checked bounds of each packed sequence, or of each batch entry within its own row. Tensors are int64 vectors.
struct SequenceBounds {
  Tensor q_begin, q_end, k_begin, k_end;

  explicit SequenceBounds(const Args& args);
};

// In all of these, `whole` holds the call's operands with their rope features appended. A query that sees no key gets
// 0 and an lse of -inf.
OutAndLse attend_in_strips(const Args& args, const SdpaCall& whole);
QkvGradients differentiate_in_strips(const Args& args, const SdpaCall& whole, const SdpaUpstream& upstream);

// Whether the call suits the memory-efficient kernel's variable-length mode, which skips all that a query cannot see.
bool suits_varlen(const Args& args);
OutAndLse attend_varlen(const Args& args, const SdpaCall& whole);
QkvGradients differentiate_varlen(const Args& args, const SdpaCall& whole, const SdpaUpstream& upstream);

// Turns [batch, heads, tokens] into a shape that broadcasts over [batch, tokens, heads, features].
inline Tensor as_column(const Tensor& rows) { return rows.transpose(1, 2).unsqueeze(3); }

}  // namespace torchweld::attention
