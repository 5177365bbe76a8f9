// The WY (UT) transform, and everything else about a chunk that does not depend on the state: M, P and the factors of
// chunks.cuh. Where M would be too coarse in 16 bits, L takes its place.
//
// Tiling:  there is a block for each chunk and value head. Up to five blocks share an SM and hide each other's latency.
//          When this kernel overlaps the scans, its blocks are persistent.
// Roles:   a block is one warpgroup. At the start, warp 1 loads q and k, warp 2 reads beta, and warp 3 computes the
//          cumulative sum of the gates.
// Memory:  q and k take 32 KB at K = 128, and the results then replace them. The factors take 3 KB.
#pragma once

#include <array>

#include "kernels/common/host/occupancy.cuh"
#include "kernels/common/mma/warp_gemm.cuh"
#include "kernels/gated_delta_rule/chunks.cuh"
#include "kernels/gated_delta_rule/gate.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// Its exponential flushes to exactly 0, yet differences of summed gates stay accurate and finite.
constexpr float kLowestGate = -90;

struct WyResults {
  ChunkMatrices matrices;
  PairTile partial_solves[2];
};

template <int kKeyDim>
struct WyStorage {
  union {
    struct {
      KeyTile<kKeyDim> q, k;
    } inputs;
    WyResults results;
  };
  ChunkFactors factors;
  alignas(8) float query_factor[kChunk], key_factor[kChunk];
  alignas(16) float2 diagonal_pairs[kChunk];
  float warp_sums[kWarpgroupWarps];
  Pipeline<1> pipeline;
  int work_index, work_end;
};

// For one warp, two tokens a lane. Tokens past the end neither decay nor write the state.
__device__ __forceinline__ float2 read_pair(const Params& params, const AnyFloats& gates, const TokenSpan& chunk,
                                            int head) {
  const int row = 2 * lane_index();
  const int64_t index = params.gate_index(chunk, row, head);
  float2 pair;
  with_elements(gates, [&]<class Element>(const Element* elements) {
    const Element first = row < chunk.length ? elements[index] : Element{};
    const Element second = row + 1 < chunk.length ? elements[index + params.sizes.value_heads] : Element{};
    pair = {static_cast<float>(first), static_cast<float>(second)};
  });
  return pair;
}

__device__ __forceinline__ float2& pair_in(float (&numbers)[kChunk]) {
  return reinterpret_cast<float2*>(numbers)[lane_index()];
}

__device__ __forceinline__ void sum_gates(const Params& params, const TokenSpan& chunk, int head,
                                          ChunkFactors& factors) {
  const float2 raw = read_pair(params, params.g, chunk, head);
  const GateActivation activation(params, head);
  const float bias = load_or(params.gate_bias, head, 0);
  const auto clamped = [&](float value, int row) {
    const Gate gate = row < chunk.length ? activation(value + bias) : Gate{};
    return gate.log_decay < kLowestGate ? Gate{kLowestGate, 0} : gate;
  };
  const Gate first = clamped(raw.x, 2 * lane_index()), second = clamped(raw.y, 2 * lane_index() + 1);
  const float2 exponents{first.log_decay * kLog2e, second.log_decay * kLog2e};
  const float through_first = warp_exclusive_sum(exponents.x + exponents.y) + exponents.x;
  pair_in(factors.log2_decay) = {through_first, through_first + exponents.y};
  pair_in(factors.gate_slope) = {first.slope, second.slope};
}

// Zero for a zero row, where any factor is right but the true one, 1000, could overflow float16.
template <class T, class AnyTile>
__device__ __forceinline__ float inverse_norm(const AnyTile& tile, int row) {
  float sum = 0;
#pragma unroll 2
  for (int column = 0; column < AnyTile::kColumns; column += 8) {
    for (const float value : Vector<T>{tile.vector(row, column)}.unpack().values) sum = fmaf(value, value, sum);
  }
  return sum == 0 ? 0.f : rsqrtf(sum + kNormEpsilon);
}

// These turn L into M by block elimination. After the round for blocks of `size`, the matrix is (I + A)^-1 L, where A
// is the part of L diag(b) within diagonal blocks of twice that size. Operands are float16 whatever the inputs:
// bfloat16 would triple the error on correlated keys.
template <int kColumns, class Beta>
__device__ __forceinline__ Fragment<float16, kColumns> multipliers(const Accumulator<kColumns>& matrix,
                                                                   const Beta& beta) {
  return make_fragment<float16, kColumns>([&](int half, int slot) { return -matrix(half, slot) * beta[slot]; });
}

