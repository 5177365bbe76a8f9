// moe from PyTorch's own operators, one group of an expert's slots at a time. A slot is one choice of one token.
#include "ops/moe/shapes.h"

namespace torchweld::moe {
namespace {

// On the CPU a group is all of an expert's slots. Another device would have to wait to tell their number, so its groups
// have one size, and are padded with the spare slot that follows the last. That makes at most two for each expert.
struct Group {
  Tensor expert;  // one index
  Tensor slots, tokens;
  Tensor is_padding;  // a column; undefined on the CPU

  Tensor matrix_of(const Tensor& weight) const {
    return is_padding.defined() ? weight.index_select(0, expert).squeeze(0) : weight[expert.item<int64_t>()];
  }

  Tensor without_padding(const Tensor& rows) const {
    return is_padding.defined() ? rows.masked_fill(is_padding, 0) : rows;
  }

  // `sums` starts as `zero_sums` makes it.
  void add_product(const Tensor& sums, const Tensor& left, const Tensor& right) const {
    if (!is_padding.defined()) return void(matrix_of(sums).addmm_(left.t(), right, /*beta=*/0));
    sums.index_add_(0, expert, without_padding(left).t().mm(without_padding(right)).to(sums.dtype()).unsqueeze(0));
  }
};

Tensor zero_sums(const Tensor& gradient) {
  const bool in_place = gradient.is_cpu() || gradient.scalar_type() == wide_dtype(gradient);
  return in_place ? gradient.zero_() : at::zeros_like(gradient, wide_dtype(gradient));
}

template <class Visit>
void for_each_group(const Call& call, const Visit& visit) {
  const int64_t experts = call.experts(), slots = call.slots();
  const Tensor index = call.expert_index.reshape({slots}).to(at::kLong);
  require_all((index >= 0).logical_and_(index <= experts),
              c10::str("moe: each expert_index must be in [0, ", experts, "], where the last means no expert"));
  if (experts == 0 || slots == 0) return;
  const auto [sorted, order] = index.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const auto up_to = [&](int64_t end) { return at::arange(end, index.options()); };
  const Tensor bounds = at::searchsorted(sorted, up_to(experts + 1));
  const Tensor tokens = order.floor_divide(call.choices());

  if (index.is_cpu()) {
    const int64_t* bound = bounds.const_data_ptr<int64_t>();
    for (int64_t expert = 0; expert < experts; ++expert) {
      const auto own = [&](const Tensor& each) { return each.slice(0, bound[expert], bound[expert + 1]); };
      if (bound[expert] < bound[expert + 1])
        visit(Group{at::scalar_tensor(expert, index.options()), own(order), own(tokens)});
    }
    return;
  }

  const int64_t size = (slots + experts - 1) / experts, most_groups = std::min(slots, slots / size + experts);
  const Tensor groups_of_expert = (bounds.diff() + (size - 1)).floor_divide(size),
               groups_through = groups_of_expert.cumsum(0);
  const Tensor expert =
      at::searchsorted(groups_through, up_to(most_groups), false, /*right=*/true).clamp_max_(experts - 1);
  const Tensor within_expert = up_to(most_groups) - (groups_through - groups_of_expert).index_select(0, expert);
  const Tensor rows = (bounds.index_select(0, expert) + within_expert * size).unsqueeze(1) + up_to(size);
  const Tensor is_padding = rows >= bounds.index_select(0, expert + 1).unsqueeze(1);
  const Tensor real_rows = rows.clamp_max(slots - 1);
  const Tensor slots_of_groups = order.take(real_rows).masked_fill_(is_padding, slots),
               tokens_of_groups = tokens.take(real_rows);
  for (int64_t group = 0; group < most_groups; ++group) {
    visit(Group{expert.narrow(0, group, 1), slots_of_groups[group], tokens_of_groups[group],
                is_padding[group].unsqueeze(1)});
  }
}

// A wide column with each slot's routing weight.
Tensor routing_weights(const Call& call) {
  return at::constant_pad_nd(call.expert_weight.reshape({call.slots(), 1}).to(wide_dtype(call.hidden)), {0, 0, 0, 1});
}

// Sums rows by token. A token may occur twice in a group, and only the CPU adds such rows in a fixed order.
class TokenSums {
 public:
  TokenSums(const Call& call, const Tensor& result)
      : call_(call),
        result_(result),
        sums_(result.is_cpu() ? at::zeros_like(result, wide_dtype(result))
                              : result.new_zeros({result.numel() == 0 ? 0 : call.slots() + 1, call.features()})) {}

