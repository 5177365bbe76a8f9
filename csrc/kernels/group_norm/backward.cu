#include "kernels/group_norm/kernels.cuh"

namespace torchweld::group_norm {
namespace {

constexpr int kMaxSampleLanes = 32;

// Adds each channel's sums over the batch. A block takes 32 channels, with one warp for each lane of samples.
__global__ void __launch_bounds__(kMaxSampleLanes* kWarpSize)
    parameter_gradients(const __grid_constant__ Params params) {
  __shared__ Pair<double> of_warps[kMaxSampleLanes][kWarpSize];
  const Sizes& sizes = params.sizes;
  const Pair<float>* channel_sums = scratch<float>(params, Workspace(sizes, params.plan, true).channel_sums);
  const int channel = blockIdx.x * kWarpSize + lane_index(), warp = threadIdx.x / kWarpSize,
            warps = blockDim.x / kWarpSize;

  Pair<double> total{};
  if (channel < sizes.channels) {
#pragma unroll 8
    for (int64_t sample = warp; sample < sizes.batch; sample += warps) {
      const Pair<float> sums = channel_sums[sample * sizes.channels + channel];
      total = total + Pair<double>{sums.first, sums.second};
    }
  }
  of_warps[warp][lane_index()] = total;
  __syncthreads();
  if (warp > 0 || channel >= sizes.channels) return;
  for (int other = 1; other < warps; ++other) total = total + of_warps[other][lane_index()];
  if (params.grad_bias.data) store(params.grad_bias, channel, static_cast<float>(total.first));
  if (params.grad_weight.data) store(params.grad_weight, channel, static_cast<float>(total.second));
}

}  // namespace

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  TORCHWELD_TRY(launch_pass<BackwardPass>(params, stream));
  if (!params.grad_weight.data && !params.grad_bias.data) return cudaSuccess;
  const int warps = static_cast<int>(std::min<int64_t>(params.sizes.batch, kMaxSampleLanes));
  return launch(parameter_gradients, {ceil_div(params.sizes.channels, kWarpSize), warps * kWarpSize}, stream, params);
}

}  // namespace torchweld::group_norm
