// A thread's two rows of a forward tile: which queries they are, their softmax, and where their results go.
#pragma once

#include "kernels/attention/scores.cuh"

namespace torchweld::attention {

template <class T, bool kGeneral>
class QueryRows {
 public:
  // The thread's warp holds the tile's rows from `warp_row`. `work` must outlive this.
  __device__ __forceinline__ QueryRows(const ForwardParams& params, const Work& work, const ForwardItem& item,
                                       int warp_row)
      : params_(params), sequence_(work.sequence), item_(item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + row_in_warp(half), bundle = params.plan.bundle;
      const int token = bundle == 1 ? row : row / bundle;
      query_[half] = token < params.plan.schedule.tiling.tile_tokens ? item.first_query + token : sequence_.q_length;
      head_[half] = item.first_head + row - token * bundle;
      visible_[half] = Mask(params.geometry.band, sequence_).keys_of(query_[half]);
      if (kGeneral && params.dropout_seed) {
        dropout_code_[half] = dropout_code(params, sequence_.batch, head_[half], sequence_.q_first + query_[half],
                                           sequence_.k_first + first_column());
      }
    }
  }

  // Gives the weights of the keys from `first_key`, and brings `out` to their scale.
  template <int kKeys, int kValueDim>
  __device__ __forceinline__ Fragment<T, kKeys> absorb(Accumulator<kKeys>& scores, int first_key,
                                                       Accumulator<kValueDim>& out) {
    if constexpr (kGeneral) cap_scores(params_, scores);
    if (!item_.unmasked.covers(first_key, kKeys)) {
      mask_scores(scores, first_key, [&](int half) { return visible_[half]; });
    }
    const bool must_search = first_key == item_.first_key || params_.row_maxima;
    auto weights = softmax_.absorb<T>(scores, unit() * kLog2e, must_search, out);
    if (kGeneral && params_.dropout_seed) {
#pragma unroll
      for (int index = 0; index < kKeys / 4; ++index) {
        const uint32_t code = dropout_code_[index % 2] + first_key * dropout::kKeyStep +
                              column_distance(index / 2 * 2) * dropout::kKeyStep;
        weights.pairs[index] &= ~dropped_bits(params_, code, code + dropout::kKeyStep);
      }
    }
    return weights;
  }

  template <int kValueDim>
  __device__ __forceinline__ void write(const Accumulator<kValueDim>& out) const {
    const Geometry& geometry = params_.geometry;
    const bool is_split = params_.plan.splits > 1;
    const int batch = item_.split * geometry.batch + sequence_.batch;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = query_[half] < sequence_.q_length;
      const int token = sequence_.q_first + query_[half] * geometry.dilation;
      float origin = softmax_.origin(half, unit() * kLog2e), sum = reduce_lanes(softmax_.sum[half], kQuad);
      float factor = kGeneral ? 1 / (1 - params_.dropout_p) : 1.f;
      if (params_.sink && exists && item_.split == 0 && !sequence_.is_spare()) {
        const float sink = params_.sink[head_[half]] * kLog2e, top = fmaxf(origin, sink);
        const float shrink = origin == -kInfinity ? 0.f : fast_exp2(origin - top);
        sum = sum * shrink + (sink == -kInfinity ? 0.f : fast_exp2(sink - top));
        factor *= shrink;
        origin = top;
      }

      uint4* row = piece_at(is_split ? params_.plan.partial_out : params_.out, batch, token, head_[half]);
      write_row<T>(out, half, sum == 0 ? 0.f : factor * fast_reciprocal(sum), [&](int column, const uint4& piece) {
        if (exists && column < params_.sizes.value_dim) row[column / 8] = piece;
      });
      if (exists && lane_index() % kQuad == 0) {
        const int64_t index = (int64_t{batch} * params_.sizes.q_heads + head_[half]) * geometry.q_tokens + token;
        (is_split ? params_.plan.partial_lse : params_.lse)[index] = (origin + __log2f(sum)) * kLn2;
        if (params_.row_maxima) params_.row_maxima[index] = softmax_.largest[half] * unit();
      }
    }
  }

 private:
  __device__ __forceinline__ float unit() const { return kGeneral ? score_unit(params_) : params_.scale; }

  const ForwardParams& params_;
  const Sequence& sequence_;
  const ForwardItem& item_;
  int query_[2], head_[2];
  Range visible_[2];
  uint32_t dropout_code_[2];
  RunningSoftmax softmax_;
};

}  // namespace torchweld::attention
