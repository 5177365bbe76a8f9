#include "kernels/attention/sm90/forward.cuh"

namespace torchweld::attention {

template cudaError_t launch_forward_kernel<128, 128>(const ForwardParams&, cudaStream_t);

}  // namespace torchweld::attention
