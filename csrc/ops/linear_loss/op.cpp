// Schemas, autograd and Meta kernels of the linear losses. All three are fronts for one private op.
#include "ops/common/autograd.h"
#include "ops/linear_loss/shapes.h"

namespace torchweld::linear_loss {
namespace {

constexpr auto call_forward = Forward::call<"_linear_loss_fwd">;

struct LinearLoss : Function<LinearLoss> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& hidden, const Tensor& weight,
                               const OptionalTensor& bias, const OptionalTensor& target,
                               const OptionalTensor& class_weight, const OptionalTensor& token_temperature,
                               const OptionalTensor& teacher_hidden, const OptionalTensor& teacher_weight,
                               const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [out, entropy, statistics, carried] = call_forward(
        hidden, weight, bias, target, class_weight, token_temperature, teacher_hidden, teacher_weight, options...);
    save_call(
        context,
        {statistics, carried, hidden, weight, or_undefined(bias), or_undefined(target), or_undefined(class_weight),
         or_undefined(token_temperature), or_undefined(teacher_hidden), or_undefined(teacher_weight)},
        options...);
    return {out, entropy, statistics, carried};
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto op = find_op("_linear_loss_bwd");
    constexpr int kTensorArguments = 8, kWantedOption = 11;
    variable_list results(kTensorArguments);
    if (gradients[0].defined() || gradients[1].defined()) {
      const variable_list found =
          call_backward(op, context, {gradients[0], gradients[1]}, context->get_saved_variables());
      const int64_t wanted = saved_option(context, kWantedOption).toInt();
      for (size_t index = 0; index < found.size(); ++index) {
        if (wanted & (1 << index)) results[index] = found[index];
      }
    }
    return padded_for_options(context, std::move(results));
  }
};

// Forward may do gradient work, and grad mode is always off by the time that it runs.
int64_t wanted_gradients(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias) {
  if (!at::GradMode::is_enabled()) return 0;
  return kHidden * hidden.requires_grad() + kWeight * weight.requires_grad() +
         kBias * (is_given(bias) && bias->requires_grad());
}

OptionalTensor constant(const OptionalTensor& tensor) {
  return is_given(tensor) && tensor->requires_grad() ? tensor->detach() : tensor;
}

const OptionalTensor kAbsent;
constexpr std::optional<double> kNoCap;

Tensor linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const Tensor& target,
                            const OptionalTensor& bias, const OptionalTensor& class_weight, int64_t ignore_index,
                            std::string_view reduction, double label_smoothing, double z_loss,
                            std::optional<double> softcap, std::optional<int64_t> memory_budget, bool skip_ignored,
                            std::string_view backend) {
  return std::get<0>(call_forward(hidden, weight, bias, target, constant(class_weight), kAbsent, kAbsent, kAbsent,
                                  kCrossEntropy, ignore_index, reduction, label_smoothing, z_loss, softcap,
                                  /*temperature=*/1.0, /*beta=*/0.0, /*return_entropy=*/false, memory_budget,
                                  skip_ignored, wanted_gradients(hidden, weight, bias), backend));
}

std::vector<Tensor> linear_logprobs(const Tensor& hidden, const Tensor& weight, const Tensor& target,
                                    const OptionalTensor& bias, double temperature,
                                    const OptionalTensor& token_temperature, std::optional<double> softcap,
                                    int64_t ignore_index, bool return_entropy, std::optional<int64_t> memory_budget,
                                    bool skip_ignored, std::string_view backend) {
  const Results results =
      call_forward(hidden, weight, bias, target, kAbsent, constant(token_temperature), kAbsent, kAbsent, kLogprobs,
                   ignore_index, "none", /*label_smoothing=*/0.0, /*z_loss=*/0.0, softcap, temperature, /*beta=*/0.0,
                   return_entropy, memory_budget, skip_ignored, wanted_gradients(hidden, weight, bias), backend);
  if (return_entropy) return {std::get<0>(results), std::get<1>(results)};
  return {std::get<0>(results)};
}

Tensor linear_jsd(const Tensor& hidden, const Tensor& weight, const Tensor& teacher_hidden,
                  const Tensor& teacher_weight, const OptionalTensor& target, double beta, double temperature,
                  int64_t ignore_index, std::string_view reduction, std::optional<int64_t> memory_budget,
                  bool skip_ignored, std::string_view backend) {
  return std::get<0>(call_forward(hidden, weight, kAbsent, target, kAbsent, kAbsent, constant(teacher_hidden),
                                  constant(teacher_weight), kJsd, ignore_index, reduction, /*label_smoothing=*/0.0,
                                  /*z_loss=*/0.0, kNoCap, temperature, beta, /*return_entropy=*/false, memory_budget,
                                  skip_ignored, wanted_gradients(hidden, weight, kAbsent), backend));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string shared = "int? memory_budget=None, bool skip_ignored=False, str backend='auto'";
  define(library,
         "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor target, Tensor? bias=None, *, "
         "Tensor? class_weight=None, int ignore_index=-100, str reduction='mean', float label_smoothing=0.0, "
         "float z_loss=0.0, float? softcap=None, " +
             shared + ") -> Tensor");
  define(library,
         "linear_logprobs(Tensor hidden, Tensor weight, Tensor target, Tensor? bias=None, *, float temperature=1.0, "
         "Tensor? token_temperature=None, float? softcap=None, int ignore_index=-100, bool return_entropy=False, " +
             shared + ") -> Tensor[]");
  define(library,
         "linear_jsd(Tensor hidden, Tensor weight, Tensor teacher_hidden, Tensor teacher_weight, Tensor? target=None, "
         "*, float beta=0.5, float temperature=1.0, int ignore_index=-100, str reduction='mean', " +
             shared + ") -> Tensor");
  const std::string call =
      "Tensor hidden, Tensor weight, Tensor? bias, Tensor? target, Tensor? class_weight, Tensor? token_temperature, "
      "Tensor? teacher_hidden, Tensor? teacher_weight, str op, int ignore_index, str reduction, float label_smoothing, "
      "float z_loss, float? softcap, float temperature, float beta, bool return_entropy, int? memory_budget, "
      "bool skip_ignored, int wanted, str backend";
  define(library, "_linear_loss_fwd(" + call + ") -> (Tensor, Tensor, Tensor, Tensor)");
  define(library, "_linear_loss_bwd(Tensor? grad_out, Tensor? grad_entropy, Tensor statistics, Tensor carried, " +
                      call + ") -> (Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"linear_cross_entropy", linear_cross_entropy>(library);
  implement_front<"linear_logprobs", linear_logprobs>(library);
  implement_front<"linear_jsd", linear_jsd>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<LinearLoss>(library, "_linear_loss_fwd");
  forbid_derivative(library, "_linear_loss_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_linear_loss_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_linear_loss_bwd");
}

}  // namespace torchweld::linear_loss
