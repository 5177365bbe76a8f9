// The exact top-k of each row of scores, by radix select, listed in ascending order of the keys.
//
// A key's rank is its score followed by the complement of its index. No two are equal, and ties go to the lower index.
//
// Tiling:  a block takes one query. A histogram of the ranks' first 12 bits finds the bin that holds the k-th best. A
//          second pass over the row marks the keys above that bin in a bitmap, and collects those within it, on which
//          the search goes on. While the bin is too full to collect, further digits are counted on the row itself.
// Memory:  16 KB of bins, 24 KB of collected ranks, and a bit for each key.
#include <cassert>

#include "kernels/common/device/bitmap.cuh"
#include "kernels/common/device/pack.cuh"
#include "kernels/common/mma/tile.cuh"
#include "kernels/index_topk/sm90/candidates.cuh"

namespace torchweld::index_topk {
namespace {

constexpr int kThreads = 512, kDigitBits = 12, kBins = 1 << kDigitBits, kCapacity = 3072;
constexpr int kColumnShift = 32 - std::countr_zero<unsigned>(kMaxKeys);

// A thread reads as many scores at a time as fill a byte of the bitmap.
using Scores = Pack<uint32_t, 8>;

struct SharedStorage {
  alignas(16) int bins[kBins];
  uint64_t ranks[kCapacity];
  int collected, found_digit, found_count, found_wanted;

  __device__ __forceinline__ uint32_t* bitmap() { return reinterpret_cast<uint32_t*>(this + 1); }
};

__device__ __forceinline__ uint64_t rank_of(uint32_t score, uint32_t column) {
  return uint64_t{score} << 32 | ~column << kColumnShift;
}

__device__ __forceinline__ uint32_t column_in(uint64_t rank) { return ~static_cast<uint32_t>(rank) >> kColumnShift; }

class Selector {
 public:
  // Columns count from the start of `row`.
  __device__ __forceinline__ Selector(const uint32_t* row, Range candidates, int topk)
      : smem_(dynamic_smem<SharedStorage>()),
        row_(row),
        candidates_(candidates),
        words_(ceil_div(candidates.end, 32)),
        wanted_(topk) {}

  __device__ __forceinline__ void select(int first_key, int* list) {
    if (threadIdx.x == 0) smem_.collected = 0;
    narrow([&] {
      for_each_scores<false>([&](int, const Scores& scores) {
#pragma unroll
        for (const uint32_t score : scores.elements) atomicAdd(&smem_.bins[score >> (32 - kDigitBits)], 1);
      });
    });
    while (count_ > kCapacity) {
      narrow([&] {
        for_each_scores<false>([&](int column, const Scores& scores) {
#pragma unroll
          for (int index = 0; index < 8; ++index) count_if_in_bin(rank_of(scores.elements[index], column + index));
        });
      });
    }
    mark_and_collect();
    const int collected = count_;
    while (count_ > wanted_) {
      narrow([&] {
        for (int index = threadIdx.x; index < collected; index += kThreads) count_if_in_bin(smem_.ranks[index]);
      });
    }
    for (int index = threadIdx.x; index < collected; index += kThreads) {
      const uint64_t rank = smem_.ranks[index];
      if (rank >= lowest_) atomicOr(&smem_.bitmap()[column_in(rank) / 32], 1u << column_in(rank) % 32);
    }
    __syncthreads();
    list_set_bits<kThreads>(smem_.bitmap(), words_, first_key, list, smem_.bins);
  }

 private:
  // Columns that are no candidates read as 0, which is below every score.
  template <bool kBackwards, class Visit>
  __device__ __forceinline__ void for_each_scores(const Visit& visit) const {
    const auto column_at = [&](int index) { return kBackwards ? 32 * words_ - 8 - 8 * index : 8 * index; };
    stream<2>(
        threadIdx.x, 4 * words_, kThreads, [&](int index) { return Scores::load(row_ + column_at(index)); },
        [&](int index, Scores scores) {
          const int column = column_at(index);
          if (!candidates_.covers(column, 8)) {
#pragma unroll
            for (int place = 0; place < 8; ++place) {
              if (!candidates_.contains(column + place)) scores.elements[place] = 0;
            }
          }
          visit(column, scores);
        });
  }

  __device__ __forceinline__ void count_if_in_bin(uint64_t rank) const {
    const uint64_t digit = (rank - lowest_) >> shift_;
    if (digit < kBins) atomicAdd(&smem_.bins[digit], 1);
  }

