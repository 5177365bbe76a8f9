// The core of the kernels that stream rows: which rows and columns a thread has, and how a row's threads add things up.
#pragma once

#include "kernels/common/row_feed.cuh"
#include "kernels/common/row_mailbox.cuh"

namespace torchweld {

using RowValues = Floats<kThreadColumns>;

__device__ __forceinline__ float sum_of(const RowValues& x) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kThreadColumns; i += 2) even += x[i], odd += x[i + 1];
  return even + odd;
}

__device__ __forceinline__ float dot(const RowValues& x, const RowValues& y) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kThreadColumns; i += 2) even = fmaf(x[i], y[i], even), odd = fmaf(x[i + 1], y[i + 1], odd);
  return even + odd;
}

__device__ __forceinline__ RowValues times(RowValues a, const RowValues& b) {
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) a[i] *= b[i];
  return a;
}

// Adds `rows` rows of each parameter's gradient, `row_of(parameter, row)`, in order, into its `partials` from `first`,
// unless that is null. The block shares the `columns`.
template <int kCount, class RowOf>
__device__ __forceinline__ void add_staged_partials(float* const (&partials)[kCount], int64_t first, Range columns,
                                                    int rows, const RowOf& row_of) {
#pragma unroll 1
  for (int column = columns.begin + threadIdx.x; column < columns.end; column += blockDim.x) {
    double sums[kCount] = {};  // of up to 1024 in a row
#pragma unroll 4
    for (int row = 0; row < rows; ++row) {
#pragma unroll
      for (int index = 0; index < kCount; ++index) sums[index] += row_of(index, row)[column];
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (partials[index]) partials[index][first + column] = static_cast<float>(sums[index]);
    }
  }
}

// A row's threads add up `kSums` numbers at a time.
template <class T, Alignment kAlignment, int kSums>
class RowTeam {
 public:
  // The first three must be kernel parameters, which then take no registers.
  __device__ __forceinline__ RowTeam(const RowPlan& plan, const int& rows, const int& width, int ring_bytes_per_thread)
      : plan_(plan),
        rows_(rows),
        width_(width),
        run_(blockIdx.x / plan.slices),
        index_(threadIdx.x / plan.team),
        first_column_(first_column_of(index_)),
        columns_(deal_columns()),
        mailbox_(plan, index_, ring() + blockDim.x * (ring_bytes_per_thread / sizeof(uint4))) {}

  __device__ __forceinline__ int turns() const { return plan_.turns(run_, rows_); }
  __device__ __forceinline__ int first_column() const { return first_column_; }
  __device__ __forceinline__ bool has_column(int i) const { return columns_.has(i); }
  __device__ __forceinline__ bool is_leader() const { return columns_.thread == 0; }

  // All teams take equally many turns, since they may share a warp. A row past the last reads as zero.
  __device__ __forceinline__ int first_row() const { return plan_.first_row(run_, index_); }
  __device__ __forceinline__ bool exists(int row) const { return row < rows_; }

  template <int kTensors, int kDepth, class Cursor>
  __device__ __forceinline__ auto feed(int takes, const Cursor& cursor) const {
    return feed_rows<kTensors, kDepth>(columns_, ring(), takes, cursor);
  }

  __device__ __forceinline__ RowValues parameter(const AnyFloats& tensor) const {
    return columns_.parameter(tensor, first_column_);
  }

  __device__ __forceinline__ void store(void* result, int row, const RowValues& values) const {
    if (!exists(row)) return;
    T* start = static_cast<T*>(result) + int64_t{row} * width_ + first_column_;
    if (kAlignment == Alignment::kAny && plan_.team >= kWarpSize) {
      Mine{columns_.thread, kWarpSize, columns_.width}.store(start, values);  // whose offsets are then constants
    } else {
      columns_.store(start, values);
    }
  }

  // Over the whole row, or only this slice if slices meet in the workspace. The whole team, and the whole warp, must
  // call.
  __device__ __forceinline__ Floats<kSums> add_row(const Floats<kSums>& of_thread) {
    return plan_.team <= kWarpSize ? add_lanes(of_thread, plan_.team) : mailbox_.add_threads(of_thread);
  }

  // Adds the teams' gradients of each parameter into this run's row of its `partials`. It overwrites the ring, at 64
  // bytes a thread for each.
  template <int kCount>
  __device__ __forceinline__ void leave_partials(float* const (&partials)[kCount],
                                                 const RowValues (&gradients)[kCount]) const {
    const auto of_team = [&](int parameter, int team) {
      return reinterpret_cast<float*>(ring()) + (parameter * plan_.teams + team) * plan_.slice_width();
    };
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kCount * kThreadColumns; ++index) {
      const int parameter = index / kThreadColumns, i = index % kThreadColumns;
      of_team(parameter, index_)[columns_[i]] = gradients[parameter][i];
    }
    __syncthreads();
    // Several teams have one slice, but may differ in phase.
    const int end = plan_.teams > 1 ? width_ : first_column_ + columns_.width;
    add_staged_partials(partials, int64_t{run_} * width_, {max(first_column_, 0), end}, plan_.teams,
                        [&](int parameter, int team) { return of_team(parameter, team) - first_column_of(team); });
  }

 private:
  using Mine = Columns<T, kThreadColumns, kAlignment>;

  __device__ __forceinline__ int first_column_of(int team) const {
    const int phase = Mine::kHasEdges ? phase_of(plan_.first_row(run_, team), width_, sizeof(T)) : 0;
    return blockIdx.x % plan_.slices * plan_.slice_width() - phase;
  }

  __device__ __forceinline__ Mine deal_columns() const {
    const int thread = threadIdx.x % plan_.team, width = min(plan_.slice_width(), width_ - first_column_);
    if (kAlignment != Alignment::kAny) return {thread, plan_.team, width, Mine::kHasEdges ? max(-first_column_, 0) : 0};
    // Each warp has one stretch.
    return {thread / kWarpSize * kWarpSize * kThreadColumns + thread % kWarpSize, min(plan_.team, kWarpSize), width};
  }

  __device__ __forceinline__ static uint4* ring() {
    extern __shared__ uint4 shared[];
    return shared;
  }

  const RowPlan& plan_;
  const int &rows_, &width_;
  int run_, index_, first_column_;
  Mine columns_;
  RowMailbox<kSums> mailbox_;
};

}  // namespace torchweld
