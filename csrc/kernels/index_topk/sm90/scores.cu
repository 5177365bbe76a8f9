// The indexer's scores for a strip of queries, on Hopper.
//
// Tiling:  a block keeps 256 columns, which are the heads of 4 to 16 queries, and loops over its share of their
//          candidates in tiles of 64 keys, as rows. The columns are ordered so that all heads of a query fall to one
//          lane of a quad, which sums them without a shuffle.
// Roles:   one warpgroup, of which one thread also loads the keys by TMA. It sums one half of the columns under
//          the GEMM of the other half. Two blocks share an SM, so one runs while the other starts.
// Memory:  64 KB of queries, and three stages of 16 KB of keys. The weights stay in registers.
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"
#include "kernels/index_topk/sm90/candidates.cuh"

namespace torchweld::index_topk {
namespace {

using namespace sm90;

constexpr int kStages = 3, kSlots = kTileColumns / kQuad;

struct SharedStorage {
  Tile<kTileColumns, kMaxHeadDim> queries;
  Tile<kTileKeys, kMaxHeadDim> keys[kStages];
  Barrier full_barriers[kStages];
};

// Unlike fmaxf, it keeps NaN.
__device__ __forceinline__ float relu(float x) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(x));
  return result;
}

// NaN counts as infinity.
__device__ __forceinline__ uint32_t ordered_bits(float score) {
  const int bits = __float_as_int(fminf(score, kInfinity));
  // cppcheck-suppress shiftTooManyBitsSigned ; C++20 defines it to copy the sign
  return bits ^ (bits >> 31 | 0x80000000u);
}

// Slot `s` of lane `l` of a quad is head `s % kHeads` of the tile's query `s / kHeads * 4 + l`.
template <class T, int kHeads>
class Scorer {
 public:
  // cppcheck-suppress uninitMemberVar ; each tile sets the weights and the sums
  __device__ __forceinline__ Scorer(const Params& params, const TensorMap& key_map)
      : params_(params),
        smem_(dynamic_smem<SharedStorage>()),
        tile_(params.strip.end - 1 - blockIdx.x / params.plan.splits),  // the longest rows go first
        batch_(tile_ / params.plan.entry_tiles),
        first_token_(tile_ % params.plan.entry_tiles * kQueries),
        key_view_(key_map, {batch_, 0, params.keys}) {}

  __device__ __forceinline__ void run() {
    const Range key_tiles = own_key_tiles();
    const int count = key_tiles.size();
    if (count == 0) return;
    const bool is_first_warp = uniform(warp_in_warpgroup()) == 0;
    if (is_first_warp && elect_one()) {
      for (Barrier& barrier : smem_.full_barriers) barrier.init(1);
      fence_proxy_async();
      for (int stage = 0; stage < min(kStages, count); ++stage) load_keys(key_tiles.begin + stage, stage);
    }
    copy_queries();
    load_weights();
    cp_async_wait<0>();
    sync_after_barrier_init();

    uint32_t* scores = params_.scores + key_tiles.begin * kTileKeys + row_of(0) +
                       ((tile_ - params_.strip.begin) * kQueries + lane_index() % kQuad) * params_.plan.row_stride;
    Accumulator<kTileColumns / 2> first, second;
    int stage = 0, phase = 0;
    smem_.full_barriers[0].wait(0);
    wgmma<T>(first, rows(smem_.keys[0]), rows(smem_.queries));
    wgmma_wait(first);
    // The compiler reorders within a basic block, so a branch parts each half's sums from the GEMM that they overlap.
#pragma unroll 1
    for (int done = 0; done < count; ++done, scores += kTileKeys) {
      const int used = stage;
      wgmma<T>(second, rows(smem_.keys[used]), rows(smem_.queries, kTileColumns / 2));
      if (done + 1 < count && ++stage == kStages) stage = 0, ++phase;  // the last tile is multiplied once more
      smem_.full_barriers[stage].wait(phase);
      fence_operand(first);
      sum_heads<0>(first, scores);
      wgmma<T>(first, rows(smem_.keys[stage]), rows(smem_.queries));
      wgmma_wait<1>(second);
      sum_heads<kSlots / 2>(second, scores);
      __syncthreads();
      if (is_first_warp && done + kStages < count && elect_one()) load_keys(key_tiles.begin + done + kStages, used);
      wgmma_wait(first);
    }
  }

 private:
  static constexpr int kQueries = kTileColumns / kHeads;

