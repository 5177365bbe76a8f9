// The WY transform for a gate for each key channel. The decay now lies inside the sums that give L and P, and is split
// between a pair's two tokens at the middle of the smallest aligned block that holds both. No factor then exceeds 1.
// This also writes the decayed queries and keys for the scans. wy_transform.cuh does the rest.
//
// Tiling:  there is a block for each chunk and value head, and three share an SM. A warp has 16 tokens, and walks the
//          channels 16 at a time. Rows are scaled to about unit length, so the operands are float16 whatever the
//          inputs. When this kernel overlaps the scans, its blocks are persistent.
// Roles:   a block is one warpgroup. Pairs within a warp's tokens come from its own registers, one mma for each level
//          of blocks. For the other pairs, the warps exchange their keys and their decays at each step.
// Memory:  48 KB for the three decayed tiles, two of which replace q and k, and are in turn replaced by M and P. The
//          exchange takes 5 KB. Gates come straight from global memory, one step ahead.
#pragma once

#include "kernels/gated_delta_rule/wy_transform.cuh"

namespace torchweld::gated_delta_rule {
namespace {

struct ChannelWyStorage {
  union {
    struct {
      KeyTile<kChannelKeyDim> q, k, keys_to_end;
    } inputs;
    WyResults results;
  };
  // For each warp: its keys as decayed to its last token, in register order, and its decays over all its tokens.
  struct {
    uint4 keys[kWarpgroupWarps][kWarpSize];
    float4 decays[kWarpgroupWarps][kQuad];
  } exchanged[2];
  ChannelFactors factors;
  alignas(16) float bias[kChannelKeyDim];
  alignas(8) float to_unit[2][kChunk], from_unit[2][kChunk];  // for q and for k
  alignas(16) float2 diagonal_pairs[kChunk];
  float warp_sums[kWarpgroupWarps];
  Pipeline<1> pipeline;
  int work_index, work_end;
};

// A thread's share of 16 tokens by 16 channels.
using Square = Accumulator<kSquare>;

// The gates of a square, not yet unpacked so that they can be in flight.
class RawGates {
 public:
  __device__ __forceinline__ RawGates(const Params& params, const TokenSpan& chunk, int head)
      : params_(params),
        rows_(chunk.length - row_of(0)),
        first_(params.gate_index(chunk, row_of(0), head) * params.sizes.key_dim + first_column()) {}

  __device__ __forceinline__ bool exists(int step, int half, int slot) const {
    return 8 * half < rows_ && kSquare * step + slot / 2 * 8 < params_.sizes.key_dim;
  }

  __device__ __forceinline__ void fetch(int step) {
    const int64_t half_stride = int64_t{8} * params_.sizes.value_heads * params_.sizes.key_dim;
    const auto fetch_as = [&]<class Pair>(Pair) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int half = index % 2, slot = index / 2 * 2;
        const Pair* pair =
            static_cast<const Pair*>(params_.g.data) + (first_ + half * half_stride) / 2 + (8 * step + 2 * slot);
        const Pair bits = exists(step, half, slot) ? __ldg(pair) : Pair{};
        pairs_[index] = {};
        memcpy(&pairs_[index], &bits, sizeof(bits));
      }
    };
    params_.g.dtype == Dtype::kFloat32 ? fetch_as(uint2{}) : fetch_as(uint32_t{});
  }

  __device__ __forceinline__ Square unpack() const {
    Square square;
    with_elements(params_.g, [&]<class Element>(const Element*) {
      square = Square::of([&](int half, int slot) {
        const uint2 bits = pairs_[slot / 2 * 2 + half];
        if constexpr (sizeof(Element) == 4) {
          return __uint_as_float(slot % 2 ? bits.y : bits.x);
        } else {
          return slot % 2 ? unpack_pair<Element>(bits.x).y : unpack_pair<Element>(bits.x).x;
        }
      });
    });
    return square;
  }

 private:
  const Params& params_;
  int rows_;
  int64_t first_;
  uint2 pairs_[4];
};

