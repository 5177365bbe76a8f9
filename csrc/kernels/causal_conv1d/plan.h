// How the convolution's kernels share out tokens and channels. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>

#include "kernels/common/integer.h"

namespace torchweld::causal_conv1d {

constexpr int kTaps = 4;  // a narrower filter uses the last of them
constexpr int kHistory = kTaps - 1;
constexpr int kPanelRound = 2 * kTaps;  // the tokens of an unrolled loop
constexpr int kSectorBytes = 32;        // L2 is slow to take part of one
constexpr int kVectorBlock = 128;

// Two such blocks share a multiprocessor.
constexpr int largest_panel_block(bool backward) { return backward ? 384 : 512; }

// Of the other blocks, those that a multiprocessor's registers hold.
constexpr int resident_blocks(bool backward, bool by_vectors) { return !backward ? 4 : by_vectors ? 2 : 3; }

// The tokens of the whole batch, end to end, are cut into runs. Each has a `team` of threads, which share the channels.
//
// By vectors, there is a team for each run. So there is by stretches, with a warp for each of `slices`. By panels, a
// thread has one channel, and a block has `teams` for one of `slices`. It takes their adjacent runs, a tile, and then
// moves on by as many runs as there are teams in the grid.
struct Plan {
  int team, teams, slices;
  int run_tokens;
  int grid_teams;
  int stretch_step;          // in channels, from the start of one to the next
  int period, period_tiles;  // tiles start afresh after so many tokens
  Divisor by_period_tiles;

  TORCHWELD_HOST_DEVICE int panel_threads() const { return round_up(team * teams, 32); }
  TORCHWELD_HOST_DEVICE int tile_tokens() const { return teams * run_tokens; }
  TORCHWELD_HOST_DEVICE int partial_rows() const { return grid_teams / teams; }

  // Empty past the last one.
  TORCHWELD_HOST_DEVICE Range tile(uint32_t index, int tokens) const {
    const uint32_t periods = by_period_tiles.quotient(index);
    const int64_t start = int64_t{periods} * period;
    if (start >= tokens) return {tokens, tokens};
    const int begin = (index - periods * period_tiles) * tile_tokens(), end = begin + tile_tokens();
    return {static_cast<int>(start) + begin, static_cast<int>(start) + (end < period ? end : period)};
  }
};

// Each team of backward leaves partial sums worth ten tokens.
constexpr int least_run(bool backward) { return backward ? 16 : 1; }

// For teams that have one run each, and need so many `threads`.
inline Plan plan_runs(int tokens, int threads, bool backward, int resident_blocks) {
  constexpr int kShortRun = 96, kMostWaves = 4;
  const int whole_warps = round_up(threads, 32), team = whole_warps - threads <= threads / 7 ? whole_warps : threads;
  const int resident_runs = std::max(1, resident_blocks * kVectorBlock / team);
  int run_tokens = std::max(ceil_div(tokens, resident_runs), least_run(backward));
  // A warp that holds several runs takes twice as long if one of them meets a new sequence. Several waves hide that.
  if (team % 32 != 0) run_tokens = ceil_div(run_tokens, std::clamp(run_tokens / kShortRun, 1, kMostWaves));
  return {.team = team, .teams = 1, .run_tokens = run_tokens, .grid_teams = ceil_div(tokens, run_tokens)};
}

inline Plan plan_vectors(int tokens, int vectors, bool backward, int multiprocessors) {
  return plan_runs(tokens, vectors, backward, multiprocessors * resident_blocks(backward, true));
}

// Of a lane. With the sectors at its ends, a stretch then fits one vector for each lane.
constexpr int stretch_channels(int element_bytes) { return 14 / element_bytes; }
TORCHWELD_HOST_DEVICE constexpr int stretch_overlap(int element_bytes) { return kSectorBytes / element_bytes - 1; }

inline Plan plan_stretches(int tokens, int channels, int element_bytes, bool backward, int multiprocessors) {
  const int lane_channels = stretch_channels(element_bytes), overlap = stretch_overlap(element_bytes);
  const int slices = ceil_div(channels - overlap, 32 * lane_channels - overlap);
  Plan plan = plan_runs(tokens, 32 * slices, backward, multiprocessors * resident_blocks(backward, false));
  plan.slices = slices;
  plan.stretch_step = ceil_div(channels - overlap, slices);
  return plan;
}

constexpr int kTinyTeam = 4;
constexpr int kSpareTokens = 4 * kHistory;  // on both sides of a panel: the neighbours, and what a feed may overrun

// Where a tile of one tensor lies in shared memory. Each element is as far past a 16-byte boundary as in the tensor.
struct PanelLayout {
  int offset, pitch;  // in bytes
  bool is_flat;       // the tile is one stretch of the tensor, and so is moved as a single row
  int row_vectors;    // in the sectors that a row can touch
  Divisor by_row_vectors;

