// Attention forward on Hopper.
//
// Tiling:  persistent blocks take 128 query rows at a time and stream tiles of 128 keys (80 at head size 256).
// Roles:   one thread draws work and loads. Two warpgroups own 64 rows each; each computes its softmax while the tensor
//          cores run the other's two products.
// Memory:  Q, and two stages each of K and V: 48 + 96 + 64 KB at 192/128. Results leave straight from registers, so the
//          next item's loads overlap them.
#pragma once

#include "kernels/attention/query_rows.cuh"
#include "kernels/attention/sm90/common.cuh"

namespace torchweld::attention {

template <class T, int kKeyDim, int kValueDim, bool kGeneral>
class Forward {
 public:
  static constexpr int kKeys = kKeyDim == 256 ? 80 : 128;
  static constexpr int kStages = 2;

  struct Item {
    Work work;
    ForwardItem extent;
  };

  struct Shared {
    Tile<kForwardRows, kKeyDim> q;
    Tile<kKeys, kKeyDim> k[kStages];
    Tile<kKeys, kValueDim> v[kStages];
    Ring<1> q_ring;
    Ring<kStages> k_ring, v_ring;
    WorkQueue<Item> queue;
  };
  static_assert(sizeof(Shared) <= kSharedMemoryBytes);

  __device__ __forceinline__ explicit Forward(const ForwardParams& params)
      : params_(params), shared_(dynamic_shared<Shared>()), warpgroup_(warpgroup_index()) {}

  __device__ __forceinline__ void run(const Maps& maps) {
    if (threadIdx.x == 0) {
      shared_.q_ring.init(kConsumerWarps);
      shared_.k_ring.init(kConsumerWarps);
      shared_.v_ring.init(kConsumerWarps);
      shared_.queue.ring.init(kConsumerWarps);
    }
    publish_barriers();

    if (warpgroup_ == kConsumers) {
      shrink_registers<40>();
      if (uniform(warp_in_warpgroup()) == 0 && elect_one()) {
        shared_.queue.lead(
            params_.geometry, params_.plan.schedule,
            [&](Item& item, const Work& work) { item = {work, {params_.geometry.band, params_.plan, work, kKeys}}; },
            [&](const Item& item) { load(maps, item); });
      }
    } else {
      grow_registers<232>();
      if (warpgroup_ == 1) pass_turn();
      shared_.queue.follow([&](const Item& item) { compute(item); });
    }
  }

 private:
  __device__ __forceinline__ void load(const Maps& maps, const Item& item) {
    const int steps = item.extent.steps, head = item.extent.first_head, key_head = head / params_.sizes.group();
    if (steps == 0) return;
    const SplitView k(maps.k, item.work.sequence.keys());
    const SpanView v(maps.v, item.work.sequence.keys());
    // Keys run one tile ahead of values, as they are used.
#pragma unroll 1
    for (int step = 0, key = item.extent.first_key; step <= steps; ++step, key += kKeys) {
      const uint32_t turn = key_turn_ + step;
      if (step < steps) {
        Barrier& filled = shared_.k_ring.acquire(turn).expecting(sizeof(shared_.k[0]));
        k.load(params_.sizes, shared_.k[shared_.k_ring.stage(turn)], key, key_head, 0, filled);
      }
      if (step == 0) {
        const int box_rows = params_.plan.schedule.tiling.tile_tokens * params_.plan.bundle;
        Barrier& filled = shared_.q_ring.acquire(query_turn_++).expecting(box_rows * kKeyDim * sizeof(T));
        SplitView(maps.q, item.work.sequence.queries())
            .load(params_.sizes, shared_.q, item.extent.first_query, head, head, filled);
      } else {
        Barrier& filled = shared_.v_ring.acquire(turn - 1).expecting(sizeof(shared_.v[0]));
        v.load(shared_.v[shared_.v_ring.stage(turn - 1)], key - kKeys, key_head, filled);
      }
    }
    key_turn_ += steps;
  }

  // The warpgroups take turns at issuing products, which keeps one's softmax under the other's products.
  __device__ __forceinline__ void await_turn() const { sync_warpgroups(1 + warpgroup_, kConsumers); }
  __device__ __forceinline__ void pass_turn() const { signal_warpgroups(2 - warpgroup_, kConsumers); }

  __device__ __forceinline__ void start_scores(Accumulator<kKeys>& scores) const {
    multiply<T>(scores, rows(shared_.q, warpgroup_ * kWarpgroupRows), rows(shared_.k[shared_.k_ring.stage(key_turn_)]));
  }

  __device__ __forceinline__ void release_keys(bool was_last) {
    shared_.k_ring.release(key_turn_++);
    shared_.q_ring.release(query_turn_, was_last);
  }

  __device__ __forceinline__ void start_values(Accumulator<kValueDim>& out, const Fragment<T, kKeys>& weights) const {
    multiply_add<T>(out, weights, columns(shared_.v[shared_.v_ring.wait(key_turn_ - 1)]));
  }

  __device__ __forceinline__ void compute(const Item& item) {
    ForwardItem extent = item.extent;
    extent.unmasked = {uniform(extent.unmasked.begin), uniform(extent.unmasked.end)};
    extent.first_key = uniform(extent.first_key);
    const int steps = uniform(extent.steps);
    QueryRows<T, kGeneral> queries(params_, item.work, extent, warpgroup_ * kWarpgroupRows + warp_row());
    Accumulator<kValueDim> out{};

    if (steps > 0) {
      Accumulator<kKeys> scores;
      shared_.q_ring.wait(query_turn_);
      shared_.k_ring.wait(key_turn_);
      start_scores(scores);
      finish(scores);
      release_keys(steps == 1);
      Fragment<T, kKeys> weights = queries.absorb(scores, extent.first_key, out);

#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        shared_.k_ring.wait(key_turn_);
        await_turn();
        start_scores(scores);
        start_values(out, weights);
        pass_turn();
        finish<1>(scores);
        release_keys(step == steps - 1);
        finish(out);
        shared_.v_ring.release(key_turn_ - 2);
        weights = queries.absorb(scores, extent.first_key + step * kKeys, out);
      }

      start_values(out, weights);
      finish(out);
      shared_.v_ring.release(key_turn_ - 1);
      ++query_turn_;
    }
    queries.write(out);
  }

  const ForwardParams& params_;
  Shared& shared_;
  const int warpgroup_;
  uint32_t query_turn_ = 0, key_turn_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    forward_sm90(const __grid_constant__ ForwardParams params, const __grid_constant__ Maps maps) {
  Kernel(params).run(maps);
}

template <int kKeyDim, int kValueDim>
cudaError_t launch_forward_kernel(const ForwardParams& params, cudaStream_t stream) {
  return with_variant(params, [&]<class T, bool kGeneral>() {
    using Kernel = Forward<T, kKeyDim, kValueDim, kGeneral>;
    Maps maps{};
    const Box query_box{.tokens = params.plan.schedule.tiling.tile_tokens, .heads = params.plan.bundle};
    TORCHWELD_TRY(make_maps(maps, params, query_box, {Kernel::kKeys}));
    return launch(forward_sm90<Kernel>, {params.plan.schedule.blocks, kThreads, sizeof(typename Kernel::Shared)},
                  stream, params, maps);
  });
}

}  // namespace torchweld::attention
