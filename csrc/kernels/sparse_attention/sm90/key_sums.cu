// The float32 sums of the gradient of kv: adding a strip's terms in a fixed order, and rounding the result.
#include <algorithm>

#include "kernels/common/device/pack.cuh"
#include "kernels/common/host/launch.cuh"
#include "kernels/sparse_attention/params.h"

namespace torchweld::sparse_attention {
namespace {

constexpr int kThreads = 160;
static_assert(4 * kThreads >= kValueDim + 64);

// Gives the slot in which a query lists `key`, or -1.
__device__ __forceinline__ int slot_of(const KeyLists& lists, int query, int key) {
  const int* list = lists.rows + int64_t{query} * lists.stride;
  const int count = lists.counts[query], slot = first_where({0, count}, [&](int index) { return list[index] >= key; });
  return slot < count && list[slot] == key ? slot : -1;
}

// A block takes one key. Each thread looks for it in one work tile's list, and then adds four features of all the
// terms.
__global__ void __launch_bounds__(kThreads) add_terms(const __grid_constant__ GatherBackwardParams params) {
  using Quarter = Vector<float>;
  __shared__ int slots[kThreads];
  const int entry_tiles = params.queries * params.head_tiles();
  const int batch = params.strip.begin / entry_tiles + blockIdx.x / params.keys, key = blockIdx.x % params.keys;
  const int begin = max(params.strip.begin, batch * entry_tiles),
            end = min(params.strip.end, (batch + 1) * entry_tiles);
  float* total = params.sums + (int64_t{batch} * params.keys + key) * params.head_dim + 4 * threadIdx.x;
  for (int first = begin; first < end; first += kThreads) {
    const int tile = first + threadIdx.x;
    const int slot = tile < end ? slot_of(params.lists, tile / params.head_tiles(), key) : -1;
    __syncthreads();
    slots[threadIdx.x] = slot;
    if (!__syncthreads_or(slot >= 0) || 4 * threadIdx.x >= params.head_dim) continue;
    Floats<4> sum = Quarter::load(total).unpack();
    stream<8>(
        0, min(kThreads, end - first), 1,
        [&](int index) {
          const int64_t row = int64_t{first + index - params.strip.begin} * params.lists.stride + slots[index];
          return slots[index] < 0 ? Quarter{} : Quarter::load(params.terms + row * params.head_dim + 4 * threadIdx.x);
        },
        [&](int, const Quarter& term) {
          for (int index = 0; index < 4; ++index) sum[index] += term.unpack()[index];
        });
    Quarter::pack(sum).store(total);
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
  return launch(add_terms, {entries * params.keys, kThreads}, stream, params);
}

cudaError_t launch_round_sums(const GatherBackwardParams& params, cudaStream_t stream) {
  const int64_t count = int64_t{params.batch} * params.keys * params.head_dim;
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return launch(round_sums<T>, {ceil_div(count, 16 * kThreads), kThreads}, stream, params.sums,
                  static_cast<T*>(params.grad_kv), count);
  });
}

}  // namespace torchweld::sparse_attention
