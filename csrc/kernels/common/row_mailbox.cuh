// Adds up a row across the warps that hold it, in a fixed order.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/row_plan.h"
#include "kernels/common/sm90/ring.cuh"
#include "kernels/common/vector.cuh"

namespace torchweld {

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

// Adds sum `lane % kSums` over the lanes that share that remainder. Each lane then has that one sum.
template <int kSums>
__device__ __forceinline__ float add_like_lanes(float sum) {
#pragma unroll
  for (int distance = kSums; distance < kWarpSize; distance *= 2) sum += shuffle_xor(sum, distance);
  return sum;
}

// Lanes `distance` apart each take over one of two sums.
__device__ __forceinline__ float trade(float lower, float upper, int lane, int distance) {
  const bool is_upper = lane & distance;
  return (is_upper ? upper : lower) + __shfl_xor_sync(kWholeWarp, is_upper ? lower : upper, distance);
}

// Gives each lane the warp's sum `lane % kSums`. Four sums take 6 shuffles this way, not 20.
template <int kSums>
__device__ __forceinline__ float add_lanes_apart(const Floats<kSums>& sums, int lane) {
  if constexpr (kSums == 4) {
    return add_like_lanes<4>(trade(trade(sums[0], sums[2], lane, 2), trade(sums[1], sums[3], lane, 2), lane, 1));
  } else {
    return add_like_lanes<kSums>(kSums == 2 ? trade(sums[0], sums[kSums - 1], lane, 1) : sums[0]);
  }
}

// Keeps a value in a register, where the compiler would compute it again on the path that a whole team waits for.
__device__ __forceinline__ uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Each warp posts its `kSums` sums, 1, 2 or 4, to every block of the cluster, and then adds up all that its own block
// received. Rounds alternate between two sets of slots, so one wait a round is enough. A cluster uses asynchronous
// stores, because its plain barrier would also wait for the previous row to reach global memory.
template <int kSums>
class RowMailbox {
 public:
  __device__ __forceinline__ RowMailbox(const RowPlan& plan, int team_index, uint4* memory)
      : plan_(plan), team_index_(team_index), lane_(pinned(lane_index())), memory_(memory) {
    if (plan.team <= kWarpSize) return;
    const int team_warps = plan.team / kWarpSize, set_slots = kBlockSlots * plan.cluster();
    float* slots = reinterpret_cast<float*>(memory + 1);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < 2 * plan.teams * set_slots; slot += blockDim.x) slots[slot] = 0;
    slots += 2 * team_index * set_slots;
    const int warp = blockIdx.x % plan.cluster() * team_warps + threadIdx.x / kWarpSize - team_index * team_warps;
    inbox_ = pinned(shared_address(slots + lane_));
    outbox_ = pinned(shared_address(slots + warp * kSums + lane_ % kSums));
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (plan.meeting != Meeting::kCluster) return;
    if (threadIdx.x == 0) barriers()[0].init(1), barriers()[1].init(1);
    arrive_at_cluster();
    wait_for_cluster();
#endif
  }

  // All of a team's threads get the same bits. Teams do not wait for each other.
  __device__ __forceinline__ Floats<kSums> add_threads(const Floats<kSums>& of_thread) {
    const float of_warp = add_lanes_apart(of_thread, lane_);
    const float sum =
        add_like_lanes<kSums>(plan_.meeting == Meeting::kCluster ? meet_in_cluster(of_warp) : meet_in_block(of_warp));
    ++round_;
    Floats<kSums> sums;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = kSums == 1 ? sum : __shfl_sync(kWholeWarp, sum, i);
    return sums;
  }

 private:
  static constexpr uint32_t kBlockBytes = kBlockSlots * sizeof(float);

  __device__ __forceinline__ static float& slot_at(uint32_t address) {
    return *static_cast<float*>(__cvta_shared_to_generic(address));
  }

  // Slots that no warp posts to stay zero.
  __device__ __forceinline__ float receive(uint32_t offset) const {
    return slot_at(inbox_ + offset) + slot_at(inbox_ + offset + kBlockBytes / 2);
  }

  __device__ __forceinline__ float meet_in_block(float of_warp) const {
    const uint32_t set = round_ % 2 * kBlockBytes;
    if (lane_ < kSums) slot_at(outbox_ + set) = of_warp;
    // A barrier named at run time would reserve all sixteen, and so limit the blocks on a multiprocessor.
    static_assert(kUsualRowBlock / (2 * kWarpSize) == 4);
    if (plan_.teams == 1) {
      __syncthreads();
    } else if (team_index_ < 2) {
      team_index_ == 0 ? sync_team<1>() : sync_team<2>();
    } else {
      team_index_ == 2 ? sync_team<3>() : sync_team<4>();
    }
    return receive(set);
  }

  template <int kBarrier>
  __device__ __forceinline__ void sync_team() const {
    asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(plan_.team) : "memory");
  }

  __device__ __forceinline__ float meet_in_cluster([[maybe_unused]] float of_warp) const {
    float sum = 0;
#if __CUDA_ARCH__ >= 900
    const uint32_t set = round_ % 2 * kBlockBytes * plan_.slices;
    const uint32_t bytes = static_cast<uint32_t>(plan_.team) / kWarpSize * plan_.slices * kSums * sizeof(float);
    sm90::Barrier& barrier = barriers()[round_ % 2];
    if (threadIdx.x == 0) barrier.expecting(bytes);
#pragma unroll 1
    for (int block = lane_ / kSums; block < plan_.slices; block += kWarpSize / kSums) {
      post(block, outbox_ + set, of_warp, barrier);
    }
    barrier.wait(round_ / 2);
#pragma unroll 2
    for (uint32_t offset = 0; offset < bytes; offset += kBlockBytes) sum += receive(set + offset);
#endif
    return sum;
  }

  __device__ __forceinline__ sm90::Barrier* barriers() const { return reinterpret_cast<sm90::Barrier*>(memory_); }

  __device__ __forceinline__ static void post(int block, uint32_t slot, float sum, sm90::Barrier& barrier) {
    asm volatile(
        "{ .reg .b32 slot, bell; mapa.shared::cluster.u32 slot, %1, %0; mapa.shared::cluster.u32 bell, %2, %0; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], %3, [bell]; }" ::"r"(block),
        "r"(slot), "r"(barrier.address()), "f"(sum)
        : "memory");
  }

  const RowPlan& plan_;
  int team_index_;
  uint32_t lane_;
  uint4* memory_;
  uint32_t inbox_ = 0, outbox_ = 0, round_ = 0;
};

}  // namespace torchweld
