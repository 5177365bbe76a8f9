// The delta rule's chunks and segments cover every token once, and its tables have room for any packing.
#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "check.h"
#include "kernels/gated_delta_rule/strips.h"

using namespace torchweld;
using namespace torchweld::gated_delta_rule;

namespace {

constexpr int kNumSMs = 132;

Plan plan_of(const Sizes& sizes, bool backward) {
  Arena arena;
  return make_plan(sizes, backward, kNumSMs, arena);
}

Sizes dense(int batch, int tokens, int heads, int size = 128) {
  return {batch, tokens, 1, heads, size, size, false, batch, true};
}

void check_dense(const Sizes& sizes, bool backward) {
  const Plan plan = plan_of(sizes, backward);
  const Chunking& chunking = plan.chunking;
  if (plan.short_kernel != ShortKernel::kNone) return check(chunking.chunks == 0, "short sequences have no chunks");
  int64_t next_token = 0;
  int next_chunk = 0;
  for (int entry = 0; entry < chunking.segments; ++entry) {
    const Segment segment = chunking.segment(entry);
    check(segment.is_first() == (segment.span.first == 0), "a sequence starts with its first segment");
    check(segment.is_last() == (segment.span.first + segment.span.length == sizes.tokens), "and ends with its last");
    check(segment.first_chunk == next_chunk && segment.sequence == segment.span.batch, "segments are in order");
    for (int index = 0; index < segment.chunks(); ++index) {
      const TokenSpan chunk = chunking.chunk(next_chunk++).span, piece = subspan(segment.span, index, kChunk);
      check(chunk.batch == piece.batch && chunk.first == piece.first && chunk.length == piece.length,
            "a scan walks the chunks that were transformed");
      check(chunk.length > 0 && int64_t{chunk.batch} * sizes.tokens + chunk.first == next_token, "chunks are adjacent");
      next_token += chunk.length;
    }
  }
  check(next_chunk == chunking.chunks && next_token == int64_t{sizes.batch} * sizes.tokens, "nothing is left over");
}

void check_packed(std::mt19937& random) {
  const int sequences = 1 + random() % 40,
            unit = std::array{1, kChunk / 4, kChunk / 2, kChunk, 8 * kChunk}[random() % 5];
  std::vector<int> lengths(sequences);
  int tokens = 0;
  for (int& length : lengths) tokens += length = random() % 4 * unit + random() % 2;
  if (tokens == 0) return;
  const bool has_states = random() % 2;
  const Chunking chunking = plan_of({1, tokens, 1, 2, 128, 128, true, sequences, has_states}, true).chunking;
  int chunks = 0, segments = 0, split_segments = 0, next_token = 0;
  std::set<int> state_slots, gradient_slots;
  for (const int length : lengths) {
    const TokenSpan span{0, std::exchange(next_token, next_token + length), length};
    if (length <= chunking.short_tokens) continue;
    const int count = chunking.segments_in(length);
    for (int part = 0; part < count; ++part) {
      const Segment segment = chunking.segment_of(0, span, chunks, part);
      for (int index = 0; index < segment.chunks(); ++index) {
        const int number = part * chunking.segment_chunks + index;
        const Chunk chunk = chunking.chunk_of({span, chunks, 0, 0, 1}, number);
        check(chunk.state_slot == chunking.state_slots(segment)[index] &&
                  chunk.gradient_slot == chunking.gradient_slots(segment)[index],
              "the scans save where the gradients read");
        check(std::max(chunk.state_slot, chunk.gradient_slot) < chunking.slots(), "there are enough slots");
        const auto is_own = [&](std::set<int>& taken, int slot, bool is_at_end) {
          return has_states ? taken.insert(slot).second : is_at_end ? slot == 0 : slot > 0 && taken.insert(slot).second;
        };
        check(is_own(state_slots, chunk.state_slot, number == 0) &&
                  is_own(gradient_slots, chunk.gradient_slot, (number + 1) * kChunk >= length),
              "only zeros share a slot");
      }
    }
    chunks += ceil_div(length, kChunk);
    segments += count;
    split_segments += count > 1 ? count : 0;
  }
  check(chunks <= chunking.chunks && segments <= chunking.segments && split_segments <= chunking.split_segments,
        "the tables have room");
}

// Replays the counts of a scan with so many stages.
void check_saved_steps(int tokens, int stages) {
  const int chunks = ceil_div(tokens, kChunk);
  std::set<int> counted, visited;
  for (int step = 0; step < chunks; ++step) {
    const int steps = step + 1 - stages - SavedSteps::kPendingSteps;
    if (!SavedSteps::is_counted(steps, chunks)) continue;
    check(steps / SavedSteps::kGroupSteps <= SavedSteps::counters(dense(1, tokens, 1)), "each count has a counter");
    counted.insert(steps);
  }
  for (int place = 0; place < chunks; ++place) {
    const int chunk = SavedSteps::chunk_at(place, chunks), steps = SavedSteps::needed_by(chunk, chunks);
    check(chunk >= 0 && chunk < chunks && visited.insert(chunk).second, "the gradients take each chunk once");
    check(steps == 0 || counted.contains(steps), "a wait ends");
    check(steps == 0 || (steps > chunk && steps >= chunks - chunk), "both scans have then passed the chunk");
  }
  check(SavedSteps::needed_by(0, chunks) == 0, "the gradients cannot end before the scans");
}

// The gradient of the checkpoint must be known before the strip that ends there starts.
void check_strips(const Sizes& sizes) {
  std::vector<int> ends(sizes.batch, sizes.tokens);
  for (const Strip& strip : strips_of(sizes, planning::has_checkpoint(sizes), kNumSMs)) {
    check(strip.tokens.begin == 0 || strip.tokens.begin == checkpoint_chunk(sizes) * kChunk,
          "a strip starts from a known state");
    for (int entry = strip.entries.begin; entry < strip.entries.end; ++entry)
      check(std::exchange(ends[entry], strip.tokens.begin) == strip.tokens.end, "a sequence's strips go last first");
  }
  check(std::ranges::count(ends, 0) == sizes.batch, "the strips cover every token");
}

int64_t workspace_bytes(int sequences, int heads) {
  Arena arena;
  make_plan({1, 32768, heads, heads, 128, 128, true, sequences}, true, kNumSMs, arena);
  return arena.used();
}

}  // namespace

