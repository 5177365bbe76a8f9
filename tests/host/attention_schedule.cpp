// Attention's masks, schedules and tile ranges, by enumeration.
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "check.h"
#include "kernels/attention/plan.h"

namespace {

using namespace torchweld;
using namespace torchweld::attention;

constexpr int kOpen = Band::kOpen, kTileKeys = 128;

// The definition in the docs, written apart from Mask.
bool sees(const Band& band, const Sequence& sequence, int query, int key) {
  int first = query + sequence.k_length - sequence.q_length - band.left;
  if (band.shift) first = std::clamp(first, 0, sequence.k_length - 1 - band.left - band.right);
  return key >= first && key - first <= band.left + band.right;
}

void check_mask(const Band& band, const Sequence& sequence) {
  const Mask mask(band, sequence);
  for (int query = 0; query < sequence.q_length; ++query) {
    for (int key = 0; key < sequence.k_length + 2; ++key) {
      const bool visible = key < sequence.k_length && sees(band, sequence, query, key);
      check(mask.keys_of(query).contains(key) == visible, "keys_of follows the definition");
      check(mask.queries_of(key).contains(query) == visible, "queries_of is its transpose");
    }
  }
}

// What the device's table kernel makes.
void fill_tables(const Geometry& geometry, const TileScheduler& scheduler) {
  if (!scheduler.sequences) return;
  const auto read = [](const AnyIndices& indices, int position) {
    return static_cast<const int*>(indices.data)[position];
  };
  int tile = 0;
  for (int entry = 0; entry < geometry.entries(); ++entry) {
    scheduler.sequences[entry] =
        geometry.entry(entry, read, [](bool holds, auto) { check(holds, "the bounds are valid"); });
    scheduler.tiling.first_tiles[entry] = tile;
    for (int left = scheduler.listed_tiles(scheduler.tiling, scheduler.sequences[entry]); left > 0; --left) {
      check(tile < scheduler.tiling.capacity, "the tiles fit their table");
      scheduler.tiling.owners[tile++] = entry;
    }
  }
  scheduler.tiling.first_tiles[geometry.entries()] = tile;
}

// Gives the schedule's items, after checking that they cover each token of each head split once.
std::vector<WorkTile> check_coverage(const Geometry& geometry, const TileScheduler& scheduler, int adjacent_tiles = 1) {
  fill_tables(geometry, scheduler);
  const Tiling& tiling = scheduler.tiling;
  const int tokens = tiling.of_keys ? geometry.k_tokens : geometry.q_tokens;
  std::vector<int> visits(static_cast<size_t>(geometry.batch) * scheduler.head_splits * tokens);
  std::vector<WorkTile> items;
  std::set<std::tuple<int, int, int>> taken;
  for (WorkTile work = scheduler.at(geometry, 0, adjacent_tiles); work.entry >= 0;
       work = scheduler.at(geometry, static_cast<int>(items.size()), adjacent_tiles)) {
    items.push_back(work);
    taken.insert({work.entry, work.head_split, work.tile});
    // A deterministic backward waits for the key tile before, which must therefore be running already.
    if (tiling.of_keys && work.tile > 0)
      check(taken.contains({work.entry, work.head_split, work.tile - 1}), "key tiles are scheduled in order");
    const TokenSpan span = tiling.of_keys ? work.sequence.keys() : work.sequence.queries();
    for (int index = work.tile * tiling.tile_tokens;
         index < std::min(span.length, (work.tile + 1) * tiling.tile_tokens); ++index) {
      ++visits.at((span.batch * scheduler.head_splits + work.head_split) * tokens + span.first +
                  index * geometry.dilation);
    }
  }
  check(std::ranges::all_of(visits, [](int count) { return count == 1; }), "each token is visited once");
  check(scheduler.counter || std::ssize(items) <= scheduler.blocks, "items beyond the grid have a counter");
  return items;
}

ForwardPlan check_forward(const Geometry& geometry, const Sizes& sizes, int block_n, Arena arena) {
  const ForwardPlan plan = plan_forward(geometry, sizes, 12, true, arena);
  int owned = 0;
  std::set<std::pair<int, int>> queries;
  for (WorkTile work : check_coverage(geometry, plan.scheduler)) {
    if (work.head_split > 0) continue;
    std::vector<int> visits(work.sequence.k_length + block_n);
    const ForwardItem whole(geometry.band, plan, work, block_n);
    for (; work.head_split < plan.splits; ++work.head_split) {
      const ForwardItem item(geometry.band, plan, work, block_n);
      for (int key = item.first_key; key < item.first_key + item.steps * block_n; ++key) ++visits.at(key);
    }
    const int end = std::min(work.sequence.q_length, whole.first_query + whole.queries);
    check(whole.first_query < end && whole.queries <= plan.scheduler.tiling.tile_tokens,
          "an item's queries fit a tile");
    for (int query = whole.first_query; query < end; ++query, ++owned) {
      queries.insert({work.entry, query});
      for (int key = 0; key < std::ssize(visits); ++key) {
        const bool visible = key < work.sequence.k_length && sees(geometry.band, work.sequence, query, key);
        check(!visible || visits[key] == 1, "the splits take each visible key once");
        check(visible || !whole.unmasked.contains(key), "the mask is skipped only where all is visible");
      }
    }
  }
  check(owned == geometry.batch * geometry.q_tokens && owned == std::ssize(queries), "one item owns each query");
  return plan;
}

void check_backward(const Geometry& geometry, const Sizes& sizes, Arena arena) {
  const BackwardPlan plan = plan_backward(geometry, sizes, {kTileKeys, 12, true}, true, arena);
  for (const Tiling& tiling : {plan.row_tiling, plan.sum_tiling}) {
    TileScheduler of_rows = plan.scheduler;
    of_rows.tiling = tiling;
    fill_tables(geometry, of_rows);
  }
  for (const int adjacent_tiles : {2, 4}) check_coverage(geometry, plan.scheduler, adjacent_tiles);
  std::set<int> partials;
  for (const WorkTile& work : check_coverage(geometry, plan.scheduler)) {
    const Mask mask(geometry.band, work.sequence);
    const Range row_tiles = row_tiles_of(mask, work.tile, kTileKeys),
                unmasked = mask.queries_of_all(work.tile * kTileKeys, kTileKeys);
    const DqTarget target = plan.target_of(geometry.band, work.sequence);
    const int first = plan.scheduler.first_tile(plan.sum_tiling, geometry, work.entry);
    const int end = first + plan.sum_tiling.tiles_of(work.sequence);
    check(target == DqTarget::kResult ? work.tile == 0 : end <= plan.sum_tiling.capacity,
          "a sequence has one key tile, or else tiles of the accumulator");
    check(plan.first_sums(first) + end - first <= plan.first_sums(end), "a sequence has room for its sums");
    const bool stores_partials = work.head_split == 0 && target == DqTarget::kPartials;
    for (int tile = row_tiles.begin; tile < row_tiles.end && stores_partials; ++tile) {
      const int partial = plan.partial_base(first, mask, work.tile) + tile;
      check(partial >= 2 * plan.first_sums(first) && partial < 2 * plan.first_sums(end) &&
                partials.insert(partial).second,
            "each dQ partial has a place of its own, in its sequence's room");
    }
    for (int query = 0; query < work.sequence.q_length && work.head_split == 0; ++query) {
      for (int key = work.tile * kTileKeys; key < (work.tile + 1) * kTileKeys; ++key) {
        const bool visible = key < work.sequence.k_length && sees(geometry.band, work.sequence, query, key);
        check(!visible || row_tiles.contains(query / kBackwardBlockM), "a key tile streams every query that sees it");
        check(visible || !unmasked.contains(query), "the mask is skipped only where all is visible");
      }
    }
  }
}

void check_random_call(std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const auto side = [&] { return below(2) ? kOpen : below(3) * below(100); };
  const auto length = [&] { return 1 + (below(3) ? below(400) : below(5)); };
  Geometry geometry{.batch = 1 + below(2),
                    .q_tokens = length(),
                    .k_tokens = length() * (1 + 9 * (below(4) == 0)),
                    .band = {side(), side(), false},
                    .dilation = 1,
                    .packed_sequences = -1};
  std::vector<int> first = {0}, second = {0};
  const int kind = below(4);
  if (kind == 1) {
    geometry.batch = 1;
    geometry.packed_sequences = below(5);
    for (int sequence = 0; sequence < geometry.packed_sequences; ++sequence) {
      first.push_back(first.back() + below(geometry.q_tokens - first.back() + 1));
      second.push_back(second.back() + below(geometry.k_tokens - second.back() + 1));
    }
    geometry.cu_seqlens_q = {first.data()};
    geometry.cu_seqlens_k = {second.data()};
  } else if (kind == 2) {
    first = {below(geometry.k_tokens + 1), 0};
    second = {below(geometry.k_tokens + 1), geometry.k_tokens};
    geometry.leftpad_k = {first.data()};
    geometry.seqused_k = {second.data()};
  } else if (kind == 3) {
    const int reach = below(80);
    geometry.dilation = 1 + below(3);
    geometry.band = {reach, reach, below(2) == 0};
    geometry.q_tokens = geometry.k_tokens = (2 * reach + 1) * geometry.dilation + below(200);
  }

  const int key_heads = 1 + below(5);
  const Sizes sizes{key_heads * (1 + below(6)), key_heads, 64, 64, 64};
  static std::vector<char> memory(1 << 28);
  for (const int block_n : {32, 64, 80, 128}) check_forward(geometry, sizes, block_n, Arena(memory.data()));
  check_backward(geometry, sizes, Arena(memory.data()));
}

void check_large_block_m() {
  std::vector<char> memory(1 << 20);
  const auto causal = [](int tokens) {
    return Geometry{
        .batch = 2, .q_tokens = tokens, .k_tokens = tokens, .band = {kOpen, 0}, .dilation = 1, .packed_sequences = -1};
  };
  for (const int tokens : {1023, 1024, 1152, 1153, 1248, 1249}) {
    for (const int block_n : {96, 128}) {
      const ForwardPlan plan = check_forward(causal(tokens), {4, 2, 64, 64, 64}, block_n, Arena(memory.data()));
      check(plan.has_large_block_m() == (tokens >= 1024), "narrow heads have kBlockM = 192 from 1024 tokens");
    }
  }
  Arena arena;
  const auto has_large_block_m = [&](int heads) {
    return plan_forward(causal(3072), {heads, 2, 192, 192, 128}, 132, true, arena).has_large_block_m();
  };
  check(has_large_block_m(18) && !has_large_block_m(16),
        "test_attention_tall.py has just enough heads for kBlockM = 192");
}

void check_many_sequences() {
  const auto workspace_bytes = [](int sequences, bool is_sm90) {
    const Geometry geometry{.batch = 1,
                            .q_tokens = 32768,
                            .k_tokens = 32768,
                            .band = {kOpen, 0},
                            .dilation = 1,
                            .packed_sequences = sequences};
    const Sizes sizes{32, 8, 128, 128, 128};
    Arena arena;
    plan_backward(geometry, sizes, backward_kernel(sizes, is_sm90, 132), false, arena);
    return arena.used();
  };
  for (const bool is_sm90 : {false, true}) {
    for (const int sequences : {255, 256, 4096}) {
      check(workspace_bytes(sequences, is_sm90) < 2 * workspace_bytes(8, is_sm90),
            "thousands of sequences do not double the workspace");
    }
  }
}

void check_heads_of_a_mask() {
  const Geometry geometry{
      .batch = 512, .q_tokens = 4, .k_tokens = 512, .band = {kOpen, kOpen}, .dilation = 1, .packed_sequences = -1};
  const Sizes sizes{8, 2, 64, 64, 64};
  Arena arena;
  for (const auto& [mask_heads, shared] : {std::pair{1, 4}, {2, 4}, {8, 1}}) {
    const BackwardPlan backward =
        plan_backward(geometry, sizes, backward_kernel(sizes, true, 132), false, arena, {}, mask_heads);
    check(plan_forward(geometry, sizes, 132, false, arena, mask_heads).packed_heads == shared &&
              backward.heads_per_item == shared,
          "an item takes only heads that share their mask");
  }
}

}  // namespace

