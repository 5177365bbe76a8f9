// Adds up a row across the warps that hold it, in a fixed order.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/sm90/ring.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/rows/plan.h"

namespace torchweld::rows {

template <int kSums>
__device__ __forceinline__ Floats<kSums> plus(Floats<kSums> a, const Floats<kSums>& b) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) a[i] += b[i];
  return a;
}

template <int kSums>
__device__ __forceinline__ Floats<kSums> add_lanes(const Floats<kSums>& sums, int lanes = kWarpSize) {
  return reduce_lanes(sums, lanes, [](const auto& a, const auto& b) { return plus(a, b); });
}

// Each warp posts its sums to every block of the cluster, and then adds up all that its own block received. Rounds
// alternate between two sets of slots, so one wait a round is enough. A cluster uses asynchronous stores, because its
// plain barrier would also wait for the previous row to reach global memory.
class Mailbox {
 public:
  __device__ __forceinline__ Mailbox(const Plan& plan, uint4* memory) : plan_(plan), memory_(memory) {
#if __CUDA_ARCH__ >= 900
    if (plan.meeting != Meeting::kCluster) return;
    if (threadIdx.x < 2) barriers()[threadIdx.x].init(1);
    arrive_at_cluster();
    wait_for_cluster();
#endif
  }

  template <int kSums>
  __device__ __forceinline__ Floats<kSums> add_warps(const Floats<kSums>& of_warp, int team_index) {
    const int warp = threadIdx.x / kWarpSize, block_warps = blockDim.x / kWarpSize;
    const uint32_t round = rounds_++;
    Floats<kSums> sums{};
    if (plan_.meeting != Meeting::kCluster) {
      uint4* slots = memory_ + 1 + round % 2 * block_warps;
      const int team_warps = static_cast<unsigned>(plan_.team) / kWarpSize;
      if (lane_index() == 0) contents<kSums>(slots + warp) = of_warp;
      __syncthreads();
      if (lane_index() < team_warps) sums = contents<kSums>(slots + team_index * team_warps + lane_index());
    } else {
#if __CUDA_ARCH__ >= 900
      const int warps = block_warps * plan_.slices;
      uint4* slots = memory_ + 1 + round % 2 * warps;
      sm90::Barrier& barrier = barriers()[round % 2];
      if (threadIdx.x == 0) barrier.expecting(warps * sizeof(uint4));
      if (lane_index() < plan_.slices)
        post(lane_index(), slots + __clusterRelativeBlockRank() * block_warps + warp, of_warp, barrier);
      barrier.wait(round / 2);
#pragma unroll 1
      for (int slot = lane_index(); slot < warps; slot += kWarpSize) sums = plus(sums, contents<kSums>(slots + slot));
#endif
    }
    return add_lanes(sums);
  }

 private:
  template <int kSums>
  __device__ __forceinline__ static Floats<kSums>& contents(uint4* slot) {
    return *static_cast<Floats<kSums>*>(__builtin_assume_aligned(slot, sizeof(uint4)));
  }

  __device__ __forceinline__ sm90::Barrier* barriers() const { return reinterpret_cast<sm90::Barrier*>(memory_); }

  template <int kSums>
  __device__ __forceinline__ static void post(int block, uint4* slot, const Floats<kSums>& sums,
                                              sm90::Barrier& barrier) {
    asm volatile(
        "{ .reg .b32 slot, bell; mapa.shared::cluster.u32 slot, %1, %0; mapa.shared::cluster.u32 bell, %2, %0; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [slot], {%3, %4, %5, %6}, [bell]; }" ::"r"(block),
        "r"(shared_address(slot)), "r"(barrier.address()), "f"(sums[0]), "f"(sums[1 % kSums]), "f"(sums[2 % kSums]),
        "f"(sums[3 % kSums])
        : "memory");
  }

  const Plan& plan_;
  uint4* memory_;
  uint32_t rounds_ = 0;
};

}  // namespace torchweld::rows
