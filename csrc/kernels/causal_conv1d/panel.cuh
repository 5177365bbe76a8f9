// A block's copy of some tokens and channels of a tensor of any alignment. It is moved in aligned vectors.
#pragma once

#include "kernels/causal_conv1d/plan.h"
#include "kernels/common/async_copy.cuh"
#include "kernels/common/vector.cuh"

namespace torchweld::causal_conv1d {

template <class T>
class Panel {
 public:
  // `first_channel` is in token 0. The panel keeps room for kHistory tokens before `tokens`.
  __device__ __forceinline__ Panel(const PanelLayout& layout, const T* first_channel, int64_t token_stride,
                                   Range tokens, int channels)
      : layout_(layout),
        corner_(reinterpret_cast<const char*>(first_channel + tokens.begin * token_stride)),
        stride_(token_stride * sizeof(T)),
        first_token_(tokens.begin),
        rows_(layout.is_flat ? 1 : tokens.size()),
        row_bytes_((layout.is_flat ? tokens.size() : 1) * channels * sizeof(T)) {
    extern __shared__ uint4 memory[];
    start_ = shared_address(memory) + layout.offset + round_up(kHistory * layout.pitch, 16) + shift_of(corner_);
  }

  __device__ __forceinline__ uint32_t address(int token, int channel) const {
    return start_ + static_cast<uint32_t>(token - first_token_) * layout_.pitch + channel * sizeof(T);
  }

  // Unless they are near the end of the tensor, the vectors may reach past the rows.
  __device__ __forceinline__ void start_loading(bool is_near_end) const {
    if (is_near_end) [[unlikely]] {
      for_each_vector<16, 1>([&](uint32_t shared, const char* global, int offset) {
        if (offset < row_bytes_) copy_last_bytes(shared, global, row_bytes_ - offset);
      });
    } else {
      for_each_vector<16, 4>(
          [&](uint32_t shared, const char* global, int offset) { copy_async_if(offset < row_bytes_, shared, global); });
    }
  }

  __device__ __forceinline__ void store() const {
    const uint32_t starts = max(row_bytes_ - kSectorBytes + 1, 0), in_sector = threadIdx.x * 16 % kSectorBytes;
    for_each_vector<kSectorBytes, 4>([&](uint32_t shared, const char* global, uint32_t offset) {
      Vector<T>{shared_at<uint4>(shared)}.store_if(offset - in_sector < starts, writable(global));
    });
    // Of each row's lanes, the first take the elements before its whole sectors, and the next ones those after.
    constexpr int kLanes = 2 * kSectorBytes / sizeof(T);
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < rows_; row += blockDim.x / kLanes) {
      const char* global = corner_ + row * stride_;
      const int head = -shift_of<kSectorBytes>(global) & (kSectorBytes - 1);
      int offset = threadIdx.x % kLanes * sizeof(T);
      if (offset >= head) offset += max(row_bytes_ - head, 0) & -kSectorBytes;
      if (offset < row_bytes_) *writable(global + offset) = shared_at<T>(start_ + row * layout_.pitch + offset);
    }
  }

 private:
  template <int kBoundary = 16>
  __device__ __forceinline__ static int shift_of(const char* global) {
    return reinterpret_cast<uintptr_t>(global) % kBoundary;
  }
  __device__ __forceinline__ static T* writable(const char* global) {
    return reinterpret_cast<T*>(const_cast<char*>(global));
  }

  // Calls `move(shared, global, offset in the row)` for each row's vectors from the boundary before it, and perhaps for
  // more.
  template <int kBoundary, int kUnrolled, class Move>
  __device__ __forceinline__ void for_each_vector(const Move& move) const {
    if (layout_.is_flat) {
#pragma unroll kUnrolled
      for (int offset = threadIdx.x * 16 - shift_of<kBoundary>(corner_); offset < row_bytes_; offset += blockDim.x * 16)
        move(start_ + offset, corner_ + offset, offset);
      return;
    }
    const int step = layout_.by_row_vectors.quotient(blockDim.x), first = layout_.by_row_vectors.quotient(threadIdx.x);
    const int column = (threadIdx.x - first * layout_.row_vectors) * 16;
    const char* global = corner_ + first * stride_;
    uint32_t shared = start_ + first * layout_.pitch;
#pragma unroll kUnrolled
    for (int row = first < step ? first : rows_; row < rows_; row += step) {
      const int offset = column - shift_of<kBoundary>(global);
      move(shared + offset, global + offset, offset);
      global += step * stride_;
      shared += step * layout_.pitch;
    }
  }

  const PanelLayout& layout_;
  const char* corner_;
  int64_t stride_;
  int first_token_, rows_, row_bytes_;
  uint32_t start_;
};

}  // namespace torchweld::causal_conv1d
