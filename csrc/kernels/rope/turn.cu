// Both directions of rope.
//
// Tiling:  a thread takes two pieces, of 16 bytes or one element, at the same place in four heads of one token, so that
//          it loads its angles once. Threads past the turned features copy the rest. They share nothing.
// Memory:  registers only.
#include "kernels/common/columns.cuh"
#include "kernels/common/integer.h"
#include "kernels/common/launch.cuh"
#include "kernels/rope/params.h"

namespace torchweld::rope {
namespace {

constexpr int kThreads = 256, kThreadHeads = 4;

TORCHWELD_HOST_DEVICE int threads_in_head(const Params& params, int piece_size) {
  return ceil_div(params.features, 2 * piece_size);
}

template <class T, int kSize>
__device__ __forceinline__ Floats<kSize> load_angles(const AnyFloats& table, int64_t first) {
  const auto load_as = [&]<class Element>() {
    return Columns<Element, kSize, (kSize > 1)>{0, 1, kSize}.load(static_cast<const Element*>(table.data) + first);
  };
  return table.dtype == Dtype::kFloat32 ? load_as.template operator()<float>() : load_as.template operator()<T>();
}

template <bool kInterleaved, int kSize>
__device__ __forceinline__ void turn_pairs(Floats<kSize> (&pieces)[2], const Floats<kSize>& cos,
                                           const Floats<kSize>& sin) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    float& first = kInterleaved ? pieces[2 * i / kSize][2 * i % kSize] : pieces[0][i];
    float& second = kInterleaved ? pieces[(2 * i + 1) / kSize][(2 * i + 1) % kSize] : pieces[1][i];
    const float turned = first * cos[i] - second * sin[i];
    second = second * cos[i] + first * sin[i];
    first = turned;
  }
}

template <class T, int kSize, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) turn(const __grid_constant__ Params params) {
  using Piece = Vector<T, kSize>;
  const unsigned places = threads_in_head(params, kSize), head_step = ceil_div(params.heads, kThreadHeads);
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x, head_group = thread / places;
  const uint64_t token = head_group / head_step, entry = token / params.tokens;
  if (entry >= params.batch) return;
  const int angle = (thread - head_group * places) * kSize, first_head = head_group - token * head_step;
  const int64_t position = token - entry * params.tokens;
  const bool turns = angle < params.angles, far_apart = turns && !kInterleaved;
  const int starts[] = {far_apart ? angle : 2 * angle, far_apart ? angle + params.angles : 2 * angle + kSize};
  const auto exists = [&](int index, int piece) {
    return first_head + index * head_step < params.heads && starts[piece] < params.features;
  };

  const T* x = static_cast<const T*>(params.x) + entry * params.batch_stride + position * params.token_stride;
  Piece pieces[kThreadHeads][2] = {};
#pragma unroll
  for (int index = 0; index < kThreadHeads; ++index) {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const T* head = x + (first_head + index * head_step) * params.head_stride;
      if (exists(index, piece)) pieces[index][piece] = Piece::load(head + starts[piece]);
    }
  }

  if (turns) {
    const int64_t first_angle = (params.tables_have_batch ? token : position) * params.angles + angle;
    const Floats<kSize> cos = load_angles<T, kSize>(params.cos, first_angle);
    Floats<kSize> sin = load_angles<T, kSize>(params.sin, first_angle);
#pragma unroll
    for (float& value : sin.values) value = params.backward ? -value : value;
#pragma unroll
    for (Piece(&of_head)[2] : pieces) {
      Floats<kSize> values[] = {of_head[0].unpack(), of_head[1].unpack()};
      turn_pairs<kInterleaved>(values, cos, sin);
      of_head[0] = Piece::pack(values[0]);
      of_head[1] = Piece::pack(values[1]);
    }
  }

#pragma unroll
  for (int index = 0; index < kThreadHeads; ++index) {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      T* head =
          static_cast<T*>(params.result) + (token * params.heads + first_head + index * head_step) * params.features;
      if (exists(index, piece)) pieces[index][piece].store(head + starts[piece]);
    }
  }
}

template <class T, int kSize>
cudaError_t launch_with(const Params& params, cudaStream_t stream) {
  const int64_t threads =
      int64_t{params.batch} * params.tokens * ceil_div(params.heads, kThreadHeads) * threads_in_head(params, kSize);
  return launch(params.interleaved ? turn<T, kSize, true> : turn<T, kSize, false>,
                {ceil_div(threads, kThreads), kThreads}, stream, params);
}

}  // namespace

cudaError_t launch_turn(const Params& params, cudaStream_t stream) {
  return with_type(params.dtype, [&]<class T>() {
    return params.aligned ? launch_with<T, kVectorSize<T>>(params, stream) : launch_with<T, 1>(params, stream);
  });
}

}  // namespace torchweld::rope
