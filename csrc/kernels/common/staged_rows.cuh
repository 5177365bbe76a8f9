// Rows of any width and alignment. A warp moves the aligned vectors that cover its rows between global and shared
// memory, and its lanes read and write single elements there. The whole warp must take its turns together.
#pragma once

#include "kernels/common/row_plan.h"
#include "kernels/common/vector_feed.cuh"

namespace torchweld {

// A warp holds one stretch of a wide row, or several narrow rows. A lane's columns are adjacent.
template <class T, int kCount, int kBatch>
struct StagedColumns {
  static constexpr int kVectors = Dealing{kCount, true, kBatch}.ring_bytes(sizeof(T)) / 16;  // for each lane
  static constexpr uint32_t kWarpBytes = kVectors * 16 * kWarpSize;

  static constexpr bool kIsExact = kCount <= 2;  // only rows of just that width are dealt so

  int lanes;  // that share a row
  int width;  // of the stretch; less than 1 for a warp past the row's end
  int count;  // of the lane's columns that exist
  bool may_be_empty = false;

  __device__ __forceinline__ static StagedColumns of(int lanes, int width) {
    const int count = min(max(width - (lane_index() & (lanes - 1)) * kCount, 0), kCount);
    return kIsExact ? StagedColumns{1, kCount, kCount} : StagedColumns{lanes, width, pinned(count)};
  }

  __device__ __forceinline__ int row_in_warp() const { return lane_index() >> __popc(lanes - 1); }
  __device__ __forceinline__ int warp_rows() const { return kBatch * kWarpSize >> __popc(lanes - 1); }
  __device__ __forceinline__ int operator[](int i) const { return (lane_index() & (lanes - 1)) * kCount + i; }
  __device__ __forceinline__ bool has(int i) const { return i < count; }

  // In bytes, of the lane's first element among the warp's rows end to end, and from there to the next of its batch.
  __device__ __forceinline__ int dense_offset() const { return (row_in_warp() * width + (*this)[0]) * sizeof(T); }
  __device__ __forceinline__ int batch_step() const { return kWarpSize * width * sizeof(T); }

  // Such a warp needs no masks, and its lanes all start at the same place in a word.
  __device__ __forceinline__ bool is_full() const { return kCount > kShortRow && width == kWarpSize * kCount; }

  // It lies past the end of a row in several slices, and must not hold up the others with masks.
  __device__ __forceinline__ bool is_empty() const { return may_be_empty && width < 1; }

  // From shared memory, in whole words. The columns that do not exist hold another row's numbers there.
  __device__ __forceinline__ Floats<kCount> load(uint32_t address) const {
    const uint32_t* words = &shared_at<uint32_t>(address & ~3u);
    Floats<kCount> values;
    const auto unpack = [&](int first, const auto& word) {
#pragma unroll
      for (int i = first; i < kCount; i += 2) {
        const float2 pair = unpack_pair<T>(word(i));
        if (i >= 0) values[i] = pair.x;
        if (i + 1 < kCount) values[i + 1] = pair.y;
      }
    };
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = has(i) ? __uint_as_float(words[i]) : 0;
    } else if constexpr (kCount == 1) {
      values[0] = unpack_pair<T>(shared_at<uint16_t>(address)).x;
    } else if (is_empty()) {
      values = {};
    } else if (!is_full()) {
      unpack(0, [&](int i) {
        const uint32_t mask = __funnelshift_lc(~0u, 0, 16 * max(count - i, 0));
        return __funnelshift_r(words[i / 2], words[i / 2 + 1], address % 4 * 8) & mask;
      });
    } else if (address % 4 == 0) {
      unpack(0, [&](int i) { return words[i / 2]; });
    } else {
      unpack(-1, [&](int i) { return words[(i + 1) / 2]; });
    }
    return values;
  }

