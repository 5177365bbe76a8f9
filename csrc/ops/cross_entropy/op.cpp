// Schemas, autograd and Meta kernels of cross_entropy.
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/common/autograd.h"
#include "ops/cross_entropy/shapes.h"

namespace torchweld::cross_entropy {
namespace {

constexpr auto call_forward = Forward::call<"_cross_entropy_fwd">;

struct CrossEntropy : Function<CrossEntropy> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& target,
                               const OptionalTensor& weight, const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [loss, statistics, totals] = call_forward(input, target, weight, options...);
    save_call(context, {statistics, totals, input, target, or_undefined(weight)}, options...);
    return {loss, statistics, totals};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto fresh = find_op("_cross_entropy_bwd");
    static const auto in_place = find_op("_cross_entropy_bwd_");
    constexpr int kInputPosition = 2, kInPlaceOption = 5;
    if (!gradients[0].defined()) return padded_for_options(context, variable_list(3));

    const variable_list saved = context->get_saved_variables();
    const Tensor& input = saved[kInputPosition];
    // A tracer plans memory itself, and under create_graph only the other op can refuse a second derivative.
    const bool overwrite = saved_option(context, kInPlaceOption).toBool() && !at::GradMode::is_enabled() &&
                           !at::isTensorSubclassLike(input);
    if (!overwrite)
      return padded_for_options(context, {call_backward(fresh, context, {gradients[0]}, saved)[0], {}, {}});

    const at::AutoDispatchBelowADInplaceOrView guard;
    call_backward(in_place, context, {gradients[0]}, saved);
    torch::autograd::impl::bump_version(input);
    return padded_for_options(context, {input.tensor_data(), {}, {}});
  }
};

Tensor cross_entropy(const Tensor& input, const Tensor& target, const OptionalTensor& weight, int64_t ignore_index,
                     std::string_view reduction, double label_smoothing, double z_loss, std::optional<double> softcap,
                     bool inplace_backward, std::string_view backend) {
  const OptionalTensor constant_weight = is_given(weight) && weight->requires_grad() ? weight->detach() : weight;
  // Tensors saved through hooks, as by checkpointing, have no version check to catch the overwriting.
  const bool may_overwrite = inplace_backward && !at::SavedTensorDefaultHooks::get_hooks().has_value();
  return std::get<0>(call_forward(input, target, constant_weight, ignore_index, reduction, label_smoothing, z_loss,
                                  softcap, may_overwrite, backend));
}

void write_nothing(const BackwardCall& /*call*/, const Tensor& /*grad_input*/) {}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library,
         "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, *, int ignore_index=-100, "
         "str reduction='mean', float label_smoothing=0.0, float z_loss=0.0, float? softcap=None, "
         "bool inplace_backward=False, str backend='auto') -> Tensor");
  const std::string rest =
      "Tensor target, Tensor? weight, int ignore_index, str reduction, float label_smoothing, float z_loss, "
      "float? softcap, bool inplace_backward, str backend";
  const std::string leading = "Tensor grad_loss, Tensor statistics, Tensor totals, ";
  define(library, "_cross_entropy_fwd(Tensor input, " + rest + ") -> (Tensor, Tensor, Tensor)");
  define(library, "_cross_entropy_bwd(" + leading + "Tensor input, " + rest + ") -> Tensor");
  define(library, "_cross_entropy_bwd_(" + leading + "Tensor(a!) input, " + rest + ") -> ()");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"cross_entropy", cross_entropy>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<CrossEntropy>(library, "_cross_entropy_fwd");
  forbid_derivative(library, "_cross_entropy_bwd");
  forbid_derivative(library, "_cross_entropy_bwd_");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_cross_entropy_fwd");
  BackwardOps<write_nothing>::implement(library);
}

}  // namespace torchweld::cross_entropy
