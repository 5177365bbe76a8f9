#include "kernels/group_norm/kernels.cuh"

namespace torchweld::group_norm {

int largest_cluster() {
  // A newer GPU that runs code compiled for Ampere has clusters, but that code does not use them.
  constexpr int kPortableClusterSize = 8;
  cudaFuncAttributes attributes{};
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, fused_tiles<ForwardPass<bfloat16, Activation::kNone>, Layout::kPixelVectors>);
  return status == cudaSuccess && attributes.ptxVersion >= 90 ? kPortableClusterSize : 1;
}

cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  return launch_pass<ForwardPass>(params, stream);
}

}  // namespace torchweld::group_norm
