// A lane's elements of shared memory, one in every 32. They are reached in assembly, because nvcc 13.0 never finishes
// compiling backward if it has to infer the address space.
#pragma once

#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"

namespace torchweld::causal_conv1d {

template <class T, int kCount>
__device__ __forceinline__ Floats<kCount> read_shared(uint32_t address) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i, address += kWarpSize * sizeof(T)) {
    if constexpr (sizeof(T) == 4) {
      asm volatile("ld.shared.f32 %0, [%1];" : "=f"(values[i]) : "r"(address));
    } else {
      uint32_t bits;
      asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
      values[i] = unpack_pair<T>(bits).x;
    }
  }
  return values;
}

template <class T, int kCount>
__device__ __forceinline__ void write_shared(uint32_t address, const Floats<kCount>& values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i, address += kWarpSize * sizeof(T)) {
    if constexpr (sizeof(T) == 4) {
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(values[i]));
    } else {
      const uint32_t pair = pack_pair<T>(values[i & ~1], (i | 1) < kCount ? values[i | 1] : 0);
      asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(pair >> i % 2 * 16));
    }
  }
}

}  // namespace torchweld::causal_conv1d
