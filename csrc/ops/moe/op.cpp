// Schemas, autograd and Meta kernels of moe.
#include "ops/common/autograd.h"
#include "ops/moe/shapes.h"

namespace torchweld::moe {
namespace {

constexpr auto call_forward = Forward::call<"_moe_fwd">;

struct Moe : Function<Moe> {
  static variable_list forward(AutogradContext* context, const Tensor& hidden, const Tensor& gate_up_weight,
                               const Tensor& down_weight, const Tensor& expert_index, const Tensor& expert_weight,
                               int64_t wanted, std::string_view backend) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, preactivation] =
        call_forward(hidden, gate_up_weight, down_weight, expert_index, expert_weight, wanted, backend);
    save_call(context, {preactivation, hidden, gate_up_weight, down_weight, expert_index, expert_weight}, wanted,
              backend);
    return {out, preactivation};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_moe_bwd");
    variable_list found(std::tuple_size_v<Gradients>);
    if (upstream[0].defined()) found = call_backward(op, context, {upstream[0]}, context->get_saved_variables());
    const int64_t wanted = saved_option(context, 0).toInt();
    for (size_t index = 0; index < found.size(); ++index) {
      if (!(wanted & (1 << index))) found[index] = Tensor();
    }
    return padded_for_options(context, {found[0], found[1], found[2], Tensor(), found[3]});
  }
};

Tensor moe(const Tensor& hidden, const Tensor& gate_up_weight, const Tensor& down_weight, const Tensor& expert_index,
           const Tensor& expert_weight, std::string_view backend) {
  const int64_t required = kHidden * hidden.requires_grad() + kGateUp * gate_up_weight.requires_grad() +
                           kDown * down_weight.requires_grad() + kExpertWeight * expert_weight.requires_grad();
  const int64_t wanted = at::GradMode::is_enabled() ? required : 0;
  return std::get<0>(call_forward(hidden, gate_up_weight, down_weight, expert_index, expert_weight, wanted, backend));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string tensors =
      "Tensor hidden, Tensor gate_up_weight, Tensor down_weight, Tensor expert_index, Tensor expert_weight";
  define(library, "moe(" + tensors + ", *, str backend='auto') -> Tensor");
  const std::string call = tensors + ", int wanted, str backend";
  define(library, "_moe_fwd(" + call + ") -> (Tensor, Tensor)");
  define(library, "_moe_bwd(Tensor grad_out, Tensor preactivation, " + call + ") -> (Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) { implement_front<"moe", moe>(library); }

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<Moe>(library, "_moe_fwd");
  forbid_derivative(library, "_moe_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_moe_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_moe_bwd");
}

}  // namespace torchweld::moe
