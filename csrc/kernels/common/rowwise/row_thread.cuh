// The core of the kernels that stream rows: which rows and columns a thread has, and how it reduces over a row.
#pragma once

#include "kernels/common/rowwise/loader.cuh"
#include "kernels/common/rowwise/row_reducer.cuh"

namespace torchweld {

template <int kCount>
__device__ __forceinline__ float sum_of(const Floats<kCount>& x) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i % 2] = i < 2 ? x[i] : sums[i % 2] + x[i];
  return sums[0] + sums[1];
}

template <int kCount>
__device__ __forceinline__ float dot(const Floats<kCount>& x, const Floats<kCount>& y) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i % 2] = i < 2 ? x[i] * y[i] : fmaf(x[i], y[i], sums[i % 2]);
  return sums[0] + sums[1];
}

template <int kCount>
__device__ __forceinline__ Floats<kCount> times(Floats<kCount> a, const Floats<kCount>& b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a[i] *= b[i];
  return a;
}

// `kColumns` and `kScalar` repeat the plan's ThreadLayout. A row's threads add up `kSums` numbers at a time.
template <class T, int kColumns, bool kScalar, int kSums>
class RowThread {
 public:
  using Values = Floats<kColumns>;

  // The first three must be kernel parameters, which then take no registers.
  __device__ __forceinline__ RowThread(const RowPlan& plan, const int& rows, const int& width,
                                       int smem_bytes_per_thread)
      : plan_(plan),
        rows_(rows),
        width_(width),
        block_in_slice_(plan.by_slices.quotient(blockIdx.x)),
        slice_(blockIdx.x - block_in_slice_ * plan.slices),
        row_in_block_(plan.by_threads_per_row.quotient(threadIdx.x)),
        reducer_(plan, row_in_block_, slice_, stages() + blockDim.x * smem_bytes_per_thread / sizeof(uint4)) {
    reducer_.open();
    first_column_ = slice_columns().begin;
    columns_ = {static_cast<int>(threadIdx.x - row_in_block_ * plan.threads_per_row), plan.threads_per_row,
                slice_columns().size()};
  }

  __device__ __forceinline__ int iterations() const { return plan_.iterations(block_in_slice_); }
  __device__ __forceinline__ int slice() const { return slice_; }
  __device__ __forceinline__ bool has_column(int i) const { return columns_.has(i); }
  __device__ __forceinline__ bool is_leader() const { return threadIdx.x == row_in_block_ * plan_.threads_per_row; }

  // All rows of a block take equally many iterations, since they may share a warp. A row past the last reads as zero.
  __device__ __forceinline__ int first_row() const { return plan_.first_row(block_in_slice_, row_in_block_); }
  __device__ __forceinline__ bool exists(int row) const { return row < rows_; }

  // The address of the thread's first column in row 0.
  __device__ __forceinline__ const char* start_in(const void* tensor) const {
    const uint32_t column = first_column_ + columns_[0];
    return reinterpret_cast<const char*>(static_cast<const T*>(tensor) + column);
  }

  template <int kTensors, int kStages, class Cursor>
  __device__ __forceinline__ auto loader_for(int iterations, const Cursor& cursor) const {
    if constexpr (kScalar) {
      return ScalarLoader<T, kColumns, kTensors, kStages, Cursor>(columns_, iterations, cursor);
    } else {
      return CpAsyncLoader<T, kColumns, kTensors, kStages, Cursor>(columns_, stages(), iterations, cursor);
    }
  }

  __device__ __forceinline__ Values parameter(const AnyFloats& tensor) const {
    return columns_.parameter(tensor, first_column_);
  }

  __device__ __forceinline__ void store(void* result, int row, const Values& values) const {
    const uint64_t offset = uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(width_ * sizeof(T));
    T* start = reinterpret_cast<T*>(opaque(const_cast<char*>(start_in(result)) + offset));
    columns_.store_own(start, values, exists(row));
  }

  // Reduces over the whole row, or only over this slice if the scope is the workspace. All threads of the row, and the
  // whole warp, must call.
  __device__ __forceinline__ Floats<kSums> row_reduce(const Floats<kSums>& of_thread) {
    if (kSums > 1 && plan_.threads_per_row == kWarpSize)
      return to_all_lanes<kSums>(add_lanes_apart(of_thread, lane_index()));
    return plan_.threads_per_row <= kWarpSize ? add_lanes(of_thread, plan_.threads_per_row)
                                              : reducer_.reduce(of_thread);
  }

  // The whole block calls this after its last `row_reduce`.
  __device__ __forceinline__ void finish_reductions() const { reducer_.close(); }

  // The whole block calls this before `store_partials` if some rows may have been reduced twice.
  __device__ __forceinline__ void equalize_barriers() const { reducer_.equalize_barriers(iterations()); }

  // Adds each parameter's gradients over the block's rows, in order, into this block's row of its `partials`, unless
  // that is null. It overwrites the prefetch stages, with a float for each column of each parameter.
  template <int kCount>
  __device__ __forceinline__ void store_partials(float* const (&partials)[kCount],
                                                 const Values (&gradients)[kCount]) const {
    const Range columns = slice_columns();
    const auto of_row = [&](int parameter, int row) {
      return reinterpret_cast<float*>(stages()) + (parameter * plan_.rows_per_block + row) * columns.size() -
             columns.begin;
    };
    cp_async_wait<0>();
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kCount * kColumns; ++index) {
      const int parameter = index / kColumns, i = index % kColumns;
      if (columns_.has(i)) of_row(parameter, row_in_block_)[first_column_ + columns_[i]] = gradients[parameter][i];
    }
    __syncthreads();
#pragma unroll 1
    for (int column = columns.begin + threadIdx.x; column < columns.end; column += blockDim.x) {
      double sums[kCount] = {};
#pragma unroll 4
      for (int row = 0; row < plan_.rows_per_block; ++row) {
#pragma unroll
        for (int parameter = 0; parameter < kCount; ++parameter) sums[parameter] += of_row(parameter, row)[column];
      }
#pragma unroll
      for (int parameter = 0; parameter < kCount; ++parameter) {
        if (partials[parameter]) partials[parameter][int64_t{block_in_slice_} * width_ + column] = sums[parameter];
      }
    }
  }

 private:
  __device__ __forceinline__ static uint4* stages() {
    extern __shared__ uint4 smem[];
    return smem;
  }

  __device__ __forceinline__ Range slice_columns() const {
    const int size = plan_.threads_per_row * kColumns;
    return {slice_ * size, min((slice_ + 1) * size, width_)};
  }

  const RowPlan& plan_;
  const int &rows_, &width_;
  int block_in_slice_, slice_, row_in_block_, first_column_;
  static constexpr int kAccessSize = kScalar ? 1 : kVectorSize<T>;
  Columns<T, kColumns, kAccessSize> columns_;
  RowReducer<kSums> reducer_;
};

}  // namespace torchweld
