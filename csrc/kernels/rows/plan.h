// The variants of the row kernels, and their launch plans. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/row_plan.h"

namespace torchweld::rows {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu };

// How many numbers a row's threads add up at a time.
constexpr int sums_of(Formula formula, bool backward) {
  return (formula == Formula::kLayerNorm ? 2 : 1) * (backward ? 2 : 1);
}

// A thread with a short row to itself takes several.
constexpr int batch_for(int columns) { return std::max(1, usual_columns(true) / columns); }

// A kernel that is short of instructions spares each thread so many columns, if its team still covers the row.
constexpr int kSparedColumns = 4;

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward;
  int element_bytes;
  Dealing dealing;
  bool meets_in_workspace;

  constexpr bool is_gated() const { return formula == Formula::kGatedRmsNorm || formula == Formula::kSwiglu; }
  constexpr bool has_bias() const { return formula == Formula::kLayerNorm || formula == Formula::kDyt; }
  constexpr int inputs() const { return 1 + is_gated() + backward; }

  // How often, at most, a row's threads must add something up between them.
  constexpr int rounds() const {
    return formula == Formula::kLayerNorm ? 2 : formula == Formula::kDyt || formula == Formula::kSwiglu ? 0 : 1;
  }

  // The others have instructions to spare.
  constexpr bool offers_more_columns(bool is_staged) const { return rounds() > 0 && (is_staged || element_bytes == 2); }

  constexpr bool spares_columns() const { return formula == Formula::kLayerNorm && element_bytes == 2; }

  // For staged results.
  constexpr int buffers() const { return !dealing.is_staged ? 0 : backward && is_gated() && dealing.batch > 1 ? 2 : 1; }

  // The threads that a multiprocessor's registers and ring hold, which also bounds a block.
  constexpr int resident_threads() const {
    const bool is_light = formula == Formula::kRmsNorm, is_heavy = dealing.columns > usual_columns(dealing.is_staged);
    const int forward = is_heavy                         ? (dealing.is_staged ? (is_light ? 640 : 512)
                                                            : is_light        ? 768
                                                                              : 512)
                        : is_light && !dealing.is_staged ? 1024
                                                         : 768;
    const int by_registers = !backward ? forward : is_heavy ? 384 : 512;
    return std::min(by_registers, kRingBytes / ((inputs() + buffers()) * tensor_bytes()) / 32 * 32);
  }

  // With the larger shared memory of a GPU that has clusters.
  constexpr int threads_in_cluster() const {
    return backward && formula == Formula::kRmsNorm && element_bytes == 2 && dealing.is_staged ? 512
                                                                                               : resident_threads();
  }

  constexpr int tensor_bytes() const { return dealing.ring_bytes(element_bytes); }
  constexpr int depth() const { return (kRingBytes / resident_threads() / tensor_bytes() - buffers()) / inputs(); }

  // Backward reuses the ring to add up its threads' parameter gradients.
  constexpr int ring_bytes_per_thread() const {
    return std::max((depth() * inputs() + buffers()) * tensor_bytes(),
                    backward ? (1 + has_bias()) * dealing.columns * 4 : 0);
  }
};

// Contiguous rows at up to two levels of stride, such as the heads in a slice of a wider projection.
struct RowTensor {
  const void* data;
  int64_t row_stride, gap;  // in bytes; the gap comes after each bundle of rows
  Divisor bundle;
  int64_t turn_stride;  // from one of a team's rows to the next, gaps aside

  void set_bundles(uint32_t rows_in_bundle, int64_t bundle_stride) {
    gap = bundle_stride - rows_in_bundle * row_stride;
    bundle = Divisor::of(rows_in_bundle);
  }

  TORCHWELD_HOST_DEVICE int64_t offset(uint32_t row) const { return row * row_stride + bundle.quotient(row) * gap; }
  TORCHWELD_HOST_DEVICE int64_t gaps_between(uint32_t from, uint32_t to) const {
    return (bundle.quotient(to) - bundle.quotient(from)) * gap;
  }
};

