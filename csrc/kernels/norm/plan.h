// The variants of the norm kernels, and their launch plans. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/host/arguments.h"
#include "kernels/common/rowwise/plan.h"

namespace torchweld::norm {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt };

// How many numbers a row's threads add up at a time.
constexpr int sums_of(Formula formula, bool backward) {
  return (formula == Formula::kLayerNorm ? 2 : 1) * (backward ? 2 : 1);
}

// The columns that a thread keeps of a row that is not aligned.
constexpr int kScalarColumns = 8;

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward;
  int element_bytes;
  ThreadLayout layout;

  constexpr bool is_gated() const { return formula == Formula::kGatedRmsNorm; }
  constexpr bool has_bias() const { return formula == Formula::kLayerNorm || formula == Formula::kDyt; }
  constexpr int inputs() const { return 1 + is_gated() + backward; }

  // The most reductions that a row needs.
  constexpr int reductions() const { return formula == Formula::kLayerNorm ? 2 : formula == Formula::kDyt ? 0 : 1; }

  // The wide layout leaves fewer lanes idle. Only 16-bit norms need that; the other kernels have instructions to spare.
  constexpr bool has_wide_layout() const { return reductions() > 0 && element_bytes == 2; }

  // The threads that an SM's registers and prefetch stages hold, which also bounds a block.
  constexpr int resident_threads() const {
    const bool is_light = formula == Formula::kRmsNorm, is_heavy = layout.columns > kDefaultColumns;
    const int forward = is_heavy ? (is_light ? 768 : 512) : is_light ? 1024 : 768;
    const int by_registers = !backward ? forward : is_heavy ? 384 : 512;
    return std::min(by_registers, kPrefetchBytes / stage_bytes() / 32 * 32);
  }

  // The bytes of one prefetch stage of one thread.
  constexpr int stage_bytes() const { return inputs() * layout.columns * element_bytes; }

  // The iterations whose loads are in flight. Scalar loads wait in registers, not in shared memory.
  constexpr int stages() const { return layout.is_scalar ? 1 : kPrefetchBytes / resident_threads() / stage_bytes(); }

  // Backward reuses the prefetch stages to add up its threads' parameter gradients.
  constexpr int smem_bytes_per_thread() const {
    return std::max(layout.is_scalar ? 0 : stages() * stage_bytes(),
                    backward ? (1 + has_bias()) * layout.columns * 4 : 0);
  }
};

// Contiguous rows at up to two levels of stride, such as the heads in a slice of a wider projection.
struct RowTensor {
  const void* data;
  int64_t row_stride, gap;  // in bytes; the gap comes after each group of rows
  FastDivisor by_group_rows;
  int64_t iteration_stride;  // from one of a thread's rows to the next, not counting gaps

  void set_groups(uint32_t rows_in_group, int64_t group_stride) {
    gap = group_stride - rows_in_group * row_stride;
    by_group_rows = FastDivisor::of(rows_in_group);
  }

  TORCHWELD_HOST_DEVICE int64_t offset(uint32_t row) const {
    return row * row_stride + by_group_rows.quotient(row) * gap;
  }
  TORCHWELD_HOST_DEVICE int64_t gaps_between(uint32_t from, uint32_t to) const {
    return (by_group_rows.quotient(to) - by_group_rows.quotient(from)) * gap;
  }
};

// `is_aligned` if every row of every tensor starts and ends on a 16-byte boundary. Of the two counts of columns for
// those, this takes the one with which an SM holds more rows in backward.
inline ThreadLayout choose_layout(const Variant& variant, int width, bool is_aligned) {
  if (!is_aligned) return {kScalarColumns, true};
  const ThreadLayout narrow{kDefaultColumns}, wide{kWideColumns};
  const int narrow_rows = 512 / narrow.threads_for(width), wide_rows = 384 / wide.threads_for(width);
  return variant.has_wide_layout() && wide_rows > narrow_rows ? wide : narrow;
}

inline RowPlan plan_cluster(const Variant& variant, int rows, int width, int num_sms, int max_cluster_size) {
  const int resident = variant.resident_threads();
  const auto plan_with = [&](int max_threads_per_row) {
    RowPlan plan = plan_rows(rows, width, variant.layout, max_threads_per_row, resident, num_sms);
    plan.reduce_scope = ReduceScope::kCluster;
    return plan;
  };
  RowPlan plan = plan_with(resident);
  // A GPC holds just one cluster of more than half the largest size, so that cluster may as well fill it.
  if (2 * plan.slices > max_cluster_size)
    plan = plan_with(round_up(ceil_div(variant.layout.threads_for(width), max_cluster_size), 32));
  if (plan.threads() == resident) return plan;
  // Blocks that share an SM leave less of it idle, and hide each other's cluster reductions.
  for (int blocks = 2; blocks <= 4 && resident / blocks >= kDefaultRowBlock / 2; ++blocks) {
    const RowPlan finer = plan_with(resident / blocks / 32 * 32);
    if (finer.slices <= max_cluster_size) plan = finer;
  }
  return plan;
}

// `max_cluster_size()` is called only for a row that no block holds.
template <class LargestCluster>
RowPlan plan_launch(const Variant& variant, int rows, int width, const Gpu& gpu,
                    const LargestCluster& max_cluster_size) {
  const int resident = variant.resident_threads();
  const int max_threads_per_row = variant.reductions() > 0 ? resident : std::min(resident, kDefaultRowBlock);
  RowPlan plan = plan_rows(rows, width, variant.layout, max_threads_per_row, resident, gpu.num_sms);
  if (plan.slices > 1 && variant.reductions() > 0) {
    const int max_slices = max_cluster_size();
    if (plan.slices <= max_slices) return plan_cluster(variant, rows, width, gpu.num_sms, max_slices);
    plan = plan_rows(rows, width, variant.layout, kDefaultRowBlock, resident, gpu.num_sms);
    plan.reduce_scope = ReduceScope::kWorkspace;
    return plan;
  }
  if (!variant.backward && 2 * plan.threads() <= resident) {
    // Multiprocessors differ in speed, and short blocks even that out. Each starts while a neighbour streams.
    const int iterations = variant.reductions() > 0 ? 4 : 3;
    const int blocks_per_slice = rows / plan.rows_per_block / iterations;
    if (blocks_per_slice >= 4 * plan.row_groups.shares)
      plan.set_row_groups(Trapezoid::even(ceil_div(rows, plan.rows_per_block), blocks_per_slice));
  }
  return plan;
}

}  // namespace torchweld::norm
