// What the delta rule's kernels hand each other for a chunk of 64 tokens. docs/kernels.md derives the formulas.
//
// With c the running sum of g in the chunk, G_ij = exp(c_i - c_j), b = beta, and S the entering state:
//   L = strictly lower part of K K^T * G         M = (I + L diag(b))^-1 L         P = lower part of Q K^T * G
//   R = V - exp(c) K S                           U = R - M (b R)                  (the tokens' deltas)
//   O = exp(c) Q S + P (b U)                     S' = exp(c_last) S + K^T (exp(c_last - c) b U)
//
// With a gate for each key channel, c has a column for each, and the decays lie inside the products' sums. The scans
// then take exp(c) Q, exp(c) K and exp(c_last - c) K ready made.
//
// These kernels are written once for both backends. sm90/arch.cuh or sm80/arch.cuh supplies their GEMMs and
// copies.
#pragma once

#include "kernels/common/host/launch.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int atom_columns(int columns) { return columns % 64 == 0 ? 64 : 32; }

// How many key features of a state gradients.cuh takes at a time.
constexpr int state_part(int key_dim) { return key_dim <= 128 ? key_dim : kHopper || key_dim < 256 ? 64 : 32; }

using ValueTile = Tile<kChunk, kBlockV>;
using PairTile = Tile<kChunk, kChunk>;
template <int kKeyDim>
using KeyTile = Tile<kChunk, kKeyDim, atom_columns(kKeyDim)>;
template <int kKeyDim>
using StateTile = Tile<kBlockV, kKeyDim, atom_columns(state_part(kKeyDim))>;  // transposed, as it lies in registers

// The `index`th group of `kPart` columns.
template <int kPart, int kRows, int kColumns, int kAtomColumns>
__device__ __forceinline__ auto& part_of(const Tile<kRows, kColumns, kAtomColumns>& tile, int index) {
  using Part = Tile<kRows, kPart, kAtomColumns>;
  return const_cast<Part*>(reinterpret_cast<const Part*>(&tile))[index];
}

template <int kPart, int kColumns>
__device__ __forceinline__ Accumulator<kPart> part_of(const Accumulator<kColumns>& whole, int index) {
  Accumulator<kPart> part;
  part.for_each([&](float& value, int half, int slot) { value = whole(half, index * part.kSlots + slot); });
  return part;
}

struct ChunkMatrices {
  PairTile solve, scores;  // M and P
};

// Where 16 bits are too few for M, its tile holds L in float32 instead, and the scans solve for U by substitution.
// The first word tells the two apart: in M it lies on and above the diagonal, where every number is zero or NaN.
struct PackedTriangle {
  static constexpr uint32_t kTag = 1;
  uint32_t tags[kWarpSize];
  float below_diagonal[kChunk * (kChunk - 1) / 2];

  __device__ __forceinline__ bool is_present() const { return tags[0] == kTag; }
  __device__ __forceinline__ float& operator()(uint32_t row, uint32_t column) {
    return below_diagonal[row * (row - 1) / 2 + column];
  }
};

__device__ __forceinline__ PackedTriangle& triangle_in(const ChunkMatrices& matrices) {
  static_assert(sizeof(PackedTriangle) == sizeof(PairTile));
  return reinterpret_cast<PackedTriangle&>(const_cast<PairTile&>(matrices.solve));
}

// The GEMMs take q and k as they came. The scale and the L2 norms are folded into these factors.
struct alignas(16) ChunkFactors {
  float beta[kChunk];
  float log2_decay[kChunk];        // c
  float query_from_start[kChunk];  // exp(c) scale / |q|
  float key_from_start[kChunk];    // exp(c) / |k|
  float key_to_end[kChunk];        // exp(c_last - c) / |k|
  float gate_slope[kChunk];        // of the gate's activation, and 0 where g was clamped

  __device__ __forceinline__ float chunk_decay() const { return fast_exp2(log2_decay[kChunk - 1]); }
};

struct alignas(16) ChannelFactors {
  float beta[kChunk];
  float query_factor[kChunk];    // scale / |q|
  float key_factor[kChunk];      // 1 / |k|
  float decays[kChannelKeyDim];  // exp(c_last)

  // That of the channel which keeps the most. The whole warp must call.
  __device__ __forceinline__ float chunk_decay() const {
    const float4 own = reinterpret_cast<const float4*>(decays)[lane_index()];
    return warp_reduce(fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w)), kWarpSize, Max{});
  }
};

template <Gating kGating>
using FactorsOf = std::conditional_t<kGating == Gating::kHead, ChunkFactors, ChannelFactors>;

// A tile as it lies, for memory that is aligned only to vectors.
template <class AnyTile>
struct TileBytes {
  uint4 vectors[sizeof(AnyTile) / 16];
};

template <class AnyTile>
__device__ __forceinline__ TileBytes<AnyTile>& bytes_of(AnyTile& tile) {
  return reinterpret_cast<TileBytes<AnyTile>&>(tile);
}

template <Gating kGating>
struct WyChunk {
  TileBytes<PairTile> solve, scores;
  ChunkFactors factors;
};

// The decayed queries and keys include the scale and the L2 norms.
template <>
struct WyChunk<Gating::kChannel> {
  TileBytes<PairTile> solve, scores;
  TileBytes<KeyTile<kChannelKeyDim>> queries_from_start, keys_from_start, keys_to_end;
  ChannelFactors factors;
};

// Whether the scan multiplies a token's Z by beta, which gives v's gradient. Beta's gradient needs Z back, so that
// must not underflow; gradients.cuh multiplies the other rows.
template <class T>
__device__ __forceinline__ bool scan_applies(float beta) {
  return std::is_same_v<T, bfloat16> && fabsf(beta) >= 0x1p-20f;
}

struct Maps {
  TensorMap q, k, v;
  TensorMap result;            // out, or the gradient of v
  TensorMap grad_out, deltas;  // in backward
};

// The workspace has a record for each chunk and value head.
__device__ __forceinline__ int64_t record_of(const Params& params, int chunk, int value_head) {
  return int64_t{chunk} * params.sizes.value_heads + value_head;
}

template <Gating kGating>
__device__ __forceinline__ WyChunk<kGating>& wy_chunk(const Params& params, int64_t record) {
  static_assert(sizeof(WyChunk<kGating>) == wy_chunk_bytes(kGating));
  return static_cast<WyChunk<kGating>*>(params.plan.wy)[record];
}

// The same for a chunk that is numbered within a strip, which leaves out some chunks of each batch entry.
template <Gating kGating>
__device__ __forceinline__ WyChunk<kGating>& wy_chunk(const Params& params, int batch, int chunk, int value_head) {
  const int left_out = ceil_div(params.entry_tokens - params.sizes.tokens, kChunk);
  return wy_chunk<kGating>(params, record_of(params, chunk + batch * left_out, value_head));
}

// One value block of a state, or of its gradient, as the scans save it in backward.
template <int kKeyDim>
__device__ __forceinline__ StateTile<kKeyDim>& saved_state(const Params& params, void* tiles, int slot, int value_head,
                                                           int value_block) {
  static_assert(sizeof(StateTile<kKeyDim>) == 2 * kBlockV * kKeyDim && alignof(StateTile<kKeyDim>) == kTileAlignment);
  const int64_t index = record_of(params, slot, value_head) * params.sizes.value_blocks() + value_block;
  return static_cast<StateTile<kKeyDim>*>(tiles)[index];
}

__device__ __forceinline__ int head_of_deltas(const Params& params, int value_head, int value_block) {
  return value_head * params.sizes.value_blocks() + value_block;
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
