#include "kernels/attention/sm90/backward.cuh"

namespace torchweld::attention {

template cudaError_t launch_backward_kernel<80, 80>(const BackwardParams&, cudaStream_t);
template cudaError_t launch_backward_kernel<96, 64>(const BackwardParams&, cudaStream_t);
template cudaError_t launch_backward_kernel<96, 96>(const BackwardParams&, cudaStream_t);

}  // namespace torchweld::attention
