// A RowTeam that knows the row ops' tensors, and takes rows too wide for a cluster.
#pragma once

#include "kernels/common/row_team.cuh"
#include "kernels/rows/params.h"

namespace torchweld::rows {

using Values = RowValues;

constexpr int sums_of(Formula formula, bool backward) { return Variant{formula, backward}.sums(); }

template <class T, Formula kFormula, bool kBackward, Alignment kAlignment>
class Team : public RowTeam<T, kAlignment, sums_of(kFormula, kBackward)> {
 public:
  using Element = T;
  static constexpr Variant kVariant{kFormula, kBackward, kAlignment, sizeof(T)};
  static constexpr int kInputs = kVariant.inputs(), kRingBytesPerThread = kVariant.ring_bytes_per_thread();
  static constexpr int kSums = kVariant.sums();
  static constexpr int kInput = 0, kGate = 1, kGradOut = kInputs - 1;  // positions among a turn's rows

  __device__ __forceinline__ explicit Team(const Params& params)
      : RowTeam<T, kAlignment, kSums>(params.plan, params.rows, params.width, kRingBytesPerThread), params_(params) {}

  __device__ __forceinline__ auto start_feed() const {
    const auto cursor = [this, row = this->first_row()]() mutable {
      const auto locate = [&](const RowTensor& tensor) {
        return Source<T>{static_cast<const T*>(tensor.data) + this->first_column() + tensor.offset(row),
                         this->exists(row), is_near_end(row, params_.rows)};
      };
      std::array<Source<T>, kInputs> sources{locate(params_.input)};
      if constexpr (kVariant.is_gated()) sources[kGate] = locate(params_.gate);
      if constexpr (kBackward) sources[kGradOut] = locate(params_.grad_out);
      row += params_.plan.row_step();
      return sources;
    };
    return this->template feed<kInputs, kVariant.depth()>(this->turns(), cursor);
  }

  __device__ __forceinline__ bool meets_in_workspace() const { return params_.plan.meeting == Meeting::kWorkspace; }

  // Turns each thread's sums over its columns into means over the row. False if that takes another launch.
  __device__ __forceinline__ bool average(int row, int round, Floats<kSums>& sums) {
    const bool in_workspace = meets_in_workspace();
    if (in_workspace && round < params_.known_rounds) {
      sums = add_slices(row, round);
    } else {
      sums = this->add_row(sums);
      if (in_workspace) {
        if (threadIdx.x == 0) of_slices(row, round)[blockIdx.x % params_.plan.slices] = sums;
        return false;
      }
    }
#pragma unroll
    for (float& sum : sums.values) sum *= params_.share_of_column;
    return true;
  }

 private:
  __device__ __forceinline__ Floats<kSums>* of_slices(int row, int round) const {
    const int64_t first = (int64_t{round} * params_.rows + row) * params_.plan.slices;
    return reinterpret_cast<Floats<kSums>*>(params_.slice_sums + first);
  }

  __device__ __forceinline__ Floats<kSums> add_slices(int row, int round) const {
    Floats<kSums> sums{};
#pragma unroll 1
    for (int slice = lane_index(); slice < params_.plan.slices; slice += kWarpSize) {
      sums = plus(sums, of_slices(row, round)[slice]);
    }
    return add_lanes(sums);
  }

  const Params& params_;
};

}  // namespace torchweld::rows
