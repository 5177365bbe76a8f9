#include "ops/attention/args.h"

#include "ops/attention/large_head.h"

namespace torchweld::attention {
namespace {

constexpr std::string_view kAxes = "[batch, tokens, heads, features]";

std::string_view q_name(const Args& args) { return args.op == "mla_attention" ? "q_nope" : "q"; }

void check_operands(const Checks& checks, const Args& args, std::string_view q_name, std::string_view k_name) {
  const Tensor &q = args.q, &k = args.k, &v = args.v;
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
  checks.that(args.has_rope() == is_given(args.k_rope), "q_rope and k_rope must be given together");
  if (!args.has_rope()) return;
  const Tensor &q_rope = *args.q_rope, &k_rope = *args.k_rope;
  checks.dtype("q_rope", q_rope, q.scalar_type());
  checks.dtype("k_rope", k_rope, q.scalar_type());
  checks.rank("q_rope", q_rope, 4, kAxes);
  checks.shape("q_rope", q_rope, {q.sym_size(0), q.sym_size(1), q.sym_size(2), q_rope.sym_size(3)},
               "[batch, queries, heads, Dr]");
  checks.shape("k_rope", k_rope, {k.sym_size(0), k.sym_size(1), 1, q_rope.sym_size(3)}, "[batch, keys, 1, Dr]");
}

void check_sequences(const Checks& checks, const Args& args) {
  checks.that(args.is_packed() == is_given(args.cu_seqlens_k), "cu_seqlens_q and cu_seqlens_k must be given together");
  if (args.is_packed()) {
    checks.packing("cu_seqlens_q", *args.cu_seqlens_q, args.q.sym_size(0));
    checks.indices("cu_seqlens_k", *args.cu_seqlens_k);
    checks.shape("cu_seqlens_k", *args.cu_seqlens_k, args.cu_seqlens_q->sym_sizes(), "cu_seqlens_q.shape");
  }
  for (const auto& [name, bound] : {std::pair{"seqused_k", &args.seqused_k}, {"leftpad_k", &args.leftpad_k}}) {
    if (!is_given(*bound)) continue;
    checks.that(!args.is_packed(), name, " is for padded batches and cannot be combined with cu_seqlens_q");
    checks.indices(name, **bound);
    checks.shape(name, **bound, {args.q.sym_size(0)}, "[batch]");
  }

  checks.that(args.left >= -1 && args.right >= -1, "each side of window must be -1 or more, but got (", args.left, ", ",
              args.right, ")");
  checks.that(args.dilation >= 1, "dilation must be at least 1, but got ", args.dilation);
  if (args.op != "neighborhood_attention" && !args.shift && args.dilation == 1) return;
  checks.that(!args.is_packed() && !is_given(args.seqused_k) && !is_given(args.leftpad_k) &&
                  !is_given(args.dropout_seed) && args.left >= 0 && args.right >= 0,
              "dilation and shifted edges need a closed window, whole sequences and no dropout");
  const c10::SymInt tokens = args.q.sym_size(1);
  checks.that(args.k.sym_size(1).sym_eq(tokens), "k must have the ", tokens, " tokens of q, but has ",
              args.k.sym_size(1));
  const int64_t size = args.left + args.right + 1;
  checks.that(!args.shift || tokens == 0 || tokens / args.dilation >= size,
              "kernel_size * dilation must be at most the ", tokens, " tokens when edges=\"shift\", but got ", size,
              " * ", args.dilation);
}

void check_mask(const Checks& checks, const Args& args) {
  if (!is_given(args.mask)) return;
  const Tensor& mask = *args.mask;
  constexpr std::string_view kMaskAxes = "[batch or 1, heads or 1, queries, keys]";
  checks.that(!args.is_packed(), "mask cannot be combined with cu_seqlens_q");
  checks.that(!args.shift && args.dilation == 1, "mask cannot be combined with dilation or shifted edges");
  checks.dtype("mask", mask, at::kBool);
  checks.rank("mask", mask, 4, kMaskAxes);
  const auto one_or = [&](int64_t axis, const c10::SymInt& size) { return mask.sym_size(axis) == 1 ? 1 : size; };
  checks.shape("mask", mask,
               {one_or(0, args.q.sym_size(0)), one_or(1, args.q.sym_size(2)), args.q.sym_size(1), args.k.sym_size(1)},
               kMaskAxes);
}

}  // namespace

Args Args::with_operands(const Tensor& new_q, const Tensor& new_k, const Tensor& new_v,
                         const OptionalTensor& new_q_rope, const OptionalTensor& new_k_rope) const {
  return {new_q,        new_k,        new_v,        new_q_rope,    new_k_rope,
          sink,         cu_seqlens_q, cu_seqlens_k, seqused_k,     leftpad_k,
          dropout_seed, left,         right,        shift,         dilation,
          scale(),      softcap,      dropout_p,    deterministic, return_max_logit,
          op,           backend,      mask};
}

Checks Args::check() const { return check_with(Checks(op, q_name(*this), q)); }

Checks Args::check_with(const Checks& checks) const {
  check_operands(checks, *this, q_name(*this), op == "mla_attention" ? "k_nope" : "k");
  check_sequences(checks, *this);
  check_mask(checks, *this);
  checks.parameter("sink", sink, {q.sym_size(2)}, "[heads]");
  checks.finite("scale", given_scale);
  checks.positive("softcap", softcap);
  checks.that(dropout_p >= 0 && dropout_p < 1, "dropout_p must be in [0, 1), but got ", dropout_p);
  checks.that((dropout_p > 0) == is_given(dropout_seed), "dropout_seed must be given exactly if dropout_p is above 0");
  if (is_given(dropout_seed)) checks.matches("dropout_seed", *dropout_seed, at::kLong, {});
  return checks;
}

Status Args::can_implement(const Backend& candidate) const {
  const Status common = sizes_fit_int32({longest_axis()}) &
                        supported_if(static_cast<float>(scale()) > 0, "it needs a positive scale") &
                        supported_if(v.size(3) > 0, "it needs values with features");
  if (candidate == kSm90 && large_head::is_needed(*this))
    return common & dtype_is_16_bit(dtype()) & large_head::can_implement(*this);
  if (candidate == kVendor) {
    return common & dtype_is_at_most_32_bit(dtype()) & supported_if(!is_float8(), "it takes no float8") &
           supported_if(!softcap && dropout_p == 0 && !return_max_logit,
                        "it has no softcap, dropout or return_max_logit") &
           supported_if(std::max(q.size(0), q.size(2)) <= 65535, "it takes a batch and heads up to 65535");
  }
  return common & dtype_is_16_bit(dtype()) &
         supported_if(std::max(key_dim(), v.size(3)) <= kMaxHeadDim, "it takes key/value head sizes up to ",
                      kMaxHeadDim, ", not ", key_dim(), "/", v.size(3));
}

Geometry Args::geometry() const {
  TORCH_CHECK_VALUE(longest_axis() <= Band::kOpen, op, ": batch, tokens and heads must each be at most 2^29");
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

std::vector<Sequence> Args::read_sequences(Geometry geometry) const {
  std::vector<Tensor> on_host;
  const auto fetch = [&](const OptionalTensor& indices) {
    if (!is_given(indices)) return AnyIndices{};
    return AnyIndices{on_host.emplace_back(indices->to(at::kCPU, at::kLong).contiguous()).data_ptr(), true};
  };
  geometry.cu_seqlens_q = fetch(cu_seqlens_q);
  geometry.cu_seqlens_k = fetch(cu_seqlens_k);
  geometry.seqused_k = fetch(seqused_k);
  geometry.leftpad_k = fetch(leftpad_k);

  const auto read = [](const AnyIndices& indices, int position) {
    return static_cast<const int64_t*>(indices.data)[position];
  };
  const auto require = [&](bool holds, Geometry::Fault fault) {
    using enum Geometry::Fault;
    TORCH_CHECK_VALUE(holds || fault != kPacking, op,
                      ": cu_seqlens_q and cu_seqlens_k must rise from 0 to at most the ", geometry.q_tokens,
                      " queries and ", geometry.k_tokens, " keys");
    TORCH_CHECK_VALUE(holds, op, fault == kUsedKeys ? ": seqused_k" : ": leftpad_k", " must be between 0 and the ",
                      geometry.k_tokens, " keys");
  };
  std::vector<Sequence> sequences;
  for (int index = 0; index < geometry.entries(); ++index) {
    const Sequence sequence = geometry.entry(index, read, require);
    if (sequence.q_length > 0 && !sequence.is_spare() && q.numel() > 0) sequences.push_back(sequence);
  }
  return sequences;
}

void Float8Args::check() const {
  const Args& args = forward;
  TORCH_CHECK_TYPE(args.is_float8(), args.op, ": ", q_name(args),
                   " must be float8_e4m3fn, since a descale is given, but is ",
                   c10::getDtypeNames(args.q.scalar_type()).first);
  const Checks checks = args.check_with(Checks::of_float8(args.op, q_name(args), args.q));
  const c10::SymInt sequences = args.is_packed() ? args.cu_seqlens_q->sym_size(0) - 1 : args.q.sym_size(0);
  for (const auto& [name, descale] :
       {std::pair{"q_descale", &q_descale}, {"k_descale", &k_descale}, {"v_descale", &v_descale}}) {
    if (!is_given(*descale)) continue;
    checks.dtype(name, **descale, at::kFloat);
    checks.shape(name, **descale, {sequences, args.k.sym_size(2)}, "[sequences, key_heads]");
  }
}

void BackwardArgs::check() const {
  const Checks checks = forward.check();
  const at::ScalarType wide = wide_dtype(forward.q);
  checks.matches("grad_out", grad_out, forward.q.scalar_type(), forward.out_shape());
  checks.matches("out", out, forward.q.scalar_type(), forward.out_shape());
  checks.matches("lse", lse, wide, forward.lse_shape());
  if (is_given(grad_lse)) checks.matches("grad_lse", *grad_lse, wide, forward.lse_shape());
}

}  // namespace torchweld::attention
