// A feed hands a thread its columns of `kTensors` rows at each turn, and keeps the next `kDepth` turns on their way to
// a ring in shared memory. Each call of the `Cursor`, which is copied, gives the next turn's sources. Every turn must
// be taken. This one is for aligned rows; staged_rows.cuh has the other.
//
// If it lags, a `peek` at the next turn's rows comes before each `take`. Before all that come a `peek` at the first
// rows and a `skip`. A peek past the last turn may give anything.
#pragma once

#include <array>

#include "kernels/common/async_copy.cuh"
#include "kernels/common/columns.cuh"

namespace torchweld {

struct Source {
  const void* start;  // of what this thread copies
  int rows;           // that the tensor has from there on; with none, it reads as zero
};

template <int kDepth, uint32_t kStageBytes>
__device__ __forceinline__ uint32_t next_stage(uint32_t stage) {
  return stage == (kDepth - 1) * kStageBytes ? 0 : stage + kStageBytes;
}

// A thread reads only what it copied itself, and so needs no barrier.
template <class T, int kCount, int kTensors, int kDepth, class Cursor, bool kLags = false>
class VectorFeed {
  using Mine = Columns<T, kCount>;
  static constexpr int kVectors = Mine::kPieces;
  static constexpr uint32_t kVectorBytes = sizeof(uint4) * kWarpSize, kStageBytes = kTensors * kVectors * kVectorBytes;

 public:
  // `ring` has kDepth * kTensors * kCount elements for each thread of the block.
  __device__ __forceinline__ VectorFeed(const Mine& columns, uint4* ring, int turns, const Cursor& cursor)
      : columns_(columns),
        ring_(pinned(shared_address(ring + lane_index()) + threadIdx.x / kWarpSize * kDepth * kStageBytes)),
        unrequested_(turns),
        cursor_(cursor) {
#pragma unroll 1
    for (int turn = 0; turn < kDepth - kLags; ++turn) request();
  }

  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors], int /*in_batch*/ = 0) {
    if constexpr (!kLags) wait_for_copies<kDepth - 1>();
    read(rows, stage_);
    request();
  }

  __device__ __forceinline__ void peek(Floats<kCount> (&rows)[kTensors]) const {
    wait_for_copies<kDepth - 2>();
    read(rows, next_stage<kDepth, kStageBytes>(stage_));
  }

  __device__ __forceinline__ void skip() { request(); }

 private:
  __device__ __forceinline__ void read(Floats<kCount> (&rows)[kTensors], uint32_t stage) const {
    Vector<T> pieces[kTensors][kVectors];
#pragma unroll
    for (int index = 0; index < kTensors * kVectors; ++index) {
      const int tensor = index / kVectors, vector = index % kVectors;
      pieces[tensor][vector].bits = shared_at<uint4>(slot(stage, tensor, vector));
    }
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) rows[tensor] = Mine::unpack(pieces[tensor]);
  }

  __device__ __forceinline__ uint32_t slot(uint32_t stage, int tensor, int vector) const {
    return ring_ + stage + (tensor * kVectors + vector) * kVectorBytes;
  }

  __device__ __forceinline__ void request() {
    const std::array<Source, kTensors> sources = cursor_();
    if (unrequested_-- > 0) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const uint4* start = static_cast<const uint4*>(sources[tensor].start);
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          const bool exists = sources[tensor].rows > 0 && columns_.has(vector * kVectorSize<T>);
          copy_async(slot(stage_, tensor, vector), start + static_cast<uint32_t>(vector * columns_.threads), exists);
        }
      }
    }
    commit_copies();
    stage_ = next_stage<kDepth, kStageBytes>(stage_);
  }

  Mine columns_;
  uint32_t ring_, stage_ = 0;
  int unrequested_;
  Cursor cursor_;
};

}  // namespace torchweld
