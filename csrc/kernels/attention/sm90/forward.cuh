// Attention forward on Hopper, warp-specialized as in FlashAttention-3.
//
// Tiling:  persistent blocks take kBlockM = 128 query rows at a time, and loop over tiles of 128 keys (80 at head size
//          256 in 16 bits). With kBlockM = 192, a tile has 96 keys if values are wider than 64.
// Roles:   one warp runs the tile scheduler, and one producer thread issues TMA loads. Each consumer warpgroup owns 64
//          rows. The consumers ping-pong: each computes its softmax while the tensor cores run its own PV GEMM and the
//          others' two GEMMs. In FP8, two more warps transpose V. With a mask, one more clears the rows of V that no
//          query sees.
// Memory:  Q, and two stages each of K and V: 48 + 96 + 64 KB at 192/128. Heads up to 96 have three stages if kBlockM
//          is 128. The output is stored straight from registers, so the next item's loads overlap it. FP8 also keeps
//          the transposed V and the spilled accumulator.
#pragma once

#include <utility>

#include "kernels/attention/mask_cursor.cuh"
#include "kernels/attention/query_rows.cuh"
#include "kernels/attention/sm90/float8.cuh"

namespace torchweld::attention {

template <class T, int kHeadDim, int kHeadDimV, bool kHasSoftcapOrDropout, bool kLargeBlockM, bool kHasMask = false>
class Forward {
 public:
  static constexpr int kNumbers = kNumbersInElement<T>;
  static constexpr bool kFloat8 = kNumbers == 2;
  static constexpr int kBlockM = kLargeBlockM ? kLargeForwardBlockM : kForwardBlockM;
  static constexpr int kBlockN = kLargeBlockM && kHeadDimV > 64 ? 96 : kFloat8 ? 128 : forward_block_n_sm90(kHeadDim);
  static constexpr int kConsumers = kBlockM / kWarpgroupRows, kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kLargeBlockM ? 32 : kFloat8 ? 24 : 40;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;
  static constexpr int kKeyAtom = 64 / kNumbers, kValueAtom = kHeadDimV / kNumbers < 64 ? 32 : 64;
  static constexpr int kStages = !kFloat8 && !kLargeBlockM && kHeadDim <= 96 ? 3 : 2;
  static constexpr bool kPingPong = !kFloat8 || kHasSoftcapOrDropout || kHeadDim > 128;
  using Spilled = SpilledSums<kHeadDimV, kConsumers * kWarpgroupThreads>;

  struct Item {
    WorkTile work;
    ForwardItem extent;
    std::conditional_t<kHasMask, ForwardMask, NoMask> mask;
  };

  struct SharedStorage {
    Tile<kBlockM, kHeadDim / kNumbers, kKeyAtom> q;
    Tile<kBlockN, kHeadDim / kNumbers, kKeyAtom> k[kStages];
    Tile<kBlockN, kHeadDimV / kNumbers, kValueAtom> v[kStages];
    std::conditional_t<kFloat8, Tile<kHeadDimV, kBlockN / 2>, char> transposed_v[kStages];
    std::conditional_t<kFloat8, typename Spilled::SharedStorage, char> spilled_sums;
    Pipeline<1> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline, transposed_pipeline;
    Barrier values_cleared[kStages];
    WorkQueue<Item> queue;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ explicit Forward(const ForwardParams& params)
      : params_(params), smem_(dynamic_smem<SharedStorage>()), warpgroup_(warpgroup_index()) {}

