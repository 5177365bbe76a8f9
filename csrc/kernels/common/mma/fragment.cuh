// Matrices spread over a warp's registers as the tensor cores want them; mma.sync and wgmma agree on the layout.
//
// A warp holds 16 rows. A thread holds two of them, `half` 0 and 1, and in each a quarter of the columns, counted by
// `slot`. The four adjacent lanes that share a row are its quad.
#pragma once

#include "kernels/common/device/numeric.cuh"
#include "kernels/common/device/reduce.cuh"
#include "kernels/common/mma/tile.cuh"

namespace torchweld {

constexpr int kQuad = 4;

__device__ __forceinline__ int row_in_warp(int half) { return lane_index() / kQuad + 8 * half; }

// A slot's column is a constant distance from the thread's first.
__device__ __forceinline__ int first_column() { return 2 * (lane_index() % kQuad); }
__device__ __forceinline__ constexpr int column_distance(int slot) { return slot / 2 * 8 + slot % 2; }
__device__ __forceinline__ int column_of(int slot) { return first_column() + column_distance(slot); }

template <int Columns>
struct Accumulator {
  static constexpr int kSlots = Columns / 4;
  float values[Columns / 2];

  __device__ __forceinline__ float& operator()(int half, int slot) {
    return values[slot / 2 * 4 + half * 2 + slot % 2];
  }
  __device__ __forceinline__ float operator()(int half, int slot) const {
    return values[slot / 2 * 4 + half * 2 + slot % 2];
  }

  // Calls `visit(value, half, slot)`.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int index = 0; index < Columns / 2; ++index) visit(values[index], index / 2 % 2, index / 4 * 2 + index % 2);
  }

  template <class ValueAt>
  __device__ __forceinline__ static Accumulator of(const ValueAt& value_at) {
    Accumulator filled;
    filled.for_each([&](float& value, int half, int slot) { value = value_at(half, slot); });
    return filled;
  }
};

// The A operand of an MMA, in 16 bits.
template <class T, int Columns>
struct Fragment {
  static constexpr int kDepth = Columns;
  uint32_t pairs[Columns / 4];

  __device__ __forceinline__ float operator()(int half, int slot) const {
    const float2 pair = unpack_pair<T>(pairs[slot / 2 * 2 + half]);
    return slot % 2 == 0 ? pair.x : pair.y;
  }
};

// Rounds `value_at(half, slot)`. In FP8 a thread's slots stay its own, which permutes each 16 columns: the other
// operand must list them as 0, 1, 8, 9, 2, 3, 10, 11 and so on.
template <class T, int kColumns, class ValueAt>
__device__ __forceinline__ Fragment<T, kColumns> make_fragment(const ValueAt& value_at) {
  Fragment<T, kColumns> fragment;
#pragma unroll
  for (int index = 0; index < kColumns / 4; ++index) {
    const int half = index % 2, slot = index / 2 * 2 * kNumbersInElement<T>;
    if constexpr (kNumbersInElement<T> == 1) {
      fragment.pairs[index] = pack_pair<T>(value_at(half, slot), value_at(half, slot + 1));
    } else {
      fragment.pairs[index] = pack_float8(value_at(half, slot), value_at(half, slot + 1), value_at(half, slot + 2),
                                          value_at(half, slot + 3));
    }
  }
  return fragment;
}

template <class T, int kColumns>
__device__ __forceinline__ Fragment<T, kColumns> to_fragment(const Accumulator<kColumns>& accumulator) {
  return make_fragment<T, kColumns>(accumulator);
}

// This thread's share of a vector with one number for each column.
template <int kColumns>
struct PerColumn {
  float values[kColumns / 4];

  __device__ __forceinline__ explicit PerColumn(const float (&vector)[kColumns]) {
#pragma unroll
    for (int slot = 0; slot < kColumns / 4; slot += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(vector + column_of(slot));
      values[slot] = pair.x;
      values[slot + 1] = pair.y;
    }
  }

  __device__ __forceinline__ float operator[](int slot) const { return values[slot]; }
};

// The same, left in memory to spare registers.
template <int kColumns>
struct PerColumnInMemory {
  const float2* pairs;

  __device__ __forceinline__ explicit PerColumnInMemory(const float (&vector)[kColumns])
      : pairs(reinterpret_cast<const float2*>(vector + first_column())) {}

  __device__ __forceinline__ float operator[](int slot) const {
    const float2 pair = pairs[slot / 2 * kQuad];
    return slot % 2 == 0 ? pair.x : pair.y;
  }
};

// This lane's ldmatrix or stmatrix address for a 16 x 16 block of a tile: the 16 rows or, if `kTransposed`, columns
// from `first + vector`, at the 16 K indices from 16 * step. An MMA's B operand (`kRight`) takes the four 8 x 8
// matrices in another order.
template <bool kTransposed, bool kRight = false, class AnyTile>
__device__ __forceinline__ uint32_t matrix_row_address(const AnyTile& tile, uint32_t first, int step, int vector = 0) {
  const uint32_t lane = lane_index(), row = lane % 8;
  const uint32_t across = kRight ? lane / 16 * 8 : lane & 8, along = kRight ? lane & 8 : lane / 16 * 8;
  if constexpr (kTransposed) {
    return tile.address() + AnyTile::moved(AnyTile::offset(along + row, first + across), 16 * step, vector);
  } else {
    return tile.address() + AnyTile::moved(AnyTile::offset(first + across + row, along), vector, 16 * step);
  }
}

