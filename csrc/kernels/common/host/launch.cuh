// Host-side helpers of the launchers.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <map>
#include <set>
#include <type_traits>

#include "kernels/common/device/numeric.cuh"

#define TORCHWELD_TRY(call)                                                         \
  do {                                                                              \
    if (const cudaError_t status_ = (call); status_ != cudaSuccess) return status_; \
  } while (false)

namespace torchweld {

struct Grid {
  int64_t blocks;
  int threads;
  int smem_bytes = 0;
  int cluster = 1;
  // Programmatic dependent launch (PDL), from capability 9.0: the kernel may start before the previous one ends, and
  // must call `pdl_wait`.
  bool uses_pdl = false;
};

__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether a kernel can use clusters and PDL. On a GPU that it was not built for, it runs from older PTX, which cannot.
inline bool has_hopper_code(const void* kernel) {
  thread_local std::map<std::pair<const void*, int>, bool> known;
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return false;
  const auto [entry, is_new] = known.try_emplace({kernel, device});
  cudaFuncAttributes attributes{};
  if (is_new) entry->second = cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 90;
  return entry->second;
}

// Always grants the device's limit, so that threads launching one kernel at different sizes cannot undercut each other.
inline cudaError_t allow_max_smem(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  int device = 0, limit = 0;
  TORCHWELD_TRY(cudaGetDevice(&device));
  if (allowed.contains({kernel, device})) return cudaSuccess;
  TORCHWELD_TRY(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes{};
  TORCHWELD_TRY(cudaFuncGetAttributes(&attributes, kernel));
  limit -= static_cast<int>(attributes.sharedSizeBytes);
  TORCHWELD_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  allowed.emplace(kernel, device);
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                   const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
  if (grid.smem_bytes > 0) TORCHWELD_TRY(allow_max_smem(reinterpret_cast<const void*>(kernel)));
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.uses_pdl && has_hopper_code(reinterpret_cast<const void*>(kernel))) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.smem_bytes),
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) cudaGetLastError();  // or PyTorch would blame its own next launch
  return status;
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
