// Attention forward on Hopper, for head sizes above 256.
//
// Tiling:  a cluster takes one M block, of which each CTA has one row tile, and loops over tiles of 64 keys. At 64 rows
//          a CTA would outrun L2, so each loads half of K and V and multicasts it.
// Roles:   one warpgroup computes S and P. Two more compute P V, each for 256 of the value features. They are given a
//          tile's P only once the next tile's QK GEMM has been issued, so that their GEMMs run under its softmax. One
//          thread runs the tile scheduler, one loads Q and K, and one loads V.
// Memory:  K comes in parts of 128 features, through six stages of 16 KB. So do the first three parts of Q, which then
//          stay in registers; the fourth has 16 KB of its own. V has three stages of 32 keys, which take 96 KB, and P
//          has two of 8 KB.
#include "kernels/attention/sm90/large_head/common.cuh"
#include "kernels/attention/softmax.cuh"

namespace torchweld::attention::large_head {
namespace {

constexpr int kPvWarpgroups = 2, kThreads = (kPvWarpgroups + 2) * kWarpgroupThreads;
constexpr int kParts = 4, kPartWidth = kHeadDim / kParts, kKeyStages = 6;
constexpr int kValueKeys = kTileSize / 2, kValueStages = 3, kProbStages = 2;

// The online softmax of a thread's two rows, with conditional rescaling: the exponentials are taken against a number
// that may lie a little below the running max, so that most tiles do not rescale the output.
struct RowSoftmax {
  float row_max[2] = {-kInfinity, -kInfinity};     // of the raw scores
  float scaled_max[2] = {-kInfinity, -kInfinity};  // in units of log2
  float sum[2] = {};                               // of this thread's columns only

  // Turns one row of the scores into probabilities, and gives the factor for that row of the output.
  __device__ __forceinline__ float update(Accumulator<kTileSize>& scores, int half, float log2_unit) {
    constexpr float kMaxLag = 6;
    float tops[2] = {row_max[half], scores(half, 0)};
#pragma unroll
    for (int slot = 1; slot < scores.kSlots; ++slot) tops[slot % 2] = fmaxf(tops[slot % 2], scores(half, slot));
    row_max[half] = warp_reduce(fmaxf(tops[0], tops[1]), kQuad, Max{});
    const float top = __fmul_rn(row_max[half], log2_unit);
    const bool grows = top - scaled_max[half] > kMaxLag;
    const float rescale = grows ? fast_exp2(scaled_max[half] - top) : 1.f;
    scaled_max[half] = grows ? top : scaled_max[half];
    const float shift = scaled_max[half] == -kInfinity ? 0.f : -scaled_max[half];
    sum[half] *= rescale;
#pragma unroll
    for (int slot = 0; slot < scores.kSlots; ++slot) {
      scores(half, slot) = fast_exp2(fmaf(scores(half, slot), log2_unit, shift));
      sum[half] += scores(half, slot);
    }
    return rescale;
  }
};

template <class T>
class Forward {
  using Part = Tile<kTileSize, kPartWidth>;
  using Values = Tile<kValueKeys, kHeadDim>;
  using Probs = Tile<kTileSize, kTileSize>;
  using HalfOfProbs = Operand<Tile<kTileSize, kValueKeys>, false>;

 public:
  struct Item {
    Problem problem;
    RowTile tile;
    int first_key, steps;
    Range unmasked;  // the keys that every row sees
  };

  struct SharedStorage {
    Part k[kKeyStages], last_of_q;
    Values v[kValueStages];
    Probs probs[kProbStages];
    // For each quad's two rows. With a tile of P they rescale the output, and one more stage has the normalizers.
    float2 factors[kProbStages][kWarpgroupThreads / kQuad];
    ClusterPipeline<kKeyStages> k_pipeline;
    ClusterPipeline<kValueStages> v_pipeline;
    Pipeline<1> q_pipeline;
    Pipeline<kProbStages> probs_pipeline;
    ClusterQueue<Item> queue;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ Forward(const ForwardParams& params, const Maps& maps)
      : params_(params), maps_(maps), smem_(dynamic_smem<SharedStorage>()) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) {
      smem_.k_pipeline.init(kWarpgroupWarps);
      smem_.v_pipeline.init(kPvWarpgroups * kWarpgroupWarps);
      smem_.q_pipeline.init(kWarpgroupWarps);
      smem_.probs_pipeline.init(kPvWarpgroups * kWarpgroupWarps, kWarpgroupWarps);
      smem_.queue.init((kPvWarpgroups + 1) * kWarpgroupWarps, 2);
    }
    sync_after_barrier_init();
    cluster_sync();

