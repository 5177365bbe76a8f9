// Makes a TiledMask on the device, in three passes.
//
// pack_booleans  turns a boolean mask, cut by the band and the padding, into a row of bits for each query; a warp takes
//                4096 keys of a row
// pack_lists     makes the same rows from lists of keys; a block takes a row, and builds it in shared memory
// tile_*         find each tile's kind and the keys that it sees, and put a partial tile's bits in the order of the
//                consumers' registers; a warp takes a tile
// list_runs      lists each block row's runs; a warp takes a block row
#include "kernels/attention/checked_entry.cuh"
#include "kernels/attention/mask_plan.h"
#include "kernels/common/host/launch.cuh"
#include "kernels/common/mma/fragment.cuh"

namespace torchweld::attention {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kWordsPerLane = 4, kWordsPerWarp = kWordsPerLane * kWarpSize;
constexpr int kKeyWords = 4;  // in a row of a tile

__device__ __forceinline__ int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; }

__device__ __forceinline__ uint32_t bits_below(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

// A bit for each of 16 bytes that is not zero. The product gathers the low bits of four bytes in its top byte.
__device__ __forceinline__ uint32_t nonzero_bytes(const uint4& bytes) {
  const auto of = [](uint32_t word) {
    return ((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) >> 7 & 0x01010101) * 0x01020408 >> 24;
  };
  return of(bytes.x) | of(bytes.y) << 4 | of(bytes.z) << 8 | of(bytes.w) << 12;
}

// The 32 booleans from `first_key`. Only vectors that lie wholly within the row are loaded as such.
__device__ __forceinline__ uint32_t read_booleans(const uint8_t* row, int64_t stride, int first_key, int keys) {
  const int skew = reinterpret_cast<uintptr_t>(row) % 16;
  if (stride == 1 && first_key >= skew && first_key - skew + (skew > 0 ? 48 : 32) <= keys) {
    const uint4* vectors = reinterpret_cast<const uint4*>(row + first_key - skew);
    const uint32_t low = nonzero_bytes(vectors[0]) | nonzero_bytes(vectors[1]) << 16;
    return skew > 0 ? low >> skew | nonzero_bytes(vectors[2]) << (32 - skew) : low;
  }
  uint32_t word = 0;
#pragma unroll 16
  for (int bit = 0; bit < 32; ++bit) word |= uint32_t{row[min(first_key + bit, keys - 1) * stride] != 0} << bit;
  return word;
}

__global__ void __launch_bounds__(kThreads) pack_booleans(const __grid_constant__ MaskParams params, int64_t warps) {
  if (warp_in_grid() >= warps) return;
  const MaskPlan& plan = params.plan;
  const BooleanMask& booleans = params.booleans;
  const int parts = ceil_div(plan.row_words, kWordsPerWarp), queries = params.geometry.q_tokens;
  const int64_t row = warp_in_grid() / parts;
  const int mask = row / queries, query = row - int64_t{mask} * queries, batch = mask / plan.tiled.heads;
  const Sequence sequence = checked_entry(params.geometry, batch);
  const Range visible = Mask(params.geometry.band, sequence).keys_of(query);
  const uint8_t* source = booleans.data + batch * booleans.batch_stride +
                          mask % plan.tiled.heads * booleans.head_stride + query * booleans.query_stride;

  const int first_word = (warp_in_grid() - row * parts) * kWordsPerWarp + lane_index();
  uint32_t words[kWordsPerLane];
#pragma unroll
  for (int index = 0; index < kWordsPerLane; ++index) {
    const int key = 32 * (first_word + index * kWarpSize), in_sequence = key - sequence.k_first;
    words[index] = bits_below(visible.end - in_sequence) & ~bits_below(visible.begin - in_sequence);
    if (words[index]) words[index] &= read_booleans(source, booleans.key_stride, key, params.geometry.k_tokens);
  }
#pragma unroll
  for (int index = 0; index < kWordsPerLane; ++index) {
    const int word = first_word + index * kWarpSize;
    if (word < plan.row_words) plan.row_bits[row * plan.row_words + word] = words[index];
  }
}

__global__ void __launch_bounds__(kThreads) pack_lists(const __grid_constant__ MaskParams params) {
  uint32_t* const words = &dynamic_smem<uint32_t>();
  const MaskPlan& plan = params.plan;
  for (int word = threadIdx.x; word < plan.row_words; word += kThreads) words[word] = 0;
  __syncthreads();
  const int64_t first_slot = int64_t{blockIdx.x} * params.lists.slots;
#pragma unroll 4
  for (int slot = threadIdx.x; slot < params.lists.slots; slot += kThreads) {
    const int64_t key = load(params.lists.indices, first_slot + slot);
    assert(key >= -1 && key < params.geometry.k_tokens && "each of indices must be -1 or a row of kv");
    if (key < 0 || key >= params.geometry.k_tokens) continue;
    const uint32_t bit = 1u << (key & 31), before = atomicOr(words + (key >> 5), bit);
    assert(!(before & bit) && "a query's indices must be distinct");
  }
  __syncthreads();
  const int heads = plan.tiled.heads, queries = params.geometry.q_tokens, token = blockIdx.x / heads;
  const int64_t row = int64_t{token / queries * heads + blockIdx.x % heads} * queries + token % queries;
  for (int word = threadIdx.x; word < plan.row_words; word += kThreads)
    plan.row_bits[row * plan.row_words + word] = words[word];
}

// The 128 bits of a row from `first_key`, which are zeros past its end.
__device__ __forceinline__ void read_row(const uint32_t* row, int row_words, int first_key,
                                         uint32_t (&words)[kKeyWords]) {
  const uint4* vectors = reinterpret_cast<const uint4*>(row) + first_key / 128;
  const bool has_second = first_key % 128 > 0 && first_key / 32 / kKeyWords + 1 < row_words / kKeyWords;
  const uint4 first = vectors[0], second = has_second ? vectors[1] : uint4{};
  const uint32_t both[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
  for (int skipped = 0; skipped < kKeyWords; ++skipped) {
    if (skipped > 0 && skipped != first_key / 32 % kKeyWords) continue;
#pragma unroll
    for (int word = 0; word < kKeyWords; ++word)
      words[word] = __funnelshift_r(both[skipped + word], both[skipped + word + 1], first_key % 32);
  }
}

// The rows of a tile, of which a lane holds every 32nd. A row without a query repeats the last one, so it neither
// changes the tile's kind nor sees another key.
template <int kRows>
struct TileRows {
  uint32_t words[kRows / kWarpSize][kKeyWords];
  TileKind kind;

  // Also records the tile's kind, and which keys it sees.
  __device__ __forceinline__ TileRows(const MaskParams& params, int tile) {
    const MaskPlan& plan = params.plan;
    const int block_row = tile / plan.tiled.tiles, mask = block_row / plan.tiled.block_rows;
    const int across = block_row % plan.tiled.block_rows, along = tile % plan.tiled.tiles;
    const int query_tile = plan.is_backward ? along : across, key_tile = plan.is_backward ? across : along;
    const int first_key = key_tile * plan.tile_keys, queries = params.geometry.q_tokens;
    uint32_t seen[kKeyWords] = {};
    bool is_full = true;
#pragma unroll
    for (int part = 0; part < kRows / kWarpSize; ++part) {
      const int token = min((part * kWarpSize + lane_index()) / plan.packed_heads, plan.tile_queries - 1);
      const int query = min(query_tile * plan.tile_queries + token, queries - 1);
      const uint32_t* row = plan.row_bits + (int64_t{mask} * queries + query) * plan.row_words;
      read_row(row, plan.row_words, first_key, words[part]);
#pragma unroll
      for (int word = 0; word < kKeyWords; ++word) {
        const uint32_t in_tile = bits_below(plan.tile_keys - 32 * word);
        words[part][word] &= in_tile;
        seen[word] |= words[part][word];
        is_full &= words[part][word] == in_tile;
      }
    }
    const bool is_empty = __all_sync(kFullWarpMask, (seen[0] | seen[1] | seen[2] | seen[3]) == 0);
    kind = is_empty ? TileKind::kEmpty : __all_sync(kFullWarpMask, is_full) ? TileKind::kFull : TileKind::kPartial;
    if (lane_index() == 0) plan.kinds[tile] = kind;
    if (is_empty) return;
    // TMA reads keys past the end as zeros, so they count as seen.
    const int keys = min(plan.tile_keys, params.geometry.k_tokens - first_key);
#pragma unroll
    for (int word = 0; word < kKeyWords; ++word) {
      const uint32_t by_any = warp_reduce(seen[word], kWarpSize, [](uint32_t a, uint32_t b) { return a | b; });
      if (lane_index() == word) {
        atomicAnd(plan.tiled.unseen_keys[mask * plan.key_tiles() + key_tile].words + word,
                  ~by_any & bits_below(keys - 32 * word));
      }
    }
  }
};

// Of 32 columns, the eight that belong to one lane of a quad, in the order of its slots.
__device__ __forceinline__ uint32_t slots_of(uint32_t columns, int place) {
  return (columns >> 2 * place & 0x03030303) * 0x01041040 >> 24;
}

// Transposes the 32 x 32 bits of which each lane holds a row.
__device__ __forceinline__ uint32_t transpose_bits(uint32_t row) {
  uint32_t low = 0xffff;
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const uint32_t other = shuffle_xor(row, distance);
    row = lane_index() & distance ? (row & ~low) | (other >> distance & low) : (row & low) | (other << distance & ~low);
    low ^= low << distance / 2;
  }
  return row;
}

__global__ void __launch_bounds__(kThreads) tile_forward(const __grid_constant__ MaskParams params, int tiles) {
  if (warp_in_grid() >= tiles) return;
  const TileRows<kForwardBlockM> rows(params, warp_in_grid());
  if (rows.kind != TileKind::kPartial) return;
  uint4* bits = reinterpret_cast<uint4*>(params.plan.tiled.bits + warp_in_grid() * TiledMask::kForwardTileWords);
#pragma unroll
  for (int part = 0; part < kForwardBlockM / kWarpSize; ++part) {
    const auto of = [&](int place) {
      const uint32_t(&words)[kKeyWords] = rows.words[part];
      return slots_of(words[0], place) | slots_of(words[1], place) << 8 | slots_of(words[2], place) << 16 |
             slots_of(words[3], place) << 24;
    };
    bits[part * kWarpSize + lane_index()] = {of(0), of(1), of(2), of(3)};
  }
}

__global__ void __launch_bounds__(kThreads) tile_backward(const __grid_constant__ MaskParams params, int tiles) {
  if (warp_in_grid() >= tiles) return;
  const TileRows<kBackwardBlockM> rows(params, warp_in_grid());
  if (rows.kind != TileKind::kPartial) return;
  uint4* bits = reinterpret_cast<uint4*>(params.plan.tiled.bits + warp_in_grid() * TiledMask::kBackwardTileWords);
#pragma unroll
  for (int word = 0; word < kKeyWords; ++word) {
    // A lane now holds a key. The quad that has it as its first half has the key 8 further on as its second.
    const uint32_t low = transpose_bits(rows.words[0][word]), high = transpose_bits(rows.words[1][word]);
    const auto of = [&](int place) {
      const uint32_t slots = slots_of(low, place) | slots_of(high, place) << 8;
      return slots | shuffle_xor(slots, 8) << 16;
    };
    const uint4 of_quad{of(0), of(1), of(2), of(3)};
    if (lane_index() % 16 < 8) bits[16 * word + lane_index() / 16 * 8 + lane_index() % 8] = of_quad;
  }
}

// A key tile adds to a tile of dQ after the last one before it that visits the same queries.
__device__ __forceinline__ int turn_of(const MaskPlan& plan, int block_row, int tile) {
  int turn = block_row % plan.tiled.block_rows;
  for (; turn > 0 && plan.kinds[(block_row - 1) * plan.tiled.tiles + tile] == TileKind::kEmpty; --block_row) --turn;
  return turn;
}

__global__ void __launch_bounds__(kThreads) list_runs(const MaskPlan plan) {
  const TiledMask& tiled = plan.tiled;
  const int block_row = warp_in_grid();
  if (block_row >= plan.masks() * tiled.block_rows) return;
  const auto kind_of = [&](int tile) {
    return tile >= 0 && tile < tiled.tiles ? plan.kinds[block_row * tiled.tiles + tile] : TileKind::kEmpty;
  };
  TileRun* const runs = tiled.runs + block_row * tiled.runs_per_block_row();
  int run_count = 0, visited_tiles = 0;
  for (int first = 0; first < tiled.tiles; first += kWarpSize) {
    const int tile = plan.is_backward ? tiled.tiles - 1 - first - lane_index() : first + lane_index();
    const TileKind kind = kind_of(tile), below = kind_of(tile - 1), above = kind_of(tile + 1);
    const bool is_visited = kind != TileKind::kEmpty;
    const uint32_t starts = __ballot_sync(kFullWarpMask, is_visited && kind != (plan.is_backward ? above : below));
    if (is_visited) {
      TileRun& run = runs[run_count + __popc(starts & bits_below(lane_index() + 1)) - 1];
      if (kind != below) run.begin = tile;
      if (kind != above) run.tagged_end = 2 * (tile + 1) + (kind == TileKind::kPartial);
      if (tiled.turns) tiled.turns[block_row * tiled.tiles + tile] = turn_of(plan, block_row, tile);
    }
    run_count += __popc(starts);
    visited_tiles += __popc(__ballot_sync(kFullWarpMask, is_visited));
  }
  if (lane_index() < TiledMask::kFirstRuns) runs[run_count + lane_index()] = {};
  if (lane_index() == 0) tiled.visited_tiles[block_row] = visited_tiles;
}

}  // namespace

cudaError_t launch_tile_mask(const MaskParams& params, cudaStream_t stream) {
  const MaskPlan& plan = params.plan;
  const auto of_warps = [](int64_t warps) { return Grid{ceil_div(warps, kWarps), kThreads}; };
  const int64_t rows = int64_t{plan.masks()} * params.geometry.q_tokens;
  TORCHWELD_TRY(
      cudaMemsetAsync(plan.tiled.unseen_keys, 0xff, sizeof(UnseenKeys) * plan.masks() * plan.key_tiles(), stream));
  if (params.booleans.data) {
    const int64_t warps = rows * ceil_div(plan.row_words, kWordsPerWarp);
    TORCHWELD_TRY(launch(pack_booleans, of_warps(warps), stream, params, warps));
  } else {
    TORCHWELD_TRY(launch(pack_lists, {rows, kThreads, 4 * plan.row_words}, stream, params));
  }
  const int block_rows = plan.masks() * plan.tiled.block_rows, tiles = block_rows * plan.tiled.tiles;
  TORCHWELD_TRY(launch(plan.is_backward ? tile_backward : tile_forward, of_warps(tiles), stream, params, tiles));
  return launch(list_runs, of_warps(block_rows), stream, plan);
}

}  // namespace torchweld::attention
