#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>

#include "kernels/common/arguments.h"
#include "kernels/common/integer.h"

namespace torchweld::embedding {

// A row of a dense result is dealt out in vectors from the 16-byte boundary before it. Its phase is the distance from
// there, in elements.
TORCHWELD_HOST_DEVICE int phase_of(int64_t row, int width, int element_bytes) {
  return static_cast<uint32_t>(row) * width % (16 / element_bytes);
}

// The columns from that boundary to the row's end, at most.
constexpr int width_with_phase(int width, int element_bytes) {
  const int vector = 16 / element_bytes, step = width & -width;
  return step >= vector ? width : width + vector - step;
}

struct ForwardParams {
  AnyIndices ids;
  const void* weight;
  void* out;  // dense
  int64_t tokens, rows;
  int64_t row_bytes, stride_bytes;
};

// The tokens, sorted by id, are cut into pieces. Near the square root of their number, no thread has much to add.
inline int piece_size_for(int tokens) {
  return 1 << std::max(4, static_cast<int>(std::bit_width(static_cast<unsigned>(tokens))) / 2 - 1);
}

// What a thread of backward holds of a row.
inline int thread_columns(Dtype dtype) { return 32 / size_of(dtype); }

struct Pairs {
  uint32_t *ids, *tokens;
};

struct BackwardParams {
  Dtype dtype;
  bool aligned;  // whether every row starts and ends on a 16-byte boundary
  int tokens, rows, width;
  int padding_row;  // or -1
  int piece_size, team;
  AnyIndices ids;
  Pairs unsorted, sorted;
  void* sort_memory;
  size_t sort_bytes;
  const void* grad_out;
  int64_t grad_out_stride;
  void* grad_weight;  // dense
  int* run_ends;      // [rows]: where a row's tokens end in the sorted order, or 0 if it has none
  float* piece_sums;  // [tokens / piece_size, a thread's columns, team]
};

size_t sort_bytes_for(const BackwardParams& params);
cudaError_t launch_sort(const BackwardParams& params, cudaStream_t stream);

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream);
cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace torchweld::embedding
