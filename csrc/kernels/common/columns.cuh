// For kernels in which a thread keeps the same columns while rows pass by, so that whatever belongs to a column, such
// as a weight or its gradient, stays in registers.
#pragma once

#include <array>

#include "kernels/common/async_copy.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"

namespace torchweld {

// Calls `use` with the data as a typed pointer. One branch round many loads lets them all be in flight together.
template <class Use>
__device__ __forceinline__ void with_elements(const AnyFloats& tensor, const Use& use) {
  if (tensor.dtype == Dtype::kFloat32) {
    use(static_cast<const float*>(tensor.data));
  } else if (tensor.dtype == Dtype::kBFloat16) {
    use(static_cast<const bfloat16*>(tensor.data));
  } else {
    use(static_cast<const float16*>(tensor.data));
  }
}

// One thread's `kCount` columns, when `threads` share the first `width` of a row. If `kAligned`, rows start and end on
// 16-byte boundaries and are dealt out in vectors; otherwise in elements. Columns past the width read as zero.
template <class T, int kCount, bool kAligned>
struct Columns {
  static constexpr int kPieceSize = kAligned ? kVectorSize<T> : 1;
  static constexpr int kPieces = kCount / kPieceSize;
  using Piece = Vector<T, kPieceSize>;
  using Values = Floats<kCount>;

  int thread, threads, width;

  __device__ __forceinline__ int start_of(int piece) const { return (piece * threads + thread) * kPieceSize; }
  __device__ __forceinline__ int operator[](int i) const { return start_of(i / kPieceSize) + i % kPieceSize; }
  __device__ __forceinline__ bool has(int i) const { return start_of(i / kPieceSize) < width; }

  __device__ __forceinline__ static Values unpack(const Piece (&pieces)[kPieces]) {
    Values values;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const Floats<kPieceSize> floats = pieces[piece].unpack();
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) values[piece * kPieceSize + i] = floats[i];
    }
    return values;
  }

  // Not yet unpacked, so that several can be in flight in few registers.
  struct Fetched {
    Piece pieces[kPieces];
  };

  __device__ __forceinline__ Fetched fetch(const T* row, bool exists = true) const {
    Fetched fetched{};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (exists && start_of(piece) < width) fetched.pieces[piece] = Piece::load(row + start_of(piece));
    }
    return fetched;
  }

  __device__ __forceinline__ Values load(const T* row, bool exists = true) const {
    return unpack(fetch(row, exists).pieces);
  }

  __device__ __forceinline__ void store(T* row, const Values& values) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      Floats<kPieceSize> floats;
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) floats[i] = values[piece * kPieceSize + i];
      const int offset = piece * threads * kPieceSize;
      if (offset < width - start_of(0)) Piece::pack(floats).store(row + start_of(0) + offset);
    }
  }

  // These two take any alignment, with column c at `first[c * stride]`.
  template <class Element>
  __device__ __forceinline__ Values gather(const Element* first, int stride = 1) const {
    Element elements[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) elements[i] = first[(*this)[i] * stride];
    }
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(elements[i]);
    return values;
  }

  template <class Element>
  __device__ __forceinline__ void scatter(Element* first, const Values& values, int stride = 1) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) first[(*this)[i] * stride] = static_cast<Element>(values[i]);
    }
  }

  // The columns of a parameter that starts at `first`, or zeros for an absent one.
  __device__ __forceinline__ Values parameter(const AnyFloats& tensor, int first = 0) const {
    Values values{};
    if (!tensor.data) return values;
    with_elements(tensor, [&]<class Element>(const Element* elements) {
      if (!kAligned || reinterpret_cast<uintptr_t>(elements) % 16 != 0) {
        values = gather(elements + first);
        return;
      }
      Pack<Element, kPieceSize> packs[kPieces] = {};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (start_of(piece) < width) packs[piece] = packs[piece].load(elements + first + start_of(piece));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(packs[i / kPieceSize].elements[i % kPieceSize]);
    });
    return values;
  }
};

template <class T>
struct Source {
  const T* row;
  bool exists = true;                // or else it reads as zero
  const void* tensor_end = nullptr;  // for a ShiftedFeed
};

// Hands a thread its columns of `kTensors` rows at each turn, and keeps the next `kDepth` turns on their way. Each call
// of the `Cursor`, which is copied, gives the next turn's sources. Aligned rows wait in a ring in shared memory, where
// a thread reads only what it copied itself and so needs no barrier. cp.async cannot move the others, which wait in L2.
template <class T, int kCount, bool kAligned, int kTensors, int kDepth, class Cursor>
class RowFeed {
  using Mine = Columns<T, kCount, kAligned>;
  using Sources = std::array<Source<T>, kTensors>;
  static constexpr int kVectors = kCount / kVectorSize<T>;
  static constexpr uint32_t kVectorBytes = sizeof(uint4) * kWarpSize, kStageBytes = kTensors * kVectors * kVectorBytes;

 public:
  // `ring` has kDepth * kTensors * kCount elements for each thread of the block.
  __device__ __forceinline__ RowFeed(const Mine& columns, uint4* ring, int turns, const Cursor& cursor)
      : columns_(columns),
        ring_(shared_address(ring + lane_index()) + threadIdx.x / kWarpSize * kDepth * kStageBytes),
        unrequested_(turns),
        requesting_(cursor),
        taking_(cursor) {
#pragma unroll 1
    for (int turn = 0; turn < kDepth; ++turn) request();
  }

  // Every turn must be taken.
  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors]) {
    if constexpr (kAligned) {
      wait_for_copies<kDepth - 1>();
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        typename Mine::Piece pieces[kVectors];
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          pieces[vector].bits = *static_cast<const uint4*>(__cvta_shared_to_generic(slot(tensor, vector)));
        }
        rows[tensor] = Mine::unpack(pieces);
      }
    } else {
      const Sources sources = taking_();
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor)
        rows[tensor] = columns_.load(sources[tensor].row, sources[tensor].exists);
    }
    request();
  }

 private:
  __device__ __forceinline__ uint32_t slot(int tensor, int vector) const {
    return ring_ + stage_ + (tensor * kVectors + vector) * kVectorBytes;
  }

  __device__ __forceinline__ void request() {
    const Sources sources = requesting_();
    if (unrequested_-- > 0) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          const int start = (vector * columns_.threads + columns_.thread) * kVectorSize<T>;
          const bool exists = sources[tensor].exists && start < columns_.width;
          if constexpr (kAligned) {
            copy_async(slot(tensor, vector), sources[tensor].row + start, exists);
          } else if (exists) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(sources[tensor].row + start));
          }
        }
      }
    }
    if constexpr (kAligned) commit_copies();
    stage_ = stage_ == (kDepth - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
  }

  Mine columns_;
  uint32_t ring_, stage_ = 0;
  int unrequested_;
  Cursor requesting_, taking_;
};

template <int kTensors, int kDepth, class T, int kCount, bool kAligned, class Cursor>
__device__ __forceinline__ auto feed_rows(const Columns<T, kCount, kAligned>& columns, uint4* ring, int turns,
                                          const Cursor& cursor) {
  return RowFeed<T, kCount, kAligned, kTensors, kDepth, Cursor>(columns, ring, turns, cursor);
}

}  // namespace torchweld
