#include "ops/attention/shapes.h"

namespace torchweld::attention {
namespace {

constexpr std::string_view kAxes = "[batch, tokens, heads, features]";

std::string_view q_name(const Call& call) { return call.op == "mla_attention" ? "q_nope" : "q"; }

void check_operands(const Checks& checks, const Call& call, std::string_view q_name, std::string_view k_name) {
  const Tensor &q = call.q, &k = call.k, &v = call.v;
  checks.dtype(k_name, k, q.scalar_type());
  checks.dtype("v", v, q.scalar_type());
  checks.rank(q_name, q, 4, kAxes);
  checks.rank(k_name, k, 4, kAxes);
  checks.rank("v", v, 4, kAxes);
  checks.that(q.sym_size(3).sym_gt(0), q_name, " must have at least one feature, but has shape ", q.sym_sizes());
  checks.shape(k_name, k, {q.sym_size(0), k.sym_size(1), k.sym_size(2), q.sym_size(3)},
               "[batch, keys, key_heads, Dqk]");
  checks.shape("v", v, {k.sym_size(0), k.sym_size(1), k.sym_size(2), v.sym_size(3)}, "[batch, keys, key_heads, Dv]");
  checks.head_groups(q_name, q.sym_size(2), k_name, k.sym_size(2));
  checks.that(call.has_rope() == is_given(call.k_rope), "q_rope and k_rope must be given together");
  if (!call.has_rope()) return;
  const Tensor &q_rope = *call.q_rope, &k_rope = *call.k_rope;
  checks.dtype("q_rope", q_rope, q.scalar_type());
  checks.dtype("k_rope", k_rope, q.scalar_type());
  checks.rank("q_rope", q_rope, 4, kAxes);
  checks.shape("q_rope", q_rope, {q.sym_size(0), q.sym_size(1), q.sym_size(2), q_rope.sym_size(3)},
               "[batch, queries, heads, Dr]");
  checks.shape("k_rope", k_rope, {k.sym_size(0), k.sym_size(1), 1, q_rope.sym_size(3)}, "[batch, keys, 1, Dr]");
}

void check_sequences(const Checks& checks, const Call& call) {
  checks.that(call.is_packed() == is_given(call.cu_seqlens_k), "cu_seqlens_q and cu_seqlens_k must be given together");
  if (call.is_packed()) {
    checks.packing("cu_seqlens_q", *call.cu_seqlens_q, call.q.sym_size(0));
    checks.indices("cu_seqlens_k", *call.cu_seqlens_k);
    checks.shape("cu_seqlens_k", *call.cu_seqlens_k, call.cu_seqlens_q->sym_sizes(), "cu_seqlens_q.shape");
  }
  for (const auto& [name, bound] : {std::pair{"seqused_k", &call.seqused_k}, {"leftpad_k", &call.leftpad_k}}) {
    if (!is_given(*bound)) continue;
    checks.that(!call.is_packed(), name, " is for padded batches and cannot be combined with cu_seqlens_q");
    checks.indices(name, **bound);
    checks.shape(name, **bound, {call.q.sym_size(0)}, "[batch]");
  }

  checks.that(call.left >= -1 && call.right >= -1, "each side of window must be -1 or more, but got (", call.left, ", ",
              call.right, ")");
  checks.that(call.dilation >= 1, "dilation must be at least 1, but got ", call.dilation);
  if (call.op != "neighborhood_attention" && !call.shift && call.dilation == 1) return;
  checks.that(!call.is_packed() && !is_given(call.seqused_k) && !is_given(call.leftpad_k) &&
                  !is_given(call.dropout_seed) && call.left >= 0 && call.right >= 0,
              "dilation and shifted edges need a closed window, whole sequences and no dropout");
  const c10::SymInt tokens = call.q.sym_size(1);
  checks.that(call.k.sym_size(1).sym_eq(tokens), "k must have the ", tokens, " tokens of q, but has ",
              call.k.sym_size(1));
  const int64_t size = call.left + call.right + 1;
  checks.that(!call.shift || tokens == 0 || tokens / call.dilation >= size,
              "kernel_size * dilation must be at most the ", tokens, " tokens when edges=\"shift\", but got ", size,
              " * ", call.dilation);
}

}  // namespace

Checks Call::check() const { return check_with(Checks(op, q_name(*this), q)); }

Checks Call::check_with(const Checks& checks) const {
  check_operands(checks, *this, q_name(*this), op == "mla_attention" ? "k_nope" : "k");
  check_sequences(checks, *this);
  checks.parameter("sink", sink, {q.sym_size(2)}, "[heads]");
  checks.finite("scale", given_scale);
  checks.positive("softcap", softcap);
  checks.that(dropout_p >= 0 && dropout_p < 1, "dropout_p must be in [0, 1), but got ", dropout_p);
  checks.that((dropout_p > 0) == is_given(dropout_seed), "dropout_seed must be given exactly if dropout_p is above 0");
  if (is_given(dropout_seed)) checks.matches("dropout_seed", *dropout_seed, at::kLong, {});
  return checks;
}

Problem Call::problem() const {
  return {.op = op,
          .dtype = is_float8() ? Dtype::kBFloat16 : dtype_of(q),
          .key_dim = key_dim(),
          .value_dim = v.size(3),
          .longest_axis = std::max({q.size(0) * std::min(dilation, q.size(1)), q.size(1), q.size(2), k.size(1)}),
          .positive_scale = static_cast<float>(scale()) > 0};
}

Geometry Call::geometry() const {
  TORCH_CHECK_VALUE(problem().longest_axis <= Band::kOpen, op, ": batch, tokens and heads must each be at most 2^29");
  const auto side = [](int64_t reach) {
    return static_cast<int>(reach < 0 ? Band::kOpen : std::min<int64_t>(reach, Band::kOpen));
  };
  return {.batch = static_cast<int>(q.size(0)),
          .q_tokens = static_cast<int>(q.size(1)),
          .k_tokens = static_cast<int>(k.size(1)),
          .band = {side(left), side(right), shift},
          .dilation = static_cast<int>(std::clamp<int64_t>(q.size(1), 1, dilation)),
          .packed_sequences = is_packed() ? static_cast<int>(cu_seqlens_q->size(0)) - 1 : -1};
}

void Float8Call::check() const {
  TORCH_CHECK_TYPE(call.is_float8(), call.op, ": ", q_name(call),
                   " must be float8_e4m3fn, since a descale is given, but is ",
                   c10::getDtypeNames(call.q.scalar_type()).first);
  const Checks checks = call.check_with(Checks::of_float8(call.op, q_name(call), call.q));
  const c10::SymInt sequences = call.is_packed() ? call.cu_seqlens_q->sym_size(0) - 1 : call.q.sym_size(0);
  for (const auto& [name, descale] :
       {std::pair{"q_descale", &q_descale}, {"k_descale", &k_descale}, {"v_descale", &v_descale}}) {
    if (!is_given(*descale)) continue;
    checks.dtype(name, **descale, at::kFloat);
    checks.shape(name, **descale, {sequences, call.k.sym_size(2)}, "[sequences, key_heads]");
  }
}

void BackwardCall::check() const {
  const Checks checks = forward.check();
  const at::ScalarType wide = wide_dtype(forward.q);
  checks.matches("grad_out", grad_out, forward.q.scalar_type(), forward.out_shape());
  checks.matches("out", out, forward.q.scalar_type(), forward.out_shape());
  checks.matches("lse", lse, wide, forward.lse_shape());
  if (is_given(grad_lse)) checks.matches("grad_lse", *grad_lse, wide, forward.lse_shape());
}

}  // namespace torchweld::attention
