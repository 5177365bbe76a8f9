// The launch shape of group norm, as a pure function of the sizes.
//
// A block takes a tile of one sample: a range of channels by a range of pixels. Each thread keeps one column of the
// tile (a channel, or a vector of channels if they are innermost) and walks down its pixels beside the other lanes of
// that column. Sums are thus kept for each channel, and any number of channels in a group is the same case.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <optional>

#include "kernels/common/dtype.h"
#include "kernels/common/integer.h"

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

constexpr int kMaxThreads = 512;
constexpr int kMaxTileChannels = 512;
constexpr int kRingVectors = 8;  // in flight for each thread, when a tile is streamed

// Shared memory for each channel of a tile: three pairs of double sums, two descriptions and its terms.
constexpr int kSharedBytesPerChannel = 124;

struct Plan {
  Layout layout;
  // Fused: a tile spans whole groups and its splits run at once, so one kernel reads the input once.
  // Otherwise one kernel sums tiles, a second joins the sums, and a third reads the input again.
  bool fused;
  // The splits of a fused tile form a cluster, or else one of so many cohorts, which meet through global memory.
  int cohorts;
  int part_bits;  // 2 to this many warps share the reading of a group's posts
  int group_channels, tile_groups;
  int column_channels;
  int tile_channels, channel_tiles;
  int tile_pixels, splits;
  int lanes, threads;
  int stash_vectors;  // for each thread, over all inputs
  Divisor by_splits, by_channel_tiles, by_lanes, by_columns, by_group_channels;

  TORCHWELD_HOST_DEVICE int columns() const { return tile_channels / column_channels; }
  TORCHWELD_HOST_DEVICE int stash_bytes() const { return stash_vectors * threads * 16; }
  TORCHWELD_HOST_DEVICE int lane_sum_bytes() const { return threads * column_channels * 8; }
  TORCHWELD_HOST_DEVICE int parts() const { return 1 << part_bits; }
  int cluster() const { return fused && cohorts == 0 ? splits : 1; }
  // How many sums each channel of a sample leaves for its parameters' gradients.
  int kept_sums() const { return cohorts > 0 ? splits : 1; }
  int shared_bytes() const { return stash_bytes() + lane_sum_bytes() + tile_channels * kSharedBytesPerChannel; }
  int64_t blocks(const Sizes& sizes) const { return sizes.batch * channel_tiles * splits; }
};

struct Hardware {
  int multiprocessors, largest_cluster, shared_bytes;
  bool is_whole = true;  // false once a launch has shown that only some multiprocessors are ours
};

