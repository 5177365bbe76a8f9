// How kernels that stream rows share out a matrix. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "kernels/common/integer.h"

namespace torchweld {

constexpr int kBlockSlots = 64;        // the sums that a row adds up, times a team's warps or a cluster's blocks
constexpr int kRingBytes = 96 * 1024;  // of all the blocks on a multiprocessor; every GPU since Ampere has that much
constexpr int kUsualRowBlock = 256;
constexpr int kTeamBarriers = 5, kMostSums = 4;
// On Hopper, a block whose teams span warps reserves sixteen named barriers. A multiprocessor has those of so many.
constexpr int kBlocksWithBarriers = 4;
// A row's blocks post to two sets in turn, and to two more for second rounds.
constexpr int kTurnSets = 2, kPostSets = 2 * kTurnSets;

// The columns that a thread keeps of a row that it shares. In 16 bits, staged counts fill an odd number of words, so
// that lanes meet different banks.
constexpr int usual_columns(bool is_staged) { return is_staged ? 14 : 16; }
constexpr int more_columns(bool is_staged) { return is_staged ? 22 : 24; }
constexpr int kSparedColumns = 4;  // the step to the next such staged count
constexpr int kShortRow = 7;       // a thread has all of it

// What a thread takes of a matrix at each turn.
struct Dealing {
  int columns;
  bool is_staged;  // as elements, for rows of any alignment; or else as vectors
  int batch = 1;   // rows

  // What that takes in the ring, for each tensor. A warp's staged rows may start anywhere in a cache line.
  constexpr int ring_bytes(int element_bytes) const {
    return round_up(columns * batch * element_bytes + (is_staged ? 4 : 0), 16);
  }

  // The threads that hold a row, were it in one slice.
  constexpr int threads_for(int width) const {
    // A lone thread would load half a sector at a time.
    const int needed = std::max(ceil_div(width, columns), !is_staged && width > columns / 2 ? 2 : 1);
    return needed <= 32 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed))) : round_up(needed, 32);
  }

  // Whether a team has room for its row apart from the others', as it needs if there are gaps between them.
  constexpr bool allows_gaps(int width, int element_bytes) const {
    const int64_t covering_bytes = int64_t{width - 1} * element_bytes + 16;
    return !is_staged || (batch == 1 && covering_bytes <= int64_t{threads_for(width)} * ring_bytes(element_bytes));
  }
};

// Where the slices of one row add up their sums.
enum class Meeting {
  kNowhere,  // there is one slice, or nothing to add
  kCluster,
  kGrid,       // each block posts to global memory, a turn before it needs the others' posts
  kWorkspace,  // with one more launch for each round
};

// A row is cut into `slices`, each held by a `team` of threads. A block has `teams`, which take adjacent rows: a group.
// Each slice has `runs` blocks, which take the groups in turn.
struct RowPlan {
  Dealing dealing;
  int team, teams, slices, runs;
  Meeting meeting;
  Divisor by_team, by_slices;
  int row_step, least_turns, longer_runs;
  uint64_t* posts;        // [runs, kPostSets, slices, sums], zeroed, if the slices meet in the grid
  bool is_dense;          // whether, in every tensor, each row starts where the last one ends
  bool blocks_may_queue;  // or else all are resident at once

  TORCHWELD_HOST_DEVICE int threads() const { return team * teams; }
  TORCHWELD_HOST_DEVICE int warps() const { return threads() / 32 * slices * runs; }
  TORCHWELD_HOST_DEVICE int group_rows() const { return teams * dealing.batch; }
  TORCHWELD_HOST_DEVICE int turns(int run) const { return least_turns + (run < longer_runs); }
  TORCHWELD_HOST_DEVICE int cluster() const { return meeting == Meeting::kCluster ? slices : 1; }

  // A team's batch takes every 32nd of its warp's rows.
  TORCHWELD_HOST_DEVICE int first_row(int run, int team_index) const {
    return run * group_rows() + team_index / 32 * 32 * dealing.batch + team_index % 32;
  }

  int post_count() const { return meeting == Meeting::kGrid ? runs * kPostSets * slices * kMostSums : 0; }

  void set_runs(int wanted, int rows) {
    const int groups = ceil_div(rows, group_rows());
    runs = std::clamp(wanted, 1, groups);
    row_step = runs * group_rows();
    least_turns = groups / runs;
    longer_runs = groups % runs;
  }

  // After the ring come two barriers, and two sets of slots for each team that spans warps and for the cluster.
  int shared_bytes(int ring_bytes_per_thread) const {
    return threads() * ring_bytes_per_thread + 16 + (team > 32 ? 2 * (teams + 1) * kBlockSlots * 4 : 0);
  }
};

inline int resident_blocks(int team, int teams, int resident_threads) {
  const int by_threads = resident_threads / (team * teams);
  return team > 32 ? std::min(by_threads, kBlocksWithBarriers) : by_threads;
}

// The block size nearest to the usual one, of those that keep the most threads resident.
inline int teams_in_block(int team, int resident_threads) {
  const int least = std::max(1, 32 / team), most = team > 32 ? kTeamBarriers : 2 * kUsualRowBlock / team;
  const auto merit = [&](int teams) {
    const int threads = teams * team;
    return std::pair(resident_blocks(team, teams, resident_threads) * threads, -std::abs(threads - kUsualRowBlock));
  };
  int best = least;
  for (int teams = 2 * least; teams <= most; teams += least) best = merit(teams) > merit(best) ? teams : best;
  return best;
}

// The blocks fill the GPU once. If there are several slices, the caller says where they meet.
inline RowPlan plan_rows(int rows, int width, const Dealing& dealing, int largest_team, int resident_threads,
                         int multiprocessors) {
  const int threads = dealing.threads_for(width);
  RowPlan plan{.dealing = dealing, .slices = ceil_div(threads, largest_team)};
  plan.team = plan.slices == 1 ? threads : round_up(ceil_div(threads, plan.slices), 32);
  plan.teams = plan.slices == 1 ? teams_in_block(plan.team, resident_threads) : 1;
  plan.by_team = Divisor::of(plan.team);
  plan.by_slices = Divisor::of(plan.slices);
  plan.set_runs(multiprocessors * resident_blocks(plan.team, plan.teams, resident_threads) / plan.slices, rows);
  return plan;
}

}  // namespace torchweld
