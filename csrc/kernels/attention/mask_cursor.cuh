// How the warps of a block follow the block row of a TiledMask.
#pragma once

#include "kernels/attention/key_rows.cuh"
#include "kernels/common/mma/warpgroup.cuh"

namespace torchweld::attention {

// What an item holds in place of its block row if the call has no mask.
struct NoMask {};

// A consumer warp passes `kUniform`, to keep its branches and loop counters in uniform registers.
template <bool kUniform>
__device__ __forceinline__ TileRun read_run(const TiledMask& mask, const BlockRow& block_row, int number) {
  const TileRun run = block_row.run(mask, number);
  return kUniform ? TileRun{uniform(run.begin), uniform(run.tagged_end)} : run;
}

// A tile of keys in forward.
struct KeyTileCursor {
  int tile, run_number;
  TileRun run;

  // The block row's first tile after `skipped` visited ones.
  __device__ __forceinline__ static KeyTileCursor at(const TiledMask& mask, const BlockRow& block_row, int skipped) {
    for (int number = 0;; ++number) {
      const TileRun run = block_row.run(mask, number);
      if (skipped == 0 || run.begin + skipped < run.end()) return {run.begin + skipped, number, run};
      skipped -= run.end() - run.begin;
    }
  }

  __device__ __forceinline__ KeyTileCursor as_uniform() const {
    return {uniform(tile), uniform(run_number), {uniform(run.begin), uniform(run.tagged_end)}};
  }

  template <bool kUniform = false>
  __device__ __forceinline__ void advance(const TiledMask& mask, const BlockRow& block_row) {
    if (++tile != run.end()) return;
    run = read_run<kUniform>(mask, block_row, ++run_number);
    tile = run.begin;
  }
};

struct ForwardMask {
  BlockRow block_row;
  KeyTileCursor first;
  const UnseenKeys* unseen_keys;  // of the mask's first tile of keys
  int steps;                      // the tiles of the item's KV split that the mask does not empty

  __device__ __forceinline__ void load(const ForwardParams& params, const WorkTile& work, const ForwardItem& item) {
    const TiledMask& mask = params.mask;
    const int index = mask.mask_of(work.sequence.batch, item.first_head);
    block_row.load(mask, index * mask.block_rows + work.tile);
    unseen_keys = mask.unseen_keys + index * mask.tiles;
    const int skipped = block_row.visited_tiles * item.split / params.plan.splits;
    steps = block_row.visited_tiles * (item.split + 1) / params.plan.splits - skipped;
    first = KeyTileCursor::at(mask, block_row, skipped);
  }
};

// The bits of a thread's two rows in the forward tiles of a block row.
class ForwardBits {
 public:
  __device__ __forceinline__ ForwardBits(const TiledMask& mask, const BlockRow& block_row, int warp_row)
      : words_(mask.bits + block_row.first_tile(mask) * kWords + warp_row * kQuad + lane_index()) {}

  __device__ __forceinline__ uint2 of_partial(int tile) const {
    return {words_[tile * kWords], words_[tile * kWords + 8 * kQuad]};
  }
  __device__ __forceinline__ uint2 at(const KeyTileCursor& cursor) const {
    return cursor.run.is_partial() ? of_partial(cursor.tile) : uint2{~0u, ~0u};
  }

 private:
  static constexpr int64_t kWords = TiledMask::kForwardTileWords;
  const uint32_t* words_;
};

struct BackwardMask {
  BlockRow block_row;
  UnseenKeys unseen_keys;

  __device__ __forceinline__ void load(const TiledMask& mask, const BackwardItem& item) {
    const int index = mask.mask_of(item.work.sequence.batch, item.first_head) * mask.block_rows + item.work.tile;
    unseen_keys = mask.unseen_keys[index];
    block_row.load(mask, index);
  }

  // From 0 to the first that the item visits. The empty run ends its steps at row tile -1.
  __device__ __forceinline__ Range row_tiles() const { return {0, block_row.first_runs[0].end()}; }

  // Whether the next key tile's first row tile lies past this one's.
  __device__ __forceinline__ bool next_starts_later(const TiledMask& mask, int key_tile) const {
    return key_tile + 1 < mask.block_rows &&
           mask.runs[(block_row.index + 1) * mask.runs_per_block_row()].end() > row_tiles().end;
  }

  // As in BackwardItem.
  __device__ __forceinline__ void wait_semaphore(const TiledMask& mask, const int* semaphore, int row_tile) const {
    const int turn = mask.turns[block_row.first_tile(mask) + row_tile];
    for (int next = 0; next != turn;) next = load_acquire(semaphore);
  }

  __device__ __forceinline__ bool is_unseen(int key) const { return unseen_keys.words[key / 32] >> key % 32 & 1; }
};

// A step in backward.
struct StepCursor : BackwardStep {
  int run_number, run_begin;

  template <class Item>
  __device__ __forceinline__ explicit StepCursor(const Item& item) : BackwardStep{} {
    rewind(item);
  }

  template <class Item>
  __device__ __forceinline__ void advance(const BackwardParams& params, const Item& item) {
    BackwardStep::advance(item.inner_heads);
    if constexpr (Item::kIsMasked) {
      if (row_tile >= run_begin) return;
      const TileRun run = read_run<false>(params.mask, item.mask.block_row, ++run_number);
      row_tile = run.end() - 1;
      run_begin = run.begin;
    }
    if (row_tile < item.row_tiles.begin && start_pass(item.inner_heads, params.plan.heads_per_item)) rewind(item);
  }

 private:
  template <class Item>
  __device__ __forceinline__ void rewind(const Item& item) {
    row_tile = item.row_tiles.end - 1;
    run_number = 0;
    if constexpr (Item::kIsMasked) run_begin = item.mask.block_row.first_runs[0].begin;
  }
};

}  // namespace torchweld::attention