  void add(const Group& group, const Tensor& rows) const {
    if (result_.numel() == 0) return;
    const Tensor terms = rows.to(sums_.dtype());
    result_.is_cpu() ? sums_.index_add_(0, group.tokens, terms) : sums_.index_copy_(0, group.slots, terms);
  }

  void finish() const {
    if (result_.numel() == 0) return;
    result_.copy_(
        result_.is_cpu()
            ? sums_
            : sums_.narrow(0, 0, call_.slots()).view({call_.tokens(), call_.choices(), call_.features()}).sum(1));
  }

 private:
  const Call& call_;
  Tensor result_, sums_;
};

std::pair<Tensor, Tensor> wide_halves(const Tensor& preactivation) {
  const Tensor wide = preactivation.to(wide_dtype(preactivation));
  const int64_t columns = wide.size(1) / 2;
  return {wide.narrow(1, 0, columns), wide.narrow(1, columns, columns)};
}

}  // namespace

Results aten_forward(const Call& call) {
  const auto [out, preactivation] = call.allocate();
  preactivation.zero_();
  const Tensor weights = routing_weights(call);
  const TokenSums sums(call, out);
  for_each_group(call, [&](const Group& group) {
    const Tensor both = call.hidden.index_select(0, group.tokens).mm(group.matrix_of(call.gate_up_weight).t());
    if (call.wanted != 0) preactivation.index_copy_(0, group.slots, group.without_padding(both));
    const auto [gate, up] = wide_halves(both);
    const Tensor rows = at::silu(gate).mul_(up).to(out.dtype()).mm(group.matrix_of(call.down_weight).t());
    sums.add(group, rows.to(weights.dtype()).mul_(weights.index_select(0, group.slots)));
  });
  sums.finish();
  return {out, preactivation};
}

Gradients aten_backward(const BackwardCall& backward) {
  const Call& call = backward.forward;
  const auto [grad_hidden, grad_gate_up, grad_down, grad_expert_weight] = backward.allocate();
  const at::ScalarType dtype = call.hidden.scalar_type();
  const Tensor weights = routing_weights(call), grad_weights = at::zeros_like(weights);
  const Tensor gate_up_sums = zero_sums(grad_gate_up), down_sums = zero_sums(grad_down);
  const TokenSums hidden_sums(call, grad_hidden);

  for_each_group(call, [&](const Group& group) {
    const Tensor grad_out = backward.grad_out.index_select(0, group.tokens),
                 weight = weights.index_select(0, group.slots);
    const auto [gate, up] = wide_halves(backward.preactivation.index_select(0, group.slots));
    const Tensor silu = at::silu(gate), activation = silu * up;
    if (call.wants(kDown)) group.add_product(down_sums, grad_out, (activation * weight).to(dtype));
    if (call.wanted == kDown) return;

    const Tensor grad_activation = grad_out.mm(group.matrix_of(call.down_weight)).to(weights.dtype());
    grad_weights.index_copy_(0, group.slots, activation.mul_(grad_activation).sum(1, /*keepdim=*/true));
    grad_activation.mul_(weight);
    const Tensor grad_both =
        at::cat({at::silu_backward(grad_activation * up, gate), silu.mul_(grad_activation)}, 1).to(dtype);
    if (call.wants(kHidden)) hidden_sums.add(group, grad_both.mm(group.matrix_of(call.gate_up_weight)));
    if (call.wants(kGateUp)) group.add_product(gate_up_sums, grad_both, call.hidden.index_select(0, group.tokens));
  });

  hidden_sums.finish();
  grad_gate_up.copy_(gate_up_sums);
  grad_down.copy_(down_sums);
  if (call.wants(kExpertWeight)) grad_expert_weight.view(-1).copy_(grad_weights.view(-1).narrow(0, 0, call.slots()));
  return {grad_hidden, grad_gate_up, grad_down, grad_expert_weight};
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Forward::implement<portable_forward<Call, aten_forward>>(library, "_moe_fwd");
  Backward::implement<aten_backward>(library, "_moe_bwd");
}

}  // namespace torchweld::moe
