// The variants of the row kernels, and their launch plans. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernels/common/arguments.h"
#include "kernels/common/row_plan.h"

namespace torchweld::rows {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu };

// How many numbers a row's threads add up at a time.
constexpr int sums_of(Formula formula, bool backward) {
  return (formula == Formula::kLayerNorm ? 2 : 1) * (backward ? 2 : 1);
}

// A thread with a short row to itself takes several.
constexpr int batch_for(int columns) { return std::max(1, usual_columns(true) / columns); }

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward;
  int element_bytes;
  Dealing dealing;
  Meeting meeting;  // only the grid and the workspace need kernels of their own

  constexpr bool is_gated() const { return formula == Formula::kGatedRmsNorm || formula == Formula::kSwiglu; }
  constexpr bool has_bias() const { return formula == Formula::kLayerNorm || formula == Formula::kDyt; }
  constexpr int inputs() const { return 1 + is_gated() + backward; }

  // How often, at most, a row's threads must add something up between them.
  constexpr int rounds() const {
    return formula == Formula::kLayerNorm ? 2 : formula == Formula::kDyt || formula == Formula::kSwiglu ? 0 : 1;
  }

  // The others have instructions to spare.
  constexpr bool offers_more_columns(bool is_staged) const { return rounds() > 0 && (is_staged || element_bytes == 2); }

  constexpr bool spares_columns() const { return rounds() > 0 && !is_gated() && element_bytes == 2; }

  // Such a kernel keeps each row in the ring for one more turn. Its ring is twice the usual size, in two or more
  // blocks.
  static constexpr int kLaggingDepth = 3;
  constexpr bool lags() const { return meeting == Meeting::kGrid; }
  constexpr int lagging_columns(bool is_staged) const {
    return element_bytes == 2 ? more_columns(is_staged) : usual_columns(is_staged);
  }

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
    const bool keeps_no_gradients = !backward || (formula == Formula::kSwiglu && !dealing.is_staged);
    const int by_registers = keeps_no_gradients ? forward : is_heavy ? 384 : 512;
    const int least_bytes = ((lags() ? kLaggingDepth : 1) * inputs() + buffers()) * tensor_bytes();
    return std::min(by_registers, (lags() ? 2 : 1) * (kRingBytes / least_bytes / 32 * 32));
  }

  constexpr int tensor_bytes() const { return dealing.ring_bytes(element_bytes); }
  constexpr int depth() const {
    return lags() ? kLaggingDepth : (kRingBytes / resident_threads() / tensor_bytes() - buffers()) / inputs();
  }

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

// Rows this short are faster to copy than to read between gaps.
constexpr int kCopiedRow = 4;

// Of the two counts of columns, the one with which a multiprocessor holds more rows in backward.
inline Dealing deal_shared_rows(int width, bool is_staged) {
  const Dealing usual{usual_columns(is_staged), is_staged}, more{more_columns(is_staged), is_staged};
  const int usual_rows = 512 / usual.threads_for(width), more_rows = 384 / more.threads_for(width);
  return more_rows > usual_rows || (usual_rows == 0 && is_staged) ? more : usual;
}

// A kernel that is short of instructions spares each thread some staged columns, if its team still covers the row.
inline Dealing spare_columns(const Dealing& dealing, int width) {
  const Dealing lighter{dealing.columns - kSparedColumns, true};
  return dealing.is_staged && lighter.threads_for(width) == dealing.threads_for(width) ? lighter : dealing;
}

// `is_aligned` if every row of every tensor starts and ends on a 16-byte boundary.
inline Dealing deal_rows(const Variant& variant, int width, bool is_aligned, bool has_gaps) {
  const bool is_staged = !is_aligned || width <= kShortRow;
  const Dealing usual{usual_columns(is_staged), is_staged}, more{more_columns(is_staged), is_staged};
  Dealing dealing = usual;
  // Narrow rows that are whole sectors meet in the same banks, so a warp is better off with fewer of them.
  const bool shares_banks = is_staged && width <= 64 && width * variant.element_bytes % 64 == 0;
  if (width <= kShortRow) {
    const int columns = width <= 2 ? width : width <= 4 ? 4 : kShortRow;
    dealing = {columns, true, batch_for(columns)};
  } else if (variant.offers_more_columns(is_staged)) {
    if (!shares_banks) dealing = deal_shared_rows(width, is_staged);
    if (variant.spares_columns()) dealing = spare_columns(dealing, width);
  }
  if (!has_gaps || width <= kCopiedRow || dealing.allows_gaps(width, variant.element_bytes)) return dealing;
  if (usual.allows_gaps(width, variant.element_bytes)) return usual;
  return variant.offers_more_columns(is_staged) && more.allows_gaps(width, variant.element_bytes) ? more : dealing;
}

