#include "ops/common/autograd.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

namespace torchweld {

variable_list call_backward(const c10::OperatorHandle& op, const AutogradContext* context,
                            const variable_list& gradients, const variable_list& saved) {
  torch::jit::Stack stack;
  stack.reserve(op.schema().arguments().size());
  for (const Tensor& tensor : gradients) stack.emplace_back(if_defined(tensor));
  for (const Tensor& tensor : saved) stack.emplace_back(if_defined(tensor));
  for (size_t position = 0; position < context->saved_data.size(); ++position) {
    stack.push_back(saved_option(context, position));
  }
  // No dispatch guard here: it would skip the kernel that `forbid_derivative` registers.
  op.callBoxed(stack);
  variable_list results;
  results.reserve(stack.size());
  for (c10::IValue& value : stack) results.push_back(std::move(value).toTensor());
  return results;
}

variable_list padded_for_options(const AutogradContext* context, variable_list gradients) {
  gradients.resize(gradients.size() + context->saved_data.size());
  return gradients;
}

void forbid_derivative(torch::Library& library, const char* name) {
  library.impl(name, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchweld
