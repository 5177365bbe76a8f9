// What the ways to reach a thread's channels share. Each has `for_each_run`, which calls `visit(tokens, streams)`.
//
// `streams.feed(segment, position, turns, end)` gives x from that position on: upwards in forward, and downwards in
// backward, where it also gives grad_out at kHistory tokens later. Outside the positions from 0 to `end` it may give
// anything. `streams.result(token)` is a place to `store` at, which moves by `result_stride()` for each token.
// Backward ends with `leave_partials(partials, sums)` for each tap.
#pragma once

#include "kernels/causal_conv1d/params.h"

namespace torchweld::causal_conv1d {

// A run's part of one sequence. Positions count from the sequence's first token.
struct Segment {
  int sequence, first_token, length;
  int begin, end;

  __device__ __forceinline__ bool ends_sequence() const { return end == length; }
};

// For threads that have one run, and reach global memory on their own.
template <class T>
class OneRun {
 public:
  __device__ __forceinline__ bool exists() const {
    return team_index_ < params_.plan.grid_teams && first_channel < params_.channels;
  }

  __device__ __forceinline__ int result_stride() const { return params_.channels; }
  __device__ __forceinline__ T* result(int token) const {
    return static_cast<T*>(params_.result) + int64_t{token} * params_.channels + first_channel;
  }

  int first_channel;

 protected:
  // A team has `members`, threads or warps, whose channels start `step` apart.
  __device__ __forceinline__ OneRun(const Params& params, uint32_t member, uint32_t members, int step)
      : first_channel(member % members * step), params_(params), team_index_(member / members) {}

  __device__ __forceinline__ Range tokens() const {
    const int first = team_index_ * params_.plan.run_tokens;
    return {first, min(first + params_.plan.run_tokens, params_.tokens)};
  }

  __device__ __forceinline__ const T* at(const TokenTensor& tensor, const Segment& segment, int position) const {
    const int64_t start =
        params_.cu_seqlens.data ? segment.first_token * tensor.token_stride : segment.sequence * tensor.batch_stride;
    return static_cast<const T*>(tensor.data) + first_channel + start + position * tensor.token_stride;
  }

  __device__ __forceinline__ float* own_row(float* partials) const {
    return partials + int64_t{team_index_} * params_.channels + first_channel;
  }

  const Params& params_;

 private:
  int team_index_;
};

}  // namespace torchweld::causal_conv1d
