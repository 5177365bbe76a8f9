// The row ops from PyTorch's operators, a block of rows at a time.
#include "ops/common/blocks.h"
#include "ops/rows/shapes.h"

namespace torchweld::rows {
namespace {

Tensor row_mean(const Tensor& values) { return values.mean(1, true); }

// A call's large tensors as matrices, and its parameters in the wide dtype. Absent ones are undefined.
struct Matrices {
  const Call& call;
  Tensor input, gate, weight, bias, alpha;

  explicit Matrices(const Call& call)
      : call(call),
        input(matrix(call.input)),
        gate(is_given(call.gate) ? matrix(*call.gate) : Tensor()),
        weight(is_given(call.weight) ? parameter(call.weight) + call.weight_offset : Tensor()),
        bias(parameter(call.bias)),
        alpha(parameter(call.alpha)) {}

  Tensor matrix(const Tensor& tensor) const { return tensor.reshape({call.rows(), call.width()}); }

  Tensor parameter(const OptionalTensor& tensor) const {
    return is_given(tensor) ? tensor->to(wide_dtype(call.input)).flatten() : Tensor();
  }

  // Calls `visit(block)`, where `block(matrix)` is a view of some rows.
  template <class Visit>
  void for_each(const Visit& visit) const {
    if (input.numel() == 0) return;
    for_each_block(input.size(0), items_per_hot_block(input, input.size(1)), [&](int64_t first, int64_t count) {
      visit([=](const Tensor& matrix) { return matrix.narrow(0, first, count); });
    });
  }

  Tensor widened(const Tensor& rows) const { return rows.to(wide_dtype(input)); }
  Tensor read(const Tensor& rows) const { return copy_as(rows, wide_dtype(input)); }

  // As `read`, but in the place of `result` if that is wide, which makes the copy back free.
  Tensor read_for(const Tensor& result, const Tensor& rows) const {
    return result.scalar_type() == wide_dtype(input) ? result.copy_(rows) : read(rows);
  }

  // In place. For the norms, returns what each row was multiplied by.
  Tensor transform(const Tensor& values) const {
    if (alpha.defined()) values.mul_(alpha).tanh_();
    if (!call.is_norm()) return {};
    if (call.op == "layer_norm") {
      values.sub_(row_mean(values));
      values.sub_(row_mean(values));  // what the rounding of the first mean lost
    }
    const Tensor scale = row_mean(values.square()).add_(call.eps).rsqrt_();
    values.mul_(scale);
    return scale;
  }

  Tensor activate(const Tensor& z) const { return call.gate_activation == "silu" ? at::silu(z) : z.sigmoid(); }
};

}  // namespace

Results aten_forward(const Call& call) {
  const auto [out] = call.allocate();
  const Matrices given(call);
  given.for_each([&](const auto& block) {
    const Tensor result = block(given.matrix(out)), values = given.read_for(result, block(given.input));
    given.transform(values);
    if (given.weight.defined()) values.mul_(given.weight);
    if (given.bias.defined()) values.add_(given.bias);
    if (given.gate.defined()) values.mul_(given.activate(given.widened(block(given.gate))));
    result.copy_(values);
  });
  return {out};
}

Gradients aten_backward(const BackwardCall& backward) {
  const Call& call = backward.forward;
  const auto [grad_input, grad_weight, grad_bias, grad_gate, grad_alpha] = backward.allocate();
  const Matrices given(call);
  const Tensor grad_out = given.matrix(backward.grad_out);
  const auto zeros_for = [&](const Tensor& gradient) {
    return at::zeros({gradient.numel()}, gradient.options().dtype(wide_dtype(call.input)));
  };
  const Tensor weight_sums = zeros_for(grad_weight), bias_sums = zeros_for(grad_bias),
               alpha_sum = zeros_for(grad_alpha);

  given.for_each([&](const auto& block) {
    const Tensor values = call.op == "swiglu" ? given.widened(block(given.input)) : given.read(block(given.input));
    const Tensor scale = given.transform(values), result = block(given.matrix(grad_input));
    Tensor gradient = given.read_for(result, block(grad_out));
    if (given.gate.defined()) {
      const Tensor z = given.widened(block(given.gate)), activated = given.activate(z), outer = gradient * values;
      if (given.weight.defined()) outer.mul_(given.weight);
      block(given.matrix(grad_gate))
          .copy_(call.gate_activation == "silu" ? at::silu_backward(outer, z) : at::sigmoid_backward(outer, activated));
      gradient.mul_(activated);
    }
    if (given.bias.defined()) bias_sums.add_(gradient.sum(0));
    if (given.weight.defined()) {
      weight_sums.add_((gradient * values).sum(0));
      gradient.mul_(given.weight);
    }
    if (given.alpha.defined()) {
      at::tanh_backward_out(gradient, gradient, values);
      alpha_sum.add_(values.copy_(block(given.input)).mul_(gradient).sum());
      gradient.mul_(given.alpha);
    }
    if (call.op == "layer_norm") gradient.sub_(row_mean(gradient));
    if (call.is_norm()) gradient.addcmul_(values, row_mean(gradient * values), -1).mul_(scale);
    result.copy_(gradient);
  });

  grad_weight.view(-1).copy_(weight_sums);
  grad_bias.view(-1).copy_(bias_sums);
  grad_alpha.view(-1).copy_(alpha_sum);
  return {grad_input, grad_weight, grad_bias, grad_gate, grad_alpha};
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Forward::implement<portable_forward<Call, aten_forward>>(library, "_rows_fwd");
  Backward::implement<aten_backward>(library, "_rows_bwd");
}

}  // namespace torchweld::rows
