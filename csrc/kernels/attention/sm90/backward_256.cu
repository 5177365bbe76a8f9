#include "kernels/attention/sm90/backward.cuh"

namespace torchweld::attention {

template cudaError_t launch_backward_kernel<256, 256>(const BackwardParams&, cudaStream_t);

}  // namespace torchweld::attention
