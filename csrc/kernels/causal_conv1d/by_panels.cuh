// A thread has one channel, and a run in each of its block's tiles. Those pass through shared memory both ways.
#pragma once

#include "kernels/causal_conv1d/elements.cuh"
#include "kernels/causal_conv1d/panel.cuh"
#include "kernels/causal_conv1d/traffic.cuh"
#include "kernels/common/columns.cuh"

namespace torchweld::causal_conv1d {

template <class Element, bool kBackward>
class ByPanels {
  static constexpr int kTensors = 1 + kBackward;

 public:
  using T = Element;
  static constexpr int kChannels = 1, kThreads = largest_panel_block(kBackward), kBlocks = 2;
  static constexpr bool kIsVector = false;

  struct Feed {
    uint32_t addresses[kTensors];
    const Params& params;

    __device__ __forceinline__ void take(Floats<1> (&rows)[kTensors]) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        rows[tensor] = read_shared<T, 1>(addresses[tensor]);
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
      write_shared<T>(place, values);
    }
  };

  __device__ __forceinline__ explicit ByPanels(const Params& params) : params_(params) {
    const Plan& plan = params.plan;
    team_in_block_ = threadIdx.x / plan.team;
    grid_tiles_ = gridDim.x / plan.slices;
    slice_start_ = blockIdx.x % plan.slices * plan.team;
    first_channel = slice_start_ + threadIdx.x % plan.team;
  }

  __device__ __forceinline__ static Columns<T, 1, 1> own() { return {0, 1, 1}; }
  __device__ __forceinline__ bool exists() const {
    return team_in_block_ < params_.plan.teams && first_channel < params_.channels;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Visit& visit) const {
    const Plan& plan = params_.plan;
    Streams streams{.params = params_};
    int index = blockIdx.x / plan.slices;
    Range tile = plan.tile(index, params_.tokens);
    start_loading(tile, streams);
#pragma unroll 1
    while (tile.size() > 0) {
      const Panel<T> result(params_.result_panel, static_cast<T*>(params_.result) + slice_start_, params_.channels,
                            tile, slice_channels());
      streams.results = result.address(0, first_channel - slice_start_);
      const int first = tile.begin + team_in_block_ * plan.run_tokens;
      wait_for_copies<0>();
      __syncthreads();
      if (exists() && first < tile.end) visit(Range{first, min(first + plan.run_tokens, tile.end)}, streams);
      __syncthreads();
      tile = plan.tile(index += grid_tiles_, params_.tokens);
      if (tile.size() > 0) start_loading(tile, streams);
      result.store();
    }
  }

  // The block adds its teams' sums, in order, where its panels were. It must call as a whole.
  __device__ __forceinline__ void leave_partials(float* partials, const Floats<1>& sums) const {
    extern __shared__ uint4 memory[];
    float* of_threads = reinterpret_cast<float*>(memory);
    __syncthreads();
    of_threads[threadIdx.x] = sums[0];
    __syncthreads();
    if (!exists() || team_in_block_ > 0) return;
    double total = 0;
#pragma unroll 4
    for (int team = 0; team < params_.plan.teams; ++team) total += of_threads[team * params_.plan.team + threadIdx.x];
    partials[int64_t{blockIdx.x / params_.plan.slices} * params_.channels + first_channel] = total;
  }

  int first_channel;

 private:
  __device__ __forceinline__ int slice_channels() const {
    return min(params_.plan.team, params_.channels - slice_start_);
  }

  __device__ __forceinline__ void start_loading(Range tile, Streams& streams) const {
    constexpr int kTokensNearEnd = 8;  // so many may share their last vector with the end of their tensor
    const Range read{max(tile.begin - kHistory, 0), min(tile.end + kBackward * kHistory, params_.tokens)};
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const TokenTensor& input = tensor == 0 ? params_.x : params_.grad_out;
      const Panel<T> panel(params_.input_panels[tensor], static_cast<const T*>(input.data) + slice_start_,
                           input.token_stride, read, slice_channels());
      panel.start_loading(read.end + kTokensNearEnd > params_.tokens);
      streams.inputs[tensor] = panel.address(0, first_channel - slice_start_);
    }
    commit_copies();
  }

  const Params& params_;
  int team_in_block_, grid_tiles_, slice_start_;
};

}  // namespace torchweld::causal_conv1d
