// What happens to a tile of scores between the products: the cap, the mask, dropout and the running softmax.
#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/params.h"
#include "kernels/common/fragment.cuh"

namespace torchweld::attention {

// Of the kernels' raw scores, which are q . k or, under a cap, a tanh.
__device__ __forceinline__ float score_unit(const Params& params) { return params.softcap != 0 ? params.softcap : params.scale; }

template <int kColumns>
__device__ __forceinline__ void cap_scores(const Params& params, Accumulator<kColumns>& scores) {
  if (params.softcap == 0) return;
  const float factor = params.scale * fast_reciprocal(params.softcap);
  scores.for_each([&](float& score, int, int) { score = fast_tanh(score * factor); });
}

// A bit for each of this thread's first 32 slots whose column is below `column`. Bits load into predicates seven at a
// time, where comparisons would cost two instructions for each score.
__device__ __forceinline__ uint32_t slots_before(int column) {
  const int distance = max(0, column - first_column());
  return __funnelshift_lc(~0u, 0, distance / 8 * 2 + min(distance % 8, 2));
}

// Sets to `hidden` all but the columns `visible_to(half)`, which count from `first`.
template <int kColumns, class VisibleTo>
__device__ __forceinline__ void mask_scores(Accumulator<kColumns>& scores, int first, float hidden, const VisibleTo& visible_to) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range visible = visible_to(half);
    const uint32_t slots = slots_before(visible.end - first) & ~slots_before(visible.begin - first);
#pragma unroll
    for (int slot = 0; slot < kColumns / 4; ++slot) scores(half, slot) = slots & 1u << slot ? scores(half, slot) : hidden;
  }
}

__device__ __forceinline__ uint32_t scramble(uint32_t code) {
  return dropout::scramble(code, [](uint32_t x) { return x; }, [](uint32_t x, int bits) { return x >> bits; });
}

// Queries and keys count from the start of their tensors.
__device__ __forceinline__ uint32_t dropout_code(const Params& params, int batch, int head, uint32_t query, uint32_t key) {
  const uint32_t head_index = static_cast<uint32_t>(batch) * params.sizes.q_heads + head;
  return scramble(static_cast<uint32_t>(*params.dropout_seed) + head_index * dropout::kHeadStep) +
         query * dropout::kQueryStep + key * dropout::kKeyStep;
}

__device__ __forceinline__ bool is_kept(const Params& params, uint32_t code) { return scramble(code) >= params.dropout_threshold; }

// The softmax of a thread's two rows, over tiles of keys.
struct RunningSoftmax {
  float largest[2] = {-kInfinity, -kInfinity};  // raw scores
  float sum[2] = {};                            // of this thread's columns only
  float rescale[2];                             // what the last tile did to all earlier weights

  // Rounded once, so that every use agrees on the origin of the exponentials.
  __device__ __forceinline__ float origin(int half, float log2_unit) const { return __fmul_rn(largest[half], log2_unit); }

  // Turns scores into weights.
  template <int kColumns>
  __device__ __forceinline__ void absorb(Accumulator<kColumns>& scores, float log2_unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old_origin = origin(half, log2_unit);
      float tops[2] = {largest[half], scores(half, 0)};
#pragma unroll
      for (int slot = 1; slot < kColumns / 4; ++slot) tops[slot % 2] = fmaxf(tops[slot % 2], scores(half, slot));
      largest[half] = reduce_lanes(fmaxf(tops[0], tops[1]), kQuad, Max{});
      const float new_origin = largest[half] == -kInfinity ? 0.f : origin(half, log2_unit);
      rescale[half] = fast_exp2(old_origin - new_origin);
      sum[half] *= rescale[half];
#pragma unroll
      for (int slot = 0; slot < kColumns / 4; ++slot) {
        scores(half, slot) = fast_exp2(fmaf(scores(half, slot), log2_unit, -new_origin));
        sum[half] += scores(half, slot);
      }
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void rescale_output(Accumulator<kColumns>& out) const {
    // After the first tiles, a new maximum is rare.
    if (__all_sync(kWholeWarp, rescale[0] == 1 && rescale[1] == 1)) return;
    out.for_each([&](float& value, int half, int) { value *= rescale[half]; });
  }
};

}  // namespace torchweld::attention
