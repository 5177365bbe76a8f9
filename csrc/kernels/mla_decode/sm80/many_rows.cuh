// Tiling:  a block takes 64 rows. Reads of shared memory set the speed, so each read serves as many rows as possible.
// Roles:   four warps share 32 rows, and compute S by split-K with a quarter of the features each. Each warp then adds
//          up the scores of 8 rows and computes their softmax. Last, it computes an eighth of the columns of P V for
//          all 64 rows.
// Memory:  3 KB of scores for each warp, and the KV stages. P overwrites its keys' last 64 features.
#pragma once

#include "kernels/mla_decode/sm80/kv_pipeline.cuh"

namespace torchweld::mla_decode {

template <class T, int kHeadDimV>
struct ManyRows {
  static constexpr int kRows = 64, kWarps = 8, kThreads = kWarps * kWarpSize;
  static constexpr int kDepth = (kHeadDimV + 64) / kSplitKWarps, kColumns = kHeadDimV / kWarps;
  static constexpr int kStages = 4;  // at most; a fifth is slower
  using Stage = Tile<kStageKeys, kHeadDimV + 64>;
  using Probs = Tile<kRows, kStageKeys, kStageKeys>;

  struct alignas(Stage) SharedStorage {
    float2 scores[kWarps][kSplitKWarps - 1][kStageKeys / 8][kWarpSize];
    float factors[kRows];
    WorkRange range;
  };

  __device__ __forceinline__ static void compute(const Params& params, const Block& block, const Split& split,
                                                 SharedStorage& smem, KvPipeline<Stage, kThreads>& pipeline) {
    // Group g of a warp's queries is the 8 rows of warp `warp_index() ^ g`, so that its own are always the first.
    const int own_rows = 8 * warp_index();
    const Fragment<T, kDepth> queries[] = {load_queries<T, kDepth>(params, block, split, own_rows, own_rows ^ 8),
                                           load_queries<T, kDepth>(params, block, split, own_rows ^ 16, own_rows ^ 24)};
    SplitSoftmax<1> softmax;
    Accumulator<kColumns> out[kRows / 16] = {};
    float factor[1];
    const auto factors_of = [&](int row_block, float(&factors)[2]) {
      for (int half = 0; half < 2; ++half) factors[half] = smem.factors[16 * row_block + row_in_warp(half)];
    };
    const auto probs_in = [](Stage& stage) -> Probs& {
      return reinterpret_cast<Probs&>(stage.atom(Stage::kAtoms - 1));
    };
    const auto compute_probs = [&](int token, Stage& stage, const auto& await_next) {
      Accumulator<kStageKeys> scores = own_scores(smem, queries, stage);
      softmax.update(params, block, split, own_rows, token, scores, factor);
#pragma unroll
      for (int slot = 0; slot < scores.kSlots; slot += 2) {
        const uint32_t offset = Probs::moved(Probs::offset(own_rows + row_in_warp(0), 0), 0, 4 * slot);
        reinterpret_cast<uint32_t*>(probs_in(stage).vectors)[offset / 4 + lane_index() % kQuad] =
            pack_pair<T>(scores(0, slot), scores(0, slot + 1));
      }
      if (lane_index() % kQuad == 0) smem.factors[own_rows + row_in_warp(0)] = factor[0];
      await_next();
      if (__syncthreads_or(factor[0] != 1)) {
#pragma unroll
        for (int row_block = 0; row_block < kRows / 16; ++row_block) {
          float factors[2];
          factors_of(row_block, factors);
          rescale_rows(factors, out[row_block]);
        }
      }
    };
    pipeline.for_each_stage(compute_probs, [&](Stage& stage) { add_values(out, probs_in(stage), stage); });
    softmax.finalize(block, split, own_rows, true, factor);
    __syncthreads();
    if (lane_index() % kQuad == 0) smem.factors[own_rows + row_in_warp(0)] = factor[0];
    __syncthreads();
#pragma unroll
    for (int row_block = 0; row_block < kRows / 16; ++row_block) {
      float factors[2];
      factors_of(row_block, factors);
      block.write_out<T>(split, 16 * row_block, warp_index() * kColumns, out[row_block], factors);
    }
  }

 private:
  // In the first half of the result.
  __device__ __forceinline__ static Accumulator<kStageKeys> own_scores(SharedStorage& smem,
                                                                       const Fragment<T, kDepth> (&queries)[2],
                                                                       const Stage& stage) {
    Accumulator<kStageKeys> scores{};
#pragma unroll
    for (int part = 0; part < kStageKeys / 16; ++part) {
      Accumulator<16> partial[2] = {};
#pragma unroll
      for (int step = 0; step < kDepth / 16; ++step)
        add_scores(queries, stage, 16 * part, step, [&](int index) { return partial[index].values; });
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) scores(0, 4 * part + slot) = partial[0](0, slot);
#pragma unroll
      for (int index = 2; index < 2 * kSplitKWarps; ++index) {
        const int group = index / 2, pair = index % 2;
        const auto at = [&](int slot) { return partial[group / 2](group % 2, 2 * pair + slot); };
        smem.scores[warp_index() ^ group][group - 1][2 * part + pair][lane_index()] = {at(0), at(1)};
      }
    }
    __syncthreads();  // of all warps, since they read the features that P overwrites
#pragma unroll
    for (int index = 0; index < (kSplitKWarps - 1) * kStageKeys / 8; ++index) {
      const int other = index / (kStageKeys / 8), pair = index % (kStageKeys / 8);
      const float2 theirs = smem.scores[warp_index()][other][pair][lane_index()];
      scores(0, 2 * pair) += theirs.x;
      scores(0, 2 * pair + 1) += theirs.y;
    }
    return scores;
  }

  __device__ __forceinline__ static void add_values(Accumulator<kColumns> (&out)[kRows / 16], const Probs& probs,
                                                    const Stage& stage) {
#pragma unroll
    for (int step = 0; step < kStageKeys / 16; ++step) {
      uint32_t right[kColumns / 16][4];
#pragma unroll
      for (int part = 0; part < kColumns / 16; ++part)
        load_operand<true>(right[part], columns_from(stage, warp_index() * kColumns), 16 * part, step);
#pragma unroll
      for (int row_block = 0; row_block < kRows / 16; ++row_block) {
        uint32_t left[4];
        load_operand<false>(left, rows_from(probs), 16 * row_block, step);
#pragma unroll
        for (int eight = 0; eight < kColumns / 8; ++eight)
          mma<T>(out[row_block].values + 4 * eight, left, right[eight / 2][eight % 2 * 2],
                 right[eight / 2][eight % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace torchweld::mla_decode
