// The kernels that make a TiledMask: their arguments and their workspace.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/plan.h"

namespace torchweld::attention {

enum class TileKind : uint8_t { kEmpty, kPartial, kFull };

struct MaskPlan {
  TiledMask tiled;
  bool is_backward;
  int tile_queries, tile_keys;
  int packed_heads;    // as in ForwardPlan
  int row_words;       // a multiple of 4
  uint32_t* row_bits;  // [masks, queries, row_words], with a bit for each key
  TileKind* kinds;     // for each tile

  TORCHWELD_HOST_DEVICE int masks() const { return tiled.batch * tiled.heads; }
  TORCHWELD_HOST_DEVICE int key_tiles() const { return is_backward ? tiled.block_rows : tiled.tiles; }
};

// A mask has one of these two sources.
struct BooleanMask {
  const uint8_t* data;  // [batch, heads, queries, keys]
  int64_t batch_stride, head_stride, query_stride, key_stride;
};

struct KeyLists {
  AnyIndices indices;  // [batch, queries, heads, slots], with -1 in an empty slot
  int slots;
};

struct MaskParams {
  Geometry geometry;  // its band and padding become part of a boolean mask
  BooleanMask booleans;
  KeyLists lists;
  MaskPlan plan;
};

cudaError_t launch_tile_mask(const MaskParams& params, cudaStream_t stream);

struct MaskShape {
  int batch, heads;  // 1 if all share a mask, and 0 if there is none
};

namespace planning {

inline MaskPlan plan_mask(MaskPlan plan, const MaskShape& shape, const Geometry& geometry, const Sizes& sizes,
                          Arena& arena) {
  const int query_tiles = ceil_div(geometry.q_tokens, plan.tile_queries),
            key_tiles = ceil_div(geometry.k_tokens, plan.tile_keys);
  TiledMask& tiled = plan.tiled;
  tiled = {.batch = shape.batch,
           .heads = shape.heads,
           .heads_per_mask = sizes.q_heads / shape.heads,
           .block_rows = plan.is_backward ? key_tiles : query_tiles,
           .tiles = plan.is_backward ? query_tiles : key_tiles};
  const int64_t masks = narrow(int64_t{shape.batch} * shape.heads), block_rows = narrow(masks * tiled.block_rows);
  tiled.runs = arena.take<TileRun>(narrow(block_rows * tiled.runs_per_block_row()));
  tiled.visited_tiles = arena.take<int>(block_rows);
  tiled.bits = arena.take<uint32_t>(block_rows * tiled.tiles *
                                    (plan.is_backward ? TiledMask::kBackwardTileWords : TiledMask::kForwardTileWords));
  tiled.unseen_keys = arena.take<UnseenKeys>(masks * key_tiles);
  plan.row_words = 4 * ceil_div(geometry.k_tokens, 128);
  plan.row_bits = arena.take<uint32_t>(masks * geometry.q_tokens * plan.row_words);
  plan.kinds = arena.take<TileKind>(block_rows * tiled.tiles);
  return plan;
}

}  // namespace planning

inline MaskPlan plan_forward_mask(const ForwardPlan& main, bool is_sm90, const MaskShape& shape,
                                  const Geometry& geometry, const Sizes& sizes, Arena& arena) {
  const int key_dim = compiled_sizes(sizes.key_dim, sizes.value_dim).key_dim;
  return planning::plan_mask({.tile_queries = main.scheduler.tiling.tile_tokens,
                              .tile_keys = is_sm90 ? forward_block_n_sm90(key_dim) : forward_block_n_sm80(key_dim),
                              .packed_heads = main.packed_heads},
                             shape, geometry, sizes, arena);
}

inline MaskPlan plan_backward_mask(const BackwardPlan& main, const MaskShape& shape, const Geometry& geometry,
                                   const Sizes& sizes, Arena& arena) {
  MaskPlan plan = planning::plan_mask({.is_backward = true,
                                       .tile_queries = kBackwardBlockM,
                                       .tile_keys = main.scheduler.tiling.tile_tokens,
                                       .packed_heads = 1},
                                      shape, geometry, sizes, arena);
  if (main.semaphores) plan.tiled.turns = arena.take<int>(plan.masks() * plan.tiled.block_rows * plan.tiled.tiles);
  return plan;
}

}  // namespace torchweld::attention
