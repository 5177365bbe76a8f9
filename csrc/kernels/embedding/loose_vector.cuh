// Vectors of rows that start anywhere.
#pragma once

#include "kernels/common/vector.cuh"

namespace torchweld::embedding {

// Read as the two aligned vectors that hold it.
template <class T>
class LooseVector {
  static constexpr int kSize = kVectorSize<T>;

 public:
  // Of the columns from `start`. Those outside the row's `width` may hold anything. Its tensor ends at `end`.
  __device__ __forceinline__ static LooseVector fetch(const T* row, int start, int width, const T* end) {
    LooseVector loose;
    if (row + start + 2 * kSize <= end) [[likely]] {
      loose.shift_ = reinterpret_cast<uintptr_t>(row + start) % 16;
      const int first = start - static_cast<int>(loose.shift_ / sizeof(T));
      const auto* aligned = reinterpret_cast<const uint4*>(row + first);
      if (first > -kSize && first < width) loose.low_ = __ldg(aligned);
      if (first + kSize < width) loose.high_ = __ldg(aligned + 1);
    } else {
      T elements[kSize] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) elements[i] = start + i >= 0 && start + i < width ? row[start + i] : T{};
      memcpy(&loose.low_, elements, sizeof(elements));
    }
    return loose;
  }

  __device__ __forceinline__ Vector<T> vector() const {
    uint32_t words[] = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = shift_ & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = shift_ & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * shift_); };
    return {{word(0), word(1), word(2), word(3)}};
  }

 private:
  uint4 low_{}, high_{};
  uint32_t shift_ = 0;
};

// Writes only the elements from `begin` to `end`, which may lie outside the vector.
template <class T>
__device__ __forceinline__ void store_part(const Vector<T>& vector, T* address, int begin, int end) {
  constexpr int kSize = kVectorSize<T>;
  if (begin <= 0 && end >= kSize) return vector.store(address);
  if (end <= 0) return;
  const uint32_t wanted = ~0u << max(begin, 0) & ~(~0u << min(end, kSize));
  T elements[kSize];
  memcpy(elements, &vector.bits, sizeof(elements));
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (wanted & 1u << i) address[i] = elements[i];
  }
}

}  // namespace torchweld::embedding