int main() {
  for (int queries = 0; queries < 12; ++queries) {
    for (int keys = 0; keys < 12; ++keys) {
      for (const int left : {0, 1, 4, kOpen}) {
        for (const int right : {0, 1, 4, kOpen}) {
          check_mask({left, right, false}, {0, 0, queries, 0, keys});
          if (queries == keys && left + right < keys) check_mask({left, right, true}, {0, 0, queries, 0, keys});
        }
      }
    }
  }
  std::mt19937 random(0);
  for (int call = 0; call < 600; ++call) check_random_call(random);
  check_large_block_m();
  check_many_sequences();
  check_heads_of_a_mask();

  Arena arena;
  const Geometry generation{
      .batch = 1, .q_tokens = 1, .k_tokens = 65536, .band = {kOpen, 0}, .dilation = 1, .packed_sequences = -1};
  const ForwardPlan plan = plan_forward(generation, {32, 8, 128, 128, 128}, 132, true, arena);
  check(plan.packed_heads == 4 && plan.scheduler.blocks > 100,
        "one query against many keys fills the GPU, and reads each key once");

  const Geometry training{
      .batch = 2, .q_tokens = 1100, .k_tokens = 1100, .band = {kOpen, 0}, .dilation = 1, .packed_sequences = -1};
  const auto overlaps_postprocess = [&](const Sizes& sizes, int mask_heads) {
    const BackwardKernel kernel = backward_kernel(sizes, true, 132);
    return plan_backward(training, sizes, kernel, false, arena, {}, mask_heads).finished_parts != nullptr;
  };
  check(overlaps_postprocess({32, 8, 128, 128, 128}, 0), "postprocess starts beside long items");
  check(!overlaps_postprocess({32, 8, 256, 256, 256}, 0) && !overlaps_postprocess({32, 8, 128, 128, 128}, 1),
        "but not beside the kernels that do not count their items");
}
