// The shape of a scan's blocks, and how a launch deals the scans out to them.
#pragma once

#include "kernels/gated_delta_rule/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// With a gate for each head, one tile of keys serves both directions, and factors for its rows carry the decays.
template <int kKeyDim, Gating kGating>
struct ScanKeys {
  KeyTile<kKeyDim> q, k[kGating == Gating::kHead ? 1 : 2];

  __device__ __forceinline__ const KeyTile<kKeyDim>& from_start() const { return k[0]; }
  __device__ __forceinline__ const KeyTile<kKeyDim>& to_end() const { return k[kGating == Gating::kChannel]; }
};

template <int kKeyDim, Gating kGating, int kValueBlocks>
struct ScanShape {
  static constexpr int kBlocksInSm = kHopper && kKeyDim == 64 ? 2 : 1;
  static constexpr int kThreads = kValueBlocks * kWarpgroupThreads + (!kHopper           ? 0
                                                                      : kValueBlocks > 1 ? kWarpgroupThreads
                                                                                         : kWarpSize);

  struct Stage : ScanKeys<kKeyDim, kGating> {
    ValueTile values[kValueBlocks];  // v, or the gradient of out
    ChunkMatrices matrices;
  };

  struct TokensOnly {
    ValueTile tokens;
  };
  struct TokensAndState : TokensOnly {
    StateTile<kKeyDim> state;
  };
  using Outgoing = std::conditional_t<kHopper, TokensAndState, TokensOnly>;

  static constexpr int kRoom = (kSmemCapacity - 2048) / kBlocksInSm - kValueBlocks * sizeof(Outgoing);
  static constexpr int kStages =
      kHopper ? std::min<int>(SavedSteps::kMaxStages, kRoom / (sizeof(Stage) + sizeof(FactorsOf<kGating>))) : 1;

  struct SharedStorage {
    Stage stages[kStages];
    Outgoing outgoing[kValueBlocks];
    FactorsOf<kGating> factors[kStages];
    Pipeline<kStages> pipeline;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);
};

template <int kKeyDim>
constexpr int kMaxValueBlocks = kHopper && kKeyDim > 64 && kKeyDim <= 128 ? 2 : 1;

// How a launch deals out `scans` scans of `value_blocks` value blocks for each of `entries` segments and each head.
struct ScanGrid {
  int entries, scans, value_blocks;
  int entries_at_once;
  int widths[2];  // the value blocks in a block, for each scan

  TORCHWELD_HOST_DEVICE int blocks_in_head(int scan) const { return ceil_div(value_blocks, widths[scan]); }
  TORCHWELD_HOST_DEVICE int blocks_in_head() const { return blocks_in_head(0) + (scans > 1 ? blocks_in_head(1) : 0); }
};

// A block's share of a launch.
struct ScanItem {
  Segment segment;
  int entry, scan, head, first_value_block, width;

  __device__ __forceinline__ ScanItem(const Params& params, const ScanGrid& grid) {
    const uint32_t heads = params.sizes.value_heads, in_entry = heads * grid.blocks_in_head();
    const uint32_t in_first_scan = heads * grid.blocks_in_head(0);
    uint32_t index = blockIdx.x % in_entry;
    entry = blockIdx.x / in_entry;
    scan = index >= in_first_scan;
    index -= scan * in_first_scan;
    width = scan == 0 ? grid.widths[0] : grid.widths[1];
    const uint32_t in_head = ceil_div(grid.value_blocks, width);
    head = index / in_head;
    first_value_block = index % in_head * width;
    segment = params.plan.chunking.segment(entry);
  }

  // Moves on to this block's next segment, if it has one. Only packed calls give a block several.
  __device__ __forceinline__ bool advance(const Params& params, const ScanGrid& grid) {
    entry += grid.entries_at_once;
    if (entry >= grid.entries) return false;
    segment = params.plan.chunking.segment_table[entry];
    return segment.count > 0;
  }

  __device__ __forceinline__ const float* entering_state(const Params& params) const {
    return segment.is_first() ? params.state_in(params.initial_state, segment.sequence, head)
                              : params.state_in(params.plan.leaving_states, entry - 1, head);
  }
};

inline int64_t block_count(const Params& params, const ScanGrid& grid) {
  return int64_t{grid.entries_at_once} * params.sizes.value_heads * grid.blocks_in_head();
}

template <int kKeyDim, Gating kGating, int kValueBlocks>
Grid launch_grid(const Params& params, const ScanGrid& grid) {
  using Shape = ScanShape<kKeyDim, kGating, kValueBlocks>;
  return {block_count(params, grid), Shape::kThreads, sizeof(typename Shape::SharedStorage)};
}

// Calls `launcher.operator()<kValueBlocks>(grid)`. Blocks take as few value blocks as lets each find an SM of its own.
// All shapes give the same bits.
template <int kKeyDim, class Launcher>
cudaError_t with_scan_shape(const Params& params, int scans, const Launcher& launcher) {
  // Most of a packed call's entries may be unused, and even a block that exits at once holds its SM for a microsecond.
  constexpr int kMax = kMaxValueBlocks<kKeyDim>, kMaxWaves = 16;
  const int entries = params.plan.chunking.segments, num_sms = params.gpu.num_sms;
  // Scans with channel gates are bound by memory. They lose nothing by leaving some SMs to another stream, and then
  // need no second wave.
  const int usable_sms = params.sizes.gating == Gating::kChannel ? num_sms * 7 / 8 : num_sms;
  ScanGrid grid{entries, scans, params.sizes.value_blocks(), entries, {1, 1}};
  if (params.plan.progress && planning::width_beside_transform(params.sizes) > 1) {
    grid.widths[0] = kMax;
    return launcher.template operator()<kMax>(grid);
  }
  if (block_count(params, grid) <= usable_sms) return launcher.template operator()<1>(grid);
  grid.widths[1] = kMax;  // backward's scan of the states has less to do than that of their gradients
  if (block_count(params, grid) > usable_sms) grid.widths[0] = kMax;
  if (params.sizes.is_packed) {
    const int64_t in_entry = block_count(params, grid) / entries;
    grid.entries_at_once = std::min<int64_t>(entries, ceil_div(kMaxWaves * num_sms, in_entry));
  }
  return launcher.template operator()<kMax>(grid);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
