// The order of the delta rule's kernels. Backward repeats `prepare`, so that autograd keeps nothing but the inputs.
#include "kernels/gated_delta_rule/sm90/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

cudaError_t map_values(HeadMap& map, const Params& params, const HeadTensor& tensor) {
  return make_head_map(map, tensor, {params.tokens, params.value_heads, kValueDim}, {kChunk});
}

cudaError_t map_inputs(Maps& maps, const Params& params) {
  const HeadShape keys{params.tokens, params.key_heads, kKeyDim};
  TORCHWELD_TRY(make_head_map(maps.q, params.q, keys, {kChunk}));
  TORCHWELD_TRY(make_head_map(maps.k, params.k, keys, {kChunk}));
  return map_values(maps.v, params, params.v);
}

}  // namespace

cudaError_t launch_forward_sm90(const ForwardParams& params, cudaStream_t stream) {
  const Workspace workspace(params, false);
  Maps maps{};
  TORCHWELD_TRY(map_inputs(maps, params));
  TORCHWELD_TRY(map_values(maps.result, params, params.out));
  TORCHWELD_TRY(launch_prepare(params, maps, workspace, stream));
  return launch_output_scan(params, maps, workspace, stream);
}

cudaError_t launch_backward_sm90(const BackwardParams& params, cudaStream_t stream) {
  const Workspace workspace(params, true);
  Maps maps{};
  TORCHWELD_TRY(map_inputs(maps, params));
  TORCHWELD_TRY(map_values(maps.result, params, params.grad_v));
  TORCHWELD_TRY(map_values(maps.grad_out, params, params.grad_out));
  TORCHWELD_TRY(launch_prepare(params, maps, workspace, stream));
  TORCHWELD_TRY(launch_state_scans(params, maps, workspace, stream));
  return launch_gradients(params, maps, workspace, stream);
}

}  // namespace torchweld::gated_delta_rule