  __device__ __forceinline__ void run(const Maps& maps) {
    if (threadIdx.x == 0) {
      smem_.q_pipeline.init(kConsumerWarps);
      smem_.k_pipeline.init(kConsumerWarps);
      smem_.v_pipeline.init(kFloat8 ? kTransposingWarps : kConsumerWarps);
      smem_.transposed_pipeline.init(kConsumerWarps, kTransposingWarps);
      if constexpr (kHasMask) {
        for (Barrier& barrier : smem_.values_cleared) barrier.init(kWarpSize);
      }
      smem_.queue.init(kConsumerWarps + kFloat8 * kTransposingWarps + kHasMask);
    }
    sync_after_barrier_init();

    if (warpgroup_ == kConsumers) {
      warpgroup_reg_dealloc<kProducerRegisters>();
      const int warp = uniform(warp_in_warpgroup());
      if constexpr (kFloat8) {
        if (warp > 0 && warp <= kTransposingWarps)
          return smem_.queue.for_each_item([&](const Item& item) { transpose(item, warp - 1); });
      }
      if constexpr (kHasMask) {
        if (warp == 1) return smem_.queue.for_each_item([&](const Item& item) { clear_unseen_values(item); });
      }
      if (warp == kSchedulerWarp) {
        smem_.queue.run_scheduler(
            params_.geometry, params_.plan.scheduler, /*adjacent_tiles=*/1,
            [&](uint32_t iteration) { return params_.plan.scheduler.fetch_next(iteration == 0); },
            [&](Item& item, const WorkTile& work) {
              item.work = work;
              // A mask's tiles start at multiples of kBlockM, and this block_n moves no query from there.
              item.extent = {params_.geometry.band, params_.plan, work, kHasMask ? kBlockM : kBlockN};
              if constexpr (kHasMask) {
                item.mask.load(params_, work, item.extent);
                item.extent.steps = item.mask.steps;
              }
            },
            [](const Item&) {});
      } else if (warp == 0 && elect_one()) {
        prefetch_descriptors(maps);
        smem_.queue.template for_each_item<true>([&](const Item& item) { load(maps, item); });
      }
    } else {
      warpgroup_reg_alloc<kConsumerRegisters>();
      if (warpgroup_ == kConsumers - 1) ping_pong_arrive();
      smem_.queue.for_each_item([&](const Item& item) {
        if constexpr (kHasMask) {
          compute_masked(item);
        } else {
          compute(item);
        }
      });
    }
  }

 private:
  __device__ __forceinline__ void load(const Maps& maps, const Item& item) {
    const int steps = item.extent.steps, head = item.extent.first_head, key_head = head / params_.sizes.group();
    if (steps == 0) return smem_.queue.request_next();
    const SplitView k(maps.k, item.work.sequence.keys());
    const TmaView v(maps.v, item.work.sequence.keys());
    [[maybe_unused]] KeyTileCursor cursor;
    int key = item.extent.first_key, previous_key = 0;
    if constexpr (kHasMask) {
      cursor = item.mask.first;
      key = cursor.tile * kBlockN;
    }
    // Keys run one tile ahead of values, as they are used.
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      const uint32_t iteration = kv_iteration_ + step;
      smem_.queue.request_next(step == steps - 1);
      if (step < steps) {
        Barrier& full_barrier = smem_.k_pipeline.acquire(iteration).arrive_expect_tx(sizeof(smem_.k[0]));
        k.load<kNumbers>(params_.sizes, smem_.k[smem_.k_pipeline.stage(iteration)], key, key_head, 0, full_barrier);
      }
      if (step == 0) {
        const int box_rows = params_.plan.scheduler.tiling.tile_tokens * params_.plan.packed_heads;
        Barrier& full_barrier =
            smem_.q_pipeline.acquire(q_iteration_++).arrive_expect_tx(box_rows * sizeof(smem_.q) / kBlockM);
        SplitView(maps.q, item.work.sequence.queries())
            .load<kNumbers>(params_.sizes, smem_.q, item.extent.first_query, head, head, full_barrier);
      } else {
        Barrier& full_barrier = smem_.v_pipeline.acquire(iteration - 1).arrive_expect_tx(sizeof(smem_.v[0]));
        v.load(smem_.v[smem_.v_pipeline.stage(iteration - 1)], kHasMask ? previous_key : key - kBlockN, key_head,
               full_barrier);
      }
      if constexpr (kHasMask) {
        cursor.advance(params_.mask, item.mask.block_row);
        previous_key = std::exchange(key, cursor.tile * kBlockN);
      } else {
        key += kBlockN;
      }
    }
    kv_iteration_ += steps;
  }

