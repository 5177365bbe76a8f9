// A call's tokens in one flat list, and all the arithmetic that is done once for each of them.
#pragma once

#include "ops/linear_loss/shapes.h"

namespace torchweld::linear_loss {

// What each token's gradient is made from, in the columns of kernels/linear_loss/columns.h.
struct Coefficients {
  Tensor values;
  // In float16, `values` are magnified so that small probabilities survive, and this scalar undoes it. Else it is 1.
  Tensor attenuation;
};

// The first facts about a batch. A backend may find them all in one launch. If not, the last five may be undefined.
struct TokenTerms {
  Tensor ignored, target, inverse_temperature;  // for each token; `target` is int64, and in range
  mutable Tensor counted;                       // 1 or 0 for each token
  mutable Tensor plain_values;                  // the coefficients of the target alone, until they are taken
  Tensor count, zero, one;                      // scalars; the count is at least 1
};

// Takes the target, if any, as flat int64, and checks it. `of_target` is its coefficient at temperature 1.
using DescribeTokens = TokenTerms (*)(const Call& call, const Tensor& target, double of_target);

// Under `skip_ignored` it has only the counted tokens.
class Batch : public TokenTerms {
 public:
  Batch(const Call& call, DescribeTokens describe);

  // For forward. A target that is out of range has been clamped, so nothing reads out of bounds meanwhile.
  void check_values() const;

  int64_t tokens() const { return hidden.size(0); }
  int64_t classes() const { return weight.size(0); }

  // Spreads one row for each of these tokens over the call's tokens, with zeros between.
  Tensor spread(const Tensor& rows) const;

  void write_results(const Tensor& statistics, const Tensor& out, const Tensor& entropy) const;

  // The factor that all tokens share, or each token's: the upstream gradient, over the divisor of a mean.
  Tensor upstream(const OptionalTensor& grad_out) const;
  Tensor one_where_counted() const;
  Tensor wide_one() const { return one.defined() ? one : at::ones({}, call.wide()); }
  Tensor zero_where_ignored(const Tensor& scalar_or_each) const;

  // What each row of the gradient that a scan wrote must still be multiplied by. Only for a plain call.
  Tensor row_factors(const Tensor& statistics) const;

  Coefficients unit_coefficients() const;
  Coefficients coefficients(const BackwardCall& backward) const;

  const Call& call;
  Tensor hidden, weight, teacher_hidden, teacher_weight;  // matrices that BLAS reads in place
  Tensor bias, class_weight, class_weight_sum;            // wide and contiguous, or undefined

 private:
  void describe_by_operators(const Tensor& given);
  double of_target() const { return call.op == kLogprobs ? -1 : 1 - call.label_smoothing; }
  Tensor select(const Tensor& of_each_token) const;
  Tensor weight_of_targets() const;
  Tensor unit_values() const;
  Coefficients fitted_to_dtype(const Tensor& values) const;

  Tensor positions_;  // among the call's tokens; undefined if these are all of them
  Tensor given_target_, token_temperature_;
  Tensor class_divisor_;  // of a mean
};

}  // namespace torchweld::linear_loss