template <int kColumns>
__device__ __forceinline__ Fragment<float16, kColumns> in_lower_left(Fragment<float16, kColumns> fragment,
                                                                     int first_row, int round) {
#pragma unroll
  for (int index = 0; index < kColumns / 4; ++index) {
    // Blocks of one lie in the low half of a pair.
    const bool is_inside = ((first_row + row_in_warp(index % 2)) ^ column_of(index / 2 * 2)) >> round == 1;
    fragment.pairs[index] &= !is_inside ? 0 : round == 0 ? 0xffff : ~0u;
  }
  return fragment;
}

constexpr int kWarpRounds = 4, kSquare = 1 << kWarpRounds;

// A warp makes the first rounds on its 16 x 16 block of the diagonal, in registers. Gives what they multiply whole rows
// by.
__device__ __forceinline__ Fragment<float16, kChunk> eliminate_square(const Accumulator<kChunk>& solve,
                                                                      const float (&betas)[kChunk]) {
  const int warp = warp_in_warpgroup();
  const PerColumn<kSquare> beta(reinterpret_cast<const float(*)[kSquare]>(betas)[warp]);
  Accumulator<kSquare> square;
  square.for_each([&](float& value, int half, int slot) {
    const auto of_warp = [&](int other) { return solve(half, other * square.kSlots + slot); };
    value = warp < 2 ? (warp == 0 ? of_warp(0) : of_warp(1)) : (warp == 2 ? of_warp(2) : of_warp(3));
  });
#pragma unroll
  for (int round = 0; round < kWarpRounds; ++round) {
    Fragment<float16, kSquare> pivots = to_fragment<float16>(square);
#pragma unroll
    for (uint32_t& pair : pivots.pairs) movmatrix_transpose(pair);
    const auto left = in_lower_left(multipliers(square, beta), 0, round);
    mma<float16>(square.values, left.pairs, pivots.pairs[0], pivots.pairs[1]);
    mma<float16>(square.values + 4, left.pairs, 0, pivots.pairs[3]);
  }
  const auto own = multipliers(square, beta);
  Fragment<float16, kChunk> whole;
#pragma unroll
  for (int index = 0; index < kChunk / 4; ++index) whole.pairs[index] = index / 4 == warp ? own.pairs[index % 4] : 0;
  return whole;
}

template <class SharedStorage>
__device__ __forceinline__ void eliminate(Accumulator<kChunk>& solve, SharedStorage& smem) {
  const PerColumnInMemory<kChunk> beta(smem.factors.beta);
#pragma unroll
  for (int round = kWarpRounds - 1; 1 << round < kChunk; ++round) {
    PairTile& pivots = smem.results.partial_solves[round % 2];
    store_fragment(to_fragment<float16>(solve), pivots, warp_row());
    const auto left = round < kWarpRounds ? eliminate_square(solve, smem.factors.beta)
                                          : in_lower_left(multipliers(solve, beta), warp_row(), round);
    fence_proxy_async();
    __syncthreads();
    wgmma_accumulate<float16>(solve, left, columns(pivots));
    wgmma_wait(solve);
  }
}

// Notes each |k|^2, which is on the diagonal of K K^T, together with the other number of its pair of columns.
__device__ __forceinline__ void store_diagonal(const Accumulator<kChunk>& key_products, float2 (&pairs)[kChunk]) {
  const int own_square = row_in_warp(0) / 2 == lane_index() % kQuad ? warp_in_warpgroup() : -1;
#pragma unroll
  for (int group = 0; group < kChunk / 8; ++group) {
    const int half = group % 2;
    if (group / 2 == own_square)
      pairs[row_of(half)] = {key_products(half, 2 * group), key_products(half, 2 * group + 1)};
  }
}

// The strengths beta |k|^2 of a chunk's writes, two tokens a lane. A write multiplies the state along its key by 1 less
// its strength.
struct Strengths {
  float first, second;
  // M is at most |k|^2 and matters down to 1 / beta. Both must be well inside the range of the elimination's float16.
  bool is_out_of_range;

