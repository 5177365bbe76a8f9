// What the autograd Functions share. Each saves its tensors in the order of its backward schema.
#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <string>

#include "ops/common/dispatch.h"
#include "ops/common/tensors.h"

namespace torchweld {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Derived>
struct Function : torch::autograd::Function<Derived> {
  static constexpr bool is_traceable = true;  // lets compiled autograd trace `backward`
};

template <class... Options>
void save_call(AutogradContext* context, variable_list tensors, const Options&... options) {
  context->set_materialize_grads(false);
  context->save_for_backward(std::move(tensors));
  context->saved_data.reserve(sizeof...(options));
  int position = 0;
  ((context->saved_data[std::to_string(position++)] = options), ...);
}

inline const c10::IValue& saved_option(const AutogradContext* context, size_t position) {
  return context->saved_data.at(std::to_string(position));
}

// Calls `op` with `gradients`, the saved tensors and the saved options. Undefined tensors are passed as None.
variable_list call_backward(const c10::OperatorHandle& op, const AutogradContext* context,
                            const variable_list& gradients, const variable_list& saved);

// Appends the undefined gradient that autograd expects for each option.
variable_list padded_for_options(const AutogradContext* context, variable_list gradients);

// A backward op returns an empty tensor for an absent argument, where autograd expects an undefined one.
inline Tensor gradient_if_given(const Tensor& argument, const Tensor& gradient) {
  return argument.defined() ? gradient : Tensor();
}

// Makes a second derivative through the backward op `name` raise.
void forbid_derivative(torch::Library& library, const char* name);

}  // namespace torchweld
