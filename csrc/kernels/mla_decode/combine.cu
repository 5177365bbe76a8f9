// The combine step of split-KV decoding, which weights each split's result by its lse. It also asserts that the indices
// were valid.
//
// Tiling:  the same grid and partition as the decoding kernel, which a block works out while that kernel is still
//          running (PDL). Each of a request's n workers combines one n-th of its results, and so reads as much as it
//          wrote. A thread takes 8 columns from up to six splits, and several lanes divide any more than that.
// Memory:  registers only, apart from the block's range of work.
#include <cassert>

#include "kernels/common/device/vector.cuh"
#include "kernels/mla_decode/block.cuh"

namespace torchweld::mla_decode {
namespace {

constexpr int kThreads = 512, kInFlight = 6;
static_assert(kMaxWorkers <= kInFlight * kWarpSize);

// A thread takes `kSplits` of each vector.
template <class T, int kSplits>
__device__ __forceinline__ void combine_share(const Params& params, const Block& block, const Split& split) {
  struct Fetched {
    Vector<T> outs[kSplits];
    float lses[kSplits];
  };
  const int splits = split.workers.size(), split_bits = kSplits < kInFlight ? 0 : 32 - __clz((splits - 1) / kSplits);
  const int vector_lanes = kWarpSize >> split_bits, vector_lane = lane_index() & (vector_lanes - 1),
            split_lane = lane_index() >> (5 - split_bits);
  const int in_row = params.value_dim / 8, in_split = params.rows() * in_row, first_vector = block.first_row() * in_row;
  const int count = min(params.plan.tile_rows * in_row, in_split - first_vector), share = ceil_div(count, splits);
  const int begin = first_vector + (block.worker() - split.workers.begin) * share,
            end = min(begin + share, first_vector + count);

  const auto fetch = [&](int first) {
    const int vector = min(first + vector_lane, end - 1), row = params.plan.by_row_vectors.quotient(vector);
    Fetched fetched{};
    pdl_wait();
#pragma unroll
    for (int i = 0; i < kSplits; ++i) {
      const int index = (i << split_bits) + split_lane, slot = Split::slot(split.workers.begin + index, index == 0);
      const auto* outs = static_cast<const uint4*>(params.plan.partial_out);
      fetched.lses[i] = index < splits ? params.plan.partial_lse[slot * params.rows() + row] : -kInfinity;
      fetched.outs[i].bits = index < splits ? outs[slot * in_split + vector] : uint4{};
    }
    return fetched;
  };
  const auto combine_vector = [&](int first, const Fetched& fetched) {
    float top = -kInfinity, total = 0;
#pragma unroll
    for (const float lse : fetched.lses) top = fmaxf(top, lse);
#pragma unroll 1
    for (int distance = vector_lanes; distance < kWarpSize; distance *= 2) top = fmaxf(top, shuffle_xor(top, distance));
    Floats<8> sums{};
#pragma unroll
    for (int i = 0; i < kSplits; ++i) {
      const float weight = fetched.lses[i] == -kInfinity ? 0.f : fast_exp2(fetched.lses[i] - top);
      const Floats<8> out = fetched.outs[i].unpack();
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, out[j], sums[j]);
    }
#pragma unroll 1
    for (int distance = vector_lanes; distance < kWarpSize; distance *= 2) {
      total += shuffle_xor(total, distance);
#pragma unroll
      for (float& sum : sums.values) sum += shuffle_xor(sum, distance);
    }

    const int vector = first + vector_lane, row = params.plan.by_row_vectors.quotient(vector);
    if (split_lane > 0 || vector >= end) return;
#pragma unroll
    for (float& sum : sums.values) sum *= total == 0 ? 0.f : fast_reciprocal(total);
    Vector<T>::pack(sums).store(static_cast<T*>(params.out) + 8 * (int64_t{split.request} * in_split + vector));
    if (vector == row * in_row) params.lse[params.lse_index(split.request, row)] = (top + fast_log2(total)) * kLn2;
  };
  constexpr int kVectors = kSplits == 2 ? 4 : 1;  // Half of a block's tile of results is then in flight at once.
  const int step = kThreads >> split_bits;
#pragma unroll 1
  for (int first = begin + threadIdx.x / kWarpSize * vector_lanes; first < end; first += kVectors * step) {
    Fetched fetched[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) fetched[i] = fetch(first + i * step);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) combine_vector(first + i * step, fetched[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) combine(const __grid_constant__ Params params) {
  __shared__ WorkRange range;
  // The tail's blocks come first, since they have the most to combine, and start early on the SMs that the tail leaves.
  const Block block(params, range, gridDim.x - 1 - blockIdx.x);
  if (threadIdx.x < kWarpSize) {
    const bool are_good = block.find_range();
    assert((are_good || blockIdx.x + threadIdx.x > 0) &&
           "cache_seqlens must be between 0 and the tokens of a table row");
  }
  __syncthreads();
  block.for_each_split([&](const Split& split) {
    if (split.workers.size() == 2) combine_share<T, 2>(params, block, split);
    if (split.workers.size() > 2) combine_share<T, kInFlight>(params, block, split);
  });
  if (threadIdx.x < kThreads - 1) return;  // the last is the least busy
  pdl_wait();
  assert(!block.met_bad_page() && "block_table must name pages of kv_cache");
}

}  // namespace

cudaError_t launch_combine(const Params& params, cudaStream_t stream) {
  const Grid grid{.blocks = params.plan.blocks(), .threads = kThreads, .uses_pdl = true};
  return with_16_bit_type(params.dtype, [&]<class T>() { return launch(combine<T>, grid, stream, params); });
}

}  // namespace torchweld::mla_decode
