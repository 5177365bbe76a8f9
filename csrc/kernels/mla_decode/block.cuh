// What a block of either backend does apart from its products: finding its run, its rows in memory, and the softmax.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/mla_decode/params.h"

namespace torchweld::mla_decode {

// Bad indices are skipped and reported. merge.cu asserts, since a call would cost these kernels their registers.
class Block {
 public:
  // `run` is in shared memory.
  __device__ __forceinline__ Block(const Params& params, Run& run) : params_(params), run_(run) {}

  // For one warp, before a barrier of the whole block.
  __device__ __forceinline__ void find_run() const {
    int tiles = 0, most_tiles = 0;
    bool is_bad = false;
#pragma unroll 4
    for (int request = lane_index(); request < params_.batch; request += kWarpSize) {
      const int length = length_of(request);
      is_bad |= length != load(params_.cache_seqlens, request);
      tiles += tiles_of(length);
      most_tiles = max(most_tiles, tiles_of(length));
    }
    const Line line = Line::of(params_.batch, __reduce_add_sync(kWholeWarp, tiles),
                               __reduce_max_sync(kWholeWarp, most_tiles), params_.plan.workers);

    const int begin = worker() * line.share;
    int request = 0, position = 0;
    for (int passed = kWarpSize; passed == kWarpSize; request += passed) {
      const bool exists = request + lane_index() < params_.batch;
      const int cost = exists ? line.cost(length_of(request + lane_index())) : 0;
      const bool is_before = position + running_sum(cost) <= begin && exists;
      passed = __popc(__ballot_sync(kWholeWarp, is_before));
      position += __reduce_add_sync(kWholeWarp, is_before ? cost : 0);
    }
    is_bad = __any_sync(kWholeWarp, is_bad);
    if (lane_index() != 0) return;
    run_ = {line, worker(), request, position};
    if (first_row() == 0) report() = {-1, 0, is_bad, false};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_piece(const Visit& visit) const {
    run_.for_each_piece(params_.batch, [&](int request) { return length_of(request); }, visit);
  }

  __device__ __forceinline__ int worker() const { return blockIdx.x / params_.plan.row_tiles; }
  __device__ __forceinline__ int first_row() const {
    return blockIdx.x % params_.plan.row_tiles * params_.plan.tile_rows;
  }

  // A table entry as two words. Nothing waits for them until `page_in` is called.
  __device__ __forceinline__ uint2 entry_for(const Piece& piece, int token) const {
    const AnyIndices& table = params_.block_table;
    const int64_t index = int64_t{piece.request} * params_.table_pages + token / params_.page_size;
    const uint32_t* words = static_cast<const uint32_t*>(table.data) + (index << table.is_int64);
    const bool exists = token < piece.length;
    return {exists ? __ldg(words) : 0, exists && table.is_int64 ? __ldg(words + 1) : 0};
  }

  // Gives -1 for a bad entry.
  __device__ __forceinline__ int page_in(const uint2& entry) const {
    if (entry.x < params_.pages && entry.y == 0) return entry.x;
    if (first_row() == 0) report().met_bad_page = true;
    return -1;
  }

  // These give null for a row that does not exist. `row` counts within the block.
  __device__ __forceinline__ const uint4* cached_row(const Piece& piece, int token, const uint2& entry) const {
    const int page = token < piece.length ? page_in(entry) : -1;
    return page < 0 ? nullptr : piece_at(params_.cache, page, token % params_.page_size, 0);
  }

  __device__ __forceinline__ const uint4* query_row(const Piece& piece, int row) const {
    row += first_row();
    return row < params_.rows() ? piece_at(params_.q, piece.request, row / params_.heads, row % params_.heads)
                                : nullptr;
  }

  // The end of the keys that a row sees.
  __device__ __forceinline__ int visible_end(const Piece& piece, int row) const {
    return piece.length - (params_.causal ? max(params_.queries - 1 - (first_row() + row) / params_.heads, 0) : 0);
  }

  // For one thread of the row.
  __device__ __forceinline__ void write_lse(const Piece& piece, int row, float log2_lse) const {
    row += first_row();
    if (row >= params_.rows()) return;
    if (piece.is_whole()) {
      params_.lse[params_.lse_index(piece.request, row)] = log2_lse * kLn2;
      return;
    }
    params_.plan.partial_lse[int64_t{slot(piece)} * params_.rows() + row] = log2_lse;
    if (row == 0 && piece.tiles.begin == 0) {
      report().split_request = piece.request;
      report().last_worker = piece.last_worker;
    }
  }

  // For a whole warp, which holds the block's rows from `warp_row` and the columns from `first`.
  template <class T, int kColumns>
  __device__ __forceinline__ void write_out(const Piece& piece, int warp_row, int first,
                                            const Accumulator<kColumns>& out, const float (&factors)[2]) const {
    if (first_row() + warp_row >= params_.rows()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + warp_row + row_in_warp(half);
      const int64_t index = int64_t{piece.is_whole() ? piece.request : slot(piece)} * params_.rows() + row;
      T* to = static_cast<T*>(piece.is_whole() ? params_.out : params_.plan.partial_out) + index * params_.value_dim +
              first;
      const int columns = row < params_.rows() ? params_.value_dim - first : 0;
      write_row<T>(out, half, factors[half], [&](int column, const uint4& bits) {
        if (column < columns) __stwb(reinterpret_cast<uint4*>(to + column), bits);
      });
    }
  }

 private:
  __device__ __forceinline__ int length_of(int request) const {
    const int64_t length = load(params_.cache_seqlens, request);
    return length >= 0 && length <= params_.table_pages * params_.page_size ? length : 0;
  }

  __device__ __forceinline__ int slot(const Piece& piece) const {
    return Piece::slot(worker(), piece.tiles.begin == 0);
  }
  __device__ __forceinline__ Report& report() const { return params_.plan.reports[worker()]; }

  const Params& params_;
  Run& run_;
};

// The softmax of a thread's two rows, in powers of 2. Its origin moves only when a score passes it by far, so that the
// sums of values seldom need rescaling.
struct Softmax {
  float origin[2] = {-kInfinity, -kInfinity}, sum[2] = {};

