// Where backward's results go: the float32 sums for q, and the rows of the 16-bit gradients.
#pragma once

#include "kernels/attention/scores.cuh"

namespace torchweld::attention {

// Eight warps share a tile of q's gradient. Warp w has rows from 16 * (w % 4), and half w / 4 of the columns.
constexpr int kGradQWarps = 8;

constexpr int kHalfThreads = kGradQWarps / 2 * kWarpSize;

// Half the columns of the sums, as registers hold them, so that every access is whole and coalesced.
template <int kVectors>
struct HalfSums {
  float4 vectors[kVectors][kHalfThreads];
};

template <int kColumns>
__device__ __forceinline__ HalfSums<kColumns / 8>& half_sums(const BackwardPlan& plan, uint32_t record, int half) {
  return reinterpret_cast<HalfSums<kColumns / 8>*>(plan.grad_q_sums)[2 * record + half];
}

// Writes a row that holds the features from `first_feature` of q's or k's gradient. The whole warp must call.
template <class T, int kColumns>
__device__ __forceinline__ void write_split_row(const Sizes& sizes, const SplitTensor& tensor, const Accumulator<kColumns>& gradient,
                                                int half, float factor, bool exists, int batch, int token, int head, int first_feature = 0) {
  uint4* main = piece_at(tensor.main, batch, token, head);
  uint4* rope = piece_at(tensor.rope, batch, token, head, -sizes.main_dim);
  write_row<T>(gradient, half, factor, [&](int column, const uint4& piece) {
    const int feature = first_feature + column;
    if (exists && feature < sizes.key_dim) (feature < sizes.main_dim ? main : rope)[feature / 8] = piece;
  });
}

}  // namespace torchweld::attention
