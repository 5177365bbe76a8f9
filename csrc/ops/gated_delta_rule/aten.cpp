// gated_delta_rule from PyTorch's operators, a chunk of 64 tokens at a time. docs/kernels.md derives the formulas.
#include <limits>

#include "ops/common/blocks.h"
#include "ops/gated_delta_rule/shapes.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr double kNormEpsilon = 1e-6;

Tensor row_sums(const Tensor& matrices) { return matrices.sum(-1, true); }

// Decay factors far below the rounding of anything they are added to become 0: denormal ones would slow a CPU tenfold.
Tensor decay(const Tensor& log_decay) {
  constexpr double kLowestLog = -60;
  return log_decay.clamp_min(kLowestLog).exp_().masked_fill_(log_decay < kLowestLog, 0);
}

// One chunk's inputs, as [batch, value_heads, tokens, ...] in the wide dtype, and all that does not depend on the
// state.
class Chunk {
 public:
  Chunk(const Call& call, int64_t start, int64_t length) : call_(call), start_(start), length_(length) {
    std::tie(unit_q_, q_factor_) = read_keys(call.q);
    std::tie(k, k_factor_) = read_keys(call.k);
    q = unit_q_ * call.scale();
    v = read(call.v);
    beta = read(call.beta.unsqueeze(3));

    // Each span's gates are summed on their own: differences of one running sum would cancel, and fail on -inf.
    const Tensor g = read(call.g.unsqueeze(3));
    between = decay(g.expand({-1, -1, -1, length}).tril(-1).cumsum(2)).tril_();
    from_start = decay(g.cumsum(2));
    to_end = between.narrow(2, length - 1, 1).mT();
    whole = from_start.narrow(2, length - 1, 1);

    overlaps = k.matmul(k.mT()).mul_(between).tril_(-1);
    scores = q.matmul(k.mT()).mul_(between);
  }

  Tensor read(const Tensor& tensor) const { return copy_as(part(tensor), wide_dtype(call_.q)); }
  void write(const Tensor& tensor, const Tensor& values) const { part(tensor).copy_(values); }

  // What each token would write at beta = 1.
  Tensor deltas(const Tensor& state) const {
    return at::linalg_solve_triangular(overlaps * beta.mT(), v - from_start * k.matmul(state), /*upper=*/false,
                                       /*left=*/true, /*unitriangular=*/true);
  }

  Tensor next_state(const Tensor& state, const Tensor& writes) const {
    return k.mT().matmul(to_end * writes).addcmul_(whole, state);
  }

  void write_grad_q(const Tensor& grad_q, const Tensor& gradient) const {
    write_keys(grad_q, gradient * call_.scale(), unit_q_, q_factor_);
  }
  void write_grad_k(const Tensor& grad_k, const Tensor& gradient) const { write_keys(grad_k, gradient, k, k_factor_); }

  Tensor q, k, v, beta;
  Tensor between, from_start, to_end, whole;  // decays
  Tensor overlaps, scores;                    // decayed K K^T and Q K^T

 private:
  Tensor part(const Tensor& tensor) const { return tensor.narrow(1, start_, length_).transpose(1, 2); }
  int64_t group() const { return call_.v.size(2) / call_.k.size(2); }

  // The rows, normalised if the call says so, and the factor that did it.
  std::pair<Tensor, Tensor> read_keys(const Tensor& tensor) const {
    const Tensor rows = read(tensor).unsqueeze(2).expand({-1, -1, group(), -1, -1}).flatten(1, 2);
    if (!call_.qk_l2norm) return {rows, Tensor()};
    const Tensor factor = row_sums(rows.square()).add_(kNormEpsilon).rsqrt_();
    return {rows * factor, factor};
  }

  void write_keys(const Tensor& destination, Tensor gradient, const Tensor& unit, const Tensor& factor) const {
    if (factor.defined()) gradient = (gradient - unit * row_sums(unit * gradient)) * factor;
    write(destination, gradient.unflatten(1, {-1, group()}).sum(2));
  }

  const Call& call_;
  int64_t start_, length_;
  Tensor unit_q_, q_factor_, k_factor_;
};

Tensor state_or_zeros(const Call& call, const OptionalTensor& state) {
  return is_given(state) ? *state : at::zeros_symint(call.state_shape(), call.q.options().dtype(wide_dtype(call.q)));
}

// Sequences that advance together: a whole dense batch, or one packed sequence.
struct Run {
  int64_t begin, end;  // tokens
  int64_t first_sequence, sequences;

  Tensor of(const Tensor& states) const { return states.narrow(0, first_sequence, sequences); }
};

// Also zeros those rows of `results` that belong to no sequence.
std::vector<Run> runs_of(const Call& call, std::initializer_list<Tensor> results) {
  const int64_t tokens = call.q.size(1);
  std::vector<Run> runs;
  if (is_given(call.cu_seqlens)) {
    const Tensor on_host = call.cu_seqlens->to(at::kCPU, at::kLong).contiguous();
    const at::IntArrayRef bounds(on_host.const_data_ptr<int64_t>(), on_host.numel());
    TORCH_CHECK_VALUE(bounds.front() == 0 && std::is_sorted(bounds.begin(), bounds.end()) && bounds.back() <= tokens,
                      "gated_delta_rule: cu_seqlens must rise from 0 to at most the ", tokens, " tokens");
    for (int64_t index = 0; index + 1 < on_host.numel(); ++index)
      runs.push_back({bounds[index], bounds[index + 1], index, 1});
    for (const Tensor& result : results) result.slice(1, bounds.back()).zero_();
  } else {
    runs.push_back({0, tokens, 0, call.q.size(0)});
  }
  for (Run& run : runs) run.end = call.g.numel() == 0 ? run.begin : run.end;
  return runs;
}

