// The delta rule token by token, for generation: the state is read once and written once.
//
// Tiling:  a warp for each sequence, value head and 16 value columns. A quad spans the columns, and the eight quads
// take
//          the key features in pieces of 8, so warps exchange nothing.
// Memory:  registers only: 32 of state for each 64 key features.
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int kWarps = 4, kWarpColumns = 16, kColumns = kWarpColumns / kQuad, kPiece = 8;

__device__ __forceinline__ float sum_over_quads(float value) {
#pragma unroll
  for (int distance = kQuad; distance < kWarpSize; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

// This thread's `row`th key feature.
__device__ __forceinline__ int feature_of(int row) {
  return (row / kPiece * (kWarpSize / kQuad) + lane_index() / kQuad) * kPiece + row % kPiece;
}

// This thread's part of a query or key.
template <class T, int kRows>
struct KeyPart {
  Vector<T> pieces[kRows / kPiece];

  __device__ __forceinline__ KeyPart(const Params& params, const HeadTensor& tensor, int batch, int token, int head) {
#pragma unroll
    for (int row = 0; row < kRows; row += kPiece) {
      const bool present = feature_of(row) < params.sizes.key_dim;
      pieces[row / kPiece].bits = present ? __ldg(piece_at(tensor, batch, token, head, feature_of(row))) : uint4{};
    }
  }

  __device__ __forceinline__ float operator[](int row) const { return pieces[row / kPiece].unpack()[row % kPiece]; }

  __device__ __forceinline__ float inverse_norm() const {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) sum = fmaf((*this)[row], (*this)[row], sum);
    return rsqrtf(sum_over_quads(sum) + kNormEpsilon);
  }

  __device__ __forceinline__ float recall(const Floats<kColumns> (&state)[kRows], int column) const {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) sum = fmaf((*this)[row], state[row][column], sum);
    return sum_over_quads(sum);
  }
};

template <class T, int kRows, int kKnob = 0>
__global__ void __launch_bounds__(kWarps* kWarpSize, kKnob == 2 ? 4 : 1)
    recurrent(const __grid_constant__ ForwardParams params) {
  const Sizes& sizes = params.sizes;
  const int head = blockIdx.x / sizes.slabs() % sizes.value_heads, key_head = head / sizes.group();
  const Segment segment = params.plan.chunking.segment(blockIdx.x / sizes.slabs() / sizes.value_heads);
  if (segment.count == 0) return;
  const int first = blockIdx.x % sizes.slabs() * kSlab + threadIdx.x / kWarpSize * kWarpColumns;
  const int column = first + lane_index() % kQuad * kColumns;
  const bool has_columns = column < sizes.value_dim;
  const auto holds = [&](int row) { return has_columns && feature_of(row) < sizes.key_dim; };

  Floats<kColumns> state[kRows];
  const float* entering = params.state_in(params.initial_state, segment.sequence, head);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float* source = entering + (feature_of(row) * sizes.value_dim + column);
    state[row] = (entering && holds(row) ? Vector<float>{kKnob ? __ldcs(reinterpret_cast<const uint4*>(source))
                                                               : *reinterpret_cast<const uint4*>(source)}
                                         : Vector<float>{})
                     .unpack();
  }

  const TokenSpan& span = segment.span;
  for (int index = 0; index < span.length; ++index) {
    const int token = span.first + index;
    const KeyPart<T, kRows> k(params, params.k, span.batch, token, key_head),
        q(params, params.q, span.batch, token, key_head);
    const auto place_in = [&](const HeadTensor& tensor) {
      return reinterpret_cast<uint2*>(piece_at(tensor, span.batch, token, head, column));
    };
    const uint2 value_bits = has_columns ? __ldg(place_in(params.v)) : uint2{};
    const Floats<8> values = Vector<T>{{value_bits.x, value_bits.y}}.unpack();
    const float decay = expf(load(params.g, params.gate_index(span, index, head)));
    const float beta = load(params.beta, params.gate_index(span, index, head));
    const float key_factor = params.normalize ? k.inverse_norm() : 1.f;
    const float query_factor = params.scale * (params.normalize ? q.inverse_norm() : 1.f);

    float out[kColumns];
#pragma unroll
    for (int place = 0; place < kColumns; ++place) {
      const float write = key_factor * beta * (values[place] - decay * key_factor * k.recall(state, place));
#pragma unroll
      for (int row = 0; row < kRows; ++row) state[row][place] = fmaf(k[row], write, decay * state[row][place]);
      out[place] = query_factor * q.recall(state, place);
    }
    if (has_columns && lane_index() < kQuad)
      *place_in(params.out) = {pack_pair<T>(out[0], out[1]), pack_pair<T>(out[2], out[3])};
  }

  float* leaving = params.state_in(params.final_state, segment.sequence, head);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (leaving && holds(row)) {
      uint4* to = reinterpret_cast<uint4*>(leaving + (feature_of(row) * sizes.value_dim + column));
      kKnob == 1 ? __stcs(to, Vector<float>::pack(state[row]).bits) : __stwb(to, Vector<float>::pack(state[row]).bits);
    }
  }
}

}  // namespace

cudaError_t launch_recurrent(const ForwardParams& params, cudaStream_t stream) {
  const Sizes& sizes = params.sizes;
  const Grid grid{int64_t{params.plan.chunking.segments} * sizes.value_heads * sizes.slabs(), kWarps * kWarpSize};
  return with_16_bit_type(params.dtype, [&]<class T>() {
    constexpr void (*kernels[])(ForwardParams) = {recurrent<T, 8>, recurrent<T, 16>, recurrent<T, 24>,
                                                  recurrent<T, 32>};
    const int knob = getenv("REC") ? atoi(getenv("REC")) : 0;
    if (knob) return launch(knob == 1 ? recurrent<T, 16, 1> : recurrent<T, 16, 2>, grid, stream, params);
    return launch(kernels[sizes.key_slabs() - 1], grid, stream, params);
  });
}

}  // namespace torchweld::gated_delta_rule
