// The architecture traits of the chunked kernels before and after Hopper. The names are those of Hopper's primitives,
// but a GEMM is mma.sync and finishes at once, and the whole block copies each tile by cp.async just before it is
// needed.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/mma/warp_gemm.cuh"
#include "kernels/common/mma/warpgroup.cuh"

namespace torchweld::gated_delta_rule {
namespace {

constexpr bool kHopper = false;
constexpr int kSmemCapacity = 99 * 1024;  // what consumer GPUs grant a block

template <class AnyTile>
__device__ __forceinline__ auto rows(const AnyTile& tile) {
  return rows_from(tile);
}

template <class AnyTile>
__device__ __forceinline__ auto columns(const AnyTile& tile) {
  return columns_from(tile);
}

template <class T, int kWidth, int kDepth, class B>
__device__ __forceinline__ void wgmma_accumulate(Accumulator<kWidth>& d, const Fragment<T, kDepth>& a, const B& b) {
  warp_gemm<T>(d, a, b);
}

template <class T, int kWidth, class AnyTile, bool kTransposed, class B>
__device__ __forceinline__ void wgmma_accumulate(Accumulator<kWidth>& d, const TileOperand<AnyTile, kTransposed>& a,
                                                 const B& b) {
  warp_gemm<T>(d, TileOperand<AnyTile, kTransposed>{a.tile, warp_row()}, b);
}

template <class T, int kWidth, class A, class B>
__device__ __forceinline__ void wgmma(Accumulator<kWidth>& d, const A& a, const B& b) {
  d = {};
  wgmma_accumulate<T>(d, a, b);
}

template <int kPending = 0, class... Accumulators>
__device__ __forceinline__ void wgmma_wait(Accumulators&...) {}

__device__ __forceinline__ void fence_proxy_async() {}
__device__ __forceinline__ void sync_after_barrier_init() {}
__device__ __forceinline__ void wait_for_tile_stores() {}
template <int kPending>
__device__ __forceinline__ void wait_until_stored() {}
__device__ __forceinline__ void count_stored(int* /*count*/, int /*amount*/) {}
__device__ __forceinline__ void await_count(const int* /*count*/, int /*expected*/) {}
__device__ __forceinline__ bool copies_for(int /*warp*/) { return true; }

template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_dealloc() {}
template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_alloc() {}

// Unlike __syncthreads, warps may reach it from different branches.
__device__ __forceinline__ void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Volatile, or the addresses of every copy are hoisted out of the loop over chunks, and spill.
__device__ __forceinline__ uint32_t copying_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

struct Barrier {
  __device__ __forceinline__ void arrive() {}
  __device__ __forceinline__ Barrier& arrive_expect_tx(uint32_t /*bytes*/) { return *this; }
};

// The block acquires the one stage, starts its copies, and waits for them.
template <int kStages>
struct Pipeline {
  static_assert(kStages == 1);
  Barrier full_barrier;

  __device__ __forceinline__ void init(int /*consumer_warps*/, int /*producer_warps*/ = 0, int /*others*/ = 0) {}
  __device__ __forceinline__ static uint32_t stage(uint32_t /*iteration*/) { return 0; }
  __device__ __forceinline__ void release(uint32_t /*iteration*/) {}

  __device__ __forceinline__ Barrier& acquire(uint32_t /*iteration*/) {
    sync_block();
    return full_barrier;
  }

  __device__ __forceinline__ uint32_t wait(uint32_t /*iteration*/) {
    cp_async_commit();
    cp_async_wait<0>();
    sync_block();
    return 0;
  }
};

struct HeadShape {
  int tokens, heads, features;
};

struct Box {
  int tokens, features = 64;
};

struct TensorMap {
  HeadTensor tensor;
  int features;
};

inline cudaError_t make_tensor_map(TensorMap& map, const HeadTensor& tensor, const HeadShape& shape,
                                   const Box& /*box*/) {
  map = {tensor, shape.features};
  return cudaSuccess;
}

// Tokens count from the span's start. Those past its end, and features past the last, read as zeros and are not
// written.
class TmaView {
 public:
  __device__ __forceinline__ TmaView(const TensorMap& map, const TokenSpan& span) : map_(map), span_(span) {}

  template <class AnyTile>
  __device__ __forceinline__ void load(AnyTile& tile, int token, int head, Barrier& /*full_barrier*/,
                                       int feature = 0) const {
    for_each_vector<AnyTile>(token, head, feature, [&](uint32_t offset, const uint4* vector, bool exists) {
      cp_async(tile.address() + offset, vector, exists);
    });
  }

  template <class AnyTile>
  __device__ __forceinline__ void store(const AnyTile& tile, int token, int head, int feature) const {
    for_each_vector<AnyTile>(token, head, feature, [&](uint32_t offset, uint4* vector, bool exists) {
      if (exists) __stwb(vector, tile.vectors[offset / 16]);
    });
  }

  __device__ __forceinline__ void prefetch(int /*token*/, int /*head*/, int /*features*/, int /*box*/) const {}

 private:
  template <class AnyTile, class Visit>
  __device__ __forceinline__ void for_each_vector(int token, int head, int feature, const Visit& visit) const {
    constexpr int kVectorsInAtom = AnyTile::kAtomColumns / 8;
    const uint32_t thread = copying_thread();
    const int column = thread % kVectorsInAtom * 8, rows_at_once = blockDim.x / kVectorsInAtom;
    int row = thread / kVectorsInAtom;
    uint32_t offset = AnyTile::offset(row, column);
    uint4* first = vector_at(map_.tensor, span_.batch, span_.first + token + row, head, feature + column);
#pragma unroll 1
    for (; row < AnyTile::kRows; row += rows_at_once) {
#pragma unroll
      for (int atom = 0; atom < AnyTile::kColumns; atom += AnyTile::kAtomColumns) {
        visit(AnyTile::moved(offset, 0, atom), first + atom / 8,
              token + row < span_.length && feature + atom + column < map_.features);
      }
      offset = AnyTile::moved(offset, rows_at_once, 0);
      first += rows_at_once / 8 * map_.tensor.token_stride;
    }
  }

  const TensorMap& map_;
  TokenSpan span_;
};

template <class Object>
__device__ __forceinline__ void bulk_load(Object& smem, const Object& global, Barrier& /*full_barrier*/) {
#pragma unroll 1
  for (uint32_t vector = copying_thread(); vector < sizeof(Object) / 16; vector += blockDim.x)
    cp_async(smem_address(&smem) + 16 * vector, reinterpret_cast<const uint4*>(&global) + vector);
}

template <class Object>
__device__ __forceinline__ void bulk_prefetch(const Object& /*global*/) {}

template <class Object>
__device__ __forceinline__ void bulk_store(Object& global, const Object& smem) {
#pragma unroll 1
  for (uint32_t vector = copying_thread(); vector < sizeof(Object) / 16; vector += blockDim.x)
    __stwb(reinterpret_cast<uint4*>(&global) + vector, reinterpret_cast<const uint4*>(&smem)[vector]);
}

// Has the block, which is one warpgroup, copy out the tile that it has just written.
template <class Store>
__device__ __forceinline__ void store_tile(int /*warpgroup*/, const Store& store) {
  __syncthreads();
  store();
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
