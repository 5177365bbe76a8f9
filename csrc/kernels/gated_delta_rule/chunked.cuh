// The order of the chunked kernels. Backward repeats the WY transform unless forward kept its results.
#pragma once

#include "kernels/gated_delta_rule/gradients.cuh"
#include "kernels/gated_delta_rule/scan.cuh"
#include "kernels/gated_delta_rule/wy_transform.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// Only the sources for channel gates include the definitions of these.
template <class T>
struct ChannelTransform;
template <class T>
cudaError_t launch_channel_gradients(const BackwardParams& params, const Maps& maps, cudaStream_t stream);

inline cudaError_t map_values(TensorMap& map, const Sizes& sizes, const HeadTensor& tensor) {
  return make_tensor_map(map, tensor, {sizes.tokens, sizes.value_heads, sizes.value_dim}, {kChunk});
}

// All that comes before the scans proper.
template <class T, int kKeyDim, Gating kGating>
cudaError_t launch_preliminaries(const Params& params, Maps& maps, bool has_wy, const float* grad_final_state,
                                 cudaStream_t stream) {
  const HeadShape keys{params.sizes.tokens, params.sizes.key_heads, params.sizes.key_dim};
  const Box box{kChunk, KeyTile<kKeyDim>::kAtomColumns};
  TORCHWELD_TRY(make_tensor_map(maps.q, params.q, keys, box));
  TORCHWELD_TRY(make_tensor_map(maps.k, params.k, keys, box));
  TORCHWELD_TRY(map_values(maps.v, params.sizes, params.v));
  using Transform = std::conditional_t<kGating == Gating::kHead, HeadTransform<T, kKeyDim>, ChannelTransform<T>>;
  if (!has_wy) TORCHWELD_TRY(launch_wy_transform<Transform>(params, maps, stream));
  if (!params.plan.is_split) return cudaSuccess;
  TORCHWELD_TRY((launch_summaries<T, kKeyDim, kGating>(params, maps, grad_final_state, stream)));
  return launch_chain(params, stream);
}

template <int kKeyDim, Gating kGating>
cudaError_t launch_chunked(const ForwardParams& params, cudaStream_t stream) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    Maps maps{};
    TORCHWELD_TRY(map_values(maps.result, params.sizes, params.out));
    TORCHWELD_TRY((launch_preliminaries<T, kKeyDim, kGating>(params, maps, false, nullptr, stream)));
    return launch_output_scan<T, kKeyDim, kGating>(params, maps, stream);
  });
}

template <int kKeyDim, Gating kGating>
cudaError_t launch_chunked(const BackwardParams& params, cudaStream_t stream) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    Maps maps{};
    TORCHWELD_TRY(map_values(maps.result, params.sizes, params.grad_v));
    TORCHWELD_TRY(map_values(maps.grad_out, params.sizes, params.grad_out));
    const HeadShape deltas{params.sizes.tokens, params.sizes.value_heads * params.sizes.value_blocks(), kBlockV};
    TORCHWELD_TRY(make_tensor_map(maps.deltas, params.plan.saved_deltas, deltas, {kChunk}));
    TORCHWELD_TRY((
        launch_preliminaries<T, kKeyDim, kGating>(params, maps, params.plan.is_kept, params.grad_final_state, stream)));
    TORCHWELD_TRY((launch_state_scans<T, kKeyDim, kGating>(params, maps, stream)));
    if constexpr (kGating == Gating::kHead) {
      return launch_gradients<T, kKeyDim>(params, maps, stream);
    } else {
      return launch_channel_gradients<T>(params, maps, stream);
    }
  });
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
