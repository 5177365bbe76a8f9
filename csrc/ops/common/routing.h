// Joins real calls to the backend table.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <string_view>

#include "ops/common/backends.h"

namespace torchweld {

Dtype dtype_of(const at::Tensor& tensor);

// Picks the backend of a forward call, and warns once for each reason that leaves a GPU's speed unused.
Backend route(const Problem& problem, std::optional<int> capability, std::string_view requested);

// The same choice, for the backward of a call that has had its warning.
Backend route_quietly(const Problem& problem, std::optional<int> capability, std::string_view requested);

bool is_explaining();
void record_for_explanation(const Problem& problem, std::string_view requested);

// The Meta kernel of a forward op. It builds the problem only under `explain`, because that pins symbolic sizes.
template <class Call>
auto meta_forward(const Call& call) {
  if (is_explaining()) record_for_explanation(call.problem(), call.backend);
  return call.allocate();
}

template <class BackwardCall>
auto meta_backward(const BackwardCall& call) {
  return call.allocate();
}

// The forward kernel of every device but CUDA. Routing there only refuses a backend that was asked for by name.
template <class Call, auto kAtenForward>
auto portable_forward(const Call& call) {
  route(call.problem(), std::nullopt, call.backend);
  return kAtenForward(call);
}

}  // namespace torchweld
