#include "kernels/attention/sm90/forward.cuh"

namespace torchweld::attention {

template cudaError_t launch_float8_kernel<64, 64>(const ForwardParams&, cudaStream_t);
template cudaError_t launch_float8_kernel<128, 128>(const ForwardParams&, cudaStream_t);
template cudaError_t launch_float8_kernel<192, 128>(const ForwardParams&, cudaStream_t);
template cudaError_t launch_float8_kernel<256, 256>(const ForwardParams&, cudaStream_t);

}  // namespace torchweld::attention