    const int warpgroup = warpgroup_index();
    if (warpgroup < kPvWarpgroups) {
      warpgroup_reg_alloc<160>();
      smem_.queue.for_each_item([&](const Item& item) { compute_pv(item, warpgroup); });
      cluster_sync();
    } else if (warpgroup == kPvWarpgroups) {
      warpgroup_reg_alloc<160>();
      smem_.queue.for_each_item([&](const Item& item) { compute_probs(item); });
      cluster_sync();
    } else {
      warpgroup_reg_dealloc<32>();
      const int warp = uniform(warp_in_warpgroup());
      if (warp == kSchedulerWarp) {
        if (elect_one()) schedule();
      } else if (warp == 0) {
        if (elect_one()) smem_.queue.template for_each_item<true>([&](const Item& item) { load_keys(item); });
      } else if (warp == 1) {
        if (elect_one()) smem_.queue.template for_each_item<true>([&](const Item& item) { load_values(item); });
      }
      cluster_sync();
    }
  }

 private:
  // A problem's last M blocks go first, since they are the longest under a causal mask.
  __device__ __forceinline__ void schedule() const {
    const Tables& tables = params_.plan.tables;
    smem_.queue.run_scheduler(
        params_.plan.counter, tables.first_m_blocks[tables.problems], [&](Item& item, int number) {
          const int problem = tables.owner(tables.first_m_blocks, number);
          const int first_tile = (tables.first_m_blocks[problem + 1] - 1 - number) * kForwardTiles;
          item.problem = tables.problem(problem);
          item.tile = params_.rows.tile(item.problem.key_head, first_tile + cluster_rank());
          const Mask mask(params_.geometry.band, item.problem.sequence);
          const Range keys = params_.rows.keys_of(mask, first_tile, kForwardTiles);
          item.first_key = keys.begin;
          item.steps = ceil_div(keys.size(), kTileSize);
          item.unmasked = mask.keys_of_all(item.tile.first_query, params_.rows.tile_tokens());
          return true;
        });
  }

  __device__ __forceinline__ void load_keys(const Item& item) {
    constexpr int kStepsToDecode = 2;
    const int steps = item.steps;
    smem_.queue.request_next(steps <= kStepsToDecode);
    if (steps == 0) return;
    const auto load_queries = [&](Part& destination, int part, Barrier& full_barrier) {
      TmaView(maps_.q, item.problem.sequence.queries())
          .load(destination, item.tile.first_query, item.tile.first_head, full_barrier.arrive_expect_tx(sizeof(Part)),
                part * kPartWidth);
    };
#pragma unroll 1
    for (int part = 0; part < kParts - 1; ++part, ++iteration_)
      load_queries(smem_.k[smem_.k_pipeline.stage(iteration_)], part, smem_.k_pipeline.acquire(iteration_));

    const TmaView keys(maps_.k, item.problem.sequence.keys());
#pragma unroll 1
    for (uint32_t index = 0; index < steps * kParts; ++index, ++iteration_) {
      // The previous item needs the last part of its Q until the very end.
      if (index == kParts - 1) load_queries(smem_.last_of_q, index, smem_.q_pipeline.acquire(q_iteration_++));
      Barrier& full_barrier = smem_.k_pipeline.acquire(iteration_).arrive_expect_tx(sizeof(Part));
      keys.multicast_box(smem_.k[smem_.k_pipeline.stage(iteration_)].atom(cluster_rank()).address(),
                         item.first_key + index / kParts * kTileSize, item.problem.key_head,
                         index % kParts * kPartWidth + cluster_rank() * Part::kAtomColumns, full_barrier);
      smem_.queue.request_next(index + 1 == (steps - kStepsToDecode) * kParts);
    }
  }

  __device__ __forceinline__ void load_values(const Item& item) {
    constexpr int kAtoms = Values::kAtoms / kCluster;
    const TmaView values(maps_.v, item.problem.sequence.keys());
    const int end = item.first_key + item.steps * kTileSize, key_head = item.problem.key_head;
#pragma unroll 1
    for (int key = item.first_key; key < end; key += kValueKeys, ++iteration_) {
      Barrier& full_barrier = smem_.v_pipeline.acquire(iteration_).arrive_expect_tx(sizeof(Values));
#pragma unroll
      for (int index = 0; index < kAtoms; ++index) {
        const int atom = cluster_rank() * kAtoms + index;
        values.multicast_box(smem_.v[smem_.v_pipeline.stage(iteration_)].atom(atom).address(), key, key_head,
                             atom * Values::kAtomColumns, full_barrier);
      }
    }
  }

