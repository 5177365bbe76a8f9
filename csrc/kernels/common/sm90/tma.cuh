// Copies between global and shared memory by the tensor memory accelerator. One thread issues each.
#pragma once

#include "kernels/common/sm90/pipeline.cuh"
#include "kernels/common/sm90/tensor_map.h"

namespace torchweld::sm90 {

// An L2 policy for data that is read once: its lines replace each other, and not what other kernels left there.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_descriptor(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.descriptor));
}

// One span of a TensorMap. Tokens count from the span's start; those past its end read as zeros and are not written.
class TmaView {
 public:
  __device__ __forceinline__ TmaView(const TensorMap& map, const TokenSpan& span)
      : descriptor_(&map.descriptor), token_offset_(map.axis_length - span.length) {
    const uint64_t offset =
        span.batch * map.batch_bytes + (span.first - token_offset_ * map.dilation) * map.token_bytes;
    low_ = static_cast<int>(offset % (uint64_t{1} << kHighOffsetShift) >> kLowOffsetShift);
    high_ = static_cast<int>(offset >> kHighOffsetShift);
  }

  __device__ __forceinline__ void load_box(uint32_t destination, int token, int head, int feature,
                                           Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], "
        "[%7];" ::"r"(destination),
        "l"(descriptor_), "r"(feature), "r"(head), "r"(token_offset_ + token), "r"(low_), "r"(high_),
        "r"(barrier.address())
        : "memory");
  }

  __device__ __forceinline__ void load_box(uint32_t destination, int token, int head, int feature, Barrier& barrier,
                                           uint64_t policy) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
        "l"(descriptor_), "r"(feature), "r"(head), "r"(token_offset_ + token), "r"(low_), "r"(high_),
        "r"(barrier.address()), "l"(policy)
        : "memory");
  }

  template <class AnyTile>
  __device__ __forceinline__ void load(AnyTile& tile, int token, int head, Barrier& barrier, int feature = 0) const {
#pragma unroll 1  // producers have few registers
    for (int atom = 0; atom < AnyTile::kAtoms; ++atom) {
      load_box(tile.atom(atom).address(), token, head, feature + atom * AnyTile::kAtomColumns, barrier);
    }
  }

  // Multicasts a box to the same address in several CTAs of a cluster, by default the first two. `blocks` has a bit for
  // each rank, and each CTA's own barrier counts its bytes.
  __device__ __forceinline__ void multicast_box(uint32_t destination, int token, int head, int feature,
                                                Barrier& barrier, uint16_t blocks = 0b11) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
        "[%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
        "l"(descriptor_), "r"(feature), "r"(head), "r"(token_offset_ + token), "r"(low_), "r"(high_),
        "r"(barrier.address()), "h"(blocks)
        : "memory");
  }

  // These bring boxes into L2, for a load whose destination is still in use.
  __device__ __forceinline__ void prefetch_box(int token, int head, int feature) const {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(descriptor_),
                 "r"(feature), "r"(head), "r"(token_offset_ + token), "r"(low_), "r"(high_));
  }

  __device__ __forceinline__ void prefetch(int token, int head, int features, int box_features = 64) const {
#pragma unroll 1
    for (int feature = 0; feature < features; feature += box_features) prefetch_box(token, head, feature);
  }

  template <int kRows>
  __device__ __forceinline__ void store(const Tile<kRows, 64>& tile, int token, int head, int feature) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(descriptor_),
        "r"(feature), "r"(head), "r"(token_offset_ + token), "r"(low_), "r"(high_), "r"(tile.address())
        : "memory");
  }

 private:
  const CUtensorMap* descriptor_;
  int token_offset_, low_, high_;
};

// These move a whole object as it lies, swizzle and all.
template <class Object>
__device__ __forceinline__ void bulk_load(Object& smem, const Object& global, Barrier& barrier) {
  static_assert(sizeof(Object) % 16 == 0 && alignof(Object) % 16 == 0);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   smem_address(&smem)),
               "l"(&global), "n"(sizeof(Object)), "r"(barrier.address())
               : "memory");
}

template <class Object>
__device__ __forceinline__ void bulk_prefetch(const Object& global) {
  static_assert(sizeof(Object) % 16 == 0 && alignof(Object) % 16 == 0);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(&global), "n"(sizeof(Object)));
}

template <class Object>
__device__ __forceinline__ void bulk_store(Object& global, const Object& smem) {
  static_assert(sizeof(Object) % 16 == 0 && alignof(Object) % 16 == 0);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(&global), "r"(smem_address(&smem)),
               "n"(sizeof(Object))
               : "memory");
}

// Adds an object made of floats, or its first `bytes`, to its counterpart in global memory.
template <class Object>
__device__ __forceinline__ void bulk_reduce_add(Object& global, const Object& smem, uint32_t bytes = sizeof(Object)) {
  static_assert(sizeof(Object) % 16 == 0 && alignof(Object) % 16 == 0);
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(&global),
               "r"(smem_address(&smem)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's committed stores have read their shared memory, which must outlive them.
__device__ __forceinline__ void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Until all but the newest `kPending` groups have also reached global memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace torchweld::sm90
