// How attention with head sizes above 256 is cut into work items, and how its backward is cut into strips.
//
// A problem is one key head of one entry of the Geometry. Its queries form row tiles of 64 rows, with the heads of a
// GQA group packed into the rows, and its keys form key tiles of 64. An M block is 2 row tiles in forward and 4 in
// backward, and an N block is 4 key tiles. The blocks of all problems are numbered through, by tables that are built on
// the device.
//
// At this head size dK and dV of 64 keys would fill the register file, so backward is not fused. It stores P and dS for
// a strip of consecutive M blocks, and then computes dQ, dK and dV as plain GEMMs. Keys that several strips see keep
// float32 sums between them.
#pragma once

#include "kernels/attention/geometry.h"
#include "kernels/common/host/arena.h"

namespace torchweld::attention::large_head {

constexpr int kHeadDim = 512;
constexpr int kTileSize = 64;
constexpr int kForwardTiles = 2, kBackwardTiles = 4;
constexpr int kBlockN = kBackwardTiles * kTileSize;

struct RowTile {
  int first_query, first_head;
};

// Row r of a tile is query r >> shift and head r % 2^shift. Tiles are ordered by their queries, and then by their
// heads.
struct RowLayout {
  int k_heads;
  int shift;
  int packs;  // the tiles that hold the same queries

  static RowLayout of(int q_heads, int k_heads) {
    const int group = q_heads / k_heads, shift = std::countr_zero(static_cast<unsigned>(group | kTileSize));
    return {k_heads, shift, group >> shift};
  }

  TORCHWELD_HOST_DEVICE int packed_heads() const { return 1 << shift; }
  TORCHWELD_HOST_DEVICE int tile_tokens() const { return kTileSize >> shift; }
  TORCHWELD_HOST_DEVICE int q_heads() const { return k_heads * packs << shift; }

  TORCHWELD_HOST_DEVICE RowTile tile(int key_head, int index) const {
    return {index / packs * tile_tokens(), (key_head * packs + index % packs) << shift};
  }
  TORCHWELD_HOST_DEVICE int query_of(const RowTile& tile, int row) const { return tile.first_query + (row >> shift); }
  TORCHWELD_HOST_DEVICE int head_of(const RowTile& tile, int row) const {
    return tile.first_head + (row & (packed_heads() - 1));
  }

  TORCHWELD_HOST_DEVICE int tiles(int queries) const { return ceil_div(queries, tile_tokens()) * packs; }
  TORCHWELD_HOST_DEVICE Range tiles_of(const Range& queries) const {
    return queries.size() == 0 ? Range{} : Range{queries.begin / tile_tokens() * packs, tiles(queries.end)};
  }

  // The keys that any row of `count` tiles sees. The first of the tiles must exist.
  TORCHWELD_HOST_DEVICE Range keys_of(const Mask& mask, int first_tile, int count) const {
    const int first = first_tile / packs * tile_tokens(), end = ceil_div(first_tile + count, packs) * tile_tokens();
    const Range keys = mask.keys_of_any(first, end - first);
    return keys.size() == 0 ? Range{} : keys;
  }
};

// The tiles or blocks of `size` that cover a range.
TORCHWELD_HOST_DEVICE Range covering(const Range& range, int size) {
  return {range.begin / size, ceil_div(range.end, size)};
}

struct Problem {
  Sequence sequence;
  int key_head;
};

struct Tables {
  RowLayout rows;
  int tiles_in_m_block;
  int problems;
  Sequence* sequences;  // for each entry
  int* first_m_blocks;  // for each problem, and then the number of blocks
  int* first_n_blocks;

  TORCHWELD_HOST_DEVICE Problem problem(int index) const {
    return {sequences[index / rows.k_heads], index % rows.k_heads};
  }