  template <class SharedStorage>
  __device__ __forceinline__ Strengths(SharedStorage& smem, bool normalize) {
    const float2 beta = pair_in(smem.factors.beta);
    const float4 pairs = reinterpret_cast<const float4*>(smem.diagonal_pairs)[lane_index()];
    const float2 squares = normalize ? float2{1, 1} : float2{pairs.x, pairs.w};
    first = beta.x * squares.x;
    second = beta.y * squares.y;
    is_out_of_range = fmaxf(fmaxf(beta.x, beta.y), fmaxf(squares.x, squares.y)) > 0x1p12f;
  }

  // The margin over 1 admits keys that were normalised and then rounded.
  __device__ __forceinline__ bool may_need_substitution() const {
    return __any_sync(kFullWarpMask, is_out_of_range || fmaxf(first, second) > 1 + 0x1p-6f);
  }
};

__device__ __forceinline__ void store_triangle(Accumulator<kChunk>& lower, PackedTriangle& triangle) {
  const int first_row = opaque(row_of(0));
  if (threadIdx.x < kWarpSize) triangle.tags[threadIdx.x] = PackedTriangle::kTag;
  lower.for_each([&](float value, int half, int slot) {
    if (column_of(slot) < first_row + 8 * half) triangle(first_row + 8 * half, column_of(slot)) = value;
  });
}

// Rounding M disturbs the state in proportion to the root of sum(b_i M_ij^2 b_j), which is under kChunk if no strength
// exceeds 1. The less a chunk damps the state, the longer such errors add up, and the smaller that sum must be.
template <class SharedStorage>
__device__ __forceinline__ bool needs_substitution(Accumulator<kChunk>& solve, SharedStorage& smem, bool normalize) {
  const PerColumnInMemory<kChunk> beta(smem.factors.beta);
  float rows[2] = {};
  solve.for_each([&](float value, int half, int slot) { rows[half] = fmaf(value * beta[slot], value, rows[half]); });
  const float sum = warp_reduce(rows[0] * smem.factors.beta[row_of(0)] + rows[1] * smem.factors.beta[row_of(1)]);
  if (lane_index() == 0) smem.warp_sums[warp_in_warpgroup()] = sum;

  const auto [first, second, is_out_of_range] = Strengths(smem, normalize);
  const float by_writes =
      warp_reduce(first * (2 - first) + second * (2 - second)) * fast_reciprocal(warp_reduce(first + second));
  const float damping = fminf(1, by_writes + 1 - smem.factors.chunk_decay());
  if (__syncthreads_or(is_out_of_range)) return true;
  const auto& sums = smem.warp_sums;
  return !(sums[0] + sums[1] + sums[2] + sums[3] <= kChunk * damping);
}

// An unused chunk is never read, but if it is kept it is part of a result.
template <Gating kGating>
__device__ __forceinline__ void clear(WyChunk<kGating>& wy) {
#pragma unroll 1
  for (uint32_t vector = threadIdx.x; vector < sizeof(wy) / 16; vector += kWarpgroupThreads)
    reinterpret_cast<uint4*>(&wy)[vector] = {};
}

// Turns L into M, and stores it with P and the factors, which are in shared memory. Thread 0 commits the stores.
template <class T, class SharedStorage, Gating kGating>
__device__ __forceinline__ void solve_and_store(Accumulator<kChunk>& solve, SharedStorage& smem, bool may_substitute,
                                                bool normalize, WyChunk<kGating>& wy) {
  ChunkMatrices& matrices = smem.results.matrices;
  if (may_substitute) store_triangle(solve, triangle_in(matrices));
  eliminate(solve, smem);
  if (!may_substitute || !needs_substitution(solve, smem, normalize))
    store_fragment(to_fragment<T>(solve), matrices.solve, warp_row());

  store_tile(0, [&] {
    bulk_store(wy.solve, bytes_of(matrices.solve));
    bulk_store(wy.scores, bytes_of(matrices.scores));
    bulk_store(wy.factors, smem.factors);
  });
  wait_for_tile_stores();
}

// `iteration` counts the chunks that this block has transformed.
template <class SharedStorage>
__device__ __forceinline__ void start_loading_inputs(SharedStorage& smem, const Maps& maps, const TokenSpan& chunk,
                                                     int key_head, uint32_t iteration) {
  if (iteration == 0) smem.pipeline.init(kWarpgroupWarps);
  fence_proxy_async();
  Barrier& full_barrier = smem.pipeline.acquire(iteration).arrive_expect_tx(2 * sizeof(smem.inputs.q));
  TmaView(maps.q, chunk).load(smem.inputs.q, 0, key_head, full_barrier);
  TmaView(maps.k, chunk).load(smem.inputs.k, 0, key_head, full_barrier);
}

