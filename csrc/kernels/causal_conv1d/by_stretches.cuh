// A warp has a stretch of channels.
#pragma once

#include "kernels/causal_conv1d/stretch.cuh"
#include "kernels/causal_conv1d/traffic.cuh"
#include "kernels/common/columns.cuh"

namespace torchweld::causal_conv1d {

template <class Element, bool kBackward>
class ByStretches : public OneRun<Element> {
  using OneRun<Element>::params_;
  static constexpr int kTensors = 1 + kBackward, kStep = kBackward ? -1 : 1;
  static constexpr uint32_t kStages = 8, kRingBytes = kStages * kStretchBytes;

 public:
  using T = Element;
  static constexpr int kChannels = stretch_channels(sizeof(T));
  static constexpr int kThreads = kVectorBlock, kBlocks = resident_blocks(kBackward, false);
  static constexpr bool kIsVector = false;

  struct Feed {
    StretchReader<T, kChannels> readers[kTensors];
    int position;
    Range wanted, plain;  // of x; and where every tensor has a token, and one after it
    uint32_t stage = 0;

    // The stage that was read a turn ago is free.
    __device__ __forceinline__ void take(Floats<kChannels> (&rows)[kTensors]) {
      wait_for_copies<kStages - 2>();
      __syncwarp();
      request();
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) rows[tensor] = readers[tensor].read(stage);
    }

    __device__ __forceinline__ void request() {
      if (static_cast<uint32_t>(position - plain.begin) < static_cast<uint32_t>(plain.size())) [[likely]] {
#pragma unroll
        for (const auto& reader : readers) reader.request(stage);
      } else if (position >= wanted.begin) {
#pragma unroll
        for (int tensor = 0; tensor < kTensors; ++tensor) {
          const int own = position + tensor * kHistory;
          if (own >= 0 && own < wanted.end) readers[tensor].request_exactly(stage);
        }
      }
      commit_copies();
#pragma unroll
      for (auto& reader : readers) reader.advance();
      position += kStep;
      stage = (stage + kStretchBytes) % kRingBytes;
    }
  };

  // The shuffle tells the compiler that a warp's lanes branch alike.
  __device__ __forceinline__ explicit ByStretches(const Params& params)
      : OneRun<T>(params, __shfl_sync(kWholeWarp, (blockIdx.x * kThreads + threadIdx.x) / kWarpSize, 0),
                  params.plan.slices, params.plan.stretch_step),
        channels_(min(params.plan.stretch_step + stretch_overlap(sizeof(T)), params.channels - this->first_channel)),
        writer_(channels_, this->first_channel == 0, this->first_channel + channels_ == params.channels,
                memory() + kTensors * kRingBytes) {}

  __device__ __forceinline__ Columns<T, kChannels, 1> own() const { return {lane_index(), kWarpSize, channels_}; }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    if (this->exists()) visit(this->tokens(), *this);
  }

  __device__ __forceinline__ Feed feed(const Segment& segment, int position, int turns, int end) const {
    const int lowest = kBackward ? position - turns + 1 : position, first_plain = max(lowest, 0);
    const int plain_end = min(end, segment.length - 1) - kBackward * kHistory;
    Feed feed{.position = position, .wanted = {lowest, end}, .plain = {first_plain, max(plain_end, first_plain)}};
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const TokenTensor& input = tensor == 0 ? params_.x : params_.grad_out;
      feed.readers[tensor] = {this->at(input, segment, position + tensor * kHistory), kStep * input.token_stride,
                              channels_, memory() + tensor * kRingBytes};
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t stage = 1; stage < kStages; ++stage) feed.request();
    return feed;
  }

  __device__ __forceinline__ void store(T* place, const Floats<kChannels>& values) const {
    writer_.write(place, values);
  }

  // Where stretches overlap, both write the same sums.
  __device__ __forceinline__ void leave_partials(float* partials, const Floats<kChannels>& sums) const {
    if (this->exists()) own().scatter(this->own_row(partials), sums);
  }

 private:
  __device__ __forceinline__ static uint32_t memory() {
    __shared__ uint4 of_warps[kThreads / kWarpSize][(kTensors * kRingBytes + kStretchBytes) / sizeof(uint4)];
    return shared_address(of_warps[threadIdx.x / kWarpSize]);
  }

  int channels_;
  StretchWriter<T, kChannels> writer_;
};

}  // namespace torchweld::causal_conv1d
