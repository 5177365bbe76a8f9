// What the Hopper backward kernels share: a block's shared memory, its loads, and the accumulation of dQ.
//
// dS passes through shared memory, and its dQ GEMM runs one step late. So the consumer warpgroups never wait for each
// other, and one's GEMMs hide the other's exponentials. Each warpgroup computes a part of the columns of dQ. It stages
// as many as shared memory has room for, and a warp of its own adds those to the float32 accumulator by a TMA
// reduction. The other columns are added from registers by atomics. The scheduler warp clears the accumulator just
// before its first use, while there is bandwidth to spare.
#pragma once

#include <utility>

#include "kernels/attention/mask_cursor.cuh"
#include "kernels/attention/sm90/common.cuh"
#include "kernels/common/sm90/cluster_peer.cuh"

namespace torchweld::attention {

constexpr int kConsumers = 2;  // warpgroups
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

template <class T, int kHeadDim, int kHeadDimV, bool kHasMask>
class BackwardBlock {
 public:
  static constexpr bool kWide = uses_cluster(kHeadDim);
  static constexpr int kBlocks = kWide ? 2 : 1, kBlockN = kBackwardBlockNSm90 / kBlocks;
  static constexpr int kParts = kBlocks * kConsumers, kGradQColumns = round_up(kHeadDim, 64) / kParts;
  // Each warpgroup's columns must start a swizzle atom.
  static constexpr int kKeyAtom = kGradQColumns % 64 == 0 ? 64 : 32;
  static constexpr int kStagedVectors = kWide ? 0 : std::min(kGradQColumns, 64) / 8;
  static constexpr int kStages = kHeadDim == 64 ? 4 : 2;
  static constexpr int kScoreStages = kHeadDim <= 128 ? 3 : 2;
  static constexpr int kProducerRegisters = kHeadDim <= 128 ? 40 : 24;

  struct Item : BackwardItem {
    static constexpr bool kIsMasked = kHasMask;
    DqTarget target;
    int first_target;  // the first record there
    int steps, inner_heads;
    SplitView q;
    TmaView grad_out;
    std::conditional_t<kHasMask, BackwardMask, NoMask> mask;
  };

  struct SharedStorage {
    Tile<kBlockN, kHeadDim, kKeyAtom> k;
    Tile<kBlockN, kHeadDimV> v;
    Tile<kBackwardBlockM, kHeadDim> q[kStages];
    Tile<kBackwardBlockM, kHeadDimV> grad_out[kStages];
    Tile<kBackwardBlockNSm90, kBackwardBlockM> grad_scores[kScoreStages];
    std::conditional_t<kWide, char, PartSums<std::max(1, kStagedVectors)>> staged[kConsumers];
    RowStats row_stats[kStages];
    Pipeline<1> k_pipeline, v_pipeline, add_pipelines[kConsumers];
    Pipeline<kStages> q_pipeline, grad_out_pipeline;
    Pipeline<kScoreStages> score_pipeline;
    Pipeline<2> cleared_pipeline;       // one iteration for each batch of steps
    Barrier probs_ready[kScoreStages];  // these two are the wide kernel's
    ClusterBroadcast broadcast;
    WorkQueue<Item> queue;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

 protected:
  using GradQ = Accumulator<kGradQColumns>;

  __device__ __forceinline__ explicit BackwardBlock(const BackwardParams& params)
      : params_(params), smem_(dynamic_smem<SharedStorage>()), warpgroup_(warpgroup_index()) {}