  __device__ __forceinline__ Fragment<T, kPartWidth> take_queries() {
    const Fragment<T, kPartWidth> queries = load_fragment<T>(smem_.k[smem_.k_pipeline.wait(iteration_)], warp_row());
    smem_.k_pipeline.release(iteration_++);
    return queries;
  }

  // Waits for the next stage of P, and writes its factors.
  __device__ __forceinline__ uint32_t acquire_probs(const float2& factors) {
    smem_.probs_pipeline.acquire(probs_iteration_);
    const uint32_t stage = probs_iteration_++ % kProbStages;
    if (lane_index() % kQuad == 0) smem_.factors[stage][thread_in_warpgroup() / kQuad] = factors;
    return stage;
  }

  __device__ __forceinline__ void publish_probs(bool condition = true) const {
    smem_.probs_pipeline.full_barriers[(probs_iteration_ - 1) % kProbStages].arrive(condition);
  }

  __device__ __forceinline__ void gemm_qk(Accumulator<kTileSize>& scores,
                                          const Fragment<T, kPartWidth> (&queries)[kParts - 1], bool has_previous) {
    const auto keys = [&](int part) { return rows(smem_.k[smem_.k_pipeline.wait(iteration_ + part)]); };
    wgmma<T>(scores, queries[0], keys(0));
    fence_proxy_async();  // for the previous P: here the tensor cores are not waiting for it
    wgmma_accumulate<T>(scores, queries[1], keys(1));
    wgmma_wait<1>();
    smem_.k_pipeline.release(iteration_);
    wgmma_accumulate<T>(scores, queries[2], keys(2));
    wgmma_wait<1>();
    smem_.k_pipeline.release(iteration_ + 1);
    smem_.q_pipeline.wait(q_iteration_);
    wgmma_accumulate<T>(scores, rows(smem_.last_of_q), keys(3));
    publish_probs(has_previous);
    wgmma_wait<1>();
    smem_.k_pipeline.release(iteration_ + 2);
    wgmma_wait(scores);
    smem_.k_pipeline.release(iteration_ + 3);
    iteration_ += kParts;
  }

  __device__ __forceinline__ int query_of(const Item& item, int half) const {
    return params_.rows.query_of(item.tile, row_of(half));
  }

  __device__ __forceinline__ void compute_probs(const Item& item) {
    RowSoftmax softmax;
    if (const int steps = uniform(item.steps); steps > 0) {
      const Fragment<T, kPartWidth> queries[] = {take_queries(), take_queries(), take_queries()};
      const Range unmasked{uniform(item.unmasked.begin), uniform(item.unmasked.end)};
      const int first_key = uniform(item.first_key), last_key = first_key + (steps - 1) * kTileSize;
      const float log2_unit = params_.score_unit() * kLog2e;
#pragma unroll 1
      for (int key = first_key; key <= last_key; key += kTileSize) {
        Accumulator<kTileSize> scores;
        gemm_qk(scores, queries, key > first_key);
        smem_.q_pipeline.release(q_iteration_, key == last_key);
        if (params_.softcap != 0) {
          const float factor = params_.scale * fast_reciprocal(params_.softcap);
          scores.for_each([&](float& score, int, int) { score = fast_tanh(score * factor); });
        }
        if (!unmasked.covers(key, kTileSize)) {
          const Mask mask(params_.geometry.band, item.problem.sequence);
          mask_scores(scores, key, [&](int half) { return mask.keys_of(query_of(item, half)); });
        }
        const uint32_t stage =
            acquire_probs({softmax.update(scores, 0, log2_unit), softmax.update(scores, 1, log2_unit)});
        store_fragment(to_fragment<T>(scores), smem_.probs[stage], warp_row());
      }
      fence_proxy_async();
      ++q_iteration_;
      publish_probs();
    }
    acquire_probs({finish_row(item, softmax, 0), finish_row(item, softmax, 1)});
    publish_probs();
  }

