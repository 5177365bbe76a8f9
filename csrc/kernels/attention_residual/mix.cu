// Both directions of attention_residual, each with one read of every value.
//
// Tiling:  a thread keeps up to 26 columns. A team of up to a block takes one token at a time, and a lone thread
//          several. A token's values pass by under a running softmax. Backward needs no second pass, since the
//          softmax's correction is grad_out . out. Each block leaves one row of partial sums for each parameter, and a
//          second kernel adds those in order.
// Memory:  96 KB a multiprocessor of rows on their way, and 512 bytes for each team that spans warps.
#include "kernels/attention_residual/params.h"
#include "kernels/common/column_sums.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/row_team.cuh"

namespace torchweld::attention_residual {
namespace {

template <class T, bool kBackward, int kColumns, bool kStaged>
class Team : public RowTeam<T, kColumns, kStaged, batch_for(kColumns), kBackward ? 1 : 2> {
  static constexpr Dealing kDealing{kColumns, kStaged, batch_for(kColumns)};
  static constexpr int kRingBytesPerThread = ring_bytes_per_thread(kBackward, kDealing, sizeof(T));
  static constexpr int kDepth = std::min(kRingBytesPerThread / kDealing.ring_bytes(sizeof(T)) - kStaged, 8);

 public:
  static constexpr int kResidentThreads = resident_threads(kBackward, kDealing, sizeof(T));

  __device__ __forceinline__ explicit Team(const Params& params)
      : Team::RowTeam(params.plan, params.tokens, params.width, kRingBytesPerThread, kStaged), params_(params) {}

  __device__ __forceinline__ auto start_feed() const {
    const auto cursor = [this, token = this->first_fed_row(), index = 0]() mutable {
      const Matrix& input = params_.inputs[index];
      const char* start = this->start_in(input.data) + static_cast<uint32_t>(token) * input.stride;
      const Source source{pinned(start), params_.tokens - token};
      if (++index == params_.input_count) index = 0, token += params_.plan.row_step;
      return std::array{source};
    };
    return this->template feed<1, kDepth>(this->turns() * params_.input_count, cursor);
  }

  template <class Feed>
  __device__ __forceinline__ static Floats<kColumns> take(Feed& feed, int in_batch) {
    Floats<kColumns> rows[1];
    feed.take(rows, in_batch);
    return rows[0];
  }

 private:
  const Params& params_;
};

// The softmax's origin moves only for a score that is so far above it.
constexpr float kHeadroom = 8;

__device__ __forceinline__ float weight_of(float score, float origin) { return fast_exp2((score - origin) * kLog2e); }

// A value's score and reciprocal RMS, from its squares and its products with the probe. The product is not fused with
// what follows, so that both directions get the same bits.
__device__ __forceinline__ float2 statistic_of(const Params& params, const Floats<2>& sums) {
  const float scale = rsqrtf(fmaf(sums[0], params.share_of_column, params.eps));
  return {__fmul_rn(sums[1], scale), scale};
}

template <int kColumns>
struct RunningMix {
  Floats<kColumns> mixed{};
  float origin = -kInfinity, total = 0;

  __device__ __forceinline__ void add(const Floats<kColumns>& value, float score) {
    if (score > origin + kHeadroom) {
      const float fading = weight_of(origin, score);
      origin = score;
      total *= fading;
#pragma unroll
      for (float& element : mixed.values) element *= fading;
    }
    const float weight = weight_of(score, origin);
    total += weight;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) mixed[i] = fmaf(weight, value[i], mixed[i]);
  }
};

template <class T, int kColumns, bool kStaged>
__global__ void __launch_bounds__((Team<T, false, kColumns, kStaged>::kResidentThreads), 1)
    forward(const __grid_constant__ Params params) {
  constexpr int kBatch = batch_for(kColumns);
  Team<T, false, kColumns, kStaged> team(params);
  auto feed = team.start_feed();
  const Floats<kColumns> probe = times(team.parameter(params.query), team.parameter(params.norm_weight));

  for (int turns = team.turns(), token = team.first_row(); turns > 0; --turns, token += params.plan.row_step) {
    const bool records = pinned(team.is_leader() && team.exists(token));
    float2* statistics = pinned(params.statistics + token);
    RunningMix<kColumns> mixes[kBatch];
    for (int layer = 0; layer < params.depth; ++layer) {
#pragma unroll
      for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
        const Floats<kColumns> value = team.take(feed, in_batch);
        const float2 statistic = statistic_of(params, team.add_row(Floats<2>{dot(value, value), dot(value, probe)}));
        statistics += params.tokens;
        if (kBatch == 1 && records) *statistics = statistic;
        mixes[in_batch].add(value, statistic.x);
      }
    }
#pragma unroll
    for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      auto& [mixed, origin, total] = mixes[in_batch];
      const int own = token + in_batch * kWarpSize;
      const float share = __frcp_rn(total);
      if (records && team.exists(own)) params.statistics[own] = {origin, share};
#pragma unroll
      for (float& value : mixed.values) value *= share;
      team.store(params.results[0], token, mixed, in_batch);
    }
  }
}

// `out` was rounded, and so is the correction. The values' gradients can bear that; the probe's, which is all such
// differences, is mended by the excess once that is known.
template <int kColumns>
struct TokenGradient {
  Floats<kColumns> upstream, along_correction{};
  float2 softmax;  // its origin and reciprocal sum
  float correction, excess = 0;
};

