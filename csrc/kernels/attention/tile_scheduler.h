// The dynamic tile scheduler. It cuts the sequences into tiles, and orders the tiles of all heads for the persistent
// blocks.
#pragma once

#include "kernels/attention/geometry.h"

namespace torchweld::attention {

// The tiles of all entries of a Geometry, numbered through. A uniform geometry needs no tables.
struct Tiling {
  bool of_keys;
  int tile_tokens;
  int capacity;      // at least the number of tiles, which only the device knows if there are tables
  int* first_tiles;  // for each entry, and then the number of tiles
  int* owners;       // for each tile, its entry
  int min_keys;      // a sequence with fewer keys gets no tiles

  TORCHWELD_HOST_DEVICE int length_of(const Sequence& sequence) const {
    return of_keys ? sequence.k_length : sequence.q_length;
  }
  TORCHWELD_HOST_DEVICE int tiles_of(const Sequence& sequence) const {
    return ceil_div(length_of(sequence), tile_tokens);
  }
};

TORCHWELD_HOST_DEVICE bool is_single_token(const Sequence& sequence) {
  return sequence.q_length == 1 && sequence.k_length == 1;
}

struct WorkTile {
  Sequence sequence;
  int entry;       // -1: no work is left
  int head_split;  // the index over heads, or packs of heads, and KV splits
  int tile;        // within the sequence
};

struct TileScheduler {
  Tiling tiling;
  Sequence* sequences;  // for each entry; null if the geometry is uniform
  int head_splits;
  // How many streamed tokens, summed over head splits, may be in use at once and stay in L2.
  int cached_tokens;
  int blocks;
  int* counter;              // how many items have been fetched; null if each block takes that of its own index
  bool skips_single_tokens;  // and leaves them to single_token.cu

  TORCHWELD_HOST_DEVICE static Sequence whole_entry(const Geometry& geometry, int batch) {
    return {batch, 0, geometry.q_tokens, 0, geometry.k_tokens};
  }

  // How many tiles a sequence has in the tables of any tiling.
  TORCHWELD_HOST_DEVICE int listed_tiles(const Tiling& any, const Sequence& sequence) const {
    const bool is_skipped = sequence.k_length < any.min_keys || (skips_single_tokens && is_single_token(sequence));
    return is_skipped ? 0 : any.tiles_of(sequence);
  }

  TORCHWELD_HOST_DEVICE int first_tile(const Tiling& any, const Geometry& geometry, int entry) const {
    return sequences ? any.first_tiles[entry] : entry * any.tiles_of(whole_entry(geometry, 0));
  }

  // Tile number `number` of any tiling of these sequences.
  TORCHWELD_HOST_DEVICE WorkTile locate(const Tiling& any, const Geometry& geometry, int number, int head_split) const {
    if (number >= (sequences ? any.first_tiles[geometry.entries()] : any.capacity)) return {.entry = -1};
    const int entry = sequences ? any.owners[number] : number / any.tiles_of(whole_entry(geometry, 0));
    return {sequences ? sequences[entry] : whole_entry(geometry, entry), entry, head_split,
            number - first_tile(any, geometry, entry)};
  }

  // L2 swizzle: head splits go in groups that fit L2, and a group's longest tiles under a causal mask go first. The
  // last group is widened to two items a block, so that its short tiles fill the gaps between its long ones.
  //
  // A widened group does not fit L2. If a head split's tiles go `adjacent_tiles` at a time, those start together and
  // still share what they stream. The shortest tiles go one at a time, so that the blocks end together.
  TORCHWELD_HOST_DEVICE WorkTile at(const Geometry& geometry, int item, int adjacent_tiles = 1) const {
    WorkTile work = locate(tiling, geometry, item / head_splits, 0);
    if (work.entry < 0) return work;
    const int tiles = tiling.tiles_of(work.sequence);
    const int all_head_splits = sequences ? head_splits : head_splits * geometry.batch;
    const int index = sequences ? work.tile * head_splits + item % head_splits : item;

    const int streamed = std::max(1, tiling.of_keys ? work.sequence.q_length : work.sequence.k_length);
    const int l2_group_size = std::clamp(cached_tokens / streamed, 1, all_head_splits);
    const int last_group =
        std::max(0, all_head_splits - std::max(l2_group_size, ceil_div(2 * blocks, tiles))) / l2_group_size;
    const int group = std::min(index / (l2_group_size * tiles), last_group);
    const int group_size = group == last_group ? all_head_splits - group * l2_group_size : l2_group_size;
    const int within = index - group * l2_group_size * tiles;
    const int run = within < (tiles / adjacent_tiles - 1) * adjacent_tiles * group_size ? adjacent_tiles : 1;
    const int head_split = group * l2_group_size + within / run % group_size;
    const int place = within / (run * group_size) * run + within % run;

    work.tile = tiling.of_keys ? place : tiles - 1 - place;
    work.head_split = head_split % head_splits;
    if (!sequences) work.entry = work.sequence.batch = head_split / head_splits;
    return work;
  }

#ifdef __CUDACC__
  // The number of a block's next item, which is past the end once none is left. One of its threads calls.
  __device__ __forceinline__ int fetch_next(bool is_first, int block = blockIdx.x) const {
    if (counter) return atomicAdd(counter, 1);
    return is_first ? block : blocks;
  }
#endif
};

}  // namespace torchweld::attention
