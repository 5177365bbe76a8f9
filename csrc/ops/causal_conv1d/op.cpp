// Schemas, autograd and Meta kernels of causal_conv1d.
#include "ops/causal_conv1d/shapes.h"
#include "ops/common/autograd.h"

namespace torchweld::causal_conv1d {
namespace {

constexpr auto call_forward = Forward::call<"_causal_conv1d_fwd">;

struct CausalConv1d : Function<CausalConv1d> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const OptionalTensor& bias, const OptionalTensor& initial_state,
                               const OptionalTensor& cu_seqlens, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, final_state] = call_forward(x, weight, bias, initial_state, cu_seqlens, options...);
    save_call(context, {x, weight, or_undefined(bias), or_undefined(initial_state), or_undefined(cu_seqlens)},
              options...);
    return {out, final_state};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_causal_conv1d_bwd");
    const variable_list saved = context->get_saved_variables();
    const Tensor grad_out = upstream[0].defined() ? upstream[0] : at::zeros_like(saved[0]);
    const Tensor grad_final_state = upstream[1].defined() && upstream[1].dim() == 3 ? upstream[1] : Tensor();
    const variable_list gradients = call_backward(op, context, {grad_out, grad_final_state}, saved);
    return padded_for_options(context, {gradients[0], gradients[1], gradient_if_given(saved[2], gradients[2]),
                                        gradient_if_given(saved[3], gradients[3]), Tensor()});
  }
};

std::tuple<Tensor, OptionalTensor> causal_conv1d(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                                 std::optional<std::string_view> activation,
                                                 const OptionalTensor& initial_state, bool output_final_state,
                                                 const OptionalTensor& cu_seqlens, std::string_view backend) {
  const auto [out, final_state] =
      call_forward(x, weight, bias, initial_state, cu_seqlens, activation, output_final_state, backend);
  return {out, output_final_state ? OptionalTensor(final_state) : std::nullopt};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library,
         "causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None, "
         "Tensor? initial_state=None, bool output_final_state=False, Tensor? cu_seqlens=None, str backend='auto') "
         "-> (Tensor, Tensor?)");
  const std::string call =
      "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, str? activation, "
      "bool output_final_state, str backend";
  define(library, "_causal_conv1d_fwd(" + call + ") -> (Tensor, Tensor)");
  define(library, "_causal_conv1d_bwd(Tensor grad_out, Tensor? grad_final_state, " + call +
                      ") -> (Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"causal_conv1d", causal_conv1d>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<CausalConv1d>(library, "_causal_conv1d_fwd");
  forbid_derivative(library, "_causal_conv1d_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_causal_conv1d_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_causal_conv1d_bwd");
}

}  // namespace torchweld::causal_conv1d