// `is_aligned` if every row of every tensor starts and ends on a 16-byte boundary. It is the same for all variants of
// one formula and dtype.
inline Dealing deal_rows(const Variant& variant, int width, bool is_aligned) {
  if (width <= kShortRow) {
    const int columns = width <= 2 ? width : width <= 4 ? 4 : kShortRow;
    return {columns, true, batch_for(columns)};
  }
  const bool is_staged = !is_aligned;
  if (!variant.offers_more_columns(is_staged)) return {usual_columns(is_staged), is_staged};
  const Dealing dealing = deal_shared_rows(width, is_staged, 512, 384), lighter{dealing.columns - kSparedColumns, true};
  const bool is_covered = lighter.threads_for(width) == dealing.threads_for(width);
  return is_staged && variant.spares_columns() && is_covered ? lighter : dealing;
}

// For a row that no block holds. The plan may deal it otherwise than `variant` does.
inline RowPlan plan_slices(Variant variant, int rows, int width, int multiprocessors, int largest_cluster) {
  constexpr int kMostSlicesInGrid = 64;
  if (variant.spares_columns() && variant.dealing.is_staged) {
    // With more warps, a turn in one of the largest clusters is shorter.
    constexpr int kBlock = 448;
    const Dealing usual{usual_columns(true), true};
    const bool needs_large_cluster =
        2 * variant.dealing.threads_for(width) > largest_cluster * variant.resident_threads();
    if (needs_large_cluster && usual.threads_for(width) <= largest_cluster * kBlock) variant.dealing = usual;
  }
  // Fuller multiprocessors, if a row then needs no cluster of more than half the largest size.
  const int share = ceil_div(variant.dealing.threads_for(width), std::max(1, largest_cluster / 2));
  const bool crowds =
      largest_cluster > 1 && share > variant.resident_threads() && share <= variant.threads_in_cluster();
  const int resident = crowds ? variant.threads_in_cluster() : variant.resident_threads();
  const auto plan_with = [&](int largest_team, Meeting meeting) {
    RowPlan plan = plan_rows(rows, width, variant.dealing, largest_team, resident, multiprocessors);
    plan.meeting = meeting;
    return plan;
  };
  // Blocks that share a multiprocessor leave less of it idle, and cover each other's meetings.
  const auto finest = [&](RowPlan plan, int most_slices) {
    for (int blocks = 2; blocks <= 4 && resident / blocks >= kUsualRowBlock / 2; ++blocks) {
      const RowPlan finer = plan_with(resident / blocks / 32 * 32, plan.meeting);
      if (finer.slices <= most_slices) plan = finer;
    }
    return plan;
  };

  RowPlan plan = plan_with(resident, Meeting::kCluster);
  if (plan.slices <= largest_cluster) {
    // A group of multiprocessors holds just one cluster of more than half the largest size, so it may as well fill it.
    if (2 * plan.slices > largest_cluster)
      plan = plan_with(round_up(ceil_div(variant.dealing.threads_for(width), largest_cluster), 32), Meeting::kCluster);
    return !variant.dealing.is_staged && plan.threads() == resident ? plan : finest(plan, largest_cluster);
  }
  // A row's blocks must all run at once, even beside another such kernel.
  if (plan.slices <= std::min(kMostSlicesInGrid, multiprocessors / 2)) {
    return finest(plan_with(resident, Meeting::kGrid), kMostSlicesInGrid);
  }
  variant.dealing = {usual_columns(true), true};
  return plan_with(kUsualRowBlock, Meeting::kWorkspace);
}

// `largest_cluster()` is asked only about wide rows.
template <class LargestCluster>
RowPlan plan_launch(const Variant& variant, int rows, int width, int multiprocessors,
                    const LargestCluster& largest_cluster) {
  const int resident = variant.resident_threads();
  const int largest_team = variant.rounds() > 0 ? resident : std::min(resident, kUsualRowBlock);
  RowPlan plan = plan_rows(rows, width, variant.dealing, largest_team, resident, multiprocessors);
  if (plan.slices > 1 && variant.rounds() > 0)
    return plan_slices(variant, rows, width, multiprocessors, largest_cluster());
  if (!variant.backward && 2 * plan.threads() <= resident) {
    // Multiprocessors differ in speed, and short blocks even that out. Each starts while a neighbour streams. Staged
    // rows' parameters take longer to load.
    const int runs = rows / plan.group_rows() / (variant.dealing.is_staged ? 24 : variant.rounds() > 0 ? 4 : 3);
    if (runs >= 4 * plan.runs) plan.set_runs(runs, rows);
  }
  return plan;
}

}  // namespace torchweld::rows
