// What happens to a tile of scores between the products: the cap, the mask, dropout and the running softmax.
#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/params.h"
#include "kernels/common/fragment.cuh"

namespace torchweld::attention {

// Of the kernels' raw scores, which are q . k or, under a cap, a tanh.
__device__ __forceinline__ float score_unit(const Params& params, float scale) {
  return params.softcap != 0 ? params.softcap : scale;
}

template <int kColumns>
__device__ __forceinline__ void cap_scores(const Params& params, float scale, Accumulator<kColumns>& scores) {
  if (params.softcap == 0) return;
  const float factor = scale * fast_reciprocal(params.softcap);
  scores.for_each([&](float& score, int, int) { score = fast_tanh(score * factor); });
}

// A bit for each of this thread's first 32 slots whose column is below `column`. Bits load into predicates seven at a
// time, where comparisons would cost two instructions for each score.
__device__ __forceinline__ uint32_t slots_before(int column) {
  const int distance = max(0, column - first_column());
  return __funnelshift_lc(~0u, 0, distance / 8 * 2 + min(distance % 8, 2));
}

// Sets to -inf all but the columns `visible_to(half)`, which count from `first`.
template <int kColumns, class VisibleTo>
__device__ __forceinline__ void mask_scores(Accumulator<kColumns>& scores, int first, const VisibleTo& visible_to) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Range visible = visible_to(half);
    const uint32_t slots = slots_before(visible.end - first) & ~slots_before(visible.begin - first);
#pragma unroll
    for (int slot = 0; slot < kColumns / 4; ++slot)
      scores(half, slot) = slots & 1u << slot ? scores(half, slot) : -kInfinity;
  }
}

__device__ __forceinline__ uint32_t scramble(uint32_t code) {
  return dropout::scramble(code, [](uint32_t x) { return x; }, [](uint32_t x, int bits) { return x >> bits; });
}

// Queries and keys count from the start of their tensors.
__device__ __forceinline__ uint32_t dropout_code(const Params& params, int batch, int head, uint32_t query,
                                                 uint32_t key) {
  const uint32_t head_index = static_cast<uint32_t>(batch) * params.sizes.q_heads + head;
  return scramble(static_cast<uint32_t>(*params.dropout_seed) + head_index * dropout::kHeadStep) +
         query * dropout::kQueryStep + key * dropout::kKeyStep;
}

__device__ __forceinline__ bool is_kept(const Params& params, uint32_t code) {
  return scramble(code) >= params.dropout_threshold;
}

// All ones in each half of a pair of 16-bit weights that is to be dropped.
__device__ __forceinline__ uint32_t dropped_bits(const Params& params, uint32_t low_code, uint32_t high_code) {
  return (is_kept(params, low_code) ? 0 : 0xffff) | (is_kept(params, high_code) ? 0 : 0xffff0000);
}

// The softmax of a thread's two rows, over tiles of keys. Weights are taken relative to an origin that need only be
// near the largest score, so most tiles neither search for their maximum nor rescale what came before.
template <class T>
struct RunningSoftmax {
  static constexpr bool kFloat8 = std::is_same_v<T, Float8Pair>;
  template <int kKeys>
  using Weights = Fragment<T, kKeys / kNumbersInElement<T>>;

  float largest[2] = {-kInfinity, -kInfinity};  // of the raw scores that were searched
  float sum[2] = {};                            // of this thread's columns only

  // Rounded once, so that every use agrees on it. In FP8 the largest weight is 64, which keeps small ones from
  // vanishing.
  __device__ __forceinline__ float origin(int half, float log2_unit) const {
    const float at_largest = __fmul_rn(largest[half], log2_unit);
    return kFloat8 ? at_largest - 6 : at_largest;
  }

  // Gives a tile's weights, after moving the origin if `must_search` or if they would be too large.
  template <int kKeys, int kValueDim, class Await>
  __device__ __forceinline__ Weights<kKeys> absorb(const Accumulator<kKeys>& scores, float log2_unit, bool must_search,
                                                   Accumulator<kValueDim>& out, const Await& await_out) {
    Weights<kKeys> weights;
    float tile_sums[2];
    const auto weigh = [&](float first_origin, float second_origin) {
      tile_sums[0] = tile_sums[1] = 0;
      weights = make_fragment<T, Weights<kKeys>::kDepth>([&](int half, int slot) {
        const float weight = fast_exp2(fmaf(scores(half, slot), log2_unit, half == 0 ? -first_origin : -second_origin));
        tile_sums[half] += weight;
        return weight;
      });
    };
    if (!must_search) {
      // A row that has seen nothing yet has its origin at -inf, and fails this test too.
      weigh(origin(0, log2_unit), origin(1, log2_unit));
      must_search = !__all_sync(kWholeWarp, are_in_range(weights, tile_sums[0] + tile_sums[1]));
    }
    await_out();
    if (must_search) {
      const float first_origin = move_origin(scores, 0, log2_unit, out);
      weigh(first_origin, move_origin(scores, 1, log2_unit, out));
    }
    sum[0] += tile_sums[0];
    sum[1] += tile_sums[1];
    return weights;
  }

 private:
  template <int kDepth>
  __device__ __forceinline__ static bool are_in_range(const Fragment<T, kDepth>& weights, float sum) {
    constexpr float kLargestSum = 256;  // far above a thread's sum of weights up to 1, and far below float16's limit
    if constexpr (!kFloat8) return sum < kLargestSum;
    uint32_t carries = 0;  // 448 is 0x7e, and NaN 0x7f
#pragma unroll
    for (int index = 0; index < kDepth / 4; ++index) carries |= weights.pairs[index] + 0x02020202;
    return (carries & 0x80808080) == 0;
  }

  template <int kKeys, int kValueDim>
  __device__ __forceinline__ float move_origin(const Accumulator<kKeys>& scores, int half, float log2_unit,
                                               Accumulator<kValueDim>& out) {
    const float old_origin = origin(half, log2_unit);
    float tops[2] = {largest[half], scores(half, 0)};
#pragma unroll
    for (int slot = 1; slot < kKeys / 4; ++slot) tops[slot % 2] = fmaxf(tops[slot % 2], scores(half, slot));
    largest[half] = reduce_lanes(fmaxf(tops[0], tops[1]), kQuad, Max{});
    const float new_origin = largest[half] == -kInfinity ? 0.f : origin(half, log2_unit);
    const float rescale = fast_exp2(old_origin - new_origin);
    sum[half] *= rescale;
#pragma unroll
    for (int slot = 0; slot < kValueDim / 4; ++slot) out(half, slot) *= rescale;
    return new_origin;
  }
};

}  // namespace torchweld::attention
