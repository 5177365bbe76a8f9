// How the row kernels share out a matrix. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/common/integer.h"

namespace torchweld::rows {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu };

constexpr int kThreadColumns = 16;
constexpr int kLargestCluster = 8;
constexpr int kRingBytes = 96 * 1024;  // of all the blocks on a multiprocessor; every GPU since Ampere has that much

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward, aligned;
  int element_bytes;

  constexpr bool is_gated() const { return formula == Formula::kGatedRmsNorm || formula == Formula::kSwiglu; }
  constexpr bool has_bias() const { return formula == Formula::kLayerNorm || formula == Formula::kDyt; }
  constexpr int inputs() const { return 1 + is_gated() + backward; }

  // How often a row's threads must add something up between them.
  constexpr int rounds() const {
    return formula == Formula::kLayerNorm ? 2 : formula == Formula::kDyt || formula == Formula::kSwiglu ? 0 : 1;
  }

  // The threads that a multiprocessor's registers hold, which also bounds a block.
  constexpr int resident_threads() const {
    return backward || !aligned ? 512 : formula == Formula::kRmsNorm ? 1024 : 768;
  }

  constexpr int stage_bytes() const { return inputs() * kThreadColumns * element_bytes; }
  constexpr int depth() const { return aligned ? kRingBytes / resident_threads() / stage_bytes() : 2; }

  // Backward reuses the ring to add up its threads' parameter gradients.
  constexpr int ring_bytes_per_thread() const {
    return std::max(aligned ? depth() * stage_bytes() : 0, backward ? kThreadColumns * 4 : 0);
  }
};

// Contiguous rows at up to two levels of stride, such as the heads in a slice of a wider projection.
struct RowTensor {
  const void* data;
  int64_t row_stride, gap;     // the gap comes after each bundle of rows
  uint32_t reciprocal, shift;  // which divide a row below 2^31 by the size of a bundle

  void set_bundles(uint32_t rows_in_bundle, int64_t bundle_stride) {
    gap = bundle_stride - rows_in_bundle * row_stride;
    shift = 31 + std::bit_width(rows_in_bundle - 1);
    reciprocal = static_cast<uint32_t>((uint64_t{1} << shift) / rows_in_bundle + 1);
  }

  TORCHWELD_HOST_DEVICE int64_t offset(uint32_t row) const {
    return row * row_stride + static_cast<uint32_t>(uint64_t{row} * reciprocal >> shift) * gap;
  }
};

// Where the slices of one row add up their sums.
enum class Meeting {
  kNowhere,  // there is one slice, or nothing to add
  kCluster,
  kWorkspace,  // with one more launch for each round
};

// A row is cut into `slices`, each held by a `team` of threads. A block has `teams`, which take adjacent rows: a group.
// Each slice has `runs` blocks, which take the groups in turn.
struct Plan {
  int team, teams, slices, runs;
  Meeting meeting;

  TORCHWELD_HOST_DEVICE int threads() const { return team * teams; }
  TORCHWELD_HOST_DEVICE int warps() const { return threads() / 32 * slices * runs; }
  TORCHWELD_HOST_DEVICE int slice_width() const { return team * kThreadColumns; }
  TORCHWELD_HOST_DEVICE int turns(int run, int rows) const { return ceil_div(ceil_div(rows, teams) - run, runs); }
  TORCHWELD_HOST_DEVICE int first_row(int run, int team_index) const { return run * teams + team_index; }
  TORCHWELD_HOST_DEVICE int row_step() const { return runs * teams; }
  TORCHWELD_HOST_DEVICE int cluster() const { return meeting == Meeting::kCluster ? slices : 1; }

  // After the ring come two barriers, and two sets of four floats from each warp of the cluster.
  int shared_bytes(const Variant& variant) const {
    return threads() * variant.ring_bytes_per_thread() + 16 * (1 + 2 * cluster() * threads() / 32);
  }
};

// `has_clusters()` is asked only about rows that need them.
template <class HasClusters>
Plan plan_launch(const Variant& variant, int rows, int width, int multiprocessors, const HasClusters& has_clusters) {
  constexpr int kWarp = 32, kUsualBlock = 256;
  const int needed = ceil_div(width, kThreadColumns);
  Plan plan{.slices = ceil_div(needed, variant.rounds() > 0 ? variant.resident_threads() : kUsualBlock)};
  if (plan.slices > 1 && variant.rounds() > 0) {
    plan.meeting = plan.slices <= kLargestCluster && has_clusters() ? Meeting::kCluster : Meeting::kWorkspace;
  }
  plan.team = needed <= kWarp ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)))
                              : round_up(ceil_div(needed, plan.slices), kWarp);
  plan.teams = std::max(1, kUsualBlock / plan.team);
  const int resident_blocks = multiprocessors * (variant.resident_threads() / plan.threads());
  plan.runs = std::clamp(resident_blocks / plan.slices, 1, ceil_div(rows, plan.teams));
  return plan;
}

}  // namespace torchweld::rows
