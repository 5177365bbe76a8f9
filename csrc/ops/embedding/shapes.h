// The arguments of embedding and their checks. Backward takes the number of rows, so forward need not save the weight.
#pragma once

#include <tuple>

#include "ops/common/checks.h"
#include "ops/common/dispatch.h"
#include "ops/common/routing.h"

namespace torchweld::embedding {

using Results = std::tuple<Tensor>;

inline c10::SymDimVector rows_for(const Tensor& input, const c10::SymInt& width) {
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.push_back(width);
  return shape;
}

inline void check_padding(const Checks& checks, std::optional<int64_t> padding_idx, const c10::SymInt& rows) {
  if (!padding_idx) return;
  checks.that(rows.sym_gt(*padding_idx < 0 ? -1 - *padding_idx : *padding_idx), "padding_idx must be one of the ", rows,
              " rows of weight, or None, but got ", *padding_idx);
}

struct Call {
  const Tensor& input;
  const Tensor& weight;
  std::optional<int64_t> padding_idx;
  std::string_view backend;

  void check() const {
    const Checks checks("embedding", "weight", weight);
    checks.indices("input", input);
    checks.rank("weight", weight, 2, "[rows, width]");
    check_padding(checks, padding_idx, weight.sym_size(0));
  }

  Problem problem() const {
    return {.op = "embedding",
            .dtype = dtype_of(weight),
            .longest_axis = std::max({input.numel(), weight.size(0), weight.size(1)})};
  }

  Results allocate() const { return {at::empty_symint(rows_for(input, weight.sym_size(1)), weight.options())}; }
};

struct BackwardCall {
  const Tensor& grad_out;
  const Tensor& input;
  c10::SymInt rows;
  std::optional<int64_t> padding_idx;
  std::string_view backend;

  void check() const {
    const Checks checks("embedding", "grad_out", grad_out);
    checks.indices("input", input);
    checks.rank("grad_out", grad_out, input.dim() + 1, "[*input.shape, width]");
    checks.shape("grad_out", grad_out, rows_for(input, grad_out.sym_size(-1)), "");
    check_padding(checks, padding_idx, rows);
  }

  // Or -1.
  int64_t padding_row() const { return padding_idx ? *padding_idx + (*padding_idx < 0 ? rows.expect_int() : 0) : -1; }

  Problem problem() const {
    return {.op = "embedding",
            .dtype = dtype_of(grad_out),
            .longest_axis = std::max({input.numel(), rows.expect_int(), grad_out.size(-1)})};
  }

  Results allocate() const { return {at::empty_symint({rows, grad_out.sym_size(-1)}, grad_out.options())}; }
};

using Forward = Signature<Call, Results, const Tensor&, const Tensor&, std::optional<int64_t>, std::string_view>;
using Backward = Signature<BackwardCall, Results, const Tensor&, const Tensor&, c10::SymInt, std::optional<int64_t>,
                           std::string_view>;

Results aten_forward(const Call& call);
Results aten_backward(const BackwardCall& call);

}  // namespace torchweld::embedding
