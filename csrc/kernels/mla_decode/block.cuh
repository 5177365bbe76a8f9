// What a block of either backend does apart from its GEMMs: finding its range of work, addressing its rows, and the
// softmax.
#pragma once

#include "kernels/common/host/launch.cuh"
#include "kernels/common/mma/online_softmax.cuh"
#include "kernels/mla_decode/params.h"

namespace torchweld::mla_decode {

// Bad indices are skipped. combine.cu asserts, since a call would cost these kernels their registers.
class Block {
 public:
  // `range` is in shared memory.
  __device__ __forceinline__ Block(const Params& params, WorkRange& range, uint32_t index = blockIdx.x)
      : params_(params), range_(range), index_(index) {}

  // For one warp, before a barrier of the whole block. Tells whether all lengths are good.
  __device__ __forceinline__ bool find_range() const {
    int tiles = 0, max_tiles = 0;
    bool is_bad = false;
#pragma unroll 4
    for (int request = lane_index(); request < params_.batch; request += kWarpSize) {
      const int length = length_of(request);
      is_bad |= length != load(params_.cache_seqlens, request);
      tiles += tiles_of(length);
      max_tiles = max(max_tiles, tiles_of(length));
    }
    const Partition partition =
        Partition::of(params_.batch, __reduce_add_sync(kFullWarpMask, tiles),
                      __reduce_max_sync(kFullWarpMask, max_tiles), params_.plan.workers, params_.plan.split_cost);

    const Range positions = partition.range_of(worker());
    int request = 0, position = 0;
    for (int passed = kWarpSize; passed == kWarpSize; request += passed) {
      const bool exists = request + lane_index() < params_.batch;
      const int cost = exists ? partition.cost(length_of(request + lane_index())) : 0;
      const bool is_before = position + warp_inclusive_sum(cost) <= positions.begin && exists;
      passed = __popc(__ballot_sync(kFullWarpMask, is_before));
      position += __reduce_add_sync(kFullWarpMask, is_before ? cost : 0);
    }
    if (lane_index() == 0) range_ = {partition, positions, request, position};
    return !__any_sync(kFullWarpMask, is_bad);
  }

  // For all threads of a decoding kernel, before a barrier. It keeps the first two warps busy.
  __device__ __forceinline__ void begin() const {
    pdl_launch_dependents();
    if (threadIdx.x / kWarpSize == 1) prefetch_table();
    if (threadIdx.x >= kWarpSize) return;
    find_range();
    if (lane_index() == 0 && first_row() == 0) met_bad_page() = false;
  }

  __device__ __forceinline__ bool& met_bad_page() const { return params_.plan.met_bad_page[worker()]; }

  template <class Visit>
  __device__ __forceinline__ void for_each_split(const Visit& visit) const {
    range_.for_each_split(params_.batch, [&](int request) { return length_of(request); }, visit);
  }

  __device__ __forceinline__ int worker() const { return index_ / params_.plan.row_tiles; }
  __device__ __forceinline__ int first_row() const { return index_ % params_.plan.row_tiles * params_.plan.tile_rows; }

  // A table entry as two words. Nothing waits for them until `page_in` is called.
  __device__ __forceinline__ uint2 entry_for(const Split& split, int token) const {
    const AnyIndices& table = params_.block_table;
    const int64_t index = int64_t{split.request} * params_.table_pages + params_.plan.by_page_size.quotient(token);
    const uint32_t* words = static_cast<const uint32_t*>(table.data) + (index << table.is_int64);
    const bool exists = token < split.length;
    return {exists ? __ldg(words) : 0, exists && table.is_int64 ? __ldg(words + 1) : 0};
  }

  // Gives -1 for a bad entry.
  __device__ __forceinline__ int page_in(const uint2& entry) const {
    if (is_page(entry)) return entry.x;
    if (first_row() == 0) met_bad_page() = true;
    return -1;
  }

  // These give null for a row that does not exist. `row` counts within the block.
  __device__ __forceinline__ const uint4* cached_row(const Split& split, int token, const uint2& entry) const {
    const bool exists = token < split.length;
    if (exists && !is_page(entry)) [[unlikely]]
      page_in(entry);
    const HeadTensor& cache = params_.cache;
    const uint64_t offset = uint64_t{entry.x} * cache.batch_stride +
                            uint64_t{static_cast<uint32_t>(params_.place_in_page(token))} * cache.token_stride;
    const uint4* row = opaque(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(cache.data) + offset));
    return exists && is_page(entry) ? row : nullptr;
  }

  __device__ __forceinline__ const uint4* query_row(const Split& split, int row) const {
    row += first_row();
    return row < params_.rows() ? vector_at(params_.q, split.request, row, 0) : nullptr;
  }

  // The end of the keys that a row sees.
  __device__ __forceinline__ int visible_end(const Split& split, int row) const {
    return split.length - (params_.causal ? max(params_.queries - 1 - (first_row() + row) / params_.heads, 0) : 0);
  }

