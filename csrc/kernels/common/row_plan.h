// How kernels that stream rows share out a matrix. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/common/integer.h"

namespace torchweld {

constexpr int kThreadColumns = 16;
constexpr int kBlockSlots = 64;        // at least a team's warps times the sums that they add up together
constexpr int kRingBytes = 96 * 1024;  // of all the blocks on a multiprocessor; every GPU since Ampere has that much

// What a thread's part of one row takes in the ring.
constexpr int staged_bytes(int element_bytes, bool aligned) {
  return kThreadColumns * element_bytes + (aligned ? 0 : 16);
}

// Where the slices of one row add up their sums.
enum class Meeting {
  kNowhere,  // there is one slice, or nothing to add
  kCluster,
  kWorkspace,  // with one more launch for each round
};

// A row is cut into `slices`, each held by a `team` of threads. A block has `teams`, which take adjacent rows: a group.
// Each slice has `runs` blocks, which take the groups in turn.
struct RowPlan {
  int team, teams, slices, runs;
  Meeting meeting;

  TORCHWELD_HOST_DEVICE int threads() const { return team * teams; }
  TORCHWELD_HOST_DEVICE int warps() const { return threads() / 32 * slices * runs; }
  TORCHWELD_HOST_DEVICE int slice_width() const { return team * kThreadColumns; }
  TORCHWELD_HOST_DEVICE int turns(int run, int rows) const { return ceil_div(ceil_div(rows, teams) - run, runs); }
  TORCHWELD_HOST_DEVICE int first_row(int run, int team_index) const { return run * teams + team_index; }
  TORCHWELD_HOST_DEVICE int row_step() const { return runs * teams; }
  TORCHWELD_HOST_DEVICE int cluster() const { return meeting == Meeting::kCluster ? slices : 1; }

  // After the ring come two barriers, and two sets of slots for each team that spans warps.
  int shared_bytes(int ring_bytes_per_thread) const {
    return threads() * ring_bytes_per_thread + 16 + (team > 32 ? 2 * teams * cluster() * kBlockSlots * 4 : 0);
  }
};

constexpr int kUsualRowBlock = 256;

// The blocks fill the GPU once. If there are several slices, the caller says where they meet.
inline RowPlan plan_rows(int rows, int width, int largest_team, int resident_threads, int multiprocessors) {
  constexpr int kWarp = 32;
  // A lone thread would load half a sector at a time.
  const int needed = std::max(ceil_div(width, kThreadColumns), width > kThreadColumns / 2 ? 2 : 1);
  RowPlan plan{.slices = ceil_div(needed, largest_team)};
  plan.team = needed <= kWarp ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)))
                              : round_up(ceil_div(needed, plan.slices), kWarp);
  plan.teams = std::max(1, kUsualRowBlock / plan.team);
  const int resident_blocks = multiprocessors * (resident_threads / plan.threads());
  plan.runs = std::clamp(resident_blocks / plan.slices, 1, ceil_div(rows, plan.teams));
  return plan;
}

}  // namespace torchweld
