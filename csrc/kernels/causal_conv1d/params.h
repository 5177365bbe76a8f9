#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "kernels/common/arguments.h"
#include "kernels/common/integer.h"

namespace torchweld::causal_conv1d {

constexpr int kTaps = 4;  // a narrower filter uses the last of them
constexpr int kBlockThreads = 128;

// The blocks that a multiprocessor's registers hold.
constexpr int resident_blocks(bool backward) { return backward ? 2 : 4; }

// [batch, token, channel] with contiguous channels.
struct TokenTensor {
  const void* data;
  int64_t batch_stride, token_stride;
};

// The tokens of the whole batch, end to end, are cut into `runs`. Each has a `team` of threads, which share the
// channels.
struct Plan {
  int team, runs, run_tokens;
};

inline Plan plan_launch(int tokens, int channels, Dtype dtype, bool by_vectors, bool backward, int multiprocessors) {
  const int team = round_up(ceil_div(channels, 16 / size_of(dtype)), by_vectors ? 1 : 32);
  const int resident_runs = std::max(1, multiprocessors * resident_blocks(backward) * kBlockThreads / team);
  // Each run of backward leaves partial sums worth ten tokens.
  const int run_tokens = std::max(ceil_div(tokens, resident_runs), backward ? 16 : 1);
  return {team, ceil_div(tokens, run_tokens), run_tokens};
}

// Results and states are dense.
struct Params {
  Dtype dtype;
  bool by_vectors;  // only if every token's channels, and the weight, start and end on 16-byte boundaries
  bool silu;
  int tokens, batch_tokens;  // of the whole batch, and of one entry
  int sequences, channels, width;
  Plan plan;
  AnyIndices cu_seqlens;  // if absent, the sequences are the batch
  TokenTensor x;
  AnyFloats weight, bias;
  const void* initial_state;  // or null
  void* result;               // out, or the gradient of x
  void* state_result;         // the final state, or the gradient of the initial one; or null

  // Backward only.
  TokenTensor grad_out;
  const void* grad_final_state;  // or null
  AnyFloats grad_weight, grad_bias;
  float* partials;  // [kTaps + 1, runs, channels]: of each tap, and of the bias
};

cudaError_t launch_forward(const Params& params, cudaStream_t stream);
cudaError_t launch_backward(const Params& params, cudaStream_t stream);

}  // namespace torchweld::causal_conv1d
