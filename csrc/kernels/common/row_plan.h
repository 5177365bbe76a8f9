// How kernels that stream rows share out a matrix. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/common/alignment.h"

namespace torchweld {

constexpr int kThreadColumns = 16;
constexpr int kBlockSlots = 64;        // the sums that a row adds up, times a team's warps or a cluster's blocks
constexpr int kRingBytes = 96 * 1024;  // of all the blocks on a multiprocessor; every GPU since Ampere has that much

// What a thread's part of one row takes in the ring.
constexpr int staged_bytes(int element_bytes, Alignment alignment) {
  return kThreadColumns * element_bytes + (alignment == Alignment::kAny ? 16 : 0);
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
  int period;  // of runs, after which a team meets the same phase again

  TORCHWELD_HOST_DEVICE int threads() const { return team * teams; }
  TORCHWELD_HOST_DEVICE int warps() const { return threads() / 32 * slices * runs; }
  TORCHWELD_HOST_DEVICE int slice_width() const { return team * kThreadColumns; }
  TORCHWELD_HOST_DEVICE int turns(int run, int rows) const { return ceil_div(ceil_div(rows, teams) - run, runs); }
  TORCHWELD_HOST_DEVICE int first_row(int run, int team_index) const { return run * teams + team_index; }
  TORCHWELD_HOST_DEVICE int row_step() const { return runs * teams; }
  TORCHWELD_HOST_DEVICE int cluster() const { return meeting == Meeting::kCluster ? slices : 1; }

  // Takes at most `wanted` runs, unless a team's rows could then not all have one phase.
  void set_runs(int wanted, int rows) {
    const int groups = ceil_div(rows, teams);
    runs = wanted >= groups ? groups : std::min(groups, std::max(period, wanted / period * period));
  }

  // Keeps as many of the runs as finish soonest when only `resident` fit the GPU at a time.
  void fit_runs(int resident, int rows) {
    constexpr int kStartCost = 6;  // in turns
    const auto cost = [&](int count) {
      return int64_t{ceil_div(count, resident)} * (ceil_div(rows, count * teams) + kStartCost);
    };
    for (int count = runs / period * period; count > 0; count -= period) {
      if (cost(count) <= cost(runs)) runs = count;
    }
  }

  // After the ring come two barriers, and two sets of slots for each team that spans warps and for the cluster.
  int shared_bytes(int ring_bytes_per_thread) const {
    return threads() * ring_bytes_per_thread + 16 + (team > 32 ? 2 * (teams + 1) * kBlockSlots * 4 : 0);
  }
};

struct RowShape {
  int rows, width, element_bytes;
  Alignment alignment;

  int dealt_width() const { return alignment == Alignment::kInPhase ? width_with_phase(width, element_bytes) : width; }
};

constexpr int kUsualRowBlock = 256;

// The blocks fill the GPU once. If there are several slices, the caller says where they meet.
inline RowPlan plan_rows(const RowShape& shape, int largest_team, int resident_threads, int multiprocessors) {
  constexpr int kWarp = 32;
  const int width = shape.dealt_width(), vector = 16 / shape.element_bytes;
  // A lone thread would load half a sector at a time.
  const int needed = std::max(ceil_div(width, kThreadColumns), width > kThreadColumns / 2 ? 2 : 1);
  RowPlan plan{.slices = ceil_div(needed, largest_team)};
  plan.team = needed <= kWarp ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)))
                              : round_up(ceil_div(needed, plan.slices), kWarp);
  plan.teams = std::max(1, kUsualRowBlock / plan.team);
  plan.period =
      shape.alignment == Alignment::kInPhase ? vector / std::gcd(shape.width % vector * plan.teams, vector) : 1;
  plan.set_runs(multiprocessors * (resident_threads / plan.threads()) / plan.slices, shape.rows);
  return plan;
}

}  // namespace torchweld
