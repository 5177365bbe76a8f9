// mla_decode from PyTorch's operators, a block of tokens at a time. Only the CPU reads the lengths; other devices walk
// the whole table, so that nothing synchronises.
#include <limits>

#include "ops/common/blocks.h"
#include "ops/mla_decode/shapes.h"

namespace torchweld::mla_decode {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// [batch, tokens, D] in the wide dtype, with zeros past each length.
Tensor gather(const Call& call, const Tensor& tokens, const Tensor& lengths) {
  const int64_t page_size = call.kv_cache.size(1);
  const Tensor is_absent = tokens >= lengths.unsqueeze(1);
  const Tensor pages = call.block_table.index_select(1, tokens.div(page_size, "floor")).to(at::kLong);
  const Tensor exists = (pages >= 0) & (pages < call.kv_cache.size(0));
  require_all(exists | is_absent, "mla_decode: block_table must name pages of kv_cache");
  if (call.kv_cache.size(0) == 0)
    return at::zeros({pages.size(0), pages.size(1), call.q.size(3)}, call.q.options().dtype(wide_dtype(call.q)));
  const Tensor rows = call.kv_cache.index({pages * exists, tokens % page_size});
  return rows.to(wide_dtype(call.q)).masked_fill_(is_absent.unsqueeze(2), 0);
}

}  // namespace

Results aten_forward(const Call& call) {
  const auto [out, lse] = call.allocate();
  if (out.numel() == 0) return {out, lse};
  const int64_t batch = out.size(0), queries = out.size(1), heads = out.size(2);
  const Tensor lengths = call.cache_seqlens.to(at::kLong);
  require_all((lengths >= 0) & (lengths <= call.capacity()),
              "mla_decode: cache_seqlens must be between 0 and the tokens of a table row");
  const Tensor later_queries = at::arange(queries - 1, -1, -1, lengths.options()) * int64_t{call.causal};
  const Tensor ends = (lengths.unsqueeze(1) - later_queries).view({batch, queries, 1, 1});

  const Tensor q = call.q.to(wide_dtype(call.q)).flatten(1, 2);
  Tensor sums = at::zeros({batch, queries * heads, call.head_dim_v}, q.options());
  Tensor weight = at::zeros({batch, queries * heads, 1}, q.options());
  Tensor top = at::full_like(weight, -kInfinity), origin = at::zeros_like(weight);
  const int64_t longest = lengths.is_cpu() ? lengths.max().item<int64_t>() : call.capacity();
  const int64_t block = std::max<int64_t>(16, items_per_block(batch * std::max(q.size(1), q.size(2))));
  for_each_block(longest, block, [&](int64_t start, int64_t count) {
    const Tensor tokens = at::arange(start, start + count, lengths.options());
    const Tensor keys = gather(call, tokens, lengths), scores = q.bmm(keys.mT()).mul_(call.scale);
    scores.view({batch, queries, heads, count}).masked_fill_(tokens >= ends, -kInfinity);
    const Tensor new_top = top.maximum(scores.amax(2, true));
    origin = new_top.masked_fill(new_top == -kInfinity, 0);
    const Tensor rescale = (top - origin).exp_(), weights = scores.sub_(origin).exp_();
    weight.mul_(rescale).add_(weights.sum(2, true));
    sums.mul_(rescale).baddbmm_(weights, keys.narrow(2, 0, call.head_dim_v));
    top = new_top;
  });
  out.copy_(sums.div_(weight.masked_fill(weight == 0, 1)).view(out.sizes()));
  lse.copy_((origin + weight.log()).view({batch, queries, heads}).mT());
  return {out, lse};
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Forward::implement<portable_forward<Call, aten_forward>>(library, "_mla_decode_fwd");
}

}  // namespace torchweld::mla_decode
