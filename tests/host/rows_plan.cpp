// The row kernels' launch plans fit the hardware, and give each row and column to one thread.
#include <vector>

#include "check.h"
#include "kernels/rows/plan.h"

using namespace torchweld;
using namespace torchweld::rows;

namespace {

void check_limits(const Variant& variant, const RowPlan& plan, int given_width, int largest_cluster) {
  const int width = RowShape{1, given_width, variant.element_bytes, variant.alignment}.dealt_width();
  check(plan.threads() % 32 == 0 && plan.threads() <= variant.resident_threads(), "blocks are whole warps that fit");
  check(plan.team % 32 == 0 || 32 % plan.team == 0, "a team is whole warps, or divides one");
  check(variant.depth() > 0 &&
            plan.shared_bytes(variant.ring_bytes_per_thread()) <= (largest_cluster > 1 ? 227 : 99) * 1024,
        "the ring fits the GPU");
  check(std::max(plan.team / 32, plan.cluster()) * variant.sums() <= kBlockSlots, "each sum has a slot");
  check(plan.team <= 32 || plan.teams <= 4, "each team has a barrier");
  check(plan.slices * plan.slice_width() >= width, "the slices cover a row");
  check((plan.slices - 1) * plan.slice_width() < width, "no slice is empty");
  check((plan.meeting != Meeting::kNowhere) == (plan.slices > 1 && variant.rounds() > 0), "slices meet if they must");
  if (plan.meeting != Meeting::kNowhere) check(plan.teams == 1 && plan.team > 32, "a team that meets is a block");
  if (plan.meeting == Meeting::kCluster) check(plan.slices <= largest_cluster, "the cluster exists");
}

void check_rows(const RowPlan& plan, int rows) {
  std::vector<int> visits(rows);
  for (int run = 0; run < plan.runs; ++run) {
    for (int turn = 0; turn < plan.turns(run, rows); ++turn) {
      const auto row_of = [&](int team) { return plan.first_row(run, team) + turn * plan.row_step(); };
      check(row_of(0) < rows, "a block has a row at each turn");
      for (int team = 0; team < plan.teams && row_of(team) < rows; ++team) ++visits[row_of(team)];
    }
  }
  check(std::ranges::count(visits, 1) == rows, "each row is taken once");
}

void check_phases(const RowPlan& plan, int rows, int width, int element_bytes) {
  const int dealt = width_with_phase(width, element_bytes);
  for (int row = 0; row < std::min(rows, 50); ++row) {
    const int phase = phase_of(row, width, element_bytes), next = row + plan.row_step();
    check(phase == int64_t{row} * width * element_bytes % 16 / element_bytes,
          "the phase is the distance to a boundary");
    check(phase + width <= dealt, "there is room for each phase");
    check(next >= rows || phase_of(next, width, element_bytes) == phase, "a team's rows have one phase");
  }
}

void check_teams(const Variant& variant) {
  for (const int largest_cluster : {1, 8, 16}) {
    const auto plan_for = [&](int rows, int width) {
      return plan_launch(variant, rows, width, 132, [=] { return largest_cluster; });
    };
    for (int width = 1; width < 140000; width += width < 2000 ? 1 : 15) {
      check_limits(variant, plan_for(1000, width), width, largest_cluster);
    }
    for (const int width : {1, 100, 600, 1301, 4096, 4098, 20000, 131071, 1 << 29}) {
      for (const int rows : {1, 9, 255, 257, 70001}) {
        RowPlan plan = plan_for(rows, width);
        if (plan.meeting == Meeting::kCluster) {
          const int most_runs = plan.runs;
          plan.fit_runs(125 / plan.slices, rows);
          check(plan.runs <= most_runs, "the workspace holds each run's sums");
        }
        check_rows(plan, rows);
        if (variant.alignment == Alignment::kInPhase) check_phases(plan, rows, width, variant.element_bytes);
      }
    }
  }
}

void check_tiles(Variant variant) {
  variant.is_tiled = true;
  for (int width = 1; width < 1000; ++width) {
    const Tiles tiles = choose_tiles(variant, 70001, width);
    if (tiles.count == 0) continue;
    const RowPlan plan = plan_launch(variant, tiles, width, 132);
    check(tiles.rows * width % 8 == 0 && tiles.rows * width <= plan.slice_width(), "a block holds whole vectors");
    check(plan.threads() <= variant.resident_threads() && variant.depth() >= 2, "a block of tiles fits its registers");
    check(shared_bytes(variant, plan, tiles, width) <= 99 * 1024, "and the GPU");
    check((tiles.count - 1) * tiles.rows < 70001 && tiles.count * tiles.rows >= 70001, "the tiles cover the rows");
    for (uint64_t element = 0; element < static_cast<uint64_t>(plan.slice_width()); ++element)
      check(2 * element * tiles.reciprocal_width >> 32 == element / width, "each element finds its row");
    check_rows(plan, tiles.count);
  }
}

void check_bundles(uint32_t size) {
  RowTensor tensor{.row_stride = 5};
  tensor.set_bundles(size, 3);
  const uint32_t last_start = ((1u << 31) - 1) / size * size;
  for (const uint32_t row : {0u, size - 1, size, 2 * size - 1, last_start - 1, last_start}) {
    check(tensor.offset(row) == int64_t{row / size} * 3 + int64_t{row % size} * 5, "the reciprocal divides exactly");
  }
}

}  // namespace

int main() {
  for (uint32_t size = 2; size <= 1 << 29; size += 1 + size / 5000) check_bundles(size);
  using enum Formula;
  for (const Formula formula : {kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu}) {
    for (int flags = 0; flags < 12; ++flags) {
      const Variant variant{formula, (flags & 1) != 0, static_cast<Alignment>(flags / 4), flags & 2 ? 4 : 2};
      check_teams(variant);
      check_tiles(variant);
    }
  }
}