int main() {
  for (const int tokens : {1, 63, 64, 65, 4095, 4096, 4097, 32768, 100001}) {
    for (const int heads : {1, 3, 8, 17, 35, 64}) {
      for (const int size : {8, 128, 256}) {
        for (const int batch : {1, 3, 8}) {
          check_strips(dense(batch, tokens, heads, size));
          check_dense(dense(batch, tokens, heads, size), false);
          check_dense(dense(batch, tokens, heads, size), true);
        }
      }
    }
  }
  check_dense(dense(1, 1 << 29, 64), true);
  for (int tokens = planning::kMinOverlappedTokens; tokens < 5000; tokens += 21) {
    for (int stages = 1; stages <= SavedSteps::kMaxStages; ++stages) check_saved_steps(tokens, stages);
  }
  std::mt19937 random(0);
  for (int draw = 0; draw < 20000; ++draw) check_packed(random);

  for (const int heads : {4, 32}) {
    check(workspace_bytes(100000, heads) < 1.6 * workspace_bytes(1, heads), "the workspace follows the tokens");
  }
  const auto is_recurrent = [](const Plan& plan) { return plan.short_kernel == ShortKernel::kRecurrent; };
  check(is_recurrent(plan_of(dense(128, 8, 32), false)), "a few tokens go one by one");
  check(!is_recurrent(plan_of(dense(128, 9, 32), false)) && !is_recurrent(plan_of(dense(1, 1, 1), true)),
        "more of them, and every backward, go by chunks");
  const Plan mixed = plan_of({1, 32768, 16, 32, 128, 128, true, 4104, true}, false);
  check(is_recurrent(mixed) && mixed.chunking.short_tokens == kChunk, "and so do long sequences among short ones");
  check(plan_of(dense(1, 32768, 8), true).chunking.segments == 16, "few heads are split until they fill the GPU");
  check(!plan_of(dense(1, 4095, 1), false).is_split && !plan_of(dense(1, 32768, 18), false).is_split,
        "short sequences and many heads are not");
  check(planning::leaves_room(dense(1, 8192, 40), kNumSMs), "chunks are transformed beside a few long scans");
  check(!planning::leaves_room(dense(1, 8192, 48), kNumSMs) && !planning::leaves_room(dense(1, 8192, 80, 64), kNumSMs),
        "but not where that would hold them up");
}
