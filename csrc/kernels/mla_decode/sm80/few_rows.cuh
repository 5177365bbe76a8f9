// Tiling:  a block takes 16 or 32 rows.
// Roles:   four warps share 16 rows, and compute S by split-K. Each holds a quarter of the queries' features in
//          registers, and a quarter of the output's columns. They add their partial scores through shared memory, and
//          each computes the whole softmax.
// Memory:  2 KB of scores for each warp, and the KV stages.
#pragma once

#include "kernels/mla_decode/sm80/kv_pipeline.cuh"

namespace torchweld::mla_decode {

__device__ __forceinline__ float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <class T, int kHeadDimV, int kRows>
struct FewRows {
  static constexpr int kWarps = kRows / 16 * kSplitKWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kDepth = (kHeadDimV + 64) / kSplitKWarps, kColumns = kHeadDimV / kSplitKWarps;
  static constexpr int kStages = kMaxStages;
  using Stage = Tile<kStageKeys, kHeadDimV + 64>;

  struct alignas(Stage) SharedStorage {
    float4 scores[kWarps][kStageKeys / 8][kWarpSize];
    WorkRange range;
  };

  __device__ __forceinline__ static void compute(const Params& params, const Block& block, const Split& split,
                                                 SharedStorage& smem, KvPipeline<Stage, kThreads>& pipeline) {
    const int warp_row = warp_index() / kSplitKWarps * 16;
    const Fragment<T, kDepth> queries[] = {load_queries<T, kDepth>(params, block, split, warp_row, warp_row + 8)};
    SplitSoftmax softmax;
    Accumulator<kColumns> out{};
    float factors[2];
    pipeline.for_each_stage([&](int token, const Stage& stage) {
      Accumulator<kStageKeys> scores{};
#pragma unroll
      for (int index = 0; index < kDepth / 16 * 2; ++index)
        add_scores(queries, stage, index % 2 * 16, index / 2, [&](int) { return scores.values + index % 2 * 8; });
      add_up(smem, scores);
      softmax.update(params, block, split, warp_row, token, scores, factors);
      rescale_rows(factors, out);
      const auto& values = reinterpret_cast<const Tile<kStageKeys, kColumns>*>(&stage)[split_k_index()];
      warp_gemm<T>(out, to_fragment<T>(scores), columns_from(values));
    });
    softmax.finalize(block, split, warp_row, split_k_index() == 0, factors);
    block.write_out<T>(split, warp_row, split_k_index() * kColumns, out, factors);
  }

 private:
  // Every warp adds in the same order, and so gets the same bits.
  __device__ __forceinline__ static void add_up(SharedStorage& smem, Accumulator<kStageKeys>& scores) {
    float4 fours[kStageKeys / 8];
    memcpy(fours, scores.values, sizeof(fours));
#pragma unroll
    for (int four = 0; four < kStageKeys / 8; ++four) smem.scores[warp_index()][four][lane_index()] = fours[four];
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp_index() / kSplitKWarps), "n"(kSplitKWarps * kWarpSize) : "memory");
#pragma unroll
    for (int index = 0; index < kSplitKWarps * kStageKeys / 8; ++index) {
      const int other = index % kSplitKWarps, four = index / kSplitKWarps;
      const float4 part = smem.scores[warp_index() - split_k_index() + other][four][lane_index()];
      fours[four] = other == 0 ? part : plus(fours[four], part);
    }
    memcpy(scores.values, fours, sizeof(fours));
  }
};

}  // namespace torchweld::mla_decode
