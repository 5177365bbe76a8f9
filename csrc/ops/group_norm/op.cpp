// Schemas, autograd and Meta kernels of group_norm.
#include "ops/common/autograd.h"
#include "ops/group_norm/shapes.h"

namespace torchweld::group_norm {
namespace {

constexpr auto call_forward = Forward::call<"_group_norm_fwd">;

struct GroupNorm : Function<GroupNorm> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& input, const OptionalTensor& weight,
                               const OptionalTensor& bias, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, statistics] = call_forward(input, weight, bias, options...);
    save_call(context, {statistics, input, or_undefined(weight), or_undefined(bias)}, options...);
    return {out, statistics};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_group_norm_bwd");
    if (!upstream[0].defined()) return padded_for_options(context, variable_list(3));
    const variable_list saved = context->get_saved_variables();
    const variable_list gradients = call_backward(op, context, {upstream[0]}, saved);
    return padded_for_options(
        context, {gradients[0], gradient_if_given(saved[2], gradients[1]), gradient_if_given(saved[3], gradients[2])});
  }
};

Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, std::optional<std::string_view> activation, std::string_view backend) {
  return std::get<0>(call_forward(input, weight, bias, num_groups, eps, activation, backend));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library,
         "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, "
         "str? activation=None, str backend='auto') -> Tensor");
  const std::string call =
      "Tensor input, Tensor? weight, Tensor? bias, int num_groups, float eps, str? activation, str backend";
  define(library, "_group_norm_fwd(" + call + ") -> (Tensor, Tensor)");
  define(library, "_group_norm_bwd(Tensor grad_out, Tensor statistics, " + call + ") -> (Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"group_norm", group_norm>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<GroupNorm>(library, "_group_norm_fwd");
  forbid_derivative(library, "_group_norm_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_group_norm_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_group_norm_bwd");
}

}  // namespace torchweld::group_norm