  static PanelLayout of(int row_bytes, int64_t stride_bytes, bool is_only_slice) {
    if (is_only_slice && stride_bytes == row_bytes) return {.pitch = row_bytes, .is_flat = true};
    const int pitch = round_up(row_bytes + 14, 16) + static_cast<int>(stride_bytes % 16);
    const int vectors = round_up(row_bytes + kSectorBytes - 2, kSectorBytes) / 16;
    return {.pitch = pitch, .row_vectors = vectors, .by_row_vectors = Divisor::of(vectors)};
  }

  int bytes(int tile_tokens) const { return round_up((tile_tokens + kSpareTokens) * pitch + 3 * kSectorBytes, 16); }
};

// Few slices, since each cuts a sector of every token; and the teams that leave few lanes idle. `fit_panels` completes
// it.
inline Plan shape_panels(int channels, bool backward) {
  constexpr int kLeastBlock = 96, kUsualBlock = 256, kManyChannels = 900;
  const int slices = ceil_div(channels, channels > kManyChannels ? kUsualBlock : largest_panel_block(backward));
  Plan plan{.team = ceil_div(channels, slices), .slices = slices};
  const auto busy_share = [&](int teams) { return 1.0 * teams * plan.team / round_up(teams * plan.team, 32); };
  // A tile of so many runs nearly always holds the end of a sequence, for which a whole block would wait.
  if (plan.team <= kTinyTeam) {
    plan.teams = 32 / plan.team;
    return plan;
  }
  plan.teams = ceil_div(kLeastBlock, plan.team);
  for (int teams = plan.teams + 1; teams * plan.team <= kUsualBlock; ++teams) {
    if (busy_share(teams) > 1.03 * busy_share(plan.teams)) plan.teams = teams;
  }
  return plan;
}

// `token_bytes` is what a token takes in all panels together. A multiprocessor has `shared_bytes`.
inline void fit_panels(Plan& plan, int tokens, int entry_tokens, int token_bytes, bool backward, int multiprocessors,
                       int shared_bytes) {
  constexpr int kSpareBytes = 1024 + 256;
  const int least_bytes = (3 * kPanelRound * plan.teams + kSpareTokens) * token_bytes + kSpareBytes;
  const int by_threads = std::max(2, (!backward ? 768 : plan.team <= kTinyTeam ? 384 : 576) / plan.panel_threads());
  const int blocks = std::clamp(shared_bytes / least_bytes, 1, by_threads);
  const int most_tokens = (shared_bytes / blocks - kSpareBytes) / token_bytes - kSpareTokens;
  const int resident_tiles = std::max(1, multiprocessors * blocks / plan.slices);
  const int wanted = std::max(ceil_div(tokens, resident_tiles * plan.teams), least_run(backward));
  // Whole rounds, and an odd token if a warp holds several runs, so that those start in different banks.
  const int odd = plan.team < 32, rounds = std::min(wanted, most_tokens / plan.teams - odd) / kPanelRound;
  plan.run_tokens = std::max(rounds * kPanelRound + odd, 1);
  plan.period = tokens;
  // A warp waits for a run that meets a new sequence, and with tiny teams most tiles would have one.
  if (plan.team <= kTinyTeam && entry_tokens >= plan.tile_tokens()) {
    const int even_share = ceil_div(entry_tokens, ceil_div(entry_tokens, plan.tile_tokens()) * plan.teams);
    plan.run_tokens = round_up(even_share - 1, kPanelRound) + 1;
    plan.period = entry_tokens;
  }
  plan.period_tiles = ceil_div(plan.period, plan.tile_tokens());
  plan.by_period_tiles = Divisor::of(plan.period_tiles);
  plan.grid_teams = std::min(tokens / plan.period * plan.period_tiles, resident_tiles) * plan.teams;
}

}  // namespace torchweld::causal_conv1d
