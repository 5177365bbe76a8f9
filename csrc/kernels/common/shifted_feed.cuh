// A RowFeed for rows that do not lie on 16-byte boundaries.
#pragma once

#include "kernels/common/columns.cuh"

namespace torchweld {

// The `columns.threads` lanes that share a stretch of columns copy the aligned vectors that cover it, one more than it
// would fill, and then pick their elements out of the ring. The whole warp must take its turns together.
template <class T, int kCount, int kTensors, int kDepth, class Cursor>
class ShiftedFeed {
  static constexpr int kVectors = kCount / kVectorSize<T>;
  static constexpr uint32_t kLaneBytes = (kVectors + 1) * sizeof(uint4), kTensorBytes = kLaneBytes * kWarpSize;
  static constexpr uint32_t kStageBytes = kTensors * kTensorBytes;

 public:
  // `ring` has kDepth * kTensors * (kCount elements + 16 bytes) for each thread of the block.
  __device__ __forceinline__ ShiftedFeed(const Columns<T, kCount, false>& columns, uint4* ring, int turns,
                                         const Cursor& cursor)
      : lanes_(columns.threads),
        lane_(lane_index() & (lanes_ - 1)),
        first_(columns.thread - lane_),
        count_(min(columns.width - first_, lanes_ * kCount)),
        ring_(shared_address(ring) + threadIdx.x / kWarpSize * kDepth * kStageBytes +
              (lane_index() - lane_) * kLaneBytes),
        unrequested_(turns),
        requesting_(cursor),
        taking_(cursor) {
#pragma unroll 1
    for (int turn = 0; turn < kDepth; ++turn) request();
  }

  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors]) {
    const auto sources = taking_();
    wait_for_copies<kDepth - 1>();
    __syncwarp();
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const uint32_t mine = stretch(tensor) + shift_of(sources[tensor]) + lane_ * sizeof(T);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        rows[tensor][i] =
            static_cast<float>(*static_cast<const T*>(__cvta_shared_to_generic(mine + i * lanes_ * sizeof(T))));
      }
    }
    __syncwarp();
    request();
  }

 private:
  __device__ __forceinline__ uint32_t stretch(int tensor) const { return ring_ + stage_ + tensor * kTensorBytes; }

  // Stretches start a multiple of 16 bytes into a row.
  __device__ __forceinline__ static int shift_of(const Source<T>& source) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(source.row) % 16);
  }

  // Whatever lies past the stretch arrives as zeros.
  __device__ __forceinline__ void request_stretch(const Source<T>& source, uint32_t destination) const {
    const int shift = shift_of(source), count = source.exists ? count_ : 0;
    const char* aligned = reinterpret_cast<const char*>(source.row + first_) - shift;
    if (aligned + (kVectors * lanes_ + 1) * 16 > source.tensor_end) {  // the last vector might leave the allocation
      T* elements = static_cast<T*>(__cvta_shared_to_generic(destination + shift));
#pragma unroll 1
      for (int i = lane_; i < lanes_ * kCount; i += lanes_) elements[i] = i < count ? source.row[first_ + i] : T{};
      return;
    }
    const int bytes = count > 0 ? shift + count * static_cast<int>(sizeof(T)) : 0;
#pragma unroll
    for (int vector = 0; vector <= kVectors; ++vector) {
      const int offset = (vector * lanes_ + lane_) * 16;
      if (vector < kVectors || lane_ == 0) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination + offset), "l"(aligned + offset),
                     "r"(min(max(bytes - offset, 0), 16))
                     : "memory");
      }
    }
  }

  __device__ __forceinline__ void request() {
    const auto sources = requesting_();
    if (unrequested_-- > 0) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) request_stretch(sources[tensor], stretch(tensor));
    }
    commit_copies();
    stage_ = stage_ == (kDepth - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  int lanes_, lane_, first_, count_;
  uint32_t ring_, stage_ = 0;
  int unrequested_;
  Cursor requesting_, taking_;
};

}  // namespace torchweld
