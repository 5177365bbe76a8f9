// rope from PyTorch's operators, a block of tokens at a time.
#include "ops/common/blocks.h"
#include "ops/rope/shapes.h"

namespace torchweld::rope {
namespace {

Results turn(const Call& call, int direction) {
  const auto [out] = call.allocate();
  const int64_t angles = call.cos.size(-1), tokens = call.x.size(1);
  if (out.numel() == 0) return {out};
  out.slice(3, 2 * angles).copy_(call.x.slice(3, 2 * angles));

  for_each_block(tokens, items_per_hot_block(out, out.numel() / tokens), [&](int64_t first, int64_t count) {
    const auto member = [&](const Tensor& tensor, int64_t which) {
      const Tensor turned = tensor.narrow(1, first, count).narrow(3, 0, 2 * angles);
      return call.interleaved ? turned.slice(3, which, std::nullopt, 2) : turned.narrow(3, which * angles, angles);
    };
    const auto of_block = [&](const Tensor& table) {
      return table.narrow(-2, first, count).unsqueeze(-2).to(wide_dtype(out));
    };
    const Tensor cos = of_block(call.cos), sin = of_block(call.sin);
    const Tensor a = member(call.x, 0).to(cos.dtype()), b = member(call.x, 1).to(cos.dtype());
    member(out, 0).copy_((a * cos).addcmul_(b, sin, -direction));
    member(out, 1).copy_((b * cos).addcmul_(a, sin, direction));
  });
  return {out};
}

}  // namespace

Results aten_forward(const Call& call) { return turn(call, 1); }
Results aten_backward(const Call& call) { return turn(call, -1); }

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Turn::implement<portable_forward<Call, aten_forward>>(library, "_rope_fwd");
  Turn::implement<aten_backward>(library, "_rope_bwd");
}

}  // namespace torchweld::rope
