// A RowThread that knows the norms' tensors, and can reduce a row that is too wide for a cluster.
#pragma once

#include "kernels/common/rowwise/row_thread.cuh"
#include "kernels/norm/params.h"

namespace torchweld::norm {

// Only a kernel with `kAnyWidth` can reduce through the workspace. The others are spared its branches.
template <class T, Formula kFormula, bool kBackward, int kColumns, bool kScalar, bool kAnyWidth = false>
class NormThread : public RowThread<T, kColumns, kScalar, sums_of(kFormula, kBackward)> {
 public:
  using Element = T;
  static constexpr int kSums = sums_of(kFormula, kBackward);
  static constexpr Variant kVariant{kFormula, kBackward, sizeof(T), {kColumns, kScalar}};
  static constexpr int kInputs = kVariant.inputs();
  static constexpr int kInput = 0, kGate = 1, kGradOut = kInputs - 1;  // positions among an iteration's rows

  __device__ __forceinline__ explicit NormThread(const Params& params)
      : NormThread::RowThread(params.plan, params.rows, params.width, kSmemBytesPerThread), params_(params) {}

  __device__ __forceinline__ bool reduces_in_workspace() const {
    return kAnyWidth && params_.plan.reduce_scope == ReduceScope::kWorkspace;
  }

  __device__ __forceinline__ auto make_loader() const {
    std::array<const char*, kInputs> starts;
#pragma unroll
    for (int input = 0; input < kInputs; ++input)
      starts[input] = this->start_in(tensor(input).data) + tensor(input).offset(this->first_row());
    const auto cursor = [this, starts, row = this->first_row()]() mutable {
      std::array<Source, kInputs> sources{};
      const int next = row + params_.plan.row_step;
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        sources[input] = {opaque(starts[input]), params_.rows - row};
        starts[input] += tensor(input).iteration_stride;
      }
      if (params_.has_gaps) [[unlikely]] {
#pragma unroll
        for (int input = 0; input < kInputs; ++input) starts[input] += tensor(input).gaps_between(opaque(row), next);
      }
      row = next;
      return sources;
    };
    return this->template loader_for<kInputs, kVariant.stages()>(this->iterations(), cursor);
  }

  // Calls `visit(row, inputs)` for each of the thread's rows.
  template <class Loader, class Visit>
  __device__ __forceinline__ void for_each_row(Loader& loader, const Visit& visit) const {
#pragma unroll 1
    for (int iterations = this->iterations(), row = this->first_row(); iterations > 0;
         --iterations, row += params_.plan.row_step) {
      Floats<kColumns> inputs[kInputs];
      loader.take(inputs);
      visit(row, inputs);
    }
    if constexpr (kVariant.reductions() > 0) this->finish_reductions();
  }

  // Turns each thread's sums over its columns into means over the row. False if that takes another launch.
  __device__ __forceinline__ bool average(int row, int reduction, Floats<kSums>& sums) {
    if (reduces_in_workspace() && reduction < params_.finished_reductions) {
      sums = add_slices(row, reduction);
    } else {
      sums = this->row_reduce(sums);
      if (reduces_in_workspace()) {
        if (threadIdx.x == 0) of_slices(row, reduction)[this->slice()] = sums;
        return false;
      }
    }
#pragma unroll
    for (float& sum : sums.values) sum *= params_.inverse_width;
    return true;
  }

 private:
  static constexpr int kSmemBytesPerThread = kVariant.smem_bytes_per_thread();

  __device__ __forceinline__ const RowTensor& tensor(int input) const {
    return input == kInput ? params_.input : kBackward && input == kGradOut ? params_.grad_out : params_.gate;
  }

  __device__ __forceinline__ Floats<kSums>* of_slices(int row, int reduction) const {
    const int64_t first = (int64_t{reduction} * params_.rows + row) * params_.plan.slices;
    return reinterpret_cast<Floats<kSums>*>(params_.slice_sums + first);
  }

  __device__ __forceinline__ Floats<kSums> add_slices(int row, int reduction) const {
    Floats<kSums> sums{};
#pragma unroll 1
    for (int slice = lane_index(); slice < params_.plan.slices; slice += kWarpSize) {
      sums = plus(sums, of_slices(row, reduction)[slice]);
    }
    return add_lanes(sums);
  }

  const Params& params_;
};

}  // namespace torchweld::norm
