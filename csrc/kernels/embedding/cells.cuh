// Deals a matrix out to threads in the order of its memory, so that narrow rows waste no lanes.
#pragma once

#include <cstdint>

#include "kernels/common/integer.h"

namespace torchweld::embedding {

constexpr int kThreads = 256;

struct Cell {
  int64_t row;
  uint32_t column;
};

// A block takes `kPerThread * kThreads` consecutive cells.
template <int kPerThread>
class Cells {
 public:
  TORCHWELD_HOST_DEVICE static int64_t blocks(int64_t rows, int64_t columns) {
    return ceil_div(rows * columns, kPerThread * kThreads);
  }

  __device__ __forceinline__ Cells(uint32_t block, uint32_t columns)
      : columns_(columns), first_(cell_at(uint64_t{block} * kPerThread * kThreads, columns)) {}

  __device__ __forceinline__ Cell operator[](int index) const {
    const uint32_t column = first_.column + threadIdx.x + index * kThreads;
    return {first_.row + column / columns_, column % columns_};
  }

 private:
  __device__ __forceinline__ static Cell cell_at(uint64_t index, uint32_t columns) {
    return {static_cast<int64_t>(index / columns), static_cast<uint32_t>(index % columns)};
  }

  uint32_t columns_;
  Cell first_;  // of the block
};

}  // namespace torchweld::embedding
