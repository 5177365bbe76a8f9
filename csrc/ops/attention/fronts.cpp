// The public attention ops. Each puts its arguments in the form of the one private call.
#include "ops/attention/shapes.h"

namespace torchweld::attention {
namespace {

const OptionalTensor kAbsent;

// q, k, v and, for MLA, q_rope and k_rope, under their public names.
using Operands = c10::SmallVector<std::pair<std::string_view, Tensor>, 5>;

struct Descales {
  const OptionalTensor &q, &k, &v;
};

// Turns FP8 operands into bfloat16 ones. The descale of k goes to q, because k_rope serves heads with different ones.
void widen_fp8(std::string_view op, Operands& operands, const Descales& descales, const OptionalTensor& cu_seqlens_q,
               const OptionalTensor& cu_seqlens_k) {
  for (auto& [name, tensor] : operands) {
    TORCH_CHECK_TYPE(tensor.scalar_type() == at::kFloat8_e4m3fn, op, ": ", name,
                     " must be float8_e4m3fn, since another operand is or a descale is given, but is ",
                     c10::getDtypeNames(tensor.scalar_type()).first);
    TORCH_CHECK_VALUE(!tensor.requires_grad() || !at::GradMode::is_enabled(), op, ": ", name,
                      " requires a gradient, but float8_e4m3fn attention has none");
    tensor = tensor.to(at::kBFloat16);
  }
  const Tensor &q = operands[0].second, &k = operands[1].second;
  const Checks checks(op, operands[0].first, q);
  for (const auto& [name, tensor] : operands) checks.rank(name, tensor, 4, "[batch, tokens, heads, features]");
  checks.head_groups(operands[0].first, q.sym_size(2), operands[1].first, k.sym_size(2));
  const bool packed = is_given(cu_seqlens_q) && is_given(cu_seqlens_k);
  const c10::SymInt sequences = packed ? cu_seqlens_q->sym_numel() - 1 : q.sym_size(0);

  const auto factors = [&](std::string_view name, const OptionalTensor& descale) {
    if (!is_given(descale)) return at::ones_symint({sequences, k.sym_size(2)}, q.options().dtype(at::kFloat));
    checks.dtype(name, *descale, at::kFloat);
    checks.shape(name, *descale, {sequences, k.sym_size(2)}, "[sequences, key_heads]");
    return descale->detach();
  };
  const auto scale = [&](Tensor& tensor, const Tensor& of_sequences, const OptionalTensor& cu_seqlens) {
    if (tensor.sym_numel() == 0 || sequences == 0) return;
    Tensor of_tokens = of_sequences.unsqueeze(1);
    if (packed) {
      const Tensor tokens = at::arange(c10::Scalar(tensor.sym_size(1)), cu_seqlens->options());
      of_tokens = of_sequences
                      .index_select(
                          0, at::searchsorted(cu_seqlens->slice(0, 1, -1).contiguous(), tokens, false, /*right=*/true))
                      .unsqueeze(0);
    }
    tensor = (tensor.unflatten_symint(2, {k.sym_size(2), -1}) * of_tokens.unsqueeze(3).unsqueeze(4))
                 .flatten(2, 3)
                 .to(at::kBFloat16);
  };
  if (is_given(descales.q) || is_given(descales.k)) {
    const Tensor of_scores = factors("q_descale", descales.q) * factors("k_descale", descales.k);
    scale(operands[0].second, of_scores, cu_seqlens_q);
    if (operands.size() > 3) scale(operands[3].second, of_scores, cu_seqlens_q);
  }
  if (is_given(descales.v)) scale(operands[2].second, factors("v_descale", descales.v), cu_seqlens_k);
}

// `op` is "attention" or "mla_attention". The arguments after `k_rope` are those of both schemas, in order.
std::vector<Tensor> attend(std::string_view op, const Tensor& q, const Tensor& k, const Tensor& v,
                           const OptionalTensor& q_rope, const OptionalTensor& k_rope, bool causal,
                           at::OptionalIntArrayRef window, std::optional<double> scale, std::optional<double> softcap,
                           const OptionalTensor& sink, double dropout_p, const OptionalTensor& cu_seqlens_q,
                           const OptionalTensor& cu_seqlens_k, std::optional<c10::SymInt> /*max_seqlen_q*/,
                           std::optional<c10::SymInt> /*max_seqlen_k*/, const OptionalTensor& seqused_k,
                           const OptionalTensor& leftpad_k, const OptionalTensor& q_descale,
                           const OptionalTensor& k_descale, const OptionalTensor& v_descale, bool deterministic,
                           bool return_lse, bool return_max_logit, std::string_view backend) {
  const bool is_mla = is_given(q_rope), packed = is_given(cu_seqlens_q) || is_given(cu_seqlens_k);
  Operands operands = {{is_mla ? "q_nope" : "q", q}, {is_mla ? "k_nope" : "k", k}, {"v", v}};
  if (is_mla) operands.append({{"q_rope", *q_rope}, {"k_rope", *k_rope}});
  for (auto& [name, tensor] : operands) {
    TORCH_CHECK_VALUE(!packed || tensor.dim() == 3, op, ": ", name,
                      " must have 3 dimensions, [tokens, heads, features], when "
                      "cu_seqlens_q or cu_seqlens_k is given, but has shape ",
                      tensor.sym_sizes());
    if (packed) tensor = tensor.unsqueeze(0);
  }
  if (q.scalar_type() == at::kFloat8_e4m3fn || is_given(q_descale) || is_given(k_descale) || is_given(v_descale)) {
    TORCH_CHECK_VALUE(!is_given(sink) || !sink->requires_grad() || !at::GradMode::is_enabled(), op,
                      ": sink requires a gradient, but float8_e4m3fn attention has none");
    widen_fp8(op, operands, {q_descale, k_descale, v_descale}, cu_seqlens_q, cu_seqlens_k);
  }
  if (window) TORCH_CHECK_VALUE(window->size() == 2, op, ": window must be (left, right), but got ", *window);
  const int64_t left = window ? window->at(0) : -1, right = window ? window->at(1) : -1;
  // Drawn here, so that the private ops stay pure and checkpointing replays the mask.
  const OptionalTensor seed = dropout_p > 0 ? at::randint(int64_t{1} << 32, {}, q.options().dtype(at::kLong)) : kAbsent;

  const auto [out, lse, max_logit] = call_forward({
      .q = operands[0].second,
      .k = operands[1].second,
      .v = operands[2].second,
      .q_rope = is_mla ? operands[3].second : kAbsent,
      .k_rope = is_mla ? operands[4].second : kAbsent,
      .sink = sink,
      .cu_seqlens_q = cu_seqlens_q,
      .cu_seqlens_k = cu_seqlens_k,
      .seqused_k = seqused_k,
      .leftpad_k = leftpad_k,
      .dropout_seed = seed,
      .left = left,
      .right = causal && right >= -1 ? 0 : right,
      .shift = false,
      .dilation = 1,
      .given_scale = scale,
      .softcap = softcap,
      .dropout_p = dropout_p,
      .deterministic = deterministic,
      .return_max_logit = return_max_logit,
      .op = op,
      .backend = backend,
  });
  std::vector<Tensor> results = {packed ? out.squeeze(0) : out};
  if (return_lse) results.push_back(packed ? lse.squeeze(0) : lse);
  if (return_max_logit) results.push_back(max_logit.detach());
  return results;
}

template <class Signature>
struct Fronts;

template <class... Options>
struct Fronts<std::vector<Tensor>(std::string_view, const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                                  const OptionalTensor&, Options...)> {
  static std::vector<Tensor> attention(const Tensor& q, const Tensor& k, const Tensor& v, Options... options) {
    return attend("attention", q, k, v, kAbsent, kAbsent, options...);
  }

