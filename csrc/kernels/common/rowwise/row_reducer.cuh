// Reduces a row across the warps and blocks that hold it, in a fixed order.
#pragma once

#include "kernels/common/device/cluster.cuh"
#include "kernels/common/device/cp_async.cuh"
#include "kernels/common/device/reduce.cuh"
#include "kernels/common/device/vector.cuh"
#include "kernels/common/rowwise/plan.h"
#include "kernels/common/sm90/pipeline.cuh"

namespace torchweld {

template <int kSums>
__device__ __forceinline__ Floats<kSums> plus(Floats<kSums> a, const Floats<kSums>& b) {
#pragma unroll
  for (int i = 0; i < kSums; ++i) a[i] += b[i];
  return a;
}

template <int kSums>
__device__ __forceinline__ Floats<kSums> add_lanes(const Floats<kSums>& sums, int lanes = kWarpSize) {
  return warp_reduce(sums, lanes, [](const auto& a, const auto& b) { return plus(a, b); });
}

// Adds sum `lane % kSums` over the lanes that share that remainder. Each lane then has that one sum.
template <int kSums>
__device__ __forceinline__ float add_like_lanes(float sum) {
#pragma unroll
  for (int distance = kSums; distance < kWarpSize; distance *= 2) sum += shuffle_xor(sum, distance);
  return sum;
}

// Lanes `distance` apart each take over one of two sums.
__device__ __forceinline__ float exchange(float lower, float upper, int lane, int distance) {
  const bool is_upper = lane & distance;
  return (is_upper ? upper : lower) + __shfl_xor_sync(kFullWarpMask, is_upper ? lower : upper, distance);
}

// Gives each lane the warp's sum `lane % kSums`. Four sums take 6 shuffles this way, not 20.
template <int kSums>
__device__ __forceinline__ float add_lanes_apart(const Floats<kSums>& sums, int lane) {
  if constexpr (kSums == 4) {
    return add_like_lanes<4>(
        exchange(exchange(sums[0], sums[2], lane, 2), exchange(sums[1], sums[3], lane, 2), lane, 1));
  } else {
    return add_like_lanes<kSums>(kSums == 2 ? exchange(sums[0], sums[kSums - 1], lane, 1) : sums[0]);
  }
}

// The reverse: from sum `lane % kSums` to all of them.
template <int kSums>
__device__ __forceinline__ Floats<kSums> to_all_lanes(float sum) {
  Floats<kSums> sums{};
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = kSums == 1 ? sum : __shfl_sync(kFullWarpMask, sum, i);
  return sums;
}

// Each warp writes its `kSums` sums (1, 2 or 4) to shared memory, and then adds those of all the row's warps. The
// blocks of a cluster then do the same. Reductions alternate between two sets of slots, so each needs only one wait. A
// cluster uses st.async, because its plain barrier would also wait for the previous row to reach global memory.
template <int kSums>
class RowReducer {
 public:
  __device__ __forceinline__ RowReducer(const RowPlan& plan, int row_in_block, int slice, uint4* memory)
      : plan_(plan), row_in_block_(row_in_block), slice_(slice), lane_(opaque(lane_index())), memory_(memory) {}

  // The whole block must call, before any sums.
  __device__ __forceinline__ void open() {
    if (plan_.threads_per_row <= kWarpSize) return;
    float* slots = reinterpret_cast<float*>(memory_ + 1);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < 2 * (plan_.rows_per_block + 1) * kBlockSlots; slot += blockDim.x)
      slots[slot] = 0;
    slots += 2 * row_in_block_ * kBlockSlots;
    const int warp = (threadIdx.x - row_in_block_ * plan_.threads_per_row) / kWarpSize;
    // Or the compiler would compute them again, on the path that the whole row waits for.
    read_slot_ = opaque(smem_address(slots + lane_));
    write_slot_ = opaque(smem_address(slots + warp * kSums + lane_ % kSums));
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (plan_.reduce_scope != ReduceScope::kCluster) return;
    if (threadIdx.x == 0) barriers()[0].init(1), barriers()[1].init(1);
    cluster_arrive();
    cluster_wait();
#endif
  }

  // The whole block must call, after its last sums. No block may exit while a peer still accesses its shared memory.
  __device__ __forceinline__ void close() const {
#if __CUDA_ARCH__ >= 900
    if (plan_.reduce_scope != ReduceScope::kCluster) return;
    cluster_arrive_relaxed();
    cluster_wait();
#endif
  }