  // The mask replaces the scores of such keys, but a probability of 0 does not stop a NaN among their values.
  __device__ __forceinline__ void clear_unseen_values(const Item& item) {
    KeyTileCursor cursor = item.mask.first;
#pragma unroll 1
    for (int step = 0; step < item.extent.steps; ++step, ++kv_iteration_) {
      const UnseenKeys unseen = cursor.run.is_partial() ? item.mask.unseen_keys[cursor.tile] : UnseenKeys{};
      const uint32_t stage = smem_.v_pipeline.wait(kv_iteration_);
      if (unseen.any()) {
#pragma unroll
        for (int word = 0; word < ceil_div(kBlockN, kWarpSize); ++word) {
          if (unseen.words[word] >> lane_index() & 1) clear_row(smem_.v[stage], word * kWarpSize + lane_index());
        }
        fence_proxy_async();
      }
      smem_.values_cleared[stage].arrive();
      cursor.advance(params_.mask, item.mask.block_row);
    }
  }

  __device__ __forceinline__ void transpose(const Item& item, int warp) {
#pragma unroll 1
    for (int step = 0; step < item.extent.steps; ++step, ++kv_iteration_) {
      const uint32_t stage = smem_.v_pipeline.wait(kv_iteration_);
      Barrier& full_barrier = smem_.transposed_pipeline.acquire(kv_iteration_);
      transpose_values(smem_.v[stage], smem_.transposed_v[stage], warp);
      fence_proxy_async();
      full_barrier.arrive();
      smem_.v_pipeline.release(kv_iteration_);
    }
  }

  // Ping-pong: the warpgroups issue their GEMMs in a fixed order, which keeps one's softmax under the others' GEMMs.
  // The shortest GEMMs need no such order.
  __device__ __forceinline__ void ping_pong_wait() const {
    if constexpr (kPingPong) sync_warpgroups(1 + warpgroup_, 2);
  }
  __device__ __forceinline__ void ping_pong_arrive() const {
    if constexpr (kPingPong) arrive_warpgroups(warpgroup_ == kConsumers - 1 ? 1 : 2 + warpgroup_, 2);
  }

  __device__ __forceinline__ void issue_qk(Accumulator<kBlockN>& scores) const {
    wgmma<T>(scores, rows(smem_.q, warpgroup_ * kWarpgroupRows), rows(smem_.k[smem_.k_pipeline.stage(kv_iteration_)]));
  }

  __device__ __forceinline__ void release_keys(bool was_last) {
    smem_.k_pipeline.release(kv_iteration_++);
    smem_.q_pipeline.release(q_iteration_, was_last);
  }

  __device__ __forceinline__ auto& value_pipeline() const {
    return kFloat8 ? smem_.transposed_pipeline : smem_.v_pipeline;
  }

  __device__ __forceinline__ void issue_pv(Accumulator<kHeadDimV>& out,
                                           const Fragment<T, kBlockN / kNumbers>& probs) const {
    const uint32_t stage = value_pipeline().wait(kv_iteration_ - 1);
    if constexpr (kHasMask) smem_.values_cleared[stage].wait((kv_iteration_ - 1) / kStages);
    if constexpr (kFloat8) {
      wgmma_accumulate<T>(out, probs, rows(smem_.transposed_v[stage]));
    } else {
      wgmma_accumulate<T>(out, probs, columns(smem_.v[stage]));
    }
  }

  __device__ __forceinline__ auto make_spilled_sums() const {
    if constexpr (kFloat8) {
      return Spilled(smem_.spilled_sums);
    } else {
      return nullptr;
    }
  }

  __device__ __forceinline__ void gemm_first_qk(Accumulator<kBlockN>& scores, bool is_last) {
    smem_.q_pipeline.wait(q_iteration_);
    smem_.k_pipeline.wait(kv_iteration_);
    issue_qk(scores);
    wgmma_wait(scores);
    release_keys(is_last);
  }

  template <class Probs>
  __device__ __forceinline__ void gemm_last_pv(Accumulator<kHeadDimV>& out, const Probs& probs) {
    issue_pv(out, probs);
    wgmma_wait(out);
    value_pipeline().release(kv_iteration_ - 1);
    ++q_iteration_;
  }

