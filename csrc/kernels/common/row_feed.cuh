// Feeds hand a thread its columns of `kTensors` rows at each turn, and keep the next `kDepth` turns on their way to a
// ring in shared memory. Each call of the `Cursor`, which is copied, gives the next turn's sources. Every turn must be
// taken; `take<false>` is faster, but the turn that it sets on its way must not be near the end, and may then hold
// anything past its width.
#pragma once

#include <array>

#include "kernels/common/async_copy.cuh"
#include "kernels/common/columns.cuh"

namespace torchweld {

template <class T>
struct Source {
  const T* row;
  bool exists;       // or else it reads as zero
  bool is_near_end;  // of its tensor
};

// So many rows may share their last 16 bytes with the end of their tensor.
constexpr int kRowsNearEnd = 8;

__device__ __forceinline__ bool is_near_end(int row, int rows) { return row >= rows - kRowsNearEnd; }

template <class T>
__device__ __forceinline__ void zero_first(Vector<T>& vector, int count) {
  const int zeros = count * 8 * sizeof(T);
  uint4& bits = vector.bits;
  bits = {bits.x & __funnelshift_lc(0, ~0u, zeros), bits.y & __funnelshift_lc(0, ~0u, max(zeros - 32, 0)),
          bits.z & __funnelshift_lc(0, ~0u, max(zeros - 64, 0)), bits.w & __funnelshift_lc(0, ~0u, max(zeros - 96, 0))};
}

// Copies up to 16 bytes, and fills the rest with zeros.
__device__ __forceinline__ void copy_bytes_async(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(min(max(bytes, 0), 16))
               : "memory");
}

// Copies all 16 bytes, if any are wanted.
struct WholeCopy {
  __device__ __forceinline__ void operator()(uint32_t to, const void* from, int bytes) const {
    copy_async(to, from, bytes > 0);
  }
};

// Calls `request(copy)` with the function that suits `sources`, of which the last is the furthest on.
template <bool kExact, class Sources, class Request>
__device__ __forceinline__ void with_copy(const Sources& sources, const Request& request) {
  if constexpr (!kExact) {
    request(WholeCopy{});
  } else if (sources.back().is_near_end) [[unlikely]] {
    request([](auto... arguments) { copy_last_bytes(arguments...); });
  } else {
    request([](auto... arguments) { copy_bytes_async(arguments...); });
  }
}

// For rows that are dealt out in vectors. A thread reads only what it copied itself, and so needs no barrier.
template <class T, int kCount, Alignment kAlignment, int kTensors, int kDepth, class Cursor>
class VectorFeed {
  using Mine = Columns<T, kCount, kAlignment>;
  static constexpr int kVectors = Mine::kPieces;
  static constexpr uint32_t kVectorBytes = sizeof(uint4) * kWarpSize, kStageBytes = kTensors * kVectors * kVectorBytes;

 public:
  // `ring` has kDepth * kTensors * kCount elements for each thread of the block.
  __device__ __forceinline__ VectorFeed(const Mine& columns, uint4* ring, int turns, const Cursor& cursor)
      : columns_(columns),
        ring_(shared_address(ring + lane_index()) + threadIdx.x / kWarpSize * kDepth * kStageBytes),
        unrequested_(turns),
        cursor_(cursor) {
#pragma unroll 1
    for (int turn = 0; turn < kDepth; ++turn) request();
  }

