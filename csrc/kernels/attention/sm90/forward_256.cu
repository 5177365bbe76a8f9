#include "kernels/attention/sm90/forward.cuh"

namespace torchweld::attention {

template cudaError_t launch_forward_kernel<256, 256>(const ForwardParams&, cudaStream_t);

}  // namespace torchweld::attention
