// Accesses to global memory that other blocks of the same kernel also make.
#pragma once

namespace torchweld {

__device__ __forceinline__ int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Adds four floats, and does not wait for the result.
__device__ __forceinline__ void add_to_global(float4& sums, const float* values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sums), "f"(values[0]), "f"(values[1]), "f"(values[2]),
               "f"(values[3]) : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(&sums.x + i, values[i]);
#endif
}

}  // namespace torchweld