// Brings a chunk's gates into L2 as whole rows, two threads for each.
__device__ __forceinline__ void prefetch_gates(const Params& params, const TokenSpan& chunk, int head) {
  constexpr int kLine = 128;
  const int row = thread_in_warpgroup() / 2,
            row_bytes = params.sizes.key_dim * (params.g.dtype == Dtype::kFloat32 ? 4 : 2);
  const char* start = static_cast<const char*>(params.g.data) + params.gate_index(chunk, row, head) * row_bytes;
#pragma unroll 1
  for (int offset = threadIdx.x % 2 * kLine; row < chunk.length && offset < row_bytes; offset += 2 * kLine)
    prefetch_to_l2(start + offset);
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  return product;
}

// A warp's rows of L and P for the scaled queries and keys, summed over the channels.
class PairSums {
  static constexpr int kLaneLevels = 3, kEarlierWarps = kWarpgroupWarps - 1;
  using Operand = Fragment<float16, kSquare>;

 public:
  // Adds the pairs within this warp's tokens. Turns `from_start`, each token's own decay, into that from the warp's
  // first token, and gives that to its last and the decay over all of them.
  __device__ __forceinline__ void add_own(const Square& q, const Square& k, Square& from_start, Square& to_end,
                                          float (&whole)[4]) {
    Square of_block = from_start;
    to_end = Square::of([](int, int) { return 1.f; });
    of_block.for_each(
        [&](float&, int half, int slot) { diagonal_[half] = fmaf(q(half, slot), k(half, slot), diagonal_[half]); });
#pragma unroll
    for (int level = 0; level < kLaneLevels; ++level) {
      const bool is_later = lane_index() & kQuad << level;
      const Square to_middle =
          Square::of([&](int half, int slot) { return is_later ? from_start(half, slot) : to_end(half, slot); });
      const Operand queries = decayed(q, to_middle), keys = decayed(k, to_middle);
#pragma unroll
      for (int half = 0; half < 2; ++half) add_eight(within_eight_[level][half], queries, keys, half, half);
      of_block.for_each([&](float& own, int half, int slot) {
        const float other = __shfl_xor_sync(kFullWarpMask, own, kQuad << level);
        if (is_later) from_start(half, slot) *= other;
        if (!is_later) to_end(half, slot) *= other;
        own *= other;
      });
    }
    const Square to_middle =
        Square::of([&](int half, int slot) { return half == 1 ? from_start(1, slot) : to_end(0, slot); });
    add_eight(across_halves_, decayed(q, to_middle), decayed(k, to_middle), 1, 0);
#pragma unroll
    for (int slot = 0; slot < 4; ++slot) {
      from_start(1, slot) *= of_block(0, slot);
      to_end(0, slot) *= of_block(1, slot);
      whole[slot] = of_block(0, slot) * of_block(1, slot);
    }
  }

  // Adds the pairs with an earlier warp's keys. `between` is the decay over the warps in between.
  __device__ __forceinline__ void add_earlier(int warp, const Operand& queries, const Operand& keys,
                                              const uint4& earlier_keys, const float (&between)[4]) {
    const uint32_t low = pack_pair<float16>(between[0], between[1]), high = pack_pair<float16>(between[2], between[3]);
    const uint32_t pairs[] = {earlier_keys.x, earlier_keys.y, earlier_keys.z, earlier_keys.w};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t right_low = multiply_pairs(pairs[half], low), right_high = multiply_pairs(pairs[2 + half], high);
      mma<float16>(earlier_[0][warp].values + 4 * half, queries.pairs, right_low, right_high);
      mma<float16>(earlier_[1][warp].values + 4 * half, keys.pairs, right_low, right_high);
    }
  }

  // P if `side` is 0, and L if it is 1.
  __device__ __forceinline__ Accumulator<kChunk> matrix(int side) const {
    const int row = row_in_warp(0);
    const float diagonal[] = {side == 0 ? warp_reduce(diagonal_[0], kQuad) : 0.f,
                              side == 0 ? warp_reduce(diagonal_[1], kQuad) : 0.f};
    const Square own = Square::of([&](int half, int slot) {
      const int column = first_column() + slot % 2, differing = row ^ column, index = 2 * side + slot % 2;
      if (slot / 2 != half) return half == 1 ? across_halves_[index] : 0.f;
      return column > row     ? 0.f
             : differing >= 4 ? within_eight_[2][half][index]
             : differing >= 2 ? within_eight_[1][half][index]
             : differing == 1 ? within_eight_[0][half][index]
                              : diagonal[half];
    });
    Accumulator<kChunk> whole;
    whole.for_each([&](float& value, int half, int slot) {
      const int warp = slot / Square::kSlots, inner = slot % Square::kSlots;
      value = warp == warp_in_warpgroup() ? own(half, inner)
              : warp < kEarlierWarps      ? earlier_[side][warp % kEarlierWarps](half, inner)
                                          : 0.f;
    });
    return whole;
  }

  __device__ __forceinline__ static Operand decayed(const Square& values, const Square& factors) {
    return make_fragment<float16, kSquare>(
        [&](int half, int slot) { return values(half, slot) * factors(half, slot); });
  }

 private:
  // One mma takes eight tokens' queries and keys as its rows, and eight tokens' keys as its columns.
  __device__ __forceinline__ static void add_eight(float (&sums)[4], const Operand& queries, const Operand& keys,
                                                   int later, int earlier) {
    mma<float16>(sums, {queries.pairs[later], keys.pairs[later], queries.pairs[2 + later], keys.pairs[2 + later]},
                 keys.pairs[earlier], keys.pairs[2 + earlier]);
  }

  float diagonal_[2] = {}, within_eight_[kLaneLevels][2][4] = {}, across_halves_[4] = {};
  Square earlier_[2][kEarlierWarps] = {};
};

