// The variants of the row kernels, and their launch plans. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/common/row_plan.h"

namespace torchweld::rows {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu };

constexpr int kForwardTurns = 5;

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward, aligned;
  int element_bytes;

  constexpr bool is_gated() const { return formula == Formula::kGatedRmsNorm || formula == Formula::kSwiglu; }
  constexpr bool has_bias() const { return formula == Formula::kLayerNorm || formula == Formula::kDyt; }
  constexpr int inputs() const { return 1 + is_gated() + backward; }

  // How often, at most, a row's threads must add something up between them.
  constexpr int rounds() const {
    return formula == Formula::kLayerNorm ? 2 : formula == Formula::kDyt || formula == Formula::kSwiglu ? 0 : 1;
  }

  // How many numbers they then add up.
  constexpr int sums() const { return (formula == Formula::kLayerNorm ? 2 : 1) * (backward ? 2 : 1); }

  // The threads that a multiprocessor's registers and ring hold, which also bounds a block.
  constexpr int resident_threads() const {
    if (backward && is_gated() && element_bytes == 4) return 384;
    if (backward || (!aligned && is_gated() && element_bytes == 4)) return 512;
    return !aligned ? 640 : formula == Formula::kRmsNorm ? 1024 : 768;
  }

  constexpr int stage_bytes() const { return inputs() * staged_bytes(element_bytes, aligned); }
  constexpr int depth() const { return kRingBytes / resident_threads() / stage_bytes(); }

  // Backward reuses the ring to add up its threads' parameter gradients.
  constexpr int ring_bytes_per_thread() const {
    return std::max(depth() * stage_bytes(), backward ? kThreadColumns * 4 : 0);
  }
};

// Contiguous rows at up to two levels of stride, such as the heads in a slice of a wider projection.
struct RowTensor {
  const void *data, *end;
  int64_t row_stride, gap;     // the gap comes after each bundle of rows
  uint32_t reciprocal, shift;  // which divide a row below 2^31 by the size of a bundle

  void set_bundles(uint32_t rows_in_bundle, int64_t bundle_stride) {
    gap = bundle_stride - rows_in_bundle * row_stride;
    shift = 31 + std::bit_width(rows_in_bundle - 1);
    reciprocal = static_cast<uint32_t>((uint64_t{1} << shift) / rows_in_bundle + 1);
  }

  TORCHWELD_HOST_DEVICE int64_t offset(uint32_t row) const {
    return row * row_stride + static_cast<uint32_t>(uint64_t{row} * reciprocal >> shift) * gap;
  }
};

// `largest_cluster()` is asked only about rows that need one.
template <class LargestCluster>
RowPlan plan_launch(const Variant& variant, int rows, int width, int multiprocessors,
                    const LargestCluster& largest_cluster) {
  const int largest_team = variant.rounds() > 0 ? variant.resident_threads() : kUsualRowBlock;
  RowPlan plan = plan_rows(rows, width, largest_team, variant.resident_threads(), multiprocessors);
  if (plan.slices > 1 && variant.rounds() > 0) {
    plan.meeting = plan.slices <= largest_cluster() ? Meeting::kCluster : Meeting::kWorkspace;
  } else if (!variant.backward && 2 * plan.threads() <= variant.resident_threads()) {
    // Multiprocessors differ in speed, and short blocks even that out. Each starts while a neighbour streams.
    const int runs = rows / plan.teams / kForwardTurns;
    if (runs >= 4 * plan.runs) plan.runs = runs;
  }
  return plan;
}

}  // namespace torchweld::rows