  // All threads of a row get the same bits. The rows of a block do not wait for each other.
  __device__ __forceinline__ Floats<kSums> reduce(const Floats<kSums>& of_thread) {
    const uint32_t set = reduction_ % 2 * kBlockBytes;
    reduce_in_block(add_lanes_apart(of_thread, lane_), set);
    ++reduction_;
    if (plan_.threads_per_row <= kFewWarps * kWarpSize && plan_.slices == 1) return add_few_warps(set);
    float sum = receive(set);
    if (plan_.reduce_scope == ReduceScope::kCluster) sum = reduce_in_cluster(sum);
    return to_all_lanes<kSums>(sum);
  }

  // racecheck loses track of __syncthreads once a block's rows have passed their named barriers unequally often. So the
  // whole block calls this if they may have. Each has made at least `min_reductions`.
  __device__ __forceinline__ void equalize_barriers(uint32_t min_reductions) const {
    if (plan_.threads_per_row <= kWarpSize || plan_.rows_per_block == 1) return;
#pragma unroll 1
    for (uint32_t reduction = min_reductions; __syncthreads_or(reduction < reduction_); ++reduction) {
      if (reduction >= reduction_) sync_row();
    }
  }

 private:
  static constexpr uint32_t kBlockBytes = kBlockSlots * sizeof(float);
  static constexpr int kFewWarps = 4;

  // Gives each lane sum `lane % kSums`. Slots that no warp writes stay zero.
  __device__ __forceinline__ float receive(uint32_t set) const {
    const float low = smem_at<float>(read_slot_ + set);
    return add_like_lanes<kSums>(kSums == 1 ? low : low + smem_at<float>(read_slot_ + set + kBlockBytes / 2));
  }

  __device__ __forceinline__ Floats<kSums> add_few_warps(uint32_t set) const {
    struct alignas(16) WarpSums {
      Floats<kSums> of_warps[kFewWarps];
    };
    const auto [of_warps] = smem_at<WarpSums>(read_slot_ - lane_ * sizeof(float) + set);
    return plus(plus(of_warps[0], of_warps[1]), plus(of_warps[2], of_warps[3]));
  }

  __device__ __forceinline__ void reduce_in_block(float of_warp, uint32_t set) const {
    if (lane_ < kSums) smem_at<float>(write_slot_ + set) = of_warp;
    sync_row();
  }

  __device__ __forceinline__ void sync_row() const {
#if __CUDA_ARCH__ == 900
    asm volatile("bar.sync %0, %1;" ::"r"(row_in_block_ + 1), "r"(plan_.threads_per_row) : "memory");
#else
    // A barrier named at run time reserves all sixteen. Hopper has enough for four blocks, and some GPUs for one.
    static_assert(kRowBarriers == 5);
    sync_if_row<0>(), sync_if_row<1>(), sync_if_row<2>(), sync_if_row<3>(), sync_if_row<4>();
#endif
  }

  template <int kRow>
  __device__ __forceinline__ void sync_if_row() const {
    asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, %1; @p bar.sync %2, %3; }" ::"r"(row_in_block_), "n"(kRow),
                 "n"(kRow + 1), "r"(plan_.threads_per_row)
                 : "memory");
  }

  // In a cluster, a block has one row. The cluster's slots follow that row's.
  __device__ __forceinline__ float reduce_in_cluster([[maybe_unused]] float of_block) const {
    const uint32_t set = (2 + reduction_ % 2) * kBlockBytes;
#if __CUDA_ARCH__ >= 900
    sm90::Barrier& barrier = barriers()[reduction_ % 2];
    if (threadIdx.x < plan_.slices * kSums) {
      if (threadIdx.x == 0) barrier.arrive_expect_tx(plan_.slices * kSums * sizeof(float));
      const uint32_t slot = slice_ * kSums + lane_ % kSums;
      store_to_peer(threadIdx.x / kSums, smem_address(memory_ + 1) + set + slot * sizeof(float), of_block, barrier);
    }
    barrier.wait((reduction_ - 1) / 2);
#endif
    return receive(set);
  }

  __device__ __forceinline__ sm90::Barrier* barriers() const { return reinterpret_cast<sm90::Barrier*>(memory_); }

  __device__ __forceinline__ static void store_to_peer(int block, uint32_t slot, float sum, sm90::Barrier& barrier) {
    asm volatile(
        "{ .reg .b32 slot, bell; mapa.shared::cluster.u32 slot, %1, %0; mapa.shared::cluster.u32 bell, %2, %0; "
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [slot], %3, [bell]; }" ::"r"(block),
        "r"(slot), "r"(barrier.address()), "f"(sum)
        : "memory");
  }

  const RowPlan& plan_;
  int row_in_block_, slice_;
  uint32_t lane_;
  uint4* memory_;
  uint32_t read_slot_ = 0, write_slot_ = 0, reduction_ = 0;
};

}  // namespace torchweld