  template <bool kExact = true>
  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors]) {
    wait_for_copies<kDepth - 1>();
    Vector<T> pieces[kTensors][kVectors];
#pragma unroll
    for (int index = 0; index < kTensors * kVectors; ++index) {
      const int tensor = index / kVectors, vector = index % kVectors;
      pieces[tensor][vector].bits = *static_cast<const uint4*>(__cvta_shared_to_generic(slot(tensor, vector)));
    }
    if (Mine::kHasEdges && columns_.start_of(0) < columns_.phase) {
      const int phase = pinned(columns_.phase);
#pragma unroll
      for (auto& row : pieces) zero_first(row[0], phase);
    }
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) rows[tensor] = Mine::unpack(pieces[tensor]);
    request<kExact>();
  }

 private:
  __device__ __forceinline__ uint32_t slot(int tensor, int vector) const {
    return ring_ + stage_ + (tensor * kVectors + vector) * kVectorBytes;
  }

  template <bool kExact = true>
  __device__ __forceinline__ void request() {
    const auto sources = cursor_();
    const auto request_with = [&](const auto& copy) {
#pragma unroll
      for (int index = 0; index < kTensors * kVectors; ++index) {
        const int tensor = index / kVectors, vector = index % kVectors, start = columns_.start_of(vector);
        const int bytes = sources[tensor].exists ? (columns_.width - start) * int{sizeof(T)} : 0;
        copy(slot(tensor, vector), sources[tensor].row + start, bytes);
      }
    };
    if (unrequested_-- > 0) with_copy<kExact && Mine::kHasEdges>(sources, request_with);
    commit_copies();
    stage_ = stage_ == (kDepth - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  Mine columns_;
  uint32_t ring_, stage_ = 0;
  int unrequested_;
  Cursor cursor_;
};

// For rows of any alignment. The `columns.threads` lanes that share a stretch of columns copy the aligned vectors that
// cover it, one more than it would fill, and then pick their elements out of the ring. The whole warp must take its
// turns together.
template <class T, int kCount, int kTensors, int kDepth, class Cursor>
class ShiftedFeed {
  static constexpr int kVectors = kCount / kVectorSize<T>;
  static constexpr uint32_t kLaneBytes = (kVectors + 1) * sizeof(uint4), kTensorBytes = kLaneBytes * kWarpSize;
  static constexpr uint32_t kStageBytes = kTensors * kTensorBytes;

 public:
  // `ring` has kDepth * kTensors * (kCount elements + 16 bytes) for each thread of the block.
  __device__ __forceinline__ ShiftedFeed(const Columns<T, kCount, Alignment::kAny>& columns, uint4* ring, int turns,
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

  template <bool kExact = true>
  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors]) {
    const auto sources = taking_();
#if __CUDA_ARCH__ < 900
    lanes_ = pinned(lanes_);  // or the elements' offsets are computed once, and spill
#endif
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
    request<kExact>();
  }

 private:
  __device__ __forceinline__ uint32_t stretch(int tensor) const { return ring_ + stage_ + tensor * kTensorBytes; }

  // Stretches start a multiple of 16 bytes into a row.
  __device__ __forceinline__ static int shift_of(const Source<T>& source) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(source.row) % 16);
  }

  template <class Copy>
  __device__ __forceinline__ void request_stretch(const Source<T>& source, uint32_t destination,
                                                  const Copy& copy) const {
    const int shift = shift_of(source), count = source.exists ? count_ : 0;
    const char* aligned = reinterpret_cast<const char*>(source.row + first_) - shift;
    const int bytes = count > 0 ? shift + count * static_cast<int>(sizeof(T)) : 0;
#pragma unroll
    for (int vector = 0; vector <= kVectors; ++vector) {
      const int offset = (vector * lanes_ + lane_) * 16;
      if (vector < kVectors || lane_ == 0) copy(destination + offset, aligned + offset, bytes - offset);
    }
  }

  template <bool kExact = true>
  __device__ __forceinline__ void request() {
    const auto sources = requesting_();
    if (unrequested_-- > 0) {
      with_copy<kExact>(sources, [&](const auto& copy) {
#pragma unroll
        for (int tensor = 0; tensor < kTensors; ++tensor) request_stretch(sources[tensor], stretch(tensor), copy);
      });
    }
    commit_copies();
    stage_ = stage_ == (kDepth - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  int lanes_, lane_, first_, count_;
  uint32_t ring_, stage_ = 0;
  int unrequested_;
  Cursor requesting_, taking_;
};

template <int kTensors, int kDepth, class T, int kCount, Alignment kAlignment, class Cursor>
__device__ __forceinline__ auto feed_rows(const Columns<T, kCount, kAlignment>& columns, uint4* ring, int turns,
                                          const Cursor& cursor) {
  if constexpr (kAlignment == Alignment::kAny) {
    return ShiftedFeed<T, kCount, kTensors, kDepth, Cursor>(columns, ring, turns, cursor);
  } else {
    return VectorFeed<T, kCount, kAlignment, kTensors, kDepth, Cursor>(columns, ring, turns, cursor);
  }
}

}  // namespace torchweld
