// Joins an op's kernels, which take one `Call` struct, to the dispatcher, which passes arguments one by one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

namespace torchweld {

// `name` may end in ".overload".
c10::OperatorHandle find_op(const std::string& name);

// A string literal as a template argument.
template <size_t kSize>
struct OpName {
  char text[kSize];

  constexpr OpName(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
};

// `Arguments` are the schema's, and initialise the aggregate `Call` in that order.
template <class Call, class Result, class... Arguments>
struct Signature {
  using Function = Result(Arguments...);

  // A backward op takes gradients and saved results first, then all that the forward op took.
  template <class BackwardCall, class Gradients, class... Leading>
  using Backward = Signature<BackwardCall, Gradients, Leading..., Arguments...>;

  // Private ops are always called through the dispatcher, which is what lets torch.compile record them.
  template <OpName kName>
  static Result call(Arguments... arguments) {
    static const auto op = find_op(kName.text).template typed<Function>();
    return op.call(arguments...);
  }

  template <auto kKernel>
  static void implement(torch::Library& library, const char* name) {
    library.impl(name, TORCH_FN(checked<kKernel>));
  }

  // Registers the autograd Function whose `forward` takes `Arguments` and lists the tensors of `Result`.
  template <class AutogradFunction>
  static void differentiate(torch::Library& library, const char* name) {
    library.impl(name, TORCH_FN(apply<AutogradFunction>));
  }

 private:
  template <class AutogradFunction>
  static Result apply(Arguments... arguments) {
    auto results = AutogradFunction::apply(arguments...);
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return Result(std::move(results[kIndex])...);
    }(std::make_index_sequence<std::tuple_size_v<Result>>());
  }

  template <auto kKernel>
  static Result checked(Arguments... arguments) {
    // Without this, a caller's autocast would cast down the float32 arithmetic of an "aten" backend.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Call call{arguments...};
    call.check();
    return kKernel(call);
  }
};

// Each throws unless argument `index` of the op `name` holds only strided tensors.
void require_strided(const char* name, size_t index, const at::Tensor& tensor);
void require_strided(const char* name, size_t index, const std::optional<at::Tensor>& tensor);
void require_strided(const char* name, size_t index, at::TensorList tensors);

template <OpName kName, auto kFront>
struct Front;

template <OpName kName, class Result, class... Arguments, Result (*kFront)(Arguments...)>
struct Front<kName, kFront> {
  static Result checked(Arguments... arguments) {
    size_t index = 0;
    (check(index++, arguments), ...);
    return kFront(arguments...);
  }

  template <class Argument>
  static void check([[maybe_unused]] size_t index, [[maybe_unused]] const Argument& argument) {
    if constexpr (requires { require_strided(kName.text, index, argument); })
      require_strided(kName.text, index, argument);
  }
};

// Registers a public op. The dispatcher lets None and sparse tensors through as any `Tensor`, so they stop here.
template <OpName kName, auto kFront>
void implement_front(torch::Library& library) {
  library.impl(kName.text, TORCH_FN((Front<kName, kFront>::checked)));
}

inline void define(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
}

}  // namespace torchweld
