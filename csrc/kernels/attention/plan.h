// Tile sizes, grids and workspaces of attention, as pure functions of the sizes.
#pragma once

#include <limits>
#include <span>
#include <stdexcept>

#include "kernels/attention/tile_scheduler.h"
#include "kernels/attention/tiled_mask.h"
#include "kernels/common/host/arena.h"

namespace torchweld::attention {

struct Sizes {
  int q_heads, k_heads;
  int key_dim, main_dim, value_dim;  // main_dim < key_dim if there are rope tensors

  TORCHWELD_HOST_DEVICE int group() const { return q_heads / k_heads; }
};

// The head sizes that kernels are compiled for. Smaller heads run on the next size up, reading zeros past their end.
struct HeadSizes {
  int key_dim, value_dim;
};

constexpr HeadSizes compiled_sizes(int key_dim, int value_dim) {
  if (key_dim <= 64 && value_dim <= 64) return {64, 64};
  if (key_dim <= 192 && value_dim <= 128) return {key_dim <= 128 ? 128 : 192, 128};
  return {256, 256};
}

// Calls `function.operator()<key_dim, value_dim>()` with the compiled sizes.
template <class Function>
auto with_compiled_sizes(const Sizes& sizes, const Function& function) {
  switch (compiled_sizes(sizes.key_dim, sizes.value_dim).key_dim) {
    case 64:
      return function.template operator()<64, 64>();
    case 128:
      return function.template operator()<128, 128>();
    case 192:
      return function.template operator()<192, 128>();
    default:
      return function.template operator()<256, 256>();
  }
}

constexpr int kForwardBlockM = 128, kLargeForwardBlockM = 192;
constexpr int kBackwardBlockM = 64;

// With small heads or FP8 the GEMMs are short, and Hopper's forward waits for its softmax. kBlockM = 192 adds a third
// consumer warpgroup to hide that, if registers allow.
constexpr bool supports_large_block_m(int key_dim, int value_dim, bool is_float8, bool has_softcap_or_dropout) {
  return !has_softcap_or_dropout &&
         (is_float8 ? compiled_sizes(key_dim, value_dim).value_dim <= 128 : std::max(key_dim, value_dim) <= 96);
}

// With 16-bit operands and kBlockM = 128.
constexpr int forward_block_n_sm90(int compiled_key_dim) { return compiled_key_dim == 256 ? 80 : 128; }

constexpr int kBackwardBlockNSm90 = 128;

constexpr int forward_block_n_sm80(int compiled_key_dim) { return compiled_key_dim == 256 ? 32 : 64; }
constexpr int backward_block_n_sm80(int compiled_key_dim) { return compiled_key_dim <= 128 ? 128 : 64; }

// Whether Hopper's backward gives each item to a cluster of two CTAs.
constexpr bool uses_cluster(int compiled_key_dim) { return compiled_key_dim == 256; }

constexpr int kGradQHalves = 2, kMaxGradQParts = 4;  // of a tile's columns, each added by its own warps

// What a plan must know of the backward kernel that will follow it.
struct BackwardKernel {
  int block_n, max_blocks;
  bool handles_own_sums;  // it can store dQ partials, and otherwise clears the accumulator itself
};

inline BackwardKernel backward_kernel(const Sizes& sizes, bool is_sm90, int num_sms) {
  const int key_dim = compiled_sizes(sizes.key_dim, sizes.value_dim).key_dim;
  if (!is_sm90) return {backward_block_n_sm80(key_dim), num_sms, false};
  if (uses_cluster(key_dim)) return {kBackwardBlockNSm90, num_sms / 2, false};
  return {kBackwardBlockNSm90, num_sms, true};
}

// The row tiles that see a tile of keys.
TORCHWELD_HOST_DEVICE Range row_tiles_of(const Mask& mask, int key_tile, int block_n) {
  const Range queries = mask.queries_of_any(key_tile * block_n, block_n);
  return queries.size() == 0 ? Range{} : Range{queries.begin / kBackwardBlockM, ceil_div(queries.end, kBackwardBlockM)};
}

// The float32 dQ accumulator is cleared, fetched, written back and read, which moves 16 bytes for each number. Where a
// query sees few key tiles, it is cheaper for each key tile to store its own partial in 16 bits. A sequence has the
// room of its accumulator, which is two partials for each row tile, and a quarter more. That is enough for 512 causal
// tokens.
enum class DqPartials { kNever, kWhereTheyFit, kAlways };
constexpr int kMaxPartialTiles = 4;

// Where the main kernel sends a sequence's dQ. Rounding each of many short sequences up to a tile of the accumulator
// would cost more memory than all else, but a sequence of one key tile has nothing to sum.
enum class DqTarget { kAccumulator, kPartials, kResult };

TORCHWELD_HOST_DEVICE int with_room_for_partials(int row_tiles) { return row_tiles + row_tiles / 4; }

// A sequence's partials lie in the order of their key tiles.
TORCHWELD_HOST_DEVICE int partials_before(const Mask& mask, int key_tile) {
  int count = 0;
  while (key_tile-- > 0) count += row_tiles_of(mask, key_tile, kBackwardBlockNSm90).size();
  return count;
}

TORCHWELD_HOST_DEVICE bool partials_fit(const Band& band, const Sequence& sequence, int room) {
  const int key_tiles = ceil_div(sequence.k_length, kBackwardBlockNSm90);
  return key_tiles <= kMaxPartialTiles && partials_before(Mask(band, sequence), key_tiles) <= 2 * room;
}

// For one tile of queries of one head, in backward.
struct alignas(16) RowStats {
  float lse_log2[kBackwardBlockM];  // +inf for a row that is absent or saw no key
  float delta[kBackwardBlockM];
};

// The state of one tile of the dQ accumulator, if the main kernel clears it.
enum Clearing : int { kUntouched, kClaimed, kCleared };

struct ForwardPlan {
  TileScheduler scheduler;  // a head split is a pack of GQA heads and a KV split
  // Packed GQA heads share a tile and its keys: row r is head r % packed_heads of token r / packed_heads.
  int packed_heads;
  // KV splits. If there are several, each writes its own result, as if the batch were that many times larger.
  int splits;
  HeadTensor partial_out;
  float* partial_lse;