struct Divisors {
  FastDivisor heads, group, batch;

  static Divisors of(const Sizes& sizes) {
    return {FastDivisor::of(sizes.value_heads), FastDivisor::of(sizes.group()), FastDivisor::of(sizes.batch)};
  }
};

template <class T, int kKeyDim>
__device__ __forceinline__ void transform_chunk(const Params& params, const Maps& maps, const Divisors& divisors,
                                                const TokenSpan& chunk, int head, WyChunk<Gating::kHead>& wy,
                                                uint32_t iteration) {
  auto& smem = dynamic_smem<WyStorage<kKeyDim>>();
  ChunkFactors& factors = smem.factors;
  if (chunk.length == 0) {
    if (params.plan.is_kept) clear(wy);
    return;
  }

  if (copies_for(1)) start_loading_inputs(smem, maps, chunk, divisors.group.quotient(head), iteration);
  if (warp_in_warpgroup() == 3) sum_gates(params, chunk, head, factors);
  if (warp_in_warpgroup() == 2) pair_in(factors.beta) = read_pair(params, params.beta, chunk, head);
  __syncthreads();
  smem.pipeline.wait(iteration);

  Accumulator<kChunk> solve, scores;
  wgmma<T>(solve, rows(smem.inputs.k), rows(smem.inputs.k));
  wgmma<T>(scores, rows(smem.inputs.q), rows(smem.inputs.k));

  const int token = threadIdx.x % kChunk;
  const bool for_query = threadIdx.x < kChunk;
  const float norm = params.normalize ? inverse_norm<T>(for_query ? smem.inputs.q : smem.inputs.k, token) : 1.f;
  const float from_start = fast_exp2(factors.log2_decay[token]);
  if (for_query) {
    smem.query_factor[token] = norm * params.scale;
    factors.query_from_start[token] = norm * params.scale * from_start;
  } else {
    smem.key_factor[token] = norm;
    factors.key_from_start[token] = norm * from_start;
    factors.key_to_end[token] = norm * fast_exp2(factors.log2_decay[kChunk - 1] - factors.log2_decay[token]);
  }
  wgmma_wait(solve, scores);
  store_diagonal(solve, smem.diagonal_pairs);
  __syncthreads();
  const bool may_substitute = Strengths(smem, params.normalize).may_need_substitution();

  const PerColumnInMemory<kChunk> log2_decay(factors.log2_decay), key_factor(smem.key_factor);
  const auto of_rows = [](const float(&numbers)[kChunk]) { return std::array{numbers[row_of(0)], numbers[row_of(1)]}; };
  const auto row_decay = of_rows(factors.log2_decay), row_key = of_rows(smem.key_factor),
             row_query = of_rows(smem.query_factor);
  // One 16 x 16 block at a time, which takes few registers.
#pragma unroll
  for (int step = 0; step < kChunk / kSquare; ++step) {
    const int distance = opaque(row_of(0) - first_column());
    const auto weighted = make_fragment<T, kSquare>([&](int half, int slot_in_square) {
      const int slot = step * kSquare / kQuad + slot_in_square, past_row = column_distance(slot) - 8 * half;
      const float weight = fast_exp2(row_decay[half] - log2_decay[slot]) * key_factor[slot];
      solve(half, slot) = past_row < distance ? solve(half, slot) * weight * row_key[half] : 0.f;
      return past_row <= distance ? scores(half, slot) * weight * row_query[half] : 0.f;
    });
    store_fragment(weighted, smem.results.matrices.scores, warp_row(), step);
  }
  solve_and_store<T>(solve, smem, may_substitute, params.normalize, wy);
}

// The kernels below take this, or its counterpart for channel gates.
template <class T, int kKeyDim>
struct HeadTransform {
  using SharedStorage = WyStorage<kKeyDim>;
  static constexpr Gating kGating = Gating::kHead;
  static constexpr int kBlocksInSm = kHopper && kKeyDim <= 128 ? 5 : 4;
  static constexpr auto kRun = transform_chunk<T, kKeyDim>;
};

template <class Transform>
__global__ void __launch_bounds__(kWarpgroupThreads, Transform::kBlocksInSm)
    wy_transform(const __grid_constant__ Params params, const __grid_constant__ Maps maps, const Divisors divisors) {
  const int number = divisors.heads.quotient(blockIdx.x), head = blockIdx.x - number * params.sizes.value_heads;
  Transform::kRun(params, maps, divisors, params.plan.chunking.chunk(number).span, head,
                  wy_chunk<Transform::kGating>(params, blockIdx.x), 0);
}

