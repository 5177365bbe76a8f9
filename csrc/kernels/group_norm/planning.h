// Chooses group norm's launch shape, as a pure function of the sizes and the GPU.
#pragma once

#include <bit>
#include <limits>
#include <numeric>
#include <optional>

#include "kernels/group_norm/plan.h"

namespace torchweld::group_norm {

struct Hardware {
  int num_sms, max_cluster_size, smem_bytes;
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
  plan.by_splits = FastDivisor::of(plan.splits);
  plan.by_channel_tiles = FastDivisor::of(plan.channel_tiles);
  plan.by_lanes = FastDivisor::of(plan.lanes);
  plan.by_columns = FastDivisor::of(plan.columns());
  plan.group_channels = sizes.group_channels();
  plan.tile_groups = tile_channels / plan.group_channels;
  plan.by_group_channels = FastDivisor::of(sizes.group_channels());
  return plan;
}

// Large tiles pay best for a block's barriers. 320 threads suit the common 10, 20, 40 or 80 channels of a group.
constexpr int kFusedThreads = 320;
// Two blocks must share a Hopper SM, so that one's loads overlap the other's stores.
constexpr int kMaxFusedBytes = 113 * 1024;

// The fewest channels of a fused tile. With channels innermost, its part of a pixel should fill whole sectors.
inline int64_t fused_unit(const Sizes& sizes) {
  constexpr int kSectorBytes = 32;
  const int64_t sector_channels = sizes.channels_last ? kSectorBytes / size_of(sizes.dtype) : 1;
  return std::min<int64_t>(std::lcm(sizes.group_channels(), sector_channels), sizes.channels);
}

inline Plan arrange_fused(const Sizes& sizes, int inputs, int tile_channels, int splits, int thread_goal) {
  Plan plan = arrange(sizes, tile_channels, splits, thread_goal);
  plan.fused = true;
  const int loads = plan.tile_pixels / (plan.layout == Layout::kPixelVectors ? vector_size(sizes) : 1);
  plan.smem_vectors = inputs * ceil_div(loads, plan.lanes);
  return plan;
}

inline std::optional<Plan> with_cluster_reduce(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kSmallTileBytes = 16 * 1024, kGoodTileBytes = 90 * 1024;
  const int64_t channel_bytes = int64_t{sizes.pixels} * size_of(sizes.dtype) * inputs, unit = fused_unit(sizes);
  if (unit > kMaxTileChannels) return std::nullopt;

  const int64_t max_units = std::min<int64_t>(ceil_div(sizes.channels, unit),
                                              std::max<int64_t>(1, kFusedThreads * column_channels(sizes) / unit));
  const int64_t units =
      std::clamp<int64_t>(kSmallTileBytes / (unit * channel_bytes), 1, std::min(max_units, kMaxTileChannels / unit));
  const int tile_channels = static_cast<int>(std::min<int64_t>(units * unit, sizes.channels));
  const int64_t bytes = tile_channels * channel_bytes, tiles = sizes.batch * ceil_div(sizes.channels, tile_channels);

  int splits = 1;
  while (splits < hardware.max_cluster_size &&
         (bytes > splits * kGoodTileBytes || (tiles * splits < hardware.num_sms && bytes > splits * kSmallTileBytes))) {
    splits *= 2;
  }
  // Forward has less work between a cluster's barriers, so it takes the short tiles described below.
  if (!sizes.channels_last && inputs == 1 && bytes > kGoodTileBytes && splits < hardware.max_cluster_size) splits *= 2;
  const int max_bytes = std::min(kMaxFusedBytes, hardware.smem_bytes);
  if (bytes > int64_t{splits} * max_bytes) return std::nullopt;

  // Four blocks of half the size hide the barriers of short tiles better.
  const bool is_short = !sizes.channels_last && 2 * bytes <= splits * kGoodTileBytes;
  const Plan plan = arrange_fused(sizes, inputs, tile_channels, splits, is_short ? kFusedThreads / 2 : kFusedThreads);
  return plan.smem_bytes() <= max_bytes ? std::optional(plan) : std::nullopt;
}

// The blocks of a grid reduce that the GPU's shared memory and registers hold.
inline int resident_blocks(const Plan& plan, const Hardware& hardware) {
  constexpr int kReservedBytes = 1024, kRegisters = 65536;
  return hardware.num_sms * std::min((hardware.smem_bytes + kReservedBytes) / (plan.smem_bytes() + kReservedBytes),
                                     kRegisters / (scheduled_registers(plan.layout) * plan.threads));
}

// The same while a collective holds an eighth of the SMs.
inline int reliable_blocks(const Plan& plan, const Hardware& hardware) {
  return resident_blocks(plan, hardware) / hardware.num_sms * (hardware.num_sms - hardware.num_sms / 8);
}

// Makes a fused plan use a grid reduce. Persistent blocks overlap one tile's stores with the next one's loads. But the
// many splits of a large tile would come from the blocks of several earlier tiles, and wait for all of those. So the
// grid is a whole number of such tiles, or else each split gets a block of its own.
inline Plan scheduled(Plan plan, const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kFewSplits = 8;
  const int parts = std::min({plan.threads / 32 / plan.tile_groups, plan.group_channels, ceil_div(plan.splits, 32)});
  plan.part_bits = std::bit_width(unsigned(parts) / 2);
  const int resident = resident_blocks(plan, hardware);
  int64_t blocks = std::numeric_limits<int>::max();
  if (plan.splits <= kFewSplits) {
    blocks = resident;
  } else if (!sizes.channels_last || 2 * plan.splits > resident) {
    blocks = reliable_blocks(plan, hardware) / plan.splits * plan.splits;
  }
  plan.grid_blocks =
      static_cast<int>(plan.blocks(sizes) <= resident ? plan.blocks(sizes) : std::min(plan.blocks(sizes), blocks));
  plan.prefetch_eighths = plan.splits <= kFewSplits ? 1 + inputs : 2 * plan.splits > resident ? 3 : 5;
  plan.prefetches_early = !sizes.channels_last && inputs == 1;
  plan.prefetch_distance = plan.grid_blocks <= resident ? resident : resident * (plan.prefetches_early ? 3 : 4) / 8;
  return plan;
}

// The splits of a tile should run at once, even while a collective holds an eighth of the SMs. A warp's loads must span
// cache lines.
inline std::optional<Plan> with_grid_reduce(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kMaxGroups = 16, kMinLanes = kLineBytes / 16;
  const int64_t line_channels = sizes.channels_last ? kLineBytes / size_of(sizes.dtype) : 1;
  const int64_t unit = std::min<int64_t>(round_up(line_channels, fused_unit(sizes)), sizes.channels);
  const bool has_room = hardware.max_cluster_size > 1 && hardware.smem_bytes >= 2 * kMaxFusedBytes;
  const int64_t max_channels = sizes.channels_last
                                   ? std::min<int64_t>(kFusedThreads / 2, int64_t{kMaxGroups} * sizes.group_channels())
                                   : kFusedThreads / kMinLanes;
  if (!has_room || unit > max_channels) return std::nullopt;

  const int slots = 2 * (hardware.num_sms - hardware.num_sms / 8);
  const int64_t tiles = sizes.batch * ceil_div(sizes.channels, unit);
  const int64_t bytes = unit * sizes.pixels * size_of(sizes.dtype) * inputs;
  const auto with_splits = [&](int64_t splits) {
    return arrange_fused(sizes, inputs, static_cast<int>(unit), static_cast<int>(splits), kFusedThreads);
  };
  int64_t splits = std::max(ceil_div(bytes, kMaxFusedBytes), slots / tiles);
  while (splits <= slots && with_splits(splits).smem_bytes() > kMaxFusedBytes) ++splits;
  if (splits > slots) return std::nullopt;
  // The tiles that run at once may as well fill the slots. One alone is cut by a power of two, which divides the usual
  // images without a ragged last load, if the SMs hold so many blocks.
  if (!sizes.channels_last || splits > hardware.num_sms) splits = slots / (slots / splits);
  const int even_splits = static_cast<int>(std::bit_ceil(unsigned(slots)));
  if (splits == slots && reliable_blocks(with_splits(even_splits), hardware) >= even_splits) splits = even_splits;
  return scheduled(with_splits(splits), sizes, inputs, hardware);
}

// Each kind of reduction is used where it measured fastest.
inline std::optional<Plan> fused(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int64_t kMinGridReduceElements = 1 << 21, kMaxBackwardPartials = 256;
  if (layout_of(sizes) == Layout::kChannelScalars) return std::nullopt;
  const std::optional<Plan> clustered = with_cluster_reduce(sizes, inputs, hardware);
  const bool is_small = sizes.batch * sizes.channels * sizes.pixels < kMinGridReduceElements;
  if (clustered && (!sizes.channels_last || is_small || clustered->splits == 1)) return clustered;

  const std::optional<Plan> plan = with_grid_reduce(sizes, inputs, hardware);
  if (!plan) return clustered;
  const bool reduces_slowly = sizes.channels_last && inputs == 2 &&
                              plan->tile_groups * plan->splits > kMaxBackwardPartials &&
                              plan->blocks(sizes) > 2 * resident_blocks(*plan, hardware);
  return reduces_slowly ? clustered : plan;
}

inline Plan split(const Sizes& sizes, int inputs, const Hardware& hardware) {
  constexpr int kThreads = 256, kTilesForEachSm = 8, kMinTileBytes = 16 * 1024, kMaxTileBytes = 256 * 1024;
  const int64_t element_bytes = size_of(sizes.dtype) * inputs;
  const int64_t total_bytes = sizes.batch * sizes.channels * sizes.pixels * element_bytes;
  const int64_t tile_bytes =
      std::clamp<int64_t>(total_bytes / (kTilesForEachSm * hardware.num_sms), kMinTileBytes, kMaxTileBytes);

  const int all_columns = sizes.channels / column_channels(sizes);
  int64_t max_columns = kThreads / 2;
  if (layout_of(sizes) == Layout::kChannelVectors) max_columns = all_columns % 16 == 8 ? 8 : 16;  // whole cache lines
  if (layout_of(sizes) == Layout::kPixelVectors)
    max_columns = std::clamp<int64_t>(tile_bytes / (sizes.pixels * element_bytes), 1, max_columns);
  const int columns = ceil_div(all_columns, static_cast<int>(ceil_div(all_columns, max_columns)));
  const int tile_channels = columns * column_channels(sizes);
  const int64_t splits = ceil_div(int64_t{tile_channels} * sizes.pixels * element_bytes, tile_bytes);
  Plan plan = arrange(sizes, tile_channels, static_cast<int>(std::min<int64_t>(splits, sizes.pixels)), kThreads);
  plan.smem_vectors = plan.layout == Layout::kChannelScalars ? 0 : kPrefetchVectors;
  return plan;
}

}  // namespace planning