  // Writes a row's lse, and gives the normalizer of its output.
  __device__ __forceinline__ float finish_row(const Item& item, const RowSoftmax& softmax, int half) const {
    const Sequence& sequence = item.problem.sequence;
    const int query = query_of(item, half), head = params_.rows.head_of(item.tile, row_of(half));
    float scaled_max = softmax.scaled_max[half], sum = warp_reduce(softmax.sum[half], kQuad), factor = 1;
    if (params_.sink && !sequence.is_spare()) {
      const float sink = params_.sink[head] * kLog2e, top = fmaxf(scaled_max, sink);
      factor = scaled_max == -kInfinity ? 0.f : fast_exp2(scaled_max - top);
      sum = sum * factor + (sink == -kInfinity ? 0.f : fast_exp2(sink - top));
      scaled_max = top;
    }
    if (query < sequence.q_length && lane_index() % kQuad == 0) {
      const int64_t index = params_.row_index(sequence.batch, head, sequence.q_first + query);
      params_.lse[index] = (scaled_max + fast_log2(sum)) * kLn2;
      if (params_.row_maxima) params_.row_maxima[index] = softmax.row_max[half] * params_.score_unit();
    }
    return sum == 0 ? 0.f : factor * fast_reciprocal(sum);
  }

  __device__ __forceinline__ void compute_pv(const Item& item, int warpgroup) {
    // In a block of 512 threads ptxas refuses a wgmma of 256 columns, so the output is two accumulators.
    constexpr int kColumns = kHeadDim / kPvWarpgroups / 2;
    const auto factors_in = [&](uint32_t stage) { return smem_.factors[stage][thread_in_warpgroup() / kQuad]; };
    const int first_feature = warpgroup * 2 * kColumns;
    Accumulator<kColumns> out[2] = {};
#pragma unroll 1
    for (int left = uniform(item.steps); left > 0; --left, iteration_ += 2) {
      const uint32_t stage = smem_.probs_pipeline.wait(probs_iteration_);
      const float2 rescales = factors_in(stage);
      if (__any_sync(kFullWarpMask, rescales.x != 1 || rescales.y != 1)) {
#pragma unroll
        for (auto& sums : out)
          sums.for_each([&](float& value, int half, int) { value *= half ? rescales.y : rescales.x; });
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const Values& values = smem_.v[smem_.v_pipeline.wait(iteration_ + part)];
        const HalfOfProbs probs{smem_.probs[stage].address() + part * kValueKeys * 2};
#pragma unroll
        for (int index = 0; index < 2; ++index)
          wgmma_accumulate<T>(out[index], probs, columns(values, first_feature + index * kColumns));
      }
      wgmma_wait<2>();
      smem_.v_pipeline.release(iteration_);
      wgmma_wait(out[0], out[1]);
      smem_.v_pipeline.release(iteration_ + 1);
      smem_.probs_pipeline.release(probs_iteration_++);
    }

    const float2 normalizers = factors_in(smem_.probs_pipeline.wait(probs_iteration_));
    smem_.probs_pipeline.release(probs_iteration_++);
    const Sequence& sequence = item.problem.sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = query_of(item, half), head = params_.rows.head_of(item.tile, row_of(half));
      const int features = query < sequence.q_length ? params_.value_dim - first_feature : 0;
      uint4* row = vector_at(params_.out, sequence.batch, sequence.q_first + query, head, first_feature);
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        write_row<T>(out[index], half, half ? normalizers.y : normalizers.x, [&](int column, const uint4& vector) {
          if (index * kColumns + column < features) row[(index * kColumns + column) / 8] = vector;
        });
      }
    }
  }

  const ForwardParams& params_;
  const Maps& maps_;
  SharedStorage& smem_;
  uint32_t iteration_ = 0;  // of the pipeline of K or of V, whichever this thread uses
  uint32_t q_iteration_ = 0, probs_iteration_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    forward_sm90(const __grid_constant__ ForwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params, maps).run();
}

}  // namespace

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  Maps maps{};
  TORCHWELD_TRY(make_row_map(maps.q, params, params.q, params.key_dim));
  TORCHWELD_TRY(make_key_map(maps.k, params, params.k, params.key_dim));
  TORCHWELD_TRY(make_key_map(maps.v, params, params.v, params.value_dim, kValueKeys));
  TORCHWELD_TRY(launch_tables(params, stream));
  return with_16_bit_type(params.dtype, [&]<class T>() {
    const Grid grid{kCluster * params.plan.clusters, kThreads, sizeof(typename Forward<T>::SharedStorage), kCluster};
    return launch(forward_sm90<Forward<T>>, grid, stream, params, maps);
  });
}

}  // namespace torchweld::attention::large_head