__device__ __forceinline__ int sm_index() {
  int index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

// Numbers from 0 the SMs that this kernel runs on, which are not all while another stream holds some. The first block
// on an SM draws the number, and the others wait for that block alone.
__device__ __forceinline__ int place_of_sm(Progress& progress) {
  constexpr int kBeingDrawn = -1;
  int& shared_place = progress.sm_places[sm_index() % Progress::kMaxSms];
  int place = atomicCAS(&shared_place, 0, kBeingDrawn);
  if (place == 0) atomicExch(&shared_place, place = atomicAdd(&progress.sms_seen, 1) + 1);
  while (place == kBeingDrawn) place = atomicAdd(&shared_place, 0);
  return place - 1;
}

// Runs beside the scans, and counts the finished chunks for them. Its blocks fetch the chunks in order. Those on the
// `vacated` SMs exit once they have passed the first `shared_work`, and leave their SMs to the scans. The first SM is
// never vacated, so the scans' waits end wherever the blocks are placed.
template <class Transform>
__global__ void __launch_bounds__(kWarpgroupThreads, Transform::kBlocksInSm)
    wy_transform_ahead(const __grid_constant__ Params params, const __grid_constant__ Maps maps,
                       const Divisors divisors, int work_count, Range vacated, int shared_work) {
  auto& smem = dynamic_smem<typename Transform::SharedStorage>();
  const Sizes& sizes = params.sizes;
  Progress& progress = *params.plan.progress;
  const bool fetches = threadIdx.x == kWarpgroupThreads - 1;
  pdl_launch_dependents();
  if (fetches) {
    smem.work_end = vacated.contains(place_of_sm(progress)) ? shared_work : work_count;
    smem.work_index = smem.work_end > 0 ? atomicAdd(&progress.next_index, 1) : work_count;
  }
  __syncthreads();
#pragma unroll 1
  for (int work_index = smem.work_index, iteration = 0; work_index < work_count; work_index = smem.work_index) {
    const int rest = divisors.heads.quotient(work_index), head = work_index - rest * sizes.value_heads;
    const int in_entry = divisors.batch.quotient(rest), batch = rest - in_entry * sizes.batch;
    const int number = batch * ceil_div(sizes.tokens, kChunk) + in_entry;
    const int next_index = fetches && work_index < smem.work_end ? atomicAdd(&progress.next_index, 1) : work_count;
    const TokenSpan chunk = params.plan.chunking.chunk(number).span;
    Transform::kRun(params, maps, divisors, chunk, head,
                    wy_chunk<Transform::kGating>(params, record_of(params, number, head)), iteration);
    chunk.length > 0 ? smem.pipeline.release(iteration++) : __syncthreads();  // either way, all have read the index
    if (fetches) smem.work_index = next_index;
    __syncthreads();
    if (threadIdx.x == 0) {
      wait_until_stored<0>();
      count_stored(&params.finished_in_group(batch, in_entry, head), 1);
    }
  }
}

template <class Transform>
cudaError_t launch_wy_transform(const Params& params, const Maps& maps, cudaStream_t stream) {
  const Sizes& sizes = params.sizes;
  const int64_t records = int64_t{params.plan.chunking.chunks} * sizes.value_heads;
  const Divisors divisors = Divisors::of(sizes);
  Grid grid{records, kWarpgroupThreads, sizeof(typename Transform::SharedStorage)};
  if constexpr (kHopper) {
    if (params.plan.progress) {
      int resident = 0;
      TORCHWELD_TRY(query_occupancy(reinterpret_cast<const void*>(wy_transform_ahead<Transform>), grid, resident));
      TORCHWELD_TRY(cudaMemsetAsync(params.plan.progress, 0, Progress::bytes(sizes), stream));
      grid.blocks = std::min<int64_t>(records, resident);
      const int scans = static_cast<int>(planning::scans_beside_transform(sizes));
      const int staying = ceil_div(params.gpu.num_sms - scans, 2);
      return launch(wy_transform_ahead<Transform>, grid, stream, params, maps, divisors, records,
                    {staying, staying + scans}, planning::chunks_before_scans(sizes, params.gpu.num_sms) - resident);
    }
  }
  return launch(wy_transform<Transform>, grid, stream, params, maps, divisors);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
