// Adds a bfloat16 vector to a sum with a residual. A thread takes eight neighbours, and a block has no shared memory.
#include "kernels/common/device/pack.cuh"
#include "kernels/common/host/integer.h"
#include "kernels/common/host/launch.cuh"
#include "kernels/linear_loss/params.h"
#include "kernels/linear_loss/residual.cuh"

namespace torchweld::linear_loss {
namespace {

constexpr int kThreads = 256, kPerThread = 8;

using Pairs = Pack<uint32_t, kPerThread / 2>;
using Residuals = Pack<uint32_t, kPerThread / 4>;

__global__ void __launch_bounds__(kThreads) add_vectors(const ResidualSumParams params) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index * kPerThread >= params.count) return;
  const Pairs addends = static_cast<const Pairs*>(params.addend)[index];
  Pairs sums = static_cast<const Pairs*>(params.sum)[index];
  Residuals residuals = static_cast<const Residuals*>(params.residual)[index];
  add_with_residuals(sums.elements, residuals.elements[0], addends.elements);
  add_with_residuals(sums.elements + 2, residuals.elements[1], addends.elements + 2);
  static_cast<Pairs*>(params.sum)[index] = sums;
  static_cast<Residuals*>(params.residual)[index] = residuals;
}

}  // namespace

cudaError_t launch_residual_sum(const ResidualSumParams& params, cudaStream_t stream) {
  return launch(add_vectors, {ceil_div(params.count, kThreads * kPerThread), kThreads}, stream, params);
}

}  // namespace torchweld::linear_loss
