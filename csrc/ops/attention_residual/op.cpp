// Schemas, autograd and Meta kernels of attention_residual.
#include "ops/attention_residual/shapes.h"
#include "ops/common/autograd.h"

namespace torchweld::attention_residual {
namespace {

constexpr auto call_forward = Forward::call<"_attention_residual_fwd">;

struct AttentionResidual : Function<AttentionResidual> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, at::TensorList values, const Tensor& query,
                               const Tensor& norm_weight, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, statistics] = call_forward(values, query, norm_weight, options...);
    variable_list saved{out, statistics, query, norm_weight};
    saved.insert(saved.end(), values.begin(), values.end());
    save_call(context, std::move(saved), options...);
    return {out, statistics};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_attention_residual_bwd").typed<Backward::Function>();
    const variable_list saved = context->get_saved_variables();
    if (!upstream[0].defined()) return padded_for_options(context, variable_list(saved.size() - 2));
    return padded_for_options(
        context, op.call(upstream[0], saved[0], saved[1], at::TensorList(saved).slice(4), saved[2], saved[3],
                         saved_option(context, 0).toBool(), saved_option(context, 1).toDouble(),
                         saved_option(context, 2).toStringView()));
  }
};

Tensor of_stack(const Tensor& values, const Tensor& query, const Tensor& norm_weight, double eps,
                std::string_view backend) {
  return std::get<0>(call_forward(at::TensorList(values), query, norm_weight, true, eps, backend));
}

Tensor of_list(at::TensorList values, const Tensor& query, const Tensor& norm_weight, double eps,
               std::string_view backend) {
  return std::get<0>(call_forward(values, query, norm_weight, false, eps, backend));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string rest =
      " values, Tensor query, Tensor norm_weight, float eps=1e-06, *, str backend='auto') -> Tensor";
  define(library, "attention_residual(Tensor" + rest);
  define(library, "attention_residual.list(Tensor[]" + rest);
  const std::string call = "Tensor[] values, Tensor query, Tensor norm_weight, bool stacked, float eps, str backend";
  define(library, "_attention_residual_fwd(" + call + ") -> (Tensor, Tensor)");
  define(library, "_attention_residual_bwd(Tensor grad_out, Tensor out, Tensor statistics, " + call + ") -> Tensor[]");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"attention_residual", of_stack>(library);
  implement_front<"attention_residual.list", of_list>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<AttentionResidual>(library, "_attention_residual_fwd");
  forbid_derivative(library, "_attention_residual_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_attention_residual_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_attention_residual_bwd");
}

}  // namespace torchweld::attention_residual
