// The convolution's launch plans fit the hardware and cover every token and channel, and a panel's rows do not overlap.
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

void check_layout(const PanelLayout& layout, int row_bytes, int stride_bytes) {
  check(layout.pitch % 16 == stride_bytes % 16, "each row is as far past a boundary as in the tensor");
  if (layout.is_flat) return;
  for (int shift = 0; shift < 16; shift += 2) {
    check(16 * layout.row_vectors >= 16 + shift + row_bytes, "a row's vectors cover it");
    check(round_up(shift + row_bytes, 16) <= (shift + layout.pitch) / 16 * 16, "and end before the next row's");
  }
}

void check_panels(int tokens, int channels, int element_bytes, int gap, bool backward, int shared_bytes) {
  Plan plan = shape_panels(channels, backward);
  const int row_bytes = plan.team * element_bytes, stride_bytes = (channels + gap) * element_bytes;
  const int inputs = 1 + backward;
  const PanelLayout layout = PanelLayout::of(row_bytes, stride_bytes, plan.slices == 1);
  check_layout(layout, row_bytes, stride_bytes);
  fit_panels(plan, tokens, inputs * layout.pitch, layout.pitch, backward, kMultiprocessors, shared_bytes);
  check(plan.slices == ceil_div(channels, plan.team), "the slices just cover the channels");
  check(plan.panel_threads() <= largest_panel_block(backward), "a block fits its registers");
  check(layout.row_vectors % 2 == 0 && layout.row_vectors <= plan.panel_threads(),
        "a block moves whole sectors and rows");
  check((plan.stages * inputs + 1) * layout.bytes(plan.tile_tokens()) <= shared_bytes, "the panels fit the GPU");
  check(plan.run_tokens > 0 && plan.grid_teams > 0 && plan.grid_teams % plan.teams == 0, "the grid is whole blocks");
  check((plan.grid_teams - plan.teams) * plan.run_tokens < tokens, "each block has a tile");
}

}  // namespace

int main() {
  for (const int tokens : {1, 5, 67, 4096, 1 << 29}) {
    for (int channels = 1; channels < 100000; channels += 1 + channels / 300) {
      for (const bool backward : {false, true}) {
        check_vectors(tokens, channels, backward);
        for (const int element_bytes : {2, 4}) {
          for (const int gap : {0, 1, 3, 8}) {
            check_panels(tokens, channels, element_bytes, gap, backward, 227 * 1024);
            check_panels(tokens, channels, element_bytes, gap, backward, 99 * 1024);
          }
        }
      }
    }
  }
}
