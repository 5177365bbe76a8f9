// The float32 sums of the gradient of kv: adding a strip's terms in a fixed order, and rounding the result.
#include <algorithm>

#include "kernels/common/device/pack.cuh"
#include "kernels/common/device/reduce.cuh"
#include "kernels/common/host/launch.cuh"
#include "kernels/sparse_attention/params.h"

namespace torchweld::sparse_attention {
namespace {

constexpr int kThreads = 160;
static_assert(4 * kThreads >= kValueDim + 64);

// Each thread of a block offers a key. `holders` of them offer the lowest, and `rank` of those come before this thread.
struct LowestKey {
  int key, holders, rank;
};

// The whole block must call.
__device__ __forceinline__ LowestKey lowest_key(int offered) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ int2 of_warps[kWarps];
  const int warp = threadIdx.x / kWarpSize, in_warp = __reduce_min_sync(kFullWarpMask, offered);
  const uint32_t lanes = __ballot_sync(kFullWarpMask, offered == in_warp);
  __syncthreads();
  if (lane_index() == 0) of_warps[warp] = {in_warp, __popc(lanes)};
  __syncthreads();
  LowestKey lowest{in_warp, 0, __popc(lanes & ((1u << lane_index()) - 1))};
  for (const int2& other : of_warps) lowest.key = min(lowest.key, other.x);
  for (int other = 0; other < kWarps; ++other) {
    const int holders = of_warps[other].x == lowest.key ? of_warps[other].y : 0;
    lowest.holders += holders;
    lowest.rank += other < warp ? holders : 0;
  }
  return lowest;
}

// A block takes `block_keys` adjacent keys, and merges the work tiles' sorted lists over them, a list for each thread.
// So it spends no time on a key that no tile lists. Each thread adds four features of a key's terms, in the tiles'
// order.
__global__ void __launch_bounds__(kThreads)
    add_terms(const __grid_constant__ GatherBackwardParams params, int block_keys) {
  using Quarter = Vector<float>;
  __shared__ int term_rows[kThreads];
  const KeyLists& lists = params.lists;
  const int entry_tiles = params.queries * params.head_tiles(), entry_blocks = ceil_div(params.keys, block_keys);
  const int batch = params.strip.begin / entry_tiles + blockIdx.x / entry_blocks;
  const int first_key = blockIdx.x % entry_blocks * block_keys;
  const int end_key = first_key + min(block_keys, params.keys - first_key);
  const int begin = max(params.strip.begin, batch * entry_tiles),
            end = min(params.strip.end, (batch + 1) * entry_tiles);
  for (int first = begin; first < end; first += kThreads) {
    const int tile = first + threadIdx.x, query = min(tile, end - 1) / params.head_tiles();
    const int* list = lists.rows + int64_t{query} * lists.stride;
    const int count = tile < end ? lists.counts[query] : 0;
    int slot = first_where({0, count}, [&](int index) { return list[index] >= first_key; });
    for (int next_key = first_key; next_key < end_key;) {
      const int own_key = slot < count ? list[slot] : end_key;
      const LowestKey lowest = lowest_key(own_key);
      if (lowest.key >= end_key) break;
      if (own_key == lowest.key) term_rows[lowest.rank] = (tile - params.strip.begin) * lists.stride + slot++;
      __syncthreads();
      if (const int feature = 4 * threadIdx.x; feature < params.head_dim) {
        float* total = params.sums + (int64_t{batch} * params.keys + lowest.key) * params.head_dim + feature;
        Floats<4> sum = Quarter::load(total).unpack();
        stream<8>(
            0, lowest.holders, 1,
            [&](int index) {
              return Quarter::load(params.terms + int64_t{term_rows[index]} * params.head_dim + feature);
            },
            [&](int, const Quarter& term) {
              for (int index = 0; index < 4; ++index) sum[index] += term.unpack()[index];
            });
        Quarter::pack(sum).store(total);
      }
      next_key = lowest.key + 1;
    }
  }
}

// A thread takes 16 features, and puts them back in their order.
template <class T>
__global__ void __launch_bounds__(kThreads) round_sums(const float* sums, T* rounded, int64_t count) {
  const int64_t first = 16 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (first >= count) return;
  const auto permuted = Pack<float, 16>::load(sums + first);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Floats<8> values;
#pragma unroll
    for (int index = 0; index < 8; ++index) values[index] = permuted.elements[index / 2 * 4 + 2 * half + index % 2];
    Vector<T>::pack(values).store(rounded + first + 8 * half);
  }
}

}  // namespace

cudaError_t launch_add_terms(const GatherBackwardParams& params, cudaStream_t stream) {
  const int entry_tiles = params.queries * params.head_tiles();
  const int64_t entries = (params.strip.end - 1) / entry_tiles - params.strip.begin / entry_tiles + 1;
  // Every block searches every list of the strip, so their number must not grow with the keys. On an H200, a quarter
  // as many blocks were slower, and four times as many were 2 to 11% slower.
  constexpr int kMaxEntryBlocks = 4096;
  const int block_keys = std::max(1, ceil_div(params.keys, kMaxEntryBlocks));
  return launch(add_terms, {entries * ceil_div(params.keys, block_keys), kThreads}, stream, params, block_keys);
}

cudaError_t launch_round_sums(const GatherBackwardParams& params, cudaStream_t stream) {
  const int64_t count = int64_t{params.batch} * params.keys * params.head_dim;
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return launch(round_sums<T>, {ceil_div(count, 16 * kThreads), kThreads}, stream, params.sums,
                  static_cast<T*>(params.grad_kv), count);
  });
}

}  // namespace torchweld::sparse_attention
