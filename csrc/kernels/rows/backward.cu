// Backward of rms_norm, layer_norm, dyt and swiglu.
//
// Tiling:  as in forward.cu, with fewer threads. A thread also keeps its columns' parameter gradients.
//          Each block leaves one row of partial sums, and a second kernel adds those in order.
// Memory:  96 KB a multiprocessor of rows on their way in, in which a block's teams add their gradients at the end.
#include "kernels/common/column_sums.h"
#include "kernels/rows/formulas.cuh"
#include "kernels/rows/launch.cuh"

namespace torchweld::rows {
namespace {

// Normalises `x`, and turns `gradient` from that of the weighted row into that of the input. `on_column(i)` is called
// between the two.
template <bool kCentered, class Team, class OnColumn>
__device__ __forceinline__ bool through_norm(Team& team, int row, const Params& params, const Values& weight, Values& x,
                                             Values& gradient, const OnColumn& on_column) {
  const auto along_input = [&] { return dot(times(gradient, x), weight); };
  Floats<4> means{};  // of x, x squared, the weighted gradient times x, and the weighted gradient
  if constexpr (kCentered) {
    const float total = dot(gradient, weight);
    const auto sum_up = [&] { return Floats<4>{sum_of(x), dot(x, x), along_input(), total}; };
    if (!centered_means(team, row, x, means, sum_up)) return false;
  } else {
    Floats<2> pair{dot(x, x), along_input()};
    if (!team.average(row, 0, pair)) return false;
    means[1] = pair[0], means[2] = pair[1];
  }
  const float mean = means[0], offset = means[3];
  // With eps = 0, the zeros of a row past the last would put NaN into the weight's gradient.
  const float scale = inverse_deviation(means[1], mean, team.exists(row) ? params.eps : 1);
  const float slope = (means[2] - mean * offset) * scale;
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    x[i] = kCentered ? fmaf(x[i], scale, -mean * scale) : x[i] * scale;
    on_column(i);
    gradient[i] = fmaf(-x[i], slope, gradient[i] * weight[i] - offset) * scale;
  }
  return true;
}

struct alignas(16) RowTerms {
  float scale, slope, mean, offset;
};

template <bool kCentered, class T, Formula kFormula, class OnColumn>
__device__ __forceinline__ bool through_norm(TileTeam<T, kFormula, true>& team, int tile, const Params& params,
                                             const Values& weight, Values& x, Values& gradient,
                                             const OnColumn& on_column) {
  const auto describe = [&](const auto& row) {
    const float origin = origin_of<kCentered>(row);
    const auto means = row.template average < kCentered
                           ? 4
                           : 2 > ([&](int column, auto& sums) {
                               const float distance = row.at(team.kInput, column) - origin;
                               float weighted = row.at(team.kGradOut, column) * row.weight_at(column);
                               if constexpr (kFormula == Formula::kGatedRmsNorm)
                                 weighted *= open_gate<T>(row.at(team.kGate, column), params.gate_is_silu).value;
                               sums[0] = fmaf(distance, distance, sums[0]);
                               sums[1] = fmaf(weighted, distance, sums[1]);
                               if constexpr (kCentered) sums[2] += distance, sums[3] += weighted;
                             });
    const float mean = kCentered ? means[2 * kCentered] : 0, offset = kCentered ? means[3 * kCentered] : 0;
    const float scale = inverse_deviation(means[0], mean, row.exists ? params.eps : 1);
    return RowTerms{scale, (means[1] - mean * offset) * scale, origin + mean, offset};
  };
  team.for_each_with_row(tile, describe, [&](int i, const RowTerms& row) {
    x[i] = (kCentered ? x[i] - row.mean : x[i]) * row.scale;
    on_column(i);
    gradient[i] = fmaf(-x[i], row.slope, gradient[i] * weight[i] - (kCentered ? row.offset : 0)) * row.scale;
  });
  return true;
}

template <class Mine>
__global__ void __launch_bounds__(Mine::kVariant.resident_threads(), 1)
    backward(const __grid_constant__ Params params) {
  using T = typename Mine::Element;
  constexpr Variant kVariant = Mine::kVariant;
  constexpr Formula kFormula = kVariant.formula;
  Mine team(params);
  auto&& feed = team.start_feed();
  const Values weight = weight_of(team, params);
  const float alpha = kFormula == Formula::kDyt ? load(params.alpha, 0) : 0;
  Values grad_weight{}, grad_bias{};
  float grad_alpha = 0;

  for (int turns = team.turns(), row = team.first_row(); turns > 0; --turns, row += params.plan.row_step()) {
    Values inputs[Mine::kInputs];
    feed.take(inputs);
    Values &x = inputs[Mine::kInput], &gradient = inputs[Mine::kGradOut];
    Values grad_gate;  // still to be multiplied by what the gate multiplied
    if constexpr (kVariant.is_gated()) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) {
        const Gate gate = open_gate<T>(inputs[Mine::kGate][i], params.gate_is_silu);
        grad_gate[i] = gradient[i] * gate.slope;
        gradient[i] *= gate.value;
      }
    }
    // For when x[i] has become what the weight multiplied.
    const auto through_parameters = [&](int i) {
      grad_weight[i] = fmaf(gradient[i], x[i], grad_weight[i]);
      grad_bias[i] += gradient[i];
      if constexpr (kFormula == Formula::kGatedRmsNorm) grad_gate[i] *= x[i] * weight[i];
    };

    if constexpr (kFormula == Formula::kSwiglu) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) grad_gate[i] *= x[i];
    } else if constexpr (kFormula == Formula::kDyt) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) {
        const float input = x[i];
        x[i] = tanh_for<T>(alpha * input);
        through_parameters(i);
        gradient[i] *= weight[i] * fmaf(-x[i], x[i], 1);
        grad_alpha = fmaf(gradient[i], input, grad_alpha);
        gradient[i] *= alpha;
      }
    } else if (!through_norm<kFormula == Formula::kLayerNorm>(team, row, params, weight, x, gradient,
                                                              through_parameters)) {
      continue;
    }
    team.store(params.result, row, gradient);
    if constexpr (kVariant.is_gated()) team.store(params.grad_gate, row, grad_gate);
  }

  let_next_kernel_start();
  if (params.known_rounds != kVariant.rounds()) return;
  if constexpr (kVariant.has_bias()) {
    team.leave_partials({params.weight_partials, params.bias_partials}, {grad_weight, grad_bias});
  } else if constexpr (kFormula != Formula::kSwiglu) {
    team.leave_partials({params.weight_partials}, {grad_weight});
  }
  if constexpr (kFormula == Formula::kDyt) {
    grad_alpha = reduce_lanes(grad_alpha);
    if (lane_index() == 0) params.alpha_partials[(blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize] = grad_alpha;
  }
}

struct Backward {
  static constexpr bool kBackward = true;
  template <class Mine>
  static Kernel kernel() {
    return backward<Mine>;
  }
};

}  // namespace

cudaError_t launch_backward(const Params& planned, cudaStream_t stream) {
  Params params = planned;
  TORCHWELD_TRY(launch_rows<Backward>(params, stream));
  const RowPlan& plan = params.plan;
  return launch_column_sums({{{params.alpha_partials, plan.warps(), 1, params.grad_alpha},
                              {params.weight_partials, plan.runs, params.width, params.grad_weight},
                              {params.bias_partials, plan.runs, params.width, params.grad_bias}}},
                            stream);
}

}  // namespace torchweld::rows
