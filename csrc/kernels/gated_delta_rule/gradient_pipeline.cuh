// What the gradients' kernels for both kinds of gate share: their shared memory, their producers and their scheduling.
//
// Tiling:  a persistent block takes one chunk of one key head at a time, and loops over the value blocks of its value
//          heads. Its first item is its own index, and it claims the others from a counter, so a block that starts late
//          holds up nothing. On Hopper a block of a long dense call starts as soon as the scans leave an SM free.
// Roles:   there are two consumer warpgroups. On Hopper one producer thread loads the value blocks and another loads q
//          and k, so that neither waits for the other's buffers, and a third claims the items.
// Memory:  at K = 128, a stage takes 24 KB for a value block's tokens, 32 KB for its states, or 32 KB for q and k.
//          Hopper has three, two and two such stages, and 19 KB that the consumers exchange. Channel gates give the
//          second stage of q and k to that exchange. Other GPUs have one stage of each kind, and the exchange
//          overwrites the first two. Wider states are loaded in parts.
#pragma once

#include "kernels/common/device/vector.cuh"
#include "kernels/common/mma/warp_gemm.cuh"
#include "kernels/gated_delta_rule/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

enum Side { kQuerySide, kKeySide, kSides };

constexpr int kConsumerWarps = kSides * kWarpgroupWarps;
constexpr int kGradientThreads = (kSides + kHopper) * kWarpgroupThreads;

__device__ __forceinline__ void sync_sides() { named_barrier_sync<1, kSides * kWarpgroupThreads>(); }

// One without tokens ends a block's work.
struct Item : Chunk {
  int chunk, key_head;
  Range value_heads;
};

template <int KeyDim, Gating Gates, class Exchanged>
struct GradientStorage {
  static constexpr int kKeyDim = KeyDim;
  static constexpr Gating kGating = Gates;
  static constexpr int kPart = state_part(kKeyDim), kParts = kKeyDim / kPart;
  static constexpr int kValueStages = !kHopper ? 1 : kParts == 1 ? 3 : 2;
  static constexpr int kPartStages = !kHopper ? 1 : kParts > 1 ? 5 : kKeyDim < 128 ? 3 : 2;
  static constexpr int kOwnStages = kHopper && kParts == 1 && kGating == Gating::kHead ? 2 : 1;

  struct ValueStage {
    ValueTile deltas, upstream[kSides];  // U; dO and Z
  };
  struct Part {
    Tile<kBlockV, kPart, StateTile<kKeyDim>::kAtomColumns> state, grad_next_state;
  };
  struct Streamed {
    ValueStage value_blocks[kValueStages];
    Part parts[kPartStages];
  };
  struct Apart {
    Streamed streamed;
    Exchanged exchanged;
  };
  union Overlaid {
    Streamed streamed;
    Exchanged exchanged;
  };

  std::conditional_t<kHopper, Apart, Overlaid> buffers;
  KeyTile<kKeyDim> own[kOwnStages][kSides];  // q and k
  FactorsOf<kGating> factors[kValueStages];
  Pipeline<kValueStages> value_pipeline, factor_pipeline;
  Pipeline<kPartStages> part_pipeline;
  Pipeline<kOwnStages> own_pipeline;
  Pipeline<kHopper ? 2 : 1> item_pipeline;
  Item items[2];  // they stay here, to spare registers
};

// Each `load` function fills a pipeline's stage for the given iteration.
template <class SharedStorage>
struct GradientLoader {
  static constexpr int kKeyDim = SharedStorage::kKeyDim;
  const Params& params;
  const Maps& maps;
  SharedStorage& smem;

  // The scans finish a sequence's chunks from its middle outwards, and `place` counts the chunks in that order. This
  // waits until both scans have passed the chunk at `place`, and gives its number.
  __device__ __forceinline__ int await_chunk(int place, int key_head) const {
    const Sizes& sizes = params.sizes;
    const int chunks = ceil_div(sizes.tokens, kChunk), batch = place / chunks;
    const int chunk = SavedSteps::chunk_at(place % chunks, chunks);
    if (const int steps = SavedSteps::needed_by(chunk, chunks)) {
      await_count(&params.saved_in_group(steps, batch, key_head), 2 * sizes.group() * sizes.value_blocks());
    } else {
      pdl_wait();
    }
    return batch * chunks + chunk;
  }

  __device__ __forceinline__ const Item& claim_item(uint32_t iteration) const {
    const uint32_t key_heads = params.sizes.key_heads;
    const uint32_t index = iteration == 0 ? blockIdx.x : gridDim.x + atomicAdd(params.plan.claimed_items, 1);
    const int key_head = index % key_heads, place = index / key_heads, group = params.sizes.group();
    const Chunking& chunking = params.plan.chunking;
    const bool waits = kHopper && params.plan.saved_steps && place < chunking.chunks;
    const int chunk = waits ? await_chunk(place, key_head) : place;
    return smem.items[iteration % 2] = {chunk < chunking.chunks ? chunking.chunk(chunk) : Chunk{},
                                        chunk,
                                        key_head,
                                        {key_head * group, (key_head + 1) * group}};
  }

