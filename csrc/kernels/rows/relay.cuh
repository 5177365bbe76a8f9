// Adds up rows across blocks that are not in a cluster, in a fixed order. Each block posts its sums to global memory
// a turn before it needs the others', and so seldom waits.
#pragma once

#include "kernels/common/row_mailbox.cuh"

namespace torchweld::rows {

// A post carries its turn, and so needs no fence. Blocks start in order, and a row's are neighbours, so none waits for
// one that cannot start. A team is its whole block, of at most 32 / kSums warps.
template <int kSums>
class Relay {
 public:
  // The whole block must call, before any sums. `slots` is shared memory.
  __device__ __forceinline__ void open(const RowPlan& plan, int slice, uint32_t slots) {
    for (uint32_t slot = threadIdx.x; slot < 4 * kWarpSize; slot += blockDim.x) shared_at<float>(slots + slot * 4) = 0;
    __syncthreads();
    const uint32_t lane = lane_index(), run = plan.by_slices.quotient(blockIdx.x);
    posts_ = plan.posts;
    count_ = plan.slices * kSums;
    inbox_ = kept(threadIdx.x < count_ ? run * kPostSets * count_ + threadIdx.x : kNone);
    // The last warp has the fewest columns, and the fewest posts to read.
    outbox_ = kept(threadIdx.x >= blockDim.x - kWarpSize ? run * kPostSets * count_ + slice * kSums + lane : kNone);
    read_slot_ = kept(slots + lane * sizeof(float));
    write_slot_ = kept(slots + (threadIdx.x / kWarpSize * kSums + lane) * sizeof(float));
  }

  // Before the sums for `pass` are made, so that the read is on its way meanwhile.
  __device__ __forceinline__ void look_for_posts() { seen_ = inbox_ != kNone ? post(inbox_, passes_ % kTurnSets) : 0; }

  // Takes a thread's sums of one row, and returns the totals of the row before it. The zeroed posts stand for the row
  // before the first.
  __device__ __forceinline__ Floats<kSums> pass(const Floats<kSums>& of_thread) {
    const float of_warp = add_lanes_apart(of_thread, lane_index());
    const float incoming = receive(passes_ % kTurnSets, passes_, seen_);
    ++passes_;
    return meet(of_warp, passes_ % kTurnSets, passes_, incoming);
  }

  // The totals of this very row. All its blocks must call, at most once between passes.
  __device__ __forceinline__ Floats<kSums> add_at_once(const Floats<kSums>& of_thread) {
    const uint32_t set = kTurnSets + passes_ % kTurnSets;
    meet(add_lanes_apart(of_thread, lane_index()), set, passes_, 0);
    return meet(0, kNone, 0, receive(set, passes_, 0));
  }

 private:
  static constexpr uint32_t kNone = ~0u, kSlotBytes = kWarpSize * sizeof(float);

  // Or the assembler would compute it again at every turn.
  __device__ __forceinline__ static uint32_t kept(uint32_t value) {
    return __shfl_sync(kWholeWarp, value, lane_index());
  }

  __device__ __forceinline__ volatile uint64_t& post(uint32_t box, uint32_t set) const {
    return posts_[box + set * count_];
  }

  // The warp's share of the posts, as sum `lane % kSums`.
  __device__ __forceinline__ float receive(uint32_t set, uint32_t stamp, uint64_t seen) const {
    const auto await = [&](uint32_t box, uint64_t found) {
      while (static_cast<uint32_t>(found >> 32) != stamp) found = post(box, set);
      return __uint_as_float(static_cast<uint32_t>(found));
    };
    float sum = inbox_ != kNone ? await(inbox_, seen) : 0;
    if (count_ > blockDim.x) [[unlikely]] {
#pragma unroll 1
      for (uint32_t further = blockDim.x; threadIdx.x + further < count_; further += blockDim.x)
        sum += await(inbox_ + further, post(inbox_ + further, set));
    }
    return add_like_lanes<kSums>(sum);
  }

  // Adds up both numbers over the block. The first is posted, and the second returned.
  __device__ __forceinline__ Floats<kSums> meet(float outgoing, uint32_t set, uint32_t stamp, float incoming) {
    side_ ^= 2 * kSlotBytes;
    if (lane_index() < kSums) {
      shared_at<float>(write_slot_ + side_) = outgoing;
      shared_at<float>(write_slot_ + side_ + kSlotBytes) = incoming;
    }
    __syncthreads();
    if (set != kNone && outbox_ != kNone) {
      const float of_block = add_like_lanes<kSums>(shared_at<float>(read_slot_ + side_));
      if (lane_index() < kSums) post(outbox_, set) = uint64_t{stamp} << 32 | __float_as_uint(of_block);
    }
    return to_all_lanes<kSums>(add_like_lanes<kSums>(shared_at<float>(read_slot_ + side_ + kSlotBytes)));
  }

  uint64_t* posts_;
  uint64_t seen_;
  uint32_t count_, inbox_, outbox_, read_slot_, write_slot_;
  uint32_t passes_ = 0, side_ = 0;
};

}  // namespace torchweld::rows
