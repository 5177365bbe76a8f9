#include "kernels/attention/sm90/common.cuh"

namespace torchweld::attention {
namespace {

cudaError_t make_split_map(SplitMap& map, const SplitTensor& tensor, const Sizes& sizes, HeadShape shape,
                           int rope_heads, const Box& box) {
  shape.features = sizes.main_dim;
  TORCHWELD_TRY(make_head_map(map.main, tensor.main, shape, box));
  if (sizes.main_dim == sizes.key_dim) return cudaSuccess;
  return make_head_map(map.rope, tensor.rope,
                       {shape.tokens, rope_heads, sizes.key_dim - sizes.main_dim, shape.dilation}, box);
}

}  // namespace

cudaError_t make_maps(Maps& maps, const Params& params, const Box& query_box, const Box& key_box) {
  const Sizes& sizes = params.sizes;
  const HeadShape queries{params.geometry.q_tokens, sizes.q_heads, sizes.value_dim, params.geometry.dilation};
  const HeadShape keys{params.geometry.k_tokens, sizes.k_heads, sizes.value_dim, params.geometry.dilation};
  TORCHWELD_TRY(make_split_map(maps.q, params.q, sizes, queries, sizes.q_heads, query_box));
  TORCHWELD_TRY(make_split_map(maps.k, params.k, sizes, keys, 1, key_box));
  return make_head_map(maps.v, params.v, keys, {key_box.tokens});
}

cudaError_t launch_forward_sm90(const ForwardParams& params, cudaStream_t stream) {
  return launch_forward_around(params, stream, [&]<int kKeyDim, int kValueDim>() {
    return launch_forward_kernel<kKeyDim, kValueDim>(params, stream);
  });
}

cudaError_t launch_backward_sm90(const BackwardParams& params, cudaStream_t stream) {
  return launch_backward_around(params, stream, [&]<int kKeyDim, int kValueDim>() {
    return launch_backward_kernel<kKeyDim, kValueDim>(params, stream);
  });
}

}  // namespace torchweld::attention