template <bool kTransposed>
__device__ __forceinline__ void ldmatrix(uint32_t* pairs, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
template <bool kTransposed>
__device__ __forceinline__ void stmatrix(const uint32_t* pairs, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}
#endif

template <class T, bool kTransposed = false, int kTileRows, int kTileColumns, int kAtomColumns>
__device__ __forceinline__ auto load_fragment(const Tile<kTileRows, kTileColumns, kAtomColumns>& tile, int first) {
  constexpr int kColumns = kTransposed ? kTileRows : kTileColumns;
  Fragment<T, kColumns> fragment;
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    ldmatrix<kTransposed>(fragment.pairs + 4 * step, matrix_row_address<kTransposed>(tile, first, step));
  }
  return fragment;
}

// Transposes the 8 x 8 numbers of which each lane holds a pair.
__device__ __forceinline__ void movmatrix_transpose(uint32_t& pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
}

// The fragment's columns go to the places from 16 * first_step.
template <bool kTransposed = false, class T, int kColumns, class AnyTile>
__device__ __forceinline__ void store_fragment(const Fragment<T, kColumns>& fragment, AnyTile& tile, int first,
                                               int first_step = 0) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#pragma unroll
  for (int index = 0; index < kColumns / 4; ++index) {
    const int across = first + index % 2 * 8, along = 16 * first_step + index / 2 * 8, row = lane_index() / kQuad;
    uint32_t pair = fragment.pairs[index];
    if constexpr (kTransposed) movmatrix_transpose(pair);
    const uint32_t offset = kTransposed ? AnyTile::moved(AnyTile::offset(row, across), along, 0)
                                        : AnyTile::moved(AnyTile::offset(across + row, 0), 0, along);
    reinterpret_cast<uint32_t*>(tile.vectors)[offset / 4 + lane_index() % kQuad] = pair;
  }
#else
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    stmatrix<kTransposed>(fragment.pairs + 4 * step, matrix_row_address<kTransposed>(tile, first, first_step + step));
  }
#endif
}

// These store and load a fragment in register order, as `slots[...][thread in group]`. That passes it to another group
// of warps that holds the same rows.
template <class T, int kColumns, int kThreads>
__device__ __forceinline__ void store_raw_fragment(const Fragment<T, kColumns>& fragment,
                                                   uint4 (&slots)[kColumns / 16][kThreads]) {
#pragma unroll
  for (int step = 0; step < kColumns / 16; ++step) {
    const uint32_t* pairs = fragment.pairs + 4 * step;
    slots[step][threadIdx.x % kThreads] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

template <class AnyFragment, int kThreads>
__device__ __forceinline__ AnyFragment load_raw_fragment(const uint4 (&slots)[AnyFragment::kDepth / 16][kThreads]) {
  AnyFragment fragment;
#pragma unroll
  for (int step = 0; step < AnyFragment::kDepth / 16; ++step) {
    const uint4 pairs = slots[step][threadIdx.x % kThreads];
    memcpy(fragment.pairs + 4 * step, &pairs, sizeof(pairs));
  }
  return fragment;
}

// Rounds one of this thread's rows, times `factor`, and calls `write(column, vector)` with 16 adjacent bytes at a time.
// The quad exchanges values to make such vectors, so the whole warp must call.
template <class T, int kColumns, class Write>
__device__ __forceinline__ void write_row(const Accumulator<kColumns>& accumulator, int half, float factor,
                                          const Write& write) {
  const int place = lane_index() % kQuad;
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    uint32_t pairs[kQuad];
#pragma unroll
    for (int vector = 0; vector < kQuad; ++vector) {
      const int slot = min(column / 4 + 2 * vector, kColumns / 4 - 2);
      pairs[vector] = pack_pair<T>(accumulator(half, slot) * factor, accumulator(half, slot + 1) * factor);
    }
#pragma unroll
    for (int bit = 1; bit < kQuad; bit *= 2) {
#pragma unroll
      for (int low = 0; low < kQuad; ++low) {
        if (low & bit) continue;
        const bool upper = place & bit;
        const uint32_t received = __shfl_xor_sync(kFullWarpMask, upper ? pairs[low] : pairs[low + bit], bit);
        pairs[low] = upper ? received : pairs[low];
        pairs[low + bit] = upper ? pairs[low + bit] : received;
      }
    }
    if (column + 32 <= kColumns || column + 8 * place < kColumns)
      write(column + 8 * place, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

// The 16 bytes of a HeadTensor that start at `feature`.
__device__ __forceinline__ uint4* vector_at(const HeadTensor& tensor, int batch, int token, int head, int feature = 0) {
  return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + batch * tensor.batch_stride +
                                  token * tensor.token_stride + head * tensor.head_stride + feature);
}

}  // namespace torchweld
