#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/arguments.h"
#include "kernels/common/integer.h"

namespace torchweld::gated_delta_rule {

constexpr int kKeyDim = 128, kValueDim = 128;

struct Params {
  Gpu gpu;
  Dtype dtype;
  int batch, tokens, key_heads, value_heads;
  float scale;
  bool normalize;
  HeadTensor q, k, v;
  AnyFloats g, beta;           // [batch, tokens, value_heads]
  const float* initial_state;  // [batch, value_heads, kKeyDim, kValueDim], as are the other states; null: zeros
  void* workspace;
};

struct ForwardParams : Params {
  HeadTensor out;
  float* final_state;  // null: not wanted
};

struct BackwardParams : Params {
  HeadTensor grad_out;
  const float* grad_final_state;  // null: zeros
  HeadTensor grad_q, grad_k, grad_v;
  AnyFloats grad_g, grad_beta;
  float* grad_initial_state;  // null: not wanted
};

// sm90/chunks.cuh lays the workspace out, and asserts these sizes.
constexpr int kChunk = 64;
constexpr int64_t kWorkspaceAlignment = 1024, kChunkBytes = 17920, kBackwardChunkBytes = 81920;

inline int64_t chunk_records(const Params& params) {
  return int64_t{params.batch} * params.value_heads * ceil_div(params.tokens, kChunk);
}

inline int64_t workspace_bytes(const Params& params, bool backward) {
  return kWorkspaceAlignment + chunk_records(params) * (kChunkBytes + backward * kBackwardChunkBytes);
}

cudaError_t launch_forward_sm90(const ForwardParams& params, cudaStream_t stream);
cudaError_t launch_backward_sm90(const BackwardParams& params, cudaStream_t stream);

}  // namespace torchweld::gated_delta_rule
