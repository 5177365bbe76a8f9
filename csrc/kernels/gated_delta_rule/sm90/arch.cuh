// The architecture traits of the chunked kernels on Hopper: wgmma, and TMA copies that a producer thread issues ahead
// of time.
#pragma once

#include "kernels/common/device/semaphore.cuh"
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"

namespace torchweld::gated_delta_rule {
namespace {

using namespace sm90;

constexpr bool kHopper = true;

// One thread calls `store` to start a TMA store of the tile that the warpgroup has just written. Callers alternate
// between two tiles: once this returns, the other is free.
template <class Store>
__device__ __forceinline__ void store_tile(int warpgroup, const Store& store) {
  fence_proxy_async();
  if (thread_in_warpgroup() == 0) tma_store_wait_read();
  sync_warpgroups(1 + warpgroup, 1);
  if (thread_in_warpgroup() == 0) {
    store();
    tma_store_commit();
  }
}

// Must come before the block ends.
__device__ __forceinline__ void wait_for_tile_stores() {
  if (thread_in_warpgroup() == 0) tma_store_wait_read();
}

// Until all but the newest `kPending` tiles that this thread stored have reached global memory.
template <int kPending>
__device__ __forceinline__ void wait_until_stored() {
  tma_store_wait<kPending>();
}

// Tells other blocks of tiles that this thread knows to have reached global memory.
__device__ __forceinline__ void count_stored(int* count, int amount) {
  fence_proxy_async_global();
  add_release(count, amount);
}

__device__ __forceinline__ void await_count(const int* count, int expected) {
  while (load_acquire(count) < expected) {
  }
  fence_proxy_async_global();
}

// Whether this thread issues the copies that are given to warp number `warp` of its warpgroup.
__device__ __forceinline__ bool copies_for(int warp) { return uniform(warp_in_warpgroup()) == warp && elect_one(); }

}  // namespace
}  // namespace torchweld::gated_delta_rule
