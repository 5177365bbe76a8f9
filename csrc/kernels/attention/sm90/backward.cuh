// Attention backward on Hopper, for head sizes up to 192/128.
//
// Tiling:  persistent blocks keep 128 keys and stream tiles of 64 queries. Scores are transposed, so that P and dS feed
//          dV and dK from registers. dS also passes through shared memory to make dQ, one step late, so that the
//          warpgroups never wait for each other and one's products cover the other's exponentials.
// Roles:   one thread draws work and loads. Two warpgroups own 64 keys of dK and dV, and half the columns of dQ, each.
//          If the order of additions to dQ must be fixed, one more warp for each warpgroup keeps it.
// Memory:  at 192/128, K 48 + V 32 + Q 2 x 24 + dO 2 x 16 + dS 3 x 16 KB.
#pragma once

#include "kernels/attention/key_rows.cuh"
#include "kernels/attention/sm90/common.cuh"
#include "kernels/common/atomic.cuh"

namespace torchweld::attention {

template <class T, int kKeyDim, int kValueDim, bool kGeneral, int kVariant>
class Backward {
 public:
  static constexpr int kKeys = kConsumers * kWarpgroupRows;
  static constexpr int kGradQColumns = kKeyDim / kConsumers;
  static constexpr int kKeySlab = kGradQColumns % 64 == 0 ? 64 : 32;  // each warpgroup's columns must start a slab
  static constexpr bool kRoomy = kKeyDim <= 128 && !kGeneral;
  static constexpr int kOverlap = kVariant & 3;
  static constexpr int kStagedColumns = (kVariant & 4) ? (kGradQColumns < 64 ? kGradQColumns : 64) : 0;
  static constexpr bool kSkip = kVariant & 8;
  static constexpr int kStages = kKeyDim == 64 ? 4 : kKeyDim == 128 && !kStagedColumns ? 3 : 2;
  static constexpr int kScoreStages = kKeyDim == 192 && kStagedColumns ? 2 : 3;

  struct Shared {
    Tile<kKeys, kKeyDim, kKeySlab> k;
    Tile<kKeys, kValueDim> v;
    Tile<kBackwardRows, kKeyDim> q[kStages];
    Tile<kBackwardRows, kValueDim> grad_out[kStages];
    Tile<kKeys, kBackwardRows> grad_scores[kScoreStages];
    WarpSums<kStagedColumns ? kStagedColumns : 8> staged[kConsumerWarps];
    RowTerms row_terms[kStages];
    Ring<1> k_ring, v_ring;
    Ring<kStages> q_ring, grad_out_ring;
    Ring<kScoreStages> score_ring;
    Ring<1> adding[kConsumers];
    WorkQueue<BackwardItem> queue;
  };
  static_assert(sizeof(Shared) <= kSharedMemoryBytes);

  __device__ __forceinline__ Backward(const BackwardParams& params) : params_(params), shared_(dynamic_shared<Shared>()) {}

  __device__ __forceinline__ void run(const Maps& maps) {
    if (threadIdx.x == 0) {
      shared_.k_ring.init(kConsumerWarps);
      shared_.v_ring.init(kConsumerWarps);
      shared_.q_ring.init(kConsumerWarps);
      shared_.grad_out_ring.init(kConsumerWarps);
      shared_.score_ring.init(kConsumerWarps, kConsumerWarps);
      for (Ring<1>& ring : shared_.adding) ring.init(kWarpgroupWarps);
      shared_.queue.ring.init(kConsumerWarps + (params_.plan.turns ? kConsumers : 0));
    }
    publish_barriers();

    warpgroup_ = warpgroup_index();
    if (warpgroup_ == kConsumers) {
      shrink_registers<24>();
      const int warp = uniform(warp_in_warpgroup());
      if (warp == kConsumers && elect_one()) {
        shared_.queue.lead(
            params_.geometry, params_.plan.schedule, [&](const Work& work) { return BackwardItem(params_, work, kKeys); },
            [&](const BackwardItem& item) { load(maps, item); });
      }
      if (warp < kConsumers && params_.plan.turns) shared_.queue.follow([&](const BackwardItem& item) { keep_order(item, warp); });
    } else {
      grow_registers<240>();
      shared_.queue.follow([&](const BackwardItem& item) { compute(item); });
    }
  }

 private:
  using GradQ = Accumulator<kGradQColumns>;

