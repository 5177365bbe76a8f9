// Computes P and dS = P * (dO V^T - delta) for a strip, and stores them in 16 bits.
//
// Tiling:  a cluster takes one score block. Each CTA has 128 of its rows, and multicasts half of the keys and values.
// Roles:   a consumer warpgroup computes S and then dP in the same accumulator. It keeps P, and later dS, in 64 more
//          registers, and stores them tile by tile during its next GEMM.
// Memory:  the pipeline, and 2 KB of staging for each consumer warp.
#include "kernels/attention/sm90/large_head/strip_gemm.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/mma/epilogue.cuh"

namespace torchweld::attention::large_head {
namespace {

constexpr int kSteps = kHeadDim / kTileSize;

template <class T>
class Scores {
 public:
  struct Item {
    Problem problem;
    RowTile tiles[kGemmConsumers];
    int first_key;
    ScoreBlock* scores;
  };

  struct SharedStorage {
    SquareTile left[kGemmStages][kGemmConsumers];
    Tile<kBlockN, kTileSize> right[kGemmStages];
    Staging staging[kGemmConsumers][kWarpgroupWarps];
    ClusterPipeline<kGemmStages> pipeline;
    ClusterQueue<Item> queue;
  };

  __device__ __forceinline__ Scores(const BackwardParams& params, const Maps& maps, int strip)
      : params_(params), maps_(maps), strip_(params.plan.strips[strip]), smem_(dynamic_smem<SharedStorage>()) {}

  __device__ __forceinline__ int items() const { return strip_.score_blocks; }
  __device__ __forceinline__ int* counter() const { return &strip_.scores_counter; }

  __device__ __forceinline__ bool describe(Item& item, int number) const {
    const BackwardPlan& plan = params_.plan;
    const auto [m_block, n_block] = plan.score_item(strip_, number);
    const int problem = plan.m_blocks[m_block].problem;
    const int first_tile = (m_block - plan.tables.first_m_blocks[problem]) * kBackwardTiles;
    item.problem = plan.tables.problem(problem);
    for (int warpgroup = 0; warpgroup < kGemmConsumers; ++warpgroup)
      item.tiles[warpgroup] = params_.rows.tile(item.problem.key_head, first_tile + own_tile(warpgroup));
    item.first_key = (n_block - plan.tables.first_n_blocks[problem]) * kBlockN;
    item.scores = plan.scores_of(strip_, m_block, n_block);
    return true;
  }

  __device__ __forceinline__ void load(const Item& item) {
    load_operands(item, maps_.q, maps_.k);
    smem_.queue.request_next();
    load_operands(item, maps_.grad_out, maps_.v);
  }

  __device__ __forceinline__ void consume(int warpgroup) {
    Held held{};
    smem_.queue.for_each_item([&](const Item& item) { compute(item, warpgroup, held); });
#pragma unroll
    for (int tile = 0; tile < kBackwardTiles; ++tile) store(held, tile, warpgroup);
    tma_store_wait<0>();
  }

 private:
  // A warp's 16 rows of P or dS, of which the first `count` key tiles are still to be stored.
  struct Held {
    Subtile<T> tiles[kBackwardTiles];
    Staging* destination;
    int count;
  };

  __device__ __forceinline__ static int own_tile(int warpgroup) { return cluster_rank() * kGemmConsumers + warpgroup; }

  __device__ __forceinline__ void load_operands(const Item& item, const TensorMap& row_map, const TensorMap& key_map) {
    const TmaView left(row_map, item.problem.sequence.queries());
    const TmaView right(key_map, item.problem.sequence.keys());
#pragma unroll 1
    for (int feature = 0; feature < kHeadDim; feature += kTileSize, ++iteration_) {
      const uint32_t stage = smem_.pipeline.stage(iteration_);
      Barrier& full_barrier =
          smem_.pipeline.acquire(iteration_).arrive_expect_tx(sizeof(smem_.left[0]) + sizeof(smem_.right[0]));
#pragma unroll
      for (int index = 0; index < kGemmConsumers; ++index) {
        right.multicast_box(smem_.right[stage].address() + own_tile(index) * sizeof(SquareTile),
                            item.first_key + own_tile(index) * kTileSize, item.problem.key_head, feature, full_barrier);
        left.load_box(smem_.left[stage][index].address(), item.tiles[index].first_query, item.tiles[index].first_head,
                      feature, full_barrier);
      }
    }
  }

  __device__ __forceinline__ void store(const Held& held, int tile, int warpgroup) const {
    Staging& staging = smem_.staging[warpgroup][warp_in_warpgroup()];
    tma_store_wait_read();
    __syncwarp();
    store_fragment(held.tiles[tile], staging, 0);
    fence_proxy_async();
    __syncwarp();
    if (tile < held.count && elect_one()) bulk_store(held.destination[tile * kWarpgroupWarps], staging);
    tma_store_commit();
  }