  // Gives the warps their roles. The consumers run `consume()`.
  template <class Consume>
  __device__ __forceinline__ void start(const Maps& maps, const Consume& consume) {
    if (params_.plan.finished_parts) pdl_launch_dependents();
    if (threadIdx.x == 0) {
      smem_.k_pipeline.init(kConsumerWarps);
      smem_.v_pipeline.init(kConsumerWarps);
      smem_.q_pipeline.init(kConsumerWarps);
      smem_.grad_out_pipeline.init(kConsumerWarps);
      smem_.score_pipeline.init(kConsumerWarps, kBlockN / 16, kWide ? kConsumerWarps : 0);
      for (Barrier& barrier : smem_.probs_ready) barrier.init(kWarpgroupThreads);
      smem_.broadcast.init();
      for (Pipeline<1>& pipeline : smem_.add_pipelines) pipeline.init(kWarpgroupWarps, 1);
      smem_.cleared_pipeline.init(kConsumers, 1);
      smem_.queue.init(kConsumerWarps + (has_adders() ? kConsumers : 0));
    }
    sync_after_barrier_init();
    if constexpr (kWide) cluster_sync();

    if (warpgroup_ < kConsumers) {
      warpgroup_reg_alloc<(504 - kProducerRegisters) / kConsumers>();
      consume();
      if constexpr (kWide) cluster_sync();
      return;
    }
    warpgroup_reg_dealloc<kProducerRegisters>();
    const int warp = uniform(warp_in_warpgroup());
    if (warp < kConsumers && has_adders()) {
      smem_.queue.for_each_item([&](const Item& item) {
        add_staged(item, warp);
        if constexpr (!kWide && !kHasMask) count_finished(item);
      });
    } else if (warp == kSchedulerWarp) {
      const auto describe = [&](Item& item, const WorkTile& work) {
        static_cast<BackwardItem&>(item) = {params_, work, kBackwardBlockNSm90};
        if constexpr (kWide) {
          item.first_key += cluster_rank() * kBlockN;
          item.unmasked = Mask(params_.geometry.band, work.sequence).queries_of_all(item.first_key, kBlockN);
        }
        item.target = kHasMask ? DqTarget::kAccumulator : params_.plan.target_of(params_.geometry.band, work.sequence);
        item.first_target = item.first_record_of(params_, item.target);
        int visited_tiles = item.row_tiles.size();
        if constexpr (kHasMask) {
          item.mask.load(params_.mask, item);
          item.row_tiles = item.mask.row_tiles();
          visited_tiles = item.mask.block_row.visited_tiles;
        }
        item.steps = visited_tiles * params_.plan.heads_per_item;
        item.inner_heads = has_pass_for_each_head(item) ? 1 : params_.plan.heads_per_item;
        item.q = {maps.q, work.sequence.queries()};
        item.grad_out = {maps.grad_out, work.sequence.queries()};
      };
      const auto fetch_next = [&](uint32_t iteration) {
        const auto for_item = [&] { return params_.plan.scheduler.fetch_next(iteration == 0, blockIdx.x / kBlocks); };
        return kWide ? smem_.broadcast.send(iteration, for_item) : for_item();
      };
      smem_.queue.run_scheduler(params_.geometry, params_.plan.scheduler, params_.plan.adjacent_tiles, fetch_next,
                                describe, [&](const Item& item) {
                                  if (!kWide && item.target == DqTarget::kAccumulator) clear_sums(item);
                                });
    } else if (warp == kConsumers && elect_one()) {
      prefetch_descriptors(maps);
      prefetch_descriptor(maps.grad_out);
      smem_.queue.template for_each_item<true>([&](const Item& item) { load(maps, item); });
    }
    if constexpr (kWide) cluster_sync();
  }

  // Calls `take_step<is_first>(step, masked, add_previous)` for each step of an item that has some, and makes the last
  // step's dQ. `start_grad_q(grad_q)` starts the dQ of the step before, and `add_previous(grad_q)` sends it off.
  template <class StartGradQ, class TakeStep>
  __device__ __forceinline__ void for_each_step(const Item& item, const StartGradQ& start_grad_q,
                                                const TakeStep& take_step) {
    const Range row_tiles{uniform(item.row_tiles.begin), uniform(item.row_tiles.end)};
    if (row_tiles.size() == 0) return;
    const int first_target = uniform(item.first_target), inner_heads = uniform(item.inner_heads);
    const DqTarget target = kHasMask ? DqTarget::kAccumulator : DqTarget{uniform(static_cast<int>(item.target))};
    BackwardStep step{row_tiles.end - 1};
    uint32_t previous_record = 0;
    const auto take = [&]<bool kFirst>(auto masked, DqTarget to) {
      take_step.template operator()<kFirst>(
          step, masked, [&](const GradQ& grad_q) { add_grad_q(item, grad_q, previous_record, to); });
      previous_record = step.record(params_.sizes, first_target);
      step.advance(inner_heads);
      ++iteration_;
    };
    if constexpr (kHasMask) {
      follow_mask(item, inner_heads, step, take);
    } else {
      follow_band(item, row_tiles.begin, inner_heads, target, step, take);
    }

    smem_.v_pipeline.release(item_iteration_);
    GradQ grad_q;
    start_grad_q(grad_q);
    wgmma_wait(grad_q);
    smem_.k_pipeline.release(item_iteration_++);
    add_grad_q(item, grad_q, previous_record, target);
  }