  // Calls `visit(item, iteration)`. The consumers and both loading threads walk the same items.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(const Visit& visit) const {
    if (!kHopper && threadIdx.x == 0) claim_item(0);
    for (uint32_t iteration = 0;; ++iteration) {
      smem.item_pipeline.wait(iteration);
      const Item& item = smem.items[iteration % 2];
      if (item.span.length == 0) return;
      visit(item, iteration);
      smem.item_pipeline.release(iteration);
    }
  }

  // For the consumers. `work(item, iteration)` waits for that iteration's q and k, and releases them.
  template <class Work>
  __device__ __forceinline__ void consume_items(const Work& work) const {
    for_each_item([&](const Item& item, uint32_t iteration) {
      if constexpr (!kHopper) {
        load_own(item, iteration);
        if (threadIdx.x == 0) claim_item(iteration + 1);
      }
      work(item, iteration);
    });
  }

  __device__ __forceinline__ void load_own(const Item& item, uint32_t iteration) const {
    const TmaView q(maps.q, item.span), k(maps.k, item.span);
    if constexpr (SharedStorage::kOwnStages == 1) {
      q.prefetch(0, item.key_head, kKeyDim, KeyTile<kKeyDim>::kAtomColumns);
      k.prefetch(0, item.key_head, kKeyDim, KeyTile<kKeyDim>::kAtomColumns);
    }
    auto& stage = smem.own[smem.own_pipeline.stage(iteration)];
    Barrier& full_barrier = smem.own_pipeline.acquire(iteration).arrive_expect_tx(sizeof(stage));
    q.load(stage[kQuerySide], 0, item.key_head, full_barrier);
    k.load(stage[kKeySide], 0, item.key_head, full_barrier);
  }

  __device__ __forceinline__ void load_factors(const Item& item, int head, uint32_t iteration) const {
    Barrier& full_barrier = smem.factor_pipeline.acquire(iteration).arrive_expect_tx(sizeof(smem.factors[0]));
    bulk_load(smem.factors[smem.factor_pipeline.stage(iteration)],
              wy_chunk<SharedStorage::kGating>(params, item.span.batch, item.chunk, head).factors, full_barrier);
  }

  __device__ __forceinline__ void load_values(const Item& item, int head, int value_block, uint32_t iteration) const {
    Barrier& full_barrier =
        smem.value_pipeline.acquire(iteration).arrive_expect_tx(sizeof(typename SharedStorage::ValueStage));
    auto& stage = smem.buffers.streamed.value_blocks[smem.value_pipeline.stage(iteration)];
    TmaView(maps.deltas, item.span).load(stage.deltas, 0, head_of_deltas(params, head, value_block), full_barrier);
    TmaView(maps.grad_out, item.span).load(stage.upstream[kQuerySide], 0, head, full_barrier, value_block * kBlockV);
    TmaView(maps.result, item.span).load(stage.upstream[kKeySide], 0, head, full_barrier, value_block * kBlockV);
  }

  __device__ __forceinline__ void load_part(const Item& item, int head, int value_block, int part,
                                            uint32_t iteration) const {
    const auto saved = [&](void* tiles, int slot) -> auto& {
      return saved_state<kKeyDim>(params, tiles, slot, head, value_block);
    };
    const auto state = [&]() -> auto& { return saved(params.plan.saved_states, item.state_slot); };
    const auto grad_next_state = [&]() -> auto& { return saved(params.plan.saved_gradients, item.gradient_slot); };
    if constexpr (SharedStorage::kPartStages < SharedStorage::kValueStages) {  // L2 stands in for the missing stage
      bulk_prefetch(state());
      bulk_prefetch(grad_next_state());
    }
    Barrier& full_barrier =
        smem.part_pipeline.acquire(iteration).arrive_expect_tx(sizeof(typename SharedStorage::Part));
    auto& stage = smem.buffers.streamed.parts[smem.part_pipeline.stage(iteration)];
    bulk_load(stage.state, part_of<SharedStorage::kPart>(state(), part), full_barrier);
    bulk_load(stage.grad_next_state, part_of<SharedStorage::kPart>(grad_next_state(), part), full_barrier);
  }

  // A block claims an item when its consumers start on the one before.
  __device__ __forceinline__ void stream_items() const {
    for (uint32_t iteration = 0;; ++iteration) {
      Barrier& full_barrier = smem.item_pipeline.acquire(iteration);
      const bool is_last = claim_item(iteration).span.length == 0;
      full_barrier.arrive();
      if (is_last) return;
    }
  }

  __device__ __forceinline__ void stream_own() const {
    for_each_item([&](const Item& item, uint32_t iteration) { load_own(item, iteration); });
  }

  __device__ __forceinline__ void stream_values() const {
    uint32_t head_iteration = 0, iteration = 0;
    for_each_item([&](const Item& item, uint32_t /*item_iteration*/) {
#pragma unroll 1
      for (int head = item.value_heads.begin; head < item.value_heads.end; ++head) {
        load_factors(item, head, head_iteration++);
#pragma unroll 1
        for (int value_block = 0; value_block < params.sizes.value_blocks(); ++value_block, ++iteration) {
          load_values(item, head, value_block, iteration);
#pragma unroll 1
          for (int part = 0; part < SharedStorage::kParts; ++part)
            load_part(item, head, value_block, part, iteration * SharedStorage::kParts + part);
        }
      }
    });
  }
};

