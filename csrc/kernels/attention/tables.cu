// Makes a ragged schedule's tables on the device, so that no length reaches the host and a CUDA graph can replay with
// new ones. One block of 1024 threads takes an entry a thread.
#include <cassert>

#include "kernels/attention/steps.cuh"
#include "kernels/common/reduce.cuh"

namespace torchweld::attention {
namespace {

constexpr int kThreads = 1024;

__device__ void require(bool holds, Geometry::Fault fault) {
  using enum Geometry::Fault;
  assert((holds || fault != kPacking) && "cu_seqlens_q and cu_seqlens_k must rise from 0 to at most the token count");
  assert((holds || fault != kUsedKeys) && "seqused_k must be between 0 and the number of keys");
  assert((holds || fault != kLeftPadding) && "leftpad_k must be between 0 and the number of keys");
}

// Numbers this thread's tiles after those of lower threads. `total` counts all tiles so far.
__device__ void number_tiles(const Tiling& tiling, const Sequence& sequence, int entry, int entries, int& total) {
  __shared__ int of_warps[kWarpSize];
  const int tiles = tiling.tiles_of(sequence), through_mine = running_sum(tiles);
  __syncthreads();
  if (lane_index() == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = through_mine;
  __syncthreads();
  // cppcheck-suppress legacyUninitvar ; other threads wrote it
  const int of_warp = of_warps[lane_index()];
  const int first = total + reduce_lanes(lane_index() < threadIdx.x / kWarpSize ? of_warp : 0) + through_mine - tiles;
  total += reduce_lanes(of_warp);
  if (entry <= entries) tiling.first_tiles[entry] = first;
  // Bounds that fall somewhere further on can claim too many tiles before their check fails.
  for (int tile = max(first, 0); tile < min(first + tiles, tiling.capacity); ++tile) tiling.owners[tile] = entry;
}

__global__ void __launch_bounds__(kThreads)
    make_tables(const Geometry geometry, const Schedule schedule, const Tiling other) {
  if (threadIdx.x == 0 && schedule.counter) *schedule.counter = 0;
  const int entries = geometry.entries();
  int total = 0, other_total = 0;
  for (int first = 0; first <= entries; first += kThreads) {
    const int entry = first + threadIdx.x;
    Sequence sequence{};
    if (entry < entries) {
      sequence = geometry.entry(
          entry, [](const AnyIndices& indices, int position) { return load(indices, position); }, require);
      schedule.sequences[entry] = sequence;
    }
    number_tiles(schedule.tiling, sequence, entry, entries, total);
    if (other.first_tiles) number_tiles(other, sequence, entry, entries, other_total);
  }
}

}  // namespace

cudaError_t launch_tables(const Geometry& geometry, const Schedule& schedule, const Tiling* other,
                          cudaStream_t stream) {
  return launch(make_tables, {1, kThreads}, stream, geometry, schedule, other ? *other : Tiling{});
}

}  // namespace torchweld::attention
