// A vector of a row that starts anywhere, read as the two aligned vectors that hold it.
#pragma once

#include "kernels/common/columns.cuh"

namespace torchweld::embedding {

template <class T>
class LooseVector {
  static constexpr int kSize = kVectorSize<T>;

 public:
  // Of the columns from `start`. Those outside the row's `width` read as zero.
  __device__ __forceinline__ static LooseVector fetch(const T* row, int start, int width) {
    LooseVector loose;
    if (start >= 0 && start + 2 * kSize <= width) {  // or else the second vector might leave the tensor
      loose.shift_ = reinterpret_cast<uintptr_t>(row + start) % 16;
      const auto* aligned = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(row + start) - loose.shift_);
      loose.low_ = __ldg(aligned), loose.high_ = __ldg(aligned + 1);
    } else if (start < width) {
      T elements[kSize];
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

}  // namespace torchweld::embedding
