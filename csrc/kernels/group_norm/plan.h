// The launch shape of group norm. planning.h chooses it.
//
// A block takes a tile of one sample: a range of channels by a range of pixels. Each thread keeps one column of the
// tile (a channel, or a vector of channels if they are innermost) and walks down its pixels beside the other lanes of
// that column. Sums are thus kept for each channel, and any number of channels in a group is the same case.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/host/dtype.h"
#include "kernels/common/host/integer.h"

namespace torchweld::group_norm {

struct Sizes {
  int64_t batch;
  int channels, pixels, groups;
  bool channels_last;
  Dtype dtype;

  TORCHWELD_HOST_DEVICE int group_channels() const { return channels / groups; }
};

// What the 16 bytes of a load hold.
enum class Layout { kPixelVectors, kChannelVectors, kChannelScalars };

constexpr int kMaxThreads = 512, kFusedRegisters = 96;
// A grid reduce over pixel vectors keeps to so few that an SM holds three blocks of 256 threads.
constexpr int scheduled_registers(Layout layout) { return layout == Layout::kPixelVectors ? 80 : kFusedRegisters; }
constexpr int kMaxTileChannels = 512;
constexpr int kPrefetchVectors = 8;  // in flight for each thread, when a tile is streamed

// Shared memory for each channel of a tile: three pairs of double sums, two descriptions and its terms.
constexpr int kSmemBytesPerChannel = 124, kSmemBytesPerBlock = 16;
constexpr int kCounterBytes = 128;  // the tile counter has a cache line to itself

struct Plan {
  Layout layout;
  // Fused: a tile spans whole groups and its splits run at once, so one kernel reads the input once.
  // Otherwise one kernel sums tiles, a second combines the sums, and a third reads the input again.
  bool fused;
  // The splits of a fused tile reduce their sums in a cluster if this is 0. Otherwise they use a grid reduce, and the
  // grid has so many blocks: one for each tile, or fewer that take the tiles from a counter.
  int grid_blocks;
  // While a block reduces, it prefetches so many eighths of its next tile to L2. If it has only one tile, it prefetches
  // all of the tile that comes `prefetch_distance` after that, and perhaps already while it loads its own.
  int prefetch_eighths, prefetch_distance;
  bool prefetches_early;
  int part_bits;                    // 2 to this many warps share the reading of a group's partial sums
  int group_channels, tile_groups;  // spare the kernels two divisions
  int column_channels;
  int tile_channels, channel_tiles;
  int tile_pixels, splits;
  int lanes, threads;
  int smem_vectors;  // for each thread, over all inputs
  FastDivisor by_splits, by_channel_tiles, by_lanes, by_columns, by_group_channels;

  TORCHWELD_HOST_DEVICE int columns() const { return tile_channels / column_channels; }
  TORCHWELD_HOST_DEVICE int smem_tile_bytes() const { return smem_vectors * threads * 16; }
  TORCHWELD_HOST_DEVICE int lane_sum_bytes() const { return threads * column_channels * 8; }
  TORCHWELD_HOST_DEVICE int parts() const { return 1 << part_bits; }
  int cluster() const { return fused && grid_blocks == 0 ? splits : 1; }
  // How many sums each channel of a sample leaves for its parameters' gradients.
  int kept_sums() const { return grid_blocks > 0 ? splits : 1; }
  int smem_bytes() const {
    return smem_tile_bytes() + lane_sum_bytes() + tile_channels * kSmemBytesPerChannel + kSmemBytesPerBlock;
  }
  int64_t blocks(const Sizes& sizes) const { return sizes.batch * channel_tiles * splits; }
};

// How the blocks of a cluster reduce share the tiles. The grid is a few waves of the `blocks` that run at once, and
// those of a wave stride over its range of tiles.
struct Waves {
  static constexpr int kMost = 3;
  uint32_t blocks, count;
  uint32_t starts[kMost + 1];
  FastDivisor by_blocks;

  int64_t grid_blocks() const { return (count - 1) * blocks + std::min(blocks, starts[count] - starts[count - 1]); }
};

// A cluster that starts late, while another stream holds its SM, ends late by its whole share. So each wave takes only
// two thirds of the tiles that remain, and the short later waves go to whichever SMs are free.
inline Waves plan_waves(int64_t tiles, int64_t resident_blocks) {
  Waves waves{static_cast<uint32_t>(std::min(tiles, resident_blocks))};
  waves.by_blocks = FastDivisor::of(waves.blocks);
  for (int64_t taken = 0; taken < tiles; waves.starts[++waves.count] = static_cast<uint32_t>(taken)) {
    const int64_t share = ceil_div(tiles - taken, waves.blocks);
    const bool is_last = waves.count + 1 == Waves::kMost || (waves.count == 0 && share <= 2);
    taken = std::min(tiles, taken + (is_last ? share : (2 * share + 1) / 3) * waves.blocks);
  }
  return waves;
}

constexpr int kRowThreads = 256;

// An input without pixels would make tiles of a few bytes, so its groups are taken as rows if a warp can hold one.
struct ShortRowPlan {
  int load_size;        // elements for each lane
  int threads_per_row;  // lanes for each row; 0 if the input is to be tiled after all
  int iterations;       // rows for each thread
  int sample_chunks;    // a block takes one group of one chunk of samples

  int64_t workspace_bytes(const Sizes& sizes, bool backward) const {
    return backward * int64_t{sample_chunks} * sizes.channels * 8;
  }
};

// The part of the input that one block takes.
struct Tile {
  int64_t sample;
  int split;
  Range channels, pixels;

  TORCHWELD_HOST_DEVICE Tile(const Sizes& sizes, const Plan& plan, uint32_t block) {
    const uint32_t unit = plan.by_splits.quotient(block), entry = plan.by_channel_tiles.quotient(unit);
    sample = entry;
    split = static_cast<int>(block - unit * plan.splits);
    channels = part(static_cast<int>(unit - entry * plan.channel_tiles), plan.tile_channels, sizes.channels);
    pixels = part(split, plan.tile_pixels, sizes.pixels);
  }

 private:
  TORCHWELD_HOST_DEVICE static Range part(int index, int size, int whole) {
    return {index * size, std::min((index + 1) * size, whole)};
  }
};

// Byte offsets of the scratch arrays. Each holds pairs of numbers. Unless the plan is fused, the tiles' sums come
// first: double [batch, channels, splits]. A grid reduce has the tile counter there, and then its partial sums:
// double [tiles, groups, splits].
struct Workspace {
  int64_t channel_sums = 0;  // float [batch, kept sums, channels], in backward
  int64_t group_means = 0;   // float [batch, groups], in backward unless fused
  int64_t bytes = 0;

  Workspace() = default;
  Workspace(const Sizes& sizes, const Plan& plan, bool backward)
      : channel_sums(leading_bytes(sizes, plan)),
        group_means(channel_sums + (backward ? sizes.batch * plan.kept_sums() * sizes.channels * 8 : 0)),
        bytes(group_means + (backward && !plan.fused ? sizes.batch * sizes.groups * 8 : 0)) {}

 private:
  static int64_t leading_bytes(const Sizes& sizes, const Plan& plan) {
    if (!plan.fused) return sizes.batch * sizes.channels * plan.splits * 16;
    if (plan.grid_blocks == 0) return 0;
    return kCounterBytes + (plan.splits > 1 ? plan.blocks(sizes) * plan.tile_groups * 16 : 0);
  }
};

}  // namespace torchweld::group_norm