  // Computes S = Q K^T for one tile, and O += P V for the tile before. No branch may come between the second GEMM and
  // its wait, or ptxas forgets that it is still reading `probs`.
  template <class Probs>
  __device__ __forceinline__ void gemm_qk_and_pv(Accumulator<kBlockN>& scores, Accumulator<kHeadDimV>& out,
                                                 const Probs& probs, bool is_last) {
    smem_.k_pipeline.wait(kv_iteration_);
    ping_pong_wait();
    issue_qk(scores);
    issue_pv(out, probs);
    ping_pong_arrive();
    wgmma_wait<1>(scores);
    release_keys(is_last);
    wgmma_wait(out);
    value_pipeline().release(kv_iteration_ - 2);
  }

  __device__ __forceinline__ void compute(const Item& item) {
    ForwardItem extent = item.extent;
    extent.unmasked = {uniform(extent.unmasked.begin), uniform(extent.unmasked.end)};
    extent.first_key = uniform(extent.first_key);
    const int steps = uniform(extent.steps);
    QueryRows<T, kHasSoftcapOrDropout> queries(params_, item.work, extent, warpgroup_ * kWarpgroupRows + warp_row());
    Accumulator<kHeadDimV> out{};

    if (steps > 0) {
      Accumulator<kBlockN> scores;
      gemm_first_qk(scores, steps == 1);
      [[maybe_unused]] auto spilled = make_spilled_sums();
      const auto scaled_max = [&](int half) { return queries.log2_max(half); };
      const auto key_at = [&](int step) { return extent.first_key + step * kBlockN; };
      Accumulator<kHeadDimV> unused{};  // spares the zeros of `out` their rescaling
      auto probs = queries.online_softmax(scores, extent.first_key, unused);
#pragma unroll 1
      for (int step = 1; step < steps;) {
        int end = min(step + queries.template unmasked_tiles<kBlockN>(key_at(step)), steps - 1);
        if constexpr (kFloat8) end = min(end, spilled.next_take(step) + 1);
        bool is_done;
        if (!kHasSoftcapOrDropout && step < end) {
          // A branch costs as much as a dozen exponentials, so masking and rescaling happen outside this loop. ptxas
          // then also starts the softmax under the last GEMM.
#pragma unroll 1
          do {
            gemm_qk_and_pv(scores, out, probs, false);
            is_done = queries.try_unmasked_tile(scores, probs);
          } while (++step < end && is_done);
        } else {
          gemm_qk_and_pv(scores, out, probs, step == steps - 1);
          is_done = queries.try_softmax(scores, key_at(step++), probs);
        }
        queries.finish_softmax(is_done, scores, key_at(step - 1), probs, out);
        if constexpr (kFloat8) spilled.maybe_take(out, step - 1, steps, scaled_max);
      }
      gemm_last_pv(out, probs);
      if constexpr (kFloat8) spilled.give_back(out, steps, scaled_max);
    }
    queries.write(out);
  }