  // For one thread of the row.
  __device__ __forceinline__ void write_lse(const Split& split, int row, float log2_lse) const {
    row += first_row();
    if (row >= params_.rows()) return;
    if (split.is_whole()) {
      params_.lse[params_.lse_index(split.request, row)] = log2_lse * kLn2;
    } else {
      params_.plan.partial_lse[int64_t{slot(split)} * params_.rows() + row] = log2_lse;
    }
  }

  // For a whole warp, which holds the block's rows from `warp_row` and the columns from `first`.
  template <class T, int kColumns>
  __device__ __forceinline__ void write_out(const Split& split, int warp_row, int first,
                                            const Accumulator<kColumns>& out, const float (&factors)[2]) const {
    if (first_row() + warp_row >= params_.rows()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + warp_row + row_in_warp(half);
      const int64_t index = int64_t{split.is_whole() ? split.request : slot(split)} * params_.rows() + row;
      T* to = static_cast<T*>(split.is_whole() ? params_.out : params_.plan.partial_out) + index * params_.value_dim +
              first;
      const int columns = row < params_.rows() ? params_.value_dim - first : 0;
      write_row<T>(out, half, factors[half], [&](int column, const uint4& bits) {
        if (column < columns) __stwb(reinterpret_cast<uint4*>(to + column), bits);
      });
    }
  }

 private:
  // For one warp. Which entries the block needs is not known until the lengths arrive, but together the blocks can
  // bring the start of the table to L2 meanwhile.
  __device__ __forceinline__ void prefetch_table() const {
    const int64_t bytes = int64_t{params_.batch} * params_.table_pages << (2 + params_.block_table.is_int64);
    const int64_t offset = (lane_index() * gridDim.x + blockIdx.x) * 128;
    prefetch_to_l2(static_cast<const char*>(params_.block_table.data) + (offset < bytes ? offset : 0));
  }

  __device__ __forceinline__ bool is_page(const uint2& entry) const { return entry.x < params_.pages && entry.y == 0; }

  __device__ __forceinline__ int length_of(int request) const {
    const int64_t length = load(params_.cache_seqlens, request);
    return length >= 0 && length <= params_.table_pages * params_.page_size ? length : 0;
  }

  __device__ __forceinline__ int slot(const Split& split) const {
    return Split::slot(worker(), split.tiles.begin == 0);
  }

  const Params& params_;
  WorkRange& range_;
  uint32_t index_;
};

// The softmax of a thread's two rows, or of its first, over a KV split.
template <int kHalves = 2>
class SplitSoftmax {
 public:
  // Turns the scores of the keys from `first_key` into probabilities. The caller must multiply its output by `rescale`.
  template <int kStageKeys>
  __device__ __forceinline__ void update(const Params& params, const Block& block, const Split& split, int warp_row,
                                         int first_key, Accumulator<kStageKeys>& scores, float (&rescale)[kHalves]) {
    const auto visible = [&](int half) { return block.visible_end(split, warp_row + row_in_warp(half)) - first_key; };
    const bool is_masked = first_key + kStageKeys > split.length - params.queries + 1;
    softmax_.update(scores, params.scale * kLog2e, is_masked, visible, rescale);
  }

  // Gives the factors that normalise the output.
  __device__ __forceinline__ void finalize(const Block& block, const Split& split, int warp_row, bool writes_lse,
                                           float (&factors)[kHalves]) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      factors[half] = softmax_.finalize(half, [&](float log2_lse) {
        if (writes_lse && lane_index() % kQuad == 0) block.write_lse(split, warp_row + row_in_warp(half), log2_lse);
      });
    }
  }

 private:
  LazyOnlineSoftmax<kHalves> softmax_;
};

// Eight adjacent threads start copying one row of a tile, from the features of `source` that start at `first_feature`.
// A null `source` gives zeros.
template <class AnyTile>
__device__ __forceinline__ void copy_row(const Params& params, AnyTile& tile, int row, const uint4* source,
                                         int first_feature = 0) {
  const int column = threadIdx.x % 8 * 8, feature = first_feature + column;
  const uint32_t to = tile.address() + AnyTile::offset(row, column);
  const uint4* from = (source ? source : static_cast<const uint4*>(params.q.data)) + feature / 8;
  const int features = source ? params.key_dim - feature : 0;
#pragma unroll
  for (int atom = 0; atom < AnyTile::kAtoms; ++atom)
    cp_async(to + atom * AnyTile::kAtomBytes, from + 8 * atom, 64 * atom < features);
}

// Calls `launcher.operator()<T, kHeadDimV>()`. Keys have 64 more features.
template <class Launcher>
cudaError_t with_variant(const Params& params, const Launcher& launcher) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return params.is_narrow() ? launcher.template operator()<T, 256>() : launcher.template operator()<T, 512>();
  });
}

}  // namespace torchweld::mla_decode