  // Fixes the next digit of the k-th best rank. `count_digits` fills the histogram.
  template <class CountDigits>
  __device__ __forceinline__ void narrow(const CountDigits& count_digits) {
    using Bins = Pack<int, kBins / kThreads>;
    const int first_bin = (kThreads - 1 - threadIdx.x) * (kBins / kThreads);
    shift_ -= kDigitBits;
    Bins{}.store(smem_.bins + first_bin);
    __syncthreads();
    count_digits();
    __syncthreads();
    int own = 0, total = 0;
#pragma unroll
    for (const int count : Bins::load(smem_.bins + first_bin).elements) own += count;
    int wanted = wanted_ - block_exclusive_sum<kThreads>(own, total);
    if (wanted > 0 && wanted <= own) {
      int digit = first_bin + kBins / kThreads - 1;
      while (smem_.bins[digit] < wanted) wanted -= smem_.bins[digit--];
      smem_.found_digit = digit, smem_.found_count = smem_.bins[digit], smem_.found_wanted = wanted;
    }
    __syncthreads();
    lowest_ += static_cast<uint64_t>(smem_.found_digit) << shift_;
    count_ = smem_.found_count, wanted_ = smem_.found_wanted;
  }

  // It goes backwards, since the row's end is the likeliest part to be still in L2.
  __device__ __forceinline__ void mark_and_collect() const {
    const uint64_t highest = lowest_ + (uint64_t{1} << shift_) - 1;
    const uint32_t lowest_score = lowest_ >> 32, highest_score = highest >> 32;
    for_each_scores<true>([&](int column, const Scores& scores) {
      uint32_t above = 0, reaching = 0;
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        if (scores.elements[index] > highest_score) above |= 1 << index;
        if (scores.elements[index] >= lowest_score) reaching |= 1 << index;
      }
      for (uint32_t unsure = reaching ^ above; unsure != 0; unsure &= unsure - 1) {
        const int index = __ffs(unsure) - 1;
        const uint64_t rank = rank_of(row_[column + index], column + index);
        if (rank > highest) {
          above |= 1 << index;
        } else if (rank >= lowest_) {
          smem_.ranks[atomicAdd(&smem_.collected, 1)] = rank;
        }
      }
      reinterpret_cast<uint8_t*>(smem_.bitmap())[column / 8] = above;
    });
    __syncthreads();
  }

  SharedStorage& smem_;
  const uint32_t* const row_;
  const Range candidates_;
  const int words_;
  // The bin is the 2^shift_ ranks from lowest_. It holds count_ keys, of which the best wanted_ are to be kept.
  uint64_t lowest_ = 0;
  int shift_ = 64, count_ = 0, wanted_;
};

__global__ void __launch_bounds__(kThreads, 3) select_topk(const __grid_constant__ Params params) {
  const Plan& plan = params.plan;
  const int tile = params.strip.begin + blockIdx.x / plan.tile_queries;
  const int token = tile % plan.entry_tiles * plan.tile_queries + blockIdx.x % plan.tile_queries;
  if (token >= params.tokens) return;
  const Range keys = candidates_of(params, token);
  int* list = params.indices + (int64_t{tile / plan.entry_tiles} * params.tokens + token) * params.topk;
  if (keys.size() <= params.topk) {
    __syncthreads();  // all have read the first candidate from the list
    for (int slot = threadIdx.x; slot < params.topk; slot += kThreads)
      list[slot] = slot < keys.size() ? keys.begin + slot : -1;
    return;
  }
  const int first_key = keys.begin / 32 * 32;
  const uint32_t* row = params.scores + int64_t{blockIdx.x} * plan.row_stride + first_key;
  Selector(row, {keys.begin - first_key, keys.end - first_key}, params.topk).select(first_key, list);
}

// A thread checks one bound, and finds one token's document.
__global__ void find_first_keys(const __grid_constant__ Params params) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const auto bound = [&](int document) { return load(params.cu_seqlens, document); };
  if (index <= params.documents) {
    assert((index == 0 ? bound(0) == 0 : bound(index) >= bound(index - 1)) && bound(index) <= params.tokens &&
           "cu_seqlens must rise from 0 to at most the number of tokens");
    assert(bound(index) % params.ratio == 0 && "each length in cu_seqlens must be a multiple of ratio");
  }
  if (index >= params.tokens) return;
  const int document = first_where({1, params.documents + 1}, [&](int later) { return bound(later) > index; }) - 1;
  first_key_of(params, index) = document == params.documents ? params.keys : bound(document) / params.ratio;
}

}  // namespace

cudaError_t launch_first_keys(const Params& params, cudaStream_t stream) {
  const int count = std::max(params.tokens, params.documents + 1);
  return launch(find_first_keys, {ceil_div(count, kThreads), kThreads}, stream, params);
}

cudaError_t launch_select(const Params& params, cudaStream_t stream) {
  const int smem_bytes = sizeof(SharedStorage) + params.plan.row_stride / 8;
  const Grid grid{int64_t{params.strip.size()} * params.plan.tile_queries, kThreads, smem_bytes};
  return launch(select_topk, grid, stream, params);
}

}  // namespace torchweld::index_topk
