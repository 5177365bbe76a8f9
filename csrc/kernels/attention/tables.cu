// Builds the tile scheduler's tables for a varlen or padded batch on the device, so that no length reaches the host and
// a CUDA graph can replay with new ones. There is one block of 1024 threads, and each thread takes one entry.
#include "kernels/attention/checked_entry.cuh"
#include "kernels/attention/launch.cuh"
#include "kernels/common/device/block_scan.cuh"

namespace torchweld::attention {
namespace {

constexpr int kThreads = 1024;

// Numbers this thread's tiles after those of lower threads. `total` counts all tiles so far.
__device__ void number_tiles(const Tiling& tiling, int tiles, int entry, int entries, int& total) {
  const int first = block_exclusive_sum<kThreads>(tiles, total);
  if (entry <= entries) tiling.first_tiles[entry] = first;
  // Bounds that fall somewhere further on can claim too many tiles before their check fails.
  for (int tile = max(first, 0); tile < min(first + tiles, tiling.capacity); ++tile) tiling.owners[tile] = entry;
}

__global__ void __launch_bounds__(kThreads)
    make_tables(const Geometry geometry, const TileScheduler scheduler, const Tiling second, const Tiling third) {
  if (threadIdx.x == 0 && scheduler.counter) *scheduler.counter = 0;
  const int entries = geometry.entries();
  int total = 0, second_total = 0, third_total = 0;
  for (int first = 0; first <= entries; first += kThreads) {
    const int entry = first + threadIdx.x;
    Sequence sequence{};
    if (entry < entries) {
      sequence = checked_entry(geometry, entry);
      scheduler.sequences[entry] = sequence;
    }
    const auto number = [&](const Tiling& tiling, int& so_far) {
      if (tiling.first_tiles) number_tiles(tiling, scheduler.listed_tiles(tiling, sequence), entry, entries, so_far);
    };
    number(scheduler.tiling, total);
    number(second, second_total);
    number(third, third_total);
  }
}

}  // namespace

cudaError_t launch_tables(const Geometry& geometry, const TileScheduler& scheduler, cudaStream_t stream,
                          const Tiling& second, const Tiling& third) {
  return launch(make_tables, {1, kThreads}, stream, geometry, scheduler, second, third);
}

}  // namespace torchweld::attention
