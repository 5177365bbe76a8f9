#include "ops/linear_loss/batch.h"

#include <utility>

#include "kernels/linear_loss/columns.h"

namespace torchweld::linear_loss {
namespace {

// Copies once what every product would otherwise copy.
Tensor for_blas(const Tensor& matrix) {
  const auto runs_along = [&](int axis) {
    return matrix.stride(axis) == 1 && matrix.stride(1 - axis) >= matrix.size(axis);
  };
  return runs_along(1) || runs_along(0) ? matrix : matrix.contiguous();
}

// Each view costs the host about a microsecond.
Tensor shaped(const Tensor& tensor, at::IntArrayRef shape) {
  return tensor.sizes() == shape ? tensor : tensor.reshape(shape);
}

Tensor wide_or_undefined(const Call& call, const OptionalTensor& tensor) {
  return is_given(tensor) ? tensor->to(call.wide()).contiguous() : Tensor();
}

}  // namespace

Batch::Batch(const Call& call, DescribeTokens describe)
    : call(call),
      weight(for_blas(call.weight)),
      bias(wide_or_undefined(call, call.bias)),
      class_weight(wide_or_undefined(call, call.class_weight)) {
  const int64_t all_tokens = call.tokens().expect_int();
  const Tensor given = is_given(call.target) ? shaped(*call.target, {all_tokens}).to(at::kLong) : Tensor();
  if (describe && !call.skip_ignored) {
    TokenTerms::operator=(describe(call, given, of_target()));
  } else {
    describe_by_operators(given);
  }

  const auto as_matrix = [&](const Tensor& states) {
    return for_blas(select(shaped(states, {all_tokens, states.size(-1)})));
  };
  hidden = as_matrix(call.hidden);
  if (call.has_teacher()) {
    teacher_hidden = as_matrix(*call.teacher_hidden);
    teacher_weight = for_blas(*call.teacher_weight);
  }

  if (is_given(call.token_temperature)) {
    token_temperature_ = select(shaped(*call.token_temperature, {all_tokens})).masked_fill(ignored, 1);
    inverse_temperature.div_(token_temperature_);
    plain_values.reset();
  }

  if (call.label_smoothing > 0) {
    if (!class_weight.defined()) class_weight = at::ones({classes()}, call.wide());
    class_weight_sum = class_weight.sum();
  }
  if (call.reduction == "mean") {
    class_divisor_ = count;
    if (is_given(call.class_weight)) class_divisor_ = weight_of_targets().sum().masked_fill_(ignored.all(), 1);
  }
}

void Batch::describe_by_operators(const Tensor& given) {
  ignored = given.defined() ? given == call.ignore_index
                            : at::zeros({call.tokens().expect_int()}, call.hidden.options().dtype(at::kBool));
  if (call.skip_ignored && given.defined()) {
    const Tensor found = ignored.logical_not().nonzero().squeeze(1);
    if (found.numel() < call.tokens().expect_int()) positions_ = found;
  }
  ignored = select(ignored).contiguous();
  if (!call.has_teacher()) {
    given_target_ = select(given);
    target = given_target_.clamp(0, classes() - 1).contiguous();
  }
  inverse_temperature = at::full(ignored.sizes(), 1 / call.temperature, call.wide());
  if (call.reduction == "mean") count = one_where_counted().sum().clamp_min_(1);
}

void Batch::check_values() const {
  if (given_target_.defined()) {
    require_all(
        (target == given_target_).logical_or_(ignored),
        std::string(call.op) + ": each target must be in [0, " + std::to_string(classes()) + ") or equal ignore_index");
  }
  if (token_temperature_.defined()) {
    require_all((token_temperature_ > 0).logical_and_(token_temperature_.isfinite()),
                c10::str(call.op, ": each counted token's temperature must be positive and finite"));
  }
}

Tensor Batch::one_where_counted() const {
  if (!counted.defined()) counted = ignored.logical_not().to(call.wide());
  return counted;
}

Tensor Batch::select(const Tensor& of_each_token) const {
  return positions_.defined() ? of_each_token.index_select(0, positions_) : of_each_token;
}

Tensor Batch::spread(const Tensor& rows) const {
  if (!positions_.defined()) return rows;
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = call.tokens().expect_int();
  return rows.new_zeros(shape).index_copy_(0, positions_, rows);
}

Tensor Batch::zero_where_ignored(const Tensor& scalar_or_each) const {
  return zero.defined() ? at::where(ignored, zero, scalar_or_each) : at::where(ignored, 0, scalar_or_each);
}

Tensor Batch::weight_of_targets() const { return zero_where_ignored(class_weight.index_select(0, target)); }

// An ignored token's statistics are zeros, and so are its results.
void Batch::write_results(const Tensor& statistics, const Tensor& out, const Tensor& entropy) const {
  const auto column = [&](int index) { return statistics.select(1, index); };
  const auto write_each = [&](const Tensor& result, const Tensor& values) {
    shaped(result, {result.numel()}).copy_(spread(values));
  };
  if (call.op == kLogprobs) {
    write_each(out, column(kPicked) - column(kLogSum));
    if (call.return_entropy) write_each(entropy, column(kLogSum) - column(kMoment));
    return;
  }

  Tensor term = call.has_teacher() ? column(kDivergence) : column(kLogSum) - column(kPicked);
  if (is_given(call.class_weight)) term = term * weight_of_targets();
  if (call.label_smoothing > 0) {
    const Tensor of_all_classes = column(kLogSum) * class_weight_sum - column(kMoment);
    term = (term * (1 - call.label_smoothing)).add_(of_all_classes, call.label_smoothing / classes());
  }
  if (call.z_loss > 0) {
    const Tensor z_term = (column(kLargest) + column(kLogSum)).square_();
    term = term.add(call.reduction == "mean" ? z_term.mul_(class_divisor_ / count) : z_term, call.z_loss);
  }
  if (call.reduction == "none") return write_each(out, term);
  Tensor total = out;
  at::sum_out(total, term, 0);
  if (call.reduction == "mean") total.div_(class_divisor_);
}

Tensor Batch::upstream(const OptionalTensor& grad_out) const {
  if (!is_given(grad_out)) return at::zeros({}, call.wide());
  if (call.reduction == "none") return select(shaped(*grad_out, {grad_out->numel()}));
  return call.reduction == "mean" ? *grad_out / class_divisor_ : *grad_out;
}

Tensor Batch::row_factors(const Tensor& statistics) const {
  const Tensor factors = statistics.select(1, kRowFactor);
  return factors + factors.logical_not();
}

Tensor Batch::unit_values() const {
  Tensor values = std::exchange(plain_values, Tensor());
  if (!values.defined()) {
    values = at::zeros({tokens(), kCoefficients}, call.wide());
    values.select(1, kOfTarget).add_(inverse_temperature, of_target());
  }
  if (is_given(call.class_weight)) values.select(1, kOfTarget).mul_(weight_of_targets());
  if (call.label_smoothing > 0) values.select(1, kOfClass).fill_(call.label_smoothing / classes());
  if (call.z_loss > 0) {
    const Tensor of_logsumexp = values.select(1, kOfLogsumexp).fill_(2 * call.z_loss);
    if (call.reduction == "mean") of_logsumexp.mul_(class_divisor_ / count);
  }
  return values;
}

Coefficients Batch::unit_coefficients() const { return fitted_to_dtype(unit_values()); }

Coefficients Batch::coefficients(const BackwardCall& backward) const {
  const Tensor values = unit_values().mul_(zero_where_ignored(upstream(backward.grad_out)).unsqueeze(1));
  if (call.return_entropy && is_given(backward.grad_entropy)) {
    values.select(1, kOfEntropy).copy_(zero_where_ignored(upstream(backward.grad_entropy)) * inverse_temperature);
  }
  return fitted_to_dtype(values);
}

Coefficients Batch::fitted_to_dtype(const Tensor& values) const {
  if (hidden.scalar_type() != at::kHalf) return {values, wide_one()};
  // The gradient may pass `bound` sixteenfold. That covers a logsumexp of 65504, and any entropy.
  constexpr double kMagnified = 4096, kLargeLogsumexp = 4096, kLargeLogRatio = 64, kLeastBound = 1e-30;
  const Tensor sizes = values.abs();
  sizes.select(1, kOfLogsumexp).mul_(kLargeLogsumexp);
  if (call.label_smoothing > 0) sizes.select(1, kOfClass).mul_(class_weight.abs().sum());
  if (call.has_teacher() && call.beta > 0) sizes.mul_(kLargeLogRatio);
  const Tensor bound = sizes.sum(1).max().clamp_min_(kLeastBound);
  const Tensor attenuation = bound / kMagnified;
  return {values.div_(attenuation), attenuation};
}

}  // namespace torchweld::linear_loss
