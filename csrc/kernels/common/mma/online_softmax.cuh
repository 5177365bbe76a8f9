// The online softmax of a thread's two rows, or of its first, in powers of 2. The running max is updated only when a
// score exceeds it by kRescaleThreshold, so that the output seldom needs rescaling.
#pragma once

#include "kernels/common/mma/fragment.cuh"

namespace torchweld {

template <int kHalves = 2>
class LazyOnlineSoftmax {
 public:
  __device__ __forceinline__ LazyOnlineSoftmax() {
#pragma unroll
    for (float& row_max : row_max_) row_max = -kInfinity;
  }

  // Makes a sink the first logit of a row.
  __device__ __forceinline__ void start_with(int half, float log2_sink) {
    row_max_[half] = log2_sink;
    sum_[half] = log2_sink == -kInfinity ? 0.f : 1.f / kQuad;
  }

  // Turns scores, which `unit` converts to powers of 2, into probabilities. A row sees its first `visible(half)`
  // columns, which are all of them unless `is_masked`. The caller must multiply its output by `rescales`.
  template <int kKeys, class Visible>
  __device__ __forceinline__ void update(Accumulator<kKeys>& scores, float unit, bool is_masked, const Visible& visible,
                                         float (&rescales)[kHalves]) {
    constexpr float kRescaleThreshold = 6;
    if (is_masked || !(unit > 0)) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int end = visible(half) - first_column();
#pragma unroll
        for (int slot = 0; slot < scores.kSlots; ++slot)
          scores(half, slot) = column_distance(slot) < end ? scores(half, slot) * unit : -kInfinity;
      }
      unit = 1;
    }
    float tile_max[kHalves], finite_max[kHalves];
    bool has_risen = false;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float pair[] = {scores(half, 0), scores(half, 1)};
#pragma unroll
      for (int slot = 2; slot < scores.kSlots; ++slot) pair[slot % 2] = fmaxf(pair[slot % 2], scores(half, slot));
      tile_max[half] = fmaxf(pair[0], pair[1]) * unit;
      has_risen |= tile_max[half] > row_max_[half] + kRescaleThreshold;
      rescales[half] = 1;
    }
    if (__any_sync(kFullWarpMask, has_risen)) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float new_max = fmaxf(warp_reduce(tile_max[half], kQuad, Max{}), row_max_[half]);
        rescales[half] = new_max == row_max_[half] ? 1.f : fast_exp2(row_max_[half] - new_max);
        row_max_[half] = new_max;
        sum_[half] *= rescales[half];
      }
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) finite_max[half] = row_max_[half] == -kInfinity ? 0.f : row_max_[half];
    scores.for_each([&](float& score, int half, int) {
      if (half < kHalves) sum_[half] += score = fast_exp2(fmaf(score, unit, -finite_max[half]));
    });
  }

  // Gives the factor that normalizes a row's output, and calls `use_lse` with its lse in powers of 2.
  template <class UseLse>
  __device__ __forceinline__ float finalize(int half, const UseLse& use_lse) const {
    const float total = warp_reduce(sum_[half], kQuad), normalizer = total == 0 ? 0.f : fast_reciprocal(total);
    use_lse(row_max_[half] + fast_log2(total));
    return normalizer;
  }

 private:
  float row_max_[kHalves], sum_[kHalves] = {};
};

template <class... Accumulators>
__device__ __forceinline__ void rescale_rows(const float (&factors)[2], Accumulators&... sums) {
  if (__all_sync(kFullWarpMask, factors[0] == 1 && factors[1] == 1)) return;
  (sums.for_each([&](float& value, int half, int) { value *= factors[half]; }), ...);
}

}  // namespace torchweld