inline Plan plan_launch(const Sizes& sizes, bool backward, const Hardware& hardware) {
  const int inputs = backward ? 2 : 1;
  const std::optional<Plan> fused = planning::fused(sizes, inputs, hardware);
  return fused ? *fused : planning::split(sizes, inputs, hardware);
}

inline ShortRowPlan plan_short_rows(const Sizes& sizes, const Hardware& hardware) {
  constexpr int kBlocksForEachSm = 8, kMaxIterations = 1024;
  const int load_size = sizes.group_channels() % planning::vector_size(sizes) == 0 ? planning::vector_size(sizes) : 1;
  if (sizes.pixels > 1 || sizes.group_channels() > 32 * load_size) return {};
  const int threads_per_row = static_cast<int>(std::bit_ceil(unsigned(sizes.group_channels() / load_size)));
  const int64_t all_iterations = ceil_div(sizes.batch, kRowThreads / threads_per_row);
  const int64_t iterations =
      std::clamp<int64_t>(ceil_div(all_iterations * sizes.groups, kBlocksForEachSm * hardware.num_sms), 1,
                          std::min<int64_t>(all_iterations, kMaxIterations));
  return {load_size, threads_per_row, static_cast<int>(iterations),
          static_cast<int>(ceil_div(all_iterations, iterations))};
}

}  // namespace torchweld::group_norm