  // The problem that has a block, given either table.
  TORCHWELD_HOST_DEVICE int owner(const int* first_blocks, int block) const {
    return first_where({1, problems}, [&](int index) { return first_blocks[index] > block; }) - 1;
  }
};

inline Tables plan_tables(const Geometry& geometry, const RowLayout& rows, int tiles_in_m_block, Arena& arena) {
  const int problems = geometry.entries() * rows.k_heads;
  return {rows,
          tiles_in_m_block,
          problems,
          arena.take<Sequence>(geometry.entries()),
          arena.take<int>(problems + 1),
          arena.take<int>(problems + 1)};
}

// At least the number of M blocks of one key head.
inline int64_t max_m_blocks(const Geometry& geometry, const RowLayout& rows, int tiles_in_m_block) {
  const int64_t tiles = rows.tiles(geometry.q_tokens);
  if (!geometry.is_packed()) return geometry.batch * ceil_div(tiles, tiles_in_m_block);
  const int64_t sequences = std::min(geometry.packed_sequences + 1, geometry.q_tokens);
  return ceil_div(tiles + sequences * (rows.packs + tiles_in_m_block - 1), tiles_in_m_block);
}

struct ForwardPlan {
  Tables tables;
  int* counter;  // of the work items that have been fetched
  int clusters;
};

inline int max_clusters(int num_sms) { return std::max(1, num_sms / 2); }

inline ForwardPlan plan_forward(const Geometry& geometry, const RowLayout& rows, int num_sms, Arena& arena) {
  const int64_t items = max_m_blocks(geometry, rows, kForwardTiles) * rows.k_heads;
  return {plan_tables(geometry, rows, kForwardTiles, arena), arena.take<int>(1),
          static_cast<int>(std::clamp<int64_t>(items, 1, max_clusters(num_sms)))};
}

// P and dS of one M block and one N block. Each tile lies as it does in shared memory.
struct ScoreBlock {
  struct alignas(16) ScoreTile {
    uint16_t values[kTileSize * kTileSize];
  };
  enum Kind { kProbs, kGradScores };
  ScoreTile tiles[2][kBackwardTiles][kBackwardTiles];  // by kind, row tile and key tile
};

// dK and dV of one key tile, as the warpgroups hold them.
struct KeySums {
  struct alignas(16) Half {
    float values[kTileSize * kHeadDim / 2];
  };
  Half halves[2][2];  // of dK and dV
};

// An M block has a score block for each N block that it sees. Those too are numbered through.
struct MBlock {
  int64_t first_score_block;
  int problem;
  int first_n_block;
};

struct Strip {
  Range m_blocks;
  Range n_blocks;  // those that it sees, and those up to the next strip's that no query sees
  int64_t first_score_block;
  int score_blocks;
  int scores_counter, gradients_counter;  // of the work items that have been fetched
};

struct BackwardPlan {
  Tables tables;
  int max_m_blocks;
  MBlock* m_blocks;  // and one more, which has the number of score blocks
  // Strip s has the M blocks whose first score block is from s * quota up to (s + 1) * quota. The host knows only an
  // upper bound of their number, so the last strips may be empty.
  int64_t quota;
  int strip_count;
  Strip* strips;
  ScoreBlock* scores;
  KeySums* sums[2];  // for each key tile of one problem; even strips write the first, and odd strips the second
  int clusters;

  TORCHWELD_HOST_DEVICE int score_blocks_of(int m_block) const {
    return static_cast<int>(m_blocks[m_block + 1].first_score_block - m_blocks[m_block].first_score_block);
  }

  // Where a strip keeps the scores of two blocks.
  TORCHWELD_HOST_DEVICE ScoreBlock* scores_of(const Strip& strip, int m_block, int n_block) const {
    const MBlock& block = m_blocks[m_block];
    return scores + (block.first_score_block - strip.first_score_block + n_block - block.first_n_block);
  }

  // Needs the tables and `m_blocks`.
  TORCHWELD_HOST_DEVICE Strip make_strip(int index) const {
    const int m_count = tables.first_m_blocks[tables.problems], n_count = tables.first_n_blocks[tables.problems];
    const auto first_m_block = [&](int strip) {
      if (strip == strip_count) return m_count;
      return first_where({0, m_count}, [&](int block) { return m_blocks[block].first_score_block >= strip * quota; });
    };
    const auto first_n_block = [&](int block) { return block == m_count ? n_count : m_blocks[block].first_n_block; };
    const Range own{first_m_block(index), first_m_block(index + 1)};
    const int seen_end = own.size() == 0 ? 0 : first_n_block(own.end - 1) + score_blocks_of(own.end - 1);
    const int64_t first = m_blocks[own.begin].first_score_block;
    return {.m_blocks = own,
            .n_blocks = {index == 0 ? 0 : first_n_block(own.begin), std::max(seen_end, first_n_block(own.end))},
            .first_score_block = first,
            .score_blocks = static_cast<int>(m_blocks[own.end].first_score_block - first),
            .scores_counter = 0,
            .gradients_counter = 0};
  }

  struct BlockPair {
    int m_block, n_block;
  };

