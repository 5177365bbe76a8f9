#include "kernels/attention/sm90/forward.cuh"

namespace torchweld::attention {

template cudaError_t launch_forward_kernel<80, 80>(const ForwardParams&, cudaStream_t);
template cudaError_t launch_forward_kernel<96, 64>(const ForwardParams&, cudaStream_t);
template cudaError_t launch_forward_kernel<96, 96>(const ForwardParams&, cudaStream_t);

}  // namespace torchweld::attention
