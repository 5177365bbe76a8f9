// The arguments of sparse_attention, their checks, and the results that every backend fills.
#pragma once

#include <tuple>

#include "kernels/attention/geometry.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace torchweld::sparse_attention {

// out and lse.
using Results = std::tuple<Tensor, Tensor>;
// Of q, kv, v and sink.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

struct Args {
  static constexpr std::string_view op = "sparse_attention";

  const Tensor& q;
  const Tensor& kv;
  const OptionalTensor& v;
  const Tensor& indices;
  const OptionalTensor& sink;
  double scale;
  std::optional<int64_t> head_dim_v;
  bool deterministic;
  std::string_view backend;

  c10::SymInt value_dim() const {
    if (is_given(v)) return v->sym_size(3);
    return head_dim_v ? c10::SymInt(*head_dim_v) : kv.sym_size(3);
  }
  c10::SymDimVector out_shape() const { return {q.sym_size(0), q.sym_size(1), q.sym_size(2), value_dim()}; }
  c10::SymDimVector lse_shape() const { return {q.sym_size(0), q.sym_size(2), q.sym_size(1)}; }

  Checks check() const {
    const Checks checks("sparse_attention", "q", q);
    constexpr std::string_view kKeyAxes = "[batch, keys, key_heads, D]", kValueAxes = "[batch, keys, key_heads, Dv]";
    checks.rank("q", q, 4, "[batch, queries, heads, D]");
    checks.dtype("kv", kv, q.scalar_type());
    checks.rank("kv", kv, 4, kKeyAxes);
    checks.shape("kv", kv, {q.sym_size(0), kv.sym_size(1), kv.sym_size(2), q.sym_size(3)}, kKeyAxes);
    checks.head_groups("q", q.sym_size(2), "kv", kv.sym_size(2));
    if (is_given(v)) {
      checks.dtype("v", *v, q.scalar_type());
      checks.rank("v", *v, 4, kValueAxes);
      checks.shape("v", *v, {kv.sym_size(0), kv.sym_size(1), kv.sym_size(2), v->sym_size(3)}, kValueAxes);
      checks.that(!head_dim_v, "head_dim_v takes the values from kv, so it cannot go with v");
    } else if (head_dim_v) {
      checks.that(q.sym_size(3).sym_ge(*head_dim_v) & c10::SymBool(*head_dim_v > 0),
                  "head_dim_v must be from 1 to the head size of q, ", q.sym_size(3), ", but got ", *head_dim_v);
    }
    checks.indices("indices", indices);
    if (indices.dim() == 4) {
      checks.shape("indices", indices, {q.sym_size(0), q.sym_size(1), kv.sym_size(2), indices.sym_size(3)},
                   "[batch, queries, key_heads, n]");
    } else {
      checks.rank("indices", indices, 3, "[batch, queries, n], or 4, [batch, queries, key_heads, n]");
      checks.shape("indices", indices, {q.sym_size(0), q.sym_size(1), indices.sym_size(2)}, "[batch, queries, n]");
    }
    checks.parameter("sink", sink, {q.sym_size(2)}, "[heads]");
    checks.finite("scale", scale);
    return checks;
  }

  Dtype dtype() const { return dtype_of(q); }
  bool is_empty() const { return q.numel() == 0; }
  Status can_implement(const Backend& backend) const {
    return dtype_is_16_bit(dtype()) & (is_gathered() ? can_gather(backend) : can_mask());
  }

  // Wide heads go to the gather kernels, and the others to attention's kernels with a mask.
  bool is_gathered() const { return q.size(3) > attention::kMaxHeadDim; }

  // The mask takes a few bits for each query and key, so only a limit on the keys keeps its memory near that of q.
  Status can_mask() const {
    const int64_t key_dim = q.size(3), dim_v = is_given(v) ? v->size(3) : head_dim_v.value_or(key_dim);
    return supported_if(std::min(key_dim, dim_v) > 0 && std::max(key_dim, dim_v) <= attention::kMaxHeadDim,
                        "it takes key/value head sizes from 1 to 256, not ", key_dim, "/", dim_v) &
           supported_if(kv.size(1) > 0 && kv.size(1) <= 1 << 18, "it takes from 1 to 2^18 keys") &
           supported_if(static_cast<float>(scale) > 0, "it needs a positive scale") &
           sizes_fit_int32({q.size(0) * q.size(1) * kv.size(2), q.size(2), indices.size(-1)});
  }

  Status can_gather(const Backend& backend) const {
    const bool is_latent = kv.size(2) == 1 && !is_given(v) && (q.size(3) == 512 || q.size(3) == 576) &&
                           head_dim_v.value_or(q.size(3)) == 512;
    return supported_if(backend == kSm90, "it takes head sizes up to 256") &
           supported_if(is_latent, "over 256, it takes only one key head of 576/512 or 512/512, with no separate v") &
           sizes_fit_int32({q.size(0) * q.size(1) * q.size(2), q.size(0) * kv.size(1), indices.size(-1)});
  }

  Results allocate() const {
    return {at::empty_symint(out_shape(), q.options()),
            at::empty_symint(lse_shape(), q.options().dtype(wide_dtype(q)))};
  }
};

struct BackwardArgs {
  const Tensor& grad_out;
  const OptionalTensor& grad_lse;
  const Tensor& out;
  const Tensor& lse;
  Args forward;

  void check() const {
    const Checks checks = forward.check();
    checks.matches("grad_out", grad_out, forward.q.scalar_type(), forward.out_shape());
    checks.matches("out", out, forward.q.scalar_type(), forward.out_shape());
    checks.matches("lse", lse, wide_dtype(forward.q), forward.lse_shape());
    if (is_given(grad_lse)) checks.matches("grad_lse", *grad_lse, wide_dtype(forward.q), forward.lse_shape());
  }

  Gradients allocate() const {
    const auto of = [&](const OptionalTensor& argument) { return empty_gradient(argument, grad_out); };
    return {of(forward.q), of(forward.kv), of(forward.v), of(forward.sink)};
  }
};

using Forward = PrivateOp<"_sparse_attention_fwd", Args, Results, const Tensor&, const Tensor&, const OptionalTensor&,
                          const Tensor&, const OptionalTensor&, double, std::optional<int64_t>, bool, std::string_view>;
using Backward = Forward::Extended<"_sparse_attention_bwd", BackwardArgs, Gradients, const Tensor&,
                                   const OptionalTensor&, const Tensor&, const Tensor&>;

}  // namespace torchweld::sparse_attention