  __device__ __forceinline__ void gemm(Accumulator<kBlockN>& sums, int warpgroup, const Held& held) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step, ++iteration_) {
      const uint32_t stage = smem_.pipeline.wait(iteration_);
      if (step == 0) {
        wgmma<T>(sums, rows(smem_.left[stage][warpgroup]), rows(smem_.right[stage]));
      } else {
        wgmma_accumulate<T>(sums, rows(smem_.left[stage][warpgroup]), rows(smem_.right[stage]));
        wgmma_wait<1>();
        smem_.pipeline.release(iteration_ - 1);
      }
      if (step % 2 == 0) store(held, step / 2, warpgroup);
    }
    wgmma_wait(sums);
    smem_.pipeline.release(iteration_ - 1);
  }

  __device__ __forceinline__ static Accumulator<kTileSize> tile_of(const Accumulator<kBlockN>& sums, int index) {
    Accumulator<kTileSize> tile;
    tile.for_each([&](float& value, int half, int slot) { value = sums(half, index * tile.kSlots + slot); });
    return tile;
  }

  __device__ __forceinline__ void compute(const Item& item, int warpgroup, Held& held) {
    const Sequence& sequence = item.problem.sequence;
    const RowTile& own = item.tiles[warpgroup];
    const auto query_of = [&](int half) { return params_.rows.query_of(own, row_of(half)); };
    const auto statistic = [&](const float* of_rows, int half, float absent) {
      const int head = params_.rows.head_of(own, row_of(half));
      const int64_t index = params_.row_index(sequence.batch, head, sequence.q_first + query_of(half));
      return query_of(half) < sequence.q_length ? of_rows[index] : absent;
    };
    const auto hold = [&](ScoreBlock::Kind kind) {
      held.destination =
          reinterpret_cast<Staging*>(item.scores->tiles[kind][own_tile(warpgroup)]) + uniform(warp_in_warpgroup());
      held.count =
          uniform(own.first_query < sequence.q_length ? ceil_div(sequence.k_length - item.first_key, kTileSize) : 0);
    };

    Accumulator<kBlockN> sums;
    const float lse[] = {statistic(params_.lse, 0, -kInfinity), statistic(params_.lse, 1, -kInfinity)};
    gemm(sums, warpgroup, held);
    hold(ScoreBlock::kProbs);

    const Mask mask(params_.geometry.band, sequence);
    const Range visible[] = {mask.keys_of(query_of(0)), mask.keys_of(query_of(1))};
    const float log2_unit = params_.score_unit() * kLog2e;
    const float shifts[] = {lse[0] == -kInfinity ? -kInfinity : -lse[0] * kLog2e,
                            lse[1] == -kInfinity ? -kInfinity : -lse[1] * kLog2e};
    const auto prob_of = [&](float score, int half) { return fast_exp2(fmaf(score, log2_unit, shifts[half])); };
    const bool is_unmasked = __all_sync(
        kFullWarpMask, visible[0].covers(item.first_key, kBlockN) && visible[1].covers(item.first_key, kBlockN));
    const bool has_softcap = params_.softcap != 0;
    if (is_unmasked && !has_softcap) {
#pragma unroll
      for (int tile = 0; tile < kBackwardTiles; ++tile) {
        const Accumulator<kTileSize> scores = tile_of(sums, tile);
        held.tiles[tile] =
            make_fragment<T, kTileSize>([&](int half, int slot) { return prob_of(scores(half, slot), half); });
      }
    } else {
      const float cap_factor = params_.scale * fast_reciprocal(params_.softcap);
#pragma unroll
      for (int tile = 0; tile < kBackwardTiles; ++tile) {
        Accumulator<kTileSize> scores = tile_of(sums, tile);
        if (has_softcap) scores.for_each([&](float& score, int, int) { score = fast_tanh(score * cap_factor); });
        mask_scores(scores, item.first_key + tile * kTileSize, [&](int half) { return visible[half]; });
        held.tiles[tile] =
            make_fragment<T, kTileSize>([&](int half, int slot) { return prob_of(scores(half, slot), half); });
        if (!has_softcap) continue;
        // P is stored at once, and makes room for its product with the slope of the tanh.
        store(held, tile, warpgroup);
        held.tiles[tile] = make_fragment<T, kTileSize>([&](int half, int slot) {
          return held.tiles[tile](half, slot) * fmaxf(0.f, fmaf(-scores(half, slot), scores(half, slot), 1.f));
        });
      }
      if (has_softcap) held.count = 0;
    }

    const float deltas[] = {statistic(params_.deltas, 0, 0.f), statistic(params_.deltas, 1, 0.f)};
    gemm(sums, warpgroup, held);
    hold(ScoreBlock::kGradScores);
#pragma unroll
    for (int tile = 0; tile < kBackwardTiles; ++tile) {
      const Accumulator<kTileSize> grad_probs = tile_of(sums, tile);
      held.tiles[tile] = make_fragment<T, kTileSize>(
          [&](int half, int slot) { return held.tiles[tile](half, slot) * (grad_probs(half, slot) - deltas[half]); });
    }
  }

  const BackwardParams& params_;
  const Maps& maps_;
  Strip& strip_;
  SharedStorage& smem_;
  uint32_t iteration_ = 0;
};

}  // namespace

cudaError_t launch_scores(const BackwardParams& params, const Maps& maps, int strip, cudaStream_t stream) {
  return launch_for_strip<Scores>(params, maps, strip, stream);
}

}  // namespace torchweld::attention::large_head