  __device__ __forceinline__ void load(const Maps& maps, const BackwardItem& item) {
    if (item.row_tiles.size() == 0) return;
    const Sizes& sizes = params_.sizes;
    const Sequence& sequence = item.work.sequence;
    bool needs_keys = true;
#pragma unroll 1
    for (BackwardStep step{item.row_tiles.end - 1}; step.row_tile >= item.row_tiles.begin; step.advance(sizes.group()), ++turn_) {
      const int head = step.head(sizes, item), stage = shared_.q_ring.stage(turn_);
      Barrier& q_filled = shared_.q_ring.acquire(turn_).expecting(sizeof(shared_.q[0]) + sizeof(RowTerms));
      SplitView(maps.q, sizes, sequence.queries()).load(shared_.q[stage], step.first_query(), head, head, q_filled);
      load_object(shared_.row_terms[stage], params_.plan.row_terms[step.record(sizes, item.first_record)], q_filled);
      Barrier& grad_filled = shared_.grad_out_ring.acquire(turn_).expecting(sizeof(shared_.grad_out[0]));
      SpanView(maps.grad_out, sequence.queries()).load(shared_.grad_out[stage], step.first_query(), head, grad_filled);
      if (!needs_keys) continue;

      // These buffers are the last that the previous item frees, so they come after the first queries.
      needs_keys = false;
#pragma unroll 1
      for (int feature = 0; feature < sizes.main_dim; feature += kKeySlab) {
        SpanView(maps.k.main, sequence.keys()).prefetch_box(item.first_key, item.work.lane, feature);
      }
      Barrier& v_filled = shared_.v_ring.acquire(item_turn_).expecting(sizeof(shared_.v));
      SpanView(maps.v, sequence.keys()).load(shared_.v, item.first_key, item.work.lane, v_filled);
      Barrier& k_filled = shared_.k_ring.acquire(item_turn_++).expecting(sizeof(shared_.k));
      SplitView(maps.k, sizes, sequence.keys()).load(shared_.k, item.first_key, item.work.lane, 0, k_filled);
    }
  }

  // Lets one warpgroup add to a tile of dQ only after the key tile before it has. That tile was drawn earlier by a
  // block that is running, so the wait always ends.
  __device__ __forceinline__ void keep_order(const BackwardItem& item, int warpgroup) {
    const int key_tile = item.work.tile;
    const Range contested = key_tile == 0 ? Range{} : row_tiles_of(Mask(params_.geometry.band, item.work.sequence), key_tile - 1, kKeys);
    Ring<1>& adding = shared_.adding[warpgroup];
#pragma unroll 1
    for (BackwardStep step{item.row_tiles.end - 1}; step.row_tile >= item.row_tiles.begin; step.advance(params_.sizes.group())) {
      int* next_to_add = params_.plan.turns + 2 * step.record(params_.sizes, item.first_record) + warpgroup;
      if (lane_index() == 0) {
        while (contested.contains(step.row_tile) && load_acquire(next_to_add) != key_tile) {
        }
        adding.filled[0].arrive();
        adding.drained[0].wait(turn_++);
        store_release(next_to_add, key_tile + 1);
      }
    }
  }

  __device__ __forceinline__ void start_grad_q(GradQ& grad_q) const {
    const auto& grad_scores = shared_.grad_scores[shared_.score_ring.wait(turn_ - 1)];
    multiply<T>(grad_q, columns(grad_scores), columns(shared_.k, warpgroup_ * kGradQColumns));
  }

  __device__ __forceinline__ void add_grad_q(const GradQ& grad_q, uint32_t record) const {
    shared_.score_ring.release(turn_ - 1);
    if (kSkip && params_.scale != 77.f) return;
    auto& sums = warp_sums<kGradQColumns>(params_.plan, record);
    if (params_.plan.turns) shared_.adding[warpgroup_].wait(turn_ - 1);
    if constexpr (kStagedColumns > 0) {
      auto& staged = shared_.staged[threadIdx.x / kWarpSize];
      wait_for_store_sources();
      __syncwarp();
#pragma unroll
      for (int vector = 0; vector < kStagedColumns / 8; ++vector) {
        const float* values = grad_q.values + 4 * vector;
        staged.vectors[vector][lane_index()] = {values[0], values[1], values[2], values[3]};
      }
      fence_for_async_reads();
      __syncwarp();
      if (lane_index() == 0) {
        add_object(reinterpret_cast<WarpSums<kStagedColumns>&>(sums), staged);
        commit_stores();
      }
    }
#pragma unroll
    for (int vector = kStagedColumns / 8; vector < sums.kVectors; ++vector) add_to_global(sums.vectors[vector][lane_index()], grad_q.values + 4 * vector);
    if (params_.plan.turns) shared_.adding[warpgroup_].release(turn_ - 1);
  }