namespace planning {

constexpr int kLineBytes = 128;  // a warp that straddles cache lines moves half as much again

inline int vector_size(const Sizes& sizes) { return 16 / size_of(sizes.dtype); }

inline Layout layout_of(const Sizes& sizes) {
  if (!sizes.channels_last) return Layout::kPixelVectors;
  return sizes.channels % vector_size(sizes) == 0 ? Layout::kChannelVectors : Layout::kChannelScalars;
}

inline int column_channels(const Sizes& sizes) {
  return layout_of(sizes) == Layout::kChannelVectors ? vector_size(sizes) : 1;
}

// Arranges about `thread_goal` threads over tiles of `tile_channels` that cut the pixels `splits` ways.
inline Plan arrange(const Sizes& sizes, int tile_channels, int splits, int thread_goal) {
  Plan plan{.layout = layout_of(sizes), .column_channels = column_channels(sizes), .tile_channels = tile_channels};
  const int pixels_per_load = plan.layout == Layout::kPixelVectors ? vector_size(sizes) : 1;
  plan.channel_tiles = ceil_div(sizes.channels, tile_channels);
  plan.tile_pixels = round_up(ceil_div(sizes.pixels, splits),
                              splits == 1 || sizes.channels_last ? pixels_per_load : kLineBytes / size_of(sizes.dtype));
  plan.splits = ceil_div(sizes.pixels, plan.tile_pixels);
  plan.lanes = std::clamp(thread_goal / plan.columns(), 1, plan.tile_pixels / pixels_per_load);
  // The lanes of a channel are neighbours there, and add their sums by shuffles.
  if (plan.layout == Layout::kPixelVectors) plan.lanes = static_cast<int>(std::bit_floor(unsigned(plan.lanes)));
  plan.threads = round_up(plan.columns() * plan.lanes, 32);
  plan.by_splits = Divisor::of(plan.splits);
  plan.by_channel_tiles = Divisor::of(plan.channel_tiles);
  plan.by_lanes = Divisor::of(plan.lanes);
  plan.by_columns = Divisor::of(plan.columns());
  plan.group_channels = sizes.group_channels();
  plan.tile_groups = tile_channels / plan.group_channels;
  plan.by_group_channels = Divisor::of(sizes.group_channels());
  return plan;
}

// Large tiles pay best for a block's barriers. 320 threads suit the common 10, 20, 40 or 80 channels of a group.
constexpr int kFusedThreads = 320;
// Two blocks must share a Hopper SM, so that one's loads overlap the other's stores.
constexpr int kMostFusedBytes = 113 * 1024;

// The fewest channels of a fused tile. With channels innermost, its part of a pixel should fill whole sectors.
inline int64_t fused_unit(const Sizes& sizes) {
  constexpr int kSectorBytes = 32;
  const int64_t sector_channels = sizes.channels_last ? kSectorBytes / size_of(sizes.dtype) : 1;
  return std::min<int64_t>(std::lcm(sizes.group_channels(), sector_channels), sizes.channels);
}

inline Plan arrange_fused(const Sizes& sizes, int inputs, int tile_channels, int splits, int thread_goal) {
  Plan plan = arrange(sizes, tile_channels, splits, thread_goal);
  plan.fused = true;
  if (plan.layout != Layout::kChannelScalars) {
    const int loads = plan.tile_pixels / (plan.layout == Layout::kPixelVectors ? vector_size(sizes) : 1);
    plan.stash_vectors = inputs * ceil_div(loads, plan.lanes);
  }
  return plan;
}

inline std::optional<Plan> in_clusters(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kSmallTileBytes = 16 * 1024, kGoodTileBytes = 90 * 1024;
  const int64_t channel_bytes = int64_t{sizes.pixels} * size_of(sizes.dtype) * inputs, unit = fused_unit(sizes);
  if (unit > kMaxTileChannels) return std::nullopt;

  const int64_t most_units = std::min<int64_t>(ceil_div(sizes.channels, unit),
                                               std::max<int64_t>(1, kFusedThreads * column_channels(sizes) / unit));
  const int64_t units =
      std::clamp<int64_t>(kSmallTileBytes / (unit * channel_bytes), 1, std::min(most_units, kMaxTileChannels / unit));
  const int tile_channels = static_cast<int>(std::min<int64_t>(units * unit, sizes.channels));
  const int64_t bytes = tile_channels * channel_bytes, tiles = sizes.batch * ceil_div(sizes.channels, tile_channels);

  int splits = 1;
  while (splits < hardware.largest_cluster &&
         (bytes > splits * kGoodTileBytes ||
          (tiles * splits < hardware.multiprocessors && bytes > splits * kSmallTileBytes))) {
    splits *= 2;
  }
  const int most_bytes = std::min(kMostFusedBytes, hardware.shared_bytes);
  if (bytes > int64_t{splits} * most_bytes) return std::nullopt;

  // Four blocks of half the size hide the barriers of short tiles better.
  const bool is_short = !sizes.channels_last && 2 * bytes <= splits * kGoodTileBytes;
  const Plan plan = arrange_fused(sizes, inputs, tile_channels, splits, is_short ? kFusedThreads / 2 : kFusedThreads);
  return plan.shared_bytes() <= most_bytes ? std::optional(plan) : std::nullopt;
}

// As many cohorts as fit on the GPU, but none that would not save a round of tiles. With channels innermost, a tile
// takes at least a cache line of each pixel.
inline std::optional<Plan> in_cohorts(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kMostGroups = 16;
  const int64_t line_channels = sizes.channels_last ? kLineBytes / size_of(sizes.dtype) : 1;
  const int64_t unit = std::min<int64_t>(round_up(line_channels, fused_unit(sizes)), sizes.channels);
  const bool has_room =
      hardware.is_whole && hardware.largest_cluster > 1 && hardware.shared_bytes >= 2 * kMostFusedBytes;
  if (!has_room || layout_of(sizes) == Layout::kChannelScalars ||
      unit > std::min<int64_t>(kFusedThreads / 2, int64_t{kMostGroups} * sizes.group_channels()))
    return std::nullopt;

  const int slots = 2 * hardware.multiprocessors;
  const int64_t tiles = sizes.batch * ceil_div(sizes.channels, unit);
  const int64_t fitting = int64_t{slots} * kMostFusedBytes / (unit * sizes.pixels * size_of(sizes.dtype) * inputs);
  for (int64_t most_cohorts = std::min<int64_t>({fitting, tiles, slots}); most_cohorts > 0; --most_cohorts) {
    const int cohorts = static_cast<int>(ceil_div(tiles, ceil_div(tiles, most_cohorts)));
    Plan plan = arrange_fused(sizes, inputs, static_cast<int>(unit), slots / cohorts, kFusedThreads);
    plan.cohorts = cohorts;
    const int parts = std::min({plan.threads / 32 / plan.tile_groups, plan.group_channels, ceil_div(plan.splits, 32)});
    plan.part_bits = std::bit_width(unsigned(parts) / 2);
    if (plan.shared_bytes() <= kMostFusedBytes) return plan;
  }
  return std::nullopt;
}

// Each way is taken where it measured fastest.
inline std::optional<Plan> fused(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int64_t kLeastCohortElements = 1 << 21, kMostBackwardPosts = 256;
  const std::optional<Plan> clustered = in_clusters(sizes, inputs, hardware);
  const bool is_small = sizes.batch * sizes.channels * sizes.pixels < kLeastCohortElements;
  if (clustered && (!sizes.channels_last || is_small || clustered->splits == 1)) return clustered;

  const std::optional<Plan> plan = in_cohorts(sizes, inputs, hardware);
  if (!plan) return clustered;
  const bool meets_slowly = sizes.channels_last && inputs == 2 &&
                            plan->tile_groups * plan->splits > kMostBackwardPosts &&
                            sizes.batch * plan->channel_tiles > 2 * plan->cohorts;
  return meets_slowly ? clustered : plan;
}

inline Plan split(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kThreads = 256, kTilesForEachSm = 8, kLeastTileBytes = 16 * 1024, kMostTileBytes = 256 * 1024;
  const int64_t element_bytes = size_of(sizes.dtype) * inputs;
  const int64_t total_bytes = sizes.batch * sizes.channels * sizes.pixels * element_bytes;
  const int64_t tile_bytes =
      std::clamp<int64_t>(total_bytes / (kTilesForEachSm * hardware.multiprocessors), kLeastTileBytes, kMostTileBytes);

  const int all_columns = sizes.channels / column_channels(sizes);
  int64_t most_columns = kThreads / 2;
  if (layout_of(sizes) == Layout::kChannelVectors) most_columns = all_columns % 16 == 8 ? 8 : 16;  // whole cache lines
  if (layout_of(sizes) == Layout::kPixelVectors)
    most_columns = std::clamp<int64_t>(tile_bytes / (sizes.pixels * element_bytes), 1, most_columns);
  const int columns = ceil_div(all_columns, static_cast<int>(ceil_div(all_columns, most_columns)));
  const int tile_channels = columns * column_channels(sizes);
  const int64_t splits = ceil_div(int64_t{tile_channels} * sizes.pixels * element_bytes, tile_bytes);
  Plan plan = arrange(sizes, tile_channels, static_cast<int>(std::min<int64_t>(splits, sizes.pixels)), kThreads);
  plan.stash_vectors = plan.layout == Layout::kChannelScalars ? 0 : kRingVectors;
  return plan;
}

}  // namespace planning

