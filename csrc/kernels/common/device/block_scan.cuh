#pragma once

#include "kernels/common/device/reduce.cuh"

namespace torchweld {

// An exclusive prefix sum of `count` over a block. It starts from `total`, which it advances by the block's sum.
template <int kThreads>
__device__ __forceinline__ int block_exclusive_sum(int count, int& total) {
  __shared__ int of_warps[kThreads / kWarpSize];
  const int through_mine = warp_inclusive_sum(count), warp = threadIdx.x / kWarpSize;
  __syncthreads();
  if (lane_index() == kWarpSize - 1) of_warps[warp] = through_mine;
  __syncthreads();
  // cppcheck-suppress legacyUninitvar ; other threads wrote it
  const int of_warp = lane_index() < kThreads / kWarpSize ? of_warps[lane_index()] : 0;
  const int first = total + __reduce_add_sync(kFullWarpMask, lane_index() < warp ? of_warp : 0) + through_mine - count;
  total += __reduce_add_sync(kFullWarpMask, of_warp);
  return first;
}

}  // namespace torchweld