  // Turns the scores of the keys from `first_key` into weights. `rescale` brings earlier sums to their unit.
  template <int kKeys>
  __device__ __forceinline__ void absorb(const Params& params, const Block& block, const Piece& piece, int warp_row,
                                         int first_key, Accumulator<kKeys>& scores, float (&rescale)[2]) {
    constexpr float kSlack = 6;
    float unit = params.scale * kLog2e;
    if (first_key + kKeys > piece.length - params.queries + 1 || !(unit > 0)) {
      const int ends[] = {block.visible_end(piece, warp_row + row_in_warp(0)) - first_key - first_column(),
                          block.visible_end(piece, warp_row + row_in_warp(1)) - first_key - first_column()};
      scores.for_each([&](float& score, int half, int slot) {
        score = column_distance(slot) < ends[half] ? score * unit : -kInfinity;
      });
      unit = 1;
    }
    float tops[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float pair[] = {scores(half, 0), scores(half, 1)};
#pragma unroll
      for (int slot = 2; slot < scores.kSlots; ++slot) pair[slot % 2] = fmaxf(pair[slot % 2], scores(half, slot));
      tops[half] = fmaxf(pair[0], pair[1]) * unit;
      rescale[half] = 1;
    }
    if (__any_sync(kWholeWarp, tops[0] > origin[0] + kSlack || tops[1] > origin[1] + kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(reduce_lanes(tops[half], kQuad, Max{}), origin[half]);
        rescale[half] = top == origin[half] ? 1.f : fast_exp2(origin[half] - top);
        origin[half] = top;
        sum[half] *= rescale[half];
      }
    }
    const float finite[] = {origin[0] == -kInfinity ? 0.f : origin[0], origin[1] == -kInfinity ? 0.f : origin[1]};
    scores.for_each(
        [&](float& score, int half, int) { sum[half] += score = fast_exp2(fmaf(score, unit, -finite[half])); });
  }

  // Gives the factors that normalise the sums of values.
  __device__ __forceinline__ void finish(const Block& block, const Piece& piece, int warp_row, bool writes_lse,
                                         float (&factors)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = reduce_lanes(sum[half], kQuad);
      factors[half] = total == 0 ? 0.f : fast_reciprocal(total);
      if (writes_lse && lane_index() % kQuad == 0)
        block.write_lse(piece, warp_row + row_in_warp(half), origin[half] + __log2f(total));
    }
  }
};

template <class... Accumulators>
__device__ __forceinline__ void rescale_rows(const float (&factors)[2], Accumulators&... sums) {
  if (__all_sync(kWholeWarp, factors[0] == 1 && factors[1] == 1)) return;
  (sums.for_each([&](float& value, int half, int) { value *= factors[half]; }), ...);
}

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
  for (int slab = 0; slab < AnyTile::kSlabs; ++slab)
    copy_async(to + slab * AnyTile::kSlabBytes, from + 8 * slab, 64 * slab < features);
}

// Calls `launcher.operator()<T, kValueDim>()`. Keys have 64 more features.
template <class Launcher>
cudaError_t with_variant(const Params& params, const Launcher& launcher) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return params.is_narrow() ? launcher.template operator()<T, 256>() : launcher.template operator()<T, 512>();
  });
}

}  // namespace torchweld::mla_decode
