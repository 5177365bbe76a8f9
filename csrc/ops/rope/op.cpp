// Schemas, autograd and Meta kernels of rope.
#include "ops/common/autograd.h"
#include "ops/common/upstream.h"
#include "ops/rope/shapes.h"

namespace torchweld::rope {
namespace {

template <class... Arguments>
Tensor call_forward(const Arguments&... arguments) {
  return std::get<0>(Turn::call<"_rope_fwd">(arguments...));
}

struct Rope : Function<Rope> {
  template <class... Options>
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& cos, const Tensor& sin,
                               const Options&... options) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    save_call(context, {cos, sin}, options...);
    return {call_forward(x, cos, sin, options...)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_rope_bwd");
    if (!upstream[0].defined()) return padded_for_options(context, variable_list(3));
    const Tensor grad_out = marked_for_second_derivative(upstream[0]);
    const Tensor grad_x = call_backward(op, context, {grad_out}, context->get_saved_variables())[0];
    return padded_for_options(context, {grad_x, Tensor(), Tensor()});
  }
};

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, std::string_view backend) {
  const auto constant = [](const Tensor& table) { return table.requires_grad() ? table.detach() : table; };
  return call_forward(x, constant(cos), constant(sin), interleaved, backend);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library, "rope(Tensor x, Tensor cos, Tensor sin, *, bool interleaved=False, str backend='auto') -> Tensor");
  const std::string rest = ", Tensor cos, Tensor sin, bool interleaved, str backend) -> Tensor";
  define(library, "_rope_fwd(Tensor x" + rest);
  define(library, "_rope_bwd(Tensor grad_out" + rest);
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) { implement_front<"rope", rope>(library); }

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Turn::differentiate<Rope>(library, "_rope_fwd");
  forbid_derivative(library, "_rope_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Turn::implement<meta_forward<Call>>(library, "_rope_fwd");
  Turn::implement<meta_backward<Call>>(library, "_rope_bwd");
}

}  // namespace torchweld::rope