// Each thread finds the factors of one query or key. A power of two brings it near unit length without rounding it:
// with beta = 2 and no decay, the slightest error in k . k makes the state grow.
template <class T>
__device__ __forceinline__ void measure_rows(const Params& params, ChannelWyStorage& smem) {
  const int token = threadIdx.x % kChunk, side = threadIdx.x / kChunk;
  const float inverse = inverse_norm<T>(side == 0 ? smem.inputs.q : smem.inputs.k, token);
  const float power = inverse == 0 ? 1.f : __uint_as_float(__float_as_uint(inverse) & 0x7f800000);
  const float factor = (side == 0 ? params.scale : 1.f) * (params.normalize ? inverse : 1.f);
  smem.to_unit[side][token] = power;
  smem.from_unit[side][token] = factor / power;
  (side == 0 ? smem.factors.query_factor : smem.factors.key_factor)[token] = factor;
  const float square = inverse == 0 ? 0.f : fast_reciprocal(inverse * inverse);
  if (side == 1) smem.diagonal_pairs[token] = {square, square};
}

// Takes the 16 channels from 16 * step, whose decays are given. Fetches the next gates once registers are free.
template <class T>
__device__ __forceinline__ void take_channels(ChannelWyStorage& smem, int step, Square from_start, PairSums& sums,
                                              RawGates& raw) {
  const int warp = uniform(warp_in_warpgroup()), place = lane_index() % kQuad;
  const auto unit_rows = [&](const KeyTile<kChannelKeyDim>& tile, int side) {
    Fragment<T, kSquare> given;
    ldmatrix<false>(given.pairs, matrix_row_address<false>(tile, warp_row(), step));
    return Square::of([&](int half, int slot) { return given(half, slot) * smem.to_unit[side][row_of(half)]; });
  };
  const Square q = unit_rows(smem.inputs.q, 0), k = unit_rows(smem.inputs.k, 1);
  Square to_end;
  float whole[4];
  sums.add_own(q, k, from_start, to_end, whole);

  auto& exchanged = smem.exchanged[step % 2];
  const auto own_keys = PairSums::decayed(k, to_end);
  exchanged.keys[warp][lane_index()] = {own_keys.pairs[0], own_keys.pairs[1], own_keys.pairs[2], own_keys.pairs[3]};
  if (lane_index() < kQuad) exchanged.decays[warp][place] = {whole[0], whole[1], whole[2], whole[3]};
  const auto queries = PairSums::decayed(q, from_start), keys = PairSums::decayed(k, from_start);
  raw.fetch(step + 1);
  __syncthreads();

  float before[] = {1, 1, 1, 1}, after[] = {1, 1, 1, 1};
#pragma unroll
  for (int other = kWarpgroupWarps - 1; other >= 0; --other) {
    const auto take_decays = [&](float(&product)[4]) {
      const float4 decays = exchanged.decays[other][place];
      product[0] *= decays.x, product[1] *= decays.y, product[2] *= decays.z, product[3] *= decays.w;
    };
    if (other > warp) take_decays(after);
    if (other < kWarpgroupWarps - 1 && other < warp) {
      sums.add_earlier(other, queries, keys, exchanged.keys[other][lane_index()], before);
      take_decays(before);
    }
  }
  if (threadIdx.x < kQuad) {
#pragma unroll
    for (int slot = 0; slot < 4; ++slot)
      smem.factors.decays[kSquare * step + column_of(slot)] = whole[slot] * after[slot];
  }

  const auto write = [&](auto& tile, int side, const Square& values, const Square& within, const float(&beyond)[4]) {
    const auto decayed = [&](int half, int slot) {
      return values(half, slot) * within(half, slot) * beyond[slot] * smem.from_unit[side][row_of(half)];
    };
    store_fragment(make_fragment<T, kSquare>(decayed), tile, warp_row(), step);
  };
  write(smem.inputs.q, 0, q, from_start, before);
  write(smem.inputs.k, 1, k, from_start, before);
  write(smem.inputs.keys_to_end, 1, k, to_end, after);
}

