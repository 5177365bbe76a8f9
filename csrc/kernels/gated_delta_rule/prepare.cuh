// Everything about a chunk that does not depend on the state: M, P and the factors of chunks.cuh.
//
// Tiling:  a block for each chunk and value head; four blocks share an SM and hide each other's latency.
// Roles:   one warpgroup. Warp 0 also sums the gates.
// Memory:  q and k, 32 KB at K = 128, which then hold the results; 2 KB of factors.
#pragma once

#include "kernels/common/vector.cuh"
#include "kernels/gated_delta_rule/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// Its exponential flushes to exactly 0, yet differences of summed gates stay accurate and finite.
constexpr float kLowestGate = -90;

template <int kKeyDim>
struct PrepareShared {
  union {
    struct {
      KeyTile<kKeyDim> q, k;
    } inputs;
    struct {
      ChunkMatrices matrices;
      PairTile partial_solves[2];
    } results;
  };
  ChunkFactors factors;
  alignas(8) float query_factor[kChunk], key_factor[kChunk];
  Ring<1> ring;
};

// A thread for each number. Tokens past the end neither decay nor write the state.
__device__ __forceinline__ void read_gates(const Params& params, const TokenSpan& chunk, int head,
                                           ChunkFactors& factors) {
  const int row = threadIdx.x % kChunk;
  const bool for_beta = threadIdx.x >= kChunk;
  const float value =
      row < chunk.length ? load(for_beta ? params.beta : params.g, params.gate_index(chunk, row, head)) : 0.f;
  if (for_beta) {
    factors.beta[row] = value;
  } else {
    factors.gate_slope[row] = value < kLowestGate ? 0.f : 1.f;
    factors.log2_decay[row] = (value < kLowestGate ? kLowestGate : value) * kLog2e;
  }
}

// One warp, two tokens a lane.
__device__ __forceinline__ void sum_gates(ChunkFactors& factors) {
  float2& pair = reinterpret_cast<float2*>(factors.log2_decay)[lane_index()];
  const float2 gates = pair;
  const float first = sum_before(gates.x + gates.y) + gates.x;
  pair = {first, first + gates.y};
}

// Zero for a zero row, where any factor is right but the true one, 1000, could overflow float16.
template <class T, class AnyTile>
__device__ __forceinline__ float inverse_norm(const AnyTile& tile, int row) {
  float sum = 0;
#pragma unroll 4
  for (int column = 0; column < AnyTile::kColumns; column += 8) {
    for (const float value : Vector<T>{tile.piece(row, column)}.unpack().values) sum = fmaf(value, value, sum);
  }
  return sum == 0 ? 0.f : rsqrtf(sum + kNormEpsilon);
}

// Turns L into M by block elimination. After the round for blocks of `size`, `solve` is (I + A)^-1 L, where A is the
// part of L diag(b) within diagonal blocks of twice that size. Operands are float16 whatever the inputs: bfloat16
// would triple the error on correlated keys.
template <class Shared>
__device__ __forceinline__ void eliminate(Accumulator<kChunk>& solve, Shared& shared) {
  const PerColumn<kChunk> beta(shared.factors.beta);
#pragma unroll
  for (int round = 0; 1 << round < kChunk; ++round) {
    PairTile& pivots = shared.results.partial_solves[round % 2];
    store_fragment(to_fragment<float16>(solve), pivots, warp_row());
    fence_for_async_reads();
    auto multipliers =
        make_fragment<float16, kChunk>([&](int half, int slot) { return -solve(half, slot) * beta[slot]; });
#pragma unroll
    for (int index = 0; index < kChunk / 4; ++index) {
      // Blocks of one lie in the low half of a pair.
      const bool in_lower_left = (row_of(index % 2) ^ column_of(index / 2 * 2)) >> round == 1;
      multipliers.pairs[index] = !in_lower_left ? 0
                                 : round == 0   ? multipliers.pairs[index] & 0xffff
                                                : multipliers.pairs[index];
    }
    __syncthreads();
    multiply_add<float16>(solve, multipliers, columns(pivots));
    finish(solve);
  }
}

template <class T, int kKeyDim>
__global__ void __launch_bounds__(kWarpgroupThreads, 4)
    prepare(const __grid_constant__ Params params, const __grid_constant__ Maps maps) {
  auto& shared = dynamic_shared<PrepareShared<kKeyDim>>();
  ChunkFactors& factors = shared.factors;
  const int head = blockIdx.x % params.sizes.value_heads, key_head = head / params.sizes.group();
  const TokenSpan chunk = params.plan.chunking.chunk(blockIdx.x / params.sizes.value_heads);
  if (chunk.length == 0) return;

  if (copies_for(1)) {
    shared.ring.init(kWarpgroupWarps);
    fence_for_async_reads();
    Barrier& filled = shared.ring.acquire(0).expecting(sizeof(shared.inputs));
    SpanView(maps.q, chunk).load(shared.inputs.q, 0, key_head, filled);
    SpanView(maps.k, chunk).load(shared.inputs.k, 0, key_head, filled);
  }
  read_gates(params, chunk, head, factors);
  __syncthreads();
  if (threadIdx.x < kWarpSize) sum_gates(factors);
  __syncthreads();
  shared.ring.wait(0);

  Accumulator<kChunk> solve, scores;
  multiply<T>(solve, rows(shared.inputs.k), rows(shared.inputs.k));
  multiply<T>(scores, rows(shared.inputs.q), rows(shared.inputs.k));

  const int token = threadIdx.x % kChunk;
  const bool for_query = threadIdx.x < kChunk;
  const float norm = params.normalize ? inverse_norm<T>(for_query ? shared.inputs.q : shared.inputs.k, token) : 1.f;
  const float from_start = fast_exp2(factors.log2_decay[token]);
  if (for_query) {
    shared.query_factor[token] = norm * params.scale;
    factors.query_from_start[token] = norm * params.scale * from_start;
  } else {
    shared.key_factor[token] = norm;
    factors.key_from_start[token] = norm * from_start;
    factors.key_to_end[token] = norm * fast_exp2(factors.log2_decay[kChunk - 1] - factors.log2_decay[token]);
  }
  finish(solve, scores);
  __syncthreads();

  const PerColumn<kChunk> log2_decay(factors.log2_decay), key_factor(shared.key_factor);
  solve.for_each([&](float& value, int half, int slot) {
    const int row = row_of(half), column = column_of(slot);
    const float weight = fast_exp2(factors.log2_decay[row] - log2_decay[slot]) * key_factor[slot];
    value = column < row ? value * weight * shared.key_factor[row] : 0.f;
    scores(half, slot) = column <= row ? scores(half, slot) * weight * shared.query_factor[row] : 0.f;
  });
  ChunkMatrices& matrices = shared.results.matrices;
  store_fragment(to_fragment<T>(scores), matrices.scores, warp_row());
  eliminate(solve, shared);
  store_fragment(to_fragment<T>(solve), matrices.solve, warp_row());

  send(0, [&] {
    store_object(matrices_of(params, blockIdx.x), matrices);
    store_object(factors_of(params, blockIdx.x), factors);
  });
  finish_sending();
}

template <class T, int kKeyDim>
cudaError_t launch_prepare(const Params& params, const Maps& maps, cudaStream_t stream) {
  const int64_t records = int64_t{params.plan.chunking.chunks} * params.sizes.value_heads;
  return launch(prepare<T, kKeyDim>, {records, kWarpgroupThreads, sizeof(PrepareShared<kKeyDim>)}, stream, params,
                maps);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
