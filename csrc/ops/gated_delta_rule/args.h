// The arguments of gated_delta_rule, their checks, and the results that every backend fills.
#pragma once

#include <cmath>
#include <tuple>

#include "kernels/gated_delta_rule/plan.h"
#include "ops/common/checks.h"
#include "ops/common/private_op.h"

namespace torchweld::gated_delta_rule {

// out; the final state, which has no elements unless it was asked for; and the bytes that backward takes over.
using Results = std::tuple<Tensor, Tensor, Tensor>;
// Of q, k, v, g, beta, the initial state, a_log and gate_bias.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

struct Args {
  static constexpr std::string_view op = "gated_delta_rule";

  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const Tensor& g;
  const Tensor& beta;
  const OptionalTensor& initial_state;
  const OptionalTensor& a_log;
  const OptionalTensor& gate_bias;
  const OptionalTensor& cu_seqlens;
  std::optional<double> gate_lower_bound;
  std::optional<double> given_scale;
  bool output_final_state;
  bool qk_l2norm;
  bool keeps_chunks;  // whether forward leaves the kernels' prepared chunks to backward
  std::string_view backend;

  double scale() const { return given_scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3)))); }
  bool has_channel_gates() const { return g.dim() == 4; }
  Gating gating() const { return has_channel_gates() ? Gating::kChannel : Gating::kHead; }
  bool has_states() const { return is_given(initial_state) || output_final_state; }
  c10::SymInt sequences() const { return is_given(cu_seqlens) ? cu_seqlens->sym_size(0) - 1 : v.sym_size(0); }
  c10::SymDimVector state_shape() const { return {sequences(), v.sym_size(2), q.sym_size(3), v.sym_size(3)}; }

  // Nothing branches on a size, and a traced one that might be 0 or 1 would cost a recompilation.
  c10::SymInt kept_bytes() const {
    if (!keeps_chunks) return 0;
    const c10::SymInt tokens = v.sym_size(0) * v.sym_size(1), cuts = (sequences() - v.sym_size(0)).max(0);
    const int pairwise = planning::max_pairwise_tokens(gating());
    const c10::SymInt most = has_states() ? tokens : tokens / pairwise;
    const c10::SymInt chunks = (v.sym_size(0) * ceil_div(v.sym_size(1), kChunk) + cuts).min(most);
    const c10::SymInt excess =
        has_states() ? tokens - sequences() * planning::kMaxRecurrentTokens : v.sym_size(1) - pairwise;
    return (excess.max(0).min(1) * chunks * v.sym_size(2) * wy_chunk_bytes(gating()) + checkpoint_bytes()).max(2);
  }

  // This is `planning::has_checkpoint` without its branches.
  c10::SymInt checkpoint_bytes() const {
    if (is_given(cu_seqlens) || has_channel_gates()) return 0;
    const c10::SymInt heads = v.sym_size(0) * v.sym_size(2);
    const c10::SymInt margin = (v.sym_size(1) - planning::kMinCheckpointTokens)
                                   .min(heads - planning::kMinCheckpointHeads)
                                   .min(heads * v.sym_size(1) - planning::kMinTokensForStrips);
    return (margin + 1).max(0).min(1) * heads * q.sym_size(3) * v.sym_size(3) * int64_t{sizeof(float)};
  }

  Checks check() const {
    const Checks checks("gated_delta_rule", "q", q);
    checks.rank("q", q, 4, "[batch, tokens, key_heads, K]");
    checks.that(q.sym_size(3).sym_gt(0), "q must have a head size of at least 1, but has shape ", q.sym_sizes());
    checks.dtype("k", k, q.scalar_type());
    checks.shape("k", k, q.sym_sizes(), "q.shape");
    checks.dtype("v", v, q.scalar_type());
    checks.rank("v", v, 4, "[batch, tokens, value_heads, V]");
    checks.shape("v", v, {q.sym_size(0), q.sym_size(1), v.sym_size(2), v.sym_size(3)},
                 "[batch, tokens, value_heads, V]");
    checks.head_groups("v", v.sym_size(2), "k", k.sym_size(2));
    check_gate(checks);
    checks.parameter("beta", beta, v.sym_sizes().slice(0, 3), "[batch, tokens, value_heads]");
    if (is_given(cu_seqlens)) checks.packing("cu_seqlens", *cu_seqlens, q.sym_size(0));
    if (is_given(initial_state)) {
      checks.dtype("initial_state", *initial_state, wide_dtype(q));
      checks.shape("initial_state", *initial_state, state_shape(), "[sequences, value_heads, K, V]");
    }
    checks.finite("scale", given_scale);
    return checks;
  }

  void check_gate(const Checks& checks) const {
    c10::SymDimVector shape(v.sym_sizes().slice(0, 3));
    if (has_channel_gates()) shape.push_back(q.sym_size(3));
    checks.parameter("g", g, shape,
                     has_channel_gates() ? "[batch, tokens, value_heads, K]" : "[batch, tokens, value_heads]");
    checks.parameter("a_log", a_log, {v.sym_size(2)}, "[value_heads]");
    checks.parameter("gate_bias", gate_bias, g.sym_sizes().slice(2), "g.shape[2:]");
    checks.finite("gate_lower_bound", gate_lower_bound);
    if (gate_lower_bound) {
      checks.that(*gate_lower_bound < 0, "gate_lower_bound must be negative, but got ", *gate_lower_bound);
      checks.that(is_given(a_log), "gate_lower_bound needs a_log, without which g is not activated");
    }
    checks.that(!is_given(gate_bias) || is_given(a_log), "gate_bias needs a_log, without which g is not activated");
  }

  Dtype dtype() const { return dtype_of(q); }
  bool is_empty() const { return v.numel() == 0; }

  Status can_implement(const Backend& /*backend*/) const {
    return sizes_fit_int32({v.size(0), v.size(1), v.size(2), sequences().expect_int()}) & dtype_is_16_bit(dtype()) &
           head_dims_fit_256(q.size(3), v.size(3)) &
           supported_if(!has_channel_gates() || q.size(3) <= kChannelKeyDim,
                        "it takes a gate for each key channel with key head sizes up to ", kChannelKeyDim, ", not ",
                        q.size(3));
  }

  Results allocate() const {
    return {at::empty_symint(v.sym_sizes(), v.options()),
            at::empty_symint(output_final_state ? state_shape() : c10::SymDimVector{c10::SymInt(0)},
                             q.options().dtype(wide_dtype(q))),
            at::empty_symint({kept_bytes()}, q.options().dtype(at::kByte))};
  }
};

