// Backward of rms_norm, layer_norm, dyt and swiglu.
//
// Tiling:  as in forward.cu, with 512 threads a multiprocessor. A thread also keeps its columns' parameter gradients.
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
__device__ __forceinline__ bool through_norm(Team& team, int row, float eps, const Values& weight, Values& x,
                                             Values& gradient, const OnColumn& on_column) {
  if (kCentered && !center(team, row, x)) return false;
  Floats<kCentered ? 4 : 2> means{dot(x, x)};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) means[1] = fmaf(gradient[i] * x[i], weight[i], means[1]);
  if constexpr (kCentered) means[2] = sum_of(x), means[3] = dot(gradient, weight);
  if (!team.average(row, kCentered, means)) return false;
  float mean = 0, offset = 0;
  if constexpr (kCentered) mean = means[2], offset = means[3];
  // With eps = 0, the zeros of a row past the last would put NaN into the weight's gradient.
  const float scale = team.exists(row) ? inverse_deviation(means[0], mean, eps) : 0;
  const float slope = (means[1] - mean * offset) * scale;
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    x[i] = (x[i] - mean) * scale;
    on_column(i);
    gradient[i] = fmaf(-x[i], slope, gradient[i] * weight[i] - offset) * scale;
  }
  return true;
}

template <class T, Formula kFormula, bool kAligned>
__global__ void __launch_bounds__(Team<T, kFormula, true, kAligned>::kVariant.resident_threads(), 1)
    backward(const __grid_constant__ Params params) {
  using Mine = Team<T, kFormula, true, kAligned>;
  constexpr Variant kVariant = Mine::kVariant;
  Mine team(params);
  auto feed = team.start_feed();
  const Values weight = team.weight();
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
    } else if (!through_norm<kFormula == Formula::kLayerNorm>(team, row, params.eps, weight, x, gradient,
                                                              through_parameters)) {
      continue;
    }
    team.store(params.result, row, gradient);
    if constexpr (kVariant.is_gated()) team.store(params.grad_gate, row, grad_gate);
  }

  if constexpr (kFormula != Formula::kSwiglu) team.leave_partials(params.weight_partials, grad_weight);
  if constexpr (kVariant.has_bias()) team.leave_partials(params.bias_partials, grad_bias);
  if constexpr (kFormula == Formula::kDyt) {
    grad_alpha = reduce_lanes(grad_alpha);
    if (lane_index() == 0) params.alpha_partials[(blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize] = grad_alpha;
  }
}

struct Backward {
  static constexpr bool kBackward = true;
  template <class T, Formula kFormula, bool kAligned>
  static Kernel kernel() {
    return backward<T, kFormula, kAligned>;
  }
};

}  // namespace

cudaError_t launch_backward(const Params& planned, cudaStream_t stream) {
  Params params = planned;
  TORCHWELD_TRY(launch_rows<Backward>(params, stream));
  const Plan& plan = params.plan;
  return launch_column_sums({{{params.alpha_partials, plan.warps(), 1, params.grad_alpha},
                              {params.weight_partials, plan.runs, params.width, params.grad_weight},
                              {params.bias_partials, plan.runs, params.width, params.grad_bias}}},
                            stream);
}

}  // namespace torchweld::rows