  __device__ __forceinline__ void store(uint32_t address, const Floats<kCount>& values) const {
    if (is_empty()) return;
    T* const elements = &shared_at<T>(address);
    const auto store_pair = [&](int i) {
      shared_at<uint32_t>(address + i * sizeof(T)) = pack_pair<T>(values[i], values[i + 1]);
    };
    const auto store_pairs = [&](int first) {
#pragma unroll
      for (int i = first; i + 1 < kCount; i += 2) store_pair(i);
    };
    if (sizeof(T) == 2 && kCount % 2 == 0 && width % 2 == 0 && !is_full()) {
      // The row's width is even too, so every row of a dense result starts on a word.
      const int mine = kIsExact ? kCount : pinned(count);
#pragma unroll
      for (int i = 0; i + 1 < kCount; i += 2) {
        if (i < mine) store_pair(i);
      }
    } else if (sizeof(T) == 4 || !is_full()) {
      const int mine = kIsExact ? kCount : pinned(count);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const std::array<T, 2> pair = round_pair<T>(values[i], values[min(i + 1, kCount - 1)]);
        if (i < mine) elements[i] = pair[0];
        if (i + 1 < min(mine, kCount)) elements[i + 1] = pair[1];
      }
    } else if (address % 4 == 0) {
      store_pairs(0);
    } else {
      const std::array<T, 2> ends = round_pair<T>(values[0], values[kCount - 1]);
      elements[0] = ends[0], elements[kCount - 1] = ends[1];
      store_pairs(1);
    }
  }

  __device__ __forceinline__ Floats<kCount> parameter(const AnyFloats& tensor, int first) const {
    return Columns<T, kCount, 1>{0, 1, count}.parameter(tensor, first + (*this)[0]);
  }
};

// As VectorFeed. A source is the start of the stretch. If the rows are `dense`, it is in the first of the warp's rows,
// which are then copied together.
template <class T, int kCount, int kBatch, int kTensors, int kDepth, class Cursor, bool kLags = false>
class StagedFeed {
  using Mine = StagedColumns<T, kCount, kBatch>;
  static constexpr uint32_t kStageBytes = kTensors * Mine::kWarpBytes;
  static_assert(kDepth > 0 && 4 * kDepth <= 32, "a tensor's shifts share a register");

 public:
  __device__ __forceinline__ StagedFeed(const Mine& columns, bool dense, uint4* ring, int turns, const Cursor& cursor)
      : columns_(columns), unrequested_(turns), cursor_(cursor) {
    const int copiers = dense ? kWarpSize : columns.lanes, copier = lane_index() & (copiers - 1);
    const uint32_t slot = shared_address(ring) + threadIdx.x / kWarpSize * kDepth * kStageBytes +
                          (lane_index() - copier) * Mine::kVectors * 16;
    rows_ = dense ? columns.warp_rows() : 1;
    offset_ = copier * 16;
    step_ = copiers * 16;
    bytes_ = pinned(rows_ * columns.width * int{sizeof(T)} - offset_);
    destination_ = pinned(slot + offset_);
    mine_ = pinned(slot + (dense ? columns.dense_offset() : columns[0] * sizeof(T)));
#pragma unroll 1
    for (int turn = 0; turn < kDepth - kLags; ++turn) request();
  }

  __device__ __forceinline__ void take(Floats<kCount> (&rows)[kTensors], int in_batch = 0) {
    if (!kLags && in_batch == 0) await<0>();
    read<0>(rows, in_batch);
    if (in_batch == kBatch - 1) skip();
  }

  __device__ __forceinline__ void peek(Floats<kCount> (&rows)[kTensors]) const {
    await<1>();
    read<1>(rows, 0);
  }

  __device__ __forceinline__ void skip() {
    __syncwarp();
    request();
  }

 private:
  // So many rows may share their last vector with the end of their tensor.
  static constexpr int kRowsNearEnd = 8;

  template <int kAhead>
  __device__ __forceinline__ static void await() {
    wait_for_copies<kDepth - kAhead - 1>();
    __syncwarp();
  }

