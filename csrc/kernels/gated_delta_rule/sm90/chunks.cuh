// What the delta rule's kernels hand each other for a chunk of 64 tokens. docs/kernels.md derives the formulas.
//
// With c the running sum of g in the chunk, G_ij = exp(c_i - c_j), b = beta, and S the entering state:
//   L = strictly lower part of K K^T * G         M = (I + L diag(b))^-1 L         P = lower part of Q K^T * G
//   R = V - exp(c) K S                           U = R - M (b R)                  (the tokens' deltas)
//   O = exp(c) Q S + P (b U)                     S' = exp(c_last) S + K^T (exp(c_last - c) b U)
#pragma once

#include "kernels/common/integer.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {

using namespace sm90;

constexpr int kSlab = 64;  // value columns evolve independently, so a warpgroup takes this many of them
constexpr int kValueSlabs = kValueDim / kSlab;
constexpr float kNormEpsilon = 1e-6f;

using KeyTile = Tile<kChunk, kKeyDim>;
using SlabTile = Tile<kChunk, kSlab>;
using PairTile = Tile<kChunk, kChunk>;
using StateTile = Tile<kSlab, kKeyDim>;  // transposed, as it lies in registers

struct ChunkMatrices {
  PairTile solve, scores;  // M and P
};

// Products take q and k as they came; the scale and the norms ride on these factors.
struct alignas(16) ChunkFactors {
  float beta[kChunk];
  float log2_decay[kChunk];        // c
  float query_from_start[kChunk];  // exp(c) scale / |q|
  float key_from_start[kChunk];    // exp(c) / |k|
  float key_to_end[kChunk];        // exp(c_last - c) / |k|
  float gate_slope[kChunk];        // 0 where g was clamped, else 1

  __device__ __forceinline__ float chunk_decay() const { return fast_exp2(log2_decay[kChunk - 1]); }
};

// For one slab of values, in backward.
struct ChunkStates {
  StateTile state, grad_next_state;
  SlabTile deltas;
};

static_assert(sizeof(ChunkMatrices) + sizeof(ChunkFactors) == kChunkBytes);
static_assert(kValueSlabs * sizeof(ChunkStates) == kBackwardChunkBytes);

// The scratch arrays, each indexed by `record`.
struct Workspace {
  int chunks, value_heads;
  ChunkMatrices* matrices;
  ChunkFactors* factors;
  ChunkStates (*states)[kValueSlabs];

  Workspace(const Params& params, bool backward)
      : chunks(ceil_div(params.tokens, kChunk)), value_heads(params.value_heads) {
    matrices =
        reinterpret_cast<ChunkMatrices*>(round_up(reinterpret_cast<uintptr_t>(params.workspace), kWorkspaceAlignment));
    states = reinterpret_cast<ChunkStates(*)[kValueSlabs]>(matrices + chunk_records(params));
    factors = reinterpret_cast<ChunkFactors*>(states + backward * chunk_records(params));
  }

  __device__ __forceinline__ int64_t record(int batch, int chunk, int value_head) const {
    return (int64_t{batch} * chunks + chunk) * value_heads + value_head;
  }
};

struct Maps {
  HeadMap q, k, v;
  HeadMap result;    // out, or the gradient of v
  HeadMap grad_out;  // in backward
};

__device__ __forceinline__ SpanView view_of(const HeadMap& map, const Params& params, int batch) {
  return {map, {batch, 0, params.tokens}};
}

__device__ __forceinline__ int64_t gate_index(const Params& params, int batch, int token, int value_head) {
  return (int64_t{batch} * params.tokens + token) * params.value_heads + value_head;
}

cudaError_t launch_prepare(const Params& params, const Maps& maps, const Workspace& workspace, cudaStream_t stream);
cudaError_t launch_output_scan(const ForwardParams& params, const Maps& maps, const Workspace& workspace,
                               cudaStream_t stream);
cudaError_t launch_state_scans(const BackwardParams& params, const Maps& maps, const Workspace& workspace,
                               cudaStream_t stream);
cudaError_t launch_gradients(const BackwardParams& params, const Maps& maps, const Workspace& workspace,
                             cudaStream_t stream);

}  // namespace torchweld::gated_delta_rule
