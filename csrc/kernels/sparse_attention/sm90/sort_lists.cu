// Checks each query's indices, and sorts them through a bitmap of the keys. For a long backward, it also looks up a
// sample of the previous query's indices there, to tell whether neighbouring queries share their keys.
//
// Tiling:  a block takes one query, and passes over its indices once for each window of 131072 keys.
// Memory:  16 KB for the window's bitmap, and 9 KB for the start of its list.
#include <cassert>

#include "kernels/common/device/bitmap.cuh"
#include "kernels/common/device/vector.cuh"
#include "kernels/common/host/launch.cuh"
#include "kernels/sparse_attention/params.h"

namespace torchweld::sparse_attention {
namespace {

constexpr int kThreads = 256, kWindowKeys = 1 << 17, kStaged = 2304;
// A list is scattered if it holds fewer than one in this many of the indices sampled from the previous list.
constexpr int kScatteredRatio = 24;

template <class Index>
__global__ void __launch_bounds__(kThreads, 8) sort_lists(const __grid_constant__ GatherParams params) {
  __shared__ uint32_t bitmap[kWindowKeys / 32];
  __shared__ int staging[kStaged];
  const int64_t query = blockIdx.x;
  int* list = params.lists.rows + query * params.lists.stride;
  const Index* indices = static_cast<const Index*>(params.indices.data) + query * params.slots;
  const int sampled_slot = int64_t{params.slots} * threadIdx.x / kThreads;
  const bool samples_previous = params.lists.are_scattered && query > 0 && params.slots > 0;
  const int sample = samples_previous ? indices[sampled_slot - params.slots] : -1;
  int count = 0, first = 0;
  bool are_rows = true, are_distinct = true, holds_sample = false;
  do {
    const int window = min(params.keys - first, kWindowKeys), words = ceil_div(window, 32);
    for (int word = threadIdx.x; word < words; word += kThreads) bitmap[word] = 0;
    __syncthreads();
    stream<32 / sizeof(Index)>(
        threadIdx.x, params.slots, kThreads, [&](int slot) { return __ldcs(indices + slot); },
        [&](int, Index index) {
          are_rows &= index >= -1 && index < params.keys;
          const uint32_t place = static_cast<uint32_t>(index) - first, bit = 1u << place % 32;
          if (place < window) are_distinct &= (atomicOr(&bitmap[place / 32], bit) & bit) == 0;
        });
    __syncthreads();
    if (const uint32_t place = static_cast<uint32_t>(sample) - first; place < window)
      holds_sample = bitmap[place / 32] >> place % 32 & 1;
    count += list_set_bits<kThreads>(bitmap, words, first, list + count, staging);
    first += kWindowKeys;
  } while (first < params.keys);

  if (count + threadIdx.x < tiles_of(count) * kTileKeys) list[count + threadIdx.x] = -1;
  if (threadIdx.x == 0) params.lists.counts[query] = count;
  if (params.lists.are_scattered) {
    const int samples = __syncthreads_count(sample >= 0), held = __syncthreads_count(holds_sample);
    if (threadIdx.x == 0) params.lists.are_scattered[query] = held * kScatteredRatio < samples;
  }
  if (threadIdx.x == 0 && query == 0) *params.lists.schedule = {};
  assert(are_rows && "each of indices must be -1 or a row of kv");
  assert(are_distinct && "a query's indices must be distinct");
}

}  // namespace

cudaError_t launch_sort_lists(const GatherParams& params, cudaStream_t stream) {
  return launch(params.indices.is_int64 ? sort_lists<int64_t> : sort_lists<int32_t>,
                {params.batch * params.queries, kThreads}, stream, params);
}

}  // namespace torchweld::sparse_attention