template <class T>
__device__ __forceinline__ void transform_channels(const Params& params, const Maps& maps, const Divisors& divisors,
                                                   const TokenSpan& chunk, int head, WyChunk<Gating::kChannel>& wy,
                                                   uint32_t iteration) {
  auto& smem = dynamic_smem<ChannelWyStorage>();
  if (chunk.length == 0) {
    if (params.plan.is_kept) clear(wy);
    return;
  }

  if (copies_for(1)) start_loading_inputs(smem, maps, chunk, divisors.group.quotient(head), iteration);
  prefetch_gates(params, chunk, head);
  RawGates raw(params, chunk, head);
  raw.fetch(0);
  const GateActivation activation(params, head);
  static_assert(kChannelKeyDim == kWarpgroupThreads);
  const int key_dim = params.sizes.key_dim;
  smem.bias[threadIdx.x] =
      threadIdx.x < key_dim ? load_or(params.gate_bias, int64_t{head} * key_dim + threadIdx.x, 0) : 0.f;
  if (warp_in_warpgroup() == 2) pair_in(smem.factors.beta) = read_pair(params, params.beta, chunk, head);
  __syncthreads();
  smem.pipeline.wait(iteration);
  measure_rows<T>(params, smem);
  __syncthreads();

  PairSums sums;
#pragma unroll 1
  for (int step = 0; step < kChannelKeyDim / kSquare; ++step) {
    Square decays = raw.unpack();
    activation.dispatch([&](const auto& activate) {
      const PerColumn<kSquare> bias(reinterpret_cast<const float(*)[kSquare]>(smem.bias)[step]);
      decays.for_each([&](float& value, int, int slot) { value = Decay(activate(value + bias[slot])).factor; });
    });
    decays.for_each([&](float& value, int half, int slot) { value = raw.exists(step, half, slot) ? value : 1.f; });
    take_channels<T>(smem, step, decays, sums, raw);
  }
  store_tile(0, [&] {
    bulk_store(wy.queries_from_start, bytes_of(smem.inputs.q));
    bulk_store(wy.keys_from_start, bytes_of(smem.inputs.k));
    bulk_store(wy.keys_to_end, bytes_of(smem.inputs.keys_to_end));
  });

  const auto rescaled = [&](int side) {
    const PerColumnInMemory<kChunk> of_keys(smem.from_unit[1]);
    Accumulator<kChunk> matrix = sums.matrix(side);
    matrix.for_each(
        [&](float& value, int half, int slot) { value *= smem.from_unit[side][row_of(half)] * of_keys[slot]; });
    return matrix;
  };
  const auto scores = to_fragment<T>(rescaled(0));
  Accumulator<kChunk> solve = rescaled(1);
  const bool may_substitute = Strengths(smem, params.normalize).may_need_substitution();
  wait_for_tile_stores();
  __syncthreads();
  store_fragment(scores, smem.results.matrices.scores, warp_row());
  solve_and_store<T>(solve, smem, may_substitute, params.normalize, wy);
}

template <class T>
struct ChannelTransform {
  using SharedStorage = ChannelWyStorage;
  static constexpr Gating kGating = Gating::kChannel;
  static constexpr int kBlocksInSm = 3;
  static constexpr auto kRun = transform_channels<T>;
};

}  // namespace
}  // namespace torchweld::gated_delta_rule
