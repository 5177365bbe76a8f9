// Schemas, autograd and Meta kernels of gated_delta_rule.
#include <torch/csrc/autograd/functions/utils.h>

#include "ops/common/autograd.h"
#include "ops/gated_delta_rule/shapes.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr auto call_forward = Forward::call<"_gated_delta_rule_fwd">;

struct GatedDeltaRule : Function<GatedDeltaRule> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                               const Tensor& g, const Tensor& beta, const OptionalTensor& initial_state,
                               const OptionalTensor& cu_seqlens, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, final_state, kept] = call_forward(q, k, v, g, beta, initial_state, cu_seqlens, options...);
    save_call(context, {kept, q, k, v, g, beta, or_undefined(initial_state), or_undefined(cu_seqlens)}, options...);
    return {out, final_state, kept};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_gated_delta_rule_bwd");
    constexpr int kValuePosition = 2, kStatePosition = 5;  // among the arguments, which follow `kept`
    const variable_list saved = context->get_saved_variables();
    const Tensor grad_out = upstream[0].defined() ? upstream[0] : at::zeros_like(saved[1 + kValuePosition]);
    const Tensor grad_final_state = upstream[1].defined() && upstream[1].dim() == 4 ? upstream[1] : Tensor();
    variable_list gradients = call_backward(op, context, {grad_out, grad_final_state}, saved);
    gradients[kStatePosition] = gradient_if_given(saved[1 + kStatePosition], gradients[kStatePosition]);
    gradients.emplace_back();  // of cu_seqlens
    return padded_for_options(context, std::move(gradients));
  }
};

std::tuple<Tensor, OptionalTensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                                    const Tensor& beta, std::optional<double> scale,
                                                    const OptionalTensor& initial_state, bool output_final_state,
                                                    bool qk_l2norm, const OptionalTensor& cu_seqlens,
                                                    std::string_view backend) {
  // Routing would pin symbolic sizes, so a call that falls back to "aten" for its head size keeps unused bytes.
  const bool keeps_chunks = q.is_cuda() && q.element_size() == 2 && backend != "aten" &&
                            torch::autograd::compute_requires_grad(q, k, v, g, beta, initial_state);
  const auto [out, final_state, kept] = call_forward(q, k, v, g, beta, initial_state, cu_seqlens, scale,
                                                     output_final_state, qk_l2norm, keeps_chunks, backend);
  return {out, output_final_state ? OptionalTensor(final_state) : std::nullopt};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string operands = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, ";
  define(library, "gated_delta_rule(" + operands +
                      "*, float? scale=None, Tensor? initial_state=None, bool output_final_state=False, "
                      "bool qk_l2norm=False, Tensor? cu_seqlens=None, str backend='auto') -> (Tensor, Tensor?)");
  const std::string call =
      operands +
      "Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool output_final_state, bool qk_l2norm, "
      "bool keeps_chunks, str backend";
  define(library, "_gated_delta_rule_fwd(" + call + ") -> (Tensor, Tensor, Tensor)");
  define(library, "_gated_delta_rule_bwd(Tensor grad_out, Tensor? grad_final_state, Tensor kept, " + call +
                      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"gated_delta_rule", gated_delta_rule>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<GatedDeltaRule>(library, "_gated_delta_rule_fwd");
  forbid_derivative(library, "_gated_delta_rule_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_gated_delta_rule_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_gated_delta_rule_bwd");
}

}  // namespace torchweld::gated_delta_rule
