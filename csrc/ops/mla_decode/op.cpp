// Schemas and the Meta kernel of mla_decode. Differentiating it raises.
#include "ops/common/autograd.h"
#include "ops/mla_decode/shapes.h"

namespace torchweld::mla_decode {
namespace {

std::tuple<Tensor, OptionalTensor> mla_decode(const Tensor& q, const Tensor& kv_cache, const Tensor& block_table,
                                              const Tensor& cache_seqlens, double scale, int64_t head_dim_v,
                                              bool causal, bool return_lse, std::string_view backend) {
  const auto [out, lse] =
      Forward::call<"_mla_decode_fwd">(q, kv_cache, block_table, cache_seqlens, scale, head_dim_v, causal, backend);
  return {out, return_lse ? OptionalTensor(lse) : std::nullopt};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  const std::string operands = "Tensor q, Tensor kv_cache, Tensor block_table, Tensor cache_seqlens, ";
  define(library, "mla_decode(" + operands +
                      "*, float scale, int head_dim_v=512, bool causal=True, bool return_lse=False, "
                      "str backend='auto') -> (Tensor, Tensor?)");
  define(library,
         "_mla_decode_fwd(" + operands + "float scale, int head_dim_v, bool causal, str backend) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchweld, CompositeImplicitAutograd, library) {
  implement_front<"mla_decode", mla_decode>(library);
}

TORCH_LIBRARY_IMPL(torchweld, Autograd, library) { forbid_derivative(library, "_mla_decode_fwd"); }

TORCH_LIBRARY_IMPL(torchweld, Meta, library) { Forward::implement<meta_forward<Call>>(library, "_mla_decode_fwd"); }

}  // namespace torchweld::mla_decode
