// Cuts the sequences into tiles, and puts the tiles of all heads in the order that blocks take them.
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

  TORCHWELD_HOST_DEVICE int length_of(const Sequence& sequence) const {
    return of_keys ? sequence.k_length : sequence.q_length;
  }
  TORCHWELD_HOST_DEVICE int tiles_of(const Sequence& sequence) const {
    return ceil_div(length_of(sequence), tile_tokens);
  }
};

struct Work {
  Sequence sequence;
  int entry;  // -1: no work is left
  int lane;   // a head, or whatever else multiplies the tiles
  int tile;   // within the sequence
};

struct Schedule {
  Tiling tiling;
  Sequence* sequences;  // for each entry; null if the geometry is uniform
  int lanes;
  int cached_tokens;  // the tokens of the other side, summed over lanes, that may be in use at once and stay in L2
  int blocks;
  int dealt;     // items that go to the blocks by their index: one each, or none if items may wait for earlier ones
  int* counter;  // how many more have been drawn; null if there are none

  TORCHWELD_HOST_DEVICE static Sequence whole_entry(const Geometry& geometry, int batch) {
    return {batch, 0, geometry.q_tokens, 0, geometry.k_tokens};
  }

  TORCHWELD_HOST_DEVICE int first_tile(const Tiling& any, const Geometry& geometry, int entry) const {
    return sequences ? any.first_tiles[entry] : entry * any.tiles_of(whole_entry(geometry, 0));
  }

  // Tile number `number` of any tiling of these sequences.
  TORCHWELD_HOST_DEVICE Work locate(const Tiling& any, const Geometry& geometry, int number, int lane) const {
    if (number >= (sequences ? any.first_tiles[geometry.entries()] : any.capacity)) return {.entry = -1};
    const int entry = sequences ? any.owners[number] : number / any.tiles_of(whole_entry(geometry, 0));
    return {sequences ? sequences[entry] : whole_entry(geometry, entry), entry, lane,
            number - first_tile(any, geometry, entry)};
  }

  // Lanes go in groups that fit L2, and a group's longest tiles under a causal mask go first. The last group is widened
  // to two items a block, so that its short tiles fill the gaps between its long ones.
  TORCHWELD_HOST_DEVICE Work at(const Geometry& geometry, int item) const {
    Work work = locate(tiling, geometry, item / lanes, 0);
    if (work.entry < 0) return work;
    const int tiles = tiling.tiles_of(work.sequence);
    const int all_lanes = sequences ? lanes : lanes * geometry.batch;
    const int index = sequences ? work.tile * lanes + item % lanes : item;

    const int streamed = std::max(1, tiling.of_keys ? work.sequence.q_length : work.sequence.k_length);
    const int width = std::clamp(cached_tokens / streamed, 1, all_lanes);
    const int last_group = std::max(0, all_lanes - std::max(width, ceil_div(2 * blocks, tiles))) / width;
    const int group = std::min(index / (width * tiles), last_group);
    const int members = group == last_group ? all_lanes - group * width : width;
    const int within = index - group * width * tiles, lane = group * width + within % members;

    work.tile = tiling.of_keys ? within / members : tiles - 1 - within / members;
    work.lane = lane % lanes;
    if (!sequences) work.entry = work.sequence.batch = lane / lanes;
    return work;
  }

#ifdef __CUDACC__
  // The number of a block's next item, which is past the end once none is left. One of its threads calls.
  __device__ __forceinline__ int draw(bool is_first, int block = blockIdx.x) const {
    if (is_first && dealt > 0) return block;
    return counter ? dealt + atomicAdd(counter, 1) : dealt;
  }
#endif
};

}  // namespace torchweld::attention