  __device__ __forceinline__ static int part_of(int warpgroup) {
    return kWide ? kConsumers * cluster_rank() + warpgroup : warpgroup;
  }

  const BackwardParams& params_;
  SharedStorage& smem_;
  const int warpgroup_;
  uint32_t item_iteration_ = 0, iteration_ = 0;

 private:
  uint32_t add_iteration_ = 0;

  __device__ __forceinline__ bool has_adders() const {
    return kWide ? params_.plan.semaphores != nullptr : params_.plan.partials != DqPartials::kAlways;
  }

  // Under a window, a key tile starts two row tiles later than the one before it, and trails it by that much. With the
  // heads innermost, those are so many steps that their Q, dO and dQ leave L2 meanwhile. Key tiles that start together
  // stay together only with the heads innermost, and in deterministic mode all must take the same order.
  __device__ __forceinline__ bool has_pass_for_each_head(const Item& item) const {
    if (params_.plan.semaphores) return false;
    if constexpr (kHasMask) {
      return item.mask.next_starts_later(params_.mask, item.work.tile);
    } else {
      return item.row_tiles.end * kBackwardBlockM < item.work.sequence.q_length;
    }
  }

  __device__ __forceinline__ void wait_for_keys() const {
    smem_.k_pipeline.wait(item_iteration_);
    smem_.v_pipeline.wait(item_iteration_);
  }

  // These call `take<is_first>(masked, target)`, which advances `step`. Most steps run in a branch-free inner loop.
  template <class Take>
  __device__ __forceinline__ void follow_band(const Item& item, int last_row_tile, int inner_heads, DqTarget target,
                                              BackwardStep& step, const Take& take) {
    const Range unmasked{uniform(item.unmasked.begin), uniform(item.unmasked.end)};
    const auto is_masked = [&] { return !unmasked.covers(step.first_query(), kBackwardBlockM); };
    wait_for_keys();
    take.template operator()<true>(is_masked(), target);
#pragma unroll 1
    while (true) {
      if (step.row_tile < last_row_tile) {
        if (!step.start_pass(inner_heads, params_.plan.heads_per_item)) return;
        step.row_tile = uniform(item.row_tiles.end) - 1;
      }
      if (target != DqTarget::kAccumulator || is_masked()) {
        take.template operator()<false>(is_masked(), target);
        continue;
      }
      const int last_unmasked = max(last_row_tile, ceil_div(unmasked.begin, kBackwardBlockM));
#pragma unroll 1
      do {
        take.template operator()<false>(false, DqTarget::kAccumulator);
      } while (step.row_tile >= last_unmasked);
    }
  }

