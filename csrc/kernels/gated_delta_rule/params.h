#pragma once

#include <cuda_runtime_api.h>

#include "kernels/gated_delta_rule/plan.h"

namespace torchweld::gated_delta_rule {

constexpr float kNormEpsilon = 1e-6f;

struct Params {
  Gpu gpu;
  Dtype dtype;
  Sizes sizes;
  // The batch stride of the gates and the WY transforms, in tokens. It exceeds `sizes.tokens` in a strip of tokens.
  int entry_tokens;
  float scale;
  bool normalize;
  HeadTensor q, k, v;
  AnyFloats g, beta;           // [batch, tokens, value_heads]; channel gates add an axis [key_dim], and are aligned
  AnyFloats a_log, gate_bias;  // without a_log, g is the logarithm of the decay itself
  float gate_lower_bound;      // 0: none
  AnyIndices cu_seqlens;
  const float* initial_state;  // [sequences, value_heads, key_dim, value_dim], as are the other states; null: zeros
  Plan plan;

  TORCHWELD_HOST_DEVICE int64_t gate_index(const TokenSpan& span, int token, int value_head) const {
    return (int64_t{span.batch} * entry_tokens + span.first + token) * sizes.value_heads + value_head;
  }

  TORCHWELD_HOST_DEVICE int& finished_in_group(int batch, int chunk_in_entry, int value_head) const {
    const int chunk_group = chunk_in_entry / Progress::kGroupChunks;
    return reinterpret_cast<int*>(plan.progress +
                                  1)[(chunk_group * sizes.batch + batch) * sizes.value_heads + value_head];
  }

  // The counter of the group that ends after so many steps.
  TORCHWELD_HOST_DEVICE int& saved_in_group(int steps, int batch, int key_head) const {
    const int64_t step_group = steps / SavedSteps::kGroupSteps - 1;
    return plan.saved_steps[(step_group * sizes.batch + batch) * sizes.key_heads + key_head];
  }

  // One matrix of an array [entries, value_heads, key_dim, columns], which may be null.
  template <class Float>
  TORCHWELD_HOST_DEVICE Float* matrix_in(Float* array, int entry, int value_head, int columns) const {
    return array ? array + (int64_t{entry} * sizes.value_heads + value_head) * sizes.key_dim * columns : nullptr;
  }

  template <class Float>
  TORCHWELD_HOST_DEVICE Float* state_in(Float* states, int entry, int value_head) const {
    return matrix_in(states, entry, value_head, sizes.value_dim);
  }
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

struct TableParams {
  Chunking chunking;
  AnyIndices cu_seqlens;
  int sequences;
  // Contiguous results with a row for each token. Rows past the last sequence become zeros.
  struct Rows {
    void* data;
    int64_t row_bytes;
  } results[5];
};

// The gradients of a_log and gate_bias, from that of g.
struct GateParameterParams {
  static constexpr int kBlockLanes = 32, kBlockRows = 8;

  AnyFloats g, grad_g;  // [rows, heads, channels]
  AnyFloats gate_bias, grad_a_log, grad_gate_bias;
  bool is_bounded;
  int64_t rows;
  int heads, channels;
  int parts;            // the rows are dealt out to this many blocks
  float* partial_sums;  // [2, parts, heads * channels]

  // The adjacent gates that a thread takes.
  static int width_for(int channels) { return channels > 1 ? 4 : 1; }

  static int parts_for(int64_t rows, int heads, int channels, int num_sms) {
    const int64_t filling =
        ceil_div(8 * num_sms, ceil_div(int64_t{heads} * channels, kBlockLanes * width_for(channels)));
    return std::min(ceil_div(rows, 8 * kBlockRows), filling);
  }
};

cudaError_t launch_tables(const TableParams& params, cudaStream_t stream);
cudaError_t launch_recurrent(const ForwardParams& params, cudaStream_t stream);
cudaError_t launch_pairwise_forward(const ForwardParams& params, cudaStream_t stream);
cudaError_t launch_pairwise_backward(const BackwardParams& params, cudaStream_t stream);
cudaError_t launch_gate_parameters(const GateParameterParams& params, cudaStream_t stream);
cudaError_t launch_fix_up_gates(const BackwardParams& params, cudaStream_t stream);
cudaError_t launch_chain(const Params& params, cudaStream_t stream);

// The chunked kernels of each backend, for one padded key size and one kind of gate.
template <int kKeyDim, Gating kGating = Gating::kHead>
struct Sm90 {
  static cudaError_t forward(const ForwardParams& params, cudaStream_t stream);
  static cudaError_t backward(const BackwardParams& params, cudaStream_t stream);
};

template <int kKeyDim, Gating kGating = Gating::kHead>
struct Sm80 {
  static cudaError_t forward(const ForwardParams& params, cudaStream_t stream);
  static cudaError_t backward(const BackwardParams& params, cudaStream_t stream);
};

}  // namespace torchweld::gated_delta_rule
