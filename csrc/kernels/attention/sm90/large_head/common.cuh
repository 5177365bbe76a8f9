// What the kernels share. All run as persistent clusters of two CTAs, which take their work items from a counter and
// multicast the operand that both need.
#pragma once

#include "kernels/attention/sm90/large_head/params.h"
#include "kernels/common/host/launch.cuh"
#include "kernels/common/sm90/cluster_peer.cuh"
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"

namespace torchweld::attention::large_head {

using namespace sm90;

constexpr int kCluster = 2;
constexpr int kSchedulerWarp = kWarpgroupWarps - 1;  // of the producer warpgroup

// A box of `q` or `grad_out` is 64 features of a row tile.
struct Maps {
  TensorMap q, k, v, grad_out;
};

inline cudaError_t make_row_map(TensorMap& map, const Params& params, const HeadTensor& tensor, int features) {
  return make_tensor_map(map, tensor, {params.geometry.q_tokens, params.rows.q_heads(), features},
                         {params.rows.tile_tokens(), 64, params.rows.packed_heads()});
}

inline cudaError_t make_key_map(TensorMap& map, const Params& params, const HeadTensor& tensor, int features,
                                int box_tokens = kTileSize) {
  return make_tensor_map(map, tensor, {params.geometry.k_tokens, params.rows.k_heads, features}, {box_tokens});
}

cudaError_t launch_tables(const ForwardParams& params, cudaStream_t stream);
cudaError_t launch_tables(const BackwardParams& params, cudaStream_t stream);

// A stage is empty only once the consumers of both CTAs have released it, so either may multicast into the other.
template <int kStages>
struct ClusterPipeline : Pipeline<kStages> {
  __device__ __forceinline__ void init(int consumer_warps) {
    Pipeline<kStages>::init(consumer_warps, 0, consumer_warps);
  }

  __device__ __forceinline__ void release(uint32_t iteration, bool condition = true) {
    Pipeline<kStages>::release(iteration, condition);
    arrive_at_peer(this->empty_barriers[this->stage(iteration)], condition && lane_index() == 0);
  }
};

// The dynamic tile scheduler. One thread of each CTA learns the number of the cluster's next item and decodes it, and
// the other warps read it here.
template <class Item>
struct ClusterQueue {
  Item items[2];
  int exists[2];
  Pipeline<2> pipeline;
  Barrier requested;
  ClusterBroadcast broadcast;

  __device__ __forceinline__ void init(int consumer_warps, int producer_threads) {
    pipeline.init(consumer_warps, 0, producer_threads);
    requested.init(1);
    broadcast.init();
  }

  // `describe(item, number)` fills the item. It returns false, in both CTAs, for a number that stands for no work.
  template <class Describe>
  __device__ __forceinline__ void run_scheduler(int* counter, int count, const Describe& describe) {
    for (uint32_t iteration = 0, fetched = 0;; requested.wait(iteration++)) {
      Barrier& published = pipeline.acquire(iteration);
      int number;
      do {
        number = broadcast.send(fetched++, [&] { return atomicAdd(counter, 1); });
      } while (number < count && !describe(items[pipeline.stage(iteration)], number));
      exists[pipeline.stage(iteration)] = number < count;
      published.arrive();
      if (number >= count) return;
    }
  }

  // The item stays valid while `use(item)` runs. The whole warp must call, or else a producer thread `kAlone`.
  template <bool kAlone = false, class Use>
  __device__ __forceinline__ void for_each_item(const Use& use) {
    for (uint32_t iteration = 0;; ++iteration) {
      const uint32_t stage = pipeline.wait(iteration);
      if (!(kAlone ? exists[stage] : uniform(exists[stage]))) return;
      use(items[stage]);
      pipeline.release(iteration);
    }
  }

  // One producer thread calls this once for each item, a few microseconds before its last load. If the next item were
  // fetched any earlier, it might not go to the cluster that is really free first.
  __device__ __forceinline__ void request_next(bool condition = true) { requested.arrive(condition); }
};

}  // namespace torchweld::attention::large_head