  bool has_large_block_m() const { return scheduler.tiling.tile_tokens == kLargeForwardBlockM; }
};

struct BackwardPlan {
  TileScheduler scheduler;  // a head split is `heads_per_item` query heads of one GQA group
  int heads_per_item;
  int adjacent_tiles;  // for Hopper's kernels; see TileScheduler::at
  Tiling row_tiling;
  Tiling sum_tiling;  // the same, but without the sequences whose target is the result
  int padded_key_dim;
  DqPartials partials;
  // These have an item for each row tile and query head.
  RowStats* row_stats;
  int* semaphores;  // if deterministic: for each part of the columns, the key tile that may add next
  // These have one for each tile of the accumulator and query head.
  float* grad_q_sums;  // the accumulator, kBackwardBlockM x padded_key_dim in register order, or the partials
  Clearing* clearing;  // null if the sums are cleared before the main kernel
  // Null unless the postprocess kernel starts on the SMs that the main kernel leaves first. For each entry and head
  // split, it counts the parts of dQ's columns that the key tiles have added, which are kGradQHalves for each.
  int* finished_parts;

  TORCHWELD_HOST_DEVICE int& finished_parts_of(int entry, int head_split) const {
    return finished_parts[int64_t{entry} * scheduler.head_splits + head_split];
  }

  TORCHWELD_HOST_DEVICE bool writes_grad_q() const { return sum_tiling.min_keys > 0; }