struct BackwardArgs {
  const Tensor& grad_out;
  const OptionalTensor& grad_final_state;
  const Tensor& kept;
  Args forward;

  void check() const {
    const Checks checks = forward.check();
    checks.matches("grad_out", grad_out, forward.v.scalar_type(), forward.v.sym_sizes());
    checks.matches("kept", kept, at::kByte, {forward.kept_bytes()});
    if (is_given(grad_final_state)) {
      checks.matches("grad_final_state", *grad_final_state, wide_dtype(forward.q), forward.state_shape());
    }
  }

  Gradients allocate() const {
    const auto of = [&](const OptionalTensor& argument) { return empty_gradient(argument, grad_out); };
    return {of(forward.q),     of(forward.k),        of(forward.v),
            of(forward.g),     of(forward.beta),     of(forward.initial_state),
            of(forward.a_log), of(forward.gate_bias)};
  }
};

using Forward =
    PrivateOp<"_gated_delta_rule_fwd", Args, Results, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
              const Tensor&, const OptionalTensor&, const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
              std::optional<double>, std::optional<double>, bool, bool, bool, std::string_view>;
using Backward = Forward::Extended<"_gated_delta_rule_bwd", BackwardArgs, Gradients, const Tensor&,
                                   const OptionalTensor&, const Tensor&>;

}  // namespace torchweld::gated_delta_rule
