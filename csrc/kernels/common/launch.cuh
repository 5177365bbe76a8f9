// Host-side helpers of the launchers.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <set>
#include <type_traits>

#include "kernels/common/numeric.cuh"

#define TORCHWELD_TRY(call)                                                         \
  do {                                                                              \
    if (const cudaError_t status_ = (call); status_ != cudaSuccess) return status_; \
  } while (false)

namespace torchweld {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Always grants the device's limit, so that threads launching one kernel at different sizes cannot undercut each other.
inline cudaError_t allow_all_shared_memory(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  int device = 0, limit = 0;
  TORCHWELD_TRY(cudaGetDevice(&device));
  if (allowed.contains({kernel, device})) return cudaSuccess;
  TORCHWELD_TRY(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  TORCHWELD_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  allowed.emplace(kernel, device);
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                   const std::type_identity_t<Parameters>&... arguments) {
  constexpr int kDefaultSharedLimit = 48 * 1024;
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
  if (grid.shared_bytes > kDefaultSharedLimit)
    TORCHWELD_TRY(allow_all_shared_memory(reinterpret_cast<const void*>(kernel)));
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster > 1 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// These call `launcher.operator()<T>()` with the C++ type of `dtype`.
template <class Launcher>
cudaError_t with_16_bit_type(Dtype dtype, const Launcher& launcher) {
  if (dtype == Dtype::kBFloat16) return launcher.template operator()<bfloat16>();
  return dtype == Dtype::kFloat16 ? launcher.template operator()<float16>() : cudaErrorInvalidValue;
}

template <class Launcher>
cudaError_t with_type(Dtype dtype, const Launcher& launcher) {
  return dtype == Dtype::kFloat32 ? launcher.template operator()<float>() : with_16_bit_type(dtype, launcher);
}

}  // namespace torchweld
