// A boolean mask in the form that the kernels read.
//
// A block row is the tiles that one item streams. Backward transposes the mask, so its block rows are tiles of keys.
// Each tile is empty, partial or full. The kernels skip the empty ones, and read bits only for the partial ones.
#pragma once

#include <cstdint>

#include "kernels/common/host/integer.h"

namespace torchweld::attention {

// Adjacent tiles of a block row that are all partial or all full.
struct alignas(8) TileRun {
  int begin;
  int tagged_end;  // twice the end, plus one if the tiles are partial

  TORCHWELD_HOST_DEVICE int end() const { return tagged_end >> 1; }
  TORCHWELD_HOST_DEVICE bool is_partial() const { return tagged_end & 1; }
};

// A bit for each key of a tile, which is set if no query sees the key. Such a key may hold NaN, so the kernels clear
// its rows in shared memory.
struct alignas(16) UnseenKeys {
  uint32_t words[4];

  TORCHWELD_HOST_DEVICE bool any() const { return words[0] | words[1] | words[2] | words[3]; }
};

struct TiledMask {
  // A partial tile has a word for each row and lane of a quad in forward, with a bit for each slot. In backward it has
  // a word for each consumer thread, with 16 bits for each of its two keys.
  static constexpr int kForwardTileWords = 512, kBackwardTileWords = 256;
  static constexpr int kFirstRuns = 4;  // enough for a window and the empty run that ends its list

  int batch, heads;       // 1 if all share a mask
  int heads_per_mask;     // of the query heads; 0 if the call has no mask
  int block_rows, tiles;  // in a mask, and in a block row
  // For each block row: its runs in the order of their visit and then an empty one, and how many tiles they hold.
  TileRun* runs;
  int* visited_tiles;
  uint32_t* bits;           // for each tile, but written only for a partial one
  UnseenKeys* unseen_keys;  // for each mask and tile of keys
  int* turns;               // in a deterministic backward, for each tile: the value of its semaphore that lets it add

  TORCHWELD_HOST_DEVICE bool is_given() const { return heads_per_mask > 0; }
  TORCHWELD_HOST_DEVICE int runs_per_block_row() const { return tiles + kFirstRuns; }
  TORCHWELD_HOST_DEVICE int mask_of(int batch_index, int head) const {
    return (batch > 1 ? batch_index * heads : 0) + head / heads_per_mask;
  }
};

// The block row of one item. It lies in shared memory with its first runs, so that most masks are followed without a
// load from global memory.
struct BlockRow {
  int index, visited_tiles;
  TileRun first_runs[TiledMask::kFirstRuns];

  TORCHWELD_HOST_DEVICE void load(const TiledMask& mask, int block_row) {
    index = block_row;
    visited_tiles = mask.visited_tiles[block_row];
    for (int run = 0; run < TiledMask::kFirstRuns; ++run)
      first_runs[run] = mask.runs[block_row * mask.runs_per_block_row() + run];
  }

  TORCHWELD_HOST_DEVICE TileRun run(const TiledMask& mask, int number) const {
    return number < TiledMask::kFirstRuns ? first_runs[number] : mask.runs[index * mask.runs_per_block_row() + number];
  }

  TORCHWELD_HOST_DEVICE int64_t first_tile(const TiledMask& mask) const { return index * mask.tiles; }
};

}  // namespace torchweld::attention