inline RowPlan plan_cluster(const Variant& variant, int rows, int width, int multiprocessors, int largest_cluster) {
  const int resident = variant.resident_threads();
  const auto plan_with = [&](int largest_team) {
    RowPlan plan = plan_rows(rows, width, variant.dealing, largest_team, resident, multiprocessors);
    plan.meeting = Meeting::kCluster;
    return plan;
  };
  RowPlan plan = plan_with(resident);
  // A group of multiprocessors holds just one cluster of more than half the largest size, so it may as well fill it.
  if (2 * plan.slices > largest_cluster)
    plan = plan_with(round_up(ceil_div(variant.dealing.threads_for(width), largest_cluster), 32));
  if (!variant.dealing.is_staged && plan.threads() == resident) return plan;
  // Blocks that share a multiprocessor leave less of it idle, and cover each other's meetings.
  for (int blocks = 2; blocks <= 4 && resident / blocks >= kUsualRowBlock / 2; ++blocks) {
    const RowPlan finer = plan_with(resident / blocks / 32 * 32);
    if (finer.slices <= largest_cluster) plan = finer;
  }
  return plan;
}

// Of the block sizes with which a row's blocks all run at once, even beside another such kernel, the one that keeps the
// most rows under way. Nothing if there is none.
inline std::optional<RowPlan> plan_grid(Variant variant, int rows, int width, const Gpu& gpu) {
  constexpr int kReservedBytes = 1024;
  variant.meeting = Meeting::kGrid;
  variant.dealing.columns = variant.lagging_columns(variant.dealing.is_staged);
  const int resident = variant.resident_threads();
  std::optional<RowPlan> best;
  double best_merit = 0;
  for (int shares = 2; shares <= (variant.backward ? 4 : 2) && resident / shares >= 64; ++shares) {
    RowPlan plan = plan_rows(rows, width, variant.dealing, resident / shares / 32 * 32, resident, gpu.multiprocessors);
    const int block_bytes = plan.shared_bytes(variant.ring_bytes_per_thread()) + kReservedBytes;
    const int blocks = std::min(resident / plan.threads(), (gpu.shared_bytes + kReservedBytes) / block_bytes);
    const int runs = gpu.multiprocessors * blocks / plan.slices;
    // More slices have more posts to read, and must earn that.
    const double merit = runs / (200.0 + plan.slices);
    if (runs < 2 || merit <= best_merit) continue;
    best_merit = merit;
    plan.meeting = Meeting::kGrid;
    plan.set_runs(runs, rows);
    best = plan;
  }
  if (best && variant.spares_columns() && variant.dealing.is_staged) {
    const int fewer = variant.dealing.columns - kSparedColumns;
    if (best->slices * best->team * fewer >= width) best->dealing.columns = fewer;
  }
  return best;
}

// A row that no block holds may be dealt otherwise than `variant` says. `largest_cluster()` is asked only about those.
template <class LargestCluster>
RowPlan plan_launch(const Variant& variant, int rows, int width, const Gpu& gpu,
                    const LargestCluster& largest_cluster) {
  const int resident = variant.resident_threads();
  const int largest_team = variant.rounds() > 0 ? resident : std::min(resident, kUsualRowBlock);
  RowPlan plan = plan_rows(rows, width, variant.dealing, largest_team, resident, gpu.multiprocessors);
  if (plan.slices > 1 && variant.rounds() > 0) {
    // Staged rows leave little time for a cluster's meetings: enough only in forward, and in a small one.
    const int most_slices = !variant.dealing.is_staged ? largest_cluster()
                            : variant.backward         ? 1
                                                       : largest_cluster() / 3;
    if (plan.slices <= most_slices) return plan_cluster(variant, rows, width, gpu.multiprocessors, largest_cluster());
    if (const std::optional<RowPlan> in_grid = plan_grid(variant, rows, width, gpu)) return *in_grid;
    const Variant last_resort{variant.formula, variant.backward, variant.element_bytes, {usual_columns(true), true}};
    plan = plan_rows(rows, width, last_resort.dealing, kUsualRowBlock, last_resort.resident_threads(),
                     gpu.multiprocessors);
    plan.meeting = Meeting::kWorkspace;
    return plan;
  }
  const bool has_parameters = variant.formula != Formula::kSwiglu, is_staged = variant.dealing.is_staged;
  if ((!variant.backward || !(has_parameters || is_staged)) && 2 * plan.threads() <= resident) {
    // Multiprocessors differ in speed, and short blocks even that out. Each starts while a neighbour streams. Staged
    // rows' parameters take longer to load.
    const int turns = is_staged ? 24 : variant.rounds() > 0 ? 4 : has_parameters ? 3 : 1;
    const int runs = rows / plan.group_rows() / turns;
    plan.blocks_may_queue = runs >= 4 * plan.runs;
    if (plan.blocks_may_queue) plan.set_runs(runs, rows);
  }
  return plan;
}

}  // namespace torchweld::rows
