// Schemas, autograd and Meta kernels of embedding.
#include "ops/common/autograd.h"
#include "ops/common/upstream.h"
#include "ops/embedding/shapes.h"

namespace torchweld::embedding {
namespace {

Tensor embedding(const Tensor& input, const Tensor& weight, std::optional<int64_t> padding_idx,
                 std::string_view backend) {
  return std::get<0>(Forward::call<"_embedding_fwd">(input, weight, padding_idx, backend));
}

struct Embedding : Function<Embedding> {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                               std::optional<int64_t> padding_idx, std::string_view backend) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Tensor out = embedding(input, weight, padding_idx, backend);
    save_call(context, {input}, weight.sym_size(0), padding_idx, backend);
    return {out};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_op("_embedding_bwd");
    variable_list gradients(4);
    if (upstream[0].defined()) {
      gradients[1] =
          call_backward(op, context, {marked_for_second_derivative(upstream[0])}, context->get_saved_variables())[0];
    }
    return gradients;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  define(library, "embedding(Tensor input, Tensor weight, int? padding_idx=None, *, str backend='auto') -> Tensor");
  define(library, "_embedding_fwd(Tensor input, Tensor weight, int? padding_idx, str backend) -> Tensor");
  define(library,
         "_embedding_bwd(Tensor grad_out, Tensor input, SymInt rows, int? padding_idx, str backend) -> Tensor");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) { implement_front<"embedding", embedding>(library); }

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) {
  Forward::differentiate<Embedding>(library, "_embedding_fwd");
  forbid_derivative(library, "_embedding_bwd");
}

TORCH_LIBRARY_IMPL(torchweld, Meta, library) {
  Forward::implement<meta_forward<Call>>(library, "_embedding_fwd");
  Backward::implement<meta_backward<BackwardCall>>(library, "_embedding_bwd");
}

}  // namespace torchweld::embedding
