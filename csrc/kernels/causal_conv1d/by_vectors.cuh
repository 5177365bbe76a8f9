// A thread has 16 bytes' worth of channels.
#pragma once

#include "kernels/causal_conv1d/traffic.cuh"
#include "kernels/common/vector_feed.cuh"

namespace torchweld::causal_conv1d {

template <class Element, bool kBackward>
class ByVectors : public OneRun<Element> {
  using OneRun<Element>::params_;
  using OneRun<Element>::at;
  static constexpr int kTensors = 1 + kBackward, kDepth = 12;

 public:
  using T = Element;
  static constexpr int kChannels = kVectorSize<T>, kThreads = kVectorBlock, kBlocks = resident_blocks(kBackward, true);
  static constexpr bool kIsVector = true;

  __device__ __forceinline__ explicit ByVectors(const Params& params)
      : OneRun<T>(params, blockIdx.x * kThreads + threadIdx.x, params.plan.team, kChannels) {}

  __device__ __forceinline__ static Columns<T, kChannels> own() { return {0, 1, kChannels}; }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    if (this->exists()) visit(this->tokens(), *this);
  }

  __device__ __forceinline__ auto feed(const Segment& segment, int position, int turns, int end) const {
    constexpr int kStep = kBackward ? -1 : 1;
    __shared__ uint4 ring[kTensors * kDepth * kThreads];
    position -= kStep;
    const auto cursor = [position, end, x_step = kStep * params_.x.token_stride,
                         grad_step = kStep * params_.grad_out.token_stride, x = at(params_.x, segment, position),
                         grad_out = at(params_.grad_out, segment, position + kHistory)]() mutable {
      position += kStep;
      std::array<Source, kTensors> sources{Source{x += x_step, position >= 0}};
      if constexpr (kBackward) sources[1] = {grad_out += grad_step, position + kHistory < end};
      return sources;
    };
    return VectorFeed<T, kChannels, kTensors, kDepth, std::decay_t<decltype(cursor)>>({0, 1, kChannels}, ring, turns,
                                                                                      cursor);
  }

  __device__ __forceinline__ static void store(T* place, const Floats<kChannels>& values) {
    Vector<T>::pack(values).store(place);
  }

  __device__ __forceinline__ void leave_partials(float* partials, const Floats<kChannels>& sums) const {
    if (this->exists()) Columns<float, kChannels>{0, 1, kChannels}.store(this->own_row(partials), sums);
  }
};

}  // namespace torchweld::causal_conv1d