  template <class Take>
  __device__ __forceinline__ void follow_mask(const Item& item, int inner_heads, BackwardStep& step, const Take& take) {
    constexpr DqTarget kTarget = DqTarget::kAccumulator;
    const TiledMask& mask = params_.mask;
    const uint32_t first_tile = uniform(item.mask.block_row.first_tile(mask));
    const auto bits_of = [&](int row_tile) {
      const uint32_t* words = mask.bits + uint64_t{first_tile + row_tile} * TiledMask::kBackwardTileWords;
      return KeptSlots{words[kWide ? cluster_rank() * kWarpgroupThreads + thread_in_warpgroup() : threadIdx.x]};
    };
    int run_number = 0;
    TileRun run = read_run<true>(mask, item.mask.block_row, 0);
    const KeptSlots first_bits = run.is_partial() ? bits_of(step.row_tile) : KeptSlots{~0u};
    wait_for_keys();
    if (uniform(item.mask.unseen_keys.any())) clear_unseen_keys(item);
    take.template operator()<true>(first_bits, kTarget);
#pragma unroll 1
    while (true) {
      if (step.row_tile < run.begin) {
        run = read_run<true>(mask, item.mask.block_row, ++run_number);
        if (run.end() == 0) {
          if (!step.start_pass(inner_heads, params_.plan.heads_per_item)) return;
          run = read_run<true>(mask, item.mask.block_row, run_number = 0);
        }
        step.row_tile = run.end() - 1;
      }
      if (run.is_partial()) {
        // The first GEMM of a step is too short to hide a load, so the bits are loaded a step ahead.
        KeptSlots next_bits = bits_of(step.row_tile);
#pragma unroll 1
        do {
          BackwardStep next = step;
          next.advance(inner_heads);
          take.template operator()<false>(std::exchange(next_bits, bits_of(max(next.row_tile, run.begin))), kTarget);
        } while (step.row_tile >= run.begin);
      } else {
#pragma unroll 1
        do {
          take.template operator()<false>(false, kTarget);
        } while (step.row_tile >= run.begin);
      }
    }
  }

  // A probability of 0 does not stop a NaN in their rows from reaching dS and dQ.
  __device__ __forceinline__ void clear_unseen_keys(const Item& item) const {
    const int row = thread_in_warpgroup();
    if (row < kBlockN && item.mask.is_unseen((kWide ? cluster_rank() * kBlockN : 0) + row))
      warpgroup_ == 0 ? clear_row(smem_.k, row) : clear_row(smem_.v, row);
    fence_proxy_async();
    named_barrier_sync<1, kConsumers * kWarpgroupThreads>();
    __syncwarp();
  }

  __device__ __forceinline__ void write_result(const Sequence& sequence, const GradQ& grad_q, uint32_t record) const {
    const uint32_t heads = params_.sizes.q_heads, first_query = record / heads * kBackwardBlockM;
    const int first_feature = part_of(warpgroup_) * kGradQColumns;
    if constexpr (kWide) {
      write_transposed_grad_q<T>(params_, sequence, first_query, record % heads, first_feature + warp_row(), grad_q);
    } else {
      write_grad_q<T>(params_, sequence, first_query + warp_row(), record % heads, first_feature, grad_q);
    }
  }

  __device__ __forceinline__ void add_grad_q(const Item& item, const GradQ& grad_q, uint32_t record, DqTarget target) {
    smem_.score_pipeline.release(iteration_ - 1);
    if constexpr (kWide)
      arrive_at_peer(smem_.score_pipeline.empty_barriers[smem_.score_pipeline.stage(iteration_ - 1)],
                     lane_index() == 0);
    if (target != DqTarget::kAccumulator) {
      if (kWide || target == DqTarget::kResult) return write_result(item.work.sequence, grad_q, record);
      const auto scaled = [&](int half, int slot) { return grad_q(half, slot) * params_.scale; };
      return store_raw_fragment(make_fragment<T, kGradQColumns>(scaled),
                                part_partial<kGradQColumns>(params_.plan, record, warpgroup_));
    }
    const bool has_adder = !kWide || has_adders();
    if (has_adder) smem_.add_pipelines[warpgroup_].wait(add_iteration_);
    if constexpr (kStagedVectors > 0) {
#pragma unroll
      for (int vector = 0; vector < kStagedVectors; ++vector) {
        if (kHeadDim % 64 != 0 && warpgroup_ * kGradQColumns + 8 * vector >= kHeadDim) break;
        const float* values = grad_q.values + 4 * vector;
        smem_.staged[warpgroup_].vectors[vector][thread_in_warpgroup()] = {values[0], values[1], values[2], values[3]};
      }
    }
    auto& sums = part_sums<kGradQColumns, kParts>(params_.plan, record, part_of(warpgroup_));
#pragma unroll
    for (int vector = kStagedVectors; vector < kGradQColumns / 8; ++vector) {
      sums.add(vector, warp_in_warpgroup(), grad_q.values + 4 * vector);
    }
    smem_.add_pipelines[warpgroup_].release(add_iteration_++, has_adder);
  }