  TORCHWELD_HOST_DEVICE DqTarget target_of(const Band& band, const Sequence& sequence) const {
    if (sequence.k_length < sum_tiling.min_keys) return DqTarget::kResult;
    const bool stores_partials =
        partials == DqPartials::kAlways ||
        (partials == DqPartials::kWhereTheyFit &&
         partials_fit(band, sequence, first_sums(ceil_div(sequence.q_length, kBackwardBlockM))));
    return stores_partials ? DqTarget::kPartials : DqTarget::kAccumulator;
  }

  // These count in units of all heads, for the sequence that starts with `first_row_tile` of `sum_tiling`. They give
  // where its accumulator starts, and where a key tile's partial of row tile 0 would be. Beside many short sequences
  // the accumulator is already padded by half, and gets no further quarter.
  TORCHWELD_HOST_DEVICE int first_sums(int first_row_tile) const {
    return partials == DqPartials::kNever || writes_grad_q() ? first_row_tile : with_room_for_partials(first_row_tile);
  }
  TORCHWELD_HOST_DEVICE int partial_base(int first_row_tile, const Mask& mask, int key_tile) const {
    return 2 * first_sums(first_row_tile) + partials_before(mask, key_tile) -
           row_tiles_of(mask, key_tile, kBackwardBlockNSm90).begin;
  }
};

namespace planning {

constexpr int64_t kCacheBytes = 8 << 20;  // of L2, for what the running blocks stream

inline int narrow(int64_t count) {
  // Leaves room for every block to fetch one item past the end.
  if (count > std::numeric_limits<int>::max() / 2)
    throw std::length_error("attention: more than 2^30 tiles in one call");
  return static_cast<int>(count);
}

inline Tiling make_tiling(const Geometry& geometry, bool of_keys, int tile_tokens, Arena& arena) {
  const int64_t tokens = of_keys ? geometry.k_tokens : geometry.q_tokens;
  if (geometry.is_uniform()) return {of_keys, tile_tokens, narrow(geometry.batch * ceil_div(tokens, tile_tokens))};
  const int64_t entries = narrow(3 * int64_t{geometry.sequences()} + 2);
  const int64_t ragged_ends = of_keys ? entries : geometry.sequences() + 1;
  const int capacity = narrow(geometry.batch * tokens / tile_tokens + ragged_ends);
  return {of_keys, tile_tokens, capacity, arena.take<int>(entries + 1), arena.take<int>(capacity)};
}

// The row tiles of the sequences that have at least `min_keys` keys.
inline Tiling make_sum_tiling(const Geometry& geometry, int min_keys, Arena& arena) {
  const int64_t sequences = geometry.k_tokens < min_keys ? 0 : int64_t{geometry.batch} * geometry.k_tokens / min_keys;
  const int capacity =
      sequences == 0 ? 0 : narrow(int64_t{geometry.batch} * geometry.q_tokens / kBackwardBlockM + sequences);
  if (geometry.is_uniform()) return {.tile_tokens = kBackwardBlockM, .min_keys = min_keys};
  return {false,   kBackwardBlockM, capacity, arena.take<int>(geometry.entries() + 1), arena.take<int>(capacity),
          min_keys};
}

// `cached_tokens` are as in TileScheduler. A block may start late, while another stream's kernel holds its SM, so even
// its first item is fetched. That is needless only if each block gets one item and none is `chained` to an earlier one.
inline TileScheduler make_scheduler(const Geometry& geometry, const Tiling& tiling, int64_t head_splits,
                                    int64_t cached_tokens, bool chained, int max_blocks, Arena& arena) {
  const int items = narrow(tiling.capacity * head_splits), blocks = std::min(items, max_blocks);
  return {.tiling = tiling,
          .sequences = geometry.is_uniform() ? nullptr : arena.take<Sequence>(geometry.entries()),
          .head_splits = static_cast<int>(head_splits),
          .cached_tokens = static_cast<int>(std::min<int64_t>(cached_tokens, Band::kOpen)),
          .blocks = blocks,
          .counter = chained || items > blocks ? arena.take<int>(1) : nullptr};
}

// The query heads that one item may take. They share a key head and, if there is a mask, one head of that.
inline int shareable_heads(const Sizes& sizes, int mask_heads) {
  return sizes.q_heads / std::max(sizes.k_heads, mask_heads);
}

// An item that takes all heads of a group sums their dK and dV for free. But fewer are better while items are too few
// to fill the GPU, or so long that blocks drift too far apart to share queries in L2.
inline int choose_heads_per_item(int group, int64_t items_of_groups, int64_t item_bytes, int blocks) {
  constexpr int64_t kMaxItemBytes = 20 << 20;
  int heads_per_item = group;
  while (heads_per_item > 1 && (group % heads_per_item != 0 || heads_per_item * item_bytes > kMaxItemBytes ||
                                items_of_groups * group < int64_t{2} * blocks * heads_per_item))
    --heads_per_item;
  return heads_per_item;
}

inline bool has_mean_keys_up_to(const Geometry& geometry, int64_t keys) {
  return int64_t{geometry.batch} * geometry.k_tokens <= keys * geometry.sequences();
}

inline DqPartials choose_partials(const Geometry& geometry) {
  if (geometry.is_uniform()) {
    const int room = with_room_for_partials(ceil_div(geometry.q_tokens, kBackwardBlockM));
    return partials_fit(geometry.band, TileScheduler::whole_entry(geometry, 0), room) ? DqPartials::kAlways
                                                                                      : DqPartials::kNever;
  }
  constexpr int64_t kLongestMean = 640;  // beyond it, the sequences that fit hold little of the work
  return has_mean_keys_up_to(geometry, kLongestMean) ? DqPartials::kWhereTheyFit : DqPartials::kNever;
}

// GQA heads are packed into one tile when that makes markedly fewer tiles, as for the few queries of generation.
inline int choose_packed_heads(int group, int64_t queries) {
  int best = 1;
  const auto tiles = [&](int packed_heads) {
    return ceil_div(queries, kForwardBlockM / packed_heads) * (group / packed_heads);
  };
  for (int packed_heads = 2; packed_heads <= std::min(group, kForwardBlockM); ++packed_heads) {
    if (group % packed_heads == 0 && 10 * tiles(packed_heads) < 9 * tiles(best)) best = packed_heads;
  }
  return best;
}

// kBlockM = 192 wastes more at a mask's edges and in the last wave, so it needs many keys and many items.
inline bool prefers_large_block_m(const Sizes& sizes, int64_t sequences, int64_t queries, int64_t keys, int blocks) {
  constexpr int kMinWaves = 4;
  const int widest = std::max(sizes.key_dim, sizes.value_dim);
  const int min_tokens = widest <= 64 ? 1024 : widest <= 96 ? 2048 : 3072;
  const int64_t items = sequences * sizes.q_heads * ceil_div(queries, kLargeForwardBlockM);
  return std::min(queries, keys) >= min_tokens && items >= kMinWaves * blocks;
}

// The fewest splits that come within a tenth of the shortest time, counted in keys.
inline int choose_splits(int64_t items, int64_t keys, int blocks) {
  constexpr int kMaxSplits = 128, kKeysWorthAnItem = 256, kKeysWorthCombining = 512;
  if (items >= 4 * blocks) return 1;
  const auto cost = [&](int splits) {
    return ceil_div(items * splits, blocks) * (ceil_div(keys, splits) + kKeysWorthAnItem) +
           (splits > 1) * kKeysWorthCombining;
  };
  int best = 1;
  for (int splits = 2; splits <= kMaxSplits; ++splits) {
    if (10 * cost(splits) < 9 * cost(best)) best = splits;
  }
  return best;
}

}  // namespace planning

// Whether a call can have enough sequences of one token to be worth a launch of their own.
inline bool may_have_many_single_tokens(const Geometry& geometry) {
  return geometry.is_packed() && planning::has_mean_keys_up_to(geometry, 128);
}

// `mask_heads` is 0 without a mask, and otherwise 1 or the number of key heads or of query heads.
inline ForwardPlan plan_forward(const Geometry& geometry, const Sizes& sizes, int max_blocks, bool allows_large_block_m,
                                Arena& arena, int mask_heads = 0) {
  const int64_t sequences = std::max(1, geometry.sequences());
  const int64_t queries = ceil_div(int64_t{geometry.batch} * geometry.q_tokens, sequences);
  const int64_t keys = std::min(ceil_div(int64_t{geometry.batch} * geometry.k_tokens, sequences),
                                int64_t{geometry.band.left} + geometry.band.right + kForwardBlockM);
  const bool has_large_block_m =
      allows_large_block_m && planning::prefers_large_block_m(sizes, sequences, queries, keys, max_blocks);
  const int group = planning::shareable_heads(sizes, mask_heads);
  ForwardPlan plan{.packed_heads = has_large_block_m ? 1 : planning::choose_packed_heads(group, queries)};
  const int head_packs = sizes.q_heads / plan.packed_heads,
            tile_tokens = has_large_block_m ? kLargeForwardBlockM : kForwardBlockM / plan.packed_heads;
  // Long queries under a causal mask give tiles of all lengths, which balance without splitting.
  const int64_t items = sequences * ceil_div(queries, tile_tokens) * head_packs;
  plan.splits = 4 * queries > keys && 2 * items > max_blocks ? 1 : planning::choose_splits(items, keys, max_blocks);

  const int64_t cached_tokens =
      planning::kCacheBytes / (2 * (sizes.key_dim + sizes.value_dim)) * sizes.group() / plan.packed_heads * plan.splits;
  plan.scheduler = planning::make_scheduler(geometry, planning::make_tiling(geometry, false, tile_tokens, arena),
                                            int64_t{head_packs} * plan.splits, cached_tokens, false, max_blocks, arena);
  if (plan.splits > 1) {
    const int64_t token_stride = int64_t{sizes.q_heads} * sizes.value_dim,
                  tokens = int64_t{plan.splits} * geometry.batch * geometry.q_tokens;
    plan.partial_out = {arena.take<uint16_t>(tokens * token_stride), geometry.q_tokens * token_stride, token_stride,
                        sizes.value_dim};
    plan.partial_lse = arena.take<float>(tokens * sizes.q_heads);
  }
  return plan;
}

// `spare` is the aligned memory of dQ, which may be used until that is written.
inline BackwardPlan plan_backward(const Geometry& geometry, const Sizes& sizes, const BackwardKernel& kernel,
                                  bool deterministic, Arena& arena, std::span<std::byte> spare = {},
                                  int mask_heads = 0) {
  const int block_n = kernel.block_n, max_blocks = kernel.max_blocks;
  BackwardPlan plan{.row_tiling = planning::make_tiling(geometry, false, kBackwardBlockM, arena),
                    .padded_key_dim = compiled_sizes(sizes.key_dim, sizes.value_dim).key_dim};
  const bool writes_grad_q = mask_heads == 0 && planning::has_mean_keys_up_to(geometry, block_n);
  plan.sum_tiling = writes_grad_q ? planning::make_sum_tiling(geometry, block_n + 1, arena) : plan.row_tiling;
  if (kernel.handles_own_sums && mask_heads == 0) plan.partials = planning::choose_partials(geometry);
  const bool chained = deterministic && plan.partials != DqPartials::kAlways;
  const Tiling key_tiling = planning::make_tiling(geometry, true, block_n, arena);
  const int64_t token_bytes = 2 * (sizes.key_dim + sizes.value_dim) + 4 * plan.padded_key_dim;
  const int64_t queries =
      std::min(ceil_div(int64_t{geometry.batch} * geometry.q_tokens, std::max(1, geometry.sequences())),
               int64_t{geometry.band.left} + geometry.band.right + block_n);
  const int group = planning::shareable_heads(sizes, mask_heads);
  plan.heads_per_item = planning::choose_heads_per_item(group, int64_t{key_tiling.capacity} * (sizes.q_heads / group),
                                                        queries * token_bytes, max_blocks);

  // In deterministic mode, a key tile trails the one before it by a few steps. With this many head splits running at
  // once, it is scheduled about that much later, and does not hold an SM while it waits.
  constexpr int kTrailingSteps = 3;
  const int64_t cached_tokens =
      chained ? int64_t{max_blocks} * kTrailingSteps * 2 * kBackwardBlockM : planning::kCacheBytes / token_bytes;
  plan.scheduler = planning::make_scheduler(geometry, key_tiling, sizes.q_heads / plan.heads_per_item,
                                            cached_tokens / plan.heads_per_item, chained, max_blocks, arena);
  plan.adjacent_tiles = chained ? 1 : 4;
  const int64_t row_tiles = planning::narrow(int64_t{plan.row_tiling.capacity} * sizes.q_heads);
  // Items of several heads are so long that the blocks end far apart. dQ is then written while they run, so its memory
  // is not spare.
  if (kernel.handles_own_sums && plan.heads_per_item > 1 && plan.partials == DqPartials::kNever && !writes_grad_q &&
      mask_heads == 0) {
    plan.finished_parts = arena.take<int>(int64_t{geometry.entries()} * plan.scheduler.head_splits);
    spare = {};
  }
  const bool fits_spare = !writes_grad_q && row_tiles * sizeof(RowStats) <= spare.size();
  plan.row_stats = fits_spare ? reinterpret_cast<RowStats*>(spare.data()) : arena.take<RowStats>(row_tiles);
  const int64_t sums = int64_t{plan.first_sums(plan.sum_tiling.capacity)} * sizes.q_heads;
  planning::narrow(plan.partials == DqPartials::kNever ? sums : 2 * sums);
  plan.grad_q_sums = arena.take<float>(sums * kBackwardBlockM * plan.padded_key_dim);
  plan.semaphores = chained ? arena.take<int>(kMaxGradQParts * row_tiles) : nullptr;
  plan.clearing =
      kernel.handles_own_sums && plan.partials != DqPartials::kAlways ? arena.take<Clearing>(sums) : nullptr;
  return plan;
}

// What one item of the forward schedule covers.
struct ForwardItem {
  int first_head, split;
  int first_query, queries;
  int first_key, steps;  // of `block_n` each
  Range unmasked;        // keys that all its queries see

  TORCHWELD_HOST_DEVICE ForwardItem(const Band& band, const ForwardPlan& plan, const WorkTile& work, int block_n)
      : first_head(work.head_split / plan.splits * plan.packed_heads), split(work.head_split % plan.splits) {
    // Rows without a query are cheapest in the first tile, which has the fewest keys under a causal mask. They move
    // there by whole tiles of keys, so that the diagonal crosses no more of those.
    const Tiling& tiling = plan.scheduler.tiling;
    const int absent = tiling.tiles_of(work.sequence) * tiling.tile_tokens - work.sequence.q_length;
    const int end = (work.tile + 1) * tiling.tile_tokens - absent / block_n * block_n;
    first_query = std::max(0, end - tiling.tile_tokens);
    queries = end - first_query;
    const Mask mask(band, work.sequence);
    const Range keys = mask.keys_of_any(first_query, queries);
    const int tiles = ceil_div(keys.size(), block_n), skipped = tiles * split / plan.splits;
    first_key = keys.begin + skipped * block_n;
    steps = tiles * (split + 1) / plan.splits - skipped;
    unmasked = mask.keys_of_all(first_query, queries);
  }
};

}  // namespace torchweld::attention
