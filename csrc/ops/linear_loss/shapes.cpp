#include "ops/linear_loss/shapes.h"

#include "kernels/linear_loss/columns.h"
#include "ops/common/loss_checks.h"
#include "ops/linear_loss/plan.h"

namespace torchweld::linear_loss {
namespace {

void check_head(const Checks& checks, const Call& call) {
  checks.that(call.hidden.dim() >= 1, "hidden must have shape [..., features], but has no dimension");
  checks.dtype("weight", call.weight, call.hidden.scalar_type());
  checks.rank("weight", call.weight, 2, "[classes, features]");
  const c10::SymInt classes = call.weight.sym_size(0);
  checks.shape("weight", call.weight, {classes, call.hidden.sym_size(-1)}, "[classes, hidden.shape[-1]]");
  checks.that(classes.sym_gt(0), "weight must have at least one class, but has shape ", call.weight.sym_sizes());
  checks.parameter("bias", call.bias, {classes}, "[classes]");
  if (is_given(call.class_weight)) {
    checks.floating("class_weight", *call.class_weight);
    checks.shape("class_weight", *call.class_weight, {classes}, "[classes]");
  }
}

void check_teacher(const Checks& checks, const Call& call) {
  checks.that(is_given(call.teacher_hidden) && is_given(call.teacher_weight),
              "teacher_hidden and teacher_weight must be tensors, but one is None");
  const Tensor &hidden = *call.teacher_hidden, &weight = *call.teacher_weight;
  checks.dtype("teacher_hidden", hidden, call.hidden.scalar_type());
  checks.dtype("teacher_weight", weight, call.hidden.scalar_type());
  checks.rank("teacher_hidden", hidden, call.hidden.dim(), "as hidden does");
  std::vector<c10::SymInt> shape = call.token_shape().vec();
  shape.push_back(hidden.sym_size(-1));
  checks.shape("teacher_hidden", hidden, shape, "[*hidden.shape[:-1], features]");
  checks.shape("teacher_weight", weight, {call.weight.sym_size(0), hidden.sym_size(-1)},
               "[classes, teacher_hidden.shape[-1]]");
  checks.that(call.beta >= 0 && call.beta <= 1, "beta must be in [0, 1], but got ", call.beta);
}

std::vector<c10::SymInt> statistics_shape(const Call& call) {
  return {call.tokens(), call.has_teacher() ? kDivergenceStatistics : kSoftmaxStatistics};
}

}  // namespace

c10::SymInt Call::tokens() const {
  c10::SymInt count = 1;
  for (const c10::SymInt& size : token_shape()) count *= size;
  return count;
}

Checks Call::check() const {
  const Checks checks(op, "hidden", hidden);
  checks.that(op == kCrossEntropy || op == kLogprobs || op == kJsd, "op must name a linear loss");
  check_head(checks, *this);
  if (has_teacher()) check_teacher(checks, *this);
  checks.that(has_teacher() || is_given(target), "target must be a tensor, but is None");
  if (is_given(target)) {
    checks.indices("target", *target);
    checks.shape("target", *target, token_shape(), "hidden.shape[:-1]");
  }
  if (is_given(token_temperature)) {
    checks.floating("temperature", *token_temperature);
    checks.shape("temperature", *token_temperature, token_shape(), "target.shape");
  }
  check_loss_options(checks, reduction, label_smoothing, z_loss, softcap);
  checks.positive("temperature", temperature);
  checks.that(memory_budget.value_or(1) > 0, "memory_budget must be a positive number of bytes, or None, but got ",
              memory_budget.value_or(1));
  return checks;
}

Results Call::allocate() const {
  return {at::empty_symint(loss_shape(), wide()),
          return_entropy ? at::empty_symint(token_shape(), wide()) : at::empty({0}, wide()),
          at::empty_symint(statistics_shape(*this), wide()),
          at::empty_symint({Plan(*this).carried_bytes()}, hidden.options().dtype(at::kByte))};
}

Tensor Call::allocate_gradient(Wanted which) const {
  if (!wants(which)) return empty_gradient(std::nullopt, hidden);
  return empty_gradient(which == kHidden ? hidden : which == kWeight ? weight : bias, hidden);
}

void BackwardCall::check() const {
  const Checks checks = forward.check();
  const at::ScalarType wide = wide_dtype(forward.hidden);
  if (is_given(grad_out)) checks.matches("grad_out", *grad_out, wide, forward.loss_shape());
  if (is_given(grad_entropy) && forward.return_entropy) {
    checks.matches("grad_entropy", *grad_entropy, wide, forward.token_shape());
  }
  checks.matches("statistics", statistics, wide, statistics_shape(forward));
  checks.matches("carried", carried, at::kByte, {Plan(forward).carried_bytes()});
}

}  // namespace torchweld::linear_loss