  // A query with at most `topk` candidates needs no scores.
  __device__ __forceinline__ Range own_key_tiles() const {
    const int token = min(first_token_ + lane_index() % kQueries, params_.tokens - 1);
    const Range keys = candidates_of(params_, token);
    const bool chooses = keys.size() > params_.topk;
    const Range all{__reduce_min_sync(kFullWarpMask, chooses ? keys.begin : kMaxKeys) / kTileKeys,
                    ceil_div(__reduce_max_sync(kFullWarpMask, chooses ? keys.end : 0), kTileKeys)};
    constexpr int kLeastShare = 8;
    const int share = max(ceil_div(all.size(), params_.plan.splits), kLeastShare);
    const int begin = all.begin + blockIdx.x % params_.plan.splits * share;
    return {uniform(begin), uniform(min(begin + share, all.end))};
  }

  __device__ __forceinline__ void load_keys(int key_tile, int stage) const {
    Barrier& barrier = smem_.full_barriers[stage].arrive_expect_tx(sizeof(smem_.keys[0]));
#pragma unroll
    for (int atom = 0; atom < kMaxHeadDim / 64; ++atom)
      key_view_.load_box(smem_.keys[stage].atom(atom).address(), key_tile * kTileKeys, 0, 64 * atom, barrier);
  }

  __device__ __forceinline__ void copy_queries() const {
    constexpr int kRowVectors = kMaxHeadDim / 8;
    const int feature = threadIdx.x % kRowVectors * 8, column = threadIdx.x / kRowVectors;
#pragma unroll 4
    for (int step = 0; step < kTileColumns / 8; ++step) {
      const int slot = 2 * step + column % 2, head = slot % kHeads;
      const int token = first_token_ + slot / kHeads * kQuad + column / 2;
      const bool exists = token < params_.tokens && head < params_.heads && feature < params_.head_dim;
      cp_async(smem_.queries.address() + smem_.queries.offset(8 * step + column, feature),
               exists ? vector_at(params_.q, batch_, token, head, feature) : params_.q.data, exists);
    }
    cp_async_commit();
  }

  // The eight quads of a warp need the same weights, so each loads an eighth.
  __device__ __forceinline__ void load_weights() {
    constexpr int kQuads = kWarpSize / kQuad;
#pragma unroll
    for (int first = 0; first < kSlots; first += kQuads) {
      const int head = first % kHeads + lane_index() / kQuad;
      const int token = first_token_ + first / kHeads * kQuad + lane_index() % kQuad;
      const int64_t index = (int64_t{batch_} * params_.tokens + token) * params_.heads + head;
      weights_[first] = token < params_.tokens && head < params_.heads ? load(params_.weights, index) : 0.f;
    }
#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      weights_[slot] =
          __shfl_sync(kFullWarpMask, weights_[slot / kQuads * kQuads], slot % kQuads * kQuad + lane_index() % kQuad);
    }
  }

  // Whole tiles are stored, whether or not their keys are a query's candidates.
  template <int kFirstSlot, int kColumns>
  __device__ __forceinline__ void sum_heads(const Accumulator<kColumns>& products, uint32_t* scores) {
#pragma unroll
    for (int index = 0; index < products.kSlots; ++index) {
      const int slot = kFirstSlot + index, head = slot % kHeads;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& sum = sums_[half][head % 2];
        sum = fmaf(weights_[slot], relu(products(half, index)), head < 2 ? 0.f : sum);
        if (head == kHeads - 1)
          scores[slot / kHeads * kQuad * params_.plan.row_stride + 8 * half] = ordered_bits(sums_[half][0] + sum);
      }
    }
    // Otherwise the compiler would put off the sums, and keep a copy of the products.
    if constexpr ((kFirstSlot + kColumns / kQuad) % kHeads != 0)
      asm volatile("" : "+f"(sums_[0][0]), "+f"(sums_[0][1]), "+f"(sums_[1][0]), "+f"(sums_[1][1]));
  }

  const Params& params_;
  SharedStorage& smem_;
  const int tile_, batch_, first_token_;
  const TmaView key_view_;
  float weights_[kSlots], sums_[2][2];
};

template <class T, int kHeads>
__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    index_scores(const __grid_constant__ Params params, const __grid_constant__ TensorMap key_map) {
  Scorer<T, kHeads>(params, key_map).run();
}

}  // namespace

cudaError_t launch_scores(const Params& params, cudaStream_t stream) {
  TensorMap key_map;
  TORCHWELD_TRY(make_tensor_map(key_map, params.k, {params.keys, 1, params.head_dim}, {kTileKeys}));
  const Grid grid{int64_t{params.strip.size()} * params.plan.splits, kWarpgroupThreads, sizeof(SharedStorage)};
  return with_16_bit_type(params.dtype, [&]<class T>() {
    const int heads = params.plan.padded_heads;
    const auto kernel = heads == 16 ? index_scores<T, 16> : heads == 32 ? index_scores<T, 32> : index_scores<T, 64>;
    return launch(kernel, grid, stream, params, key_map);
  });
}

}  // namespace torchweld::index_topk
