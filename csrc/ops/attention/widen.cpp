// FP8 attention where no FP8 kernel takes the call: the operands become bfloat16, which holds each of them exactly.
#include "ops/attention/shapes.h"

namespace torchweld::attention {
namespace {

// `descales` are [sequences, key_heads], or undefined.
Tensor widened(const Tensor& tensor, const Tensor& descales, const OptionalTensor& cu_seqlens) {
  const Tensor wide = tensor.to(at::kBFloat16);
  if (!descales.defined() || tensor.numel() == 0 || descales.numel() == 0) return wide;
  Tensor of_tokens = descales.unsqueeze(1);
  if (is_given(cu_seqlens)) {
    const Tensor tokens = at::arange(tensor.size(1), cu_seqlens->options());
    const Tensor owners = at::searchsorted(cu_seqlens->slice(0, 1, -1).contiguous(), tokens, false, /*right=*/true);
    of_tokens = descales.index_select(0, owners).unsqueeze(0);
  }
  wide.unflatten(2, {descales.size(1), -1}).mul_(of_tokens.unsqueeze(3).unsqueeze(4));
  return wide;
}

}  // namespace

Results widened_forward(const Float8Call& float8) {
  const Call& call = float8.call;
  // The descale of k goes to q, because k_rope serves heads with different ones.
  Tensor of_scores = or_undefined(float8.q_descale);
  if (is_given(float8.k_descale)) of_scores = of_scores.defined() ? of_scores * *float8.k_descale : *float8.k_descale;
  const Tensor q = widened(call.q, of_scores, call.cu_seqlens_q), k = call.k.to(at::kBFloat16);
  const Tensor v = widened(call.v, or_undefined(float8.v_descale), call.cu_seqlens_k);
  OptionalTensor q_rope, k_rope;
  if (call.has_rope()) {
    q_rope = widened(*call.q_rope, of_scores, call.cu_seqlens_q);
    k_rope = call.k_rope->to(at::kBFloat16);
  }
  return call_forward(Call{q,
                           k,
                           v,
                           q_rope,
                           k_rope,
                           call.sink,
                           call.cu_seqlens_q,
                           call.cu_seqlens_k,
                           call.seqused_k,
                           call.leftpad_k,
                           call.dropout_seed,
                           call.left,
                           call.right,
                           call.shift,
                           call.dilation,
                           call.given_scale,
                           call.softcap,
                           call.dropout_p,
                           call.deterministic,
                           call.return_max_logit,
                           call.op,
                           call.backend});
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Float8Forward::implement<widened_forward>(library, "_attention_fp8");
}

}  // namespace torchweld::attention
