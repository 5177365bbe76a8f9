// A block turns a bitmap in shared memory into the ascending list of its set bits.
#pragma once

#include "kernels/common/device/block_scan.cuh"
#include "kernels/common/host/integer.h"

namespace torchweld {

// Writes `first` plus the number of each set bit to `list`, and gives their count. The list's start passes through
// `staging`, so that its stores coalesce.
template <int kThreads, int kStaged>
__device__ __forceinline__ int list_set_bits(const uint32_t* bitmap, int words, int first, int* list,
                                             int (&staging)[kStaged]) {
  const int share = ceil_div(words, kThreads), begin = threadIdx.x * share, end = min(begin + share, words);
  int count = 0, total = 0;
#pragma unroll 1
  for (int word = begin; word < end; ++word) count += __popc(bitmap[word]);
  int place = block_exclusive_sum<kThreads>(count, total);
#pragma unroll 1
  for (int word = begin; word < end; ++word) {
    for (uint32_t bits = bitmap[word]; bits != 0; bits &= bits - 1, ++place) {
      const int number = first + 32 * word + __ffs(bits) - 1;
      if (place < kStaged) {
        staging[place] = number;
      } else {
        list[place] = number;
      }
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < min(total, kStaged); index += kThreads) list[index] = staging[index];
  return total;
}

}  // namespace torchweld