  template <int kAhead>
  __device__ __forceinline__ void read(Floats<kCount> (&rows)[kTensors], int in_batch) const {
    const uint32_t stage = kAhead == 0 ? stage_ : next_stage<kDepth, kStageBytes>(stage_);
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const uint32_t shift = shifts_[tensor] >> 4 * (kDepth - kAhead - 1) & 15;
      rows[tensor] =
          columns_.load(mine_ + stage + tensor * Mine::kWarpBytes + shift + in_batch * columns_.batch_step());
    }
  }

  __device__ __forceinline__ void request() {
    const std::array<Source, kTensors> sources = cursor_();
    const char* firsts[kTensors];
    int shifts[kTensors];
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      shifts[tensor] = reinterpret_cast<uintptr_t>(sources[tensor].start) % 16;
      shifts_[tensor] = shifts_[tensor] << 4 | shifts[tensor];
      firsts[tensor] = pinned(static_cast<const char*>(sources[tensor].start) + (offset_ - shifts[tensor]));
    }
    const int rows = sources[0].rows;
    const auto destination = [&](int tensor) { return destination_ + stage_ + tensor * Mine::kWarpBytes; };
    if (rows >= rows_ + kRowsNearEnd) [[likely]] {
#pragma unroll
      for (int index = 0; index < kTensors * Mine::kVectors; ++index) {
        const int tensor = index % kTensors, further = index / kTensors * step_;
        copy_async_if(further < bytes_ + shifts[tensor], destination(tensor) + further,
                      firsts[tensor] + static_cast<uint32_t>(further));
      }
    } else if (unrequested_ > 0) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const int bytes =
            rows > 0 ? bytes_ + shifts[tensor] - max(rows_ - rows, 0) * columns_.width * int{sizeof(T)} : 0;
#pragma unroll 1
        for (int further = 0; further < Mine::kVectors * step_; further += step_)
          copy_last_bytes(destination(tensor) + further, firsts[tensor] + further, bytes - further);
      }
    }
    --unrequested_;
    commit_copies();
    stage_ = next_stage<kDepth, kStageBytes>(stage_);
  }

  Mine columns_;
  int unrequested_;
  int rows_;           // that one source stands for
  int offset_, step_;  // of this lane's vectors among those of its source
  int bytes_;          // that the source has from the first of those on, were it aligned
  uint32_t destination_, mine_, stage_ = 0;
  uint32_t shifts_[kTensors] = {};  // how far each turn in flight starts past a boundary, the newest lowest
  Cursor cursor_;
};

// Writes a warp's part of a dense result, once the lanes have put their whole batch. `buffer` has `kWarpBytes`, and
// `start` is that of the stretch in the first of the warp's rows. The result has `rows` from there on.
template <class T, int kCount, int kBatch>
__device__ __forceinline__ void store_staged(const StagedColumns<T, kCount, kBatch>& columns, uint32_t buffer, T* start,
                                             int rows, int in_batch, const Floats<kCount>& values) {
  // The buffer mirrors global memory from the start of a cache line. Whole sectors go out in vectors.
  constexpr int kLineBytes = 128, kSectorBytes = 32;
  const int begin = reinterpret_cast<uintptr_t>(start) % kLineBytes;
  if (in_batch == 0) __syncwarp();
  columns.store(buffer + begin + columns.dense_offset() + in_batch * columns.batch_step(), values);
  if (in_batch < kBatch - 1) return;
  __syncwarp();

  const int lane = lane_index(), end = begin + min(max(rows, 0), columns.warp_rows()) * columns.width * int{sizeof(T)};
  const int first_whole = (begin + kSectorBytes - 1) & -kSectorBytes, last_whole = end & -kSectorBytes;
  char* const line = reinterpret_cast<char*>(start) - begin;
#pragma unroll
  for (int vector = 0; vector < columns.kVectors; ++vector) {
    const int offset = (vector * kWarpSize + lane) * 16;
    T* const destination = reinterpret_cast<T*>(line + static_cast<uint32_t>(lane * 16) + vector * kWarpSize * 16);
    Vector<T>{shared_at<uint4>(buffer + offset)}.store_if((vector > 0 || offset >= first_whole) && offset < last_whole,
                                                          destination);
  }
  // The first lanes take the elements before those sectors, and the next ones those after.
  int edge = begin + lane * sizeof(T);
  if (edge >= first_whole) edge += max(last_whole - first_whole, 0);
  if (edge < end) *reinterpret_cast<T*>(line + static_cast<uint32_t>(edge)) = shared_at<T>(buffer + edge);
}

}  // namespace torchweld
