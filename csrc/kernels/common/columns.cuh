// For kernels in which a thread keeps the same columns while rows pass by, so that whatever belongs to a column, such
// as a weight or its gradient, stays in registers.
#pragma once

#include "kernels/common/alignment.h"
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

// Only the elements from `begin` to `end`, which may lie outside the vector.
template <class T>
__device__ __forceinline__ void store_part(const Vector<T>& vector, T* address, int begin, int end) {
  constexpr int kSize = kVectorSize<T>;
  if (begin <= 0 && end >= kSize) return vector.store(address);
  if (end <= 0) return;
  const uint32_t wanted = ~0u << max(begin, 0) & ~(~0u << min(end, kSize));
  T elements[kSize];
  memcpy(elements, &vector.bits, sizeof(vector.bits));
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (wanted & 1u << i) address[i] = elements[i];
  }
}

// One thread's `kCount` columns, when `threads` share the first `width` of a row. Rows of any alignment are dealt out
// in elements, and others in vectors. Rows in phase count from the boundary before them, and so lack the first `phase`
// columns. Columns that do not exist read as zero.
template <class T, int kCount, Alignment kAlignment = Alignment::kAligned>
struct Columns {
  static constexpr bool kHasEdges = kAlignment == Alignment::kInPhase;
  static constexpr int kPieceSize = kAlignment == Alignment::kAny ? 1 : kVectorSize<T>;
  static constexpr int kPieces = kCount / kPieceSize;
  using Piece = Vector<T, kPieceSize>;
  using Values = Floats<kCount>;

  int thread, threads, width, phase = 0;

  __device__ __forceinline__ int start_of(int piece) const { return (piece * threads + thread) * kPieceSize; }
  __device__ __forceinline__ int operator[](int i) const { return start_of(i / kPieceSize) + i % kPieceSize; }
  __device__ __forceinline__ bool has(int i) const {
    return kHasEdges ? (*this)[i] >= phase && (*this)[i] < width : start_of(i / kPieceSize) < width;
  }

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
    static_assert(!kHasEdges);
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
      if constexpr (kHasEdges) {
        const int begin = piece == 0 ? pinned(phase - start_of(0)) : 0, end = pinned(width - start_of(piece));
        store_part(Piece::pack(floats), row + start_of(0) + offset, begin, end);
      } else if (offset < width - start_of(0)) {
        Piece::pack(floats).store(row + start_of(0) + offset);
      }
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
      if (kAlignment != Alignment::kAligned || reinterpret_cast<uintptr_t>(elements) % 16 != 0) {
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

}  // namespace torchweld