  // A batch of steps shares the latency of an atomic and a fence. The first is short, since it is waited for.
  __device__ __forceinline__ static int end_of_batch(int first) { return first + (first == 0 ? 2 : 4); }

  // The first block to claim a tile of the accumulator clears it. It waits for nothing meanwhile, so the others' wait
  // ends.
  __device__ __forceinline__ void clear_sums(const Item& item) {
    StepCursor cursor(item);
#pragma unroll 1
    for (int first = 0; first < item.steps; first = end_of_batch(first)) {
      const int index = first + lane_index(), end = min(end_of_batch(first), item.steps);
      BackwardStep step{};
#pragma unroll 1
      for (int other = first; other < end; ++other, cursor.advance(params_, item)) {
        if (other == index) step = cursor;
      }
      const bool exists = index < end;
      const uint32_t target = step.record(params_.sizes, item.first_target);
      int* const state = reinterpret_cast<int*>(params_.plan.clearing) + target;
      int seen = kCleared;
      if (exists) {
        asm volatile("atom.acquire.gpu.global.cas.b32 %0, [%1], %2, %3;"
                     : "=r"(seen)
                     : "l"(state), "n"(int{kUntouched}), "n"(int{kClaimed})
                     : "memory");
      }
#pragma unroll 1
      for (uint32_t claimed = __ballot_sync(kFullWarpMask, seen == kUntouched); claimed; claimed &= claimed - 1) {
        auto& sums = part_sums<kParts * kGradQColumns, 1>(params_.plan,
                                                          __shfl_sync(kFullWarpMask, target, __ffs(claimed) - 1), 0);
#pragma unroll 4
        for (int vector = lane_index(); vector < sizeof(sums) / sizeof(float4); vector += kWarpSize)
          __stcg(reinterpret_cast<float4*>(&sums) + vector, float4{});
      }
      __syncwarp();
      if (seen == kUntouched) store_release(state, kCleared);
      __syncwarp();
      while (seen == kClaimed) seen = load_acquire(state);
      fence_proxy_async_global();
      smem_.cleared_pipeline.acquire(iteration_++).arrive();
    }
  }

  __device__ __forceinline__ void wait_for_turn(const Item& item, const int* semaphore, int row_tile) const {
    if constexpr (kHasMask) {
      item.mask.wait_semaphore(params_.mask, semaphore, row_tile);
    } else {
      item.wait_semaphore(semaphore, row_tile);
    }
  }

  // A dQ writer warp. It lets its warpgroup add each step's dQ, after the semaphore in deterministic mode, and issues
  // the TMA reduction of what was staged.
  __device__ __forceinline__ void add_staged(const Item& item, int warpgroup) {
    if (item.target != DqTarget::kAccumulator) return;
    Pipeline<1>& pipeline = smem_.add_pipelines[warpgroup];
    const bool is_leader = elect_one();
    int* unreleased = nullptr;
    int index = 0, cleared = 0;
#pragma unroll 1
    for (StepCursor step(item); step.row_tile >= item.row_tiles.begin; step.advance(params_, item)) {
      const uint32_t record = step.record(params_.sizes, item.first_record);
      int* semaphore =
          params_.plan.semaphores ? params_.plan.semaphores + kMaxGradQParts * record + part_of(warpgroup) : nullptr;
      if (!kWide && index++ == cleared) {
        cleared = end_of_batch(cleared);
        smem_.cleared_pipeline.wait(iteration_);
        smem_.cleared_pipeline.release(iteration_++);
      }
      if (semaphore) wait_for_turn(item, semaphore, step.row_tile);
      pipeline.full_barriers[0].arrive();
      pipeline.empty_barriers[0].wait(add_iteration_++);
      if constexpr (kStagedVectors > 0) {
        auto& sums = part_sums<kGradQColumns>(params_.plan, step.record(params_.sizes, item.first_target), warpgroup);
        fence_proxy_async();  // here, so that the writers need not wait for their stores
        const int vectors =
            min(kStagedVectors, (params_.sizes.key_dim - warpgroup * kGradQColumns) / 8);  // the rest are zeros
        if (is_leader && vectors > 0)
          bulk_reduce_add(reinterpret_cast<PartSums<kStagedVectors>&>(sums), smem_.staged[warpgroup],
                          vectors * sizeof(sums.vectors[0]));
        tma_store_commit();
      }
      if (unreleased) {  // a step late, when its additions have long landed
        tma_store_wait<1>();
        if (is_leader) item.release_semaphore(unreleased);
      }
      unreleased = semaphore;
      tma_store_wait_read();
    }
    if (unreleased) {
      tma_store_wait<0>();
      if (is_leader) item.release_semaphore(unreleased);
    }
  }