  static std::vector<Tensor> mla_attention(const Tensor& q_nope, const Tensor& q_rope, const Tensor& k_nope,
                                           const Tensor& k_rope, const Tensor& v, Options... options) {
    return attend("mla_attention", q_nope, k_nope, v, q_rope, k_rope, options...);
  }
};

Tensor neighborhood_attention(const Tensor& q, const Tensor& k, const Tensor& v, int64_t kernel_size, int64_t dilation,
                              std::string_view edges, std::optional<double> scale, std::string_view backend) {
  const Checks checks("neighborhood_attention", "q", q);
  checks.that(kernel_size > 0 && kernel_size % 2 == 1, "kernel_size must be positive and odd, but got ", kernel_size);
  checks.that(edges == "shift" || edges == "truncate", "edges must be \"shift\" or \"truncate\", but got \"", edges,
              "\"");
  return std::get<0>(call_forward({
      .q = q,
      .k = k,
      .v = v,
      .q_rope = kAbsent,
      .k_rope = kAbsent,
      .sink = kAbsent,
      .cu_seqlens_q = kAbsent,
      .cu_seqlens_k = kAbsent,
      .seqused_k = kAbsent,
      .leftpad_k = kAbsent,
      .dropout_seed = kAbsent,
      .left = kernel_size / 2,
      .right = kernel_size / 2,
      .shift = edges == "shift",
      .dilation = dilation,
      .given_scale = scale,
      .deterministic = true,
      .op = "neighborhood_attention",
      .backend = backend,
  }));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string options =
      "*, bool causal=False, int[]? window=None, float? scale=None, float? softcap=None, Tensor? sink=None, "
      "float dropout_p=0.0, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt? max_seqlen_q=None, "
      "SymInt? max_seqlen_k=None, Tensor? seqused_k=None, Tensor? leftpad_k=None, Tensor? q_descale=None, "
      "Tensor? k_descale=None, Tensor? v_descale=None, bool deterministic=False, "
      "bool return_lse=False, bool return_max_logit=False, str backend='auto') -> Tensor[]";
  define(library, "attention(Tensor q, Tensor k, Tensor v, " + options);
  define(library, "mla_attention(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor v, " + options);
  define(library,
         "neighborhood_attention(Tensor q, Tensor k, Tensor v, int kernel_size, *, int dilation=1, str edges='shift', "
         "float? scale=None, str backend='auto') -> Tensor");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  library.impl("attention", TORCH_FN(Fronts<decltype(attend)>::attention));
  library.impl("mla_attention", TORCH_FN(Fronts<decltype(attend)>::mla_attention));
  library.impl("neighborhood_attention", TORCH_FN(neighborhood_attention));
}

}  // namespace torchweld::attention
