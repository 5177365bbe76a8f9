// Both directions of attention_residual, each with one read of every value.
//
// Tiling:  a thread keeps 16 columns, and a team of up to a block takes one token at a time. The token's values pass by
//          under a running softmax. Backward needs no second pass, since the softmax's correction is grad_out . out.
//          Each block leaves one row of partial sums for each parameter, and a second kernel adds those in order.
// Memory:  96 KB a multiprocessor of rows on their way in, and 32 bytes for each warp that helps to add up a row.
#include "kernels/attention_residual/params.h"
#include "kernels/common/column_sums.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/row_team.cuh"

namespace torchweld::attention_residual {
namespace {

template <class T, bool kBackward, Alignment kAlignment>
class Team : public RowTeam<T, kAlignment, kBackward ? 1 : 2> {
  static constexpr int kRingBytesPerThread = kRingBytes / resident_threads(kBackward, kAlignment);

 public:
  __device__ __forceinline__ explicit Team(const Params& params)
      : Team::RowTeam(params.plan, params.tokens, params.width, kRingBytesPerThread), params_(params) {}

  __device__ __forceinline__ auto start_feed() const {
    const auto cursor = [this, token = this->first_row(), index = 0]() mutable {
      const Matrix& input = params_.inputs[index];
      const Source<T> source{static_cast<const T*>(input.data) + token * input.stride + this->first_column(),
                             this->exists(token), is_near_end(token, params_.tokens)};
      if (++index == params_.input_count) index = 0, token += params_.plan.row_step();
      return std::array{source};
    };
    constexpr int kDepth = kRingBytesPerThread / staged_bytes(sizeof(T), kAlignment);
    return this->template feed<1, kDepth>(this->turns() * params_.input_count, cursor);
  }

  __device__ __forceinline__ float2* statistics_of(int token) const {
    return params_.statistics + int64_t{token} * (1 + params_.depth);
  }

 private:
  const Params& params_;
};

template <class Feed>
__device__ __forceinline__ RowValues take_one(Feed& feed) {
  RowValues rows[1];
  feed.take(rows);
  return rows[0];
}

__device__ __forceinline__ float weight_of(float score, float largest) { return fast_exp2((score - largest) * kLog2e); }

template <class T, Alignment kAlignment>
__global__ void __launch_bounds__(resident_threads(false, kAlignment), 1)
    forward(const __grid_constant__ Params params) {
  Team<T, false, kAlignment> team(params);
  auto feed = team.start_feed();
  const RowValues probe = times(team.parameter(params.query), team.parameter(params.norm_weight));

  for (int turns = team.turns(), token = team.first_row(); turns > 0; --turns, token += params.plan.row_step()) {
    const bool records = team.is_leader() && team.exists(token);
    float2* statistics = team.statistics_of(token);
    RowValues mixed{};
    float largest = -kInfinity, total = 0;
    for (int layer = 0; layer < params.depth; ++layer) {
      const RowValues value = take_one(feed);
      const Floats<2> sums = team.add_row(Floats<2>{dot(value, value), dot(value, probe)});
      const float scale = rsqrtf(fmaf(sums[0], params.share_of_column, params.eps)), score = sums[1] * scale;
      if (records) statistics[1 + layer] = {score, scale};
      const float new_largest = fmaxf(largest, score);
      const float fading = weight_of(largest, new_largest), weight = weight_of(score, new_largest);
      largest = new_largest;
      total = fmaf(total, fading, weight);
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) mixed[i] = fmaf(mixed[i], fading, weight * value[i]);
    }
    const float share = __frcp_rn(total);
    if (records) statistics[0] = {largest, share};
#pragma unroll
    for (float& value : mixed.values) value *= share;
    team.store(params.results[0], token, mixed);
  }
}

template <class T, Alignment kAlignment>
__global__ void __launch_bounds__(resident_threads(true, kAlignment), 1)
    backward(const __grid_constant__ Params params) {
  Team<T, true, kAlignment> team(params);
  auto feed = team.start_feed();
  const RowValues probe = times(team.parameter(params.query), team.parameter(params.norm_weight));
  RowValues grad_probe{};

  for (int turns = team.turns(), token = team.first_row(); turns > 0; --turns, token += params.plan.row_step()) {
    const auto statistic = [&](int index) {
      return team.exists(token) && index <= params.depth ? __ldg(team.statistics_of(token) + index) : float2{};
    };
    const auto [largest, share] = statistic(0);
    float2 upcoming = statistic(1);
    const RowValues gradient = take_one(feed);
    const float correction = team.add_row(Floats<1>{dot(gradient, take_one(feed))})[0];
    // `out` was rounded, and so is the correction. The values' gradients can bear that; the probe's, which is all such
    // differences, is mended once the exact one is known.
    float excess = 0;
    RowValues along_correction{};
    for (int layer = 0; layer < params.depth; ++layer) {
      const auto [score, scale] = upcoming;
      upcoming = statistic(2 + layer);
      RowValues value = take_one(feed);
      const float weight = weight_of(score, largest) * share;
      const float grad_score = weight * (team.add_row(Floats<1>{dot(gradient, value)})[0] - correction);
      const float along_probe = grad_score * scale;
      excess += grad_score;
      const float along_value = -along_probe * score * scale * params.share_of_column;
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) {
        grad_probe[i] = fmaf(along_probe, value[i], grad_probe[i]);
        along_correction[i] = fmaf(weight * scale, value[i], along_correction[i]);
        value[i] = fmaf(weight, gradient[i], fmaf(along_probe, probe[i], along_value * value[i]));
      }
      team.store(params.results[layer], token, value);
    }
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) grad_probe[i] = fmaf(-excess, along_correction[i], grad_probe[i]);
  }
  let_next_kernel_start();
  team.leave_partials(
      {params.query_partials, params.norm_weight_partials},
      {times(grad_probe, team.parameter(params.norm_weight)), times(grad_probe, team.parameter(params.query))});
}

Grid grid_for(const Params& params, bool backward) {
  const RowPlan& plan = params.plan;
  return {plan.runs, plan.threads(), plan.shared_bytes(kRingBytes / resident_threads(backward, params.alignment))};
}

}  // namespace

cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    return with_alignment(params.alignment, [&]<Alignment kAlignment>() {
      return launch(forward<T, kAlignment>, grid_for(params, false), stream, params);
    });
  });
}

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  TORCHWELD_TRY(with_type(params.dtype, [&]<class T>() {
    return with_alignment(params.alignment, [&]<Alignment kAlignment>() {
      return launch(backward<T, kAlignment>, grid_for(params, true), stream, params);
    });
  }));
  return launch_column_sums({{{params.query_partials, params.plan.runs, params.width, params.grad_query},
                              {params.norm_weight_partials, params.plan.runs, params.width, params.grad_norm_weight}}},
                            stream);
}

}  // namespace torchweld::attention_residual