inline Plan plan_launch(const Sizes& sizes, bool backward, const Hardware& hardware) {
  const int inputs = backward ? 2 : 1;
  const std::optional<Plan> fused = planning::fused(sizes, inputs, hardware);
  return fused ? *fused : planning::split(sizes, inputs, hardware);
}

constexpr int kRowThreads = 256;

// An input without pixels would make tiles of a few bytes, so its groups are taken as rows if a warp can hold one.
struct RowPlan {
  int load_size;  // elements for each lane
  int team;       // lanes for each row; 0 if the input is to be tiled after all
  int turns;      // rows for each team
  int runs;       // of samples; a block takes one group of one run

  int64_t workspace_bytes(const Sizes& sizes, bool backward) const {
    return backward * int64_t{runs} * sizes.channels * 8;
  }
};

inline RowPlan plan_rows(const Sizes& sizes, const Hardware& hardware) {
  constexpr int kBlocksForEachSm = 8, kMostTurns = 1024;
  const int load_size = sizes.group_channels() % planning::vector_size(sizes) == 0 ? planning::vector_size(sizes) : 1;
  if (sizes.pixels > 1 || sizes.group_channels() > 32 * load_size) return {};
  const int team = static_cast<int>(std::bit_ceil(unsigned(sizes.group_channels() / load_size)));
  const int64_t all_turns = ceil_div(sizes.batch, kRowThreads / team);
  const int64_t turns =
      std::clamp<int64_t>(ceil_div(all_turns * sizes.groups, kBlocksForEachSm * hardware.multiprocessors), 1,
                          std::min<int64_t>(all_turns, kMostTurns));
  return {load_size, team, static_cast<int>(turns), static_cast<int>(ceil_div(all_turns, turns))};
}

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
// first: double [batch, channels, splits]. If it has cohorts, their posts do: double [2, cohorts, tile's groups,
// splits].
struct Workspace {
  int64_t channel_sums = 0;  // float [batch, kept sums, channels], in backward
  int64_t group_means = 0;   // float [batch, groups], in backward unless fused
  int64_t bytes = 0;

  Workspace() = default;
  Workspace(const Sizes& sizes, const Plan& plan, bool backward)
      : channel_sums((plan.fused ? 2 * plan.cohorts * plan.tile_groups : sizes.batch * sizes.channels) * plan.splits *
                     16),
        group_means(channel_sums + (backward ? sizes.batch * plan.kept_sums() * sizes.channels * 8 : 0)),
        bytes(group_means + (backward && !plan.fused ? sizes.batch * sizes.groups * 8 : 0)) {}
};

}  // namespace torchweld::group_norm
