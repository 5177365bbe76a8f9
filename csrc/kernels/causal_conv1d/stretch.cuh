// A warp's stretch of each token's channels, at any alignment. It passes through shared memory in aligned vectors, one
// for each lane, and lane l has channels l, l + 32 and so on. The whole warp must make every call.
#pragma once

#include "kernels/causal_conv1d/elements.cuh"
#include "kernels/causal_conv1d/plan.h"
#include "kernels/common/async_copy.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"

namespace torchweld::causal_conv1d {

constexpr uint32_t kStretchBytes = kWarpSize * 16;

// One tensor's tokens on their way in. `ring` has kStretchBytes for each stage.
template <class T, int kChannels>
class StretchReader {
 public:
  StretchReader() = default;

  __device__ __forceinline__ StretchReader(const T* first, int64_t stride, int channels, uint32_t ring)
      : next_(reinterpret_cast<const char*>(first) + lane_index() * 16),
        stride_(stride * sizeof(T)),
        bytes_(channels * sizeof(T) - lane_index() * 16),
        ring_(ring),
        read_shift_(reinterpret_cast<uintptr_t>(first)) {}

  // The vectors may reach past the token.
  __device__ __forceinline__ void request(uint32_t stage) const {
    copy_async_if(bytes_ + static_cast<int>(shift()) > 0, ring_ + stage + lane_index() * 16, next_ - shift());
  }
  __device__ __forceinline__ void request_exactly(uint32_t stage) const {
    copy_last_bytes(ring_ + stage + lane_index() * 16, next_ - shift(), bytes_ + shift());
  }
  __device__ __forceinline__ void advance() { next_ += stride_; }

  // Channels that do not exist may hold anything.
  __device__ __forceinline__ Floats<kChannels> read(uint32_t stage) {
    const uint32_t first = ring_ + stage + lane_index() * sizeof(T) + read_shift_ % 16;
    read_shift_ += stride_;
    return read_shared<T, kChannels>(first);
  }

 private:
  __device__ __forceinline__ uint32_t shift() const { return reinterpret_cast<uintptr_t>(next_) % 16; }

  const char* next_ = nullptr;
  int64_t stride_ = 0;
  int bytes_ = 0;  // from this lane's vector to the end of the stretch, were it aligned
  uint32_t ring_ = 0, read_shift_ = 0;
};

// Writes the sectors that lie wholly in the stretch. Neighbours overlap by all but one element of a sector, so that
// leaves only the two ends of a token, which the first and the last stretch write by elements.
template <class T, int kChannels>
class StretchWriter {
 public:
  __device__ __forceinline__ StretchWriter(int channels, bool is_first, bool is_last, uint32_t buffer)
      : buffer_(buffer), starts_(pinned(max(channels * int{sizeof(T)} - kSectorBytes + 1, 0))) {
    const int bytes = channels * sizeof(T), end = lane_index() * sizeof(T) / kSectorBytes;
    edge_ = pinned(end == 0 ? 0 : bytes);
    edge_limit_ = pinned((end == 0 && is_first) || (end == 1 && is_last) ? bytes : 0);
  }

  __device__ __forceinline__ void write(T* first, const Floats<kChannels>& values) const {
    const uint32_t begin = reinterpret_cast<uintptr_t>(first) % kSectorBytes, lane = lane_index();
    char* const sector = reinterpret_cast<char*>(first) - begin;
    __syncwarp();
    write_shared<T>(buffer_ + begin + lane * sizeof(T), values);
    __syncwarp();
    const Vector<T> vector{shared_at<uint4>(buffer_ + lane * 16)};
    vector.store_if(lane / 2 * kSectorBytes - begin < starts_, reinterpret_cast<T*>(sector + lane * 16));
    const uint32_t edge = ((begin + edge_) & ~(kSectorBytes - 1u)) | lane * uint32_t{sizeof(T)} % kSectorBytes;
    if (edge - begin < edge_limit_) *reinterpret_cast<T*>(sector + edge) = shared_at<T>(buffer_ + edge);
  }

 private:
  uint32_t buffer_;
  uint32_t starts_;             // the offsets in the stretch at which a whole sector may start
  uint32_t edge_, edge_limit_;  // the end that this lane writes, and the stretch's size if it does
};

}  // namespace torchweld::causal_conv1d