// One thread of each quad holds the diagonal's number in its row of an 8 x 8 block of an accumulator.
__device__ __forceinline__ bool holds_diagonal() { return row_in_warp(0) / 2 == lane_index() % kQuad; }

// Of a thread's two numbers in such a block, the one on the diagonal, or 0.
__device__ __forceinline__ float on_diagonal(float first, float second) {
  const int slot = row_in_warp(0) - first_column();
  return slot == 0 ? first : slot == 1 ? second : 0.f;
}

// What a token's Z, as the scan left it, still lacks of its beta.
template <class T>
__device__ __forceinline__ float missing(float beta) {
  return scan_applies<T>(beta) ? 1.f : beta;
}

// Whether the scan left the gradient of v complete. The whole warp must call.
template <class T>
__device__ __forceinline__ bool has_grad_v(const float (&beta)[kChunk]) {
  return __all_sync(kFullWarpMask,
                    scan_applies<T>(beta[lane_index()]) && scan_applies<T>(beta[kWarpSize + lane_index()]));
}

// For one warpgroup.
template <class T, int kUnrolled>
__device__ __forceinline__ void write_grad_v(const BackwardParams& params, const TokenSpan& span, int head,
                                             int value_block, const ValueTile& z, const float (&beta)[kChunk]) {
  const int column = thread_in_warpgroup() % 8 * 8, feature = value_block * kBlockV + column;
#pragma unroll(kUnrolled)
  for (int row = thread_in_warpgroup() / 8; row < kChunk; row += kWarpgroupThreads / 8) {
    Floats<8> values = Vector<T>{z.vector(row, column)}.unpack();
#pragma unroll
    for (float& value : values.values) value *= missing<T>(beta[row]);
    if (row < span.length && feature < params.sizes.value_dim)
      *vector_at(params.grad_v, span.batch, span.first + row, head, feature) = Vector<T>::pack(values).bits;
  }
}

// The gradient of beta, from the product of a token's U and its Z as the scan left it.
template <class T>
__device__ __forceinline__ float grad_beta_from(float product, float beta) {
  return product * (scan_applies<T>(beta) ? fast_reciprocal(beta) : 1.f);
}

// Gives each warpgroup its role. The consumers call `consume(side, loader)`.
template <class SharedStorage, class Consume>
__device__ __forceinline__ void run_gradient_block(const Params& params, const Maps& maps, const Consume& consume) {
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);
  auto& smem = dynamic_smem<SharedStorage>();
  if (threadIdx.x == 0) {
    smem.value_pipeline.init(kConsumerWarps);
    smem.part_pipeline.init(kConsumerWarps);
    smem.factor_pipeline.init(kConsumerWarps);
    smem.own_pipeline.init(kConsumerWarps);
    smem.item_pipeline.init(kConsumerWarps, 0, 2);  // the two loading threads read the items too
  }
  sync_after_barrier_init();

  const GradientLoader<SharedStorage> loader{params, maps, smem};
  constexpr int kLoaderRegisters = SharedStorage::kKeyDim < 256 ? 40 : 24;
  const int warpgroup = warpgroup_index();
  if (kHopper && warpgroup == kSides) {
    warpgroup_reg_dealloc<kLoaderRegisters>();
    if (copies_for(0)) loader.stream_values();
    if (copies_for(1)) loader.stream_own();
    if (copies_for(2)) loader.stream_items();
  } else {
    warpgroup_reg_alloc<(504 - kLoaderRegisters) / kSides>();
    consume(static_cast<Side>(warpgroup), loader);
  }
}

template <class SharedStorage>
Grid gradient_grid(const Params& params) {
  const int64_t items = int64_t{params.plan.chunking.chunks} * params.sizes.key_heads;
  return {.blocks = std::min<int64_t>(items, params.gpu.num_sms),
          .threads = kGradientThreads,
          .smem_bytes = sizeof(SharedStorage),
          .uses_pdl = kHopper && params.plan.saved_steps};
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
