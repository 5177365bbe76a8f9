// The convolution's launch plans fit the hardware and cover every token and channel, and a panel's rows do not overlap.
#include <utility>

#include "check.h"
#include "kernels/causal_conv1d/plan.h"

using namespace torchweld;
using namespace torchweld::causal_conv1d;

namespace {

constexpr int kMultiprocessors = 132;

void check_vectors(int tokens, int vectors, bool backward) {
  const Plan plan = plan_vectors(tokens, vectors, backward, kMultiprocessors);
  check(plan.team >= vectors, "a team covers the channels");
  check(plan.grid_teams == ceil_div(tokens, plan.run_tokens), "the runs just cover the tokens");
}

void check_stretches(int tokens, int channels, int element_bytes, bool backward) {
  const Plan plan = plan_stretches(tokens, channels, element_bytes, backward, kMultiprocessors);
  check(plan.team == 32 * plan.slices, "a warp has each stretch");
  check(plan.grid_teams == ceil_div(tokens, plan.run_tokens), "the runs just cover the tokens");
  const int size = plan.stretch_step + stretch_overlap(element_bytes), last = (plan.slices - 1) * plan.stretch_step;
  check(size <= 32 * stretch_channels(element_bytes), "a warp's lanes hold its stretch");
  check(size * element_bytes + kSectorBytes <= 32 * 16, "and move it in one vector each");
  check(last + size >= channels && (channels - last) * element_bytes >= kSectorBytes,
        "the last stretch ends the token, and holds its last sector");
}

void check_layout(const PanelLayout& layout, int row_bytes, int stride_bytes) {
  check(layout.pitch % 16 == stride_bytes % 16, "each row is as far past a boundary as in the tensor");
  if (layout.is_flat) return;
  for (int shift = 0; shift < 16; shift += 2) {
    check(16 * layout.row_vectors >= 16 + shift + row_bytes, "a row's vectors cover it");
    check(round_up(shift + row_bytes, 16) <= (shift + layout.pitch) / 16 * 16, "and end before the next row's");
  }
}

void check_panels(int tokens, int batch, int channels, int element_bytes, int gap, bool backward, int shared_bytes) {
  Plan plan = shape_panels(channels, backward);
  const int row_bytes = plan.team * element_bytes, stride_bytes = (channels + gap) * element_bytes,
            panels = 2 + backward;
  const PanelLayout layout = PanelLayout::of(row_bytes, stride_bytes, plan.slices == 1);
  check_layout(layout, row_bytes, stride_bytes);
  fit_panels(plan, tokens, tokens / batch, panels * layout.pitch, backward, kMultiprocessors, shared_bytes);
  check(plan.slices == ceil_div(channels, plan.team), "the slices just cover the channels");
  check(plan.panel_threads() <= largest_panel_block(backward), "a block fits its registers");
  check(layout.row_vectors % 2 == 0 && layout.row_vectors <= plan.panel_threads(),
        "a block moves whole sectors and rows");
  check(panels * layout.bytes(plan.tile_tokens()) <= shared_bytes, "the panels fit the GPU");
  check(!backward || panels * layout.bytes(plan.tile_tokens()) >= 4 * plan.panel_threads(),
        "and hold a sum for each thread");
  check(plan.run_tokens > 0 && plan.grid_teams > 0 && plan.grid_teams % plan.teams == 0, "the grid is whole blocks");
  check(plan.tile(plan.grid_teams / plan.teams - 1, tokens).size() > 0, "each block has a tile");
  if (tokens > 100000 || channels > 40) return;
  int covered = 0;
  for (int index = 0; plan.tile(index, tokens).size() > 0; ++index) {
    const Range tile = plan.tile(index, tokens);
    check(tile.begin == covered && tile.size() <= plan.tile_tokens(), "the tiles follow on");
    covered = tile.end;
  }
  check(covered == tokens, "and end with the tokens");
}

}  // namespace

int main() {
  constexpr std::pair<int, int> kTokensAndBatch[] = {{1, 1},     {5, 1},          {67, 1},      {4096, 1},
                                                     {4096, 16}, {16 * 5001, 16}, {1 << 29, 1}, {1 << 29, 16}};
  for (const auto& [tokens, batch] : kTokensAndBatch) {
    for (int channels = 1; channels < 100000; channels += 1 + channels / 300) {
      for (const bool backward : {false, true}) {
        check_vectors(tokens, channels, backward);
        for (const int element_bytes : {2, 4}) {
          if (channels > largest_panel_block(backward)) check_stretches(tokens, channels, element_bytes, backward);
          for (const int gap : {0, 1, 3, 8}) {
            check_panels(tokens, batch, channels, element_bytes, gap, backward, 227 * 1024);
            check_panels(tokens, batch, channels, element_bytes, gap, backward, 99 * 1024);
          }
        }
      }
    }
  }
}
