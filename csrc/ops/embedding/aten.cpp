// embedding from PyTorch's operators. Backward widens a block of columns at a time.
#include <algorithm>
#include <span>

#include "ops/common/blocks.h"
#include "ops/embedding/shapes.h"

namespace torchweld::embedding {
namespace {

Tensor checked_ids(const Tensor& input, int64_t rows) {
  const Tensor ids = input.reshape({input.numel()}).to(at::kLong);
  if (ids.is_cpu() && ids.is_contiguous()) {  // the operators below would be a tenth of a small step
    const std::span values(ids.const_data_ptr<int64_t>(), ids.numel());
    if (std::ranges::all_of(values, [&](int64_t id) { return id >= 0 && id < rows; })) return ids;
  }
  const Tensor inside = ids.clamp(0, std::max<int64_t>(rows - 1, 0));
  require_all((ids >= 0).logical_and_(ids < rows),
              c10::str("embedding: each id in input must be a row of weight, in [0, ", rows, ")"));
  return inside;
}

}  // namespace

Results aten_forward(const Call& call) {
  const auto [out] = call.allocate();
  const Tensor ids = checked_ids(call.input, call.weight.size(0));
  Tensor matrix = out.view({ids.numel(), call.weight.size(1)});
  if (out.numel() > 0) at::index_select_out(matrix, call.weight, 0, ids);
  return {out};
}

Results aten_backward(const BackwardCall& call) {
  const int64_t rows = call.rows.expect_int(), width = call.grad_out.size(-1);
  if (call.grad_out.numel() == 0) return {std::get<0>(call.allocate()).zero_()};
  const Tensor ids = checked_ids(call.input, rows), grad_out = call.grad_out.reshape({ids.numel(), width});
  if (grad_out.scalar_type() == wide_dtype(grad_out))
    return {at::embedding_dense_backward(grad_out, ids, rows, call.padding_row(), false)};

  // The CPU widens only the rows that the ids name. Counting them would make any other device synchronise.
  const Tensor grad_weight = std::get<0>(call.allocate());
  Tensor named, places = ids;
  if (ids.is_cpu()) {
    std::tie(named, places) = at::_unique(ids, /*sorted=*/true, /*return_inverse=*/true);
    grad_weight.zero_();
  }
  const int64_t summed_rows = named.defined() ? named.numel() : rows;
  for_each_block(width, items_per_block(std::max(summed_rows, ids.numel())), [&](int64_t first, int64_t count) {
    const Tensor columns = grad_out.narrow(1, first, count).to(wide_dtype(grad_out));
    const Tensor sums = at::embedding_dense_backward(columns, places, summed_rows, -1, false);
    const Tensor results = grad_weight.narrow(1, first, count);
    named.defined() ? results.index_copy_(0, named, sums.to(results.dtype())) : results.copy_(sums);
  });
  if (call.padding_row() >= 0) grad_weight[call.padding_row()].zero_();
  return {grad_weight};
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Forward::implement<portable_forward<Call, aten_forward>>(library, "_embedding_fwd");
  Backward::implement<aten_backward>(library, "_embedding_bwd");
}

}  // namespace torchweld::embedding
