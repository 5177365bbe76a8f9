// Which kernels a call takes, whether its sequences are split, and its workspace. All follows from shapes alone.
#pragma once

#include <algorithm>

#include "kernels/common/host/arena.h"
#include "kernels/gated_delta_rule/chunking.h"

namespace torchweld::gated_delta_rule {

constexpr int kBlockV = 64;  // value columns evolve independently, so a warpgroup takes this many of them

// Whether a token has a gate for each head or, as in Kimi Delta Attention (KDA), for each of its key channels.
enum class Gating { kHead, kChannel };

constexpr int kChannelKeyDim = 128;  // the one key size of the kernels for channel gates

struct Sizes {
  int batch, tokens, key_heads, value_heads, key_dim, value_dim;
  bool is_packed;
  int sequences;
  bool has_states;  // an initial or a final one
  Gating gating;

  TORCHWELD_HOST_DEVICE int group() const { return value_heads / key_heads; }
  TORCHWELD_HOST_DEVICE int value_blocks() const { return ceil_div(value_dim, kBlockV); }
  TORCHWELD_HOST_DEVICE int key_blocks() const { return ceil_div(key_dim, kBlockV); }

  // That of the kernels, which read zeros past `key_dim`.
  int padded_key_dim() const {
    if (gating == Gating::kChannel) return kChannelKeyDim;
    return key_dim > 64 && key_dim <= 96 ? 96 : round_up(key_dim, 64);
  }
};

// For a long sequence, forward keeps the state that enters this chunk as a checkpoint; see strips.h.
TORCHWELD_HOST_DEVICE int checkpoint_chunk(const Sizes& sizes) { return ceil_div(sizes.tokens, kChunk) / 2; }

// chunks.cuh asserts these.
constexpr int64_t wy_chunk_bytes(Gating gating) { return gating == Gating::kHead ? 17920 : 66816; }
constexpr int64_t kTileAlignment = 1024;

// What the WY transform counts while forward's scans run beside it. A scan waits for a group of chunks at a time. The
// number of finished chunks in each group follows this header.
struct Progress {
  static constexpr int kGroupChunks = 8, kMaxSms = 256;
  int next_index, sms_seen;
  int sm_places[kMaxSms];  // the order in which the SMs got their first block, from 1

  static int bytes(const Sizes& sizes) {
    return sizeof(Progress) +
           sizeof(int) * ceil_div(sizes.tokens, kChunk * kGroupChunks) * sizes.batch * sizes.value_heads;
  }
};

// What backward's scans count while the gradients' kernel runs beside them. The two scans start at opposite ends of a
// sequence, so the chunks become ready from its middle outwards. There is a counter for each group of steps, batch
// entry and key head, to which each value block of each scan adds 1 once it has saved those steps' results.
struct SavedSteps {
  static constexpr int kGroupSteps = 4;
  // A consumer lets the stores of so many steps be pending, and its producer hears of them up to kMaxStages later.
  static constexpr int kPendingSteps = 2, kMaxStages = 3;

  static int64_t counters(const Sizes& sizes) {
    return int64_t{sizes.tokens} / (kChunk * kGroupSteps) * sizes.batch * sizes.key_heads;
  }

  // No chunk is ready before the scans have met.
  TORCHWELD_HOST_DEVICE static bool is_counted(int steps, int chunks) {
    return steps % kGroupSteps == 0 && 2 * steps >= chunks;
  }

  TORCHWELD_HOST_DEVICE static int chunk_at(int place, int chunks) {
    return place % 2 == 0 ? chunks / 2 + place / 2 : chunks / 2 - 1 - place / 2;
  }