  // The same, with an inner loop for the full tiles of a run and one for the partial ones. A tile's bits are loaded
  // before its GEMMs, which hide the latency.
  __device__ __forceinline__ void compute_masked(const Item& item) {
    const int steps = uniform(item.extent.steps), first_row = warpgroup_ * kWarpgroupRows + warp_row();
    QueryRows<T, kHasSoftcapOrDropout> queries(params_, item.work, item.extent, first_row);
    Accumulator<kHeadDimV> out{};

    if (steps > 0) {
      const ForwardBits bits(params_.mask, item.mask.block_row, first_row);
      KeyTileCursor cursor = item.mask.first.as_uniform();
      Accumulator<kBlockN> scores;
      Accumulator<kHeadDimV> unused{};
      Fragment<T, kBlockN> probs;
      uint2 kept = bits.at(cursor);
      gemm_first_qk(scores, steps == 1);
      queries.cap_and_mask(scores, kept);
      queries.finish_softmax(false, scores, cursor.tile * kBlockN, probs, unused);
#pragma unroll 1
      for (int step = 1; step < steps;) {
        cursor.advance<true>(params_.mask, item.mask.block_row);
        const int step_to_tile = cursor.tile - step, end = min(cursor.run.end() - step_to_tile, steps - 1);
        bool is_done;
        if (kHasSoftcapOrDropout || params_.row_maxima || step >= end) {
          kept = bits.at(cursor);
          gemm_qk_and_pv(scores, out, probs, ++step == steps);
          queries.cap_and_mask(scores, kept);
          is_done = !params_.row_maxima && queries.try_unmasked_tile(scores, probs);
        } else if (cursor.run.is_partial()) {
#pragma unroll 1
          do {
            kept = bits.of_partial(step + step_to_tile);
            gemm_qk_and_pv(scores, out, probs, false);
            queries.cap_and_mask(scores, kept);
            is_done = queries.try_unmasked_tile(scores, probs);
          } while (++step < end && is_done);
        } else {
#pragma unroll 1
          do {
            gemm_qk_and_pv(scores, out, probs, false);
            is_done = queries.try_unmasked_tile(scores, probs);
          } while (++step < end && is_done);
        }
        cursor.tile = step - 1 + step_to_tile;
        queries.finish_softmax(is_done, scores, cursor.tile * kBlockN, probs, out);
      }
      gemm_last_pv(out, probs);
    }
    queries.write(out);
  }

  const ForwardParams& params_;
  SharedStorage& smem_;
  const int warpgroup_;
  uint32_t q_iteration_ = 0, kv_iteration_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    forward_sm90(const __grid_constant__ ForwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params).run(maps);
}

template <class Kernel>
cudaError_t launch_forward_variant(const ForwardParams& params, cudaStream_t stream) {
  Maps maps{};
  const Box query_box{params.plan.scheduler.tiling.tile_tokens, Kernel::kKeyAtom, params.plan.packed_heads};
  TORCHWELD_TRY(make_maps(maps, params, query_box, {Kernel::kBlockN, Kernel::kKeyAtom},
                          {Kernel::kBlockN, Kernel::kValueAtom}, Kernel::kNumbers));
  return launch(forward_sm90<Kernel>,
                {params.plan.scheduler.blocks, Kernel::kThreads, sizeof(typename Kernel::SharedStorage)}, stream,
                params, maps);
}

template <class T, int kHeadDim, int kHeadDimV, bool kHasSoftcapOrDropout>
cudaError_t launch_forward_block_m(const ForwardParams& params, cudaStream_t stream) {
  if constexpr (supports_large_block_m(kHeadDim, kHeadDimV, kNumbersInElement<T> == 2, kHasSoftcapOrDropout)) {
    if (params.plan.has_large_block_m())
      return launch_forward_variant<Forward<T, kHeadDim, kHeadDimV, false, true>>(params, stream);
  }
  return launch_forward_variant<Forward<T, kHeadDim, kHeadDimV, kHasSoftcapOrDropout, false>>(params, stream);
}

template <int kHeadDim, int kHeadDimV>
cudaError_t launch_forward_kernel(const ForwardParams& params, cudaStream_t stream) {
  return with_variant_of_size<kHeadDim>(params, [&]<class T, bool kHasSoftcapOrDropout, bool kHasMask>() {
    if constexpr (kHasMask) {
      return launch_forward_variant<Forward<T, kHeadDim, kHeadDimV, kHasSoftcapOrDropout, false, true>>(params, stream);
    } else {
      return launch_forward_block_m<T, kHeadDim, kHeadDimV, kHasSoftcapOrDropout>(params, stream);
    }
  });
}

template <int kHeadDim, int kHeadDimV>
cudaError_t launch_float8_kernel(const ForwardParams& params, cudaStream_t stream) {
  return params.has_softcap_or_dropout()
             ? launch_forward_block_m<Float8Pair, kHeadDim, kHeadDimV, true>(params, stream)
             : launch_forward_block_m<Float8Pair, kHeadDim, kHeadDimV, false>(params, stream);
}

}  // namespace torchweld::attention
