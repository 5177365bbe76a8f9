// The row kernels' launch plans fit the hardware, and give each row and column to one thread.
#include <vector>

#include "check.h"
#include "kernels/rows/plan.h"

using namespace torchweld;
using namespace torchweld::rows;

namespace {

void check_limits(const Variant& variant, const RowPlan& plan, int width, int largest_cluster) {
  check(plan.threads() % 32 == 0 && plan.threads() <= variant.resident_threads(), "blocks are whole warps that fit");
  check(plan.team % 32 == 0 || 32 % plan.team == 0, "a team is whole warps, or divides one");
  check(variant.depth() > 0 &&
            plan.shared_bytes(variant.ring_bytes_per_thread()) <= (largest_cluster > 1 ? 227 : 99) * 1024,
        "the ring fits the GPU");
  check(plan.team / 32 * variant.sums() <= kBlockSlots, "each sum has a slot");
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

void check_variant(const Variant& variant) {
  for (const int largest_cluster : {1, 8, 16}) {
    const auto plan_for = [&](int rows, int width) {
      return plan_launch(variant, rows, width, 132, [=] { return largest_cluster; });
    };
    for (int width = 1; width < 140000; width += width < 2000 ? 1 : 15) {
      check_limits(variant, plan_for(1000, width), width, largest_cluster);
    }
    for (const int width : {1, 100, 600, 4096, 20000, 1 << 29}) {
      for (const int rows : {1, 255, 257, 70001}) check_rows(plan_for(rows, width), rows);
    }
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
    for (int flags = 0; flags < 8; ++flags)
      check_variant({formula, (flags & 1) != 0, (flags & 2) != 0, flags & 4 ? 4 : 2});
  }
}