  __device__ __forceinline__ void compute(const BackwardItem& item) {
    const Sizes& sizes = params_.sizes;
    const int first_row = warpgroup_ * kWarpgroupRows;
    const Range row_tiles{uniform(item.row_tiles.begin), uniform(item.row_tiles.end)};
    const Range unmasked{uniform(item.unmasked.begin), uniform(item.unmasked.end)};
    const int first_record = uniform(item.first_record), group = uniform(sizes.group());
    Accumulator<kKeyDim> grad_k{};
    Accumulator<kValueDim> grad_v{};

    if (row_tiles.size() > 0) {
      BackwardStep step{row_tiles.end - 1};
      uint32_t previous_record = 0;
      const auto take_step = [&]<bool kFirst>() {
        const uint32_t stage = shared_.q_ring.wait(turn_);
        const auto start_grad_weights = [&](Accumulator<kBackwardRows>& grad_weights) {
          if constexpr (kFirst) shared_.v_ring.wait(item_turn_);
          multiply<T>(grad_weights, rows(shared_.v, first_row), rows(shared_.grad_out[stage]));
        };
        Accumulator<kBackwardRows> scores, grad_weights;
        if constexpr (kFirst) shared_.k_ring.wait(item_turn_);
        multiply<T>(scores, rows(shared_.k, first_row), rows(shared_.q[stage]));
        shared_.grad_out_ring.wait(turn_);
        if constexpr (kRoomy) start_grad_weights(grad_weights);
        finish<kRoomy>(scores);

        const bool masked = step.first_query() < unmasked.begin || step.first_query() + kBackwardRows > unmasked.end;
        const Weights<T, kGeneral, kBackwardRows> weights(params_, item, step, masked, item.first_key + first_row + warp_row(), scores,
                                                          shared_.row_terms[stage].log2_sum);
        if constexpr (!kRoomy && !kGeneral) start_grad_weights(grad_weights);
        multiply_add<T>(grad_v, weights.kept, columns(shared_.grad_out[stage]));
        if constexpr (kGeneral) {
          finish(grad_v);  // frees the registers of P
          start_grad_weights(grad_weights);
        }
        finish<!kGeneral>(grad_weights);

        const auto grad_scores = weights.score_gradients(params_, grad_weights, shared_.row_terms[stage].delta);
        Barrier& scores_filled = shared_.score_ring.acquire(turn_);
        auto& score_tile = shared_.grad_scores[shared_.score_ring.stage(turn_)];
        store_fragment(grad_scores, score_tile, first_row + warp_row());
        fence_for_async_reads();
        scores_filled.arrive_as_warp();

        GradQ grad_q;
        if constexpr (kFirst || kOverlap == 0) {
          multiply_add<T>(grad_k, grad_scores, columns(shared_.q[stage]));
          finish(grad_k, grad_v);
          shared_.grad_out_ring.release(turn_);
          shared_.q_ring.release(turn_);
          if constexpr (!kFirst) {
            start_grad_q(grad_q);
            finish(grad_q);
            add_grad_q(grad_q, previous_record);
          }
        } else {
          finish(grad_v);
          shared_.grad_out_ring.release(turn_);
          start_grad_q(grad_q);
          if constexpr (kOverlap == 1) {
            multiply_add<T>(grad_k, grad_scores, columns(shared_.q[stage]));
          } else {
            sync_warpgroups(1 + warpgroup_, 1);
            multiply_add<T>(grad_k, rows(score_tile, first_row), columns(shared_.q[stage]));
          }
          finish<1>(grad_q);
          add_grad_q(grad_q, previous_record);
          finish(grad_k);
          shared_.q_ring.release(turn_);
        }
        previous_record = step.record(sizes, first_record);
        step.advance(group);
        ++turn_;
      };
      take_step.template operator()<true>();
#pragma unroll 1
      while (step.row_tile >= row_tiles.begin) take_step.template operator()<false>();

      shared_.v_ring.release(item_turn_);
      GradQ grad_q;
      start_grad_q(grad_q);
      finish(grad_q);
      shared_.k_ring.release(item_turn_++);
      add_grad_q(grad_q, previous_record);
    }
    write_grad_v<T>(params_, item.work, item.first_key + first_row + warp_row(), grad_v);
    write_grad_k<T>(params_, item.work, item.first_key + first_row + warp_row(), grad_k);
    if constexpr (kStagedColumns > 0) wait_for_store_sources();
  }

  const BackwardParams& params_;
  Shared& shared_;
  int warpgroup_;
  uint32_t item_turn_ = 0, turn_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) backward_sm90(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params).run(maps);
}

template <int kKeyDim, int kValueDim>
cudaError_t launch_backward_kernel(const BackwardParams& params, cudaStream_t stream) {
  const auto run = [&]<class Kernel>() {
    Maps maps{};
    const HeadShape out_shape{params.geometry.q_tokens, params.sizes.q_heads, params.sizes.value_dim, params.geometry.dilation};
    TORCHWELD_TRY(make_maps(maps, params, {kBackwardRows}, {Kernel::kKeys, Kernel::kKeySlab}));
    TORCHWELD_TRY(make_head_map(maps.grad_out, params.grad_out, out_shape, {kBackwardRows}));
    return launch(backward_sm90<Kernel>, {params.plan.schedule.blocks, kThreads, sizeof(typename Kernel::Shared)}, stream, params, maps);
  };
  if constexpr (kKeyDim > 64) switch (knob("BWD", 0)) {
#define V(n) case n: return run.template operator()<Backward<bfloat16, kKeyDim, kValueDim, false, n>>();
    V(2) V(4) V(6) V(8) V(10)
    case 1: return run.template operator()<Backward<bfloat16, kKeyDim, kValueDim, false, kKeyDim == 128 ? 1 : 0>>();
    case 5: return run.template operator()<Backward<bfloat16, kKeyDim, kValueDim, false, kKeyDim == 128 ? 5 : 0>>();
  }
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return params.is_general() ? run.template operator()<Backward<T, kKeyDim, kValueDim, true, 0>>()
                               : run.template operator()<Backward<T, kKeyDim, kValueDim, false, 0>>();
  });
}

}  // namespace torchweld::attention