  // The steps that must have been counted before a chunk is ready, or 0 if it must wait for the scans to end.
  TORCHWELD_HOST_DEVICE static int needed_by(int chunk, int chunks) {
    const int steps = round_up(std::max(chunk + 1, chunks - chunk), kGroupSteps);
    return steps <= chunks - kMaxStages - kPendingSteps ? steps : 0;
  }
};

// The kernel for the sequences that the chunks leave out.
enum class ShortKernel { kNone, kRecurrent, kPairwise };

struct Plan {
  Chunking chunking;
  ShortKernel short_kernel;
  bool is_split;
  void* wy;           // for each chunk and value head
  bool is_kept;       // whether forward hands those to backward
  float* checkpoint;  // [batch, value_heads, key_dim, value_dim], which forward writes unless it is null
  // What backward's scans save for each value head and value block: two tiles for each slot, and U for each token.
  void *saved_states, *saved_gradients;
  HeadTensor saved_deltas;  // each value block is a head
  int* claimed_items;       // counts the work of the gradients' kernel
  int* saved_steps;         // SavedSteps' counters, which follow that one; null unless the kernels overlap
  Progress* progress;       // null unless the scans leave it room
  // When split, for each segment and value head: the K x K matrix by which it multiplies a state, the state that leaves
  // it, and in backward the gradient of the one that enters it.
  float *transitions, *leaving_states, *entering_gradients;
};

namespace planning {

constexpr int kMaxRecurrentTokens = 8, kMinSplitTokens = 4096, kMinSegmentChunks = 8, kMaxSegments = 32;
constexpr int kMinOverlappedTokens = 2048, kMaxSerialTokens = 1024;

// A checkpoint lives as long as the layer's activations, so it must be small beside the chunks that are kept with it.
constexpr int kMinCheckpointTokens = 8192;
// This counts the value heads of the whole batch. A call with fewer splits its sequences into segments, and each strip
// would pay for chaining the segments again.
constexpr int kMinCheckpointHeads = 16;
// This counts each token once for every value head. A second strip costs about 20 microseconds, which would slow a call
// of half this size by 3 to 5%.
constexpr int64_t kMinTokensForStrips = 1 << 19;

// With channel gates, the kept chunks outweigh the workspace, and strips would save only a sixth of the memory.
inline bool suits_strips(const Sizes& sizes) {
  return !sizes.is_packed && sizes.gating == Gating::kHead &&
         int64_t{sizes.batch} * sizes.tokens * sizes.value_heads >= kMinTokensForStrips;
}

inline bool has_checkpoint(const Sizes& sizes) {
  return suits_strips(sizes) && sizes.tokens >= kMinCheckpointTokens &&
         int64_t{sizes.batch} * sizes.value_heads >= kMinCheckpointHeads;
}

// Past these, a chunk is faster than the pairwise kernel. Less would leave room for so many chunks that their records
// outweigh the rest of a step's memory.
constexpr int max_pairwise_tokens(Gating gating) { return gating == Gating::kHead ? kWindow / 2 : kWindow; }

// Without states, a short sequence needs only the products of its pairs of tokens. With them, their traffic outweighs
// a chunk's, and only generation has a kernel of its own. A packed call that looks like generation may still hold a
// long sequence, which must not go token by token.
inline int short_tokens(const Sizes& sizes, bool backward) {
  if (!sizes.has_states) return max_pairwise_tokens(sizes.gating);
  if (backward || int64_t{sizes.batch} * sizes.tokens > int64_t{kMaxRecurrentTokens} * sizes.sequences) return -1;
  return sizes.tokens <= kMaxSerialTokens ? sizes.tokens : kChunk;
}

// Splitting adds a scan for each one there was, and another for the transitions, so it pays only while all of those
// would find idle SMs. A packed call may hold just one long sequence.
inline bool should_split(const Sizes& sizes, bool backward, int num_sms) {
  const int64_t scans = (backward ? 4 : 2) * sizes.value_blocks() + sizes.key_blocks();
  return sizes.tokens >= kMinSplitTokens && scans * sizes.batch * sizes.value_heads <= num_sms * 4 / 5;
}

inline int segment_chunks(const Sizes& sizes, int num_sms) {
  const int warpgroups = sizes.key_dim <= 128 ? 2 : 1;
  const int blocks = sizes.batch * sizes.value_heads * ceil_div(sizes.value_blocks(), warpgroups);
  const int segments = std::min(num_sms / blocks, kMaxSegments);
  return std::max(ceil_div(sizes.tokens, segments * kChunk), kMinSegmentChunks);
}

// The value blocks in each of the scans' blocks. With channel gates the WY transform outlasts the scans, so they spare
// SMs for it.
inline int width_beside_transform(const Sizes& sizes) { return sizes.gating == Gating::kChannel ? 2 : 1; }

inline int64_t scans_beside_transform(const Sizes& sizes) {
  return int64_t{sizes.batch} * sizes.value_heads * ceil_div(sizes.value_blocks(), width_beside_transform(sizes));
}

// Whether the WY transform should run on the SMs that long scans leave idle. It is slower on those than on all SMs.
// With a gate for each head, overlapping pays while that delay is shorter than the scans, whose step takes about as
// long as the whole GPU needs to transform num_sms / 2 chunks. With channel gates the scans get wider and slower, which
// a transform of very few heads would not make up for.
inline bool leaves_room(const Sizes& sizes, int num_sms) {
  const int64_t heads = int64_t{sizes.batch} * sizes.value_heads, scans = scans_beside_transform(sizes);
  if (sizes.sequences != sizes.batch || sizes.tokens < kMinOverlappedTokens) return false;
  if (sizes.gating == Gating::kChannel) return heads > num_sms / 8 && scans <= num_sms * 3 / 4;
  return scans < num_sms && heads * scans <= (num_sms - scans) * num_sms / 2;
}

// How many chunks, over all heads, the scans' SMs help to transform first, so that both kernels end together. With
// channel gates, an SM transforms three chunks while a scan takes ten steps.
inline int64_t chunks_before_scans(const Sizes& sizes, int num_sms) {
  if (sizes.gating == Gating::kHead) return 0;
  const int64_t steps = ceil_div(sizes.tokens, kChunk), others = num_sms - scans_beside_transform(sizes);
  return std::max<int64_t>(0, steps * sizes.batch * sizes.value_heads - steps * others * 3 / 10);
}

inline void* take_tiles(Arena& arena, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(arena.take<char>(bytes + kTileAlignment));
  return reinterpret_cast<void*>(round_up(address, kTileAlignment));
}

inline void cut(Chunking& chunking, const Sizes& sizes, Arena& arena) {
  const int in_entry = ceil_div(sizes.tokens, kChunk), in_sequence = chunking.segments_in(sizes.tokens);
  chunking.by_entry_chunks = FastDivisor::of(in_entry);
  chunking.chunks = sizes.batch * in_entry;
  chunking.split_segments = chunking.segments = sizes.batch * in_sequence;
  if (!sizes.is_packed) return;

  // A sequence of more than this many tokens has at most one chunk for each so many.
  const int fewest_in_chunk = std::clamp(chunking.short_tokens, 1, kChunk / 2);
  const int listed = std::min(sizes.sequences,
                              chunking.short_tokens < 0 ? sizes.sequences : sizes.tokens / (chunking.short_tokens + 1));
  chunking.chunks = std::min(in_entry + std::max(sizes.sequences - 1, 0), sizes.tokens / fewest_in_chunk);
  chunking.segments += std::max(listed - 1, 0);
  chunking.split_segments = std::min(chunking.segments, 2 * in_sequence);
  chunking.shares_zeros = !sizes.has_states;
  chunking.chunk_table = arena.take<Chunk>(chunking.chunks);
  chunking.segment_table = arena.take<Segment>(chunking.segments);
}

}  // namespace planning

// The bytes that a dense call keeps are its chunks' WY transforms, and then any checkpoint.
inline void* kept_chunk(void* kept, const Sizes& sizes, int entry, int chunk) {
  const int64_t number = int64_t{entry} * ceil_div(sizes.tokens, kChunk) + chunk;
  return static_cast<char*>(kept) + number * sizes.value_heads * wy_chunk_bytes(sizes.gating);
}

inline float* checkpoint_in(void* kept, const Sizes& sizes) {
  return static_cast<float*>(kept_chunk(kept, sizes, sizes.batch, 0));
}

// For a call with at least one token. `kept` is null, or has room for all that forward keeps.
inline Plan make_plan(const Sizes& sizes, bool backward, int num_sms, Arena& arena, void* kept = nullptr) {
  Plan plan{.is_kept = kept != nullptr};
  Chunking& chunking = plan.chunking;
  chunking.tokens = sizes.tokens;
  chunking.short_tokens = planning::short_tokens(sizes, backward);
  if (chunking.short_tokens >= (sizes.is_packed ? 0 : sizes.tokens))
    plan.short_kernel = sizes.has_states ? ShortKernel::kRecurrent : ShortKernel::kPairwise;
  if (sizes.is_packed && !sizes.has_states) chunking.window_table = arena.take<Window>(chunking.windows());
  if (sizes.tokens <= chunking.short_tokens) return plan;

  plan.is_split = planning::should_split(sizes, backward, num_sms);
  chunking.segment_chunks = plan.is_split ? planning::segment_chunks(sizes, num_sms) : ceil_div(sizes.tokens, kChunk);
  planning::cut(chunking, sizes, arena);

  plan.wy = kept ? kept : arena.take<char>(wy_chunk_bytes(sizes.gating) * chunking.chunks * sizes.value_heads);
  if (kept && !backward && planning::has_checkpoint(sizes)) plan.checkpoint = checkpoint_in(kept, sizes);
  if (!backward && !plan.is_split && planning::leaves_room(sizes, num_sms))
    plan.progress = reinterpret_cast<Progress*>(arena.take<char>(Progress::bytes(sizes)));
  if (backward) {
    const int64_t row_bytes = int64_t{2} * sizes.value_heads * sizes.value_blocks() * kBlockV;
    plan.saved_states = planning::take_tiles(arena, row_bytes * chunking.slots() * sizes.padded_key_dim());
    plan.saved_gradients = planning::take_tiles(arena, row_bytes * chunking.slots() * sizes.padded_key_dim());
    const int64_t in_entry = int64_t{sizes.tokens} * kBlockV;
    plan.saved_deltas = {planning::take_tiles(arena, row_bytes * sizes.batch * sizes.tokens), in_entry, kBlockV,
                         sizes.batch * in_entry};
    const bool overlaps = !sizes.is_packed && !plan.is_split && sizes.tokens >= planning::kMinOverlappedTokens;
    plan.claimed_items = arena.take<int>(1 + (overlaps ? SavedSteps::counters(sizes) : 0));
    if (overlaps) plan.saved_steps = plan.claimed_items + 1;
  }
  if (plan.is_split) {
    const int64_t rows = int64_t{chunking.split_segments} * sizes.value_heads * sizes.key_dim;
    plan.transitions = arena.take<float>(rows * sizes.key_dim);
    plan.leaving_states = arena.take<float>(rows * sizes.value_dim);
    if (backward) plan.entering_gradients = arena.take<float>(rows * sizes.value_dim);
  }
  return plan;
}

}  // namespace torchweld::gated_delta_rule
