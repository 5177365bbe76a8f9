// The two ways in which a thread reaches its channels. Each has `for_each_run`, which calls `visit(tokens, streams)`.
//
// `streams.feed(segment, position, turns, end)` gives x from that position on: upwards in forward, and downwards in
// backward, where it also gives grad_out at kHistory tokens later. Outside the positions from 0 to `end` it may give
// anything. `streams.result(token)` is a place to `store` at, which moves by `result_stride()` for each token.
#pragma once

#include "kernels/causal_conv1d/panel.cuh"
#include "kernels/causal_conv1d/params.h"
#include "kernels/common/vector_feed.cuh"

namespace torchweld::causal_conv1d {

// A run's part of one sequence. Positions count from the sequence's first token.
struct Segment {
  int sequence, first_token, length;
  int begin, end;

  __device__ __forceinline__ bool ends_sequence() const { return end == length; }
};

// A thread has 16 bytes' worth of channels, and one run.
template <class Element, bool kBackward>
class ByVectors {
  static constexpr int kTensors = 1 + kBackward, kDepth = 12;

 public:
  using T = Element;
  static constexpr int kChannels = kVectorSize<T>, kThreads = kVectorBlock, kBlocks = resident_blocks(kBackward);

  __device__ __forceinline__ explicit ByVectors(const Params& params) : params_(params) {
    const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
    team_index = thread / params.plan.team;
    first_channel = thread % params.plan.team * kChannels;
  }

  __device__ __forceinline__ bool exists() const {
    return team_index < params_.plan.grid_teams && first_channel < params_.channels;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    const int first = team_index * params_.plan.run_tokens;
    if (exists()) visit(Range{first, min(first + params_.plan.run_tokens, params_.tokens)}, *this);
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

  __device__ __forceinline__ int result_stride() const { return params_.channels; }
  __device__ __forceinline__ T* result(int token) const {
    return static_cast<T*>(params_.result) + int64_t{token} * params_.channels + first_channel;
  }
  __device__ __forceinline__ static void store(T* place, const Floats<kChannels>& values) {
    Vector<T>::pack(values).store(place);
  }

  int team_index, first_channel;

 private:
  __device__ __forceinline__ const T* at(const TokenTensor& tensor, const Segment& segment, int position) const {
    const int64_t start =
        params_.cu_seqlens.data ? segment.first_token * tensor.token_stride : segment.sequence * tensor.batch_stride;
    return static_cast<const T*>(tensor.data) + first_channel + start + position * tensor.token_stride;
  }

  const Params& params_;
};

// A thread has one channel, and a run in each of its block's tiles. Those pass through shared memory both ways.
template <class Element, bool kBackward>
class ByPanels {
  static constexpr int kTensors = 1 + kBackward;

 public:
  using T = Element;
  static constexpr int kChannels = 1, kThreads = largest_panel_block(kBackward), kBlocks = 2;

  struct Feed {
    uint32_t addresses[kTensors];
    const Params& params;

    __device__ __forceinline__ void take(Floats<1> (&rows)[kTensors]) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        rows[tensor][0] = Panel<T>::read(addresses[tensor]);
        addresses[tensor] += (kBackward ? -1 : 1) * params.input_panels[tensor].pitch;
      }
    }
  };

  // Each address is that of the thread's channel in token 0.
  struct Streams {
    uint32_t inputs[kTensors], results;
    const Params& params;

    __device__ __forceinline__ Feed feed(const Segment& segment, int position, int /*turns*/, int /*end*/) const {
      Feed feed{.params = params};
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const uint32_t token = segment.first_token + position + tensor * kHistory;
        feed.addresses[tensor] = inputs[tensor] + token * params.input_panels[tensor].pitch;
      }
      return feed;
    }

    __device__ __forceinline__ int result_stride() const { return params.result_panel.pitch; }
    __device__ __forceinline__ uint32_t result(uint32_t token) const { return results + token * result_stride(); }
    __device__ __forceinline__ static void store(uint32_t place, const Floats<1>& values) {
      Panel<T>::write(place, values[0]);
    }
  };

  __device__ __forceinline__ explicit ByPanels(const Params& params) : params_(params) {
    const Plan& plan = params.plan;
    team_in_block_ = threadIdx.x / plan.team;
    first_team_ = blockIdx.x / plan.slices * plan.teams;
    slice_start_ = blockIdx.x % plan.slices * plan.team;
    team_index = first_team_ + team_in_block_;
    first_channel = slice_start_ + threadIdx.x % plan.team;
  }

  __device__ __forceinline__ bool exists() const {
    return team_in_block_ < params_.plan.teams && first_channel < params_.channels;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    const Plan& plan = params_.plan;
    Streams streams{.params = params_};
    int begin = first_team_ * plan.run_tokens;
    int stage = 0;
    start_loading(begin, stage);
#pragma unroll 1
    while (begin < params_.tokens) {
      const Panel<T> result(params_.result_panel, static_cast<T*>(params_.result) + slice_start_, params_.channels,
                            within_batch(begin, begin + plan.tile_tokens()), slice_channels());
      streams.results = result.address(0, first_channel - slice_start_);
      const int first = begin + team_in_block_ * plan.run_tokens;
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor)
        streams.inputs[tensor] = input_panel(tensor, begin, stage).address(0, first_channel - slice_start_);
      begin += plan.grid_teams * plan.run_tokens;
      stage ^= params_.second_stage;
      wait_for_copies<0>();
      __syncthreads();
      if (params_.second_stage && begin < params_.tokens) start_loading(begin, stage);
      if (exists() && first < params_.tokens) visit(within_batch(first, first + plan.run_tokens), streams);
      __syncthreads();
      if (!params_.second_stage && begin < params_.tokens) start_loading(begin, stage);
      result.store();
    }
  }

  int team_index, first_channel;

 private:
  __device__ __forceinline__ int slice_channels() const {
    return min(params_.plan.team, params_.channels - slice_start_);
  }
  __device__ __forceinline__ Range within_batch(int begin, int end) const {
    return {max(begin, 0), min(end, params_.tokens)};
  }

  __device__ __forceinline__ Range read_for(int begin) const {
    return within_batch(begin - kHistory, begin + params_.plan.tile_tokens() + kBackward * kHistory);
  }
  __device__ __forceinline__ Panel<T> input_panel(int tensor, int begin, int stage) const {
    const TokenTensor& input = tensor == 0 ? params_.x : params_.grad_out;
    return {params_.input_panels[tensor],
            static_cast<const T*>(input.data) + slice_start_,
            input.token_stride,
            read_for(begin),
            slice_channels(),
            stage};
  }

  __device__ __forceinline__ void start_loading(int begin, int stage) const {
    constexpr int kTokensNearEnd = 8;  // so many may share their last vector with the end of their tensor
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor)
      input_panel(tensor, begin, stage).start_loading(read_for(begin).end + kTokensNearEnd > params_.tokens);
    commit_copies();
  }

  const Params& params_;
  int team_in_block_, first_team_, slice_start_;
};

}  // namespace torchweld::causal_conv1d
