// The variants of the row kernels, and their launch plans. Plain C++, so that tests/host can enumerate it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/row_plan.h"

namespace torchweld::rows {

enum class Formula { kRmsNorm, kGatedRmsNorm, kLayerNorm, kDyt, kSwiglu };

constexpr int kForwardTurns = 5;

// What tells one compiled kernel from another.
struct Variant {
  Formula formula;
  bool backward;
  Alignment alignment;
  int element_bytes;
  bool is_tiled;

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
    if (is_tiled) return backward ? 512 : 768;
    if (backward && is_gated() && element_bytes == 4) return 384;
    // With its phase, a row of about 4096 or 8192 needs one more warp. Only this variant has the registers for it.
    if (backward && alignment == Alignment::kInPhase && element_bytes == 2 && formula == Formula::kRmsNorm) return 640;
    if (backward || (alignment == Alignment::kAny && is_gated() && element_bytes == 4)) return 512;
    if (alignment == Alignment::kAny || (alignment == Alignment::kInPhase && has_bias())) return 640;
    return formula == Formula::kRmsNorm ? 1024 : 768;
  }

  constexpr int stage_bytes() const { return inputs() * staged_bytes(element_bytes, alignment); }
  constexpr int depth() const { return kRingBytes / resident_threads() / stage_bytes(); }

  // Backward reuses the ring to add up its threads' parameter gradients.
  constexpr int ring_bytes_per_thread() const {
    return std::max(depth() * stage_bytes(), backward ? (1 + has_bias()) * kThreadColumns * 4 : 0);
  }
};

// Contiguous rows at up to two levels of stride, such as the heads in a slice of a wider projection.
struct RowTensor {
  const void* data;
  int64_t row_stride, gap;  // the gap comes after each bundle of rows
  Divisor bundle;

  void set_bundles(uint32_t rows_in_bundle, int64_t bundle_stride) {
    gap = bundle_stride - rows_in_bundle * row_stride;
    bundle = Divisor::of(rows_in_bundle);
  }

  TORCHWELD_HOST_DEVICE int64_t offset(uint32_t row) const { return row * row_stride + bundle.quotient(row) * gap; }
};

// `largest_cluster()` is asked only about wide rows.
template <class LargestCluster>
RowPlan plan_launch(const Variant& variant, int rows, int width, int multiprocessors,
                    const LargestCluster& largest_cluster) {
  const RowShape shape{rows, width, variant.element_bytes, variant.alignment};
  const int resident = variant.resident_threads();
  RowPlan plan = plan_rows(shape, variant.rounds() > 0 ? resident : kUsualRowBlock, resident, multiprocessors);
  // A block of just over half a multiprocessor leaves the rest idle. More slices fill it, but meet at a cost.
  const auto busy_threads = [&](const RowPlan& of) {
    return resident / of.threads() * of.teams * (of.slices > 1 ? 80 : 100) / of.slices;
  };
  if (variant.backward && variant.rounds() > 0 && 3 * plan.team < 2 * resident && 2 * plan.team > resident) {
    for (int team = resident / 2 / 32 * 32; 2 * team > kUsualRowBlock; team -= 32) {
      const RowPlan finer = plan_rows(shape, team, resident, multiprocessors);
      if (busy_threads(finer) > busy_threads(plan) && finer.teams == 1 && 2 * finer.slices <= largest_cluster())
        plan = finer;
    }
  }
  if (plan.slices > 1 && variant.rounds() > 0) {
    const int largest = largest_cluster();
    // A group of multiprocessors holds just one cluster of more than half the largest size, so it may as well fill it.
    if (2 * plan.slices > largest && plan.slices < largest) {
      const int team = round_up(ceil_div(shape.dealt_width(), largest * kThreadColumns), 32);
      plan = plan_rows(shape, team, resident, multiprocessors);
    }
    plan.meeting = plan.slices <= largest ? Meeting::kCluster : Meeting::kWorkspace;
    // So few clusters fit that a multiple of the period may leave many out. Several waves can then do better.
    if (plan.meeting == Meeting::kCluster && plan.period > 1) plan.set_runs(6 * multiprocessors / plan.slices, rows);
  } else if (!variant.backward && 2 * plan.threads() <= resident) {
    // Multiprocessors differ in speed, and short blocks even that out. Each starts while a neighbour streams. Unaligned
    // parameters take longer to load.
    const int runs = rows / plan.teams / (variant.alignment == Alignment::kAligned ? kForwardTurns : 3 * kForwardTurns);
    if (runs >= 4 * plan.runs) plan.set_runs(runs, rows);
  }
  return plan;
}

// For a TileTeam.
struct Tiles {
  int count, rows;
  int lanes;                  // that add up one row
  uint32_t reciprocal_width;  // in units of 2^-31
};

constexpr int kBytesOfTileRow = 16;

// None, unless they are faster than teams. The tensors must be dense.
inline Tiles choose_tiles(const Variant& variant, int rows, int width) {
  constexpr int kVector = 8, kMostRows = 1024;
  const int widest = variant.rounds() > 0 ? 160 : kUsualRowBlock * kThreadColumns / kVector;
  if (variant.element_bytes != 2 || variant.alignment != Alignment::kInPhase || width > widest) return {};
  const int period = kVector / std::gcd(width, kVector);
  const int tile_rows = std::min(kUsualRowBlock * kThreadColumns / width / period * period, kMostRows);
  const unsigned threads = round_up(ceil_div(tile_rows * width, kThreadColumns), 32);
  const int lanes = static_cast<int>(std::bit_floor(std::max(threads / tile_rows, 1u)));
  return {ceil_div(rows, tile_rows), tile_rows, lanes, (1u << 31) / width + 1};
}

inline RowPlan plan_launch(const Variant& variant, const Tiles& tiles, int width, int multiprocessors) {
  const int threads = round_up(ceil_div(tiles.rows * width, kThreadColumns), 32);
  const int runs = std::min(tiles.count, multiprocessors * (variant.resident_threads() / threads));
  return {.team = threads, .teams = 1, .slices = 1, .runs = runs, .period = 1};
}

// Tiles have what is known of each row after the ring, and then the weight.
inline int shared_bytes(const Variant& variant, const RowPlan& plan, const Tiles& tiles, int width) {
  if (!variant.is_tiled) return plan.shared_bytes(variant.ring_bytes_per_thread());
  return plan.threads() * variant.ring_bytes_per_thread() + tiles.rows * kBytesOfTileRow + width * 4;
}

}  // namespace torchweld::rows
