// Hands out the tiles in order to persistent blocks, through a counter at the start of the workspace.
#pragma once

#include "kernels/common/device/reduce.cuh"
#include "kernels/group_norm/params.h"

namespace torchweld::group_norm {

// A block takes its next tile while it still works on the last, but only once all splits of that one have been taken.
// Otherwise it could take one of them, and wait for itself. The first lane of the last warp acts for the block.
class TileScheduler {
 public:
  static constexpr uint32_t kNotTaken = ~0u;

  __device__ __forceinline__ explicit TileScheduler(const Params& params)
      : counter_(static_cast<uint32_t*>(params.workspace)) {}

  __device__ __forceinline__ static bool is_acting() { return threadIdx.x == blockDim.x - kWarpSize; }

  // For the acting lane, a while before it takes a tile.
  __device__ __forceinline__ void look() {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen_) : "l"(counter_));
  }

  // For the acting lane. Takes a tile if all before `end` have been taken, for which it looks up to `tries` times.
  __device__ __forceinline__ uint32_t take_after(uint32_t end, int tries) {
#pragma unroll 1
    for (; seen_ < end && tries > 0; --tries) look();
    // The compiler would aggregate an atomicAdd over the warp, and wait for its answer at once.
    return seen_ < end ? kNotTaken : atomicInc(counter_, kNotTaken - 1);
  }

  // The same for the whole block, through a `word` of shared memory.
  __device__ __forceinline__ uint32_t take_after(uint32_t end, int tries, uint32_t& word) {
    if (is_acting()) word = take_after(end, tries);
    __syncthreads();
    return word;
  }

 private:
  uint32_t* counter_;
  uint32_t seen_ = 0;
};

}  // namespace torchweld::group_norm