template <class T, int kColumns, bool kStaged>
__global__ void __launch_bounds__((Team<T, true, kColumns, kStaged>::kResidentThreads), 1)
    backward(const __grid_constant__ Params params) {
  constexpr int kBatch = batch_for(kColumns);
  Team<T, true, kColumns, kStaged> team(params);
  auto feed = team.start_feed();
  const Floats<kColumns> probe = times(team.parameter(params.query), team.parameter(params.norm_weight));
  Floats<kColumns> grad_probe{};

  for (int turns = team.turns(), token = team.first_row(); turns > 0; --turns, token += params.plan.row_step) {
    const float2* statistics = params.statistics + token;
    const auto next_statistic = [&](bool exists) {
      statistics += params.tokens;
      return kBatch == 1 && exists && team.exists(token) ? __ldg(statistics) : float2{};
    };
    TokenGradient<kColumns> batch[kBatch];
#pragma unroll
    for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      const int own = token + in_batch * kWarpSize;
      batch[in_batch].softmax = team.exists(own) ? __ldg(params.statistics + own) : float2{};
    }
    float2 upcoming = next_statistic(true);
#pragma unroll
    for (int in_batch = 0; in_batch < kBatch; ++in_batch) batch[in_batch].upstream = team.take(feed, in_batch);
#pragma unroll
    for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
      const Floats<1> along_out{dot(batch[in_batch].upstream, team.take(feed, in_batch))};
      batch[in_batch].correction = team.add_row(along_out)[0];
    }
    for (int layer = 0; layer < params.depth; ++layer) {
      float2 statistic = upcoming;
      upcoming = next_statistic(layer + 1 < params.depth);
#pragma unroll
      for (int in_batch = 0; in_batch < kBatch; ++in_batch) {
        auto& [gradient, along_correction, softmax, correction, excess] = batch[in_batch];
        Floats<kColumns> value = team.take(feed, in_batch);
        if constexpr (kBatch > 1) {
          // With eps = 0, the zeros of a token past the last would put NaN into the probe's gradient.
          const float squares = team.exists(token + in_batch * kWarpSize) ? dot(value, value) : 1;
          statistic = statistic_of(params, {squares, dot(value, probe)});
        }
        const auto [score, scale] = statistic;
        const float weight = weight_of(score, softmax.x) * softmax.y;
        const float grad_score = weight * (team.add_row(Floats<1>{dot(gradient, value)})[0] - correction);
        const float along_probe = grad_score * scale;
        excess += grad_score;
        const float along_value = -along_probe * score * scale * params.share_of_column;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          grad_probe[i] = fmaf(along_probe, value[i], grad_probe[i]);
          along_correction[i] = fmaf(weight * scale, value[i], along_correction[i]);
          value[i] = fmaf(weight, gradient[i], fmaf(along_probe, probe[i], along_value * value[i]));
        }
        team.store(params.results[layer], token, value, in_batch);
      }
    }
#pragma unroll
    for (const auto& of_token : batch) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        grad_probe[i] = fmaf(-of_token.excess, of_token.along_correction[i], grad_probe[i]);
    }
  }
  let_next_kernel_start();
  team.leave_partials(
      {params.query_partials, params.norm_weight_partials},
      {times(grad_probe, team.parameter(params.norm_weight)), times(grad_probe, team.parameter(params.query))});
}

template <bool kBackward>
cudaError_t launch_mix(const Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    const RowPlan& plan = params.plan;
    const Grid grid{plan.runs, plan.threads(),
                    plan.shared_bytes(ring_bytes_per_thread(kBackward, plan.dealing, sizeof(T)))};
    const auto launch_with = [&]<int kColumns, bool kStaged>() {
      return launch(kBackward ? backward<T, kColumns, kStaged> : forward<T, kColumns, kStaged>, grid, stream, params);
    };
    const auto launch_staged = [&]<int... kCounts>() {
      cudaError_t status = cudaErrorInvalidValue;
      ((plan.dealing.columns == kCounts ? status = launch_with.template operator()<kCounts, true>() : status), ...);
      return status;
    };
    if constexpr (sizeof(T) == 2) {
      if (plan.dealing.columns == kLightColumns || plan.dealing.columns == kHeavyColumns)
        return launch_staged.template operator()<kLightColumns, kHeavyColumns>();
      if (plan.dealing.columns == more_columns(false))
        return launch_with.template operator()<more_columns(false), false>();
    }
    if (!plan.dealing.is_staged) return launch_with.template operator()<usual_columns(false), false>();
    return launch_staged
        .template operator()<1, 2, 3, 4, 5, kShortRow, kNarrowRow, usual_columns(true), more_columns(true)>();
  });
}

}  // namespace

cudaError_t launch_forward(const Params& params, cudaStream_t stream) { return launch_mix<false>(params, stream); }

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  TORCHWELD_TRY(launch_mix<true>(params, stream));
  return launch_column_sums({{{params.query_partials, params.plan.runs, params.width, params.grad_query},
                              {params.norm_weight_partials, params.plan.runs, params.width, params.grad_norm_weight}}},
                            stream);
}

}  // namespace torchweld::attention_residual
