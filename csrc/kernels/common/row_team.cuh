// The core of the kernels that stream rows: which rows and columns a thread has, and how a row's threads add things up.
#pragma once

#include "kernels/common/row_mailbox.cuh"
#include "kernels/common/shifted_feed.cuh"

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

// A row's threads add up `kSums` numbers at a time.
template <class T, bool kAligned, int kSums>
class RowTeam {
 public:
  // The first three must be kernel parameters, which then take no registers.
  __device__ __forceinline__ RowTeam(const RowPlan& plan, const int& rows, const int& width, int ring_bytes_per_thread)
      : plan_(plan),
        rows_(rows),
        width_(width),
        run_(blockIdx.x / plan.slices),
        index_(threadIdx.x / plan.team),
        first_column_(blockIdx.x % plan.slices * plan.slice_width()),
        columns_(deal_columns(threadIdx.x % plan.team, plan.team, min(plan.slice_width(), width - first_column_))),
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
    if constexpr (kAligned) {
      return feed_rows<kTensors, kDepth>(columns_, ring(), takes, cursor);
    } else {
      return ShiftedFeed<T, kThreadColumns, kTensors, kDepth, Cursor>(columns_, ring(), takes, cursor);
    }
  }

  __device__ __forceinline__ RowValues parameter(const AnyFloats& tensor) const {
    return columns_.parameter(tensor, first_column_);
  }

  __device__ __forceinline__ void store(void* result, int row, const RowValues& values) const {
    if (!exists(row)) return;
    T* start = static_cast<T*>(result) + int64_t{row} * width_ + first_column_;
    if (!kAligned && plan_.team >= kWarpSize) {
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

  // Adds the teams' gradients of a parameter, in order, into this run's row of `partials`. It overwrites the ring.
  __device__ __forceinline__ void leave_partials(float* partials, const RowValues& gradient) const {
    float* of_teams = reinterpret_cast<float*>(ring());
    __syncthreads();
    columns_.scatter(of_teams + index_ * plan_.slice_width(), gradient);
    __syncthreads();
    for (int column = threadIdx.x; column < columns_.width; column += blockDim.x) {
      double sum = 0;  // of up to 256 in a row
      for (int team = 0; team < plan_.teams; ++team) sum += of_teams[team * plan_.slice_width() + column];
      partials[int64_t{run_} * width_ + first_column_ + column] = static_cast<float>(sum);
    }
  }

 private:
  using Mine = Columns<T, kThreadColumns, kAligned>;

  // Of unaligned rows, each warp has one stretch.
  __device__ __forceinline__ static Mine deal_columns(int thread, int team, int width) {
    if (kAligned) return {thread, team, width};
    return {thread / kWarpSize * kWarpSize * kThreadColumns + thread % kWarpSize, min(team, kWarpSize), width};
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