  // The order in which a strip's score blocks are computed. L2 swizzle: groups of 8 M blocks take the keys together, as
  // far as all of them have keys.
  TORCHWELD_HOST_DEVICE BlockPair score_item(const Strip& strip, int item) const {
    constexpr int kGroup = 8;
    const int64_t position = strip.first_score_block + item;
    const int after =
        first_where(strip.m_blocks, [&](int block) { return m_blocks[block].first_score_block > position; });
    int block = after - 1 - (after - 1 - strip.m_blocks.begin) % kGroup;
    const int width = std::min(+kGroup, strip.m_blocks.end - block);
    int common = score_blocks_of(block), within = static_cast<int>(position - m_blocks[block].first_score_block);
    for (int other = 1; other < width; ++other) common = std::min(common, score_blocks_of(block + other));
    if (within < common * width) {
      block += within % width;
      return {block, m_blocks[block].first_n_block + within / width};
    }
    within -= common * width;
    while (within >= score_blocks_of(block) - common) within -= score_blocks_of(block++) - common;
    return {block, m_blocks[block].first_n_block + common + within};
  }
};

// At least the number of N blocks that one M block sees.
inline int64_t max_seen_n_blocks(const Geometry& geometry) {
  const int64_t band = int64_t{geometry.band.left} + geometry.band.right + kBackwardTiles * kTileSize;
  return std::min<int64_t>(ceil_div(geometry.k_tokens, kBlockN), ceil_div(band, kBlockN) + 1);
}

// At least the number of score blocks of one key head.
inline int64_t max_score_blocks(const Geometry& geometry, const RowLayout& rows) {
  const int64_t widest = max_seen_n_blocks(geometry), tiles = rows.tiles(geometry.q_tokens);
  if (geometry.is_packed()) {
    // A sequence has a few more M blocks than its share of the tokens, and those see only that sequence's keys.
    const int64_t n_blocks = geometry.k_tokens / kBlockN + std::min(geometry.packed_sequences, geometry.k_tokens);
    return std::min(max_m_blocks(geometry, rows, kBackwardTiles) * widest,
                    ceil_div(tiles, kBackwardTiles) * widest +
                        ceil_div((rows.packs + kBackwardTiles - 1) * n_blocks, kBackwardTiles));
  }
  // Padding only moves a query's last key towards the start of its sequence.
  const Mask mask(geometry.band, {0, 0, geometry.q_tokens, 0, geometry.k_tokens});
  int64_t blocks = 0;
  for (int tile = 0; tile < tiles; tile += kBackwardTiles)
    blocks += std::min<int64_t>(widest, ceil_div(rows.keys_of(mask, tile, kBackwardTiles).end, kBlockN));
  return blocks * geometry.batch;
}

constexpr int64_t kScoreBytes = int64_t{768} << 20;

// A strip's scores take `score_bytes`, unless the inputs are large. It then has 8 M blocks, so that its dQ GEMMs keep
// the GPU busy, and as much memory as the queries, so that the number of launches is linear in the length.
inline BackwardPlan plan_backward(const Geometry& geometry, const RowLayout& rows, int num_sms, Arena& arena,
                                  int64_t score_bytes = kScoreBytes) {
  constexpr int64_t kBlockBytes = sizeof(ScoreBlock);
  const int64_t m_blocks = max_m_blocks(geometry, rows, kBackwardTiles) * rows.k_heads;
  const int64_t score_blocks = std::max<int64_t>(1, max_score_blocks(geometry, rows) * rows.k_heads);
  const int64_t widest = max_seen_n_blocks(geometry);
  const int64_t query_bytes = int64_t{geometry.batch} * geometry.q_tokens * rows.q_heads() * kHeadDim * 2;
  const int64_t strips = ceil_div(score_blocks, std::max(std::max(score_bytes, query_bytes) / kBlockBytes, 8 * widest));
  const int64_t quota = ceil_div(score_blocks, strips);
  const int64_t summed_tiles = strips > 1 ? round_up(geometry.k_tokens, kBlockN) / kTileSize : 0;
  return {.tables = plan_tables(geometry, rows, kBackwardTiles, arena),
          .max_m_blocks = static_cast<int>(m_blocks),
          .m_blocks = arena.take<MBlock>(m_blocks + 1),
          .quota = quota,
          .strip_count = static_cast<int>(strips),
          .strips = arena.take<Strip>(strips),
          .scores = arena.take<ScoreBlock>(std::min(score_blocks, quota + widest)),
          .sums = {arena.take<KeySums>(summed_tiles), arena.take<KeySums>(strips > 2 ? summed_tiles : 0)},
          .clusters = max_clusters(num_sms)};
}

}  // namespace torchweld::attention::large_head
