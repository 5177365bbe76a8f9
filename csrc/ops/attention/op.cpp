// The private schemas, autograd and Meta kernels of attention. fronts.cpp has the public ops.
#include "ops/attention/shapes.h"
#include "ops/common/autograd.h"

namespace torchweld::attention {
namespace {

constexpr auto dispatch_forward = Forward::call<"_attention_fwd">;

template <class Use>
Results with_arguments(const Call& call, const Use& use) {
  return use(call.q, call.k, call.v, call.q_rope, call.k_rope, call.sink, call.cu_seqlens_q, call.cu_seqlens_k,
             call.seqused_k, call.leftpad_k, call.dropout_seed, call.left, call.right, call.shift, call.dilation,
             call.given_scale, call.softcap, call.dropout_p, call.deterministic, call.return_max_logit, call.op,
             call.backend);
}

Results meta_float8(const Float8Call& float8) { return meta_forward(float8.call); }

struct Attention : Function<Attention> {
  static constexpr int kTensorArguments = 11, kSavedResults = 2;

  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                               const OptionalTensor& q_rope, const OptionalTensor& k_rope, const OptionalTensor& sink,
                               const OptionalTensor& cu_seqlens_q, const OptionalTensor& cu_seqlens_k,
                               const OptionalTensor& seqused_k, const OptionalTensor& leftpad_k,
                               const OptionalTensor& dropout_seed, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, lse, max_logit] = dispatch_forward(q, k, v, q_rope, k_rope, sink, cu_seqlens_q, cu_seqlens_k,
                                                        seqused_k, leftpad_k, dropout_seed, options...);
    save_call(
        context,
        {out, lse, q, k, v, or_undefined(q_rope), or_undefined(k_rope), or_undefined(sink), or_undefined(cu_seqlens_q),
         or_undefined(cu_seqlens_k), or_undefined(seqused_k), or_undefined(leftpad_k), or_undefined(dropout_seed)},
        options...);
    return {out, lse, max_logit};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_attention_bwd");
    const variable_list saved = context->get_saved_variables();
    const Tensor grad_out = upstream[0].defined() ? upstream[0] : at::zeros_like(saved[0]);
    variable_list gradients = call_backward(op, context, {grad_out, upstream[1]}, saved);
    for (size_t index = 0; index < gradients.size(); ++index) {
      gradients[index] = gradient_if_given(saved[kSavedResults + index], gradients[index]);
    }
    gradients.resize(kTensorArguments);
    return padded_for_options(context, std::move(gradients));
  }
};

}  // namespace

Results call_forward(const Call& call) { return with_arguments(call, dispatch_forward); }

Results call_forward(const Float8Call& float8) {
  return with_arguments(float8.call, [&](const auto&... arguments) {
    return Float8Forward::call<"_attention_fp8">(float8.q_descale, float8.k_descale, float8.v_descale, arguments...);
  });
}

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string call =
      "Tensor q, Tensor k, Tensor v, Tensor? q_rope, Tensor? k_rope, Tensor? sink, Tensor? cu_seqlens_q, "
      "Tensor? cu_seqlens_k, Tensor? seqused_k, Tensor? leftpad_k, Tensor? dropout_seed, int left, int right, "
      "bool shift, int dilation, float? scale, float? softcap, float dropout_p, bool deterministic, "
      "bool return_max_logit, str op, str backend";
  define(library, "_attention_fwd(" + call + ") -> (Tensor, Tensor, Tensor)");
  define(library, "_attention_fp8(Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, " + call +
                      ") -> (Tensor, Tensor, Tensor)");
  define(library, "_attention_bwd(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, " + call +
                      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<Attention>(library, "_attention_fwd");
  forbid_derivative(library, "_attention_bwd");
  forbid_derivative(library, "_attention_fp8");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_attention_fwd");
  Float8Forward::implement<meta_float8>(library, "_attention_fp8");
  Backward::implement<meta_backward<BackwardCall>>(library, "_attention_bwd");
}

}  // namespace torchweld::attention
