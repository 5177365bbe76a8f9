// The core of the row kernels: which rows and columns a thread has, and how a row's threads add things up.
#pragma once

#include "kernels/common/columns.cuh"
#include "kernels/rows/mailbox.cuh"
#include "kernels/rows/params.h"

namespace torchweld::rows {

using Values = Floats<kThreadColumns>;

template <class T, Formula kFormula, bool kBackward, bool kAligned>
class Team {
 public:
  static constexpr Variant kVariant{kFormula, kBackward, kAligned, sizeof(T)};
  static constexpr int kInputs = kVariant.inputs(), kRingBytesPerThread = kVariant.ring_bytes_per_thread();
  static constexpr int kInput = 0, kGate = 1, kGradOut = kInputs - 1;  // positions among a turn's rows

  __device__ __forceinline__ explicit Team(const Params& params)
      : params_(params),
        plan_(params.plan),
        run_(blockIdx.x / plan_.slices),
        index_(threadIdx.x / plan_.team),
        first_column_(blockIdx.x % plan_.slices * plan_.slice_width()),
        columns_{static_cast<int>(threadIdx.x % plan_.team), plan_.team,
                 min(plan_.slice_width(), params.width - first_column_)},
        mailbox_(plan_, ring() + blockDim.x * (kRingBytesPerThread / sizeof(uint4))) {}

  __device__ __forceinline__ int turns() const { return plan_.turns(run_, params_.rows); }
  __device__ __forceinline__ bool has_column(int i) const { return columns_.has(i); }

  // All teams take equally many turns, since they share barriers. A row past the last reads as zero.
  __device__ __forceinline__ int first_row() const { return plan_.first_row(run_, index_); }
  __device__ __forceinline__ bool exists(int row) const { return row < params_.rows; }

  __device__ __forceinline__ auto start_feed() const {
    const auto cursor = [this, row = first_row()]() mutable {
      const auto locate = [&](const RowTensor& tensor) {
        return Source<T>{static_cast<const T*>(tensor.data) + first_column_ + tensor.offset(row), exists(row)};
      };
      std::array<Source<T>, kInputs> sources{locate(params_.input)};
      if constexpr (kVariant.is_gated()) sources[kGate] = locate(params_.gate);
      if constexpr (kBackward) sources[kGradOut] = locate(params_.grad_out);
      row += plan_.row_step();
      return sources;
    };
    return feed_rows<kInputs, kVariant.depth()>(columns_, ring(), turns(), cursor);
  }

  __device__ __forceinline__ Values bias() const { return columns_.parameter(params_.bias, first_column_); }

  __device__ __forceinline__ Values weight() const {
    Values weight = columns_.parameter(params_.weight, first_column_);
#pragma unroll
    for (float& value : weight.values) value += params_.weight.data ? params_.weight_offset : 1;
    return weight;
  }

  __device__ __forceinline__ void store(void* result, int row, const Values& values) const {
    if (exists(row)) columns_.store(static_cast<T*>(result) + int64_t{row} * params_.width + first_column_, values);
  }

  // Turns each thread's sums over its columns into means over the row. False if that takes another launch.
  template <int kSums>
  __device__ __forceinline__ bool average(int row, int round, Floats<kSums>& sums) {
    if (plan_.team <= kWarpSize) {
      sums = add_lanes(sums, plan_.team);
    } else if (plan_.meeting != Meeting::kWorkspace) {
      sums = mailbox_.add_warps(add_lanes(sums), index_);
    } else if (!meet_in_workspace(row, round, sums)) {
      return false;
    }
#pragma unroll
    for (float& sum : sums.values) sum *= params_.share_of_column;
    return true;
  }

  // Adds the teams' gradients of a parameter, in order, into this run's row of `partials`.
  __device__ __forceinline__ void leave_partials(float* partials, const Values& gradient) const {
    if (!partials || params_.known_rounds < kVariant.rounds()) return;
    float* of_teams = reinterpret_cast<float*>(ring());
    __syncthreads();
    columns_.scatter(of_teams + index_ * plan_.slice_width(), gradient);
    __syncthreads();
    for (int column = threadIdx.x; column < columns_.width; column += blockDim.x) {
      float sum = 0;
      for (int team = 0; team < plan_.teams; ++team) sum += of_teams[team * plan_.slice_width() + column];
      partials[int64_t{run_} * params_.width + first_column_ + column] = sum;
    }
  }

 private:
  __device__ __forceinline__ static uint4* ring() {
    extern __shared__ uint4 shared[];
    return shared;
  }

  template <int kSums>
  __device__ __forceinline__ bool meet_in_workspace(int row, int round, Floats<kSums>& sums) {
    auto* of_slices =
        reinterpret_cast<Floats<kSums>*>(params_.slice_sums + (int64_t{round} * params_.rows + row) * plan_.slices);
    if (round == params_.known_rounds) {
      sums = mailbox_.add_warps(add_lanes(sums), 0);
      if (threadIdx.x == 0) of_slices[blockIdx.x % plan_.slices] = sums;
      return false;
    }
    sums = {};
#pragma unroll 1
    for (int slice = lane_index(); slice < plan_.slices; slice += kWarpSize) sums = plus(sums, of_slices[slice]);
    sums = add_lanes(sums);
    return true;
  }

  const Params& params_;
  const Plan& plan_;
  int run_, index_, first_column_;
  Columns<T, kThreadColumns, kAligned> columns_;
  Mailbox mailbox_;
};

}  // namespace torchweld::rows