  // Tells the postprocess kernel, which may be running, that this warp's part of an item's dQ has been added.
  __device__ __forceinline__ void count_finished(const Item& item) const {
    if (!params_.plan.finished_parts || item.work.sequence.q_length == 0) return;
    tma_store_wait<0>();
    fence_proxy_async_global();
    __syncwarp();
    if (lane_index() == 0) add_release(&params_.plan.finished_parts_of(item.work.entry, item.work.head_split), 1);
  }

  __device__ __forceinline__ void load_queries(const Item& item, StepCursor& step) {
    const Sizes& sizes = params_.sizes;
    const int head = step.head(item), stage = smem_.q_pipeline.stage(iteration_);
    Barrier& q_full = smem_.q_pipeline.acquire(iteration_).arrive_expect_tx(sizeof(smem_.q[0]) + sizeof(RowStats));
    item.q.load(sizes, smem_.q[stage], step.first_query(), head, head, q_full);
    bulk_load(smem_.row_stats[stage], params_.plan.row_stats[step.record(sizes, item.first_record)], q_full);
    Barrier& grad_out_full = smem_.grad_out_pipeline.acquire(iteration_++).arrive_expect_tx(sizeof(smem_.grad_out[0]));
    item.grad_out.load(smem_.grad_out[stage], step.first_query(), head, grad_out_full);
    step.advance(params_, item);
  }

  // K and V are the last buffers that the previous item frees, so they wait in L2 while the first queries load.
  __device__ __forceinline__ void load(const Maps& maps, const Item& item) {
    int steps_left = item.steps;
    smem_.queue.request_next(steps_left <= 1);
    if (steps_left == 0) return;
    const TokenSpan keys = item.work.sequence.keys();
    TmaView(maps.k.main, keys).prefetch(item.first_key, item.key_head, params_.sizes.main_dim, kKeyAtom);
    TmaView(maps.v, keys).prefetch(item.first_key, item.key_head, params_.sizes.value_dim);
    StepCursor step(item);
    load_queries(item, step);

    Barrier& v_full = smem_.v_pipeline.acquire(item_iteration_).arrive_expect_tx(sizeof(smem_.v));
    TmaView(maps.v, item.work.sequence.keys()).load(smem_.v, item.first_key, item.key_head, v_full);
    Barrier& k_full = smem_.k_pipeline.acquire(item_iteration_++).arrive_expect_tx(sizeof(smem_.k));
    SplitView(maps.k, item.work.sequence.keys()).load(params_.sizes, smem_.k, item.first_key, item.key_head, 0, k_full);
#pragma unroll 1
    while (--steps_left > 0) {
      smem_.queue.request_next(steps_left == 1);
      load_queries(item, step);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    backward_sm90(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params, maps);
}

template <class Kernel>
cudaError_t launch_backward_variant(const BackwardParams& params, cudaStream_t stream) {
  Maps maps{};
  const HeadShape out_shape{params.geometry.q_tokens, params.sizes.q_heads, params.sizes.value_dim,
                            params.geometry.dilation};
  TORCHWELD_TRY(make_maps(maps, params, {kBackwardBlockM}, {Kernel::kBlockN, Kernel::kKeyAtom}, {Kernel::kBlockN}));
  TORCHWELD_TRY(make_tensor_map(maps.grad_out, params.grad_out, out_shape, {kBackwardBlockM}));
  const Grid grid{params.plan.scheduler.blocks * Kernel::kBlocks, kThreads, sizeof(typename Kernel::SharedStorage),
                  Kernel::kBlocks};
  return launch(backward_sm90<Kernel>, grid, stream, params, maps);
}

}  // namespace torchweld::attention