// Writes one chunk's gradients, and returns that of the state that entered it.
Tensor step_back(const Chunk& chunk, const Tensor& state, const Tensor& grad_next, const Tensor& grad_out,
                 const Gradients& gradients) {
  const auto& [grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state] = gradients;
  const Tensor deltas = chunk.deltas(state), writes = chunk.beta * deltas;
  const Tensor grad_writes = chunk.scores.mT().matmul(grad_out).addcmul_(chunk.to_end, chunk.k.matmul(grad_next));
  const Tensor z = at::linalg_solve_triangular((chunk.beta * chunk.overlaps).mT(), grad_writes, /*upper=*/true,
                                               /*left=*/true, /*unitriangular=*/true);
  const Tensor grad_values = chunk.beta * z;
  chunk.write(grad_v, grad_values);
  chunk.write(grad_beta.unsqueeze(3), row_sums(z * deltas));

  const Tensor grad_scores = grad_out.matmul(writes.mT()), grad_overlaps = grad_values.matmul(writes.mT()).neg_();
  const Tensor grad_qk = grad_scores * chunk.between, grad_kk = (grad_overlaps * chunk.between).tril_(-1);
  const Tensor q_from_state = grad_out.matmul(state.mT()).mul_(chunk.from_start);
  const Tensor k_from_state = grad_values.matmul(state.mT()).mul_(-chunk.from_start);
  const Tensor k_to_state = writes.matmul(grad_next.mT()).mul_(chunk.to_end);
  chunk.write_grad_q(grad_q, q_from_state + grad_qk.matmul(chunk.k));
  chunk.write_grad_k(
      grad_k, k_from_state + k_to_state + grad_qk.mT().matmul(chunk.q) + (grad_kk + grad_kk.mT()).matmul(chunk.k));

  // Gate t decays every path that starts before t and ends at t or later. Adding just those keeps dg exactly 0 at -inf.
  const auto from_here_on = [](const Tensor& rows) { return rows.flip(2).cumsum(2).flip(2); };
  const Tensor within = from_here_on(grad_scores * chunk.scores + grad_overlaps * chunk.overlaps);
  const Tensor into_end = row_sums(chunk.k * k_to_state).mT();
  chunk.write(grad_g.unsqueeze(3), row_sums((within + into_end).tril_(-1)) +
                                       from_here_on(row_sums(chunk.q * q_from_state + chunk.k * k_from_state)) +
                                       chunk.whole * (state * grad_next).sum({2, 3}, true));

  return chunk.whole * grad_next + chunk.q.mT().matmul(chunk.from_start * grad_out) -
         chunk.k.mT().matmul(chunk.from_start * grad_values);
}

}  // namespace

Results aten_forward(const Call& call) {
  const Results results = call.allocate();
  if (call.keeps_chunks) std::get<2>(results).zero_();
  const Tensor &out = std::get<0>(results), initial_states = state_or_zeros(call, call.initial_state);
  for (const Run& run : runs_of(call, {out})) {
    Tensor state = run.of(initial_states);
    for_each_block(run.end - run.begin, kChunk, [&](int64_t start, int64_t length) {
      const Chunk chunk(call, run.begin + start, length);
      const Tensor writes = chunk.beta * chunk.deltas(state);
      chunk.write(out, chunk.scores.matmul(writes).addcmul_(chunk.from_start, chunk.q.matmul(state)));
      state = chunk.next_state(state, writes);
    });
    if (call.output_final_state) run.of(std::get<1>(results)).copy_(state);
  }
  return results;
}

Gradients aten_backward(const BackwardCall& backward) {
  const Call& call = backward.forward;
  const Gradients gradients = backward.allocate();
  const auto& [grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state] = gradients;
  const Tensor initial_states = state_or_zeros(call, call.initial_state);
  const Tensor grad_final_states = state_or_zeros(call, backward.grad_final_state);

  for (const Run& run : runs_of(call, {grad_q, grad_k, grad_v, grad_g, grad_beta})) {
    std::vector<Tensor> entering = {run.of(initial_states)};
    for (int64_t start = run.begin; start + kChunk < run.end; start += kChunk) {
      const Chunk chunk(call, start, kChunk);
      entering.push_back(chunk.next_state(entering.back(), chunk.beta * chunk.deltas(entering.back())));
    }

    Tensor grad_state = run.of(grad_final_states);
    for (; run.end > run.begin && !entering.empty(); entering.pop_back()) {
      const int64_t start = run.begin + (std::ssize(entering) - 1) * kChunk;
      const Chunk chunk(call, start, std::min<int64_t>(kChunk, run.end - start));
      grad_state = step_back(chunk, entering.back(), grad_state, chunk.read(backward.grad_out), gradients);
    }
    if (is_given(call.initial_state)) run.of(grad_initial_state).copy_(grad_state);
  }
  return gradients;
}

TORCH_LIBRARY_IMPL(torchweld, CompositeExplicitAutograd, library) {
  Forward::implement<portable_forward<Call, aten_forward>>(library, "_gated_delta_rule_fwd");
  Backward::implement<aten_backward>(library, "_gated_delta_rule_bwd");
}

}  // namespace torchweld::gated_delta_rule
